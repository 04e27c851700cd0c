//! `drover operator`.

mod api;
mod autopilot;
mod debug;
mod raft;
mod root;
mod scheduler;
mod snapshot;

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Subcommand;
use drover_command::{Context, Outcome, random_bytes};

use crate::Build;

const CLUSTER_KEY_BYTES: usize = 32;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Send a request to the API, with the usual address, token and certificates
    Api(api::Api),
    /// Look after the cluster's certificate authority
    #[command(subcommand)]
    Authority(Authority),
    /// Check the servers' health
    #[command(subcommand)]
    Autopilot(autopilot::Command),
    /// Read and change how the scheduler works
    #[command(subcommand)]
    Scheduler(scheduler::Command),
    /// Inspect and change which servers keep the log
    #[command(subcommand)]
    Raft(raft::Command),
    /// Look after the keys that encrypt variables and sign identities
    #[command(subcommand)]
    Root(root::Command),
    /// Back up and restore the cluster
    #[command(subcommand)]
    Snapshot(snapshot::Command),
    /// Print the metrics of the agent being asked
    Metrics(super::monitor::Metrics),
    /// Gather lists, figures and the agents' logs into an archive, without secrets
    Debug(debug::Debug),
    /// Make a cluster's key
    #[command(subcommand)]
    Gossip(Gossip),
}

#[derive(Subcommand)]
pub(crate) enum Authority {
    /// Replace the authority's key. Agents follow by themselves, and tasks keep running
    Rotate,
}

#[derive(Subcommand)]
pub(crate) enum Gossip {
    /// Make a cluster's key
    #[command(subcommand)]
    Keyring(Keyring),
}

#[derive(Subcommand)]
pub(crate) enum Keyring {
    /// Print a new key for `server { encrypt }`
    Generate,
}

impl Command {
    pub(crate) fn run<B: Build>(self, cx: &Context) -> Outcome {
        match self {
            Self::Scheduler(command) => command.run(cx),
            Self::Api(command) => command.run(cx),
            Self::Authority(Authority::Rotate) => {
                cx.client()?.operator().rotate_authority().send()?;
                cx.done(
                    "The authority has a new key, and agents are taking certificates from it.\n\
                     Give your own clients the new ca.pem, from /v1/agent/ca, and take a new backup.",
                )
            }
            Self::Autopilot(command) => command.run(cx),
            Self::Raft(command) => command.run(cx),
            Self::Root(command) => command.run(cx),
            Self::Snapshot(command) => command.run::<B>(cx),
            Self::Metrics(command) => command.run(cx),
            Self::Debug(command) => command.run(cx),
            Self::Gossip(Gossip::Keyring(Keyring::Generate)) => {
                cx.done(BASE64_STANDARD.encode(random_bytes::<CLUSTER_KEY_BYTES>()))
            }
        }
    }
}
