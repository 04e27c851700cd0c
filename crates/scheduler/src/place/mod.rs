//! Finds nodes for a group's allocations.
//!
//! `group` decides which placements are due, and [`Placer`] makes them. `candidates`, `storage` and `preferences` say
//! where the group may and should go, `picker` ranks the nodes, `colocate` leaves capacity for `beside` followers,
//! `preempt` frees capacity, `prefetch` waits for images, and `plan_builder` records the result.

mod candidates;
mod colocate;
mod group;
mod picker;
mod plan_builder;
mod preempt;
mod preferences;
mod prefetch;
mod resume;
mod storage;
mod storage_format_2;

use drover_model::Format;
use drover_model::alloc::{Alloc, RescheduleEvent, StopCause};
use drover_model::deployment::PlacementKind;
use drover_model::job::Group;
use drover_model::plan::Placement;
use drover_model::version::Revision;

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

/// How many consecutive port collisions are remembered, so that those ports are not picked again.
const DRAWS_REMEMBERED: usize = 16;

/// A request for a new allocation at one index of a group.
pub(crate) struct PlacementRequest<'a> {
    pub(crate) index: u32,
    /// The node that it must go to, as for a system job.
    pub(crate) node: Option<Slot>,
    pub(crate) previous: Option<&'a Alloc>,
    pub(crate) purpose: Purpose,
    /// The earlier failures of this index.
    pub(crate) attempts: &'a [RescheduleEvent],
    /// Whether the request found no node, and other such requests already use up the limit of `update` or `migrate`.
    pub(crate) is_beyond_limit: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Nothing is known to be running at this index.
    Start,
    Update,
    /// The allocation is parked, and needs its resources back.
    Resume,
    /// The allocation has to leave its node.
    Move(StopCause),
    /// Like `Move`, but the old allocation runs until the new one is healthy.
    Overlap,
}

impl Purpose {
    /// Whether the job lacks an allocation, or its current version, until this is placed.
    pub(crate) fn is_urgent(self) -> bool {
        matches!(self, Self::Start | Self::Update | Self::Resume)
    }

    /// The cause with which the previous allocation is stopped once the new one is placed.
    fn stops(self) -> Option<StopCause> {
        match self {
            Self::Start | Self::Overlap => None,
            Self::Update => Some(StopCause::Updated),
            Self::Resume => Some(StopCause::ResourcesTaken),
            Self::Move(cause) => Some(cause),
        }
    }
}

impl<'a> PlacementRequest<'a> {
    /// The allocation being replaced, if it is still live.
    pub(crate) fn live_previous(&self) -> Option<&'a Alloc> {
        self.previous.filter(|previous| previous.is_live())
    }

    /// Counts the previous allocation as gone, as it will be once this request is placed.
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

/// The node chosen for a request, and the allocations to preempt there.
struct Choice<'a> {
    slot: Slot,
    victims: Vec<&'a Alloc>,
    /// The resources that colocated jobs will need there.
    colocated: Option<ResourceRequest>,
}

impl From<Slot> for Choice<'_> {
    fn from(slot: Slot) -> Self {
        Self { slot, victims: Vec::new(), colocated: None }
    }
}

/// Places one group's requests into a plan.
pub(crate) struct Placer<'a, 'p, 'c> {
    ctx: &'p JobContext<'a>,
    builder: &'p mut PlanBuilder<'c>,
    candidates: CandidateNodes,
    colocated: Option<ColocatedJobs>,
    placement_kind: PlacementKind,
    sticky: bool,
    /// Set after the first failed placement: the only nodes, besides a request's own, that can still take an
    /// allocation. Without it, an update that fits nowhere would search every node for each allocation.
    feasible: Option<NodeSet>,
    /// The version whose images a replacement waits for, if it waits for any.
    prefetches_for: Option<Revision>,
    /// How many requests have a node, and wait for their images.
    prefetching: usize,
}

