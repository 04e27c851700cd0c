//! What many endpoints share.

use drover_model::Index;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// `{}`: an answer with nothing to report, or a request with nothing to say.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EmptyObject {}

/// The answer to a write that has only its index to report.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct IndexReceipt {
    pub index: Index,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CasQuery {
    /// Write only if this is the record's `ModifyIndex`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cas: Option<u64>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DryRunQuery {
    /// Only check what would happen.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub dry_run: bool,
}
