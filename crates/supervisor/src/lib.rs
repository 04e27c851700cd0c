//! Holds a drover node's tasks, their output and their exit status. Users know it as `drover keeper`.
//!
//! The supervisor is one small process per node, with one thread and a session of its own. Tasks are its children, so
//! they and their exit status outlive the agent. They outlive the supervisor too: the next one finds them in the journal,
//! reopens their FIFOs and watches them by pidfd, while the reaper above the dead one saves their exit status.
//!
//! | Module | Holds |
//! |---|---|
//! | `client` | [`Supervisor`], the agent's handle to the process |
//! | `wire`, `run` | The messages between the two: what to start, and how it went |
//! | `server`, `poller` | [`main`], the process's loop |
//! | `tasks` | Each task's record and open descriptors |
//! | `deadline` | Stopping tasks while the agent is away |
//! | `spawn`, `setup` | Forking a task's main process, and giving it the task's user, cgroups and network |
//! | `sandbox` | A task's own root, namespaces and capabilities |
//! | `tracker`, `limits`, `shares`, `cgroup` | Which processes belong to a task, and how much they may use |
//! | `output`, `logs` | From a task's FIFOs to its rotated log files |
//! | `process` | Telling a process from a later one with its number, and reading its exit status |
//! | `reaper`, `exit_table` | The supervisor's parent, which saves exit statuses if the supervisor dies |
//! | `journal` | [`Journal`], a small map on disk, which the node and its drivers use too |

mod cgroup;
mod client;
mod deadline;
mod exit_table;
mod journal;
mod limits;
mod logs;
mod output;
mod poller;
mod process;
mod reaper;
mod run;
mod sandbox;
mod server;
mod setup;
mod shares;
mod spawn;
mod tasks;
mod tracker;
mod wire;

pub use cgroup::SLICE;
pub use client::{ConnectionState, Supervisor};
pub use deadline::{Deadline, StopCommands, uptime};
pub use journal::{Journal, JournalError};
pub use limits::{LimitCgroups, Limits};
pub use logs::{LogPosition, LogRotator, log_indexes};
pub use process::boot_id;
pub use run::{Command, Ended, Exit, Launch, Logs, Run, Started, User};
pub use sandbox::{Bind, Sandbox};
pub use server::{Orphans, main};
pub use setup::ProcessSetup;
pub use shares::protect_reserved_memory;
pub use tracker::ProcessTracker;
pub use wire::Program;
