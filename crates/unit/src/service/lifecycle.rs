//! A service's state machine, with systemd's states: which command runs next, and when the service restarts.
//!
//! A [`ServiceLifecycle`] is plain data. It reads no clock and starts nothing, and is stored as it is.

use std::fmt::Display;
use std::time::Duration;

use drover_model::Timestamp;
use drover_model::alloc::event::Exit;
use drover_model::job::{Signal, UnitState, UnitStatus};
use serde::{Deserialize, Serialize};

use super::{DEFAULT_TIMEOUT, Exec, ExecPhase, Restart, Service};

/// The signals that end a daemon without it counting as failed.
const CLEAN_SIGNALS: [Signal; 4] = [Signal::SigHup, Signal::SigInt, Signal::SigTerm, Signal::SigPipe];
/// The code that systemd reports for a command that it could not run.
const NOT_RUN: Exit = Exit::Code(203);

/// The state of one plain service. The caller runs the processes in `main` and `control`, and reports their ends.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ServiceLifecycle {
    /// The process of `ExecStart=`, for a service that is not `oneshot`.
    pub main: Option<Process>,
    /// The process of any other command: systemd's control process.
    pub control: Option<Process>,
    phase: Phase,
    since: Timestamp,
    is_launched: bool,
    /// Whether the unit was launched again while it was stopping.
    starts_again: bool,
    /// The serial of the latest process.
    serial: u64,
    /// The first failure since the service last started, and its description.
    #[serde(rename = "fault")]
    failure: Option<(FailureKind, String)>,
    main_exit: Option<Exit>,
    /// The times of the starts within the start limit's interval.
    starts: Vec<Timestamp>,
}

/// One run of one command.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// Rises with each process, so that two runs of one command differ.
    pub serial: u64,
    #[serde(rename = "stage")]
    exec_phase: ExecPhase,
    index: usize,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
enum Phase {
    #[default]
    Dead,
    Failed,
    #[serde(rename = "Doing")]
    Executing(ExecPhase),
    Running,
    Exited,
    Terminating,
    Killing,
    AutoRestart,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum FailureKind {
    Code,
    Signal,
    Timeout,
    StartLimit,
}

impl Process {
    /// The command that the process runs.
    pub fn command(self, service: &Service) -> Option<&Exec> {
        service.commands(self.exec_phase).get(self.index)
    }
}

impl ServiceLifecycle {
    /// Starts or stops the service, if `launched` has changed.
    pub fn set_launched(&mut self, service: &Service, launched: bool, now: Timestamp) {
        if std::mem::replace(&mut self.is_launched, launched) == launched {
            return;
        }
        self.starts.clear();
        self.starts_again = false;
        match (launched, self.phase) {
            (true, Phase::Dead | Phase::Failed) => self.start(service, now),
            (true, _) => self.starts_again = true,
            (false, Phase::AutoRestart) => {
                self.phase = Phase::Dead;
                self.failure = None;
            }
            (false, Phase::Executing(ExecPhase::StartPre | ExecPhase::Start | ExecPhase::StartPost)) => {
                self.terminate(service, now)
            }
            (false, Phase::Running | Phase::Exited) => self.run(service, ExecPhase::Stop, 0, now),
            (false, _) => {}
        }
    }

    /// Records how a process ended, or the error that kept it from running, and advances the state.
    pub fn ended(&mut self, service: &Service, process: Process, end: Result<Exit, impl Display>, now: Timestamp) {
        let was_main = self.main.take_if(|main| *main == process).is_some();
        if !was_main && self.control.take_if(|control| *control == process).is_none() {
            return;
        }
        let succeeded = self.record_exit(service, process, end);
        match self.phase {
            Phase::Running => self.after_start(service, now),
            Phase::Executing(_) if was_main => {}
            Phase::Executing(exec_phase) if succeeded => self.run(service, exec_phase, process.index + 1, now),
            _ if process.exec_phase == ExecPhase::StopPost => self.finish(service, now),
            Phase::Executing(_) => self.terminate(service, now),
            _ if self.has_process() => {}
            _ => self.run(service, ExecPhase::StopPost, 0, now),
        }
    }

