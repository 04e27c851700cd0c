//! `drover job deployments`, `promote` and `revert`.

use clap::Args;
use serde_json::json;

use super::replan::Following;
use crate::client::{decode, path};
use crate::deployment::{self, Deployment, Promotion};
use crate::output::{Detail, Format};
use crate::{Context, Outcome, find};

#[derive(Args)]
pub struct Deployments {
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
    pub fn run(self, cx: &Context) -> Outcome {
        let (job, client) = find::job(&cx.client()?, &self.job)?;
        if self.latest {
            let latest = client.get(path!("/v1/job/{}/deployment", job.id)).value()?;
            return self.format.show(cx, latest, |latest: Option<Deployment>| match latest {
                Some(latest) => deployment::print(cx, &latest, self.detail),
                None => cx.out.line("No deployments."),
            });
        }
        let all = client.get(path!("/v1/job/{}/deployments", job.id)).flag("all", self.all).flag("reverse", true);
        self.format.show(cx, all.value()?, |all: Vec<_>| deployment::print_list(cx, &all, self.detail))
    }
}

#[derive(Args)]
pub struct Promote {
    /// The job, or the start of its name
    job: String,
    #[command(flatten)]
    promotion: Promotion,
}

impl Promote {
    pub fn run(self, cx: &Context) -> Outcome {
        let (job, client) = find::job(&cx.client()?, &self.job)?;
        let latest: Deployment = decode(deployment::latest(&client, &job.id)?)?;
        self.promotion.run(cx, &client, &latest.id)
    }
}

#[derive(Args)]
pub struct Revert {
    /// The job, or the start of its name
    job: String,
    /// The number or the tag of a version in `drover job history`
    #[arg(value_name = "VERSION")]
    target: String,
    #[command(flatten)]
    following: Following,
}

impl Revert {
    pub fn run(self, cx: &Context) -> Outcome {
        let (job, client) = find::job(&cx.client()?, &self.job)?;
        let request = match self.target.parse::<u64>() {
            Ok(number) => json!({ "JobVersion": number }),
            Err(_) if self.target.is_empty() => anyhow::bail!("the version is empty"),
            Err(_) => json!({ "TaggedVersion": self.target }),
        };
        let receipt = client.put(path!("/v1/job/{}/revert", job.id), request).read()?;
        cx.out.line(format_args!("{} is again as in version {}.", job.id, self.target))?;
        self.following.until_running(cx, &client, &job.id, &receipt)
    }
}
