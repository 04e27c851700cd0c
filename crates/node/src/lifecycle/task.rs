//! One task's way from start to end, over any number of attempts.

use std::sync::Arc;
use std::time::Duration;

use drover_model::Timestamp;
use drover_model::event::{EVENTS_MAX, Exit, TaskEvent, TaskEventKind};
use drover_model::progress::{TaskPhase, TaskState};
use serde::{Deserialize, Serialize};

use super::restart::RestartTracker;
use super::{DriverAction, TaskPolicy, TimeAndJitter};

/// What a driver knows of a task's latest attempt.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct TaskStatus {
    pub attempt: u64,
    pub started: Option<Timestamp>,
    pub ended: Option<(Timestamp, End)>,
    /// Why its output is being dropped.
    pub dropping: Option<String>,
}

impl TaskStatus {
    pub(crate) fn has_expired(&self) -> bool {
        matches!(self.ended, Some((_, End::Expired(_))))
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum End {
    Exited(Exit),
    /// The supervisor stopped it for `stop_on_client_after`, or refused to start it, in which case it has no exit.
    Expired(Option<Exit>),
    /// The next attempt may fare better.
    NotStarted(String),
    /// No attempt can succeed, for the reason that this event gives.
    Hopeless(TaskEventKind),
}

/// A wait that survives a restart of the agent.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Timer {
    pub from: Timestamp,
    pub length: Duration,
}

impl Timer {
    /// If the clock was set back to before its beginning it is over, rather than longer by that much.
    pub(super) fn left(self, now: Timestamp) -> Duration {
        if now < self.from { Duration::ZERO } else { self.length.saturating_sub(now.since(self.from)) }
    }

