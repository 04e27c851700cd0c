//! A deployment's next step: opening it, judging its allocations, and promoting, failing or completing it.
//!
//! All that this goes by is in the state, so a new leader carries on where the last one stopped.

use std::sync::Arc;
use std::time::Duration;

use drover_model::alloc::Alloc;
use drover_model::deployment::{Cause, Deployment, GroupRollout, Phase, Step, Verdict};
use drover_model::job::{Group, HealthCheck};
use drover_model::version::Revision;
use drover_model::{DeploymentId, Format, Timestamp};

use crate::cluster::Cluster;
use crate::dice::Dice;
use crate::explain::at_fault;
use crate::survey::health::healthy_at;
use crate::survey::{Copy, Fate, Recall, Share, Subject, Survey, edit_trial_time};

/// How many verdicts one plan gives, which keeps it small.
const VERDICTS_MAX: usize = 4_000;
/// Each look at a job goes over all its allocations. So one with this many or more is not looked at for each verdict,
/// but rests for a time in proportion to its size.
const LARGE_JOB: usize = 200;
const REST_PER_ALLOC: Duration = Duration::from_micros(50);
const REST_MAX: Duration = Duration::from_secs(5);
/// The longest that reports are gathered. None can make a copy healthy before its `min_healthy_time` anyway.
const GATHERING_MAX: Duration = Duration::from_secs(1);

/// What is to happen before any copy is touched.
pub(crate) fn next_step(
    subject: &Subject,
    surveys: &[Survey],
    cluster: &mut Cluster,
    dice: &mut Dice,
    recall: &mut Recall,
) -> Option<Step> {
    let Some(deployment) = subject.deployment() else { return opening(subject, surveys, dice) };
    if !deployment.is_active() {
        return None;
    }
    let mut review = Review { subject, surveys, deployment, recall };
    if let Some(verdicts) = review.verdicts() {
        Some(verdicts)
    } else if deployment.phase == Phase::Paused {
        None
    } else if let Some(cause) = review.failure() {
        Some(Step::Fail { copies: at_fault(subject, cluster, &cause), cause })
    } else {
        review.promotion_is_due().then_some(Step::Promote)
    }
}

/// Whether `step` changes how the job is surveyed, so that its plan can hold nothing else.
pub(crate) fn stands_alone(step: &Step) -> bool {
    match step {
        Step::Open { groups, .. } => groups.values().any(GroupRollout::is_canarying),
        Step::Judge { .. } => false,
        Step::Promote | Step::Succeed | Step::Fail { .. } => true,
    }
}

/// Whether a running deployment is done. It is asked once there is nothing more to stop or to place.
pub(crate) fn is_complete(subject: &Subject, surveys: &[Survey]) -> bool {
    subject.deployment().is_some_and(|deployment| {
        let mut groups = deployment.groups.iter();
        deployment.phase == Phase::Running && groups.all(|(name, it)| group_is_done(subject, surveys, name, it))
    })
}

/// Sees to it that a job whose deployment goes on is looked at again. `has_placed`: whether trials have just begun.
pub(crate) fn keep_watch(subject: &Subject, step: Option<&Step>, has_placed: bool, recall: &mut Recall) {
    if step.is_none() && !subject.deployment().is_some_and(Deployment::is_active) {
        return;
    }
    let policies = || rolling_groups(subject).map(|group| &group.update);
    let (quickest, rest) = (policies().map(|it| *it.min_healthy_time).min().unwrap_or_default(), rest(subject));
    recall.after_report = Some(quickest.min(GATHERING_MAX).max(rest));
    policies().filter(|_| has_placed).for_each(|policy| recall.by(subject.now + *policy.healthy_deadline));
    if step.is_some_and(|step| !has_placed || matches!(step, Step::Judge { .. })) {
        recall.by(subject.now + rest);
    }
}

/// How many canaries each group would start with.
pub(crate) fn canaries_wanted(subject: &Subject, cluster: &Cluster) -> Vec<(Arc<str>, u32)> {
    let surveys =
        if rolling_groups(subject).any(|it| it.update.canary > 0) { subject.surveys(cluster) } else { vec![] };
    surveys.iter().map(|it| (it.group.name.as_str().into(), group_rollout(subject, it).wanted_canaries)).collect()
}

fn rest(subject: &Subject) -> Duration {
    let allocs: usize = subject.allocs.values().map(Vec::len).sum();
    if allocs < LARGE_JOB { Duration::ZERO } else { REST_PER_ALLOC.saturating_mul(allocs as u32).min(REST_MAX) }
}

