//! Opens paths that users name inside an allocation's directory. Tasks write there too, so any name may be a link.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use drover_protocol::call::{CallError, FileInfo};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::dir::{PRIVATE_DIR, SECRETS_DIR, SHARED_DIR, is_agents_own};
use super::open_beneath;

const LISTING_MAX: usize = 100_000;

/// Something inside an allocation's directory that may be served. It is pinned, and not yet open for reading: opening a
/// FIFO or a device could block or act.
pub struct ServedPath {
    pinned: File,
    path: String,
}

impl ServedPath {
    /// `root` is the allocation's directory, with no link in its path. It blocks, as do the other methods.
    pub fn new(root: &Path, path: &str) -> Result<Self, CallError> {
        let inside = Path::new(".").join(path.trim_start_matches('/'));
        let secret = || CallError::Forbidden(format!("{path:?} is among a task's secrets, which are not served"));
        if is_hidden(&inside) {
            return Err(secret());
        }
        let dir = File::open(root).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => CallError::NotFound("the allocation has no files: no task has started".into()),
            _ => read_error(path, &error),
        })?;
        let found = match open_beneath(&dir, &inside, OFlags::PATH) {
            Ok(pinned) => Self { pinned: pinned.into(), path: path.to_owned() },
            Err(Errno::XDEV) => {
                return Err(CallError::Forbidden(format!("{path:?} leads out of the allocation's folder")));
            }
            Err(errno) => return Err(read_error(path, &errno.into())),
        };
        // A link may lead to a secret without leaving the directory.
        let real = fs::read_link(found.handle()).map_err(|error| read_error(path, &error))?;
        if real.strip_prefix(root).map_or(true, is_hidden) {
            return Err(secret());
        }
        Ok(found)
    }

    /// A path to the very thing that was found, whatever is renamed.
    pub fn handle(&self) -> PathBuf {
        drover_fs::fd_path(&self.pinned)
    }

    pub fn stat(&self) -> Result<FileInfo, CallError> {
        let name = Path::new(&self.path).file_name().map_or("/".into(), |name| name.to_string_lossy());
        Ok(file_info(name.into(), &self.metadata()?))
    }

    pub fn list(&self) -> Result<Vec<FileInfo>, CallError> {
        let entries = fs::read_dir(self.handle()).map_err(|error| read_error(&self.path, &error))?.flatten();
        let described = entries
            .filter_map(|entry| Some(file_info(entry.file_name().to_string_lossy().into(), &entry.metadata().ok()?)));
        let mut files: Vec<_> = described.take(LISTING_MAX + 1).collect();
        if files.len() > LISTING_MAX {
            return Err(CallError::Invalid(format!(
                "{:?} holds more than the {LISTING_MAX} files that can be listed",
                self.path
            )));
        }
        files.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(files)
    }

    pub fn open(&self) -> Result<File, CallError> {
        match self.metadata()? {
            metadata if metadata.is_file() => File::open(self.handle()).map_err(|error| read_error(&self.path, &error)),
            metadata if metadata.is_dir() => Err(CallError::Invalid(format!("{:?} is a folder", self.path))),
            _ => Err(CallError::Invalid(format!("{:?} is not an ordinary file", self.path))),
        }
    }

    fn metadata(&self) -> Result<Metadata, CallError> {
        self.pinned.metadata().map_err(|error| read_error(&self.path, &error))
    }
}

fn is_hidden(path: &Path) -> bool {
    let mut parts = path.components().filter(|part| *part != Component::CurDir).map(Component::as_os_str);
    match parts.next() {
        Some(top) if is_agents_own(&top.to_string_lossy()) => true,
        Some(top) if top != SHARED_DIR => parts.next().is_some_and(|part| part == SECRETS_DIR || part == PRIVATE_DIR),
        _ => false,
    }
}

fn file_info(name: String, file: &Metadata) -> FileInfo {
    FileInfo {
        name,
        size: file.len(),
        mode: file.mode(),
        modified: file.modified().map(Into::into).unwrap_or_default(),
    }
}

/// An error in reading `path`, as its caller is told.
pub fn read_error(path: &str, error: &io::Error) -> CallError {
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
            assert!(matches!(ServedPath::new(&root, path), Err(CallError::Forbidden(_))), "{path}");
        }
        for path in ["/t/local/note", "t/inner", "alloc/secrets/shared"] {
            assert_eq!(ServedPath::new(&root, path).unwrap().stat().unwrap().size, 1, "{path}");
        }
    }
}
