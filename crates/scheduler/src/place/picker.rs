//! Ranks nodes that have free capacity: by affinity and spread, then fewest allocations of the group, then packing.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use super::CandidateNodes;
use crate::cluster::{Cluster, NodeSet, Slot};
use crate::resources::ResourceRequest;

/// Orders nodes that have the same preference score. The greatest is best.
type TieBreak = Reverse<(u32, usize, Slot)>;

fn tie_break(cluster: &Cluster, candidates: &CandidateNodes, slot: Slot) -> TieBreak {
    Reverse((candidates.allocs_on(slot), cluster.packing_rank(slot), slot))
}

fn is_usable(cluster: &Cluster, candidates: &CandidateNodes, required: &ResourceRequest, slot: Slot) -> bool {
    candidates.within_limits(slot) && cluster.row(slot).fits(required)
}

/// The first `wanted` nodes that have no allocation of the group. This fast path is for groups with no preferences.
fn unoccupied(
    cluster: &Cluster,
    candidates: &CandidateNodes,
    required: &ResourceRequest,
    with_capacity: &NodeSet,
    wanted: usize,
) -> Vec<Slot> {
    let mut nodes = with_capacity.clone();
    nodes.difference_with(&candidates.occupied);
    cluster
        .in_packing_order(&nodes)
        .filter(|&slot| is_usable(cluster, candidates, required, slot))
        .take(wanted)
        .collect()
}

/// The best node for one allocation that needs `required`.
pub(super) fn best(
    cluster: &Cluster,
    candidates: &CandidateNodes,
    required: &ResourceRequest,
    among: &NodeSet,
) -> Option<Slot> {
    let with_capacity = cluster.with_capacity(among, required.resources);
    // Units declare no resources, so they are balanced by count.
    if candidates.is_unit {
        let usable = with_capacity.ones().filter(|&slot| is_usable(cluster, candidates, required, slot));
        return usable.min_by_key(|&slot| (cluster.row(slot).units, cluster.row(slot).node.id()));
    }
    if candidates.preferences.is_empty()
        && let [slot] = unoccupied(cluster, candidates, required, &with_capacity, 1)[..]
    {
        return Some(slot);
    }
    let mut best: Option<(i64, TieBreak)> = None;
    for slot in with_capacity.ones() {
        let score = candidates.preferences.score(slot);
        if best.is_none_or(|(top, _)| score >= top) {
            let node_score = Some((score, tie_break(cluster, candidates, slot)));
            if node_score > best && is_usable(cluster, candidates, required, slot) {
                best = node_score;
            }
        }
    }
    best.map(|(_, Reverse((_, _, slot)))| slot)
}

/// Yields nodes for many placements in a row. The caller must place on each node before asking for the next.
pub(super) enum Picker {
    Listed(std::vec::IntoIter<Slot>),
    Ranked(Ranking),
}

impl Picker {
    pub(super) fn new(cluster: &Cluster, candidates: &CandidateNodes, among: &NodeSet, wanted: usize) -> Self {
        if wanted == 1 {
            return Self::Listed(Vec::from_iter(best(cluster, candidates, &candidates.required, among)).into_iter());
        }
        let with_capacity = cluster.with_capacity(among, candidates.required.resources);
        if candidates.is_order_independent() {
            let nodes = unoccupied(cluster, candidates, &candidates.required, &with_capacity, wanted);
            if nodes.len() == wanted {
                return Self::Listed(nodes.into_iter());
            }
        }
        Self::Ranked(Ranking::new(cluster, candidates, &with_capacity))
    }

    pub(super) fn next(&mut self, cluster: &Cluster, candidates: &CandidateNodes) -> Option<Slot> {
        match self {
            Self::Listed(nodes) => nodes.next(),
            Self::Ranked(ranking) => ranking.next(cluster, candidates),
        }
    }
}

/// Nodes grouped into classes with equal scores, so that a placement which lowers a whole rack's score moves one entry.
pub(super) struct Ranking {
    classes: Vec<NodeClass>,
    /// Each class under a score that it once had. Scores only fall, so the top entry is the best if it is still
    /// current.
    queue: BinaryHeap<(NodeScore, usize)>,
    /// The node returned last, and its class. It is ranked again once its placement has been counted.
    given: Option<(usize, Slot)>,
}

type NodeScore = (i64, Reverse<u32>, TieBreak);

#[derive(Default)]
struct NodeClass {
    allocs: u32,
    nodes: BinaryHeap<TieBreak>,
}

impl NodeClass {
    fn node_score(&self, candidates: &CandidateNodes) -> Option<NodeScore> {
        let &first @ Reverse((_, _, slot)) = self.nodes.peek()?;
        Some((candidates.preferences.score(slot), Reverse(self.allocs), first))
    }
}

impl Ranking {
    fn new(cluster: &Cluster, candidates: &CandidateNodes, nodes: &NodeSet) -> Self {
        let mut classes = Vec::new();
        let mut positions: BTreeMap<Vec<i64>, usize> = BTreeMap::new();
        let mut class_key = Vec::new();
        for slot in nodes.ones() {
            class_key.clear();
            class_key.extend(candidates.preferences.class_key(slot));
            let position = positions.get(&class_key).copied().unwrap_or(classes.len());
            if position == classes.len() {
                positions.insert(class_key.clone(), position);
                classes.push(NodeClass::default());
            }
            classes[position].allocs += candidates.allocs_on(slot);
            classes[position].nodes.push(tie_break(cluster, candidates, slot));
        }
        let queue = classes
            .iter()
            .enumerate()
            .filter_map(|(position, class)| Some((class.node_score(candidates)?, position)))
            .collect();
        Self { classes, queue, given: None }
    }

    fn next(&mut self, cluster: &Cluster, candidates: &CandidateNodes) -> Option<Slot> {
        if let Some((position, slot)) = self.given.take() {
            self.classes[position].allocs += 1;
            self.classes[position].nodes.push(tie_break(cluster, candidates, slot));
            self.enqueue(candidates, position);
        }
        while let Some((node_score, position)) = self.queue.pop() {
            let class = &mut self.classes[position];
            if class.node_score(candidates) == Some(node_score)
                && let Some(Reverse((_, _, slot))) = class.nodes.pop()
                && is_usable(cluster, candidates, &candidates.required, slot)
            {
                self.given = Some((position, slot));
                return Some(slot);
            }
            self.enqueue(candidates, position);
        }
        None
    }

    fn enqueue(&mut self, candidates: &CandidateNodes, position: usize) {
        self.queue.extend(self.classes[position].node_score(candidates).map(|node_score| (node_score, position)));
    }
}
