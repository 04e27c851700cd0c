//! Builds, checks and moves trees of files without ever following a link.

use std::ffi::OsStr;
use std::fs::{self, DirEntry, File, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{PermissionsExt, fchown, lchown, symlink};
use std::path::{Component, Path, PathBuf};

use drover_model::job::source::Limits;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use tokio_util::sync::CancellationToken;

use crate::stage::place::Access;

const DEPTH_MAX: usize = 100;

/// What one artifact may yet take.
pub(super) struct Budget {
    limits: Limits,
    bytes: u64,
    files: u64,
    stop: CancellationToken,
}

impl Budget {
    pub(super) fn new(limits: &Limits, stop: CancellationToken) -> Self {
        Self { limits: *limits, bytes: 0, files: 0, stop }
    }

    pub(super) fn spend(&mut self, files: u64, bytes: u64) -> io::Result<()> {
        (self.files, self.bytes) = (self.files + files, self.bytes.saturating_add(bytes));
        let Limits { files, unpacked_bytes: bytes, .. } = self.limits;
        match () {
            () if self.files > files => {
                refuse(format!("it has over {files} files, the node's `decompression_file_count_limit`"))
            }
            () if self.bytes > bytes => {
                refuse(format!("it comes to over {bytes} bytes, the node's `decompression_size_limit`"))
            }
            () if self.stop.is_cancelled() => refuse("it is no longer wanted".into()),
            () => Ok(()),
        }
    }
}

pub(super) fn refuse<T>(why: String) -> io::Result<T> {
    Err(io::Error::other(why))
}

/// An open folder. Paths in it stay in it, whatever is renamed.
pub(super) struct Folder(OwnedFd);

impl From<OwnedFd> for Folder {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl Folder {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(File::open(path)?.into()))
    }

    fn path(&self, name: &OsStr) -> PathBuf {
        Path::new(&format!("/proc/self/fd/{}", self.0.as_raw_fd())).join(name)
    }

    /// Makes it if it is missing, and says whether it was.
    fn child(&self, name: &OsStr) -> io::Result<(Self, bool)> {
        let is_new = match rustix::fs::mkdirat(&self.0, name, Mode::RWXU) {
            Err(Errno::EXIST) => false,
            made => made.map(|()| true)?,
        };
        match rustix::fs::openat(&self.0, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()) {
            Err(Errno::LOOP | Errno::NOTDIR) => refuse(format!("{name:?} is to be a folder, but is a file or a link")),
            opened => Ok((Self(opened?), is_new)),
        }
    }

    /// Makes the folders of `path`, each of which counts as a file.
    pub(super) fn descend(&self, path: &Path, budget: &mut Budget) -> io::Result<Self> {
        let mut folder = Self(self.0.try_clone()?);
        for (depth, step) in path.components().enumerate() {
            match step {
                _ if depth == DEPTH_MAX => return refuse(format!("it has folders over {DEPTH_MAX} deep")),
                Component::Normal(name) => {
                    let is_new;
                    (folder, is_new) = folder.child(name)?;
                    budget.spend(is_new.into(), 0)?;
                }
                Component::CurDir | Component::RootDir => {}
                _ => return refuse(format!("{path:?} leads out of it")),
            }
        }
        Ok(folder)
    }

    /// Runs `act` on a path for `path` in which no folder is a link.
    pub(super) fn at<T>(
        &self,
        path: &Path,
        budget: &mut Budget,
        act: impl FnOnce(&Path, &mut Budget) -> io::Result<T>,
    ) -> io::Result<T> {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else {
            return refuse(format!("{path:?} names no file"));
        };
        let folder = self.descend(parent, budget)?;
        act(&folder.path(name), budget)
    }

    /// A later entry of an archive replaces an earlier one.
    pub(super) fn add<T>(
        &self,
        path: &Path,
        budget: &mut Budget,
        make: impl FnOnce(&Path, &mut Budget) -> io::Result<T>,
    ) -> io::Result<T> {
        budget.spend(1, 0)?;
        self.at(path, budget, |path, budget| {
            fs::remove_file(path).ok();
            make(path, budget)
        })
    }

    /// Nobody but its owner may write it, and it is never set-uid.
    pub(super) fn add_file(
        &self,
        path: &Path,
        mode: u32,
        mut content: impl Read,
        budget: &mut Budget,
    ) -> io::Result<()> {
        self.add(path, budget, |path, budget| {
            let (mut file, mut buffer) = (File::create_new(path)?, vec![0; 64 << 10]);
            while let count @ 1.. = content.read(&mut buffer)? {
                budget.spend(0, count as u64)?;
                file.write_all(&buffer[..count])?;
            }
            file.set_permissions(Permissions::from_mode(mode & 0o755 | 0o400))
        })
    }

    /// Moves in all that is in `from`, a folder that only the agent can reach. What is here already stays, or is replaced.
    pub(super) fn take_all(&self, from: &Path, owner: Access) -> io::Result<()> {
        for entry in entries(from)? {
            if !entry.file_type()?.is_dir() {
                self.take(&entry.path(), &entry.file_name(), owner)?;
                continue;
            }
            let (child, is_new) = self.child(&entry.file_name())?;
            child.take_all(&entry.path(), owner)?;
            if is_new {
                fchown(&child.0, owner.uid, owner.gid)?;
                rustix::fs::fchmod(&child.0, Mode::from(owner.mode))?;
            }
        }
        Ok(())
    }

    pub(super) fn take(&self, from: &Path, name: &OsStr, owner: Access) -> io::Result<()> {
        let to = self.path(name);
        lchown(from, owner.uid, owner.gid)?;
        match fs::rename(from, &to) {
            // The secrets folder is a file system of its own.
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices => fs::remove_file(&to).ok(),
            moved => {
                return moved
                    .map_err(|error| io::Error::new(error.kind(), format!("cannot put {name:?} in place: {error}")));
            }
        };
        if let Ok(target) = fs::read_link(from) {
            return symlink(target, to);
        }
        let (mut original, mut copy) = (File::open(from)?, File::create_new(to)?);
        io::copy(&mut original, &mut copy)?;
        fchown(&copy, owner.uid, owner.gid)?;
        copy.set_permissions(original.metadata()?.permissions())
    }
}

pub(super) fn entries(folder: &Path) -> io::Result<Vec<DirEntry>> {
    fs::read_dir(folder)?.collect()
}

/// Refuses a tree that is over the limits, or has a link that leads out of it.
pub(super) fn inspect(folder: &Path, depth: usize, budget: &mut Budget) -> io::Result<()> {
    for entry in entries(folder)? {
        let found = entry.metadata()?;
        budget.spend(1, if found.is_file() { found.len() } else { 0 })?;
        if found.is_dir() && depth == DEPTH_MAX {
            return refuse(format!("it has folders over {DEPTH_MAX} deep"));
        } else if found.is_dir() {
            inspect(&entry.path(), depth + 1, budget)?;
        } else if found.is_symlink() && !stays_inside(&fs::read_link(entry.path())?, depth) {
            return refuse(format!("its link {:?} leads out of it", entry.file_name()));
        }
    }
    Ok(())
}

/// Only leading `..` count as climbing real folders. One after a name could climb from wherever that name links to.
fn stays_inside(target: &Path, depth: usize) -> bool {
    let steps = || target.components().filter(|step| *step != Component::CurDir);
    let climbs = steps().take_while(|step| *step == Component::ParentDir).count();
    climbs <= depth && steps().skip(climbs).all(|step| matches!(step, Component::Normal(_)))
}
