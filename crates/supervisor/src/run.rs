//! What the supervisor is asked to start, and what it tells of it afterwards.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::sandbox::{Bounds, Limits, Sandbox};
use crate::tracker::ProcessTracker;

/// One start of a task.
#[derive(Clone, Serialize, Deserialize)]
pub struct Launch {
    /// Names the task for all its attempts. At most one of them runs at a time.
    pub key: String,
    /// Rises with each restart. An attempt that has been made is never made again, so a request may be repeated.
    pub attempt: u64,
    pub command: Command,
    /// Without it, output is discarded.
    pub logs: Option<Logs>,
}

/// A program and all that it inherits. It has no `Debug`, because the environment holds secrets.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Command {
    /// If it is empty, the start is only rehearsed, and a good one ends with code 0.
    pub program: PathBuf,
    /// What the program is told that it is called, if not its path.
    #[serde(default)]
    pub called: Option<OsString>,
    pub args: Vec<OsString>,
    /// The whole environment.
    pub env: Vec<(OsString, OsString)>,
    pub dir: PathBuf,
    /// Without it, the supervisor's own.
    pub user: Option<User>,
    /// The processors that it may run on; all, if empty.
    pub cores: Vec<u16>,
    pub oom_score_adj: Option<i32>,
    /// A network namespace to run in.
    pub network: Option<PathBuf>,
    pub sandbox: Option<Sandbox>,
    /// Where they cannot be set, a command with a sandbox fails, and any other runs without them.
    #[serde(default)]
    pub limits: Option<Limits>,
    /// What messages call `program` and `dir`, which may have had secrets filled in.
    #[serde(default)]
    pub shown_program: Option<String>,
    #[serde(default)]
    pub shown_dir: Option<String>,
}

impl Command {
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
    /// It must pass through no symbolic link: tasks can write to the folders on the way.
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
    pub dropping: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Started {
    pub at: SystemTime,
    pub pid: i32,
    pub fence: ProcessTracker,
    #[serde(default)]
    pub bounds: Bounds,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ended {
    pub at: SystemTime,
    pub exit: Exit,
    /// Whether the supervisor stopped or refused it at its [`crate::Deadline`]. Its exit then says nothing of its work.
    #[serde(default)]
    pub expired: bool,
}

impl Ended {
    pub(crate) fn now(exit: Exit) -> Self {
        Self { at: SystemTime::now(), exit, expired: false }
    }
}

/// How a task's first process ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(i32),
    Signal(i32),
    /// The kernel killed it for going over its limit.
    OutOfMemory,
    /// Its sandbox has no such program.
    NoProgram(PathBuf),
    /// The program never ran, for this reason.
    NotStarted(String),
    /// The supervisor that started the task died, as did its reaper, and the exit status went to another parent.
    Orphaned,
    /// The machine restarted under the task.
    Rebooted,
}
