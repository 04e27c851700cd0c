//! Builds a task's root out of mounts, in a mount namespace that is its own already.
//!
//! The task may have filled its directory with links on an earlier attempt. So every mount point is looked up as if that directory
//! were `/`, and is mounted on by descriptor.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::{MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags};

use super::{Bind, Sandbox, SandboxError, mount_table};
use crate::run::User;

const DEVICES: [&str; 6] = ["/dev/full", "/dev/null", "/dev/random", "/dev/tty", "/dev/urandom", "/dev/zero"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];
/// The kernel gives up on a path with `..` if anything on the machine is renamed meanwhile.
const TRIES_MAX: usize = 16;
pub(super) const NO_SUID_OR_DEVICES: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

pub(super) fn enter(sandbox: &Sandbox, own_cgroups: &[PathBuf], user: Option<&User>) -> Result<(), SandboxError> {
    let cannot = |path: &Path| {
        let path = path.to_owned();
        move |cause| SandboxError::Mount { path, cause }
    };
    let cannot_bind = |bind: &Bind| cannot(bind.shown.as_ref().map_or(&*bind.target, Path::new));
    let mounts = mount_table::read().map_err(SandboxError::MountTable)?;
    let mask = rustix::process::umask(Mode::from(0o022));
    let root = Root::new(&sandbox.root).map_err(cannot(&sandbox.root))?;
    let mut binds: Vec<_> = sandbox.binds.iter().collect();
    binds.sort_by_key(|bind| bind.target.components().count());
    // Make the mount points inside the system's directories now: once those are mounted, they are read-only.
    let is_in_system = |bind: &Bind| sandbox.system.iter().any(|system| bind.target.starts_with(&system.target));
    for bind in binds.iter().filter(|bind| is_in_system(bind)) {
        root.make(&bind.target, bind.source.is_dir()).map_err(cannot_bind(bind))?;
    }
    for dir in &sandbox.system {
        root.add_system(dir, &mounts, &sandbox.hidden, user).map_err(cannot(&dir.source))?;
    }
    root.add_devices().map_err(cannot(Path::new("/dev")))?;
    root.add_kernel(&mounts, own_cgroups).map_err(SandboxError::KernelMounts)?;
    for bind in binds {
        root.bind(bind).map_err(cannot_bind(bind))?;
    }
    rustix::process::umask(mask);
    root.pivot().map_err(SandboxError::PivotRoot)
}

/// The directory that becomes a task's `/`.
pub(super) struct Root(OwnedFd);

impl Root {
    fn new(dir: &Path) -> io::Result<Self> {
        rustix::mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
        let tree = clone_tree(&writable(dir, "/"))?;
        rustix::mount::move_mount(&tree, "", CWD, dir, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
        Ok(Self(tree))
    }

    /// Opens a path as the task will see it.
    pub(super) fn find(&self, path: &Path) -> Result<OwnedFd, Errno> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let rules = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        let tries = std::iter::repeat_with(|| rustix::fs::openat2(&self.0, path, flags, Mode::empty(), rules));
        tries.take(TRIES_MAX).find(|found| !matches!(found, Err(Errno::AGAIN))).unwrap_or(Err(Errno::AGAIN))
    }

    /// Finds a mount point, and makes it if it is missing.
    fn make(&self, path: &Path, is_dir: bool) -> io::Result<OwnedFd> {
        if let (Err(Errno::NOENT), Some(parent), Some(name)) = (self.find(path), path.parent(), path.file_name()) {
            let parent = self.make(parent, true)?;
            if is_dir {
                rustix::fs::mkdirat(parent, name, Mode::from(0o755))?;
            } else {
                rustix::fs::mknodat(parent, name, FileType::RegularFile, Mode::from(0o644), 0)?;
            }
        }
        Ok(self.find(path)?)
    }

