//! Files in a task's folder or its group's. Tasks write there too, so any name may be a link, and none is followed out.

use std::ffi::OsString;
use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::{Component, Path, PathBuf};

use drover_template::BYTES_MAX;
use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::folders::{Folders, SHARED};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Place {
    /// The task's folder or the shared one, which no task can swap for a link.
    top: PathBuf,
    below: PathBuf,
}

#[derive(Debug, thiserror::Error)]
#[error("it is outside the task's folder and the allocation's shared one")]
pub(crate) struct Outside;

#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub mode: u32,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
}

impl Place {
    /// `path` is as the task or its machine sees it. Any other absolute path is taken to be in the task's folder.
    pub(crate) fn new(folders: &Folders, task: &str, path: &str) -> Result<Self, Outside> {
        let (path, own) = (Path::new(path), Path::new(task));
        let from_root = match (path.strip_prefix(&folders.root), path.strip_prefix("/").unwrap_or(path)) {
            (Ok(inside), _) => inside.to_owned(),
            (_, relative) if relative.starts_with(SHARED) && path.is_absolute() => relative.to_owned(),
            (_, relative) => own.join(relative),
        };
        let mut steps = Vec::new();
        for step in from_root.components() {
            match step {
                Component::Normal(name) => steps.push(name),
                Component::ParentDir => drop(steps.pop().ok_or(Outside)?),
                _ => {}
            }
        }
        match &steps[..] {
            [top, below @ ..] if (*top == task || *top == SHARED) && !below.is_empty() => {
                Ok(Self { top: folders.root.join(top), below: below.iter().collect() })
            }
            _ => Err(Outside),
        }
    }

    /// Whoever reads `/etc/hosts` means the machine's, and is refused rather than told that there is none.
    pub(crate) fn to_read(folders: &Folders, task: &str, path: &str) -> Result<Self, Outside> {
        let known = [&folders.root, Path::new("/alloc"), Path::new("/local"), Path::new("/secrets")];
        let is_foreign = path.starts_with('/') && !known.iter().any(|folder| Path::new(path).starts_with(folder));
        if is_foreign { Err(Outside) } else { Self::new(folders, task, path) }
    }

    /// A file that neither the task nor its templates can reach.
    pub(super) fn in_safe(folders: &Folders, task: &str, name: &str) -> Self {
        Self { top: folders.safe(task), below: name.into() }
    }

    /// Whether it is among a task's secrets, which do not outlast a reboot.
    pub(super) fn is_in_memory(&self) -> bool {
        self.below.starts_with(crate::folders::HIDDEN[0])
    }

    fn open(&self, below: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        /// The kernel gives up on a link with `..` if anything on the machine is renamed meanwhile.
        const TRIES_MAX: usize = 16;

        let (top, rules) = (File::open(&self.top)?, ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS);
        let open =
            || rustix::fs::openat2(&top, Path::new(".").join(below), flags | OFlags::CLOEXEC, Mode::empty(), rules);
        match std::iter::repeat_with(open).take(TRIES_MAX).find(|opened| !matches!(opened, Err(Errno::AGAIN))) {
            Some(Err(Errno::XDEV)) => Err(io::Error::new(io::ErrorKind::PermissionDenied, Outside)),
            opened => Ok(opened.unwrap_or(Err(Errno::AGAIN))?),
        }
    }

    pub(crate) fn read(&self) -> io::Result<Vec<u8>> {
        // It is looked at before it is opened, since opening a FIFO or a device could block or act.
        let pinned = File::from(self.open(&self.below, OFlags::PATH)?);
        if !pinned.metadata()?.is_file() {
            return Err(io::Error::other("it is not an ordinary file"));
        }
        let mut bytes = Vec::new();
        File::open(format!("/proc/self/fd/{}", pinned.as_raw_fd()))?
            .take(BYTES_MAX as u64 + 1)
            .read_to_end(&mut bytes)?;
        if bytes.len() > BYTES_MAX {
            return Err(io::Error::other(format!("it is over the limit of {} MiB", BYTES_MAX >> 20)));
        }
        Ok(bytes)
    }

