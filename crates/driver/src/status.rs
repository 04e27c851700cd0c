//! What a driver reports about a task.

use std::time::{Duration, Instant};

use drover_model::Timestamp;
use drover_model::alloc::event::{Exit, TaskEventKind};

/// The state of a task's latest attempt.
#[derive(Debug, Clone, PartialEq)]
pub struct TaskStatus {
    pub attempt: u64,
    pub started: Option<Timestamp>,
    /// Set once no process of the attempt is left, and all its output is in the logs.
    pub ended: Option<(Timestamp, TaskEnd)>,
    /// Why the task's output is being dropped, while it is.
    pub log_error: Option<String>,
    /// Why the attempt runs without its memory limit.
    pub limit_error: Option<String>,
}

impl TaskStatus {
    /// An attempt that has neither started nor failed yet.
    pub fn starting(attempt: u64) -> Self {
        Self { attempt, started: None, ended: None, log_error: None, limit_error: None }
    }

    /// An attempt that ended without having started.
    pub fn failed(attempt: u64, at: Timestamp, end: TaskEnd) -> Self {
        Self { ended: Some((at, end)), ..Self::starting(attempt) }
    }

    /// Whether the attempt was ended at its [`crate::Deadline`].
    pub fn has_expired(&self) -> bool {
        matches!(self.ended, Some((_, TaskEnd::Expired(_))))
    }
}

/// How an attempt ended.
#[derive(Debug, Clone, PartialEq)]
pub enum TaskEnd {
    Exited(Exit),
    /// The attempt was stopped at its [`crate::Deadline`]. One that was refused a start has no exit.
    Expired(Option<Exit>),
    /// The attempt did not start, for this reason. The next one may.
    NotStarted(String),
    /// No attempt can start, for the reason that this event gives.
    Unrecoverable(TaskEventKind),
    /// No attempt can start, because the task's image is refused for this reason.
    ImageRefused(String),
}

/// What a task has used so far.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Usage {
    /// When it was measured.
    pub at: Instant,
    pub user: Duration,
    pub system: Duration,
    pub resident_bytes: u64,
    pub processes: u64,
}

/// How many cores a task kept busy between two readings.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct CpuRate {
    pub user_cores: f64,
    pub system_cores: f64,
}

impl Usage {
    pub fn cpu_rate_since(&self, earlier: &Self) -> CpuRate {
        let elapsed = self.at.duration_since(earlier.at).max(Duration::from_millis(1));
        CpuRate {
            user_cores: self.user.saturating_sub(earlier.user).div_duration_f64(elapsed),
            system_cores: self.system.saturating_sub(earlier.system).div_duration_f64(elapsed),
        }
    }
}
