//! A drain's deadline, which ends the poststop tasks of an allocation that is stopping.

use std::time::Duration;

use drover_model::Timestamp;
use drover_model::alloc::event::TaskEventKind;

use super::{AllocLifecycle, GroupPolicy, LifecycleRole};

/// The least time that poststop tasks get, so that a drain with `-force` does not skip them.
const POSTSTOP_TIME_MIN: Duration = Duration::from_secs(10);
const MESSAGE: &str = "It is stopped, because the deadline of its node's drain has passed";

impl AllocLifecycle {
    /// Stops the poststop tasks once `deadline` has passed, and they have had their `kill_timeout` or
    /// [`POSTSTOP_TIME_MIN`] to run. Returns how long it is until then.
    pub(crate) fn enforce_drain_deadline(
        &mut self,
        policy: &GroupPolicy,
        deadline: Timestamp,
        now: Timestamp,
    ) -> Option<Duration> {
        self.shutdown.filter(|shutdown| !shutdown.stops_poststop)?;
        let tasks = self.tasks.iter().zip(&policy.tasks);
        let (poststop, others): (Vec<_>, Vec<_>) =
            tasks.partition(|(_, policy)| policy.role == LifecycleRole::Poststop);
        let time = poststop.iter().map(|(_, policy)| policy.kill_timeout).max()?.max(POSTSTOP_TIME_MIN);
        let finished: Option<Vec<_>> = others.iter().map(|(task, _)| task.state.finished).collect();
        let ends = deadline.max(finished?.into_iter().max()?.min(now) + time);
        if now < ends {
            return Some(ends.since(now));
        }
        self.skip_poststop();
        for task in self.tasks.iter_mut().filter(|task| !task.is_done()) {
            task.add_event(now, TaskEventKind::DriverMessage(MESSAGE.into()));
        }
        None
    }
}
