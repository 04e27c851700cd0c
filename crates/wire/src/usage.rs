//! What nodes, allocations and jobs are using now.

use std::collections::BTreeMap;
use std::sync::Arc;

use drover_model::{AllocId, Mib, NodeId, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::encoding::{blank, or_empty};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct HostStats {
    #[serde(rename = "CPU", deserialize_with = "or_empty")]
    pub cpu: Vec<CoreStats>,
    /// In MHz.
    #[serde(rename = "CPUTicksConsumed")]
    pub cpu_ticks_consumed: f64,
    pub memory: HostMemoryStats,
    #[serde(deserialize_with = "or_empty")]
    pub disk_stats: Vec<DiskStats>,
    pub alloc_dir_stats: DiskStats,
    /// In seconds.
    pub uptime: u64,
    pub timestamp: Timestamp,
}

/// The use of one core. All but `TotalTicks`, which is in MHz, are percentages.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct CoreStats {
    #[serde(rename = "CPU")]
    pub name: String,
    pub user: f64,
    pub system: f64,
    pub idle: f64,
    pub total: f64,
    pub total_percent: f64,
    pub total_ticks: f64,
}

/// In bytes.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct HostMemoryStats {
    pub total: u64,
    pub used: u64,
    pub free: u64,
    pub available: u64,
}

/// Sizes are in bytes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct DiskStats {
    pub device: String,
    pub mountpoint: String,
    pub size: u64,
    pub used: u64,
    pub available: u64,
    pub used_percent: f64,
    pub inodes_used_percent: f64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct AllocStatsQuery {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct AllocStats {
    pub resource_usage: ResourceUsage,
    #[serde(deserialize_with = "or_empty")]
    pub tasks: BTreeMap<String, TaskStats>,
    pub timestamp: Timestamp,
    /// Null if the node is too old to say, or too slow.
    pub ephemeral_disk: Option<EphemeralDiskStats>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct TaskStats {
    pub resource_usage: ResourceUsage,
    pub timestamp: Timestamp,
    /// Always null: drover does not measure single processes.
    pub pids: Option<BTreeMap<String, ResourceUsage>>,
    #[serde(default)]
    pub processes: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct ResourceUsage {
    pub cpu_stats: CpuStats,
    pub memory_stats: MemoryStats,
}

/// All but `TotalTicks`, which is in MHz, are percentages of one core.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct CpuStats {
    #[serde(deserialize_with = "or_empty")]
    pub measured: Vec<String>,
    pub percent: f64,
    pub system_mode: f64,
    pub user_mode: f64,
    pub total_ticks: f64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct MemoryStats {
    #[serde(deserialize_with = "or_empty")]
    pub measured: Vec<String>,
    /// In bytes.
    #[serde(rename = "RSS")]
    pub rss: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct EphemeralDiskStats {
    #[serde(rename = "SizeMB")]
    pub size_mb: Mib,
    pub used_bytes: u64,
    pub exceeded: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct UsageQuery {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub node_id: Option<NodeId>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct ClusterUsage {
    #[serde(deserialize_with = "or_empty")]
    pub jobs: Vec<JobUsage>,
    #[serde(deserialize_with = "or_empty")]
    pub nodes: Vec<NodeUsage>,
    /// The nodes that were asked and gave no figures.
    #[serde(deserialize_with = "or_empty")]
    pub silent: Vec<SilentNode>,
    /// How many more nodes there were to ask.
    pub not_asked: usize,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct SilentNode {
    #[serde(rename = "ID")]
    pub id: NodeId,
    pub name: String,
    pub reason: String,
}

/// CPU and memory in use, beside what was allocated.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Usage {
    #[serde(rename = "MHz")]
    pub mhz: f64,
    #[serde(rename = "GrantedMHz")]
    pub granted_mhz: u64,
    pub bytes: u64,
    pub granted_bytes: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct JobUsage {
    #[serde(rename = "ID")]
    pub id: Arc<str>,
    pub namespace: Arc<str>,
    #[serde(flatten)]
    pub usage: Usage,
    #[serde(deserialize_with = "or_empty")]
    pub allocations: Vec<AllocUsage>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct AllocUsage {
    #[serde(rename = "ID")]
    pub id: AllocId,
    pub name: String,
    pub node_name: String,
    #[serde(flatten)]
    pub usage: Usage,
}

/// The use of the whole machine, including what drover did not start.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct NodeUsage {
    #[serde(rename = "ID")]
    pub id: NodeId,
    pub name: String,
    pub allocation_count: usize,
    #[serde(flatten)]
    pub usage: Usage,
    #[serde(rename = "TotalMHz")]
    pub total_mhz: f64,
    pub total_bytes: u64,
    pub disk_used_percent: f64,
}
