//! Reads what a container has used from Docker's statistics.

use std::time::{Duration, Instant};

use serde_json::Value;

use super::engine::Engine;
use crate::driver::Usage;

pub(super) async fn usage(engine: &Engine, container: &str) -> Option<Usage> {
    let request = engine.get(format!("/containers/{container}/stats")).with("stream", false).with("one-shot", true);
    let stats: Value = request.read().await.ok()?;
    let (cpu, memory) = (&stats["cpu_stats"]["cpu_usage"], &stats["memory_stats"]);
    // By the names of cgroup v1 and v2. A daemon that gives neither counts the page cache in.
    let resident = [&memory["stats"]["total_rss"], &memory["stats"]["anon"], &memory["usage"]];
    Some(Usage {
        at: Instant::now(),
        user: Duration::from_nanos(cpu["usage_in_usermode"].as_u64()?),
        system: Duration::from_nanos(cpu["usage_in_kernelmode"].as_u64()?),
        resident_bytes: resident.into_iter().find_map(Value::as_u64)?,
        processes: stats["pids_stats"]["current"].as_u64().unwrap_or(0),
    })
}
