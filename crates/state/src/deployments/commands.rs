//! Users' commands on deployments and job versions.

use std::sync::Arc;

use drover_model::deployment::{AllocHealth, Deployment, DeploymentPhase, FailureCause};
use drover_model::eval::Trigger;
use drover_model::version::{Revision, Submission};
use drover_model::{AllocId, DeploymentId, EvalId, Format, Index, Job, JobKey};
use serde::{Deserialize, Serialize};

use crate::{Command, JobRecord, Rejection, State, Txn};

/// A user's change to a deployment, or to a job's versions.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum DeploymentCommand {
    Order {
        deployment: DeploymentId,
        order: DeploymentAction,
        eval: EvalId,
    },
    /// Stores a valid job as a new version, even if it is the same as the current one.
    Resubmit {
        job: Arc<Job>,
        source: Option<Arc<Submission>>,
        expected: Option<Index>,
        how: Resubmission,
        eval: EvalId,
    },
    SetStable {
        job: JobKey,
        revision: Revision,
        stable: bool,
    },
}

/// What a user asks of an active deployment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum DeploymentAction {
    /// Promotes the canaries of these groups, or of all groups if the list is empty.
    Promote(Vec<String>),
    Fail,
    Pause,
    Resume,
    /// Sets the health of allocations. Any unhealthy one fails the deployment.
    #[serde(rename = "Judge")]
    SetHealth {
        healthy: Vec<AllocId>,
        unhealthy: Vec<AllocId>,
    },
}

