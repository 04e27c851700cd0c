//! Holds back a renamed group until the allocations under its old name have stopped.

use drover_model::alloc::Alloc;
use drover_model::job::Group;

use super::JobContext;
use crate::queue::RequeuePolicy;

/// The allocations that may still run, of removed groups that never ran beside `group`.
pub(super) fn awaited<'a>(ctx: &JobContext<'a>, group: &Group, requeue: &mut RequeuePolicy) -> Vec<&'a Alloc> {
    let state = ctx.state;
    // Under format 2 the backlog cannot record the wait, so the job would appear dead.
    if ctx.assumes_stops || !state.has_volume_records() {
        return Vec::new();
    }
    let is_removed = |name: &str| ctx.groups().iter().all(|group| group.name != name);
    let removed = ctx.allocs.iter().filter(|(name, _)| is_removed(name)).flat_map(|(_, allocs)| allocs);
    let came_before =
        |alloc: &&Alloc| state.version(alloc.revision).is_some_and(|version| version.job.group(&group.name).is_none());

    let awaited: Vec<_> = removed.copied().filter(|alloc| ctx.may_be_running(alloc)).filter(came_before).collect();
    for alloc in awaited.iter().filter(|alloc| alloc.unconfirmed) {
        if let Some(until) = ctx.fence_of(alloc).and_then(|fence| fence.until) {
            requeue.no_later_than(until);
        }
    }
    requeue.on_report |= !awaited.is_empty();
    awaited
}
