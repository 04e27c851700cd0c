//! Works out one allocation's condition from its disposition and its node's reports.

use drover_model::alloc::Alloc;
use drover_model::alloc::event::TaskEventKind;
use drover_model::alloc::progress::{AllocStatus, TaskPhase, TaskState};
use drover_model::job::UnitState;
use drover_model::reason::{AllocCondition, MoveBlocker, TaskFailure};

use crate::cluster::Cluster;
use crate::reconcile::{Disposition, JobContext, Reconciler};
use crate::unplaced::broken;

/// `cannot_move` says whether the group has allocations that no other node can take. The caller fills in `preferred`.
pub(super) fn alloc_condition(
    ctx: &JobContext,
    reconciler: &Reconciler,
    cluster: &Cluster,
    alloc: &Alloc,
    disposition: &Disposition,
    cannot_move: bool,
) -> AllocCondition {
    let failure =
        || alloc.progress.tasks.iter().filter(|task| task.failed).chain(&alloc.progress.tasks).find_map(last_failure);
    let timed_out = alloc.progress.timed_out;
    match (disposition, alloc.stop) {
        (Disposition::Succeeded, _) => AllocCondition::Succeeded,
        (_, Some(cause)) => AllocCondition::Stopped(cause),
        (Disposition::Failed(retry), _) => {
            AllocCondition::Failed { failure: failure(), retry_in: Some(retry.at.since(ctx.now)), timed_out }
        }
        (Disposition::GivenUp, _) => AllocCondition::Failed { failure: failure(), retry_in: None, timed_out },
        _ if !ctx.state.node_is_up(alloc.node) => AllocCondition::Unknown,
        (&Disposition::Misplaced { rule, stays }, _) => match (reported(alloc), cluster.slot(alloc.node)) {
            (AllocCondition::Running { .. }, Some(slot)) => AllocCondition::Misplaced {
                broken: broken(&reconciler.rules[rule].0, cluster.row(slot)),
                stays: match stays {
                    Some(stays) => stays,
                    None if ctx.record.job().kind.is_system() => MoveBlocker::StopsInTurn,
                    None if cannot_move => MoveBlocker::NowhereToGo,
                    None => MoveBlocker::MovesInTurn,
                },
            },
            (condition, _) => condition,
        },
        _ => match (reported(alloc), &ctx.record.job().unit) {
            (running @ AllocCondition::Running { .. }, Some(unit)) => match alloc.progress.unit() {
                Some(status) if status.state == unit.state || *disposition == Disposition::Outdated => {
                    let runs = status.state == UnitState::Launched && status.is_active();
                    if runs { running } else { AllocCondition::Unit(status.clone()) }
                }
                _ => AllocCondition::Starting,
            },
            (condition, _) => condition,
        },
    }
}

/// A sentence for each template that can no longer be rendered, in the tasks that have not ended.
pub(super) fn stale_templates(alloc: &Alloc) -> impl Iterator<Item = String> {
    let tasks = alloc.progress.tasks.iter().filter(|task| alloc.is_live() && task.phase != TaskPhase::Dead);
    tasks.flat_map(|task| task.stale_templates.iter().map(|problem| format!("Task {:?}: {problem}", task.name)))
}

fn is_restarting(task: &TaskState) -> bool {
    let mut since_start = task.events.iter().rev().take_while(|event| event.kind != TaskEventKind::Started);
    task.phase == TaskPhase::Pending && since_start.any(|event| matches!(event.kind, TaskEventKind::Restarting { .. }))
}

/// The condition of an allocation that has not ended, judged only by its node's reports.
pub fn reported(alloc: &Alloc) -> AllocCondition {
    if let Some(blocker) = &alloc.progress.blocker {
        AllocCondition::StartBlocked((**blocker).clone())
    } else if let Some(input_wait) = alloc.progress.input_wait.as_ref().filter(|_| alloc.is_parked()) {
        AllocCondition::Parked((**input_wait).clone())
    } else if let Some(previous) = alloc.previous.filter(|_| alloc.awaits_previous) {
        AllocCondition::AwaitsPrevious(previous)
    } else if let Some(failure) = alloc.progress.tasks.iter().filter(|task| is_restarting(task)).find_map(last_failure)
    {
        AllocCondition::Restarting(failure)
    } else if alloc.progress.status == AllocStatus::Running {
        AllocCondition::Running { preferred: Vec::new() }
    } else {
        AllocCondition::Starting
    }
}

fn last_failure(task: &TaskState) -> Option<TaskFailure> {
    let aborted = task.events.iter().find(|event| matches!(event.kind, TaskEventKind::Aborted(_)));
    let event = aborted.into_iter().chain(task.events.iter().rev()).find(|event| {
        matches!(
            event.kind,
            TaskEventKind::Terminated(_)
                | TaskEventKind::Aborted(_)
                | TaskEventKind::SetupFailed(_)
                | TaskEventKind::DriverFailed(_)
        )
    })?;
    Some(TaskFailure { task: task.name.clone(), event: event.kind.clone(), restarts: task.restarts })
}
