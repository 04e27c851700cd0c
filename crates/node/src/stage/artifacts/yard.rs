//! The folder in which one try at an artifact does its work. No task can reach it.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;

use drover_model::Mib;

use super::tree;
use crate::driver::Setup;
use crate::folders::{YARD, keep_in_memory, unmount};

/// Beyond the files themselves, for their archive or repository, of which the task may want only a part.
const ROOM_TO_WORK: Mib = Mib(64);

/// It is removed with its last user.
pub(super) struct Yard {
    pub path: PathBuf,
    pub downloaded: AtomicU64,
    /// Its size, if it is in memory, as it is for what goes among the task's secrets.
    pub memory: Option<Mib>,
}

impl Yard {
    pub(super) fn new(setup: &Setup, is_for_secrets: bool) -> Self {
        let name = format!("{YARD}{:x}-{}", fastrand::u64(..), setup.task.name);
        let size = Mib(setup.secrets_size().0.saturating_mul(2).saturating_add(ROOM_TO_WORK.0));
        Self {
            path: setup.folders.root.join(name),
            downloaded: AtomicU64::new(0),
            memory: is_for_secrets.then_some(size),
        }
    }

    pub(super) fn make(&self) -> io::Result<()> {
        DirBuilder::new().mode(0o700).create(&self.path)?;
        self.memory.map_or(Ok(()), |size| keep_in_memory(&self.path, size))?;
        fs::create_dir(self.tree())
    }

    /// Removes those of a task that an agent left when it was killed.
    pub(super) fn sweep(root: &Path, task: &str) {
        let is_its_own = |name: &str| name.strip_prefix(YARD).and_then(|it| Some(it.split_once('-')?.1)) == Some(task);
        for entry in tree::entries(root).unwrap_or_default() {
            if entry.file_name().to_str().is_some_and(is_its_own) {
                remove(&entry.path());
            }
        }
    }

    /// What the task is to get.
    pub(super) fn tree(&self) -> PathBuf {
        self.path.join("tree")
    }

    pub(super) fn download(&self) -> PathBuf {
        self.path.join("download")
    }
}

impl Drop for Yard {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.path);
        std::thread::spawn(move || remove(&path));
    }
}

fn remove(path: &Path) {
    unmount(path);
    fs::remove_dir_all(path).ok();
}
