//! The reconciler: one group's allocations set against what its job asks for, copy by copy. It changes nothing.

mod edits;
pub(crate) mod health;
mod judge;
mod pace;
mod renames;
mod retry;
mod returns;
mod scope;

use std::collections::BTreeMap;
use std::time::Duration;

use drover_model::alloc::{Alloc, StopCause};
use drover_model::deployment::Deployment;
use drover_model::job::{Group, JobKind};
use drover_model::reason::MoveBlocker;
use drover_model::version::JobVersion;
use drover_model::{AllocId, JobKey, Timestamp};
use drover_state::{Fence, JobRecord, JobStatus, State};

pub(crate) use self::edits::edit_trial_time;
use self::judge::Judge;
pub(crate) use self::retry::Retry;
pub(crate) use self::scope::{Scope, Share};
use crate::cluster::{Cluster, NodeSet, Slot};
use crate::peers::allocs_named;
use crate::recall::Recall;
use crate::rules::{Rule, Test, rules_of};

/// After a time in which nobody planned, nodes must first find the new leader and tell it how their copies are. For the
/// first of these times no copy is found healthy on an old report, and for the second no deadline falls.
const HEARING: Duration = Duration::from_secs(5);
const GRACE: Duration = Duration::from_secs(15);

/// A job at one moment.
pub(crate) struct Subject<'a> {
    pub(crate) state: &'a State,
    pub(crate) key: &'a JobKey,
    pub(crate) record: &'a JobRecord,
    pub(crate) now: Timestamp,
    /// Its allocations by group, with those of a purged job of its name that are still stopping.
    pub(crate) allocs: BTreeMap<&'a str, Vec<&'a Alloc>>,
    /// When the planner took over its deployment, unless it opened that itself.
    pub(crate) taken_over: Option<Timestamp>,
    /// Whether allocations that are told to stop count as stopped, as in a preview, where no node answers.
    pub(crate) assumes_stops: bool,
}

impl<'a> Subject<'a> {
    pub(crate) fn new(state: &'a State, key: &'a JobKey, now: Timestamp) -> Option<Self> {
        let record = state.job(key)?;
        let mut allocs: BTreeMap<&str, Vec<&Alloc>> = BTreeMap::new();
        for alloc in
            state.allocs_of_job(key).filter(|alloc| record.owns(alloc) || !alloc.has_stopped() || alloc.awaits_previous)
        {
            allocs.entry(&alloc.group).or_default().push(alloc);
        }
        Some(Self { state, key, record, now, allocs, taken_over: None, assumes_stops: false })
    }

