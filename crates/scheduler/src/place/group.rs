//! Turns one group's dispositions into placements, within the limits of `update` and `migrate`.

use std::cmp::Reverse;
use std::time::Duration;

use drover_model::alloc::{Alloc, StopCause};
use drover_model::plan::Placement;

use crate::cluster::Cluster;
use crate::place::{PlacementRequest, Placer, PlanBuilder, Purpose};
use crate::queue::RequeuePolicy;
use crate::reconcile::health::{healthy_at, may_be_serving};
use crate::reconcile::{AllocAction, DesiredAlloc, Disposition, JobContext, Reconciler, drain};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pace {
    /// Within the limits of `update` and `migrate`.
    Rolling,
    /// The whole rollout at once, for a preview.
    AllAtOnce,
}

/// Stops a system job's allocations on nodes that no longer match, as many as `migrate` allows now.
pub(crate) fn system_stops(
    ctx: &JobContext,
    reconciler: &Reconciler,
    pace: Pace,
    requeue: &mut RequeuePolicy,
) -> Vec<AllocAction> {
    let leaves = |desired: &&DesiredAlloc| {
        desired.node.is_some() && matches!(desired.disposition, Disposition::Misplaced { stays: None, .. })
    };
    let mut leaving: Vec<_> = reconciler.allocs.iter().filter(leaves).filter_map(|desired| desired.latest).collect();
    if !leaving.is_empty() && pace == Pace::Rolling {
        requeue.on_report = true;
        leaving.truncate(reconciler.migrate_budget(ctx, requeue));
    }
    leaving.iter().map(|alloc| AllocAction::Stop(alloc.id, StopCause::NoLongerMatches)).collect()
}

/// A request for each index that needs a new allocation, now or later in the rollout.
fn placement_requests<'s>(
    ctx: &JobContext,
    reconciler: &'s Reconciler,
    cluster: &Cluster,
) -> Vec<PlacementRequest<'s>> {
    // Submission refuses `overlap` for a volume's only writer, but a job stored by an earlier release may have it.
    let overlaps =
        reconciler.group.migrate.overlap && reconciler.group.unshareable_volume(ctx.record.job().kind).is_none();
    let moving = |cause| if overlaps { Purpose::Overlap } else { Purpose::Move(cause) };
    let request = |desired: &'s DesiredAlloc| {
        let same_version = desired.latest.filter(|latest| latest.revision == reconciler.scope.version.revision());
        let history = same_version.filter(|latest| latest.stop != Some(StopCause::Requested));
        let history = history.map_or(&[][..], |latest| &latest.reschedules);
        let (purpose, attempts) = match &desired.disposition {
            _ if drain::moves(ctx, desired, cluster) => (moving(StopCause::Drained), &[][..]),
            Disposition::Missing | Disposition::Unknown { replace: true } => (Purpose::Start, history),
            Disposition::Failed(retry) if retry.at <= ctx.now => (Purpose::Start, &retry.attempts[..]),
            Disposition::Outdated => (Purpose::Update, history),
            Disposition::Misplaced { stays: None, .. } if desired.node.is_none() => {
                (moving(StopCause::NoLongerMatches), history)
            }
            Disposition::PortBlocked => (Purpose::Move(StopCause::Refused), history),
            Disposition::Resumable => (Purpose::Resume, history),
            _ => return None,
        };
        // A parked allocation that has partly started must resume on its node.
        let begun = desired.latest.filter(|latest| purpose == Purpose::Resume && !latest.is_wholly_parked());
        let node = desired.node.or_else(|| cluster.slot(begun?.node));
        Some(PlacementRequest {
            index: desired.index,
            node,
            previous: desired.latest,
            purpose,
            attempts,
            is_beyond_limit: false,
        })
    };
    reconciler.allocs.iter().filter_map(request).collect()
}

