//! Finding nodes for the copies of one group.

mod candidates;
mod colocate;
mod group;
mod picker;
mod plan_builder;
mod preempt;
mod preferences;
mod resume;
mod storage;
mod storage_format_2;

use drover_model::alloc::{Alloc, RescheduleEvent, StopCause};
use drover_model::deployment::PlacementKind;
use drover_model::job::Group;
use drover_model::plan::Placement;

pub(crate) use self::candidates::CandidateNodes;
use self::colocate::ColocatedJobs;
pub(crate) use self::group::{Pace, place_group, system_stops};
use self::picker::{Picker, best};
pub(crate) use self::plan_builder::PlanBuilder;
use self::preempt::{Evictions, fits_with_preemption};
pub(crate) use self::preempt::{cheapest_eviction, preempts};
use crate::cluster::{NodeSet, Slot};
use crate::reconcile::{JobContext, Reconciler};
use crate::resources::ResourceRequest;

/// How many draws of dynamic ports in a row are kept from being repeated.
const DRAWS_REMEMBERED: usize = 16;

/// A copy that is to get a new allocation.
pub(crate) struct PlacementRequest<'a> {
    pub(crate) index: u32,
    /// The only node that will do.
    pub(crate) node: Option<Slot>,
    pub(crate) previous: Option<&'a Alloc>,
    pub(crate) purpose: Purpose,
    /// The failures that led here.
    pub(crate) attempts: &'a [RescheduleEvent],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Nothing runs the copy, as far as is known.
    Start,
    Update,
    /// Its allocation is parked, and wants its room back.
    Resume,
    /// Its allocation has to leave its node.
    Move(StopCause),
    /// The same, but the allocation stays until the new one is healthy.
    Overlap,
}

impl Purpose {
    /// Whether the job is short of a copy, or of its current version, until it is placed.
    pub(crate) fn is_urgent(self) -> bool {
        matches!(self, Self::Start | Self::Update | Self::Resume)
    }

    /// Why the previous allocation stops once the new one has its room.
    fn stops(self) -> Option<StopCause> {
        match self {
            Self::Start | Self::Overlap => None,
            Self::Update => Some(StopCause::Updated),
            Self::Resume => Some(StopCause::RoomTaken),
            Self::Move(cause) => Some(cause),
        }
    }
}

impl<'a> PlacementRequest<'a> {
    /// The live allocation that it takes over from.
    pub(crate) fn live_previous(&self) -> Option<&'a Alloc> {
        self.previous.filter(|previous| previous.is_live())
    }

    /// Counts its incumbent as gone, as it will be once the copy is placed.
    pub(crate) fn release_previous(&self, builder: &mut PlanBuilder, candidates: &mut CandidateNodes) {
        let Some(live_previous) = self.live_previous() else { return };
        candidates.count_alloc(builder.cluster, live_previous, -1);
        if self.purpose.stops().is_some() {
            builder.vacate(live_previous);
        }
    }

    pub(crate) fn restore_previous(&self, builder: &mut PlanBuilder, candidates: &mut CandidateNodes) {
        let Some(live_previous) = self.live_previous() else { return };
        candidates.count_alloc(builder.cluster, live_previous, 1);
        builder.restore(live_previous);
    }
}

fn has_data_on_node(group: &Group) -> bool {
    group.ephemeral_disk.is_kept() || !group.volumes.is_empty() || !group.writable_on_node().is_empty()
}

/// A node for a copy, and what goes with the choice.
struct Choice<'a> {
    slot: Slot,
    victims: Vec<&'a Alloc>,
    /// The room that its companions will need there.
    colocated: Option<ResourceRequest>,
}

impl From<Slot> for Choice<'_> {
    fn from(slot: Slot) -> Self {
        Self { slot, victims: Vec::new(), colocated: None }
    }
}

pub(crate) struct Placer<'a, 'p, 'c> {
    ctx: &'p JobContext<'a>,
    builder: &'p mut PlanBuilder<'c>,
    candidates: CandidateNodes,
    colocated: Option<ColocatedJobs>,
    placement_kind: PlacementKind,
    sticky: bool,
    /// Once a copy has found no node: the only ones that can have room for another, besides its own. Without this, an
    /// edit that fits nowhere would have every node searched for each copy.
    feasible: Option<NodeSet>,
}

impl<'a, 'p, 'c> Placer<'a, 'p, 'c> {
    /// `wants` are all that may be asked for.
    pub(crate) fn new(
        ctx: &'p JobContext<'a>,
        reconciler: &Reconciler,
        builder: &'p mut PlanBuilder<'c>,
        requests: &[PlacementRequest],
    ) -> Self {
        let candidates = CandidateNodes::new(ctx, reconciler, builder);
        let mut staying = candidates.occupied.clone();
        staying.difference_with(
            &builder
                .cluster
                .set_of(requests.iter().filter_map(PlacementRequest::live_previous).map(|alloc| alloc.node)),
        );
        let colocated = ColocatedJobs::of(ctx, builder.cluster, &staying, requests.len());
        Self {
            ctx,
            builder,
            candidates,
            colocated,
            placement_kind: reconciler.scope.placement_kind,
            feasible: None,
            sticky: has_data_on_node(reconciler.group),
        }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.builder.is_full()
    }

