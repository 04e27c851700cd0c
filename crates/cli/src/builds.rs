//! What a build of the program adds to the plain client.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use drover_command::{Context, Outcome, Run};
use drover_doctor::{Check, Finding};
use drover_model::{Index, Timestamp};

/// The commands that need the agent's code or Linux. They keep their places in the one grammar.
pub trait Build {
    /// `drover up`.
    type Up: Args + Run;
    /// `drover config`.
    type Config: Args + Run;
    /// `drover simulate`.
    type Simulate: Args + Run;
    /// `drover var lock`.
    type Lock: Args + Run;
    /// `drover agent` and the hidden helper processes. They stay in memory, so they are parsed with a grammar of
    /// their own: the whole one takes two megabytes.
    type Resident: Subcommand + Run;

    /// The findings of `drover doctor` about this machine, and about the agent's settings at `config`.
    fn check_machine(config: &[PathBuf]) -> Vec<Finding>;

    /// Verifies a snapshot file, and summarizes it. `None` if this build cannot decode snapshots.
    fn read_snapshot(file: &[u8]) -> Option<Result<SnapshotSummary>>;
}

/// What a snapshot file shows without the cluster key.
pub struct SnapshotSummary {
    pub taken: Timestamp,
    pub index: Index,
    /// The fingerprint of the cluster key that a restore needs.
    pub key_fingerprint: String,
    pub jobs: usize,
    pub allocs: usize,
    pub nodes: usize,
}

/// The build without the agent, for any operating system.
pub struct ClientOnly;

impl Build for ClientOnly {
    type Up = NeedsAgent;
    type Config = NeedsAgent;
    type Simulate = NeedsAgent;
    type Lock = NeedsAgent;
    type Resident = NoResident;

    fn check_machine(_: &[PathBuf]) -> Vec<Finding> {
        let remedy = "Run `drover doctor` on the agent's machine, with the Linux build.";
        vec![Check("machine").note("not checked, since this build has no agent", remedy)]
    }

    fn read_snapshot(_: &[u8]) -> Option<Result<SnapshotSummary>> {
        None
    }
}

pub(crate) const NEEDS_LINUX_BUILD: &str =
    "this command needs the Linux build of drover, and this one is only a client";

// Takes any arguments, so that the user hears of the missing agent and not of an unknown flag.
#[derive(Args)]
pub struct NeedsAgent {
    #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
    _arguments: Vec<OsString>,
}

impl Run for NeedsAgent {
    fn run(self, _: &Context) -> Outcome {
        bail!(NEEDS_LINUX_BUILD)
    }
}

#[derive(Subcommand)]
pub enum NoResident {
    /// Run a server, a client or both
    Agent(NeedsAgent),
}

impl Run for NoResident {
    fn run(self, cx: &Context) -> Outcome {
        let Self::Agent(command) = self;
        command.run(cx)
    }
}
