//! The scheduler's index of the state: a compact table of nodes, and sets over it.
//!
//! All of it is derived from the state, so a new leader or a reader of a snapshot builds its own.
//!
//! The accounting asserts that it releases only what it has counted, and that a plan takes only what is free. A panic
//! here is contained: the index is discarded, and built again from the state.

mod bit_sliced;
mod counter;
mod ledger;
mod lookup_cache;
mod reservations;
mod row;
mod snapshot;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use drover_model::alloc::{Alloc, AllocatedResources};
use drover_model::job::Target;
use drover_model::node::drain::Drain;
use drover_model::node::{Node, NodeStatus};
use drover_model::plan::Algorithm;
use drover_model::{JobKey, NodeId};
use drover_state::{Change, State};

use self::bit_sliced::BitSlicedIndex;
pub(crate) use self::counter::AllocCounter;
pub(crate) use self::ledger::{Ledger, NodeCapacity};
pub(crate) use self::lookup_cache::Column;
use self::lookup_cache::LookupCache;
pub(crate) use self::reservations::QueueRank;
use self::reservations::Reservations;
use self::row::FULL;
pub(crate) use self::row::{NodeRow, PreemptionClass, may_preempt};
pub(crate) use self::snapshot::SnapshotIndex;
use crate::peers::Peers;
use crate::resources::Resources;
use crate::rules::Filter;

/// A node's position in the table. A removed node's slot is reused.
pub(crate) type Slot = usize;
pub(crate) type NodeSet = fixedbitset::FixedBitSet;

/// The nodes, what is allocated on each, and the indexes that placement searches.
pub(crate) struct Cluster {
    rows: Vec<NodeRow>,
    slots: HashMap<NodeId, Slot>,
    free_slots: Vec<Slot>,
    pub(crate) present: NodeSet,
    pub(crate) up: NodeSet,
    pub(crate) eligible: NodeSet,
    /// The drains that are under way.
    pub(crate) drains: BTreeMap<NodeId, Arc<Drain>>,
    /// Free CPU, memory and disk.
    free: [BitSlicedIndex; 3],
    /// The nodes at each level of utilization.
    tiers: Vec<NodeSet>,
    algorithm: Algorithm,
    lookups: RefCell<LookupCache>,
    pub(crate) reservations: Reservations,
    pub(crate) peers: Peers,
}

impl Cluster {
    pub(crate) fn new(state: &State) -> Self {
        let mut cluster = Self {
            rows: Vec::new(),
            slots: HashMap::new(),
            free_slots: Vec::new(),
            present: NodeSet::new(),
            up: NodeSet::new(),
            eligible: NodeSet::new(),
            drains: BTreeMap::new(),
            free: Default::default(),
            tiers: vec![NodeSet::new(); FULL + 1],
            algorithm: state.scheduler_config().algorithm,
            lookups: RefCell::default(),
            reservations: Reservations::default(),
            peers: Peers::default(),
        };
        for node in state.nodes(..) {
            cluster.put_node(node);
        }
        for alloc in state.allocs(..) {
            cluster.add_alloc(state, alloc);
        }
        for (job, _) in state.jobs() {
            cluster.update_job(state, job);
        }
        cluster
    }

    /// Updates the index for `change`, which has already been applied to `state`.
    pub(crate) fn observe(&mut self, state: &State, change: &Change) {
        match change {
            Change::Alloc { before, after } => {
                let footprint = |alloc: &Option<Arc<Alloc>>| {
                    alloc.as_ref().filter(|alloc| alloc.is_live()).map(|alloc| (alloc.revision, alloc.parking))
                };
                if footprint(before) != footprint(after) {
                    if let Some(alloc) = before {
                        self.remove_alloc(state, alloc);
                    }
                    if let Some(alloc) = after {
                        self.add_alloc(state, alloc);
                    }
                }
            }
            Change::Node { before, after: Some(node) } => {
                self.put_node(node);
                if before.is_none() {
                    // A purged node may register again while it still has live allocations.
                    for alloc in state.allocs_on_node(node.id()) {
                        self.add_alloc(state, alloc);
                    }
                }
            }
            Change::Node { before, after: None } => {
                if let Some(node) = before {
                    self.remove_node(node.id());
                }
            }
            Change::Job(job) => self.update_job(state, job),
            Change::Deployment { after: Some(deployment), .. } if starts_phase(change) => {
                self.peers.update(state, &deployment.job);
            }
            Change::Deployment { .. }
            | Change::Ended(_)
            | Change::Volume(_)
            | Change::PrefetchesOrdered(_)
            | Change::PrefetchReported(_)
            | Change::Violation(_) => {}
            Change::SchedulerConfig => self.algorithm = state.scheduler_config().algorithm,
        }
    }

