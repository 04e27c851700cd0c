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

use pausing::Paused;
pub(crate) use pausing::{Cue, Readiness};
pub(crate) use task::{End, TaskStatus};
use task::{Outcome, Step, TaskLife, Then, Timer};

/// What the job says about a group's lifecycle. Its tasks are in the same order as those of the [`AllocLifecycle`].
#[derive(Debug, Clone)]
pub(crate) struct Rules {
    pub batch: bool,
    pub max_run: Option<Duration>,
    pub shutdown_delay: Duration,
    pub tasks: Vec<TaskRule>,
}

impl Rules {
    pub(crate) fn without_delays(&self) -> Self {
        let tasks = self.tasks.iter().map(|rule| TaskRule { shutdown_delay: Duration::ZERO, ..rule.clone() });
        Self { shutdown_delay: Duration::ZERO, tasks: tasks.collect(), ..self.clone() }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct TaskRule {
    pub role: Role,
    pub sidecar: bool,
    pub leader: bool,
    /// Whether it is restarted even after a success.
    pub keeps_running: bool,
    pub restart: restart::Policy,
    pub shutdown_delay: Duration,
    pub kill_signal: Signal,
    pub kill_timeout: Duration,
    /// The room that it can give up while it waits.
    pub cpu: Mhz,
    pub memory: Mib,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Prestart,
    Main,
    Poststart,
    Poststop,
}

impl TaskRule {
    /// Tasks are stopped in rising order of this.
    fn stop_rank(&self) -> u8 {
        match self {
            Self { role: Role::Poststop, .. } => 3,
            Self { leader: true, .. } => 0,
            Self { sidecar: false, .. } => 1,
            Self { sidecar: true, .. } => 2,
        }
    }
}

/// The time, and a random number between 0 and 1.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Moment {
    pub now: Timestamp,
    pub jitter: f64,
}

/// What to ask of a task's driver.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Action {
    Start,
    Signal(Signal),
    /// Ask it to end, with its kill signal.
    Stop(Signal),
    Kill,
}

