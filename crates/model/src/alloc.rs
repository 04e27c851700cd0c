//! Allocations: one copy of a group, on one node.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::deployment::DeploymentStatus;
use crate::parking::Parking;
use crate::progress::{AllocStatus, Progress};
use crate::version::Revision;
use crate::volume::VolumeUse;
use crate::{AllocId, EvalId, Format, JobKey, Mhz, Mib, NodeId, Stamp, Timestamp};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Alloc {
    pub id: AllocId,
    pub job: JobKey,
    /// The version of the job that it runs. An edit in place moves this on.
    pub revision: Revision,
    pub group: Arc<str>,
    /// Which of the group's numbered copies it is.
    #[serde(rename = "copy")]
    pub index: u32,
    pub node: NodeId,
    pub eval: Option<EvalId>,
    /// Without what it has given up while it is parked.
    #[serde(rename = "grant")]
    pub resources: AllocatedResources,
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub volumes: Box<[VolumeUse]>,
    #[serde(default)]
    pub parking: Parking,
    /// The number of the last turn that it was given to restart in place.
    #[serde(default)]
    #[serde(rename = "turns")]
    pub restart_turn: u32,
    /// `None` unless a deployment placed it, or gave it its version.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "trial")]
    pub deployment_status: Option<DeploymentStatus>,
    /// Why the servers want it stopped, once they do.
    pub stop: Option<StopCause>,
    /// Whether a user wants it stopped without its `shutdown_delay`s.
    #[serde(default)]
    pub skips_delays: bool,
    /// The allocation that it replaces.
    pub previous: Option<AllocId>,
    /// The allocation that replaces it.
    pub next: Option<AllocId>,
    /// Its node is not told of it until `previous` has ended, so that the copy never runs twice.
    pub awaits_previous: bool,
    /// Its node went down and its group's `disconnect` block kept it. No plan has taken it back yet.
    pub disconnected: bool,
    /// It was given up with its node, and neither the node nor an operator has said since that it has stopped. This is
    /// noted only where a second copy could do harm.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unconfirmed: bool,
    /// The failures that led to it, oldest first.
    pub reschedules: Vec<RescheduleEvent>,
    pub progress: Progress,
    pub created: Stamp,
    pub modified: Stamp,
}

impl Alloc {
    /// Its name, as in `web.api[2]`.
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

    /// Whether it is wanted and has not ended: it counts as a copy, and its room is not free.
    pub fn is_live(&self) -> bool {
        self.stop.is_none() && !self.has_ended()
    }

    /// Whether any of its tasks is known to have started.
    pub fn has_started(&self) -> bool {
        self.progress.status == AllocStatus::Running || self.progress.tasks.iter().any(|task| task.started.is_some())
    }

    /// Whether its tasks ran to a good end. `job stop` and `alloc stop` also leave it complete, but are no success.
    pub fn has_succeeded(&self) -> bool {
        let ran_anyway = |cause: StopCause| !cause.is_deliberate() && self.has_started();
        self.progress.status == AllocStatus::Complete && self.stop.is_none_or(ran_anyway)
    }
}

/// The name of a group's numbered copy, as in `web.api[2]`.
pub fn alloc_name(job: &JobKey, group: &str, copy: u32) -> String {
    format!("{}.{group}[{copy}]", job.id)
}

/// The part of a node that an allocation was given.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct AllocatedResources {
    /// The sum over its tasks, with the share that `cores` stand for.
    pub cpu: Mhz,
    pub memory: Mib,
    pub disk: Mib,
    /// Cores of its own, handed to its tasks in the order in which they are written.
    pub cores: Vec<u16>,
    pub ports: Vec<AllocatedPort>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AllocatedPort {
    pub label: Arc<str>,
    /// The task whose own network declares it; `None` for a port of the group.
    pub task: Option<Arc<str>>,
    pub ip: IpAddr,
    pub number: u16,
}

/// Why the servers stop an allocation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum StopCause {
    /// `job stop`.
    JobStopped,
    /// `alloc stop`. The copy is placed anew.
    Requested,
    /// Its group is gone, or has fewer copies now.
    NotNeeded,
    /// The job was edited in a way that needs a new allocation.
    Updated,
    /// Its node no longer meets the job's rules.
    NoLongerMatches,
    /// Its node is being drained.
    Drained,
    /// Another program holds a dynamic port that it was given.
    PortTaken,
    /// Its node would not start it: a static port is held there, or the node finds a rule broken.
    Refused,
    /// Its room was given away while it waited for its inputs, and the copy goes where there is some.
    RoomTaken,
    /// A volume that it uses is being moved to another node.
    VolumeMoved,
    NodeLost,
    /// Its node came back, and the other copy was kept.
    Duplicate,
    Preempted {
        by: AllocId,
    },
}

impl StopCause {
    /// The cause that has the same effect on a node of this format.
    pub fn as_read_by(self, format: Format) -> Self {
        match self {
            Self::Drained if format == Format::One => Self::NoLongerMatches,
            Self::VolumeMoved if format < Format::Three => Self::NoLongerMatches,
            cause => cause,
        }
    }

    /// Whether a user asked for the end, so that it is no failure of batch work.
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
            Self::RoomTaken => f.write_str("its room was taken while it waited for its inputs"),
            Self::VolumeMoved => f.write_str("its volume is being moved"),
            Self::NodeLost => f.write_str("its node is down"),
            Self::Duplicate => f.write_str("another allocation of this copy was kept"),
            Self::Preempted { by } => write!(f, "it gave way to allocation {}", by.short()),
        }
    }
}

/// One failure, and the wait before the copy was placed again.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RescheduleEvent {
    pub at: Timestamp,
    pub alloc: AllocId,
    pub node: NodeId,
    pub delay: Duration,
}
