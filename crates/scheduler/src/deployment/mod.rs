//! A deployment's next step: its `opening`, and then at each `review` verdicts, a promotion, a failure or its end.
//!
//! All that this goes by is in the state, so a new leader carries on where the last one stopped.

mod opening;
mod review;

use std::time::Duration;

use drover_model::deployment::{Deployment, DeploymentUpdate, GroupDeployment};
use drover_model::job::Group;

pub(crate) use self::opening::canaries_wanted;
pub(crate) use self::review::is_complete;
use self::review::{Review, VERDICTS_MAX};
use crate::cluster::Cluster;
use crate::dice::Dice;
use crate::recall::Recall;
use crate::survey::{Subject, Survey};

const GATHERING_MAX: Duration = Duration::from_secs(5);

/// What is to happen before any copy is touched.
pub(crate) fn next_step(
    subject: &Subject,
    surveys: &[Survey],
    cluster: &mut Cluster,
    dice: &mut Dice,
    recall: &mut Recall,
) -> Option<DeploymentUpdate> {
    match subject.deployment() {
        None => opening::step(subject, surveys, dice),
        Some(deployment) if deployment.is_active() => Review { subject, surveys, deployment, recall }.step(cluster),
        Some(_) => None,
    }
}

/// Whether `step` fills its plan or changes how the job is surveyed, so that the plan can hold nothing else.
pub(crate) fn stands_alone(step: &DeploymentUpdate) -> bool {
    match step {
        DeploymentUpdate::Open { groups, .. } => groups.values().any(GroupDeployment::is_canarying),
        DeploymentUpdate::Judge { healthy, unhealthy } => healthy.len() + unhealthy.len() == VERDICTS_MAX,
        DeploymentUpdate::Promote | DeploymentUpdate::Fail { .. } => true,
        DeploymentUpdate::Succeed => false,
    }
}

/// Sees to it that a job whose deployment goes on is looked at again. `has_placed`: whether trials have just begun.
pub(crate) fn keep_watch(subject: &Subject, step: Option<&DeploymentUpdate>, has_placed: bool, recall: &mut Recall) {
    match step {
        Some(DeploymentUpdate::Succeed) => return,
        None if !subject.deployment().is_some_and(Deployment::is_active) => return,
        Some(DeploymentUpdate::Open { .. }) if !has_placed => recall.by(subject.now),
        _ => {}
    }
    recall.after_report = Some(gathering(subject));
    for group in rolling_groups(subject).filter(|_| has_placed) {
        recall.by(subject.now + *group.update.healthy_deadline);
    }
}

/// How long reports, and verdicts, wait for others to share a look with. No report makes a copy healthy any sooner.
fn gathering(subject: &Subject) -> Duration {
    rolling_groups(subject).map(|group| *group.update.min_healthy_time).fold(GATHERING_MAX, Duration::min)
}

fn rolling_groups<'a>(subject: &Subject<'a>) -> impl Iterator<Item = &'a Group> {
    subject.groups().iter().filter(|group| group.update.max_parallel > 0)
}
