//! Allocations, their tasks, and the requests that act on them.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use drover_model::alloc::progress::{AllocStatus, TaskPhase};
use drover_model::job::{JobKind, Nanos};
use drover_model::{AllocId, DeploymentId, EvalId, Index, NodeId, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Time;
use crate::encoding::{blank, or_empty, string_enum};
use crate::eval::AllocMetrics;
use crate::job::Job;
use crate::resources::{AllocatedResources, FlatResources};

string_enum! {
    pub enum DesiredStatus {
        Run = "run",
        Stop = "stop",
        /// Stop, because the allocation was preempted.
        Evict = "evict",
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct AllocListQuery {
    /// Include `AllocatedResources`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub resources: bool,
    /// Include `TaskStates`. True if absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task_states: Option<bool>,
}

/// An allocation's entry in a list.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct AllocStub {
    #[serde(rename = "ID")]
    pub id: AllocId,
    pub name: String,
    pub namespace: Arc<str>,
    #[serde(rename = "JobID")]
    pub job_id: Arc<str>,
    pub job_type: Option<JobKind>,
    pub job_version: Option<u64>,
    pub task_group: Arc<str>,
    #[serde(rename = "EvalID", with = "blank")]
    #[schemars(with = "String")]
    pub eval_id: Option<EvalId>,
    #[serde(rename = "NodeID")]
    pub node_id: NodeId,
    pub node_name: String,
    pub desired_status: DesiredStatus,
    #[serde(default)]
    pub desired_description: String,
    pub desired_transition: DesiredTransition,
    pub client_status: AllocStatus,
    #[serde(default)]
    pub client_description: String,
    /// What keeps the node from starting the allocation, if anything does.
    #[serde(default)]
    pub hold: String,
    /// Null if the request left them out.
    pub task_states: Option<BTreeMap<Arc<str>, TaskState>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allocated_resources: Option<AllocatedResources>,
    #[serde(default, with = "blank")]
    #[schemars(with = "String")]
    pub next_allocation: Option<AllocId>,
    #[serde(default, with = "blank")]
    #[schemars(with = "String")]
    pub preempted_by_allocation: Option<AllocId>,
    pub reschedule_tracker: Option<RescheduleTracker>,
    #[serde(rename = "DeploymentID", default, with = "blank")]
    #[schemars(with = "String")]
    pub deployment_id: Option<DeploymentId>,
    pub deployment_status: Option<AllocDeploymentStatus>,
    /// Always empty: drover reschedules without an evaluation.
    #[serde(rename = "FollowupEvalID", default, with = "blank")]
    #[schemars(with = "String")]
    pub followup_eval_id: Option<EvalId>,
    pub create_index: Index,
    pub modify_index: Index,
    pub create_time: Timestamp,
    pub modify_time: Timestamp,
}

impl AllocStub {
    /// Each task's name and state.
    pub fn tasks(&self) -> impl Iterator<Item = (&str, &TaskState)> {
        self.task_states.iter().flatten().map(|(name, state)| (&**name, state))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Allocation {
    #[serde(flatten)]
    pub stub: AllocStub,
    /// The version that the allocation runs.
    pub job: Option<Job>,
    #[serde(default, with = "blank")]
    #[schemars(with = "String")]
    pub previous_allocation: Option<AllocId>,
    #[serde(default, deserialize_with = "or_empty")]
    pub preempted_allocations: Vec<AllocId>,
    pub resources: Option<FlatResources>,
    pub task_resources: Option<BTreeMap<String, FlatResources>>,
    /// Says nothing of use, but Nomad's command line needs it.
    pub metrics: AllocMetrics,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct DesiredTransition {
    /// True if a drain has taken the allocation off its node.
    pub migrate: Option<bool>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct AllocDeploymentStatus {
    /// Null until the allocation's health is known.
    pub healthy: Option<bool>,
    pub canary: bool,
    pub timestamp: Time,
    pub modify_index: Index,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct RescheduleTracker {
    #[serde(deserialize_with = "or_empty")]
    pub events: Vec<RescheduleEvent>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct RescheduleEvent {
    pub reschedule_time: Timestamp,
    #[serde(rename = "PrevAllocID")]
    pub prev_alloc_id: AllocId,
    #[serde(rename = "PrevNodeID")]
    pub prev_node_id: NodeId,
    pub delay: Nanos,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct TaskState {
    pub state: TaskPhase,
    pub failed: bool,
    pub restarts: u32,
    pub last_restart: Option<Time>,
    pub started_at: Option<Time>,
    pub finished_at: Option<Time>,
    #[serde(deserialize_with = "or_empty")]
    pub events: Vec<TaskEvent>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct TaskEvent {
    /// Nomad's title for the event, such as `Started`.
    #[serde(rename = "Type")]
    pub kind: Cow<'static, str>,
    pub time: Timestamp,
    pub display_message: String,
    pub fails_task: bool,
    pub exit_code: i32,
    pub signal: i32,
    #[serde(deserialize_with = "or_empty")]
    pub details: BTreeMap<Cow<'static, str>, String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct StopAllocQuery {
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub no_shutdown_delay: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct StopAllocReceipt {
    #[serde(rename = "EvalID")]
    pub eval_id: EvalId,
    pub index: Index,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct SignalRequest {
    /// `SIGKILL` if absent.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub signal: Option<String>,
    /// Every task if absent.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub task: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct RestartRequest {
    /// Every running task if absent.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub task_name: Option<String>,
    /// Also run the tasks that have finished again.
    pub all_tasks: bool,
    pub no_shutdown_delay: bool,
}
