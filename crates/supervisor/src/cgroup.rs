//! Finds where a supervisor can make cgroups, on v1 or v2, and removes them again.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// Holds the cgroups of all supervisors on a machine, and those of tasks' containers.
pub const SLICE: &str = "drover.slice";
/// Starts the name of a supervisor's parent cgroup.
const PARENT_PREFIX: &str = "keeper-";
/// Stands for v2 where v1 names a controller.
pub(crate) const UNIFIED: &str = "";
/// How many levels of cgroups that a task made for itself are followed.
const DEPTH_MAX: usize = 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Version {
    V1,
    V2,
}

/// The cgroup under which a supervisor makes those of its tasks, in one hierarchy.
pub(crate) struct ParentCgroup {
    pub dir: PathBuf,
    pub version: Version,
    /// Keeps other supervisors from removing the cgroup as abandoned.
    _lock: File,
}

impl ParentCgroup {
    /// Makes one in the first of these controllers' hierarchies that allows it.
    pub(crate) fn create(controllers: &[&str]) -> Option<Self> {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let locations = locations(&read("/proc/self/mountinfo"), &read("/proc/self/cgroup"), controllers);
        locations.into_iter().find_map(|(dir, version)| Self::create_in(&dir.join(SLICE), version).ok())
    }

    fn create_in(slice: &Path, version: Version) -> io::Result<Self> {
        // Moving a process takes the right to write to the cgroup that holds both ends.
        File::options().write(true).open(slice.with_file_name("cgroup.procs"))?;
        fs::create_dir_all(slice)?;
        // Below a threaded cgroup, new ones can be made but take no process.
        if fs::read_to_string(slice.join("cgroup.type")).is_ok_and(|kind| kind.trim() != "domain") {
            return Err(io::ErrorKind::Unsupported.into());
        }
        // Without this lock, another supervisor could take the new cgroup for abandoned before its own lock is held.
        let slice_lock = File::open(slice)?;
        slice_lock.lock()?;
        for abandoned in subdirs(slice).filter(|other| is_abandoned(other)) {
            // The kernel refuses to remove a cgroup that still holds a process.
            remove_tree(&abandoned);
        }
        let dir = slice.join(format!("{PARENT_PREFIX}{:016x}", fastrand::u64(..)));
        fs::create_dir(&dir)?;
        let lock = File::open(&dir)?;
        lock.lock()?;
        Ok(Self { dir, version, _lock: lock })
    }
}

impl Drop for ParentCgroup {
    fn drop(&mut self) {
        remove_tree(&self.dir);
    }
}

/// Whether this is the parent cgroup of a supervisor that has died.
fn is_abandoned(parent: &Path) -> bool {
    let is_supervisors = parent.file_name().is_some_and(|name| name.to_string_lossy().starts_with(PARENT_PREFIX));
    is_supervisors && File::open(parent).is_ok_and(|dir| dir.try_lock().is_ok())
}

/// Where cgroups might be made, best first. The top of a hierarchy comes before the supervisor's own cgroup, because a
/// service manager may clear that out when the agent stops.
fn locations(mountinfo: &str, own_cgroups: &str, controllers: &[&str]) -> Vec<(PathBuf, Version)> {
    let in_hierarchy = |controller: &str| {
        let version = if controller == UNIFIED { Version::V2 } else { Version::V1 };
        let (root, mount_point) = mountinfo.lines().find_map(|line| hierarchy_mount(line, controller))?;
        let own = own_cgroups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            Path::new(path).strip_prefix(root).ok().filter(|_| lists(controllers, controller))
        })?;
        Some([(mount_point.to_owned(), version), (mount_point.join(own), version)])
    };
    controllers.iter().copied().filter_map(in_hierarchy).flatten().collect()
}

/// The root and the mount point in a line of `mountinfo`, if that mounts the hierarchy of this controller.
fn hierarchy_mount<'a>(line: &'a str, controller: &str) -> Option<(&'a str, &'a Path)> {
    let (mount, source) = line.split_once(" - ")?;
    let is_hierarchy = match source.split(' ').collect::<Vec<_>>()[..] {
        ["cgroup2", ..] => controller == UNIFIED,
        ["cgroup", _, options, ..] => controller != UNIFIED && lists(options, controller),
        _ => false,
    };
    let mut fields = mount.split(' ').skip(3);
    is_hierarchy.then_some((fields.next()?, Path::new(fields.next()?)))
}

fn lists(list: &str, controller: &str) -> bool {
    list.split(',').any(|name| name == controller)
}

/// Writes to one of a cgroup's files, and fails if the kernel has no such file.
pub(crate) fn write(path: &Path, text: &str) -> io::Result<()> {
    File::options().write(true).open(path)?.write_all(text.as_bytes())
}

pub(crate) fn subdirs(dir: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path())
}

/// A cgroup and those below it, the deepest first.
pub(crate) fn tree(dir: &Path) -> Vec<PathBuf> {
    tree_to_depth(dir, DEPTH_MAX)
}

fn tree_to_depth(dir: &Path, depth: usize) -> Vec<PathBuf> {
    let below = subdirs(dir).filter(|_| depth > 0).flat_map(|child| tree_to_depth(&child, depth - 1));
    below.chain([dir.to_owned()]).collect()
}

/// Removes a task's cgroup, and with the last of its tasks the parent cgroup of a supervisor that has died.
pub(crate) fn remove_task_cgroup(dir: &Path) {
    remove_tree(dir);
    if let Some(parent) = dir.parent().filter(|parent| is_abandoned(parent)) {
        fs::remove_dir(parent).ok();
    }
}

fn remove_tree(dir: &Path) {
    for dir in tree(dir) {
        fs::remove_dir(dir).ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_unified_hierarchy_is_tried_before_the_old_one() {
        let mounts = "30 24 0:26 /box /sys/fs/cgroup/pids rw - cgroup cgroup rw,pids\n\
                      31 24 0:27 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n\
                      32 24 0:28 / /sys/fs/cgroup/unified rw shared:5 - cgroup2 cgroup2 rw\n";
        let own = "2:cpu:/other\n1:pids:/box/agent\n0::/system.slice/drover.service\n";
        let found = locations(mounts, own, &[UNIFIED, "pids"]);
        let expected = [
            ("/sys/fs/cgroup/unified".into(), Version::V2),
            ("/sys/fs/cgroup/unified/system.slice/drover.service".into(), Version::V2),
            ("/sys/fs/cgroup/pids".into(), Version::V1),
            ("/sys/fs/cgroup/pids/agent".into(), Version::V1),
        ];
        assert_eq!(found, expected);
    }
}
