//! Collects the finished allocations that the servers have forgotten, or that somebody has asked for.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use drover_fs::blocking;
use drover_hooks::{AllocRef, Allocation};
use drover_model::alloc::progress::Progress;
use drover_model::{AllocId, Index, NodeId};
use drover_protocol::call::CallError;
use tokio::sync::oneshot;

use super::{Completion, Entry, Manager};
use crate::alloc_runner::RunnerConfig;

impl Entry {
    fn has_sticky_data(&self) -> bool {
        self.handle.alloc().has_sticky_data()
    }

    fn request_collection(&mut self) -> oneshot::Receiver<()> {
        let (waiter, collected) = oneshot::channel();
        self.collection_waiters.push(waiter);
        collected
    }
}

impl Manager {
    /// Has one finished allocation collected now, or all that can be, and returns a wait for each. The data of a sticky
    /// disk is deleted only by a request that names its allocation.
    pub(super) fn request_collection(
        &mut self,
        only: Option<AllocId>,
    ) -> Result<Vec<oneshot::Receiver<()>>, CallError> {
        let Some(id) = only else {
            let finished = self.allocs.values_mut().filter(|entry| entry.finished.is_some());
            return Ok(finished.filter(|entry| !entry.has_sticky_data()).map(Entry::request_collection).collect());
        };
        match self.allocs.get_mut(&id) {
            Some(entry) if entry.finished.is_none() => {
                Err(CallError::Invalid(format!("allocation {} has not finished", id.short())))
            }
            Some(entry) => Ok(vec![entry.request_collection()]),
            None => Ok(Vec::new()),
        }
    }

    /// Of the allocations that the servers no longer list, finds those with a sticky disk that they have lost rather
    /// than collected.
    pub(super) fn find_orphans(&mut self, unlisted: &[AllocId], restored: Option<Index>) {
        self.backup_index = restored.filter(|&index| index > Index(0));
        let is_node_unknown = restored.is_none();
        let is_lost = |alloc: &AllocRef| is_node_unknown || alloc.placement.restored != self.backup_index;
        let unlisted = unlisted.iter().filter_map(|id| Some(self.allocs.get(id)?.handle.alloc()));
        let mut orphans = BTreeSet::new();
        for alloc in unlisted.filter(|alloc| is_lost(alloc) && alloc.has_sticky_data()) {
            orphans.insert(alloc.id());
            if !self.orphans.contains(&alloc.id()) {
                tracing::warn!(
                    "the servers no longer know allocation {}. Its sticky disk stays in {} until the next allocation \
                     of its index starts here, or you remove that folder",
                    alloc.id().short(),
                    alloc.dir().root.display()
                );
            }
        }
        self.orphans = orphans;
    }

    /// The orphans whose data `alloc` takes over if its previous allocations have none, the latest first.
    pub(super) fn orphans_for(&self, alloc: &Allocation) -> Vec<(AllocId, NodeId)> {
        let orphans = self.orphans.iter().filter_map(|id| self.allocs.get(id));
        let mut own: Vec<_> = orphans.filter(|entry| alloc.has_disk_of(&entry.desired.alloc)).collect();
        own.sort_by_key(|entry| (entry.finished.is_some(), Reverse(entry.finished)));
        own.iter().map(|entry| (entry.desired.alloc.id(), self.runners.uplink.node_id())).collect()
    }

    /// Collects one allocation at a time, and first those that somebody waits for.
    pub(super) fn collect_next(&mut self) {
        if self.is_collecting {
            return;
        }
        let due = self.allocs.values().filter(|entry| self.is_due_for_collection(entry));
        let Some(entry) = due.min_by_key(|entry| (entry.collection_waiters.is_empty(), entry.finished)) else { return };
        let collected = collect(self.runners.clone(), entry.handle.alloc(), entry.handle.progress.borrow().clone());
        self.is_collecting = true;
        self.tasks.spawn(collected);
    }

    fn is_due_for_collection(&self, entry: &Entry) -> bool {
        let is_requested = !entry.collection_waiters.is_empty();
        let is_kept = || self.orphans.contains(&entry.desired.alloc.id()) && entry.has_sticky_data();
        let is_unwanted = || entry.is_forgotten && !is_kept();
        entry.finished.is_some() && (is_requested || is_unwanted())
    }
}

/// The node's own record goes last, so that after a crash halfway the next agent does all of this again.
async fn collect(config: Arc<RunnerConfig>, alloc: AllocRef, last: Progress) -> Completion {
    let id = alloc.id();
    config.hooks.stop_alloc(id).await;
    let root = alloc.dir().root;
    if let Err(error) = blocking(move || drover_storage::remove(&root)).await {
        tracing::warn!("cannot remove the folder of allocation {}: {error}", id.short());
    }
    for task in alloc.tasks() {
        if let Ok(driver) = task.driver() {
            driver.destroy(&task.key()).await;
        }
    }
    if let Err(error) = config.store.collect(id, &last).await {
        tracing::warn!("{error}");
    }
    Completion::Collected(id)
}
