//! The contract between a node and whatever runs its tasks.
//!
//! The node resolves everything about a task into a [`TaskConfig`] and hands it to a [`Driver`], which reports a
//! [`TaskStatus`]. No job crosses the contract, and the node knows no driver by name.
//!
//! | Module | Holds |
//! |---|---|
//! | `driver` | The [`Driver`] trait and a driver's [`Fingerprint`] |
//! | `task` | [`TaskConfig`] and its parts |
//! | `config` | [`DriverConfig`]: a task's `config` block, with its `${...}` filled in |
//! | `status` | [`TaskStatus`], [`TaskEnd`] and [`Usage`] |
//! | `exec` | Commands that run inside a task |
//! | `error` | [`DriverError`] |
//! | `account` | The node's users |
//! | `network_files` | A task's own `/etc/hosts` and `/etc/resolv.conf` |
//! | [`process`] | What drivers share whose tasks are processes of the supervisor |
//! | [`runtime`] | Small helpers for async code |
//!
//! A driver's [`Capabilities`] are a row of the table in `drover-model`, since jobs are validated without a node.

mod account;
mod config;
mod driver;
mod error;
mod exec;
mod network_files;
mod prefetch;
pub mod process;
pub mod runtime;
mod status;
mod task;

pub use account::{Account, AccountError};
pub use config::DriverConfig;
pub use driver::{Driver, Fingerprint, StartFuture};
pub use drover_model::job::interpolate::Redactor;
pub use drover_model::job::{Capabilities, FsIsolation};
pub use drover_supervisor::{Deadline, User, uptime};
pub use error::{ConfigError, DriverError};
pub use exec::{Exec, ExecFuture, ExecInput, ExecRequest, ExecStreams, OutputStream};
pub use network_files::{NameOverrides, NetworkFileError};
pub use prefetch::{PrefetchError, PrefetchRequest};
pub use status::{CpuRate, TaskEnd, TaskStatus, Usage};
pub use task::{
    GroupNetwork, LogConfig, Mount, PortMapping, TaskConfig, TaskDirs, TaskKey, TaskResources, TaskUpdate, bytes,
};
