//! Tells which processes belong to a task, however they fork, leave its session or clear their environment.
//!
//! A cgroup does that where one can be made. Elsewhere the task is marked through its soft `RLIMIT_LOCKS`: Linux has
//! not enforced that limit since 2.4, every descendant inherits it, and it outlives the supervisor.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

use crate::process::has_exited;

/// Holds the folders of all supervisors on a machine.
const SLICE: &str = "drover.slice";
/// Stands for v2 where v1 names a controller.
const UNIFIED: &str = "";
/// How many levels of cgroups that a task made for itself are followed.
const DEPTH_MAX: usize = 32;
/// How often the supervisor looks again for a process that hops from fork to fork, before it sees to its other tasks.
const ROUNDS_MAX: usize = 1000;

/// What holds the processes of one attempt of a task.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProcessTracker {
    CgroupV2(PathBuf),
    /// In the `pids` hierarchy.
    CgroupV1(PathBuf),
    Mark(u64),
}

impl ProcessTracker {
    /// Kills every process inside, and returns one that has yet to die. Call it again when that one has.
    pub(crate) fn kill_all(&self) -> Option<OwnedFd> {
        // Each of these keeps a fork from outrunning the loop below, which is enough where they are missing.
        match self {
            Self::CgroupV2(dir) => drop(write_existing(&dir.join("cgroup.kill"), "1")),
            Self::CgroupV1(dir) => drop(write_existing(&dir.join("pids.max"), "0")),
            Self::Mark(_) => {}
        }
        let kill = |pid: Pid| {
            let process = self.pin(pid)?;
            let doomed = pidfd_send_signal(&process, Signal::KILL).is_ok();
            (doomed && !has_exited(&process)).then_some(process)
        };
        // One that is found dead may have forked since the list was made, so only a list with nobody new is final.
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

    /// The processes inside that have not exited.
    pub(crate) fn living(&self) -> impl Iterator<Item = OwnedFd> {
        self.members().into_iter().filter_map(|pid| self.pin(pid)).filter(|process| !has_exited(process))
    }

    /// Asks again with the process pinned, since its number may have been reused.
    fn pin(&self, pid: Pid) -> Option<OwnedFd> {
        pidfd_open(pid, PidfdFlags::empty()).ok().filter(|_| self.holds(pid))
    }

    /// Removes an empty fence.
    pub(crate) fn remove(&self) {
        if let Self::CgroupV2(dir) | Self::CgroupV1(dir) = self {
            remove_task_cgroup(dir);
        }
    }

    /// The processes inside.
    pub fn members(&self) -> Vec<Pid> {
        let pid = |text: &str| text.parse().ok().filter(|&pid| pid > 0).and_then(Pid::from_raw);
        match self {
            Self::CgroupV2(dir) | Self::CgroupV1(dir) => {
                let lists =
                    tree(dir, DEPTH_MAX).into_iter().flat_map(|dir| fs::read_to_string(dir.join("cgroup.procs")));
                lists.collect::<String>().lines().filter_map(pid).collect()
            }
            Self::Mark(_) => {
                let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
                entries.filter_map(|entry| pid(entry.file_name().to_str()?)).filter(|&pid| self.holds(pid)).collect()
            }
        }
    }

    pub(crate) fn holds(&self, pid: Pid) -> bool {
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

/// Makes the fences of one supervisor.
pub(crate) struct Fences {
    home: Option<Home>,
}

/// The cgroup under which a supervisor makes its own.
pub(crate) struct Home {
    pub dir: PathBuf,
    kind: fn(PathBuf) -> ProcessTracker,
    /// Keeps other supervisors from clearing it away as abandoned.
    _lock: File,
}

impl Fences {
    pub(crate) fn new() -> Self {
        Self { home: Home::find(&[UNIFIED, "pids"]) }
    }

    /// `serial` is unique on the machine; `key` only makes the cgroup recognisable.
    pub(crate) fn make(&self, key: &str, serial: u64) -> ProcessTracker {
        let label: String = key.chars().take(80).map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect();
        let cgroup = |home: &Home| {
            let dir = home.dir.join(format!("{label}.{serial:x}"));
            fs::create_dir(&dir).ok().map(|()| (home.kind)(dir))
        };
        self.home.as_ref().and_then(cgroup).unwrap_or(ProcessTracker::Mark(serial))
    }
}

impl Home {
    /// In the hierarchy of v1 that has this controller, if there is one.
    pub(crate) fn of_controller(controller: &str) -> Option<Self> {
        Self::find(&[controller])
    }

    fn find(controllers: &[&str]) -> Option<Self> {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let places = places(&read("/proc/self/mountinfo"), &read("/proc/self/cgroup"), controllers);
        places.into_iter().find_map(|(parent, kind)| Self::settle(&parent.join(SLICE), kind).ok())
    }

    fn settle(slice: &Path, kind: fn(PathBuf) -> ProcessTracker) -> io::Result<Self> {
        // Moving a process takes the right to write to the cgroup that holds both ends.
        File::options().write(true).open(slice.with_file_name("cgroup.procs"))?;
        fs::create_dir_all(slice)?;
        // Below a threaded cgroup, new ones can be made but take no process.
        if fs::read_to_string(slice.join("cgroup.type")).is_ok_and(|kind| kind.trim() != "domain") {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let turn = File::open(slice)?;
        turn.lock()?;
        for other in subfolders(slice) {
            // The kernel refuses to remove a cgroup that still holds a process.
            if File::open(&other).is_ok_and(|other| other.try_lock().is_ok()) {
                remove_cgroups(&other);
            }
        }
        let dir = slice.join(format!("keeper-{:016x}", fastrand::u64(..)));
        fs::create_dir(&dir)?;
        let lock = File::open(&dir)?;
        lock.lock()?;
        Ok(Self { dir, kind, _lock: lock })
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        remove_cgroups(&self.dir);
    }
}

type Place = (PathBuf, fn(PathBuf) -> ProcessTracker);

/// Where cgroups might be made, best first. The top of a hierarchy comes before the supervisor's own cgroup, because a
/// service manager may clear that out when the agent stops.
fn places(mountinfo: &str, own_cgroups: &str, controllers: &[&str]) -> Vec<Place> {
    let has = |list: &str, controller: &str| list.split(',').any(|name| name == controller);
    let hierarchy = |file_system: &str, controller: &str, kind: fn(PathBuf) -> ProcessTracker| {
        let (root, mount) = mountinfo.lines().find_map(|line| {
            let (mount, source) = line.split_once(" - ")?;
            let (mount, source): (Vec<_>, Vec<_>) = (mount.split(' ').collect(), source.split(' ').collect());
            let fits = *source.first()? == file_system && (controller.is_empty() || has(source.get(2)?, controller));
            fits.then_some((*mount.get(3)?, Path::new(*mount.get(4)?)))
        })?;
        let own = own_cgroups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            Path::new(path).strip_prefix(root).ok().filter(|_| has(controllers, controller))
        })?;
        Some([(mount.to_owned(), kind), (mount.join(own), kind)])
    };
    let found = controllers.iter().filter_map(|&controller| match controller {
        UNIFIED => hierarchy("cgroup2", controller, ProcessTracker::CgroupV2),
        _ => hierarchy("cgroup", controller, ProcessTracker::CgroupV1),
    });
    found.flatten().collect()
}

pub(crate) fn write_existing(path: &Path, text: &str) -> io::Result<()> {
    io::Write::write_all(&mut File::options().write(true).open(path)?, text.as_bytes())
}

fn subfolders(dir: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path())
}

/// A folder and those below it, the deepest first.
fn tree(dir: &Path, depth: usize) -> Vec<PathBuf> {
    let below = subfolders(dir).filter(|_| depth > 0).flat_map(|child| tree(&child, depth - 1));
    below.chain([dir.to_owned()]).collect()
}

/// The home of a supervisor that has died goes with the last of its tasks.
pub(crate) fn remove_task_cgroup(dir: &Path) {
    remove_cgroups(dir);
    if let Some(home) = dir.parent().filter(|home| File::open(home).is_ok_and(|home| home.try_lock().is_ok())) {
        fs::remove_dir(home).ok();
    }
}

fn remove_cgroups(dir: &Path) {
    for dir in tree(dir, DEPTH_MAX) {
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
        let found: Vec<_> = places(mounts, own, &[UNIFIED, "pids"]).into_iter().map(|(dir, kind)| kind(dir)).collect();
        let expected = [
            ProcessTracker::CgroupV2("/sys/fs/cgroup/unified".into()),
            ProcessTracker::CgroupV2("/sys/fs/cgroup/unified/system.slice/drover.service".into()),
            ProcessTracker::CgroupV1("/sys/fs/cgroup/pids".into()),
            ProcessTracker::CgroupV1("/sys/fs/cgroup/pids/agent".into()),
        ];
        assert_eq!(found, expected);
    }
}
