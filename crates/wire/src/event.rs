//! The event stream: `/v1/event/stream`.

use drover_model::{Index, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::acl::{Policy, Role, Token};
use crate::alloc::AllocStub;
use crate::deployment::Deployment;
use crate::encoding::{or_empty, string_enum};
use crate::eval::Evaluation;
use crate::job::Job;
use crate::node::{Node, NodePool};
use crate::service::ServiceRegistration;
use crate::volume::HostVolume;

/// The response header with the index from which the stream is complete.
pub const EVENTS_FROM_HEADER: &str = "x-drover-events-from";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct EventQuery {
    /// `TOPIC` or `TOPIC:KEY`. Every topic if absent.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub topic: Vec<String>,
    /// Start at this index.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub index: Option<u64>,
}

/// One line of the stream. A frame with no fields is a heartbeat.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct EventFrame {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub index: Option<Index>,
    #[serde(default, skip_serializing_if = "Vec::is_empty", deserialize_with = "or_empty")]
    pub events: Vec<Event>,
    /// Why the stream ends here.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// With `Error`: the `index` with which to ask again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resume_at: Option<Index>,
}

string_enum! {
    pub enum Topic {
        Job = "Job",
        Allocation = "Allocation",
        Evaluation = "Evaluation",
        Deployment = "Deployment",
        Service = "Service",
        Node = "Node",
        NodePool = "NodePool",
        HostVolume = "HostVolume",
        AclPolicy = "ACLPolicy",
        AclRole = "ACLRole",
        AclToken = "ACLToken",
    }
}

string_enum! {
    pub enum EventType {
        JobRegistered = "JobRegistered",
        JobStatusUpdate = "JobStatusUpdate",
        JobDeregistered = "JobDeregistered",
        PlanResult = "PlanResult",
        AllocationUpdated = "AllocationUpdated",
        AllocationUpdateDesiredStatus = "AllocationUpdateDesiredStatus",
        DeploymentStatusUpdate = "DeploymentStatusUpdate",
        DeploymentAllocHealth = "DeploymentAllocHealth",
        DeploymentPromotion = "DeploymentPromotion",
        EvaluationUpdated = "EvaluationUpdated",
        NodeRegistration = "NodeRegistration",
        NodeEvent = "NodeEvent",
        NodeEligibility = "NodeEligibility",
        NodeDrain = "NodeDrain",
        NodeDeregistration = "NodeDeregistration",
        NodePoolUpserted = "NodePoolUpserted",
        NodePoolDeleted = "NodePoolDeleted",
        HostVolumeRegistered = "HostVolumeRegistered",
        HostVolumeDeleted = "HostVolumeDeleted",
        ServiceRegistration = "ServiceRegistration",
        ServiceDeregistration = "ServiceDeregistration",
        AclPolicyUpserted = "ACLPolicyUpserted",
        AclPolicyDeleted = "ACLPolicyDeleted",
        AclRoleUpserted = "ACLRoleUpserted",
        AclRoleDeleted = "ACLRoleDeleted",
        AclTokenUpserted = "ACLTokenUpserted",
        AclTokenDeleted = "ACLTokenDeleted",
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Event {
    pub topic: Topic,
    #[serde(rename = "Type")]
    pub kind: EventType,
    pub key: String,
    /// Other keys by which a reader can ask for this event.
    #[serde(deserialize_with = "or_empty")]
    pub filter_keys: Vec<String>,
    pub namespace: String,
    pub index: Index,
    #[serde(default)]
    pub time: Timestamp,
    pub payload: EventPayload,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct EventPayload {
    #[serde(flatten)]
    pub record: EventRecord,
    /// Tells a job that is purged or garbage collected from one that is only stopped.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub deleted: bool,
}

/// The record that an event is about, in the shape that its own endpoint gives.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[allow(clippy::large_enum_variant, reason = "events are made and read one at a time")]
pub enum EventRecord {
    Job(Job),
    Allocation(AllocStub),
    Deployment(Deployment),
    Evaluation(Evaluation),
    Service(ServiceRegistration),
    Node(Node),
    NodePool(NodePool),
    Volume(Option<HostVolume>),
    #[serde(rename = "ACLPolicy")]
    AclPolicy(Policy),
    #[serde(rename = "ACLRole")]
    AclRole(Role),
    #[serde(rename = "ACLToken")]
    AclToken(Token),
}
