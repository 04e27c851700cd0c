//! Placements that found no node: why they failed, what would unblock them, and which node they may reserve.
//!
//! `feasibility` and `hints` work out the reasons, and `backlog` builds the record that is stored with the job.

mod backlog;
mod feasibility;
mod hints;

use drover_model::alloc::AllocatedResources;
use drover_model::job::Group;
use drover_model::reason::{Remedy, Unplaced};

pub(crate) use self::backlog::remaining_backlog;
pub(crate) use self::feasibility::{FeasibilityReport, broken};
use crate::cluster::{Cluster, NodeSet, Slot};
use crate::place::{CandidateNodes, PlacementRequest, PlanBuilder, Purpose, cheapest_eviction, preempts};
use crate::queue::BlockedOn;
use crate::reconcile::{Disposition, JobContext, Partition, Reconciler};
use crate::rules::RuleTest;

/// The placements of one group that found no node.
pub(crate) struct FailedPlacements<'s> {
    reconciler: &'s Reconciler<'s>,
    pub(crate) candidates: CandidateNodes,
    /// The urgent ones first. This is empty for a system job that no node matches.
    pub(crate) requests: Vec<PlacementRequest<'s>>,
    /// The requests that do not count as lacking. Whichever request fits first is placed, so these unblock the job too.
    beyond_limit: Vec<PlacementRequest<'s>>,
    /// How many allocations the job lacks. Migrations that have nowhere to go are not counted.
    pub(crate) count: u32,
    /// The nodes that were considered.
    scope: NodeSet,
}

impl<'s> FailedPlacements<'s> {
    pub(crate) fn new(
        ctx: &JobContext,
        reconciler: &'s Reconciler<'s>,
        mut requests: Vec<PlacementRequest<'s>>,
        builder: &PlanBuilder,
    ) -> Option<Self> {
        let is_system = ctx.record.job().kind.is_system();
        let candidates = (is_system || !requests.is_empty()).then(|| CandidateNodes::new(ctx, reconciler, builder))?;
        let beyond_limit = requests.extract_if(.., |request| request.is_beyond_limit).collect();
        // A `distinct_*` limit does not leave a system job short: it decides which nodes the job belongs on.
        requests.retain(|request| {
            request.purpose != Purpose::Start || request.node.is_none_or(|slot| candidates.within_limits(slot))
        });
        let matches_no_node = is_system
            && requests.is_empty()
            && reconciler.group.count > 0
            && reconciler.scope.partition == Partition::All
            && reconciler.allocs.iter().all(|desired| desired.disposition == Disposition::Missing)
            && !builder.placements().any(|(placement, _)| *placement.group == reconciler.group.name);
        if requests.is_empty() && !matches_no_node {
            return None;
        }
        requests.sort_by_key(|request| !request.purpose.is_urgent());
        let pinned: NodeSet = requests.iter().filter_map(|request| request.node).collect();
        Some(Self {
            reconciler,
            candidates,
            count: requests.iter().map(|request| u32::from(request.purpose.is_urgent())).sum::<u32>()
                + u32::from(matches_no_node),
            scope: if pinned.is_clear() { builder.cluster.present.clone() } else { pinned },
            requests,
            beyond_limit,
        })
    }

    pub(crate) fn group(&self) -> &str {
        &self.reconciler.group.name
    }