fn rolling_groups<'a>(subject: &Subject<'a>) -> impl Iterator<Item = &'a Group> {
    subject.groups().iter().filter(|group| group.update.max_parallel > 0)
}

/// A version that was rolled out before the cluster kept deployments needs none now.
fn opening(subject: &Subject, surveys: &[Survey], dice: &mut Dice) -> Option<Step> {
    let (job, current) = (subject.record.job(), subject.record.current.revision());
    if job.kind.is_batch()
        || job.unit.is_some()
        || subject.record.gate.is_some()
        || subject.record.gate.is_some()
        || subject.state.format() < Format::Two
    {
        return None;
    }
    let rolling = || surveys.iter().filter(|survey| survey.group.update.max_parallel > 0);
    let revisions = || rolling().flat_map(Survey::heads).map(|head| (head.revision, head.is_live()));
    let is_rolled_out = revisions().any(|(revision, _)| revision == current)
        && revisions().all(|(revision, is_live)| revision == current || !is_live);
    rolling().next().filter(|_| !is_rolled_out)?;
    let groups = rolling().map(|survey| (survey.group.name.as_str().into(), group_rollout(subject, survey)));
    Some(Step::Open { id: DeploymentId::from_bits(dice.id()), groups: groups.collect() })
}

fn group_rollout(subject: &Subject, survey: &Survey) -> GroupRollout {
    let (policy, wanted) = (&survey.group.update, survey.copies.len() as u32);
    let outdated = survey.copies.iter().filter(|copy| copy.fate == Fate::Outdated).count() as u32;
    let wanted_canaries = match subject.record.job().kind.is_system() {
        true => (wanted * policy.canary).div_ceil(100).min(outdated),
        false if outdated > 0 => policy.canary,
        false => 0,
    };
    GroupRollout {
        wanted,
        wanted_canaries,
        established: established(subject, survey),
        auto_promote: policy.auto_promote,
        auto_revert: policy.auto_revert,
        progress_deadline: *policy.progress_deadline,
        ..GroupRollout::default()
    }
}

/// Of the versions that the rollout must replace step by step: the latest stable one, or else the one that has run longest.
fn established(subject: &Subject, survey: &Survey) -> Option<Revision> {
    let waiting = survey.copies.iter().filter(|copy| matches!(copy.fate, Fate::Outdated | Fate::AwaitsEdit));
    let revisions = waiting.filter_map(|copy| Some(copy.head?.revision));
    revisions.clone().filter(|&revision| subject.record.is_stable(revision)).max().or_else(|| revisions.min())
}

fn group_is_done(subject: &Subject, surveys: &[Survey], name: &str, rollout: &GroupRollout) -> bool {
    let Some(survey) = surveys.iter().find(|it| it.group.name == name && it.scope.share == Share::All) else {
        return false;
    };
    let (current, is_system) = (subject.record.current.revision(), subject.record.job().kind.is_system());
    let has_passed = |alloc: &Alloc| {
        alloc.is_live() && alloc.revision == current && alloc.verdict().is_none_or(|it| it == Verdict::Healthy)
    };
    // A system job's rollout does not wait for a node that is down, or that has no room for a first copy.
    let is_owed = |copy: &&Copy| !is_system || !matches!(copy.fate, Fate::Vacant | Fate::Unknown { .. });
    let mut owed = survey.copies.iter().filter(is_owed).peekable();
    let is_left_over = |alloc: &&Alloc| alloc.is_live() && alloc.revision != current && !alloc.disconnected;
    !rollout.is_canarying()
        && (owed.peek().is_some() || survey.group.count == 0)
        && owed.all(|copy| copy.head.is_some_and(has_passed))
        && !subject.allocs_of(survey.group).iter().any(is_left_over)
}

/// A look at an active deployment.
struct Review<'r, 'a> {
    subject: &'r Subject<'a>,
    surveys: &'r [Survey<'a>],
    deployment: &'a Deployment,
    recall: &'r mut Recall,
}

impl<'r, 'a> Review<'r, 'a> {
    /// The parts of the job that run the deployment's version, each with its group's rollout.
    fn parts(&self) -> impl Iterator<Item = (&'r Survey<'a>, &'a GroupRollout)> + use<'r, 'a> {
        let deployment = self.deployment;
        let current = self.surveys.iter().filter(|survey| !survey.scope.is_established());
        current.filter_map(move |survey| Some((survey, deployment.groups.get(survey.group.name.as_str())?)))
    }

