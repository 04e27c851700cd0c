//! Keeps the source of a mount what it was when it was checked.
//!
//! Docker takes a path, and follows it only when the container starts. Until then a running task of the same group could
//! swap a part of it for a link to anywhere. So the checked file is mounted where no task can write, and Docker is
//! given that place.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};

/// The pins of one attempt. They go when it is dropped, which a container that has started does not notice.
pub(super) struct Pins {
    dir: PathBuf,
}

impl Pins {
    /// `None` if the agent may not mount.
    pub(super) fn new(home: &Path) -> io::Result<Option<Self>> {
        let pins = Self { dir: home.join(format!("{:016x}", fastrand::u64(..))) };
        fs::create_dir_all(&pins.dir)?;
        match rustix::mount::mount("tmpfs", &pins.dir, "tmpfs", MountFlags::empty(), c"mode=700") {
            Err(Errno::PERM | Errno::ACCESS) => Ok(None),
            outcome => Ok(outcome.map(|()| Some(pins))?),
        }
    }

    /// Removes those that an earlier agent left.
    pub(super) fn clear(home: &Path) {
        fs::read_dir(home).into_iter().flatten().flatten().for_each(|entry| drop(Self { dir: entry.path() }));
    }

    /// Where Docker can find what `path` is now. It must pass through no link.
    pub(super) fn pin(&self, path: &Path) -> io::Result<PathBuf> {
        let (source, pin) = (open_or_make(path)?, self.dir.join(format!("{:016x}", fastrand::u64(..))));
        match FileType::from_raw_mode(rustix::fs::fstat(&source)?.st_mode) {
            FileType::Directory => fs::create_dir(&pin)?,
            _ => drop(File::create(&pin)?),
        }
        rustix::mount::mount_bind_recursive(format!("/proc/self/fd/{}", source.as_raw_fd()), &pin)?;
        // Or else unmounting the pin would unmount what is mounted below its source.
        rustix::mount::mount_change(&pin, MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        Ok(pin)
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        rustix::mount::unmount(&self.dir, UnmountFlags::DETACH).ok();
        fs::remove_dir(&self.dir).ok();
    }
}

pub(super) fn open_without_links(path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    Ok(rustix::fs::openat2(CWD, path, flags | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}

/// What is missing is made as folders, as Docker would.
fn open_or_make(path: &Path) -> io::Result<OwnedFd> {
    let missing = path.ancestors().take_while(|path| path.symlink_metadata().is_err()).collect::<Vec<_>>();
    for (parent, name) in missing.into_iter().rev().filter_map(|path| path.parent().zip(path.file_name())) {
        match rustix::fs::mkdirat(open_without_links(parent, OFlags::PATH)?, name, Mode::from(0o755)) {
            Err(Errno::EXIST) => {}
            outcome => outcome?,
        }
    }
    open_without_links(path, OFlags::PATH)
}
