//! Picks the nodes that volumes move to, and orders the moves that a drain needs.

use std::collections::BTreeMap;
use std::sync::Arc;

use drover_model::node::drain::Drain;
use drover_model::plan::MoveOrder;
use drover_model::reason::Condition;
use drover_model::volume::{MoveStage, VolumeStatus};
use drover_model::{JobKey, MoveId, NodeId, Timestamp, VolumeId};
use drover_state::State;

use crate::claims::claimed_volumes;
use crate::cluster::{AllocCounter, Cluster, NodeSet, Slot};
use crate::place::PlanBuilder;
use crate::reconcile::{JobContext, passing};
use crate::resources::ResourceRequest;
use crate::rules::{DistinctLimit, Filter, RuleTest, rules_of};
use crate::unplaced::FailedPlacements;

/// How many nodes one drain tries for a volume.
const TRIES_MAX: usize = 3;

/// Why the allocations that have claimed a volume could not run on the target of its move.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Unfit {
    #[error("it fails on {0}")]
    Rule(Condition),
    #[error("it has too little CPU, memory or disk free, or a port is taken")]
    Capacity,
}

/// What the allocations that move with a volume require of the target node.
struct MoveRequirements {
    rules: Vec<(Condition, NodeSet)>,
    required: ResourceRequest,
}

impl MoveRequirements {
    fn of(state: &State, cluster: &Cluster, volume: VolumeId, now: Timestamp) -> Self {
        let volumes = state.volumes_moving_with(volume);
        let names: Vec<_> = volumes.iter().filter_map(|&id| state.volume(id)).map(|volume| &volume.name).collect();
        let mut indexes: BTreeMap<(&JobKey, &Arc<str>), Vec<u32>> = BTreeMap::new();
        for claim in volumes.iter().flat_map(|&id| state.claims_on(id)) {
            let of_group = indexes.entry((&claim.owner.job, &claim.owner.group)).or_default();
            of_group.extend(Some(claim.owner.number()).filter(|index| !of_group.contains(index)));
        }
        let mut requirements = Self { rules: Vec::new(), required: ResourceRequest::default() };
        for (&(key, name), moving) in &indexes {
            let Some(ctx) = JobContext::new(state, key, now) else { continue };
            let Some(position) = ctx.groups().iter().position(|group| group.name == **name) else { continue };
            let group = &ctx.groups()[position];
            for _ in moving.iter().filter(|&&index| index < group.count) {
                requirements.required = requirements.required.with(&ResourceRequest::of(group));
            }
            for rule in ctx.version().into_iter().flat_map(|version| rules_of(version, position)) {
                let passes = match &rule.test {
                    RuleTest::Filter(Filter::Volume(request)) if names.contains(&&request.source) => continue,
                    // A `beside` peer that shares the volumes moves along with them.
                    RuleTest::Beside(peer) if indexes.keys().any(|(other, _)| peer.matches(&other.id)) => continue,
                    RuleTest::DistinctLimit(limit) => below_limit(&ctx, cluster, limit, name, moving),
                    test => passing(state, cluster, key, test),
                };
                requirements.rules.push((rule.condition, passes));
            }
        }
        requirements
    }

    fn check(&self, cluster: &Cluster, slot: Slot) -> Result<(), Unfit> {
        match self.rules.iter().find(|(_, passes)| !passes.contains(slot)) {
            Some((condition, _)) => Err(Unfit::Rule(condition.clone())),
            None if cluster.row(slot).fits(&self.required) => Ok(()),
            None => Err(Unfit::Capacity),
        }
    }
}

/// The nodes that are below `limit`, counting the allocations that do not move.
fn below_limit(ctx: &JobContext, cluster: &Cluster, limit: &DistinctLimit, group: &str, moving: &[u32]) -> NodeSet {
    let mut counter = AllocCounter::new(cluster, limit.per.as_ref());
    for alloc in ctx.settled() {
        let counts = if *alloc.group == *group { !moving.contains(&alloc.index) } else { limit.whole_job };
        if let Some(slot) = cluster.slot(alloc.node).filter(|_| counts) {
            counter.add(slot, 1);
        }
    }
    cluster.nodes_where(|slot| counter.is_below(limit, slot))
}

/// Checks that the allocations which have claimed a volume could run on the target of `order`.
pub(crate) fn check_target(state: &State, cluster: &Cluster, order: MoveOrder, now: Timestamp) -> Result<(), Unfit> {
    let slot = cluster.slot(order.to).ok_or(Unfit::Capacity)?;
    MoveRequirements::of(state, cluster, order.volume, now).check(cluster, slot)
}

/// Orders a move for each index that is due to leave a draining node, or has left, and is blocked only by its volume.
pub(crate) fn order_for_drains(ctx: &JobContext, failed: &FailedPlacements, builder: &mut PlanBuilder) {
    let state = ctx.state;
    if !builder.cluster.drains.values().any(|drain| drain.spec.move_volumes) {
        return;
    }
    for request in &failed.requests {
        let Some(owner) = failed.candidates.storage.owner(ctx, request) else { continue };
        let pinning = claimed_volumes(state, &owner, failed.spec()).find_map(|(_, _, volume)| {
            let drain = builder.cluster.drains.get(&volume.node()?).filter(|drain| drain.spec.move_volumes)?;
            (volume.status == VolumeStatus::Ready).then(|| (volume.id, drain.clone()))
        });
        let Some((volume, drain)) = pinning.filter(|_| !builder.is_full()) else { continue };
        let id = MoveId::from_bits(builder.ids.id());
        if let Some(order) = choose_target(ctx, builder, &drain, |to| MoveOrder { id, volume, to }) {
            builder.order_move(order);
        }
    }
}

/// Picks the suitable node with the fewest incoming moves, and then with the fewest volumes.
fn choose_target(
    ctx: &JobContext,
    builder: &PlanBuilder,
    drain: &Drain,
    order_to: impl Fn(NodeId) -> MoveOrder,
) -> Option<MoveOrder> {
    let state = ctx.state;
    let cluster = &*builder.cluster;
    let volume = order_to(NodeId::default()).volume;
    let tried: Vec<_> = state.moves_of(volume).filter(|volume_move| volume_move.modified.at >= drain.updated).collect();
    if tried.len() >= TRIES_MAX || tried.iter().any(|volume_move| volume_move.stage == MoveStage::Canceled) {
        return None;
    }
    let requirements = MoveRequirements::of(state, cluster, volume, ctx.now);
    let mut incoming: BTreeMap<NodeId, usize> = BTreeMap::new();
    let under_way =
        state.volume_moves().filter(|volume_move| volume_move.is_active()).map(|volume_move| volume_move.to);
    for node in under_way.chain(builder.moves().iter().map(|order| order.to)) {
        *incoming.entry(node).or_default() += 1;
    }
    let open = cluster.up.intersection(&cluster.eligible).filter(|&slot| requirements.check(cluster, slot).is_ok());
    let untried = open
        .map(|slot| &cluster.row(slot).node)
        .filter(|node| tried.iter().all(|volume_move| volume_move.to != node.id()));
    let mut ranked: Vec<_> =
        untried.map(|node| (incoming.get(&node.id()), node.info.volumes.len(), node.id())).collect();
    ranked.sort();
    ranked.into_iter().map(|(.., node)| order_to(node)).find(|&order| state.check_move(order).is_ok())
}
