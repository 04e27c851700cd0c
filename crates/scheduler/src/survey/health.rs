//! What the reports about an allocation say of its health.

use std::time::Duration;

use drover_model::Timestamp;
use drover_model::alloc::Alloc;
use drover_model::job::Group;
use drover_model::progress::{AllocStatus, TaskPhase, TaskState};

/// Since when every task that is meant to keep running has run; `None` if one does not.
pub(crate) fn running_since(alloc: &Alloc, group: &Group) -> Option<Timestamp> {
    let tasks = &alloc.progress.tasks;
    let keeps_running = |state: &&TaskState| {
        group.task(&state.name).is_some_and(|task| task.lifecycle.as_ref().is_none_or(|lifecycle| lifecycle.sidecar))
    };
    let lasting = || tasks.iter().filter(keeps_running);
    let sound = alloc.is_live()
        && alloc.progress.status == AllocStatus::Running
        && !tasks.iter().any(|task| task.failed)
        && lasting().all(|task| task.phase == TaskPhase::Running);
    sound.then(|| by_leaders_clock(alloc, lasting().filter_map(|task| task.started).max()))
}

/// When it counts as healthy, if it goes on as it is.
pub(crate) fn healthy_at(alloc: &Alloc, group: &Group, min_healthy_time: Duration) -> Option<Timestamp> {
    Some(running_since(alloc, group)? + min_healthy_time)
}

/// Whether stopping it could be a disruption. Word that it has started may still be on its way.
pub(crate) fn may_be_serving(alloc: &Alloc) -> bool {
    let kept_down = alloc.progress.hold.is_some() || alloc.awaits_previous || alloc.is_parked() || alloc.has_started();
    alloc.progress.status != AllocStatus::Pending || !kept_down
}

pub(crate) fn ended_at(alloc: &Alloc) -> Timestamp {
    by_leaders_clock(alloc, alloc.progress.tasks.iter().filter_map(|task| task.finished).max())
}

/// A node's clock may be wrong, but what it reports happened after the placement and before the report.
fn by_leaders_clock(alloc: &Alloc, reported: Option<Timestamp>) -> Timestamp {
    reported.filter(|&at| at >= alloc.created.at).unwrap_or(alloc.modified.at).min(alloc.modified.at)
}
