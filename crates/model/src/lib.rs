//! Jobs, nodes, allocations and reasons: drover's types, with no I/O.

mod id;
mod time;
mod units;

pub use id::{AccessorId, AllocId, BadId, ClusterId, EvalId, JobKey, NodeId, ServerId};
pub use time::Timestamp;
pub use units::{Mhz, Mib};

/// The namespace of a job that names none.
pub const DEFAULT_NAMESPACE: &str = "default";
/// The pool of a job or node that names none.
pub const DEFAULT_POOL: &str = "default";
/// The pool that holds every node.
pub const ALL_POOL: &str = "all";
