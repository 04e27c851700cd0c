//! `drover why`: explains a job's state, by running the planning code on a snapshot.

mod drain;

mod condition;

use std::collections::BTreeSet;
use std::sync::Arc;

use drover_model::alloc::service::Registration;
use drover_model::alloc::{Alloc, StopCause};
use drover_model::deployment::{AllocHealth, Deployment, DeploymentPhase, FailureCause, GroupDeployment};
use drover_model::job::{Group, JobKind};
use drover_model::node::NodeInfo;
use drover_model::prefetch::PrefetchWhy;
use drover_model::reason::{
    AllocCondition, AllocWhy, DataNote, Displaced, GroupWhy, MoveBlocker, Obstacle, ReplacementBlocker, Requirement,
    SchedulerFault, Unplaced, Why,
};
use drover_model::{DEFAULT_POOL, JobKey, NodeId, Timestamp};
use drover_state::{Command, State};

pub use self::condition::reported;
use self::condition::{alloc_condition, stale_templates};
use self::drain::DrainBlockers;
pub(crate) use self::drain::drain_waits;
use crate::claims::{self, node_ref};
use crate::cluster::{Cluster, NodeSet, SnapshotIndex};
use crate::ids::SeededIds;
use crate::launcher;
use crate::place::{CandidateNodes, Pace, PlanBuilder, Purpose, place_group};
use crate::queue::{Quarantine, RequeuePolicy};
use crate::reconcile::health::is_registering;
use crate::reconcile::{AllocAction, DesiredAlloc, Disposition, JobContext, Partition, Reconciler};
use crate::rules::Rule;
use crate::unplaced::{FailedPlacements, FeasibilityReport, broken};

/// How many unhealthy allocations are listed for a group, and how many healthy ones.
const UNHEALTHY_LISTED_MAX: usize = 20;
const HEALTHY_LISTED_MAX: usize = 5;
/// How many failing allocations a failed deployment records.
const FAILING_ALLOCS_MAX: usize = 3;
/// How many reasons for unhealthy services are listed for one allocation, and how many stale templates.
const UNHEALTHY_REASONS_MAX: usize = 5;
/// How many notes about data are listed for one group.
const DATA_NOTES_MAX: usize = 10;

pub(crate) fn why(
    index: &mut SnapshotIndex,
    quarantine: &Quarantine,
    state: &State,
    job: &JobKey,
    node: Option<NodeId>,
    now: Timestamp,
) -> Why {
    let fault = set_aside(quarantine, job, now);
    let blocked_by = |obstacle| Why {
        job: job.clone(),
        fault,
        obstacle: Some(obstacle),
        violation: None,
        groups: Vec::new(),
        rollout: None,
    };
    let Some(ctx) = JobContext::new(state, job, now) else {
        return blocked_by(Obstacle::NoSuchJob);
    };
    if ctx.record.job().unit.is_some() && ctx.groups().iter().all(|group| group.count == 0) {
        return blocked_by(Obstacle::Inactive);
    }
    if ctx.record.current.stopped {
        return blocked_by(Obstacle::Stopped);
    }
    if let Some(obstacle) = launcher::obstacle(state, ctx.record, |job| why(index, quarantine, state, job, None, now)) {
        return blocked_by(obstacle);
    }
    let mut groups = explain_groups(&ctx, index.of(state), node);
    for group in &mut groups {
        truncate_allocs(group);
    }
    let rollout = state.deployment_for(ctx.record.current.revision()).filter(|deployment| is_worth_showing(deployment));
    Why {
        job: job.clone(),
        fault,
        obstacle: state.scheduler_config().paused.then_some(Obstacle::SchedulerPaused),
        violation: state.violation(ctx.record).map(|rejection| rejection.to_string()),
        groups,
        rollout: rollout.map(|deployment| Box::new(Deployment::clone(deployment))),
    }
}

fn set_aside(quarantine: &Quarantine, job: &JobKey, now: Timestamp) -> Option<SchedulerFault> {
    quarantine.retry_at(job).map(|at| SchedulerFault::SetAside { retry_in: at.since(now) })
}

/// The answer when [`why`] has panicked: the fault, and the counts that are stored with the job.
pub(crate) fn why_after_panic(quarantine: &Quarantine, state: &State, job: &JobKey, now: Timestamp) -> Why {
    let record = state.job(job);
    let from_counts = |group: &Group| {
        let counts = record.and_then(|record| record.counts.get(group.name.as_str())).copied().unwrap_or_default();
        GroupWhy {
            name: group.name.as_str().into(),
            wanted: group.count.max(counts.starting + counts.running),
            placed: counts.starting + counts.running,
            running: counts.running,
            ..GroupWhy::default()
        }
    };
    Why {
        job: job.clone(),
        fault: set_aside(quarantine, job, now).or(Some(SchedulerFault::Unexplained)),
        obstacle: None,
        violation: None,
        groups: record.iter().flat_map(|record| &record.job().groups).map(from_counts).collect(),
        rollout: None,
    }
}