    /// The groups that should run.
    pub(crate) fn groups(&self) -> &'a [Group] {
        let version = self.version().filter(|version| !version.stopped && !version.is_parent());
        version.map_or(&[], |version| &version.job.groups)
    }

    /// The version that should run: the current one, or while that waits at a gate, the last that was let through.
    pub(crate) fn version(&self) -> Option<&'a JobVersion> {
        match self.record.gate {
            None => Some(&self.record.current),
            Some(_) => self.state.version(self.record.released?).map(|version| &**version),
        }
    }

    pub(crate) fn surveys(&self, cluster: &Cluster) -> Vec<Survey<'a>> {
        let mut surveys = Vec::new();
        for (position, group) in self.groups().iter().enumerate() {
            let scopes = Scope::all_of(self, position);
            let mut parts: Vec<_> = scopes.iter().map(|&scope| Survey::new(self, cluster, scope)).collect();
            // Canaries that were not promoted go when their deployment ends.
            let surplus =
                self.allocs_of(group).iter().filter(|it| it.is_live() && !scopes.iter().any(|scope| scope.admits(it)));
            parts[0].chores.extend(surplus.map(|alloc| Chore::Stop(alloc.id, StopCause::NotNeeded)));
            if let [established, reached] = &mut parts[..]
                && reached.scope.share == Share::Reached
            {
                (established.others, reached.others) = (reached.heads().collect(), established.heads().collect());
            }
            surveys.append(&mut parts);
        }
        surveys
    }

    /// That of its current version.
    pub(crate) fn deployment(&self) -> Option<&'a Deployment> {
        self.state.deployment_for(self.record.current.revision()).map(|deployment| &**deployment)
    }

    pub(crate) fn with_grace(&self, deadline: Timestamp) -> Timestamp {
        self.taken_over.map_or(deadline, |at| deadline.max(at + GRACE))
    }

    pub(crate) fn once_heard(&self, healthy_at: Timestamp) -> Timestamp {
        self.taken_over.map_or(healthy_at, |at| healthy_at.max(at + HEARING))
    }

    pub(crate) fn allocs_of(&self, group: &Group) -> &[&'a Alloc] {
        self.allocs.get(group.name.as_str()).map_or(&[], Vec::as_slice)
    }

    /// The allocations that count against `distinct_*` and `spread`: the live ones that nothing replaces, and
    /// the finished ones of a sysbatch job, which would otherwise work its way round every node.
    pub(crate) fn settled(&self) -> impl Iterator<Item = &'a Alloc> {
        let once_each = self.record.job().kind == JobKind::Sysbatch;
        let counts =
            move |alloc: &Alloc| alloc.is_live() || once_each && alloc.has_succeeded() && self.record.is_alike(alloc);
        self.allocs.values().flatten().copied().filter(move |alloc| alloc.next.is_none() && counts(alloc))
    }

    /// What holds back work that would take over from `alloc`, which is unconfirmed, on whichever node.
    pub(crate) fn fence_of(&self, alloc: &Alloc) -> Option<Fence> {
        if self.state.node_is_up(alloc.node) {
            self.state.fence_against(alloc, alloc.node)
        } else {
            self.state.fence(alloc)
        }
    }

    pub(crate) fn is_fenced(&self, alloc: &Alloc) -> bool {
        self.fence_of(alloc).is_some_and(|fence| fence.holds_at(self.now))
    }

    /// Releases for the allocations whose predecessor is unconfirmed, and need not be waited for any longer.
    pub(crate) fn releases(&self, recall: &mut Recall) -> Vec<Chore> {
        let mut releases = Vec::new();
        for waiter in self.allocs.values().flatten().filter(|alloc| alloc.awaits_previous && alloc.is_live()) {
            let Some(awaited) = self.state.awaited_by(waiter).filter(|it| it.unconfirmed) else { continue };
            match self.state.fence_against(awaited, waiter.node).filter(|fence| fence.holds_at(self.now)) {
                Some(fence) => fence.until.into_iter().for_each(|until| recall.by(until)),
                None => releases.extend(awaited.next.map(Chore::Release)),
            }
        }
        releases
    }

    /// Stops for the allocations of groups that should not run.
    pub(crate) fn strays(&self) -> impl Iterator<Item = Chore> {
        let strays = self.allocs.iter().filter(|(name, _)| !self.groups().iter().any(|group| group.name == **name));
        let live = strays.flat_map(|(_, allocs)| allocs).filter(|alloc| alloc.is_live());
        live.map(|alloc| Chore::Stop(alloc.id, StopCause::NotNeeded))
    }
}

/// A change that needs no room.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Chore {
    Stop(AllocId, StopCause),
    Update(AllocId),
    /// Gives it its turn to restart in place.
    Restart(AllocId),
    Disconnect(AllocId),
    Reconnect(AllocId),
    /// Lets it start without word from its predecessor.
    Release(AllocId),
    /// Reconnects `original`, and stops the allocation that replaced it.
    TakeBack {
        original: AllocId,
        replacement: AllocId,
    },
}

