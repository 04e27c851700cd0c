//! Words for the state of jobs and allocations.

use std::fmt::Display;

use drover_model::Timestamp;
use drover_model::alloc::progress::{AllocStatus, TaskPhase};
use drover_model::job::JobKind;
use drover_wire::alloc::{AllocStub, TaskState};
use drover_wire::job::{Job, JobState, JobStub};
use jiff::tz::TimeZone;
use serde::Serialize;

/// The API's word for a status or another plain enum.
pub fn word(status: impl Serialize) -> String {
    let json = serde_json::to_value(status).unwrap_or_default();
    debug_assert!(json.is_string(), "{json} is not a word");
    json.as_str().unwrap_or_default().to_owned()
}

/// `time` on the clocks of `zone`.
pub fn zoned(time: Timestamp, zone: TimeZone) -> jiff::Zoned {
    // jiff's range is far wider than 64 bits of nanoseconds, so the default is never used.
    jiff::Timestamp::from_nanosecond(time.0.into()).unwrap_or_default().to_zoned(zone)
}

/// A job's type, and whether it launches other jobs.
#[derive(Clone, Copy)]
pub struct JobType {
    pub kind: JobKind,
    periodic: bool,
    /// False for a job that was dispatched itself, although that keeps its parent's block.
    pub parameterized: bool,
}

impl JobType {
    pub fn of(job: &Job) -> Self {
        let parameterized = job.spec.parameterized.is_some() && job.state.parent_id.is_none();
        Self { kind: job.spec.kind, periodic: job.spec.periodic.is_some(), parameterized }
    }

    pub fn of_stub(job: &JobStub) -> Self {
        let parameterized = job.parameterized_job && job.state.parent_id.is_none();
        Self { kind: job.kind, periodic: job.periodic, parameterized }
    }

    pub fn is_parent(self) -> bool {
        self.periodic || self.parameterized
    }
}

impl Display for JobType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let periodic = if self.periodic { "/periodic" } else { "" };
        write!(f, "{}{periodic}{}", self.kind, if self.parameterized { "/parameterized" } else { "" })
    }
}

/// Nomad's status of a job, and what `dead` means in its case.
pub fn job_status(job: &JobState) -> String {
    match (job.outcome, &job.latest_launch) {
        (Some(outcome), _) => outcome.to_string(),
        _ if job.stop => format!("{} (stopped)", job.status),
        (_, Some(latest)) => format!("{} (latest: {})", job.status, latest.status),
        _ if !job.status_description.is_empty() => format!("{} ({})", job.status, job.status_description),
        _ => job.status.to_string(),
    }
}

/// Whether an allocation is complete, failed or lost.
pub fn has_ended(alloc: &AllocStub) -> bool {
    matches!(alloc.client_status, AllocStatus::Complete | AllocStatus::Failed | AllocStatus::Lost)
}

/// The allocation's name, with the task's if it has several.
pub fn task_label(alloc: &AllocStub, task: &str) -> String {
    if alloc.tasks().count() == 1 { alloc.name.clone() } else { format!("{}.{task}", alloc.name) }
}

/// Whether a task has run, and so may have logs. One that is between two runs is `pending` again.
pub fn has_started(task: &TaskState) -> bool {
    task.state != TaskPhase::Pending || task.restarts > 0
}