    pub(crate) fn slot(&self, node: NodeId) -> Option<Slot> {
        self.slots.get(&node).copied()
    }

    pub(crate) fn row(&self, slot: Slot) -> &NodeRow {
        &self.rows[slot]
    }

    /// `nodes` as a set of slots. Unknown nodes are left out.
    pub(crate) fn set_of(&self, nodes: impl IntoIterator<Item = NodeId>) -> NodeSet {
        let mut set = NodeSet::with_capacity(self.rows.len());
        set.extend(nodes.into_iter().filter_map(|node| self.slot(node)));
        set
    }

    /// The nodes that pass `test`.
    pub(crate) fn nodes_where(&self, mut test: impl FnMut(Slot) -> bool) -> NodeSet {
        let mut set = NodeSet::with_capacity(self.rows.len());
        set.extend(self.present.ones().filter(|&slot| test(slot)));
        set
    }

    pub(crate) fn all_but(&self, others: &NodeSet) -> NodeSet {
        let mut nodes = self.present.clone();
        nodes.difference_with(others);
        nodes
    }

    pub(crate) fn matching(&self, filter: &Filter) -> NodeSet {
        let mut nodes = self.present.clone();
        nodes.intersect_with(&self.lookups.borrow_mut().matching(&self.rows, filter));
        nodes
    }

    pub(crate) fn column(&self, target: &Target) -> Arc<Column> {
        self.lookups.borrow_mut().column(&self.rows, target)
    }

    /// The attributes and meta keys that some node has.
    pub(crate) fn keys(&self) -> Arc<BTreeSet<Target>> {
        self.lookups.borrow_mut().keys(&self.rows)
    }

    /// The subset of `nodes` that has `resources` free.
    pub(crate) fn with_capacity(&self, nodes: &NodeSet, resources: Resources) -> NodeSet {
        let mut nodes = nodes.clone();
        for (index, amount) in self.free.iter().zip(resources.amounts()) {
            index.keep_at_least(amount, &mut nodes);
        }
        nodes
    }

    /// Of otherwise equal nodes, the one with the lowest packing rank is filled first.
    pub(crate) fn packing_rank(&self, slot: Slot) -> usize {
        self.reverse_for_binpack(self.rows[slot].utilization())
    }

    /// `nodes` by packing rank, then slot. The iterator is lazy, so a caller that needs few pays for few.
    pub(crate) fn in_packing_order<'a>(&'a self, nodes: &'a NodeSet) -> impl Iterator<Item = Slot> + 'a {
        let tiers =
            (0..=FULL).map(|rank| &self.tiers[self.reverse_for_binpack(rank)]).filter(|tier| !tier.is_disjoint(nodes));
        tiers.flat_map(|tier| {
            let mut tier = tier.clone();
            tier.intersect_with(nodes);
            tier.into_ones()
        })
    }

    /// Converts a utilization to a packing rank, or the reverse.
    fn reverse_for_binpack(&self, tier: usize) -> usize {
        match self.algorithm {
            Algorithm::Binpack => FULL - tier,
            Algorithm::Spread => tier,
        }
    }

    /// The reserved node that a job of this rank must stay off, and the job that it is reserved for.
    pub(crate) fn reserved_against(&self, rank: &QueueRank) -> Option<(&JobKey, Slot)> {
        let (holder, node) =
            self.reservations.active().filter(|(holder, _)| rank.yields_to(holder) && holder.job != rank.job)?;
        Some((&holder.job, self.slot(node)?))
    }

