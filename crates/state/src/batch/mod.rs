//! Periodic and parameterized jobs, jobs with `after` blocks, and the outcomes of batch work.

mod admission;
mod commands;
mod finished;
mod outcomes;

use std::sync::Arc;
use std::time::Duration;

use drover_model::launch::{BadDispatch, JobRole, LaunchGate, Launches, Outcome};
use drover_model::version::JobVersion;
use drover_model::{Index, JobKey, Timestamp};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

pub use self::commands::LaunchCommand;
pub(crate) use self::finished::Finished;
use self::outcomes::CollectedResult;
use crate::{JobRecord, State, Txn};

/// Two servers' clocks differ by less than this, unless one of them was wrong.
const CLOCK_SKEW_MAX: Duration = Duration::from_hours(1);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Batch {
    /// The job that was dispatched from each parent with each idempotency token.
    tokens: OrdMap<(JobKey, Arc<str>), JobKey>,
    /// The results of jobs that have been garbage-collected.
    results: OrdMap<JobKey, CollectedResult>,
}

impl Batch {
    pub(crate) fn is_unused(&self) -> bool {
        self.tokens.is_empty() && self.results.is_empty()
    }
}

/// A run that a parent has launched.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct DispatchedRun<'a> {
    pub job: &'a JobKey,
    pub created: Index,
    /// The run's outcome, if the run has been garbage-collected.
    pub collected_as: Option<Outcome>,
}

/// Why a [`LaunchCommand`], or a job with `after` blocks, was rejected.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum LaunchRejection {
    #[error("job {0} has no `periodic` block, so it has no launch to force")]
    NotPeriodic(JobKey),
    #[error("job {0} is parameterized too: dispatch it, and force the job that this makes")]
    NotDispatchedYet(JobKey),
    #[error("job {0} has `enabled = false` in its `periodic` block, so it launches nothing")]
    Disabled(JobKey),
    #[error("job {0} is not parameterized, so it cannot be dispatched")]
    NotParameterized(JobKey),
    #[error("job {job} cannot be dispatched: {fault}")]
    BadDispatch { job: JobKey, fault: BadDispatch },
    #[error("job {job} was launched by {parent}, and cannot be edited: edit that job, and launch it again")]
    EditOfRun { job: JobKey, parent: JobKey },
    #[error("`after` blocks may not form a cycle, and these would: {}. Take the block out of one of the jobs", .0.join(" after "))]
    Cycle(Vec<String>),
}

impl JobRecord {
    /// When the job's schedule launches its next run. That is in the past only while there is no leader.
    pub fn next_launch(&self) -> Option<Timestamp> {
        self.current.periodic_schedule()?.next_after(self.launches.as_ref()?.settled)
    }
}

impl State {
    /// The job that was dispatched from `parent` with this idempotency token, until it is purged or its kept result is
    /// dropped.
    pub fn dispatched_with(&self, parent: &JobKey, token: &Arc<str>) -> Option<DispatchedRun<'_>> {
        let job = self.batch.tokens.get(&(parent.clone(), token.clone()))?;
        if let Some(record) = self.job(job) {
            return Some(DispatchedRun { job, created: record.created.index, collected_as: None });
        }
        let result = self.batch.results.get(job)?;
        Some(DispatchedRun { job, created: result.dispatch.as_ref()?.created, collected_as: Some(result.outcome) })
    }
}

/// The first gate that holds a new version, if any.
fn first_gate(version: &JobVersion) -> Option<LaunchGate> {
    match version.job.after.is_empty() {
        _ if version.stopped || version.is_parent() => None,
        false => Some(LaunchGate::After),
        true => version.queue().map(|_| LaunchGate::Turn),
    }
}

impl Txn<'_> {
    /// Updates the gate and schedule of a job whose new version has replaced `old`.
    pub(crate) fn update_batch_state(&mut self, key: &JobKey, old: Option<&JobVersion>) {
        let now = self.now.at;
        if let Some(finished) = self.forget(key) {
            self.restore_finished(key, finished);
        }
        let Some(record) = self.touch_job(key) else { return };
        let new = &record.current;
        let was_running = old.filter(|old| !old.stopped).map(JobVersion::revision);
        let released = if record.gate.is_some() { record.released } else { was_running };
        record.gate = first_gate(new);
        record.released = record.gate.and(released);
        record.never_started = new.stopped && old.is_none_or(|old| old.stopped);
        if new.role() == JobRole::Runs {
            return;
        }
        let launches = record.launches.get_or_insert_with(Box::<Launches>::default);
        // No launches are due for the time in which the job was stopped, or had another schedule.
        if old.is_none_or(|old| old.stopped || old.job.periodic != new.job.periodic) {
            let was_wrong = launches.settled.since(now) > CLOCK_SKEW_MAX;
            launches.settled = if was_wrong { now } else { launches.settled.max(now) };
        }
    }
}
