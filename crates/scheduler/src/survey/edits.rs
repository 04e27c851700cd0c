//! Edits in place that could take copies out of discovery, and so reach them in turn.

use std::time::Duration;

use drover_model::alloc::Alloc;
use drover_model::job::{Group, Service};
use drover_model::service::{Health, Registration};

use super::{Chore, Fate, Subject, Survey};
use crate::recall::Recall;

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
fn trial_time(group: &Group) -> Duration {
    let checks = group.all_services().flat_map(|(_, service)| &service.checks);
    let slowest =
        checks.map(|it| it.interval.saturating_mul(it.failures_before_critical.max(1)).saturating_add(*it.timeout));
    slowest.fold(REPORT_TIME.max(*group.update.min_healthy_time), Duration::max).min(*group.update.healthy_deadline)
}

/// The same, if going from `old` to `new` is such an edit.
pub(crate) fn edit_trial_time(old: &Group, new: &Group) -> Option<Duration> {
    risks_services(old, new).then(|| trial_time(new))
}

impl Survey<'_> {
    /// The copies that wait for such an edit, as chores.
    pub(crate) fn all_edits(&self) -> Vec<Chore> {
        self.awaiting_edit().map(|alloc| Chore::Update(alloc.id)).collect()
    }

    /// Those that are due under the limit of `update`. A copy that nobody is sent to has nothing to lose, and need not
    /// wait.
    pub(crate) fn due_edits(&self, subject: &Subject, recall: &mut Recall) -> Vec<Chore> {
        let serves = |alloc: &&Alloc| alloc.progress.services.iter().any(|it| it.health() == Health::Passing);
        let (mut serving, mut due): (Vec<_>, Vec<_>) = self.awaiting_edit().partition(serves);
        // Copies that this plan updates count against the limit only in the next.
        if due.is_empty() && self.chores.is_empty() && !serving.is_empty() {
            recall.on_report = true;
            // The edit may be the cure of one that ails.
            serving.sort_by_key(|alloc| {
                alloc.progress.services.iter().flat_map(Registration::unhealthy_reasons).next().is_none()
            });
            due.extend(serving.into_iter().take(self.allowance(subject, Some(trial_time(self.group)), recall)));
        }
        due.iter().map(|alloc| Chore::Update(alloc.id)).collect()
    }

    fn awaiting_edit(&self) -> impl Iterator<Item = &Alloc> {
        self.copies.iter().filter(|copy| copy.fate == Fate::AwaitsEdit).filter_map(|copy| copy.head)
    }
}
