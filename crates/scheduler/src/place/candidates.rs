//! The nodes that one group may use and prefers, given where its job's allocations are so far.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use drover_model::alloc::{Alloc, StopCause};
use drover_model::{JobKey, Timestamp};

use super::PlanBuilder;
use super::preferences::Preferences;
use super::storage::StorageConstraints;
use crate::cluster::{AllocCounter, Cluster, NodeSet, QueueRank, Slot};
use crate::peers::groups_away_from;
use crate::reconcile::{Disposition, JobContext, Reconciler, open_nodes};
use crate::resources::ResourceRequest;
use crate::rules::{DistinctLimit, RuleTest};

/// How long a group avoids a node that refused to start it, unless the node or the job changes.
const REFUSAL_TTL: Duration = Duration::from_secs(300);

pub(crate) struct CandidateNodes {
    pub(super) group: Arc<str>,
    pub(crate) required: ResourceRequest,
    /// The nodes that the group may use, before `limits` and `reserved` are applied.
    pub(crate) open: NodeSet,
    /// The jobs whose `away_from` names this one, with their nodes.
    pub(crate) excluded_by: Vec<(JobKey, NodeSet)>,
    pub(crate) refusing: NodeSet,
    /// When the first node in `refusing` may be tried again.
    pub(crate) refusal_expires_at: Option<Timestamp>,
    /// The node that is reserved for a job that has waited longer.
    pub(crate) reserved: Option<(JobKey, Slot)>,
    /// The `distinct_*` limits, each with its position among the rules.
    pub(crate) limits: Vec<(usize, DistinctLimit, AllocCounter)>,
    pub(crate) preferences: Preferences,
    pub(crate) storage: StorageConstraints,
    pub(super) is_unit: bool,
    per_node: AllocCounter,
    /// The nodes with an allocation of this group.
    pub(super) occupied: NodeSet,
}

impl CandidateNodes {
    pub(crate) fn new(ctx: &JobContext, reconciler: &Reconciler, builder: &PlanBuilder) -> Self {
        let cluster = &*builder.cluster;
        let excluded_by = excluded_by(ctx, cluster);
        let (refusing, refusal_expires_at) = refusing(ctx, reconciler, cluster);
        let mut open = open_nodes(cluster, &reconciler.rules);
        for nodes in excluded_by.iter().map(|(_, nodes)| nodes).chain([&refusing]) {
            open.difference_with(nodes);
        }
        let limits = reconciler.rules.iter().enumerate().filter_map(|(position, (rule, _))| match &rule.test {
            RuleTest::DistinctLimit(limit) => {
                Some((position, limit.clone(), AllocCounter::new(cluster, limit.per.as_ref())))
            }
            _ => None,
        });
        let mut this = Self {
            group: reconciler.group.name.as_str().into(),
            required: ResourceRequest::of(reconciler.group),
            reserved: cluster
                .reserved_against(&QueueRank::of(ctx.key, ctx.record))
                .map(|(job, slot)| (job.clone(), slot)),
            limits: limits.collect(),
            preferences: Preferences::of(&reconciler.scope.version.job, reconciler.group, cluster, &open),
            storage: StorageConstraints::of(ctx, reconciler),
            is_unit: ctx.record.job().unit.is_some(),
            per_node: AllocCounter::new(cluster, None),
            occupied: NodeSet::with_capacity(open.len()),
            open,
            excluded_by,
            refusing,
            refusal_expires_at,
        };
        this.count_existing(ctx, builder);
        this
    }

    fn count_existing(&mut self, ctx: &JobContext, builder: &PlanBuilder) {
        let whole_job = self.limits.iter().any(|(_, limit, _)| limit.whole_job);
        let own = self.group.clone();
        let replaced = builder.placements().filter_map(|(new, _)| ctx.state.alloc(new.previous?));
        let leaving = replaced.filter(|alloc| alloc.is_live()).map(|alloc| (&**alloc, -1));
        for (alloc, allocs) in ctx.settled().map(|alloc| (alloc, 1)).chain(leaving) {
            if whole_job || alloc.group == own {
                self.count_alloc(builder.cluster, alloc, allocs);
            }
        }
        for (placement, slot) in builder.placements() {
            self.count(placement.group == own, slot, 1);
        }
    }

