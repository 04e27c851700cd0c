//! Namespaces, and ACL policies, roles and tokens.

use drover_model::job::Texts;
use drover_model::{AccessorId, Index, RoleId};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use crate::encoding::{blank, or_empty, string_enum};
use crate::{GoDuration, Time};

/// The answer to storing a namespace.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct NamespaceReceipt {
    /// The first of the namespace's live jobs that break its rules, in the order of their ids.
    pub violations: Vec<Violation>,
    /// How many more there are.
    pub unlisted: usize,
}

/// A stored job, and the rule of its namespace that it breaks.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Violation {
    #[serde(rename = "JobID")]
    pub job_id: String,
    pub rule: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Namespace {
    pub name: String,
    pub description: String,
    #[serde(deserialize_with = "or_empty")]
    pub meta: Texts,
    #[serde(deserialize_with = "or_empty")]
    pub capabilities: NamespaceCapabilities,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_pool_configuration: Option<NodePoolConfiguration>,
    /// The highest priority that the namespace's jobs may have.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_priority: Option<u32>,
    pub create_index: Index,
    pub modify_index: Index,
}

/// The drivers and network modes that the jobs of a namespace may use.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct NamespaceCapabilities {
    #[serde(default, deserialize_with = "or_empty")]
    pub enabled_task_drivers: Vec<String>,
    #[serde(default, deserialize_with = "or_empty")]
    pub disabled_task_drivers: Vec<String>,
    #[serde(default, deserialize_with = "or_empty")]
    pub enabled_network_modes: Vec<String>,
    #[serde(default, deserialize_with = "or_empty")]
    pub disabled_network_modes: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct NamespaceRequest {
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub name: Option<String>,
    pub description: String,
    pub meta: Texts,
    pub capabilities: NamespaceCapabilities,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_pool_configuration: Option<NodePoolConfiguration>,
    /// The highest priority that the namespace's jobs may have.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_priority: Option<u32>,
}

/// The node pools that the jobs and dynamic host volumes of a namespace may use.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct NodePoolConfiguration {
    /// The pool of a job or volume that names none.
    #[serde(deserialize_with = "or_empty")]
    pub default: String,
    /// Globs for the pools that are allowed besides the default one. Null allows every pool, and an empty list no other.
    pub allowed: Option<Vec<String>>,
    /// Globs for the pools that are not allowed.
    #[serde(deserialize_with = "or_empty")]
    pub denied: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Policy {
    pub name: String,
    pub description: String,
    /// Left out of lists.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rules: Option<String>,
    #[serde(rename = "JobACL")]
    pub job_acl: Option<JobAcl>,
    pub create_index: Index,
    pub modify_index: Index,
}

/// The workloads that a policy is attached to. An empty field stands for any.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct JobAcl {
    #[serde(default)]
    pub namespace: String,
    #[serde(rename = "JobID", default)]
    pub job_id: String,
    #[serde(default)]
    pub group: String,
    #[serde(default)]
    pub task: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct PolicyRequest {
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub name: Option<String>,
    #[serde(default)]
    pub description: String,
    pub rules: String,
    #[serde(rename = "JobACL", skip_serializing_if = "Option::is_none")]
    pub job_acl: Option<JobAcl>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Role {
    #[serde(rename = "ID")]
    pub id: RoleId,
    pub name: String,
    pub description: String,
    #[serde(deserialize_with = "or_empty")]
    pub policies: Vec<PolicyLink>,
    pub create_index: Index,
    pub modify_index: Index,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct PolicyLink {
    pub name: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct RoleRequest {
    #[serde(rename = "ID", skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub name: Option<String>,
    pub description: String,
    pub policies: Vec<PolicyLink>,
}

string_enum! {
    pub enum TokenKind {
        Client = "client",
        Management = "management",
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Token {
    #[serde(rename = "AccessorID")]
    pub accessor_id: AccessorId,
    /// Known only to the request that creates the token, or that carries it.
    #[serde(rename = "SecretID", skip_serializing_if = "Option::is_none")]
    pub secret_id: Option<String>,
    pub name: String,
    #[serde(rename = "Type")]
    pub kind: TokenKind,
    #[serde(deserialize_with = "or_empty")]
    pub policies: Vec<String>,
    #[serde(deserialize_with = "or_empty")]
    pub roles: Vec<RoleLink>,
    pub global: bool,
    pub create_time: Time,
    pub expiration_time: Option<Time>,
    pub create_index: Index,
    pub modify_index: Index,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct RoleLink {
    #[serde(rename = "ID")]
    pub id: RoleId,
    pub name: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct TokenListQuery {
    /// Only global tokens.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub global: bool,
}

/// Creates a token, or updates one. An update cannot change `Global` or the expiry.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct TokenRequest {
    /// Only in an update.
    #[serde(rename = "AccessorID", skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub accessor_id: Option<String>,
    /// Refused in a new token, and ignored in an update.
    #[serde(rename = "SecretID", skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub secret_id: Option<String>,
    pub name: String,
    #[serde(rename = "Type", skip_serializing_if = "Option::is_none", deserialize_with = "token_kind")]
    pub kind: Option<TokenKind>,
    pub policies: Vec<String>,
    pub roles: Vec<RoleRef>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub global: Option<bool>,
    #[serde(rename = "ExpirationTTL")]
    pub expiration_ttl: GoDuration,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "expiration_time")]
    pub expiration_time: Option<Time>,
}

fn token_kind<'de, D: Deserializer<'de>>(from: D) -> Result<Option<TokenKind>, D::Error> {
    let Some(word) = blank::deserialize::<_, String>(from)? else { return Ok(None) };
    word.parse().map(Some).map_err(|_| {
        serde::de::Error::custom(format_args!("`Type` must be \"client\" or \"management\", not {word:?}"))
    })
}

fn expiration_time<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Time>, D::Error> {
    let Some(text) = blank::deserialize::<_, String>(from)? else { return Ok(None) };
    text.parse().map(Some).map_err(|_| {
        serde::de::Error::custom(format_args!("`ExpirationTime` must be like \"2030-01-31T12:00:00Z\", not {text:?}"))
    })
}

/// Names a role by its id, or else by its name.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct RoleRef {
    #[serde(rename = "ID", skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub id: Option<String>,
    pub name: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct BootstrapRequest {
    /// A UUID. The server chooses one if absent.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub bootstrap_secret: Option<String>,
}

/// The parameter of a page's address that carries a one-time token. The name is Nomad's.
pub const ONE_TIME_TOKEN_PARAMETER: &str = "ott";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct OneTimeTokenReceipt {
    pub one_time_token: OneTimeToken,
    pub index: Index,
}

/// A secret that signs one browser in, as the token that asked for it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct OneTimeToken {
    #[serde(rename = "OneTimeSecretID")]
    pub one_time_secret_id: String,
    #[serde(rename = "AccessorID")]
    pub accessor_id: AccessorId,
    pub expires_at: Time,
    pub create_index: Index,
    pub modify_index: Index,
}

/// Starts a browser's session, with exactly one of the two fields.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct SignInRequest {
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub token: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub one_time_token: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct SessionKey {
    /// The browser sends it with each request, beside the session's cookie.
    pub key: String,
}
