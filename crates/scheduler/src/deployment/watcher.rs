//! Checks an active deployment: the health of its allocations, its deadlines, and automatic promotion.

use std::time::Duration;

use drover_model::Timestamp;
use drover_model::alloc::Alloc;
use drover_model::deployment::{
    AllocHealth, Deployment, DeploymentPhase, DeploymentUpdate, FailureCause, GroupDeployment,
};
use drover_model::job::{Group, HealthCheck};

use super::batching_window;
use crate::cluster::Cluster;
use crate::explain::failing_allocs;
use crate::queue::RequeuePolicy;
use crate::reconcile::health::healthy_at;
use crate::reconcile::{DesiredAlloc, Disposition, JobContext, Partition, Reconciler, in_place_health_wait};

/// How many health updates one plan holds, which keeps the plan small.
pub(super) const HEALTH_UPDATES_MAX: usize = 4_000;

/// Whether a running deployment has succeeded. Call this only when nothing is left to stop or place.
pub(crate) fn is_complete(ctx: &JobContext, reconcilers: &[Reconciler]) -> bool {
    ctx.deployment().is_some_and(|deployment| {
        let mut groups = deployment.groups.iter();
        deployment.phase == DeploymentPhase::Running
            && groups.all(|(name, rollout)| group_is_done(ctx, reconcilers, name, rollout))
    })
}

fn group_is_done(ctx: &JobContext, reconcilers: &[Reconciler], name: &str, rollout: &GroupDeployment) -> bool {
    let Some(reconciler) = reconcilers
        .iter()
        .find(|reconciler| reconciler.group.name == name && reconciler.scope.partition == Partition::All)
    else {
        return false;
    };
    let current = ctx.record.current.revision();
    let is_system = ctx.record.job().kind.is_system();
    let has_passed = |alloc: &Alloc| {
        alloc.is_live()
            && alloc.revision == current
            && alloc.health().is_none_or(|health| health == AllocHealth::Healthy)
    };
    // A system job's rollout does not wait for a node that is down, or that lacks capacity for a first allocation.
    let is_required = |desired: &&DesiredAlloc| {
        !is_system || !matches!(desired.disposition, Disposition::Missing | Disposition::Unknown { .. })
    };
    let mut required = reconciler.allocs.iter().filter(is_required).peekable();
    let is_left_over = |alloc: &&Alloc| alloc.is_live() && alloc.revision != current && !alloc.disconnected;
    !rollout.is_canarying()
        && (required.peek().is_some() || reconciler.group.count == 0)
        && required.all(|desired| desired.latest.is_some_and(has_passed))
        && !ctx.allocs_of(reconciler.group).iter().any(is_left_over)
}

pub(super) struct DeploymentWatcher<'r, 'a> {
    pub(super) ctx: &'r JobContext<'a>,
    pub(super) reconcilers: &'r [Reconciler<'a>],
    pub(super) deployment: &'a Deployment,
    pub(super) requeue: &'r mut RequeuePolicy,
}

impl<'r, 'a> DeploymentWatcher<'r, 'a> {
    pub(super) fn step(mut self, cluster: &mut Cluster) -> Option<DeploymentUpdate> {
        let health_update = self.health_update();
        if self.deployment.phase == DeploymentPhase::Paused {
            return health_update;
        }
        match (health_update, self.failure()) {
            (None, None) => self.promotion_is_due().then_some(DeploymentUpdate::Promote),
            (None, Some(cause)) => {
                Some(DeploymentUpdate::Fail { allocs: failing_allocs(self.ctx, cluster, &cause), cause })
            }
            (health_update, None) => health_update,
            (health_update, Some(_)) => {
                // These health updates may be the progress that averts the failure, so apply them first.
                self.requeue.no_later_than(self.ctx.now);
                health_update
            }
        }
    }

    /// The reconcilers that cover the deployment's version, each with its group's part of the deployment.
    fn current_groups(&self) -> impl Iterator<Item = (&'r Reconciler<'a>, &'a GroupDeployment)> + use<'r, 'a> {
        let deployment = self.deployment;
        let current = self.reconcilers.iter().filter(|reconciler| !reconciler.scope.is_established());
        current.filter_map(move |reconciler| Some((reconciler, deployment.groups.get(reconciler.group.name.as_str())?)))
    }

    fn health_update(&mut self) -> Option<DeploymentUpdate> {
        let now = self.ctx.now;
        let mut healthy = Vec::new();
        let mut unhealthy = Vec::new();
        let mut to_come = Vec::new();
        for (reconciler, rollout) in self.current_groups() {
            let earlier = rollout.previous_revision.and_then(|revision| self.ctx.state.version(revision));
            let in_place_wait = earlier
                .and_then(|version| in_place_health_wait(version.job.group(&reconciler.group.name)?, reconciler.group));
            let healthy_before = healthy.len();
            let pending_before = to_come.len();
            for alloc in reconciler.latest_allocs().filter(|alloc| alloc.revision == self.deployment.revision) {
                match self.expected_health(alloc, reconciler.group, in_place_wait) {
                    Some((_, at)) if at > now => to_come.push(at),
                    Some(_) if healthy.len() + unhealthy.len() == HEALTH_UPDATES_MAX => break,
                    Some((AllocHealth::Healthy, _)) => healthy.push(alloc.id),
                    Some(_) => unhealthy.push(alloc.id),
                    None => {}
                }
            }
            // Only a group's last pending allocation, or an unhealthy one, can lead to another step.
            let has_finished_group = healthy.len() > healthy_before && to_come.len() == pending_before;
            if has_finished_group || !unhealthy.is_empty() {
                self.requeue.no_later_than(now);
            }
        }
        if let Some(at) = last_of_burst(&to_come, batching_window(self.ctx)) {
            self.requeue.no_later_than(at);
        }
        (!healthy.is_empty() || !unhealthy.is_empty()).then_some(DeploymentUpdate::SetHealth { healthy, unhealthy })
    }

