//! The choice of nodes with free room: by preferences, then the fewest copies of the group, then packing.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use super::Site;
use crate::cluster::{Cluster, NodeSet, Slot};
use crate::demand::Demand;

/// How a node ranks among those that are liked as much. The greatest is best.
type Standing = Reverse<(u32, usize, Slot)>;

fn standing(cluster: &Cluster, site: &Site, slot: Slot) -> Standing {
    Reverse((site.copies_on(slot), cluster.packing_rank(slot), slot))
}

fn is_usable(cluster: &Cluster, site: &Site, demand: &Demand, slot: Slot) -> bool {
    site.within_limits(slot) && cluster.row(slot).fits(demand)
}

/// The first `wanted` nodes without a copy, for a group with no preferences. No other node is looked at.
fn unoccupied(cluster: &Cluster, site: &Site, demand: &Demand, roomy: &NodeSet, wanted: usize) -> Vec<Slot> {
    let mut nodes = roomy.clone();
    nodes.difference_with(&site.occupied);
    cluster.in_packing_order(&nodes).filter(|&slot| is_usable(cluster, site, demand, slot)).take(wanted).collect()
}

/// The best node for one copy that needs `demand`.
pub(super) fn best(cluster: &Cluster, site: &Site, demand: &Demand, among: &NodeSet) -> Option<Slot> {
    let roomy = cluster.with_room(among, demand.room);
    // Units declare no resources, so their number is all that there is to go by.
    if site.is_unit {
        let usable = roomy.ones().filter(|&slot| is_usable(cluster, site, demand, slot));
        return usable.min_by_key(|&slot| (cluster.row(slot).units, cluster.row(slot).node.id()));
    }
    if site.preferences.is_empty()
        && let [slot] = unoccupied(cluster, site, demand, &roomy, 1)[..]
    {
        return Some(slot);
    }
    let mut best: Option<(i64, Standing)> = None;
    for slot in roomy.ones() {
        let score = site.preferences.score(slot);
        if best.is_none_or(|(top, _)| score >= top) {
            let merit = Some((score, standing(cluster, site, slot)));
            if merit > best && is_usable(cluster, site, demand, slot) {
                best = merit;
            }
        }
    }
    best.map(|(_, Reverse((_, _, slot)))| slot)
}

/// Nodes for many copies in a row. Each node that it gives must be given its copy before the next is asked for.
pub(super) enum Picker {
    Listed(std::vec::IntoIter<Slot>),
    Ranked(Ranking),
}

impl Picker {
    pub(super) fn new(cluster: &Cluster, site: &Site, among: &NodeSet, wanted: usize) -> Self {
        if wanted == 1 {
            return Self::Listed(Vec::from_iter(best(cluster, site, &site.demand, among)).into_iter());
        }
        let roomy = cluster.with_room(among, site.demand.room);
        if site.is_indifferent() {
            let nodes = unoccupied(cluster, site, &site.demand, &roomy, wanted);
            if nodes.len() == wanted {
                return Self::Listed(nodes.into_iter());
            }
        }
        Self::Ranked(Ranking::new(cluster, site, &roomy))
    }

    pub(super) fn next(&mut self, cluster: &Cluster, site: &Site) -> Option<Slot> {
        match self {
            Self::Listed(nodes) => nodes.next(),
            Self::Ranked(ranking) => ranking.next(cluster, site),
        }
    }
}

/// Nodes in cells of equal traits, so that a copy which lowers the score of a whole rack moves only one entry.
pub(super) struct Ranking {
    cells: Vec<Cell>,
    /// Each cell under a merit that it once had. Merits only fall, so the top is best if it is still true.
    queue: BinaryHeap<(Merit, usize)>,
    /// The node that was given last, and its cell. It rejoins once its copy is booked.
    given: Option<(usize, Slot)>,
}

type Merit = (i64, Reverse<u32>, Standing);

#[derive(Default)]
struct Cell {
    copies: u32,
    nodes: BinaryHeap<Standing>,
}

impl Cell {
    fn merit(&self, site: &Site) -> Option<Merit> {
        let &first @ Reverse((_, _, slot)) = self.nodes.peek()?;
        Some((site.preferences.score(slot), Reverse(self.copies), first))
    }
}

impl Ranking {
    fn new(cluster: &Cluster, site: &Site, nodes: &NodeSet) -> Self {
        let mut cells = Vec::new();
        let mut positions: BTreeMap<Vec<i64>, usize> = BTreeMap::new();
        let mut traits = Vec::new();
        for slot in nodes.ones() {
            traits.clear();
            traits.extend(site.preferences.traits(slot));
            let position = positions.get(&traits).copied().unwrap_or(cells.len());
            if position == cells.len() {
                positions.insert(traits.clone(), position);
                cells.push(Cell::default());
            }
            cells[position].copies += site.copies_on(slot);
            cells[position].nodes.push(standing(cluster, site, slot));
        }
        let queue =
            cells.iter().enumerate().filter_map(|(position, cell)| Some((cell.merit(site)?, position))).collect();
        Self { cells, queue, given: None }
    }

    fn next(&mut self, cluster: &Cluster, site: &Site) -> Option<Slot> {
        if let Some((position, slot)) = self.given.take() {
            self.cells[position].copies += 1;
            self.cells[position].nodes.push(standing(cluster, site, slot));
            self.enqueue(site, position);
        }
        while let Some((merit, position)) = self.queue.pop() {
            let cell = &mut self.cells[position];
            if cell.merit(site) == Some(merit)
                && let Some(Reverse((_, _, slot))) = cell.nodes.pop()
                && is_usable(cluster, site, &site.demand, slot)
            {
                self.given = Some((position, slot));
                return Some(slot);
            }
            self.enqueue(site, position);
        }
        None
    }

    fn enqueue(&mut self, site: &Site, position: usize) {
        self.queue.extend(self.cells[position].merit(site).map(|merit| (merit, position)));
    }
}
