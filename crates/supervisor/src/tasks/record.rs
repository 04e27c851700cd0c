//! What the journal keeps of each task, from which a later supervisor takes over.

use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::limits::LimitCgroups;
use crate::output::{self, STREAMS};
use crate::process::ProcessIdentity;
use crate::run::{Exit, Logs, Run, Started};
use crate::tracker::ProcessTracker;

/// What a shell exits with when its command is killed.
const KILLED_CODE: i32 = 128 + libc::SIGKILL;

#[derive(Serialize, Deserialize)]
pub(super) struct RunRecord {
    pub run: Run,
    /// Set until the run has ended.
    #[serde(rename = "held")]
    pub active: Option<ActiveRun>,
}

/// A run that has not ended.
#[derive(Serialize, Deserialize)]
pub(super) struct ActiveRun {
    /// A random number that names the run's FIFOs and cgroups.
    pub serial: u64,
    #[serde(rename = "first")]
    pub main: ProcessIdentity,
    #[serde(rename = "fence")]
    pub tracker: ProcessTracker,
    #[serde(default, rename = "bounds")]
    pub limit_cgroups: LimitCgroups,
    /// The signal that was asked for, if the main process has been sent `SIGKILL`.
    #[serde(default)]
    pub killed_for: Option<i32>,
    /// Whether all the task's processes have been asked to end, so that the others are waited for and not killed.
    #[serde(default, rename = "is_winding_down")]
    pub is_stopping: bool,
    /// Whether the supervisor has signalled the task at its deadline.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_expired: bool,
    pub logs: Option<Logs>,
    /// Set when the main process has ended, while others remain.
    pub exit: Option<Exit>,
}

impl ActiveRun {
    pub(super) fn fifos(&self) -> [PathBuf; 2] {
        STREAMS.map(|stream| output::fifo_path(self.serial, stream))
    }

    /// Removes the run's cgroups and FIFOs.
    pub(super) fn remove(self) {
        self.tracker.remove();
        self.limit_cgroups.remove();
        output::remove_fifos(self.serial);
    }

    pub(super) fn started(&self) -> Started {
        Started {
            at: SystemTime::now(),
            pid: self.main.pid,
            tracker: self.tracker.clone(),
            limit_cgroups: self.limit_cgroups.clone(),
        }
    }

    /// How the task ended, given who killed it.
    pub(super) fn final_exit(&mut self) -> Exit {
        let exit = self.exit.take().unwrap_or(Exit::Orphaned);
        let may_be_killed = matches!(exit, Exit::Signal(libc::SIGKILL) | Exit::Code(KILLED_CODE) | Exit::Orphaned);
        match self.killed_for {
            Some(signal) if exit == Exit::Signal(libc::SIGKILL) => Exit::Signal(signal),
            None if may_be_killed && self.limit_cgroups.ran_out_of_memory(&self.tracker) => Exit::OutOfMemory,
            _ => exit,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_record_keeps_its_stored_names() {
        let at = json!({ "secs_since_epoch": 1, "nanos_since_epoch": 0 });
        let started = json!({ "at": at, "pid": 7, "fence": { "Mark": 9 }, "bounds": ["/memory/t"] });
        let stored = json!({
            "run": { "attempt": 1, "started": started, "ended": null, "dropping": "disk full" },
            "held": {
                "serial": 9,
                "first": { "boot": "b", "pid": 7, "start_ticks": 8 },
                "fence": { "Mark": 9 },
                "bounds": ["/memory/t"],
                "killed_for": 2,
                "is_winding_down": true,
                "is_expired": true,
                "logs": { "dir": "/logs", "name": "t", "max_files": 1, "max_file_bytes": 2 },
                "exit": { "Code": 3 },
            },
        });
        assert_eq!(json!(serde_json::from_value::<RunRecord>(stored.clone()).unwrap()), stored);
    }
}
