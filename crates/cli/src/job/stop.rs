//! `drover job stop`.

use anyhow::{Result, ensure};
use clap::Args;
use serde_json::Value;

use crate::client::{Client, path};
use crate::follow::Follower;
use crate::output::{Detail, counted};
use crate::records::{Receipt, Summary};
use crate::{Context, DONE, NOT_RUNNING, Outcome, find};

#[derive(Args)]
pub struct Stop {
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
    pub fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        let mut jobs = Vec::new();
        for typed in &self.jobs {
            if self.stop_collected(&client, typed)? {
                let fate = if self.purge { "forgotten" } else { "stopped" };
                cx.out.line(format_args!("{typed} had ended, and is {fate} now."))?;
            } else {
                jobs.push(typed);
            }
        }
        // Every name is checked before any job that may run is stopped.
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
        for (id, unended, client) in jobs.into_iter().map(resolve).collect::<Result<Vec<_>>>()? {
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

    /// A job that has been collected may have left claims, or results that keep its work from running again.
    fn stop_collected(&self, client: &Client, typed: &str) -> Result<bool> {
        let path = path!("/v1/job/{}", typed);
        if typed.is_empty() || client.namespace.as_deref() == Some("*") || client.get(&path).find::<Value>()?.is_some()
        {
            return Ok(false);
        }
        Ok(client.delete(path).flag("purge", self.purge).value()?["WasCollected"] == true)
    }
}
