//! Running the cluster itself: the scheduler's configuration, Raft, snapshots and keys.

use drover_model::plan::Algorithm;
use drover_model::{Index, KeyId, ServerId, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::agent::MemberStatus;
use crate::alloc::AllocStub;
use crate::encoding::{or_empty, string_enum};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct SchedulerConfigAnswer {
    pub scheduler_config: SchedulerConfig,
    pub index: Index,
}

/// As a request, it replaces the whole configuration: an absent field takes its default.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct SchedulerConfig {
    pub scheduler_algorithm: Algorithm,
    pub memory_oversubscription_enabled: bool,
    pub reject_job_registration: bool,
    pub pause_eval_broker: bool,
    pub preemption_config: PreemptionConfig,
    /// Ignored in a request: see [`crate::CasQuery`].
    pub modify_index: Index,
}

impl Default for SchedulerConfig {
    fn default() -> Self {
        Self {
            scheduler_algorithm: Algorithm::Binpack,
            memory_oversubscription_enabled: false,
            reject_job_registration: false,
            pause_eval_broker: false,
            preemption_config: PreemptionConfig::default(),
            modify_index: Index(0),
        }
    }
}

/// Which types of job may preempt others.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct PreemptionConfig {
    pub service_scheduler_enabled: bool,
    pub batch_scheduler_enabled: bool,
    pub system_scheduler_enabled: bool,
    pub sys_batch_scheduler_enabled: bool,
}

impl Default for PreemptionConfig {
    fn default() -> Self {
        Self {
            service_scheduler_enabled: false,
            batch_scheduler_enabled: false,
            system_scheduler_enabled: true,
            sys_batch_scheduler_enabled: false,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct SchedulerConfigReceipt {
    /// False if `cas` did not match.
    pub updated: bool,
    pub index: Index,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct RaftConfiguration {
    #[serde(deserialize_with = "or_empty")]
    pub servers: Vec<RaftServer>,
    pub index: Index,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct RaftServer {
    #[serde(rename = "ID")]
    pub id: ServerId,
    pub node: String,
    pub address: String,
    pub leader: bool,
    pub voter: bool,
}

/// Names a server by one of the two.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PeerQuery {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct LeadershipTransfer {
    pub from: RaftPeer,
    pub to: RaftPeer,
    /// Whether the chosen server led already.
    pub noop: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct RaftPeer {
    #[serde(rename = "ID")]
    pub id: ServerId,
    pub address: String,
}

/// The status is 429 unless the cluster is healthy.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct AutopilotHealth {
    pub healthy: bool,
    /// How many more voters may fail without loss of the quorum.
    pub failure_tolerance: usize,
    pub leader: ServerId,
    #[serde(deserialize_with = "or_empty")]
    pub voters: Vec<ServerId>,
    #[serde(deserialize_with = "or_empty")]
    pub servers: Vec<ServerHealth>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct ServerHealth {
    #[serde(rename = "ID")]
    pub id: ServerId,
    pub name: String,
    pub address: String,
    pub serf_status: MemberStatus,
    pub version: String,
    pub leader: bool,
    pub voter: bool,
    pub healthy: bool,
    /// A duration, or `-1ns` for never.
    pub last_contact: String,
    pub last_index: u64,
}

/// The response header of a snapshot that names the key which sealed it.
pub const SNAPSHOT_KEY_HEADER: &str = "x-drover-key";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct SnapshotRestore {
    /// False for a dry run.
    pub restored: bool,
    /// The running allocations that the restore stops.
    #[serde(deserialize_with = "or_empty")]
    pub stops: Vec<AllocStub>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Authority {
    /// In PEM.
    pub certificate: String,
}

string_enum! {
    pub enum RootKeyState {
        Active = "active",
        Inactive = "inactive",
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct RootKey {
    #[serde(rename = "KeyID")]
    pub key_id: KeyId,
    pub algorithm: String,
    pub state: RootKeyState,
    pub create_time: Timestamp,
    pub create_index: Index,
    pub modify_index: Index,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RotateKeyQuery {
    /// Also encrypt every variable again, with the new key.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub full: bool,
    /// Refused unless it is 0: drover does not publish a key ahead of its use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub publish_time: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct RotatedKey {
    pub key: RootKey,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RemoveKeyQuery {
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub force: bool,
}

/// The public keys that verify workload identities, as in RFC 7517.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Jwks {
    #[serde(deserialize_with = "or_empty")]
    pub keys: Vec<Jwk>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Jwk {
    pub kty: String,
    pub crv: String,
    pub alg: String,
    #[serde(rename = "use")]
    pub usage: String,
    pub kid: KeyId,
    pub x: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct OpenIdConfiguration {
    pub issuer: String,
    pub jwks_uri: String,
    #[serde(deserialize_with = "or_empty")]
    pub id_token_signing_alg_values_supported: Vec<String>,
    #[serde(deserialize_with = "or_empty")]
    pub response_types_supported: Vec<String>,
    #[serde(deserialize_with = "or_empty")]
    pub subject_types_supported: Vec<String>,
}
