//! A task's `/proc`, `/sys` and cgroups, which show nothing of other tasks and nothing that its user could not read.
//!
//! Neither file system can be part of an overlay, so the files that only root may read are covered one by one.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use rustix::mount::MountFlags;

use super::mount_table::MountEntry;
use super::root::{NO_SUID_OR_DEVICES, Root, fd_path, read_only};

/// Through these, user 0 could change the machine without any capability.
const READ_ONLY_PATHS: [&str; 4] = ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys"];
/// These reveal things about the machine or its other processes, although anybody may read them or the directory that holds them.
const MASKED_PATHS: [&str; 9] = [
    "/proc/acpi",
    "/proc/key-users",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/sched_debug",
    "/proc/scsi",
    "/proc/tty/driver",
    "/sys/firmware",
    "/sys/kernel/slab",
];
/// Language runtimes read their limits here.
const CGROUPS: &str = "/sys/fs/cgroup";
/// The files in `/sys` that only root may read. The supervisor finds them once, and its children inherit the list.
static PRIVATE_IN_SYS: OnceLock<Vec<PathBuf>> = OnceLock::new();
const KERNEL_FS_FLAGS: MountFlags = NO_SUID_OR_DEVICES.union(MountFlags::NOEXEC);

/// Walks `/sys`, unless that is done. `/sys` has tens of thousands of files, which is too many for each start.
pub(crate) fn find_private_files() {
    PRIVATE_IN_SYS
        .get_or_init(|| fs::metadata("/sys").map(|sys| private_in(Path::new("/sys"), sys.dev())).unwrap_or_default());
}

/// The files below `directory` that root may read and others may not, or the directory itself if it holds nothing else.
fn private_in(dir: &Path, device: u64) -> Vec<PathBuf> {
    let mut private = Vec::new();
    let mut has_others = false;
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let Ok(found) = entry.metadata() else { continue };
        if found.is_file() && found.mode() & (libc::S_IRUSR | libc::S_IROTH) == libc::S_IRUSR {
            private.push(entry.path());
            continue;
        }
        has_others = true;
        if found.is_dir()
            && found.dev() == device
            && !MASKED_PATHS.iter().any(|secret| entry.path() == Path::new(secret))
        {
            private.extend(private_in(&entry.path(), device));
        }
    }
    if has_others || private.is_empty() { private } else { vec![dir.to_owned()] }
}

impl Root {
    /// `own_cgroups` are the directories, on the machine, of the cgroups that hold this task alone.
    pub(super) fn add_kernel(&self, mounts: &[MountEntry], own_cgroups: &[PathBuf]) -> io::Result<()> {
        self.mount("sysfs", "/sys", KERNEL_FS_FLAGS | MountFlags::RDONLY, "")?;
        for path in PRIVATE_IN_SYS.get().into_iter().flatten() {
            self.hide(path)?;
        }
        self.add_cgroups(mounts, own_cgroups)?;
        self.mount("proc", "/proc", KERNEL_FS_FLAGS, "")?;
        for path in READ_ONLY_PATHS {
            if let Ok(mount_point) = self.find(Path::new(path)) {
                self.bind(&read_only(fd_path(&mount_point), path))?;
            }
        }
        self.hide_private_proc_files()?;
        MASKED_PATHS.into_iter().try_for_each(|path| self.hide(Path::new(path)))
    }

    fn hide_private_proc_files(&self) -> io::Result<()> {
        let proc = Path::new("/proc");
        for entry in fs::read_dir(fd_path(&self.find(proc)?))?.flatten() {
            let is_file = entry.file_type().is_ok_and(|kind| kind.is_file());
            if is_file && entry.metadata()?.mode() & libc::S_IROTH == 0 {
                self.hide(&proc.join(entry.file_name()))?;
            }
        }
        Ok(())
    }

    /// In a cgroup namespace, a new mount of a hierarchy starts at the cgroup that the process is in.
    fn add_cgroups(&self, mounts: &[MountEntry], own_cgroups: &[PathBuf]) -> io::Result<()> {
        self.mount("tmpfs", CGROUPS, KERNEL_FS_FLAGS, "mode=755,size=64k")?;
        let top = self.find(Path::new(CGROUPS))?;
        // On v1, controllers that share a hierarchy each have a link to it.
        for entry in fs::read_dir(CGROUPS).into_iter().flatten().flatten() {
            if entry.file_type()?.is_symlink() {
                rustix::fs::symlinkat(fs::read_link(entry.path())?, &top, entry.file_name())?;
            }
        }
        let is_hierarchy =
            |mount: &&MountEntry| mount.file_system.starts_with("cgroup") && mount.point.starts_with(CGROUPS);
        for MountEntry { point, file_system, options } in mounts.iter().filter(is_hierarchy) {
            let options = if file_system == "cgroup" { hierarchy_options(options) } else { String::new() };
            self.mount(file_system, point, KERNEL_FS_FLAGS | MountFlags::RDONLY, &options)?;
            // A cgroup that the task shares may have others' below it. Its mount is covered rather than left out,
            // because Java ignores its memory limit unless it finds `cpuset` and `cpuacct` in the mount table too.
            if !own_cgroups.iter().any(|own| own.starts_with(point)) {
                self.hide(point)?;
            }
        }
        Ok(())
    }
}

/// The options of a v1 mount that say which hierarchy it is.
fn hierarchy_options(all: &str) -> String {
    let selects = |option: &&str| !["rw", "ro", "seclabel"].contains(option) && !option.starts_with("release_agent=");
    all.split(',').filter(selects).collect::<Vec<_>>().join(",")
}
