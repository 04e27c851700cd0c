//! Calls from a server to a node on a user's behalf. Each call has a connection of its own.

use std::collections::BTreeMap;

use bytes::Bytes;
use drover_model::alloc::port::PortProbe;
use drover_model::alloc::service::Registration;
use drover_model::input::{ConsulQuery, InputAnswer};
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

/// A request to a node. Any call may be answered with [`Reply::Failed`] at any point, which is always its last reply.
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
    /// Without `task`, signals all running tasks. Answered with `Done`.
    Signal { alloc: AllocId, task: Option<String>, signal: String },
    /// Without `task`, restarts all running tasks, and with `all_tasks` finished ones too. Answered with `Done`.
    Restart {
        alloc: AllocId,
        task: Option<String>,
        all_tasks: bool,
        /// Whether the tasks' `shutdown_delay`s are skipped.
        #[serde(default)]
        skip_delays: bool,
    },
    /// Answered with `Checks`.
    Checks { alloc: AllocId },
    /// Tries the ports that the allocation's own network publishes. Answered with `Ports`, by a node of format 3.
    Ports { alloc: AllocId },
    /// Answered with `Stats`.
    Stats { alloc: AllocId },
    /// The disk usage of an allocation's directory. Answered with `Disk`, by a node of format 3.
    Disk { alloc: AllocId },
    /// The node's resource usage, and with `tasks` each task's. Answered with `Usage`.
    Usage { tasks: bool },
    /// The agent's own log from now on. Answered with `Opened` and then `Output`.
    Monitor(LogFilter),
    /// Removes the files of one finished allocation, or of all. Answered with `Done`.
    Collect { alloc: Option<AllocId> },
    /// The data that an allocation leaves to the next, as a tar archive. Answered with any number of `Output`, then
    /// `Done`.
    #[serde(rename = "Pack")]
    SendDisk { alloc: AllocId },
    /// Makes a dynamic host volume, or changes it. Answered with `Done`.
    PutVolume { name: String, volume: Dynamic },
    /// Answered with `Done`.
    DeleteVolume { id: VolumeId },
    /// Registers an existing directory as a dynamic host volume. Answered with `Done`, by a node of format 3.
    RegisterVolume { name: String, volume: Dynamic, path: std::path::PathBuf },
    /// Has the node record which volume has this one's data now, if any. Answered with `Done`, by a node of format 3.
    MarkMoved { id: VolumeId, to: Option<VolumeId> },
    /// Works on a volume's files, while no task writes to them. Answered by a node of format 3.
    Volume { id: VolumeId, action: VolumeAction },
    /// The answer of the node's Consul to each query. Answered with `Answers`, which is empty if the node does not use
    /// Consul for that namespace. A server of format 2 sends no namespace.
    Consul {
        queries: Vec<ConsulQuery>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        namespace: Option<String>,
    },
    /// Sets and unsets dynamic meta; with no changes it only reads. Answered with `Meta`.
    Meta { changes: BTreeMap<String, Option<String>> },
    /// Fetches the images that this allocation would need, and starts nothing. Answered by a node of format 3: with
    /// `Done`, or with [`CallError::Forbidden`] if asking again would not help.
    Prefetch(Box<crate::session::Assignment>),
}

impl Call {
    /// Whether the call is worth holding for a moment while its node reconnects. A figure for a page is not.
    pub fn waits_for_node(&self) -> bool {
        !matches!(self, Self::Stats { .. } | Self::Disk { .. } | Self::Usage { .. } | Self::Consul { .. })
    }
}

/// An operation on a volume's files. During a long one, the node sends an empty `Output` as a keep-alive.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum VolumeAction {
    /// Answered with `Volume`. This is the only action that may run while tasks use the volume.
    Measure,
    /// The files as a tar archive. Answered with any number of `Output`, then `Done`.
    Export,
    /// Answered with `Digest`.
    Digest,
    /// Takes a tar archive as `Stdin` up to `CloseStdin`, and answers with the `Digest` of what that unpacked to. The
    /// files become the volume's only on `Commit`, which is answered with `Done`. The volume must be empty.
    Import {
        /// Whether the archive is another node's, so that it may bring devices and set-user-id programs.
        trusted: bool,
    },
    /// Removes the leftovers of an interrupted import. Answered with `Volume`.
    Discard,
    /// Removes all of the volume's files. Answered with `Done`.
    Erase,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeUsage {
    /// The size of the volume's files on disk.
    pub bytes: u64,
    pub is_empty: bool,
    /// The free space on the volume's file system.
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

/// What the server sends during a call.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Input {
    Stdin(Bytes),
    CloseStdin,
    Resize { rows: u16, columns: u16 },
    Commit,
}

/// What the node sends during a call.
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
    /// The usage of each running task.
    Stats(BTreeMap<String, TaskStats>),
    Disk(AllocDisk),
    Usage(NodeUsage),
    Volume(VolumeUsage),
    /// The digest of a volume's file names, contents, owners and modes.
    Digest([u8; 32]),
    /// The allocation's services, with each check's latest output.
    Checks(Vec<Registration>),
    Ports(Vec<PortProbe>),
    Done,
    Failed(CallError),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FileInfo {
    pub name: String,
    pub size: u64,
    /// `st_mode`: the file's type and permissions.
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
    /// Set through the API. `None` hides a configured key.
    pub dynamic: BTreeMap<String, Option<String>>,
}

/// Why a call failed. Each message is shown to the user.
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
