//! `drover job start` and `drover job eval`, which have a stored job planned again.

use clap::Args;
use serde_json::json;

use crate::client::{Client, path};
use crate::follow::{Follower, cannot_follow};
use crate::output::Detail;
use crate::records::Receipt;
use crate::{Context, DONE, Outcome, find};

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
    pub(crate) fn until_running(&self, cx: &Context, client: &Client, job: &str, receipt: &Receipt) -> Outcome {
        // A job that only launches others has no evaluation.
        if receipt.eval_id.is_empty() {
            return DONE;
        } else if self.detach {
            return cx.done(format_args!("Evaluation ID: {}", receipt.eval_id));
        }
        let job = super::stored(client, job).map_err(cannot_follow)?;
        super::run::follow(&Follower { cx, client, detail: self.detail }, &job, &receipt.eval_id, false)
    }
}

#[derive(Args)]
pub struct Start {
    /// The job, or the start of its name
    job: String,
    #[command(flatten)]
    following: Following,
}

impl Start {
    pub fn run(self, cx: &Context) -> Outcome {
        let (job, client) = find::job(&cx.client()?, &self.job)?;
        let receipt = client.put(path!("/v1/job/{}/start", job.id), json!({})).read()?;
        cx.out.line(format_args!("{} is starting.", job.id))?;
        self.following.until_running(cx, &client, &job.id, &receipt)
    }
}

#[derive(Args)]
pub struct Eval {
    /// The job, or the start of its name
    job: String,
    /// Place its failed copies again at once, even those that `reschedule` has given up
    #[arg(long)]
    force_reschedule: bool,
    #[command(flatten)]
    following: Following,
}

impl Eval {
    pub fn run(self, cx: &Context) -> Outcome {
        let (job, client) = find::job(&cx.client()?, &self.job)?;
        let request = json!({ "JobID": job.id, "EvalOptions": { "ForceReschedule": self.force_reschedule } });
        let Receipt { eval_id, .. } = client.put(path!("/v1/job/{}/evaluate", job.id), request).read()?;
        let Following { detach, detail } = self.following;
        if eval_id.is_empty() {
            return cx.done(format_args!("{} only launches runs, so it has nothing to place.", job.id));
        } else if detach {
            return cx.done(format_args!("Evaluation ID: {eval_id}"));
        }
        cx.out.line(format_args!("{} is planned again (evaluation {}).", job.id, detail.id(&eval_id)))?;
        Follower { cx, client: &client, detail }.evaluation(&eval_id)
    }
}
