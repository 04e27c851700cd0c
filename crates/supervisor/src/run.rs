//! What the supervisor is asked to start, and what it reports afterwards.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::limits::{LimitCgroups, Limits};
use crate::sandbox::Sandbox;
use crate::tracker::ProcessTracker;

/// One start of a task.
#[derive(Clone, Serialize, Deserialize)]
pub struct Launch {
    /// Names the task for all its attempts. At most one of them runs at a time.
    pub key: String,
    /// Rises with each restart. An attempt that has been made is never made again, so a request may be repeated.
    pub attempt: u64,
    pub command: Command,
    /// With `None`, output is discarded.
    pub logs: Option<Logs>,
}

/// A program and all that it inherits. It has no `Debug`, because the environment holds secrets.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Command {
    /// An empty path makes the start a probe: it takes every step but the last, and ends with code 0 if they all work.
    pub program: PathBuf,
    /// The program's first argument, if that is not its path.
    #[serde(default, rename = "called")]
    pub arg0: Option<OsString>,
    pub args: Vec<OsString>,
    /// The whole environment.
    pub env: Vec<(OsString, OsString)>,
    pub dir: PathBuf,
    /// With `None`, the process has the supervisor's user.
    pub user: Option<User>,
    /// The cores that the process may run on. With none, it may run on any.
    pub cores: Vec<u16>,
    pub oom_score_adj: Option<i32>,
    /// A network namespace to run in.
    pub network: Option<PathBuf>,
    pub sandbox: Option<Sandbox>,
    /// If the limits cannot be set, a command with a sandbox fails, and any other runs without them.
    #[serde(default)]
    pub limits: Option<Limits>,
    /// What messages call `program` and `dir`, which may have had secrets filled in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shown_program: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shown_dir: Option<String>,
}

impl Command {
    pub(crate) fn is_probe(&self) -> bool {
        self.program.as_os_str().is_empty()
    }

    pub(crate) fn program_name(&self) -> String {
        self.shown_program.clone().unwrap_or_else(|| self.program.display().to_string())
    }

    pub(crate) fn dir_name(&self) -> String {
        self.shown_dir.clone().unwrap_or_else(|| self.dir.display().to_string())
    }
}

/// The credentials of a process.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

/// Where a task's output goes: `DIR/NAME.stdout.N` and `DIR/NAME.stderr.N`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Logs {
    /// The path must pass through no symbolic link: tasks can write to the directories on the way.
    pub dir: PathBuf,
    pub name: String,
    pub max_files: u64,
    pub max_file_bytes: u64,
}

/// The latest attempt of a task.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    pub attempt: u64,
    /// Set once the program has replaced the forked process.
    pub started: Option<Started>,
    /// Set once no process of the task is left, all its output is in the logs, and this is on disk.
    pub ended: Option<Ended>,
    /// Why output is being dropped, while it is.
    #[serde(rename = "dropping")]
    pub log_error: Option<String>,
    /// Why the attempt runs without its limits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limit_error: Option<String>,
}

/// When an attempt started, and where its processes are.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Started {
    pub at: SystemTime,
    /// The id of the main process.
    pub pid: i32,
    #[serde(rename = "fence")]
    pub tracker: ProcessTracker,
    #[serde(default, rename = "bounds")]
    pub limit_cgroups: LimitCgroups,
}

/// When and how an attempt ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ended {
    pub at: SystemTime,
    pub exit: Exit,
    /// Whether the supervisor stopped or refused the attempt at its [`crate::Deadline`]. Code 0 is then no success.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub expired: bool,
}

impl Ended {
    pub(crate) fn now(exit: Exit) -> Self {
        Self { at: SystemTime::now(), exit, expired: false }
    }
}

/// How a task's main process ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(i32),
    Signal(i32),
    /// The kernel killed the process for going over the task's memory limit.
    OutOfMemory,
    /// The task's sandbox has no such program.
    NoProgram(PathBuf),
    /// The program never ran, for this reason.
    NotStarted(String),
    /// The supervisor that started the task died, as did its reaper, and the exit status went to another parent.
    Orphaned,
    /// The machine restarted under the task.
    Rebooted,
}
