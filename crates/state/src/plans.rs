//! Carrying out the scheduler's plans.

use drover_model::alloc::Alloc;
use drover_model::plan::{Placement, Plan};
use drover_model::progress::Progress;
use drover_model::{AllocId, EvalId};

use crate::{Rejection, State, Txn};

impl State {
    fn is_current(&self, plan: &Plan) -> bool {
        let exists = |id: &AllocId| self.alloc(*id).is_some();
        self.job(&plan.job).is_some_and(|record| record.current.revision() == plan.revision)
            && plan.stop.iter().map(|(id, _)| id).chain(&plan.update).all(exists)
            && plan
                .place
                .iter()
                .all(|new| !exists(&new.id) && self.node(new.node).is_some_and(|node| node.takes_work()))
    }
}

impl Txn<'_> {
    pub(crate) fn apply_plan(&mut self, plan: &Plan) -> Result<(), Rejection> {
        if !self.state.is_current(plan) {
            return Err(Rejection::StalePlan(plan.job.clone()));
        }
        for &(id, cause) in &plan.stop {
            self.stop_for_plan(plan, id, cause);
        }
        for &id in &plan.update {
            self.edit_alloc(id, |alloc| alloc.revision = plan.revision);
        }
        let eval = self.state.open_eval_of(&plan.job);
        for placement in &plan.place {
            self.place(plan, placement, eval);
        }
        if let Some(backlog) = &plan.rest {
            self.close_evals(&plan.job, backlog);
        }
        Ok(())
    }

    fn stop_for_plan(&mut self, plan: &Plan, id: AllocId, cause: drover_model::alloc::StopCause) {
        self.stop_alloc(id, cause);
        // A job that another one preempts needs a plan of its own.
        let victim = self.state.alloc(id).map(|alloc| alloc.job.clone()).filter(|job| *job != plan.job);
        if let Some(record) = victim.and_then(|job| self.touch_job(&job)) {
            record.unplanned = true;
        }
    }

    fn place(&mut self, plan: &Plan, new: &Placement, eval: Option<EvalId>) {
        let previous = new.previous.and_then(|id| self.state.alloc(id));
        let may_still_run = previous.is_some_and(|previous| !previous.has_ended() || previous.awaits_previous);
        if let Some(previous) = new.previous {
            self.edit_alloc(previous, |previous| previous.next = Some(new.id));
        }
        self.put_alloc(Alloc {
            id: new.id,
            job: plan.job.clone(),
            revision: plan.revision,
            group: new.group.clone(),
            copy: new.copy,
            node: new.node,
            eval,
            grant: new.grant.clone(),
            stop: None,
            previous: new.previous,
            next: None,
            awaits_previous: new.awaits_previous && may_still_run,
            disconnected: None,
            reschedules: new.reschedules.clone(),
            progress: Progress::default(),
            created: self.now,
            modified: self.now,
        });
    }
}
