//! `drover job start` and `drover job eval`, which have a stored job scheduled again.

use clap::Args;
use drover_client::Client;
use drover_command::{Context, DONE, Detail, Outcome, find};
use drover_wire::submit::{EvalOptions, EvaluateRequest, JobReceipt};

use crate::follow::{Follower, cannot_follow};

/// Whether a command waits for what it has asked of a stored job.
#[derive(Args)]
pub(crate) struct Following {
    /// Return as soon as the request is stored
    #[arg(long)]
    detach: bool,
    #[command(flatten)]
    detail: Detail,
}

impl Following {
    /// Waits as `job run` does.
    pub(crate) fn until_running(&self, cx: &Context, client: &Client, job: &str, receipt: &JobReceipt) -> Outcome {
        // A job that only launches others has no evaluation.
        let Some(eval) = receipt.eval_id else { return DONE };
        if self.detach {
            return cx.done(format_args!("Evaluation ID: {eval}"));
        }
        let job = client.job(job).get().send().map_err(|error| cannot_follow(error.into()))?;
        super::run::follow(&Follower { cx, client, detail: self.detail }, &job.spec, eval, false)
    }
}

#[derive(Args)]
pub(crate) struct Start {
    /// The job, or the start of its name
    job: String,
    #[command(flatten)]
    following: Following,
}

impl Start {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let job = find::job(&cx.client()?, &self.job)?;
        let receipt = job.api().start().send()?;
        cx.out.line(format_args!("{} is starting.", job.id))?;
        self.following.until_running(cx, &job.client, &job.id, &receipt)
    }
}

#[derive(Args)]
pub(crate) struct Eval {
    /// The job, or the start of its name
    job: String,
    /// Place its failed copies again at once, even those that `reschedule` has given up
    #[arg(long)]
    force_reschedule: bool,
    #[command(flatten)]
    following: Following,
}

impl Eval {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let job = find::job(&cx.client()?, &self.job)?;
        let request =
            EvaluateRequest { job_id: None, eval_options: EvalOptions { force_reschedule: self.force_reschedule } };
        let Some(eval) = job.api().evaluate(&request).send()?.eval_id else {
            return cx.done(format_args!("{} only launches runs, so it has nothing to place.", job.id));
        };
        let Following { detach, detail } = self.following;
        if detach {
            return cx.done(format_args!("Evaluation ID: {eval}"));
        }
        cx.out.line(format_args!("{} is planned again (evaluation {}).", job.id, detail.id(eval)))?;
        Follower { cx, client: &job.client, detail }.evaluation(eval)
    }
}
