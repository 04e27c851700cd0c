//! Limits on a task's memory and processor time, on cgroup v1 or v2.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::tracker::{self, Home, ProcessTracker};

const CONTROLLERS: [&str; 2] = ["memory", "cpu"];
/// The range of v1's `cpu.shares`.
const SHARES_MIN: u64 = 2;
const SHARES_MAX: u64 = 262_144;
/// The top of v2's `cpu.weight`, which starts at 1.
const WEIGHT_MAX: u64 = 10_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// Its share of the processors when they are all busy. Without it, the task is weighed as the supervisor is.
    pub cpu_mhz: Option<u64>,
    /// Past this it is killed.
    pub memory_bytes: u64,
    /// What it keeps when memory is short, if that is less.
    pub reserved_bytes: u64,
}

/// The cgroups of v1 that hold a task besides its fence. On v2 the fence itself has the limits.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bounds(pub(crate) Vec<PathBuf>);

/// A file of a cgroup, its value, and whether a kernel may lack it.
type Setting = (&'static str, u64, bool);

impl Limits {
    fn settings(self, controller: &str, unified: bool) -> Vec<Setting> {
        let Self { cpu_mhz, memory_bytes: most, reserved_bytes: reserved } = self;
        let shares = cpu_mhz.unwrap_or_default().clamp(SHARES_MIN, SHARES_MAX);
        // The scale of container runtimes, so that containers and other tasks weigh alike.
        let weight = 1 + (shares - SHARES_MIN) * (WEIGHT_MAX - 1) / (SHARES_MAX - SHARES_MIN);
        match (controller, unified) {
            ("cpu", true) => vec![("cpu.weight", weight, false)],
            ("cpu", false) => vec![("cpu.shares", shares, false)],
            (_, true) => vec![
                ("memory.max", most, false),
                ("memory.swap.max", 0, true),
                ("memory.low", if reserved < most { reserved } else { 0 }, true),
            ],
            (_, false) => vec![
                ("memory.limit_in_bytes", most, false),
                ("memory.memsw.limit_in_bytes", most, true),
                ("memory.swappiness", 0, true),
                ("memory.soft_limit_in_bytes", reserved, true),
            ],
        }
    }

    fn apply(self, dir: &Path, controller: &str, unified: bool) -> io::Result<()> {
        self.settings(controller, unified).into_iter().try_for_each(|(file, value, optional)| {
            tracker::write_existing(&dir.join(file), &value.to_string())
                .or_else(|error| if optional { Ok(()) } else { Err(error) })
        })
    }
}

impl Bounds {
    /// Whether the kernel has killed a process of the task for want of memory.
    pub(crate) fn ran_out_of_memory(&self, fence: &ProcessTracker) -> bool {
        let files = self.0.iter().map(|dir| dir.join("memory.oom_control"));
        let texts = files.chain(unified(fence).map(|dir| dir.join("memory.events"))).flat_map(fs::read_to_string);
        texts.collect::<String>().lines().any(|line| line.strip_prefix("oom_kill ").is_some_and(|kills| kills != "0"))
    }

    /// The folders of all the cgroups that hold the task alone.
    pub(crate) fn with_fence(&self, fence: &ProcessTracker) -> Vec<PathBuf> {
        let fenced = match fence {
            ProcessTracker::CgroupV2(dir) | ProcessTracker::CgroupV1(dir) => Some(dir),
            ProcessTracker::Mark(_) => None,
        };
        self.0.iter().chain(fenced).cloned().collect()
    }

    pub(crate) fn remove(&self) {
        self.0.iter().for_each(|dir| tracker::remove_task_cgroup(dir));
    }
}

fn unified(fence: &ProcessTracker) -> Option<&Path> {
    if let ProcessTracker::CgroupV2(dir) = fence { Some(dir) } else { None }
}

/// Sets the limits of one supervisor's tasks. Each controller is on v1 or on v2, as the machine has it.
#[derive(Default)]
pub(crate) struct Limiter {
    /// Looked for when the first task needs them.
    homes: Option<[Option<Home>; CONTROLLERS.len()]>,
}

impl Limiter {
    /// What it has made is in `bounds`, even if it fails.
    pub(crate) fn limit(&mut self, fence: &ProcessTracker, limits: Limits, bounds: &mut Bounds) -> io::Result<()> {
        let (ProcessTracker::CgroupV2(fenced) | ProcessTracker::CgroupV1(fenced)) = fence else {
            return Err(io::Error::other("no cgroup can be made on this machine"));
        };
        let homes = self.homes.get_or_insert_with(|| CONTROLLERS.map(Home::of_controller));
        for (controller, home) in CONTROLLERS.into_iter().zip(homes) {
            if controller == "cpu" && limits.cpu_mhz.is_none() {
                continue;
            }
            let limited = match (home, unified(fence)) {
                (Some(home), _) => {
                    let dir = home.dir.join(fenced.file_name().unwrap_or_default());
                    bounds.0.push(dir.clone());
                    fs::create_dir_all(&dir).and_then(|()| limits.apply(&dir, controller, false))
                }
                (None, Some(dir)) => enable(dir, controller).and_then(|()| limits.apply(dir, controller, true)),
                (None, None) => Err(io::ErrorKind::Unsupported.into()),
            };
            limited.map_err(|error| io::Error::other(format!("cannot use the {controller} cgroup: {error}")))?;
        }
        Ok(())
    }
}

/// On v2 a cgroup has a controller only if all those above it hand it down.
fn enable(dir: &Path, controller: &str) -> io::Result<()> {
    if fs::read_to_string(dir.join("cgroup.controllers"))?.split_whitespace().any(|name| name == controller) {
        return Ok(());
    }
    let parent = dir.parent().ok_or(io::ErrorKind::NotFound)?;
    enable(parent, controller)?;
    tracker::write_existing(&parent.join("cgroup.subtree_control"), &format!("+{controller}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_the_unified_hierarchy_controllers_are_handed_down_and_the_fence_gets_the_limits() {
        let top = tempfile::tempdir().unwrap();
        let task = top.path().join("task");
        fs::create_dir(&task).unwrap();
        let empty = "cgroup.subtree_control task/cgroup.controllers task/cpu.weight task/memory.max task/memory.low";
        empty.split(' ').for_each(|file| fs::write(top.path().join(file), "").unwrap());
        fs::write(top.path().join("cgroup.controllers"), "cpu memory\n").unwrap();
        fs::write(task.join("cgroup.controllers"), "cpu\n").unwrap();

        let (fence, mut bounds) = (ProcessTracker::CgroupV2(task.clone()), Bounds::default());
        let limits = Limits { cpu_mhz: Some(1024), memory_bytes: 2000, reserved_bytes: 1000 };
        Limiter { homes: Some([None, None]) }.limit(&fence, limits, &mut bounds).unwrap();
        let files = ["cgroup.subtree_control", "task/cpu.weight", "task/memory.max", "task/memory.low"];
        assert_eq!(
            files.map(|file| fs::read_to_string(top.path().join(file)).unwrap()),
            ["+memory", "39", "2000", "1000"]
        );

        for (events, killed) in [("oom 1\noom_kill 0\n", false), ("oom 1\noom_kill 2\n", true)] {
            fs::write(task.join("memory.events"), events).unwrap();
            assert_eq!(bounds.ran_out_of_memory(&fence), killed);
        }
    }
}
