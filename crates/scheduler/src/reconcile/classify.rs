//! Decides the [`Disposition`] of one index.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use drover_model::alloc::progress::StartBlocker;
use drover_model::alloc::{Alloc, StopCause};
use drover_model::deployment::AllocHealth;
use drover_model::job::{Change, Group, JobKind, Reschedule, change};
use drover_model::reason::MoveBlocker;
use drover_model::version::Revision;
use drover_model::{AllocId, Timestamp};

use super::health::healthy_at;
use super::in_place::risks_services;
use super::reschedule::{forced, retry};
use super::{AllocAction, AllocChain, Disposition, GroupScope, JobContext};
use crate::cluster::{AllocCounter, Cluster, NodeSet, Slot};
use crate::queue::RequeuePolicy;
use crate::rules::{Rule, RuleTest, rules_of};

/// How long a temporary start blocker may last before another node is tried.
const START_BLOCKED_TIMEOUT: Duration = Duration::from_secs(10);
/// How many times in a row new dynamic ports are picked without waiting.
const QUICK_DRAWS_MAX: usize = 3;

/// Classifies each index of one group, and collects the actions that need no placement.
pub(super) struct Classifier<'a, 'j> {
    pub(super) ctx: &'j JobContext<'a>,
    pub(super) cluster: &'j Cluster,
    pub(super) group: &'a Group,
    pub(super) kind: JobKind,
    /// The version that the allocations should be running.
    revision: Revision,
    rules: &'j [(Rule, NodeSet)],
    /// The allocations that exceed a `distinct_*` limit, each with the position of that rule.
    over_limit: BTreeSet<(AllocId, usize)>,
    diffs: BTreeMap<Revision, VersionDiff>,
    pub(super) actions: Vec<AllocAction>,
    pub(super) requeue: RequeuePolicy,
}

/// How the current version differs from an earlier one.
struct VersionDiff {
    replaces: bool,
    risks_services: bool,
    /// Whether the new version shortens the time in which a disconnected node is trusted to stop the group.
    stops_sooner: bool,
    /// Whether the job was submitted again unchanged.
    is_retry: bool,
    /// The positions of the rules that the earlier version did not have.
    new_rules: Vec<usize>,
}

impl<'a, 'j> Classifier<'a, 'j> {
    pub(super) fn new(
        ctx: &'j JobContext<'a>,
        cluster: &'j Cluster,
        scope: GroupScope<'a>,
        rules: &'j [(Rule, NodeSet)],
    ) -> Self {
        let group = scope.group();
        let current = scope.version.revision();
        // Allocations that a held rollout has not reached stay on whichever version they run.
        let live = ctx.allocs_of(group).iter().filter(|alloc| alloc.is_live() && !scope.is_established());
        let earlier: BTreeSet<_> = live.map(|alloc| alloc.revision).filter(|&revision| revision != current).collect();
        Self {
            ctx,
            cluster,
            group,
            kind: ctx.record.job().kind,
            revision: current,
            rules,
            over_limit: over_limit(ctx, cluster, group, rules),
            diffs: earlier
                .into_iter()
                .map(|revision| (revision, VersionDiff::since(ctx, revision, group, rules)))
                .collect(),
            actions: Vec::new(),
            requeue: RequeuePolicy::default(),
        }
    }

    pub(super) fn finish(self) -> (Vec<AllocAction>, RequeuePolicy) {
        (self.actions, self.requeue)
    }

    /// Stops the allocations of an index that the group no longer has.
    pub(super) fn stop_all(&mut self, chain: &AllocChain) {
        for alloc in chain.latest.iter().chain(&chain.predecessors).filter(|alloc| alloc.is_live()) {
            self.stop(alloc, StopCause::NotNeeded);
        }
    }

    pub(super) fn classify(&mut self, chain: &AllocChain) -> Disposition {
        let Some(latest) = chain.latest else {
            self.stop_all(chain);
            return Disposition::Missing;
        };
        // Resolve one predecessor per pass, since each decision may change which allocation is the latest.
        if chain.predecessors.iter().any(|predecessor| self.resolve_duplicate(predecessor, latest)) {
            return Disposition::Keep;
        }
        if !latest.is_live() {
            return self.ended(latest);
        }
        match self.cluster.slot(latest.node).filter(|&slot| self.cluster.up.contains(slot)) {
            None => self.disconnected_node(latest),
            Some(_) if latest.disconnected => self.action(AllocAction::Reconnect(latest.id)),
            Some(slot) => self.live(latest, slot),
        }
    }

    pub(super) fn action(&mut self, action: AllocAction) -> Disposition {
        self.actions.push(action);
        Disposition::Keep
    }

    pub(super) fn stop(&mut self, alloc: &Alloc, cause: StopCause) -> Disposition {
        self.action(AllocAction::Stop(alloc.id, cause))
    }

    /// Whether `moment` has passed. If not, the job is requeued for then.
    pub(super) fn has_come(&mut self, moment: Timestamp) -> bool {
        if moment > self.ctx.now {
            self.requeue.no_later_than(moment);
        }
        moment <= self.ctx.now
    }

