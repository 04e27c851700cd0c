//! `drover volume claim`.

use std::io::{IsTerminal, stdin};

use anyhow::{Result, anyhow, ensure};
use clap::Subcommand;

use crate::client::{Client, path};
use crate::output::{Detail, Format, Table};
use crate::records::records;
use crate::{Context, Outcome, find};

#[derive(Subcommand)]
pub enum Command {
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

records! {
    struct Claim {
        #[serde(rename = "ID")]
        id: String,
        namespace: String,
        #[serde(rename = "JobID")]
        job_id: String,
        task_group_name: String,
        alloc_index: u32,
        kind: String,
        #[serde(rename = "VolumeID")]
        volume_id: String,
        volume_name: String,
        node_name: String,
    }
}

impl Claim {
    fn owner(&self) -> String {
        format!("{}.{}[{}]", self.job_id, self.task_group_name, self.alloc_index)
    }

    fn data(&self) -> String {
        match self.kind.as_str() {
            "disk" => "sticky disk".into(),
            "old-disk" => "old sticky disk".into(),
            _ => format!("volume {}", self.volume_name),
        }
    }
}

impl Command {
    pub fn run(self, cx: &Context, client: &Client) -> Outcome {
        match self {
            Self::List { claim, job, group, volume_name, detail, format } => {
                let list = client.get(PATH).maybe("claim_id", claim).maybe("job_id", job).maybe("task_group", group);
                format
                    .show(cx, list.maybe("volume_name", volume_name).value()?, |claims| print_list(cx, claims, detail))
            }
            Self::Delete { claim: typed, yes } => {
                ensure!(typed.len() >= 2, "give at least two characters of the claim's id");
                // Ids are unique across namespaces, and `why` names one without its namespace.
                let found: Vec<Claim> = client.in_namespace("*").get(PATH).query("claim_id", &typed).read()?;
                let found = find::only(found, "claim", &typed, |it| format!("{}  {}", it.id, it.owner()))?;
                let claim = found
                    .ok_or_else(|| anyhow!("there is no claim {typed:?}. `drover volume claim list` lists them."))?;
                ensure!(yes || !stdin().is_terminal() || confirmed(cx, &claim)?, "nothing was changed");
                client.in_namespace(&claim.namespace).delete(path!("/v1/volumes/claim/{}", claim.id)).send()?;
                cx.done(format_args!("{} no longer claims its {}.", claim.owner(), claim.data()))
            }
        }
    }
}

const PATH: &str = "/v1/volumes/claims";

fn confirmed(cx: &Context, claim: &Claim) -> Result<bool> {
    let fate = if claim.volume_id.is_empty() {
        "is deleted once no task uses it"
    } else {
        "may not be the one that it gets next"
    };
    cx.err.line(format_args!("The {} of {} {fate}. Type yes to go ahead:", claim.data(), claim.owner()))?;
    let mut answer = String::new();
    stdin().read_line(&mut answer)?;
    Ok(["y", "yes"].contains(&answer.trim()))
}

pub(crate) fn print_list(cx: &Context, mut claims: Vec<Claim>, detail: Detail) -> Result<()> {
    claims
        .sort_by_cached_key(|it| (it.namespace.clone(), it.job_id.clone(), it.task_group_name.clone(), it.alloc_index));
    let mut table = Table::new(["ID", "Namespace", "Owner", "Data", "Volume ID", "Node"]);
    for it in &claims {
        table.row([
            &detail.id(&it.id),
            &it.namespace,
            &it.owner(),
            &it.data(),
            &detail.id(&it.volume_id),
            &it.node_name,
        ]);
    }
    table.print(cx.out, "No claims.")
}

/// The ids of the volumes called `name` that are claimed.
pub(crate) fn claimed_volumes(client: &Client, name: &str) -> Result<Vec<String>> {
    let claims: Vec<Claim> = client.get(PATH).query("volume_name", name).read()?;
    Ok(claims.into_iter().map(|claim| claim.volume_id).collect())
}
