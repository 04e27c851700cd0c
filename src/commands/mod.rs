//! The commands that need the agent's code or Linux, which this binary adds to those of `drover_cli`.

mod agent;
mod doctor;
mod lock;
mod up;

use std::ffi::OsString;
use std::os::fd::RawFd;
use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;
use drover_cli::{Build, SnapshotSummary};
use drover_command::{Context, Outcome, Run};
use drover_doctor::Finding;
use drover_server::BackupSummary;
use drover_supervisor::Orphans;

/// The Linux build.
pub(crate) struct WithAgent;

impl Build for WithAgent {
    type Up = up::Up;
    type Config = agent::Config;
    type Simulate = agent::Simulate;
    type Lock = lock::Lock;
    type Resident = Resident;

    fn check_machine(config: &[PathBuf]) -> Vec<Finding> {
        doctor::check_machine(config)
    }

    fn read_snapshot(file: &[u8]) -> Option<Result<SnapshotSummary>> {
        let summarize = |BackupSummary { taken, index, key, jobs, allocs, nodes }| {
            let key_fingerprint = key.map(|key| key.short()).unwrap_or_default();
            SnapshotSummary { taken, index, key_fingerprint, jobs, allocs, nodes }
        };
        Some(BackupSummary::read(file).map(summarize).map_err(Into::into))
    }
}

#[derive(Subcommand)]
pub(crate) enum Resident {
    /// Run a server, a client or both
    Agent(agent::Start),
    #[command(name = "keeper", hide = true)]
    Supervisor {
        dir: PathBuf,
        #[arg(long)]
        kill_orphans: bool,
    },
    #[command(hide = true)]
    DockerHelper { args: Vec<OsString> },
    #[command(hide = true)]
    LockSupervisor { socket: RawFd },
}

impl Run for Resident {
    fn run(self, cx: &Context) -> Outcome {
        match self {
            Self::Agent(command) => command.run(cx),
            // The supervisor forks, so no thread may have started before this point.
            Self::Supervisor { dir, kill_orphans } => {
                Ok(drover_supervisor::main(&dir, if kill_orphans { Orphans::Killed } else { Orphans::Kept }))
            }
            Self::DockerHelper { args } => Ok(drover_driver_docker::helper_main(&args)),
            Self::LockSupervisor { socket } => lock::supervise(socket),
        }
    }
}
