//! Reads and writes files in a task's directory or its group's, and follows no link out of it.

use std::ffi::OsString;
use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Component, Path, PathBuf};

use drover_fs::fd_path;
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::dir::{AllocDir, SECRETS_DIR, SHARED_DIR};
use super::open_beneath;

/// As much as a template may hold.
const BYTES_MAX: usize = 16 << 20;

/// A path that is known to be inside a task's directory or the shared one. Its methods block.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TaskFile {
    /// The task's directory or the shared one, which no task can swap for a link.
    top: PathBuf,
    below: PathBuf,
}

#[derive(Debug, thiserror::Error)]
#[error("it is outside the task's folder and the allocation's shared one")]
pub struct OutsideTaskDir;

/// The mode and owner of a file that is written. An id of `None` stays the agent's.
#[derive(Debug, Clone, Copy)]
pub struct FileAccess {
    pub mode: u32,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
}

impl FileAccess {
    /// Only the agent may read it.
    pub const AGENT_ONLY: Self = Self { mode: 0o600, uid: None, gid: None };
}

impl TaskFile {
    /// `path` is as the task or its machine sees it. Any other absolute path is taken to be in the task's directory.
    pub fn new(alloc_dir: &AllocDir, task: &str, path: &str) -> Result<Self, OutsideTaskDir> {
        let path = Path::new(path);
        let from_root = match (path.strip_prefix(&alloc_dir.root), path.strip_prefix("/").unwrap_or(path)) {
            (Ok(inside), _) => inside.to_owned(),
            (_, relative) if relative.starts_with(SHARED_DIR) && path.is_absolute() => relative.to_owned(),
            (_, relative) => Path::new(task).join(relative),
        };
        let mut components = Vec::new();
        for component in from_root.components() {
            match component {
                Component::Normal(name) => components.push(name),
                Component::ParentDir => drop(components.pop().ok_or(OutsideTaskDir)?),
                _ => {}
            }
        }
        match &components[..] {
            [top, below @ ..] if !below.is_empty() && [task, SHARED_DIR].iter().any(|allowed| top == allowed) => {
                Ok(Self { top: alloc_dir.root.join(top), below: below.iter().collect() })
            }
            _ => Err(OutsideTaskDir),
        }
    }

    /// Like [`Self::new`], but refuses an absolute path that is not the allocation's. Whoever reads `/etc/hosts` means
    /// the machine's, and must not be told that there is none.
    pub fn to_read(alloc_dir: &AllocDir, task: &str, path: &str) -> Result<Self, OutsideTaskDir> {
        let known = [&alloc_dir.root, Path::new("/alloc"), Path::new("/local"), Path::new("/secrets")];
        let is_foreign = path.starts_with('/') && !known.iter().any(|dir| Path::new(path).starts_with(dir));
        if is_foreign { Err(OutsideTaskDir) } else { Self::new(alloc_dir, task, path) }
    }

    /// A file in [`AllocDir::credentials`], which neither the task nor its templates can reach.
    pub fn in_credentials(alloc_dir: &AllocDir, task: &str, name: &str) -> Self {
        Self { top: alloc_dir.credentials(task), below: name.into() }
    }

    /// Whether it is among a task's secrets, which do not outlast a reboot.
    pub fn is_in_memory(&self) -> bool {
        self.below.starts_with(SECRETS_DIR)
    }

    fn open(&self, below: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        match open_beneath(&File::open(&self.top)?, below, flags) {
            Err(Errno::XDEV) => Err(io::Error::new(io::ErrorKind::PermissionDenied, OutsideTaskDir)),
            opened => Ok(opened?),
        }
    }

    pub fn read(&self) -> io::Result<Vec<u8>> {
        // Check its type before opening it for reading: opening a FIFO or a device could block or act.
        let pinned = File::from(self.open(&self.below, OFlags::PATH)?);
        if !pinned.metadata()?.is_file() {
            return Err(io::Error::other("it is not an ordinary file"));
        }
        let mut bytes = Vec::new();
        File::open(fd_path(&pinned))?.take(BYTES_MAX as u64 + 1).read_to_end(&mut bytes)?;
        if bytes.len() > BYTES_MAX {
            return Err(io::Error::other(format!("it is over the limit of {} MiB", BYTES_MAX >> 20)));
        }
        Ok(bytes)
    }