    /// How long until [`Self::on_timeout`] is due, if nothing else happens.
    pub fn time_left(&self, service: &Service, now: Timestamp) -> Option<Duration> {
        let limit = |timeout: Duration| Some(timeout).filter(|timeout| !timeout.is_zero());
        let length = match self.phase {
            Phase::Executing(ExecPhase::Stop | ExecPhase::StopPost) | Phase::Terminating => limit(service.stop_timeout),
            Phase::Executing(_) => limit(service.start_timeout.or((!service.is_oneshot).then_some(DEFAULT_TIMEOUT))?),
            Phase::AutoRestart => Some(service.restart_delay),
            _ => None,
        };
        Some(length.filter(|&length| length != Duration::MAX)?.saturating_sub(now.since(self.since)))
    }

    /// Advances the state once [`Self::time_left`] has run out.
    pub fn on_timeout(&mut self, service: &Service, now: Timestamp) {
        if self.phase == Phase::AutoRestart {
            return self.start(service, now);
        }
        let description = format!("it timed out in {}", self.states().1);
        self.failure.get_or_insert((FailureKind::Timeout, description));
        match self.phase {
            Phase::Terminating | Phase::Executing(ExecPhase::StopPost) => self.enter(Phase::Killing, now),
            _ => self.terminate(service, now),
        }
    }

    /// The signal that the service's processes should have been sent by now.
    pub fn signal(&self, service: &Service) -> Option<Signal> {
        match self.phase {
            Phase::Terminating => Some(service.kill_signal.unwrap_or(Signal::SigTerm)),
            Phase::Killing => Some(Signal::SigKill),
            _ => None,
        }
    }

    /// Whether the service is dead or failed, with no restart pending.
    pub fn is_at_rest(&self) -> bool {
        matches!(self.phase, Phase::Dead | Phase::Failed)
    }

    /// The service's state, in systemd's words.
    pub fn status(&self) -> UnitStatus {
        let (active, sub) = self.states();
        let has_ended = self.is_at_rest() || self.phase == Phase::AutoRestart;
        UnitStatus {
            state: if self.is_launched { UnitState::Launched } else { UnitState::Loaded },
            load: "loaded".into(),
            active: active.into(),
            sub: sub.into(),
            busy: !has_ended && active != "active",
            failure: self.failure.as_ref().filter(|_| has_ended).map(|(_, description)| description.clone()),
            under_systemd: false,
        }
    }

    /// systemd's `ActiveState` and `SubState`.
    fn states(&self) -> (&'static str, &'static str) {
        match self.phase {
            Phase::Dead => ("inactive", "dead"),
            Phase::Failed => ("failed", "failed"),
            Phase::Executing(ExecPhase::StartPre) => ("activating", "start-pre"),
            Phase::Executing(ExecPhase::Start) => ("activating", "start"),
            Phase::Executing(ExecPhase::StartPost) => ("activating", "start-post"),
            Phase::AutoRestart => ("activating", "auto-restart"),
            Phase::Running => ("active", "running"),
            Phase::Exited => ("active", "exited"),
            Phase::Executing(ExecPhase::Stop) => ("deactivating", "stop"),
            Phase::Terminating => ("deactivating", "stop-sigterm"),
            Phase::Killing => ("deactivating", "stop-sigkill"),
            Phase::Executing(ExecPhase::StopPost) => ("deactivating", "stop-post"),
        }
    }

    fn has_process(&self) -> bool {
        self.main.is_some() || self.control.is_some()
    }

    fn enter(&mut self, phase: Phase, now: Timestamp) {
        self.phase = phase;
        self.since = now;
    }

    fn process(&mut self, exec_phase: ExecPhase, index: usize) -> Process {
        self.serial += 1;
        Process { serial: self.serial, exec_phase, index }
    }

    fn start(&mut self, service: &Service, now: Timestamp) {
        self.starts.retain(|&start| now.since(start) < service.start_interval);
        if service.start_burst > 0 && self.starts.len() >= service.start_burst {
            let last = self.failure.take().map(|(_, description)| format!("{description}, and ")).unwrap_or_default();
            self.failure = Some((FailureKind::StartLimit, format!("{last}it was started too often in a row")));
            return self.enter(Phase::Failed, now);
        }
        if service.start_burst > 0 {
            self.starts.push(now);
        }
        self.failure = None;
        self.main_exit = None;
        self.starts_again = false;
        self.run(service, ExecPhase::StartPre, 0, now);
    }

