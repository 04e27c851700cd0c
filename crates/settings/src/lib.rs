//! An agent's settings: Nomad's files and flags, merged into one typed value.
//!
//! Every key is understood, listed in [`Settings::ignored`], or refused. None is dropped in silence.
//!
//! `load` finds the files and merges them in order, with each of `flags` as one more small file. `section` takes the
//! keys out of a block, and `value` converts them. `agent` reads the top level, and each other module one block.

mod address;
mod agent;
mod artifact;
mod audit;
mod client;
mod consul;
mod dns;
mod docker;
mod flags;
mod isolation;
mod load;
mod log_file;
mod section;
mod server;
mod telemetry;
#[cfg(test)]
mod tests;
mod ui;
mod value;
mod vault;

pub use address::{BadAddress, HttpListener, join_address};
pub use agent::{Acl, Certificate, LeaveOn, LogLevel, Settings};
pub use audit::{Audit, AuditFilter};
pub use client::{Client, Gc, HostNetwork, RawExec};
pub use consul::Consul;
pub use flags::{FLAGS, Flag, FlagKind};
pub use load::{Error, Request, load};
pub use log_file::{LogFile, Rotation};
pub use server::{Join, Retention, Server};
pub use telemetry::Telemetry;
pub use ui::Ui;
pub use value::Secret;
pub use vault::Vault;
