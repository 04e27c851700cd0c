//! Collects the finished allocations that the servers have forgotten, or that somebody has asked for.

use drover_model::AllocId;
use drover_protocol::call::CallError;
use tokio::sync::oneshot;

use super::{Done, Entry, Manager};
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

    /// Collects one allocation at a time. One that somebody waits for goes first.
    pub(super) fn collect(&mut self) {
        if self.collecting {
            return;
        }
        let is_due = |entry: &&Entry| entry.finished.is_some() && (entry.forgotten || !entry.collectors.is_empty());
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
