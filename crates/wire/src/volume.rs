//! Host volumes, their claims and their moves.

use std::path::PathBuf;
use std::sync::Arc;

use drover_model::job::Texts;
use drover_model::volume::AccessMode;
use drover_model::{AllocId, ClaimId, Index, MoveId, NodeId, Timestamp, VolumeId};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::alloc::AllocStub;
use crate::encoding::{blank, or_empty, string_enum};

string_enum! {
    #[derive(Default)]
    pub enum VolumeType {
        #[default]
        Host = "host",
        /// drover has no CSI volumes, so the list is empty.
        Csi = "csi",
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct VolumeListQuery {
    #[serde(rename = "type")]
    pub kind: VolumeType,
    /// Include the volumes that nodes' settings declare.
    #[serde(rename = "static", skip_serializing_if = "std::ops::Not::not")]
    pub with_static: bool,
    /// A prefix.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_pool: Option<String>,
    /// A prefix.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plugin_id: Option<String>,
}

string_enum! {
    pub enum VolumeState {
        Ready = "ready",
        Pending = "pending",
        Unavailable = "unavailable",
    }
}

string_enum! {
    #[derive(Default)]
    pub enum VolumeKind {
        /// Created through the API.
        #[default]
        Dynamic = "dynamic",
        /// An existing directory, registered through the API.
        Registered = "registered",
        /// Declared in a node's settings.
        Static = "static",
        /// The same data on several nodes.
        Shared = "shared",
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct HostVolume {
    #[serde(rename = "ID")]
    pub id: VolumeId,
    pub name: String,
    /// Empty for a static volume, which is offered to every namespace.
    pub namespace: String,
    #[serde(rename = "PluginID")]
    pub plugin_id: String,
    /// Empty for a shared volume.
    #[serde(rename = "NodeID", with = "blank")]
    #[schemars(with = "String")]
    pub node_id: Option<NodeId>,
    pub node_pool: String,
    pub state: VolumeState,
    #[serde(default)]
    pub host_path: PathBuf,
    pub capacity_bytes: u64,
    #[serde(default, deserialize_with = "or_empty")]
    pub requested_capabilities: Vec<VolumeCapability>,
    #[serde(default, deserialize_with = "or_empty")]
    pub parameters: Texts,
    #[serde(default)]
    pub kind: VolumeKind,
    /// Why the volume is not ready.
    #[serde(default)]
    pub state_description: String,
    pub create_time: Timestamp,
    pub modify_time: Timestamp,
    pub create_index: Index,
    pub modify_index: Index,
}

/// A volume, and what uses it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct HostVolumeDetail {
    #[serde(flatten)]
    pub volume: HostVolume,
    #[serde(deserialize_with = "or_empty")]
    pub allocations: Vec<AllocStub>,
    #[serde(default, deserialize_with = "or_empty")]
    pub claims: Vec<VolumeClaim>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct VolumeCapability {
    pub access_mode: AccessMode,
    pub attachment_mode: String,
}

/// Creates, registers or edits a volume.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct VolumeRequest {
    pub volume: VolumeSpec,
    /// Has no effect: it overrides Sentinel, which drover does not have.
    pub policy_override: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct VolumeSpec {
    /// Names the volume to edit.
    #[serde(rename = "ID", skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub id: Option<VolumeId>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub namespace: Option<String>,
    #[serde(rename = "PluginID", skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub plugin_id: Option<String>,
    #[serde(rename = "NodeID", skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub node_id: Option<NodeId>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub node_pool: Option<String>,
    pub constraints: Vec<VolumeConstraint>,
    pub requested_capabilities: Vec<RequestedCapability>,
    pub parameters: Texts,
    pub requested_capacity_min_bytes: u64,
    pub requested_capacity_max_bytes: u64,
    pub capacity_bytes: u64,
    /// The directory to register.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub host_path: Option<PathBuf>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct VolumeConstraint {
    pub l_target: String,
    pub r_target: String,
    /// `=` if absent.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub operand: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct RequestedCapability {
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub access_mode: Option<AccessMode>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub attachment_mode: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct VolumeReceipt {
    pub volume: HostVolume,
    #[serde(default)]
    pub warnings: String,
    /// False if the volume was already as requested. Older agents do not say.
    pub changed: Option<bool>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DeleteVolumeQuery {
    /// Forget a volume that no node offers.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub force: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ClaimListQuery {
    /// A prefix.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task_group: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume_name: Option<String>,
}

string_enum! {
    #[derive(Default)]
    pub enum ClaimKind {
        #[default]
        Volume = "volume",
        /// A sticky disk.
        Disk = "disk",
        /// A sticky disk that a replacement had to start without.
        OldDisk = "old-disk",
    }
}

/// Ties one index of a task group to its data. Nomad calls it a `TaskGroupHostVolumeClaim`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct VolumeClaim {
    #[serde(rename = "ID")]
    pub id: ClaimId,
    pub namespace: Arc<str>,
    #[serde(rename = "JobID")]
    pub job_id: Arc<str>,
    pub task_group_name: Arc<str>,
    #[serde(default)]
    pub alloc_index: u32,
    #[serde(rename = "AllocID")]
    pub alloc_id: AllocId,
    #[serde(default)]
    pub kind: ClaimKind,
    /// Empty for a sticky disk.
    #[serde(rename = "VolumeID", with = "blank")]
    #[schemars(with = "String")]
    pub volume_id: Option<VolumeId>,
    pub volume_name: String,
    /// The node that has the data. Empty for a shared volume.
    #[serde(rename = "NodeID", default, with = "blank")]
    #[schemars(with = "String")]
    pub node_id: Option<NodeId>,
    #[serde(default)]
    pub node_name: String,
    pub create_index: Index,
    pub modify_index: Index,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "PascalCase")]
pub struct MoveRequest {
    /// The node to move the volume to.
    #[serde(rename = "NodeID", skip_serializing_if = "Option::is_none", deserialize_with = "blank::deserialize")]
    pub node_id: Option<NodeId>,
}

string_enum! {
    pub enum MoveStatus {
        Running = "running",
        Complete = "complete",
        Failed = "failed",
        Canceled = "canceled",
    }
}

string_enum! {
    pub enum MoveStep {
        Preparing = "preparing",
        Queued = "queued",
        Stopping = "stopping",
        Copying = "copying",
        Verifying = "verifying",
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct VolumeMove {
    #[serde(rename = "ID")]
    pub id: MoveId,
    #[serde(rename = "FromNodeID")]
    pub from_node_id: NodeId,
    #[serde(rename = "ToNodeID")]
    pub to_node_id: NodeId,
    #[serde(deserialize_with = "or_empty")]
    pub volumes: Vec<MovedVolume>,
    pub status: MoveStatus,
    pub error: String,
    /// Null unless the move is running.
    pub step: Option<MoveStep>,
    pub copied_bytes: u64,
    pub total_bytes: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct MovedVolume {
    pub name: String,
    #[serde(rename = "SourceID")]
    pub source_id: VolumeId,
    #[serde(rename = "TargetID")]
    pub target_id: VolumeId,
}
