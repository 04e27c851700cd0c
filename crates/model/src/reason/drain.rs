//! Explains what a node drain is waiting for.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Unplaced;
use crate::{AllocId, JobKey};

/// An allocation that is still on a draining node.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DrainWait {
    pub alloc: AllocId,
    pub job: JobKey,
    /// As in `web.api[2]`.
    pub name: String,
    #[serde(rename = "departure")]
    pub blocker: DrainBlocker,
    /// Why no other node takes the allocation. This is set only for the first one of each group.
    pub unplaced: Option<Unplaced>,
}

/// Why an allocation has not left a draining node yet.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DrainBlocker {
    Stopping,
    /// Batch work may run until the deadline.
    Finishing,
    /// A system job stops only after the node's other allocations.
    Last,
    NowhereToGo,
    /// The `migrate` limit is used up, by this other allocation that is not healthy yet, or by a missing one.
    InTurn(Option<AllocId>),
    /// The allocation runs until this replacement is healthy.
    Overlaps(AllocId),
    /// The node is down, and the group's `disconnect` block keeps the allocation.
    #[serde(rename = "OutOfTouch")]
    Disconnected,
    SchedulerPaused,
    /// The allocation's volume is being copied to another node.
    VolumeMoving,
    /// The allocation has stopped, and its sticky disk has yet to reach its replacement.
    DiskMoving,
    /// The replacement's node has yet to get its images.
    AwaitsImages,
}

/// The text follows "It", or an allocation's name.
impl fmt::Display for DrainBlocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stopping => f.write_str("is stopping"),
            Self::Finishing => f.write_str("is left to finish"),
            Self::Last => f.write_str("stops once the node's other work has gone"),
            Self::NowhereToGo => f.write_str("keeps running, since no other node can take it"),
            Self::InTurn(Some(other)) => write!(f, "waits for its turn, until {} is healthy", other.short()),
            Self::InTurn(None) => f.write_str("waits for its turn under the limits of `migrate`"),
            Self::Overlaps(next) => write!(f, "keeps running until its replacement, {}, is healthy", next.short()),
            Self::Disconnected => f.write_str("may be running still, until `drover alloc stop` gives it up"),
            Self::VolumeMoving => f.write_str("waits for its volume to be copied to another node"),
            Self::DiskMoving => f.write_str("has stopped, and its disk has yet to reach its replacement"),
            Self::AwaitsImages => f.write_str("keeps running until another node has its images"),
            Self::SchedulerPaused => f.write_str("stays, since the scheduler is paused"),
        }
    }
}

impl fmt::Display for DrainWait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}) {}.", self.name, self.alloc.short(), self.blocker)
    }
}
