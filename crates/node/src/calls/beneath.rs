//! Opens paths that users name inside an allocation's folder. Tasks write there too, so any name may be a link.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use drover_protocol::call::{CallError, FileInfo};
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::folders::{HIDDEN, SAFE, SHARED, YARD};

const LISTING_MAX: usize = 100_000;
/// The kernel gives up on a path with `..` if anything on the machine is renamed meanwhile.
const TRIES_MAX: usize = 16;

/// Something inside an allocation's folder that may be served. It is pinned, and not yet open for reading: opening a
/// FIFO or a device could block or act.
pub(super) struct Found {
    pinned: File,
    path: String,
}

impl Found {
    pub(super) fn new(root: &Path, path: &str) -> Result<Self, CallError> {
        let inside = Path::new(".").join(path.trim_start_matches('/'));
        let secret = || CallError::Forbidden(format!("{path:?} is among a task's secrets, which are not served"));
        if is_hidden(&inside) {
            return Err(secret());
        }
        let folder = File::open(root).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => CallError::NotFound("the allocation has no files: no task has started".into()),
            _ => failed(path, &error),
        })?;
        let rules = ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS;
        let open = || rustix::fs::openat2(&folder, &inside, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), rules);
        let opened = std::iter::repeat_with(open).take(TRIES_MAX).find(|opened| !matches!(opened, Err(Errno::AGAIN)));
        let found = match opened.unwrap_or(Err(Errno::AGAIN)) {
            Ok(pinned) => Self { pinned: pinned.into(), path: path.to_owned() },
            Err(Errno::XDEV) => {
                return Err(CallError::Forbidden(format!("{path:?} leads out of the allocation's folder")));
            }
            Err(errno) => return Err(failed(path, &errno.into())),
        };
        let real = fs::read_link(found.handle()).map_err(|error| failed(path, &error))?;
        if real.strip_prefix(root).map_or(true, is_hidden) {
            return Err(secret());
        }
        Ok(found)
    }

    /// A path to the very thing that was found, whatever is renamed.
    pub(super) fn handle(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.pinned.as_raw_fd()).into()
    }

    pub(super) fn stat(&self) -> Result<FileInfo, CallError> {
        let name = Path::new(&self.path).file_name().map_or("/".into(), |name| name.to_string_lossy());
        Ok(info(name.into(), &self.metadata()?))
    }

    pub(super) fn list(&self) -> Result<Vec<FileInfo>, CallError> {
        let entries = fs::read_dir(self.handle()).map_err(|error| failed(&self.path, &error))?.flatten();
        let described =
            entries.filter_map(|entry| Some(info(entry.file_name().to_string_lossy().into(), &entry.metadata().ok()?)));
        let mut files: Vec<_> = described.take(LISTING_MAX + 1).collect();
        if files.len() > LISTING_MAX {
            return Err(CallError::Invalid(format!(
                "{:?} holds more than the {LISTING_MAX} files that can be listed",
                self.path
            )));
        }
        files.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(files)
    }

    pub(super) fn open(&self) -> Result<File, CallError> {
        match self.metadata()? {
            found if found.is_file() => File::open(self.handle()).map_err(|error| failed(&self.path, &error)),
            found if found.is_dir() => Err(CallError::Invalid(format!("{:?} is a folder", self.path))),
            _ => Err(CallError::Invalid(format!("{:?} is not an ordinary file", self.path))),
        }
    }

    fn metadata(&self) -> Result<Metadata, CallError> {
        self.pinned.metadata().map_err(|error| failed(&self.path, &error))
    }
}

fn is_hidden(path: &Path) -> bool {
    let mut parts = path.components().filter(|part| *part != Component::CurDir).map(Component::as_os_str);
    match parts.next() {
        Some(top) if [YARD, SAFE].iter().any(|start| top.as_encoded_bytes().starts_with(start.as_bytes())) => true,
        Some(top) if top != SHARED => parts.next().is_some_and(|part| HIDDEN.iter().any(|name| part == *name)),
        _ => false,
    }
}

fn info(name: String, file: &Metadata) -> FileInfo {
    FileInfo {
        name,
        size: file.len(),
        mode: file.mode(),
        modified: file.modified().map(Into::into).unwrap_or_default(),
    }
}

pub(super) fn failed(path: &str, error: &io::Error) -> CallError {
    match error.kind() {
        io::ErrorKind::NotFound => CallError::NotFound(format!("{path:?}: no such file or directory")),
        io::ErrorKind::NotADirectory | io::ErrorKind::InvalidInput => CallError::Invalid(format!("{path:?}: {error}")),
        _ => CallError::Failed(format!("cannot read {path:?}: {error}")),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn no_path_or_link_leads_outside_or_to_secrets() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path().canonicalize().unwrap().join("root");
        for file in ["../outside", "t/secrets/token", "t/local/note", "alloc/secrets/shared"] {
            fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
            fs::write(root.join(file), "x").unwrap();
        }
        symlink(dir.path().join("outside"), root.join("t/absolute")).unwrap();
        symlink("../../outside", root.join("t/relative")).unwrap();
        symlink("../secrets", root.join("t/local/keys")).unwrap();
        symlink("local/note", root.join("t/inner")).unwrap();
        let outside = ["../outside", "/t/../../outside", "t/absolute", "t/relative"];
        let secret = ["t/secrets", "t/secrets/absent", "t/local/../secrets/token", "t/local/keys/token"];
        for path in outside.into_iter().chain(secret) {
            assert!(matches!(Found::new(&root, path), Err(CallError::Forbidden(_))), "{path}");
        }
        for path in ["/t/local/note", "t/inner", "alloc/secrets/shared"] {
            assert_eq!(Found::new(&root, path).unwrap().stat().unwrap().size, 1, "{path}");
        }
    }
}
