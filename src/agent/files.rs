//! The agent's data folder, and the small files in it that are the agent's own.

use std::fs::{DirBuilder, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use tempfile::TempDir;

/// Tasks that run as other users must be able to pass through to their own folders, and see nothing on the way.
const PASSABLE: u32 = 0o711;

/// A folder that this agent alone is using.
pub(super) struct DataDir {
    path: PathBuf,
    _lock: File,
    _temporary: Option<TempDir>,
}

impl DataDir {
    /// Without a path it is a temporary folder, which goes when this is dropped.
    pub(super) fn lock(path: Option<PathBuf>) -> Result<Self> {
        let (path, temporary) = match path {
            Some(path) => (path, None),
            None => {
                let folder = tempfile::Builder::new()
                    .prefix("drover-")
                    .permissions(PermissionsExt::from_mode(PASSABLE))
                    .tempdir();
                let folder = folder.context("cannot make a temporary folder for the agent's data")?;
                (folder.path().to_owned(), Some(folder))
            }
        };
        Ok(Self { _lock: lock(&path)?, path, _temporary: temporary })
    }

    /// The folder called `name` in this one, unless the settings put it `elsewhere`.
    pub(super) fn folder(&self, name: &str, elsewhere: &Option<PathBuf>) -> PathBuf {
        elsewhere.clone().unwrap_or_else(|| self.path.join(name))
    }

    pub(super) fn authority_file(&self) -> PathBuf {
        self.path.join("ca.pem")
    }
}

/// Makes `folder` if need be, and keeps every other agent out of it until the file is dropped.
pub(super) fn lock(folder: &Path) -> Result<File> {
    let open = || {
        DirBuilder::new().recursive(true).mode(PASSABLE).create(folder)?;
        File::open(folder)
    };
    let file = open().with_context(|| format!("cannot use {} for the agent's data", folder.display()))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("another agent is using the data folder {}", folder.display()),
        locked => locked.with_context(|| format!("cannot lock {}", folder.display()))?,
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

/// Durably, and so that a crash leaves the old file or the new.
pub(super) fn write(path: &Path, mode: u32, text: &str) -> Result<()> {
    let write = || {
        let folder = path.parent().unwrap_or(path);
        let mut draft = tempfile::Builder::new().permissions(PermissionsExt::from_mode(mode)).tempfile_in(folder)?;
        draft.write_all(text.as_bytes())?;
        draft.as_file().sync_all()?;
        draft.persist(path)?;
        File::open(folder)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
