//! Launches the runs of periodic and parameterized jobs, and releases held jobs.

use std::sync::Arc;

use drover_model::eval::Trigger;
use drover_model::launch::{
    Dispatch, DispatchOverrides, Due, JobRole, Launch, LaunchCause, LaunchGate, Launches, Origin, Run, SkipCause,
    Skipped,
};
use drover_model::version::{JobVersion, Submission};
use drover_model::{EvalId, Format, Job, JobKey, Timestamp};
use serde::{Deserialize, Serialize};

use super::LaunchRejection;
use crate::{Change, Counts, JobRecord, JobStatus, Rejection, State, Txn};

/// A launch of a child job, or the release of a held job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum LaunchCommand {
    /// Records the launches of a periodic job that are due. The latest one runs, unless `skip` gives a reason not to.
    Scheduled { parent: JobKey, due: Due, skip: Option<SkipCause>, eval: EvalId },
    /// Launches a run of a periodic job now, even if another is running.
    Force { parent: JobKey, eval: EvalId },
    /// Does nothing if the idempotency token is in use. `mark` is the random part of the new job's id.
    Dispatch { parent: JobKey, dispatch: Dispatch, mark: u32, eval: EvalId },
    /// Releases a job from the gate that holds it.
    Release(JobKey),
    /// Makes a child that has not started, or that has a schedule, again from its parent's current version.
    Refresh(JobKey),
}

impl State {
    fn launchable_parent(&self, key: &JobKey, role: JobRole) -> Result<Arc<JobVersion>, Rejection> {
        let version = &self.job(key).ok_or_else(|| Rejection::NoSuchJob(key.clone()))?.current;
        let key = key.clone();
        let periodic = version.job.periodic.as_ref();
        Err(match (role, periodic) {
            (JobRole::Parameterized, _) if version.role() != role => LaunchRejection::NotParameterized(key).into(),
            (JobRole::Periodic, None) => LaunchRejection::NotPeriodic(key).into(),
            (JobRole::Periodic, _) if version.role() != role => LaunchRejection::NotDispatchedYet(key).into(),
            (JobRole::Periodic, Some(periodic)) if !periodic.enabled => LaunchRejection::Disabled(key).into(),
            _ if version.stopped => Rejection::Stopped(key),
            _ => return Ok(version.clone()),
        })
    }

    /// The current version of a child's parent, if that is newer than the child, and the child has yet to start or has
    /// a schedule. A dispatched child keeps its version if the new one requires more than its dispatch gave.
    pub fn newer_parent(&self, child: &JobKey) -> Option<&Arc<JobVersion>> {
        let child = self.job(child).filter(|child| !child.current.stopped && self.format() >= Format::Three)?;
        let origin = child.current.origin.as_ref()?;
        let parent = &self.job(&origin.parent)?.current;
        let is_newer = parent.submitted.index > child.current.submitted.index;
        let is_same_kind = parent.is_parent() && parent.job.kind == child.job().kind;
        let was_never_placed =
            child.status() != JobStatus::Dead && child.counts.values().all(|counts| *counts == Counts::default());
        let has_runs_to_come = child.gate.is_some() || was_never_placed || child.current.is_parent();
        let is_fit = || {
            let rules = parent.job.parameterized.as_ref().filter(|_| origin.cause == LaunchCause::Dispatched);
            rules.is_none_or(|rules| overrides_of(child).satisfies(rules, child.job(), &origin.payload))
                && self.check_capabilities(&parent.job).is_ok()
        };
        (is_newer && is_same_kind && has_runs_to_come && is_fit()).then_some(parent)
    }

    /// The first of the jobs that `nth` makes whose id is not in use.
    fn with_free_id(&self, nth: impl Fn(u32) -> Job) -> Job {
        let mut count = 1;
        loop {
            match nth(count) {
                job if self.job(&job.key()).is_none() && !self.is_kept_dispatch(&job.key()) => return job,
                _ => count += 1,
            }
        }
    }
}

fn overrides_of(child: &JobRecord) -> DispatchOverrides {
    child.overrides.as_deref().cloned().unwrap_or_else(|| DispatchOverrides::assumed_for(child.job()))
}

/// The origin of a job that `parent` launches. All runs of a dispatched periodic job inherit its payload.
fn origin_below(parent: &JobVersion, cause: LaunchCause) -> Origin {
    let key = parent.job.key();
    let (root, payload) = match &parent.origin {
        Some(origin) => (origin.root.clone(), origin.payload.clone()),
        None => (key.clone(), Default::default()),
    };
    Origin { parent: key, root, cause, payload, token: None }
}

/// A child keeps only the line numbers of its parent's file, for reasons. The text is stored once, with the parent.
fn lines_of(parent: &JobVersion) -> Option<Arc<Submission>> {
    parent.source.as_ref().map(|source| Arc::new(Submission { lines: source.lines.clone(), ..Submission::default() }))
}