    fn ended(&mut self, alloc: &Alloc) -> Disposition {
        let record = self.ctx.record;
        let is_batch = self.kind.is_batch();
        // Any new version gives a failed service another chance. Batch work needs a change to what it runs.
        let counts = if is_batch { record.is_alike(alloc) } else { alloc.revision == self.revision };
        match alloc.stop {
            _ if counts && is_batch && alloc.has_succeeded() => Disposition::Succeeded,
            Some(cause) if counts && alloc.has_ended() && self.may_not_run_again(alloc, cause) => Disposition::GivenUp,
            Some(StopCause::NodeLost) => self.lost(alloc, counts),
            Some(StopCause::Preempted { .. } | StopCause::Drained) if counts && is_batch && !alloc.has_ended() => {
                self.requeue.on_report = true;
                Disposition::Deferred(None)
            }
            None if counts => self.failed(alloc),
            _ => Disposition::Missing,
        }
    }

    /// Whether interrupted batch work must not be repeated: its `reschedule` is off, and it may have started.
    fn may_not_run_again(&self, alloc: &Alloc, cause: StopCause) -> bool {
        let may_have_begun = match cause {
            StopCause::NodeLost => !alloc.awaits_previous,
            StopCause::Preempted { .. } | StopCause::Drained => alloc.has_started(),
            _ => false,
        };
        may_have_begun && self.kind == JobKind::Batch && !self.group.reschedule.is_enabled()
    }

    fn failed(&mut self, alloc: &Alloc) -> Disposition {
        let forced_by = self.ctx.record.forced.filter(|forced_by| alloc.modified.index < forced_by.index);
        let retry = match self.kind {
            _ if alloc.progress.timed_out => None,
            JobKind::Service | JobKind::Batch => retry(alloc, &self.group.reschedule),
            // A system job has no `reschedule` block, but belongs on its node for as long as the node matches.
            JobKind::System => retry(alloc, &Reschedule::default_for(JobKind::Service)),
            JobKind::Sysbatch => None,
        };
        let may_be_forced = self.kind == JobKind::System || self.group.reschedule.is_enabled();
        let retry = forced_by.filter(|_| may_be_forced).map(|forced_by| forced(alloc, forced_by.at)).or(retry);
        let Some(retry) = retry else { return Disposition::GivenUp };
        self.has_come(retry.at);
        Disposition::Failed(retry)
    }

    fn live(&mut self, alloc: &Alloc, slot: Slot) -> Disposition {
        let fails = |rule: &usize| self.breaks(alloc, slot, *rule);
        let mut failing = (0..self.rules.len()).filter(fails).peekable();
        let fails_any = failing.peek().is_some();
        let drifted = failing.find(|&rule| self.rules[rule].0.test.displaces_from(self.cluster.row(slot).profile()));

        if let Some(diff) = self.diffs.get(&alloc.revision) {
            // A disconnected node would not learn of the shorter time, and would keep a volume's only writer running
            // past it.
            let is_sole_writer = || self.ctx.state.fence(alloc).is_some_and(|fence| fence.volume.is_some());
            let could_outlive_fence = diff.stops_sooner && is_sole_writer();
            let replaces = diff.replaces || could_outlive_fence;
            let excluded_by = diff.new_rules.iter().copied().find(fails).or(drifted.filter(|_| replaces));
            return match excluded_by {
                Some(rule) if self.kind.is_system() => Disposition::Misplaced { rule, stays: None },
                None if diff.is_retry && self.is_still_unhealthy(alloc) => Disposition::Outdated,
                None if !replaces && diff.risks_services => Disposition::AwaitsInPlaceUpdate,
                None if !replaces => self.action(AllocAction::Update(alloc.id)),
                _ => Disposition::Outdated,
            };
        }
        let blocker = alloc.progress.blocker.as_deref();
        let unstarted = (blocker.is_some() || alloc.awaits_previous || alloc.is_parked()) && !alloc.has_started();
        match (blocker, drifted) {
            (Some(StartBlocker::Mismatch { .. }), _) if fails_any => self.stop(alloc, StopCause::NoLongerMatches),
            (_, Some(rule)) if unstarted || self.is_units_own(rule) => self.stop(alloc, StopCause::NoLongerMatches),
            _ if alloc.is_resumable() => Disposition::Resumable,
            (_, Some(rule)) => Disposition::Misplaced { rule, stays: self.reason_to_stay() },
            (Some(blocker), None) => self.start_blocked(alloc, blocker),
            (None, None) => Disposition::Keep,
        }
    }

    /// Whether a deployment marked the allocation unhealthy, and it has not recovered since.
    fn is_still_unhealthy(&self, alloc: &Alloc) -> bool {
        alloc.health() == Some(AllocHealth::Unhealthy)
            && healthy_at(alloc, self.group, self.group.update.health_check, Duration::ZERO).is_none()
    }

