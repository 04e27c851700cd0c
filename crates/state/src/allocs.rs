//! Allocations, by id, job and node.

use std::ops::RangeBounds;
use std::sync::Arc;

use drover_model::alloc::progress::{AllocReport, AllocStatus};
use drover_model::alloc::{Alloc, StopCause};
use drover_model::eval::Trigger;
use drover_model::{AllocId, EvalId, Index, JobKey, NodeId, VolumeId};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use crate::multi_index::MultiIndex;
use crate::{Change, JobRecord, Rejection, State, Txn};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub(crate) struct Allocs {
    pub(crate) by_id: OrdMap<AllocId, Arc<Alloc>>,
    by_job: MultiIndex<JobKey, AllocId>,
    by_node: MultiIndex<NodeId, AllocId>,
    /// By volume, and whether the use is exclusive.
    pub(crate) by_volume: MultiIndex<(VolumeId, bool), AllocId>,
    pub(crate) modified: Index,
}

/// The table without its indexes, which are rebuilt on loading.
#[derive(Serialize, Deserialize)]
struct Stored {
    allocs: Vec<Arc<Alloc>>,
    modified: Index,
}

impl From<Allocs> for Stored {
    fn from(table: Allocs) -> Self {
        Self { allocs: table.by_id.values().cloned().collect(), modified: table.modified }
    }
}

impl From<Stored> for Allocs {
    fn from(stored: Stored) -> Self {
        let mut table = Self { modified: stored.modified, ..Self::default() };
        for alloc in stored.allocs {
            table.insert(alloc);
        }
        table
    }
}

impl Allocs {
    pub(crate) fn insert(&mut self, alloc: Arc<Alloc>) -> Option<Arc<Alloc>> {
        let before = self.by_id.insert(alloc.id, alloc.clone());
        if before.is_none() {
            self.by_job.insert(&alloc.job, alloc.id);
            self.by_node.insert(&alloc.node, alloc.id);
        }
        let used_before = before.as_ref().map_or(&[][..], |before| &before.volumes);
        if *used_before != *alloc.volumes {
            for used in used_before {
                self.by_volume.remove(&(used.volume, used.exclusive), alloc.id);
            }
            for used in &alloc.volumes {
                self.by_volume.insert(&(used.volume, used.exclusive), alloc.id);
            }
        }
        before
    }
}

impl State {
    /// The allocation that `alloc` waits for, or would: its nearest predecessor that did not end while still waiting.
    pub fn awaited_by<'a>(&'a self, alloc: &'a Alloc) -> Option<&'a Arc<Alloc>> {
        let mut earlier = std::iter::successors(self.alloc(alloc.previous?), |earlier| self.alloc(earlier.previous?));
        earlier.find(|earlier| !(earlier.awaits_previous && earlier.has_ended()))
    }

    pub fn alloc(&self, id: AllocId) -> Option<&Arc<Alloc>> {
        self.allocs.by_id.get(&id)
    }

    /// The allocations whose ids lie in `ids`, in order of id.
    pub fn allocs(&self, ids: impl RangeBounds<AllocId>) -> impl DoubleEndedIterator<Item = &Arc<Alloc>> {
        self.allocs.by_id.range(ids).map(|(_, alloc)| alloc)
    }

    /// Includes the allocations of a purged job of the same name: see [`crate::JobRecord::owns`].
    pub fn allocs_of_job(&self, job: &JobKey) -> impl Iterator<Item = &Arc<Alloc>> + use<'_> {
        self.allocs.by_job.members(job).filter_map(|id| self.alloc(id))
    }

    pub fn allocs_on_node(&self, node: NodeId) -> impl Iterator<Item = &Arc<Alloc>> {
        self.allocs.by_node.members(&node).filter_map(|id| self.alloc(id))
    }
}

/// Whether this change needs a plan in response. The job is not dead until that plan is applied.
fn needs_plan(record: &JobRecord, before: &Alloc, after: &Alloc) -> bool {
    if !after.has_ended() || before.progress.status == after.progress.status {
        false
    } else if record.job().kind.is_batch() && after.has_succeeded() {
        // It was given up as lost, so a replacement may be waiting or running elsewhere.
        before.has_ended() || after.disconnected
    } else {
        matches!(after.stop, None | Some(StopCause::Preempted { .. } | StopCause::Drained)) && after.next.is_none()
    }
}

