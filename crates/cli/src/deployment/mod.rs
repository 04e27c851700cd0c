//! `drover deployment`.

mod follow;

use std::collections::BTreeMap;

use anyhow::{Context as _, Result};
use clap::{Args, Subcommand};
use drover_model::reason::AllocWhy;
use serde_json::{Value, json};

pub use self::follow::Until;
use super::client::{Client, path};
use super::follow::Follower;
use super::output::{Detail, Facts, Format, Listing, Table};
use super::records::{Receipt, records};
use super::{Context, Outcome, alloc, find, why};

records! {
    struct Deployment {
        #[serde(rename = "ID")]
        id: String,
        namespace: String,
        #[serde(rename = "JobID")]
        job_id: String,
        job_version: u64,
        task_groups: BTreeMap<String, Group>,
        status: String,
        status_description: String,
        account: String,
        awaits_user: bool,
        at_fault: Vec<AllocWhy>,
        reverted_job_version: Option<u64>,
        create_time: i64,
    }

    struct Group {
        auto_revert: bool,
        promoted: bool,
        desired_canaries: u32,
        desired_total: u32,
        placed_allocs: u32,
        healthy_allocs: u32,
        unhealthy_allocs: u32,
        require_progress_by: Option<String>,
    }
}

impl Deployment {
    pub fn is_active(&self) -> bool {
        matches!(self.status.as_str(), "running" | "paused")
    }
}

impl Group {
    fn is_canarying(&self) -> bool {
        self.desired_canaries > 0 && !self.promoted
    }

    fn deadline(&self) -> Option<jiff::Timestamp> {
        self.require_progress_by.as_ref()?.parse().ok()
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// List deployments, newest first
    List {
        #[command(flatten)]
        detail: Detail,
        #[command(flatten)]
        listing: Listing,
    },
    /// Show a deployment, or follow it to its end
    Status(Status),
    /// Let a deployment whose canaries are healthy replace the other copies
    Promote {
        /// The start of the deployment's id
        id: String,
        #[command(flatten)]
        promotion: Promotion,
    },
    /// End a deployment as failed. With `auto_revert` the job goes back to its latest stable version
    Fail(Order),
    /// Have a deployment replace no more copies for now
    Pause {
        /// The start of the deployment's id
        id: String,
        #[command(flatten)]
        detail: Detail,
    },
    /// Let a paused deployment go on
    Resume(Order),
}

impl Command {
    pub fn run(self, cx: &Context) -> Outcome {
        match self {
            Self::List { detail, listing } => list(cx, &listing, detail),
            Self::Status(command) => command.run(cx),
            Self::Promote { id, promotion } => {
                let (deployment, client) = find::deployment(&cx.client()?, &id)?;
                promotion.run(cx, &client, &deployment.id)
            }
            Self::Fail(Order { id, waiting }) => {
                let (deployment, client) = find::deployment(&cx.client()?, &id)?;
                let receipt = give(&client, "fail", &deployment.id, json!({}))?;
                let failed: Deployment = client.get(path!("/v1/deployment/{}", deployment.id)).read()?;
                cx.out.line(failed.account)?;
                waiting.follow(cx, &client, &receipt)
            }
            Self::Pause { id, detail } => {
                let (Deployment { id, .. }, client) = find::deployment(&cx.client()?, &id)?;
                give(&client, "pause", &id, json!({ "Pause": true }))?;
                let id = detail.id(&id);
                cx.done(format_args!("Deployment {id} is paused. `drover deployment resume {id}` lets it go on."))
            }
            Self::Resume(Order { id, waiting }) => {
                let (deployment, client) = find::deployment(&cx.client()?, &id)?;
                let receipt = give(&client, "pause", &deployment.id, json!({ "Pause": false }))?;
                cx.out.line(format_args!("Deployment {} goes on.", waiting.detail.id(&deployment.id)))?;
                waiting.follow(cx, &client, &receipt)
            }
        }
    }
}

fn list(cx: &Context, listing: &Listing, detail: Detail) -> Outcome {
    let client = cx.client()?;
    listing.show(cx, client.get("/v1/deployments").flag("reverse", true), |all| print_list(cx, &all, detail))
}

fn give(client: &Client, order: &str, id: &str, body: Value) -> Result<Receipt> {
    client.put(path!("/v1/deployment/{}/{}", order, id), body).read()
}

#[derive(Args)]
pub struct Order {
    /// The start of the deployment's id
    id: String,
    #[command(flatten)]
    waiting: Waiting,
}

#[derive(Args)]
struct Waiting {
    /// Return at once, without following the rollout
    #[arg(long)]
    detach: bool,
    #[command(flatten)]
    detail: Detail,
}

impl Waiting {
    /// Follows the deployment that goes on after an order, if one does.
    fn follow(&self, cx: &Context, client: &Client, Receipt { eval_id, .. }: &Receipt) -> Outcome {
        if self.detach {
            return cx.done(format_args!("Evaluation ID: {eval_id}"));
        }
        let follower = Follower { cx, client, detail: self.detail };
        match follower.placement(eval_id)? {
            true => follower.rollout_of(eval_id),
            false => Ok(super::NOT_RUNNING.into()),
        }
    }
}

#[derive(Args)]
pub struct Promotion {
    /// Promote only this group; may be given more than once
    #[arg(long = "group", value_name = "GROUP")]
    groups: Vec<String>,
    #[command(flatten)]
    waiting: Waiting,
}

impl Promotion {
    pub fn run(&self, cx: &Context, client: &Client, id: &str) -> Outcome {
        let receipt = give(client, "promote", id, json!({ "All": self.groups.is_empty(), "Groups": self.groups }))?;
        cx.out.line(format_args!("The canaries of deployment {} are promoted.", self.waiting.detail.id(id)))?;
        self.waiting.follow(cx, client, &receipt)
    }
}

#[derive(Args)]
pub struct Status {
    /// The start of the deployment's id; without it, all are listed
    id: Option<String>,
    /// Follow it to its end, and exit 1 unless it succeeds
    #[arg(long, requires = "id", conflicts_with = "Format")]
    monitor: bool,
    /// Has no effect, since changes are shown as they happen
    #[arg(long, value_name = "DURATION", hide = true)]
    wait: Option<String>,
    #[command(flatten)]
    detail: Detail,
    #[command(flatten)]
    format: Format,
}

impl Status {
    pub fn of(id: String, detail: Detail, format: Format) -> Self {
        Self { id: Some(id), monitor: false, wait: None, detail, format }
    }

