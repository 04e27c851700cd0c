//! `drover deployment`.

use anyhow::Result;
use clap::{Args, Subcommand};
use drover_client::Client;
use drover_command::{Context, Detail, Format, Listing, NOT_RUNNING, Outcome, explain, find};
use drover_model::{DeploymentId, EvalId, Timestamp};
use drover_terminal::{Facts, Table, or_empty};
use drover_wire::Time;
use drover_wire::deployment::{Deployment, DeploymentStatus, PromoteRequest};

use super::alloc;
use crate::follow::{Follower, Until};

#[derive(Subcommand)]
pub(crate) enum Command {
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
    Fail(Change),
    /// Have a deployment replace no more copies for now
    Pause {
        /// The start of the deployment's id
        id: String,
        #[command(flatten)]
        detail: Detail,
    },
    /// Let a paused deployment go on
    Resume(Change),
}

impl Command {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        match self {
            Self::List { detail, listing } => {
                listing.show(cx, client.deployments().reverse(), |all| print_list(cx, &all, detail))
            }
            Self::Status(command) => command.run(cx, &client),
            Self::Promote { id, promotion } => {
                let (id, client) = find::deployment(&client, &id)?;
                promotion.run(cx, &client, id)
            }
            Self::Fail(Change { id, following }) => {
                let (id, client) = find::deployment(&client, &id)?;
                let receipt = client.deployment(id).fail().send()?;
                cx.out.line(client.deployment(id).get().send()?.account)?;
                following.follow(cx, &client, receipt.eval_id)
            }
            Self::Pause { id, detail } => {
                let (id, client) = find::deployment(&client, &id)?;
                client.deployment(id).set_paused(true).send()?;
                let id = detail.id(id);
                cx.done(format_args!("Deployment {id} is paused. `drover deployment resume {id}` lets it go on."))
            }
            Self::Resume(Change { id, following }) => {
                let (id, client) = find::deployment(&client, &id)?;
                let receipt = client.deployment(id).set_paused(false).send()?;
                cx.out.line(format_args!("Deployment {} goes on.", following.detail.id(id)))?;
                following.follow(cx, &client, receipt.eval_id)
            }
        }
    }
}

#[derive(Args)]
pub(crate) struct Change {
    /// The start of the deployment's id
    id: String,
    #[command(flatten)]
    following: FollowFlags,
}

#[derive(Args)]
struct FollowFlags {
    /// Return at once, without following the rollout
    #[arg(long)]
    detach: bool,
    #[command(flatten)]
    detail: Detail,
}

impl FollowFlags {
    /// Follows the deployment that goes on after a change, if one does.
    fn follow(&self, cx: &Context, client: &Client, eval: EvalId) -> Outcome {
        if self.detach {
            return cx.done(format_args!("Evaluation ID: {eval}"));
        }
        let follower = Follower { cx, client, detail: self.detail };
        if follower.placement(eval)? { follower.deployment_of(eval) } else { Ok(NOT_RUNNING.into()) }
    }
}

#[derive(Args)]
pub(crate) struct Promotion {
    /// Promote only this group; may be given more than once
    #[arg(long = "group", value_name = "GROUP")]
    groups: Vec<String>,
    #[command(flatten)]
    following: FollowFlags,
}

impl Promotion {
    pub(crate) fn run(self, cx: &Context, client: &Client, id: DeploymentId) -> Outcome {
        let request = PromoteRequest { deployment_id: None, all: self.groups.is_empty(), groups: self.groups };
        let receipt = client.deployment(id).promote(&request).send()?;
        cx.out.line(format_args!("The canaries of deployment {} are promoted.", self.following.detail.id(id)))?;
        self.following.follow(cx, client, receipt.eval_id)
    }
}

#[derive(Args)]
pub(crate) struct Status {
    /// The start of the deployment's id; without it, all are listed
    id: Option<String>,
    /// Follow it to its end, and exit 1 unless it succeeds
    #[arg(long, requires = "id", conflicts_with = "Format")]
    monitor: bool,
    /// Has no effect, since changes are shown as they happen
    #[arg(long = "wait", value_name = "DURATION", hide = true)]
    _wait: Option<String>,
    #[command(flatten)]
    detail: Detail,
    #[command(flatten)]
    format: Format,
}

impl Status {
    fn run(self, cx: &Context, client: &Client) -> Outcome {
        let Some(typed) = &self.id else {
            return self
                .format
                .show(cx, &client.deployments().reverse().response()?, |all| print_list(cx, &all, self.detail));
        };
        let (id, client) = find::deployment(client, typed)?;
        if self.monitor {
            return Follower { cx, client: &client, detail: self.detail }.deployment(id, Until::Ended);
        }
        show(cx, &client, id, self.detail, &self.format)
    }
}

pub(crate) fn show(cx: &Context, client: &Client, id: DeploymentId, detail: Detail, format: &Format) -> Outcome {
    format.show(cx, &client.deployment(id).get().response()?, |deployment| {
        print(cx, &deployment, detail)?;
        cx.out.line(format_args!("\n{}", deployment.account))?;
        explain::show_failed_output(cx, client, deployment.at_fault.iter())?;
        if detail.verbose {
            cx.out.heading("Allocations")?;
            alloc::print_list(cx, client.deployment(id).allocs().send()?, detail)?;
        }
        Ok(())
    })
}

pub(crate) fn print(cx: &Context, deployment: &Deployment, detail: Detail) -> Result<()> {
    Facts::default()
        .with("ID", detail.id(deployment.id))
        .with("Job", format_args!("{}, version {}", deployment.job_id, deployment.job_version))
        .with("Created", detail.time(deployment.create_time))
        .with("Status", deployment.status)
        .with("Description", &deployment.status_description)
        .print(cx.out)?;
    let mut table =
        Table::new(["Group", "Auto revert", "Canaries", "Desired", "Placed", "Healthy", "Unhealthy", "Progress due"]);
    for (name, group) in &deployment.task_groups {
        let canaries = match group.desired_canaries {
            0 => String::new(),
            count => format!("{count}{}", if group.promoted { " (promoted)" } else { "" }),
        };
        let due = group.require_progress_by.filter(|_| deployment.status == DeploymentStatus::Running);
        table.row([
            name,
            &if group.auto_revert { "yes" } else { "" },
            &canaries,
            &group.desired_total,
            &group.placed_allocs,
            &group.healthy_allocs,
            &group.unhealthy_allocs,
            &or_empty(due.map(|Time(due)| Time(Timestamp::from_seconds(due.seconds())))),
        ]);
    }
    cx.out.line("")?;
    table.print(cx.out, "No groups.")
}

pub(crate) fn print_list(cx: &Context, deployments: &[Deployment], detail: Detail) -> Result<()> {
    let mut table = Table::new(["ID", "Job", "Version", "Status", "Description", "Created"]);
    for Deployment { id, job_id, job_version, status, status_description, create_time, .. } in deployments {
        table.row([&detail.id(id), job_id, job_version, status, status_description, &detail.time(*create_time)]);
    }
    table.print(cx.out, "No deployments.")
}
