//! The reconciler: compares a group's allocations with what its job asks for, index by index. It changes nothing.
//!
//! `context` holds the inputs, and `scope` says which indexes and version one [`Reconciler`] covers. `classify` decides
//! each [`Disposition`], with `disconnect`, `reschedule`, `renames`, `health` and `units`. `budget`, `in_place` and
//! `drain` limit how many allocations are disrupted at once.

mod budget;
mod classify;
mod context;
mod disconnect;
pub(crate) mod drain;
pub(crate) mod health;
mod in_place;
mod renames;
mod reschedule;
mod scope;
pub(crate) mod units;

use std::collections::BTreeMap;

use drover_model::alloc::{Alloc, StopCause};
use drover_model::job::{Group, JobKind};
use drover_model::reason::MoveBlocker;
use drover_model::{AllocId, JobKey, Timestamp};
use drover_state::{JobStatus, State};

use self::classify::Classifier;
pub(crate) use self::context::JobContext;
pub(crate) use self::in_place::in_place_health_wait;
pub(crate) use self::reschedule::Retry;
pub(crate) use self::scope::{GroupScope, Partition};
use crate::cluster::{Cluster, NodeSet, Slot};
use crate::peers::allocs_named;
use crate::queue::RequeuePolicy;
use crate::rules::{Rule, RuleTest, rules_of};

/// A change to an allocation that needs no placement.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum AllocAction {
    Stop(AllocId, StopCause),
    Update(AllocId),
    /// Allows the allocation to restart in place now.
    Restart(AllocId),
    Disconnect(AllocId),
    Reconnect(AllocId),
    /// Lets the allocation start without confirmation that its predecessor has stopped.
    Release(AllocId),
    /// Reconnects `original`, and stops the allocation that replaced it.
    KeepOriginal {
        original: AllocId,
        replacement: AllocId,
    },
}

impl AllocAction {
    /// The allocation that this action stops, if it is a plain stop.
    pub(crate) fn stopped(&self) -> Option<AllocId> {
        match *self {
            Self::Stop(id, _) => Some(id),
            _ => None,
        }
    }
}

/// What should happen to one index of a group.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Disposition {
    /// The allocation stays, or an [`AllocAction`] deals with it.
    Keep,
    Succeeded,
    /// The index has no allocation that can run.
    Missing,
    Failed(Retry),
    GivenUp,
    /// The allocation may still be running or turn out to have succeeded, so it is not replaced yet.
    Deferred(Option<Timestamp>),
    Unknown {
        replace: bool,
    },
    /// The allocation must be replaced to run the current version.
    Outdated,
    /// The allocation is updated in place when the rollout reaches it.
    AwaitsInPlaceUpdate,
    /// The node breaks the rule at this position. The allocation must leave, unless `stays` gives a reason not to.
    Misplaced {
        rule: usize,
        stays: Option<MoveBlocker>,
    },
    /// A static port has kept the allocation from starting for long enough to try another node.
    PortBlocked,
    /// The allocation is parked and now has its template inputs, so it needs its resources back.
    Resumable,
}

/// One allocation that the job asks for: an index of a group or, in a system job, a node.
pub(crate) struct DesiredAlloc<'a> {
    pub(crate) index: u32,
    /// The node, in a system job.
    pub(crate) node: Option<Slot>,
    /// The latest allocation at this index.
    pub(crate) latest: Option<&'a Alloc>,
    pub(crate) disposition: Disposition,
}

/// The result of reconciling one group, or one partition of it.
pub(crate) struct Reconciler<'a> {
    pub(crate) scope: GroupScope<'a>,
    pub(crate) group: &'a Group,
    /// Each rule, with the nodes that pass it. `distinct_*` limits depend on the plan, so they pass every node here.
    pub(crate) rules: Vec<(Rule, NodeSet)>,
    pub(crate) allocs: Vec<DesiredAlloc<'a>>,
    /// The latest allocations in the group's other partition.
    pub(crate) others: Vec<&'a Alloc>,
    /// An allocation of a removed group that must stop before new allocations are placed.
    pub(crate) renamed_from: Option<&'a Alloc>,
    pub(crate) actions: Vec<AllocAction>,
    pub(crate) requeue: RequeuePolicy,
}

/// The allocations at one index that still matter.
#[derive(Default)]
struct AllocChain<'a> {
    index: u32,
    node: Option<Slot>,
    latest: Option<&'a Alloc>,
    /// Allocations that were replaced without being stopped: by a migration with `overlap`, or while their node was
    /// down.
    predecessors: Vec<&'a Alloc>,
}

impl<'a> AllocChain<'a> {
    fn add(&mut self, alloc: &'a Alloc) {
        let precedence = |alloc: &Alloc| (alloc.is_live(), alloc.created.index, alloc.id);
        let leads = alloc.next.is_none() && self.latest.is_none_or(|latest| precedence(latest) < precedence(alloc));
        let other = if leads { self.latest.replace(alloc) } else { Some(alloc) };
        let succeeded_while_disconnected = |alloc: &Alloc| alloc.disconnected && alloc.has_succeeded();
        self.predecessors.extend(other.filter(|other| other.is_live() || succeeded_while_disconnected(other)));
    }
}

