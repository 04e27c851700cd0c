//! Applies the steps of a deployment, for a plan or for a user.

use std::collections::BTreeMap;
use std::sync::Arc;

use drover_model::alloc::{Alloc, StopCause};
use drover_model::deployment::{
    AllocHealth, Deployment, DeploymentFailure, DeploymentPhase, DeploymentRole, DeploymentStatus, DeploymentUpdate,
    FailureCause, Revert,
};
use drover_model::plan::Plan;
use drover_model::reason::AllocWhy;
use drover_model::version::JobVersion;
use drover_model::{AllocId, Format, JobKey};

use super::Resubmission;
use crate::{Change, State, Txn};

impl State {
    /// The live canaries of one group.
    pub(super) fn canaries<'a>(&'a self, deployment: &'a Deployment, group: &str) -> impl Iterator<Item = &'a Alloc> {
        let placed = deployment.groups.get(group).into_iter().flat_map(|rollout| &rollout.canaries);
        placed
            .filter_map(|&id| self.alloc(id))
            .map(|alloc| &**alloc)
            .filter(|alloc| alloc.is_live() && alloc.next.is_none())
    }

    /// The latest stable version before the current one that can still be run.
    fn fallback(&self, job: &JobKey) -> Option<&Arc<JobVersion>> {
        let is_allowed = |job| self.format() < Format::Three || self.check_capabilities(job).is_ok();
        self.stable_versions(job)
            .find(|version| self.check_submission(&version.job, None).is_ok() && is_allowed(&version.job))
    }

    /// The stable versions before the current one, newest first.
    fn stable_versions(&self, job: &JobKey) -> impl Iterator<Item = &Arc<JobVersion>> + use<'_> {
        self.job(job).into_iter().flat_map(|record| {
            self.history(record).skip(1).filter(|version| record.is_stable(version.revision()) && !version.stopped)
        })
    }

    /// Why a job has no [`Self::fallback`].
    fn lack_of_fallback(&self, job: &JobKey) -> Revert {
        match self.stable_versions(job).next() {
            Some(refused) if self.format() >= Format::Three => Revert::Refused(refused.number),
            _ => Revert::NoStableVersion,
        }
    }
}

