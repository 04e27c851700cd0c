//! Decides what an allocation's tasks do next: `lifecycle` hooks, restarts, the order of a shutdown, and the status to report.
//!
//! An [`AllocLifecycle`] is plain data. It reads no clock and starts nothing, and is stored as it is. `task` holds one
//! task's steps, `policy` what the job says, and `order` which task is next. The other modules each add one
//! cause of a wait, a restart or a stop.

mod deadline;
mod disk;
mod drain;
mod expiry;
mod inputs;
mod order;
mod policy;
mod restart;
mod serving;
mod task;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use drover_driver::{TaskEnd, TaskStatus};
use drover_model::Timestamp;
use drover_model::alloc::StopCause;
use drover_model::alloc::event::{Exit, TaskEventKind};
use drover_model::alloc::progress::{AllocStatus, Progress, StartBlocker, TaskPhase};
use drover_model::alloc::service::Registration;
use drover_model::job::{ServiceSerials, Signal};
use serde::{Deserialize, Serialize};

use self::inputs::Parked;
pub(crate) use self::inputs::{Readiness, StartState};
pub(crate) use self::policy::GroupPolicy;
use self::policy::{LifecycleRole, TaskPolicy};
use self::task::{AfterStop, TaskLifecycle, TaskOutcome, TaskStep, Timer};

/// The time, and a random number between 0 and 1.
#[derive(Debug, Clone, Copy)]
pub(crate) struct TimeAndJitter {
    pub now: Timestamp,
    pub jitter: f64,
}

/// What to ask of a task's driver.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum DriverAction {
    Start,
    Signal(Signal),
    /// Ask the task to end, with its kill signal.
    Stop(Signal),
    Kill,
}

