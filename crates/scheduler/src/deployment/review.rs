//! A look at an active deployment.

use std::time::Duration;

use drover_model::Timestamp;
use drover_model::alloc::Alloc;
use drover_model::deployment::{
    AllocHealth, Deployment, DeploymentPhase, DeploymentUpdate, FailureCause, GroupDeployment,
};
use drover_model::job::{Group, HealthCheck};

use super::gathering;
use crate::cluster::Cluster;
use crate::explain::at_fault;
use crate::recall::Recall;
use crate::survey::health::healthy_at;
use crate::survey::{Copy, Fate, Share, Subject, Survey, edit_trial_time};

/// How many verdicts one plan gives, which keeps it small.
pub(super) const VERDICTS_MAX: usize = 4_000;

/// Whether a running deployment is done. It is asked once there is nothing more to stop or to place.
pub(crate) fn is_complete(subject: &Subject, surveys: &[Survey]) -> bool {
    subject.deployment().is_some_and(|deployment| {
        let mut groups = deployment.groups.iter();
        deployment.phase == DeploymentPhase::Running
            && groups.all(|(name, it)| group_is_done(subject, surveys, name, it))
    })
}

fn group_is_done(subject: &Subject, surveys: &[Survey], name: &str, rollout: &GroupDeployment) -> bool {
    let Some(survey) = surveys.iter().find(|it| it.group.name == name && it.scope.share == Share::All) else {
        return false;
    };
    let (current, is_system) = (subject.record.current.revision(), subject.record.job().kind.is_system());
    let has_passed = |alloc: &Alloc| {
        alloc.is_live() && alloc.revision == current && alloc.health().is_none_or(|it| it == AllocHealth::Healthy)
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

pub(super) struct Review<'r, 'a> {
    pub(super) subject: &'r Subject<'a>,
    pub(super) surveys: &'r [Survey<'a>],
    pub(super) deployment: &'a Deployment,
    pub(super) recall: &'r mut Recall,
}

impl<'r, 'a> Review<'r, 'a> {
    pub(super) fn step(mut self, cluster: &mut Cluster) -> Option<DeploymentUpdate> {
        let verdicts = self.verdicts();
        if self.deployment.phase == DeploymentPhase::Paused {
            return verdicts;
        }
        match (verdicts, self.failure()) {
            (None, None) => self.promotion_is_due().then_some(DeploymentUpdate::Promote),
            (None, Some(cause)) => {
                Some(DeploymentUpdate::Fail { copies: at_fault(self.subject, cluster, &cause), cause })
            }
            (verdicts, None) => verdicts,
            (verdicts, Some(_)) => {
                // They may be the progress that averts it.
                self.recall.by(self.subject.now);
                verdicts
            }
        }
    }

    /// The parts of the job that run the deployment's version, each with its group's rollout.
    fn parts(&self) -> impl Iterator<Item = (&'r Survey<'a>, &'a GroupDeployment)> + use<'r, 'a> {
        let deployment = self.deployment;
        let current = self.surveys.iter().filter(|survey| !survey.scope.is_established());
        current.filter_map(move |survey| Some((survey, deployment.groups.get(survey.group.name.as_str())?)))
    }

    fn verdicts(&mut self) -> Option<DeploymentUpdate> {
        let (now, mut healthy, mut unhealthy, mut to_come) = (self.subject.now, Vec::new(), Vec::new(), Vec::new());
        for (survey, rollout) in self.parts() {
            let earlier = rollout.established.and_then(|revision| self.subject.state.version(revision));
            let edit_trial = earlier.and_then(|it| edit_trial_time(it.job.group(&survey.group.name)?, survey.group));
            let before = (healthy.len(), to_come.len());
            for alloc in survey.heads().filter(|alloc| alloc.revision == self.deployment.revision) {
                match self.verdict(alloc, survey.group, edit_trial) {
                    Some((_, at)) if at > now => to_come.push(at),
                    Some(_) if healthy.len() + unhealthy.len() == VERDICTS_MAX => break,
                    Some((AllocHealth::Healthy, _)) => healthy.push(alloc.id),
                    Some(_) => unhealthy.push(alloc.id),
                    None => {}
                }
            }
            // Only a group's last verdict, or a bad one, can lead to another step.
            if healthy.len() > before.0 && to_come.len() == before.1 || !unhealthy.is_empty() {
                self.recall.by(now);
            }
        }
        last_of_burst(&to_come, gathering(self.subject)).into_iter().for_each(|at| self.recall.by(at));
        (!healthy.is_empty() || !unhealthy.is_empty()).then_some(DeploymentUpdate::Judge { healthy, unhealthy })
    }

    /// The verdict that `alloc` gets if it goes on as it is, and when. `edit_trial` is for one that was edited in place.
    fn verdict(&self, alloc: &Alloc, group: &Group, edit_trial: Option<Duration>) -> Option<(AllocHealth, Timestamp)> {
        let trial =
            alloc.deployment_status.filter(|trial| trial.health == AllocHealth::Pending && alloc.stop.is_none())?;
        let policy = &group.update;
        if alloc.has_ended() || alloc.progress.tasks.iter().any(|task| task.failed) {
            return Some((AllocHealth::Unhealthy, self.subject.now));
        }
        if policy.health_check == HealthCheck::Manual || !self.subject.state.node_is_up(alloc.node) {
            return None;
        }
        let edit_trial = edit_trial.filter(|_| alloc.created.index < self.deployment.created.index);
        let healthy = healthy_at(alloc, group, policy.health_check, *policy.min_healthy_time)
            .map(|at| self.subject.once_heard(edit_trial.map_or(at, |time| at.max(alloc.modified.at + time))));
        let has_begun = !alloc.awaits_previous && !alloc.is_parked();
        let deadline = (has_begun && self.deployment.phase == DeploymentPhase::Running)
            .then(|| self.subject.with_grace(trial.since + edit_trial.unwrap_or_default() + *policy.healthy_deadline));
        match (healthy, deadline) {
            (Some(at), _) if deadline.is_none_or(|deadline| at <= deadline.max(self.subject.now)) => {
                Some((AllocHealth::Healthy, at))
            }
            _ => Some((AllocHealth::Unhealthy, deadline?)),
        }
    }

    fn failure(&mut self) -> Option<FailureCause> {
        for (survey, rollout) in self.parts() {
            let name = survey.group.name.as_str();
            let is_intolerant = rollout.progress_deadline.is_zero() && rollout.unhealthy > 0;
            if is_intolerant || survey.copies.iter().any(|copy| copy.fate == Fate::GivenUp) {
                return Some(FailureCause::Unhealthy(name.into()));
            }
            match rollout.progress_by.map(|deadline| self.subject.with_grace(deadline)) {
                Some(deadline) if deadline > self.subject.now => self.recall.by(deadline),
                Some(_) if !group_is_done(self.subject, self.surveys, name, rollout) => {
                    return Some(FailureCause::NoProgress(name.into()));
                }
                _ => {}
            }
        }
        None
    }

    fn promotion_is_due(&self) -> bool {
        let is_proven = |(survey, rollout): (&Survey, &GroupDeployment)| {
            let is_sound = |alloc: &&Alloc| {
                let health = healthy_at(alloc, survey.group, survey.group.update.health_check, Duration::ZERO);
                alloc.is_canary() && alloc.health() == Some(AllocHealth::Healthy) && health.is_some()
            };
            let canaries = survey.heads().filter(|alloc| alloc.revision == self.deployment.revision);
            canaries.filter(is_sound).count() >= rollout.wanted_canaries as usize
        };
        let mut canarying = self.parts().filter(|(_, rollout)| rollout.is_canarying()).peekable();
        self.deployment.promotes_itself() && canarying.peek().is_some() && canarying.all(is_proven)
    }
}

/// The latest of `moments` that comes within `span` of the first.
fn last_of_burst(moments: &[Timestamp], span: Duration) -> Option<Timestamp> {
    let end = *moments.iter().min()? + span;
    moments.iter().copied().filter(|&at| at <= end).max()
}
