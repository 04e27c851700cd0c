//! Where a volume may move to, and the moves that a drain orders.

use std::collections::BTreeMap;
use std::sync::Arc;

use drover_model::drain::Drain;
use drover_model::plan::MoveOrder;
use drover_model::reason::Condition;
use drover_model::volume::{MoveStage, VolumeStatus};
use drover_model::{JobKey, MoveId, NodeId, Timestamp, VolumeId};
use drover_state::State;

use crate::cluster::{Cluster, NodeSet, Slot};
use crate::data::claimed_volumes;
use crate::demand::Demand;
use crate::place::Draft;
use crate::rules::{Filter, Limit, Test, rules_of};
use crate::shortage::Shortage;
use crate::survey::{Subject, passing};
use crate::tally::Tally;

/// How many nodes one drain tries for a volume.
const TRIES_MAX: usize = 3;

/// Why the work that owns a volume could not run on the node that it would move to.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Unfit {
    #[error("it fails on {0}")]
    Rule(Condition),
    #[error("it has too little CPU, memory or disk free, or a port is taken")]
    Capacity,
}

/// What the work that goes along with a volume asks of its next node.
struct Movers {
    rules: Vec<(Condition, NodeSet)>,
    demand: Demand,
}

impl Movers {
    fn of(state: &State, cluster: &Cluster, volume: VolumeId, now: Timestamp) -> Self {
        let volumes = state.volumes_moving_with(volume);
        let names: Vec<_> = volumes.iter().filter_map(|&id| state.volume(id)).map(|volume| &volume.name).collect();
        let mut indexes: BTreeMap<(&JobKey, &Arc<str>), Vec<u32>> = BTreeMap::new();
        for claim in volumes.iter().flat_map(|&id| state.claims_on(id)) {
            let of_group = indexes.entry((&claim.owner.job, &claim.owner.group)).or_default();
            of_group.extend(Some(claim.owner.number()).filter(|index| !of_group.contains(index)));
        }
        let mut movers = Self { rules: Vec::new(), demand: Demand::default() };
        for (&(key, name), moving) in &indexes {
            let Some(subject) = Subject::new(state, key, now) else { continue };
            let Some(position) = subject.groups().iter().position(|group| group.name == **name) else { continue };
            let group = &subject.groups()[position];
            for _ in moving.iter().filter(|&&index| index < group.count) {
                movers.demand = movers.demand.with(&Demand::of(group));
            }
            for rule in subject.version().into_iter().flat_map(|version| rules_of(version, position)) {
                let passes = match &rule.test {
                    Test::Filter(Filter::Volume(request)) if names.contains(&&request.source) => continue,
                    // What runs beside it follows, and may be moving too.
                    Test::Beside(peer) if indexes.keys().any(|(other, _)| peer.matches(&other.id)) => continue,
                    Test::Limit(limit) => below_limit(&subject, cluster, limit, name, moving),
                    test => passing(state, cluster, key, test),
                };
                movers.rules.push((rule.condition, passes));
            }
        }
        movers
    }

    fn check(&self, cluster: &Cluster, slot: Slot) -> Result<(), Unfit> {
        match self.rules.iter().find(|(_, passes)| !passes.contains(slot)) {
            Some((condition, _)) => Err(Unfit::Rule(condition.clone())),
            None if cluster.row(slot).fits(&self.demand) => Ok(()),
            None => Err(Unfit::Capacity),
        }
    }
}

/// The nodes that are below `limit`, counting the allocations that do not move.
fn below_limit(subject: &Subject, cluster: &Cluster, limit: &Limit, group: &str, moving: &[u32]) -> NodeSet {
    let mut tally = Tally::new(cluster, limit.per.as_ref());
    for alloc in subject.settled() {
        let counts = if *alloc.group == *group { !moving.contains(&alloc.index) } else { limit.whole_job };
        if let Some(slot) = cluster.slot(alloc.node).filter(|_| counts) {
            tally.add(slot, 1);
        }
    }
    cluster.those(|slot| tally.is_below(limit, slot))
}

/// Whether the work that owns a volume could run where `order` takes it.
pub(crate) fn check_target(state: &State, cluster: &Cluster, order: MoveOrder, now: Timestamp) -> Result<(), Unfit> {
    let slot = cluster.slot(order.to).ok_or(Unfit::Capacity)?;
    Movers::of(state, cluster, order.volume, now).check(cluster, slot)
}

/// Orders a move for each copy that is due to leave a draining node, or has left, and that only its volume keeps there.
pub(crate) fn order_for_drains(subject: &Subject, shortage: &Shortage, draft: &mut Draft) {
    let state = subject.state;
    if !draft.cluster.drains.values().any(|drain| drain.spec.move_volumes) {
        return;
    }
    for want in &shortage.wants {
        let Some(owner) = shortage.site.storage.owner(subject, want) else { continue };
        let in_the_way = claimed_volumes(state, &owner, shortage.spec()).find_map(|(_, _, volume)| {
            let drain = draft.cluster.drains.get(&volume.node()?).filter(|drain| drain.spec.move_volumes)?;
            (volume.status == VolumeStatus::Ready).then(|| (volume.id, drain.clone()))
        });
        let Some((volume, drain)) = in_the_way.filter(|_| !draft.is_full()) else { continue };
        let id = MoveId::from_bits(draft.dice.id());
        if let Some(order) = choose_target(subject, draft, &drain, |to| MoveOrder { id, volume, to }) {
            draft.order_move(order);
        }
    }
}

/// Of the nodes that will do, the one with the fewest volumes on their way to it, and then with the fewest at all.
fn choose_target(
    subject: &Subject,
    draft: &Draft,
    drain: &Drain,
    order_to: impl Fn(NodeId) -> MoveOrder,
) -> Option<MoveOrder> {
    let state = subject.state;
    let cluster = &*draft.cluster;
    let volume = order_to(NodeId::default()).volume;
    let tried: Vec<_> = state.moves_of(volume).filter(|it| it.modified.at >= drain.updated).collect();
    if tried.len() >= TRIES_MAX || tried.iter().any(|it| it.stage == MoveStage::Canceled) {
        return None;
    }
    let movers = Movers::of(state, cluster, volume, subject.now);
    let mut incoming: BTreeMap<NodeId, usize> = BTreeMap::new();
    let under_way = state.volume_moves().filter(|it| it.is_active()).map(|it| it.to);
    for node in under_way.chain(draft.moves().iter().map(|order| order.to)) {
        *incoming.entry(node).or_default() += 1;
    }
    let open = cluster.up.intersection(&cluster.eligible).filter(|&slot| movers.check(cluster, slot).is_ok());
    let untried = open.map(|slot| &cluster.row(slot).node).filter(|node| tried.iter().all(|it| it.to != node.id()));
    let mut ranked: Vec<_> = untried.map(|it| (incoming.get(&it.id()), it.info.volumes.len(), it.id())).collect();
    ranked.sort();
    ranked.into_iter().map(|(.., node)| order_to(node)).find(|&order| state.check_move(order).is_ok())
}
