//! What machines and jobs are using.

use drover_model::alloc::alloc_name;
use drover_model::node::Node;
use drover_model::{AllocId, JobKey, Mib, NodeId, Timestamp};
use drover_protocol::usage::{AllocUsage, DiskStats, HostStats, NodeUsage};
use serde::Serialize;

use crate::form::Described;

pub(crate) fn bytes(size: Mib) -> u64 {
    size.0.saturating_mul(1 << 20)
}

/// Nomad's `HostStats`.
#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct HostView<'a> {
    #[serde(rename = "CPU")]
    cores: Vec<CoreView<'a>>,
    #[serde(rename = "CPUTicksConsumed")]
    mhz: f64,
    memory: MemoryView,
    disk_stats: [DiskView<'a>; 1],
    alloc_dir_stats: DiskView<'a>,
    uptime: u64,
    timestamp: Timestamp,
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
struct CoreView<'a> {
    #[serde(rename = "CPU")]
    name: &'a str,
    user: f64,
    system: f64,
    idle: f64,
    total: f64,
    total_percent: f64,
    total_ticks: f64,
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
struct MemoryView {
    total: u64,
    used: u64,
    free: u64,
    available: u64,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "PascalCase")]
struct DiskView<'a> {
    device: &'a str,
    mountpoint: &'a str,
    size: u64,
    used: u64,
    available: u64,
    used_percent: f64,
    inodes_used_percent: f64,
}

impl<'a> HostView<'a> {
    pub(crate) fn new(host: &'a HostStats, now: Timestamp) -> Self {
        let cores = host.cores.iter().map(|core| CoreView {
            name: &core.name,
            user: core.user_percent,
            system: core.system_percent,
            idle: 100.0 - core.busy_percent,
            total: core.busy_percent,
            total_percent: core.busy_percent,
            total_ticks: core.busy_percent / 100.0 * host.core_mhz,
        });
        let DiskStats { ref device, ref mount_point, size, used, available, used_percent, inodes_used_percent } =
            host.disk;
        let disk =
            DiskView { device, mountpoint: mount_point, size, used, available, used_percent, inodes_used_percent };
        let memory = host.memory;
        Self {
            cores: cores.collect(),
            mhz: host.mhz(),
            memory: MemoryView {
                total: memory.total,
                used: memory.used(),
                free: memory.free,
                available: memory.available,
            },
            disk_stats: [disk],
            alloc_dir_stats: disk,
            uptime: host.uptime_seconds,
            timestamp: now,
        }
    }
}

#[derive(Default, Serialize, Described)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct UsageView<'a> {
    pub jobs: Vec<JobUse<'a>>,
    pub nodes: Vec<NodeUse<'a>>,
    /// The nodes that were asked and gave no figures.
    pub silent: Vec<Silent<'a>>,
    /// How many more nodes there were to ask.
    pub not_asked: usize,
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Silent<'a> {
    #[serde(rename = "ID")]
    pub id: NodeId,
    pub name: &'a str,
    pub reason: &'a str,
}

/// What is used, beside what was granted.
#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "PascalCase")]
struct Use {
    #[serde(rename = "MHz")]
    mhz: f64,
    #[serde(rename = "GrantedMHz")]
    granted_mhz: u64,
    bytes: u64,
    granted_bytes: u64,
}

impl Use {
    fn add(mut self, alloc: &AllocUsage) -> Self {
        self.granted_mhz = self.granted_mhz.saturating_add(alloc.cpu.0);
        self.granted_bytes = self.granted_bytes.saturating_add(bytes(alloc.memory));
        for task in alloc.tasks.values() {
            self.mhz += task.stats.mhz;
            self.bytes = self.bytes.saturating_add(task.stats.resident_bytes);
        }
        self
    }
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct JobUse<'a> {
    #[serde(rename = "ID")]
    id: &'a str,
    namespace: &'a str,
    #[serde(flatten)]
    total: Use,
    allocations: Vec<AllocUse<'a>>,
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
struct AllocUse<'a> {
    #[serde(rename = "ID")]
    id: AllocId,
    name: String,
    node_name: &'a str,
    #[serde(flatten)]
    total: Use,
}

impl<'a> JobUse<'a> {
    pub(crate) fn new(job: &'a JobKey) -> Self {
        Self { id: &job.id, namespace: &job.namespace, total: Use::default(), allocations: Vec::new() }
    }

    pub(crate) fn add(&mut self, node: &'a Node, alloc: &AllocUsage) {
        let (name, total) = (alloc_name(&alloc.job, &alloc.group, alloc.index), Use::default().add(alloc));
        self.allocations.push(AllocUse { id: alloc.id, name, node_name: &node.info.name, total });
        self.total = self.total.add(alloc);
    }
}

/// Its use is the whole machine's, with what drover did not start.
#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct NodeUse<'a> {
    #[serde(rename = "ID")]
    id: NodeId,
    name: &'a str,
    allocation_count: usize,
    #[serde(flatten)]
    total: Use,
    #[serde(rename = "TotalMHz")]
    total_mhz: f64,
    total_bytes: u64,
    disk_used_percent: f64,
}

impl<'a> NodeUse<'a> {
    pub(crate) fn new(NodeUsage { info, host, allocs }: &'a NodeUsage) -> Self {
        let unended = allocs.iter().filter(|alloc| !alloc.status.is_final());
        Self {
            id: info.id,
            name: &info.name,
            allocation_count: unended.clone().count(),
            total: Use { mhz: host.mhz(), bytes: host.memory.used(), ..unended.fold(Use::default(), Use::add) },
            total_mhz: host.core_mhz * host.cores.len() as f64,
            total_bytes: host.memory.total,
            disk_used_percent: host.disk.used_percent,
        }
    }
}