    /// Whether the rule is from the unit's own file, in which case breaking it stops the unit at once. For another
    /// unit's `Replaces`, the unit moves only if it can.
    fn is_units_own(&self, position: usize) -> bool {
        self.ctx.record.job().unit.is_some() && position < rules_of(&self.ctx.record.current, 0).len()
    }

    /// Whether `alloc`, which is at `slot`, breaks the rule at `position`.
    fn breaks(&self, alloc: &Alloc, slot: Slot, position: usize) -> bool {
        let (rule, nodes) = &self.rules[position];
        match &rule.test {
            RuleTest::DistinctLimit(_) => self.over_limit.contains(&(alloc.id, position)),
            _ if nodes.contains(slot) => false,
            // A stopping allocation of the other job keeps new allocations away, but does not evict existing ones.
            RuleTest::AwayFrom(peer) => self.ctx.state.allocs_on_node(alloc.node).any(|other| {
                other.is_live()
                    && other.job != alloc.job
                    && other.job.namespace == alloc.job.namespace
                    && peer.matches(&other.job.id)
            }),
            RuleTest::Filter(_) | RuleTest::Beside(_) => true,
        }
    }

    /// Why the group's allocations stay on nodes that no longer match, if they do. Only a new version overrides this.
    fn reason_to_stay(&self) -> Option<MoveBlocker> {
        let Group { ephemeral_disk, volumes, tasks, .. } = self.group;
        let mounts = |setting: &str| tasks.iter().any(|task| task.config.contains_key(setting));
        let has_data =
            ephemeral_disk.is_kept() || !volumes.is_empty() || ["volumes", "mount", "mounts"].into_iter().any(mounts);
        if self.kind.is_batch() { Some(MoveBlocker::Finishing) } else { has_data.then_some(MoveBlocker::HasData) }
    }

    fn start_blocked(&mut self, alloc: &Alloc, blocker: &StartBlocker) -> Disposition {
        let timeout_at = alloc.modified.at + START_BLOCKED_TIMEOUT;
        match blocker {
            StartBlocker::PortTaken { dynamic: true, .. } => {
                let earlier = std::iter::successors(Some(alloc), |alloc| Some(self.ctx.state.alloc(alloc.previous?)?));
                let draws = earlier
                    .skip(1)
                    .take(QUICK_DRAWS_MAX)
                    .take_while(|previous| previous.stop == Some(StopCause::PortTaken));
                let due = draws.count() < QUICK_DRAWS_MAX || self.has_come(timeout_at);
                if due { self.stop(alloc, StopCause::PortTaken) } else { Disposition::Keep }
            }
            StartBlocker::PortTaken { .. } if !self.kind.is_system() && self.has_come(timeout_at) => {
                Disposition::PortBlocked
            }
            // The servers see no broken rule: either the node's new description has not arrived, or the two disagree.
            StartBlocker::Mismatch { .. } if self.has_come(timeout_at) => self.stop(alloc, StopCause::Refused),
            _ => Disposition::Keep,
        }
    }
}

impl VersionDiff {
    fn since(ctx: &JobContext, revision: Revision, group: &Group, rules: &[(Rule, NodeSet)]) -> Self {
        let earlier = ctx.state.version(revision);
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
            group
                .disconnect
                .stop_on_client_after
                .map_or(Duration::MAX, |after| after.saturating_add(group.time_to_stop()))
        };
        Self {
            replaces: ctx.record.redeployed > Some(revision)
                || change(&earlier.job, ctx.record.job(), &group.name) == Change::Replace,
            is_retry: earlier.job == *ctx.record.job(),
            risks_services: risks_services(&earlier.job.groups[position], group),
            stops_sooner: stop_time(group) < stop_time(&earlier.job.groups[position]),
            new_rules: (0..rules.len())
                .filter(|&new| !old_rules.iter().any(|old| old.test == rules[new].0.test))
                .collect(),
        }
    }
}

/// The allocations that exceed each `distinct_*` limit. The oldest are within it.
fn over_limit(
    ctx: &JobContext,
    cluster: &Cluster,
    group: &Group,
    rules: &[(Rule, NodeSet)],
) -> BTreeSet<(AllocId, usize)> {
    let mut over_limit = BTreeSet::new();
    for (position, (rule, _)) in rules.iter().enumerate() {
        let RuleTest::DistinctLimit(limit) = &rule.test else { continue };
        let mut allocs: Vec<_> = ctx.settled().filter(|alloc| limit.whole_job || *alloc.group == group.name).collect();
        allocs.sort_by_key(|alloc| (alloc.created.index, &alloc.group, alloc.index, alloc.id));
        let mut counter = AllocCounter::new(cluster, limit.per.as_ref());
        for (alloc, slot) in allocs.into_iter().filter_map(|alloc| Some((alloc, cluster.slot(alloc.node)?))) {
            if !counter.is_below(limit, slot) {
                over_limit.insert((alloc.id, position));
            }
            counter.add(slot, 1);
        }
    }
    over_limit
}
