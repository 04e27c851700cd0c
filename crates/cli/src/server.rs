//! `drover server`, and the small commands about one agent or the whole cluster.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use clap::Subcommand;
use serde_json::json;

use super::output::{Detail, Facts, Format, Table, counted};
use super::records::{Texts, records};
use super::{Context, Outcome};

#[derive(Subcommand)]
pub enum Command {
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

records! {
    struct Member {
        name: String,
        addr: String,
        port: u16,
        status: String,
        tags: Texts,
    }
}

impl Command {
    pub fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        match self {
            Self::Members { detail, format } => {
                let members = client.get("/v1/agent/members").value()?["Members"].take();
                // The list matters most when there is no leader.
                let leader: String = client.get("/v1/status/leader").read().unwrap_or_default();
                format.show(cx, members, |members| print_members(cx, members, &leader, detail))
            }
            Self::Join { addresses } => {
                let request = addresses
                    .iter()
                    .fold(client.put("/v1/agent/join", json!({})), |it, each| it.query("address", each));
                let answer = request.value()?;
                let (joined, error) =
                    (answer["num_joined"].as_u64().unwrap_or(0), answer["error"].as_str().unwrap_or_default());
                ensure!(error.is_empty(), "{joined} of {} joined: {error}", addresses.len());
                cx.done(format_args!("Joined {}.", counted(joined, "server", "servers")))
            }
            Self::ForceLeave { name, .. } => {
                client.put("/v1/agent/force-leave", json!({})).query("node", &name).send()?;
                cx.done(format_args!("{name} is no longer a server of this cluster."))
            }
        }
    }
}

fn print_members(cx: &Context, mut members: Vec<Member>, leader: &str, detail: Detail) -> Result<()> {
    members.sort_by(|a, b| a.name.cmp(&b.name));
    let mut table = Table::new(["ID", "Name", "Address", "Status", "Leader", "Datacenter", "Version"]);
    for Member { name, addr, port, status, tags } in &members {
        let tag = |name| tags.get(name).map_or("", String::as_str);
        let address = if addr.contains(':') { format!("[{addr}]:{port}") } else { format!("{addr}:{port}") };
        table.row([&detail.id(tag("id")), name, &address, status, &(address == leader), &tag("dc"), &tag("build")]);
    }
    table.print(cx.out, "No servers.")
}

pub fn agent_info(cx: &Context, format: &Format) -> Outcome {
    #[derive(serde::Deserialize)]
    struct Info {
        stats: BTreeMap<String, Texts>,
    }
    let mut answer = cx.client()?.get("/v1/agent/self").value()?;
    if format.template.is_some() {
        // A template names Go's fields, which in this answer alone are not the JSON's.
        answer = json!({ "Config": answer["config"], "Member": answer["member"], "Stats": answer["stats"] });
    }
    format.show(cx, answer, |Info { stats }| {
        stats
            .iter()
            .try_for_each(|(part, figures)| cx.out.heading(part).and_then(|()| Facts::of(figures).print(cx.out)))
    })
}

#[derive(Subcommand)]
pub enum System {
    /// Forget finished jobs, allocations, evaluations and down nodes now
    Gc,
    /// Make sure that jobs' summaries are right, as they always are
    #[command(subcommand, hide = true)]
    Reconcile(Reconcile),
}

#[derive(Subcommand)]
pub enum Reconcile {
    Summaries,
}

impl System {
    pub fn run(self, cx: &Context) -> Outcome {
        let (path, said) = match self {
            Self::Gc => ("/v1/system/gc", "Finished records are collected."),
            Self::Reconcile(Reconcile::Summaries) => ("/v1/system/reconcile/summaries", "Every summary is up to date."),
        };
        cx.client()?.put(path, json!({})).send()?;
        cx.done(said)
    }
}
