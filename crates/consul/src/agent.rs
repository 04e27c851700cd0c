//! Calls to the local agent: what it says of itself, and the services and checks that it holds.

use std::collections::HashMap;
use std::net::SocketAddr;

use drover_model::alloc::service::{Health, Registration};
use drover_model::job::Texts;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::{Consul, ConsulError, ServiceDefinition};

/// Each node attribute, and its key in the agent's `Config`.
const ATTRIBUTES: [(&str, &str); 5] = [
    ("consul.version", "Version"),
    ("consul.revision", "Revision"),
    ("consul.datacenter", "Datacenter"),
    ("consul.server", "Server"),
    ("unique.consul.name", "NodeName"),
];

#[derive(Deserialize)]
struct AgentSelf {
    #[serde(rename = "Config", default)]
    config: Map<String, Value>,
    #[serde(rename = "DebugConfig", default)]
    debug_config: Value,
    #[serde(rename = "Member", default)]
    member: Value,
}

impl AgentSelf {
    /// Where tasks can reach the agent's DNS. Its loopback is out of reach from a group's own network.
    fn dns_address(&self) -> Option<SocketAddr> {
        let reachable = |listener: &Value| {
            let mut address: SocketAddr = listener.as_str()?.strip_prefix("udp://")?.parse().ok()?;
            if address.ip().is_unspecified() {
                address.set_ip(self.member["Addr"].as_str()?.parse().ok()?);
            }
            Some(address).filter(|address| !address.ip().is_loopback())
        };
        self.debug_config["DNSAddrs"].as_array()?.iter().find_map(reachable)
    }
}

/// A service that the agent holds. Compare it by [`ServiceDefinition::matches`].
#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct AgentService {
    pub(crate) service: String,
    pub(crate) address: String,
    /// Wider than a port, since Consul does not check what other programs register.
    pub(crate) port: i64,
    pub(crate) tags: Option<Vec<String>>,
    pub(crate) meta: Option<Texts>,
}

/// A check that the agent holds.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct AgentCheck {
    pub(crate) status: String,
    pub(crate) output: String,
}

impl Consul {
    /// Succeeds if the agent answers and can reach its servers.
    pub async fn ping(&self) -> Result<(), ConsulError> {
        self.get::<String>("/v1/status/leader").await.map(drop)
    }

    /// The node attributes that describe the agent, such as `consul.version`.
    pub async fn attributes(&self) -> Result<Vec<(String, String)>, ConsulError> {
        let agent: AgentSelf = self.get("/v1/agent/self").await?;
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let of_config = ATTRIBUTES.iter().filter_map(|&(name, key)| Some((name, text(agent.config.get(key)?))));
        // Jobs use both names for the address, since Nomad has had both.
        let of_dns = agent.dns_address().into_iter().flat_map(|address| {
            let ip = address.ip().to_string();
            [
                ("unique.consul.dns.addr", ip.clone()),
                ("consul.dns.addr", ip),
                ("consul.dns.port", address.port().to_string()),
            ]
        });
        Ok(of_config.chain(of_dns).map(|(name, value)| (name.to_owned(), value)).collect())
    }

    pub(crate) async fn node_name(&self) -> Result<String, ConsulError> {
        let AgentSelf { config, .. } = self.get("/v1/agent/self").await?;
        Ok(config.get("NodeName").and_then(Value::as_str).unwrap_or_default().to_owned())
    }

    /// The agent's services, by id.
    pub async fn services(&self) -> Result<HashMap<String, AgentService>, ConsulError> {
        self.get("/v1/agent/services").await
    }

    /// The agent's checks, by id.
    pub async fn checks(&self) -> Result<HashMap<String, AgentCheck>, ConsulError> {
        self.get("/v1/agent/checks").await
    }

    /// Registers a service, or replaces it and its checks. The checks start with the health that they have in
    /// `current`, so that registering again takes nothing out of service.
    pub async fn register(&self, definition: &ServiceDefinition, current: &Registration) -> Result<(), ConsulError> {
        self.put("/v1/agent/service/register?replace-existing-checks=true", &definition.with_health(current)).await
    }

    pub async fn deregister(&self, service_id: &str) -> Result<(), ConsulError> {
        self.put(&format!("/v1/agent/service/deregister/{service_id}"), &()).await
    }

    /// Reports the result of a check that the node runs itself.
    pub async fn update_check(&self, check_id: &str, health: Health, output: &str) -> Result<(), ConsulError> {
        let result = json!({"Status": health.status(), "Output": output});
        self.put(&format!("/v1/agent/check/update/{check_id}"), &result).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_dns_address_is_one_that_a_task_can_reach() {
        let address = |listeners: &[&str]| {
            let agent = json!({"DebugConfig": {"DNSAddrs": listeners}, "Member": {"Addr": "192.0.2.1"}});
            serde_json::from_value::<AgentSelf>(agent).unwrap().dns_address().map(|address| address.to_string())
        };
        assert_eq!(address(&["tcp://0.0.0.0:1", "udp://0.0.0.0:8600"]).unwrap(), "192.0.2.1:8600");
        assert_eq!(address(&["udp://127.0.0.1:53", "udp://192.0.2.7:53"]).unwrap(), "192.0.2.7:53");
        assert_eq!(address(&["udp://127.0.0.1:8600"]), None);
    }
}
