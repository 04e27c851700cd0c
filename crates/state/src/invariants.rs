//! The invariants of plans and allocations.
//!
//! Applying a command never asserts: an entry that an earlier release wrote may break a rule that it did not know,
//! and a panic on replay would stop every server at every start. So there are two kinds of check:
//!
//! - The leader runs [`State::check_plan`] before a plan enters the log, and drops a plan that fails.
//! - A command that breaks an invariant as it is applied keeps its effect, and reports a [`Violation`].

use std::collections::BTreeSet;

use drover_model::AllocId;
use drover_model::alloc::{Alloc, StopCause};
use drover_model::plan::{Placement, Plan};

use crate::{Change, State, Txn};

/// A plan that no correct scheduler makes.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum BadPlan {
    #[error("the plan places {0} twice")]
    DuplicateId(AllocId),
    #[error("the plan places {0} in a group that its version does not have")]
    UnknownGroup(AllocId),
    #[error("the plan replaces {0}, which is unknown, of another job or group, or replaced already")]
    BadPrevious(AllocId),
    #[error("the plan changes {0}, which belongs to another job")]
    ForeignAlloc(AllocId),
    #[error("the plan preempts {0} for an allocation that it does not place on that node")]
    NeedlessPreemption(AllocId),
    #[error("the plan disconnects {0}, which has ended or which it also stops")]
    BadDisconnect(AllocId),
    #[error("the plan resumes {0} with other cores than it gave up")]
    BadResume(AllocId),
}

/// An invariant that a command broke as it was applied. Each is a bug in drover, in this release or an earlier one.
#[derive(Debug, Clone, Copy, PartialEq, thiserror::Error)]
pub enum Violation {
    #[error("allocation {0} changed its job, group, index or node")]
    IdentityChanged(AllocId),
    #[error("allocation {0} had ended, and no longer has")]
    Revived(AllocId),
    #[error("allocation {0} was missing from its job's counts")]
    Uncounted(AllocId),
}

impl State {
    /// Checks that `plan` is consistent with itself and this state. It costs as much as the plan is large.
    pub fn check_plan(&self, plan: &Plan) -> Result<(), BadPlan> {
        self.check_placements(plan)?;
        self.check_stops(plan)?;
        let resumed = plan.resume.iter().map(|(id, _)| id);
        let edited = [&plan.update, &plan.disconnect, &plan.reconnect, &plan.restart, &plan.release];
        for &id in edited.into_iter().flatten().chain(resumed) {
            if self.alloc(id).is_some_and(|alloc| alloc.job != plan.job) {
                return Err(BadPlan::ForeignAlloc(id));
            }
        }
        for (id, cores) in &plan.resume {
            let released = self.alloc(*id).and_then(|alloc| alloc.parking.released);
            if released.is_none_or(|released| released.cores as usize != cores.len()) {
                return Err(BadPlan::BadResume(*id));
            }
        }
        Ok(())
    }

    fn check_placements(&self, plan: &Plan) -> Result<(), BadPlan> {
        if let Some(id) = first_duplicate(plan.place.iter().map(|new| new.id)) {
            return Err(BadPlan::DuplicateId(id));
        }
        if let Some(id) = first_duplicate(plan.place.iter().filter_map(|new| new.previous)) {
            return Err(BadPlan::BadPrevious(id));
        }
        for new in &plan.place {
            if self.version(plan.revision_of(new)).is_none_or(|version| version.job.group(&new.group).is_none()) {
                return Err(BadPlan::UnknownGroup(new.id));
            }
            let Some(previous) = new.previous else { continue };
            if !self.alloc(previous).is_some_and(|previous| may_replace(plan, new, previous)) {
                return Err(BadPlan::BadPrevious(previous));
            }
        }
        Ok(())
    }

    fn check_stops(&self, plan: &Plan) -> Result<(), BadPlan> {
        let mut placed: Option<BTreeSet<_>> = None;
        for (alloc, cause) in plan.stop.iter().filter_map(|&(id, cause)| Some((self.alloc(id)?, cause))) {
            if let StopCause::Preempted { by } = cause {
                let placed = placed.get_or_insert_with(|| plan.place.iter().map(|new| (new.id, new.node)).collect());
                if !placed.contains(&(by, alloc.node)) {
                    return Err(BadPlan::NeedlessPreemption(alloc.id));
                }
            } else if alloc.job != plan.job {
                return Err(BadPlan::ForeignAlloc(alloc.id));
            }
        }
        if plan.disconnect.is_empty() {
            return Ok(());
        }
        // Stopping an allocation on a down node marks it lost, and a disconnect would undo that.
        let stopped: BTreeSet<_> = plan.stop.iter().map(|&(id, _)| id).collect();
        let ends = |id: &&AllocId| stopped.contains(id) || self.alloc(**id).is_some_and(|alloc| alloc.has_ended());
        plan.disconnect.iter().find(ends).map_or(Ok(()), |&id| Err(BadPlan::BadDisconnect(id)))
    }
}

fn may_replace(plan: &Plan, new: &Placement, previous: &Alloc) -> bool {
    previous.job == plan.job && previous.group == new.group && previous.next.is_none()
}

fn first_duplicate(ids: impl Iterator<Item = AllocId>) -> Option<AllocId> {
    let mut ids: Vec<_> = ids.collect();
    ids.sort_unstable();
    ids.windows(2).find(|pair| pair[0] == pair[1]).map(|pair| pair[0])
}

impl Txn<'_> {
    /// Reports what is wrong with a change of an allocation from `before` to `after`.
    pub(crate) fn check_alloc_change(&mut self, before: &Alloc, after: &Alloc) {
        // The table's indexes and the scheduler's capacity accounting are keyed by these.
        let is_same = before.node == after.node
            && before.index == after.index
            && before.group == after.group
            && before.job == after.job;
        if !is_same {
            self.changes.push(Change::Violation(Violation::IdentityChanged(after.id)));
        }
        if before.has_ended() && !after.has_ended() {
            self.changes.push(Change::Violation(Violation::Revived(after.id)));
        }
    }
}
