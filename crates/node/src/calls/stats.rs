//! Measures what the machine and its tasks use. Nothing is measured until somebody asks.

use std::collections::BTreeMap;
use std::time::Duration;

use drover_model::node::NodeInfo;
use drover_protocol::call::TaskStats;
use drover_protocol::usage::{AllocUsage, HostStats, NodeUsage, TaskUsage};
use futures_util::future::join_all;

use crate::allocation::Allocation;
use crate::blocking::blocking;
use crate::fingerprint::load::{self, CoreTimes};
use crate::runner::Handle;
use crate::site::Site;

/// How long the use of the CPU is watched.
const WINDOW: Duration = Duration::from_millis(250);

/// Tasks that are not running are left out.
pub(super) async fn of_tasks(site: &Site, work: &Allocation) -> BTreeMap<String, TaskStats> {
    let core_mhz = core_mhz(&site.info());
    let tasks = work.group().tasks.iter().map(|task| async move {
        let (driver, key) = (site.driver(work, &task.name).ok()?, work.task_key(&task.name));
        let earlier = driver.usage(key.clone()).await?;
        tokio::time::sleep(WINDOW).await;
        Some((task.name.clone(), driver.usage(key).await?.since(earlier, core_mhz)))
    });
    join_all(tasks).await.into_iter().flatten().collect()
}

pub(super) async fn of_node(site: &Site, allocs: Vec<Handle>, tasks: bool) -> NodeUsage {
    let allocs = join_all(allocs.iter().map(|alloc| of_alloc(site, alloc, tasks)));
    let (host, allocs) = tokio::join!(of_host(site), allocs);
    NodeUsage { info: site.info(), host, allocs }
}

async fn of_host(site: &Site) -> HostStats {
    let earlier = CoreTimes::now();
    tokio::time::sleep(WINDOW).await;
    let (cores, folder) = (CoreTimes::now().since(&earlier), site.config.alloc_dir.clone());
    HostStats {
        cores,
        core_mhz: core_mhz(&site.info()),
        memory: load::memory(),
        disk: blocking(move || load::disk(&folder)).await,
        uptime_seconds: load::uptime_seconds(),
    }
}

async fn of_alloc(site: &Site, alloc: &Handle, with_tasks: bool) -> AllocUsage {
    let (work, progress) = (alloc.orders.borrow().work.clone(), alloc.progress.borrow().clone());
    let measured =
        if with_tasks && !progress.status.is_final() { of_tasks(site, &work).await } else { BTreeMap::new() };
    let usage = |(name, stats): (String, TaskStats)| {
        let task = work.group().task(&name)?;
        let restarts = progress.tasks.iter().find(|state| *state.name == name).map_or(0, |state| state.restarts);
        Some((name, TaskUsage { stats, cpu: work.cpu(task, &site.info()), memory: task.resources.memory, restarts }))
    };
    let grant = &work.placement.resources;
    AllocUsage {
        id: work.id(),
        job: work.job.key(),
        group: work.group().name.clone(),
        index: work.placement.index,
        status: progress.status,
        cpu: grant.cpu,
        memory: grant.memory,
        disk: grant.disk,
        tasks: measured.into_iter().filter_map(usage).collect(),
    }
}

fn core_mhz(info: &NodeInfo) -> f64 {
    info.capacity.cpu.0 as f64 / info.capacity.cores.len().max(1) as f64
}
