//! Deployments: the rollout of one version of a job, and the health of each allocation in it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::alloc::Alloc;
use crate::reason::AllocWhy;
use crate::version::Revision;
use crate::{AllocId, DeploymentId, JobKey, Stamp, Timestamp};

/// The rollout of one version of a job. A version has at most one, so trying again makes a new version.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "DeploymentRecord")]
pub struct Deployment {
    pub id: DeploymentId,
    pub job: JobKey,
    pub revision: Revision,
    /// The number of that version.
    pub version: u64,
    pub phase: DeploymentPhase,
    /// The groups that take part: those whose `max_parallel` is not zero.
    pub groups: BTreeMap<Arc<str>, GroupDeployment>,
    pub created: Stamp,
    pub modified: Stamp,
}

/// Where a deployment stands. [`Deployment::status`] gives Nomad's word for it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum DeploymentPhase {
    Running,
    /// No allocation is replaced, and no deadline runs.
    Paused,
    Successful,
    Failed(Box<DeploymentFailure>),
    /// A newer version was submitted before the deployment ended.
    Superseded,
    JobStopped,
}

/// Why a deployment failed, and what followed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DeploymentFailure {
    pub cause: FailureCause,
    /// Some of the allocations at fault, as they were at the failure. A revert may have replaced them since.
    #[serde(rename = "copies")]
    pub allocs: Vec<AllocWhy>,
    /// `None` without `auto_revert`.
    pub revert: Option<Revert>,
}

/// What made a deployment fail.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum FailureCause {
    /// No allocation of this group became healthy within its `progress_deadline`.
    NoProgress(Arc<str>),
    /// An allocation of this group is unhealthy, and no other is pending.
    Unhealthy(Arc<str>),
    /// `deployment fail`.
    ByUser,
    /// A registry has refused an image of this group, and none of its allocations is healthy. This needs format 3.
    ImageRefused(Arc<str>),
}

impl FailureCause {
    /// The group at fault, if one is.
    pub fn group(&self) -> Option<&Arc<str>> {
        match self {
            Self::NoProgress(group) | Self::Unhealthy(group) | Self::ImageRefused(group) => Some(group),
            Self::ByUser => None,
        }
    }
}

/// What `auto_revert` did about a failed deployment.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Revert {
    /// The job was reverted to this version.
    To(u64),
    /// Nothing was done, because this version, the latest stable one, is the same as the one that failed.
    SameAs(u64),
    NoStableVersion,
    /// Nothing was done, because this version, the latest stable one, would now be refused. This needs format 3.
    Refused(u64),
}

/// One group's part in a deployment. The counts are of allocations, so an index that is rescheduled counts twice.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GroupDeployment {
    /// Nomad's `DesiredTotal`.
    #[serde(rename = "wanted")]
    pub desired_total: u32,
    #[serde(rename = "wanted_canaries")]
    pub desired_canaries: u32,
    /// The version being replaced. While the rollout is held, the indexes that it has not reached keep running this.
    #[serde(rename = "established")]
    pub previous_revision: Option<Revision>,
    pub auto_promote: bool,
    pub auto_revert: bool,
    /// Whether the group's `health_check` is `manual`.
    #[serde(rename = "judged_by_user", default)]
    pub manual_health: bool,
    pub progress_deadline: Duration,
    pub canaries: Vec<AllocId>,
    pub promoted: bool,
    pub placed: u32,
    pub healthy: u32,
    pub unhealthy: u32,
    /// When the deployment fails unless another allocation is healthy by then. `None` while no allocation is pending.
    #[serde(rename = "progress_by")]
    pub require_progress_by: Option<Timestamp>,
}

/// An allocation's part in the deployment of the version that it runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeploymentStatus {
    #[serde(rename = "verdict")]
    pub health: AllocHealth,
    pub role: DeploymentRole,
    /// When the allocation became able to start, had its health set or was promoted, whichever came last.
    pub since: Timestamp,
}

/// An allocation's health in its deployment. Once it is decided, only a user can change it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum AllocHealth {
    Pending,
    Healthy,
    Unhealthy,
}

/// Whether an allocation is, or was, a canary.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeploymentRole {
    Regular,
    /// Runs in addition to the group's count, except in a system job, which has one allocation on each node.
    Canary,
    /// A canary that has been promoted.
    Promoted,
}

/// What a plan does to its job's deployment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum DeploymentUpdate {
    Open {
        id: DeploymentId,
        groups: BTreeMap<Arc<str>, GroupDeployment>,
        /// An earlier version that had no deployment, and is marked stable because its allocations are healthy.
        #[serde(rename = "proven", default, skip_serializing_if = "Option::is_none")]
        stable_revision: Option<Revision>,
    },
    /// Sets the health of allocations.
    #[serde(rename = "Judge")]
    SetHealth {
        healthy: Vec<AllocId>,
        unhealthy: Vec<AllocId>,
    },
    Promote,
    Succeed,
    Fail {
        cause: FailureCause,
        #[serde(rename = "copies")]
        allocs: Vec<AllocWhy>,
    },
}

/// What a new allocation is placed as.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum PlacementKind {
    /// An ordinary allocation of the job's current version.
    #[default]
    Current,
    Canary,
    /// An allocation of this earlier version, because the rollout of the current one is held.
    #[serde(rename = "Established")]
    PreviousVersion(Revision),
}

