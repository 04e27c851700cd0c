//! Every service instance on the node.

use std::collections::BTreeMap;
use std::sync::{Arc, Once};

use drover_hooks::ConsulAgent;
use drover_model::AllocId;
use drover_model::alloc::service::{Catalog, Registration};
use drover_model::job::Provider;
use drover_protocol::uplink::Uplink;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::instance::Instance;

pub(crate) struct ServiceRegistry {
    /// By allocation and serial number.
    instances: Mutex<BTreeMap<(AllocId, u32), Arc<Instance>>>,
    pub(super) consul: Arc<ConsulAgent>,
    pub(super) uplink: Uplink,
    fallback_warning: Once,
    /// Counts the changes that Consul must hear of.
    pub(super) changes: watch::Sender<u64>,
    /// How many of those a finished sync has dealt with.
    pub(super) changes_synced: watch::Sender<u64>,
}

impl ServiceRegistry {
    pub(crate) fn new(consul: Arc<ConsulAgent>, uplink: Uplink) -> Self {
        Self {
            instances: Mutex::default(),
            consul,
            uplink,
            fallback_warning: Once::new(),
            changes: watch::Sender::default(),
            changes_synced: watch::Sender::default(),
        }
    }

    pub(super) async fn catalog_for(&self, provider: Provider) -> Catalog {
        if provider == Provider::Nomad {
            return Catalog::Own;
        }
        if self.consul.client_if_in_use().await.is_some() {
            return Catalog::Consul;
        }
        if self.consul.config().is_some() {
            let warn = || tracing::warn!("no Consul answered, so services are in drover's own catalog instead");
            self.fallback_warning.call_once(warn);
        }
        Catalog::Own
    }

    pub(super) fn insert(&self, instance: Arc<Instance>) {
        self.instances.lock().insert((instance.alloc, instance.entry.serial), instance);
    }

    /// Leaves alone an instance that has replaced this one.
    pub(super) fn remove(&self, instance: &Arc<Instance>) {
        let mut instances = self.instances.lock();
        let key = (instance.alloc, instance.entry.serial);
        if instances.get(&key).is_some_and(|known| Arc::ptr_eq(known, instance)) {
            instances.remove(&key);
        }
        if instance.catalog() == Some(Catalog::Consul) {
            self.request_consul_sync();
        }
    }

    pub(super) fn in_consul(&self) -> Vec<Arc<Instance>> {
        self.instances.lock().values().filter(|instance| instance.catalog() == Some(Catalog::Consul)).cloned().collect()
    }

    /// An allocation's registrations, with each check's latest output.
    pub(crate) fn latest(&self, alloc: AllocId) -> Vec<Registration> {
        let instances = self.instances.lock();
        instances.range((alloc, 0)..=(alloc, u32::MAX)).filter_map(|(_, instance)| instance.latest()).collect()
    }

    pub(super) fn request_consul_sync(&self) {
        self.changes.send_modify(|count| *count += 1);
    }

    /// Resolves once Consul has been told of every change so far, or could not be.
    pub(super) async fn consul_synced(&self) {
        let changes = *self.changes.borrow();
        self.changes_synced.subscribe().wait_for(|&synced| synced >= changes).await.ok();
    }
}
