//! The agent's data directory, and the small files in it that are the agent's own.

use std::fs::{DirBuilder, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use tempfile::TempDir;

/// Tasks that run as other users must be able to pass through to their own directories, and see nothing on the way.
const TRAVERSABLE: u32 = 0o711;

/// A directory that this agent alone is using.
pub(super) struct DataDir {
    path: PathBuf,
    _lock: File,
    _temporary: Option<TempDir>,
}

impl DataDir {
    /// Without a path, makes a temporary directory that is removed when this is dropped.
    pub(super) fn lock(path: Option<PathBuf>) -> Result<Self> {
        let (path, temporary) = match path {
            Some(path) => (path, None),
            None => {
                let dir = tempfile::Builder::new()
                    .prefix("drover-")
                    .permissions(PermissionsExt::from_mode(TRAVERSABLE))
                    .tempdir();
                let dir = dir.context("cannot make a temporary folder for the agent's data")?;
                (dir.path().to_owned(), Some(dir))
            }
        };
        Ok(Self { _lock: lock(&path)?, path, _temporary: temporary })
    }

    /// The directory called `name` in this one, unless the settings put it `elsewhere`.
    pub(super) fn subdir(&self, name: &str, elsewhere: &Option<PathBuf>) -> PathBuf {
        elsewhere.clone().unwrap_or_else(|| self.path.join(name))
    }

    pub(super) fn authority_file(&self) -> PathBuf {
        self.path.join("ca.pem")
    }
}

/// Makes `directory` if need be, and keeps every other agent out of it until the file is dropped.
pub(super) fn lock(dir: &Path) -> Result<File> {
    let open = || {
        DirBuilder::new().recursive(true).mode(TRAVERSABLE).create(dir)?;
        File::open(dir)
    };
    let file = open().with_context(|| format!("cannot use {} for the agent's data", dir.display()))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("another agent is using the data folder {}", dir.display()),
        locked => locked.with_context(|| format!("cannot lock {}", dir.display()))?,
    }
    Ok(file)
}

/// A key or token, without what an editor may have put around it. `None` if there is no such file.
pub(super) fn read(path: &Path) -> Result<Option<String>> {
    let trimmed = |text: String| text.trim_start_matches('\u{feff}').trim().to_owned();
    match File::open(path).and_then(drover_hcl::read_text).map(trimmed) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        read => read.map(Some).with_context(|| format!("cannot read {}", path.display())),
    }
}

/// Writes durably, and so that a crash leaves the old file or the new.
pub(super) fn write(path: &Path, mode: u32, text: &str) -> Result<()> {
    let write = || {
        let dir = path.parent().unwrap_or(path);
        let mut temporary_file =
            tempfile::Builder::new().permissions(PermissionsExt::from_mode(mode)).tempfile_in(dir)?;
        temporary_file.write_all(text.as_bytes())?;
        temporary_file.as_file().sync_all()?;
        temporary_file.persist(path)?;
        File::open(dir)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
