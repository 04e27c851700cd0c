//! What a node drain requires of one group: which allocations migrate, how many at a time, and which just stop.

use drover_model::Timestamp;
use drover_model::alloc::{Alloc, StopCause};
use drover_model::job::JobKind;
use drover_model::node::drain::DrainStage;

use crate::cluster::Cluster;
use crate::queue::RequeuePolicy;
use crate::reconcile::health::healthy_at;
use crate::reconcile::{AllocAction, DesiredAlloc, Disposition, JobContext, Reconciler};

/// Stops that need no replacement first: allocations past the drain's deadline, and system jobs in its last stage.
pub(crate) fn stops(
    ctx: &JobContext,
    reconcilers: &[Reconciler],
    cluster: &Cluster,
    requeue: &mut RequeuePolicy,
) -> Vec<AllocAction> {
    if cluster.drains.is_empty() {
        return Vec::new();
    }
    let groups = reconcilers.chunk_by(|one, other| one.group.name == other.group.name);
    groups.flat_map(|parts| stops_in_group(ctx, &parts[0], cluster, requeue)).collect()
}

fn stops_in_group(
    ctx: &JobContext,
    reconciler: &Reconciler,
    cluster: &Cluster,
    requeue: &mut RequeuePolicy,
) -> Vec<AllocAction> {
    let is_system = ctx.record.job().kind == JobKind::System;
    let mut overdue = Vec::new();
    let mut last = Vec::new();
    for alloc in ctx.allocs_of(reconciler.group).iter().filter(|alloc| alloc.is_live()) {
        let Some(drain) = cluster.drains.get(&alloc.node) else { continue };
        // Giving it up while it may still be running could run it twice, which `disconnect.replace = false` forbids.
        let is_irreplaceable = !reconciler.group.disconnect.replace && !ctx.state.node_is_up(alloc.node);
        let is_ignored = is_system && drain.spec.ignore_system;
        if is_ignored || is_irreplaceable {
            continue;
        }
        match drain.force_deadline {
            Some(ends) if ends <= ctx.now => overdue.push(alloc.id),
            ends => {
                if let Some(ends) = ends {
                    requeue.no_later_than(ends);
                }
                last.extend((is_system && drain.stage == DrainStage::System).then_some(alloc.id));
            }
        }
    }
    if !last.is_empty() {
        requeue.on_report = true;
        let others_stop = reconciler
            .allocs
            .iter()
            .any(|desired| matches!(desired.disposition, Disposition::Misplaced { stays: None, .. }));
        last.truncate(if others_stop { 0 } else { reconciler.migrate_budget(ctx, requeue) });
    }
    overdue.into_iter().chain(last).map(|id| AllocAction::Stop(id, StopCause::Drained)).collect()
}

/// Whether a drain needs `desired` on another node. Batch work that has started is left to finish.
pub(crate) fn moves(ctx: &JobContext, desired: &DesiredAlloc, cluster: &Cluster) -> bool {
    let kind = ctx.record.job().kind;
    let is_movable = |latest: &Alloc| {
        let is_held_back = latest.awaits_previous || latest.is_parked() || latest.progress.blocker.is_some();
        let may_have_started = !is_held_back || latest.has_started();
        let is_left_to_finish = kind.is_batch() && may_have_started;
        latest.is_live() && !latest.disconnected && !is_left_to_finish
    };
    !kind.is_system()
        && desired.disposition != Disposition::Resumable
        && desired.latest.is_some_and(|latest| cluster.drains.contains_key(&latest.node) && is_movable(latest))
}

/// An index that counts against `migrate.max_parallel`.
pub(crate) struct UnavailableAlloc<'a> {
    /// Its allocation, which is not healthy yet, if it has one.
    pub(crate) alloc: Option<&'a Alloc>,
    until: Option<Timestamp>,
}

impl<'a> Reconciler<'a> {
    /// How many more running allocations a drain may migrate now.
    pub(crate) fn drain_budget(&self, ctx: &JobContext, cluster: &Cluster, requeue: &mut RequeuePolicy) -> usize {
        let unavailable_allocs = self.unavailable_allocs(ctx, cluster);
        for at in unavailable_allocs.iter().filter_map(|unavailable| unavailable.until) {
            requeue.no_later_than(at);
        }
        (self.group.migrate.max_parallel.max(1) as usize).saturating_sub(unavailable_allocs.len())
    }

    /// The group's indexes that are unavailable for any reason, other than those that have yet to migrate.
    ///
    /// A placed allocation counts until it is healthy or past its `healthy_deadline`. With `overlap` a migration makes
    /// nothing unavailable, so only the migrations under way count.
    pub(crate) fn unavailable_allocs(&self, ctx: &JobContext, cluster: &Cluster) -> Vec<UnavailableAlloc<'a>> {
        let policy = &self.group.migrate;
        let unavailable = |latest: Option<&'a Alloc>| match latest.filter(|latest| latest.is_live()) {
            Some(latest) if policy.overlap && latest.previous.is_none() => None,
            Some(latest) => {
                let deadline = latest.created.at + *policy.healthy_deadline;
                let until = self.migrate_healthy_at(latest).map_or(deadline, |at| at.min(deadline));
                (until > ctx.now).then_some(UnavailableAlloc { alloc: Some(latest), until: Some(until) })
            }
            None if policy.overlap => None,
            None => Some(UnavailableAlloc { alloc: None, until: None }),
        };
        let is_due = |desired: &&DesiredAlloc| {
            !matches!(desired.disposition, Disposition::GivenUp | Disposition::Succeeded)
                && !moves(ctx, desired, cluster)
        };
        let others = self.others.iter().copied().map(Some);
        self.allocs.iter().filter(is_due).map(|desired| desired.latest).chain(others).filter_map(unavailable).collect()
    }

    /// When `alloc` counts as healthy under the `migrate` block. `min_healthy_time` applies only to a replacement.
    pub(crate) fn migrate_healthy_at(&self, alloc: &Alloc) -> Option<Timestamp> {
        let policy = &self.group.migrate;
        let status = alloc.previous.map(|_| *policy.min_healthy_time).unwrap_or_default();
        healthy_at(alloc, self.group, policy.health_check, status)
    }
}