    /// Replaces the file in one step, and makes the folders that lead to it.
    pub(crate) fn write(&self, bytes: &[u8], access: Access) -> io::Result<()> {
        let (folder, name) = (self.make_folder(access)?, self.below.file_name().unwrap_or_default());
        let draft = OsString::from(format!(".draft-{:x}", fastrand::u64(..)));
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut file = File::from(rustix::fs::openat(&folder, &draft, flags, Mode::RUSR | Mode::WUSR)?);
        let finish = || {
            file.write_all(bytes)?;
            fchown(&file, access.uid, access.gid)?;
            file.set_permissions(Permissions::from_mode(access.mode))?;
            drop(file);
            Ok(rustix::fs::renameat(&folder, &draft, &folder, name)?)
        };
        finish().inspect_err(|_| rustix::fs::unlinkat(&folder, &draft, AtFlags::empty()).unwrap_or_default())
    }

    pub(crate) fn remove(&self) -> io::Result<()> {
        let folder = self.open(self.below.parent().unwrap_or(Path::new("")), OFlags::DIRECTORY)?;
        Ok(rustix::fs::unlinkat(folder, self.below.file_name().unwrap_or_default(), AtFlags::empty())?)
    }

    /// Opens the folder that the file is in.
    pub(super) fn make_folder(&self, access: Access) -> io::Result<OwnedFd> {
        let (mut path, mut folder) = (PathBuf::new(), self.open(Path::new(""), OFlags::DIRECTORY)?);
        for name in self.below.parent().into_iter().flatten() {
            let is_new = match rustix::fs::mkdirat(&folder, name, Mode::RWXU) {
                Err(Errno::EXIST) => false,
                made => made.map(|()| true)?,
            };
            path.push(name);
            folder = self.open(&path, OFlags::DIRECTORY | if is_new { OFlags::NOFOLLOW } else { OFlags::empty() })?;
            if is_new {
                fchown(&folder, access.uid, access.gid)?;
                rustix::fs::fchmod(&folder, Mode::from(0o755))?;
            }
        }
        Ok(folder)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    const PLAIN: Access = Access { mode: 0o640, uid: None, gid: None };

    #[test]
    fn every_spelling_of_a_path_leads_to_the_same_file() {
        let folders = Folders { root: "/data/a".into() };
        let place = |path| Place::new(&folders, "t", path).ok().map(|place| place.top.join(place.below));
        for path in ["local/x", "./local/y/../x", "/local/x", "/data/a/t/local/x"] {
            assert_eq!(place(path), Some("/data/a/t/local/x".into()), "{path}");
        }
        for path in ["../alloc/x", "/alloc/x", "/data/a/alloc/x"] {
            assert_eq!(place(path), Some("/data/a/alloc/x".into()), "{path}");
        }
        assert_eq!(["", "..", "../other/local/x", "../../b/t/x"].map(place), [None, None, None, None]);
        assert!(Place::to_read(&folders, "t", "/etc/hosts").is_err());
    }

    #[test]
    fn no_link_is_followed_out_of_the_folder() {
        let dir = tempfile::tempdir().unwrap();
        let folders = Folders { root: dir.path().join("a") };
        folders.make("t", None, crate::folders::Users::One).unwrap();
        fs::write(dir.path().join("outside"), "kept").unwrap();
        symlink(dir.path(), folders.task("t").join("local/up")).unwrap();
        symlink(dir.path().join("outside"), folders.task("t").join("local/link")).unwrap();
        let place = |path| Place::new(&folders, "t", path).unwrap();

        assert!(place("local/up/outside").write(b"new", PLAIN).is_err() && place("local/link").read().is_err());
        for path in ["local/link", "local/new/folders/file"] {
            place(path).write(b"new", PLAIN).unwrap();
            assert_eq!(place(path).read().unwrap(), b"new");
        }
        assert_eq!(fs::read(dir.path().join("outside")).unwrap(), b"kept");
    }
}