pub(crate) fn displaced(index: &mut SnapshotIndex, state: &State, info: &NodeInfo) -> Vec<Displaced> {
    let Some(now) = state.node(info.id).map(|node| node.modified.at) else { return Vec::new() };
    let jobs: BTreeSet<_> =
        state.allocs_on_node(info.id).filter(|alloc| alloc.is_live()).map(|alloc| &alloc.job).collect();
    let mut misplaced = |state: &State| -> Vec<Displaced> {
        let cluster = index.of(state);
        let mut displaced = Vec::new();
        for ctx in jobs.iter().filter_map(|job| JobContext::new(state, job, now)) {
            let allocs = explain_groups(&ctx, cluster, Some(info.id)).into_iter().flat_map(|group| group.allocs);
            displaced.extend(allocs.filter_map(|AllocWhy { alloc, name, condition, .. }| match condition {
                AllocCondition::Misplaced { broken, stays } => {
                    Some(Displaced { alloc, name, broken, stays, stops_now: false })
                }
                _ => None,
            }));
            displaced.extend(stopped_at_once(&ctx, cluster, info.id));
        }
        displaced
    };
    let already: BTreeSet<_> = misplaced(state).iter().map(|entry| entry.alloc).collect();
    let mut after = state.clone();
    // `NodesUp` is never rejected.
    after.apply(now, &Command::NodesUp(vec![Arc::new(info.clone())])).ok();
    misplaced(&after).into_iter().filter(|entry| !already.contains(&entry.alloc)).collect()
}

/// The allocations on `node` that break a rule and are stopped without waiting for a turn: units, and those that have
/// not started.
fn stopped_at_once(ctx: &JobContext, cluster: &Cluster, node: NodeId) -> Vec<Displaced> {
    let Some(slot) = cluster.slot(node) else { return Vec::new() };
    let row = cluster.row(slot);
    let mut stopped = Vec::new();
    for Reconciler { rules, actions, .. } in ctx.reconcile(cluster) {
        let displaces =
            |(rule, nodes): &&(Rule, NodeSet)| !nodes.contains(slot) && rule.test.displaces_from(row.profile());
        let Some((rule, _)) = rules.iter().find(displaces) else { continue };
        let allocs = actions.iter().filter_map(|action| match *action {
            AllocAction::Stop(id, StopCause::NoLongerMatches) => ctx.state.alloc(id).filter(|alloc| alloc.node == node),
            _ => None,
        });
        stopped.extend(allocs.map(|alloc| Displaced {
            alloc: alloc.id,
            name: alloc.name(),
            broken: broken(rule, row),
            stays: MoveBlocker::StopsInTurn,
            stops_now: true,
        }));
    }
    stopped
}

/// Whether the deployment adds anything to the list of allocations. A first rollout that is going well does not.
fn is_worth_showing(deployment: &Deployment) -> bool {
    let is_notable = |group: &GroupDeployment| {
        let is_replacing = group.previous_revision.is_some() && group.placed > 0;
        group.is_canarying() || group.unhealthy > 0 || is_replacing
    };
    match deployment.phase {
        DeploymentPhase::Running => deployment.awaits_user() || deployment.groups.values().any(is_notable),
        DeploymentPhase::Paused | DeploymentPhase::Failed(_) => true,
        DeploymentPhase::Successful | DeploymentPhase::Superseded | DeploymentPhase::JobStopped => false,
    }
}

/// A few of the allocations that caused a deployment to fail, the unhealthy ones first.
pub(crate) fn failing_allocs(ctx: &JobContext, cluster: &mut Cluster, cause: &FailureCause) -> Vec<AllocWhy> {
    let Some(name) = cause.group() else { return Vec::new() };
    let health_of = |entry: &AllocWhy| {
        ctx.state.alloc(entry.alloc).filter(|alloc| alloc.revision == ctx.record.current.revision())?.health()
    };
    let group = explain_groups(ctx, cluster, None).into_iter().filter(|group| group.name == *name);
    let mut allocs: Vec<_> = group.flat_map(|group| group.allocs).collect();
    allocs.retain(|entry| {
        let is_unhealthy = health_of(entry).is_some_and(|health| health != AllocHealth::Healthy);
        is_unhealthy || entry.condition.failure().is_some() || entry.prefetch.is_some()
    });
    allocs.sort_by_key(|entry| health_of(entry) != Some(AllocHealth::Unhealthy));
    allocs.truncate(FAILING_ALLOCS_MAX);
    allocs
}

