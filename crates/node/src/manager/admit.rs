//! Lets waiting allocations start, and stops them all when a temporary agent shuts down.

use std::time::Duration;

use drover_model::alloc::StopCause;
use drover_model::alloc::progress::StartBlocker;
use drover_model::node::NodeInfo;

use super::{Entry, Manager};
use crate::admission::{self, Holder};
use crate::alloc_runner::Admission;
use crate::fingerprint::is_port_taken;

/// Nothing announces that another program has released a port, so a taken port is polled.
const PORT_POLL: Duration = Duration::from_millis(500);
const SHUTDOWN_GRACE: Duration = Duration::from_secs(30);

impl Entry {
    fn as_holder(&self) -> Holder<'_> {
        let placement = &self.desired.alloc.placement;
        Holder { id: placement.id, resources: &placement.resources, is_stopping: self.desired.stop.is_some() }
    }

    /// An allocation that was parked is admitted anew, and some of its tasks may have run all along.
    fn holds_resources(&self) -> bool {
        (self.desired.admission == Admission::Admitted || self.was_parked()) && self.finished.is_none()
    }

    fn was_parked(&self) -> bool {
        self.desired.alloc.placement.parking.resumed > 0
    }

    /// Whether the allocation was parked, and may itself be what holds its ports.
    fn may_hold_own_ports(&self) -> bool {
        let alloc = &self.desired.alloc;
        let has_run = || self.handle.progress.borrow().tasks.iter().any(|task| task.started.is_some());
        self.was_parked() && (has_run() || alloc.group().own_network().is_some())
    }
}

impl Manager {
    /// Admits every allocation that can start. Returns how soon to try again even if nothing happens.
    pub(super) fn admit(&mut self) -> Option<Duration> {
        if self.shutdown.is_some() || !self.allocs.values().any(Entry::awaits_admission) {
            return None;
        }
        let node = self.description.get();
        let mut holders: Vec<_> =
            self.allocs.values().filter(|entry| entry.holds_resources()).map(Entry::as_holder).collect();
        let mut blockers = Vec::new();
        for (&id, entry) in self.allocs.iter().filter(|(_, entry)| entry.awaits_admission()) {
            if entry.holds_resources() {
                holders.retain(|holder| holder.id != id);
            }
            let blocker = self.blocker(entry, &node, &holders);
            if blocker.is_none() || entry.holds_resources() {
                holders.push(entry.as_holder());
            }
            blockers.push((id, blocker));
        }
        let waits_for_port =
            blockers.iter().any(|(_, blocker)| matches!(blocker, Some(StartBlocker::PortTaken { .. })));
        for (id, blocker) in blockers {
            if let Some(entry) = self.allocs.get_mut(&id) {
                entry.update(|desired| desired.admission = blocker.map_or(Admission::Admitted, Admission::Blocked));
            }
        }
        waits_for_port.then_some(PORT_POLL)
    }

    fn blocker(&self, entry: &Entry, node: &NodeInfo, holders: &[Holder<'_>]) -> Option<StartBlocker> {
        let alloc = &entry.desired.alloc;
        let has_data = !alloc.placement.previous_allocs.is_empty() || !alloc.group().volumes.is_empty();
        let uses_its_data =
            |id: &_| self.allocs.get(id).is_some_and(|other| alloc.must_wait_for(&other.desired.alloc, node));
        if has_data && let Some(id) = holders.iter().map(|holder| holder.id).find(uses_its_data) {
            return Some(StartBlocker::ResourcesHeld { holders: vec![id] });
        }
        let may_hold_own_ports = entry.may_hold_own_ports();
        let is_mapped_everywhere = self.maps_ports_everywhere && alloc.group().own_network().is_some();
        let is_taken =
            |address| !may_hold_own_ports && is_port_taken(admission::claimed(address, is_mapped_everywhere));
        admission::blocker(alloc, node, holders, is_taken)
    }

    /// Stops every allocation once a shutdown has begun. Shutdown delays and poststop tasks together get the node's
    /// `max_kill_timeout`, up to [`SHUTDOWN_GRACE`]. Returns how much of that is left.
    pub(super) fn advance_shutdown(&mut self) -> Option<Duration> {
        let shutdown = self.shutdown.as_mut()?;
        let time_left = self.runners.kill_timeout_max.min(SHUTDOWN_GRACE).checked_sub(shutdown.since.elapsed());
        for entry in self.allocs.values_mut() {
            entry.stop(StopCause::JobStopped);
            entry.update(|desired| desired.is_forced = time_left.is_none());
        }
        if self.allocs.values().all(|entry| entry.finished.is_some()) {
            shutdown.waiters.clear();
        }
        time_left
    }
}
