//! Reads what a container has used from Docker's statistics.

use std::time::{Duration, Instant};

use bollard::models::ContainerStatsResponse;
use drover_driver::Usage;

/// What cgroup v1 and v2 call a container's resident memory.
const RESIDENT_KEYS: [&str; 2] = ["total_rss", "anon"];

pub(crate) fn usage(stats: ContainerStatsResponse) -> Option<Usage> {
    let cpu = stats.cpu_stats?.cpu_usage?;
    let memory = stats.memory_stats?;
    let resident = RESIDENT_KEYS.into_iter().find_map(|key| memory.stats.as_ref()?.get(key).copied());
    Some(Usage {
        at: Instant::now(),
        user: Duration::from_nanos(cpu.usage_in_usermode?),
        system: Duration::from_nanos(cpu.usage_in_kernelmode?),
        // A daemon that gives neither key has only a total, which counts the page cache in.
        resident_bytes: resident.or(memory.usage)?,
        processes: stats.pids_stats.and_then(|pids| pids.current).unwrap_or(0),
    })
}