/// Explains each group, with all of its allocations listed.
fn explain_groups(ctx: &JobContext, cluster: &mut Cluster, node: Option<NodeId>) -> Vec<GroupWhy> {
    let reconcilers = ctx.reconcile(cluster);
    let mut ids = SeededIds::new(0, ctx.state.index());
    let mut explain_group = |reconciler: &Reconciler| {
        let mut builder = PlanBuilder::new(ctx, cluster, &mut ids);
        let candidates = CandidateNodes::new(ctx, reconciler, &builder);
        let (unplaced, cannot_move) = try_placing(ctx, reconciler, &mut builder);
        builder.finish();
        let drain_blockers = DrainBlockers::new(ctx, reconciler, cluster, cannot_move);
        GroupExplainer {
            ctx,
            reconciler,
            candidates: &candidates,
            cluster,
            cannot_move,
            drain_blockers,
            blocked: unplaced.is_some(),
        }
        .explain(unplaced, node)
    };
    let mut groups: Vec<GroupWhy> = Vec::new();
    for reconciler in &reconcilers {
        match (groups.last_mut(), explain_group(reconciler)) {
            (Some(group), part) if group.name == part.name => join(group, part, reconciler.scope.partition),
            (_, group) => groups.push(group),
        }
    }
    groups
}

/// Merges the second partition of a group whose rollout is held. Canaries are listed, but not counted as wanted.
fn join(group: &mut GroupWhy, part: GroupWhy, partition: Partition) {
    if partition != Partition::Canaries {
        group.wanted += part.wanted;
        group.placed += part.placed;
        group.running += part.running;
    }
    group.unregistered += part.unregistered;
    group.registering += part.registering;
    group.with_stale_templates += part.with_stale_templates;
    group.allocs.splice(..0, part.allocs);
    group.unplaced = part.unplaced.or(group.unplaced.take());
    for note in part.data {
        if !group.data.contains(&note) {
            group.data.push(note);
        }
    }
    group.reserved = part.reserved.or(group.reserved.take());
    group.rules = part.rules;
    group.node = part.node;
}

/// Tries the group's placements. Returns why some find no node, and whether any of those is a migration.
fn try_placing(ctx: &JobContext, reconciler: &Reconciler, builder: &mut PlanBuilder) -> (Option<Unplaced>, bool) {
    let mut left = place_group(ctx, reconciler, builder, Pace::Rolling, &mut RequeuePolicy::default());
    // An allocation that its node will not start is already explained by its start blocker.
    left.retain(|request| request.purpose != Purpose::Move(StopCause::Refused));
    let cannot_move = left.iter().any(|request| !request.purpose.is_urgent());
    builder.release_held();
    // A full plan means that the scheduler is still working on the job, not that it has run out of nodes.
    let failed = FailedPlacements::new(ctx, reconciler, left, builder).filter(|_| !builder.is_full());
    (failed.map(|mut failed| failed.diagnose(ctx, builder)), cannot_move)
}

struct GroupExplainer<'a> {
    ctx: &'a JobContext<'a>,
    reconciler: &'a Reconciler<'a>,
    candidates: &'a CandidateNodes,
    cluster: &'a Cluster,
    cannot_move: bool,
    drain_blockers: DrainBlockers<'a>,
    /// Whether any placement has found no node.
    blocked: bool,
}

