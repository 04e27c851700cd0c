//! What a group asks of its network.

use std::net::IpAddr;

use drover_model::isolation::Isolation;
use drover_model::job::interpolate::Filled;
use serde::{Deserialize, Serialize};

/// A group's `network` block, with its ports assigned and its `${...}` filled in.
#[derive(Default)]
pub struct NetworkSpec {
    /// `none`, `bridge` or `cni/NAME`.
    pub mode: String,
    pub ports: Vec<PortMapping>,
    /// Whether the job's namespace is in the node's `trusted_namespaces`.
    pub is_trusted: bool,
    /// Chooses the bridge. CNI plugins are told of it, and of the next three.
    pub job_namespace: String,
    pub region: String,
    pub job_id: String,
    pub group: String,
    /// The `args` of the `cni` block.
    pub cni_args: Vec<(String, Filled)>,
}

/// A port of the node, and the one in the group's network that it leads to.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct PortMapping {
    pub host_ip: IpAddr,
    pub host_port: u16,
    pub container_port: u16,
}

/// A [`PortMapping`] with the node's settings applied, as it is stored.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct PublishedPort {
    #[serde(rename = "ip")]
    pub host_ip: IpAddr,
    /// Whether it is open on the node's other addresses too.
    #[serde(rename = "everywhere")]
    pub on_all_addresses: bool,
    #[serde(rename = "outer")]
    pub host_port: u16,
    #[serde(rename = "inner")]
    pub container_port: u16,
}

/// The ports of a bridge group, as they were when its network was created.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Published {
    pub ports: Vec<PublishedPort>,
    /// Whether the job's namespace was trusted, and so may take ports of the node's loopback.
    pub is_trusted: bool,
    /// Whether release 0.2 connected the group, without the rules that isolate its bridge.
    pub is_adopted: bool,
}

impl Published {
    pub(crate) fn new(ports: &[PortMapping], is_trusted: bool, config: &Isolation) -> Self {
        Self {
            ports: ports.iter().map(|port| port.publish(config.bind_wildcard)).collect(),
            is_trusted,
            is_adopted: false,
        }
    }
}

impl PortMapping {
    /// A port at a loopback address stays there, whatever the setting.
    pub(crate) fn publish(self, on_all_addresses: bool) -> PublishedPort {
        let Self { host_ip, host_port, container_port } = self;
        PublishedPort {
            host_ip,
            on_all_addresses: on_all_addresses && !host_ip.is_loopback(),
            host_port,
            container_port,
        }
    }
}
