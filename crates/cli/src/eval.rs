//! `drover eval`.

use anyhow::{Context as _, Result};
use clap::{Args, Subcommand};

use super::client::path;
use super::follow::{Follower, show_unplaced};
use super::output::{Detail, Facts, Format, Listing, Table};
use super::records::Eval;
use super::{Context, Outcome, find};

#[derive(Subcommand)]
pub enum Command {
    /// Show an evaluation, and what it could not place
    Status(Status),
    /// List evaluations, newest first
    List {
        /// Only this job's
        #[arg(long)]
        job: Option<String>,
        /// Only those that are pending, blocked or complete
        #[arg(long)]
        status: Option<String>,
        #[command(flatten)]
        detail: Detail,
        #[command(flatten)]
        listing: Listing,
    },
}

impl Command {
    pub fn run(self, cx: &Context) -> Outcome {
        match self {
            Self::Status(command) => command.run(cx),
            Self::List { job, status, detail, listing } => {
                let client = cx.client()?;
                let request =
                    client.get("/v1/evaluations").flag("reverse", true).maybe("job", job).maybe("status", status);
                listing.show(cx, request, |evals| print_list(cx, &evals, detail))
            }
        }
    }
}

#[derive(Args)]
pub struct Status {
    /// The start of the evaluation's id
    id: String,
    /// Wait for it to end, and exit 2 if it leaves anything unplaced
    #[arg(long, conflicts_with = "Format")]
    monitor: bool,
    #[command(flatten)]
    detail: Detail,
    #[command(flatten)]
    format: Format,
}

impl Status {
    pub fn of(id: String, detail: Detail, format: Format) -> Self {
        Self { id, monitor: false, detail, format }
    }

    pub fn run(self, cx: &Context) -> Outcome {
        let (client, detail) = (cx.client()?, self.detail);
        let found = find::maybe_eval(&client, &self.id)?;
        let found = found
            .with_context(|| format!("no evaluation's id starts with {:?}. `drover eval list` lists them.", self.id))?;
        let client = client.in_namespace(&found.namespace);
        if self.monitor {
            return Follower { cx, client: &client, detail }.evaluation(&found.id);
        }
        self.format.show(cx, client.get(path!("/v1/evaluation/{}", found.id)).value()?, |eval: Eval| {
            Facts::default()
                .with("ID", detail.id(&eval.id))
                .with("Job", &eval.job_id)
                .with("Namespace", &eval.namespace)
                .with("Priority", eval.priority)
                .with("Triggered by", &eval.triggered_by)
                .with("Created", detail.time(eval.create_time))
                .with("Status", &eval.status)
                .with("Note", &eval.status_description)
                .with("Deployment", detail.id(&eval.deployment_id))
                .with("Waits on as", detail.id(&eval.blocked_eval))
                .print(cx.out)?;
            show_unplaced(cx, &eval.unplaced)
        })
    }
}

pub fn print_list(cx: &Context, evals: &[Eval], detail: Detail) -> Result<()> {
    let mut table = Table::new(["ID", "Job", "Triggered by", "Status", "Unplaced", "Created"]);
    for eval in evals {
        let unplaced: u32 = eval.unplaced.iter().map(|each| each.copies).sum();
        table.row([
            &detail.id(&eval.id),
            &eval.job_id,
            &eval.triggered_by,
            &eval.status,
            &unplaced,
            &detail.time(eval.create_time),
        ]);
    }
    table.print(cx.out, "No evaluations.")
}
