//! `drover job run`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use clap::Args;
use drover_command::{Context, DONE, Detail, NOT_RUNNING, Outcome};
use drover_model::{EvalId, Index, Job};
use drover_wire::submit::{JobJson, RegisterRequest};

use super::{JobFile, JobFileFlags, Validation, Wrapped, parent};
use crate::follow::Follower;

#[derive(Args)]
pub(crate) struct Run {
    /// The job file, or - for standard input
    file: PathBuf,
    /// Return as soon as the job is stored
    #[arg(long)]
    detach: bool,
    /// Wait until batch work has ended, and exit 1 unless it succeeded
    #[arg(long, conflicts_with = "detach")]
    wait: bool,
    /// Submit only if the job's modify index is this; 0 means that there is no such job yet
    #[arg(long, value_name = "INDEX")]
    check_index: Option<u64>,
    /// Replace every copy, under the job's `update` limits, even if nothing has changed
    #[arg(long)]
    redeploy: bool,
    /// Print the job as JSON, without checking or submitting it
    #[arg(long)]
    output: bool,
    /// Keep the counts that the job's groups have now
    #[arg(long)]
    preserve_counts: bool,
    /// Keep the resources that the job's tasks have now
    #[arg(long)]
    preserve_resources: bool,
    #[command(flatten)]
    file_flags: JobFileFlags,
    #[command(flatten)]
    detail: Detail,
}

impl Run {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        if self.output {
            let job = JobJson::from(&JobFile::read(cx, &self.file, &self.file_flags, Validation::Syntax)?.job);
            return cx.out.json(&Wrapped { job }).and(DONE);
        }
        let file = JobFile::read(cx, &self.file, &self.file_flags, Validation::Full)?;
        let job = &file.job;
        let id = &job.id;
        ensure!(!self.wait || job.kind.is_batch(), "-wait is for batch work, and a {} job never ends", job.kind);
        let is_parent = job.launches_runs();
        ensure!(
            !self.wait || !is_parent,
            "{id} only launches runs: give -wait to `job dispatch` or `job periodic force`"
        );
        let request = RegisterRequest {
            enforce_index: self.check_index.is_some(),
            job_modify_index: Index(self.check_index.unwrap_or(0)),
            redeploy: self.redeploy,
            preserve_counts: self.preserve_counts,
            preserve_resources: self.preserve_resources,
            ..file.request()
        };
        let client = file.client(&cx.client()?);
        let receipt = client.jobs().register(&request).send()?;
        file.show_new_warnings(cx, &receipt.warnings.unwrap_or_default())?;
        if is_parent {
            // The token may not be allowed to read the job back.
            let next = client.job(id).get().send().map(|stored| parent::next_run(job, stored.state.next_launch));
            return cx.done(format!("{id} is stored. {}", next.unwrap_or_default()).trim_end());
        }
        let Some(eval) = receipt.eval_id else { return cx.done(format_args!("{id} is stored.")) };
        if self.detach {
            return cx.done(format_args!("{id} is stored.\nEvaluation ID: {eval}"));
        }
        cx.out.line(format_args!("{id} is stored (evaluation {}).", self.detail.id(eval)))?;
        follow(&Follower { cx, client: &client, detail: self.detail }, job, eval, self.wait)
    }
}

/// Waits until a job that was just stored runs. With `wait`, batch work is followed to its end.
pub(super) fn follow(follower: &Follower, job: &Job, eval: EvalId, wait: bool) -> Outcome {
    if job.kind.is_batch() {
        return follower.batch(&job.id, Some(eval), wait);
    }
    if !job.after.is_empty()
        && let Some(code) = follower.until_released(&job.id, false)?
    {
        return Ok(code);
    }
    if !follower.placement(eval)? {
        return Ok(NOT_RUNNING.into());
    }
    follower.until_running(&job.id, eval, progress_deadline(job))
}

/// How long the next allocation has to start. A deadline of zero is none.
fn progress_deadline(job: &Job) -> Duration {
    let of_group = |deadline: Duration| if deadline.is_zero() { Duration::MAX } else { deadline };
    job.groups.iter().map(|group| of_group(*group.update.progress_deadline)).max().unwrap_or_default()
}
