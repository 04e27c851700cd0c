//! The token that `agent -dev` and `up` leave for the same user's other commands.
//!
//! The file is named for the agent's address, so the token is never sent anywhere else.

use std::fs::{self, DirBuilder};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use tempfile::{NamedTempFile, TempPath};

fn folder() -> Option<PathBuf> {
    let named = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    Some(named.or_else(|| Some(std::env::home_dir()?.join(".local/state")))?.join("drover/tokens"))
}

pub fn read(address: &str) -> Option<String> {
    fs::read_to_string(folder()?.join(super::escaped(&address))).ok()
}

/// The file, which only its owner can read, is removed when the result is dropped.
pub fn save(address: &str, token: &str) -> Result<TempPath> {
    let folder = folder().context("there is no home folder")?;
    let path = folder.join(super::escaped(&address));
    let write = || {
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let mut file = NamedTempFile::new_in(&folder)?;
        file.write_all(token.as_bytes())?;
        file.persist(&path)?;
        TempPath::try_from_path(&path)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
