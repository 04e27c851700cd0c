//! Making room by stopping work of a lower priority.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use drover_model::alloc::Alloc;
use drover_model::job::JobKind;

use super::{CandidateNodes, PlanBuilder};
use crate::cluster::{NodeSet, PreemptionClass, Slot, may_preempt};
use crate::reconcile::JobContext;
use crate::resources::Resources;

/// Whether the cluster's settings let this job preempt.
pub(crate) fn preempts(ctx: &JobContext) -> bool {
    let allowed = ctx.state.scheduler_config().preemption;
    match ctx.record.job().kind {
        JobKind::Service => allowed.service,
        JobKind::Batch => allowed.batch,
        JobKind::System => allowed.system,
        JobKind::Sysbatch => allowed.sysbatch,
    }
}

/// What a node would cost: the highest priority to stop there, the group's copies there, and the room to be made.
type Cost = (Option<u32>, u32, u64);

/// Nodes on which room can be made, cheapest first.
pub(super) struct Evictions {
    queue: BinaryHeap<Reverse<(Cost, Slot)>>,
    /// The node that was given last. It rejoins once its copy is booked.
    given: Option<Slot>,
}

impl Evictions {
    pub(super) fn new(
        ctx: &JobContext,
        builder: &PlanBuilder,
        candidates: &CandidateNodes,
        among: impl Iterator<Item = Slot>,
    ) -> Self {
        Self { queue: among.filter_map(|slot| entry(ctx, builder, candidates, slot)).collect(), given: None }
    }

    /// A node, and the allocations that must stop there.
    pub(super) fn next<'a>(
        &mut self,
        ctx: &JobContext<'a>,
        builder: &PlanBuilder,
        candidates: &CandidateNodes,
    ) -> Option<(Slot, Vec<&'a Alloc>)> {
        self.queue.extend(self.given.take().and_then(|slot| entry(ctx, builder, candidates, slot)));
        while let Some(Reverse((_, slot))) = self.queue.pop() {
            if candidates.within_limits(slot)
                && let Some(victims) = victims(ctx, builder, candidates, slot)
            {
                self.given = Some(slot);
                return Some((slot, victims));
            }
        }
        None
    }
}

/// The node where a copy would go if its job were allowed to preempt, of those of `among` that have no room for it.
pub(crate) fn cheapest_eviction(
    ctx: &JobContext,
    builder: &PlanBuilder,
    candidates: &CandidateNodes,
    among: &NodeSet,
) -> Option<Slot> {
    let mut evictions = Evictions::new(ctx, builder, candidates, among.ones());
    evictions.next(ctx, builder, candidates).filter(|(_, victims)| !victims.is_empty()).map(|(slot, _)| slot)
}

/// Whether a copy fits at `slot`, or may stop enough work there to fit. Limits are not looked at.
pub(super) fn fits_with_preemption(
    ctx: &JobContext,
    builder: &PlanBuilder,
    candidates: &CandidateNodes,
    slot: Slot,
) -> bool {
    builder.cluster.row(slot).fits(&candidates.required)
        || preempts(ctx) && victims(ctx, builder, candidates, slot).is_some()
}

fn entry(
    ctx: &JobContext,
    builder: &PlanBuilder,
    candidates: &CandidateNodes,
    slot: Slot,
) -> Option<Reverse<(Cost, Slot)>> {
    let (row, required) = (builder.cluster.row(slot), &candidates.required);
    let level =
        if row.fits(required) { None } else { Some(row.preemption_level(required, ctx.record.job().priority)?) };
    Some(Reverse((
        (level, candidates.allocs_on(slot), row.shortfall(required).size_relative_to(required.resources)),
        slot,
    )))
}

/// Allocations whose stopping makes room for a copy, none of them needlessly.
fn victims<'a>(
    ctx: &JobContext<'a>,
    builder: &PlanBuilder,
    candidates: &CandidateNodes,
    slot: Slot,
) -> Option<Vec<&'a Alloc>> {
    let (state, row) = (ctx.state, builder.cluster.row(slot));
    let priority = |alloc: &Alloc| PreemptionClass::of(state, alloc).priority;
    let live = state.allocs_on_node(row.node.id()).filter(|alloc| alloc.is_live() && !builder.is_vacated(alloc));
    let (mut victims, protected): (Vec<&Alloc>, Vec<&Alloc>) = live
        .map(|alloc| &**alloc)
        .partition(|alloc| alloc.job != *ctx.key && may_preempt(ctx.record.job().priority, priority(alloc)));
    // Stopping a job's peer would drive off that job too, so a peer is as safe as the work that runs beside it.
    let mut safe: Vec<_> = protected.iter().map(|alloc| &alloc.job).chain([ctx.key]).collect();
    while let Some(job) = safe.pop() {
        for link in builder.cluster.peers.beside.links_of(job) {
            let is_peer = |alloc: &mut &Alloc| alloc.job.namespace == job.namespace && link.peer.matches(&alloc.job.id);
            safe.extend(victims.extract_if(.., is_peer).map(|alloc| &alloc.job));
        }
    }
    let mut ledger = row.ledger.clone();
    victims.iter().for_each(|alloc| ledger.remove(&alloc.resources));
    if !ledger.fits(&row.capacity, &candidates.required) {
        return None;
    }
    // Spare all that can be spared: the most important first, then the largest, then the oldest.
    let size = |alloc: &Alloc| Resources::of(&alloc.resources).size_relative_to(row.capacity.resources);
    victims.sort_by_cached_key(|alloc| (Reverse((priority(alloc), size(alloc))), alloc.created.index, alloc.index));
    victims.retain(|alloc| {
        ledger.add(&alloc.resources);
        let in_the_way = !ledger.fits(&row.capacity, &candidates.required);
        if in_the_way {
            ledger.remove(&alloc.resources);
        }
        in_the_way
    });
    Some(victims)
}
