//! What a machine and its tasks are using, as its node measures when asked.

use std::collections::BTreeMap;
use std::sync::Arc;

use drover_model::node::NodeInfo;
use drover_model::progress::AllocStatus;
use drover_model::{AllocId, JobKey, Mhz, Mib};
use serde::{Deserialize, Serialize};

use crate::call::TaskStats;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeUsage {
    pub info: Arc<NodeInfo>,
    pub host: HostStats,
    /// All that the node still has, ended or not.
    pub allocs: Vec<AllocUsage>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct HostStats {
    pub cores: Vec<CoreStats>,
    /// What one busy core counts for.
    pub core_mhz: f64,
    pub memory: MemoryStats,
    /// The file system that holds the allocations' folders.
    pub disk: DiskStats,
    pub uptime_seconds: u64,
}

impl HostStats {
    pub fn mhz(&self) -> f64 {
        self.cores.iter().fold(0.0, |mhz, core| mhz + core.busy_percent / 100.0 * self.core_mhz)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct CoreStats {
    pub name: String,
    pub user_percent: f64,
    pub system_percent: f64,
    pub busy_percent: f64,
}

/// In bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct MemoryStats {
    pub total: u64,
    pub free: u64,
    /// With the caches that the kernel would give up.
    pub available: u64,
}

impl MemoryStats {
    pub fn used(self) -> u64 {
        self.total.saturating_sub(self.available)
    }
}

/// In bytes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct DiskStats {
    pub device: String,
    pub mount_point: String,
    pub size: u64,
    pub used: u64,
    pub available: u64,
    pub used_percent: f64,
    pub inodes_used_percent: f64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AllocUsage {
    pub id: AllocId,
    pub job: JobKey,
    pub group: String,
    #[serde(rename = "copy")]
    pub index: u32,
    pub status: AllocStatus,
    /// Its grant.
    pub cpu: Mhz,
    pub memory: Mib,
    pub disk: Mib,
    /// Those that run, if they were asked about.
    pub tasks: BTreeMap<String, TaskUsage>,
}

/// What an allocation's folder takes on its node's disk.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct AllocDisk {
    /// Its `ephemeral_disk.size`.
    pub size: Mib,
    pub used_bytes: u64,
}

impl AllocDisk {
    pub fn is_exceeded(self) -> bool {
        self.used_bytes.div_ceil(1 << 20) > self.size.0
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct TaskUsage {
    pub stats: TaskStats,
    /// What it asked for.
    pub cpu: Mhz,
    pub memory: Mib,
    pub restarts: u32,
}