impl Txn<'_> {
    pub(crate) fn apply_deployment_update(&mut self, plan: &Plan, step: &DeploymentUpdate) {
        match (step, self.state.active_deployment(&plan.job).map(|active| Deployment::clone(active))) {
            (DeploymentUpdate::Open { id, groups, stable_revision: proven }, None) => {
                if let Some(record) = self.touch_job(&plan.job) {
                    record.stable.extend(proven);
                }
                self.put_deployment(Deployment {
                    id: *id,
                    job: plan.job.clone(),
                    revision: plan.revision,
                    version: self.state.version(plan.revision).map_or(0, |version| version.number),
                    phase: DeploymentPhase::Running,
                    groups: groups.clone(),
                    created: self.now,
                    modified: self.now,
                });
            }
            (DeploymentUpdate::SetHealth { healthy, unhealthy }, Some(mut deployment)) => {
                self.set_alloc_health(&mut deployment, healthy, unhealthy);
                self.put_deployment(deployment);
            }
            (DeploymentUpdate::Promote, Some(deployment)) => self.promote(deployment, &[]),
            (DeploymentUpdate::Succeed, Some(deployment)) => self.succeed(deployment),
            (DeploymentUpdate::Fail { cause, allocs }, Some(deployment)) => {
                self.fail(deployment, cause.clone(), allocs.clone())
            }
            (DeploymentUpdate::Open { .. }, Some(_)) | (_, None) => {}
        }
    }

    /// The deployment status for an allocation of `group` that starts running its job's current version now.
    pub(crate) fn initial_deployment_status(
        &self,
        job: &JobKey,
        group: &str,
        as_canary: bool,
    ) -> Option<DeploymentStatus> {
        let rollout = self.state.active_deployment(job)?.groups.get(group)?;
        let role = if as_canary && rollout.is_canarying() { DeploymentRole::Canary } else { DeploymentRole::Regular };
        Some(DeploymentStatus { health: AllocHealth::Pending, role, since: self.now.at })
    }

    /// Counts the allocations that `plan` has added to the active deployment.
    pub(crate) fn count_deployment_placements(&mut self, plan: &Plan) {
        let Some(before) = self.state.active_deployment(&plan.job) else { return };
        let mut deployment = Deployment::clone(before);
        let added = plan.update.iter().chain(plan.place.iter().map(|new| &new.id));
        for alloc in added.filter_map(|&id| self.state.alloc(id)).filter(|alloc| alloc.deployment_status.is_some()) {
            let Some(rollout) = deployment.groups.get_mut(&alloc.group) else { continue };
            rollout.placed += 1;
            rollout.canaries.extend(alloc.is_canary().then_some(alloc.id));
            if rollout.require_progress_by.is_none() {
                rollout.renew_deadline(self.now.at);
            }
        }
        // A prefetch that never ends must fail the deployment, as an allocation that never starts does.
        let prefetches = plan.backlog.iter().flat_map(|backlog| &backlog.prefetches);
        for prefetch in prefetches.filter(|prefetch| prefetch.revision == deployment.revision) {
            let rollout = self.state.alloc(prefetch.alloc).and_then(|alloc| deployment.groups.get_mut(&alloc.group));
            if let Some(rollout) = rollout.filter(|rollout| rollout.require_progress_by.is_none()) {
                rollout.renew_deadline(self.now.at);
            }
        }
        if deployment != **before {
            self.put_deployment(deployment);
        }
    }

    pub(super) fn set_alloc_health(&mut self, deployment: &mut Deployment, healthy: &[AllocId], unhealthy: &[AllocId]) {
        let now = self.now.at;
        for (ids, health) in [(healthy, AllocHealth::Healthy), (unhealthy, AllocHealth::Unhealthy)] {
            for &id in ids {
                let Some(alloc) = self.state.alloc(id) else { continue };
                let status = alloc.deployment_status.filter(|status| status.health != health);
                let Some((status, rollout)) = status.zip(deployment.groups.get_mut(&alloc.group)) else { continue };
                rollout.healthy = rollout.healthy.saturating_sub((status.health == AllocHealth::Healthy).into());
                rollout.unhealthy = rollout.unhealthy.saturating_sub((status.health == AllocHealth::Unhealthy).into());
                *(if health == AllocHealth::Healthy { &mut rollout.healthy } else { &mut rollout.unhealthy }) += 1;
                match health {
                    AllocHealth::Healthy if rollout.healthy >= rollout.target() => rollout.require_progress_by = None,
                    AllocHealth::Unhealthy if rollout.require_progress_by.is_some() => {}
                    _ => rollout.renew_deadline(now),
                }
                self.edit_alloc(id, |alloc| {
                    alloc.deployment_status = Some(DeploymentStatus { health, since: now, ..status })
                });
            }
        }
    }

    /// Promotes the canaries of these groups, or of all if none is named.
    pub(super) fn promote(&mut self, mut deployment: Deployment, groups: &[String]) {
        let chosen = deployment.groups.iter().filter(|(name, rollout)| {
            rollout.is_canarying() && (groups.is_empty() || groups.iter().any(|group| **group == ***name))
        });
        for group in chosen.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.replace_with_canaries(&deployment, &group);
            if let Some(rollout) = deployment.groups.get_mut(&group) {
                rollout.promoted = true;
                rollout.renew_deadline(self.now.at);
            }
        }
        self.put_deployment(deployment);
    }

    /// Makes each canary the successor of the allocation with its index. A later plan stops that allocation.
    fn replace_with_canaries(&mut self, deployment: &Deployment, group: &str) {
        let canaries: Vec<_> = self.state.canaries(deployment, group).map(|alloc| (alloc.index, alloc.id)).collect();
        if self.state.job(&deployment.job).is_some_and(|record| !record.job().kind.is_system()) {
            let by_index: BTreeMap<_, _> = canaries.iter().copied().collect();
            let replaced = self.state.allocs_of_job(&deployment.job).filter(|alloc| {
                *alloc.group == *group
                    && alloc.next.is_none()
                    && !alloc.is_canary()
                    && alloc.stop != Some(StopCause::Duplicate)
            });
            let successions: Vec<_> = replaced.filter_map(|old| Some((old.id, *by_index.get(&old.index)?))).collect();
            for (old, canary) in successions {
                self.edit_alloc(old, |alloc| alloc.next = Some(canary));
            }
        }
        let since = self.now.at;
        for (_, id) in canaries {
            self.edit_alloc(id, |alloc| {
                alloc.deployment_status = alloc.deployment_status.map(|status| DeploymentStatus {
                    role: DeploymentRole::Promoted,
                    since,
                    ..status
                })
            });
        }
    }

    /// Resumes a paused deployment, and restarts all of its deadlines.
    pub(super) fn resume(&mut self, mut deployment: Deployment) {
        let now = self.now.at;
        let awaits_health =
            |alloc: &&Arc<Alloc>| alloc.revision == deployment.revision && alloc.health() == Some(AllocHealth::Pending);
        let pending: Vec<_> =
            self.state.allocs_of_job(&deployment.job).filter(awaits_health).map(|alloc| alloc.id).collect();
        for id in pending {
            self.edit_alloc(id, |alloc| alloc.start_health_wait(now));
        }
        let timed = deployment.groups.values_mut().filter(|rollout| rollout.require_progress_by.is_some());
        for rollout in timed {
            rollout.renew_deadline(now);
        }
        self.put_deployment(Deployment { phase: DeploymentPhase::Running, ..deployment });
    }

    fn succeed(&mut self, mut deployment: Deployment) {
        let Some(record) = self.touch_job(&deployment.job) else { return };
        record.stable.insert(deployment.revision);
        for rollout in deployment.groups.values_mut() {
            rollout.require_progress_by = None;
            // The number of nodes may have changed, and some may have lacked capacity.
            if record.job().kind.is_system() {
                rollout.desired_total = rollout.healthy;
            }
        }
        self.put_deployment(Deployment { phase: DeploymentPhase::Successful, ..deployment });
    }

    pub(super) fn fail(&mut self, deployment: Deployment, cause: FailureCause, allocs: Vec<AllocWhy>) {
        let job = deployment.job.clone();
        let reverts = match cause.group() {
            Some(group) => deployment.groups.get(group).is_some_and(|rollout| rollout.auto_revert),
            None => deployment.groups.values().any(|rollout| rollout.auto_revert),
        };
        let stable = self.state.fallback(&job).cloned();
        let revert = reverts.then(|| match &stable {
            None => self.state.lack_of_fallback(&job),
            Some(stable) if self.state.job(&job).is_some_and(|record| *record.job() == stable.job) => {
                Revert::SameAs(stable.number)
            }
            Some(stable) => Revert::To(stable.number),
        });
        let phase = DeploymentPhase::Failed(Box::new(DeploymentFailure { cause, allocs, revert }));
        self.put_deployment(Deployment { phase, ..deployment });
        if let (Some(Revert::To(_)), Some(stable)) = (revert, stable) {
            self.resubmit(&stable.job, &stable.source, Resubmission::Revert);
            self.mark_unplanned(&job);
            self.changes.push(Change::Job(job));
        }
    }
}
