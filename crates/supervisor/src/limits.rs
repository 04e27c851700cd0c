//! Limits on a task's memory and CPU, on cgroup v1 or v2.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::cgroup::{self, ParentCgroup};
use crate::shares::{ParentSums, SHARES_MAX, SHARES_MIN, WEIGHT_MAX};
use crate::tracker::ProcessTracker;

const CONTROLLERS: [&str; 2] = ["memory", "cpu"];

/// How much of its machine a task may use.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// The task's share of the CPUs when they are all busy. With `None`, it is weighed as the supervisor is.
    pub cpu_mhz: Option<u64>,
    /// Whether the task goes without that share where it cannot be set, or would take one more cgroup, as on v1.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_cpu_optional: bool,
    /// A task that uses more than this is killed, unless it is [`Self::NO_MEMORY_LIMIT`].
    pub memory_bytes: u64,
    /// What the task keeps when memory is short, if that is less than its limit.
    pub reserved_bytes: u64,
}

/// The cgroups of v1 that hold a task besides its tracker. On v2 the tracker itself has the limits.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LimitCgroups(pub(crate) Vec<PathBuf>);

/// A file of a cgroup, its value, and whether a kernel may lack it.
type Setting = (&'static str, u64, bool);

impl Limits {
    pub const NO_MEMORY_LIMIT: u64 = u64::MAX;

    fn settings(self, controller: &str, unified: bool) -> Vec<Setting> {
        let Self { cpu_mhz, memory_bytes: max, reserved_bytes: reserved, .. } = self;
        let shares = cpu_mhz.unwrap_or_default().clamp(SHARES_MIN, SHARES_MAX);
        // The scale of container runtimes, so that containers and other tasks weigh alike.
        let weight = 1 + (shares - SHARES_MIN) * (WEIGHT_MAX - 1) / (SHARES_MAX - SHARES_MIN);
        match (controller, unified) {
            ("cpu", true) => vec![("cpu.weight", weight, false)],
            ("cpu", false) => vec![("cpu.shares", shares, false)],
            (_, true) => vec![
                ("memory.max", max, false),
                ("memory.swap.max", 0, true),
                ("memory.low", if reserved < max { reserved } else { 0 }, true),
            ],
            (_, false) => {
                let limits = [("memory.limit_in_bytes", max, false), ("memory.memsw.limit_in_bytes", max, true)];
                let reservation = (reserved < max).then_some(("memory.soft_limit_in_bytes", reserved, true));
                limits.into_iter().chain(reservation).collect()
            }
        }
    }

    fn apply(self, dir: &Path, controller: &str, unified: bool, sums: &mut ParentSums) -> io::Result<()> {
        for (file, value, is_optional) in self.settings(controller, unified) {
            let written = cgroup::write(&dir.join(file), &value.to_string());
            match written {
                Ok(()) => sums.add(dir, file, value),
                Err(error) if !is_optional => return Err(error),
                Err(_) => {}
            }
        }
        Ok(())
    }
}

impl LimitCgroups {
    /// Whether the kernel has killed a process of the task for want of memory.
    pub(crate) fn ran_out_of_memory(&self, tracker: &ProcessTracker) -> bool {
        let files = self.0.iter().map(|dir| dir.join("memory.oom_control"));
        let texts = files.chain(unified(tracker).map(|dir| dir.join("memory.events"))).flat_map(fs::read_to_string);
        texts.collect::<String>().lines().any(|line| line.strip_prefix("oom_kill ").is_some_and(|kills| kills != "0"))
    }

    /// The directories of all the cgroups that hold the task alone.
    pub(crate) fn with_tracker(&self, tracker: &ProcessTracker) -> Vec<PathBuf> {
        self.0.iter().cloned().chain(tracker.cgroup().map(Path::to_owned)).collect()
    }

    pub(crate) fn remove(&self) {
        for dir in &self.0 {
            cgroup::remove_task_cgroup(dir);
        }
    }
}

fn unified(tracker: &ProcessTracker) -> Option<&Path> {
    if let ProcessTracker::CgroupV2(dir) = tracker { Some(dir) } else { None }
}

/// Why a task's limits cannot be set.
#[derive(Debug, thiserror::Error)]
pub(crate) enum LimitError {
    #[error("no cgroup can be made on this machine")]
    NoCgroups,
    #[error("cannot use the {controller} cgroup: {cause}")]
    Controller { controller: &'static str, cause: io::Error },
}

/// Sets the limits of one supervisor's tasks. Each controller is on v1 or on v2, as the machine has it.
#[derive(Default)]
pub(crate) struct Limiter {
    /// The parent cgroup of each controller that is on v1. They are made when the first task needs them.
    parents: Option<[Option<ParentCgroup>; CONTROLLERS.len()]>,
    sums: ParentSums,
}

impl Limiter {
    /// Adds the cgroups that it makes to `limit_cgroups`, even if it then fails.
    pub(crate) fn limit(
        &mut self,
        tracker: &ProcessTracker,
        limits: Limits,
        limit_cgroups: &mut LimitCgroups,
    ) -> Result<(), LimitError> {
        let has_memory_limit = limits.memory_bytes != Limits::NO_MEMORY_LIMIT;
        let Some(tracker_dir) = tracker.cgroup() else {
            return if has_memory_limit || !limits.is_cpu_optional { Err(LimitError::NoCgroups) } else { Ok(()) };
        };
        let parents = self.parents.get_or_insert_with(|| CONTROLLERS.map(create_v1_parent));
        for (controller, parent) in CONTROLLERS.into_iter().zip(parents) {
            let is_optional = controller == "cpu" && limits.is_cpu_optional;
            let is_set = if controller == "cpu" { limits.cpu_mhz.is_some() } else { has_memory_limit };
            if !is_set || (is_optional && parent.is_some()) {
                continue;
            }
            let limited = match (parent, unified(tracker)) {
                (Some(parent), _) => {
                    let dir = parent.dir.join(tracker_dir.file_name().unwrap_or_default());
                    limit_cgroups.0.push(dir.clone());
                    fs::create_dir_all(&dir).and_then(|()| limits.apply(&dir, controller, false, &mut self.sums))
                }
                (None, Some(dir)) => {
                    enable(dir, controller).and_then(|()| limits.apply(dir, controller, true, &mut self.sums))
                }
                (None, None) => Err(io::ErrorKind::Unsupported.into()),
            };
            if let (Err(cause), false) = (limited, is_optional) {
                self.sums.remove(tracker_dir);
                return Err(LimitError::Controller { controller, cause });
            }
        }
        Ok(())
    }

    /// Gives back the shares of a task whose cgroups are being removed.
    pub(crate) fn release(&mut self, tracker: &ProcessTracker) {
        if let Some(dir) = tracker.cgroup() {
            self.sums.remove(dir);
        }
    }
}

fn create_v1_parent(controller: &str) -> Option<ParentCgroup> {
    let parent = ParentCgroup::create(&[controller])?;
    if controller == "memory" {
        // Each cgroup that is made below inherits it.
        cgroup::write(&parent.dir.join("memory.swappiness"), "0").ok();
    }
    Some(parent)
}

/// On v2 a cgroup has a controller only if all those above it hand it down.
fn enable(dir: &Path, controller: &str) -> io::Result<()> {
    if fs::read_to_string(dir.join("cgroup.controllers"))?.split_whitespace().any(|name| name == controller) {
        return Ok(());
    }
    let parent = dir.parent().ok_or(io::ErrorKind::NotFound)?;
    enable(parent, controller)?;
    cgroup::write(&parent.join("cgroup.subtree_control"), &format!("+{controller}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_the_unified_hierarchy_controllers_are_handed_down_and_the_tracker_gets_the_limits() {
        let top = tempfile::tempdir().unwrap();
        let task = top.path().join("task");
        fs::create_dir(&task).unwrap();
        let empty = "cgroup.subtree_control task/cgroup.controllers task/cpu.weight task/memory.max task/memory.low";
        for file in empty.split(' ') {
            fs::write(top.path().join(file), "").unwrap();
        }
        fs::write(top.path().join("cgroup.controllers"), "cpu memory\n").unwrap();
        fs::write(task.join("cgroup.controllers"), "cpu\n").unwrap();

        let tracker = ProcessTracker::CgroupV2(task.clone());
        let mut limit_cgroups = LimitCgroups::default();
        let limits = Limits { cpu_mhz: Some(1024), is_cpu_optional: false, memory_bytes: 2000, reserved_bytes: 1000 };
        Limiter { parents: Some([None, None]), ..Limiter::default() }
            .limit(&tracker, limits, &mut limit_cgroups)
            .unwrap();
        let files = ["cgroup.subtree_control", "task/cpu.weight", "task/memory.max", "task/memory.low"];
        assert_eq!(
            files.map(|file| fs::read_to_string(top.path().join(file)).unwrap()),
            ["+memory", "39", "2000", "1000"]
        );

        for (events, killed) in [("oom 1\noom_kill 0\n", false), ("oom 1\noom_kill 2\n", true)] {
            fs::write(task.join("memory.events"), events).unwrap();
            assert_eq!(limit_cgroups.ran_out_of_memory(&tracker), killed);
        }
    }
}
