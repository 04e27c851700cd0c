//! Builds a plan. Each choice is applied to the cluster's index so that later choices see it, and undone at the end.

use std::collections::BTreeSet;

use drover_model::AllocId;
use drover_model::alloc::{Alloc, AllocatedResources, StopCause};
use drover_model::plan::{MoveOrder, Placement, Plan};
use drover_model::prefetch::Prefetch;
use drover_state::State;

use crate::cluster::{Cluster, PreemptionClass, Slot};
use crate::ids::SeededIds;
use crate::reconcile::{AllocAction, JobContext};
use crate::resources::ResourceRequest;

/// The size at which a plan is full. A log entry must stay under 1 MB.
const PLAN_BYTES: usize = 384 * 1024;
/// Upper bounds of the encoded sizes of a plan's parts, without the names in them.
const ACTION_BYTES: usize = 80;
const PLACEMENT_BYTES: usize = 220;
const PORT_BYTES: usize = 70;
const CORE_BYTES: usize = 3;
const ATTEMPT_BYTES: usize = 110;
/// How many ids in a plan are fully random. Random ids are easier to tell apart by their first digits.
const SCATTERED_IDS: usize = 32;

pub(crate) struct PlanBuilder<'c> {
    state: &'c State,
    pub(crate) cluster: &'c mut Cluster,
    pub(crate) ids: &'c mut SeededIds,
    plan: Plan,
    class: PreemptionClass,
    bytes: usize,
    /// The slot of each placement.
    slots: Vec<Slot>,
    /// The allocations whose resources this plan frees.
    vacated: BTreeSet<AllocId>,
    /// Resources held back from this plan's later placements, for colocated jobs.
    held: Vec<(Slot, AllocatedResources)>,
    /// Resources that parked allocations get back.
    resumed: Vec<(Slot, AllocatedResources)>,
    /// Every prefetch that the job still needs, for its backlog.
    pub(crate) prefetches: Vec<Prefetch>,
}

