//! Drains: taking the work off a node.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{AccessorId, Timestamp};

/// What an operator asks of a drain.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct DrainSpec {
    pub deadline: DrainDeadline,
    /// Whether system jobs and global units are left running.
    pub ignore_system: bool,
    /// Whether claimed volumes and sticky disks that are in the way move with their allocations.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub move_volumes: bool,
}

/// When whatever is left on the node is stopped, with or without a replacement.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum DrainDeadline {
    Never,
    Now,
    After(Duration),
}

impl DrainDeadline {
    /// From Nomad's number, in which zero is no deadline and less is at once.
    pub fn from_nanos(nanos: i64) -> Self {
        match u64::try_from(nanos) {
            Ok(0) => Self::Never,
            Ok(nanos) => Self::After(Duration::from_nanos(nanos)),
            Err(_) => Self::Now,
        }
    }

    pub fn nanos(self) -> i64 {
        match self {
            Self::Never => 0,
            Self::Now => -1,
            Self::After(wait) => i64::try_from(wait.as_nanos()).unwrap_or(i64::MAX),
        }
    }

    /// Its moment, for a drain that is asked for at `asked`.
    pub fn counted_from(self, asked: Timestamp) -> Option<Timestamp> {
        match self {
            Self::Never => None,
            Self::Now => Some(asked),
            Self::After(wait) => Some(asked + wait),
        }
    }
}

/// A node's latest drain, which may be over.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Drain {
    pub spec: DrainSpec,
    pub stage: DrainStage,
    pub started: Timestamp,
    /// When it was last asked for or, once it is over, when it ended.
    pub updated: Timestamp,
    /// The moment of its deadline.
    pub ends: Option<Timestamp>,
    /// The token that last asked for it, or called it off.
    pub accessor: Option<AccessorId>,
    pub meta: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum DrainStage {
    /// Services and units move, and batch work finishes.
    Work,
    /// Only system jobs are left, and they stop.
    System,
    Complete,
    Canceled,
}

impl Drain {
    pub fn is_under_way(&self) -> bool {
        matches!(self.stage, DrainStage::Work | DrainStage::System)
    }

    pub fn was_under_way(&self, at: Timestamp) -> bool {
        self.started <= at && (self.is_under_way() || at <= self.updated)
    }
}
