//! A parent's launches, and the answer to a request for one.

use drover_model::eval::Eval;
use drover_model::launch::{Launch, Outcome};
use drover_model::{Index, Timestamp};
use drover_state::JobRecord;
use serde::Serialize;

use crate::form::Described;

/// Nomad's answers to a dispatch and to a forced launch, in one.
#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct LaunchedView<'a> {
    #[serde(rename = "DispatchedJobID")]
    job: &'a str,
    /// Empty if there is nothing to place: the job is periodic, or was there already.
    #[serde(rename = "EvalID")]
    eval: String,
    eval_create_index: Index,
    job_create_index: Index,
    index: Index,
    /// Whether an earlier dispatch with the same idempotency token made it.
    existing: bool,
}

impl<'a> LaunchedView<'a> {
    pub(crate) fn new(record: &'a JobRecord, eval: Option<&Eval>, index: Index) -> Self {
        let placing = eval.filter(|_| !record.current.is_parent());
        Self {
            job: &record.job().id,
            eval: placing.map(|eval| eval.id.to_string()).unwrap_or_default(),
            eval_create_index: placing.map(|eval| eval.created.index).unwrap_or_default(),
            job_create_index: record.created.index,
            index,
            existing: eval.is_none(),
        }
    }
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct LaunchesView<'a> {
    next_launch: Option<Timestamp>,
    /// Newest first.
    launches: Vec<LaunchView<'a>>,
}

impl<'a> LaunchesView<'a> {
    pub(crate) fn new(record: &'a JobRecord) -> Option<Self> {
        let launches = record.launches.as_ref()?.recent.iter().map(LaunchView::new).collect();
        Some(Self { next_launch: record.next_launch(), launches })
    }
}

/// One run, or launches in a row that were skipped for one cause.
#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct LaunchView<'a> {
    #[serde(rename = "JobID")]
    job: Option<&'a str>,
    time: Timestamp,
    count: u32,
    status: String,
    outcome: Option<Outcome>,
    start_time: Option<Timestamp>,
    end_time: Option<Timestamp>,
    cause: String,
}

impl<'a> LaunchView<'a> {
    pub(crate) fn new(launch: &'a Launch) -> Self {
        let run = launch.run();
        Self {
            job: run.map(|run| &*run.id),
            time: launch.at(),
            count: if let Launch::Skipped(skipped) = launch { skipped.count } else { 1 },
            status: launch.standing(),
            outcome: launch.outcome(),
            start_time: run.and_then(|run| run.started),
            end_time: run.and_then(|run| run.ended),
            cause: launch.note(),
        }
    }
}
