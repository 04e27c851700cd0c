//! Holds a drover node's tasks, their output and their exit status.
//!
//! The keeper is one small process per node, with one thread and a session of its own. Tasks are its children, so
//! they and their exit status outlive the agent. They outlive the keeper too: the next one finds them in the journal,
//! reopens their FIFOs and watches them by pidfd, while the `reaper` above the dead one saves their exit status.
//! [`main`] is the process; [`Keeper`] is the agent's handle to it.

mod client;
mod deadline;
mod entry;
mod exit_file;
mod fence;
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
mod wire;

pub use client::{Keeper, Link};
pub use deadline::{Deadline, StopCommands, uptime};
pub use entry::Entry;
pub use fence::Fence;
pub use journal::{Journal, JournalError};
pub use logs::{LogPosition, Rotator, log_indexes};
pub use process::boot_id;
pub use run::{Command, Ended, Exit, Launch, Logs, Run, Started, User};
pub use sandbox::{Bind, Bounds, Limits, Sandbox};
pub use serve::{Orphans, main};
pub use wire::Program;
