//! What the scheduler decides for one job.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::alloc::{AllocatedResources, RescheduleEvent, StopCause};
use crate::deployment::{DeploymentUpdate, PlacementKind};
use crate::prefetch::Prefetch;
use crate::reason::Unplaced;
use crate::version::Revision;
use crate::{AllocId, EvalId, Format, JobKey, MoveId, NodeId, Timestamp, VolumeId};

/// The changes that one scheduling pass makes to one job. They are applied together or not at all.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub job: JobKey,
    /// The version that is placed.
    pub revision: Revision,
    /// The deployment's next step, which is applied first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step: Option<Box<DeploymentUpdate>>,
    pub stop: Vec<(AllocId, StopCause)>,
    /// Allocations that are updated in place to the new version.
    pub update: Vec<AllocId>,
    /// Allocations on a node that is down, whose status becomes `unknown`.
    pub disconnect: Vec<AllocId>,
    /// Disconnected allocations that become the only allocation at their index again.
    pub reconnect: Vec<AllocId>,
    /// Parked allocations that get their resources back, each with its new cores.
    #[serde(default)]
    pub resume: Vec<(AllocId, Vec<u16>)>,
    /// Allocations that may now restart in place.
    #[serde(default)]
    pub restart: Vec<AllocId>,
    /// Allocations that no longer wait for confirmation that their predecessor has stopped.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub release: Vec<AllocId>,
    pub place: Vec<Placement>,
    /// Volume moves that a drain needs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub moves: Vec<MoveOrder>,
    /// What is still to be placed. A large job takes several plans, and only the last one has this.
    #[serde(rename = "rest")]
    pub backlog: Option<Backlog>,
}

impl Plan {
    pub fn empty(job: JobKey, revision: Revision) -> Self {
        Self {
            job,
            revision,
            step: None,
            stop: Vec::new(),
            update: Vec::new(),
            disconnect: Vec::new(),
            reconnect: Vec::new(),
            resume: Vec::new(),
            restart: Vec::new(),
            release: Vec::new(),
            place: Vec::new(),
            moves: Vec::new(),
            backlog: None,
        }
    }

    /// The job version that `placement` runs.
    pub fn revision_of(&self, placement: &Placement) -> Revision {
        match placement.kind {
            PlacementKind::PreviousVersion(revision) => revision,
            PlacementKind::Current | PlacementKind::Canary => self.revision,
        }
    }

    /// The format that every server must read before this plan goes into the log.
    pub fn format(&self) -> Format {
        let waits = self.backlog.as_ref().is_some_and(|backlog| backlog.deferred || !backlog.prefetches.is_empty());
        let is_new = waits || !self.release.is_empty() || !self.moves.is_empty();
        Format::two_if(self.step.is_some()).max(Format::three_if(is_new))
    }
}

/// A request to move a volume to a node, along with the other volumes that its users have claimed.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct MoveOrder {
    pub id: MoveId,
    pub volume: VolumeId,
    pub to: NodeId,
}

/// A new allocation in a plan.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    pub id: AllocId,
    pub group: Arc<str>,
    #[serde(rename = "copy")]
    pub index: u32,
    pub node: NodeId,
    #[serde(rename = "grant")]
    pub resources: AllocatedResources,
    pub previous: Option<AllocId>,
    /// Whether the allocation must not start until `previous` has ended.
    pub awaits_previous: bool,
    pub reschedules: Vec<RescheduleEvent>,
    #[serde(rename = "cast", default, skip_serializing_if = "PlacementKind::is_current")]
    pub kind: PlacementKind,
}

/// The work of a job that is still to be placed.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Backlog {
    pub unplaced: Vec<Unplaced>,
    /// The blocked evaluation for `unplaced`. It keeps its id for as long as any allocation is unplaced.
    pub blocked: Option<EvalId>,
    /// When the next failed allocation is rescheduled.
    pub retry_at: Option<Timestamp>,
    /// Whether a group waits for the allocations of the group that it replaces to stop.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub deferred: bool,
    /// A node to reserve, where an unplaced allocation fits once batch work has ended. Only the reservation of the
    /// first such job in the queue has any effect.
    #[serde(rename = "claim")]
    pub reservation: Option<NodeId>,
    /// The replacements that wait for their images.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub prefetches: Vec<Prefetch>,
}

impl Backlog {
    /// The prefetch for the replacement of `alloc`, if there is one.
    pub fn prefetch_of(&self, alloc: AllocId) -> Option<&Prefetch> {
        self.prefetches.iter().find(|prefetch| prefetch.alloc == alloc)
    }
}

/// The cluster's settings for placement.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SchedulerConfig {
    pub algorithm: Algorithm,
    /// Whether `memory_max` lets a task use more memory than it was placed with.
    pub memory_oversubscription: bool,
    /// Whether only management tokens may register jobs.
    pub reject_job_registration: bool,
    /// Whether planning is suspended.
    pub paused: bool,
    pub preemption: Preemption,
}

/// Whether otherwise equal nodes are filled fullest first or emptiest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Algorithm {
    Binpack,
    Spread,
}

/// Which kinds of job may preempt allocations of a lower priority.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Preemption {
    pub service: bool,
    pub batch: bool,
    pub system: bool,
    pub sysbatch: bool,
}

impl Default for SchedulerConfig {
    fn default() -> Self {
        Self {
            algorithm: Algorithm::Binpack,
            memory_oversubscription: false,
            reject_job_registration: false,
            paused: false,
            preemption: Preemption { service: false, batch: false, system: true, sysbatch: false },
        }
    }
}
