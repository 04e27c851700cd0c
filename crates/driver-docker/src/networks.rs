//! Gives each namespace a Docker network of its own, in place of the default bridge that all containers would share.
//!
//! Docker passes nothing between two of its networks but what goes to a published port. The `default` namespace keeps
//! the default bridge.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::{Arc, Weak};

use bollard::models::{Ipam, IpamConfig, Network, NetworkCreateRequest};
use drover_model::job::Glob;
use drover_model::plugin::{DOCKER_BRIDGE_PREFIX, UNTRUSTED_DOCKER_BRIDGE_PREFIX};
use drover_model::{DEFAULT_NAMESPACE, NodeId};
use ipnet::Ipv4Net;

use crate::client::{self, Client};
use crate::labels;

/// The name of Docker's default network.
pub(crate) const DEFAULT_BRIDGE: &str = "bridge";
/// Starts the name of each network that a node makes.
const NAME_PREFIX: &str = "drover-";
/// The size of one namespace's part of the `namespace_subnet`.
const SUBNET_PREFIX_LEN: u8 = 23;
/// The kernel's limit on the name of an interface.
const INTERFACE_BYTES_MAX: usize = 15;
/// Another agent on the same daemon may take a subnet between the listing and the creation.
const SUBNETS_TRIED_MAX: usize = 3;

#[derive(Debug, thiserror::Error)]
pub(crate) enum NetworkError {
    #[error(transparent)]
    Docker(#[from] client::Error),
    #[error("Docker has no network {name} for this namespace")]
    NotInNamespace { name: String },
    #[error(
        "the Docker network {name} is not open to this namespace: name the namespace in the network's label \
         `{}`, or in the node's `trusted_namespaces`",
        labels::ALLOWED_NAMESPACES
    )]
    NotAllowed { name: String },
    #[error("cannot make a network for its namespace: all of the node's `namespace_subnet`, {range}, is in use")]
    RangeExhausted { range: Ipv4Net },
    #[error("cannot make a network for its namespace: {0}")]
    Create(client::Error),
}

/// The namespace of a container's job.
#[derive(Debug, Clone, Copy)]
pub(crate) struct JobNamespace<'a> {
    pub name: &'a str,
    pub is_trusted: bool,
}

/// Keeps a namespace's network from being removed. Docker itself protects a network only once a container has started.
pub(crate) struct NetworkLease {
    pub name: String,
    _user: Arc<()>,
}

/// The networks that a node makes for namespaces.
pub(crate) struct Networks {
    client: Arc<Client>,
    node_id: NodeId,
    /// The range that is divided among them.
    range: Ipv4Net,
    /// The leases on each network that this agent has used, by name. The lock is held while one is made or removed.
    users: tokio::sync::Mutex<HashMap<String, Weak<()>>>,
}

impl Networks {
    pub(crate) fn new(client: Arc<Client>, node_id: NodeId, (base, prefix_len): (Ipv4Addr, u8)) -> Self {
        Self { client, node_id, range: Ipv4Net::new(base, prefix_len).unwrap_or_default(), users: Default::default() }
    }

    /// The network that a container gets in place of the default bridge, if its `network_mode` would put it there.
    /// A network that the namespace may not join is refused.
    pub(crate) async fn lease(
        &self,
        network_mode: Option<&str>,
        namespace: JobNamespace<'_>,
    ) -> Result<Option<NetworkLease>, NetworkError> {
        let is_default_bridge = match network_mode.unwrap_or_default() {
            "" | "default" | DEFAULT_BRIDGE => true,
            "host" | "none" => false,
            // These need a privilege, which has been checked.
            joined if joined.starts_with("container:") || joined.starts_with("ns:") => false,
            named => self.is_default_bridge(named, namespace).await?,
        };
        if !is_default_bridge || namespace.name == DEFAULT_NAMESPACE {
            return Ok(None);
        }
        let name = format!("{NAME_PREFIX}{}-{}", self.node_id.short(), namespace.name);
        let mut users = self.users.lock().await;
        let all = self.client.list_networks(None).await?;
        if !all.iter().any(|network| network.name.as_ref() == Some(&name)) {
            self.create(&name, namespace, &all).await?;
        }
        let user = users.get(&name).and_then(Weak::upgrade).unwrap_or_default();
        users.insert(name.clone(), Arc::downgrade(&user));
        Ok(Some(NetworkLease { name, _user: user }))
    }

    /// Asks Docker which network a job names, since it also takes a network's id or the start of one.
    async fn is_default_bridge(&self, name: &str, namespace: JobNamespace<'_>) -> Result<bool, NetworkError> {
        let Some(network) = self.client.inspect_network(name).await? else {
            // Docker would look for the network again as the container starts, when somebody else may have made it.
            let may_be_anothers = name.starts_with(NAME_PREFIX) || !namespace.is_trusted;
            return if may_be_anothers {
                Err(NetworkError::NotInNamespace { name: name.to_owned() })
            } else {
                Ok(false)
            };
        };
        if network.name.as_deref() == Some(DEFAULT_BRIDGE) {
            return Ok(true);
        }
        check_may_join(name, &network.labels, namespace).map(|()| false)
    }

