//! Deployments, by id, version and job. `updates` applies the steps of plans, and `commands` those of users.

mod commands;
mod updates;

use std::ops::RangeBounds;
use std::sync::Arc;

use drover_model::alloc::Alloc;
use drover_model::deployment::{Deployment, DeploymentPhase};
use drover_model::eval::{Eval, EvalStatus};
use drover_model::version::Revision;
use drover_model::{DeploymentId, Index, JobKey};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

pub use self::commands::{DeploymentAction, DeploymentCommand, DeploymentRejection, Resubmission};
use crate::multi_index::MultiIndex;
use crate::{Change, JobRecord, State, Txn};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub(crate) struct Deployments {
    pub(crate) by_id: OrdMap<DeploymentId, Arc<Deployment>>,
    by_revision: OrdMap<Revision, DeploymentId>,
    by_job: MultiIndex<JobKey, Revision>,
    pub(crate) modified: Index,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    deployments: Vec<Arc<Deployment>>,
    modified: Index,
}

impl From<Deployments> for Stored {
    fn from(table: Deployments) -> Self {
        Self { deployments: table.by_id.values().cloned().collect(), modified: table.modified }
    }
}

impl From<Stored> for Deployments {
    fn from(stored: Stored) -> Self {
        let mut table = Self { modified: stored.modified, ..Self::default() };
        for deployment in stored.deployments {
            table.insert(deployment);
        }
        table
    }
}

impl Deployments {
    pub(crate) fn is_unused(&self) -> bool {
        self.modified == Index::default()
    }

    fn insert(&mut self, deployment: Arc<Deployment>) -> Option<Arc<Deployment>> {
        let before = self.by_id.insert(deployment.id, deployment.clone());
        if before.is_none() {
            self.by_revision.insert(deployment.revision, deployment.id);
            self.by_job.insert(&deployment.job, deployment.revision);
        }
        before
    }
}

impl State {
    pub fn deployment(&self, id: DeploymentId) -> Option<&Arc<Deployment>> {
        self.deployments.by_id.get(&id)
    }

    /// The deployments whose ids lie in `ids`, in order of id.
    pub fn deployments(&self, ids: impl RangeBounds<DeploymentId>) -> impl Iterator<Item = &Arc<Deployment>> {
        self.deployments.by_id.range(ids).map(|(_, deployment)| deployment)
    }

    pub fn deployment_for(&self, revision: Revision) -> Option<&Arc<Deployment>> {
        self.deployment(*self.deployments.by_revision.get(&revision)?)
    }

    /// Oldest first, including those of a purged job of the same name.
    pub fn deployments_of_job(&self, job: &JobKey) -> impl Iterator<Item = &Arc<Deployment>> + use<'_> {
        self.deployments.by_job.members(job).filter_map(|revision| self.deployment_for(revision))
    }

    pub fn latest_deployment(&self, job: &JobKey) -> Option<&Arc<Deployment>> {
        let created = self.job(job)?.created.index;
        self.latest_begun(job, self.index()).filter(|deployment| deployment.created.index > created)
    }

    fn latest_begun(&self, job: &JobKey, by: Index) -> Option<&Arc<Deployment>> {
        let revisions = self.deployments.by_job.members_down_from(job, Revision(by));
        revisions.filter_map(|revision| self.deployment_for(revision)).find(|deployment| deployment.created.index <= by)
    }

    /// The job's active deployment, which is always that of its current version.
    pub fn active_deployment(&self, job: &JobKey) -> Option<&Arc<Deployment>> {
        self.deployment_for(self.job(job)?.current.revision()).filter(|deployment| deployment.is_active())
    }

    pub fn deployment_of(&self, alloc: &Alloc) -> Option<&Arc<Deployment>> {
        alloc.deployment_status.and_then(|_| self.deployment_for(alloc.revision))
    }

    /// The deployment that was active when `eval` was completed.
    pub fn deployment_answering(&self, eval: &Eval) -> Option<&Arc<Deployment>> {
        let latest =
            self.latest_begun(&eval.job, eval.modified.index).filter(|_| eval.status != EvalStatus::Pending)?;
        (latest.is_active() || latest.modified.index > eval.created.index).then_some(latest)
    }

    /// Whether `alloc` is the latest at an index that an unfinished rollout may still run in the established version.
    pub(crate) fn is_kept_for_rollout(&self, record: &JobRecord, alloc: &Alloc) -> bool {
        let unfinished = self
            .deployment_for(record.current.revision())
            .filter(|deployment| deployment.phase != DeploymentPhase::Successful);
        let rollout = unfinished.and_then(|deployment| deployment.groups.get(&alloc.group));
        alloc.next.is_none() && rollout.is_some_and(|rollout| rollout.previous_revision == Some(alloc.revision))
    }

    /// Whether `deployment` belongs to its job's current version.
    pub(crate) fn is_current_deployment(&self, deployment: &Deployment) -> bool {
        self.job(&deployment.job).is_some_and(|record| record.current.revision() == deployment.revision)
    }
}

impl Txn<'_> {
    /// Every deployment is written here.
    fn put_deployment(&mut self, deployment: Deployment) {
        let after = Arc::new(Deployment { modified: self.now, ..deployment });
        let before = self.state.deployments.insert(after.clone());
        self.state.deployments.modified = self.now.index;
        self.touch_job(&after.job);
        self.emit_deployment_event(before.as_deref(), &after);
        self.changes.push(Change::Deployment { before, after: Some(after) });
    }

    /// Cancels the deployment of a version that is about to be replaced.
    pub(crate) fn cancel_deployment(&mut self, job: &JobKey, stopped: bool) {
        if let Some(deployment) = self.state.active_deployment(job) {
            let phase = if stopped { DeploymentPhase::JobStopped } else { DeploymentPhase::Superseded };
            self.put_deployment(Deployment { phase, ..Deployment::clone(deployment) });
        }
    }

    pub(crate) fn remove_deployment(&mut self, id: DeploymentId) {
        let table = &mut self.state.deployments;
        let Some(deployment) = table.by_id.remove(&id) else { return };
        table.by_revision.remove(&deployment.revision);
        table.by_job.remove(&deployment.job, deployment.revision);
        table.modified = self.now.index;
        self.touch_job(&deployment.job);
        self.changes.push(Change::Deployment { before: Some(deployment), after: None });
    }
}