impl<'a> Reconciler<'a> {
    fn new(ctx: &JobContext<'a>, cluster: &Cluster, scope: GroupScope<'a>) -> Self {
        let group = scope.group();
        let rules: Vec<_> = rules_of(scope.version, scope.position)
            .into_iter()
            .chain(units::replacers(ctx, cluster))
            .map(|rule| {
                let nodes = passing(ctx.state, cluster, ctx.key, &rule.test);
                (rule, nodes)
            })
            .collect();
        let is_system = ctx.record.job().kind.is_system();
        let is_sysbatch = ctx.record.job().kind == JobKind::Sysbatch;
        // A sysbatch job that has ended reaches new nodes only when it is submitted again.
        let has_ended = is_sysbatch && ctx.record.status() == JobStatus::Dead;
        let open = if has_ended { NodeSet::new() } else { open_nodes(cluster, &rules) };

        let mut classifier = Classifier::new(ctx, cluster, scope, &rules);
        let awaited = renames::awaited(ctx, group, &mut classifier.requeue);
        let awaited_on: BTreeMap<_, _> = awaited.iter().map(|&alloc| (cluster.slot(alloc.node), alloc)).collect();
        let mut renamed_from = None;
        let mut allocs = Vec::new();
        let chains = if is_system { by_node(ctx, cluster, scope, &open) } else { by_index(ctx, scope) };
        for chain in chains.into_iter().filter(|chain| scope.covers(ctx, chain)) {
            let AllocChain { index, node, latest, .. } = chain;
            if index >= scope.count {
                classifier.stop_all(&chain);
                continue;
            }
            let mut disposition = classifier.classify(&chain);
            let node_id = node.map(|slot| cluster.row(slot).id);
            let renamed = if is_system { awaited_on.get(&node) } else { awaited.first() };
            if latest.is_none() && ctx.record.has_succeeded_before(&group.name, index, node_id) {
                disposition = Disposition::Succeeded;
            } else if let Some(&renamed) = renamed.filter(|_| disposition == Disposition::Missing) {
                // A group that gets an earlier name back may still have an old allocation under that name.
                disposition = Disposition::Deferred(None);
                renamed_from = Some(renamed);
            }

            let wants_node =
                matches!(disposition, Disposition::Missing | Disposition::Failed(_) | Disposition::Deferred(_));
            if !(is_system && wants_node) || node.is_some_and(|slot| open.contains(slot)) {
                allocs.push(DesiredAlloc { index, node, latest, disposition });
            } else if is_sysbatch && latest.is_some_and(|latest| ctx.record.is_unreplaced_failure(latest)) {
                // It was interrupted and cannot run again, which the job's outcome must show.
                allocs.push(DesiredAlloc { index, node, latest, disposition: Disposition::GivenUp });
            }
        }
        let (actions, requeue) = classifier.finish();
        Self { scope, group, rules, allocs, others: Vec::new(), renamed_from, actions, requeue }
    }

    /// The latest allocation at each index.
    pub(crate) fn latest_allocs(&self) -> impl Iterator<Item = &'a Alloc> {
        self.allocs.iter().filter_map(|desired| desired.latest)
    }
}

/// The nodes that pass `test` as a rule of `job`.
pub(crate) fn passing(state: &State, cluster: &Cluster, job: &JobKey, test: &RuleTest) -> NodeSet {
    match test {
        RuleTest::Filter(filter) => cluster.matching(filter),
        RuleTest::Beside(peer) => {
            cluster.set_of(allocs_named(state, job, peer).filter(|alloc| alloc.is_live()).map(|alloc| alloc.node))
        }
        RuleTest::AwayFrom(peer) => {
            let rivals = allocs_named(state, job, peer).filter(|alloc| !alloc.has_ended());
            cluster.all_but(&cluster.set_of(rivals.map(|alloc| alloc.node)))
        }
        RuleTest::DistinctLimit(_) => cluster.present.clone(),
    }
}

/// The nodes that are up, eligible, and pass every rule.
pub(crate) fn open_nodes(cluster: &Cluster, rules: &[(Rule, NodeSet)]) -> NodeSet {
    let mut open = cluster.up.clone();
    open.intersect_with(&cluster.eligible);
    for (_, nodes) in rules.iter() {
        open.intersect_with(nodes);
    }
    open
}

/// The allocations in `scope` that are not known to be duplicates.
fn allocs_in_scope<'a>(ctx: &JobContext<'a>, scope: GroupScope<'a>) -> impl Iterator<Item = &'a Alloc> {
    let all = ctx.allocs_of(scope.group()).iter().copied();
    all.filter(move |alloc| alloc.stop != Some(StopCause::Duplicate) && scope.admits(alloc))
}

/// A chain for every index that exists or should.
fn by_index<'a>(ctx: &JobContext<'a>, scope: GroupScope<'a>) -> Vec<AllocChain<'a>> {
    let count = allocs_in_scope(ctx, scope).map(|alloc| alloc.index + 1).fold(scope.count, u32::max);
    let mut chains: Vec<_> = (0..count).map(|index| AllocChain { index, ..AllocChain::default() }).collect();
    for alloc in allocs_in_scope(ctx, scope) {
        chains[alloc.index as usize].add(alloc);
    }
    chains
}

/// A chain for every node on which a system job has an allocation or should.
fn by_node<'a>(ctx: &JobContext<'a>, cluster: &Cluster, scope: GroupScope<'a>, open: &NodeSet) -> Vec<AllocChain<'a>> {
    let at = |node| AllocChain { node, ..AllocChain::default() };
    let mut chains: BTreeMap<_, _> = open.ones().map(|slot| (cluster.row(slot).id, at(Some(slot)))).collect();
    for alloc in allocs_in_scope(ctx, scope) {
        chains.entry(alloc.node).or_insert_with(|| at(cluster.slot(alloc.node))).add(alloc);
    }
    chains.into_values().collect()
}
