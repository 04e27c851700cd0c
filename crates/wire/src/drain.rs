//! Draining a node.

use drover_model::AccessorId;
use drover_model::job::Texts;
use drover_model::reason::DrainWait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Time;
use crate::encoding::{blank, or_empty, string_enum};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct DrainRequest {
    #[serde(rename = "NodeID", skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub node_id: Option<String>,
    /// Absent cancels the drain.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drain_spec: Option<DrainSpec>,
    /// Only counts when cancelling.
    pub mark_eligible: bool,
    pub meta: Texts,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct DrainSpec {
    /// In nanoseconds. Zero is no deadline, and less than zero is at once.
    pub deadline: i64,
    pub ignore_system_jobs: bool,
    pub move_volumes: bool,
}

/// The terms of a drain that is under way.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct DrainStrategy {
    /// As in [`DrainSpec::deadline`].
    pub deadline: i64,
    pub ignore_system_jobs: bool,
    #[serde(default)]
    pub move_volumes: bool,
    #[serde(with = "crate::time::zero_if_none")]
    #[schemars(with = "Time")]
    pub force_deadline: Option<Time>,
    pub started_at: Time,
}

string_enum! {
    pub enum DrainStatus {
        Draining = "draining",
        Complete = "complete",
        Canceled = "canceled",
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct LastDrain {
    pub status: DrainStatus,
    pub started_at: Time,
    pub updated_at: Time,
    /// The token that asked for the drain.
    #[serde(rename = "AccessorID", with = "blank")]
    #[schemars(with = "String")]
    pub accessor_id: Option<AccessorId>,
    #[serde(deserialize_with = "or_empty")]
    pub meta: Texts,
}

/// How a node's drain stands, and what it waits for.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct DrainProgress {
    pub drain_strategy: Option<DrainStrategy>,
    pub last_drain: Option<LastDrain>,
    #[serde(deserialize_with = "or_empty")]
    pub waits: Vec<DrainWait>,
    /// How many more allocations the drain waits for, in namespaces that the caller may not read.
    pub hidden: usize,
    /// How many migrating disks are still only on this node, although their allocations have stopped.
    #[serde(default)]
    pub disks_not_arrived: usize,
    /// The same for claimed volumes, in a drain that moves them.
    #[serde(default)]
    pub volumes_not_arrived: usize,
}