    /// Counts resources that a plan is about to allocate, which must be free.
    pub(crate) fn take(&mut self, slot: Slot, allocated: &AllocatedResources, class: PreemptionClass) {
        let row = &self.rows[slot];
        assert!(row.free().covers(Resources::of(allocated)), "over-committing node {} with {allocated:?}", row.id);
        self.edit(slot, |row| row.add(allocated, class));
    }

    pub(crate) fn release(&mut self, slot: Slot, allocated: &AllocatedResources, class: PreemptionClass) {
        self.edit(slot, |row| row.remove(allocated, class));
    }

    /// Counts the resources of `alloc` as allocated, if it is live. They need not be free, since a node can shrink.
    pub(crate) fn add_alloc(&mut self, state: &State, alloc: &Alloc) {
        if let Some(slot) = self.slot(alloc.node).filter(|_| alloc.is_live()) {
            self.edit(slot, |row| row.add(&alloc.resources, PreemptionClass::of(state, alloc)));
        }
    }

    pub(crate) fn remove_alloc(&mut self, state: &State, alloc: &Alloc) {
        if let Some(slot) = self.slot(alloc.node).filter(|_| alloc.is_live()) {
            self.release(slot, &alloc.resources, PreemptionClass::of(state, alloc));
        }
    }

    fn update_job(&mut self, state: &State, job: &JobKey) {
        let record = state.job(job).map(Arc::as_ref);
        self.reservations.update(job, record);
        self.peers.update(state, job);
    }

    fn put_node(&mut self, node: &Arc<Node>) {
        let known = self.slot(node.id());
        let info_changed = known.is_none_or(|slot| self.rows[slot].node.info != node.info);
        let slot = known.unwrap_or_else(|| self.add_row(node));
        self.edit(slot, |row| row.update(node));
        self.up.set(slot, node.status == NodeStatus::Ready);
        self.eligible.set(slot, node.eligible);
        match node.draining() {
            Some(drain) => self.drains.insert(node.id(), drain.clone()),
            None => self.drains.remove(&node.id()),
        };
        if info_changed {
            self.lookups.get_mut().update(slot, &self.rows[slot]);
        }
    }

    fn add_row(&mut self, node: &Arc<Node>) -> Slot {
        let slot = self.free_slots.pop().unwrap_or(self.rows.len());
        if slot < self.rows.len() {
            self.edit(slot, |row| *row = NodeRow::new(node));
        } else {
            self.rows.push(NodeRow::new(node));
            self.tiers[0].grow_and_insert(slot);
            self.reindex(slot, Resources::default(), 0);
            for set in [&mut self.present, &mut self.up, &mut self.eligible] {
                set.grow(slot + 1);
            }
        }
        self.slots.insert(node.id(), slot);
        self.present.insert(slot);
        slot
    }

    fn remove_node(&mut self, node: NodeId) {
        self.drains.remove(&node);
        if let Some(slot) = self.slots.remove(&node) {
            for set in [&mut self.present, &mut self.up, &mut self.eligible] {
                set.remove(slot);
            }
            self.free_slots.push(slot);
        }
    }

    /// Every change to a row goes through here, so that the capacity and utilization indexes stay in step.
    fn edit(&mut self, slot: Slot, edit: impl FnOnce(&mut NodeRow)) {
        let row = &mut self.rows[slot];
        let free = row.free();
        let utilization = row.utilization();
        edit(row);
        self.reindex(slot, free, utilization);
    }

    fn reindex(&mut self, slot: Slot, old_free: Resources, old_utilization: usize) {
        let row = &self.rows[slot];
        for (index, (from, to)) in self.free.iter_mut().zip(old_free.amounts().into_iter().zip(row.free().amounts())) {
            index.change(slot, from, to);
        }
        self.tiers[old_utilization].remove(slot);
        self.tiers[row.utilization()].grow_and_insert(slot);
    }
}

/// Whether a deployment was created or has entered another phase, which can change the versions that its job places.
pub(crate) fn starts_phase(change: &Change) -> bool {
    let Change::Deployment { before, after: Some(after) } = change else { return false };
    before.as_ref().is_none_or(|before| before.phase != after.phase)
}