    async fn create(&self, name: &str, namespace: JobNamespace<'_>, existing: &[Network]) -> Result<(), NetworkError> {
        let taken: Vec<_> = existing.iter().flat_map(subnets).collect();
        let mut error = NetworkError::RangeExhausted { range: self.range };
        for subnet in free_subnets(self.range, &taken).take(SUBNETS_TRIED_MAX) {
            let config = IpamConfig { subnet: Some(subnet.to_string()), ..IpamConfig::default() };
            let own_labels = [(labels::NODE, self.node_id.to_string()), (labels::NAMESPACE, namespace.name.to_owned())];
            let request = NetworkCreateRequest {
                name: name.to_owned(),
                ipam: Some(Ipam { config: Some(vec![config]), ..Ipam::default() }),
                options: Some(
                    [("com.docker.network.bridge.name".to_owned(), bridge_name(name, namespace.is_trusted))].into(),
                ),
                labels: Some(own_labels.map(|(label, value)| (label.to_owned(), value)).into()),
                ..NetworkCreateRequest::default()
            };
            match self.client.create_network(&request).await {
                Ok(()) => return Ok(()),
                Err(cause) => error = NetworkError::Create(cause),
            }
        }
        Err(error)
    }

    /// The subnets of the machine's Docker bridges, and of those that the node may yet make.
    pub(crate) async fn bridge_subnets(&self) -> Result<Vec<Ipv4Net>, client::Error> {
        let all = self.client.list_networks(None).await?;
        let bridges = all.iter().filter(|network| network.driver.as_deref() == Some("bridge"));
        Ok(bridges.flat_map(subnets).chain([self.range]).collect())
    }

    /// Whether this agent has used a network that may still be there.
    pub(crate) async fn has_used_any(&self) -> bool {
        !self.users.lock().await.is_empty()
    }

    /// Removes the node's networks that no container is on or about to join.
    pub(crate) async fn remove_unused(&self) -> Result<(), client::Error> {
        let mut users = self.users.lock().await;
        let own = self.client.list_networks(Some(&labels::of_node(self.node_id))).await?;
        users.retain(|_, user| user.strong_count() > 0);
        for name in own.into_iter().filter_map(|network| network.name).filter(|name| !users.contains_key(name)) {
            // Docker refuses while a container that an earlier agent started is on the network.
            self.client.remove_network(&name).await.ok();
        }
        Ok(())
    }
}

/// A network that a node made is its namespace's alone. Any other is open to trusted namespaces, and to those that its
/// label names.
fn check_may_join(network: &str, labels: &labels::Labels, namespace: JobNamespace<'_>) -> Result<(), NetworkError> {
    let mut allowed = labels::get(labels, labels::ALLOWED_NAMESPACES).into_iter().flat_map(|list| list.split(','));
    match labels::get(labels, labels::NAMESPACE) {
        Some(owner) if owner == namespace.name => Ok(()),
        Some(_) => Err(NetworkError::NotInNamespace { name: network.to_owned() }),
        None if namespace.is_trusted || allowed.any(|glob| Glob::new(glob.trim()).matches(namespace.name)) => Ok(()),
        None => Err(NetworkError::NotAllowed { name: network.to_owned() }),
    }
}

/// The name of a network's bridge: a prefix for the firewall, and as much of a digest as fits.
fn bridge_name(network: &str, is_trusted: bool) -> String {
    let prefix = if is_trusted { DOCKER_BRIDGE_PREFIX } else { UNTRUSTED_DOCKER_BRIDGE_PREFIX };
    let mut name = format!("{prefix}{}", hex::encode(ring::digest::digest(&ring::digest::SHA256, network.as_bytes())));
    name.truncate(INTERFACE_BYTES_MAX);
    name
}

fn subnets(network: &Network) -> impl Iterator<Item = Ipv4Net> {
    let ranges = network.ipam.iter().filter_map(|ipam| ipam.config.as_ref()).flatten();
    ranges.filter_map(|range| range.subnet.as_ref()?.parse().ok())
}

fn free_subnets(range: Ipv4Net, taken: &[Ipv4Net]) -> impl Iterator<Item = Ipv4Net> {
    let parts = range.subnets(SUBNET_PREFIX_LEN.max(range.prefix_len())).into_iter().flatten();
    parts.filter(move |part| !taken.iter().any(|other| other.contains(part) || part.contains(other)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subnet_is_free_unless_it_holds_or_is_within_one_of_dockers() {
        let taken = ["10.0.1.0/24", "10.0.4.0/22"].map(|subnet| subnet.parse().unwrap());
        let free: Vec<_> =
            free_subnets("10.0.0.0/21".parse().unwrap(), &taken).map(|subnet| subnet.to_string()).collect();
        assert_eq!(free, ["10.0.2.0/23"]);
    }
}