    /// Runs the command at `index` of a phase or, if there is none, goes on to the next phase.
    fn run(&mut self, service: &Service, exec_phase: ExecPhase, index: usize, now: Timestamp) {
        if exec_phase == ExecPhase::Start && !service.is_oneshot {
            self.main = Some(self.process(exec_phase, index));
        } else if index < service.commands(exec_phase).len() {
            self.control = Some(self.process(exec_phase, index));
            return self.enter(Phase::Executing(exec_phase), now);
        }
        match exec_phase {
            ExecPhase::StartPre => self.run(service, ExecPhase::Start, 0, now),
            ExecPhase::Start => self.run(service, ExecPhase::StartPost, 0, now),
            ExecPhase::StartPost => self.after_start(service, now),
            ExecPhase::Stop => self.terminate(service, now),
            ExecPhase::StopPost => self.finish(service, now),
        }
    }

    /// Chooses the state once the start has finished, by which time the main process may have ended too.
    fn after_start(&mut self, service: &Service, now: Timestamp) {
        if self.main.is_some() {
            self.enter(Phase::Running, now);
        } else if self.failure.is_some() {
            self.terminate(service, now);
        } else if service.remain_after_exit {
            self.enter(Phase::Exited, now);
        } else {
            self.run(service, ExecPhase::Stop, 0, now);
        }
    }

    fn terminate(&mut self, service: &Service, now: Timestamp) {
        if self.has_process() {
            self.enter(Phase::Terminating, now)
        } else {
            self.run(service, ExecPhase::StopPost, 0, now)
        }
    }

    fn finish(&mut self, service: &Service, now: Timestamp) {
        if self.starts_again {
            self.start(service, now);
        } else if self.is_launched && self.should_restart(service) {
            self.enter(Phase::AutoRestart, now);
        } else if self.failure.is_some() {
            self.enter(Phase::Failed, now);
        } else {
            self.enter(Phase::Dead, now);
        }
    }

    fn should_restart(&self, service: &Service) -> bool {
        let among = |exits: &[Exit]| self.main_exit.is_some_and(|exit| exits.contains(&exit));
        let failure = self.failure.as_ref().map(|&(failure, _)| failure);
        let by_policy = match service.restart {
            Restart::No => false,
            Restart::Always => true,
            Restart::OnSuccess => failure.is_none(),
            Restart::OnFailure => failure.is_some(),
            Restart::OnAbnormal => failure.is_some_and(|failure| failure != FailureKind::Code),
            Restart::OnAbort => failure == Some(FailureKind::Signal),
        };
        let wants_restart = by_policy || among(&service.always_restart_after);
        wants_restart && !among(&service.never_restart_after)
    }

    /// Returns whether the process succeeded. If it did not, the failure is recorded.
    fn record_exit(&mut self, service: &Service, process: Process, end: Result<Exit, impl Display>) -> bool {
        let Some(command) = process.command(service) else { return true };
        let exit = *end.as_ref().unwrap_or(&NOT_RUN);
        let is_start = process.exec_phase == ExecPhase::Start;
        if is_start {
            self.main_exit = Some(exit);
        }
        let by = |signal: Signal| exit == Exit::Signal(signal.number());
        let was_requested = self.phase == Phase::Terminating && self.signal(service).is_some_and(by);
        let is_clean_signal = !service.is_oneshot && CLEAN_SIGNALS.into_iter().any(by);
        let is_clean = service.successes.contains(&exit) || is_clean_signal;
        let is_clean_start = is_start && is_clean;
        if exit.is_success() || command.may_fail || was_requested || is_clean_start {
            return true;
        }
        let failure = if matches!(exit, Exit::Code(_)) { FailureKind::Code } else { FailureKind::Signal };
        let how = end.map_or_else(|error| format!("could not be run: {error}"), |exit| exit.to_string());
        self.failure.get_or_insert((failure, format!("Exec{:?}={} {how}", process.exec_phase, command.program)));
        false
    }
}
