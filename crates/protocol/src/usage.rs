//! What a machine and its tasks are using, as its node measures when asked.

use std::collections::BTreeMap;
use std::sync::Arc;

use drover_model::alloc::progress::AllocStatus;
use drover_model::node::NodeInfo;
use drover_model::{AllocId, JobKey, Mhz, Mib};
use serde::{Deserialize, Serialize};

use crate::call::TaskStats;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeUsage {
    pub info: Arc<NodeInfo>,
    pub host: HostStats,
    /// Every allocation that the node still has, ended or not.
    pub allocs: Vec<AllocUsage>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct HostStats {
    pub cores: Vec<CoreStats>,
    /// The MHz that one busy core counts for.
    pub core_mhz: f64,
    pub memory: MemoryStats,
    /// The file system that holds the allocations' directories.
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
    /// Includes the caches that the kernel would give up.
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
    /// The CPU that is allocated to it.
    pub cpu: Mhz,
    pub memory: Mib,
    pub disk: Mib,
    /// The running tasks, if the call asked for them.
    pub tasks: BTreeMap<String, TaskUsage>,
}

/// The disk usage of an allocation's directory.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct AllocDisk {
    /// The group's `ephemeral_disk.size`.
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
    /// The CPU that the task asked for.
    pub cpu: Mhz,
    pub memory: Mib,
    pub restarts: u32,
}
