//! Where one group may go and would like to go, given where its job's copies are so far.

use std::sync::Arc;
use std::time::Duration;

use drover_model::alloc::{Alloc, StopCause};
use drover_model::{JobKey, Timestamp};

use super::Draft;
use super::preferences::Preferences;
use super::storage::Storage;
use crate::cluster::{Cluster, NodeSet, Rank, Slot};
use crate::demand::Demand;
use crate::rules::{Limit, Test};
use crate::survey::{Fate, Subject, Survey, open_nodes};
use crate::tally::Tally;

/// How long a group keeps off a node that would not start it, unless the node or the job changes.
const REFUSAL_MEMORY: Duration = Duration::from_secs(300);

pub(crate) struct Site {
    pub(super) group: Arc<str>,
    pub(crate) demand: Demand,
    /// The nodes that it may use, but for `limits` and `kept`.
    pub(crate) open: NodeSet,
    /// The jobs whose `away_from` names this one, with their nodes.
    pub(crate) shunned: Vec<(JobKey, NodeSet)>,
    pub(crate) unwilling: NodeSet,
    /// When the first of `unwilling` may be tried again.
    pub(crate) forgiven_at: Option<Timestamp>,
    /// The node that is kept for a job that has waited longer.
    pub(crate) kept: Option<(JobKey, Slot)>,
    /// Each with its position among the rules.
    pub(crate) limits: Vec<(usize, Limit, Tally)>,
    pub(crate) preferences: Preferences,
    pub(crate) storage: Storage,
    pub(super) is_unit: bool,
    per_node: Tally,
    /// The nodes with a copy of this group.
    pub(super) occupied: NodeSet,
}

impl Site {
    pub(crate) fn new(subject: &Subject, survey: &Survey, draft: &Draft) -> Self {
        let cluster = &*draft.cluster;
        let shunned = shunned(subject, cluster);
        let (unwilling, forgiven_at) = unwilling(subject, survey, cluster);
        let mut open = open_nodes(cluster, &survey.rules);
        shunned.iter().map(|(_, nodes)| nodes).chain([&unwilling]).for_each(|nodes| open.difference_with(nodes));
        let limits = survey.rules.iter().enumerate().filter_map(|(position, (rule, _))| match &rule.test {
            Test::Limit(limit) => Some((position, limit.clone(), Tally::new(cluster, limit.per.as_ref()))),
            _ => None,
        });
        let mut site = Self {
            group: survey.group.name.as_str().into(),
            demand: Demand::of(survey.group),
            kept: cluster.kept_from(&Rank::of(subject.key, subject.record)).map(|(job, slot)| (job.clone(), slot)),
            limits: limits.collect(),
            preferences: Preferences::of(&survey.scope.version.job, survey.group, cluster, &open),
            storage: Storage::of(subject, survey),
            is_unit: subject.record.job().unit.is_some(),
            per_node: Tally::new(cluster, None),
            occupied: NodeSet::with_capacity(open.len()),
            open,
            shunned,
            unwilling,
            forgiven_at,
        };
        site.count_copies(subject, draft);
        site
    }

    fn count_copies(&mut self, subject: &Subject, draft: &Draft) {
        let whole_job = self.limits.iter().any(|(_, limit, _)| limit.whole_job);
        let own = self.group.clone();
        let replaced = draft.placements().filter_map(|(new, _)| subject.state.alloc(new.previous?));
        let leaving = replaced.filter(|alloc| alloc.is_live()).map(|alloc| (&**alloc, -1));
        for (alloc, copies) in subject.settled().map(|alloc| (alloc, 1)).chain(leaving) {
            if whole_job || alloc.group == own {
                self.count_alloc(draft.cluster, alloc, copies);
            }
        }
        for (placement, slot) in draft.placements() {
            self.count(placement.group == own, slot, 1);
        }
    }

    pub(crate) fn count_alloc(&mut self, cluster: &Cluster, alloc: &Alloc, copies: i32) {
        if let Some(slot) = cluster.slot(alloc.node) {
            self.count(alloc.group == self.group, slot, copies);
        }
    }

    /// Takes note of copies that come to or leave a node. `own`: whether they are this group's.
    pub(super) fn count(&mut self, own: bool, slot: Slot, copies: i32) {
        for (_, _, tally) in self.limits.iter_mut().filter(|(_, limit, _)| own || limit.whole_job) {
            tally.add(slot, copies);
        }
        if own {
            self.preferences.add(slot, copies);
            self.per_node.add(slot, copies);
            self.occupied.set(slot, self.per_node.count(slot) > 0);
        }
    }

    pub(super) fn copies_on(&self, slot: Slot) -> u32 {
        self.per_node.count(slot)
    }

    pub(crate) fn within_limits(&self, slot: Slot) -> bool {
        self.limits.iter().all(|(_, limit, tally)| tally.is_below(limit, slot))
    }

    /// Whether a copy placed on one node leaves every other node as good a choice as it was.
    pub(super) fn is_indifferent(&self) -> bool {
        self.preferences.is_empty() && self.limits.iter().all(|(_, limit, _)| limit.per.is_none())
    }

    /// The node that a copy must stay off for another job's sake. It may keep the node that it has at `home`.
    pub(crate) fn kept_from(&self, home: Option<Slot>) -> Option<Slot> {
        self.kept.as_ref().map(|&(_, slot)| slot).filter(|&slot| Some(slot) != home)
    }

    pub(crate) fn candidates(&self, home: Option<Slot>) -> NodeSet {
        let mut nodes = self.open.clone();
        self.kept_from(home).into_iter().for_each(|slot| nodes.remove(slot));
        nodes
    }
}

fn shunned(subject: &Subject, cluster: &Cluster) -> Vec<(JobKey, NodeSet)> {
    let relation = &cluster.peers.away_from;
    let nodes_of = |other: &JobKey| {
        let groups = &subject.state.job(other)?.job().groups;
        let links = relation.links_of(other).iter().filter(|link| link.peer.matches(&subject.key.id));
        let shunning: Vec<_> = links.map(|link| groups[link.group].name.as_str()).collect();
        let allocs =
            subject.state.allocs_of_job(other).filter(|alloc| !alloc.has_ended() && shunning.contains(&&*alloc.group));
        Some((other.clone(), cluster.set_of(allocs.map(|alloc| alloc.node))))
    };
    relation.naming(subject.key).into_iter().filter_map(nodes_of).collect()
}

/// The nodes that have not started the current version, and when the first of them is forgiven.
fn unwilling(subject: &Subject, survey: &Survey, cluster: &Cluster) -> (NodeSet, Option<Timestamp>) {
    let forgiven_at = |alloc: &Alloc| alloc.modified.at + REFUSAL_MEMORY;
    let refused = subject.allocs_of(survey.group).iter().copied().filter(|alloc| {
        alloc.stop == Some(StopCause::Refused)
            && alloc.revision == survey.scope.version.revision()
            && forgiven_at(alloc) > subject.now
            && subject.state.node(alloc.node).is_some_and(|node| node.modified.index < alloc.created.index)
    });
    let stuck = survey.copies.iter().filter(|copy| copy.fate == Fate::Stuck).filter_map(|copy| copy.head);
    (cluster.set_of(refused.clone().chain(stuck).map(|alloc| alloc.node)), refused.map(forgiven_at).min())
}