/// What is to become of a copy.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Fate {
    /// It has an allocation that stays, or that a chore deals with.
    Kept,
    Succeeded,
    /// It has no allocation that can run it.
    Vacant,
    Failed(Retry),
    GivenUp,
    /// Its allocation may yet run or turn out to have succeeded, so it is not placed again yet.
    Deferred(Option<Timestamp>),
    Unknown {
        replace: bool,
    },
    /// It must be replaced to run the current version.
    Outdated,
    /// It takes the current version in place, when its turn comes.
    AwaitsEdit,
    /// Its node breaks the rule at this position. It has to leave, unless there is a reason why it `stays`.
    Misplaced {
        rule: usize,
        stays: Option<MoveBlocker>,
    },
    /// A static port has kept it from starting for long enough to try another node.
    Stuck,
    /// It is parked and has its inputs now, so it needs its room again.
    Resumable,
}

pub(crate) struct Copy<'a> {
    pub(crate) number: u32,
    /// The node that it is for, in a system job.
    pub(crate) node: Option<Slot>,
    /// Its latest allocation.
    pub(crate) head: Option<&'a Alloc>,
    pub(crate) fate: Fate,
}

pub(crate) struct Survey<'a> {
    pub(crate) scope: Scope<'a>,
    pub(crate) group: &'a Group,
    /// Each rule, with the nodes that pass it. Limits depend on the plan being made, and pass every node here.
    pub(crate) rules: Vec<(Rule, NodeSet)>,
    pub(crate) copies: Vec<Copy<'a>>,
    /// The latest allocations of the group's copies that are in its other part.
    pub(crate) others: Vec<&'a Alloc>,
    /// An allocation of a removed group that new copies wait for.
    pub(crate) renamed_from: Option<&'a Alloc>,
    pub(crate) chores: Vec<Chore>,
    pub(crate) recall: Recall,
}

/// The allocations of one copy that still matter.
#[derive(Default)]
struct Lineage<'a> {
    number: u32,
    node: Option<Slot>,
    head: Option<&'a Alloc>,
    /// Those that were replaced without being stopped: by a move with overlap, or while their node was down.
    elders: Vec<&'a Alloc>,
}

impl<'a> Lineage<'a> {
    fn add(&mut self, alloc: &'a Alloc) {
        let standing = |alloc: &Alloc| (alloc.is_live(), alloc.created.index, alloc.id);
        let leads = alloc.next.is_none() && self.head.is_none_or(|head| standing(head) < standing(alloc));
        let other = if leads { self.head.replace(alloc) } else { Some(alloc) };
        self.elders.extend(other.filter(|other| other.is_live() || other.disconnected && other.has_succeeded()));
    }
}

impl<'a> Survey<'a> {
    fn new(subject: &Subject<'a>, cluster: &Cluster, scope: Scope<'a>) -> Self {
        let group = scope.group();
        let rules: Vec<_> = rules_of(scope.version, scope.position)
            .into_iter()
            .chain(crate::units::replacers(subject, cluster))
            .map(|rule| {
                let nodes = passing(subject.state, cluster, subject.key, &rule.test);
                (rule, nodes)
            })
            .collect();
        let is_system = subject.record.job().kind.is_system();
        let is_sysbatch = subject.record.job().kind == JobKind::Sysbatch;
        // Once a sysbatch job has ended, only submitting it again takes it to more nodes.
        let has_ended = is_sysbatch && subject.record.status() == JobStatus::Dead;
        let open = if has_ended { NodeSet::new() } else { open_nodes(cluster, &rules) };

        let mut judge = Judge::new(subject, cluster, scope, &rules);
        let awaited = renames::awaited(subject, group, &mut judge.recall);
        let awaited_on: BTreeMap<_, _> = awaited.iter().map(|&alloc| (cluster.slot(alloc.node), alloc)).collect();
        let mut renamed_from = None;
        let mut copies = Vec::new();
        let lineages = if is_system { by_node(subject, cluster, scope, &open) } else { numbered(subject, scope) };
        for lineage in lineages.into_iter().filter(|lineage| scope.covers(subject, lineage)) {
            let Lineage { number, node, head, .. } = lineage;
            if number >= scope.count {
                judge.dismiss(&lineage);
                continue;
            }
            let mut fate = judge.copy(&lineage);
            let node_id = node.map(|slot| cluster.row(slot).id);
            let predecessor = if is_system { awaited_on.get(&node) } else { awaited.first() };
            if head.is_none() && subject.record.has_succeeded_before(&group.name, number, node_id) {
                fate = Fate::Succeeded;
            } else if let Some(&predecessor) = predecessor.filter(|_| fate == Fate::Vacant) {
                // A group that gets an earlier name back has a head still, from when it had that name.
                fate = Fate::Deferred(None);
                renamed_from = Some(predecessor);
            }

            let wants_node = matches!(fate, Fate::Vacant | Fate::Failed(_) | Fate::Deferred(_));
            if !(is_system && wants_node) || node.is_some_and(|slot| open.contains(slot)) {
                copies.push(Copy { number, node, head, fate });
            } else if is_sysbatch && head.is_some_and(|head| subject.record.is_unmended(head)) {
                // It was cut short and cannot run again, and the job's outcome will say so.
                copies.push(Copy { number, node, head, fate: Fate::GivenUp });
            }
        }
        let (chores, recall) = judge.finish();
        Self { scope, group, rules, copies, others: Vec::new(), renamed_from, chores, recall }
    }

