//! Keeps the drivers' health and attributes in the node's description.

use std::sync::Arc;

use drover_driver::{Driver, Fingerprint};
use drover_hooks::NodeDescription;
use drover_model::node::{DriverHealth, NodeInfo};
use futures_util::StreamExt;
use futures_util::stream::{BoxStream, SelectAll};

pub(crate) struct DriverFingerprints {
    first: Vec<(&'static str, Fingerprint)>,
    later: SelectAll<BoxStream<'static, (&'static str, Fingerprint)>>,
}

impl DriverFingerprints {
    /// Waits for every driver's first fingerprint.
    pub(crate) async fn gather(drivers: Vec<Arc<dyn Driver>>) -> Self {
        let mut all = Self { first: Vec::new(), later: SelectAll::new() };
        for driver in drivers {
            let name = driver.name();
            let mut fingerprints = driver.fingerprint().map(move |fingerprint| (name, fingerprint)).boxed();
            all.first.extend(fingerprints.next().await);
            all.later.push(fingerprints);
        }
        all
    }

    pub(crate) fn apply_first(&mut self, node: &mut NodeInfo) {
        for (driver, fingerprint) in self.first.drain(..) {
            apply(node, driver, fingerprint);
        }
    }

    /// Returns if no driver has any more to say.
    pub(crate) async fn follow(mut self, node: &NodeDescription) {
        while let Some((driver, fingerprint)) = self.later.next().await {
            node.update(|info| apply(info, driver, fingerprint));
        }
    }
}

fn apply(node: &mut NodeInfo, driver: &str, Fingerprint { health, attributes, privileges }: Fingerprint) {
    // What a daemon said of itself is kept while it is away, since restarting tasks may refer to it.
    node.attributes.extend(attributes.into_iter().map(|(key, value)| (format!("driver.{driver}.{key}"), value)));
    if !privileges.is_empty() {
        node.privileges.insert(driver.into(), privileges);
    }
    let attribute = format!("driver.{driver}");
    match health {
        DriverHealth::Healthy => node.attributes.insert(attribute, "1".into()),
        DriverHealth::Unusable(_) => node.attributes.remove(&attribute),
    };
    node.drivers.insert(driver.into(), health);
}
