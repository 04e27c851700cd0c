//! Decides what an allocation's tasks do next: hooks, restarts, the order of a shutdown, and the status to report.
//!
//! A [`AllocLifecycle`] is plain data. It reads no clock and starts nothing, and is stored as it is.

mod deadline;
mod disk;
mod expiry;
mod pausing;
pub(crate) mod restart;
mod serving;
mod task;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use drover_model::alloc::StopCause;
use drover_model::event::{Exit, TaskEventKind};
use drover_model::job::{ServiceSerials, Signal};
use drover_model::progress::{AllocStatus, Progress, StartBlocker, TaskPhase};
use drover_model::service::Registration;
use drover_model::{Mhz, Mib, Timestamp};
use serde::{Deserialize, Serialize};

use pausing::Parked;
pub(crate) use pausing::{Readiness, StartState};
use task::{AfterStop, TaskLifecycle, TaskOutcome, TaskStep, Timer};
pub(crate) use task::{End, TaskStatus};

/// What the job says about a group's lifecycle. Its tasks are in the same order as those of the [`AllocLifecycle`].
#[derive(Debug, Clone)]
pub(crate) struct GroupPolicy {
    pub batch: bool,
    pub max_run: Option<Duration>,
    pub shutdown_delay: Duration,
    pub tasks: Vec<TaskPolicy>,
}

impl GroupPolicy {
    pub(crate) fn without_delays(&self) -> Self {
        let tasks = self.tasks.iter().map(|rule| TaskPolicy { shutdown_delay: Duration::ZERO, ..rule.clone() });
        Self { shutdown_delay: Duration::ZERO, tasks: tasks.collect(), ..self.clone() }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct TaskPolicy {
    pub role: LifecycleRole,
    pub sidecar: bool,
    pub leader: bool,
    /// Whether it is restarted even after a success.
    pub keeps_running: bool,
    pub restart: restart::RestartPolicy,
    pub shutdown_delay: Duration,
    pub kill_signal: Signal,
    pub kill_timeout: Duration,
    /// The room that it can give up while it waits.
    pub cpu: Mhz,
    pub memory: Mib,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum LifecycleRole {
    Prestart,
    Main,
    Poststart,
    Poststop,
}

impl TaskPolicy {
    /// Tasks are stopped in rising order of this.
    fn stop_rank(&self) -> u8 {
        match self {
            Self { role: LifecycleRole::Poststop, .. } => 3,
            Self { leader: true, .. } => 0,
            Self { sidecar: false, .. } => 1,
            Self { sidecar: true, .. } => 2,
        }
    }
}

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
    /// Ask it to end, with its kill signal.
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
    #[serde(default)]
    #[serde(rename = "paused")]
    parked: Option<Parked>,
    /// The turn to restart in place that it asks for, or is taking.
    #[serde(default)]
    #[serde(rename = "turn")]
    restart_turn: Option<u32>,
    /// Its `max_run_duration`, once a task has started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    time_limit: Option<Timer>,
    /// Whether its tasks have had the event that it exceeds its `ephemeral_disk.size`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    was_over_size: bool,
    #[serde(rename = "ending")]
    shutdown: Option<Shutdown>,
    tasks: Vec<TaskLifecycle>,
    /// These two are stored with it, so that services keep their ids and their health when the agent restarts.
    #[serde(default)]
    #[serde(rename = "roster")]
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
            tasks,
            service_serials: Arc::default(),
            registrations: Vec::new(),
        }
    }

    pub(crate) fn task_names(&self) -> impl Iterator<Item = &Arc<str>> {
        self.tasks.iter().map(|task| &task.state.name)
    }

    pub(crate) fn attempt(&self, task: usize) -> u64 {
        self.tasks[task].attempt
    }

    /// Whether any task has been asked to start. From then on the allocation holds its room.
    pub(crate) fn has_begun(&self) -> bool {
        self.tasks.iter().any(|task| task.attempt > 0)
    }

    pub(crate) fn has_process(&self) -> bool {
        self.tasks.iter().any(TaskLifecycle::is_active)
    }

    pub(crate) fn is_starting(&self) -> bool {
        self.tasks.iter().any(|task| task.step == TaskStep::Starting)
    }

