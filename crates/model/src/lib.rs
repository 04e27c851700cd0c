//! drover's types, and the pure functions on them. Nothing here does I/O or reads a clock.
//!
//! | Module | Holds |
//! |---|---|
//! | [`job`] | The job specification: its types, decoding, validation, diff, selectors and interpolation |
//! | [`version`], [`scaling`], [`launch`] | A job's versions, its scaling policies, and its periodic or dispatched children |
//! | [`alloc`] | Allocations, their resources, and what nodes report of their tasks and services |
//! | [`eval`], [`plan`], [`deployment`] | Scheduling: what asked for it, what it decided, and the rollout of a version |
//! | [`reason`] | Why work is not placed or not healthy, as `why` and `plan` show it |
//! | [`node`] | What a node says of itself, and its drain |
//! | [`volume`] | Host volumes, and the claims of groups on them |
//! | [`acl`], [`variable`], [`trust`] | Tokens and policies, encrypted variables, and the cluster's certificate authority |
//! | [`artifact`], [`input`], [`consul`], [`claims`] | What tasks take from outside: downloads, template inputs, identities for Consul and Vault |
//! | [`isolation`], [`plugin`], [`privilege`] | What a node's drivers allow a task |
//!
//! Ids, [`Timestamp`], [`Stamp`], the units [`Mhz`] and [`Mib`], and [`Format`] are at the root.
//!
//! Most types are stored in the Raft log or sent between agents, and their fields go by name. So a renamed field or
//! variant needs `#[serde(rename)]`, and a new one needs a default and a [`Format`].

pub mod acl;
pub mod alloc;
pub mod artifact;
pub mod claims;
pub mod consul;
pub mod deployment;
pub mod eval;
mod format;
mod id;
pub mod input;
pub mod isolation;
pub mod job;
pub mod launch;
pub mod node;
pub mod plan;
pub mod plugin;
pub mod prefetch;
pub mod privilege;
pub mod reason;
pub mod scaling;
mod stamp;
mod time;
pub mod trust;
mod units;
pub mod variable;
pub mod version;
pub mod volume;

pub use acl::viewer::Viewer;
pub use format::{FORMAT_ATTRIBUTE, Format};
pub use id::{
    AccessorId, AllocId, BadId, ClaimId, ClusterId, DeploymentId, EvalId, JobKey, KeyId, LockId, MoveId, NodeId,
    PolicyId, RoleId, ServerId, VolumeId,
};
pub use job::Job;
pub use node::facts::Facts;
pub use stamp::{Index, Stamp};
pub use time::Timestamp;
pub use units::{Mhz, Mib};

/// The namespace of a job that names none.
pub const DEFAULT_NAMESPACE: &str = "default";
/// The pool of a job or node that names none.
pub const DEFAULT_POOL: &str = "default";
/// The pool that holds every node.
pub const ALL_POOL: &str = "all";
