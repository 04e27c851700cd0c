//! Machines that run work.

pub mod admission;
pub mod drain;
pub(crate) mod facts;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::node::admission::AdmissionSettings;
use crate::node::drain::Drain;
use crate::privilege::Privilege;
use crate::volume::HostVolume;
use crate::{Mhz, Mib, NodeId, Stamp, Timestamp};

/// The host network of a port that names none.
pub const DEFAULT_HOST_NETWORK: &str = "default";

/// A node as the servers know it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub info: Arc<NodeInfo>,
    pub status: NodeStatus,
    pub status_since: Timestamp,
    /// Whether new work may be placed here. Work that is here already is not affected.
    pub eligible: bool,
    /// The latest drain. The node is not eligible while that is under way.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drain: Option<Arc<Drain>>,
    pub created: Stamp,
    pub modified: Stamp,
}

impl Node {
    pub fn id(&self) -> NodeId {
        self.info.id
    }

    /// The drain that is under way.
    pub fn draining(&self) -> Option<&Arc<Drain>> {
        self.drain.as_ref().filter(|drain| drain.is_active())
    }

    /// Whether the scheduler may place allocations here.
    pub fn is_schedulable(&self) -> bool {
        self.eligible && self.status == NodeStatus::Ready
    }
}

/// Whether the servers hear from a node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum NodeStatus {
    Ready,
    /// The node has missed its heartbeats. Its tasks may well be running still.
    Down,
}

/// What a node says about itself.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeInfo {
    pub id: NodeId,
    pub name: String,
    pub region: String,
    pub datacenter: String,
    pub class: String,
    pub pool: String,
    /// `host:port` of the agent's HTTP API.
    pub http_address: String,
    pub http_tls: bool,
    /// The node's fingerprint: the `attr.*` names, without that prefix.
    pub attributes: BTreeMap<String, String>,
    pub meta: BTreeMap<String, String>,
    pub drivers: BTreeMap<String, DriverHealth>,
    /// What the node's settings grant to the tasks of each driver.
    #[serde(default, rename = "permits")]
    pub privileges: BTreeMap<String, BTreeSet<Privilege>>,
    /// The network modes that need something of a node: `bridge`, `none` and each `cni/NAME`.
    #[serde(default)]
    pub networks: BTreeMap<String, DriverHealth>,
    /// The host volumes, by the name that is their `source` in a job.
    #[serde(default)]
    pub volumes: BTreeMap<String, HostVolume>,
    pub capacity: Capacity,
    /// The part of `capacity` that is kept from tasks.
    pub reserved: Reserved,
    /// `None` for a node of format 2, and for every node until the servers are on format 3. Any job may be placed there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub admission: Option<Box<AdmissionSettings>>,
}

/// Whether a driver, or a network mode, works on a node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum DriverHealth {
    Healthy,
    /// No new tasks that need it are placed on the node, for this reason.
    Unusable(String),
}

/// All that a machine has.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Capacity {
    pub cpu: Mhz,
    /// The cores that a task may be given for itself. Each stands for an equal share of `cpu`.
    pub cores: BTreeSet<u16>,
    pub memory: Mib,
    pub disk: Mib,
    pub addresses: Vec<HostAddress>,
    pub dynamic_ports: RangeInclusive<u16>,
}

impl Default for Capacity {
    fn default() -> Self {
        Self {
            cpu: Mhz(0),
            cores: BTreeSet::new(),
            memory: Mib(0),
            disk: Mib(0),
            addresses: Vec::new(),
            dynamic_ports: 20_000..=32_000,
        }
    }
}

/// An address at which tasks may be given ports.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct HostAddress {
    /// The name that a port's `host_network` knows it by.
    pub network: String,
    pub device: String,
    pub ip: IpAddr,
    /// The ports that are kept from tasks at this address, besides the node's own reserved ports.
    pub reserved_ports: Vec<RangeInclusive<u16>>,
}

/// The resources that a node keeps for itself.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Reserved {
    pub cpu: Mhz,
    pub cores: BTreeSet<u16>,
    pub memory: Mib,
    pub disk: Mib,
    pub ports: Vec<RangeInclusive<u16>>,
}

/// A named set of nodes. A job runs in one.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct NodePool {
    pub name: String,
    pub description: String,
    pub meta: BTreeMap<String, String>,
}
