//! Preemption: frees capacity by stopping allocations of a lower priority.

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

/// The cost of preempting on a node: the highest priority to stop, the group's allocations there, and the shortfall.
type Cost = (Option<u32>, u32, u64);

/// The nodes on which preemption can free enough capacity, cheapest first.
pub(super) struct Evictions {
    queue: BinaryHeap<Reverse<(Cost, Slot)>>,
    /// The node returned last. It is ranked again once its placement has been counted.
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

/// The node of `among` on which the job would preempt, if it were allowed to.
pub(crate) fn cheapest_eviction(
    ctx: &JobContext,
    builder: &PlanBuilder,
    candidates: &CandidateNodes,
    among: &NodeSet,
) -> Option<Slot> {
    let mut evictions = Evictions::new(ctx, builder, candidates, among.ones());
    evictions.next(ctx, builder, candidates).filter(|(_, victims)| !victims.is_empty()).map(|(slot, _)| slot)
}

/// Whether an allocation fits at `slot`, with preemption if the job may use it. `distinct_*` limits are ignored.
pub(super) fn fits_with_preemption(
    ctx: &JobContext,
    builder: &PlanBuilder,
    candidates: &CandidateNodes,
    slot: Slot,
) -> bool {
    let can_preempt = || preempts(ctx) && victims(ctx, builder, candidates, slot).is_some();
    builder.cluster.row(slot).fits(&candidates.required) || can_preempt()
}

fn entry(
    ctx: &JobContext,
    builder: &PlanBuilder,
    candidates: &CandidateNodes,
    slot: Slot,
) -> Option<Reverse<(Cost, Slot)>> {
    let row = builder.cluster.row(slot);
    let required = &candidates.required;
    let level =
        if row.fits(required) { None } else { Some(row.preemption_level(required, ctx.record.job().priority)?) };
    Some(Reverse((
        (level, candidates.allocs_on(slot), row.shortfall(required).size_relative_to(required.resources)),
        slot,
    )))
}

/// A minimal set of allocations to stop so that the new one fits at `slot`.
fn victims<'a>(
    ctx: &JobContext<'a>,
    builder: &PlanBuilder,
    candidates: &CandidateNodes,
    slot: Slot,
) -> Option<Vec<&'a Alloc>> {
    let state = ctx.state;
    let row = builder.cluster.row(slot);
    let priority = |alloc: &Alloc| PreemptionClass::of(state, alloc).priority;
    let live = state.allocs_on_node(row.node.id()).filter(|alloc| alloc.is_live() && !builder.is_vacated(alloc));
    let (mut victims, protected): (Vec<&Alloc>, Vec<&Alloc>) = live
        .map(|alloc| &**alloc)
        .partition(|alloc| alloc.job != *ctx.key && may_preempt(ctx.record.job().priority, priority(alloc)));
    // Preempting a job's `beside` peer would evict that job too, so the peers of protected jobs are protected.
    let mut safe: Vec<_> = protected.iter().map(|alloc| &alloc.job).chain([ctx.key]).collect();
    while let Some(job) = safe.pop() {
        for link in builder.cluster.peers.beside.links_of(job) {
            let is_peer = |alloc: &mut &Alloc| alloc.job.namespace == job.namespace && link.peer.matches(&alloc.job.id);
            safe.extend(victims.extract_if(.., is_peer).map(|alloc| &alloc.job));
        }
    }
    let mut ledger = row.ledger.clone();
    for alloc in &victims {
        ledger.remove(&alloc.resources);
    }
    if !ledger.fits(&row.capacity, &candidates.required) {
        return None;
    }
    // Put back every victim that is not needed: highest priority first, then the largest, then the oldest.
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
