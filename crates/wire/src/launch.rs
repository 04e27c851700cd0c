//! Launches of periodic and parameterized jobs.

use drover_model::job::Texts;
use drover_model::launch::Outcome;
use drover_model::{EvalId, Index, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use crate::Base64;
use crate::encoding::{blank, or_empty};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct DispatchRequest {
    #[serde(rename = "JobID", skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub job_id: Option<String>,
    #[serde(deserialize_with = "payload")]
    pub payload: Base64,
    pub meta: Texts,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub idempotency_token: Option<String>,
    #[serde(
        rename = "IDPrefixTemplate",
        skip_serializing_if = "Option::is_none",
        deserialize_with = "blank::deserialize"
    )]
    pub id_prefix_template: Option<String>,
    /// The parent's if absent or zero.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<u32>,
}

fn payload<'de, D: Deserializer<'de>>(from: D) -> Result<Base64, D::Error> {
    let text = String::deserialize(from)?;
    text.parse().map_err(|error| serde::de::Error::custom(format_args!("`Payload` is not base64: {error}")))
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DispatchQuery {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idempotency_token: Option<String>,
}

/// The answer to a dispatch, and to a forced launch.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct LaunchReceipt {
    #[serde(rename = "DispatchedJobID")]
    pub dispatched_job_id: String,
    /// Empty if there is nothing to place: the new job is periodic, or existed already.
    #[serde(rename = "EvalID", with = "blank")]
    #[schemars(with = "String")]
    pub eval_id: Option<EvalId>,
    pub eval_create_index: Index,
    pub job_create_index: Index,
    pub index: Index,
    /// Whether an earlier dispatch with the same idempotency token made the job.
    #[serde(default)]
    pub existing: bool,
    /// The outcome of that earlier job, if it has been garbage collected.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub collected_as: Option<Outcome>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Launches {
    pub next_launch: Option<Timestamp>,
    /// Newest first.
    #[serde(deserialize_with = "or_empty")]
    pub launches: Vec<Launch>,
}

/// One run, or consecutive launches that were skipped for the same cause.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Launch {
    /// Null for skipped launches.
    #[serde(rename = "JobID")]
    pub job_id: Option<String>,
    pub time: Timestamp,
    pub count: u32,
    /// In plain words.
    pub status: String,
    pub outcome: Option<Outcome>,
    pub start_time: Option<Timestamp>,
    pub end_time: Option<Timestamp>,
    pub cause: String,
}
