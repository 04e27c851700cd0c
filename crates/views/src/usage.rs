//! What nodes, allocations and tasks are using, from the figures that nodes report.

use drover_model::alloc::alloc_name;
use drover_model::node::Node;
use drover_model::{JobKey, Timestamp};
use drover_protocol::{call, usage as reported};
use drover_wire::usage::{
    AllocUsage, CoreStats, CpuStats, DiskStats, HostMemoryStats, HostStats, JobUsage, MemoryStats, NodeUsage,
    ResourceUsage, Usage,
};

pub fn host(host: &reported::HostStats, now: Timestamp) -> HostStats {
    let cores = host.cores.iter().map(|core| CoreStats {
        name: core.name.clone(),
        user: core.user_percent,
        system: core.system_percent,
        idle: 100.0 - core.busy_percent,
        total: core.busy_percent,
        total_percent: core.busy_percent,
        total_ticks: core.busy_percent / 100.0 * host.core_mhz,
    });
    let reported::DiskStats { device, mount_point, size, used, available, used_percent, inodes_used_percent } =
        host.disk.clone();
    let disk = DiskStats { device, mountpoint: mount_point, size, used, available, used_percent, inodes_used_percent };
    let memory = host.memory;
    HostStats {
        cpu: cores.collect(),
        cpu_ticks_consumed: host.mhz(),
        memory: HostMemoryStats {
            total: memory.total,
            used: memory.used(),
            free: memory.free,
            available: memory.available,
        },
        disk_stats: vec![disk.clone()],
        alloc_dir_stats: disk,
        uptime: host.uptime_seconds,
        timestamp: now,
    }
}

/// The sum of what `tasks` use.
pub fn resource_usage<'a>(tasks: impl IntoIterator<Item = &'a call::TaskStats>) -> ResourceUsage {
    let measured = ["System Mode", "User Mode", "Percent"].map(str::to_owned).into();
    let mut cpu_stats = CpuStats { measured, percent: 0.0, system_mode: 0.0, user_mode: 0.0, total_ticks: 0.0 };
    let mut memory_stats = MemoryStats { measured: vec!["RSS".into()], rss: 0 };
    for task in tasks {
        cpu_stats.user_mode += task.user_percent;
        cpu_stats.system_mode += task.system_percent;
        cpu_stats.total_ticks += task.mhz;
        memory_stats.rss = memory_stats.rss.saturating_add(task.resident_bytes);
    }
    cpu_stats.percent = cpu_stats.user_mode + cpu_stats.system_mode;
    ResourceUsage { cpu_stats, memory_stats }
}

fn add_alloc(mut total: Usage, alloc: &reported::AllocUsage) -> Usage {
    total.granted_mhz = total.granted_mhz.saturating_add(alloc.cpu.0);
    total.granted_bytes = total.granted_bytes.saturating_add(alloc.memory.0.saturating_mul(1 << 20));
    for task in alloc.tasks.values() {
        total.mhz += task.stats.mhz;
        total.bytes = total.bytes.saturating_add(task.stats.resident_bytes);
    }
    total
}

/// `allocs` are the job's, each with its node.
pub fn job(key: &JobKey, allocs: &[(&Node, &reported::AllocUsage)]) -> JobUsage {
    let allocations = allocs.iter().map(|(node, alloc)| AllocUsage {
        id: alloc.id,
        name: alloc_name(&alloc.job, &alloc.group, alloc.index),
        node_name: node.info.name.clone(),
        usage: add_alloc(Usage::default(), alloc),
    });
    JobUsage {
        id: key.id.clone(),
        namespace: key.namespace.clone(),
        usage: allocs.iter().map(|&(_, alloc)| alloc).fold(Usage::default(), add_alloc),
        allocations: allocations.collect(),
    }
}

pub fn node(reported::NodeUsage { info, host, allocs }: &reported::NodeUsage) -> NodeUsage {
    let live = allocs.iter().filter(|alloc| !alloc.status.is_final());
    NodeUsage {
        id: info.id,
        name: info.name.clone(),
        allocation_count: live.clone().count(),
        usage: Usage { mhz: host.mhz(), bytes: host.memory.used(), ..live.fold(Usage::default(), add_alloc) },
        total_mhz: host.core_mhz * host.cores.len() as f64,
        total_bytes: host.memory.total,
        disk_used_percent: host.disk.used_percent,
    }
}
