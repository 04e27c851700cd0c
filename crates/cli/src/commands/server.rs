//! `drover server`, and the small commands about one agent or the whole cluster.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use clap::Subcommand;
use drover_command::{Context, DONE, Detail, Format, Outcome};
use drover_model::job::Texts;
use drover_terminal::{Facts, Table, counted, host_and_port};
use drover_wire::agent::{JoinResult, Member};
use serde::Deserialize;
use serde_json::Value;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// List the servers
    #[command(mut_arg("verbose", |flag| flag.alias("detailed")))]
    Members {
        #[command(flatten)]
        detail: Detail,
        #[command(flatten)]
        format: Format,
    },
    /// Have the server being asked meet others
    Join {
        #[arg(required = true)]
        addresses: Vec<String>,
    },
    /// Remove a server that is gone for good
    ForceLeave {
        /// The server's name
        name: String,
        /// A server that has left is never listed.
        #[arg(long, hide = true)]
        prune: bool,
    },
}

impl Command {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        match self {
            Self::Members { detail, format } => {
                let response = client.agent().members().response()?;
                if format.is_set() {
                    return format.print(cx, &response.json()?["Members"]).and(DONE);
                }
                // The list matters most when there is no leader.
                let leader = client.agent().leader().send().unwrap_or_default();
                print_members(cx, response.decode()?.members, &leader, detail).and(DONE)
            }
            Self::Join { addresses } => {
                let asked = addresses.len();
                let JoinResult { num_joined, error } = client.agent().join(addresses).send()?;
                ensure!(error.is_empty(), "{num_joined} of {asked} joined: {error}");
                cx.done(format_args!("Joined {}.", counted(num_joined, "server", "servers")))
            }
            Self::ForceLeave { name, .. } => {
                client.agent().force_leave(&name).send()?;
                cx.done(format_args!("{name} is no longer a server of this cluster."))
            }
        }
    }
}

fn print_members(cx: &Context, mut members: Vec<Member>, leader: &str, detail: Detail) -> Result<()> {
    members.sort_by(|a, b| a.name.cmp(&b.name));
    let mut table = Table::new(["ID", "Name", "Address", "Status", "Leader", "Datacenter", "Version"]);
    for Member { name, addr, port, status, tags } in &members {
        let address = host_and_port(addr, *port);
        table.row([&detail.id(tags.id), name, &address, status, &(address == leader), &tags.dc, &tags.build]);
    }
    table.print(cx.out, "No servers.")
}

pub(crate) fn agent_info(cx: &Context, format: &Format) -> Outcome {
    /// The figures by section, including those that only a newer agent has.
    #[derive(Deserialize)]
    struct Figures {
        stats: BTreeMap<String, Texts>,
    }
    let response = cx.client()?.agent().info().response()?;
    if format.template.is_some() {
        // A template names Go's fields, which in this answer alone are not the JSON's.
        let mut answer = response.json()?;
        let fields = ["Config", "Member", "Stats"].map(|name| (name, answer[name.to_lowercase()].take()));
        format.print(cx, &Value::from_iter(fields))?;
    } else if format.json {
        format.print(cx, &response.json()?)?;
    } else {
        for (section, figures) in &response.decode_as::<Figures>()?.stats {
            cx.out.heading(section)?;
            Facts::of(figures).print(cx.out)?;
        }
    }
    DONE
}

#[derive(Subcommand)]
pub(crate) enum System {
    /// Forget finished jobs, allocations, evaluations and down nodes now
    Gc,
    /// Make sure that jobs' summaries are right, as they always are
    #[command(subcommand, hide = true)]
    Reconcile(Reconcile),
}

#[derive(Subcommand)]
pub(crate) enum Reconcile {
    Summaries,
}

impl System {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        match self {
            Self::Gc => {
                client.operator().gc().send()?;
                cx.done("Finished records are collected.")
            }
            Self::Reconcile(Reconcile::Summaries) => {
                client.operator().reconcile_summaries().send()?;
                cx.done("Every summary is up to date.")
            }
        }
    }
}
