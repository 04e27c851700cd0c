//! Deployments.

use std::collections::BTreeMap;
use std::sync::Arc;

use drover_model::job::Nanos;
use drover_model::reason::AllocWhy;
use drover_model::version::Revision;
use drover_model::{AllocId, DeploymentId, EvalId, Index, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Time;
use crate::encoding::{blank, or_empty, string_enum};

string_enum! {
    pub enum DeploymentStatus {
        Running = "running",
        Paused = "paused",
        Successful = "successful",
        Failed = "failed",
        Cancelled = "cancelled",
    }
}

impl DeploymentStatus {
    pub fn is_active(self) -> bool {
        matches!(self, Self::Running | Self::Paused)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Deployment {
    #[serde(rename = "ID")]
    pub id: DeploymentId,
    pub namespace: Arc<str>,
    #[serde(rename = "JobID")]
    pub job_id: Arc<str>,
    pub job_version: u64,
    pub job_modify_index: Revision,
    pub job_spec_modify_index: Revision,
    pub job_create_index: Index,
    pub is_multiregion: bool,
    #[serde(deserialize_with = "or_empty")]
    pub task_groups: BTreeMap<Arc<str>, DeploymentGroup>,
    pub status: DeploymentStatus,
    pub status_description: String,
    /// How the deployment stands, in plain words.
    #[serde(default)]
    pub account: String,
    /// Whether it is paused, or waits for a promotion or for a user to set health.
    #[serde(default)]
    pub awaits_user: bool,
    /// Some of the allocations that made it fail, as they were then.
    #[serde(default, deserialize_with = "or_empty")]
    pub at_fault: Vec<AllocWhy>,
    pub reverted_job_version: Option<u64>,
    pub create_time: Timestamp,
    pub modify_time: Timestamp,
    pub create_index: Index,
    pub modify_index: Index,
}

/// The progress of one task group in a deployment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct DeploymentGroup {
    pub auto_promote: bool,
    pub auto_revert: bool,
    pub progress_deadline: Nanos,
    pub require_progress_by: Option<Time>,
    pub promoted: bool,
    #[serde(deserialize_with = "or_empty")]
    pub placed_canaries: Vec<AllocId>,
    pub desired_canaries: u32,
    pub desired_total: u32,
    pub placed_allocs: u32,
    pub healthy_allocs: u32,
    pub unhealthy_allocs: u32,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct PromoteRequest {
    #[serde(rename = "DeploymentID", skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub deployment_id: Option<String>,
    pub all: bool,
    pub groups: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct FailRequest {
    #[serde(rename = "DeploymentID", skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub deployment_id: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct PauseRequest {
    #[serde(rename = "DeploymentID", skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub deployment_id: Option<String>,
    /// False resumes the deployment.
    pub pause: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct AllocHealthRequest {
    #[serde(rename = "DeploymentID", skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub deployment_id: Option<String>,
    #[serde(rename = "HealthyAllocationIDs")]
    pub healthy_allocation_ids: Vec<AllocId>,
    #[serde(rename = "UnhealthyAllocationIDs")]
    pub unhealthy_allocation_ids: Vec<AllocId>,
}

/// The answer to a request that changes a deployment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct DeploymentReceipt {
    #[serde(rename = "EvalID")]
    pub eval_id: EvalId,
    pub eval_create_index: Index,
    pub deployment_modify_index: Option<Index>,
    pub reverted_job_version: Option<u64>,
    pub index: Index,
}