impl<'c> PlanBuilder<'c> {
    pub(crate) fn new(ctx: &JobContext<'c>, cluster: &'c mut Cluster, ids: &'c mut SeededIds) -> Self {
        Self {
            state: ctx.state,
            cluster,
            ids,
            plan: Plan::empty(ctx.key.clone(), ctx.record.current.revision()),
            class: PreemptionClass::of_job(ctx.record.job()),
            bytes: 0,
            slots: Vec::new(),
            vacated: BTreeSet::new(),
            held: Vec::new(),
            resumed: Vec::new(),
            prefetches: Vec::new(),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    pub(crate) fn is_full(&self) -> bool {
        self.bytes >= PLAN_BYTES
    }

    /// At most this many more placements fit in the plan.
    pub(crate) fn placements_left(&self) -> usize {
        PLAN_BYTES.saturating_sub(self.bytes).div_ceil(PLACEMENT_BYTES)
    }

    pub(crate) fn placements(&self) -> impl Iterator<Item = (&Placement, Slot)> {
        self.plan.place.iter().zip(self.slots.iter().copied())
    }

    /// Adds `action` to the plan, without changing the index.
    pub(crate) fn add_action(&mut self, action: AllocAction) {
        self.bytes += ACTION_BYTES;
        match action {
            AllocAction::Stop(id, cause) => self.plan.stop.push((id, cause)),
            AllocAction::Update(id) => self.plan.update.push(id),
            AllocAction::Restart(id) => self.plan.restart.push(id),
            AllocAction::Disconnect(id) => self.plan.disconnect.push(id),
            AllocAction::Reconnect(id) => self.plan.reconnect.push(id),
            AllocAction::Release(id) => self.plan.release.push(id),
            AllocAction::KeepOriginal { original, replacement } => {
                self.plan.stop.push((replacement, StopCause::Duplicate));
                self.plan.reconnect.push(original);
            }
        }
    }

    pub(crate) fn order_move(&mut self, order: MoveOrder) {
        self.bytes += ACTION_BYTES;
        self.plan.moves.push(order);
    }

    pub(crate) fn moves(&self) -> &[MoveOrder] {
        &self.plan.moves
    }

    /// Counts the resources of a live allocation as free.
    pub(crate) fn vacate(&mut self, alloc: &Alloc) {
        if self.vacated.insert(alloc.id) {
            self.cluster.remove_alloc(self.state, alloc);
        }
    }

    pub(crate) fn restore(&mut self, alloc: &Alloc) {
        if self.vacated.remove(&alloc.id) {
            self.cluster.add_alloc(self.state, alloc);
        }
    }

    pub(crate) fn frees_resources(&self) -> bool {
        !self.plan.stop.is_empty()
    }

    pub(crate) fn is_vacated(&self, alloc: &Alloc) -> bool {
        self.vacated.contains(&alloc.id)
    }

    pub(crate) fn stop(&mut self, alloc: &Alloc, cause: StopCause) {
        self.vacate(alloc);
        self.add_action(AllocAction::Stop(alloc.id, cause));
    }

    /// The id of the next placement. A large plan gets adjacent ids, so that storing it and its later reports rewrites
    /// a few pages of the state's ordered maps, not one page for each allocation.
    pub(crate) fn next_id(&mut self) -> AllocId {
        AllocId::from_bits(match self.plan.place.last().filter(|_| self.plan.place.len() >= SCATTERED_IDS) {
            Some(last) => self.ids.id_after(last.id.bits()),
            None => self.ids.id(),
        })
    }

    pub(crate) fn allocate(
        &mut self,
        slot: Slot,
        required: &ResourceRequest,
        avoided_ports: &[u16],
    ) -> Option<AllocatedResources> {
        let row = self.cluster.row(slot);
        row.ledger.allocate(&row.capacity, required, avoided_ports, || self.ids.draw())
    }

    pub(crate) fn place(&mut self, slot: Slot, placement: Placement) {
        let AllocatedResources { ports, cores, .. } = &placement.resources;
        let port_names = ports.iter().map(|port| port.label.len() + port.task.as_deref().map_or(0, str::len));
        self.bytes += PLACEMENT_BYTES + placement.group.len() + port_names.sum::<usize>();
        self.bytes += ports.len() * PORT_BYTES + cores.len() * CORE_BYTES + placement.reschedules.len() * ATTEMPT_BYTES;
        self.cluster.take(slot, &placement.resources, self.class);
        self.plan.place.push(placement);
        self.slots.push(slot);
    }

    pub(crate) fn resume(&mut self, id: AllocId, slot: Slot, released: AllocatedResources) {
        self.bytes += ACTION_BYTES + released.cores.len() * CORE_BYTES;
        self.cluster.take(slot, &released, self.class);
        self.plan.resume.push((id, released.cores.clone()));
        self.resumed.push((slot, released));
    }

    pub(crate) fn hold_for_colocated(&mut self, slot: Slot, required: &ResourceRequest) {
        if let Some(allocated) = self.allocate(slot, required, &[]) {
            self.cluster.take(slot, &allocated, self.class);
            self.held.push((slot, allocated));
        }
    }

    /// Frees the resources held for colocated jobs, and returns whether there were any.
    pub(crate) fn release_held(&mut self) -> bool {
        let had_some = !self.held.is_empty();
        for (slot, allocated) in self.held.drain(..) {
            self.cluster.release(slot, &allocated, self.class);
        }
        had_some
    }

    /// Restores the index, and returns the plan. The index observes the plan like any other command once it is applied.
    pub(crate) fn finish(mut self) -> Plan {
        self.held.append(&mut self.resumed);
        self.release_held();
        for (placement, &slot) in self.plan.place.iter().zip(&self.slots) {
            self.cluster.release(slot, &placement.resources, self.class);
        }
        for alloc in self.vacated.iter().filter_map(|&id| self.state.alloc(id)) {
            self.cluster.add_alloc(self.state, alloc);
        }
        self.plan
    }
}
