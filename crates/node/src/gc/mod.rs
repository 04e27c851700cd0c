//! Garbage collection: looks over the finished allocations, and removes what `policy` chooses.

mod policy;

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::time::Duration;

use drover_fs::blocking_unbounded;
use drover_hooks::AllocRef;
use drover_model::alloc::progress::AllocStatus;
use drover_model::{AllocId, Timestamp};
use drover_protocol::Clock;
use drover_storage::{Amount, Space, measure};
use parking_lot::Mutex;

pub(crate) use self::policy::Pressure;
use self::policy::{Candidate, Footprint, Removal};
use crate::alloc_runner::AllocHandle;
use crate::config::GcConfig;
use crate::manager::ManagerHandle;

/// Allocations that end one after another share a pass, unless `gc_interval` is shorter still.
const PAUSE_MIN: Duration = Duration::from_secs(1);

pub(crate) struct Collector {
    config: GcConfig,
    alloc_dir: PathBuf,
    disk_space: fn(&Path) -> Space,
    manager: ManagerHandle,
    clock: Clock,
    /// A finished allocation does not grow, so each is measured once.
    footprints: Mutex<HashMap<AllocId, Footprint>>,
}

struct Finished {
    alloc: AllocRef,
    at: Timestamp,
    has_failed: bool,
}

impl Finished {
    fn of(handle: &AllocHandle) -> Option<Self> {
        let progress = handle.progress.borrow();
        let at = progress.tasks.iter().filter_map(|task| task.finished).max().filter(|_| progress.status.is_final())?;
        Some(Self { alloc: handle.alloc(), at, has_failed: progress.status == AllocStatus::Failed })
    }

    /// The footprint is measured only if the disk runs short.
    fn to_candidate(&self) -> Candidate {
        Candidate {
            id: self.alloc.id(),
            finished: self.at,
            failed: self.has_failed,
            has_sticky_data: self.alloc.has_sticky_data(),
            footprint: Footprint::default(),
        }
    }
}

impl Collector {
    /// How full the disk that holds the allocations is.
    pub(crate) fn space(&self) -> Space {
        (self.disk_space)(&self.alloc_dir)
    }

    pub(crate) fn new(
        config: GcConfig,
        alloc_dir: PathBuf,
        disk_space: fn(&Path) -> Space,
        manager: ManagerHandle,
        clock: Clock,
    ) -> Self {
        Self { config, alloc_dir, disk_space, manager, clock, footprints: Mutex::default() }
    }

    pub(crate) async fn run(&self) -> Infallible {
        let interval = self.config.interval;
        let mut pause = interval.min(PAUSE_MIN);
        loop {
            tokio::time::sleep(pause).await;
            pause = self.collect(Pressure::Routine).await.max(PAUSE_MIN).min(interval);
        }
    }

    /// Makes one pass. Returns the time until the next allocation has been finished for `gc_interval`.
    pub(crate) async fn collect(&self, pressure: Pressure) -> Duration {
        let handles = self.manager.allocs().await.unwrap_or_default();
        let finished = handles.iter().filter_map(Finished::of);
        let finished: BTreeMap<_, _> = finished.map(|finished| (finished.alloc.id(), finished)).collect();
        self.footprints.lock().retain(|id, _| finished.contains_key(id));
        let config = &self.config;
        let now = self.clock.now();
        let mut candidates: Vec<_> = finished.values().map(Finished::to_candidate).collect();
        if pressure == Pressure::Routine {
            let over: BTreeMap<_, _> = policy::over_count(&candidates, config, now).into_iter().collect();
            for (id, removal) in &over {
                self.remove(&finished[id].alloc, *removal).await;
            }
            candidates.retain(|candidate| !over.contains_key(&candidate.id));
        }
        let space = self.space();
        if !policy::excess(space, config, pressure).is_zero() {
            for candidate in &mut candidates {
                candidate.footprint = self.footprint(&finished[&candidate.id].alloc).await;
            }
            for (id, removal) in policy::for_space(&candidates, space, config, pressure, now) {
                self.remove(&finished[&id].alloc, removal).await;
            }
        }
        let waits = finished.values().filter_map(|finished| config.interval.checked_sub(now.since(finished.at)));
        waits.min().unwrap_or(config.interval)
    }

    async fn footprint(&self, alloc: &AllocRef) -> Footprint {
        let id = alloc.id();
        if let Some(known) = self.footprints.lock().get(&id) {
            return *known;
        }
        let alloc = alloc.clone();
        let footprint = blocking_unbounded(move || Footprint {
            scratch: scratch_paths(&alloc).iter().fold(Amount::default(), |sum, path| sum + measure(path)),
            logs: measure(&alloc.dir().logs()),
        });
        let footprint = footprint.await;
        *self.footprints.lock().entry(id).or_insert(footprint)
    }

    async fn remove(&self, alloc: &AllocRef, removal: Removal) {
        let id = alloc.id();
        if removal == Removal::All {
            // The manager refuses while the allocation's runner is still ending, and the next pass asks again.
            self.manager.collect(Some(id)).await.ok();
            return;
        }
        let keeps_logs = removal == Removal::Scratch;
        let alloc = alloc.clone();
        blocking_unbounded(move || {
            let paths = if keeps_logs { scratch_paths(&alloc) } else { alloc.dir().all_but(&alloc.sticky_paths()) };
            for path in paths {
                if let Err(error) = drover_fs::remove(&path) {
                    tracing::warn!("cannot remove {}: {error}", path.display());
                }
            }
        })
        .await;
        // What could not be removed counts as nothing too, or every pass would try it again.
        if let Some(footprint) = self.footprints.lock().get_mut(&id) {
            let logs = if keeps_logs { footprint.logs } else { Amount::default() };
            *footprint = Footprint { scratch: Amount::default(), logs };
        }
    }
}

/// Everything but the logs and the data of a sticky disk. This call blocks.
fn scratch_paths(alloc: &AllocRef) -> Vec<PathBuf> {
    let mut spared = alloc.sticky_paths();
    spared.push(alloc.dir().logs());
    alloc.dir().all_but(&spared)
}