    pub fn run(self, cx: &Context) -> Outcome {
        let (client, detail) = (cx.client()?, self.detail);
        let Some(typed) = &self.id else {
            let all = client.get("/v1/deployments").flag("reverse", true).value()?;
            return self.format.show(cx, all, |all: Vec<_>| print_list(cx, &all, detail));
        };
        let (Deployment { id, .. }, client) = find::deployment(&client, typed)?;
        if self.monitor {
            return Follower { cx, client: &client, detail }.rollout(&id, Until::Verdict);
        }
        self.format.show(cx, client.get(path!("/v1/deployment/{}", id)).value()?, |deployment: Deployment| {
            print(cx, &deployment, detail)?;
            cx.out.line(format_args!("\n{}", deployment.account))?;
            why::show_last_words(cx, &client, deployment.at_fault.iter())?;
            if detail.verbose {
                cx.out.heading("Allocations")?;
                alloc::print_list(cx, client.get(path!("/v1/deployment/allocations/{}", id)).read()?, detail)?;
            }
            Ok(())
        })
    }
}

/// The latest deployment of a job, for a command that needs one.
pub fn latest(client: &Client, job: &str) -> Result<Value> {
    let latest = client.get(path!("/v1/job/{}/deployment", job)).value()?;
    Some(latest).filter(|latest| !latest.is_null()).with_context(|| format!("{job} has no deployment"))
}

pub fn print(cx: &Context, deployment: &Deployment, detail: Detail) -> Result<()> {
    Facts::default()
        .with("ID", detail.id(&deployment.id))
        .with("Job", format_args!("{}, version {}", deployment.job_id, deployment.job_version))
        .with("Created", detail.time(deployment.create_time))
        .with("Status", &deployment.status)
        .with("Description", &deployment.status_description)
        .print(cx.out)?;
    let mut table =
        Table::new(["Group", "Auto revert", "Canaries", "Desired", "Placed", "Healthy", "Unhealthy", "Progress due"]);
    for (name, group) in &deployment.task_groups {
        let canaries = match group.desired_canaries {
            0 => String::new(),
            count => format!("{count}{}", if group.promoted { " (promoted)" } else { "" }),
        };
        let due = group.deadline().filter(|_| deployment.status == "running");
        table.row([
            name,
            &if group.auto_revert { "yes" } else { "" },
            &canaries,
            &group.desired_total,
            &group.placed_allocs,
            &group.healthy_allocs,
            &group.unhealthy_allocs,
            &due.map(|due| format!("{due:.0}")).unwrap_or_default(),
        ]);
    }
    cx.out.line("")?;
    table.print(cx.out, "No groups.")
}

pub fn print_list(cx: &Context, deployments: &[Deployment], detail: Detail) -> Result<()> {
    let mut table = Table::new(["ID", "Job", "Version", "Status", "Description", "Created"]);
    for Deployment { id, job_id, job_version, status, status_description, create_time, .. } in deployments {
        table.row([&detail.id(id), job_id, job_version, status, status_description, &detail.time(*create_time)]);
    }
    table.print(cx.out, "No deployments.")
}
