//! Makes a task's share of the CPUs and its reserved memory count beyond its own supervisor's tasks.
//!
//! The kernel weighs a cgroup only against its siblings, and protects no more of its memory than its ancestors have.
//! Containers and supervisors' parent cgroups are siblings in [`SLICE`]. So a parent cgroup has the sums of its tasks'
//! shares and reservations, and the slice has the sum of all reservations.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::cgroup::{self, SLICE};

/// The range of v1's `cpu.shares`.
pub(crate) const SHARES_MIN: u64 = 2;
pub(crate) const SHARES_MAX: u64 = 262_144;
/// The top of v2's `cpu.weight`, which starts at 1.
pub(crate) const WEIGHT_MAX: u64 = 10_000;

const UNIFIED_ROOT: &str = "/sys/fs/cgroup";
const SYSTEMD_RUNTIME_UNITS: &str = "/run/systemd/system";
const MEMORY_LOW: &str = "memory.low";
/// The files whose values add up, each with the kernel's default and its greatest value.
const SUMMED: [(&str, u64, u64); 3] =
    [("cpu.shares", 1024, SHARES_MAX), ("cpu.weight", 100, WEIGHT_MAX), (MEMORY_LOW, 0, u64::MAX)];

/// What each task adds to its parent cgroups. The sums are kept here, so that a start reads no other task's files.
#[derive(Default)]
pub(crate) struct ParentSums {
    /// By the name of the task's cgroups: each file of a parent, and what the task adds to it.
    parts: HashMap<PathBuf, Vec<(PathBuf, u64)>>,
    sums: HashMap<PathBuf, u128>,
}

impl ParentSums {
    /// Notes that `value` was written to `file` of a task's cgroup.
    pub(crate) fn add(&mut self, task: &Path, file: &str, value: u64) {
        let (Some(parent), Some(name)) = (task.parent(), task.file_name()) else { return };
        if value > 0 && SUMMED.iter().any(|(summed, ..)| *summed == file) {
            let file = parent.join(file);
            self.parts.entry(name.into()).or_default().push((file.clone(), value));
            self.change(file, |sum| sum + u128::from(value));
        }
    }

    /// Takes back all that a task has added, in any hierarchy.
    pub(crate) fn remove(&mut self, task: &Path) {
        for (file, value) in task.file_name().and_then(|name| self.parts.remove(Path::new(name))).unwrap_or_default() {
            self.change(file, |sum| sum - u128::from(value));
        }
    }

    fn change(&mut self, file: PathBuf, change: impl FnOnce(u128) -> u128) {
        let Some(&(name, default, most)) = SUMMED.iter().find(|(name, ..)| file.ends_with(name)) else { return };
        let sum = self.sums.entry(file.clone()).or_default();
        *sum = change(*sum);
        // Processes with no share of their own may be left, such as those that relay containers' output.
        let value = if *sum == 0 { default.into() } else { (*sum).min(most.into()) };
        // A task runs all the same if this fails, and is then weighed only against the supervisor's other tasks.
        cgroup::write(&file, &value.to_string()).ok();
        if let Some(slice) = file.ancestors().nth(2).filter(|slice| name == MEMORY_LOW && slice.ends_with(SLICE)) {
            protect(slice);
        }
    }
}

/// Brings the slice's protection up to date after a container has started or gone. It blocks, and does nothing on v1.
pub fn protect_reserved_memory() {
    protect(&Path::new(UNIFIED_ROOT).join(SLICE));
}

fn protect(slice: &Path) {
    let low = |dir: &Path| fs::read_to_string(dir.join(MEMORY_LOW)).ok()?.trim().parse::<u64>().ok();
    let Some(before) = low(slice) else { return };
    // Supervisors and agents all write the sum, and one that has read less must not write last.
    let _lock = fs::File::open(slice).inspect(|slice| drop(slice.lock()));
    let sum = cgroup::subdirs(slice).filter_map(|child| low(&child)).fold(0, u64::saturating_add);
    let is_written = cgroup::write(&slice.join(MEMORY_LOW), &sum.to_string()).is_ok();
    // Once Docker has made the slice one of systemd's units, each reload sets it to what systemd's files say.
    if is_written && sum != before && slice.parent() == Some(UNIFIED_ROOT.as_ref()) {
        let dir = Path::new(SYSTEMD_RUNTIME_UNITS).join(format!("{SLICE}.d"));
        fs::create_dir(&dir).ok();
        fs::write(dir.join("memory.conf"), format!("[Slice]\nMemoryLow={sum}\n")).ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_parent_has_the_sums_of_its_tasks_and_the_slice_protects_them_all() {
        let top = tempfile::tempdir().unwrap();
        let slice = top.path().join(SLICE);
        let files = ["keeper/cpu.weight", "keeper/memory.low", "memory.low", "container/memory.low"]
            .map(|file| slice.join(file));
        for file in &files {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, "100").unwrap();
        }
        let mut sums = ParentSums::default();
        for (task, weight, low) in [("keeper/a", 300, 200), ("keeper/b", 400, 500)] {
            sums.add(&slice.join(task), "cpu.weight", weight);
            sums.add(&slice.join(task), "memory.low", low);
        }
        let values = || files.each_ref().map(|file| fs::read_to_string(file).unwrap());
        assert_eq!(values(), ["700", "700", "800", "100"]);
        sums.remove(&slice.join("keeper/a"));
        assert_eq!(values(), ["400", "500", "600", "100"]);
    }
}
