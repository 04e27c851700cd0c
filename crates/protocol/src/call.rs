//! What a server may ask of a node on a user's behalf. Each call has a connection of its own.

use std::collections::BTreeMap;

use bytes::Bytes;
use drover_model::input::{ConsulQuery, InputAnswer};
use drover_model::service::Registration;
use drover_model::volume::Dynamic;
use drover_model::{AllocId, Timestamp, VolumeId};
use serde::{Deserialize, Serialize};

use crate::Link;
use crate::monitor::LogFilter;
use crate::usage::{AllocDisk, NodeUsage};

/// The server's end of a call.
pub type CallSender = Link<Input, Reply>;
/// The node's end of a call.
pub type CallResponder = Link<Reply, Input>;

/// Any call may be answered with [`Reply::Failed`], at first or later. That is always its last reply.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Call {
    /// Answered with `Opened`, any number of `Data`, then `Done`.
    Logs { alloc: AllocId, task: String, stream: Output, start: Start, follow: bool },
    /// The last entries in the journal of a unit under systemd, in a format of `journalctl`. Answered as `Logs` is.
    Journal { alloc: AllocId, lines: u64, format: String, follow: bool },
    /// Answered as `Logs` is.
    Read { alloc: AllocId, path: String, start: Start, limit: Option<u64>, follow: bool },
    /// Answered with `Files`.
    List { alloc: AllocId, path: String },
    /// Answered with `File`.
    Stat { alloc: AllocId, path: String },
    /// Takes [`Input`]. Answered with `Opened`, any number of `Output`, then `Exited`.
    Exec { alloc: AllocId, task: String, command: Vec<String>, tty: bool },
    /// With no task, all that run. Answered with `Done`.
    Signal { alloc: AllocId, task: Option<String>, signal: String },
    /// With no task, all that run, or with `all_tasks` even those that have finished. Answered with `Done`.
    Restart {
        alloc: AllocId,
        task: Option<String>,
        all_tasks: bool,
        /// Whether the tasks' `shutdown_delay`s are passed over.
        #[serde(default)]
        skip_delays: bool,
    },
    /// Answered with `Checks`.
    Checks { alloc: AllocId },
    /// Answered with `Stats`.
    Stats { alloc: AllocId },
    /// What an allocation's folder takes. Answered with `Disk`, by a node of format 3.
    Disk { alloc: AllocId },
    /// With `tasks`, each of those is measured too. Answered with `Usage`, by a node of format 2.
    Usage { tasks: bool },
    /// The agent's own log from now on. Answered with `Opened` and then `Output`, by a node of format 2.
    Monitor(LogFilter),
    /// Removes what a finished allocation has left, or what all have. Answered with `Done`, by a node of format 2.
    Collect { alloc: Option<AllocId> },
    /// The data that an allocation leaves to the next, as a tar archive. Answered with any number of `Output`, then
    /// `Done`.
    Pack { alloc: AllocId },
    /// Makes a dynamic host volume, or changes it. Answered with `Done`.
    PutVolume { name: String, volume: Dynamic },
    /// Answered with `Done`.
    DeleteVolume { id: VolumeId },
    /// Offers a folder that exists as a dynamic host volume. Answered with `Done`, by a node of format 3.
    RegisterVolume { name: String, volume: Dynamic, path: std::path::PathBuf },
    /// Has the node record which volume has this one's data now, if any. Answered with `Done`, by a node of format 3.
    MarkMoved { id: VolumeId, to: Option<VolumeId> },
    /// Works on a volume's files, while no task writes to them. Answered by a node of format 3.
    Volume { id: VolumeId, action: VolumeAction },
    /// What the node's Consul says to each query. Answered with `Answers`, which are none if the node does not ask
    /// Consul for jobs of that namespace. A server of format 2 names no namespace.
    Consul {
        queries: Vec<ConsulQuery>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        namespace: Option<String>,
    },
    /// Sets and unsets dynamic meta; with no changes it only reads. Answered with `Meta`.
    Meta { changes: BTreeMap<String, Option<String>> },
}

/// While any of these takes long, the node sends an empty `Output` now and then.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum VolumeAction {
    /// Answered with `Volume`. It is the one action that may run beside the volume's tasks.
    Measure,
    /// Its files as a tar archive. Answered with any number of `Output`, then `Done`.
    Export,
    /// Answered with `Digest`.
    Digest,
    /// Takes a tar archive as `Stdin` up to `CloseStdin`, and answers with the `Digest` of what that unpacked to. The
    /// files become the volume's only on `Commit`, which is answered with `Done`. The volume must be empty.
    Import {
        /// Whether the archive is another node's, so that it may bring devices and set-user-id programs.
        trusted: bool,
    },
    /// Removes what an import that broke off has left. Answered with `Volume`.
    Discard,
    /// Removes all its files. Answered with `Done`.
    Erase,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeUsage {
    /// What its files take on disk.
    pub bytes: u64,
    pub is_empty: bool,
    /// What its file system has room for.
    pub free_bytes: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Output {
    Stdout,
    Stderr,
}

/// Where reading begins, in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Start {
    FromStart(u64),
    FromEnd(u64),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Input {
    Stdin(Bytes),
    CloseStdin,
    Resize { rows: u16, columns: u16 },
    Commit,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Opened,
    /// `offset` is where these bytes end in `file`.
    Data {
        file: String,
        offset: u64,
        bytes: Bytes,
    },
    Output(Output, Bytes),
    Exited(i32),
    Files(Vec<FileInfo>),
    File(FileInfo),
    Meta(NodeMeta),
    Answers(Vec<InputAnswer>),
    /// For each task that is running.
    Stats(BTreeMap<String, TaskStats>),
    Disk(AllocDisk),
    Usage(NodeUsage),
    Volume(VolumeUsage),
    /// Of a volume's names, contents, owners and modes.
    Digest([u8; 32]),
    /// With each check's latest output.
    Checks(Vec<Registration>),
    Done,
    Failed(CallError),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FileInfo {
    pub name: String,
    pub size: u64,
    /// `st_mode`: its type and permissions.
    pub mode: u32,
    pub modified: Timestamp,
}

/// What a task is using. A percentage is of one core.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct TaskStats {
    pub user_percent: f64,
    pub system_percent: f64,
    pub mhz: f64,
    pub resident_bytes: u64,
    pub processes: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeMeta {
    pub effective: BTreeMap<String, String>,
    /// From the agent's settings.
    pub configured: BTreeMap<String, String>,
    /// Applied since; `None` hides a configured key.
    pub dynamic: BTreeMap<String, Option<String>>,
}

/// The text of each is for the user.
#[derive(Debug, Clone, PartialEq, thiserror::Error, Serialize, Deserialize)]
pub enum CallError {
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Failed(String),
}
