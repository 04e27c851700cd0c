//! In-place updates that could take allocations out of service discovery, and so are rolled out gradually.

use std::time::Duration;

use drover_model::alloc::Alloc;
use drover_model::alloc::service::{Health, Registration};
use drover_model::job::{Group, Service};

use super::{AllocAction, Disposition, JobContext, Reconciler};
use crate::queue::RequeuePolicy;

/// How long a node is given to apply an update and report on it.
pub(super) const REPORT_TIME: Duration = Duration::from_secs(1);

/// Whether a service has changed in a way that may fail on a node. Removing a service cannot harm the others, and
/// neither can adding one, unless its checks restart tasks.
pub(super) fn risks_services(old: &Group, new: &Group) -> bool {
    let [old, new] =
        [old, new].map(|group| group.all_services().map(|(_, service)| fallible_part(service)).collect::<Vec<_>>());
    let has_lost_one = old.iter().any(|service| !new.contains(service));
    let restarts = |service: &Service| service.checks.iter().any(|check| service.restart_of(check).is_some());
    new.iter().any(|service| !old.contains(service) && (has_lost_one || restarts(service)))
}

/// The service without its literal tags and meta, which cannot fail.
fn fallible_part(service: &Service) -> Service {
    let mut service = service.clone();
    service.tags.retain(|tag| tag.contains("${"));
    service.tags.sort();
    service.meta.retain(|key, text| key.contains("${") || text.contains("${"));
    service
}

/// How long an allocation must go without a new report after such an update. Checks keep their status through an
/// update, so until each has had time to fail, the status may be the old version's.
fn check_settle_time(group: &Group) -> Duration {
    let checks = group.all_services().flat_map(|(_, service)| &service.checks);
    let slowest = checks.map(|check| {
        check.interval.saturating_mul(check.failures_before_critical.max(1)).saturating_add(*check.timeout)
    });
    slowest.fold(REPORT_TIME.max(*group.update.min_healthy_time), Duration::max).min(*group.update.healthy_deadline)
}

/// [`check_settle_time`], if the update from `old` to `new` is risky.
pub(crate) fn in_place_health_wait(old: &Group, new: &Group) -> Option<Duration> {
    risks_services(old, new).then(|| check_settle_time(new))
}

impl Reconciler<'_> {
    /// An update for every allocation that is waiting for one.
    pub(crate) fn all_in_place_updates(&self) -> Vec<AllocAction> {
        self.awaiting_in_place_update().map(|alloc| AllocAction::Update(alloc.id)).collect()
    }

    /// The updates that `update.max_parallel` allows now. An allocation with no passing service need not wait, since it
    /// has no traffic to lose.
    pub(crate) fn due_in_place_updates(&self, ctx: &JobContext, requeue: &mut RequeuePolicy) -> Vec<AllocAction> {
        let serves = |alloc: &&Alloc| alloc.progress.services.iter().any(|service| service.health() == Health::Passing);
        let (mut serving, mut due): (Vec<_>, Vec<_>) = self.awaiting_in_place_update().partition(serves);
        // Updates in this plan count against the limit only in the next pass, so a plan with any takes no more.
        if due.is_empty() && self.actions.is_empty() && !serving.is_empty() {
            requeue.on_report = true;
            // Unhealthy allocations go first, since the update may be the fix.
            serving.sort_by_key(|alloc| {
                alloc.progress.services.iter().flat_map(Registration::unhealthy_reasons).next().is_none()
            });
            due.extend(serving.into_iter().take(self.budget(ctx, Some(check_settle_time(self.group)), requeue)));
        }
        due.iter().map(|alloc| AllocAction::Update(alloc.id)).collect()
    }

    fn awaiting_in_place_update(&self) -> impl Iterator<Item = &Alloc> {
        self.allocs
            .iter()
            .filter(|desired| desired.disposition == Disposition::AwaitsInPlaceUpdate)
            .filter_map(|desired| desired.latest)
    }
}
