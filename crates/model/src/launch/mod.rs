//! Runs of batch work: when a job launches them, where each came from, what holds it back, and how it ended.

mod cron;
mod dispatch;
mod history;
mod schedule;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use self::cron::{BadCron, Cron};
pub use self::dispatch::{BadDispatch, Dispatch, PAYLOAD_BYTES_MAX};
pub use self::history::{Children, Launch, Launches, Run, SkipCause, Skipped};
pub use self::schedule::{BadPeriodicSchedule, Due, Missed, PeriodicSchedule, zone};
use crate::version::JobVersion;
use crate::{Job, JobKey, Timestamp};

/// How batch work ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Succeeded,
    Failed,
    /// It ran for longer than its `max_run_duration`.
    TimedOut,
    /// A user stopped it, or it lost its node and may not run again.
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

/// What keeps a version from being placed. It holds no room meanwhile.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LaunchGate {
    /// The jobs that its `after` blocks name.
    After,
    /// Its parent's `max_concurrent`.
    Turn,
}

/// What launched a run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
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

/// Where a job that another one launched came from. Only the servers can give a job one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub parent: JobKey,
    /// The job that a user submitted, whose identity its tasks have. That is the parent, unless it was dispatched too.
    pub root: JobKey,
    pub cause: LaunchCause,
    pub payload: Bytes,
    /// No other job is dispatched from its parent with this idempotency token.
    pub token: Option<Arc<str>>,
}

/// What a job does with its groups.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JobRole {
    Runs,
    /// It launches a job by its schedule.
    Periodic,
    /// It launches a job for each dispatch. If it has a schedule too, each of those is periodic.
    Parameterized,
}

impl JobRole {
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

    /// `None` unless it launches by the clock.
    pub fn periodic_schedule(&self) -> Option<PeriodicSchedule> {
        let periodic = self.job.periodic.as_ref().filter(|periodic| periodic.enabled)?;
        (self.role() == JobRole::Periodic && !self.stopped).then(|| PeriodicSchedule::of(periodic).ok())?
    }

    /// The parent that launched it and its `max_concurrent`, if it has one.
    pub fn queue(&self) -> Option<(&JobKey, u32)> {
        let origin =
            self.origin.as_ref().filter(|origin| origin.cause == LaunchCause::Dispatched && !self.is_parent())?;
        Some((&origin.parent, self.job.parameterized.as_ref()?.max_concurrent?))
    }
}

impl Job {
    /// Whether it would only launch other jobs, if a user submitted it.
    pub fn launches_runs(&self) -> bool {
        JobRole::of(self, None) != JobRole::Runs
    }

    /// The run of this periodic job that is launched `at` a moment. `nth` tells apart those of one second.
    pub fn periodic_run(&self, at: Timestamp, nth: u32) -> Job {
        let mark = if nth > 1 { format!("-{nth}") } else { String::new() };
        let id = format!("{}/periodic-{}{mark}", self.id, at.seconds());
        Job { name: id.clone(), id, periodic: None, ..self.clone() }
    }
}
