//! Allocations, by id, job and node.

use std::ops::RangeBounds;
use std::sync::Arc;

use drover_model::alloc::{Alloc, StopCause};
use drover_model::eval::Trigger;
use drover_model::progress::{AllocStatus, Report};
use drover_model::{AllocId, EvalId, Index, JobKey, NodeId};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use crate::groups::Groups;
use crate::{Change, JobRecord, Rejection, State, Txn};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub(crate) struct Allocs {
    pub(crate) by_id: OrdMap<AllocId, Arc<Alloc>>,
    by_job: Groups<JobKey, AllocId>,
    by_node: Groups<NodeId, AllocId>,
    pub(crate) modified: Index,
}

/// The table without its indexes, which are built again on loading.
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
    fn insert(&mut self, alloc: Arc<Alloc>) -> Option<Arc<Alloc>> {
        let before = self.by_id.insert(alloc.id, alloc.clone());
        if before.is_none() {
            self.by_job.insert(&alloc.job, alloc.id);
            self.by_node.insert(&alloc.node, alloc.id);
        }
        before
    }
}

impl State {
    pub fn alloc(&self, id: AllocId) -> Option<&Arc<Alloc>> {
        self.allocs.by_id.get(&id)
    }

    /// The allocations whose ids lie in `ids`, in order of id.
    pub fn allocs(&self, ids: impl RangeBounds<AllocId>) -> impl DoubleEndedIterator<Item = &Arc<Alloc>> {
        self.allocs.by_id.range(ids).map(|(_, alloc)| alloc)
    }

    /// Those of a purged job of this name too: see [`crate::JobRecord::owns`].
    pub fn allocs_of_job(&self, job: &JobKey) -> impl Iterator<Item = &Arc<Alloc>> + use<'_> {
        self.allocs.by_job.members(job).filter_map(|id| self.alloc(id))
    }

    pub fn allocs_on_node(&self, node: NodeId) -> impl Iterator<Item = &Arc<Alloc>> {
        self.allocs.by_node.members(&node).filter_map(|id| self.alloc(id))
    }
}

/// Whether a plan must say what follows from this change. Until it has, the job is not dead.
fn needs_plan(record: &JobRecord, before: &Alloc, after: &Alloc) -> bool {
    if !after.has_ended() || before.progress.status == after.progress.status {
        false
    } else if record.job().kind.is_batch() && after.has_succeeded() {
        // It was given up for lost, so its copy may be waiting or running elsewhere.
        before.has_ended() || after.disconnected
    } else {
        matches!(after.stop, None | Some(StopCause::Preempted { .. } | StopCause::Drained)) && after.next.is_none()
    }
}

impl Txn<'_> {
    /// Every allocation is written here, which keeps its job's figures and its successor in step with it.
    pub(crate) fn put_alloc(&mut self, mut alloc: Alloc) {
        alloc.modified = self.now;
        let after = Arc::new(alloc);
        let before = self.state.allocs.insert(after.clone());
        self.state.allocs.modified = self.now.index;
        self.list_services(before.as_ref().map_or(&[], |before| &before.progress.services), &after);

        let just_ended = after.has_ended() && before.as_ref().is_some_and(|before| !before.has_ended());
        if let Some(record) = self.touch_job(&after.job).filter(|record| record.owns(&after)) {
            record.count(before.as_deref(), &after);
            record.unplanned |= before.as_ref().is_some_and(|before| needs_plan(record, before, &after));
        }
        let successor = after.next.filter(|_| just_ended && !after.awaits_previous);
        self.tell_of_alloc(before.as_deref(), &after);
        let node = after.node;
        self.changes.push(Change::Alloc { before, after: Some(after) });
        if just_ended {
            self.advance_drain(node);
        }
        if let Some(successor) = successor {
            self.release(successor);
        }
    }

    pub(crate) fn edit_alloc(&mut self, id: AllocId, edit: impl FnOnce(&mut Alloc)) {
        if let Some(alloc) = self.state.alloc(id) {
            let mut alloc = Alloc::clone(alloc);
            edit(&mut alloc);
            self.put_alloc(alloc);
        }
    }

    /// Lets go the allocation that waited for its predecessor. If it was stopped meanwhile, its own successor is next.
    fn release(&mut self, first: AllocId) {
        let mut waiter = Some(first);
        while let Some(alloc) = waiter.and_then(|id| self.state.alloc(id)).filter(|alloc| alloc.awaits_previous) {
            let id = alloc.id;
            waiter = alloc.next.filter(|_| alloc.has_ended());
            let now = self.now.at;
            self.edit_alloc(id, |alloc| {
                alloc.awaits_previous = false;
                alloc.begin_trial(now);
            });
        }
    }

    pub(crate) fn stop_alloc(&mut self, id: AllocId, cause: StopCause) {
        // The first cause stands, except that a duplicate must be known as one, or it would be placed again.
        let may_stop = |alloc: &&Arc<Alloc>| alloc.stop.is_none() || cause == StopCause::Duplicate;
        let Some(alloc) = self.state.alloc(id).filter(may_stop) else { return };
        let batch = self.state.version(alloc.revision).is_some_and(|version| version.job.kind.is_batch());
        let ending = if !self.state.node_is_up(alloc.node) {
            Some(AllocStatus::Lost)
        } else if alloc.awaits_previous {
            // Its node never heard of it, so will not report its end.
            Some(if batch && !cause.is_deliberate() { AllocStatus::Failed } else { AllocStatus::Complete })
        } else {
            None
        };
        self.edit_alloc(id, |alloc| {
            alloc.stop = Some(cause);
            if let Some(status) = ending.filter(|_| !alloc.has_ended()) {
                alloc.progress.status = status;
            }
        });
    }

    /// A stop that has begun keeps its cause, but its delays can still be cut short.
    pub(crate) fn stop_for_user(&mut self, id: AllocId, cause: StopCause, skip_delays: bool) {
        self.stop_alloc(id, cause);
        if skip_delays {
            self.edit_alloc(id, |alloc| alloc.skips_delays = true);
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
        let record = self.state.job(&job).ok_or_else(|| Rejection::NoSuchJob(job.clone()))?;
        // A stop that comes just too late must not make finished work run again.
        if !(record.job().kind.is_batch() && alloc.has_succeeded()) {
            self.stop_for_user(id, StopCause::Requested, skip_delays);
        }
        self.open_eval(eval, &job, Trigger::AllocStop);
        Ok(())
    }

    pub(crate) fn report(&mut self, report: &Report) {
        let Some(alloc) = self.state.alloc(report.alloc) else { return };
        let mut progress = report.progress.clone();
        let is_batch = || self.state.job(&alloc.job).is_some_and(|record| record.job().kind.is_batch());
        let succeeded_unseen = alloc.progress.status == AllocStatus::Lost
            && alloc.next.is_none()
            && progress.status == AllocStatus::Complete
            && is_batch();
        if alloc.has_ended() && !succeeded_unseen {
            // An ending stands, since a replacement may have been placed on the strength of it.
            progress.status = alloc.progress.status;
        }
        if progress != alloc.progress {
            self.edit_alloc(report.alloc, |alloc| {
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
        table.modified = self.now.index;
        self.touch_job(&alloc.job);
        self.changes.push(Change::Alloc { before: Some(alloc), after: None });
    }
}
