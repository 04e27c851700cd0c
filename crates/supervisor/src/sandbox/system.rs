//! Shows a task the machine's directories as its user would find them.
//!
//! A task holds capabilities, such as `dac_override`, that would open any file of a plain bind mount. An overlay lets
//! through only what its maker could reach, so each directory is an overlay that the task's user makes.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags};
use rustix::process::Gid;

use super::Bind;
use super::mount_table::MountEntry;
use super::root::{NO_SUID_OR_DEVICES, Root, fd_path, read_only};
use crate::run::User;

const READ_ONLY: MountFlags = NO_SUID_OR_DEVICES.union(MountFlags::RDONLY);

impl Root {
    /// Mounts `dir`, and the machine's mounts inside it, beneath what the task has at those places.
    pub(super) fn add_system(
        &self,
        dir: &Bind,
        mounts: &[MountEntry],
        hidden: &[PathBuf],
        user: Option<&User>,
    ) -> io::Result<()> {
        let source = dir.source.canonicalize()?;
        let shown = mounts.iter().filter(|mount| !hidden.iter().any(|path| mount.point.starts_with(path)));
        let inside = shown.filter_map(|mount| mount.point.strip_prefix(&source).ok());
        // The task's own directories are opened first, since the first overlay covers them.
        let inner: Vec<_> = inside
            .filter(|path| !path.as_os_str().is_empty())
            .map(|path| (path, self.own_files(&dir.target.join(path))))
            .collect();
        self.mount_under(&source, &dir.target, self.own_files(&dir.target), user)?;
        for (path, own) in inner {
            let target = dir.target.join(path);
            // The user may have no way to the mount point, and some file systems cannot be part of an overlay. Such a mount
            // is left out, since it is no reason to keep every task off the machine.
            if self.find(&target).is_ok() {
                self.mount_under(&source.join(path), &target, own, user).ok();
            }
        }
        let mut private = hidden.iter().filter_map(|path| path.strip_prefix(&source).ok());
        private.try_for_each(|path| self.hide(&dir.target.join(path)))
    }

    /// The task's own directory at `target`, unless it is missing or empty.
    fn own_files(&self, target: &Path) -> Option<OwnedFd> {
        let own = self.find(target).ok()?;
        fs::read_dir(fd_path(&own)).ok()?.next().map(|_| own)
    }

    /// Mounts a file or directory of the machine at `target`, beneath the task's `own` files there.
    fn mount_under(&self, source: &Path, target: &Path, own: Option<OwnedFd>, user: Option<&User>) -> io::Result<()> {
        if source.is_dir() {
            return self.overlay(&File::open(source)?.into(), target, own, user);
        }
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        match as_user(user, || rustix::fs::open(source, flags, Mode::empty()).map(drop)) {
            Err(Errno::ACCESS) => Ok(()),
            _ => self.bind(&read_only(source, target)),
        }
    }

    /// Mounts at `target` what `user` can read of `system`, with `own` on top of that.
    fn overlay(&self, system: &OwnedFd, target: &Path, own: Option<OwnedFd>, user: Option<&User>) -> io::Result<()> {
        let mount = |mount_point: &OwnedFd, upper: &OwnedFd, lower: &OwnedFd| {
            let layers = CString::new(format!("lowerdir={}:{}", fd_path(upper).display(), fd_path(lower).display()))?;
            Ok(as_user(user, || rustix::mount::mount("overlay", fd_path(mount_point), "overlay", READ_ONLY, &*layers))?)
        };
        if let Some(own) = own {
            return mount(&self.find(target)?, &own, system);
        }
        // An overlay needs two layers, of which neither is inside the other. The task's directory may be inside `system`.
        self.mount("tmpfs", target, READ_ONLY, "mode=755")?;
        let empty = self.find(target)?;
        mount(&empty, system, &empty).inspect_err(|_| {
            rustix::mount::unmount(fd_path(&empty), UnmountFlags::DETACH).ok();
        })
    }
}

/// Acts with only `user`'s access to files, and all other powers kept.
fn as_user(user: Option<&User>, act: impl FnOnce() -> Result<(), Errno>) -> Result<(), Errno> {
    let Some(user) = user else { return act() };
    rustix::thread::set_thread_groups(&user.groups.iter().map(|&group| Gid::from_raw(group)).collect::<Vec<_>>())?;
    // SAFETY: rustix lacks these calls, which take and return plain numbers.
    let switch = |uid, gid| unsafe { (libc::setfsuid(uid) as u32, libc::setfsgid(gid) as u32) };
    let (uid, gid) = switch(user.uid, user.gid);
    let outcome = act();
    // These calls report no failure, but each returns the id that it replaces.
    if switch(uid, gid) == (user.uid, user.gid) { outcome } else { Err(Errno::PERM) }
}
