//! What running tasks use.

use crate::support::jobs::await_alloc;
use crate::support::jobspec::{job, task};
use crate::support::{Cluster, until_some};

#[test]
fn a_tasks_processes_are_measured_together() {
    let cluster = Cluster::single("");
    cluster.run_job(&job("service", &[&task("t", "sleep 8402 & while :; do :; done", "")]));
    let alloc = await_alloc(&cluster, "running");
    let stats = until_some("both processes are counted, and one is busy", || {
        let stats = cluster.live().try_get(&format!("/v1/client/allocation/{alloc}/stats"))?;
        let is_busy = stats["ResourceUsage"]["CpuStats"]["Percent"].as_f64()? > 0.0;
        (is_busy && stats["Tasks"]["t"]["Processes"] == 2).then_some(stats)
    });
    let resident = stats["Tasks"]["t"]["ResourceUsage"]["MemoryStats"]["RSS"].as_u64().unwrap();
    assert!((100_000..50_000_000).contains(&resident), "{stats}");
    assert!(cluster.cli(&["alloc", "status", "-stats", &alloc]).ok().contains("2 processes"));
}