impl Txn<'_> {
    /// Every allocation is written here, which keeps its job's counts, its claims and its successor in step with it.
    pub(crate) fn put_alloc(&mut self, mut alloc: Alloc) {
        alloc.modified = self.now;
        let after = Arc::new(alloc);
        let before = self.state.allocs.insert(after.clone());
        self.state.allocs.modified = self.now.index;
        self.list_services(before.as_ref().map_or(&[], |before| &before.progress.services), &after);

        if let Some(before) = &before {
            self.check_alloc_change(before, &after);
        }
        let just_ended = after.has_ended() && before.as_ref().is_some_and(|before| !before.has_ended());
        if let Some(record) = self.touch_job(&after.job).filter(|record| record.owns(&after)) {
            let counted = record.count(before.as_deref(), &after);
            record.unplanned |= before.as_ref().is_some_and(|before| needs_plan(record, before, &after));
            self.changes.extend(counted.err().map(Change::Violation));
        }
        let was = |test: fn(&Alloc) -> bool| before.as_ref().is_some_and(|before| test(before));
        let just_confirmed = was(|alloc| alloc.unconfirmed) && !after.unconfirmed;
        let has_begun = |alloc: &Alloc| (alloc.has_started(), alloc.is_parked());
        let has_data = !after.volumes.is_empty() || self.state.claim_held_by(after.id).is_some();
        let affects_claims =
            has_data && (just_ended || before.as_deref().is_some_and(|before| has_begun(before) != has_begun(&after)));
        self.emit_alloc_event(before.as_deref(), &after);
        self.changes.push(Change::Alloc { before, after: Some(after.clone()) });
        if affects_claims {
            self.settle_volume_claims(&after);
            self.settle_disk_claim(&after);
        }
        if just_ended {
            self.advance_drain(after.node);
        }
        if (just_ended || just_confirmed) && !after.awaits_previous {
            self.release_successor(&after);
        }
    }

    fn release_successor(&mut self, ended: &Alloc) {
        let successors = std::iter::successors(Some(ended), |alloc| Some(&**self.state.alloc(alloc.next?)?));
        let waiter = successors.skip(1).find(|alloc| !alloc.has_ended());
        // With no successor left, a later replacement may be on any node, so use the strictest case: the same node.
        let node = waiter.map_or(ended.node, |waiter| waiter.node);
        if let Some(next) = ended.next.filter(|_| !self.state.must_await(ended, node, self.now.at)) {
            self.release(next);
        }
    }

    /// Accepts an operator's confirmation that an allocation which was lost with its node has stopped.
    pub(crate) fn confirm_stopped(&mut self, id: AllocId) {
        if self.state.alloc(id).is_some_and(|alloc| alloc.unconfirmed) {
            self.edit_alloc(id, |alloc| alloc.unconfirmed = false);
        }
    }

    /// Marks an allocation lost, without a report from its node.
    pub(crate) fn lose_alloc(&mut self, id: AllocId, edit: impl FnOnce(&mut Alloc)) {
        let unconfirmed = self.state.alloc(id).is_some_and(|alloc| self.state.needs_confirmation(alloc));
        self.edit_alloc(id, |alloc| {
            alloc.progress.status = AllocStatus::Lost;
            alloc.unconfirmed = unconfirmed;
            edit(alloc);
        });
    }

    pub(crate) fn edit_alloc(&mut self, id: AllocId, edit: impl FnOnce(&mut Alloc)) {
        if let Some(alloc) = self.state.alloc(id) {
            let mut alloc = Alloc::clone(alloc);
            edit(&mut alloc);
            self.put_alloc(alloc);
        }
    }

    /// Releases an allocation that waited for its predecessor. If it was stopped meanwhile, its successor is released
    /// too.
    pub(crate) fn release(&mut self, first: AllocId) {
        let mut waiter = Some(first);
        while let Some(alloc) = waiter.and_then(|id| self.state.alloc(id)).filter(|alloc| alloc.awaits_previous) {
            let id = alloc.id;
            waiter = alloc.next.filter(|_| alloc.has_ended());
            let now = self.now.at;
            self.edit_alloc(id, |alloc| {
                alloc.awaits_previous = false;
                alloc.start_health_wait(now);
            });
        }
    }

    pub(crate) fn stop_alloc(&mut self, id: AllocId, cause: StopCause) {
        // The first cause is kept, except that a duplicate must be marked as one, or it would be replaced.
        let may_stop = |alloc: &&Arc<Alloc>| alloc.stop.is_none() || cause == StopCause::Duplicate;
        let Some(alloc) = self.state.alloc(id).filter(may_stop) else { return };
        let batch = self.state.version(alloc.revision).is_some_and(|version| version.job.kind.is_batch());
        if !self.state.node_is_up(alloc.node) && !alloc.has_ended() {
            return self.lose_alloc(id, |alloc| alloc.stop = Some(cause));
        }
        // An allocation that is still waiting was never sent to its node, so no report will end it.
        let final_status = if batch && !cause.is_deliberate() { AllocStatus::Failed } else { AllocStatus::Complete };
        let ending = alloc.awaits_previous.then_some(final_status);
        self.edit_alloc(id, |alloc| {
            alloc.stop = Some(cause);
            if let Some(status) = ending.filter(|_| !alloc.has_ended()) {
                alloc.progress.status = status;
            }
        });
    }

    /// Stops an allocation for a user. One that is already stopping keeps its cause, but can still skip its delays.
    pub(crate) fn stop_for_user(&mut self, id: AllocId, cause: StopCause, skip_delays: bool) {
        self.stop_alloc(id, cause);
        if skip_delays {
            self.edit_alloc(id, |alloc| alloc.no_shutdown_delay = true);
        }
    }

    pub(crate) fn stop_alloc_on_request(
        &mut self,
        id: AllocId,
        skip_delays: bool,
        eval: EvalId,
    ) -> Result<(), Rejection> {
        let alloc = self.state.alloc(id).ok_or(Rejection::NoSuchAlloc(id))?;
        let job = alloc.job.clone();
        if alloc.unconfirmed && self.state.job(&job).is_none() {
            self.confirm_stopped(id);
            return Ok(());
        }
        let record = self.state.job(&job).ok_or_else(|| Rejection::NoSuchJob(job.clone()))?;
        // A stop that arrives just after batch work has succeeded must not make it run again.
        if !(record.job().kind.is_batch() && alloc.has_succeeded()) {
            self.stop_for_user(id, StopCause::Requested, skip_delays);
        }
        self.confirm_stopped(id);
        self.open_eval(eval, &job, Trigger::AllocStop);
        Ok(())
    }

    pub(crate) fn report(&mut self, report: &AllocReport) {
        let Some(alloc) = self.state.alloc(report.alloc) else { return };
        let mut progress = report.progress.clone();
        let is_batch = || self.state.job(&alloc.job).is_some_and(|record| record.job().kind.is_batch());
        let succeeded_unseen = alloc.progress.status == AllocStatus::Lost
            && alloc.next.is_none()
            && progress.status == AllocStatus::Complete
            && is_batch();
        let confirms = alloc.unconfirmed && progress.status.is_final();
        if alloc.has_ended() && !succeeded_unseen {
            // A final status never changes, since a replacement may have been placed because of it.
            progress.status = alloc.progress.status;
        }
        if progress != alloc.progress || confirms {
            self.edit_alloc(report.alloc, |alloc| {
                alloc.unconfirmed &= !confirms;
                alloc.progress = progress;
                alloc.park();
            });
        }
    }

    pub(crate) fn remove_alloc(&mut self, id: AllocId) {
        let table = &mut self.state.allocs;
        let Some(alloc) = table.by_id.remove(&id) else { return };
        table.by_job.remove(&alloc.job, id);
        table.by_node.remove(&alloc.node, id);
        for used in &alloc.volumes {
            table.by_volume.remove(&(used.volume, used.exclusive), id);
        }
        table.modified = self.now.index;
        self.touch_job(&alloc.job);
        self.changes.push(Change::Alloc { before: Some(alloc), after: None });
    }
}
