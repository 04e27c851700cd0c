//! Evaluations, and the allocations that could not be placed.

use std::collections::BTreeMap;
use std::sync::Arc;

use drover_model::eval::{EvalStatus, Trigger};
use drover_model::job::JobKind;
use drover_model::reason::Unplaced;
use drover_model::{DeploymentId, EvalId, Index, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::encoding::{blank, or_empty};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Evaluation {
    #[serde(rename = "ID")]
    pub id: EvalId,
    pub namespace: Arc<str>,
    #[serde(rename = "JobID")]
    pub job_id: Arc<str>,
    /// Empty once the job is purged.
    #[serde(rename = "Type", with = "blank")]
    #[schemars(with = "String")]
    pub kind: Option<JobKind>,
    pub priority: u32,
    pub triggered_by: Trigger,
    pub status: EvalStatus,
    #[serde(default)]
    pub status_description: String,
    #[serde(default, with = "blank")]
    #[schemars(with = "String")]
    pub blocked_eval: Option<EvalId>,
    #[serde(rename = "DeploymentID", default, with = "blank")]
    #[schemars(with = "String")]
    pub deployment_id: Option<DeploymentId>,
    #[serde(default, deserialize_with = "or_empty")]
    pub queued_allocations: BTreeMap<Arc<str>, u32>,
    #[serde(flatten)]
    pub failures: PlacementFailures,
    /// Only with [`EvalQuery::related`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub related_evals: Option<Vec<Evaluation>>,
    pub create_time: Timestamp,
    pub modify_time: Timestamp,
    pub create_index: Index,
    pub modify_index: Index,
}

/// The allocations that have no node, both as Nomad's metrics and as drover's reasons.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct PlacementFailures {
    /// By task group.
    #[serde(rename = "FailedTGAllocs", with = "crate::encoding::null_if_empty")]
    #[schemars(with = "Option<BTreeMap<String, AllocMetrics>>")]
    pub failed_tg_allocs: BTreeMap<Arc<str>, AllocMetrics>,
    #[serde(default, deserialize_with = "or_empty")]
    pub unplaced: Vec<Unplaced>,
}

/// How many nodes were ruled out for an allocation, and by what.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct AllocMetrics {
    pub nodes_evaluated: u32,
    pub nodes_filtered: u32,
    pub nodes_exhausted: u32,
    #[serde(deserialize_with = "or_empty")]
    pub constraint_filtered: BTreeMap<String, u32>,
    #[serde(deserialize_with = "or_empty")]
    pub dimension_exhausted: BTreeMap<String, u32>,
    pub coalesced_failures: u32,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct EvalListQuery {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
    /// A status that only Nomad has matches nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct EvalQuery {
    /// Include the blocked evaluation that this one led to, or those that led to it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub related: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct EvalCount {
    pub count: usize,
}
