//! Decides whether a job version gets a deployment, and the deployment's initial state.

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

/// The update that creates a deployment, if the version needs one. A version that was rolled out before the cluster had
/// deployments needs none.
pub(super) fn step(ctx: &JobContext, reconcilers: &[Reconciler], ids: &mut SeededIds) -> Option<DeploymentUpdate> {
    let job = ctx.record.job();
    let current = ctx.record.current.revision();
    // Stored data of format 1 is planned before the leader has raised its format, which a deployment needs.
    let is_too_early = ctx.state.format() < Format::Two;
    if job.kind.is_batch() || job.unit.is_some() || ctx.record.gate.is_some() || is_too_early {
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
        stable_revision: implicitly_stable(ctx),
    })
}

/// How many canaries each group would start with.
pub(crate) fn canaries_wanted(ctx: &JobContext, cluster: &Cluster) -> Vec<(Arc<str>, u32)> {
    let reconcilers =
        if rolling_groups(ctx).any(|group| group.update.canary > 0) { ctx.reconcile(cluster) } else { vec![] };
    reconcilers
        .iter()
        .map(|reconciler| (reconciler.group.name.as_str().into(), group_rollout(ctx, reconciler).desired_canaries))
        .collect()
}

/// The previous version, if it should be marked stable now: the job has no stable version, the previous one never had a
/// deployment, and all of its allocations are healthy.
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
    // A system job's count does not show whether allocations are missing, so the backlog is checked too.
    let is_whole = record.backlog.unplaced.is_empty() && record.backlog.retry_at.is_none();
    (is_untried && is_whole && earlier.job.groups.iter().all(is_group_healthy)).then(|| earlier.revision())
}

fn group_rollout(ctx: &JobContext, reconciler: &Reconciler) -> GroupDeployment {
    let policy = &reconciler.group.update;
    let wanted = reconciler.allocs.len() as u32;
    let outdated =
        reconciler.allocs.iter().filter(|desired| desired.disposition == Disposition::Outdated).count() as u32;
    let kind = ctx.record.job().kind;
    // Submission refuses canaries for such a group, but a job stored by an earlier release may have them.
    let has_exclusive_data =
        || reconciler.group.ephemeral_disk.is_kept() || reconciler.group.unshareable_volume(kind).is_some();
    let wanted_canaries = if ctx.record.returns_to_stable {
        0
    } else if kind.is_system() {
        (wanted * policy.canary).div_ceil(100).min(outdated)
    } else if outdated == 0 || has_exclusive_data() {
        0
    } else {
        policy.canary
    };
    GroupDeployment {
        desired_total: wanted,
        desired_canaries: wanted_canaries,
        previous_revision: established(ctx, reconciler),
        auto_promote: policy.auto_promote,
        auto_revert: policy.auto_revert,
        manual_health: policy.health_check == HealthCheck::Manual,
        progress_deadline: *policy.progress_deadline,
        ..GroupDeployment::default()
    }
}

/// The version to fall back on while the rollout is held. Of those being replaced, it is the latest stable one, or else
/// the oldest.
fn established(ctx: &JobContext, reconciler: &Reconciler) -> Option<Revision> {
    // An allocation whose node is out of touch is not outdated yet, and may come back while the rollout is held.
    let may_come_back = |alloc: &Alloc| {
        let is_out_of_touch = alloc.disconnected || !ctx.state.node_is_up(alloc.node);
        alloc.is_live() && is_out_of_touch && alloc.revision != ctx.record.current.revision()
    };
    let waiting = reconciler.allocs.iter().filter(|desired| {
        matches!(desired.disposition, Disposition::Outdated | Disposition::AwaitsInPlaceUpdate)
            || desired.latest.is_some_and(may_come_back)
    });
    let revisions = waiting.filter_map(|desired| Some(desired.latest?.revision));
    revisions.clone().filter(|&revision| ctx.record.is_stable(revision)).max().or_else(|| revisions.min())
}
