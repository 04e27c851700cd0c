//! Keeps the source of a mount what it was when it was checked.
//!
//! Docker takes a path, and follows it only when the container starts. Until then a running task of the same group could
//! swap a part of it for a link to anywhere. So the checked file is mounted where no task can write, and Docker is
//! given that place.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};

/// The pins of one attempt. Dropping this unmounts them, which does not affect a container that has started.
pub(crate) struct Pins {
    dir: PathBuf,
}

impl Pins {
    /// Makes a directory for pins in `parent`. `None` if the agent may not mount.
    pub(crate) fn new(parent: &Path) -> io::Result<Option<Self>> {
        let pins = Self { dir: parent.join(random_name()) };
        fs::create_dir_all(&pins.dir)?;
        match rustix::mount::mount("tmpfs", &pins.dir, "tmpfs", MountFlags::empty(), c"mode=700") {
            Err(Errno::PERM | Errno::ACCESS) => Ok(None),
            outcome => Ok(outcome.map(|()| Some(pins))?),
        }
    }

    /// Removes the pins that an earlier agent left.
    pub(crate) fn remove_all(parent: &Path) {
        for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
            drop(Self { dir: entry.path() });
        }
    }

    /// Returns where Docker can find the file that `path` names now. The path must pass through no link.
    pub(crate) fn pin(&self, path: &Path) -> io::Result<PathBuf> {
        let source = open_or_make(path)?;
        let pin = self.dir.join(random_name());
        match FileType::from_raw_mode(rustix::fs::fstat(&source)?.st_mode) {
            FileType::Directory => fs::create_dir(&pin)?,
            _ => drop(File::create(&pin)?),
        }
        rustix::mount::mount_bind_recursive(drover_fs::fd_path(&source), &pin)?;
        // Make the pin private, or unmounting it would also unmount what is mounted below its source.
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

fn random_name() -> String {
    format!("{:016x}", fastrand::u64(..))
}

/// Opens a path, and fails if any part of it is a symbolic link.
pub(crate) fn open_without_links(path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    Ok(rustix::fs::openat2(CWD, path, flags | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}

/// Opens a path, whose missing parts are made as directories, as Docker would.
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