    pub(super) fn is_over(self, now: Timestamp) -> bool {
        self.left(now).is_zero()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum TaskStep {
    /// For its turn in the group's lifecycle.
    Waiting,
    Starting,
    Running,
    /// It runs through its shutdown delay.
    Draining(Timer, AfterStop),
    /// It has had its kill signal.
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
    /// It is restarted if its policy allows, as after a crash.
    Retry,
    Fail,
    /// It waits for its turn again, because the whole lifecycle starts over.
    Rewind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum TaskOutcome {
    Succeeded,
    Failed,
    /// It was ended, or never begun, for a reason outside itself. Its exit code says nothing.
    Stopped,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct TaskLifecycle {
    pub state: TaskState,
    pub step: TaskStep,
    /// The number of its latest attempt; 0 before the first.
    pub attempt: u64,
    /// Whether it has started in this pass through the lifecycle.
    pub has_started: bool,
    /// The change for which its process has yet to be restarted.
    #[serde(default)]
    pub outdated_by: Option<String>,
    /// When that restart waits no longer for its turn, since a secret that the process holds is running out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restart_by: Option<Timestamp>,
    window: RestartTracker,
    dropping: bool,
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
            outdated_by: None,
            restart_by: None,
            window: RestartTracker::default(),
            dropping: false,
        }
    }

    pub(super) fn add_event(&mut self, at: Timestamp, what: TaskEventKind) {
        let events = &mut self.state.events;
        if events.len() >= EVENTS_MAX {
            events.remove(0);
        }
        events.push(TaskEvent { at, kind: what });
    }

    /// Whether it has a process, or is about to.
    pub(super) fn is_active(&self) -> bool {
        !matches!(self.step, TaskStep::Waiting | TaskStep::Backoff(_) | TaskStep::Done(_))
    }

    pub(super) fn is_done(&self) -> bool {
        matches!(self.step, TaskStep::Done(_))
    }

    pub(super) fn after_stop(&self) -> Option<AfterStop> {
        match self.step {
            TaskStep::Draining(_, then) | TaskStep::Signalled(_, then) | TaskStep::Killing(then) => Some(then),
            _ => None,
        }
    }

    pub(super) fn start(&mut self, now: Timestamp) -> DriverAction {
        self.window.open(now);
        self.attempt += 1;
        (self.outdated_by, self.restart_by) = (None, None);
        self.enter(TaskStep::Starting, now);
        DriverAction::Start
    }

    /// Begins to stop its process, or changes what follows if that has begun.
    pub(super) fn stop(&mut self, rule: &TaskPolicy, then: AfterStop, now: Timestamp) {
        match &mut self.step {
            TaskStep::Running => {
                if !rule.shutdown_delay.is_zero() {
                    self.add_event(now, TaskEventKind::ShutdownDelay { delay: rule.shutdown_delay });
                }
                self.step = TaskStep::Draining(Timer { from: now, length: rule.shutdown_delay }, then);
            }
            TaskStep::Draining(_, after) | TaskStep::Signalled(_, after) | TaskStep::Killing(after) => *after = then,
            _ => {}
        }
    }

    /// Takes the next step of a stop, if its time has come.
    pub(super) fn advance_stop(&mut self, rule: &TaskPolicy, now: Timestamp) -> Option<DriverAction> {
        match self.step {
            TaskStep::Draining(timer, then) if timer.is_over(now) => {
                self.add_event(
                    now,
                    TaskEventKind::Killing { signal: rule.kill_signal.to_string(), timeout: rule.kill_timeout },
                );
                self.step = TaskStep::Signalled(Timer { from: now, length: rule.kill_timeout }, then);
                Some(DriverAction::Stop(rule.kill_signal))
            }
            TaskStep::Signalled(timer, then) if timer.is_over(now) => {
                self.step = TaskStep::Killing(then);
                Some(DriverAction::Kill)
            }
            _ => None,
        }
    }

    /// Takes in a sighting. One that tells nothing new changes nothing. A task that is not `wanted` never restarts.
    pub(super) fn observe(&mut self, rule: &TaskPolicy, seen: TaskStatus, wanted: bool, moment: TimeAndJitter) {
        if !self.is_active() || seen.attempt < self.attempt {
            return;
        }
        // The driver is ahead only if the machine lost power before this record reached the disk.
        self.attempt = seen.attempt;
        if let (TaskStep::Starting, Some(at)) = (self.step, seen.started) {
            (self.state.started, self.has_started) = (Some(at), true);
            self.add_event(at, TaskEventKind::Started);
            self.enter(TaskStep::Running, at);
        }
        if let (false, Some(why)) = (std::mem::replace(&mut self.dropping, seen.dropping.is_some()), seen.dropping) {
            self.add_event(moment.now, TaskEventKind::OutputDropped(why));
        }
        if let Some((at, end)) = seen.ended {
            self.on_exit(rule, at, end, wanted, moment);
        }
    }

    fn on_exit(&mut self, rule: &TaskPolicy, at: Timestamp, end: End, wanted: bool, moment: TimeAndJitter) {
        let succeeded = matches!(end, End::Exited(exit) if exit.is_success());
        match end {
            End::Exited(exit) => self.add_event(at, TaskEventKind::Terminated(exit)),
            End::Expired(exit) => {
                exit.into_iter().for_each(|exit| self.add_event(at, TaskEventKind::Terminated(exit)));
                self.add_event(at, TaskEventKind::Killed);
                return self.enter(TaskStep::Done(TaskOutcome::Stopped), at);
            }
            End::NotStarted(why) => self.add_event(at, TaskEventKind::DriverFailed(why)),
            End::Hopeless(why) => {
                self.add_event(at, why);
                return self.enter(TaskStep::Done(TaskOutcome::Failed), at);
            }
        }
        let now = moment.now;
        match self.after_stop() {
            Some(AfterStop::End) => {
                self.add_event(at, TaskEventKind::Killed);
                self.enter(TaskStep::Done(TaskOutcome::Stopped), at);
            }
            Some(AfterStop::Restart) => self.restart_after(Duration::ZERO, now),
            Some(AfterStop::Rewind) => self.reset(now),
            Some(AfterStop::Fail) => self.enter(TaskStep::Done(TaskOutcome::Failed), at),
            None if succeeded && !rule.keeps_running => self.enter(TaskStep::Done(TaskOutcome::Succeeded), at),
            None | Some(AfterStop::Retry) if !wanted => self.enter(TaskStep::Done(TaskOutcome::Stopped), at),
            None | Some(AfterStop::Retry) => match self.window.next_delay(&rule.restart, now, moment.jitter) {
                Some(delay) => self.restart_after(delay, now),
                None => {
                    let (attempts, interval) = (rule.restart.attempts, rule.restart.interval);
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
        self.enter(TaskStep::Waiting, now);
    }

    pub(super) fn enter(&mut self, step: TaskStep, at: Timestamp) {
        self.step = step;
        self.state.phase = match step {
            TaskStep::Waiting | TaskStep::Starting | TaskStep::Backoff(_) => TaskPhase::Pending,
            TaskStep::Running | TaskStep::Draining(..) | TaskStep::Signalled(..) | TaskStep::Killing(_) => {
                TaskPhase::Running
            }
            TaskStep::Done(_) => TaskPhase::Dead,
        };
        self.state.failed = step == TaskStep::Done(TaskOutcome::Failed);
        self.state.finished = self.is_done().then_some(at);
    }
}
