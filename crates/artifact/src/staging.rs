//! The directory in which one attempt at an artifact does its work.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use drover_model::Mib;

/// Beyond the files themselves, for their archive or repository, of which the task may want only a part.
const TMPFS_SLACK: Mib = Mib(64);

/// A directory for one call of [`fetch`](crate::fetch). It is removed when this is dropped.
pub struct Staging {
    path: PathBuf,
    pub(crate) downloaded_bytes: AtomicU64,
    tmpfs_size: Option<Mib>,
}

impl Staging {
    /// `path` must not exist, and must be out of every task's reach.
    ///
    /// `secrets_size` is that of the task's `secrets/`, if the artifact goes there. It is then staged in memory too.
    pub fn new(path: PathBuf, secrets_size: Option<Mib>) -> Self {
        let tmpfs_size = secrets_size.map(|size| Mib(size.0.saturating_mul(2).saturating_add(TMPFS_SLACK.0)));
        Self { path, downloaded_bytes: AtomicU64::new(0), tmpfs_size }
    }

    /// How much has come over HTTP or from S3 so far.
    pub fn downloaded_bytes(&self) -> u64 {
        self.downloaded_bytes.load(Ordering::Relaxed)
    }

    pub(crate) fn create(&self) -> io::Result<()> {
        DirBuilder::new().mode(0o700).create(&self.path)?;
        if let Some(size) = self.tmpfs_size {
            drover_fs::mount_tmpfs(&self.path, size)?;
        }
        fs::create_dir(self.tree())
    }

    pub(crate) fn is_for_secrets(&self) -> bool {
        self.tmpfs_size.is_some()
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// The files that the task is to get.
    pub(crate) fn tree(&self) -> PathBuf {
        self.path.join("tree")
    }

    /// A single download, before it is unpacked into [`Self::tree`].
    pub(crate) fn download(&self) -> PathBuf {
        self.path.join("download")
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.path);
        // A large tree takes long to remove, and this may run on one of the runtime's threads.
        std::thread::spawn(move || {
            drover_fs::unmount(&path);
            fs::remove_dir_all(path).ok();
        });
    }
}
