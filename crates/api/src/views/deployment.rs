//! Deployments, and how an allocation fares in one.

use std::collections::BTreeMap;

use drover_model::alloc::Alloc;
use drover_model::deployment::{AllocHealth, Deployment, GroupDeployment, Revert};
use drover_model::reason::{AllocWhy, Redact};
use drover_model::version::Revision;
use drover_model::{AllocId, DeploymentId, Index, Timestamp, Viewer};
use drover_state::State;
use serde::Serialize;

use super::{Indexes, Time};
use crate::form::Described;

#[derive(Described, Serialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct DeploymentView<'a> {
    #[serde(rename = "ID")]
    id: DeploymentId,
    namespace: &'a str,
    #[serde(rename = "JobID")]
    job: &'a str,
    job_version: u64,
    job_modify_index: Revision,
    job_spec_modify_index: Revision,
    job_create_index: Index,
    is_multiregion: bool,
    task_groups: BTreeMap<&'a str, GroupView<'a>>,
    status: &'static str,
    status_description: String,
    /// Where it stands, in plain words.
    account: String,
    /// Whether it is paused, or waits for a promotion or a verdict.
    awaits_user: bool,
    /// Some of the copies that it failed for, as they stood then.
    at_fault: Vec<AllocWhy>,
    reverted_job_version: Option<u64>,
    create_time: Timestamp,
    modify_time: Timestamp,
    #[serde(flatten)]
    indexes: Indexes,
}

impl<'a> DeploymentView<'a> {
    pub(crate) fn new(state: &State, deployment: &'a Deployment, viewer: &dyn Viewer) -> Self {
        let shown = deployment.clone().redacted(viewer);
        let created = state.job(&deployment.job).map(|record| record.created.index);
        Self {
            id: deployment.id,
            namespace: &deployment.job.namespace,
            job: &deployment.job.id,
            job_version: deployment.version,
            job_modify_index: deployment.revision,
            job_spec_modify_index: deployment.revision,
            job_create_index: created.filter(|&index| index < deployment.created.index).unwrap_or_default(),
            is_multiregion: false,
            task_groups: deployment.groups.iter().map(|(name, group)| (&**name, GroupView::new(group))).collect(),
            status: deployment.status(),
            status_description: deployment.description(),
            account: shown.to_string(),
            awaits_user: deployment.awaits_user(),
            at_fault: shown.failure().map(|setback| setback.copies.clone()).unwrap_or_default(),
            reverted_job_version: reverted_to(deployment),
            create_time: deployment.created.at,
            modify_time: deployment.modified.at,
            indexes: Indexes::new(deployment.created, deployment.modified),
        }
    }
}

pub(crate) fn reverted_to(deployment: &Deployment) -> Option<u64> {
    match deployment.failure()?.revert? {
        Revert::To(version) => Some(version),
        Revert::SameAs(_) | Revert::NoStableVersion | Revert::Refused(_) => None,
    }
}

#[derive(Described, Serialize)]
#[serde(rename_all = "PascalCase")]
struct GroupView<'a> {
    auto_promote: bool,
    auto_revert: bool,
    /// In nanoseconds.
    progress_deadline: u128,
    require_progress_by: Option<Time>,
    promoted: bool,
    placed_canaries: &'a [AllocId],
    desired_canaries: u32,
    desired_total: u32,
    placed_allocs: u32,
    healthy_allocs: u32,
    unhealthy_allocs: u32,
}

impl<'a> GroupView<'a> {
    fn new(group: &'a GroupDeployment) -> Self {
        Self {
            auto_promote: group.auto_promote,
            auto_revert: group.auto_revert,
            progress_deadline: group.progress_deadline.as_nanos(),
            require_progress_by: group.progress_by.map(Time),
            promoted: group.promoted,
            placed_canaries: &group.canaries,
            desired_canaries: group.wanted_canaries,
            desired_total: group.wanted,
            placed_allocs: group.placed,
            healthy_allocs: group.healthy,
            unhealthy_allocs: group.unhealthy,
        }
    }
}

/// Nomad's `DeploymentStatus`.
#[derive(Described, Serialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct TrialView {
    healthy: Option<bool>,
    canary: bool,
    timestamp: Time,
    modify_index: Index,
}

impl TrialView {
    /// `None` while there is nothing to tell.
    pub(super) fn new(alloc: &Alloc) -> Option<Self> {
        let trial =
            alloc.deployment_status.filter(|trial| trial.health != AllocHealth::Pending || alloc.is_canary())?;
        Some(Self {
            healthy: (trial.health != AllocHealth::Pending).then_some(trial.health == AllocHealth::Healthy),
            canary: alloc.is_canary(),
            timestamp: Time(trial.since),
            modify_index: alloc.modified.index,
        })
    }
}