    /// Replaces the file in one step, and creates the directories that lead to it.
    pub fn write(&self, bytes: &[u8], access: FileAccess) -> io::Result<()> {
        let dir = self.create_parent(access)?;
        let name = self.below.file_name().unwrap_or_default();
        let temporary = OsString::from(format!(".draft-{:x}", fastrand::u64(..)));
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut file = File::from(rustix::fs::openat(&dir, &temporary, flags, Mode::RUSR | Mode::WUSR)?);
        let finish = || {
            file.write_all(bytes)?;
            fchown(&file, access.uid, access.gid)?;
            file.set_permissions(Permissions::from_mode(access.mode))?;
            drop(file);
            Ok(rustix::fs::renameat(&dir, &temporary, &dir, name)?)
        };
        let outcome = finish();
        if outcome.is_err() {
            rustix::fs::unlinkat(&dir, &temporary, AtFlags::empty()).ok();
        }
        outcome
    }

    /// Like [`Self::write`], but a file that exists keeps its inode, which is all that a bind mount of it follows.
    pub fn write_in_place(&self, bytes: &[u8], access: FileAccess) -> io::Result<()> {
        let pinned = self.open(&self.below, OFlags::PATH | OFlags::NOFOLLOW).map(File::from);
        // A file with a second name may be one that the task has linked here, and could not write itself.
        let is_plain = |file: &File| file.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.nlink() == 1);
        let Some(pinned) = pinned.ok().filter(is_plain) else { return self.write(bytes, access) };
        let path = fd_path(&pinned);
        // An agent that is not root could not open its own read-only file.
        std::fs::set_permissions(&path, Permissions::from_mode(access.mode | 0o200))?;
        let mut file = File::options().write(true).open(&path)?;
        file.write_all(bytes)?;
        file.set_len(bytes.len() as u64)?;
        fchown(&file, access.uid, access.gid)?;
        file.set_permissions(Permissions::from_mode(access.mode))
    }

    pub fn remove(&self) -> io::Result<()> {
        let dir = self.open(self.below.parent().unwrap_or(Path::new("")), OFlags::DIRECTORY)?;
        Ok(rustix::fs::unlinkat(dir, self.below.file_name().unwrap_or_default(), AtFlags::empty())?)
    }

    /// Creates and opens the directory that the file is in. Each new one gets the owner in `access`.
    pub fn create_parent(&self, access: FileAccess) -> io::Result<OwnedFd> {
        let mut path = PathBuf::new();
        let mut dir = self.open(&path, OFlags::DIRECTORY)?;
        for name in self.below.parent().into_iter().flatten() {
            let is_new = match rustix::fs::mkdirat(&dir, name, Mode::RWXU) {
                Err(Errno::EXIST) => false,
                made => made.map(|()| true)?,
            };
            path.push(name);
            dir = self.open(&path, OFlags::DIRECTORY | if is_new { OFlags::NOFOLLOW } else { OFlags::empty() })?;
            if is_new {
                fchown(&dir, access.uid, access.gid)?;
                rustix::fs::fchmod(&dir, Mode::from(0o755))?;
            }
        }
        Ok(dir)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    const PLAIN: FileAccess = FileAccess { mode: 0o640, uid: None, gid: None };

    #[test]
    fn every_spelling_of_a_path_leads_to_the_same_file() {
        let alloc_dir = AllocDir { root: "/data/a".into() };
        let file = |path| TaskFile::new(&alloc_dir, "t", path).ok().map(|file| file.top.join(file.below));
        for path in ["local/x", "./local/y/../x", "/local/x", "/data/a/t/local/x"] {
            assert_eq!(file(path), Some("/data/a/t/local/x".into()), "{path}");
        }
        for path in ["../alloc/x", "/alloc/x", "/data/a/alloc/x"] {
            assert_eq!(file(path), Some("/data/a/alloc/x".into()), "{path}");
        }
        assert_eq!(["", "..", "../other/local/x", "../../b/t/x"].map(file), [None, None, None, None]);
        assert!(TaskFile::to_read(&alloc_dir, "t", "/etc/hosts").is_err());
    }

    #[test]
    fn no_link_is_followed_out_of_the_dir() {
        let dir = tempfile::tempdir().unwrap();
        let alloc_dir = AllocDir { root: dir.path().join("a") };
        alloc_dir.create("t", None, crate::TaskUsers::One).unwrap();
        fs::write(dir.path().join("outside"), "kept").unwrap();
        symlink(dir.path(), alloc_dir.task("t").join("local/up")).unwrap();
        symlink(dir.path().join("outside"), alloc_dir.task("t").join("local/link")).unwrap();
        let file = |path| TaskFile::new(&alloc_dir, "t", path).unwrap();

        assert!(file("local/up/outside").write(b"new", PLAIN).is_err() && file("local/link").read().is_err());
        for path in ["local/link", "local/new/folders/file"] {
            file(path).write(b"new", PLAIN).unwrap();
            assert_eq!(file(path).read().unwrap(), b"new");
        }
        assert_eq!(fs::read(dir.path().join("outside")).unwrap(), b"kept");
    }
}
