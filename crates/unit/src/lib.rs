//! Reads fleet's unit files into jobs. It does no I/O.
//!
//! `text` turns a file into options, `placement` and `metadata` turn its `[X-Fleet]` section into constraints, and
//! `job` puts the job together. `name` has the names of units, and `error` the reasons to refuse one. [`service`] is
//! what a node needs to run a plain service without systemd.

mod error;
mod job;
mod metadata;
mod name;
mod placement;
pub mod service;
#[cfg(test)]
mod tests;
mod text;

pub use error::UnitError;
pub use job::{TASK, UnitFile, in_state};
pub use name::{BadName, UnitName};
pub use text::{UNIT_BYTES_MAX, canonical_text, hash};
