//! Finding things by the start of their id, or by any part of their name.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::encoding::or_empty;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct SearchRequest {
    #[serde(default)]
    pub prefix: String,
    /// The kind of thing to find, such as `jobs` or `allocs`, or `all`.
    pub context: String,
}

/// Both maps are by kind of thing.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct SearchResults {
    #[serde(deserialize_with = "crate::encoding::lists_or_empty")]
    pub matches: BTreeMap<String, Vec<String>>,
    /// Whether there are more matches than those given.
    #[serde(deserialize_with = "or_empty")]
    pub truncations: BTreeMap<String, bool>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct FuzzySearchRequest {
    pub text: String,
    /// As in [`SearchRequest::context`].
    pub context: String,
}

/// Both maps are by kind of thing.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct FuzzySearchResults {
    #[serde(deserialize_with = "crate::encoding::lists_or_empty")]
    pub matches: BTreeMap<String, Vec<FuzzyMatch>>,
    /// Whether there are more matches than those given.
    #[serde(deserialize_with = "or_empty")]
    pub truncations: BTreeMap<String, bool>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct FuzzyMatch {
    /// The name that matched.
    #[serde(rename = "ID")]
    pub id: String,
    /// The names that lead to it, such as its namespace and job.
    #[serde(default, skip_serializing_if = "Vec::is_empty", deserialize_with = "or_empty")]
    pub scope: Vec<String>,
}