    /// The tasks that are still starting, though the group has begun to end.
    pub(crate) fn starts_to_cancel(&self, rules: &GroupPolicy) -> impl Iterator<Item = usize> {
        (0..self.tasks.len())
            .filter(|&task| self.tasks[task].step == TaskStep::Starting && !self.should_run(&rules.tasks[task]))
    }

    fn should_run(&self, rule: &TaskPolicy) -> bool {
        self.shutdown.is_none_or(|ending| rule.role == LifecycleRole::Poststop && !ending.stops_poststop)
    }

    pub(crate) fn has_finished(&self) -> bool {
        self.tasks.iter().all(TaskLifecycle::is_done)
    }

    pub(crate) fn add_event(&mut self, task: usize, now: Timestamp, what: TaskEventKind) {
        self.tasks[task].add_event(now, what);
    }

    /// Records what keeps it from starting, or that nothing does.
    pub(crate) fn set_blocker(&mut self, hold: Option<&StartBlocker>, now: Timestamp) {
        if self.blocker.as_ref() == hold || self.shutdown.is_some() {
            return;
        }
        self.blocker = hold.cloned();
        for (task, hold) in self.tasks.iter_mut().zip(hold.into_iter().cycle()) {
            task.add_event(now, TaskEventKind::Held(hold.clone()));
        }
    }

    pub(crate) fn observe(&mut self, rules: &GroupPolicy, task: usize, seen: TaskStatus, moment: TimeAndJitter) {
        if seen.has_expired() && seen.attempt >= self.attempt(task) && self.tasks[task].is_active() {
            self.expire(rules, moment.now);
        }
        let rule = &rules.tasks[task];
        let wanted = self.should_run(rule);
        self.tasks[task].observe(rule, seen, wanted, moment);
        self.shut_down_if_done(rules, moment.now);
    }

    /// Takes in the first sighting after a restart of the agent, and returns what must be asked for again.
    pub(crate) fn adopt(
        &mut self,
        rules: &GroupPolicy,
        task: usize,
        seen: Option<TaskStatus>,
        moment: TimeAndJitter,
    ) -> Option<DriverAction> {
        let life = &mut self.tasks[task];
        let attempt = life.attempt;
        match seen.filter(|seen| seen.attempt >= attempt) {
            Some(seen) => self.observe(rules, task, seen, moment),
            None if life.step == TaskStep::Starting => life.enter(TaskStep::Waiting, moment.now),
            None => {
                let ended = Some((moment.now, End::Exited(Exit::Unknown)));
                self.observe(rules, task, TaskStatus { attempt, started: None, ended, dropping: None }, moment);
            }
        }
        matches!(self.tasks[task].step, TaskStep::Killing(_)).then_some(DriverAction::Kill)
    }

    pub(crate) fn stop(&mut self, rules: &GroupPolicy, cause: StopCause, now: Timestamp) {
        self.begin_shutdown(rules, ShutdownCause::Requested(cause), None, now);
    }

    /// Cuts short an end that has begun: there is no more waiting for poststop tasks.
    pub(crate) fn skip_poststop(&mut self) {
        if let Some(ending) = &mut self.shutdown {
            ending.stops_poststop = true;
        }
    }

