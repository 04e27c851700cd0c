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
) && self.head.is_none_or(|head| standing(head) < standing(alloc));
        let other = if leads { self.head.replace(alloc) } else { Some(alloc) };
        self.elders.extend(other.filter(|other| other.is_live() || other.disconnected && other.has_succeeded()));
    }
}

impl<'a> Survey<'a> {
    fn new(subject: &Subject<'a>, cluster: &Cluster, position: usize) -> Self {
        let group = &subject.groups()[position];
        let rules: Vec<_> = rules_of(&subject.record.current, position)
            .into_iter()
            .chain(crate::units::replacers(subject, cluster))
            .map(|rule| {
                let nodes = passing(subject.state, cluster, subject.key, &rule.test);
                (rule, nodes)
            })
            .collect();
        let is_system = subject.record.job().kind.is_system();
        // Once a sysbatch job has ended, only submitting it again takes it to more nodes.
        let has_ended = subject.record.job().kind == JobKind::Sysbatch && subject.record.status() == JobStatus::Dead;
        let open = if has_ended { NodeSet::new() } else { open_nodes(cluster, &rules) };

        let mut judge = Judge::new(subject, cluster, group, &rules);
        let mut copies = Vec::new();
        let lineages = if is_system { by_node(subject, cluster, group, &open) } else { numbered(subject, group) };
        for lineage in lineages {
            let Lineage { number, node, head, .. } = lineage;
            if number >= group.count {
                judge.dismiss(&lineage);
                continue;
            }
            let fate = judge.copy(&lineage);

            let wants_node = matches!(fate, Fate::Vacant | Fate::Failed(_) | Fate::Deferred(_));
            if !(is_system && wants_node) || node.is_some_and(|slot| open.contains(slot)) {
                copies.push(Copy { number, node, head, fate });
            }
        }
        let (chores, recall) = judge.finish();
        Self { position, group, rules, copies, chores, recall }
    }
}

/// The nodes that pass `test` as a rule of `job`.
pub(crate) fn passing(state: &State, cluster: &Cluster, job: &JobKey, test: &Test) -> NodeSet {
    match test {
        Test::Filter(filter) => cluster.matching(filter),
        Test::Beside(peer) => {
            cluster.set_of(allocs_named(state, job, peer).filter(|alloc| alloc.is_live()).map(|alloc| alloc.node))
        }
        Test::AwayFrom(peer) => {
            let rivals = allocs_named(state, job, peer).filter(|alloc| !alloc.has_ended());
            cluster.all_but(&cluster.set_of(rivals.map(|alloc| alloc.node)))
        }
        Test::Limit(_) => cluster.present.clone(),
    }
}

/// The nodes that take work and pass every rule.
pub(crate) fn open_nodes(cluster: &Cluster, rules: &[(Rule, NodeSet)]) -> NodeSet {
    let mut open = cluster.up.clone();
    open.intersect_with(&cluster.eligible);
    rules.iter().for_each(|(_, nodes)| open.intersect_with(nodes));
    open
}

/// The allocations of a group that are not known to be duplicates.
fn candidates<'a>(subject: &Subject<'a>, group: &Group) -> impl Iterator<Item = &'a Alloc> {
    subject.allocs_of(group).iter().copied().filter(|alloc| alloc.stop != Some(StopCause::Duplicate))
}

/// Every copy that exists or should, by number.
fn numbered<'a>(subject: &Subject<'a>, group: &Group) -> Vec<Lineage<'a>> {
    let count = candidates(subject, group).map(|alloc| alloc.copy + 1).fold(group.count, u32::max);
    let mut lineages: Vec<_> = (0..count).map(|number| Lineage { number, ..Lineage::default() }).collect();
    candidates(subject, group).for_each(|alloc| lineages[alloc.copy as usize].add(alloc));
    lineages
}

/// Every copy of a system job that exists or should, by node.
fn by_node<'a>(subject: &Subject<'a>, cluster: &Cluster, group: &Group, open: &NodeSet) -> Vec<Lineage<'a>> {
    let at = |node| Lineage { node, ..Lineage::default() };
    let mut lineages: BTreeMap<_, _> = open.ones().map(|slot| (cluster.row(slot).id, at(Some(slot)))).collect();
    for alloc in candidates(subject, group) {
        lineages.entry(alloc.node).or_insert_with(|| at(cluster.slot(alloc.node))).add(alloc);
    }
    lineages.into_values().collect()
}
