//! A group that takes the place of one that the same edit removed starts only once that one has stopped.

use drover_model::alloc::Alloc;
use drover_model::job::Group;

use super::Subject;
use crate::recall::Recall;

/// The allocations that may still run, of removed groups that never ran beside `group`.
pub(super) fn awaited<'a>(subject: &Subject<'a>, group: &Group, recall: &mut Recall) -> Vec<&'a Alloc> {
    let state = subject.state;
    // An older server could not tell that the job waits, and would take it for dead.
    if subject.assumes_stops || !state.has_volume_records() {
        return Vec::new();
    }
    let is_removed = |name: &str| subject.groups().iter().all(|group| group.name != name);
    let removed = subject.allocs.iter().filter(|(name, _)| is_removed(name)).flat_map(|(_, allocs)| allocs);
    let came_before =
        |alloc: &&Alloc| state.version(alloc.revision).is_some_and(|it| it.job.group(&group.name).is_none());
    let may_run = |alloc: &&Alloc| !alloc.has_ended() || alloc.unconfirmed && subject.is_fenced(alloc);
    let awaited: Vec<_> = removed.copied().filter(may_run).filter(came_before).collect();
    for alloc in awaited.iter().filter(|alloc| alloc.unconfirmed) {
        if let Some(until) = subject.fence_of(alloc).and_then(|fence| fence.until) {
            recall.by(until);
        }
    }
    recall.on_report |= !awaited.is_empty();
    awaited
}
