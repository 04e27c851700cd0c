//! Watches the daemon: whether it is there, what it is, and which of this node's containers are strays.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use bollard::models::{ContainerSummaryStateEnum, IpamConfig, SystemVersion};
use drover_driver::{Fingerprint, TaskKey};
use futures_util::TryStreamExt;
use ipnet::Ipv4Net;
use tokio::sync::watch;

use crate::client::{Error, RETRY_DELAY, Unreachable};
use crate::context::Context;
use crate::labels;
use crate::networks::DEFAULT_BRIDGE;

/// The longest pause between two attempts to reach a daemon.
const RETRY_DELAY_MAX: Duration = Duration::from_secs(10);
/// The attribute that gives the address of the default bridge.
const BRIDGE_IP: &str = "bridge_ip";

/// Publishes the driver's fingerprint whenever it changes. This never returns.
pub(crate) async fn watch(context: &Context, fingerprints: watch::Sender<Option<Fingerprint>>) {
    let publish = |fingerprint: Fingerprint| {
        fingerprints.send_if_modified(|known| known.replace(fingerprint.clone()) != Some(fingerprint));
    };
    let mut delay = RETRY_DELAY;
    loop {
        let error = match context.client.negotiate().await {
            Err(error) => error,
            Ok(version) => {
                let while_connected = async {
                    let mut fingerprint = fingerprint(context, version).await;
                    publish(fingerprint.clone());
                    delay = RETRY_DELAY;
                    // Docker runs each runtime to answer this, so the agent's start does not wait for it.
                    if let Some(runtimes) = context.client.info().await.ok().and_then(|info| info.runtimes.clone()) {
                        let names = Vec::from_iter(BTreeSet::from_iter(runtimes.into_keys()));
                        fingerprint.attributes.extend([("runtimes".to_owned(), names.join(","))]);
                        publish(fingerprint);
                    }
                    collect_strays(context).await
                };
                tokio::select! {
                    biased;
                    error = disconnected(context) => error,
                    never = while_connected => match never {},
                }
            }
        };
        publish(Fingerprint::unusable(error));
        tokio::time::sleep(delay).await;
        delay = RETRY_DELAY_MAX.min(delay * 2);
    }
}

/// Resolves when the daemon has gone. It follows the events about the daemon itself, which are rare, until they end.
async fn disconnected(context: &Context) -> Error {
    let events = context.client.events([("type", "daemon")], None);
    match events.try_collect::<()>().await {
        Err(refusal @ Error::Refused { .. }) => refusal,
        Ok(()) | Err(Error::Unreachable(_)) => Unreachable::Stopped.into(),
    }
}

async fn fingerprint(context: &Context, version: SystemVersion) -> Fingerprint {
    let bridge = context.client.inspect_network(DEFAULT_BRIDGE).await.ok().flatten();
    let ranges = bridge.and_then(|bridge| bridge.ipam?.config).unwrap_or_default();
    let flag = |is_set: bool| is_set.then(|| "true".to_owned());
    let attributes = [
        ("version", version.version),
        ("os_type", version.os),
        (BRIDGE_IP, ranges.first().and_then(gateway)),
        ("privileged.enabled", flag(context.plugin.allow_privileged)),
        ("volumes.enabled", flag(context.plugin.allow_host_paths)),
    ];
    Fingerprint {
        attributes: attributes.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect(),
        // Only a node that has met a daemon says what it grants, which keeps the descriptions of the others small.
        privileges: context.plugin.privileges(),
        ..Fingerprint::healthy()
    }
}

/// The address of the default bridge, while the daemon is there.
pub(crate) fn bridge_ip(fingerprint: &Fingerprint) -> Option<IpAddr> {
    fingerprint.attributes.get(BRIDGE_IP)?.parse().ok()
}

/// Until its first restart, Docker does not name a gateway that it chose itself. That is the subnet's first address.
fn gateway(range: &IpamConfig) -> Option<String> {
    let first_address = || {
        let subnet: Ipv4Net = range.subnet.as_ref()?.parse().ok()?;
        Some(Ipv4Addr::from_bits(subnet.addr().to_bits() | 1).to_string())
    };
    range.gateway.clone().or_else(first_address)
}

async fn collect_strays(context: &Context) -> Infallible {
    let gc = &context.plugin.gc;
    if !gc.strays {
        return std::future::pending().await;
    }
    loop {
        if let Err(error) = remove_strays(context).await {
            tracing::warn!("cannot look for stray containers: {error}");
        }
        tokio::time::sleep(gc.stray_period).await;
    }
}

/// A stray is a container with this node's label whose task has no attempt under way.
async fn remove_strays(context: &Context) -> Result<(), Error> {
    let gc = &context.plugin.gc;
    for container in context.client.list_containers(&labels::of_node(context.node_id)).await? {
        let Some(id) = container.id else { continue };
        let key = labels::get(&container.labels, labels::TASK).map(TaskKey::from_stored);
        let is_in_use = key.and_then(|key| context.find_handle(&key)).is_some_and(|handle| handle.is_active());
        let is_kept = !gc.containers && container.state == Some(ContainerSummaryStateEnum::EXITED);
        if is_in_use || is_kept {
            continue;
        }
        tracing::info!("container {id} is a stray");
        if !gc.dry_run {
            context.client.remove_container(&id).await;
        }
    }
    context.networks.remove_unused().await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bridges_address_is_known_even_where_docker_does_not_name_it() {
        let range = IpamConfig { subnet: Some("172.17.0.0/16".into()), ..IpamConfig::default() };
        assert_eq!(gateway(&range).unwrap(), "172.17.0.1");
        assert_eq!(gateway(&IpamConfig { gateway: Some("172.17.0.5".into()), ..range }).unwrap(), "172.17.0.5");
        assert_eq!(gateway(&IpamConfig::default()), None);
    }
}
