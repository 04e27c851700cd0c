//! Allocations, the resources that they hold, and what their nodes report about them.

pub mod event;
pub mod input_wait;
pub mod port;
pub mod progress;
pub mod service;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::alloc::input_wait::Parking;
use crate::alloc::progress::{AllocStatus, Progress};
use crate::deployment::DeploymentStatus;
use crate::version::Revision;
use crate::volume::VolumeUse;
use crate::{AllocId, EvalId, Format, JobKey, Mhz, Mib, NodeId, Stamp, Timestamp};

/// One instance of a job's group, placed on one node.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Alloc {
    pub id: AllocId,
    pub job: JobKey,
    /// The version of the job that the allocation runs. An in-place update advances it.
    pub revision: Revision,
    pub group: Arc<str>,
    /// The allocation's index within its group: the 2 of `web.api[2]`.
    #[serde(rename = "copy")]
    pub index: u32,
    pub node: NodeId,
    /// The evaluation that placed it, if one did.
    pub eval: Option<EvalId>,
    /// What the allocation holds now, less what it has released while it waits for template inputs.
    #[serde(rename = "grant")]
    pub resources: AllocatedResources,
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub volumes: Box<[VolumeUse]>,
    #[serde(default)]
    pub parking: Parking,
    /// The number of the last turn that the leader granted for a restart in place.
    #[serde(default, rename = "turns")]
    pub restart_turn: u32,
    /// `None` unless a deployment placed the allocation, or updated it in place.
    #[serde(default, skip_serializing_if = "Option::is_none", rename = "trial")]
    pub deployment_status: Option<DeploymentStatus>,
    /// Why the servers want the allocation stopped; `None` while they want it running.
    pub stop: Option<StopCause>,
    /// Whether a user stopped it with `-no-shutdown-delay`.
    #[serde(rename = "skips_delays", default)]
    pub no_shutdown_delay: bool,
    /// The allocation that this one replaces.
    pub previous: Option<AllocId>,
    /// The allocation that replaces this one.
    pub next: Option<AllocId>,
    /// Whether the allocation is withheld from its node until `previous` has ended, so that one index never runs twice.
    pub awaits_previous: bool,
    /// Whether its node went down, the group's `disconnect` block kept it, and no plan has reconnected it yet.
    pub disconnected: bool,
    /// Whether it was lost with its node, and neither the node nor an operator has confirmed since that it has stopped.
    /// This is set only where running a second instance could do harm.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unconfirmed: bool,
    /// The failures that led to this allocation, oldest first.
    pub reschedules: Vec<RescheduleEvent>,
    /// The node's latest report.
    pub progress: Progress,
    pub created: Stamp,
    pub modified: Stamp,
}

impl Alloc {
    /// The allocation's name, as in `web.api[2]`.
    pub fn name(&self) -> String {
        alloc_name(&self.job, &self.group, self.index)
    }

    /// Whether none of its tasks runs or will run again, as far as the servers can know.
    pub fn has_ended(&self) -> bool {
        self.progress.status.is_final()
    }

    /// Whether it has ended, and no doubt is left that its tasks have stopped.
    pub fn has_stopped(&self) -> bool {
        self.has_ended() && !self.unconfirmed
    }

    /// Whether it is wanted and has not ended, and so counts towards its group's `count` and holds its resources.
    pub fn is_live(&self) -> bool {
        self.stop.is_none() && !self.has_ended()
    }

    /// Whether any of its tasks is known to have started.
    pub fn has_started(&self) -> bool {
        self.progress.status == AllocStatus::Running || self.progress.tasks.iter().any(|task| task.started.is_some())
    }

    /// Whether its tasks finished successfully. `job stop` and `alloc stop` also leave it complete, but do not count.
    pub fn has_succeeded(&self) -> bool {
        let ran_anyway = |cause: StopCause| !cause.is_deliberate() && self.has_started();
        self.progress.status == AllocStatus::Complete && self.stop.is_none_or(ran_anyway)
    }
}

/// The name of the allocation with this index, as in `web.api[2]`.
pub fn alloc_name(job: &JobKey, group: &str, index: u32) -> String {
    format!("{}.{group}[{index}]", job.id)
}

/// The resources of a node that an allocation was given.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct AllocatedResources {
    /// The most that its tasks need at one time, and the CPU that their `cores` amount to.
    pub cpu: Mhz,
    pub memory: Mib,
    pub disk: Mib,
    /// Reserved cores, which are dealt to the tasks in the order of the job file.
    pub cores: Vec<u16>,
    pub ports: Vec<AllocatedPort>,
}

/// A host port that an allocation was given.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AllocatedPort {
    pub label: Arc<str>,
    /// The task whose own network declares it; `None` for a port of the group.
    pub task: Option<Arc<str>>,
    pub ip: IpAddr,
    pub number: u16,
}

/// Why the servers stop an allocation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum StopCause {
    /// `job stop`.
    JobStopped,
    /// `alloc stop`. A replacement is placed.
    Requested,
    /// The group is gone, or has a lower count now.
    NotNeeded,
    /// The job was edited in a way that needs a new allocation.
    Updated,
    /// The node no longer meets the job's rules.
    NoLongerMatches,
    /// The node is being drained.
    Drained,
    /// Another program holds a dynamic port that it was given.
    PortTaken,
    /// The node would not start it: a static port is in use there, or the node fails one of the job's rules.
    Refused,
    /// The resources that it released while it waited for inputs went to others, so it is replaced where there are
    /// some.
    #[serde(rename = "RoomTaken")]
    ResourcesTaken,
    /// A volume that it uses is being moved to another node.
    VolumeMoved,
    /// The node is down.
    NodeLost,
    /// The node reconnected, and the other allocation of this index was kept.
    Duplicate,
    /// An allocation of a higher priority needs its resources.
    Preempted { by: AllocId },
}

impl StopCause {
    /// The cause to send to a node that reads up to `format`: this one, or an older one with the same effect.
    pub fn as_read_by(self, format: Format) -> Self {
        match self {
            Self::VolumeMoved if format < Format::Three => Self::NoLongerMatches,
            cause => cause,
        }
    }

    /// Whether a user asked for the stop, so that batch work is not counted as failed.
    pub fn is_deliberate(self) -> bool {
        matches!(self, Self::JobStopped | Self::Requested)
    }
}

impl std::fmt::Display for StopCause {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::JobStopped => f.write_str("the job was stopped"),
            Self::Requested => f.write_str("a user stopped it"),
            Self::NotNeeded => f.write_str("the job no longer needs this copy"),
            Self::Updated => f.write_str("a new version of the job replaces it"),
            Self::NoLongerMatches => f.write_str("its node no longer meets the job's rules"),
            Self::Drained => f.write_str("its node was drained"),
            Self::PortTaken => f.write_str("another program holds a port that it was given"),
            Self::Refused => f.write_str("its node could not start it"),
            Self::ResourcesTaken => f.write_str("its room was taken while it waited for its inputs"),
            Self::VolumeMoved => f.write_str("its volume is being moved"),
            Self::NodeLost => f.write_str("its node is down"),
            Self::Duplicate => f.write_str("another allocation of this copy was kept"),
            Self::Preempted { by } => write!(f, "it gave way to allocation {}", by.short()),
        }
    }
}

/// One failure of an allocation, and the delay before its replacement was placed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RescheduleEvent {
    pub at: Timestamp,
    pub alloc: AllocId,
    pub node: NodeId,
    pub delay: Duration,
}
