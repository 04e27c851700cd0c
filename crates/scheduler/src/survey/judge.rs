//! The fate of one copy.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use drover_model::alloc::{Alloc, StopCause};
use drover_model::deployment::AllocHealth;
use drover_model::job::{Change, Group, JobKind, Reschedule, change};
use drover_model::progress::StartBlocker;
use drover_model::reason::MoveBlocker;
use drover_model::version::Revision;
use drover_model::{AllocId, Format, Timestamp};

use super::edits::risks_services;
use super::health::healthy_at;
use super::retry::{forced, retry};
use super::{Chore, Fate, Lineage, Scope, Subject};
use crate::cluster::{Cluster, NodeSet, Slot};
use crate::recall::Recall;
use crate::rules::{Rule, Test, rules_of};
use crate::tally::Tally;

/// How long a node may hold a copy for a reason that can pass, before another node is tried.
const HOLD_PATIENCE: Duration = Duration::from_secs(10);
/// How often in a row dynamic ports are drawn again with no wait.
const QUICK_DRAWS_MAX: usize = 3;

pub(super) struct Judge<'a, 'j> {
    pub(super) subject: &'j Subject<'a>,
    pub(super) cluster: &'j Cluster,
    pub(super) group: &'a Group,
    pub(super) kind: JobKind,
    /// The version that its copies are held against.
    revision: Revision,
    rules: &'j [(Rule, NodeSet)],
    /// The allocations that are over a limit, each with the position of that rule.
    surplus: BTreeSet<(AllocId, usize)>,
    edits: BTreeMap<Revision, Edit>,
    pub(super) chores: Vec<Chore>,
    pub(super) recall: Recall,
}

/// How the current version differs from an earlier one.
struct Edit {
    replaces: bool,
    risks_services: bool,
    /// The servers would count on a node that is out of touch to stop the group sooner than they did.
    stops_sooner: bool,
    /// The job was submitted again as it was.
    is_retry: bool,
    /// The positions of the rules that the earlier one did not have.
    new_rules: Vec<usize>,
}

impl<'a, 'j> Judge<'a, 'j> {
    pub(super) fn new(
        subject: &'j Subject<'a>,
        cluster: &'j Cluster,
        scope: Scope<'a>,
        rules: &'j [(Rule, NodeSet)],
    ) -> Self {
        let (group, current) = (scope.group(), scope.version.revision());
        // What a held rollout has not reached stays in whichever version it runs.
        let live = subject.allocs_of(group).iter().filter(|alloc| alloc.is_live() && !scope.is_established());
        let earlier: BTreeSet<_> = live.map(|alloc| alloc.revision).filter(|&revision| revision != current).collect();
        Self {
            subject,
            cluster,
            group,
            kind: subject.record.job().kind,
            revision: current,
            rules,
            surplus: surplus(subject, cluster, group, rules),
            edits: earlier
                .into_iter()
                .map(|revision| (revision, Edit::since(subject, revision, group, rules)))
                .collect(),
            chores: Vec::new(),
            recall: Recall::default(),
        }
    }

    pub(super) fn finish(self) -> (Vec<Chore>, Recall) {
        (self.chores, self.recall)
    }

    /// Stops a copy that the group no longer has.
    pub(super) fn dismiss(&mut self, lineage: &Lineage) {
        for alloc in lineage.head.iter().chain(&lineage.elders).filter(|alloc| alloc.is_live()) {
            self.stop(alloc, StopCause::NotNeeded);
        }
    }

    pub(super) fn copy(&mut self, lineage: &Lineage) -> Fate {
        let Some(head) = lineage.head else {
            self.dismiss(lineage);
            return Fate::Vacant;
        };
        // One at a time, since each may change which allocation is the head.
        if lineage.elders.iter().any(|elder| self.settle(elder, head)) {
            return Fate::Kept;
        }
        if !head.is_live() {
            return self.ended(head);
        }
        match self.cluster.slot(head.node).filter(|&slot| self.cluster.up.contains(slot)) {
            None => self.out_of_touch(head),
            Some(_) if head.disconnected => self.chore(Chore::Reconnect(head.id)),
            Some(slot) => self.live(head, slot),
        }
    }

    pub(super) fn chore(&mut self, chore: Chore) -> Fate {
        self.chores.push(chore);
        Fate::Kept
    }

    pub(super) fn stop(&mut self, alloc: &Alloc, cause: StopCause) -> Fate {
        self.chore(Chore::Stop(alloc.id, cause))
    }

    /// Whether `moment` has come. If not, the job is looked at again then.
    pub(super) fn has_come(&mut self, moment: Timestamp) -> bool {
        if moment > self.subject.now {
            self.recall.by(moment);
        }
        moment <= self.subject.now
    }