    fn verdicts(&mut self) -> Option<Step> {
        let (mut healthy, mut unhealthy, mut next) = (Vec::new(), Vec::new(), Recall::default());
        for (survey, rollout) in self.parts() {
            let earlier = rollout.established.and_then(|revision| self.subject.state.version(revision));
            let edit_trial = earlier.and_then(|it| edit_trial_time(it.job.group(&survey.group.name)?, survey.group));
            for alloc in survey.heads().filter(|alloc| alloc.revision == self.deployment.revision) {
                match self.verdict(alloc, survey.group, edit_trial) {
                    Some((_, at)) if at > self.subject.now => next.by(at),
                    Some(_) if healthy.len() + unhealthy.len() == VERDICTS_MAX => break,
                    Some((Verdict::Healthy, _)) => healthy.push(alloc.id),
                    Some(_) => unhealthy.push(alloc.id),
                    None => {}
                }
            }
        }
        next.at.into_iter().for_each(|at| self.recall.by(at.max(self.subject.now + rest(self.subject))));
        (!healthy.is_empty() || !unhealthy.is_empty()).then_some(Step::Judge { healthy, unhealthy })
    }

    /// The verdict that `alloc` gets if it goes on as it is, and when. `edit_trial` is for one that was edited in place.
    fn verdict(&self, alloc: &Alloc, group: &Group, edit_trial: Option<Duration>) -> Option<(Verdict, Timestamp)> {
        let trial = alloc.trial.filter(|trial| trial.verdict == Verdict::Pending && alloc.stop.is_none())?;
        let policy = &group.update;
        if alloc.has_ended() || alloc.progress.tasks.iter().any(|task| task.failed) {
            return Some((Verdict::Unhealthy, self.subject.now));
        }
        if policy.health_check == HealthCheck::Manual || !self.subject.state.node_is_up(alloc.node) {
            return None;
        }
        let edit_trial = edit_trial.filter(|_| alloc.created.index < self.deployment.created.index);
        let healthy = healthy_at(alloc, group, policy.health_check, *policy.min_healthy_time)
            .map(|at| edit_trial.map_or(at, |time| at.max(alloc.modified.at + time)));
        let has_begun = !alloc.awaits_previous && !alloc.is_parked();
        let deadline = (has_begun && self.deployment.phase == Phase::Running)
            .then(|| self.subject.with_grace(trial.since + edit_trial.unwrap_or_default() + *policy.healthy_deadline));
        match (healthy, deadline) {
            (Some(at), _) if deadline.is_none_or(|deadline| at <= deadline.max(self.subject.now)) => {
                Some((Verdict::Healthy, at))
            }
            _ => Some((Verdict::Unhealthy, deadline?)),
        }
    }

    fn failure(&mut self) -> Option<Cause> {
        for (survey, rollout) in self.parts() {
            let name = survey.group.name.as_str();
            let is_intolerant = rollout.progress_deadline.is_zero() && rollout.unhealthy > 0;
            if is_intolerant || survey.copies.iter().any(|copy| copy.fate == Fate::GivenUp) {
                return Some(Cause::Unhealthy(name.into()));
            }
            match rollout.progress_by.map(|deadline| self.subject.with_grace(deadline)) {
                Some(deadline) if deadline > self.subject.now => self.recall.by(deadline),
                Some(_) if !group_is_done(self.subject, self.surveys, name, rollout) => {
                    return Some(Cause::NoProgress(name.into()));
                }
                _ => {}
            }
        }
        None
    }

    fn promotion_is_due(&self) -> bool {
        let is_proven = |(survey, rollout): (&Survey, &GroupRollout)| {
            let is_sound = |alloc: &&Alloc| {
                let health = healthy_at(alloc, survey.group, survey.group.update.health_check, Duration::ZERO);
                alloc.is_canary() && alloc.verdict() == Some(Verdict::Healthy) && health.is_some()
            };
            let canaries = survey.heads().filter(|alloc| alloc.revision == self.deployment.revision);
            canaries.filter(is_sound).count() >= rollout.wanted_canaries as usize
        };
        let mut canarying = self.parts().filter(|(_, rollout)| rollout.is_canarying()).peekable();
        self.deployment.promotes_itself() && canarying.peek().is_some() && canarying.all(is_proven)
    }
}
