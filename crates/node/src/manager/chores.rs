//! What the manager looks over after every event. Each chore returns how soon it must be done again regardless.

use std::time::Duration;

use drover_model::alloc::StopCause;
use drover_model::progress::StartBlocker;

use super::{Entry, Manager};
use crate::admission;
use crate::fingerprint::network;
use crate::room::Holder;
use crate::runner::Gate;

/// Nothing announces that a port has been let go, so this is the one thing that is tried again and again.
const PORT_RETRY: Duration = Duration::from_millis(500);

impl Manager {
    pub(super) fn do_chores(&mut self) -> Option<Duration> {
        self.collect();
        [self.admit(), self.close()].into_iter().flatten().min()
    }

    /// Opens the gate for all that can start.
    fn admit(&mut self) -> Option<Duration> {
        if self.closing.is_some() || !self.allocs.values().any(Entry::is_waiting) {
            return None;
        }
        fn holder(entry: &Entry) -> Holder<'_> {
            let placement = &entry.orders.work.placement;
            Holder { id: placement.id, grant: &placement.resources, stopping: entry.orders.stop.is_some() }
        }
        let holding = self.allocs.values().filter(|entry| entry.orders.gate == Gate::Open && entry.finished.is_none());
        let (node, mut holders, mut verdicts) = (self.site.info(), holding.map(holder).collect::<Vec<_>>(), Vec::new());
        for (&id, entry) in self.allocs.iter().filter(|(_, entry)| entry.is_waiting()) {
            let work = &entry.orders.work;
            let is_ahead =
                |id: &_| self.allocs.get(id).is_some_and(|other| work.must_wait_for(&other.orders.work, &node));
            let has_data = !work.placement.previous_allocs.is_empty() || !work.group().volumes.is_empty();
            let ahead = has_data.then(|| holders.iter().map(|holder| holder.id).find(is_ahead)).flatten();
            let hold = ahead.map(|id| StartBlocker::Room { holders: vec![id] });
            // One that is resumed may be at its ports itself.
            let has_run = || entry.handle.progress.borrow().tasks.iter().any(|task| task.started.is_some());
            let may_listen = work.placement.parking.resumed > 0 && (has_run() || work.group().own_network().is_some());
            let is_taken = |address| !may_listen && network::is_taken(address);
            let hold = hold.or_else(|| admission::hold(work, &node, &holders, is_taken));
            holders.extend(hold.is_none().then(|| holder(entry)));
            verdicts.push((id, hold));
        }
        let retry = verdicts.iter().any(|(_, hold)| matches!(hold, Some(StartBlocker::PortTaken { .. })));
        for (id, hold) in verdicts {
            self.allocs
                .entry(id)
                .and_modify(|entry| entry.order(|orders| orders.gate = hold.map_or(Gate::Open, Gate::Held)));
        }
        retry.then_some(PORT_RETRY)
    }

    /// Stops everything. Shutdown delays and poststop tasks get as long as a task may take to exit.
    fn close(&mut self) -> Option<Duration> {
        let closing = self.closing.as_mut()?;
        let patience = self.site.config.tasks.kill_timeout_max.checked_sub(closing.since.elapsed());
        for entry in self.allocs.values_mut() {
            entry.stop(StopCause::JobStopped);
            entry.order(|orders| orders.hurry = patience.is_none());
        }
        if self.allocs.values().all(|entry| entry.finished.is_some()) {
            closing.waiters.clear();
        }
        patience
    }
}
