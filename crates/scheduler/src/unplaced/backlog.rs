//! Builds a job's [`Backlog`]: the stored record of what is still to be placed, and why.

use drover_model::plan::Backlog;
use drover_model::{EvalId, NodeId};

use super::FailedPlacements;
use crate::cluster::Cluster;
use crate::place::PlanBuilder;
use crate::reconcile::{Disposition, JobContext, Reconciler};

/// How many of a job's groups get detailed reasons in the backlog. The limit keeps the job's last plan small.
const DIAGNOSES_MAX: usize = 16;

/// The job's backlog after this pass, or `None` if the plan is empty and the stored backlog is still right.
pub(crate) fn remaining_backlog(
    ctx: &JobContext,
    reconcilers: &[Reconciler],
    failed_groups: &mut [FailedPlacements],
    builder: &mut PlanBuilder,
) -> Option<Backlog> {
    let old = &ctx.record.backlog;
    let retry_at =
        reconcilers.iter().flat_map(|reconciler| &reconciler.allocs).filter_map(|desired| match &desired.disposition {
            Disposition::Failed(retry) => Some(retry.at).filter(|&at| at > ctx.now),
            Disposition::Deferred(until) => *until,
            _ => None,
        });
    let retry_at = retry_at.min();
    let deferred = reconcilers.iter().any(|reconciler| reconciler.renamed_from.is_some());
    let reservation = reservation(ctx, failed_groups, builder.cluster);
    let waiting = failed_groups.iter().filter(|failed| failed.count > 0);
    let same_counts = waiting
        .map(|failed| (failed.group(), failed.count))
        .eq(old.unplaced.iter().map(|unplaced| (&*unplaced.group, unplaced.count)));
    let prefetches = std::mem::take(&mut builder.prefetches);
    let is_on_record = same_counts
        && prefetches == old.prefetches
        && (retry_at, reservation, deferred) == (old.retry_at, old.reservation, old.deferred);
    if is_on_record && builder.is_empty() && !ctx.record.unplanned {
        return None;
    }
    let waiting = failed_groups.iter_mut().filter(|failed| failed.count > 0).enumerate();
    let reasons = |(nth, failed): (usize, &mut FailedPlacements)| {
        if nth < DIAGNOSES_MAX { failed.diagnose(ctx, builder) } else { failed.summary() }
    };
    let unplaced: Vec<_> = waiting.map(reasons).collect();
    let blocked = (!unplaced.is_empty()).then(|| old.blocked.unwrap_or_else(|| EvalId::from_bits(builder.ids.id())));
    Some(Backlog { unplaced, blocked, retry_at, deferred, reservation, prefetches })
}

/// The node to reserve: one where an unplaced allocation fits once batch work has ended. The current reservation is
/// kept while it is still valid.
fn reservation(ctx: &JobContext, failed_groups: &[FailedPlacements], cluster: &Cluster) -> Option<NodeId> {
    let before = ctx.record.backlog.reservation;
    let slot = before.and_then(|node| cluster.slot(node));
    // Only the first reservation in the queue has any effect, so updating the others would only cost writes.
    let is_dormant =
        before.is_some() && cluster.reservations.active().is_some_and(|(holder, _)| holder.job != *ctx.key);
    let still_holds = |failed: &FailedPlacements| {
        let is_still_waiting = is_dormant && failed.count > 0;
        is_still_waiting || slot.is_some_and(|slot| failed.may_reserve(cluster, slot))
    };
    if failed_groups.iter().any(still_holds) {
        return before;
    }
    let slot = failed_groups.iter().find_map(|failed| failed.best_reservation(cluster))?;
    Some(cluster.row(slot).id)
}
