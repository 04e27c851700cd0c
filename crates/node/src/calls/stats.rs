//! Measures what the machine and its tasks use. Nothing is measured until somebody asks.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use drover_fs::blocking;
use drover_hooks::{AllocRef, TaskRef};
use drover_model::node::NodeInfo;
use drover_protocol::call::TaskStats;
use drover_protocol::usage::{AllocUsage, HostStats, NodeUsage, TaskUsage};
use futures_util::future::join_all;

use crate::alloc_runner::AllocHandle;
use crate::fingerprint::load::{self, CoreTimes};

/// The time between the two readings from which CPU use is worked out.
const WINDOW: Duration = Duration::from_millis(250);

/// Tasks that are not running are left out.
pub(super) async fn of_tasks(alloc: &AllocRef) -> BTreeMap<String, TaskStats> {
    let named = async |task: TaskRef| Some((task.name.to_string(), of_task(&task).await?));
    join_all(alloc.tasks().map(named).collect::<Vec<_>>()).await.into_iter().flatten().collect()
}

async fn of_task(task: &TaskRef) -> Option<TaskStats> {
    let driver = task.driver().ok()?;
    let earlier = driver.usage(&task.key()).await?;
    tokio::time::sleep(WINDOW).await;
    let usage = driver.usage(&task.key()).await?;
    let rate = usage.cpu_rate_since(&earlier);
    Some(TaskStats {
        user_percent: 100.0 * rate.user_cores,
        system_percent: 100.0 * rate.system_cores,
        mhz: (rate.user_cores + rate.system_cores) * core_mhz(&task.alloc.node()),
        resident_bytes: usage.resident_bytes,
        processes: usage.processes,
    })
}

pub(super) async fn of_node(
    info: Arc<NodeInfo>,
    alloc_dir: &Path,
    allocs: Vec<AllocHandle>,
    with_tasks: bool,
) -> NodeUsage {
    let allocs = join_all(allocs.iter().map(|handle| of_alloc(handle, with_tasks)));
    let (host, allocs) = tokio::join!(of_host(&info, alloc_dir), allocs);
    NodeUsage { info, host, allocs }
}

async fn of_host(info: &NodeInfo, alloc_dir: &Path) -> HostStats {
    let earlier = CoreTimes::now();
    tokio::time::sleep(WINDOW).await;
    let alloc_dir = alloc_dir.to_owned();
    HostStats {
        cores: CoreTimes::now().since(&earlier),
        core_mhz: core_mhz(info),
        memory: load::memory(),
        disk: blocking(move || load::disk(&alloc_dir)).await,
        uptime_seconds: load::uptime_seconds(),
    }
}

async fn of_alloc(handle: &AllocHandle, with_tasks: bool) -> AllocUsage {
    let alloc = handle.alloc();
    let progress = handle.progress.borrow().clone();
    let measured = if with_tasks && !progress.status.is_final() { of_tasks(&alloc).await } else { BTreeMap::new() };
    let usage = |(name, stats): (String, TaskStats)| {
        let task = alloc.group().task(&name)?;
        let restarts = progress.tasks.iter().find(|state| *state.name == name).map_or(0, |state| state.restarts);
        Some((name, TaskUsage { stats, cpu: alloc.cpu(task, &alloc.node()), memory: task.resources.memory, restarts }))
    };
    let resources = &alloc.placement.resources;
    AllocUsage {
        id: alloc.id(),
        job: alloc.job.key(),
        group: alloc.group().name.clone(),
        index: alloc.placement.index,
        status: progress.status,
        cpu: resources.cpu,
        memory: resources.memory,
        disk: resources.disk,
        tasks: measured.into_iter().filter_map(usage).collect(),
    }
}

fn core_mhz(info: &NodeInfo) -> f64 {
    info.capacity.cpu.0 as f64 / info.capacity.cores.len().max(1) as f64
}
