//! Reads fleet's unit files into jobs. It does no I/O.
//!
//! `text` turns a file into options, `placement` and `metadata` turn its `[X-Fleet]` section into constraints, and
//! `job` puts the job together. [`service`] is what a node needs to run a plain service without systemd.

mod job;
mod metadata;
mod name;
mod placement;
pub mod service;
#[cfg(test)]
mod tests;
mod text;

use std::fmt;

pub use job::{TASK, UnitFile, in_state};
pub use name::{BadName, UnitName};
pub use text::{UNIT_BYTES_MAX, canonical_text, hash};

/// Why a unit is refused.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub struct UnitError {
    /// `None` if no one line is at fault.
    pub line: Option<u32>,
    pub message: String,
}

impl UnitError {
    fn at(line: u32, message: impl fmt::Display) -> Self {
        Self { line: Some(line), message: message.to_string() }
    }

    fn overall(message: impl fmt::Display) -> Self {
        Self { line: None, message: message.to_string() }
    }
}

impl fmt::Display for UnitError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.line.iter().try_for_each(|line| write!(f, "line {line}: "))?;
        f.write_str(&self.message)
    }
}