/// Why a user's request cannot be met.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub(crate) enum CommandError {
    #[error("the allocation is stopping")]
    Stopping,
    #[error("task {0:?} is not running")]
    NotRunning(Arc<str>),
    #[error("no task of the allocation is running")]
    NoneRunning,
    #[error("task {0:?} is just starting: try again")]
    Starting(Arc<str>),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct AllocLifecycle {
    #[serde(rename = "hold")]
    blocker: Option<StartBlocker>,
    #[serde(rename = "paused", default)]
    parked: Option<Parked>,
    /// The turn to restart in place that the allocation asks for, or is taking.
    #[serde(rename = "turn", default)]
    restart_turn: Option<u32>,
    /// The `max_run_duration`, once a task has started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    time_limit: Option<Timer>,
    /// Whether the tasks have had the event that the allocation exceeds its `ephemeral_disk.size`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    was_over_size: bool,
    #[serde(rename = "ending")]
    shutdown: Option<Shutdown>,
    /// The boot of the machine in which the allocation last ran.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    boot_id: Option<String>,
    tasks: Vec<TaskLifecycle>,
    /// This and the registrations are stored, so that services keep their ids and their health when the agent restarts.
    #[serde(rename = "roster", default)]
    pub service_serials: Arc<ServiceSerials>,
    #[serde(default)]
    pub registrations: Vec<Registration>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Shutdown {
    cause: ShutdownCause,
    /// The group's shutdown delay.
    delay: Timer,
    /// Whether even poststop tasks are stopped.
    #[serde(rename = "abrupt")]
    stops_poststop: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
enum ShutdownCause {
    #[serde(rename = "Told")]
    Requested(StopCause),
    TaskFailed,
    LeaderSucceeded,
    MainTasksSucceeded,
    TimedOut,
}

impl AllocLifecycle {
    pub(crate) fn new(tasks: impl IntoIterator<Item = Arc<str>>, now: Timestamp) -> Self {
        let tasks = tasks.into_iter().map(|name| TaskLifecycle::new(name, now)).collect();
        Self {
            blocker: None,
            parked: None,
            restart_turn: None,
            time_limit: None,
            was_over_size: false,
            shutdown: None,
            boot_id: None,
            tasks,
            service_serials: Arc::default(),
            registrations: Vec::new(),
        }
    }

    pub(crate) fn task_names(&self) -> impl Iterator<Item = &Arc<str>> {
        self.tasks.iter().map(|task| &task.state.name)
    }

    pub(crate) fn task_name(&self, task: usize) -> Arc<str> {
        self.tasks[task].state.name.clone()
    }

    pub(crate) fn attempt(&self, task: usize) -> u64 {
        self.tasks[task].attempt
    }

    /// Whether any task has been asked to start. From then on the allocation holds its resources.
    pub(crate) fn has_begun(&self) -> bool {
        self.tasks.iter().any(|task| task.attempt > 0)
    }

    pub(crate) fn has_process(&self) -> bool {
        self.tasks.iter().any(TaskLifecycle::is_active)
    }

    pub(crate) fn is_starting(&self) -> bool {
        self.tasks.iter().any(|task| task.step == TaskStep::Starting)
    }

    /// The tasks that are still starting, though the group is shutting down.
    pub(crate) fn starts_to_cancel(&self, policy: &GroupPolicy) -> impl Iterator<Item = usize> {
        (0..self.tasks.len())
            .filter(|&task| self.tasks[task].step == TaskStep::Starting && !self.should_run(&policy.tasks[task]))
    }

    fn should_run(&self, task_policy: &TaskPolicy) -> bool {
        let is_poststop = task_policy.role == LifecycleRole::Poststop;
        self.shutdown.is_none_or(|shutdown| is_poststop && !shutdown.stops_poststop)
    }

    pub(crate) fn has_finished(&self) -> bool {
        self.tasks.iter().all(TaskLifecycle::is_done)
    }

    pub(crate) fn add_event(&mut self, task: usize, now: Timestamp, event: TaskEventKind) {
        self.tasks[task].add_event(now, event);
    }

    /// Records what keeps the allocation from starting, or that nothing does.
    pub(crate) fn set_blocker(&mut self, blocker: Option<&StartBlocker>, now: Timestamp) {
        if self.blocker.as_ref() == blocker || self.shutdown.is_some() {
            return;
        }
        self.blocker = blocker.cloned();
        let Some(blocker) = blocker else { return };
        for task in &mut self.tasks {
            task.add_event(now, TaskEventKind::StartBlocked(blocker.clone()));
        }
    }

    pub(crate) fn observe(&mut self, policy: &GroupPolicy, task: usize, status: TaskStatus, time: TimeAndJitter) {
        if status.has_expired() && status.attempt >= self.attempt(task) && self.tasks[task].is_active() {
            self.expire(policy, time.now);
        }
        let task_policy = &policy.tasks[task];
        let should_run = self.should_run(task_policy);
        self.tasks[task].observe(task_policy, status, should_run, time);
        self.shut_down_if_done(policy, time.now);
    }

    /// Takes a task's first status after a restart of the agent, and returns what must be asked of its driver again.
    pub(crate) fn adopt(
        &mut self,
        policy: &GroupPolicy,
        task: usize,
        status: Option<TaskStatus>,
        time: TimeAndJitter,
    ) -> Option<DriverAction> {
        let attempt = self.attempt(task);
        match status.filter(|status| status.attempt >= attempt) {
            Some(status) => self.observe(policy, task, status, time),
            None if self.tasks[task].step == TaskStep::Starting => self.tasks[task].enter(TaskStep::Waiting, time.now),
            None => {
                let lost = TaskStatus::failed(attempt, time.now, TaskEnd::Exited(Exit::Unknown));
                self.observe(policy, task, lost, time);
            }
        }
        matches!(self.tasks[task].step, TaskStep::Killing(_)).then_some(DriverAction::Kill)
    }

    pub(crate) fn stop(&mut self, policy: &GroupPolicy, cause: StopCause, now: Timestamp) {
        self.begin_shutdown(policy, ShutdownCause::Requested(cause), None, now);
    }

    /// Makes a shutdown that has begun stop the poststop tasks too.
    pub(crate) fn skip_poststop(&mut self) {
        if let Some(shutdown) = &mut self.shutdown {
            shutdown.stops_poststop = true;
        }
    }

    /// Ends the shutdown delays that are running, and removes those to come from the policy.
    pub(crate) fn skip_delays(&mut self, policy: &mut GroupPolicy) {
        *policy = policy.without_delays();
        if let Some(shutdown) = &mut self.shutdown {
            shutdown.delay.length = Duration::ZERO;
        }
        for task in &mut self.tasks {
            match &mut task.step {
                TaskStep::StopQueued { group_delay, own_delay, .. } => {
                    group_delay.length = Duration::ZERO;
                    *own_delay = Duration::ZERO;
                }
                TaskStep::ShutdownDelay(timer, _) => timer.length = Duration::ZERO,
                _ => {}
            }
        }
    }

    /// The tasks that a user's request is for: the one it names, or all that run.
    pub(crate) fn running(&self, task: Option<usize>) -> Result<Vec<usize>, CommandError> {
        self.select(task, |task| task.state.phase == TaskPhase::Running)
    }

    fn select(&self, task: Option<usize>, fits: impl Fn(&TaskLifecycle) -> bool) -> Result<Vec<usize>, CommandError> {
        let chosen = (0..self.tasks.len()).filter(|&index| task.is_none_or(|task| task == index));
        match (chosen.filter(|&index| fits(&self.tasks[index])).collect::<Vec<_>>(), task) {
            (found, _) if !found.is_empty() => Ok(found),
            (_, Some(task)) => Err(CommandError::NotRunning(self.tasks[task].state.name.clone())),
            (_, None) => Err(CommandError::NoneRunning),
        }
    }

    /// Restarts tasks for a user, without using up their attempts. A restart that is under way counts as this one.
    pub(crate) fn restart(
        &mut self,
        policy: &GroupPolicy,
        task: Option<usize>,
        now: Timestamp,
    ) -> Result<(), CommandError> {
        if self.shutdown.is_some() {
            return Err(CommandError::Stopping);
        }
        for index in self.select(task, TaskLifecycle::is_running_or_restarting)? {
            let task = &mut self.tasks[index];
            task.add_event(now, TaskEventKind::RestartRequested);
            let is_resetting = task.after_stop() == Some(AfterStop::Reset);
            match &mut task.step {
                TaskStep::Backoff(timer) => timer.length = Duration::ZERO,
                TaskStep::Starting => {}
                _ if is_resetting => {}
                _ => self.stop_task(policy, index, AfterStop::Restart, now),
            }
        }
        Ok(())
    }

    /// Stops what runs and goes through the lifecycle again, hooks included.
    pub(crate) fn restart_all(&mut self, policy: &GroupPolicy, now: Timestamp) -> Result<(), CommandError> {
        if self.shutdown.is_some() {
            return Err(CommandError::Stopping);
        }
        if let Some(task) = self.tasks.iter().find(|task| task.step == TaskStep::Starting) {
            return Err(CommandError::Starting(task.state.name.clone()));
        }
        for index in 0..self.tasks.len() {
            let task = &mut self.tasks[index];
            if task.step == TaskStep::Waiting {
                continue;
            }
            task.add_event(now, TaskEventKind::RestartRequested);
            if task.is_active() { self.stop_task(policy, index, AfterStop::Reset, now) } else { task.reset(now) }
        }
        Ok(())
    }

    /// Takes every step that is due, and returns what the drivers must do for it, by task.
    pub(crate) fn advance(
        &mut self,
        policy: &GroupPolicy,
        may_start: bool,
        is_ready: impl Fn(usize) -> bool,
        now: Timestamp,
    ) -> Vec<(usize, DriverAction)> {
        self.enforce_max_run(policy, now);
        self.advance_shutdown(policy, now);
        self.advance_queued_stops(policy, now);
        let gate = self.start_gate(policy);
        let mut actions = Vec::new();
        for (index, (task, task_policy)) in self.tasks.iter_mut().zip(&policy.tasks).enumerate() {
            let has_resources = self.parked.as_ref().is_none_or(|parked| !parked.idle.contains(&index));
            let is_admitted = may_start && has_resources;
            let is_allowed = is_admitted || task_policy.role == LifecycleRole::Poststop;
            if gate.is_due(task, task_policy, now) && is_allowed && is_ready(index) {
                actions.push((index, task.start(now)));
            }
            // A `kill_timeout` of zero is over as soon as the signal is sent, so a stop may take two steps at once.
            while let Some(action) = task.advance_stop(task_policy, now) {
                actions.push((index, action));
            }
        }
        actions
    }

    /// How long until [`AllocLifecycle::advance`] has more to do, if nothing else happens.
    pub(crate) fn next_wake(&self, now: Timestamp) -> Option<Duration> {
        let timers = self.tasks.iter().filter_map(|task| match task.step {
            TaskStep::ShutdownDelay(timer, _) | TaskStep::Signalled(timer, _) | TaskStep::Backoff(timer) => Some(timer),
            TaskStep::StopQueued { group_delay, .. } => Some(group_delay),
            _ => None,
        });
        let timers = timers.chain(self.shutdown.map(|shutdown| shutdown.delay)).chain(self.deadline());
        timers.map(|timer| timer.left(now)).filter(|left| !left.is_zero()).min()
    }

    /// Begins a shutdown if a task has failed, or if the leader or all main tasks have ended.
    fn shut_down_if_done(&mut self, policy: &GroupPolicy, now: Timestamp) {
        let tasks = || self.tasks.iter().zip(&policy.tasks);
        let counts = |task_policy: &TaskPolicy| task_policy.role != LifecycleRole::Poststop && !task_policy.sidecar;
        let (cause, event) = if let Some(task) = self.tasks.iter().find(|task| task.state.failed) {
            (ShutdownCause::TaskFailed, TaskEventKind::SiblingFailed { task: task.state.name.clone() })
        } else if tasks().any(|(task, task_policy)| task_policy.leader && task.is_done()) {
            (ShutdownCause::LeaderSucceeded, TaskEventKind::LeaderEnded)
        } else if tasks().all(|(task, task_policy)| task.is_done() || !counts(task_policy)) {
            (ShutdownCause::MainTasksSucceeded, TaskEventKind::MainTasksEnded)
        } else {
            return;
        };
        self.begin_shutdown(policy, cause, Some(event), now);
    }

    fn begin_shutdown(
        &mut self,
        policy: &GroupPolicy,
        cause: ShutdownCause,
        event: Option<TaskEventKind>,
        now: Timestamp,
    ) {
        if self.shutdown.is_some() {
            return;
        }
        let length = if self.has_process() { policy.shutdown_delay } else { Duration::ZERO };
        self.blocker = None;
        self.shutdown = Some(Shutdown { cause, delay: Timer { from: now, length }, stops_poststop: false });
        for (task, task_policy) in self.tasks.iter_mut().zip(&policy.tasks) {
            if let Some(event) =
                event.as_ref().filter(|_| !task.is_done() && task_policy.role != LifecycleRole::Poststop)
            {
                task.add_event(now, event.clone());
            }
            // The shutdown stops every task in order, so it takes over a stop that has not begun.
            if matches!(task.step, TaskStep::StopQueued { .. }) {
                task.step = TaskStep::Running;
            }
            task.is_restarting = false;
            if task.is_active() && !length.is_zero() {
                task.add_event(now, TaskEventKind::ShutdownDelay { delay: length });
            }
        }
    }

    /// Stops the leader, then the other tasks, then the sidecars.
    fn advance_shutdown(&mut self, policy: &GroupPolicy, now: Timestamp) {
        let Some(shutdown) = self.shutdown else { return };
        // Poststop tasks clean up after the others, and there is nothing to clean up if none was started.
        let spares_poststop = self.has_begun() && !shutdown.stops_poststop;
        let must_stop = |task_policy: &TaskPolicy| task_policy.role != LifecycleRole::Poststop || !spares_poststop;
        let active = self.tasks.iter().zip(&policy.tasks).filter(|(task, _)| task.is_active());
        let rank = active.map(|(_, task_policy)| task_policy.stop_rank()).min();
        for (task, task_policy) in self
            .tasks
            .iter_mut()
            .zip(&policy.tasks)
            .filter(|(task, task_policy)| must_stop(task_policy) && !task.is_done())
        {
            let is_its_turn = shutdown.delay.is_over(now) && Some(task_policy.stop_rank()) == rank;
            if !task.is_active() {
                task.add_event(now, TaskEventKind::Killed);
                task.enter(TaskStep::Done(TaskOutcome::Stopped), now);
            } else if is_its_turn && task.step == TaskStep::Running {
                task.begin_stop(task_policy.shutdown_delay, AfterStop::End, now);
            } else {
                task.set_after_stop(AfterStop::End);
            }
        }
    }

    pub(crate) fn progress(&self, policy: &GroupPolicy) -> Progress {
        let tasks = self.tasks.iter().map(|task| task.state.clone()).collect();
        Progress {
            status: self.status(policy),
            blocker: self.blocker.clone().map(Box::new),
            tasks,
            services: self.registrations.clone(),
            restart_turn: self.restart_turn,
            timed_out: self.has_timed_out(),
            input_wait: self.parked.as_ref().map(|parked| Box::new(parked.wait.clone())),
        }
    }

    /// The status is final only when no process is left, because the servers then reuse its resources.
    fn status(&self, policy: &GroupPolicy) -> AllocStatus {
        let Some(shutdown) = self.shutdown.filter(|_| self.has_finished()) else {
            let running = self.tasks.iter().any(|task| task.state.phase == TaskPhase::Running);
            return if running { AllocStatus::Running } else { AllocStatus::Pending };
        };
        let mut main_tasks =
            self.tasks.iter().zip(&policy.tasks).filter(|(_, task_policy)| task_policy.role == LifecycleRole::Main);
        let work_is_done = main_tasks.all(|(task, _)| task.step == TaskStep::Done(TaskOutcome::Succeeded));
        match shutdown.cause {
            ShutdownCause::LeaderSucceeded => AllocStatus::Complete,
            ShutdownCause::TimedOut | ShutdownCause::TaskFailed => AllocStatus::Failed,
            _ if self.tasks.iter().any(|task| task.state.failed) => AllocStatus::Failed,
            ShutdownCause::Requested(cause) if policy.batch && !work_is_done && !cause.is_deliberate() => {
                AllocStatus::Failed
            }
            _ => AllocStatus::Complete,
        }
    }
}
