//! What a node has and what an allocation was given, in the several shapes that Nomad's clients read.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use drover_model::{Mhz, Mib};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::encoding::or_empty;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct MemoryResources {
    #[serde(rename = "MemoryMB")]
    pub memory_mb: Mib,
    #[serde(rename = "MemoryMaxMB", skip_serializing_if = "Option::is_none")]
    pub memory_max_mb: Option<Mib>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct DiskResources {
    #[serde(rename = "DiskMB")]
    pub disk_mb: Mib,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct AllocatedResources {
    #[serde(deserialize_with = "or_empty")]
    pub tasks: BTreeMap<String, TaskResources>,
    pub shared: SharedResources,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct TaskResources {
    pub cpu: TaskCpu,
    pub memory: MemoryResources,
    #[serde(deserialize_with = "or_empty")]
    pub networks: Vec<AllocNetwork>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct TaskCpu {
    pub cpu_shares: Mhz,
    #[serde(deserialize_with = "or_empty")]
    pub reserved_cores: Vec<u16>,
}

/// What belongs to the task group, and not to one task.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct SharedResources {
    #[serde(rename = "DiskMB")]
    pub disk_mb: Mib,
    #[serde(deserialize_with = "or_empty")]
    pub networks: Vec<AllocNetwork>,
    #[serde(deserialize_with = "or_empty")]
    pub ports: Vec<AllocPort>,
}

/// The ports that an allocation has on one address.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct AllocNetwork {
    #[serde(rename = "IP")]
    pub ip: IpAddr,
    #[serde(deserialize_with = "or_empty")]
    pub reserved_ports: Vec<AllocPort>,
    #[serde(deserialize_with = "or_empty")]
    pub dynamic_ports: Vec<AllocPort>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct AllocPort {
    pub label: String,
    pub value: u16,
    pub to: i32,
    #[serde(rename = "HostIP")]
    pub host_ip: IpAddr,
}

/// Nomad's older shape, for a whole allocation or for one task.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct FlatResources {
    #[serde(rename = "CPU")]
    pub cpu: Mhz,
    pub cores: usize,
    #[serde(flatten)]
    pub memory: MemoryResources,
    #[serde(rename = "DiskMB")]
    pub disk_mb: Mib,
    #[serde(deserialize_with = "or_empty")]
    pub networks: Vec<AllocNetwork>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct NodeResources {
    pub cpu: NodeCpu,
    pub memory: MemoryResources,
    pub disk: DiskResources,
    #[serde(deserialize_with = "or_empty")]
    pub networks: Vec<NodeNetwork>,
    pub min_dynamic_port: u16,
    pub max_dynamic_port: u16,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct NodeCpu {
    pub cpu_shares: Mhz,
    pub total_cpu_cores: usize,
    #[serde(deserialize_with = "or_empty")]
    pub reservable_cpu_cores: BTreeSet<u16>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct NodeNetwork {
    pub mode: String,
    pub device: String,
    #[serde(rename = "IP")]
    pub ip: IpAddr,
}

/// What a node keeps for itself.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct ReservedResources {
    pub cpu: ReservedCpu,
    pub memory: MemoryResources,
    pub disk: DiskResources,
    pub networks: ReservedNetworks,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct ReservedCpu {
    pub cpu_shares: Mhz,
    #[serde(deserialize_with = "or_empty")]
    pub reserved_cpu_cores: BTreeSet<u16>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct ReservedNetworks {
    /// Such as `22,8000-8100`.
    pub reserved_host_ports: String,
}