/// Places what is due of one group. Returns the requests that are due and found no node.
pub(crate) fn place_group<'s>(
    ctx: &JobContext,
    reconciler: &'s Reconciler,
    builder: &mut PlanBuilder,
    pace: Pace,
    requeue: &mut RequeuePolicy,
) -> Vec<PlacementRequest<'s>> {
    let requests = placement_requests(ctx, reconciler, builder.cluster);
    if requests.is_empty() || builder.is_full() {
        return requests;
    }
    let is_drained = reconciler.allocs.iter().any(|desired| drain::moves(ctx, desired, builder.cluster));
    let drain_budget = is_drained.then(|| reconciler.drain_budget(ctx, builder.cluster, requeue));
    // The group's other partition may have used part of the budget that they share.
    let is_move =
        |new: &Placement| new.previous.and_then(|id| ctx.state.alloc(id)).is_some_and(|previous| previous.is_live());
    let moved = builder.placements().filter(|(new, _)| *new.group == reconciler.group.name && is_move(new)).count();
    let mut placer = Placer::new(ctx, reconciler, builder, &requests, pace);
    let (mut parked, requests): (Vec<_>, Vec<_>) =
        requests.into_iter().partition(|request| request.purpose == Purpose::Resume);
    parked.retain(|request| !placer.resume(request));
    let (starts, others): (Vec<_>, Vec<_>) =
        requests.into_iter().partition(|request| request.purpose == Purpose::Start);
    let (mut updates, mut moves): (Vec<_>, Vec<_>) =
        others.into_iter().partition(|request| request.purpose == Purpose::Update);
    // An index that already ran the current version is already counted against `update.max_parallel`.
    let current = reconciler.scope.version.revision();
    let fresh = |requests: &[PlacementRequest]| {
        requests.iter().filter(|request| request.previous.is_none_or(|previous| previous.revision != current)).count()
    };

    let fresh_before = fresh(&starts);
    let mut left = placer.start_all(starts);
    // The plan's placements are in the index now, so a panic here leaves that inconsistent.
    #[cfg(any(test, feature = "fault-injection"))]
    crate::fault::inject(ctx.record.job(), "place");
    let started = fresh_before - fresh(&left);
    left.extend(parked);

    let paced = pace == Pace::Rolling;
    let placed_before = placer.placed();
    if !updates.is_empty() {
        let budget = if paced { reconciler.update_budget(ctx, requeue) } else { usize::MAX };
        // Replace unhealthy allocations first, or the group would lack both them and those being replaced. Among the
        // healthy ones, the newest versions go first, since they are the least proven.
        let by = reconciler.group.update.health_check;
        let serves = |alloc: &Alloc| healthy_at(alloc, reconciler.group, by, Duration::ZERO).is_some();
        updates.sort_by_cached_key(|request| request.previous.map(|alloc| (serves(alloc), Reverse(alloc.revision))));
        left.extend(replace_within_budget(
            &mut placer,
            updates,
            budget.min(reconciler.scope.updates_max).saturating_sub(started),
            requeue,
        ));
    }
    if !moves.is_empty() {
        let budget = match drain_budget {
            _ if !paced => usize::MAX,
            Some(budget) => budget.saturating_sub(placer.placed() - placed_before),
            None => reconciler.migrate_budget(ctx, requeue),
        };
        // Move unhealthy allocations first, since they do not count as unavailable until they have moved.
        moves.sort_by_cached_key(|request| {
            request
                .previous
                .and_then(|previous| reconciler.migrate_healthy_at(previous))
                .is_some_and(|at| at <= ctx.now)
        });
        left.extend(replace_within_budget(&mut placer, moves, budget.saturating_sub(moved), requeue));
    }
    left
}

/// Replaces up to `budget` running allocations, and any that are not running. Returns the requests that failed and
/// could be next.
fn replace_within_budget<'s>(
    placer: &mut Placer,
    mut requests: Vec<PlacementRequest<'s>>,
    mut budget: usize,
    requeue: &mut RequeuePolicy,
) -> Vec<PlacementRequest<'s>> {
    let is_up = |request: &PlacementRequest| request.previous.is_some_and(may_be_serving);
    requests.sort_by_key(is_up);
    let mut down = Vec::new();
    let mut up = Vec::new();
    for request in requests {
        let is_over_budget = budget == 0 && is_up(&request);
        if placer.is_full() || is_over_budget {
            requeue.on_report = true;
            break;
        }
        if placer.place(&request) {
            budget = budget.saturating_sub(1);
            requeue.on_report |= request.purpose == Purpose::Overlap;
        } else if is_up(&request) {
            up.push(request);
        } else {
            down.push(request);
        }
    }
    requeue.on_report |= up.len() > budget;
    // Those that found no node may find one in what the replacements which are waiting for images will free.
    if budget == 0 || placer.prefetching > 0 {
        up.clear();
    }
    for request in up.iter_mut().skip(budget) {
        request.is_beyond_limit = true;
    }
    down.into_iter().chain(up).collect()
}