    /// How many placements the plan has so far.
    pub(crate) fn placed(&self) -> usize {
        self.builder.placements().count()
    }

    /// Places copies that have nothing running, until the plan is full. Returns those that it has not placed.
    pub(crate) fn start_all<'w>(&mut self, requests: Vec<PlacementRequest<'w>>) -> Vec<PlacementRequest<'w>> {
        let (plain, constrained): (Vec<_>, Vec<_>) = requests.into_iter().partition(|request| self.is_plain(request));
        let mut left = Vec::new();
        let mut is_exhausted = false;
        for request in constrained {
            if is_exhausted || self.is_full() || !self.place(&request) {
                is_exhausted = request.node.is_none()
                    && request.live_previous().is_none()
                    && !self.candidates.storage.differs_by_index();
                left.push(request);
            }
        }
        let placed = if is_exhausted { 0 } else { self.place_plain(&plain) };
        left.extend(plain.into_iter().skip(placed));
        left
    }

    /// Whether any node is as good for `want` as for the next, so that all such can be placed in one sweep.
    fn is_plain(&self, request: &PlacementRequest) -> bool {
        let has_history =
            |previous: &Alloc| self.sticky || previous.is_live() || previous.stop == Some(StopCause::PortTaken);
        request.node.is_none()
            && request.attempts.is_empty()
            && self.colocated.is_none()
            && !self.candidates.storage.has_conditions()
            && !request.previous.is_some_and(has_history)
    }

    /// Returns how many of `wants`, from the first on, it has placed.
    fn place_plain(&mut self, requests: &[PlacementRequest]) -> usize {
        let requests = &requests[..requests.len().min(self.builder.placements_left())];
        if requests.is_empty() {
            return 0;
        }
        let among = self.candidates.nodes_for(None);
        let mut picker = Picker::new(self.builder.cluster, &self.candidates, &among, requests.len());
        let mut evictions = None;
        for (placed, request) in requests.iter().enumerate() {
            let free = if evictions.is_none() { picker.next(self.builder.cluster, &self.candidates) } else { None };
            let choice = free.map(Choice::from).or_else(|| self.evict(&mut evictions, among.ones()));
            if self.is_full() || !choice.is_some_and(|choice| self.commit(request, choice)) {
                return placed;
            }
        }
        requests.len()
    }

    /// Places one copy, if it can. Its incumbent is stopped only then.
    pub(crate) fn place(&mut self, request: &PlacementRequest) -> bool {
        request.release_previous(self.builder, &mut self.candidates);
        let current_node = request.live_previous().and_then(|alloc| self.builder.cluster.slot(alloc.node));
        let suitable = |nodes| self.candidates.storage.narrow(self.ctx, self.builder, request, nodes);
        let choice = match request.node {
            Some(slot) if !self.candidates.storage.is_empty() && suitable(NodeSet::from_iter([slot])).is_clear() => {
                None
            }
            Some(slot) => self.choose_pinned(slot, current_node),
            None => self.choose(request, &suitable(self.nodes_for(current_node))),
        };
        let placed = choice.is_some_and(|choice| self.commit(request, choice));
        if placed {
            self.feasible.iter_mut().for_each(|feasible| feasible.extend(current_node));
        } else {
            request.restore_previous(self.builder, &mut self.candidates);
            if self.feasible.is_none() && request.node.is_none() {
                let open = self.candidates.open.ones();
                self.feasible = Some(
                    open.filter(|&slot| fits_with_preemption(self.ctx, self.builder, &self.candidates, slot)).collect(),
                );
            }
        }
        placed
    }

    /// The nodes that are worth a look for a copy whose incumbent is at `home`.
    fn nodes_for(&self, current_node: Option<Slot>) -> NodeSet {
        let mut nodes = self.candidates.nodes_for(current_node);
        if let Some(feasible) = &self.feasible {
            let own = current_node.filter(|&slot| nodes.contains(slot));
            nodes.intersect_with(feasible);
            nodes.extend(own);
        }
        nodes
    }

    fn has_capacity(&self, slot: Slot) -> bool {
        self.candidates.within_limits(slot) && self.builder.cluster.row(slot).fits(&self.candidates.required)
    }

    fn choose_pinned(&self, slot: Slot, current_node: Option<Slot>) -> Option<Choice<'a>> {
        if !self.candidates.open.contains(slot) || self.candidates.reserved_against(current_node) == Some(slot) {
            return None;
        }
        if self.has_capacity(slot) { Some(slot.into()) } else { self.evict(&mut None, [slot].into_iter()) }
    }

    fn choose(&mut self, request: &PlacementRequest, among: &NodeSet) -> Option<Choice<'a>> {
        let last =
            self.candidates.storage.node_of_disk(self.ctx, request).or(request.previous.map(|previous| previous.node));
        let last = last.and_then(|node| self.builder.cluster.slot(node));
        if let Some(slot) =
            last.filter(|&slot| among.contains(slot) && self.would_stay(request, slot) && self.has_capacity(slot))
        {
            return Some(slot.into());
        }
        let moved_to = self.candidates.storage.moved_to(self.ctx, self.builder.cluster, request, among);
        if let Some(choice) = moved_to.and_then(|nodes| self.choose_free(&nodes)) {
            return Some(choice);
        }
        let mut untried = among.clone();
        untried.difference_with(&self.builder.cluster.set_of(request.attempts.iter().map(|attempt| attempt.node)));
        let free = self.choose_free(&untried).or_else(|| (untried != *among).then(|| self.choose_free(among))?);
        // A job's own copies come before those of its companions.
        if free.is_none() && self.builder.release_held() {
            return self.choose(request, among);
        }
        free.or_else(|| request.purpose.is_urgent().then(|| self.evict(&mut None, among.ones()))?)
    }

    /// Whether a copy is best off on the node where it was: for its data, or because no other node would be better.
    fn would_stay(&self, request: &PlacementRequest, slot: Slot) -> bool {
        let is_as_good =
            self.candidates.preferences.is_empty() && self.colocated.is_none() && self.candidates.allocs_on(slot) == 0;
        self.sticky || request.purpose == Purpose::Update && (is_as_good || self.candidates.is_unit)
    }

    fn choose_free(&self, among: &NodeSet) -> Option<Choice<'a>> {
        let (cluster, candidates) = (&*self.builder.cluster, &self.candidates);
        let with_colocated = self.colocated.as_ref().and_then(|colocated| {
            let mut cannot_move = among.clone();
            cannot_move.intersect_with(&colocated.hosts);
            cannot_move.difference_with(&candidates.occupied);
            best(cluster, candidates, &candidates.required, &cannot_move).map(Choice::from).or_else(|| {
                let (slot, extra) = colocated.best(cluster, candidates, among)?;
                Some(Choice { colocated: Some(extra), ..slot.into() })
            })
        });
        with_colocated.or_else(|| best(cluster, candidates, &candidates.required, among).map(Choice::from))
    }

    /// The next of `evictions`, which are worked out from `among` on first use.
    fn evict(&self, evictions: &mut Option<Evictions>, among: impl Iterator<Item = Slot>) -> Option<Choice<'a>> {
        if !preempts(self.ctx) {
            return None;
        }
        let evictions =
            evictions.get_or_insert_with(|| Evictions::new(self.ctx, self.builder, &self.candidates, among));
        let (slot, victims) = evictions.next(self.ctx, self.builder, &self.candidates)?;
        Some(Choice { victims, ..slot.into() })
    }

    /// The ports that the copy has just had. They are still in use, or held by another program.
    fn ports_to_avoid(&self, request: &PlacementRequest) -> Vec<u16> {
        let misses = |alloc: &&Alloc| {
            let previous = self.ctx.state.alloc(alloc.previous?)?;
            (previous.stop == Some(StopCause::PortTaken)).then_some(&**previous)
        };
        let earlier = std::iter::successors(request.previous, misses).take(DRAWS_REMEMBERED);
        earlier.flat_map(|alloc| &alloc.resources.ports).map(|port| port.number).collect()
    }

    fn commit(&mut self, request: &PlacementRequest, Choice { slot, victims, colocated }: Choice) -> bool {
        victims.iter().for_each(|victim| self.builder.vacate(victim));
        let Some(allocated) = self.builder.allocate(slot, &self.candidates.required, &self.ports_to_avoid(request))
        else {
            victims.iter().for_each(|victim| self.builder.restore(victim));
            return false;
        };
        let id = self.builder.next_id();
        victims.iter().for_each(|victim| self.builder.stop(victim, StopCause::Preempted { by: id }));
        if let Some((live_previous, cause)) = request.live_previous().zip(request.purpose.stops()) {
            self.builder.stop(live_previous, cause);
        }
        let placement = Placement {
            id,
            group: self.candidates.group.clone(),
            index: request.index,
            node: self.builder.cluster.row(slot).id,
            resources: allocated,
            previous: request.previous.map(|previous| previous.id),
            awaits_previous: request
                .previous
                .is_some_and(|previous| !previous.is_live() || request.purpose.stops().is_some()),
            reschedules: request.attempts.to_vec(),
            kind: self.placement_kind,
        };
        self.builder.place(slot, placement);
        self.candidates.count(true, slot, 1);
        colocated.iter().for_each(|extra| self.builder.hold_for_colocated(slot, extra));
        true
    }
}
