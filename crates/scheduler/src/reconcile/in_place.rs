//! Edits in place that could take copies out of discovery, and so reach them in turn.

use std::time::Duration;

use drover_model::alloc::Alloc;
use drover_model::job::{Group, Service};
use drover_model::service::{Health, Registration};

use super::{AllocAction, Disposition, JobContext, Reconciler};
use crate::queue::RequeuePolicy;

/// How long a node is given to take up an edit and report on it.
pub(super) const REPORT_TIME: Duration = Duration::from_secs(1);

/// Whether a service has changed in a way that may turn out wrong on a node. Removing one cannot harm the others,
/// and nor can adding one, unless its checks restart tasks.
pub(super) fn risks_services(old: &Group, new: &Group) -> bool {
    let [old, new] = [old, new].map(|group| group.all_services().map(|(_, it)| fallible_part(it)).collect::<Vec<_>>());
    let has_lost_one = old.iter().any(|it| !new.contains(it));
    let restarts = |it: &Service| it.checks.iter().any(|check| it.restart_of(check).is_some());
    new.iter().any(|it| !old.contains(it) && (has_lost_one || restarts(it)))
}

/// Tags and meta with nothing to fill in cannot fail.
fn fallible_part(service: &Service) -> Service {
    let mut service = service.clone();
    service.tags.retain(|tag| tag.contains("${"));
    service.tags.sort();
    service.meta.retain(|key, text| key.contains("${") || text.contains("${"));
    service
}

/// How long a copy must go unreported after such an edit. Its checks keep their health through it, so until each has
/// had the time to fail, that health may be the earlier version's.
fn check_settle_time(group: &Group) -> Duration {
    let checks = group.all_services().flat_map(|(_, service)| &service.checks);
    let slowest =
        checks.map(|it| it.interval.saturating_mul(it.failures_before_critical.max(1)).saturating_add(*it.timeout));
    slowest.fold(REPORT_TIME.max(*group.update.min_healthy_time), Duration::max).min(*group.update.healthy_deadline)
}

/// The same, if going from `old` to `new` is such an edit.
pub(crate) fn in_place_health_wait(old: &Group, new: &Group) -> Option<Duration> {
    risks_services(old, new).then(|| check_settle_time(new))
}

impl Reconciler<'_> {
    /// The copies that wait for such an edit, as chores.
    pub(crate) fn all_in_place_updates(&self) -> Vec<AllocAction> {
        self.awaiting_in_place_update().map(|alloc| AllocAction::Update(alloc.id)).collect()
    }

    /// Those that are due under the limit of `update`. A copy that nobody is sent to has nothing to lose, and need not
    /// wait.
    pub(crate) fn due_in_place_updates(&self, ctx: &JobContext, requeue: &mut RequeuePolicy) -> Vec<AllocAction> {
        let serves = |alloc: &&Alloc| alloc.progress.services.iter().any(|it| it.health() == Health::Passing);
        let (mut serving, mut due): (Vec<_>, Vec<_>) = self.awaiting_in_place_update().partition(serves);
        // Copies that this plan updates count against the limit only in the next.
        if due.is_empty() && self.actions.is_empty() && !serving.is_empty() {
            requeue.on_report = true;
            // The edit may be the cure of one that ails.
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
