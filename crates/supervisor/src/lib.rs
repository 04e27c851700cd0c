//! Holds a drover node's tasks, their output and their exit status.
//!
//! The supervisor is one small process per node, with one thread and a session of its own. Tasks are its children, so
//! they and their exit status outlive the agent. They outlive the supervisor too: the next one finds them in the journal,
//! reopens their FIFOs and watches them by pidfd, while the `reaper` above the dead one saves their exit status.
//! [`main`] is the process; [`Supervisor`] is the agent's handle to it.

mod client;
mod deadline;
mod entry;
mod exit_file;
mod journal;
mod logs;
mod output;
mod poller;
mod process;
mod reaper;
mod run;
mod sandbox;
mod serve;
mod spawn;
mod tasks;
mod tracker;
mod wire;

pub use client::{ConnectionState, Supervisor};
pub use deadline::{Deadline, StopCommands, uptime};
pub use entry::Entry;
pub use journal::{Journal, JournalError};
pub use logs::{LogPosition, Rotator, log_indexes};
pub use process::boot_id;
pub use run::{Command, Ended, Exit, Launch, Logs, Run, Started, User};
pub use sandbox::{Bind, Bounds, Limits, Sandbox};
pub use serve::{Orphans, main};
pub use tracker::ProcessTracker;
pub use wire::Program;
