//! `max_run_duration`: a group that runs for too long is stopped, whether or not a server can be reached.

use drover_model::Timestamp;
use drover_model::alloc::event::TaskEventKind;
use drover_model::job::Nanos;

use super::task::Timer;
use super::{AllocLifecycle, GroupPolicy, ShutdownCause};

impl AllocLifecycle {
    /// The timer runs from the first start of any task, through restarts, until the group shuts down.
    pub(super) fn deadline(&self) -> Option<Timer> {
        self.time_limit.filter(|_| self.shutdown.is_none())
    }

    /// Starts the timer, follows an edit of its length, and shuts the group down once it is over.
    pub(super) fn enforce_max_run(&mut self, policy: &GroupPolicy, now: Timestamp) {
        let first_start = || self.tasks.iter().filter_map(|task| task.state.started).min();
        let from = self.time_limit.map(|timer| timer.from).or_else(first_start);
        // A clock that is set back must not end the timer early.
        self.time_limit = from.zip(policy.max_run).map(|(from, length)| Timer { from: from.min(now), length });
        if let Some(timer) = self.deadline().filter(|timer| timer.is_over(now)) {
            let why = format!("it has timed out, after its `max_run_duration` of {}", Nanos(timer.length));
            self.begin_shutdown(policy, ShutdownCause::TimedOut, Some(TaskEventKind::Aborted(why)), now);
        }
    }

    pub(super) fn has_timed_out(&self) -> bool {
        self.shutdown.is_some_and(|shutdown| shutdown.cause == ShutdownCause::TimedOut)
    }
}
