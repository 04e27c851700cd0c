//! Periodic and parameterized jobs: when they launch child jobs, what holds a child back, and how it ended.

mod cron;
mod dispatch;
mod history;
mod schedule;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::cron::{BadCron, Cron};
pub use self::dispatch::{BadDispatch, Dispatch, DispatchOverrides, PAYLOAD_BYTES_MAX};
pub use self::history::{Children, Launch, Launches, Run, SkipCause, Skipped};
pub use self::schedule::{BadPeriodicSchedule, Due, Missed, PeriodicSchedule, zone};
use crate::version::JobVersion;
use crate::{Job, JobKey, Timestamp};

/// How batch work ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Succeeded,
    Failed,
    /// The job ran for longer than its `max_run_duration`.
    TimedOut,
    /// A user stopped the job, or it lost its node and may not run again.
    Interrupted,
    /// A launch that was due, and did not happen.
    Skipped,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::TimedOut => "timed out",
            Self::Interrupted => "interrupted",
            Self::Skipped => "skipped",
        })
    }
}

/// What keeps a version from being placed. The job holds no resources meanwhile.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LaunchGate {
    /// The jobs that its `after` blocks name.
    After,
    /// The parent's `max_concurrent`.
    Turn,
}

/// What launched a child job.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LaunchCause {
    Scheduled,
    Forced,
    Dispatched,
}

impl fmt::Display for LaunchCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Scheduled => "scheduled",
            Self::Forced => "forced",
            Self::Dispatched => "dispatched",
        })
    }
}

/// Where a child job came from. Only the servers set this; a submitted job cannot.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub parent: JobKey,
    /// The job that a user submitted, whose workload identity the child's tasks have. It differs from `parent` when
    /// the parent was itself dispatched.
    pub root: JobKey,
    pub cause: LaunchCause,
    pub payload: Bytes,
    /// The idempotency token: the parent dispatches no other job with the same one.
    pub token: Option<Arc<str>>,
}

/// Whether a job runs its groups itself, or launches child jobs that do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JobRole {
    /// Has allocations of its own.
    Runs,
    /// Launches a child job on a schedule.
    Periodic,
    /// Launches a child job for each dispatch. If the job has a schedule too, each child is periodic.
    Parameterized,
}

impl JobRole {
    /// The role of `job`, which has an `origin` if it is a child.
    pub fn of(job: &Job, origin: Option<&Origin>) -> Self {
        match job {
            Job { parameterized: Some(_), .. } if origin.is_none() => Self::Parameterized,
            Job { periodic: Some(_), .. } => Self::Periodic,
            _ => Self::Runs,
        }
    }
}

impl fmt::Display for JobRole {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Runs => "plain",
            Self::Periodic => "periodic",
            Self::Parameterized => "parameterized",
        })
    }
}

impl JobVersion {
    pub fn role(&self) -> JobRole {
        JobRole::of(&self.job, self.origin.as_deref())
    }

    /// Whether it launches other jobs, and has no allocations of its own.
    pub fn is_parent(&self) -> bool {
        self.role() != JobRole::Runs
    }

    /// `None` unless the job is periodic, enabled and not stopped.
    pub fn periodic_schedule(&self) -> Option<PeriodicSchedule> {
        let periodic = self.job.periodic.as_ref().filter(|periodic| periodic.enabled)?;
        if self.role() != JobRole::Periodic || self.stopped {
            return None;
        }
        PeriodicSchedule::of(periodic).ok()
    }

    /// For a dispatched job under a `max_concurrent`: its parent, and that limit.
    pub fn queue(&self) -> Option<(&JobKey, u32)> {
        let origin =
            self.origin.as_ref().filter(|origin| origin.cause == LaunchCause::Dispatched && !self.is_parent())?;
        Some((&origin.parent, self.job.parameterized.as_ref()?.max_concurrent?))
    }
}

impl Job {
    /// Whether the job, as a user submits it, is periodic or parameterized.
    pub fn launches_runs(&self) -> bool {
        JobRole::of(self, None) != JobRole::Runs
    }

    /// The child that this periodic job launches at `at`. `nth` distinguishes launches within one second.
    pub fn periodic_run(&self, at: Timestamp, nth: u32) -> Job {
        let suffix = if nth > 1 { format!("-{nth}") } else { String::new() };
        let id = format!("{}/periodic-{}{suffix}", self.id, at.seconds());
        Job { name: id.clone(), id, periodic: None, ..self.clone() }
    }
}
