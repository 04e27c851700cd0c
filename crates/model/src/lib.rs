//! Jobs, nodes, allocations and reasons: drover's types, with no I/O.

pub mod acl;
pub mod alloc;
pub mod artifact;
pub mod consul;
pub mod deployment;
pub mod drain;
pub mod eval;
pub mod event;
mod facts;
mod format;
mod id;
pub mod input;
pub mod isolation;
pub mod job;
pub mod launch;
pub mod node;
pub mod parking;
pub mod plan;
pub mod plugin;
pub mod privilege;
pub mod progress;
pub mod reason;
pub mod scaling;
pub mod service;
mod stamp;
mod time;
pub mod trust;
mod units;
pub mod variable;
pub mod version;
mod viewer;
pub mod volume;

pub use facts::Facts;
pub use format::{FORMAT_ATTRIBUTE, Format};
pub use id::{
    AccessorId, AllocId, BadId, ClaimId, ClusterId, DeploymentId, EvalId, JobKey, KeyId, LockId, MoveId, NodeId,
    PolicyId, RoleId, ServerId, VolumeId,
};
pub use job::Job;
pub use stamp::{Index, Stamp};
pub use time::Timestamp;
pub use units::{Mhz, Mib};
pub use viewer::Viewer;

/// The namespace of a job that names none.
pub const DEFAULT_NAMESPACE: &str = "default";
/// The pool of a job or node that names none.
pub const DEFAULT_POOL: &str = "default";
/// The pool that holds every node.
pub const ALL_POOL: &str = "all";