impl GroupExplainer<'_> {
    fn explain(&self, unplaced: Option<Unplaced>, node: Option<NodeId>) -> GroupWhy {
        let Self { ctx, reconciler, candidates, cluster, .. } = *self;
        let count =
            |test: &dyn Fn(&DesiredAlloc) -> bool| reconciler.allocs.iter().filter(|entry| test(entry)).count() as u32;
        // A system job wants no allocation on a node that a `distinct_*` limit excludes, and wants one if no node
        // matches.
        let wanted = count(&|entry| {
            entry.disposition != Disposition::Missing || entry.node.is_none_or(|slot| candidates.within_limits(slot))
        });
        let conditions: Vec<_> = reconciler.allocs.iter().filter_map(|entry| self.condition_of(entry)).collect();
        let runs = |condition: &AllocCondition| {
            matches!(condition, AllocCondition::Running { .. } | AllocCondition::Misplaced { .. })
        };
        let is_unregistered =
            |alloc: &Alloc| alloc.is_live() && alloc.progress.services.iter().any(|service| service.error.is_some());
        let reserved = cluster.reservations.active().filter(|(holder, _)| holder.job == *ctx.key && unplaced.is_some());
        let rules = reconciler.rules.iter().map(|(rule, _)| &rule.condition);
        let near_miss =
            |slot| FeasibilityReport::new(ctx, reconciler, candidates, cluster, &NodeSet::new()).near_miss(slot);
        GroupWhy {
            name: reconciler.group.name.as_str().into(),
            wanted: wanted.max(reconciler.group.count.min((reconciler.scope.partition == Partition::All).into())),
            placed: count(&|entry| {
                entry.disposition != Disposition::Missing
                    && (entry.latest.is_some() || entry.disposition == Disposition::Succeeded)
            }),
            running: conditions.iter().filter(|(_, condition, _)| runs(condition)).count() as u32,
            succeeded: count(&|entry| entry.disposition == Disposition::Succeeded),
            outdated: count(&|entry| {
                reconciler.scope.is_established()
                    || matches!(entry.disposition, Disposition::Outdated | Disposition::AwaitsInPlaceUpdate)
            }),
            unregistered: conditions.iter().filter(|(alloc, ..)| is_unregistered(alloc)).count() as u32,
            registering: conditions
                .iter()
                .filter(|(alloc, condition, _)| runs(condition) && is_registering(alloc, reconciler.group))
                .count() as u32,
            with_stale_templates: conditions
                .iter()
                .filter(|(alloc, ..)| stale_templates(alloc).next().is_some())
                .count() as u32,
            reserved: reserved.map(|(_, node)| node_ref(ctx.state, node)),
            unplaced,
            rules: rules.filter(|condition| !is_implicit(&condition.requirement)).cloned().collect(),
            allocs: self.list(conditions, node),
            unlisted: 0,
            node: node.and_then(|node| cluster.slot(node)).map(near_miss),
            data: self.data_notes(),
        }
    }

    fn data_notes(&self) -> Vec<DataNote> {
        let JobContext { state, key, now, .. } = *self.ctx;
        let renamed = self.reconciler.renamed_from.map(|alloc| {
            let fenced = claims::fence_note(state, alloc, None, now).filter(|_| alloc.unconfirmed);
            fenced.unwrap_or_else(|| DataNote::Renamed { alloc: alloc.id, name: alloc.name() })
        });
        let waits = self.reconciler.allocs.iter().flat_map(|entry| self.data_waits(entry));
        // The disk of a removed group is shown with the first group.
        let groups = &self.reconciler.scope.version.job.groups;
        let shown_with =
            |name: &str| groups.iter().find(|group| group.name == name).or(groups.first()).map(|group| &group.name);
        let left = claims::disks_left_behind(state, key);
        let left = left.filter(|(claim, _)| shown_with(&claim.owner.group) == Some(&self.reconciler.group.name));
        renamed.into_iter().chain(waits).chain(left.map(|(_, note)| note)).take(DATA_NOTES_MAX).collect()
    }

    /// What an index that has an allocation is waiting for because of its volumes or disk.
    fn data_waits(&self, entry: &DesiredAlloc) -> Vec<DataNote> {
        let JobContext { state, now, record, .. } = *self.ctx;
        let Some(latest) = entry.latest else { return Vec::new() };
        if entry.disposition == (Disposition::Unknown { replace: false }) {
            let mut notes =
                claims::notes(state, &state.owner_of(latest), record.job().kind, self.reconciler.group, now);
            notes.retain(|note| {
                !matches!(note, DataNote::Volume { access: drover_model::reason::VolumeAccess::Shared, .. })
            });
            notes.extend(claims::fence_note(state, latest, None, now));
            return notes;
        }
        let awaited = state.awaited_by(latest).filter(|_| latest.is_live() && latest.awaits_previous);
        awaited.and_then(|awaited| claims::fence_note(state, awaited, Some(latest.node), now)).into_iter().collect()
    }

    /// `None` for an index that is waiting for a node, and has no stopped allocation worth showing.
    fn condition_of<'c>(
        &self,
        entry: &'c DesiredAlloc,
    ) -> Option<(&'c Alloc, AllocCondition, Option<ReplacementBlocker>)> {
        let has_history = |alloc: &Alloc| alloc.stop.is_some() && self.ctx.record.is_alike(alloc);
        let alloc = entry.latest.filter(|alloc| entry.disposition != Disposition::Missing || has_history(alloc))?;
        Some((
            alloc,
            alloc_condition(self.ctx, self.reconciler, self.cluster, alloc, &entry.disposition, self.cannot_move),
            self.replacement_blocker(entry),
        ))
    }

    fn replacement_blocker(&self, entry: &DesiredAlloc) -> Option<ReplacementBlocker> {
        if let Some(blocker) = entry.latest.and_then(|latest| self.drain_blockers.of(latest)) {
            return Some(ReplacementBlocker::Leaving(blocker));
        }
        let is_batch = self.ctx.record.job().kind == JobKind::Batch;
        match entry.disposition {
            Disposition::Outdated if self.blocked => Some(ReplacementBlocker::OutdatedUnplaceable),
            Disposition::Outdated | Disposition::AwaitsInPlaceUpdate => Some(ReplacementBlocker::OutdatedInTurn),
            Disposition::Unknown { replace: false } if !self.data_waits(entry).is_empty() => None,
            Disposition::Unknown { replace: false } if entry.node.is_none() => Some(ReplacementBlocker::NotReplaced),
            Disposition::GivenUp if is_batch && entry.latest.is_some_and(|latest| latest.stop.is_some()) => {
                Some(ReplacementBlocker::NotRunAgain)
            }
            Disposition::Deferred(until) => {
                Some(ReplacementBlocker::Deferred(until.map(|until| until.since(self.ctx.now))))
            }
            _ if self.reconciler.scope.is_established() => Some(ReplacementBlocker::OutdatedAndHeld),
            _ if entry.latest.is_some_and(Alloc::is_canary) => Some(ReplacementBlocker::Canary),
            _ if entry
                .latest
                .is_some_and(|latest| latest.is_live() && latest.progress.restart_turn > Some(latest.restart_turn)) =>
            {
                Some(ReplacementBlocker::RestartsInTurn)
            }
            _ => None,
        }
    }

    fn list(
        &self,
        conditions: Vec<(&Alloc, AllocCondition, Option<ReplacementBlocker>)>,
        node: Option<NodeId>,
    ) -> Vec<AllocWhy> {
        let entry = |(alloc, mut condition, blocker): (&Alloc, AllocCondition, _)| {
            if let (AllocCondition::Running { preferred }, Some(slot)) = (&mut condition, self.cluster.slot(alloc.node))
            {
                *preferred = self.candidates.preferences.describe_matches(self.cluster, slot);
            }
            let services = alloc.progress.services.iter().filter(|_| alloc.is_live());
            let unhealthy_reasons =
                services.flat_map(Registration::unhealthy_reasons).take(UNHEALTHY_REASONS_MAX).collect();
            let node = node_ref(self.ctx.state, alloc.node);
            AllocWhy {
                alloc: alloc.id,
                name: alloc.name(),
                node,
                condition,
                replacement_blocker: blocker,
                unhealthy_reasons,
                stale_templates: stale_templates(alloc).take(UNHEALTHY_REASONS_MAX).collect(),
                prefetch: self.ctx.record.backlog.prefetch_of(alloc.id).map(|prefetch| PrefetchWhy {
                    node: node_ref(self.ctx.state, prefetch.node).name,
                    status: prefetch.status.clone(),
                }),
            }
        };
        conditions.into_iter().filter(|(alloc, ..)| node.is_none_or(|node| node == alloc.node)).map(entry).collect()
    }
}

