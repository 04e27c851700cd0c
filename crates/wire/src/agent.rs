//! What an agent says of itself and of the servers that it knows, its log and its metrics.

use std::borrow::Cow;
use std::collections::BTreeMap;

use drover_model::{NodeId, ServerId};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Time;
use crate::encoding::{or_empty, string_enum};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct HealthQuery {
    /// `server` or `client`. Every role that the agent has, if absent.
    #[serde(rename = "type", skip_serializing_if = "Vec::is_empty")]
    pub roles: Vec<String>,
}

/// The status is 500 unless every role in it is healthy.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AgentHealth {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client: Option<RoleHealth>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server: Option<RoleHealth>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RoleHealth {
    pub ok: bool,
    pub message: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AgentSelf {
    pub config: AgentConfig,
    pub member: AgentMember,
    pub stats: AgentStats,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct AgentConfig {
    pub node_name: String,
    pub region: String,
    pub datacenter: String,
    pub version: AgentVersion,
    pub server: Feature,
    pub client: Feature,
    #[serde(rename = "ACL")]
    pub acl: Feature,
    #[serde(rename = "UI")]
    pub ui: UiConfig,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct AgentVersion {
    pub version: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Feature {
    pub enabled: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct UiConfig {
    pub enabled: bool,
    #[serde(rename = "ShowCLIHints")]
    pub show_cli_hints: bool,
}

/// The agent as a member of the cluster. A client has only a name.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum AgentMember {
    Server(Member),
    Client {
        #[serde(rename = "Name")]
        name: String,
    },
}

/// Nomad's clients take every figure in here as a string.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AgentStats {
    pub nomad: LeaderStats,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub raft: Option<RaftStats>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client: Option<ClientStats>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LeaderStats {
    #[serde(with = "crate::encoding::as_string")]
    #[schemars(with = "String")]
    pub server: bool,
    /// `true` if this server leads.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub leader: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub leader_addr: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RaftStats {
    pub state: String,
    #[serde(with = "crate::encoding::as_string")]
    #[schemars(with = "String")]
    pub term: u64,
    #[serde(with = "crate::encoding::as_string")]
    #[schemars(with = "String")]
    pub last_log_index: u64,
    #[serde(with = "crate::encoding::as_string")]
    #[schemars(with = "String")]
    pub commit_index: u64,
    #[serde(with = "crate::encoding::as_string")]
    #[schemars(with = "String")]
    pub applied_index: u64,
    #[serde(with = "crate::encoding::as_string")]
    #[schemars(with = "String")]
    pub last_snapshot_index: u64,
    #[serde(default, with = "crate::encoding::as_string")]
    #[schemars(with = "String")]
    pub log_bytes: u64,
    #[serde(default, with = "crate::encoding::as_string")]
    #[schemars(with = "String")]
    pub disk_full: bool,
    #[serde(with = "crate::encoding::as_string")]
    #[schemars(with = "String")]
    pub num_peers: usize,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClientStats {
    pub node_id: NodeId,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Members {
    pub server_name: String,
    pub server_region: String,
    #[serde(rename = "ServerDC")]
    pub server_dc: String,
    #[serde(deserialize_with = "or_empty")]
    pub members: Vec<Member>,
}

string_enum! {
    pub enum MemberStatus {
        Alive = "alive",
        Failed = "failed",
    }
}

/// A server.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Member {
    /// With the region, as in `oak.global`.
    pub name: String,
    pub addr: String,
    pub port: u16,
    pub status: MemberStatus,
    pub tags: MemberTags,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MemberTags {
    pub id: ServerId,
    pub role: String,
    pub region: String,
    pub dc: String,
    pub build: String,
    pub rpc_addr: String,
    pub port: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JoinQuery {
    pub address: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JoinResult {
    pub num_joined: u32,
    /// Why the others were not joined.
    pub error: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ForceLeaveQuery {
    pub node: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct MonitorQuery {
    /// `info` if absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log_level: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub log_json: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub log_include_location: bool,
    /// Send the lines themselves, and not frames.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub plain: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_id: Option<String>,
    /// A server's id or name, or `leader`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server_id: Option<String>,
}

string_enum! {
    #[derive(Default)]
    pub enum MetricsFormat {
        #[default]
        Json = "json",
        Prometheus = "prometheus",
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct MetricsQuery {
    pub format: MetricsFormat,
}

/// drover has only gauges, so the other lists are empty.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Metrics {
    pub timestamp: Time,
    #[serde(deserialize_with = "or_empty")]
    pub gauges: Vec<Metric>,
    #[serde(deserialize_with = "or_empty")]
    pub points: Vec<Metric>,
    #[serde(deserialize_with = "or_empty")]
    pub counters: Vec<Metric>,
    #[serde(deserialize_with = "or_empty")]
    pub samples: Vec<Metric>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Metric {
    pub name: Cow<'static, str>,
    pub value: f64,
    #[serde(deserialize_with = "or_empty")]
    pub labels: BTreeMap<Cow<'static, str>, String>,
}
