//! Nodes, their meta and their pools, and the tokens with which they join.

use std::collections::BTreeMap;
use std::path::PathBuf;

use drover_model::job::Texts;
use drover_model::node::NodeStatus;
use drover_model::reason::Displaced;
use drover_model::{EvalId, Index, NodeId, VolumeId};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use crate::drain::{DrainStrategy, LastDrain};
use crate::encoding::{blank, or_empty, string_enum};
use crate::resources::{NodeResources, ReservedResources};
use crate::{GoDuration, Time};

string_enum! {
    pub enum Eligibility {
        Eligible = "eligible",
        Ineligible = "ineligible",
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NodeListQuery {
    /// Include `NodeResources` and `ReservedResources`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub resources: bool,
    /// Include the attribute `os.name`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub os: bool,
}

/// For a request that a node answers.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NodeQuery {
    /// The node of the agent that is asked, if absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_id: Option<String>,
}

/// A node's entry in a list. In a [`Node`], the optional parts are always present.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct NodeStub {
    #[serde(rename = "ID")]
    pub id: NodeId,
    pub name: String,
    #[serde(default)]
    pub address: String,
    pub datacenter: String,
    pub node_class: String,
    pub node_pool: String,
    #[serde(default)]
    pub version: String,
    pub status: NodeStatus,
    pub status_description: String,
    pub scheduling_eligibility: Eligibility,
    pub drain: bool,
    pub last_drain: Option<LastDrain>,
    #[serde(deserialize_with = "or_empty")]
    pub drivers: BTreeMap<String, DriverInfo>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attributes: Option<Texts>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_resources: Option<NodeResources>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reserved_resources: Option<ReservedResources>,
    pub create_index: Index,
    pub modify_index: Index,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Node {
    #[serde(flatten)]
    pub stub: NodeStub,
    #[serde(rename = "HTTPAddr")]
    pub http_addr: String,
    #[serde(rename = "TLSEnabled")]
    pub tls_enabled: bool,
    #[serde(deserialize_with = "or_empty")]
    pub meta: Texts,
    #[serde(deserialize_with = "or_empty")]
    pub host_volumes: BTreeMap<String, NodeVolume>,
    pub drain_strategy: Option<DrainStrategy>,
    /// In seconds since the Unix epoch.
    pub status_updated_at: i64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct DriverInfo {
    pub detected: bool,
    pub healthy: bool,
    pub health_description: String,
    pub update_time: Time,
}

/// A host volume as its node offers it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct NodeVolume {
    pub name: String,
    pub path: PathBuf,
    pub read_only: bool,
    /// Empty for a static volume.
    #[serde(rename = "ID", with = "blank")]
    #[schemars(with = "String")]
    pub id: Option<VolumeId>,
}

/// A node that was garbage collected. It may still come back with its key, until it is purged.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct CollectedNode {
    #[serde(rename = "ID")]
    pub id: NodeId,
    pub name: String,
    pub node_pool: String,
    /// Always `collected`.
    pub status: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct EligibilityRequest {
    #[serde(
        rename = "NodeID",
        default,
        skip_serializing_if = "Option::is_none",
        deserialize_with = "blank::deserialize"
    )]
    pub node_id: Option<String>,
    #[serde(deserialize_with = "eligibility")]
    pub eligibility: Eligibility,
}

fn eligibility<'de, D: Deserializer<'de>>(from: D) -> Result<Eligibility, D::Error> {
    let word = String::deserialize(from)?;
    word.parse().map_err(|_| {
        serde::de::Error::custom(format_args!("`Eligibility` must be \"eligible\" or \"ineligible\", not {word:?}"))
    })
}

/// The answer to a request that changes a node.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct NodeReceipt {
    /// Always empty: drover plans for a change to a node without an evaluation.
    #[serde(rename = "EvalIDs", deserialize_with = "or_empty")]
    pub eval_ids: Vec<EvalId>,
    pub eval_create_index: Index,
    pub node_modify_index: Index,
    pub index: Index,
    /// Only for a drain: a line for each piece of data that stays on the node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warnings: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct NodeMetaRequest {
    #[serde(
        rename = "NodeID",
        default,
        skip_serializing_if = "Option::is_none",
        deserialize_with = "blank::deserialize"
    )]
    pub node_id: Option<String>,
    /// Null removes a key.
    pub meta: BTreeMap<String, Option<String>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct NodeMeta {
    /// What is in effect.
    #[serde(deserialize_with = "or_empty")]
    pub meta: Texts,
    /// What the node's settings say.
    #[serde(rename = "Static", deserialize_with = "or_empty")]
    pub configured: Texts,
    /// The changes made through the API. Null is a removed key.
    #[serde(deserialize_with = "or_empty")]
    pub dynamic: BTreeMap<String, Option<String>>,
    /// Only after a change: what runs on the node and no longer belongs there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub displaced: Option<Vec<Displaced>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct NodePool {
    pub name: String,
    pub description: String,
    #[serde(deserialize_with = "or_empty")]
    pub meta: Texts,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct NodePoolRequest {
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub name: Option<String>,
    pub description: String,
    pub meta: Texts,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct IntroductionRequest {
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub node_pool: Option<String>,
    pub node_name: String,
    /// An hour if absent.
    #[serde(rename = "TTL")]
    pub ttl: GoDuration,
}

/// A token with which a client joins the cluster.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Introduction {
    /// The hash of the secret, in hexadecimal.
    #[serde(rename = "ID")]
    pub id: String,
    #[serde(with = "blank")]
    #[schemars(with = "String")]
    pub node_pool: Option<String>,
    #[serde(with = "blank")]
    #[schemars(with = "String")]
    pub node_name: Option<String>,
    pub expiration_time: Time,
    /// The secret. Only the request that creates the token is told it.
    #[serde(rename = "JWT", skip_serializing_if = "Option::is_none")]
    pub jwt: Option<String>,
}
