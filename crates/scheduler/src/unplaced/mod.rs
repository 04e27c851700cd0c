//! The copies of one group that a pass could not place: what they wait for, and which node they may claim.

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

pub(crate) struct FailedPlacements<'s> {
    reconciler: &'s Reconciler<'s>,
    pub(crate) candidates: CandidateNodes,
    /// The pressing ones first. There are none for a system job that no node matches.
    pub(crate) requests: Vec<PlacementRequest<'s>>,
    /// How many copies the job is short of. Those that only have nowhere to move are not among them.
    pub(crate) count: u32,
    /// The nodes in question.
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
        // A limit does not leave a system job short of copies: it says on which nodes they belong.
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
        ruled_out.union_with(&cluster.all_but(&self.scope));
        let current_nodes =
            cluster.set_of(self.requests.iter().filter_map(PlacementRequest::live_previous).map(|alloc| alloc.node));
        // A copy that leaves its node may bring others back under a limit.
        if current_nodes.is_clear() && !self.candidates.limits.is_empty() {
            ruled_out.union_with(&cluster.nodes_where(|slot| !self.candidates.within_limits(slot)));
        }
        for (rule, _) in &self.reconciler.rules {
            if let RuleTest::Filter(filter) = &rule.test {
                filters.push(filter.clone());
            }
        }
        // A parked copy may go on where it is, even if the node takes no new work. It has little to give up there.
        let previous_allocs = || self.requests.iter().filter_map(PlacementRequest::live_previous);
        ruled_out.difference_with(&cluster.set_of(previous_allocs().filter(|it| it.is_parked()).map(|it| it.node)));
        let current_nodes = cluster
            .set_of(previous_allocs().filter(|it| it.resources != AllocatedResources::default()).map(|it| it.node));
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
            copies: self.count,
            nodes: self.scope.count_ones(..) as u32,
            hurdles: Vec::new(),
            nearest: Vec::new(),
            remedies: Vec::new(),
            data: Vec::new(),
        }
    }

    /// The remedy of letting jobs of its kind preempt, if only the cluster's settings are in the way.
    fn preemption(&self, ctx: &JobContext, builder: &PlanBuilder) -> Option<Remedy> {
        if self.count == 0 || preempts(ctx) || self.candidates.storage.differs_by_index() {
            return None;
        }
        let mut among = self.candidates.nodes_for(None);
        among.intersect_with(&self.scope);
        let node = builder.cluster.row(cheapest_eviction(ctx, builder, &self.candidates, &among)?).reference();
        Some(Remedy::Preemption { kind: ctx.record.job().kind, node })
    }

    /// Why the first of its copies has no node or, in a system job, why each has not its own.
    pub(crate) fn diagnose(&mut self, ctx: &JobContext, builder: &mut PlanBuilder) -> Unplaced {
        let diagnosed = if ctx.record.job().kind.is_system() { &self.requests[..] } else { &self.requests[..1] };
        diagnosed.iter().for_each(|request| request.release_previous(builder, &mut self.candidates));
        // A system job's copies are replaced one by one, so each still counts against the limits of the others.
        let pinned =
            || diagnosed.iter().filter(|request| request.node.is_some()).filter_map(PlacementRequest::live_previous);
        pinned().for_each(|alloc| self.candidates.count_alloc(builder.cluster, alloc, 1));
        let current_nodes = builder
            .cluster
            .set_of(diagnosed.iter().filter_map(PlacementRequest::live_previous).map(|alloc| alloc.node));
        let mut report =
            FeasibilityReport::new(ctx, self.reconciler, &self.candidates, builder.cluster, &current_nodes);
        diagnosed
            .iter()
            .take(1)
            .for_each(|request| report.add(self.candidates.storage.conditions(ctx, builder, request, &self.scope)));
        let unplaced = Unplaced {
            hurdles: report.filter_steps(&self.scope),
            nearest: report.nearest(&self.scope),
            remedies: report.remedies(&self.scope).into_iter().chain(self.preemption(ctx, builder)).collect(),
            data: diagnosed.iter().take(1).flat_map(|request| self.candidates.storage.notes(ctx, request)).collect(),
            ..self.summary()
        };
        pinned().for_each(|alloc| self.candidates.count_alloc(builder.cluster, alloc, -1));
        diagnosed.iter().for_each(|request| request.restore_previous(builder, &mut self.candidates));
        unplaced
    }
}