    pub(crate) fn count_alloc(&mut self, cluster: &Cluster, alloc: &Alloc, allocs: i32) {
        if let Some(slot) = cluster.slot(alloc.node) {
            self.count(alloc.group == self.group, slot, allocs);
        }
    }

    /// Counts allocations that arrive on or leave a node. `own` says whether they are this group's.
    pub(super) fn count(&mut self, own: bool, slot: Slot, allocs: i32) {
        for (_, _, counter) in self.limits.iter_mut().filter(|(_, limit, _)| own || limit.whole_job) {
            counter.add(slot, allocs);
        }
        if own {
            self.preferences.add(slot, allocs);
            self.per_node.add(slot, allocs);
            self.occupied.set(slot, self.per_node.count(slot) > 0);
        }
    }

    pub(super) fn allocs_on(&self, slot: Slot) -> u32 {
        self.per_node.count(slot)
    }

    pub(crate) fn within_limits(&self, slot: Slot) -> bool {
        self.limits.iter().all(|(_, limit, counter)| counter.is_below(limit, slot))
    }

    /// Whether a placement on one node leaves every other node's ranking unchanged.
    pub(super) fn is_order_independent(&self) -> bool {
        self.preferences.is_empty() && self.limits.iter().all(|(_, limit, _)| limit.per.is_none())
    }

    /// The reserved node that an allocation must stay off, unless it is already there as `current_node`.
    pub(crate) fn reserved_against(&self, current_node: Option<Slot>) -> Option<Slot> {
        self.reserved.as_ref().map(|&(_, slot)| slot).filter(|&slot| Some(slot) != current_node)
    }

    pub(crate) fn nodes_for(&self, current_node: Option<Slot>) -> NodeSet {
        let mut nodes = self.open.clone();
        if let Some(slot) = self.reserved_against(current_node) {
            nodes.remove(slot);
        }
        nodes
    }
}

/// An allocation keeps the job away by the rules of its job's current version, and by those of the version that it runs.
fn excluded_by(ctx: &JobContext, cluster: &Cluster) -> Vec<(JobKey, NodeSet)> {
    let nodes_of = |other: &JobKey| {
        let current = ctx.state.job(other)?.current.revision();
        let mut groups = BTreeMap::new();
        let mut excludes = |revision, alloc: &Alloc| {
            let of_version = || Some(groups_away_from(&ctx.state.version(revision)?.job, &ctx.key.id));
            groups.entry(revision).or_insert_with(|| of_version().unwrap_or_default()).contains(&&*alloc.group)
        };
        let allocs = ctx.state.allocs_of_job(other).filter(|alloc| !alloc.has_ended());
        let excluding = allocs.filter(|alloc| excludes(current, alloc) || excludes(alloc.revision, alloc));
        Some((other.clone(), cluster.set_of(excluding.map(|alloc| alloc.node))))
    };
    let mut others = cluster.peers.away_from.naming(ctx.key);
    others.extend(cluster.peers.earlier.naming(ctx.key));
    others.into_iter().filter_map(nodes_of).collect()
}

/// The nodes that have refused to start the current version, and when the first refusal expires.
fn refusing(ctx: &JobContext, reconciler: &Reconciler, cluster: &Cluster) -> (NodeSet, Option<Timestamp>) {
    let refusal_expires_at = |alloc: &Alloc| alloc.modified.at + REFUSAL_TTL;
    let refused = ctx.allocs_of(reconciler.group).iter().copied().filter(|alloc| {
        alloc.stop == Some(StopCause::Refused)
            && alloc.revision == reconciler.scope.version.revision()
            && refusal_expires_at(alloc) > ctx.now
            && ctx.state.node(alloc.node).is_some_and(|node| node.modified.index < alloc.created.index)
    });
    let stuck = reconciler
        .allocs
        .iter()
        .filter(|desired| desired.disposition == Disposition::PortBlocked)
        .filter_map(|desired| desired.latest);
    (cluster.set_of(refused.clone().chain(stuck).map(|alloc| alloc.node)), refused.map(refusal_expires_at).min())
}
