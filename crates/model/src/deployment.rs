//! Deployments: the rollout of one version of a job, and how each of its allocations fares in it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::alloc::Alloc;
use crate::reason::AllocWhy;
use crate::version::Revision;
use crate::{AllocId, DeploymentId, JobKey, Stamp, Timestamp};

/// A version has at most one. Trying again makes a new version.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Deployment {
    pub id: DeploymentId,
    pub job: JobKey,
    pub revision: Revision,
    /// The number of that version.
    pub version: u64,
    pub phase: DeploymentPhase,
    /// The groups that roll: those whose `max_parallel` is not zero.
    pub groups: BTreeMap<Arc<str>, GroupDeployment>,
    pub created: Stamp,
    pub modified: Stamp,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum DeploymentPhase {
    Running,
    /// No copy is replaced, and no deadline runs.
    Paused,
    Successful,
    Failed(Box<DeploymentFailure>),
    /// A newer version came before it had ended.
    Superseded,
    JobStopped,
}

/// Why a deployment failed, and what followed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct DeploymentFailure {
    pub cause: FailureCause,
    /// Some of the copies at fault, as they stood then. A revert may have replaced them since.
    pub copies: Vec<AllocWhy>,
    /// `None` without `auto_revert`.
    pub revert: Option<Revert>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum FailureCause {
    /// No copy of this group became healthy within its `progress_deadline`.
    NoProgress(Arc<str>),
    /// A copy of this group is unhealthy, and there is nothing more to wait for.
    Unhealthy(Arc<str>),
    /// `deployment fail`.
    ByUser,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Revert {
    /// The job went back to what this version said.
    To(u64),
    /// This, the latest stable version, says the same as the one that failed.
    SameAs(u64),
    NoStableVersion,
}

/// One group's part in a deployment. The counts are of allocations, so a copy that is placed again counts twice.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct GroupDeployment {
    pub wanted: u32,
    pub wanted_canaries: u32,
    /// The version that it takes over from. While it is held, the copies that it has not reached are kept up in this.
    pub established: Option<Revision>,
    pub auto_promote: bool,
    pub auto_revert: bool,
    /// Its `health_check` is `manual`.
    #[serde(default)]
    pub judged_by_user: bool,
    pub progress_deadline: Duration,
    pub canaries: Vec<AllocId>,
    pub promoted: bool,
    pub placed: u32,
    pub healthy: u32,
    pub unhealthy: u32,
    /// When it fails unless another allocation is healthy by then. `None` while it waits for no allocation.
    pub progress_by: Option<Timestamp>,
}

/// An allocation's part in the deployment of the version that it runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeploymentStatus {
    #[serde(rename = "verdict")]
    pub health: AllocHealth,
    pub role: DeploymentRole,
    /// When it could begin, was judged or was promoted, whichever came last.
    pub since: Timestamp,
}

/// Once given it stands, unless a user gives another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum AllocHealth {
    Pending,
    Healthy,
    Unhealthy,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeploymentRole {
    Regular,
    /// It runs beside the group's copies, except in a system job, which has one copy on a node.
    Canary,
    /// It was a canary.
    Promoted,
}

/// What a plan does to its job's deployment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum DeploymentUpdate {
    Open {
        id: DeploymentId,
        groups: BTreeMap<Arc<str>, GroupDeployment>,
        /// An earlier version that had no deployment, and is stable by the health of its copies.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        proven: Option<Revision>,
    },
    Judge {
        healthy: Vec<AllocId>,
        unhealthy: Vec<AllocId>,
    },
    Promote,
    Succeed,
    Fail {
        cause: FailureCause,
        copies: Vec<AllocWhy>,
    },
}

/// What a new allocation is placed as.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum PlacementKind {
    #[default]
    Current,
    Canary,
    /// A copy of this earlier version, because the rollout of the current one is held.
    Established(Revision),
}

impl PlacementKind {
    pub fn is_current(&self) -> bool {
        *self == Self::Current
    }
}

impl Alloc {
    pub fn is_canary(&self) -> bool {
        self.deployment_status.is_some_and(|trial| trial.role == DeploymentRole::Canary)
    }

    /// Starts the clock of its `healthy_deadline` afresh, since it could not begin before `now`.
    pub fn start_health_wait(&mut self, now: Timestamp) {
        if let Some(trial) = self.deployment_status.as_mut().filter(|trial| trial.health == AllocHealth::Pending) {
            trial.since = now;
        }
    }

    /// `None` if it is part of no deployment.
    pub fn health(&self) -> Option<AllocHealth> {
        self.deployment_status.map(|trial| trial.health)
    }
}

impl GroupDeployment {
    /// Whether it has canaries that are not promoted.
    pub fn is_canarying(&self) -> bool {
        self.wanted_canaries > 0 && !self.promoted
    }

    /// How many healthy allocations end its present stage.
    pub fn target(&self) -> u32 {
        if self.is_canarying() { self.wanted_canaries } else { self.wanted }
    }

    /// How many of its allocations have no verdict yet.
    pub fn pending_health(&self) -> u32 {
        self.placed.saturating_sub(self.healthy + self.unhealthy).min(self.target().saturating_sub(self.healthy))
    }

    /// Gives it a whole `progress_deadline` from `now`.
    pub fn renew_deadline(&mut self, now: Timestamp) {
        self.progress_by = (!self.progress_deadline.is_zero()).then(|| now + self.progress_deadline);
    }
}

impl Deployment {
    pub fn is_active(&self) -> bool {
        matches!(self.phase, DeploymentPhase::Running | DeploymentPhase::Paused)
    }

    pub fn failure(&self) -> Option<&DeploymentFailure> {
        match &self.phase {
            DeploymentPhase::Failed(setback) => Some(setback),
            _ => None,
        }
    }

    /// Whether it has canaries that only a user can promote.
    pub fn awaits_promotion(&self) -> bool {
        self.is_active() && self.groups.values().any(GroupDeployment::is_canarying) && !self.promotes_itself()
    }

    /// Whether it has canaries that only a user can promote, and they are healthy.
    pub fn is_ready_for_promotion(&self) -> bool {
        let is_proven = |group: &GroupDeployment| !group.is_canarying() || group.healthy >= group.wanted_canaries;
        self.awaits_promotion() && self.groups.values().all(is_proven)
    }

    /// Whether it has allocations on trial that only a user can judge.
    pub fn awaits_health(&self) -> bool {
        self.is_active() && self.groups.values().any(|group| group.judged_by_user && group.pending_health() > 0)
    }

    /// Whether it cannot end well until a user acts.
    pub fn awaits_user(&self) -> bool {
        self.phase == DeploymentPhase::Paused || self.is_ready_for_promotion() || self.awaits_health()
    }

    /// It does so only if every group with canaries asks for that.
    pub fn promotes_itself(&self) -> bool {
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
            DeploymentPhase::Failed(setback) => match setback.cause {
                FailureCause::NoProgress(_) => "Failed due to progress deadline",
                FailureCause::Unhealthy(_) => "Failed due to unhealthy allocations",
                FailureCause::ByUser => "Deployment marked as failed",
            },
        };
        match self.failure().and_then(|setback| setback.revert) {
            None => text.to_owned(),
            Some(Revert::To(version)) => format!("{text} - rolling back to job version {version}"),
            Some(Revert::SameAs(version)) => {
                format!("{text} - not rolling back to stable job version {version}, which is the same")
            }
            Some(Revert::NoStableVersion) => format!("{text} - no stable job version to auto revert to"),
        }
    }
}
