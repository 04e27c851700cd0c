//! The state's records as wire types. Each function makes one, with only what its viewer may see.
//!
//! There is a module for each kind of record. `stub` makes its entry in a list, and `full` the whole of it. Nothing here
//! does I/O or decides who may ask.

pub mod acl;
pub mod alloc;
pub mod deployment;
pub mod drain;
pub mod eval;
pub mod event;
pub mod job;
pub mod launch;
pub mod node;
mod resources;
pub mod scaling;
pub mod service;
pub mod usage;
pub mod volume;

/// A value's text, or an empty one, as Go writes a string that is not set.
fn text_or_empty(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}
