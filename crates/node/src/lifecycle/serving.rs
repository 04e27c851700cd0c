//! When an allocation's services are registered, and what their checks do to its tasks.

use drover_model::Timestamp;
use drover_model::alloc::event::TaskEventKind;

use super::task::{AfterStop, TaskStep};
use super::{AllocLifecycle, GroupPolicy, LifecycleRole};

impl AllocLifecycle {
    /// When a task started, while it runs and is not about to be stopped. Without a task, when the last of the
    /// group's main tasks did: once all have started, and while any runs.
    pub(crate) fn serving_since(&self, policy: &GroupPolicy, task: Option<&str>) -> Option<Timestamp> {
        let mut tasks = self.tasks.iter().zip(&policy.tasks).filter(|(lifecycle, task_policy)| match task {
            Some(name) => *lifecycle.state.name == *name,
            None => task_policy.role == LifecycleRole::Main,
        });
        let running = tasks
            .clone()
            .filter(|(lifecycle, task_policy)| lifecycle.step == TaskStep::Running && self.should_run(task_policy));
        running
            .filter_map(|(lifecycle, _)| lifecycle.state.started)
            .max()
            .filter(|_| tasks.all(|(lifecycle, _)| lifecycle.has_started))
    }

    /// Restarts a task, or all that run, because `check` keeps failing. That uses up an attempt, as a crash does.
    pub(crate) fn restart_unhealthy(&mut self, policy: &GroupPolicy, task: Option<&str>, check: &str, now: Timestamp) {
        for index in 0..self.tasks.len() {
            if task.is_none_or(|name| *self.tasks[index].state.name == *name) {
                let event = TaskEventKind::Unhealthy { check: check.to_owned() };
                self.interrupt(policy, index, event, AfterStop::Retry, now);
            }
        }
    }
}