    pub(crate) fn spec(&self) -> &'s Group {
        self.reconciler.group
    }

    pub(crate) fn may_reserve(&self, cluster: &Cluster, slot: Slot) -> bool {
        let candidates = &self.candidates;
        self.count > 0
            && !candidates.storage.differs_by_index()
            && self.scope.contains(slot)
            && candidates.open.contains(slot)
            && candidates.within_limits(slot)
            && cluster.row(slot).fits_after_batch(&candidates.required)
    }

    pub(crate) fn best_reservation(&self, cluster: &Cluster) -> Option<Slot> {
        let required = &self.candidates.required;
        let reservable = self.candidates.open.ones().filter(|&slot| self.may_reserve(cluster, slot));
        reservable.min_by_key(|&slot| cluster.row(slot).shortfall(required).size_relative_to(required.resources))
    }

    pub(crate) fn blocked_on(&self, ctx: &JobContext, cluster: &Cluster, has_reservation: bool) -> BlockedOn {
        let mut filters = Vec::new();
        let mut ruled_out = cluster.all_but(&self.candidates.open);
        let mut scope = self.scope.clone();
        scope.extend(self.beyond_limit.iter().filter_map(|request| request.node));
        ruled_out.union_with(&cluster.all_but(&scope));
        let previous_allocs =
            || self.requests.iter().chain(&self.beyond_limit).filter_map(PlacementRequest::live_previous);
        let current_nodes = cluster.set_of(previous_allocs().map(|alloc| alloc.node));
        // An allocation that leaves its node may bring other nodes back under a limit, so this applies only if none
        // does.
        if current_nodes.is_clear() && !self.candidates.limits.is_empty() {
            ruled_out.union_with(&cluster.nodes_where(|slot| !self.candidates.within_limits(slot)));
        }
        for (rule, _) in &self.reconciler.rules {
            if let RuleTest::Filter(filter) = &rule.test {
                filters.push(filter.clone());
            }
        }
        // A parked allocation may resume on its node even if that is ineligible. A fully parked one frees nothing
        // there.
        ruled_out.difference_with(
            &cluster.set_of(previous_allocs().filter(|alloc| alloc.is_parked()).map(|alloc| alloc.node)),
        );
        let current_nodes = cluster.set_of(
            previous_allocs().filter(|alloc| alloc.resources != AllocatedResources::default()).map(|alloc| alloc.node),
        );
        BlockedOn {
            filters,
            required: self.candidates.required.clone(),
            priority: ctx.record.job().priority,
            preempts: preempts(ctx) && self.count > 0,
            seeks_reservation: !has_reservation && self.count > 0,
            nodes: cluster.all_but(&ruled_out),
            current_nodes,
        }
    }

    pub(crate) fn summary(&self) -> Unplaced {
        Unplaced {
            group: self.group().into(),
            count: self.count,
            nodes: self.scope.count_ones(..) as u32,
            filters: Vec::new(),
            nearest: Vec::new(),
            remedies: Vec::new(),
            data: Vec::new(),
        }
    }

    /// The remedy of enabling preemption for this kind of job, if only that setting is in the way.
    fn preemption(&self, ctx: &JobContext, builder: &PlanBuilder) -> Option<Remedy> {
        if self.count == 0 || preempts(ctx) || self.candidates.storage.differs_by_index() {
            return None;
        }
        let mut among = self.candidates.nodes_for(None);
        among.intersect_with(&self.scope);
        let node = builder.cluster.row(cheapest_eviction(ctx, builder, &self.candidates, &among)?).reference();
        Some(Remedy::Preemption { kind: ctx.record.job().kind, node })
    }

    /// Explains why the first request has no node or, for a system job, why each request cannot have its node.
    pub(crate) fn diagnose(&mut self, ctx: &JobContext, builder: &mut PlanBuilder) -> Unplaced {
        let diagnosed = if ctx.record.job().kind.is_system() { &self.requests[..] } else { &self.requests[..1] };
        for request in diagnosed {
            request.release_previous(builder, &mut self.candidates);
        }
        // A system job's allocations are replaced one at a time, so each still counts against the others' limits.
        let pinned =
            || diagnosed.iter().filter(|request| request.node.is_some()).filter_map(PlacementRequest::live_previous);
        for alloc in pinned() {
            self.candidates.count_alloc(builder.cluster, alloc, 1);
        }
        let current_nodes = builder
            .cluster
            .set_of(diagnosed.iter().filter_map(PlacementRequest::live_previous).map(|alloc| alloc.node));
        let mut report =
            FeasibilityReport::new(ctx, self.reconciler, &self.candidates, builder.cluster, &current_nodes);
        for request in diagnosed.iter().take(1) {
            report.add(self.candidates.storage.conditions(ctx, builder, request, &self.scope));
        }
        let unplaced = Unplaced {
            filters: report.filter_steps(&self.scope),
            nearest: report.nearest(&self.scope),
            remedies: report.remedies(&self.scope).into_iter().chain(self.preemption(ctx, builder)).collect(),
            data: diagnosed.iter().take(1).flat_map(|request| self.candidates.storage.notes(ctx, request)).collect(),
            ..self.summary()
        };
        for alloc in pinned() {
            self.candidates.count_alloc(builder.cluster, alloc, -1);
        }
        for request in diagnosed {
            request.restore_previous(builder, &mut self.candidates);
        }
        unplaced
    }
}