    /// Ends the shutdown delays that are running, and takes those to come out of the rules.
    pub(crate) fn skip_delays(&mut self, rules: &mut GroupPolicy) {
        *rules = rules.without_delays();
        if let Some(ending) = &mut self.shutdown {
            ending.delay.length = Duration::ZERO;
        }
        for task in &mut self.tasks {
            if let TaskStep::Draining(timer, _) = &mut task.step {
                timer.length = Duration::ZERO;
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

    /// Restarts tasks for a user, at once and without using up their attempts.
    pub(crate) fn restart(
        &mut self,
        rules: &GroupPolicy,
        task: Option<usize>,
        now: Timestamp,
    ) -> Result<(), CommandError> {
        if self.shutdown.is_some() {
            return Err(CommandError::Stopping);
        }
        for index in self.select(task, |task| matches!(task.step, TaskStep::Running | TaskStep::Backoff(_)))? {
            let task = &mut self.tasks[index];
            task.add_event(now, TaskEventKind::RestartRequested);
            match &mut task.step {
                TaskStep::Backoff(timer) => timer.length = Duration::ZERO,
                _ => task.stop(&rules.tasks[index], AfterStop::Restart, now),
            }
        }
        Ok(())
    }

    /// Stops what runs and goes through the lifecycle again, hooks included.
    pub(crate) fn restart_all(&mut self, rules: &GroupPolicy, now: Timestamp) -> Result<(), CommandError> {
        if self.shutdown.is_some() {
            return Err(CommandError::Stopping);
        }
        if let Some(task) = self.tasks.iter().find(|task| task.step == TaskStep::Starting) {
            return Err(CommandError::Starting(task.state.name.clone()));
        }
        for (task, rule) in self.tasks.iter_mut().zip(&rules.tasks).filter(|(task, _)| task.step != TaskStep::Waiting) {
            task.add_event(now, TaskEventKind::RestartRequested);
            if task.is_active() { task.stop(rule, AfterStop::Rewind, now) } else { task.reset(now) }
        }
        Ok(())
    }

    /// Takes every step that is due, and returns what the drivers must do for it, by task.
    pub(crate) fn advance(
        &mut self,
        rules: &GroupPolicy,
        may_start: bool,
        is_ready: impl Fn(usize) -> bool,
        now: Timestamp,
    ) -> Vec<(usize, DriverAction)> {
        self.enforce_max_run(rules, now);
        self.advance_shutdown(rules, now);
        let turns = self.startable_roles(rules);
        let step = |(index, (task, rule)): (usize, (&mut TaskLifecycle, &TaskPolicy))| {
            let due = task.is_due(&turns, rule.role, now);
            let has_room = self.parked.as_ref().is_none_or(|paused| !paused.idle.contains(&index));
            let allowed = (may_start && has_room || rule.role == LifecycleRole::Poststop) && is_ready(index);
            let start = (due && allowed).then(|| task.start(now));
            // Twice, since a time-out of zero is over as soon as the signal is sent.
            [start, task.advance_stop(rule, now), task.advance_stop(rule, now)]
                .into_iter()
                .flatten()
                .map(move |action| (index, action))
        };
        self.tasks.iter_mut().zip(&rules.tasks).enumerate().flat_map(step).collect()
    }

    /// How long until [`AllocLifecycle::advance`] has more to do, if nothing else happens.
    pub(crate) fn next_wake(&self, now: Timestamp) -> Option<Duration> {
        let timers = self.tasks.iter().filter_map(|task| match task.step {
            TaskStep::Draining(timer, _) | TaskStep::Signalled(timer, _) | TaskStep::Backoff(timer) => Some(timer),
            _ => None,
        });
        let timers = timers.chain(self.shutdown.map(|ending| ending.delay)).chain(self.deadline());
        timers.map(|timer| timer.left(now)).filter(|left| !left.is_zero()).min()
    }

    /// The roles whose waiting tasks may start.
    fn startable_roles(&self, rules: &GroupPolicy) -> Vec<LifecycleRole> {
        let all = |role, test: fn(&TaskLifecycle, &TaskPolicy) -> bool| {
            self.tasks.iter().zip(&rules.tasks).all(|(task, rule)| rule.role != role || test(task, rule))
        };
        let ahead = [LifecycleRole::Prestart, LifecycleRole::Main, LifecycleRole::Poststart];
        if self.shutdown.is_some() {
            let stopped = ahead.into_iter().all(|role| all(role, |task, _| task.is_done()));
            return if stopped { vec![LifecycleRole::Poststop] } else { Vec::new() };
        }
        let rewinding = self.tasks.iter().any(|task| task.after_stop() == Some(AfterStop::Rewind));
        let prepared =
            all(LifecycleRole::Prestart, |task, rule| if rule.sidecar { task.has_started } else { task.is_done() });
        let open = [!rewinding, prepared, all(LifecycleRole::Main, |task, _| task.has_started)];
        ahead.into_iter().zip(open).map_while(|(role, open)| open.then_some(role)).collect()
    }

    /// Begins the end if the tasks themselves call for it.
    fn shut_down_if_done(&mut self, rules: &GroupPolicy, now: Timestamp) {
        let tasks = || self.tasks.iter().zip(&rules.tasks);
        let counts = |rule: &TaskPolicy| rule.role != LifecycleRole::Poststop && !rule.sidecar;
        let (cause, event) = if let Some(task) = self.tasks.iter().find(|task| task.state.failed) {
            (ShutdownCause::TaskFailed, TaskEventKind::SiblingFailed { task: task.state.name.clone() })
        } else if tasks().any(|(task, rule)| rule.leader && task.is_done()) {
            (ShutdownCause::LeaderSucceeded, TaskEventKind::LeaderEnded)
        } else if tasks().all(|(task, rule)| task.is_done() || !counts(rule)) {
            (ShutdownCause::MainTasksSucceeded, TaskEventKind::MainTasksEnded)
        } else {
            return;
        };
        self.begin_shutdown(rules, cause, Some(event), now);
    }

    fn begin_shutdown(
        &mut self,
        rules: &GroupPolicy,
        cause: ShutdownCause,
        event: Option<TaskEventKind>,
        now: Timestamp,
    ) {
        if self.shutdown.is_some() {
            return;
        }
        let length = if self.has_process() { rules.shutdown_delay } else { Duration::ZERO };
        (self.blocker, self.shutdown) =
            (None, Some(Shutdown { cause, delay: Timer { from: now, length }, stops_poststop: false }));
        for (task, rule) in self.tasks.iter_mut().zip(&rules.tasks) {
            if let Some(event) = event.as_ref().filter(|_| !task.is_done() && rule.role != LifecycleRole::Poststop) {
                task.add_event(now, event.clone());
            }
            if task.is_active() && !length.is_zero() {
                task.add_event(now, TaskEventKind::ShutdownDelay { delay: length });
            }
        }
    }

    /// Stops the leader, then the other tasks, then the sidecars.
    fn advance_shutdown(&mut self, rules: &GroupPolicy, now: Timestamp) {
        let Some(ending) = self.shutdown else { return };
        // Poststop tasks clear up after the others, and there is nothing to clear up if none was begun.
        let spares_poststop = self.has_begun() && !ending.stops_poststop;
        let doomed = |rule: &TaskPolicy| rule.role != LifecycleRole::Poststop || !spares_poststop;
        let active = self.tasks.iter().zip(&rules.tasks).filter(|(task, _)| task.is_active());
        let rank = active.map(|(_, rule)| rule.stop_rank()).min();
        for (task, rule) in
            self.tasks.iter_mut().zip(&rules.tasks).filter(|(task, rule)| doomed(rule) && !task.is_done())
        {
            let its_turn = ending.delay.is_over(now) && Some(rule.stop_rank()) == rank;
            if !task.is_active() {
                task.add_event(now, TaskEventKind::Killed);
                task.enter(TaskStep::Done(TaskOutcome::Stopped), now);
            } else if its_turn || task.after_stop().is_some() {
                task.stop(rule, AfterStop::End, now);
            }
        }
    }

    pub(crate) fn progress(&self, rules: &GroupPolicy) -> Progress {
        let tasks = self.tasks.iter().map(|task| task.state.clone()).collect();
        Progress {
            status: self.status(rules),
            hold: self.blocker.clone().map(Box::new),
            tasks,
            services: self.registrations.clone(),
            restart_turn: self.restart_turn,
            timed_out: self.has_timed_out(),
            input_wait: self.parked.as_ref().map(|paused| Box::new(paused.wait.clone())),
        }
    }

    /// It is final only when no process is left, because the servers then give its room away.
    fn status(&self, rules: &GroupPolicy) -> AllocStatus {
        let Some(ending) = self.shutdown.filter(|_| self.has_finished()) else {
            let running = self.tasks.iter().any(|task| task.state.phase == TaskPhase::Running);
            return if running { AllocStatus::Running } else { AllocStatus::Pending };
        };
        let mut main_tasks = self.tasks.iter().zip(&rules.tasks).filter(|(_, rule)| rule.role == LifecycleRole::Main);
        let work_is_done = main_tasks.all(|(task, _)| task.step == TaskStep::Done(TaskOutcome::Succeeded));
        match ending.cause {
            ShutdownCause::LeaderSucceeded => AllocStatus::Complete,
            ShutdownCause::TimedOut | ShutdownCause::TaskFailed => AllocStatus::Failed,
            _ if self.tasks.iter().any(|task| task.state.failed) => AllocStatus::Failed,
            ShutdownCause::Requested(cause) if rules.batch && !work_is_done && !cause.is_deliberate() => {
                AllocStatus::Failed
            }
            _ => AllocStatus::Complete,
        }
    }
}
