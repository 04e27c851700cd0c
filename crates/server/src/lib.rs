//! drover's Raft log, leader and node sessions.
//!
//! [`Server`] is the entry point: `start` builds it, and `handle`, `operator`, `backup` and `keyring` hold its methods.
//!
//! - `store` keeps the log and snapshots on a [`Disk`], and `maintenance` compacts them.
//! - `raft` finds the other servers and replicates the log.
//! - `leader` is everything that only the leader does, and `volumes` is its mover.
//! - `rpc` serves requests from other agents.
//! - `waiters` and `events` serve blocking queries and the event stream.
//!
//! The network, the disk and the clock are passed in, so the same code runs in the `simulation`.

mod backup;
mod error;
mod events;
mod handle;
mod keyring;
mod leader;
mod maintenance;
mod operator;
mod raft;
mod rpc;
#[cfg(test)]
mod simulation;
mod start;
mod store;
mod volumes;
mod waiters;

pub use backup::{Backup, BackupSummary};
pub use error::{ServerError, StartError};
pub use events::{EventReader, Events, Gap};
pub use handle::Server;
pub use keyring::describe_variable;
pub use operator::{MemberHealth, MemberStatus, RaftStats, Restorable};
pub use raft::Member;
pub use rpc::watches::catalog;
pub use rpc::workloads::Workloads;
pub use start::{Config, Environment, Heartbeats, Relayed, Running};
pub use store::{Disk, DiskDir, FormatError, RECOVERY_FILE};
pub use volumes::{Import, MoveProgress, MoveStep, TransferError, VolumeFiles, VolumeLock};

/// Logs a bug in drover that the server has contained. A simulation fails on one, unless it has injected it.
fn report_bug(message: std::fmt::Arguments<'_>) {
    tracing::error!("{message}");
    #[cfg(test)]
    simulation::bugs::REPORTED.with_borrow_mut(|reported| reported.push(message.to_string()));
}

/// Runs CPU-heavy work without blocking the runtime's other tasks. The simulation's runtime has only one thread.
fn run_blocking<T>(work: impl FnOnce() -> T) -> T {
    match tokio::runtime::Handle::current().runtime_flavor() {
        tokio::runtime::RuntimeFlavor::MultiThread => tokio::task::block_in_place(work),
        _ => work(),
    }
}
