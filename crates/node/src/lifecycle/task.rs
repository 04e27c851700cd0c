//! One task's way from start to end, over any number of attempts.

use std::sync::Arc;
use std::time::Duration;

use drover_model::Timestamp;
use drover_model::event::{EVENTS_MAX, Exit, TaskEvent, TaskEventKind};
use drover_model::progress::{TaskPhase, TaskState};
use serde::{Deserialize, Serialize};

use super::restart::Window;
use super::{Action, Moment, TaskRule};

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
pub(super) enum Step {
    /// For its turn in the group's lifecycle.
    Waiting,
    Starting,
    Running,
    /// It runs through its shutdown delay.
    Draining(Timer, Then),
    /// It has had its kill signal.
    Signalled(Timer, Then),
    Killing(Then),
    Backoff(Timer),
    Done(Outcome),
}

/// What follows once a task that is being stopped has gone.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Then {
    End,
    Restart,
    /// It is restarted if its policy allows, as after a crash.
    Retry,
    Fail,
    /// It waits for its turn again, because the whole lifecycle starts over.
    Rewind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Outcome {
    Succeeded,
    Failed,
    /// It was ended, or never begun, for a reason outside itself. Its exit code says nothing.
    Stopped,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct TaskLife {
    pub state: TaskState,
    pub step: Step,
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
    window: Window,
    dropping: bool,
}

impl TaskLife {
    pub(super) fn new(name: Arc<str>, now: Timestamp) -> Self {
        let state = TaskState {
            name,
            events: vec![TaskEvent { at: now, kind: TaskEventKind::Received }],
            ..Default::default()
        };
        Self {
            state,
            step: Step::Waiting,
            attempt: 0,
            has_started: false,
            outdated_by: None,
            restart_by: None,
            window: Window::default(),
            dropping: false,
        }
    }

    pub(super) fn note(&mut self, at: Timestamp, what: TaskEventKind) {
        let events = &mut self.state.events;
        if events.len() >= EVENTS_MAX {
            events.remove(0);
        }
        events.push(TaskEvent { at, kind: what });
    }

    /// Whether it has a process, or is about to.
    pub(super) fn is_active(&self) -> bool {
        !matches!(self.step, Step::Waiting | Step::Backoff(_) | Step::Done(_))
    }

    pub(super) fn is_done(&self) -> bool {
        matches!(self.step, Step::Done(_))
    }

    pub(super) fn then(&self) -> Option<Then> {
        match self.step {
            Step::Draining(_, then) | Step::Signalled(_, then) | Step::Killing(then) => Some(then),
            _ => None,
        }
    }

    pub(super) fn start(&mut self, now: Timestamp) -> Action {
        self.window.open(now);
        self.attempt += 1;
        (self.outdated_by, self.restart_by) = (None, None);
        self.enter(Step::Starting, now);
        Action::Start
    }

    /// Begins to stop its process, or changes what follows if that has begun.
    pub(super) fn stop(&mut self, rule: &TaskRule, then: Then, now: Timestamp) {
        match &mut self.step {
            Step::Running => {
                if !rule.shutdown_delay.is_zero() {
                    self.note(now, TaskEventKind::ShutdownDelay { delay: rule.shutdown_delay });
                }
                self.step = Step::Draining(Timer { from: now, length: rule.shutdown_delay }, then);
            }
            Step::Draining(_, after) | Step::Signalled(_, after) | Step::Killing(after) => *after = then,
            _ => {}
        }
    }

    /// Takes the next step of a stop, if its time has come.
    pub(super) fn press(&mut self, rule: &TaskRule, now: Timestamp) -> Option<Action> {
        match self.step {
            Step::Draining(timer, then) if timer.is_over(now) => {
                self.note(
                    now,
                    TaskEventKind::Killing { signal: rule.kill_signal.to_string(), timeout: rule.kill_timeout },
                );
                self.step = Step::Signalled(Timer { from: now, length: rule.kill_timeout }, then);
                Some(Action::Stop(rule.kill_signal))
            }
            Step::Signalled(timer, then) if timer.is_over(now) => {
                self.step = Step::Killing(then);
                Some(Action::Kill)
            }
            _ => None,
        }
    }

    /// Takes in a sighting. One that tells nothing new changes nothing. A task that is not `wanted` never restarts.
    pub(super) fn observe(&mut self, rule: &TaskRule, seen: TaskStatus, wanted: bool, moment: Moment) {
        if !self.is_active() || seen.attempt < self.attempt {
            return;
        }
        // The driver is ahead only if the machine lost power before this record reached the disk.
        self.attempt = seen.attempt;
        if let (Step::Starting, Some(at)) = (self.step, seen.started) {
            (self.state.started, self.has_started) = (Some(at), true);
            self.note(at, TaskEventKind::Started);
            self.enter(Step::Running, at);
        }
        if let (false, Some(why)) = (std::mem::replace(&mut self.dropping, seen.dropping.is_some()), seen.dropping) {
            self.note(moment.now, TaskEventKind::OutputDropped(why));
        }
        if let Some((at, end)) = seen.ended {
            self.ended(rule, at, end, wanted, moment);
        }
    }

    fn ended(&mut self, rule: &TaskRule, at: Timestamp, end: End, wanted: bool, moment: Moment) {
        let succeeded = matches!(end, End::Exited(exit) if exit.is_success());
        match end {
            End::Exited(exit) => self.note(at, TaskEventKind::Terminated(exit)),
            End::Expired(exit) => {
                exit.into_iter().for_each(|exit| self.note(at, TaskEventKind::Terminated(exit)));
                self.note(at, TaskEventKind::Killed);
                return self.enter(Step::Done(Outcome::Stopped), at);
            }
            End::NotStarted(why) => self.note(at, TaskEventKind::DriverFailed(why)),
            End::Hopeless(why) => {
                self.note(at, why);
                return self.enter(Step::Done(Outcome::Failed), at);
            }
        }
        let now = moment.now;
        match self.then() {
            Some(Then::End) => {
                self.note(at, TaskEventKind::Killed);
                self.enter(Step::Done(Outcome::Stopped), at);
            }
            Some(Then::Restart) => self.restart_after(Duration::ZERO, now),
            Some(Then::Rewind) => self.rewind(now),
            Some(Then::Fail) => self.enter(Step::Done(Outcome::Failed), at),
            None if succeeded && !rule.keeps_running => self.enter(Step::Done(Outcome::Succeeded), at),
            None | Some(Then::Retry) if !wanted => self.enter(Step::Done(Outcome::Stopped), at),
            None | Some(Then::Retry) => match self.window.next_delay(&rule.restart, now, moment.jitter) {
                Some(delay) => self.restart_after(delay, now),
                None => {
                    let (attempts, interval) = (rule.restart.attempts, rule.restart.interval);
                    self.note(now, TaskEventKind::NotRestarting { attempts, interval });
                    self.enter(Step::Done(Outcome::Failed), at);
                }
            },
        }
    }

    fn restart_after(&mut self, delay: Duration, now: Timestamp) {
        self.note(now, TaskEventKind::Restarting { delay });
        self.state.restarts = self.state.restarts.saturating_add(1);
        self.state.last_restart = Some(now);
        self.enter(Step::Backoff(Timer { from: now, length: delay }), now);
    }

    pub(super) fn rewind(&mut self, now: Timestamp) {
        if !matches!(self.step, Step::Waiting | Step::Backoff(_)) {
            self.restart_after(Duration::ZERO, now);
        }
        self.has_started = false;
        self.enter(Step::Waiting, now);
    }

    pub(super) fn enter(&mut self, step: Step, at: Timestamp) {
        self.step = step;
        self.state.phase = match step {
            Step::Waiting | Step::Starting | Step::Backoff(_) => TaskPhase::Pending,
            Step::Running | Step::Draining(..) | Step::Signalled(..) | Step::Killing(_) => TaskPhase::Running,
            Step::Done(_) => TaskPhase::Dead,
        };
        self.state.failed = step == Step::Done(Outcome::Failed);
        self.state.finished = self.is_done().then_some(at);
    }
}