impl<'a, 'p, 'c> Placer<'a, 'p, 'c> {
    /// `requests` must include everything that this placer will be asked to place.
    pub(crate) fn new(
        ctx: &'p JobContext<'a>,
        reconciler: &Reconciler,
        builder: &'p mut PlanBuilder<'c>,
        requests: &[PlacementRequest],
        pace: Pace,
    ) -> Self {
        let prefetches = pace == Pace::Rolling && ctx.state.format() >= Format::Three && reconciler.group.has_images();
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
            prefetches_for: prefetches.then(|| reconciler.scope.version.revision()),
            prefetching: 0,
            sticky: has_data_on_node(reconciler.group),
        }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.builder.is_full()
    }

    /// How many placements the plan has so far, with this group's that wait for their images.
    pub(crate) fn placed(&self) -> usize {
        self.builder.placements().count() + self.prefetching
    }

    /// Places requests that replace nothing running, until the plan is full. Returns those that were not placed.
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

    /// Whether `request` has no needs of its own, so that it can be placed in one sweep with others like it.
    fn is_plain(&self, request: &PlacementRequest) -> bool {
        let has_history =
            |previous: &Alloc| self.sticky || previous.is_live() || previous.stop == Some(StopCause::PortTaken);
        request.node.is_none()
            && request.attempts.is_empty()
            && self.colocated.is_none()
            && !self.candidates.storage.has_conditions()
            && !request.previous.is_some_and(has_history)
    }

    /// Places `requests` in order, and returns how many were placed.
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

    /// Places one request if it can, or orders its images first. The previous allocation is stopped only with a placement.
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
        if let Some(slot) = choice.as_ref().map(|choice| choice.slot)
            && let Some(prefetch) = self.prefetch_needed(request, slot)
        {
            self.order_prefetch(request, slot, prefetch);
            return true;
        }
        let placed = choice.is_some_and(|choice| self.commit(request, choice));
        if placed {
            if let Some(feasible) = &mut self.feasible {
                feasible.extend(current_node);
            }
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

    /// The nodes worth trying for a request whose previous allocation is on `current_node`.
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
        if let Some(choice) = self.choose_prefetching(request, among) {
            return Some(choice);
        }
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
        // The job's own allocations take precedence over the capacity held for colocated jobs.
        if free.is_none() && self.builder.release_held() {
            return self.choose(request, among);
        }
        free.or_else(|| request.purpose.is_urgent().then(|| self.evict(&mut None, among.ones()))?)
    }

    /// Whether the allocation should stay on its previous node: for its data, or because no other node would be better.
    fn would_stay(&self, request: &PlacementRequest, slot: Slot) -> bool {
        let is_as_good =
            self.candidates.preferences.is_empty() && self.colocated.is_none() && self.candidates.allocs_on(slot) == 0;
        let stays_for_update = request.purpose == Purpose::Update && (is_as_good || self.candidates.is_unit);
        self.sticky || stays_for_update
    }

    fn choose_free(&self, among: &NodeSet) -> Option<Choice<'a>> {
        let cluster = &*self.builder.cluster;
        let candidates = &self.candidates;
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

    /// The next node on which to preempt. `evictions` is computed from `among` on first use.
    fn evict(&self, evictions: &mut Option<Evictions>, among: impl Iterator<Item = Slot>) -> Option<Choice<'a>> {
        if !preempts(self.ctx) {
            return None;
        }
        let evictions =
            evictions.get_or_insert_with(|| Evictions::new(self.ctx, self.builder, &self.candidates, among));
        let (slot, victims) = evictions.next(self.ctx, self.builder, &self.candidates)?;
        Some(Choice { victims, ..slot.into() })
    }

    /// The ports that this index has just had. They are still in use, or another program holds them.
    fn ports_to_avoid(&self, request: &PlacementRequest) -> Vec<u16> {
        let misses = |alloc: &&Alloc| {
            let previous = self.ctx.state.alloc(alloc.previous?)?;
            (previous.stop == Some(StopCause::PortTaken)).then_some(&**previous)
        };
        let earlier = std::iter::successors(request.previous, misses).take(DRAWS_REMEMBERED);
        earlier.flat_map(|alloc| &alloc.resources.ports).map(|port| port.number).collect()
    }

    fn commit(&mut self, request: &PlacementRequest, Choice { slot, victims, colocated }: Choice) -> bool {
        for victim in &victims {
            self.builder.vacate(victim);
        }
        let Some(allocated) = self.builder.allocate(slot, &self.candidates.required, &self.ports_to_avoid(request))
        else {
            for victim in &victims {
                self.builder.restore(victim);
            }
            return false;
        };
        let id = self.builder.next_id();
        for victim in &victims {
            self.builder.stop(victim, StopCause::Preempted { by: id });
        }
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
        if let Some(extra) = &colocated {
            self.builder.hold_for_colocated(slot, extra);
        }
        true
    }
}
