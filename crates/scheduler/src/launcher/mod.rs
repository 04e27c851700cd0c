//! Launches periodic jobs, and releases jobs that are held by `after` or `max_concurrent`.
//!
//! The launcher keeps only indexes, which a new leader rebuilds. The command that launches or releases a job also
//! records that it did, so no launch is lost or repeated.

mod children;
mod dependency;
mod dependents;
mod timers;
mod why;

use drover_model::launch::SkipCause;
use drover_model::{EvalId, Format, Job, JobKey, Timestamp};
use drover_state::{AccessRejection, Change, Command, LaunchCommand, Rejection, State};

use self::children::ChildJobs;
use self::dependents::Dependents;
use self::timers::LaunchTimers;
pub(crate) use self::why::obstacle;
pub use self::why::unmet;
use crate::fault::blame;
use crate::ids::SeededIds;

#[derive(Default)]
pub(crate) struct Launcher {
    timers: LaunchTimers,
    children: ChildJobs,
    dependents: Dependents,
}

impl Launcher {
    pub(crate) fn observe(&mut self, state: &State, change: &Change) {
        match change {
            Change::Job(job) | Change::Ended(job) => self.update(state, job),
            Change::Alloc { after: Some(alloc), .. } => {
                if alloc.has_ended() {
                    self.children.note_ending(state, &alloc.job);
                }
                self.mark_dirty(&alloc.job);
            }
            _ => {}
        }
    }

    pub(crate) fn update(&mut self, state: &State, job: &JobKey) {
        let record = state.job(job).map(|record| &**record);
        self.timers.set(job, record.and_then(|record| record.next_launch()));
        let parent = self.children.update(state, job, record);
        self.dependents.update(job, record);
        for job in parent.iter().chain([job]) {
            self.mark_dirty(job);
        }
    }

    /// Finds the children that were purged under an earlier leader and have not stopped yet.
    pub(crate) fn find_purged_runs(&mut self, state: &State) {
        for alloc in state.allocs(..).filter(|alloc| alloc.stop.is_some() && !alloc.has_ended()) {
            self.children.note_purge(state, &alloc.job);
        }
    }

    /// Has the jobs that depend on `job` checked again.
    pub(crate) fn mark_dirty(&mut self, job: &JobKey) {
        self.dependents.mark_dirty(job);
    }

    pub(crate) fn next_wake(&self) -> Option<Timestamp> {
        self.timers.first()
    }

    /// The next command, if any is due. The caller must apply and observe it before calling this again.
    ///
    /// Jobs that were already waiting go first, since a launch can hide the success that they waited for. New ones go
    /// last, so that of two jobs on one schedule the second waits for the run launched with it, not for the previous
    /// run.
    pub(crate) fn next(&mut self, state: &State, now: Timestamp, ids: &mut SeededIds) -> Option<Command> {
        // A run that has waited through an edit of its parent is released once it has that edit.
        let release = |job| {
            let is_outdated = state.newer_parent(&job).is_some();
            Command::Launch(if is_outdated { LaunchCommand::Refresh(job) } else { LaunchCommand::Release(job) })
        };
        (self.children.next_outdated(state).map(|job| Command::Launch(LaunchCommand::Refresh(job))))
            .or_else(|| self.dependents.next_dirty(state).map(release))
            .or_else(|| self.next_scheduled(state, now, ids))
            .or_else(|| self.dependents.next_new(state).map(release))
            .or_else(|| self.children.next_turn(state).map(release))
    }

    fn next_scheduled(&mut self, state: &State, now: Timestamp, ids: &mut SeededIds) -> Option<Command> {
        loop {
            let parent = self.timers.take_due(now)?;
            let eval = EvalId::from_bits(ids.id());
            if let Some(command) = blame(&parent, || self.launch_command(state, parent.clone(), now, eval)) {
                return Some(command);
            }
        }
    }

    fn launch_command(&mut self, state: &State, parent: JobKey, now: Timestamp, eval: EvalId) -> Option<Command> {
        let record = state.job(&parent)?;
        #[cfg(any(test, feature = "fault-injection"))]
        crate::fault::inject(record.job(), "launch");
        let due = record.current.periodic_schedule()?.due(record.launches.as_ref()?.settled, now)?;
        let waiting = self.children.waiting_run(&parent);
        // Stop a waiting run from before the last edit, or a mistake in `after` would block the schedule forever.
        if let Some(run) =
            waiting.filter(|run| state.job(run).is_some_and(|run| run.created.index < record.current.submitted.index))
        {
            self.timers.set(&parent, Some(due.latest));
            return Some(Command::StopJob { job: run.clone(), purge: false, skip_delays: false, eval });
        }
        let is_exclusive = record.job().periodic.as_ref().is_some_and(|periodic| periodic.prohibit_overlap);
        let active = self.children.active_run(&parent).filter(|_| is_exclusive);
        // Skip the launch while a run is waiting: runs that piled up behind a dependency would all start at once.
        let skip = (waiting.map(|run| SkipCause::StillWaiting(run.id.clone())))
            .or(active.map(|run| SkipCause::Overlap(run.id.clone())))
            .or_else(|| forbidden(state, record.job()));
        Some(Command::Launch(LaunchCommand::Scheduled { parent, due, skip, eval }))
    }
}

/// Why the namespace of `job` does not allow a run of it. Before format 3 no such cause can be stored.
fn forbidden(state: &State, job: &Job) -> Option<SkipCause> {
    if state.format() < Format::Three {
        return None;
    }
    Some(match state.check_capabilities(job).err()? {
        Rejection::Access(AccessRejection::NodePoolNotAllowed { .. }) => SkipCause::NodePoolNotAllowed,
        Rejection::Access(AccessRejection::PriorityNotAllowed { .. }) => SkipCause::PriorityNotAllowed,
        _ => SkipCause::NotAllowed,
    })
}
