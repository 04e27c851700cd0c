//! Builds, checks and moves trees of files without ever following a link.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirEntry, File, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{PermissionsExt, fchown, lchown, symlink};
use std::path::{Component, Path, PathBuf};

use drover_model::artifact::Limits;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use tokio_util::sync::CancellationToken;

use crate::Owner;

const DEPTH_MAX: usize = 100;
const DIR_MODE: u32 = 0o755;
const BUFFER_BYTES: usize = 64 << 10;

/// Why an artifact's files are not accepted. It travels as an `io::Error`, through the archive readers.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("it has over {0} files, the node's `decompression_file_count_limit`")]
    TooManyFiles(u64),
    #[error("it comes to over {0} bytes, the node's `decompression_size_limit`")]
    TooManyBytes(u64),
    #[error("it has folders over {DEPTH_MAX} deep")]
    TooDeep,
    #[error("it has a header of over a megabyte")]
    HeaderTooLarge,
    #[error("it is no longer wanted")]
    Cancelled,
    #[error("{0:?} is to be a folder, but is a file or a link")]
    NotADir(OsString),
    #[error("{0:?} leads out of it")]
    PathEscapes(PathBuf),
    #[error("its link {0:?} leads out of it")]
    LinkEscapes(OsString),
    #[error("{0:?} names no file")]
    NoFileName(PathBuf),
    #[error("its URL names no file: add the option `filename`")]
    Unnamed,
    #[error("{0:?} is a device or the like")]
    SpecialFile(PathBuf),
    #[error("it is damaged")]
    Damaged,
    #[error("it is damaged, or is not a tar archive")]
    NotTar,
}

impl From<Refusal> for io::Error {
    fn from(refusal: Refusal) -> Self {
        Self::other(refusal)
    }
}

/// Counts one artifact's files and bytes against the node's limits.
pub(crate) struct Budget {
    limits: Limits,
    bytes: u64,
    files: u64,
    cancel: CancellationToken,
}

impl Budget {
    pub(crate) fn new(limits: &Limits, cancel: CancellationToken) -> Self {
        Self { limits: *limits, bytes: 0, files: 0, cancel }
    }

    pub(crate) fn spend(&mut self, files: u64, bytes: u64) -> io::Result<()> {
        self.files += files;
        self.bytes = self.bytes.saturating_add(bytes);
        if self.files > self.limits.files {
            Err(Refusal::TooManyFiles(self.limits.files).into())
        } else if self.bytes > self.limits.unpacked_bytes {
            Err(Refusal::TooManyBytes(self.limits.unpacked_bytes).into())
        } else if self.cancel.is_cancelled() {
            Err(Refusal::Cancelled.into())
        } else {
            Ok(())
        }
    }
}

/// An open directory. Paths in it stay in it, whatever is renamed.
pub(crate) struct Dir(OwnedFd);