impl Txn<'_> {
    pub(crate) fn launch(&mut self, command: &LaunchCommand) -> Result<(), Rejection> {
        match command {
            LaunchCommand::Scheduled { parent, due, skip, eval } => self.settle_schedule(parent, due, skip, *eval)?,
            LaunchCommand::Force { parent, eval } => {
                let parent = self.state.launchable_parent(parent, JobRole::Periodic)?;
                self.add_periodic_run(&parent, LaunchCause::Forced, self.now.at, *eval);
            }
            LaunchCommand::Dispatch { parent, dispatch, mark, eval } => {
                self.dispatch(parent, dispatch, *mark, *eval)?
            }
            LaunchCommand::Release(key) => self.open_gate(key)?,
            LaunchCommand::Refresh(key) => self.refresh(key),
        }
        Ok(())
    }

    pub(crate) fn open_gate(&mut self, key: &JobKey) -> Result<(), Rejection> {
        let record = self.touch_job(key).ok_or_else(|| Rejection::NoSuchJob(key.clone()))?;
        let next = record.current.queue().map(|_| LaunchGate::Turn);
        record.gate = next.filter(|_| record.gate == Some(LaunchGate::After));
        record.released = record.gate.and(record.released);
        record.unplanned = true;
        self.changes.push(Change::Job(key.clone()));
        Ok(())
    }

    fn refresh(&mut self, key: &JobKey) {
        let Some((parent, child)) = self.state.newer_parent(key).zip(self.state.job(key)) else { return };
        let old = child.job();
        let job = match child.current.origin.as_ref().map(|origin| origin.cause) {
            Some(LaunchCause::Dispatched) => overrides_of(child).apply(&parent.job, old),
            _ => Job { id: old.id.clone(), name: old.name.clone(), periodic: None, ..Job::clone(&parent.job) },
        };
        self.add_version(key, Arc::new(job), lines_of(parent), false);
        self.mark_unplanned(key);
        self.changes.push(Change::Job(key.clone()));
    }

    fn settle_schedule(
        &mut self,
        key: &JobKey,
        due: &Due,
        skip: &Option<SkipCause>,
        eval: EvalId,
    ) -> Result<(), Rejection> {
        let parent = self.state.launchable_parent(key, JobRole::Periodic)?;
        let at = due.latest;
        let skipped = skip.clone().map(|cause| Skipped { first: at, last: at, count: 1, cause });
        if let Some(launches) = self.launches_of(key) {
            launches.settled = at;
            for skipped in due.missed.map(Skipped::from).into_iter().chain(skipped) {
                launches.add(Launch::Skipped(skipped));
            }
        }
        if skip.is_none() {
            self.add_periodic_run(&parent, LaunchCause::Scheduled, at, eval);
        }
        self.changes.push(Change::Job(key.clone()));
        Ok(())
    }

    fn add_periodic_run(&mut self, parent: &JobVersion, cause: LaunchCause, at: Timestamp, eval: EvalId) {
        let job = self.state.with_free_id(|nth| parent.job.periodic_run(at, nth));
        self.add_run(parent, job, origin_below(parent, cause), at, eval);
    }

    fn dispatch(&mut self, key: &JobKey, dispatch: &Dispatch, mark: u32, eval: EvalId) -> Result<(), Rejection> {
        let parent = self.state.launchable_parent(key, JobRole::Parameterized)?;
        let at = self.now.at;
        let checked = parent.job.parameterized.iter().try_for_each(|rules| dispatch.check(rules));
        checked.map_err(|fault| LaunchRejection::BadDispatch { job: key.clone(), fault })?;
        let Dispatch { payload, token, .. } = dispatch.clone();
        if token.as_ref().is_some_and(|token| self.state.dispatched_with(key, token).is_some()) {
            return Ok(());
        }
        let job = self.state.with_free_id(|nth| dispatch.job(&parent.job, at, mark.wrapping_add(nth)));
        let child = job.key();
        self.state.batch.tokens.extend(token.clone().map(|token| ((key.clone(), token), child.clone())));
        self.add_run(
            &parent,
            job,
            Origin { payload, token, ..origin_below(&parent, LaunchCause::Dispatched) },
            at,
            eval,
        );
        let can_store_overrides = self.state.format() >= Format::Three;
        if let Some(record) = self.touch_job(&child).filter(|_| can_store_overrides) {
            record.overrides = Some(Box::new(dispatch.overrides()));
        }
        Ok(())
    }

    fn add_run(&mut self, parent: &JobVersion, job: Job, origin: Origin, at: Timestamp, eval: EvalId) {
        let key = job.key();
        let cause = origin.cause;
        if let Some(launches) = self.launches_of(&origin.parent) {
            launches.add(Launch::Run(Run { id: key.id.clone(), at, cause, started: None, ended: None, outcome: None }));
        }
        self.add_version_from(Some(Arc::new(origin)), &key, Arc::new(job), lines_of(parent), false);
        self.open_eval(
            eval,
            &key,
            if cause == LaunchCause::Dispatched { Trigger::JobRegister } else { Trigger::PeriodicJob },
        );
    }

    pub(super) fn launches_of(&mut self, parent: &JobKey) -> Option<&mut Launches> {
        self.touch_job(parent)?.launches.as_deref_mut()
    }
}
