//! One scheduling pass over one job, which produces at most one plan.
//!
//! Stops and in-place updates go in a plan of their own, before any placement. So placement always starts from a state
//! in which each live allocation is either correct or known to need replacing.

use std::collections::BTreeSet;

use drover_model::deployment::{DeploymentUpdate, PlacementKind};
use drover_model::plan::{Placement, Plan};

use crate::cluster::Cluster;
use crate::ids::SeededIds;
use crate::place::{Pace, PlanBuilder, place_group, system_stops};
use crate::queue::{BlockedOn, RequeuePolicy};
use crate::reconcile::{AllocAction, JobContext, Reconciler, drain};
use crate::unplaced::{FailedPlacements, remaining_backlog};
use crate::{deployment, volume_moves};

#[derive(Default)]
pub(crate) struct PassResult {
    /// `None` if nothing needs to change. After a plan with no `backlog`, the job needs another pass.
    pub(crate) plan: Option<Plan>,
    pub(crate) requeue: RequeuePolicy,
    /// What the job's unplaced allocations are waiting for.
    pub(crate) blocked_on: Vec<BlockedOn>,
}

pub(crate) fn pass<'a>(
    ctx: &JobContext<'a>,
    cluster: &'a mut Cluster,
    ids: &'a mut SeededIds,
    pace: Pace,
) -> PassResult {
    let reconcilers = ctx.reconcile(cluster);
    let mut requeue = RequeuePolicy::default();
    for reconciler in &reconcilers {
        requeue.merge(reconciler.requeue);
    }
    if pace == Pace::AllAtOnce {
        return plan_allocs(ctx, &reconcilers, cluster, ids, pace, requeue);
    }
    let empty = || Plan::empty(ctx.key.clone(), ctx.record.current.revision());
    let mut step = deployment::next_step(ctx, &reconcilers, cluster, ids, &mut requeue);
    let mut result = if step.as_ref().is_some_and(deployment::needs_own_plan) {
        PassResult::default()
    } else {
        plan_allocs(ctx, &reconcilers, cluster, ids, pace, requeue)
    };
    if result.plan.as_ref().and_then(|plan| plan.backlog.as_ref()).is_some_and(|new| !new.prefetches.is_empty()) {
        // The plan may start the progress deadline, which the next pass must wait for.
        result.requeue.no_later_than(ctx.now);
    }
    let is_settled = result.plan.as_ref().is_none_or(|plan| plan.backlog.is_some() && plan.place.is_empty());
    if step.is_none() && is_settled && deployment::is_complete(ctx, &reconcilers) {
        step = Some(DeploymentUpdate::Succeed);
    }
    let has_placed = result.plan.as_ref().is_some_and(|plan| !plan.place.is_empty());
    deployment::schedule_next_pass(ctx, step.as_ref(), has_placed, &mut result.requeue);
    // A system job's last canary puts its rollout on hold, and its other nodes then go by the previous version's rules.
    let is_canary = |new: &Placement| new.kind == PlacementKind::Canary;
    if ctx.record.job().kind.is_system() && result.plan.iter().flat_map(|plan| &plan.place).any(is_canary) {
        result.requeue.no_later_than(ctx.now);
    }
    if let Some(step) = step {
        // Nothing is stopped or placed, so the stored backlog is still right.
        let backlog = || (!deployment::needs_own_plan(&step)).then(|| ctx.record.backlog.clone());
        let plan = result.plan.take().unwrap_or_else(|| Plan { backlog: backlog(), ..empty() });
        result.plan = Some(Plan { step: Some(Box::new(step)), ..plan });
    }
    result
}

fn plan_allocs<'a>(
    ctx: &JobContext<'a>,
    reconcilers: &[Reconciler<'a>],
    cluster: &'a mut Cluster,
    ids: &'a mut SeededIds,
    pace: Pace,
    mut requeue: RequeuePolicy,
) -> PassResult {
    let mut builder = PlanBuilder::new(ctx, cluster, ids);

    let stops: Vec<_> =
        reconcilers.iter().flat_map(|reconciler| system_stops(ctx, reconciler, pace, &mut requeue)).collect();
    let drained = drain::stops(ctx, reconcilers, builder.cluster, &mut requeue);
    // Stopping an allocation on a down node marks it lost, and a disconnect in the same plan would undo that.
    let drained_ids: BTreeSet<_> = drained.iter().filter_map(AllocAction::stopped).collect();
    let is_overtaken = |action: &AllocAction| matches!(action, AllocAction::Disconnect(id) if drained_ids.contains(id));
    let restarts: Vec<_> = reconcilers.iter().flat_map(|reconciler| reconciler.restarts(ctx, &mut requeue)).collect();
    let edits = reconcilers.iter().flat_map(|reconciler| match pace {
        Pace::Rolling => reconciler.due_in_place_updates(ctx, &mut requeue),
        Pace::AllAtOnce => reconciler.all_in_place_updates(),
    });
    let edits: Vec<_> = edits.collect();
    let actions = reconcilers
        .iter()
        .flat_map(|reconciler| reconciler.actions.iter().copied())
        .filter(|action| !is_overtaken(action))
        .chain(ctx.releases(&mut requeue));
    for action in ctx.stops_for_removed_groups().chain(actions).chain(stops).chain(drained).chain(restarts).chain(edits)
    {
        if builder.is_full() {
            break;
        }
        builder.add_action(action);
    }
    if !builder.is_empty() {
        return PassResult { plan: Some(builder.finish()), ..PassResult::default() };
    }

    let left: Vec<_> =
        reconcilers.iter().map(|reconciler| place_group(ctx, reconciler, &mut builder, pace, &mut requeue)).collect();
    // Plan again after this one: what it frees may be enough for a placement that failed earlier in it.
    let may_fit_next_time = builder.frees_resources() && left.iter().any(|requests| !requests.is_empty());
    if builder.is_full() || may_fit_next_time {
        return PassResult { plan: Some(builder.finish()), ..PassResult::default() };
    }
    builder.release_held();
    let mut failed_groups: Vec<_> = reconcilers
        .iter()
        .zip(left)
        .filter_map(|(reconciler, requests)| FailedPlacements::new(ctx, reconciler, requests, &builder))
        .collect();
    for failed in &failed_groups {
        volume_moves::order_for_drains(ctx, failed, &mut builder);
        let disk_waits =
            failed.requests.iter().filter_map(|request| failed.candidates.storage.disk_wait_end(ctx, request));
        let fence_end = failed.candidates.storage.next_fence_end(ctx, builder.cluster, &failed.requests);
        for until in disk_waits.chain(fence_end) {
            requeue.no_later_than(until);
        }
    }
    let backlog = remaining_backlog(ctx, reconcilers, &mut failed_groups, &mut builder);
    for at in failed_groups.iter().filter_map(|failed| failed.candidates.refusal_expires_at) {
        requeue.no_later_than(at);
    }
    // Reports may change which allocations are next, and so which prefetches are needed.
    requeue.on_report |= !backlog.as_ref().unwrap_or(&ctx.record.backlog).prefetches.is_empty();
    let claim = backlog.as_ref().unwrap_or(&ctx.record.backlog).reservation;
    let blocked_on =
        failed_groups.iter().map(|failed| failed.blocked_on(ctx, builder.cluster, claim.is_some())).collect();
    let plan = builder.finish();
    PassResult { plan: backlog.map(|backlog| Plan { backlog: Some(backlog), ..plan }), requeue, blocked_on }
}
