//! One task's steps from start to end, over any number of attempts.

use std::sync::Arc;
use std::time::Duration;

use drover_driver::{TaskEnd, TaskStatus};
use drover_model::Timestamp;
use drover_model::alloc::event::{EVENTS_MAX, TaskEvent, TaskEventKind};
use drover_model::alloc::progress::{TaskPhase, TaskState};
use serde::{Deserialize, Serialize};

use super::restart::{RestartPolicy, RestartTracker};
use super::{DriverAction, TaskPolicy, TimeAndJitter};

const KILL_TIMEOUT_CAPPED: &str = "Its `kill_timeout` is cut to the node's `max_kill_timeout`";

/// A wait that survives a restart of the agent.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Timer {
    pub from: Timestamp,
    pub length: Duration,
}

impl Timer {
    /// A timer is over if the clock was set back to before its start, rather than longer by that much.
    pub(super) fn left(self, now: Timestamp) -> Duration {
        if now < self.from { Duration::ZERO } else { self.length.saturating_sub(now.since(self.from)) }
    }

    pub(super) fn is_over(self, now: Timestamp) -> bool {
        self.left(now).is_zero()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum TaskStep {
    /// The task waits for its turn in the group's lifecycle.
    Waiting,
    Starting,
    Running,
    /// The task is to be stopped while its group goes on. It runs through the group's `shutdown_delay`, and until the
    /// tasks that stop before it have exited.
    StopQueued {
        group_delay: Timer,
        own_delay: Duration,
        after: AfterStop,
    },
    /// The task runs on through its `shutdown_delay`.
    #[serde(rename = "Draining")]
    ShutdownDelay(Timer, AfterStop),
    /// The task has had its kill signal, and its `kill_timeout` runs.
    Signalled(Timer, AfterStop),
    Killing(AfterStop),
    Backoff(Timer),
    Done(TaskOutcome),
}

/// What follows once a task that is being stopped has gone.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum AfterStop {
    End,
    Restart,
    /// The task is restarted if its policy allows, as after a crash.
    Retry,
    Fail,
    /// The task waits for its turn again, because the whole lifecycle starts over.
    #[serde(rename = "Rewind")]
    Reset,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum TaskOutcome {
    Succeeded,
    Failed,
    /// The task was stopped, or never started, for a reason outside itself. Its exit code says nothing.
    Stopped,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct TaskLifecycle {
    pub state: TaskState,
    pub step: TaskStep,
    /// The number of its latest attempt; 0 before the first.
    pub attempt: u64,
    /// Whether the task has started in this pass through the lifecycle.
    pub has_started: bool,
    /// Whether the node has stopped the task to restart it, and it has yet to start. Later tasks wait for it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_restarting: bool,
    /// The change for which its process has yet to be restarted.
    #[serde(default)]
    pub outdated_by: Option<String>,
    /// When that restart waits no longer for its turn, since a secret that the process holds is running out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restart_by: Option<Timestamp>,
    #[serde(rename = "window")]
    restarts: RestartTracker,
    #[serde(rename = "dropping")]
    is_dropping_output: bool,
}

impl TaskLifecycle {
    pub(super) fn new(name: Arc<str>, now: Timestamp) -> Self {
        let state = TaskState {
            name,
            events: vec![TaskEvent { at: now, kind: TaskEventKind::Received }],
            ..Default::default()
        };
        Self {
            state,
            step: TaskStep::Waiting,
            attempt: 0,
            has_started: false,
            is_restarting: false,
            outdated_by: None,
            restart_by: None,
            restarts: RestartTracker::default(),
            is_dropping_output: false,
        }
    }

    pub(super) fn add_event(&mut self, at: Timestamp, event: TaskEventKind) {
        let events = &mut self.state.events;
        if events.len() >= EVENTS_MAX {
            events.remove(0);
        }
        events.push(TaskEvent { at, kind: event });
    }

    /// Whether the task has a process, or is about to.
    pub(super) fn is_active(&self) -> bool {
        !matches!(self.step, TaskStep::Waiting | TaskStep::Backoff(_) | TaskStep::Done(_))
    }

    /// Whether the task runs, or is between two attempts.
    pub(super) fn is_running_or_restarting(&self) -> bool {
        match self.step {
            TaskStep::Running | TaskStep::Backoff(_) => true,
            TaskStep::Starting => self.has_started,
            _ => matches!(self.after_stop(), Some(AfterStop::Restart | AfterStop::Retry | AfterStop::Reset)),
        }
    }

    pub(super) fn is_done(&self) -> bool {
        matches!(self.step, TaskStep::Done(_))
    }

    pub(super) fn after_stop(&self) -> Option<AfterStop> {
        match self.step {
            TaskStep::ShutdownDelay(_, after) | TaskStep::Signalled(_, after) | TaskStep::Killing(after) => Some(after),
            TaskStep::StopQueued { after, .. } => Some(after),
            _ => None,
        }
    }

    pub(super) fn start(&mut self, now: Timestamp) -> DriverAction {
        self.restarts.open(now);
        self.attempt += 1;
        self.outdated_by = None;
        self.restart_by = None;
        self.enter(TaskStep::Starting, now);
        DriverAction::Start
    }

    /// Signals the task's process after `delay`.
    pub(super) fn begin_stop(&mut self, delay: Duration, after: AfterStop, now: Timestamp) {
        if !delay.is_zero() {
            self.add_event(now, TaskEventKind::ShutdownDelay { delay });
        }
        self.step = TaskStep::ShutdownDelay(Timer { from: now, length: delay }, after);
    }

    /// Changes what follows the task's stop, if it is being stopped.
    pub(super) fn set_after_stop(&mut self, next: AfterStop) {
        if let TaskStep::StopQueued { after, .. }
        | TaskStep::ShutdownDelay(_, after)
        | TaskStep::Signalled(_, after)
        | TaskStep::Killing(after) = &mut self.step
        {
            *after = next;
        }
    }

    /// Kills the task's process at the next step, if it has one, and lets no other follow.
    pub(super) fn kill(&mut self, now: Timestamp) {
        if self.state.phase == TaskPhase::Running && !matches!(self.step, TaskStep::Killing(_)) {
            self.step = TaskStep::Signalled(Timer { from: now, length: Duration::ZERO }, AfterStop::End);
        }
    }

    /// Takes the next step of a stop, if its time has come.
    pub(super) fn advance_stop(&mut self, task_policy: &TaskPolicy, now: Timestamp) -> Option<DriverAction> {
        match self.step {
            TaskStep::ShutdownDelay(timer, after) if timer.is_over(now) => {
                self.add_event(
                    now,
                    TaskEventKind::Killing {
                        signal: task_policy.kill_signal.to_string(),
                        timeout: task_policy.kill_timeout,
                    },
                );
                if task_policy.is_kill_timeout_capped {
                    self.add_event(now, TaskEventKind::DriverMessage(KILL_TIMEOUT_CAPPED.into()));
                }
                self.step = TaskStep::Signalled(Timer { from: now, length: task_policy.kill_timeout }, after);
                Some(DriverAction::Stop(task_policy.kill_signal))
            }
            TaskStep::Signalled(timer, after) if timer.is_over(now) => {
                self.step = TaskStep::Killing(after);
                Some(DriverAction::Kill)
            }
            _ => None,
        }
    }

    /// Applies a status from the driver, which may repeat an earlier one. The task restarts only if it `should_run`.
    pub(super) fn observe(
        &mut self,
        task_policy: &TaskPolicy,
        status: TaskStatus,
        should_run: bool,
        time: TimeAndJitter,
    ) {
        if !self.is_active() || status.attempt < self.attempt {
            return;
        }
        // The driver is ahead only if the machine lost power before this record reached the disk.
        self.attempt = status.attempt;
        if let (TaskStep::Starting, Some(at)) = (self.step, status.started) {
            self.state.started = Some(at);
            self.has_started = true;
            self.is_restarting = false;
            // Repeating this at each restart would push other events out of the task's history.
            let unlimited = status.limit_error.map(|why| format!("It runs without its memory limit: {why}"));
            if let Some(event) = unlimited.map(TaskEventKind::DriverMessage)
                && self.state.events.iter().all(|earlier| earlier.kind != event)
            {
                self.add_event(at, event);
            }
            self.add_event(at, TaskEventKind::Started);
            self.enter(TaskStep::Running, at);
        }
        let was_dropping = std::mem::replace(&mut self.is_dropping_output, status.log_error.is_some());
        if let Some(why) = status.log_error.filter(|_| !was_dropping) {
            self.add_event(time.now, TaskEventKind::OutputDropped(why));
        }
        if let Some((at, end)) = status.ended {
            self.on_exit(task_policy, at, end, should_run, time);
        }
    }

    fn on_exit(
        &mut self,
        task_policy: &TaskPolicy,
        at: Timestamp,
        end: TaskEnd,
        should_run: bool,
        time: TimeAndJitter,
    ) {
        let succeeded = matches!(end, TaskEnd::Exited(exit) if exit.is_success());
        match end {
            TaskEnd::Exited(exit) => self.add_event(at, TaskEventKind::Terminated(exit)),
            TaskEnd::Expired(exit) => {
                if let Some(exit) = exit {
                    self.add_event(at, TaskEventKind::Terminated(exit));
                }
                self.add_event(at, TaskEventKind::Killed);
                return self.enter(TaskStep::Done(TaskOutcome::Stopped), at);
            }
            TaskEnd::NotStarted(why) => self.add_event(at, TaskEventKind::DriverFailed(why)),
            TaskEnd::ImageRefused(why) => {
                self.add_event(at, TaskEventKind::DriverFailed(why));
                self.state.is_image_refused = true;
                return self.enter(TaskStep::Done(TaskOutcome::Failed), at);
            }
            TaskEnd::Unrecoverable(why) => {
                self.add_event(at, why);
                return self.enter(TaskStep::Done(TaskOutcome::Failed), at);
            }
        }
        let now = time.now;
        // A batch task that succeeds before it is signalled must not be restarted, or its work would run twice.
        let is_unsignalled = matches!(self.step, TaskStep::StopQueued { .. } | TaskStep::ShutdownDelay(..));
        let has_finished = succeeded && !task_policy.restarts_on_success;
        match self.after_stop() {
            Some(AfterStop::Restart | AfterStop::Retry) if has_finished && is_unsignalled => {
                self.enter(TaskStep::Done(TaskOutcome::Succeeded), at)
            }
            Some(AfterStop::End) => {
                self.add_event(at, TaskEventKind::Killed);
                self.enter(TaskStep::Done(TaskOutcome::Stopped), at);
            }
            Some(AfterStop::Restart) => self.restart_after(Duration::ZERO, now),
            Some(AfterStop::Reset) => self.reset(now),
            Some(AfterStop::Fail) => self.enter(TaskStep::Done(TaskOutcome::Failed), at),
            None if has_finished => self.enter(TaskStep::Done(TaskOutcome::Succeeded), at),
            None | Some(AfterStop::Retry) if !should_run => self.enter(TaskStep::Done(TaskOutcome::Stopped), at),
            None | Some(AfterStop::Retry) => match self.restarts.next_delay(&task_policy.restart, now, time.jitter) {
                Some(delay) => self.restart_after(delay, now),
                None => {
                    let RestartPolicy { attempts, interval, .. } = task_policy.restart;
                    self.add_event(now, TaskEventKind::NotRestarting { attempts, interval });
                    self.enter(TaskStep::Done(TaskOutcome::Failed), at);
                }
            },
        }
    }

    fn restart_after(&mut self, delay: Duration, now: Timestamp) {
        self.add_event(now, TaskEventKind::Restarting { delay });
        self.state.restarts = self.state.restarts.saturating_add(1);
        self.state.last_restart = Some(now);
        self.enter(TaskStep::Backoff(Timer { from: now, length: delay }), now);
    }

    pub(super) fn reset(&mut self, now: Timestamp) {
        if !matches!(self.step, TaskStep::Waiting | TaskStep::Backoff(_)) {
            self.restart_after(Duration::ZERO, now);
        }
        self.has_started = false;
        self.is_restarting = false;
        self.enter(TaskStep::Waiting, now);
    }

    pub(super) fn enter(&mut self, step: TaskStep, at: Timestamp) {
        self.step = step;
        self.state.phase = match step {
            TaskStep::Waiting | TaskStep::Starting | TaskStep::Backoff(_) => TaskPhase::Pending,
            TaskStep::Running
            | TaskStep::StopQueued { .. }
            | TaskStep::ShutdownDelay(..)
            | TaskStep::Signalled(..)
            | TaskStep::Killing(_) => TaskPhase::Running,
            TaskStep::Done(_) => TaskPhase::Dead,
        };
        self.is_restarting &= !self.is_done();
        self.state.failed = step == TaskStep::Done(TaskOutcome::Failed);
        self.state.finished = self.is_done().then_some(at);
    }
}
