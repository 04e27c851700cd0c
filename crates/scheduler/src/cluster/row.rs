//! One node in the table, with its books.

use std::sync::Arc;

use drover_model::NodeId;
use drover_model::alloc::{Alloc, AllocatedResources};
use drover_model::job::Job;
use drover_model::node::Node;
use drover_model::reason::NodeRef;
use drover_state::State;

use super::{Ledger, Supply};
use crate::demand::{Demand, Room};
use crate::profile::Profile;

/// By how much a job's priority must exceed another's to preempt it.
const PREEMPTION_MARGIN: u32 = 10;
/// The fullness of a node with no processor time or memory left. Only an empty node has zero.
pub(super) const FULL: usize = 64;

/// How firmly work holds its room.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Tenure {
    pub(crate) priority: u32,
    /// Whether it is meant to finish.
    pub(crate) ends: bool,
    is_unit: bool,
}

impl Tenure {
    pub(crate) fn of_job(job: &Job) -> Self {
        Self { priority: job.priority, ends: job.kind.is_batch(), is_unit: job.unit.is_some() }
    }

    pub(crate) fn of(state: &State, alloc: &Alloc) -> Self {
        let firmest = Self { priority: u32::MAX, ends: false, is_unit: false };
        state.version(alloc.revision).map_or(firmest, |version| Self::of_job(&version.job))
    }
}

pub(crate) fn may_preempt(priority: u32, victim: u32) -> bool {
    priority.saturating_sub(victim) >= PREEMPTION_MARGIN
}

pub(crate) struct Row {
    pub(crate) id: NodeId,
    pub(crate) node: Arc<Node>,
    pub(crate) supply: Supply,
    /// Every live allocation.
    pub(crate) ledger: Ledger,
    /// Those that are not meant to finish, while there are any that are.
    lasting: Option<Box<Ledger>>,
    /// The room held at each priority, lowest first.
    by_priority: Vec<(u32, Room)>,
    /// How many of its live allocations are units.
    pub(crate) units: u32,
}

impl Row {
    pub(super) fn new(node: &Arc<Node>) -> Self {
        Self {
            id: node.id(),
            node: node.clone(),
            supply: Supply::new(Profile::new(&node.info)),
            ledger: Ledger::default(),
            lasting: None,
            by_priority: Vec::with_capacity(1),
            units: 0,
        }
    }

    pub(super) fn renew(&mut self, node: &Arc<Node>) {
        self.node = node.clone();
        self.supply = Supply::new(Profile::new(&node.info));
    }

    pub(super) fn add(&mut self, grant: &AllocatedResources, tenure: Tenure) {
        match &mut self.lasting {
            None if tenure.ends => self.lasting = Some(Box::new(self.ledger.clone())),
            Some(lasting) if !tenure.ends => lasting.add(grant),
            _ => {}
        }
        self.ledger.add(grant);
        self.units += u32::from(tenure.is_unit);
        let held = self.held_at(tenure.priority);
        *held = *held + Room::of(grant);
    }

    pub(super) fn remove(&mut self, grant: &AllocatedResources, tenure: Tenure) {
        self.ledger.remove(grant);
        self.units = self.units.saturating_sub(tenure.is_unit.into());
        if let Some(lasting) = self.lasting.as_mut().filter(|_| !tenure.ends) {
            lasting.remove(grant);
        }
        self.lasting.take_if(|lasting| lasting.grants == self.ledger.grants);
        let held = self.held_at(tenure.priority);
        *held = *held - Room::of(grant);
    }

    fn held_at(&mut self, priority: u32) -> &mut Room {
        let position = self.by_priority.partition_point(|&(other, _)| other < priority);
        if self.by_priority.get(position).is_none_or(|&(other, _)| other != priority) {
            self.by_priority.insert(position, (priority, Room::default()));
        }
        &mut self.by_priority[position].1
    }

    pub(crate) fn profile(&self) -> &Profile {
        &self.supply.profile
    }

    pub(crate) fn reference(&self) -> NodeRef {
        NodeRef { id: self.id, name: self.node.info.name.clone() }
    }

    pub(crate) fn free(&self) -> Room {
        self.ledger.free(&self.supply)
    }

    /// How much of its processor time and memory is in use, from 0 to [`FULL`].
    pub(super) fn fullness(&self) -> usize {
        let (used, all) = (self.ledger.used, self.supply.room);
        let half = |used: u64, all: u64| used.min(all).saturating_mul(FULL as u64 / 2).div_ceil(all.max(1));
        (half(used.cpu.0, all.cpu.0) + half(used.memory.0, all.memory.0)) as usize
    }

    pub(crate) fn fits(&self, demand: &Demand) -> bool {
        self.ledger.fits(&self.supply, demand)
    }

    /// How much more room `demand` needs than is free.
    pub(crate) fn shortfall(&self, demand: &Demand) -> Room {
        self.supply.cost(demand) - self.free()
    }

    /// Whether batch work runs here, and `demand` fits once it has ended.
    pub(crate) fn will_fit(&self, demand: &Demand) -> bool {
        self.lasting.as_ref().is_some_and(|lasting| lasting.fits(&self.supply, demand))
    }

    /// The lowest priority up to which work of `priority` would have to preempt for the room that `demand` takes.
    /// Ports and cores are not looked at.
    pub(crate) fn preemption_level(&self, demand: &Demand, priority: u32) -> Option<u32> {
        let (cost, mut used) = (self.supply.cost(demand), self.ledger.used);
        let victims =
            self.by_priority.iter().filter(|&&(level, held)| may_preempt(priority, level) && !held.is_empty());
        victims.copied().find_map(|(level, held)| {
            used = used - held;
            (self.supply.room - used).holds(cost).then_some(level)
        })
    }
}
