//! Drains: migrating the allocations off a node.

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
    /// Reads Nomad's `Deadline`, in which zero means no deadline and a negative number means at once.
    pub fn from_nanos(nanos: i64) -> Self {
        match u64::try_from(nanos) {
            Ok(0) => Self::Never,
            Ok(nanos) => Self::After(Duration::from_nanos(nanos)),
            Err(_) => Self::Now,
        }
    }

    /// The inverse of [`Self::from_nanos`].
    pub fn nanos(self) -> i64 {
        match self {
            Self::Never => 0,
            Self::Now => -1,
            Self::After(wait) => i64::try_from(wait.as_nanos()).unwrap_or(i64::MAX),
        }
    }

    /// When the deadline falls, for a drain that was requested at `requested`.
    pub fn counted_from(self, requested: Timestamp) -> Option<Timestamp> {
        match self {
            Self::Never => None,
            Self::Now => Some(requested),
            Self::After(wait) => Some(requested + wait),
        }
    }
}

/// A node's latest drain, which may be over.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Drain {
    pub spec: DrainSpec,
    pub stage: DrainStage,
    pub started: Timestamp,
    /// When the drain was last requested or, once it is over, when it ended.
    pub updated: Timestamp,
    /// When its deadline falls: Nomad's `ForceDeadline`.
    #[serde(rename = "ends")]
    pub force_deadline: Option<Timestamp>,
    /// The token that last requested or canceled it.
    pub accessor: Option<AccessorId>,
    pub meta: BTreeMap<String, String>,
}

/// How far a drain has got.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum DrainStage {
    /// Services and units migrate, and batch work is left to finish.
    Work,
    /// Only system jobs are left, and they stop.
    System,
    Complete,
    Canceled,
}

impl Drain {
    pub fn is_active(&self) -> bool {
        matches!(self.stage, DrainStage::Work | DrainStage::System)
    }

    /// Whether the drain was in progress at `at`.
    pub fn was_active(&self, at: Timestamp) -> bool {
        let had_ended = !self.is_active() && at > self.updated;
        self.started <= at && !had_ended
    }
}
