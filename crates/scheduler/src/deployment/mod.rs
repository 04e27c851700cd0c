//! Decides a deployment's next step. `create` starts one, and `watcher` marks allocations healthy or unhealthy and
//! promotes, fails or completes it.
//!
//! The decisions depend only on the state, so a new leader continues where the last one stopped.

mod create;
mod watcher;

use std::time::Duration;

use drover_model::deployment::{Deployment, DeploymentUpdate, GroupDeployment};
use drover_model::job::Group;

pub(crate) use self::create::canaries_wanted;
pub(crate) use self::watcher::is_complete;
use self::watcher::{DeploymentWatcher, HEALTH_UPDATES_MAX};
use crate::cluster::Cluster;
use crate::ids::SeededIds;
use crate::queue::RequeuePolicy;
use crate::reconcile::{JobContext, Reconciler};

const BATCHING_WINDOW_MAX: Duration = Duration::from_secs(5);

/// The change to the job's deployment that is due before any allocation is stopped or placed.
pub(crate) fn next_step(
    ctx: &JobContext,
    reconcilers: &[Reconciler],
    cluster: &mut Cluster,
    ids: &mut SeededIds,
    requeue: &mut RequeuePolicy,
) -> Option<DeploymentUpdate> {
    match ctx.deployment() {
        None => create::step(ctx, reconcilers, ids),
        Some(deployment) if deployment.is_active() => {
            DeploymentWatcher { ctx, reconcilers, deployment, requeue }.step(cluster)
        }
        Some(_) => None,
    }
}

/// Whether `step` must be alone in its plan, because it fills the plan or changes how the job is reconciled.
pub(crate) fn needs_own_plan(step: &DeploymentUpdate) -> bool {
    match step {
        DeploymentUpdate::Open { groups, .. } => groups.values().any(GroupDeployment::is_canarying),
        DeploymentUpdate::SetHealth { healthy, unhealthy } => healthy.len() + unhealthy.len() == HEALTH_UPDATES_MAX,
        DeploymentUpdate::Promote | DeploymentUpdate::Fail { .. } => true,
        DeploymentUpdate::Succeed => false,
    }
}

/// Requeues a job whose deployment is still active. `has_placed` says whether this plan starts new health deadlines.
pub(crate) fn schedule_next_pass(
    ctx: &JobContext,
    step: Option<&DeploymentUpdate>,
    has_placed: bool,
    requeue: &mut RequeuePolicy,
) {
    match step {
        Some(DeploymentUpdate::Succeed) => return,
        None if !ctx.deployment().is_some_and(Deployment::is_active) => return,
        Some(DeploymentUpdate::Open { .. }) if !has_placed => requeue.no_later_than(ctx.now),
        _ => {}
    }
    requeue.after_report = Some(batching_window(ctx));
    for group in rolling_groups(ctx).filter(|_| has_placed) {
        requeue.no_later_than(ctx.now + *group.update.healthy_deadline);
    }
}

/// How long reports and health updates are batched before a pass. It is at most `min_healthy_time`, so that the wait
/// delays no allocation's becoming healthy.
fn batching_window(ctx: &JobContext) -> Duration {
    rolling_groups(ctx).map(|group| *group.update.min_healthy_time).fold(BATCHING_WINDOW_MAX, Duration::min)
}

fn rolling_groups<'a>(ctx: &JobContext<'a>) -> impl Iterator<Item = &'a Group> {
    ctx.groups().iter().filter(|group| group.update.max_parallel > 0)
}
