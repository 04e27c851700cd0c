//! Whether a version gets a deployment, and what that starts from.

use std::sync::Arc;

use drover_model::alloc::Alloc;
use drover_model::deployment::{DeploymentUpdate, GroupDeployment};
use drover_model::job::{Group, HealthCheck};
use drover_model::version::Revision;
use drover_model::{DeploymentId, Format};

use super::rolling_groups;
use crate::cluster::Cluster;
use crate::ids::SeededIds;
use crate::reconcile::health::healthy_at;
use crate::reconcile::{Disposition, JobContext, Reconciler};

/// A version that was rolled out before the cluster kept deployments needs none now.
pub(super) fn step(ctx: &JobContext, reconcilers: &[Reconciler], ids: &mut SeededIds) -> Option<DeploymentUpdate> {
    let (job, current) = (ctx.record.job(), ctx.record.current.revision());
    if job.kind.is_batch() || job.unit.is_some() || ctx.record.gate.is_some() || ctx.state.format() < Format::Two {
        return None;
    }
    let rolling = || reconcilers.iter().filter(|reconciler| reconciler.group.update.max_parallel > 0);
    let revisions = || rolling().flat_map(Reconciler::latest_allocs).map(|latest| (latest.revision, latest.is_live()));
    let is_rolled_out = revisions().any(|(revision, _)| revision == current)
        && revisions().all(|(revision, is_live)| revision == current || !is_live);
    rolling().next().filter(|_| !is_rolled_out)?;
    let groups = rolling().map(|reconciler| (reconciler.group.name.as_str().into(), group_rollout(ctx, reconciler)));
    Some(DeploymentUpdate::Open {
        id: DeploymentId::from_bits(ids.id()),
        groups: groups.collect(),
        proven: implicitly_stable(ctx),
    })
}

/// How many canaries each group would start with.
pub(crate) fn canaries_wanted(ctx: &JobContext, cluster: &Cluster) -> Vec<(Arc<str>, u32)> {
    let reconcilers = if rolling_groups(ctx).any(|it| it.update.canary > 0) { ctx.reconcile(cluster) } else { vec![] };
    reconcilers.iter().map(|it| (it.group.name.as_str().into(), group_rollout(ctx, it).wanted_canaries)).collect()
}

/// In a job with no stable version: the one before, if no deployment has tried it and it is healthy in every copy.
fn implicitly_stable(ctx: &JobContext) -> Option<Revision> {
    let JobContext { state, record, now, .. } = ctx;
    let earlier = state.history(record).nth(1).filter(|version| !version.stopped)?;
    let is_untried = state.deployment_for(earlier.revision()).is_none()
        && !state.history(record).any(|version| record.is_stable(version.revision()));
    let is_group_healthy = |group: &Group| {
        let policy = &group.update;
        let is_healthy = |alloc: &Alloc| {
            let healthy_at = healthy_at(alloc, group, policy.health_check, *policy.min_healthy_time);
            alloc.revision == earlier.revision()
                && alloc.deployment_status.is_none()
                && healthy_at.is_some_and(|at| at <= *now)
        };
        let live = || ctx.allocs_of(group).iter().copied().filter(|alloc| alloc.is_live());
        live().count() >= group.count as usize && live().all(is_healthy)
    };
    // The count of a system job does not say how many copies it lacks.
    let is_whole = record.backlog.unplaced.is_empty() && record.backlog.retry_at.is_none();
    (is_untried && is_whole && earlier.job.groups.iter().all(is_group_healthy)).then(|| earlier.revision())
}

fn group_rollout(ctx: &JobContext, reconciler: &Reconciler) -> GroupDeployment {
    let (policy, wanted) = (&reconciler.group.update, reconciler.allocs.len() as u32);
    let outdated =
        reconciler.allocs.iter().filter(|desired| desired.disposition == Disposition::Outdated).count() as u32;
    let kind = ctx.record.job().kind;
    let wanted_canaries = match kind.is_system() {
        true => (wanted * policy.canary).div_ceil(100).min(outdated),
        // Submission refuses these canaries, but a job that was stored before it did may still have them.
        false if reconciler.group.ephemeral_disk.is_kept() || reconciler.group.unshareable_volume(kind).is_some() => 0,
        false if outdated > 0 => policy.canary,
        false => 0,
    };
    GroupDeployment {
        wanted,
        wanted_canaries,
        established: established(ctx, reconciler),
        auto_promote: policy.auto_promote,
        auto_revert: policy.auto_revert,
        judged_by_user: policy.health_check == HealthCheck::Manual,
        progress_deadline: *policy.progress_deadline,
        ..GroupDeployment::default()
    }
}

/// Of the versions that the rollout must replace step by step: the latest stable one, or else the one that has run longest.
fn established(ctx: &JobContext, reconciler: &Reconciler) -> Option<Revision> {
    let waiting = reconciler
        .allocs
        .iter()
        .filter(|desired| matches!(desired.disposition, Disposition::Outdated | Disposition::AwaitsInPlaceUpdate));
    let revisions = waiting.filter_map(|desired| Some(desired.latest?.revision));
    revisions.clone().filter(|&revision| ctx.record.is_stable(revision)).max().or_else(|| revisions.min())
}