impl From<OwnedFd> for Dir {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl Dir {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(File::open(path)?.into()))
    }

    fn path(&self, name: &OsStr) -> PathBuf {
        drover_fs::fd_path(&self.0).join(name)
    }

    /// Opens a subdirectory, which is created if it is missing, and says whether it is new.
    fn child(&self, name: &OsStr) -> io::Result<(Self, bool)> {
        let is_new = match rustix::fs::mkdirat(&self.0, name, Mode::RWXU) {
            Err(Errno::EXIST) => false,
            made => made.map(|()| true)?,
        };
        match rustix::fs::openat(&self.0, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()) {
            Err(Errno::LOOP | Errno::NOTDIR) => Err(Refusal::NotADir(name.to_owned()).into()),
            opened => Ok((Self(opened?), is_new)),
        }
    }

    /// Creates and opens the directories of `path`. Each new one counts as a file.
    pub(crate) fn create_dirs(&self, path: &Path, budget: &mut Budget) -> io::Result<Self> {
        let mut dir = Self(self.0.try_clone()?);
        for (depth, component) in path.components().enumerate() {
            match component {
                _ if depth == DEPTH_MAX => return Err(Refusal::TooDeep.into()),
                Component::Normal(name) => {
                    let (child, is_new) = dir.child(name)?;
                    dir = child;
                    budget.spend(is_new.into(), 0)?;
                }
                Component::CurDir | Component::RootDir => {}
                _ => return Err(Refusal::PathEscapes(path.to_owned()).into()),
            }
        }
        Ok(dir)
    }

    /// Runs `act` on a path for `path` in which no directory is a link.
    pub(crate) fn with_path<T>(
        &self,
        path: &Path,
        budget: &mut Budget,
        act: impl FnOnce(&Path, &mut Budget) -> io::Result<T>,
    ) -> io::Result<T> {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else {
            return Err(Refusal::NoFileName(path.to_owned()).into());
        };
        let dir = self.create_dirs(parent, budget)?;
        act(&dir.path(name), budget)
    }

    /// Has `create` put something at `path`. A later entry of an archive replaces an earlier one.
    pub(crate) fn add<T>(
        &self,
        path: &Path,
        budget: &mut Budget,
        create: impl FnOnce(&Path, &mut Budget) -> io::Result<T>,
    ) -> io::Result<T> {
        budget.spend(1, 0)?;
        self.with_path(path, budget, |path, budget| {
            fs::remove_file(path).ok();
            create(path, budget)
        })
    }

    /// Adds a file that only its owner may write, and that is never set-uid.
    pub(crate) fn add_file(
        &self,
        path: &Path,
        mode: u32,
        mut content: impl Read,
        budget: &mut Budget,
    ) -> io::Result<()> {
        self.add(path, budget, |path, budget| {
            let mut file = File::create_new(path)?;
            let mut buffer = vec![0; BUFFER_BYTES];
            while let count @ 1.. = content.read(&mut buffer)? {
                budget.spend(0, count as u64)?;
                file.write_all(&buffer[..count])?;
            }
            file.set_permissions(Permissions::from_mode(mode & 0o755 | 0o400))
        })
    }

    /// Moves in all that is in `from`, a directory that only the agent can reach. Files of the same name are replaced.
    pub(crate) fn move_all_in(&self, from: &Path, owner: Owner) -> io::Result<()> {
        for entry in entries(from)? {
            if !entry.file_type()?.is_dir() {
                self.move_in(&entry.path(), &entry.file_name(), owner)?;
                continue;
            }
            let (child, is_new) = self.child(&entry.file_name())?;
            child.move_all_in(&entry.path(), owner)?;
            if is_new {
                fchown(&child.0, owner.uid, owner.gid)?;
                rustix::fs::fchmod(&child.0, Mode::from(DIR_MODE))?;
            }
        }
        Ok(())
    }

    pub(crate) fn move_in(&self, from: &Path, name: &OsStr, owner: Owner) -> io::Result<()> {
        let to = self.path(name);
        lchown(from, owner.uid, owner.gid)?;
        match fs::rename(from, &to) {
            Ok(()) => return Ok(()),
            // `secrets/` is a file system of its own.
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {}
            Err(error) => return Err(io::Error::new(error.kind(), format!("cannot put {name:?} in place: {error}"))),
        }
        fs::remove_file(&to).ok();
        if let Ok(target) = fs::read_link(from) {
            return symlink(target, to);
        }
        let mut original = File::open(from)?;
        let mut copy = File::create_new(to)?;
        io::copy(&mut original, &mut copy)?;
        fchown(&copy, owner.uid, owner.gid)?;
        copy.set_permissions(original.metadata()?.permissions())
    }
}

pub(crate) fn entries(dir: &Path) -> io::Result<Vec<DirEntry>> {
    fs::read_dir(dir)?.collect()
}

/// Refuses a tree that is over the limits, or has a link that leads out of it.
pub(crate) fn validate(dir: &Path, depth: usize, budget: &mut Budget) -> io::Result<()> {
    for entry in entries(dir)? {
        let metadata = entry.metadata()?;
        budget.spend(1, if metadata.is_file() { metadata.len() } else { 0 })?;
        if metadata.is_dir() && depth == DEPTH_MAX {
            return Err(Refusal::TooDeep.into());
        } else if metadata.is_dir() {
            validate(&entry.path(), depth + 1, budget)?;
        } else if metadata.is_symlink() && !stays_inside(&fs::read_link(entry.path())?, depth) {
            return Err(Refusal::LinkEscapes(entry.file_name()).into());
        }
    }
    Ok(())
}

/// Whether a link at `depth` stays in its tree. Only leading `..` are allowed: one after a name would climb from
/// wherever that name links to.
fn stays_inside(target: &Path, depth: usize) -> bool {
    let components = || target.components().filter(|component| *component != Component::CurDir);
    let climbs = components().take_while(|component| *component == Component::ParentDir).count();
    climbs <= depth && components().skip(climbs).all(|component| matches!(component, Component::Normal(_)))
}
