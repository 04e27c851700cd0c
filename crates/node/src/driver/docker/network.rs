//! Gives each namespace a Docker network of its own, in place of the default bridge that all containers would share.
//!
//! Docker passes nothing between two of its networks but what goes to a published port. The `default` namespace keeps
//! the default bridge.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use drover_model::DEFAULT_NAMESPACE;
use drover_model::job::Texts;
use drover_protocol::secret::digest;
use ipnet::Ipv4Net;
use serde::Deserialize;
use serde_json::{Value, json};

use super::engine::Error;
use super::order::Order;
use super::{Failure, NODE_LABEL, Shared};
use crate::ground::network::DOCKER_BRIDGE_PREFIX;

const NAMESPACE_LABEL: &str = "drover.namespace";
const DEFAULT_BRIDGE: &str = "bridge";
/// The size of one namespace's part of the `namespace_subnet`.
const PREFIX: u8 = 23;
/// Another agent on the same daemon may take a subnet between the listing and the creation.
const SUBNETS_TRIED_MAX: usize = 3;

/// A network is not removed while one of these exists. Docker itself protects it only once a container has started.
pub(super) type Use = Arc<()>;

/// The networks that this agent has used, by name.
#[derive(Default)]
pub(super) struct Networks(tokio::sync::Mutex<HashMap<String, Weak<()>>>);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Network {
    name: String,
    labels: Option<Texts>,
    #[serde(rename = "IPAM", default)]
    ipam: Value,
}

impl Network {
    fn label(&self, name: &str) -> Option<&str> {
        self.labels.as_ref()?.get(name).map(String::as_str)
    }

    fn subnets(&self) -> impl Iterator<Item = Ipv4Net> {
        self.ipam["Config"].as_array().into_iter().flatten().filter_map(|range| range["Subnet"].as_str()?.parse().ok())
    }
}

impl Shared {
    /// Points the order at its namespace's network if it would be on the default bridge, and refuses another's.
    pub(super) async fn choose_network(&self, order: &mut Order) -> Result<(), Failure> {
        let mode = order.config.network_mode.as_deref().unwrap_or_default();
        let is_default_bridge = match mode {
            _ if order.network.is_some() || mode.contains(':') => false,
            "host" | "none" => false,
            "" | "default" | DEFAULT_BRIDGE => true,
            named => self.is_default_bridge(named, &order.namespace).await?,
        };
        if is_default_bridge && order.namespace != DEFAULT_NAMESPACE {
            let name = format!("drover-{}-{}", self.node.id.short(), order.namespace);
            order.network_use = Some(self.use_network(&name, &order.namespace).await?);
            if let Some(endpoints) = order.request.pointer_mut("/NetworkingConfig/EndpointsConfig") {
                *endpoints = json!({ &name: endpoints.as_object().and_then(|all| all.values().next()) });
            }
            order.request["HostConfig"]["NetworkMode"] = name.into();
        }
        Ok(())
    }

    /// Docker also takes a network's id, or the start of that, so only Docker can say which one a job names.
    async fn is_default_bridge(&self, named: &str, namespace: &str) -> Result<bool, Failure> {
        let name = percent_encoding::utf8_percent_encode(named, percent_encoding::NON_ALPHANUMERIC);
        // Docker would look for the network again as the container starts, when one of that name may have been made.
        let missing = || Failure::Passing(format!("Docker has no network {named} for this namespace"));
        match self.engine.get(format!("/networks/{name}")).find::<Network>().await? {
            None if named.starts_with("drover-") => Err(missing()),
            Some(found) if found.label(NAMESPACE_LABEL).is_some_and(|owner| owner != namespace) => Err(missing()),
            found => Ok(found.is_some_and(|found| found.name == DEFAULT_BRIDGE)),
        }
    }

    async fn use_network(&self, name: &str, namespace: &str) -> Result<Use, Failure> {
        let mut uses = self.networks.0.lock().await;
        let all: Vec<Network> = self.engine.get("/networks").read().await?;
        if !all.iter().any(|network| network.name == name) {
            self.create_network(name, namespace, &all).await?;
        }
        let held = uses.get(name).and_then(Weak::upgrade).unwrap_or_default();
        uses.insert(name.to_owned(), Arc::downgrade(&held));
        Ok(held)
    }

    async fn create_network(&self, name: &str, namespace: &str, others: &[Network]) -> Result<(), Failure> {
        let (base, prefix) = self.plugin.namespace_subnet;
        let whole = Ipv4Net::new(base, prefix).unwrap_or_default();
        let taken: Vec<_> = others.iter().flat_map(Network::subnets).collect();
        let bridge = format!("{DOCKER_BRIDGE_PREFIX}{}", hex::encode(&digest(name.as_bytes()).0[..6]));
        let mut why = format!("all of the node's `namespace_subnet`, {whole}, is in use");
        for subnet in free_subnets(whole, &taken).take(SUBNETS_TRIED_MAX) {
            let request = json!({
                "Name": name,
                "CheckDuplicate": true,
                "IPAM": { "Config": [{ "Subnet": subnet.to_string() }] },
                "Options": { "com.docker.network.bridge.name": bridge },
                "Labels": { NODE_LABEL: self.node.id.to_string(), NAMESPACE_LABEL: namespace },
            });
            match self.engine.post("/networks/create").json(&request).send().await {
                Ok(()) => return Ok(()),
                Err(error) => why = error.to_string(),
            }
        }
        Err(Failure::Passing(format!("cannot make a network for its namespace: {why}")))
    }

    /// Whether this agent has used a network that may still be there.
    pub(super) async fn has_networks(&self) -> bool {
        !self.networks.0.lock().await.is_empty()
    }

    /// Removes the node's networks that no container is on or about to join.
    pub(super) async fn remove_unused_networks(&self) -> Result<(), Error> {
        let mut uses = self.networks.0.lock().await;
        let filters = json!({ "label": [format!("{NODE_LABEL}={}", self.node.id)] });
        let own: Vec<Network> = self.engine.get("/networks").with("filters", filters).read().await?;
        uses.retain(|_, held| held.strong_count() > 0);
        for network in own.iter().filter(|network| !uses.contains_key(&network.name)) {
            // It is refused while a container that an earlier agent started is on it.
            self.engine.delete(format!("/networks/{}", network.name)).send().await.ok();
        }
        Ok(())
    }
}

fn free_subnets(whole: Ipv4Net, taken: &[Ipv4Net]) -> impl Iterator<Item = Ipv4Net> {
    let parts = whole.subnets(PREFIX.max(whole.prefix_len())).into_iter().flatten();
    parts.filter(move |part| !taken.iter().any(|other| other.contains(part) || part.contains(other)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subnet_is_free_unless_it_holds_or_is_within_one_of_dockers() {
        let taken = ["10.0.1.0/24", "10.0.4.0/22"].map(|subnet| subnet.parse().unwrap());
        let free: Vec<_> = free_subnets("10.0.0.0/21".parse().unwrap(), &taken).map(|it| it.to_string()).collect();
        assert_eq!(free, ["10.0.2.0/23"]);
    }
}