    fn ended(&mut self, alloc: &Alloc) -> Fate {
        let (record, is_batch) = (self.subject.record, self.kind.is_batch());
        // Any edit gives a failed service another chance. Only a change to what it runs does so for batch work.
        let counts = if is_batch { record.is_alike(alloc) } else { alloc.revision == self.revision };
        match alloc.stop {
            _ if counts && is_batch && alloc.has_succeeded() => Fate::Succeeded,
            Some(cause) if counts && alloc.has_ended() && self.may_not_run_again(alloc, cause) => Fate::GivenUp,
            Some(StopCause::NodeLost) => self.lost(alloc, counts),
            Some(StopCause::Preempted { .. } | StopCause::Drained) if counts && is_batch && !alloc.has_ended() => {
                self.recall.on_report = true;
                Fate::Deferred(None)
            }
            None if counts => self.failed(alloc),
            _ => Fate::Vacant,
        }
    }

    /// Batch work that was interrupted runs again, unless its `reschedule` is off and it may have begun.
    fn may_not_run_again(&self, alloc: &Alloc, cause: StopCause) -> bool {
        let may_have_begun = match cause {
            StopCause::NodeLost => !alloc.awaits_previous,
            StopCause::Preempted { .. } | StopCause::Drained => alloc.has_started(),
            _ => false,
        };
        may_have_begun
            && self.kind == JobKind::Batch
            && !self.group.reschedule.is_enabled()
            && self.subject.state.format() >= Format::Two
    }

    fn failed(&mut self, alloc: &Alloc) -> Fate {
        let order = self.subject.record.forced.filter(|order| alloc.modified.index < order.index);
        let retry = match self.kind {
            _ if alloc.progress.timed_out => None,
            JobKind::Service | JobKind::Batch => retry(alloc, &self.group.reschedule),
            // It has no `reschedule`, but belongs on its node for as long as that matches.
            JobKind::System => retry(alloc, &Reschedule::default_for(JobKind::Service)),
            JobKind::Sysbatch => None,
        };
        let may_be_forced = self.kind == JobKind::System || self.group.reschedule.is_enabled();
        let retry = order.filter(|_| may_be_forced).map(|order| forced(alloc, order.at)).or(retry);
        let Some(retry) = retry else { return Fate::GivenUp };
        self.has_come(retry.at);
        Fate::Failed(retry)
    }

    fn live(&mut self, alloc: &Alloc, slot: Slot) -> Fate {
        let fails = |rule: &usize| self.breaks(alloc, slot, *rule);
        let mut failing = (0..self.rules.len()).filter(fails).peekable();
        let fails_any = failing.peek().is_some();
        let drifted = failing.find(|&rule| self.rules[rule].0.test.displaces_from(self.cluster.row(slot).profile()));

        if let Some(edit) = self.edits.get(&alloc.revision) {
            // A node that is cut off would not hear of the new time, and would keep a volume's one writer past it.
            let is_sole_writer = || self.subject.state.fence(alloc).is_some_and(|fence| fence.volume.is_some());
            let replaces = edit.replaces || edit.stops_sooner && is_sole_writer();
            let excluded_by = edit.new_rules.iter().copied().find(fails).or(drifted.filter(|_| replaces));
            return match excluded_by {
                Some(rule) if self.kind.is_system() => Fate::Misplaced { rule, stays: None },
                None if edit.is_retry && self.has_failed_trial(alloc) => Fate::Outdated,
                None if !replaces && edit.risks_services => Fate::AwaitsEdit,
                None if !replaces => self.chore(Chore::Update(alloc.id)),
                _ => Fate::Outdated,
            };
        }
        let hold = alloc.progress.hold.as_deref();
        let unstarted = (hold.is_some() || alloc.awaits_previous || alloc.is_parked()) && !alloc.has_started();
        match (hold, drifted) {
            (Some(StartBlocker::Mismatch { .. }), _) if fails_any => self.stop(alloc, StopCause::NoLongerMatches),
            (_, Some(rule)) if unstarted || self.is_units_own(rule) => self.stop(alloc, StopCause::NoLongerMatches),
            _ if alloc.is_resumable() => Fate::Resumable,
            (_, Some(rule)) => Fate::Misplaced { rule, stays: self.reason_to_stay() },
            (Some(hold), None) => self.held(alloc, hold),
            (None, None) => Fate::Kept,
        }
    }

    /// Whether a deployment found it unhealthy, and it has not mended since.
    fn has_failed_trial(&self, alloc: &Alloc) -> bool {
        alloc.health() == Some(AllocHealth::Unhealthy)
            && healthy_at(alloc, self.group, self.group.update.health_check, Duration::ZERO).is_none()
    }

    /// A unit stops at once where a rule in its own file is broken. For another's `Replaces`, it moves if it can.
    fn is_units_own(&self, position: usize) -> bool {
        self.subject.record.job().unit.is_some() && position < rules_of(&self.subject.record.current, 0).len()
    }

