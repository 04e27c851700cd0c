//! `drover eval`.

use anyhow::{Context as _, Result};
use clap::{Args, Subcommand};
use drover_client::Client;
use drover_command::{Context, Detail, Format, Listing, Outcome, find, word};
use drover_model::EvalId;
use drover_terminal::{Facts, Table};
use drover_wire::eval::{EvalListQuery, Evaluation};

use crate::follow::{Follower, show_unplaced};

#[derive(Subcommand)]
pub(crate) enum Command {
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
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        match self {
            Self::Status(command) => command.run(cx),
            Self::List { job, status, detail, listing } => {
                let query = cx.client()?.evals().with(EvalListQuery { job, status }).reverse();
                listing.show(cx, query, |evals| print_list(cx, &evals, detail))
            }
        }
    }
}

#[derive(Args)]
pub(crate) struct Status {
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
    fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        let found = find::maybe_eval(&client, &self.id)?
            .with_context(|| format!("no evaluation's id starts with {:?}. `drover eval list` lists them.", self.id))?;
        let client = client.in_namespace(&found.namespace);
        if self.monitor {
            return Follower { cx, client: &client, detail: self.detail }.evaluation(found.id);
        }
        show(cx, &client, found.id, self.detail, &self.format)
    }
}

pub(crate) fn show(cx: &Context, client: &Client, id: EvalId, detail: Detail, format: &Format) -> Outcome {
    format.show(cx, &client.eval(id).get().response()?, |eval| {
        Facts::default()
            .with("ID", detail.id(eval.id))
            .with("Job", &eval.job_id)
            .with("Namespace", &eval.namespace)
            .with("Priority", eval.priority)
            .with("Triggered by", word(eval.triggered_by))
            .with("Created", detail.time(eval.create_time))
            .with("Status", word(eval.status))
            .with("Note", &eval.status_description)
            .with("Deployment", detail.optional_id(eval.deployment_id))
            .with("Waits on as", detail.optional_id(eval.blocked_eval))
            .print(cx.out)?;
        show_unplaced(cx, &eval.failures.unplaced)
    })
}

pub(crate) fn print_list(cx: &Context, evals: &[Evaluation], detail: Detail) -> Result<()> {
    let mut table = Table::new(["ID", "Job", "Triggered by", "Status", "Unplaced", "Created"]);
    for eval in evals {
        let unplaced: u32 = eval.failures.unplaced.iter().map(|group| group.count).sum();
        table.row([
            &detail.id(eval.id),
            &eval.job_id,
            &word(eval.triggered_by),
            &word(eval.status),
            &unplaced,
            &detail.time(eval.create_time),
        ]);
    }
    table.print(cx.out, "No evaluations.")
}
