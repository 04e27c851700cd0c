//! What the scheduler decides for one job.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::alloc::{AllocatedResources, RescheduleEvent, StopCause};
use crate::deployment::{DeploymentUpdate, PlacementKind};
use crate::reason::Unplaced;
use crate::version::Revision;
use crate::{AllocId, EvalId, Format, JobKey, MoveId, NodeId, Timestamp, VolumeId};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub job: JobKey,
    /// The version that is placed.
    pub revision: Revision,
    /// Taken before all else.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step: Option<Box<DeploymentUpdate>>,
    pub stop: Vec<(AllocId, StopCause)>,
    /// Allocations that take the new version as they are.
    pub update: Vec<AllocId>,
    /// Allocations on a node that is down, whose fate is unknown from now on.
    pub disconnect: Vec<AllocId>,
    /// Disconnected allocations that are their copy's one allocation again.
    pub reconnect: Vec<AllocId>,
    /// Parked allocations that get their room back, each with its new cores.
    #[serde(default)]
    pub resume: Vec<(AllocId, Vec<u16>)>,
    /// Allocations whose turn it is to restart in place.
    #[serde(default)]
    pub restart: Vec<AllocId>,
    /// Allocations that need not wait any longer for word that their predecessor has stopped.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub release: Vec<AllocId>,
    pub place: Vec<Placement>,
    /// Volumes that are in the way of a drain.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub moves: Vec<MoveOrder>,
    /// What is left over. A big job takes several plans, and only its last says this.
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

    /// What every server must read before this goes into the log.
    pub fn format(&self) -> Format {
        let is_deferred = self.backlog.as_ref().is_some_and(|backlog| backlog.deferred);
        let is_new = is_deferred || !self.release.is_empty() || !self.moves.is_empty();
        Format::two_if(self.step.is_some()).max(Format::three_if(is_new))
    }
}

/// Asks that a volume be moved to a node, along with those that its users need beside it.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct MoveOrder {
    pub id: MoveId,
    pub volume: VolumeId,
    pub to: NodeId,
}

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
    /// Whether it must not start until `previous` has ended.
    pub awaits_previous: bool,
    pub reschedules: Vec<RescheduleEvent>,
    #[serde(default, skip_serializing_if = "PlacementKind::is_current")]
    #[serde(rename = "cast")]
    pub kind: PlacementKind,
}

/// The work of a job that is still to be placed.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Backlog {
    pub unplaced: Vec<Unplaced>,
    /// The evaluation that stands for `unplaced`. It keeps its id for as long as any copy waits.
    pub blocked: Option<EvalId>,
    /// When the next failed copy is placed again.
    pub retry_at: Option<Timestamp>,
    /// Whether a group waits for the allocations of the group that it replaces to stop.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub deferred: bool,
    /// A node where a waiting copy fits once batch work has ended. Of all such claims only the foremost job's counts.
    pub claim: Option<NodeId>,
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

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Algorithm {
    Binpack,
    Spread,
}

/// Which kinds of job may displace work of a lower priority.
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