    /// Whether `alloc`, which is at `slot`, is against the rule at `position`.
    fn breaks(&self, alloc: &Alloc, slot: Slot, position: usize) -> bool {
        let (rule, nodes) = &self.rules[position];
        match &rule.test {
            Test::Limit(_) => self.surplus.contains(&(alloc.id, position)),
            _ if nodes.contains(slot) => false,
            // A rival that is stopping keeps new copies away, but is no reason for one to leave.
            Test::AwayFrom(peer) => self.subject.state.allocs_on_node(alloc.node).any(|other| {
                other.is_live()
                    && other.job != alloc.job
                    && other.job.namespace == alloc.job.namespace
                    && peer.matches(&other.job.id)
            }),
            Test::Filter(_) | Test::Beside(_) => true,
        }
    }

    /// What keeps the group's copies on nodes that have stopped matching. Only an edit overrides it.
    fn reason_to_stay(&self) -> Option<MoveBlocker> {
        let Group { ephemeral_disk, volumes, tasks, .. } = self.group;
        let mounts = |setting: &str| tasks.iter().any(|task| task.config.contains_key(setting));
        let has_data =
            ephemeral_disk.is_kept() || !volumes.is_empty() || ["volumes", "mount", "mounts"].into_iter().any(mounts);
        if self.kind.is_batch() { Some(MoveBlocker::Finishing) } else { has_data.then_some(MoveBlocker::HasData) }
    }

    fn held(&mut self, alloc: &Alloc, hold: &StartBlocker) -> Fate {
        let patience_ends = alloc.modified.at + HOLD_PATIENCE;
        match hold {
            StartBlocker::PortTaken { dynamic: true, .. } => {
                let earlier =
                    std::iter::successors(Some(alloc), |alloc| Some(self.subject.state.alloc(alloc.previous?)?));
                let draws =
                    earlier.skip(1).take(QUICK_DRAWS_MAX).take_while(|it| it.stop == Some(StopCause::PortTaken));
                let due = draws.count() < QUICK_DRAWS_MAX || self.has_come(patience_ends);
                if due { self.stop(alloc, StopCause::PortTaken) } else { Fate::Kept }
            }
            StartBlocker::PortTaken { .. } if !self.kind.is_system() && self.has_come(patience_ends) => Fate::Stuck,
            // The servers find no fault, so the node's news has not arrived, or the two disagree.
            StartBlocker::Mismatch { .. } if self.has_come(patience_ends) => self.stop(alloc, StopCause::Refused),
            _ => Fate::Kept,
        }
    }
}

impl Edit {
    fn since(subject: &Subject, revision: Revision, group: &Group, rules: &[(Rule, NodeSet)]) -> Self {
        let earlier = subject.state.version(revision);
        let position = earlier.and_then(|earlier| earlier.job.groups.iter().position(|old| old.name == group.name));
        let Some((earlier, position)) = earlier.zip(position) else {
            return Self {
                replaces: true,
                risks_services: false,
                stops_sooner: false,
                is_retry: false,
                new_rules: vec![],
            };
        };
        let old_rules = rules_of(earlier, position);
        let stop_time = |group: &Group| {
            group.disconnect.stop_on_client_after.map_or(Duration::MAX, |it| it.saturating_add(group.time_to_stop()))
        };
        Self {
            replaces: subject.record.redeployed > Some(revision)
                || change(&earlier.job, subject.record.job(), &group.name) == Change::Replace,
            is_retry: earlier.job == *subject.record.job(),
            risks_services: risks_services(&earlier.job.groups[position], group),
            stops_sooner: stop_time(group) < stop_time(&earlier.job.groups[position]),
            new_rules: (0..rules.len())
                .filter(|&new| !old_rules.iter().any(|old| old.test == rules[new].0.test))
                .collect(),
        }
    }
}

/// The allocations over each limit. The oldest keep their places.
fn surplus(
    subject: &Subject,
    cluster: &Cluster,
    group: &Group,
    rules: &[(Rule, NodeSet)],
) -> BTreeSet<(AllocId, usize)> {
    let mut surplus = BTreeSet::new();
    for (position, (rule, _)) in rules.iter().enumerate() {
        let Test::Limit(limit) = &rule.test else { continue };
        let mut allocs: Vec<_> =
            subject.settled().filter(|alloc| limit.whole_job || *alloc.group == group.name).collect();
        allocs.sort_by_key(|alloc| (alloc.created.index, &alloc.group, alloc.index, alloc.id));
        let mut tally = Tally::new(cluster, limit.per.as_ref());
        for (alloc, slot) in allocs.into_iter().filter_map(|alloc| Some((alloc, cluster.slot(alloc.node)?))) {
            if !tally.is_below(limit, slot) {
                surplus.insert((alloc.id, position));
            }
            tally.add(slot, 1);
        }
    }
    surplus
}
