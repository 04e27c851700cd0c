//! Derives an allocation's health from its node's reports.

use std::time::Duration;

use drover_model::Timestamp;
use drover_model::alloc::Alloc;
use drover_model::alloc::event::TaskEventKind;
use drover_model::alloc::progress::{AllocStatus, TaskPhase, TaskState};
use drover_model::alloc::service::Registration;
use drover_model::job::{Group, HealthCheck, Hook, OnUpdate, Task};

/// Since when all long-running tasks have been running, or `None` if one is not.
pub(crate) fn running_since(alloc: &Alloc, group: &Group) -> Option<Timestamp> {
    let tasks = &alloc.progress.tasks;
    let lasting = || tasks.iter().filter(|state| group.task(&state.name).is_some_and(Task::keeps_running));
    let is_passing = alloc.is_live()
        && alloc.progress.status == AllocStatus::Running
        && !tasks.iter().any(|task| task.failed || is_failing_poststart(task, group))
        && lasting().all(|task| task.phase == TaskPhase::Running);
    is_passing.then(|| clamp_to_leader_clock(alloc, lasting().filter_map(|task| task.started).max()))
}

/// The reported services of the group itself and of its long-running tasks.
fn lasting_registrations<'a>(alloc: &'a Alloc, group: &'a Group) -> impl Iterator<Item = &'a Registration> {
    let lasts = |task: &str| group.task(task).is_some_and(Task::keeps_running);
    alloc.progress.services.iter().filter(move |service| service.task.as_deref().is_none_or(lasts))
}

/// Whether the node has yet to say if one of the allocation's services could be registered.
pub(crate) fn is_registering(alloc: &Alloc, group: &Group) -> bool {
    lasting_registrations(alloc, group).count() < group.lasting_services().count()
}

/// When the allocation counts as healthy, if nothing changes.
pub(crate) fn healthy_at(
    alloc: &Alloc,
    group: &Group,
    by: HealthCheck,
    min_healthy_time: Duration,
) -> Option<Timestamp> {
    let running = running_since(alloc, group)?;
    let since = if by == HealthCheck::Checks { passing_since(alloc, group, running)? } else { running };
    Some(since + min_healthy_time)
}

/// Since when the checks of the long-running tasks have passed. It is never earlier than `running`.
fn passing_since(alloc: &Alloc, group: &Group, running: Timestamp) -> Option<Timestamp> {
    let services = || lasting_registrations(alloc, group);
    let checks = || services().flat_map(|service| &service.checks).filter(|check| check.on_update != OnUpdate::Ignore);
    // A service is reported a moment after its task has started.
    let is_passing = services().filter(|service| service.error.is_none()).count() >= group.lasting_services().count()
        && checks().all(|check| check.allows_rollout());
    is_passing
        .then(|| checks().map(|check| clamp_to_leader_clock(alloc, Some(check.since))).fold(running, Timestamp::max))
}

/// Whether stopping the allocation could disrupt service. A report that it has started may still be in flight.
pub(crate) fn may_be_serving(alloc: &Alloc) -> bool {
    let kept_down =
        alloc.progress.blocker.is_some() || alloc.awaits_previous || alloc.is_parked() || alloc.has_started();
    alloc.progress.status != AllocStatus::Pending || !kept_down
}

pub(crate) fn ended_at(alloc: &Alloc) -> Timestamp {
    clamp_to_leader_clock(alloc, alloc.progress.tasks.iter().filter_map(|task| task.finished).max())
}

/// Clamps a time from a node, whose clock may be wrong, to between the placement and the report.
fn clamp_to_leader_clock(alloc: &Alloc, reported: Option<Timestamp>) -> Timestamp {
    reported.filter(|&at| at >= alloc.created.at).unwrap_or(alloc.modified.at).min(alloc.modified.at)
}

/// Whether a poststart task has yet to start, or is being retried. One that is still in its first attempt may be meant
/// to run for long, and holds nothing up.
fn is_failing_poststart(state: &TaskState, group: &Group) -> bool {
    let lifecycle = group.task(&state.name).and_then(|task| task.lifecycle.as_ref());
    if !lifecycle.is_some_and(|lifecycle| lifecycle.hook == Hook::Poststart && !lifecycle.sidecar) {
        return false;
    }
    let last_exit = state.events.iter().rev().find_map(|event| match event.kind {
        TaskEventKind::Terminated(exit) => Some(exit),
        _ => None,
    });
    match state.phase {
        TaskPhase::Pending => true,
        TaskPhase::Running => last_exit.is_some_and(|exit| !exit.is_success()),
        TaskPhase::Dead => false,
    }
}