    /// The latest allocation of each copy.
    pub(crate) fn heads(&self) -> impl Iterator<Item = &'a Alloc> {
        self.copies.iter().filter_map(|copy| copy.head)
    }
}

/// The nodes that pass `test` as a rule of `job`.
pub(crate) fn passing(state: &State, cluster: &Cluster, job: &JobKey, test: &Test) -> NodeSet {
    match test {
        Test::Filter(filter) => cluster.matching(filter),
        Test::Beside(peer) => {
            cluster.set_of(allocs_named(state, job, peer).filter(|alloc| alloc.is_live()).map(|alloc| alloc.node))
        }
        Test::AwayFrom(peer) => {
            let rivals = allocs_named(state, job, peer).filter(|alloc| !alloc.has_ended());
            cluster.all_but(&cluster.set_of(rivals.map(|alloc| alloc.node)))
        }
        Test::Limit(_) => cluster.present.clone(),
    }
}

/// The nodes that take work and pass every rule.
pub(crate) fn open_nodes(cluster: &Cluster, rules: &[(Rule, NodeSet)]) -> NodeSet {
    let mut open = cluster.up.clone();
    open.intersect_with(&cluster.eligible);
    rules.iter().for_each(|(_, nodes)| open.intersect_with(nodes));
    open
}

/// The allocations in `scope` that are not known to be duplicates.
fn candidates<'a>(subject: &Subject<'a>, scope: Scope<'a>) -> impl Iterator<Item = &'a Alloc> {
    let all = subject.allocs_of(scope.group()).iter().copied();
    all.filter(move |alloc| alloc.stop != Some(StopCause::Duplicate) && scope.admits(alloc))
}

/// Every copy that exists or should, by number.
fn numbered<'a>(subject: &Subject<'a>, scope: Scope<'a>) -> Vec<Lineage<'a>> {
    let count = candidates(subject, scope).map(|alloc| alloc.index + 1).fold(scope.count, u32::max);
    let mut lineages: Vec<_> = (0..count).map(|number| Lineage { number, ..Lineage::default() }).collect();
    candidates(subject, scope).for_each(|alloc| lineages[alloc.index as usize].add(alloc));
    lineages
}

/// Every copy of a system job that exists or should, by node.
fn by_node<'a>(subject: &Subject<'a>, cluster: &Cluster, scope: Scope<'a>, open: &NodeSet) -> Vec<Lineage<'a>> {
    let at = |node| Lineage { node, ..Lineage::default() };
    let mut lineages: BTreeMap<_, _> = open.ones().map(|slot| (cluster.row(slot).id, at(Some(slot)))).collect();
    for alloc in candidates(subject, scope) {
        lineages.entry(alloc.node).or_insert_with(|| at(cluster.slot(alloc.node))).add(alloc);
    }
    lineages.into_values().collect()
}
