//! `drover job deployments`, `promote` and `revert`.

use anyhow::{Context as _, bail};
use clap::Args;
use drover_command::{Context, Detail, Format, Outcome, find};
use drover_wire::job::JobHistoryQuery;
use drover_wire::submit::RevertRequest;

use super::start::Following;
use crate::commands::deployment::{self, Promotion};

#[derive(Args)]
pub(crate) struct Deployments {
    /// The job, or the start of its name
    job: String,
    /// Show only the latest, in full
    #[arg(long)]
    latest: bool,
    /// Include those of an earlier job of the same name
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    detail: Detail,
    #[command(flatten)]
    format: Format,
}

impl Deployments {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let job = find::job(&cx.client()?, &self.job)?;
        if self.latest {
            return self.format.show(cx, &job.api().latest_deployment().response()?, |latest| match latest {
                Some(latest) => deployment::print(cx, &latest, self.detail),
                None => cx.out.line("No deployments."),
            });
        }
        let response = job.api().deployments().with(JobHistoryQuery { all: self.all }).reverse().response()?;
        self.format.show(cx, &response, |all| deployment::print_list(cx, &all, self.detail))
    }
}

#[derive(Args)]
pub(crate) struct Promote {
    /// The job, or the start of its name
    job: String,
    #[command(flatten)]
    promotion: Promotion,
}

impl Promote {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let job = find::job(&cx.client()?, &self.job)?;
        let latest = job.api().latest_deployment().send()?.with_context(|| format!("{} has no deployment", job.id))?;
        self.promotion.run(cx, &job.client, latest.id)
    }
}

#[derive(Args)]
pub(crate) struct Revert {
    /// The job, or the start of its name
    job: String,
    /// The number or the tag of a version in `drover job history`
    #[arg(value_name = "VERSION")]
    target: String,
    #[command(flatten)]
    following: Following,
}

impl Revert {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let job = find::job(&cx.client()?, &self.job)?;
        let request = match self.target.parse() {
            Ok(job_version) => RevertRequest { job_version, ..RevertRequest::default() },
            Err(_) if self.target.is_empty() => bail!("the version is empty"),
            Err(_) => RevertRequest { tagged_version: Some(self.target.clone()), ..RevertRequest::default() },
        };
        let receipt = job.api().revert(&request).send()?;
        cx.out.line(format_args!("{} is again as in version {}.", job.id, self.target))?;
        self.following.until_running(cx, &job.client, &job.id, &receipt)
    }
}
