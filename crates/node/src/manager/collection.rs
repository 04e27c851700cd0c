//! Collects the finished allocations that the servers have forgotten, or that somebody has asked for.

use drover_model::{AllocId, Index, NodeId};
use drover_protocol::call::CallError;
use tokio::sync::oneshot;

use super::{Done, Entry, Manager};
use crate::allocation::Allocation;
use crate::gc;

impl Manager {
    /// Has one finished allocation collected now, or all that can be, and gives a wait for each. The data of a sticky
    /// disk goes only with a request that names its allocation.
    pub(super) fn hasten_collection(&mut self, only: Option<AllocId>) -> Result<Vec<oneshot::Receiver<()>>, CallError> {
        let request = |entry: &mut Entry| {
            let (collector, wait) = oneshot::channel();
            entry.collectors.push(collector);
            wait
        };
        let Some(id) = only else {
            let finished = self.allocs.values_mut().filter(|entry| entry.finished.is_some());
            return Ok(finished.filter(|entry| !gc::keeps_data(&self.site, &entry.orders.work)).map(request).collect());
        };
        match self.allocs.get_mut(&id) {
            Some(entry) if entry.finished.is_none() => {
                Err(CallError::Invalid(format!("allocation {} has not finished", id.short())))
            }
            entry => Ok(entry.map(request).into_iter().collect()),
        }
    }

    /// Of the allocations that the servers no longer list, finds those that they have not chosen to forget.
    pub(super) fn find_orphans(&mut self, unlisted: &[AllocId], restored: Option<Index>) {
        self.restored = restored.filter(|&index| index > Index(0));
        let is_lost = |work: &&Allocation| restored.is_none() || work.placement.restored != self.restored;
        let lost = unlisted.iter().filter_map(|id| Some(&*self.allocs.get(id)?.orders.work)).filter(is_lost);
        let orphans = lost.filter(|work| gc::keeps_data(&self.site, work)).map(Allocation::id).collect();
        for id in std::collections::BTreeSet::difference(&orphans, &self.orphans) {
            let folder = self.site.folders(*id).root;
            tracing::warn!(
                "the servers no longer know allocation {}. Its sticky disk stays in {} until the next allocation of its \
                 index starts here, or you remove that folder",
                id.short(),
                folder.display()
            );
        }
        self.orphans = orphans;
    }

    /// The orphans whose data `work` takes over if its forebears have none, the latest first.
    pub(super) fn orphans_for(&self, work: &Allocation) -> Vec<(AllocId, NodeId)> {
        let orphans = self.orphans.iter().filter_map(|id| self.allocs.get(id));
        let mut own: Vec<_> = orphans.filter(|entry| work.has_disk_of(&entry.orders.work)).collect();
        own.sort_by_key(|entry| (entry.finished.is_some(), std::cmp::Reverse(entry.finished)));
        own.iter().map(|entry| (entry.orders.work.id(), self.site.uplink.node_id())).collect()
    }

    /// Collects one allocation at a time. One that somebody waits for goes first.
    pub(super) fn collect(&mut self) {
        if self.collecting {
            return;
        }
        let is_kept = |work: &Allocation| self.orphans.contains(&work.id()) && gc::keeps_data(&self.site, work);
        let is_due = |entry: &&Entry| {
            entry.finished.is_some()
                && (entry.forgotten && !is_kept(&entry.orders.work) || !entry.collectors.is_empty())
        };
        let due = self.allocs.values().filter(is_due);
        let Some(entry) = due.min_by_key(|entry| (entry.collectors.is_empty(), entry.finished)) else { return };
        let id = entry.orders.work.id();
        let collected =
            gc::collect(self.site.clone(), entry.orders.work.clone(), entry.handle.progress.borrow().clone());
        self.collecting = true;
        self.tasks.spawn(async move {
            collected.await;
            Done::Collected(id)
        });
    }
}