/// Why a job is stored as a new version although it may be unchanged.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Resubmission {
    /// Failed allocations and a failed deployment get another chance.
    Retry,
    /// Every allocation is replaced.
    Redeploy,
    /// The job goes back to an earlier version. Allocations that a redeploy has not reached are left alone.
    Revert,
}

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum DeploymentRejection {
    #[error("deployment {0} not found")]
    NoSuchDeployment(DeploymentId),
    #[error("deployment {id} has ended: its status is {status}", id = .0.short(), status = .1)]
    Ended(DeploymentId, &'static str),
    #[error("the deployment has no canaries to promote")]
    NoCanaries,
    #[error("the deployment has no canaries to promote in a group {0:?}")]
    NoCanariesIn(String),
    #[error("the group {group} cannot be promoted yet: {healthy} of its {wanted} canaries are healthy")]
    UnhealthyCanaries { group: Arc<str>, healthy: usize, wanted: u32 },
    #[error("allocation {0} is not part of the deployment")]
    NotInDeployment(AllocId),
}

impl State {
    /// The command for a user's submission of `job`. An unchanged job gets a new version only if that retries a
    /// failure.
    pub fn submission(
        &self,
        job: Arc<Job>,
        source: Option<Arc<Submission>>,
        expected: Option<Index>,
        redeploy: bool,
        eval: EvalId,
    ) -> Command {
        let is_stuck = |record: &Arc<JobRecord>| *record.job() == job && self.has_given_up(record);
        let how = match self.job(&job.key()) {
            Some(_) if redeploy => Resubmission::Redeploy,
            None if redeploy && self.has_remains(&job.key()) => Resubmission::Redeploy,
            Some(record) if is_stuck(record) => Resubmission::Retry,
            _ => return Command::RegisterJob { job, source, expected, eval },
        };
        Command::Deployment(DeploymentCommand::Resubmit { job, source, expected, how, eval })
    }

    /// Whether a long-running job has a failed deployment, or a failed allocation with no `reschedule` attempt left.
    fn has_given_up(&self, record: &JobRecord) -> bool {
        let has_failed =
            self.deployment_for(record.current.revision()).is_some_and(|deployment| deployment.failure().is_some());
        !record.job().kind.is_batch() && (has_failed || record.has_abandoned_alloc())
    }

    /// Whether `job` is one of the stable versions of a job that is not stopped. Before format 3 none counts as that.
    fn is_return_to_stable(&self, job: &Job) -> bool {
        let Some(record) = self.job(&job.key()).filter(|record| !record.current.stopped) else { return false };
        self.format() >= Format::Three
            && self.history(record).any(|version| record.is_stable(version.revision()) && *version.job == *job)
    }

    fn check_promotion(&self, deployment: &Deployment, groups: &[String]) -> Result<(), DeploymentRejection> {
        let canarying = || deployment.groups.iter().filter(|(_, rollout)| rollout.is_canarying());
        if let Some(other) = groups.iter().find(|group| !canarying().any(|(name, _)| **name == ***group)) {
            return Err(DeploymentRejection::NoCanariesIn(other.clone()));
        }
        canarying().next().ok_or(DeploymentRejection::NoCanaries)?;
        for (name, rollout) in canarying().filter(|(name, _)| groups.is_empty() || groups.contains(&name.to_string())) {
            let healthy =
                self.canaries(deployment, name).filter(|canary| canary.health() == Some(AllocHealth::Healthy)).count();
            if healthy < rollout.desired_canaries as usize {
                let group = name.clone();
                let wanted = rollout.desired_canaries;
                return Err(DeploymentRejection::UnhealthyCanaries { group, healthy, wanted });
            }
        }
        Ok(())
    }
}

impl Txn<'_> {
    pub(crate) fn deployment(&mut self, command: &DeploymentCommand) -> Result<(), Rejection> {
        match command {
            DeploymentCommand::Order { deployment, order, eval } => {
                let found = self.state.deployment(*deployment);
                let found = Deployment::clone(found.ok_or(DeploymentRejection::NoSuchDeployment(*deployment))?);
                let job = found.job.clone();
                self.apply_deployment_action(found, order)?;
                self.open_eval(*eval, &job, Trigger::DeploymentWatcher);
            }
            DeploymentCommand::Resubmit { job, source, expected, how, eval } => {
                self.state.check_submission(job, *expected)?;
                self.resubmit(job, source, *how);
                self.open_eval(*eval, &job.key(), Trigger::JobRegister);
            }
            DeploymentCommand::SetStable { job, revision, stable } => {
                let record = self.touch_job(job).ok_or_else(|| Rejection::NoSuchJob(job.clone()))?;
                record.stable.retain(|other| other != revision);
                record.stable.extend(stable.then_some(*revision));
            }
        }
        Ok(())
    }

    pub(super) fn resubmit(&mut self, job: &Arc<Job>, source: &Option<Arc<Submission>>, how: Resubmission) {
        let key = job.key();
        let returns_to_stable = how == Resubmission::Revert && self.state.is_return_to_stable(job);
        self.add_version(&key, job.clone(), source.clone(), false);
        let Some(record) = self.touch_job(&key) else { return };
        match how {
            Resubmission::Retry => {}
            Resubmission::Redeploy => record.redeploy(),
            Resubmission::Revert => record.redeployed = None,
        }
        if returns_to_stable {
            record.returns_to_stable = true;
            record.gate = None;
            record.released = None;
        }
    }

    fn apply_deployment_action(
        &mut self,
        mut deployment: Deployment,
        order: &DeploymentAction,
    ) -> Result<(), DeploymentRejection> {
        if !deployment.is_active() {
            return Err(DeploymentRejection::Ended(deployment.id, deployment.status()));
        }
        match order {
            DeploymentAction::Promote(groups) => {
                self.state.check_promotion(&deployment, groups)?;
                self.promote(deployment, groups);
            }
            DeploymentAction::Fail => self.fail(deployment, FailureCause::ByUser, Vec::new()),
            DeploymentAction::Pause => self.put_deployment(Deployment { phase: DeploymentPhase::Paused, ..deployment }),
            DeploymentAction::Resume if deployment.phase == DeploymentPhase::Running => {}
            DeploymentAction::Resume => self.resume(deployment),
            DeploymentAction::SetHealth { healthy, unhealthy } => {
                let member = |id| {
                    self.state
                        .alloc(id)
                        .filter(|alloc| alloc.deployment_status.is_some() && alloc.revision == deployment.revision)
                };
                if let Some(&outsider) = healthy.iter().chain(unhealthy).find(|&&id| member(id).is_none()) {
                    return Err(DeploymentRejection::NotInDeployment(outsider));
                }
                let failed_group = unhealthy.first().and_then(|&id| member(id)).map(|alloc| alloc.group.clone());
                self.set_alloc_health(&mut deployment, healthy, unhealthy);
                match failed_group {
                    Some(group) => self.fail(deployment, FailureCause::Unhealthy(group), Vec::new()),
                    None => self.put_deployment(deployment),
                }
            }
        }
        Ok(())
    }
}