    pub(super) fn bind(&self, bind: &Bind) -> io::Result<()> {
        let tree = clone_tree(bind)?;
        let mount_point = self.make(&bind.target, bind.source.is_dir())?;
        let by_descriptor = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        Ok(rustix::mount::move_mount(tree, "", mount_point, "", by_descriptor)?)
    }

    pub(super) fn mount(
        &self,
        kind: &str,
        target: impl AsRef<Path>,
        flags: MountFlags,
        options: &str,
    ) -> io::Result<()> {
        let mount_point = self.make(target.as_ref(), true)?;
        Ok(rustix::mount::mount(kind, fd_path(&mount_point), kind, flags, &*CString::new(options)?)?)
    }

    /// Covers a path with an empty directory or file.
    pub(super) fn hide(&self, path: &Path) -> io::Result<()> {
        match self.find(path) {
            Err(Errno::NOENT | Errno::ACCESS) => Ok(()),
            Err(errno) => Err(errno.into()),
            Ok(mount_point) if fd_path(&mount_point).is_dir() => {
                self.mount("tmpfs", path, NO_SUID_OR_DEVICES | MountFlags::RDONLY, "mode=755")
            }
            Ok(_) => self.bind(&read_only("/dev/null", path)),
        }
    }

    fn add_devices(&self) -> io::Result<()> {
        self.mount("tmpfs", "/dev", NO_SUID_OR_DEVICES, "mode=755,size=64k")?;
        for device in DEVICES.into_iter().filter(|device| Path::new(device).exists()) {
            self.bind(&read_only(device, device))?;
        }
        self.mount("devpts", "/dev/pts", MountFlags::NOSUID | MountFlags::NOEXEC, "ptmxmode=0666,mode=0620")?;
        self.mount("tmpfs", "/dev/shm", NO_SUID_OR_DEVICES, "mode=1777")?;
        let dev = self.find(Path::new("/dev"))?;
        Ok(DEVICE_LINKS.into_iter().try_for_each(|(name, target)| rustix::fs::symlinkat(target, &dev, name))?)
    }

    /// Makes this directory `/`, and unmounts the old root.
    fn pivot(self) -> Result<(), Errno> {
        rustix::process::fchdir(&self.0)?;
        rustix::process::pivot_root(".", ".")?;
        rustix::mount::unmount(".", UnmountFlags::DETACH)?;
        rustix::process::chdir("/")
    }
}

fn writable(source: impl Into<PathBuf>, target: impl Into<PathBuf>) -> Bind {
    Bind { source: source.into(), target: target.into(), shown: None, read_only: false, follows_mounts: false }
}

pub(super) fn read_only(source: impl Into<PathBuf>, target: impl Into<PathBuf>) -> Bind {
    Bind { read_only: true, ..writable(source, target) }
}

/// A path that leads to an open file, whatever has become of its name.
pub(super) fn fd_path(file: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// The source with all that is mounted below it, attached nowhere yet.
fn clone_tree(bind: &Bind) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    let tree = rustix::mount::open_tree(CWD, &bind.source, flags)?;
    let when = |condition: bool, flag: u64| if condition { flag } else { 0 };
    // A task may make device files, so they must be inert wherever it can write.
    let inert = when(!bind.source.starts_with("/dev"), libc::MOUNT_ATTR_NODEV);
    let set = libc::MOUNT_ATTR_NOSUID | inert | when(bind.read_only, libc::MOUNT_ATTR_RDONLY);
    // `struct mount_attr`: what to set, what to clear, the propagation, and a user namespace.
    let change: [u64; 4] = [set, 0, when(!bind.follows_mounts, MountPropagationFlags::PRIVATE.bits().into()), 0];
    let fd = tree.as_raw_fd();
    let whole = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;
    // SAFETY: rustix lacks this call. Both pointers are valid for reading, the second for the size given.
    match unsafe {
        libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), whole, change.as_ptr(), size_of_val(&change))
    } {
        0 => Ok(tree),
        _ => Err(io::Error::last_os_error()),
    }
}
