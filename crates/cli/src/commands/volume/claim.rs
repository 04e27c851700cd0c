//! `drover volume claim`.

use std::io::{IsTerminal, stdin};

use anyhow::{Context as _, Result, ensure};
use clap::Subcommand;
use drover_client::Client;
use drover_command::{Context, Detail, Format, Outcome, find};
use drover_terminal::Table;
use drover_wire::volume::{ClaimKind, ClaimListQuery, VolumeClaim};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// List which data each index of a group goes back to
    List {
        /// The start of a claim's id
        claim: Option<String>,
        /// Only the claims of this job
        #[arg(long)]
        job: Option<String>,
        /// Only those of groups of this name
        #[arg(long)]
        group: Option<String>,
        /// Only those on volumes of this name
        #[arg(long)]
        volume_name: Option<String>,
        #[command(flatten)]
        detail: Detail,
        #[command(flatten)]
        format: Format,
    },
    /// Let the next allocation start without the claimed data. A volume keeps its files, and a sticky disk is deleted
    Delete {
        /// The start of its id
        claim: String,
        /// Do not ask on a terminal
        #[arg(short = 'y', long)]
        yes: bool,
    },
}

impl Command {
    pub(crate) fn run(self, cx: &Context, client: &Client) -> Outcome {
        match self {
            Self::List { claim, job, group, volume_name, detail, format } => {
                let query = ClaimListQuery { claim_id: claim, job_id: job, task_group: group, volume_name };
                format.show(cx, &client.volumes().claims().with(query).response()?, |claims| {
                    print_list(cx, claims, detail)
                })
            }
            Self::Delete { claim: typed, yes } => {
                ensure!(typed.len() >= 2, "give at least two characters of the claim's id");
                // Ids are unique across namespaces, and `why` names one without its namespace.
                let query = ClaimListQuery { claim_id: Some(typed.clone()), ..ClaimListQuery::default() };
                let found = client.in_namespace("*").volumes().claims().with(query).send()?;
                let claim = find::only(found, "claim", &typed, |claim| format!("{}  {}", claim.id, owner(claim)))?
                    .with_context(|| format!("there is no claim {typed:?}. `drover volume claim list` lists them."))?;
                ensure!(yes || !stdin().is_terminal() || confirmed(cx, &claim)?, "nothing was changed");
                client.in_namespace(&claim.namespace).volumes().delete_claim(claim.id).send()?;
                cx.done(format_args!("{} no longer claims its {}.", owner(&claim), data(&claim)))
            }
        }
    }
}

fn owner(claim: &VolumeClaim) -> String {
    format!("{}.{}[{}]", claim.job_id, claim.task_group_name, claim.alloc_index)
}

fn data(claim: &VolumeClaim) -> String {
    match claim.kind {
        ClaimKind::Disk => "sticky disk".into(),
        ClaimKind::OldDisk => "old sticky disk".into(),
        ClaimKind::Volume => format!("volume {}", claim.volume_name),
    }
}

fn confirmed(cx: &Context, claim: &VolumeClaim) -> Result<bool> {
    let effect = if claim.volume_id.is_none() {
        "is deleted once no task uses it"
    } else {
        "may not be the one that it gets next"
    };
    cx.err.line(format_args!("The {} of {} {effect}. Type yes to go ahead:", data(claim), owner(claim)))?;
    let mut answer = String::new();
    stdin().read_line(&mut answer)?;
    Ok(["y", "yes"].contains(&answer.trim()))
}

pub(crate) fn print_list(cx: &Context, mut claims: Vec<VolumeClaim>, detail: Detail) -> Result<()> {
    claims.sort_by_cached_key(|claim| {
        (claim.namespace.clone(), claim.job_id.clone(), claim.task_group_name.clone(), claim.alloc_index)
    });
    let mut table = Table::new(["ID", "Namespace", "Owner", "Data", "Volume ID", "Node"]);
    for claim in &claims {
        let volume = detail.optional_id(claim.volume_id);
        table.row([&detail.id(claim.id), &claim.namespace, &owner(claim), &data(claim), &volume, &claim.node_name]);
    }
    table.print(cx.out, "No claims.")
}
