//! `drover job stop`.

use anyhow::{Result, ensure};
use clap::Args;
use drover_client::{Client, Optional};
use drover_command::{Context, DONE, Detail, FoundJob, NOT_RUNNING, Outcome, find};
use drover_terminal::counted;
use drover_wire::job::ChildrenSummary;
use drover_wire::submit::StopJobQuery;

use crate::follow::Follower;

#[derive(Args)]
pub(crate) struct Stop {
    #[arg(required = true)]
    jobs: Vec<String>,
    /// Also forget the job and its versions
    #[arg(long)]
    purge: bool,
    /// Return as soon as the request is stored
    #[arg(long)]
    detach: bool,
    /// Accept the start of a job's name for the job
    #[arg(long)]
    yes: bool,
    /// There is one region.
    #[arg(long, hide = true)]
    global: bool,
    /// Do not wait for any `shutdown_delay`
    #[arg(long)]
    no_shutdown_delay: bool,
    #[command(flatten)]
    detail: Detail,
}

impl Stop {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        let mut jobs = Vec::new();
        for typed in &self.jobs {
            if self.stop_collected(&client, typed)? {
                let result = if self.purge { "forgotten" } else { "stopped" };
                cx.out.line(format_args!("{typed} had ended, and is {result} now."))?;
            } else {
                jobs.push(typed);
            }
        }
        // Every name is checked before any job that may run is stopped.
        let jobs = jobs.into_iter().map(|typed| self.resolve(&client, typed)).collect::<Result<Vec<_>>>()?;
        let mut is_scheduled = true;
        for (job, live_runs) in jobs {
            let query = StopJobQuery { purge: self.purge, no_shutdown_delay: self.no_shutdown_delay };
            let receipt = job.api().stop().with(query).send()?;
            cx.out.line(format_args!(
                "{} is {}.",
                job.id,
                if self.purge { "stopping, and is forgotten" } else { "stopping" }
            ))?;
            if live_runs > 0 {
                let runs = counted(live_runs, "run that has", "runs that have");
                cx.err.warning(format_args!(
                    "this does not stop its {runs} not ended. `drover job status` lists each, to stop by name."
                ))?;
            }
            match receipt.eval_id {
                Some(eval) if self.detach => cx.out.line(format_args!("Evaluation ID: {eval}"))?,
                Some(eval) => {
                    is_scheduled &= Follower { cx, client: &job.client, detail: self.detail }.placement(eval)?
                }
                None => {}
            }
        }
        if is_scheduled { DONE } else { Ok(NOT_RUNNING.into()) }
    }

    /// The job, and how many of its runs have not ended.
    fn resolve(&self, client: &Client, typed: &str) -> Result<(FoundJob, u32)> {
        let job = find::job(client, typed)?;
        ensure!(
            self.yes || job.id == typed,
            "there is no job {typed:?}. To stop {:?}, give its whole name or add -yes.",
            job.id
        );
        let runs =
            if job.job_type.is_parent() { job.api().summary().send()?.children } else { ChildrenSummary::default() };
        Ok((job, runs.pending + runs.running))
    }

    /// Stops a job that has been collected, which may have left claims, or results that keep its work from running
    /// again. Returns whether `typed` is such a job.
    fn stop_collected(&self, client: &Client, typed: &str) -> Result<bool> {
        let job = client.job(typed);
        if !find::may_be_exact(client, typed) || job.get().response().optional()?.is_some() {
            return Ok(false);
        }
        let receipt = job.stop().with(StopJobQuery { purge: self.purge, no_shutdown_delay: false }).send()?;
        Ok(receipt.was_collected == Some(true))
    }
}
