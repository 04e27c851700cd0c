//! One node in the cluster's table, with its capacity accounting.

use std::sync::Arc;

use drover_model::NodeId;
use drover_model::alloc::{Alloc, AllocatedResources};
use drover_model::job::Job;
use drover_model::node::Node;
use drover_model::reason::NodeRef;
use drover_state::State;

use super::{Ledger, NodeCapacity};
use crate::profile::NodeProfile;
use crate::resources::{ResourceRequest, Resources};

/// By how much a job's priority must exceed another's to preempt it.
const PREEMPTION_MARGIN: u32 = 10;
/// The utilization of a node with no CPU or memory left. Only an empty node has zero.
pub(super) const FULL: usize = 64;

/// What the accounting needs to know of an allocation's job: who may preempt it, and whether it ends by itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct PreemptionClass {
    pub(crate) priority: u32,
    pub(crate) is_batch: bool,
    is_unit: bool,
}

impl PreemptionClass {
    pub(crate) fn of_job(job: &Job) -> Self {
        Self { priority: job.priority, is_batch: job.kind.is_batch(), is_unit: job.unit.is_some() }
    }

    pub(crate) fn of(state: &State, alloc: &Alloc) -> Self {
        let never_preempted = Self { priority: u32::MAX, is_batch: false, is_unit: false };
        state.version(alloc.revision).map_or(never_preempted, |version| Self::of_job(&version.job))
    }
}

pub(crate) fn may_preempt(priority: u32, victim: u32) -> bool {
    priority.saturating_sub(victim) >= PREEMPTION_MARGIN
}

pub(crate) struct NodeRow {
    pub(crate) id: NodeId,
    pub(crate) node: Arc<Node>,
    pub(crate) capacity: NodeCapacity,
    /// All live allocations.
    pub(crate) ledger: Ledger,
    /// The same without batch allocations. `None` while the node has no batch allocations.
    without_batch: Option<Box<Ledger>>,
    /// The resources held at each priority, lowest first.
    by_priority: Vec<(u32, Resources)>,
    /// How many of the live allocations are fleet units.
    pub(crate) units: u32,
}

impl NodeRow {
    pub(super) fn new(node: &Arc<Node>) -> Self {
        Self {
            id: node.id(),
            node: node.clone(),
            capacity: NodeCapacity::new(NodeProfile::new(&node.info)),
            ledger: Ledger::default(),
            without_batch: None,
            by_priority: Vec::with_capacity(1),
            units: 0,
        }
    }

    pub(super) fn update(&mut self, node: &Arc<Node>) {
        self.node = node.clone();
        self.capacity = NodeCapacity::new(NodeProfile::new(&node.info));
    }

    pub(super) fn add(&mut self, allocated: &AllocatedResources, class: PreemptionClass) {
        match &mut self.without_batch {
            None if class.is_batch => self.without_batch = Some(Box::new(self.ledger.clone())),
            Some(without_batch) if !class.is_batch => without_batch.add(allocated),
            _ => {}
        }
        self.ledger.add(allocated);
        self.units += u32::from(class.is_unit);
        let held = self.held_at(class.priority);
        *held = *held + Resources::of(allocated);
    }

    pub(super) fn remove(&mut self, allocated: &AllocatedResources, class: PreemptionClass) {
        self.ledger.remove(allocated);
        self.units = self.units.checked_sub(class.is_unit.into()).expect("a unit is removed only after it was added");
        if let Some(without_batch) = self.without_batch.as_mut().filter(|_| !class.is_batch) {
            without_batch.remove(allocated);
        }
        self.without_batch.take_if(|without_batch| without_batch.alloc_count == self.ledger.alloc_count);
        self.held_at(class.priority).release(Resources::of(allocated));
    }

    fn held_at(&mut self, priority: u32) -> &mut Resources {
        let position = self.by_priority.partition_point(|&(other, _)| other < priority);
        if self.by_priority.get(position).is_none_or(|&(other, _)| other != priority) {
            self.by_priority.insert(position, (priority, Resources::default()));
        }
        &mut self.by_priority[position].1
    }

    pub(crate) fn profile(&self) -> &NodeProfile {
        &self.capacity.profile
    }

    pub(crate) fn reference(&self) -> NodeRef {
        NodeRef { id: self.id, name: self.node.info.name.clone() }
    }

    pub(crate) fn free(&self) -> Resources {
        self.ledger.free(&self.capacity)
    }

    /// How much of the node's CPU and memory is allocated, from 0 to [`FULL`].
    pub(super) fn utilization(&self) -> usize {
        let used = self.ledger.used;
        let all = self.capacity.resources;
        let half = |used: u64, all: u64| used.min(all).saturating_mul(FULL as u64 / 2).div_ceil(all.max(1));
        (half(used.cpu.0, all.cpu.0) + half(used.memory.0, all.memory.0)) as usize
    }

    pub(crate) fn fits(&self, required: &ResourceRequest) -> bool {
        self.ledger.fits(&self.capacity, required)
    }

    /// How much more `required` needs than is free.
    pub(crate) fn shortfall(&self, required: &ResourceRequest) -> Resources {
        self.capacity.cost(required).saturating_sub(self.free())
    }

    /// Whether the node has batch allocations, and `required` fits once they have ended.
    pub(crate) fn fits_after_batch(&self, required: &ResourceRequest) -> bool {
        self.without_batch.as_ref().is_some_and(|without_batch| without_batch.fits(&self.capacity, required))
    }

    /// The lowest priority up to which a job of `priority` would have to preempt for `required` to fit. This is an
    /// estimate: it ignores ports and cores.
    pub(crate) fn preemption_level(&self, required: &ResourceRequest, priority: u32) -> Option<u32> {
        let cost = self.capacity.cost(required);
        let mut used = self.ledger.used;
        let victims =
            self.by_priority.iter().filter(|&&(level, held)| may_preempt(priority, level) && !held.is_empty());
        victims.copied().find_map(|(level, held)| {
            used.release(held);
            self.capacity.resources.saturating_sub(used).covers(cost).then_some(level)
        })
    }
}
