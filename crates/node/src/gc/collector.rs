//! Looks over the finished allocations, and removes what the policy chooses.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use drover_model::progress::AllocStatus;
use drover_model::{AllocId, Timestamp};

use super::policy::{self, Candidate, Footprint, Pressure, Removal};
use crate::Node;
use crate::allocation::Allocation;
use crate::blocking::unqueued;
use crate::disk::{self, Amount, Space};
use crate::folders::{self, Folders};
use crate::runner::Handle;
use crate::site::{Site, now};

/// Allocations that end one after another share a pass, unless `gc_interval` is shorter still.
const PAUSE_MIN: Duration = Duration::from_secs(1);

pub(crate) struct Collector {
    site: Arc<Site>,
    node: Node,
    /// A finished allocation does not grow, so each is measured once.
    footprints: Mutex<HashMap<AllocId, Footprint>>,
}

struct Finished {
    work: Arc<Allocation>,
    at: Timestamp,
    failed: bool,
}

impl Finished {
    fn of(handle: &Handle) -> Option<Self> {
        let progress = handle.progress.borrow();
        let at = progress.tasks.iter().filter_map(|task| task.finished).max().filter(|_| progress.status.is_final())?;
        Some(Self { work: handle.orders.borrow().work.clone(), at, failed: progress.status == AllocStatus::Failed })
    }
}

impl Collector {
    pub(crate) fn new(site: Arc<Site>, node: Node) -> Self {
        Self { site, node, footprints: Mutex::default() }
    }

    pub(crate) async fn run(&self) -> Infallible {
        let interval = self.site.config.gc.interval;
        let mut pause = interval.min(PAUSE_MIN);
        loop {
            tokio::time::sleep(pause).await;
            pause = self.pass(Pressure::Routine).await.max(PAUSE_MIN).min(interval);
        }
    }

    /// Returns the time until the next allocation has been finished for `gc_interval`.
    pub(crate) async fn pass(&self, pressure: Pressure) -> Duration {
        let handles = self.node.allocs().await;
        let finished: BTreeMap<_, _> = handles.iter().filter_map(Finished::of).map(|it| (it.work.id(), it)).collect();
        self.footprints().retain(|id, _| finished.contains_key(id));
        let (gc, now) = (&self.site.config.gc, now());
        let mut candidates = Vec::new();
        for (&id, Finished { work, at, failed }) in &finished {
            let keeps_data = super::keeps_data(&self.site, work);
            candidates.push(Candidate {
                id,
                finished: *at,
                failed: *failed,
                keeps_data,
                footprint: Footprint::default(),
            });
        }
        if pressure == Pressure::Routine {
            let over: HashMap<_, _> = policy::over_count(&candidates, gc, now).into_iter().collect();
            for (id, removal) in &over {
                self.remove(&finished[id].work, *removal).await;
            }
            candidates.retain(|candidate| !over.contains_key(&candidate.id));
        }
        let space = Space::of(&self.site.config.alloc_dir);
        if !policy::excess(space, gc, pressure).is_zero() {
            for candidate in &mut candidates {
                candidate.footprint = self.footprint(&finished[&candidate.id].work).await;
            }
            for (id, removal) in policy::for_space(&candidates, space, gc, pressure, now) {
                self.remove(&finished[&id].work, removal).await;
            }
        }
        finished.values().filter_map(|it| gc.interval.checked_sub(now.since(it.at))).min().unwrap_or(gc.interval)
    }

    async fn footprint(&self, work: &Arc<Allocation>) -> Footprint {
        if let Some(known) = self.footprints().get(&work.id()) {
            return *known;
        }
        let (folders, measured) = (self.site.folders(work.id()), work.clone());
        let footprint = unqueued(move || {
            let scratch =
                scratch(&folders, &measured).iter().fold(Amount::default(), |sum, path| sum + disk::measure(path));
            Footprint { scratch, logs: disk::measure(&folders.logs()) }
        });
        let footprint = footprint.await;
        *self.footprints().entry(work.id()).or_insert(footprint)
    }

    async fn remove(&self, work: &Arc<Allocation>, removal: Removal) {
        let id = work.id();
        if removal == Removal::All {
            // The manager refuses while the allocation's runner is still ending, and the next pass asks again.
            self.node.collect(Some(id)).await.ok();
            return;
        }
        let (folders, work) = (self.site.folders(id), work.clone());
        unqueued(move || {
            let paths = if removal == Removal::Scratch {
                scratch(&folders, &work)
            } else {
                folders.all_but(&super::data(&folders, &work))
            };
            for path in paths {
                if let Err(error) = folders::remove(&path) {
                    tracing::warn!("cannot remove {}: {error}", path.display());
                }
            }
        })
        .await;
        // What could not be removed counts as nothing too, or every pass would try it again.
        if let Some(footprint) = self.footprints().get_mut(&id) {
            let logs = if removal == Removal::Scratch { footprint.logs } else { Amount::default() };
            *footprint = Footprint { scratch: Amount::default(), logs };
        }
    }

    fn footprints(&self) -> MutexGuard<'_, HashMap<AllocId, Footprint>> {
        self.footprints.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// It blocks.
fn scratch(folders: &Folders, work: &Allocation) -> Vec<PathBuf> {
    let mut spared = super::data(folders, work);
    spared.push(folders.logs());
    folders.all_but(&spared)
}
