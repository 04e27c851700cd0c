//! The token that `agent -dev` and `up` leave for the same user's other commands.
//!
//! The file is named for the agent's address, so the token is never sent anywhere else.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context as _, Result};
use drover_client::escape;
use tempfile::{NamedTempFile, TempPath};

use crate::files;

fn directory() -> Option<PathBuf> {
    let named = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    Some(named.or_else(|| Some(std::env::home_dir()?.join(".local/state")))?.join("drover/tokens"))
}

pub(crate) fn read(address: &str) -> Option<String> {
    fs::read_to_string(directory()?.join(escape(address))).ok()
}

/// Writes a file that only its owner can read. It is removed when the result is dropped.
pub fn save(address: &str, token: &str) -> Result<TempPath> {
    let dir = directory().context("there is no home folder")?;
    let path = dir.join(escape(address));
    let write = || {
        files::create_private_dir(&dir)?;
        let mut file = NamedTempFile::new_in(&dir)?;
        file.write_all(token.as_bytes())?;
        file.persist(&path)?;
        TempPath::try_from_path(&path)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
