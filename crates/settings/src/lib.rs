//! An agent's settings: Nomad's files and flags, merged into one typed value.
//!
//! Every key is understood, listed in [`Settings::ignored`], or refused. None is dropped in silence.

mod address;
mod agent;
mod client;
mod discovery;
mod docker;
mod flags;
mod isolation;
mod load;
mod observing;
mod section;
mod server;
#[cfg(test)]
mod tests;
mod ui;
mod value;
mod vault;

pub use address::{HttpListener, join_address};
pub use agent::{Acl, Certificate, LeaveOn, LogLevel, Settings};
pub use client::{Client, Gc, HostNetwork, RawExec};
pub use discovery::Consul;
pub use flags::{FLAGS, Flag, FlagKind};
pub use load::{Error, Request, load};
pub use observing::{Audit, AuditFilter, LogFile, Rotation, Telemetry};
pub use server::{Join, Retention, Server};
pub use ui::Ui;
pub use value::Secret;
pub use vault::Vault;
