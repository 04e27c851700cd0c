//! The metrics of an agent's own node.

use drover_model::alloc::progress::AllocStatus;
use drover_protocol::usage::{AllocUsage, HostStats, NodeUsage, TaskUsage};

use crate::gauges::{Gauges, Labels};

/// Adds the metrics of the agent's own node. `is_in_touch` says whether it has a session with the leader.
pub fn measure_node(gauges: &mut Gauges, usage: &NodeUsage, is_in_touch: bool) {
    let info = &usage.info;
    let id = info.id.to_string();
    let class = if info.class.is_empty() { "none" } else { &info.class };
    let node = [("datacenter", &*info.datacenter), ("node_class", class), ("node_id", &id), ("node_pool", &info.pool)];
    gauges.gauge("drover.client.in_touch", "Whether the node has a session with the leader.").add(&node, is_in_touch);
    of_capacity(gauges, &node, usage);
    of_host(gauges, &node, &usage.host);
    for alloc in &usage.allocs {
        for (name, task) in &alloc.tasks {
            of_task(gauges, alloc, name, task);
        }
    }
}

fn of_capacity(gauges: &mut Gauges, node: &Labels<'_>, NodeUsage { info, allocs, .. }: &NodeUsage) {
    let unended = allocs.iter().filter(|alloc| !alloc.status.is_final());
    let allocated = |part: fn(&AllocUsage) -> u64| unended.clone().map(part).sum::<u64>();
    let cpu = allocated(|alloc| alloc.cpu.0);
    let memory = allocated(|alloc| alloc.memory.0);
    let disk = allocated(|alloc| alloc.disk.0);
    let all = &info.capacity;
    let reserved = &info.reserved;
    let count = |status| allocs.iter().filter(|alloc| alloc.status == status).count() as u64;
    let ended = (allocs.len() - unended.count()) as u64;
    for (name, help, value) in [
        ("nomad.client.allocated.cpu", "MHz granted to allocations.", cpu),
        ("nomad.client.allocated.memory", "MiB of memory granted to allocations.", memory),
        ("nomad.client.allocated.disk", "MiB of disk granted to allocations.", disk),
        ("nomad.client.unallocated.cpu", "MHz left to grant.", (all.cpu - reserved.cpu).0.saturating_sub(cpu)),
        (
            "nomad.client.unallocated.memory",
            "MiB of memory left.",
            (all.memory - reserved.memory).0.saturating_sub(memory),
        ),
        ("nomad.client.unallocated.disk", "MiB of disk left.", (all.disk - reserved.disk).0.saturating_sub(disk)),
        ("nomad.client.allocations.pending", "Allocations that have not started.", count(AllocStatus::Pending)),
        ("nomad.client.allocations.running", "Allocations that run.", count(AllocStatus::Running)),
        ("nomad.client.allocations.terminal", "Allocations that have ended, and are still kept.", ended),
    ] {
        gauges.gauge(name, help).add(node, value as f64);
    }
}

fn of_host(
    gauges: &mut Gauges,
    node: &Labels<'_>,
    HostStats { cores, core_mhz, memory, disk, uptime_seconds }: &HostStats,
) {
    for (name, help, value) in [
        ("nomad.client.uptime", "Seconds since the machine started.", *uptime_seconds),
        ("nomad.client.host.memory.total", "Bytes of memory.", memory.total),
        ("nomad.client.host.memory.used", "Bytes of memory that are not available.", memory.used()),
        ("nomad.client.host.memory.free", "Bytes of memory that hold nothing.", memory.free),
        ("nomad.client.host.memory.available", "Bytes of memory that are free or can be freed.", memory.available),
    ] {
        gauges.gauge(name, help).add(node, value as f64);
    }
    let labels = [node, &[("disk", &disk.device)]].concat();
    for (name, help, value) in [
        ("nomad.client.host.disk.size", "Bytes in the allocations' file system.", disk.size as f64),
        ("nomad.client.host.disk.used", "Bytes used there.", disk.used as f64),
        ("nomad.client.host.disk.available", "Bytes available there.", disk.available as f64),
        ("nomad.client.host.disk.used_percent", "Percent of its bytes that are used.", disk.used_percent),
        ("nomad.client.host.disk.inodes_percent", "Percent of its inodes that are used.", disk.inodes_used_percent),
    ] {
        gauges.gauge(name, help).add(&labels, value);
    }
    for core in cores {
        let labels = [node, &[("cpu", &core.name)]].concat();
        let busy = core.busy_percent;
        for (name, help, value) in [
            ("nomad.client.host.cpu.user", "Percent of a core's time in programs.", core.user_percent),
            ("nomad.client.host.cpu.system", "Percent of a core's time in the kernel.", core.system_percent),
            ("nomad.client.host.cpu.idle", "Percent of a core's time that is idle.", 100.0 - busy),
            ("nomad.client.host.cpu.total_percent", "Percent of a core's time that is busy.", busy),
            ("nomad.client.host.cpu.total_ticks", "MHz used of a core.", busy / 100.0 * core_mhz),
        ] {
            gauges.gauge(name, help).add(&labels, value);
        }
    }
}

fn of_task(
    gauges: &mut Gauges,
    alloc: &AllocUsage,
    name: &str,
    &TaskUsage { stats, cpu, memory, restarts }: &TaskUsage,
) {
    let id = alloc.id.to_string();
    let job = &alloc.job;
    let percent = stats.user_percent + stats.system_percent;
    let labels = [
        ("alloc_id", &*id),
        ("job", &job.id),
        ("namespace", &job.namespace),
        ("task", name),
        ("task_group", &alloc.group),
    ];
    for (name, help, value) in [
        ("nomad.client.allocs.cpu.allocated", "MHz granted to a task.", cpu.0 as f64),
        ("nomad.client.allocs.cpu.total_ticks", "MHz that a task uses.", stats.mhz),
        ("nomad.client.allocs.cpu.total_percent", "Percent of one core that a task uses.", percent),
        ("nomad.client.allocs.cpu.user", "The part of that in its programs.", stats.user_percent),
        ("nomad.client.allocs.cpu.system", "The part of that in the kernel.", stats.system_percent),
        (
            "nomad.client.allocs.memory.allocated",
            "Bytes of memory granted to a task.",
            memory.0.saturating_mul(1 << 20) as f64,
        ),
        ("nomad.client.allocs.memory.rss", "Bytes of memory that a task has resident.", stats.resident_bytes as f64),
        ("drover.task.restarts", "How often a task has restarted in its allocation.", restarts.into()),
    ] {
        gauges.gauge(name, help).add(&labels, value);
    }
}
