//! Deployments.

use drover_model::Viewer;
use drover_model::deployment::{Deployment, DeploymentPhase, GroupDeployment, Revert};
use drover_model::job::Nanos;
use drover_model::reason::Redact;
use drover_state::State;
use drover_wire as wire;
use drover_wire::Time;
use drover_wire::deployment::{DeploymentGroup, DeploymentStatus};

pub fn full(state: &State, deployment: &Deployment, viewer: &dyn Viewer) -> wire::deployment::Deployment {
    let redacted = deployment.clone().redacted(viewer);
    let job_created = state.job(&deployment.job).map(|record| record.created.index);
    wire::deployment::Deployment {
        id: deployment.id,
        namespace: deployment.job.namespace.clone(),
        job_id: deployment.job.id.clone(),
        job_version: deployment.version,
        job_modify_index: deployment.revision,
        job_spec_modify_index: deployment.revision,
        job_create_index: job_created.filter(|&index| index < deployment.created.index).unwrap_or_default(),
        is_multiregion: false,
        task_groups: deployment.groups.iter().map(|(name, progress)| (name.clone(), group(progress))).collect(),
        status: match deployment.phase {
            DeploymentPhase::Running => DeploymentStatus::Running,
            DeploymentPhase::Paused => DeploymentStatus::Paused,
            DeploymentPhase::Successful => DeploymentStatus::Successful,
            DeploymentPhase::Failed(_) => DeploymentStatus::Failed,
            DeploymentPhase::Superseded | DeploymentPhase::JobStopped => DeploymentStatus::Cancelled,
        },
        status_description: deployment.description(),
        account: redacted.to_string(),
        awaits_user: deployment.awaits_user(),
        at_fault: redacted.failure().map(|failure| failure.allocs.clone()).unwrap_or_default(),
        reverted_job_version: reverted_to(deployment),
        create_time: deployment.created.at,
        modify_time: deployment.modified.at,
        create_index: deployment.created.index,
        modify_index: deployment.modified.index,
    }
}

/// The version that the job went back to when the deployment failed.
pub fn reverted_to(deployment: &Deployment) -> Option<u64> {
    match deployment.failure()?.revert? {
        Revert::To(version) => Some(version),
        Revert::SameAs(_) | Revert::NoStableVersion | Revert::Refused(_) => None,
    }
}

fn group(group: &GroupDeployment) -> DeploymentGroup {
    DeploymentGroup {
        auto_promote: group.auto_promote,
        auto_revert: group.auto_revert,
        progress_deadline: Nanos(group.progress_deadline),
        require_progress_by: group.require_progress_by.map(Time),
        promoted: group.promoted,
        placed_canaries: group.canaries.clone(),
        desired_canaries: group.desired_canaries,
        desired_total: group.desired_total,
        placed_allocs: group.placed,
        healthy_allocs: group.healthy,
        unhealthy_allocs: group.unhealthy,
    }
}
