//! `drover job stop`.

use anyhow::{Result, ensure};
use clap::Args;

use crate::cli::client::path;
use crate::cli::follow::Follower;
use crate::cli::output::{Detail, counted};
use crate::cli::records::{Receipt, Summary};
use crate::cli::{Context, DONE, NOT_RUNNING, Outcome, find};

#[derive(Args)]
pub(in crate::cli) struct Stop {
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
    pub(in crate::cli) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        // Every name is checked before any job is stopped.
        let resolve = |typed: &String| {
            let (job, client) = find::job(&client, typed)?;
            ensure!(
                self.yes || job.id == *typed,
                "there is no job {typed:?}. To stop {:?}, give its whole name or add -yes.",
                job.id
            );
            let summary = job.is_parent().then(|| client.get(path!("/v1/job/{}/summary", job.id)).read::<Summary>());
            let unended = summary.transpose()?.map_or(0, |it| it.children.pending + it.children.running);
            Ok((job.id, unended, client))
        };
        let mut planned = true;
        for (id, unended, client) in self.jobs.iter().map(resolve).collect::<Result<Vec<_>>>()? {
            let request = client.delete(path!("/v1/job/{}", id)).flag("purge", self.purge);
            let Receipt { eval_id, .. } = request.flag("no_shutdown_delay", self.no_shutdown_delay).read()?;
            cx.out.line(format_args!(
                "{id} is {}.",
                if self.purge { "stopping, and is forgotten" } else { "stopping" }
            ))?;
            if unended > 0 {
                let runs = counted(unended, "run that has", "runs that have");
                cx.err.warning(format_args!(
                    "this does not stop its {runs} not ended. `drover job status` lists each, to stop by name."
                ))?;
            }
            if self.detach && !eval_id.is_empty() {
                cx.out.line(format_args!("Evaluation ID: {eval_id}"))?;
            } else if !eval_id.is_empty() {
                planned &= Follower { cx, client: &client, detail: self.detail }.placement(&eval_id)?;
            }
        }
        if planned { DONE } else { Ok(NOT_RUNNING.into()) }
    }
}
