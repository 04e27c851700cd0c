//! The long-lived connection between a node and the leader.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use drover_model::alloc::input_wait::Parking;
use drover_model::alloc::progress::AllocReport;
use drover_model::alloc::{AllocatedResources, StopCause};
use drover_model::launch::Origin;
use drover_model::node::NodeInfo;
use drover_model::version::Revision;
use drover_model::{AllocId, Job, NodeId, Timestamp};
use serde::{Deserialize, Serialize};

use crate::call::Call;

/// The most nodes, allocations or reports in one message.
pub const BATCH_MAX: usize = 500;
/// A node abandons a watch that has been silent for this long.
pub const WATCH_SILENCE_MAX: Duration = Duration::from_secs(30);
/// The most nodes that one agent's key may register.
pub const NODES_PER_AGENT_MAX: u32 = 200_000;

/// The leader's answer to a request for a session.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct SessionTerms {
    /// Either side ends the session when it has heard nothing for this long.
    pub silence_max: Duration,
    /// The cluster's epoch: see [`drover_model::trust::Cluster::epoch`].
    pub epoch: Timestamp,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum NodeMessage {
    /// Sent first, for every node of the session, and again for one that changes.
    Describe(Vec<Arc<NodeInfo>>),
    /// Every node has been described, so the leader should send their allocations.
    Sync,
    /// The node sends no more reports until it gets [`ServerMessage::Stored`].
    Reports(Vec<AllocReport>),
    Heartbeat,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ServerMessage {
    /// Allocations that are new or changed, and the versions that they name.
    Assign {
        versions: Vec<Version>,
        allocs: Vec<Assignment<Revision>>,
        forgotten: Vec<AllocId>,
    },
    /// The allocations sent since [`NodeMessage::Sync`] are the complete set.
    Synced,
    /// The index at which a backup was last restored. It comes before [`ServerMessage::Synced`], to nodes of format 3.
    Restored(drover_model::Index),
    /// The last reports are durable.
    Stored,
    /// Asks the node to open a connection with this ticket, and to answer `call` on it.
    Call {
        ticket: u64,
        node: NodeId,
        call: Call,
    },
    /// The servers' addresses.
    Servers(Vec<String>),
    Heartbeat,
}

/// One version of a job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Version {
    pub revision: Revision,
    pub number: u64,
    pub job: Arc<Job>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Arc<Origin>>,
}

/// The desired state of one allocation. On the wire its version is only a [`Revision`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Assignment<V = Version> {
    pub id: AllocId,
    pub node: NodeId,
    pub version: V,
    pub group: Arc<str>,
    #[serde(rename = "copy")]
    pub index: u32,
    #[serde(rename = "grant")]
    pub resources: AllocatedResources,
    /// The allocations that may hold the data which this one takes over, the latest first.
    #[serde(rename = "forebears", default)]
    pub previous_allocs: Vec<(AllocId, NodeId)>,
    /// The network location of each volume that was assigned as a network file system, by name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub network_volumes: BTreeMap<String, String>,
    #[serde(default)]
    pub parking: Parking,
    /// The number of the last in-place restart that the scheduler has allowed.
    #[serde(rename = "turns", default)]
    pub restart_turn: u32,
    /// Whether the services use their `canary_tags` and `canary_meta`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub canary: bool,
    pub stop: Option<StopCause>,
    /// Whether the stop skips the `shutdown_delay`s.
    #[serde(default)]
    pub skips_delays: bool,
    /// For an allocation that is stopping, how long is left of its node's drain.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drain_time_left: Option<Duration>,
    /// The servers consider the allocation ended. A node that does not know it must not start it.
    pub ended: bool,
    /// The servers are waiting for the node to confirm the end, even if the node has never seen the allocation.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unconfirmed: bool,
    /// Whether the tasks may use memory up to their `memory_max`.
    pub memory_oversubscription: bool,
    /// The default Consul identities from the leader's settings. Only a node of format 3 reads them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub consul_identities: Option<Arc<drover_model::consul::DefaultIdentities>>,
}

impl<V> Assignment<V> {
    pub fn with_version(self, version: Version) -> Assignment {
        let Self {
            id,
            node,
            version: _,
            group,
            index,
            resources,
            previous_allocs,
            network_volumes,
            parking,
            restart_turn,
            canary,
            stop,
            skips_delays,
            drain_time_left,
            ended,
            unconfirmed,
            memory_oversubscription,
            consul_identities,
        } = self;
        Assignment {
            id,
            node,
            version,
            group,
            index,
            resources,
            previous_allocs,
            network_volumes,
            parking,
            restart_turn,
            canary,
            stop,
            skips_delays,
            drain_time_left,
            ended,
            unconfirmed,
            memory_oversubscription,
            consul_identities,
        }
    }
}
