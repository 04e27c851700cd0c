//! What autoscalers read and send: policies, counts and events.

use std::collections::BTreeMap;

use drover_model::job::{ScalingKind, Settings};
use drover_model::version::Revision;
use drover_model::{EvalId, Index, PolicyId, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::encoding::{blank, or_empty};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ScalingPolicyQuery {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
    /// A prefix of the policy's type.
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
}

/// A scaling policy's entry in a list.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct ScalingPolicyStub {
    #[serde(rename = "ID")]
    pub id: PolicyId,
    /// Also false while the job is stopped.
    pub enabled: bool,
    #[serde(rename = "Type")]
    pub kind: ScalingKind,
    pub target: ScalingTarget,
    pub create_index: Index,
    pub modify_index: Index,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct ScalingTarget {
    pub namespace: String,
    pub job: String,
    pub group: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct ScalingPolicy {
    #[serde(flatten)]
    pub stub: ScalingPolicyStub,
    pub namespace: String,
    pub min: Option<u32>,
    pub max: Option<u32>,
    #[serde(deserialize_with = "or_empty")]
    pub policy: Settings,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct ScaleStatus {
    #[serde(rename = "JobID")]
    pub job_id: String,
    pub namespace: String,
    pub job_create_index: Index,
    pub job_modify_index: Revision,
    pub job_stopped: bool,
    #[serde(deserialize_with = "or_empty")]
    pub task_groups: BTreeMap<String, GroupScaleStatus>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct GroupScaleStatus {
    pub desired: u32,
    pub placed: u32,
    pub running: u32,
    pub healthy: u32,
    pub unhealthy: u32,
    #[serde(with = "crate::encoding::null_if_empty")]
    #[schemars(with = "Option<Vec<ScalingEvent>>")]
    pub events: Vec<ScalingEvent>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct ScalingEvent {
    pub count: Option<u32>,
    pub previous_count: u32,
    pub message: String,
    pub error: bool,
    #[serde(deserialize_with = "or_empty")]
    pub meta: Settings,
    #[serde(rename = "EvalID")]
    pub eval_id: Option<EvalId>,
    pub time: Timestamp,
    pub create_index: Index,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct ScaleRequest {
    pub target: ScaleTarget,
    /// Without a count, the request only records an event.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<u32>,
    #[serde(default)]
    pub message: String,
    #[serde(default)]
    pub error: ScaleError,
    #[serde(default)]
    pub meta: Settings,
    #[serde(default)]
    pub enforce_index: bool,
    #[serde(default)]
    pub job_modify_index: Index,
    /// Has no effect: it overrides Sentinel, which drover does not have.
    #[serde(default)]
    pub policy_override: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct ScaleTarget {
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub namespace: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub job: Option<String>,
    pub group: String,
}

/// Whether a scaling event reports a failure. Nomad's manual has a message here, and its clients send a flag.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "`Error` must be true, false or a text")]
pub enum ScaleError {
    Flag(bool),
    Message(String),
}

impl Default for ScaleError {
    fn default() -> Self {
        Self::Flag(false)
    }
}
