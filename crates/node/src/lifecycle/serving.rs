//! What an allocation's life means for its services, and their checks for its life.

use drover_model::Timestamp;
use drover_model::event::TaskEventKind;

use super::task::{AfterStop, TaskStep};
use super::{AllocLifecycle, GroupPolicy, LifecycleRole};

impl AllocLifecycle {
    /// When a task started, while it runs and is not about to be stopped. For no task, that of the group's main tasks:
    /// once all have started, and while any runs.
    pub(crate) fn serving_since(&self, rules: &GroupPolicy, task: Option<&str>) -> Option<Timestamp> {
        let mut tasks = self.tasks.iter().zip(&rules.tasks).filter(|(life, rule)| match task {
            Some(name) => *life.state.name == *name,
            None => rule.role == LifecycleRole::Main,
        });
        let running = tasks.clone().filter(|(life, rule)| life.step == TaskStep::Running && self.should_run(rule));
        running.filter_map(|(life, _)| life.state.started).max().filter(|_| tasks.all(|(life, _)| life.has_started))
    }

    /// Restarts a task, or all that run, because `check` keeps failing. That uses up an attempt, as a crash does.
    pub(crate) fn restart_unhealthy(&mut self, rules: &GroupPolicy, task: Option<&str>, check: &str, now: Timestamp) {
        for (life, rule) in self.tasks.iter_mut().zip(&rules.tasks).filter(|_| self.shutdown.is_none()) {
            if life.step == TaskStep::Running && task.is_none_or(|name| *life.state.name == *name) {
                life.add_event(now, TaskEventKind::Unhealthy { check: check.to_owned() });
                life.stop(rule, AfterStop::Retry, now);
            }
        }
    }
}