/// Why a user's request cannot be met.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Refusal {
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
    hold: Option<StartBlocker>,
    #[serde(default)]
    paused: Option<Paused>,
    /// The turn to restart in place that it asks for, or is taking.
    #[serde(default)]
    turn: Option<u32>,
    /// Its `max_run_duration`, once a task has started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    time_limit: Option<Timer>,
    /// Whether its tasks have had the event that it exceeds its `ephemeral_disk.size`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    was_over_size: bool,
    ending: Option<Ending>,
    tasks: Vec<TaskLife>,
    /// These two are stored with it, so that services keep their ids and their health when the agent restarts.
    #[serde(default)]
    pub roster: Arc<ServiceSerials>,
    #[serde(default)]
    pub registrations: Vec<Registration>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Ending {
    cause: Cause,
    /// The group's shutdown delay.
    delay: Timer,
    /// Whether even poststop tasks are stopped.
    abrupt: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Cause {
    Told(StopCause),
    TaskFailed,
    LeaderSucceeded,
    MainTasksSucceeded,
    TimedOut,
}

impl AllocLifecycle {
    pub(crate) fn new(tasks: impl IntoIterator<Item = Arc<str>>, now: Timestamp) -> Self {
        let tasks = tasks.into_iter().map(|name| TaskLife::new(name, now)).collect();
        Self {
            hold: None,
            paused: None,
            turn: None,
            time_limit: None,
            was_over_size: false,
            ending: None,
            tasks,
            roster: Arc::default(),
            registrations: Vec::new(),
        }
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &Arc<str>> {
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
        self.tasks.iter().any(TaskLife::is_active)
    }

    pub(crate) fn is_starting(&self) -> bool {
        self.tasks.iter().any(|task| task.step == Step::Starting)
    }

    /// The tasks that are still starting, though the group has begun to end.
    pub(crate) fn needless_starts(&self, rules: &Rules) -> impl Iterator<Item = usize> {
        (0..self.tasks.len()).filter(|&task| self.tasks[task].step == Step::Starting && !self.wants(&rules.tasks[task]))
    }

    fn wants(&self, rule: &TaskRule) -> bool {
        self.ending.is_none_or(|ending| rule.role == Role::Poststop && !ending.abrupt)
    }

    pub(crate) fn is_over(&self) -> bool {
        self.tasks.iter().all(TaskLife::is_done)
    }

    pub(crate) fn note(&mut self, task: usize, now: Timestamp, what: TaskEventKind) {
        self.tasks[task].note(now, what);
    }

    /// Records what keeps it from starting, or that nothing does.
    pub(crate) fn set_hold(&mut self, hold: Option<&StartBlocker>, now: Timestamp) {
        if self.hold.as_ref() == hold || self.ending.is_some() {
            return;
        }
        self.hold = hold.cloned();
        for (task, hold) in self.tasks.iter_mut().zip(hold.into_iter().cycle()) {
            task.note(now, TaskEventKind::Held(hold.clone()));
        }
    }

    pub(crate) fn observe(&mut self, rules: &Rules, task: usize, seen: TaskStatus, moment: Moment) {
        if seen.has_expired() && seen.attempt >= self.attempt(task) && self.tasks[task].is_active() {
            self.expire(rules, moment.now);
        }
        let rule = &rules.tasks[task];
        let wanted = self.wants(rule);
        self.tasks[task].observe(rule, seen, wanted, moment);
        self.notice_end(rules, moment.now);
    }

    /// Takes in the first sighting after a restart of the agent, and returns what must be asked for again.
    pub(crate) fn resume(
        &mut self,
        rules: &Rules,
        task: usize,
        seen: Option<TaskStatus>,
        moment: Moment,
    ) -> Option<Action> {
        let life = &mut self.tasks[task];
        let attempt = life.attempt;
        match seen.filter(|seen| seen.attempt >= attempt) {
            Some(seen) => self.observe(rules, task, seen, moment),
            None if life.step == Step::Starting => life.enter(Step::Waiting, moment.now),
            None => {
                let ended = Some((moment.now, End::Exited(Exit::Unknown)));
                self.observe(rules, task, TaskStatus { attempt, started: None, ended, dropping: None }, moment);
            }
        }
        matches!(self.tasks[task].step, Step::Killing(_)).then_some(Action::Kill)
    }

    pub(crate) fn stop(&mut self, rules: &Rules, cause: StopCause, now: Timestamp) {
        self.begin_end(rules, Cause::Told(cause), None, now);
    }

    /// Cuts short an end that has begun: there is no more waiting for poststop tasks.
    pub(crate) fn hurry(&mut self) {
        if let Some(ending) = &mut self.ending {
            ending.abrupt = true;
        }
    }

    /// Ends the shutdown delays that are running, and takes those to come out of the rules.
    pub(crate) fn skip_delays(&mut self, rules: &mut Rules) {
        *rules = rules.without_delays();
        if let Some(ending) = &mut self.ending {
            ending.delay.length = Duration::ZERO;
        }
        for task in &mut self.tasks {
            if let Step::Draining(timer, _) = &mut task.step {
                timer.length = Duration::ZERO;
            }
        }
    }

    /// The tasks that a user's request is for: the one it names, or all that run.
    pub(crate) fn running(&self, task: Option<usize>) -> Result<Vec<usize>, Refusal> {
        self.select(task, |task| task.state.phase == TaskPhase::Running)
    }

    fn select(&self, task: Option<usize>, fits: impl Fn(&TaskLife) -> bool) -> Result<Vec<usize>, Refusal> {
        let chosen = (0..self.tasks.len()).filter(|&index| task.is_none_or(|task| task == index));
        match (chosen.filter(|&index| fits(&self.tasks[index])).collect::<Vec<_>>(), task) {
            (found, _) if !found.is_empty() => Ok(found),
            (_, Some(task)) => Err(Refusal::NotRunning(self.tasks[task].state.name.clone())),
            (_, None) => Err(Refusal::NoneRunning),
        }
    }

    /// Restarts tasks for a user, at once and without using up their attempts.
    pub(crate) fn restart(&mut self, rules: &Rules, task: Option<usize>, now: Timestamp) -> Result<(), Refusal> {
        if self.ending.is_some() {
            return Err(Refusal::Stopping);
        }
        for index in self.select(task, |task| matches!(task.step, Step::Running | Step::Backoff(_)))? {
            let task = &mut self.tasks[index];
            task.note(now, TaskEventKind::RestartRequested);
            match &mut task.step {
                Step::Backoff(timer) => timer.length = Duration::ZERO,
                _ => task.stop(&rules.tasks[index], Then::Restart, now),
            }
        }
        Ok(())
    }

    /// Stops what runs and goes through the lifecycle again, hooks included.
    pub(crate) fn restart_all(&mut self, rules: &Rules, now: Timestamp) -> Result<(), Refusal> {
        if self.ending.is_some() {
            return Err(Refusal::Stopping);
        }
        if let Some(task) = self.tasks.iter().find(|task| task.step == Step::Starting) {
            return Err(Refusal::Starting(task.state.name.clone()));
        }
        for (task, rule) in self.tasks.iter_mut().zip(&rules.tasks).filter(|(task, _)| task.step != Step::Waiting) {
            task.note(now, TaskEventKind::RestartRequested);
            if task.is_active() { task.stop(rule, Then::Rewind, now) } else { task.rewind(now) }
        }
        Ok(())
    }

    /// Takes every step that is due, and returns what the drivers must do for it, by task.
    pub(crate) fn advance(
        &mut self,
        rules: &Rules,
        may_start: bool,
        is_ready: impl Fn(usize) -> bool,
        now: Timestamp,
    ) -> Vec<(usize, Action)> {
        self.keep_time(rules, now);
        self.wind_down(rules, now);
        let turns = self.turns(rules);
        let step = |(index, (task, rule)): (usize, (&mut TaskLife, &TaskRule))| {
            let due = task.is_due(&turns, rule.role, now);
            let has_room = self.paused.as_ref().is_none_or(|paused| !paused.idle.contains(&index));
            let allowed = (may_start && has_room || rule.role == Role::Poststop) && is_ready(index);
            let start = (due && allowed).then(|| task.start(now));
            // Twice, since a time-out of zero is over as soon as the signal is sent.
            [start, task.press(rule, now), task.press(rule, now)]
                .into_iter()
                .flatten()
                .map(move |action| (index, action))
        };
        self.tasks.iter_mut().zip(&rules.tasks).enumerate().flat_map(step).collect()
    }

    /// How long until [`AllocLifecycle::advance`] has more to do, if nothing else happens.
    pub(crate) fn next_wake(&self, now: Timestamp) -> Option<Duration> {
        let timers = self.tasks.iter().filter_map(|task| match task.step {
            Step::Draining(timer, _) | Step::Signalled(timer, _) | Step::Backoff(timer) => Some(timer),
            _ => None,
        });
        let timers = timers.chain(self.ending.map(|ending| ending.delay)).chain(self.deadline());
        timers.map(|timer| timer.left(now)).filter(|left| !left.is_zero()).min()
    }

    /// The roles whose waiting tasks may start.
    fn turns(&self, rules: &Rules) -> Vec<Role> {
        let all = |role, test: fn(&TaskLife, &TaskRule) -> bool| {
            self.tasks.iter().zip(&rules.tasks).all(|(task, rule)| rule.role != role || test(task, rule))
        };
        let ahead = [Role::Prestart, Role::Main, Role::Poststart];
        if self.ending.is_some() {
            let stopped = ahead.into_iter().all(|role| all(role, |task, _| task.is_done()));
            return if stopped { vec![Role::Poststop] } else { Vec::new() };
        }
        let rewinding = self.tasks.iter().any(|task| task.then() == Some(Then::Rewind));
        let prepared = all(Role::Prestart, |task, rule| if rule.sidecar { task.has_started } else { task.is_done() });
        let open = [!rewinding, prepared, all(Role::Main, |task, _| task.has_started)];
        ahead.into_iter().zip(open).map_while(|(role, open)| open.then_some(role)).collect()
    }

    /// Begins the end if the tasks themselves call for it.
    fn notice_end(&mut self, rules: &Rules, now: Timestamp) {
        let tasks = || self.tasks.iter().zip(&rules.tasks);
        let counts = |rule: &TaskRule| rule.role != Role::Poststop && !rule.sidecar;
        let (cause, event) = if let Some(task) = self.tasks.iter().find(|task| task.state.failed) {
            (Cause::TaskFailed, TaskEventKind::SiblingFailed { task: task.state.name.clone() })
        } else if tasks().any(|(task, rule)| rule.leader && task.is_done()) {
            (Cause::LeaderSucceeded, TaskEventKind::LeaderEnded)
        } else if tasks().all(|(task, rule)| task.is_done() || !counts(rule)) {
            (Cause::MainTasksSucceeded, TaskEventKind::MainTasksEnded)
        } else {
            return;
        };
        self.begin_end(rules, cause, Some(event), now);
    }

    fn begin_end(&mut self, rules: &Rules, cause: Cause, event: Option<TaskEventKind>, now: Timestamp) {
        if self.ending.is_some() {
            return;
        }
        let length = if self.has_process() { rules.shutdown_delay } else { Duration::ZERO };
        (self.hold, self.ending) = (None, Some(Ending { cause, delay: Timer { from: now, length }, abrupt: false }));
        for (task, rule) in self.tasks.iter_mut().zip(&rules.tasks) {
            if let Some(event) = event.as_ref().filter(|_| !task.is_done() && rule.role != Role::Poststop) {
                task.note(now, event.clone());
            }
            if task.is_active() && !length.is_zero() {
                task.note(now, TaskEventKind::ShutdownDelay { delay: length });
            }
        }
    }

    /// Stops the leader, then the other tasks, then the sidecars.
    fn wind_down(&mut self, rules: &Rules, now: Timestamp) {
        let Some(ending) = self.ending else { return };
        // Poststop tasks clear up after the others, and there is nothing to clear up if none was begun.
        let spares_poststop = self.has_begun() && !ending.abrupt;
        let doomed = |rule: &TaskRule| rule.role != Role::Poststop || !spares_poststop;
        let active = self.tasks.iter().zip(&rules.tasks).filter(|(task, _)| task.is_active());
        let rank = active.map(|(_, rule)| rule.stop_rank()).min();
        for (task, rule) in
            self.tasks.iter_mut().zip(&rules.tasks).filter(|(task, rule)| doomed(rule) && !task.is_done())
        {
            let its_turn = ending.delay.is_over(now) && Some(rule.stop_rank()) == rank;
            if !task.is_active() {
                task.note(now, TaskEventKind::Killed);
                task.enter(Step::Done(Outcome::Stopped), now);
            } else if its_turn || task.then().is_some() {
                task.stop(rule, Then::End, now);
            }
        }
    }

    pub(crate) fn progress(&self, rules: &Rules) -> Progress {
        let tasks = self.tasks.iter().map(|task| task.state.clone()).collect();
        Progress {
            status: self.status(rules),
            hold: self.hold.clone().map(Box::new),
            tasks,
            services: self.registrations.clone(),
            restart_turn: self.turn,
            timed_out: self.has_timed_out(),
            input_wait: self.paused.as_ref().map(|paused| Box::new(paused.pause.clone())),
        }
    }

    /// It is final only when no process is left, because the servers then give its room away.
    fn status(&self, rules: &Rules) -> AllocStatus {
        let Some(ending) = self.ending.filter(|_| self.is_over()) else {
            let running = self.tasks.iter().any(|task| task.state.phase == TaskPhase::Running);
            return if running { AllocStatus::Running } else { AllocStatus::Pending };
        };
        let mut main_tasks = self.tasks.iter().zip(&rules.tasks).filter(|(_, rule)| rule.role == Role::Main);
        let work_is_done = main_tasks.all(|(task, _)| task.step == Step::Done(Outcome::Succeeded));
        match ending.cause {
            Cause::LeaderSucceeded => AllocStatus::Complete,
            Cause::TimedOut | Cause::TaskFailed => AllocStatus::Failed,
            _ if self.tasks.iter().any(|task| task.state.failed) => AllocStatus::Failed,
            Cause::Told(cause) if rules.batch && !work_is_done && !cause.is_deliberate() => AllocStatus::Failed,
            _ => AllocStatus::Complete,
        }
    }
}
