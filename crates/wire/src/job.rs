//! Jobs as they are read: `/v1/jobs` and `/v1/job/{job}`. Requests that change a job are in [`crate::submit`].

use std::collections::BTreeMap;
use std::sync::Arc;

use drover_model::job::{JobDiff, JobKind, Texts};
use drover_model::launch::Outcome;
use drover_model::version::Revision;
use drover_model::{Index, NodeId, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Base64;
use crate::encoding::{blank, or_empty, string_enum};
use crate::launch::Launch;

string_enum! {
    pub enum JobStatus {
        Pending = "pending",
        Running = "running",
        Dead = "dead",
    }
}

string_enum! {
    /// What a job's allocations wait for before they are placed.
    pub enum WaitsFor {
        /// The jobs that its `after` blocks name.
        After = "after",
        /// Its turn under its parent's `max_concurrent`.
        Turn = "turn",
        /// Capacity that batch work will give up.
        Capacity = "room",
        /// A node that fits.
        Node = "node",
    }
}

/// One version of a job: its specification, and what the servers know of it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Job {
    #[serde(flatten, deserialize_with = "crate::encoding::known_fields")]
    pub spec: Arc<drover_model::Job>,
    pub version: u64,
    pub stable: bool,
    pub dispatched: bool,
    pub dispatch_idempotency_token: String,
    pub payload: Option<Base64>,
    /// The token or task that submitted this version.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub submitter: Option<String>,
    pub version_tag: Option<VersionTag>,
    #[serde(flatten)]
    pub state: JobState,
}

/// The fields that the servers add to both a job and its entry in a list.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct JobState {
    pub status: JobStatus,
    pub status_description: String,
    /// How a batch job ended.
    pub outcome: Option<Outcome>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waits_for: Option<WaitsFor>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_launch: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latest_launch: Option<Launch>,
    pub stop: bool,
    /// The periodic or parameterized job that launched this one.
    #[serde(rename = "ParentID", with = "blank")]
    #[schemars(with = "String")]
    pub parent_id: Option<String>,
    pub submit_time: Timestamp,
    pub job_modify_index: Revision,
    pub create_index: Index,
    pub modify_index: Index,
}

/// A job's entry in a list.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct JobStub {
    #[serde(rename = "ID")]
    pub id: String,
    pub name: String,
    pub namespace: String,
    #[serde(rename = "Type")]
    pub kind: JobKind,
    pub priority: u32,
    #[serde(deserialize_with = "or_empty")]
    pub datacenters: Vec<String>,
    pub node_pool: String,
    pub periodic: bool,
    pub parameterized_job: bool,
    pub job_summary: JobSummary,
    /// Only with [`JobListQuery::meta`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub meta: Option<Texts>,
    #[serde(flatten)]
    pub state: JobState,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct JobListQuery {
    /// Include each job's `Meta`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub meta: bool,
}

/// For a job's deployments.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct JobHistoryQuery {
    /// Include those of earlier jobs that had the same id.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub all: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct JobAllocsQuery {
    /// Include those of earlier jobs that had the same id.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub all: bool,
    /// Include `AllocatedResources`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub resources: bool,
    /// Include `TaskStates`. True if absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task_states: Option<bool>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct JobSummary {
    #[serde(rename = "JobID")]
    pub job_id: String,
    pub namespace: String,
    /// By task group.
    #[serde(deserialize_with = "or_empty")]
    pub summary: BTreeMap<String, GroupSummary>,
    pub children: ChildrenSummary,
    pub create_index: Index,
    pub modify_index: Index,
}

/// How many allocations of a task group are in each status.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct GroupSummary {
    pub queued: u32,
    pub starting: u32,
    pub running: u32,
    pub unknown: u32,
    pub complete: u32,
    pub failed: u32,
    pub lost: u32,
}

/// How many jobs that a parent has launched are in each status.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct ChildrenSummary {
    pub pending: u32,
    pub running: u32,
    pub dead: u32,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct VersionsQuery {
    /// Compare each version with the one before.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub diffs: bool,
    /// Compare each version with this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub diff_version: Option<u64>,
    /// Compare each version with the one that has this tag.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub diff_tag: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct JobVersions {
    /// Newest first.
    #[serde(deserialize_with = "or_empty")]
    pub versions: Vec<Job>,
    pub diffs: Option<Vec<JobDiff>>,
    pub index: Index,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct VersionTag {
    pub name: String,
    pub description: String,
    pub tagged_time: Timestamp,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct TagRequest {
    /// The current version if absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<u64>,
    pub description: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SubmissionQuery {
    pub version: u64,
}

/// The file that a version was read from.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct JobSource {
    #[serde(rename = "JobID")]
    pub job_id: String,
    pub namespace: String,
    pub version: u64,
    pub job_modify_index: Revision,
    pub source: String,
    pub format: String,
    #[serde(deserialize_with = "or_empty")]
    pub variable_flags: Texts,
    pub variables: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct WhyQuery {
    /// Also explain whether the job could run on this node.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub node: Option<NodeId>,
}

/// An `action` block, and the task that has it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct JobAction {
    pub name: String,
    pub command: String,
    #[serde(deserialize_with = "or_empty")]
    pub args: Vec<String>,
    pub task_group_name: String,
    pub task_name: String,
}
