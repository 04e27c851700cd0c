//! `drover job run`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use clap::Args;
use drover_model::Job;
use serde_json::json;

use super::{Checks, JobFile, Reading, parent};
use crate::client::path;
use crate::follow::Follower;
use crate::output::Detail;
use crate::records::{self, Receipt};
use crate::{Context, DONE, NOT_RUNNING, Outcome};

#[derive(Args)]
pub struct Run {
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
    reading: Reading,
    #[command(flatten)]
    detail: Detail,
}

impl Run {
    pub fn run(self, cx: &Context) -> Outcome {
        if self.output {
            cx.out.json(&json!({ "Job": JobFile::read(cx, &self.file, &self.reading, Checks::None)?.job }))?;
            return DONE;
        }
        let file = JobFile::read(cx, &self.file, &self.reading, Checks::All)?;
        let (job, id) = (&file.job, &file.job.id);
        ensure!(!self.wait || job.kind.is_batch(), "-wait is for batch work, and a {} job never ends", job.kind);
        let is_parent = job.launches_runs();
        ensure!(
            !self.wait || !is_parent,
            "{id} only launches runs: give -wait to `job dispatch` or `job periodic force`"
        );
        let mut request = file.request();
        request["EnforceIndex"] = self.check_index.is_some().into();
        request["JobModifyIndex"] = self.check_index.unwrap_or(0).into();
        request["Redeploy"] = self.redeploy.into();
        request["PreserveCounts"] = self.preserve_counts.into();
        request["PreserveResources"] = self.preserve_resources.into();
        let client = cx.client()?.for_job(job);
        let Receipt { eval_id, warnings } = client.put("/v1/jobs", request).read()?;
        file.show_new_warnings(cx, &warnings)?;
        if is_parent {
            // The token may not be allowed to read it.
            let stored = client.get(path!("/v1/job/{}", id)).read::<records::Job>();
            let outlook = stored.map(|stored| parent::outlook(job, stored.next_launch)).unwrap_or_default();
            return cx.done(format!("{id} is stored. {outlook}").trim_end());
        } else if eval_id.is_empty() {
            return cx.done(format_args!("{id} is stored."));
        } else if self.detach {
            return cx.done(format_args!("{id} is stored.\nEvaluation ID: {eval_id}"));
        }
        cx.out.line(format_args!("{id} is stored (evaluation {}).", self.detail.id(&eval_id)))?;
        follow(&Follower { cx, client: &client, detail: self.detail }, job, &eval_id, self.wait)
    }
}

/// Waits until a job that was just stored runs. With `wait`, batch work is followed to its end.
pub(crate) fn follow(follower: &Follower, job: &Job, eval: &str, wait: bool) -> Outcome {
    if job.kind.is_batch() {
        return follower.batch(&job.id, eval, wait);
    } else if !job.after.is_empty()
        && let Some(code) = follower.past_gates(&job.id, false)?
    {
        return Ok(code);
    }
    match follower.placement(eval)? {
        false => Ok(NOT_RUNNING.into()),
        true => follower.until_running(&job.id, eval, progress_deadline(job)),
    }
}

/// How long the next copy has to start. A deadline of zero turns it off.
pub(crate) fn progress_deadline(job: &Job) -> Duration {
    let of_group = |deadline: Duration| if deadline.is_zero() { Duration::MAX } else { deadline };
    job.groups.iter().map(|group| of_group(*group.update.progress_deadline)).max().unwrap_or_default()
}