fn is_implicit(requirement: &Requirement) -> bool {
    match requirement {
        Requirement::Pool(pool) => pool == DEFAULT_POOL,
        Requirement::Datacenters(names) => names == &["*"],
        // A command line of format 2 cannot read these, and must still be able to follow a job that runs.
        Requirement::Vault | Requirement::Trust { .. } => true,
        Requirement::Constraint(rule) => rule == crate::rules::UPGRADED,
        _ => false,
    }
}

fn truncate_allocs(explain_group: &mut GroupWhy) {
    let all = explain_group.allocs.len();
    let is_healthy = |entry: &AllocWhy| {
        entry.unhealthy_reasons.is_empty()
            && entry.stale_templates.is_empty()
            && entry.prefetch.is_none()
            && !matches!(entry.replacement_blocker, Some(ReplacementBlocker::Leaving(_) | ReplacementBlocker::Canary))
            && matches!(entry.condition, AllocCondition::Running { .. } | AllocCondition::Succeeded)
    };
    let (healthy, unhealthy): (Vec<_>, Vec<_>) = explain_group.allocs.drain(..).partition(is_healthy);
    explain_group.allocs =
        unhealthy.into_iter().take(UNHEALTHY_LISTED_MAX).chain(healthy.into_iter().take(HEALTHY_LISTED_MAX)).collect();
    explain_group.unlisted = (all - explain_group.allocs.len()) as u32;
}
