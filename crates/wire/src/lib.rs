//! The requests and answers of drover's HTTP API: Nomad's `/v1`, drover's additions to it, and fleet's API.
//!
//! The server writes these types, clients read them, and the OpenAPI description is derived from them. A type that
//! ends in `Request` is a request's body, and one that ends in `Query` is its parameters. A `Stub` is a record's entry
//! in a list, and a `Receipt` answers a write.
//!
//! | Subject | Modules |
//! |---|---|
//! | Jobs | [`job`], [`submit`], [`launch`], [`scaling`], [`eval`], [`deployment`] |
//! | Allocations | [`alloc`], [`resources`], [`fs`], [`exec`], [`service`], [`usage`] |
//! | Nodes | [`node`], [`drain`], [`volume`] |
//! | Access | [`acl`], [`variable`] |
//! | The cluster | [`agent`], [`operator`], [`event`], [`search`] |
//! | fleet | [`fleet`] |
//! | How the server reads a request | [`decode`] |
//! | What Nomad has and drover has not | [`unsupported`] |
//!
//! An answer can also be read from an adjacent release, and from Nomad as far as its values are ones that drover has:
//! unknown fields are ignored, `null` is an empty list or map, and drover's own additions may be absent. Any other
//! field is required, so that a renamed one is an error and not a silent zero. `encoding` and `time` hold Go's
//! conventions for JSON.

pub mod acl;
pub mod agent;
pub mod alloc;
mod common;
pub mod decode;
pub mod deployment;
pub mod drain;
mod encoding;
pub mod eval;
pub mod event;
pub mod exec;
pub mod fleet;
pub mod fs;
pub mod job;
pub mod launch;
pub mod node;
pub mod operator;
pub mod resources;
pub mod scaling;
pub mod search;
pub mod service;
pub mod submit;
mod time;
pub mod unsupported;
pub mod usage;
pub mod variable;
pub mod volume;

pub use common::{CasQuery, DryRunQuery, EmptyObject, IndexReceipt};
pub use encoding::Base64;
pub use time::{BadTime, GoDuration, Time};

#[cfg(test)]
mod tests;
