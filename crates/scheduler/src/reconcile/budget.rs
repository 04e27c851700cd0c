//! How many allocations may be disrupted now, under the `update` and `migrate` blocks.

use std::time::Duration;

use drover_model::Timestamp;
use drover_model::alloc::{Alloc, StopCause};
use drover_model::deployment::AllocHealth;
use drover_model::job::HealthCheck;

use super::health::{healthy_at, running_since};
use super::{AllocAction, JobContext, Reconciler};
use crate::queue::RequeuePolicy;

impl Reconciler<'_> {
    /// How many more running allocations may be replaced by the current version.
    ///
    /// An allocation of that version counts against the limit until it is healthy, so a bad version takes down at most
    /// `max_parallel`. One that waits for a template input halts the rollout, since the next would wait too.
    pub(crate) fn update_budget(&self, ctx: &JobContext, requeue: &mut RequeuePolicy) -> usize {
        let is_waiting =
            |alloc: &Alloc| alloc.revision == self.scope.version.revision() && alloc.is_live() && alloc.is_parked();
        if self.latest_allocs().any(is_waiting) { 0 } else { self.budget(ctx, None, requeue) }
    }

    /// With `quiet_time`, an allocation counts as healthy only once it has been unchanged for that long.
    pub(super) fn budget(&self, ctx: &JobContext, quiet_time: Option<Duration>, requeue: &mut RequeuePolicy) -> usize {
        let policy = &self.group.update;
        if policy.max_parallel == 0 || ctx.record.job().kind.is_batch() {
            return usize::MAX;
        }
        let mut not_yet_healthy = 0;
        for alloc in self.latest_allocs() {
            let healthy_at = if alloc.revision == self.scope.version.revision() {
                self.update_healthy_at(ctx, alloc, quiet_time)
            } else if alloc.is_live() && is_restarting(alloc) {
                None
            } else {
                continue;
            };
            if healthy_at.is_none_or(|at| at > ctx.now) {
                if let Some(at) = healthy_at {
                    requeue.no_later_than(at);
                }
                not_yet_healthy += 1;
            }
        }
        (policy.max_parallel as usize).saturating_sub(not_yet_healthy)
    }

    /// When an allocation of the current version stops counting against `update.max_parallel`, if nothing changes.
    fn update_healthy_at(&self, ctx: &JobContext, alloc: &Alloc, quiet_time: Option<Duration>) -> Option<Timestamp> {
        let policy = &self.group.update;
        let time = policy.step_time(self.scope.version.job.kind.is_system());
        let healthy_at = healthy_at(alloc, self.group, policy.health_check, *time).filter(|_| !is_restarting(alloc))?;
        match (alloc.deployment_status.map(|quiet_time| (quiet_time.health, quiet_time.since)), policy.health_check) {
            (Some((AllocHealth::Unhealthy, _)), _) | (Some((AllocHealth::Pending, _)), HealthCheck::Manual) => None,
            (Some((AllocHealth::Healthy, since)), HealthCheck::Manual) => Some(since),
            (Some((AllocHealth::Healthy, _)), _) => Some(healthy_at),
            _ => Some(ctx.after_report_wait(
                quiet_time.map_or(healthy_at, |quiet_time| healthy_at.max(alloc.modified.at + quiet_time)),
            )),
        }
    }

    /// How many more running allocations may be taken off their nodes.
    ///
    /// A replacement counts against the limit until it is healthy or past its deadline. A system job's stopped
    /// allocation counts until it has ended.
    pub(crate) fn migrate_budget(&self, ctx: &JobContext, requeue: &mut RequeuePolicy) -> usize {
        let policy = &self.group.migrate;
        let mut moving = 0;
        if ctx.record.job().kind.is_system() {
            let stopping = |alloc: &&&Alloc| {
                matches!(alloc.stop, Some(StopCause::NoLongerMatches | StopCause::Drained)) && !alloc.has_ended()
            };
            moving = ctx.allocs_of(self.group).iter().filter(stopping).count();
        } else {
            for alloc in
                self.latest_allocs().chain(self.others.iter().copied()).filter(|alloc| alloc.previous.is_some())
            {
                let deadline = alloc.created.at + *policy.healthy_deadline;
                let settled_at = healthy_at(alloc, self.group, policy.health_check, *policy.min_healthy_time)
                    .map_or(deadline, |at| at.min(deadline));
                if settled_at > ctx.now {
                    requeue.no_later_than(settled_at);
                    moving += 1;
                }
            }
        }
        (policy.max_parallel.max(1) as usize).saturating_sub(moving)
    }

    /// Allows some of the allocations whose templates have changed to restart in place.
    ///
    /// A restarted allocation counts against `update.max_parallel` until it is healthy, even if it fails and is
    /// replaced, so a bad file takes down at most that many. An unhealthy one need not wait, since the change may be
    /// the fix.
    pub(crate) fn restarts(&self, ctx: &JobContext, requeue: &mut RequeuePolicy) -> Vec<AllocAction> {
        let policy = &self.group.update;
        let live = || self.latest_allocs().filter(|alloc| alloc.is_live());
        let asks = |alloc: &&Alloc| alloc.progress.restart_turn > Some(alloc.restart_turn);
        let healthy_at = |alloc| healthy_at(alloc, self.group, policy.health_check, *policy.min_healthy_time);
        let (mut healthy, mut due): (Vec<_>, Vec<_>) =
            live().filter(asks).partition(|alloc| healthy_at(alloc).is_some());
        if due.is_empty() && !healthy.is_empty() {
            let mut budget = if policy.max_parallel == 0 { usize::MAX } else { policy.max_parallel as usize };
            let is_rolling = ctx.deployment().is_some_and(|deployment| deployment.is_active());
            let awaits_health = |alloc: &Alloc| is_rolling && alloc.health() == Some(AllocHealth::Pending);
            let may_have_new_file = |alloc: &&Alloc| {
                if alloc.is_live() {
                    let started_with_it = (alloc.previous.is_some() || awaits_health(alloc)) && !asks(alloc);
                    return alloc.restart_turn > 0 || started_with_it;
                }
                let has_failed = alloc.stop.is_none() && !ctx.record.job().kind.is_batch();
                has_failed && (alloc.restart_turn > 0 || alloc.previous.is_some())
            };
            for alloc in self.latest_allocs().filter(may_have_new_file) {
                let healthy_at = healthy_at(alloc).filter(|_| !is_restarting(alloc));
                if healthy_at.is_none_or(|at| at > ctx.now) {
                    if let Some(at) = healthy_at {
                        requeue.no_later_than(at);
                    }
                    budget = budget.saturating_sub(1);
                }
            }
            requeue.on_report = true;
            // Longest running first, so that inputs which keep changing do not restart the same allocations every time.
            healthy.sort_by_cached_key(|alloc| running_since(alloc, self.group));
            due.extend(healthy.into_iter().take(budget));
        }
        due.iter().map(|alloc| AllocAction::Restart(alloc.id)).collect()
    }
}

/// Whether the allocation has been allowed to restart in place, and has not finished doing so.
fn is_restarting(alloc: &Alloc) -> bool {
    alloc.progress.restart_turn == Some(alloc.restart_turn)
}
