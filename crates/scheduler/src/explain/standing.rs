//! How one copy stands, from its fate and its node's reports.

use drover_model::alloc::Alloc;
use drover_model::event::Happening;
use drover_model::job::UnitState;
use drover_model::progress::{AllocStatus, TaskPhase, TaskState};
use drover_model::reason::{Failure, Standing, Stay};

use super::sieve::broken;
use crate::cluster::Cluster;
use crate::survey::{Fate, Subject, Survey};

/// `stranded`: whether the group has copies with nowhere to move. What speaks for a running copy's node is left out.
pub(super) fn standing(
    subject: &Subject,
    survey: &Survey,
    cluster: &Cluster,
    alloc: &Alloc,
    fate: &Fate,
    stranded: bool,
) -> Standing {
    let failure =
        || alloc.progress.tasks.iter().filter(|task| task.failed).chain(&alloc.progress.tasks).find_map(last_failure);
    let timed_out = alloc.progress.timed_out;
    match (fate, alloc.stop) {
        (Fate::Succeeded, _) => Standing::Succeeded,
        (_, Some(cause)) => Standing::Stopped(cause),
        (Fate::Failed(retry), _) => {
            Standing::Failed { failure: failure(), retry_in: Some(retry.at.since(subject.now)), timed_out }
        }
        (Fate::GivenUp, _) => Standing::Failed { failure: failure(), retry_in: None, timed_out },
        _ if !subject.state.node_is_up(alloc.node) => Standing::Unknown,
        (&Fate::Misplaced { rule, stays }, _) => match (reported(alloc), cluster.slot(alloc.node)) {
            (Standing::Running { .. }, Some(slot)) => Standing::Misplaced {
                broken: broken(&survey.rules[rule].0, cluster.row(slot)),
                stays: match stays {
                    Some(stays) => stays,
                    None if subject.record.job().kind.is_system() => Stay::StopsInTurn,
                    None if stranded => Stay::NowhereToGo,
                    None => Stay::MovesInTurn,
                },
            },
            (standing, _) => standing,
        },
        _ => match (reported(alloc), &subject.record.job().unit) {
            (running @ Standing::Running { .. }, Some(unit)) => match alloc.progress.unit() {
                Some(status) if status.state == unit.state || *fate == Fate::Outdated => {
                    let runs = status.state == UnitState::Launched && status.is_active();
                    if runs { running } else { Standing::Unit(status.clone()) }
                }
                _ => Standing::Starting,
            },
            (standing, _) => standing,
        },
    }
}

fn is_restarting(task: &TaskState) -> bool {
    let mut since_start = task.events.iter().rev().take_while(|event| event.what != Happening::Started);
    task.phase == TaskPhase::Pending && since_start.any(|event| matches!(event.what, Happening::Restarting { .. }))
}

/// How an allocation that has not ended stands, going by its node's word alone.
pub fn reported(alloc: &Alloc) -> Standing {
    if let Some(hold) = &alloc.progress.hold {
        Standing::Held((**hold).clone())
    } else if let Some(pause) = alloc.progress.pause.as_ref().filter(|_| alloc.is_parked()) {
        Standing::Parked((**pause).clone())
    } else if let Some(previous) = alloc.previous.filter(|_| alloc.awaits_previous) {
        Standing::AwaitsPrevious(previous)
    } else if let Some(failure) = alloc.progress.tasks.iter().filter(|task| is_restarting(task)).find_map(last_failure)
    {
        Standing::Restarting(failure)
    } else if alloc.progress.status == AllocStatus::Running {
        Standing::Running { preferred: Vec::new() }
    } else {
        Standing::Starting
    }
}

fn last_failure(task: &TaskState) -> Option<Failure> {
    let aborted = task.events.iter().find(|event| matches!(event.what, Happening::Aborted(_)));
    let event = aborted.into_iter().chain(task.events.iter().rev()).find(|event| {
        matches!(
            event.what,
            Happening::Terminated(_) | Happening::Aborted(_) | Happening::SetupFailed(_) | Happening::DriverFailed(_)
        )
    })?;
    Some(Failure { task: task.name.clone(), what: event.what.clone(), restarts: task.restarts })
}
