//! Tells which processes belong to a task, however they fork, leave its session or clear their environment.
//!
//! A cgroup does that where one can be made. Elsewhere the task is marked through its soft `RLIMIT_LOCKS`: Linux has
//! not enforced that limit since 2.4, every descendant inherits it, and it outlives the supervisor.

use std::collections::HashSet;
use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

use crate::cgroup::{self, ParentCgroup};
use crate::process::has_exited;

/// How much of a task's key goes into its cgroup's name.
const LABEL_CHARS_MAX: usize = 80;
/// How often the supervisor looks again for a process that hops from fork to fork, before it turns to its other tasks.
const ROUNDS_MAX: usize = 1000;

/// What holds the processes of one attempt of a task.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProcessTracker {
    CgroupV2(PathBuf),
    /// A cgroup in the `pids` hierarchy.
    CgroupV1(PathBuf),
    /// The value of `RLIMIT_LOCKS` that the processes have.
    Mark(u64),
}

impl ProcessTracker {
    /// Kills every process of the task, and returns one that has yet to die. Call it again when that one has.
    pub(crate) fn kill_all(&self) -> Option<OwnedFd> {
        // Each of these keeps a fork from outrunning the loop below, which is enough where they are missing.
        match self {
            Self::CgroupV2(dir) => drop(cgroup::write(&dir.join("cgroup.kill"), "1")),
            Self::CgroupV1(dir) => drop(cgroup::write(&dir.join("pids.max"), "0")),
            Self::Mark(_) => {}
        }
        let kill = |pid: Pid| {
            let process = self.open_member(pid)?;
            let is_signalled = pidfd_send_signal(&process, Signal::KILL).is_ok();
            (is_signalled && !has_exited(&process)).then_some(process)
        };
        // A process that is found dead may have forked since the list was made, so only a list with no new one is final.
        let mut seen = HashSet::new();
        for _ in 0..ROUNDS_MAX {
            let new: Vec<Pid> = self.members().into_iter().filter(|&pid| seen.insert(pid)).collect();
            let dying = new.iter().fold(None, |dying, &pid| kill(pid).or(dying));
            if dying.is_some() || new.is_empty() {
                return dying;
            }
        }
        None
    }

    /// A pidfd for each of the task's processes that has not exited.
    pub(crate) fn living(&self) -> impl Iterator<Item = OwnedFd> {
        self.members().into_iter().filter_map(|pid| self.open_member(pid)).filter(|process| !has_exited(process))
    }

    /// The directory of the tracker's cgroup, if it is one.
    pub(crate) fn cgroup(&self) -> Option<&Path> {
        match self {
            Self::CgroupV2(dir) | Self::CgroupV1(dir) => Some(dir),
            Self::Mark(_) => None,
        }
    }

    /// A pidfd for a process of the task. That is checked once the pidfd is open, since the number may have been reused.
    pub(crate) fn open_member(&self, pid: Pid) -> Option<OwnedFd> {
        pidfd_open(pid, PidfdFlags::empty()).ok().filter(|_| self.holds(pid))
    }

    /// Removes an empty tracker.
    pub(crate) fn remove(&self) {
        if let Some(dir) = self.cgroup() {
            cgroup::remove_task_cgroup(dir);
        }
    }

    /// The ids of the task's processes.
    pub fn members(&self) -> Vec<Pid> {
        let pid = |text: &str| text.parse().ok().filter(|&pid| pid > 0).and_then(Pid::from_raw);
        match self {
            Self::CgroupV2(dir) | Self::CgroupV1(dir) => {
                let lists = cgroup::tree(dir).into_iter().flat_map(|dir| fs::read_to_string(dir.join("cgroup.procs")));
                lists.collect::<String>().lines().filter_map(pid).collect()
            }
            Self::Mark(_) => {
                let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
                entries.filter_map(|entry| pid(entry.file_name().to_str()?)).filter(|&pid| self.holds(pid)).collect()
            }
        }
    }

    fn holds(&self, pid: Pid) -> bool {
        match self {
            Self::CgroupV2(dir) | Self::CgroupV1(dir) => {
                let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
                dir.file_name().is_some_and(|name| cgroups.contains(&*name.to_string_lossy()))
            }
            Self::Mark(mark) => mark_of(pid) == Some(*mark),
        }
    }
}

fn mark_of(pid: Pid) -> Option<u64> {
    let mut limit = libc::rlimit64 { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: rustix cannot read a limit without setting it. `limit` is valid for the write, and nothing is set.
    if unsafe { libc::prlimit64(pid.as_raw_pid(), libc::RLIMIT_LOCKS, std::ptr::null(), &mut limit) } == 0 {
        return Some(limit.rlim_cur);
    }
    // Root in a container may kill another user's process, yet lack the capability to ask about it directly.
    let limits =
        rustix::process::geteuid().is_root().then(|| fs::read_to_string(format!("/proc/{pid}/limits")))?.ok()?;
    limits.lines().find_map(|line| line.strip_prefix("Max file locks"))?.split_whitespace().next()?.parse().ok()
}

/// Makes the trackers of one supervisor.
pub(crate) struct TrackerFactory {
    parent: Option<ParentCgroup>,
}

impl TrackerFactory {
    pub(crate) fn new() -> Self {
        Self { parent: ParentCgroup::create(&[cgroup::UNIFIED, "pids"]) }
    }

    /// `serial` is unique on the machine. `key` only makes the cgroup's name recognisable.
    pub(crate) fn create(&self, key: &str, serial: u64) -> ProcessTracker {
        let Some(parent) = &self.parent else { return ProcessTracker::Mark(serial) };
        let label: String =
            key.chars().take(LABEL_CHARS_MAX).map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect();
        let dir = parent.dir.join(format!("{label}.{serial:x}"));
        match (fs::create_dir(&dir), parent.version) {
            (Ok(()), cgroup::Version::V1) => ProcessTracker::CgroupV1(dir),
            (Ok(()), cgroup::Version::V2) => ProcessTracker::CgroupV2(dir),
            (Err(_), _) => ProcessTracker::Mark(serial),
        }
    }
}
