//! `drover node`.

mod drain;
mod intro;
mod meta;
mod pool;
mod status;

use anyhow::{Context as _, Result};
use clap::{ArgGroup, Args, Subcommand};
use drover_client::Client;
use drover_command::{Context, DONE, Outcome, find, word};
use drover_wire::node::NodeStub;

pub(crate) use self::status::Status;

#[derive(Subcommand)]
pub(crate) enum Command {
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
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        match self {
            Self::Status(command) => command.run(cx),
            Self::Eligibility(command) => command.run(cx),
            Self::Drain(command) => command.run(cx),
            Self::Meta(command) => command.run(cx),
            Self::Pool(command) => command.run(cx),
            Self::Intro(command) => command.run(cx),
            Self::Config { .. } => cx.out.lines(cx.client()?.agent().servers().send()?).and(DONE),
            Self::Purge { node } => purge(cx, &node),
        }
    }
}

fn purge(cx: &Context, typed: &str) -> Outcome {
    let client = cx.client()?;
    let present = client.nodes().list().send()?.into_iter().map(|node| (node.id, node.name, word(node.status)));
    let collected = client.nodes().collected().send()?.into_iter().map(|node| (node.id, node.name, node.status));
    let found =
        find::node_among(present.chain(collected).collect(), typed, |(id, name, status)| (*id, name, status.clone()))?;
    let (id, ..) = found.with_context(|| format!("there is no node {typed:?}, present or collected"))?;
    client.node(id).purge().send()?;
    cx.done(format_args!("The node {typed} is forgotten."))
}

#[derive(Args)]
#[group(required = true, multiple = false)]
struct NodeSelector {
    /// The node's name, or the start of its id
    node: Option<String>,
    /// The node of the agent being asked
    #[arg(long = "self")]
    own: bool,
}

/// The node that was named, or else that of the agent being asked.
fn named_or_own(client: &Client, typed: Option<&str>) -> Result<NodeStub> {
    if let Some(typed) = typed {
        return find::node(client, typed);
    }
    let own = client.agent().info().send()?.stats.client.context("this agent is not a client; name a node")?;
    find::node(client, &own.node_id.to_string())
}

#[derive(Args)]
#[command(group = ArgGroup::new("change").required(true))]
pub(crate) struct Eligibility {
    #[command(flatten)]
    selector: NodeSelector,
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
        let NodeStub { id, name, .. } = named_or_own(&client, self.selector.node.as_deref())?;
        let (eligibility, effect) = if self.enable {
            (drover_wire::node::Eligibility::Eligible, "takes new work")
        } else {
            (drover_wire::node::Eligibility::Ineligible, "keeps what it runs, and takes no new work")
        };
        client.node(id).set_eligibility(eligibility).send()?;
        cx.done(format_args!("{name} is {eligibility}: it {effect}."))
    }
}