    /// The health that `alloc` will be given if nothing changes, and when. `in_place_wait` applies if it was updated in
    /// place.
    fn expected_health(
        &self,
        alloc: &Alloc,
        group: &Group,
        in_place_wait: Option<Duration>,
    ) -> Option<(AllocHealth, Timestamp)> {
        let status =
            alloc.deployment_status.filter(|status| status.health == AllocHealth::Pending && alloc.stop.is_none())?;
        let policy = &group.update;
        if alloc.has_ended() || alloc.progress.tasks.iter().any(|task| task.failed) {
            return Some((AllocHealth::Unhealthy, self.ctx.now));
        }
        if policy.health_check == HealthCheck::Manual || !self.ctx.state.node_is_up(alloc.node) {
            return None;
        }
        let in_place_wait = in_place_wait.filter(|_| alloc.created.index < self.deployment.created.index);
        let healthy = healthy_at(alloc, group, policy.health_check, *policy.min_healthy_time)
            .map(|at| self.ctx.after_report_wait(in_place_wait.map_or(at, |time| at.max(alloc.modified.at + time))));
        let has_begun = !alloc.awaits_previous && !alloc.is_parked();
        let deadline = (has_begun && self.deployment.phase == DeploymentPhase::Running)
            .then(|| self.ctx.with_grace(status.since + in_place_wait.unwrap_or_default() + *policy.healthy_deadline));
        match (healthy, deadline) {
            (Some(at), _) if deadline.is_none_or(|deadline| at <= deadline.max(self.ctx.now)) => {
                Some((AllocHealth::Healthy, at))
            }
            _ => Some((AllocHealth::Unhealthy, deadline?)),
        }
    }

    fn failure(&mut self) -> Option<FailureCause> {
        for (reconciler, rollout) in self.current_groups() {
            let name = reconciler.group.name.as_str();
            // Where another node has the image, the refusal is not the last word.
            if rollout.healthy == 0 && self.is_image_refused(reconciler) {
                return Some(FailureCause::ImageRefused(name.into()));
            }
            let is_intolerant = rollout.progress_deadline.is_zero() && rollout.unhealthy > 0;
            if is_intolerant || reconciler.allocs.iter().any(|desired| desired.disposition == Disposition::GivenUp) {
                return Some(FailureCause::Unhealthy(name.into()));
            }
            match rollout.require_progress_by.map(|deadline| self.ctx.with_grace(deadline)) {
                Some(deadline) if deadline > self.ctx.now => self.requeue.no_later_than(deadline),
                Some(_) if !group_is_done(self.ctx, self.reconcilers, name, rollout) => {
                    return Some(FailureCause::NoProgress(name.into()));
                }
                _ => {}
            }
        }
        None
    }

    /// Whether an image of the deployment's version was refused: to a prefetch, or to an allocation that was starting.
    fn is_image_refused(&self, reconciler: &Reconciler) -> bool {
        let revision = self.deployment.revision;
        let prefetches = self.ctx.record.backlog.prefetches.iter();
        let refused = prefetches.filter(|prefetch| prefetch.revision == revision && prefetch.is_refused());
        let mut replaced = refused.filter_map(|prefetch| self.ctx.state.alloc(prefetch.alloc));
        let mut own = reconciler.latest_allocs().filter(|alloc| alloc.revision == revision);
        replaced.any(|alloc| *alloc.group == reconciler.group.name)
            || own.any(|alloc| alloc.progress.tasks.iter().any(|task| task.is_image_refused))
    }

    fn promotion_is_due(&self) -> bool {
        let is_ready = |(reconciler, rollout): (&Reconciler, &GroupDeployment)| {
            let is_passing = |alloc: &&Alloc| {
                let health = healthy_at(alloc, reconciler.group, reconciler.group.update.health_check, Duration::ZERO);
                alloc.is_canary() && alloc.health() == Some(AllocHealth::Healthy) && health.is_some()
            };
            let canaries = reconciler.latest_allocs().filter(|alloc| alloc.revision == self.deployment.revision);
            canaries.filter(is_passing).count() >= rollout.desired_canaries as usize
        };
        let mut canarying = self.current_groups().filter(|(_, rollout)| rollout.is_canarying()).peekable();
        self.deployment.auto_promotes() && canarying.peek().is_some() && canarying.all(is_ready)
    }
}

/// The latest of `moments` that comes within `span` of the first.
fn last_of_burst(moments: &[Timestamp], span: Duration) -> Option<Timestamp> {
    let end = *moments.iter().min()? + span;
    moments.iter().copied().filter(|&at| at <= end).max()
}
