//! Parsing, validating, planning, registering and stopping jobs.

use std::borrow::Cow;
use std::collections::BTreeMap;

use drover_model::job::{JobDiff, SourceMap, Texts};
use drover_model::reason::UnmetDependency;
use drover_model::{EvalId, Index};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Time;
use crate::alloc::AllocStub;
use crate::encoding::{blank, or_empty};
use crate::eval::PlacementFailures;

/// A job as a request carries it.
///
/// It stays JSON because the server reads it as leniently as Nomad does, and reports every field that does not fit.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct JobJson(pub serde_json::Value);

impl From<&drover_model::Job> for JobJson {
    fn from(job: &drover_model::Job) -> Self {
        Self(serde_json::to_value(job).expect("the maps of a job have only strings for keys"))
    }
}

impl JsonSchema for JobJson {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "JobJson".into()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        generator.subschema_for::<drover_model::Job>()
    }
}

/// The file that a job was read from, to be stored beside it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct JobSubmission {
    pub source: String,
    /// `hcl2` or `json`.
    pub format: String,
    /// The values of `-var`.
    pub variable_flags: Texts,
    /// The text of the variable files.
    pub variables: String,
    /// The file's name, for reasons that cite a line.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub name: Option<String>,
    /// The line of each field. The server works it out from `Source` if absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lines: Option<SourceMap>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct RegisterRequest {
    pub job: JobJson,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub submission: Option<JobSubmission>,
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub namespace: Option<String>,
    /// Refuse unless the stored job has `JobModifyIndex`.
    #[serde(default)]
    pub enforce_index: bool,
    #[serde(default)]
    pub job_modify_index: Index,
    #[serde(default)]
    pub preserve_counts: bool,
    #[serde(default)]
    pub preserve_resources: bool,
    /// Has no effect: it overrides Sentinel, which drover does not have.
    #[serde(default)]
    pub policy_override: bool,
    /// Store the job without running it.
    #[serde(default)]
    pub stopped: bool,
    /// Replace the allocations even if the job is unchanged.
    #[serde(default)]
    pub redeploy: bool,
}

/// The answer to a request that changes a job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct JobReceipt {
    /// Empty if there is nothing to place, as for a periodic job.
    #[serde(rename = "EvalID", with = "blank")]
    #[schemars(with = "String")]
    pub eval_id: Option<EvalId>,
    pub eval_create_index: Index,
    pub job_modify_index: Index,
    pub index: Index,
    /// One to a line.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warnings: Option<String>,
    /// Only when stopping a job that is not stored: whether it was garbage collected.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub was_collected: Option<bool>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct StopJobQuery {
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub purge: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub no_shutdown_delay: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct EvaluateRequest {
    #[serde(rename = "JobID", skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub job_id: Option<String>,
    pub eval_options: EvalOptions,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct EvalOptions {
    pub force_reschedule: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct RevertRequest {
    #[serde(rename = "JobID", skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub job_id: Option<String>,
    pub job_version: u64,
    /// Names the version by its tag, in place of `JobVersion`.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub tagged_version: Option<String>,
    /// Refuse unless this is the current version.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enforce_prior_version: Option<u64>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct StabilityRequest {
    #[serde(rename = "JobID", skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub job_id: Option<String>,
    pub job_version: u64,
    pub stable: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct StabilityReceipt {
    pub job_modify_index: Index,
    pub index: Index,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct ParseRequest {
    #[serde(rename = "JobHCL")]
    pub job_hcl: String,
    /// The text of a variable file.
    #[serde(default)]
    pub variables: String,
    /// Has no effect: defaults are always filled in.
    #[serde(default)]
    pub canonicalize: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct ValidateRequest {
    pub job: JobJson,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub submission: Option<JobSubmission>,
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub namespace: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Validation {
    pub driver_config_validated: bool,
    /// `ValidationErrors`, one to a line.
    pub error: String,
    #[serde(deserialize_with = "or_empty")]
    pub validation_errors: Vec<String>,
    pub warnings: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct PlanRequest {
    pub job: JobJson,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub submission: Option<JobSubmission>,
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub namespace: Option<String>,
    #[serde(default)]
    pub diff: bool,
    /// Has no effect: it overrides Sentinel, which drover does not have.
    #[serde(default)]
    pub policy_override: bool,
    /// Plan to replace the allocations even if the job is unchanged.
    #[serde(default)]
    pub redeploy: bool,
}

/// What registering a job would do.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct JobPlan {
    /// Of the stored job, for [`RegisterRequest::enforce_index`]. Zero if the job is new.
    pub job_modify_index: Index,
    pub diff: Option<JobDiff>,
    pub annotations: PlanAnnotations,
    #[serde(flatten)]
    pub failures: PlacementFailures,
    pub warnings: String,
    /// A sentence for each task whose templates would wait for an input.
    #[serde(default, deserialize_with = "or_empty")]
    pub missing_inputs: Vec<String>,
    /// A sentence for each piece of data that would stay behind on a node.
    #[serde(default, deserialize_with = "or_empty")]
    pub paths_left: Vec<String>,
    /// The jobs that this one would wait for.
    #[serde(default, deserialize_with = "or_empty")]
    pub after: Vec<UnmetDependency>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_periodic_launch: Option<Time>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct PlanAnnotations {
    #[serde(rename = "DesiredTGUpdates", deserialize_with = "or_empty")]
    pub desired_tg_updates: BTreeMap<String, GroupUpdates>,
    #[serde(deserialize_with = "or_empty")]
    pub preempted_allocs: Vec<AllocStub>,
}

impl PlanAnnotations {
    /// How many allocations would be preempted besides `preempted_allocs`, which has only those that the caller may read.
    pub fn hidden_preemptions(&self) -> usize {
        let all: usize = self.desired_tg_updates.values().map(|updates| updates.preemptions as usize).sum();
        all.saturating_sub(self.preempted_allocs.len())
    }
}

/// How many allocations of a task group a plan treats in each way.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct GroupUpdates {
    pub place: u32,
    pub stop: u32,
    pub migrate: u32,
    pub in_place_update: u32,
    pub destructive_update: u32,
    pub canary: u32,
    pub ignore: u32,
    pub preemptions: u32,
}
