//! When periodic jobs launch, and when jobs that are held back may go ahead.
//!
//! Like the scheduler it keeps only indexes, which a new leader builds again. What has been launched or released is in
//! the state, and is written by the very command that does it, so nothing is lost or done twice.

mod children;
mod dependency;
mod dependents;
mod timers;
mod why;

use drover_model::launch::SkipCause;
use drover_model::{EvalId, JobKey, Timestamp};
use drover_state::{Change, Command, LaunchCommand, State};

use self::children::ChildJobs;
use self::dependents::Dependents;
use self::timers::LaunchTimers;
pub(crate) use self::why::obstacle;
pub use self::why::unmet;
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
        parent.iter().chain([job]).for_each(|job| self.mark_dirty(job));
    }

    /// Counts the runs that were purged under an earlier leader, and have not stopped yet.
    pub(crate) fn find_purged_runs(&mut self, state: &State) {
        for alloc in state.allocs(..).filter(|alloc| alloc.stop.is_some() && !alloc.has_ended()) {
            self.children.note_purge(state, &alloc.job);
        }
    }

    /// Something has happened to `job` that those which come after it may be waiting for.
    pub(crate) fn mark_dirty(&mut self, job: &JobKey) {
        self.dependents.mark_dirty(job);
    }

    pub(crate) fn next_wake(&self) -> Option<Timestamp> {
        self.timers.first()
    }

    /// The next command, if anything needs doing. It must be applied and observed before this is asked again.
    ///
    /// Jobs that have been waiting come first, since a launch can hide the success that they waited for. New ones come
    /// last: of two jobs on one schedule, the second waits for the run that is launched with it, not for the one before.
    pub(crate) fn next(&mut self, state: &State, now: Timestamp, ids: &mut SeededIds) -> Option<Command> {
        let release = |job| Command::Launch(LaunchCommand::Release(job));
        (self.dependents.next_dirty(state).map(release))
            .or_else(|| self.next_scheduled(state, now, ids))
            .or_else(|| self.dependents.next_new(state).map(release))
            .or_else(|| self.children.next_turn(state).map(release))
    }

    fn next_scheduled(&mut self, state: &State, now: Timestamp, ids: &mut SeededIds) -> Option<Command> {
        loop {
            let parent = self.timers.take_due(now)?;
            if let Some(command) = self.launch_command(state, parent, now, EvalId::from_bits(ids.id())) {
                return Some(command);
            }
        }
    }

    fn launch_command(&mut self, state: &State, parent: JobKey, now: Timestamp, eval: EvalId) -> Option<Command> {
        let record = state.job(&parent)?;
        let due = record.current.periodic_schedule()?.due(record.launches.as_ref()?.settled, now)?;
        let waiting = self.children.waiting_run(&parent);
        // A run from before an edit gives way, or a mistake in `after` would hold the schedule up for good.
        if let Some(run) =
            waiting.filter(|run| state.job(run).is_some_and(|it| it.created.index < record.current.submitted.index))
        {
            self.timers.set(&parent, Some(due.latest));
            return Some(Command::StopJob { job: run.clone(), purge: false, skip_delays: false, eval });
        }
        let is_exclusive = record.job().periodic.as_ref().is_some_and(|periodic| periodic.prohibit_overlap);
        let active = self.children.active_run(&parent).filter(|_| is_exclusive);
        let is_forbidden =
            state.format() >= drover_model::Format::Three && state.check_capabilities(record.job()).is_err();
        // Runs that piled up behind a dependency would all start at once.
        let skip = (waiting.map(|run| SkipCause::StillWaiting(run.id.clone())))
            .or(active.map(|run| SkipCause::Overlap(run.id.clone())))
            .or(is_forbidden.then_some(SkipCause::NotAllowed));
        Some(Command::Launch(LaunchCommand::Scheduled { parent, due, skip, eval }))
    }
}
