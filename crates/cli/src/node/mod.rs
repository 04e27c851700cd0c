//! `drover node`.

mod drain;
mod intro;
mod meta;
mod pool;
mod status;

use anyhow::{Context as _, Result};
use clap::{ArgGroup, Args, Subcommand};
use serde_json::json;

pub use status::Status;

use super::client::{Client, path};
use super::records::Node;
use super::{Context, DONE, Outcome, find};

#[derive(Subcommand)]
pub enum Command {
    /// List the nodes, or show one
    Status(Status),
    /// Let a node take new work, or keep new work off it
    Eligibility(Eligibility),
    /// Take the work off a node. Exits 1 if the drain is called off
    Drain(drain::Drain),
    /// Read and change a node's metadata
    #[command(subcommand)]
    Meta(meta::Command),
    /// Look after named sets of nodes
    #[command(subcommand)]
    Pool(pool::Command),
    /// Make and revoke the tokens with which clients join
    #[command(subcommand)]
    Intro(intro::Command),
    /// Show what the agent being asked knows of its cluster
    Config {
        /// List the servers' addresses
        #[arg(long, required = true)]
        servers: bool,
    },
    /// Forget a node, and have its work placed elsewhere. It needs an introduction token to come back
    Purge {
        /// The node's name, or the start of its id
        node: String,
    },
}

impl Command {
    pub fn run(self, cx: &Context) -> Outcome {
        match self {
            Self::Status(command) => command.run(cx),
            Self::Eligibility(command) => command.run(cx),
            Self::Drain(command) => command.run(cx),
            Self::Meta(command) => command.run(cx),
            Self::Pool(command) => command.run(cx),
            Self::Intro(command) => command.run(cx),
            Self::Config { .. } => {
                let servers: Vec<String> = cx.client()?.get("/v1/agent/servers").read()?;
                servers.iter().try_for_each(|address| cx.out.line(address)).and(DONE)
            }
            Self::Purge { node } => {
                let client = cx.client()?;
                let known = [client.get("/v1/nodes").read()?, client.get("/v1/nodes/collected").read()?];
                let found = find::node_among(known.into_iter().flat_map(Vec::into_iter).collect(), &node)?;
                let id = found.ok_or_else(|| anyhow::anyhow!("there is no node {node:?}, present or collected"))?.id;
                client.put(path!("/v1/node/{}/purge", id), json!({})).send()?;
                cx.done(format_args!("The node {node} is forgotten."))
            }
        }
    }
}

#[derive(Args)]
#[group(required = true, multiple = false)]
struct Which {
    /// The node's name, or the start of its id
    node: Option<String>,
    /// The node of the agent being asked
    #[arg(long = "self")]
    own: bool,
}

/// The node that was named, or else that of the agent being asked.
fn named_or_own(client: &Client, typed: Option<&str>) -> Result<Node> {
    if let Some(typed) = typed {
        return find::node(client, typed);
    }
    let agent = client.get("/v1/agent/self").value()?;
    find::node(client, agent["stats"]["client"]["node_id"].as_str().context("this agent is not a client; name a node")?)
}

#[derive(Args)]
#[command(group = ArgGroup::new("change").required(true))]
pub struct Eligibility {
    #[command(flatten)]
    which: Which,
    /// Let it take new work
    #[arg(long, group = "change")]
    enable: bool,
    /// Keep new work off it; what it runs is left alone
    #[arg(long, group = "change")]
    disable: bool,
    /// Nothing is asked.
    #[arg(long, hide = true)]
    yes: bool,
}

impl Eligibility {
    fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        let Node { id, name, .. } = named_or_own(&client, self.which.node.as_deref())?;
        let (eligibility, effect) = if self.enable {
            ("eligible", "takes new work")
        } else {
            ("ineligible", "keeps what it runs, and takes no new work")
        };
        client.put(path!("/v1/node/{}/eligibility", id), json!({ "NodeID": id, "Eligibility": eligibility })).send()?;
        cx.done(format_args!("{name} is {eligibility}: it {effect}."))
    }
}
