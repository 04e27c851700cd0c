//! Checks and applies the scheduler's plans.

use drover_model::alloc::input_wait::Parking;
use drover_model::alloc::progress::{AllocStatus, Progress};
use drover_model::alloc::{Alloc, StopCause};
use drover_model::deployment::PlacementKind;
use drover_model::job::Group;
use drover_model::plan::{Backlog, Placement, Plan};
use drover_model::{AllocId, EvalId, JobKey};

use crate::{Change, Rejection, State, Txn};

impl State {
    fn is_current(&self, plan: &Plan) -> bool {
        let exists = |id: &AllocId| self.alloc(*id).is_some();
        self.job(&plan.job).is_some_and(|record| record.current.revision() == plan.revision)
            && plan
                .stop
                .iter()
                .map(|(id, _)| id)
                .chain(&plan.update)
                .chain(&plan.disconnect)
                .chain(&plan.reconnect)
                .chain(&plan.restart)
                .chain(&plan.release)
                .chain(plan.resume.iter().map(|(id, _)| id))
                .all(exists)
            && plan
                .place
                .iter()
                .all(|new| !exists(&new.id) && self.node(new.node).is_some_and(|node| node.is_schedulable()))
            && plan.place.iter().all(|new| self.keeps_claimed_volumes(plan, new))
    }

    fn keeps_claimed_volumes(&self, plan: &Plan, new: &Placement) -> bool {
        if self.claims_of_job(&plan.job).next().is_none() {
            return true;
        }
        self.version(plan.revision_of(new)).is_none_or(|version| self.honours_claims(&version.job, new))
    }
}

impl Txn<'_> {
    pub(crate) fn apply_plan(&mut self, plan: &Plan) -> Result<(), Rejection> {
        if !self.state.is_current(plan) {
            return Err(Rejection::StalePlan(plan.job.clone()));
        }
        if let Some(step) = &plan.step {
            self.apply_deployment_update(plan, step);
        }
        for &(id, cause) in &plan.stop {
            self.stop_for_plan(plan, id, cause);
        }
        for &id in &plan.update {
            let status = self
                .state
                .alloc(id)
                .and_then(|alloc| self.initial_deployment_status(&plan.job, &alloc.group, alloc.is_canary()));
            self.edit_alloc(id, |alloc| {
                alloc.revision = plan.revision;
                alloc.deployment_status = status;
            });
            if let Some(alloc) = self.state.alloc(id).filter(|alloc| !alloc.volumes.is_empty()).cloned() {
                self.claim_volumes(&alloc);
            }
        }
        for &id in &plan.release {
            self.release(id);
        }
        for &id in &plan.disconnect {
            self.edit_alloc(id, disconnect);
        }
        for &id in &plan.reconnect {
            self.edit_alloc(id, reconnect);
        }
        for &id in &plan.restart {
            self.edit_alloc(id, |alloc| {
                alloc.restart_turn = alloc.progress.restart_turn.unwrap_or(0).max(alloc.restart_turn)
            });
        }
        for (id, cores) in &plan.resume {
            let now = self.now.at;
            self.edit_alloc(*id, |alloc| {
                alloc.resume(cores);
                alloc.start_health_wait(now);
            });
        }
        let eval = self.state.open_eval_of(&plan.job);
        for placement in &plan.place {
            self.place(plan, placement, eval);
        }
        for &order in &plan.moves {
            // An earlier order in the same plan may already have moved this volume, or taken its target.
            self.start_move(order).ok();
        }
        self.count_deployment_placements(plan);
        match &plan.backlog {
            Some(backlog) => self.close_plan(&plan.job, backlog),
            None => self.mark_unplanned(&plan.job),
        }
        Ok(())
    }

    fn close_plan(&mut self, job: &JobKey, backlog: &Backlog) {
        if self.state.job(job).is_some_and(|record| record.backlog.reservation != backlog.reservation) {
            self.changes.push(Change::Job(job.clone()));
        }
        self.close_evals(job, backlog);
        if self.state.claims_of_job(job).next().is_some() {
            self.end_unwanted_claims(job);
            self.advance_drains_for(job);
        }
    }

    fn stop_for_plan(&mut self, plan: &Plan, id: AllocId, cause: StopCause) {
        self.stop_alloc(id, cause);
        // A preempted job needs a plan of its own.
        let victim = self.state.alloc(id).map(|alloc| alloc.job.clone()).filter(|job| *job != plan.job);
        if let Some(job) = victim {
            self.mark_unplanned(&job);
        }
    }

    fn place(&mut self, plan: &Plan, new: &Placement, eval: Option<EvalId>) {
        let previous = new.previous.and_then(|id| self.state.alloc(id));
        let must_await = |alloc: &Alloc| alloc.awaits_previous || self.state.must_await(alloc, new.node, self.now.at);
        let may_still_run = previous.is_some_and(|previous| must_await(previous));
        if let Some(previous) = new.previous {
            self.edit_alloc(previous, |previous| previous.next = Some(new.id));
        }
        let revision = plan.revision_of(new);
        let status = match new.kind {
            PlacementKind::PreviousVersion(_) => None,
            kind => self.initial_deployment_status(&plan.job, &new.group, kind == PlacementKind::Canary),
        };
        let mut alloc = Alloc {
            id: new.id,
            job: plan.job.clone(),
            revision,
            group: new.group.clone(),
            index: new.index,
            node: new.node,
            eval,
            resources: new.resources.clone(),
            volumes: Box::default(),
            parking: Parking::default(),
            restart_turn: 0,
            deployment_status: status,
            stop: None,
            no_shutdown_delay: false,
            previous: new.previous,
            next: None,
            awaits_previous: new.awaits_previous && may_still_run,
            disconnected: false,
            unconfirmed: false,
            reschedules: new.reschedules.clone(),
            progress: Progress::default(),
            created: self.now,
            modified: self.now,
        };
        let has_data = |(_, group): (_, &Group)| !group.volumes.is_empty() || group.ephemeral_disk.is_kept();
        if self.state.has_volume_records() && self.state.group_of(&alloc).is_some_and(has_data) {
            alloc.volumes = self.state.volumes_for(&alloc);
            self.claim_volumes(&alloc);
            self.claim_disk(&alloc);
        }
        self.put_alloc(alloc);
    }
}

fn disconnect(alloc: &mut Alloc) {
    alloc.disconnected = true;
    alloc.progress.status = AllocStatus::Unknown;
}

fn reconnect(alloc: &mut Alloc) {
    alloc.disconnected = false;
    alloc.next = None;
    if alloc.progress.status == AllocStatus::Unknown {
        alloc.progress.status = if alloc.has_started() { AllocStatus::Running } else { AllocStatus::Pending };
    }
}