impl PlacementKind {
    pub fn is_current(&self) -> bool {
        *self == Self::Current
    }
}

impl Alloc {
    pub fn is_canary(&self) -> bool {
        self.deployment_status.is_some_and(|status| status.role == DeploymentRole::Canary)
    }

    /// Restarts the `healthy_deadline` from `now`, for an allocation that could not start earlier.
    pub fn start_health_wait(&mut self, now: Timestamp) {
        if let Some(status) = self.deployment_status.as_mut().filter(|status| status.health == AllocHealth::Pending) {
            status.since = now;
        }
    }

    /// `None` if the allocation is part of no deployment.
    pub fn health(&self) -> Option<AllocHealth> {
        self.deployment_status.map(|status| status.health)
    }
}

impl GroupDeployment {
    /// Whether the group has canaries that are not promoted.
    pub fn is_canarying(&self) -> bool {
        self.desired_canaries > 0 && !self.promoted
    }

    /// How many healthy allocations complete the present stage: the canaries, or else the whole group.
    pub fn target(&self) -> u32 {
        if self.is_canarying() { self.desired_canaries } else { self.desired_total }
    }

    /// How many allocations are not yet known to be healthy or unhealthy.
    pub fn pending_health(&self) -> u32 {
        self.placed.saturating_sub(self.healthy + self.unhealthy).min(self.target().saturating_sub(self.healthy))
    }

    /// Restarts the `progress_deadline` from `now`.
    pub fn renew_deadline(&mut self, now: Timestamp) {
        self.require_progress_by = (!self.progress_deadline.is_zero()).then(|| now + self.progress_deadline);
    }
}

impl Deployment {
    /// Whether the deployment is running or paused.
    pub fn is_active(&self) -> bool {
        matches!(self.phase, DeploymentPhase::Running | DeploymentPhase::Paused)
    }

    pub fn failure(&self) -> Option<&DeploymentFailure> {
        match &self.phase {
            DeploymentPhase::Failed(failure) => Some(failure),
            _ => None,
        }
    }

    /// Whether it has canaries that only a user can promote.
    pub fn awaits_promotion(&self) -> bool {
        self.is_active() && self.groups.values().any(GroupDeployment::is_canarying) && !self.auto_promotes()
    }

    /// Whether it has canaries that only a user can promote, and they are healthy.
    pub fn is_ready_for_promotion(&self) -> bool {
        let has_healthy_canaries =
            |group: &GroupDeployment| !group.is_canarying() || group.healthy >= group.desired_canaries;
        self.awaits_promotion() && self.groups.values().all(has_healthy_canaries)
    }

    /// Whether it has pending allocations whose health only a user can set.
    pub fn awaits_health(&self) -> bool {
        self.is_active() && self.groups.values().any(|group| group.manual_health && group.pending_health() > 0)
    }

    /// Whether the deployment cannot succeed until a user acts.
    pub fn awaits_user(&self) -> bool {
        self.phase == DeploymentPhase::Paused || self.is_ready_for_promotion() || self.awaits_health()
    }

    /// Whether every group with canaries has `auto_promote`.
    pub fn auto_promotes(&self) -> bool {
        self.groups.values().all(|group| group.auto_promote || !group.is_canarying())
    }

    /// Nomad's `Status`.
    pub fn status(&self) -> &'static str {
        match self.phase {
            DeploymentPhase::Running => "running",
            DeploymentPhase::Paused => "paused",
            DeploymentPhase::Successful => "successful",
            DeploymentPhase::Failed(_) => "failed",
            DeploymentPhase::Superseded | DeploymentPhase::JobStopped => "cancelled",
        }
    }

    /// Nomad's `StatusDescription`, in the words that its clients look for.
    pub fn description(&self) -> String {
        let is_canarying = self.groups.values().any(GroupDeployment::is_canarying);
        let text = match &self.phase {
            DeploymentPhase::Running if self.awaits_promotion() => {
                "Deployment is running but requires manual promotion"
            }
            DeploymentPhase::Running if is_canarying => "Deployment is running pending automatic promotion",
            DeploymentPhase::Running => "Deployment is running",
            DeploymentPhase::Paused => "Deployment is paused",
            DeploymentPhase::Successful => "Deployment completed successfully",
            DeploymentPhase::Superseded => "Cancelled due to newer version of job",
            DeploymentPhase::JobStopped => "Cancelled because job is stopped",
            DeploymentPhase::Failed(failure) => match failure.cause {
                FailureCause::NoProgress(_) => "Failed due to progress deadline",
                FailureCause::Unhealthy(_) => "Failed due to unhealthy allocations",
                FailureCause::ImageRefused(_) => "Failed due to an image that cannot be fetched",
                FailureCause::ByUser => "Deployment marked as failed",
            },
        };
        match self.failure().and_then(|failure| failure.revert) {
            None => text.to_owned(),
            Some(Revert::To(version)) => format!("{text} - rolling back to job version {version}"),
            Some(Revert::SameAs(version)) => {
                format!("{text} - not rolling back to stable job version {version}, which is the same")
            }
            Some(Revert::Refused(version)) => {
                format!("{text} - not rolling back to stable job version {version}, which would now be refused")
            }
            Some(Revert::NoStableVersion) => format!("{text} - no stable job version to auto revert to"),
        }
    }
}
