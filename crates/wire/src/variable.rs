//! Variables and their locks.

use drover_model::job::Texts;
use drover_model::{Index, LockId, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use crate::GoDuration;
use crate::encoding::blank;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Variable {
    pub namespace: String,
    pub path: String,
    /// Left out of lists, and for a caller who may not read them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub items: Option<Texts>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lock: Option<VariableLock>,
    pub create_index: Index,
    pub create_time: Timestamp,
    pub modify_index: Index,
    pub modify_time: Timestamp,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct VariableLock {
    /// Shown only to the holder and to management tokens.
    #[serde(rename = "ID", default, with = "blank")]
    #[schemars(with = "String")]
    pub id: Option<LockId>,
    #[serde(rename = "TTL", default)]
    pub ttl: GoDuration,
    #[serde(default)]
    pub lock_delay: GoDuration,
}

/// The body of a 409: the variable that is in the way. If none exists, its `ModifyIndex` is zero.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct VariableConflict {
    pub namespace: String,
    pub path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub items: Option<Texts>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lock: Option<VariableLock>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub create_index: Option<Index>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub create_time: Option<Timestamp>,
    pub modify_index: Index,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub modify_time: Option<Timestamp>,
    /// Why the write was refused.
    #[serde(default)]
    pub conflict: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct VariableRequest {
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub namespace: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub path: Option<String>,
    #[serde(deserialize_with = "items")]
    pub items: Texts,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lock: Option<VariableLock>,
    /// Ignored. Nomad's clients send back the variable that they read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub modify_time: Option<serde_json::Value>,
}

/// Replaces the decoder's own message, which would quote a secret value.
fn items<'de, D: Deserializer<'de>>(from: D) -> Result<Texts, D::Error> {
    Texts::deserialize(from).map_err(|_| serde::de::Error::custom("`Items` must be an object whose values are texts"))
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PutVariableQuery {
    /// Write only if this is the variable's `ModifyIndex`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cas: Option<u64>,
    #[serde(rename = "lock-acquire", skip_serializing_if = "std::ops::Not::not")]
    pub lock_acquire: bool,
    #[serde(rename = "lock-renew", skip_serializing_if = "std::ops::Not::not")]
    pub lock_renew: bool,
    #[serde(rename = "lock-release", skip_serializing_if = "std::ops::Not::not")]
    pub lock_release: bool,
}
