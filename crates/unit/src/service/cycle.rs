//! A service's way through systemd's states: which command runs next, and when it is started again.
//!
//! A [`ServiceLifecycle`] is plain data. It reads no clock and starts nothing, and is stored as it is.

use std::time::Duration;

use drover_model::Timestamp;
use drover_model::event::Exit;
use drover_model::job::{Signal, UnitState, UnitStatus};
use serde::{Deserialize, Serialize};

use super::{DEFAULT_TIMEOUT, Exec, ExecPhase, Restart, Service};

/// The signals by which a daemon may end without having failed.
const CLEAN_SIGNALS: [Signal; 4] = [Signal::SigHup, Signal::SigInt, Signal::SigTerm, Signal::SigPipe];
/// The code that systemd reports for a command that it could not run.
const NOT_RUN: Exit = Exit::Code(203);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ServiceLifecycle {
    /// The `ExecStart=` of a service that is not `oneshot`.
    pub main: Option<Process>,
    /// Any other command.
    pub control: Option<Process>,
    phase: Phase,
    since: Timestamp,
    is_launched: bool,
    /// Whether it was launched again while it was stopping.
    starts_again: bool,
    serial: u64,
    /// The first thing that went wrong since it last started.
    fault: Option<(Fault, String)>,
    main_exit: Option<Exit>,
    /// Those within the interval of its start limit.
    starts: Vec<Timestamp>,
}

/// One run of one command.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// Rises with each.
    pub serial: u64,
    stage: ExecPhase,
    index: usize,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
enum Phase {
    #[default]
    Dead,
    Failed,
    Doing(ExecPhase),
    Running,
    Exited,
    Terminating,
    Killing,
    AutoRestart,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Fault {
    Code,
    Signal,
    Timeout,
    StartLimit,
}

impl Process {
    pub fn command(self, service: &Service) -> Option<&Exec> {
        service.commands(self.stage).get(self.index)
    }
}

impl ServiceLifecycle {
    /// Starts or stops it, if `launched` is news.
    pub fn set_launched(&mut self, service: &Service, launched: bool, now: Timestamp) {
        if std::mem::replace(&mut self.is_launched, launched) == launched {
            return;
        }
        self.starts.clear();
        self.starts_again = false;
        match (launched, self.phase) {
            (true, Phase::Dead | Phase::Failed) => self.start(service, now),
            (true, _) => self.starts_again = true,
            (false, Phase::AutoRestart) => (self.phase, self.fault) = (Phase::Dead, None),
            (false, Phase::Doing(ExecPhase::StartPre | ExecPhase::Start | ExecPhase::StartPost)) => {
                self.terminate(service, now)
            }
            (false, Phase::Running | Phase::Exited) => self.run(service, ExecPhase::Stop, 0, now),
            (false, _) => {}
        }
    }

    /// Takes note of how a process ended, or of why it never ran.
    pub fn ended(&mut self, service: &Service, process: Process, end: Result<Exit, String>, now: Timestamp) {
        let was_main = self.main.take_if(|main| *main == process).is_some();
        if !was_main && self.control.take_if(|control| *control == process).is_none() {
            return;
        }
        let went_well = self.judge(service, process, end);
        match self.phase {
            Phase::Running => self.settle(service, now),
            Phase::Doing(_) if was_main => {}
            Phase::Doing(stage) if went_well => self.run(service, stage, process.index + 1, now),
            _ if process.stage == ExecPhase::StopPost => self.finish(service, now),
            Phase::Doing(_) => self.terminate(service, now),
            _ if self.has_process() => {}
            _ => self.run(service, ExecPhase::StopPost, 0, now),
        }
    }

    /// How long until [`ServiceLifecycle::time_is_up`] is due, if nothing else happens.
    pub fn time_left(&self, service: &Service, now: Timestamp) -> Option<Duration> {
        let limit = |timeout: Duration| Some(timeout).filter(|timeout| !timeout.is_zero());
        let length = match self.phase {
            Phase::Doing(ExecPhase::Stop | ExecPhase::StopPost) | Phase::Terminating => limit(service.stop_timeout),
            Phase::Doing(_) => limit(service.start_timeout.or((!service.is_oneshot).then_some(DEFAULT_TIMEOUT))?),
            Phase::AutoRestart => Some(service.restart_delay),
            _ => None,
        };
        Some(length.filter(|&length| length != Duration::MAX)?.saturating_sub(now.since(self.since)))
    }

    pub fn on_timeout(&mut self, service: &Service, now: Timestamp) {
        if self.phase == Phase::AutoRestart {
            return self.start(service, now);
        }
        let trouble = format!("it timed out in {}", self.words().1);
        self.fault.get_or_insert((Fault::Timeout, trouble));
        match self.phase {
            Phase::Terminating | Phase::Doing(ExecPhase::StopPost) => self.enter(Phase::Killing, now),
            _ => self.terminate(service, now),
        }
    }

    /// The signal that its processes should have had by now.
    pub fn signal(&self, service: &Service) -> Option<Signal> {
        match self.phase {
            Phase::Terminating => Some(service.kill_signal.unwrap_or(Signal::SigTerm)),
            Phase::Killing => Some(Signal::SigKill),
            _ => None,
        }
    }

    pub fn is_at_rest(&self) -> bool {
        matches!(self.phase, Phase::Dead | Phase::Failed)
    }

    pub fn status(&self) -> UnitStatus {
        let (active, sub) = self.words();
        let has_ended = self.is_at_rest() || self.phase == Phase::AutoRestart;
        UnitStatus {
            state: if self.is_launched { UnitState::Launched } else { UnitState::Loaded },
            load: "loaded".into(),
            active: active.into(),
            sub: sub.into(),
            busy: !has_ended && active != "active",
            trouble: self.fault.as_ref().filter(|_| has_ended).map(|(_, trouble)| trouble.clone()),
            under_systemd: false,
        }
    }

    fn words(&self) -> (&'static str, &'static str) {
        match self.phase {
            Phase::Dead => ("inactive", "dead"),
            Phase::Failed => ("failed", "failed"),
            Phase::Doing(ExecPhase::StartPre) => ("activating", "start-pre"),
            Phase::Doing(ExecPhase::Start) => ("activating", "start"),
            Phase::Doing(ExecPhase::StartPost) => ("activating", "start-post"),
            Phase::AutoRestart => ("activating", "auto-restart"),
            Phase::Running => ("active", "running"),
            Phase::Exited => ("active", "exited"),
            Phase::Doing(ExecPhase::Stop) => ("deactivating", "stop"),
            Phase::Terminating => ("deactivating", "stop-sigterm"),
            Phase::Killing => ("deactivating", "stop-sigkill"),
            Phase::Doing(ExecPhase::StopPost) => ("deactivating", "stop-post"),
        }
    }

    fn has_process(&self) -> bool {
        self.main.is_some() || self.control.is_some()
    }

    fn enter(&mut self, phase: Phase, now: Timestamp) {
        (self.phase, self.since) = (phase, now);
    }

    fn process(&mut self, stage: ExecPhase, index: usize) -> Process {
        self.serial += 1;
        Process { serial: self.serial, stage, index }
    }

    fn start(&mut self, service: &Service, now: Timestamp) {
        self.starts.retain(|&start| now.since(start) < service.start_interval);
        if service.start_burst > 0 && self.starts.len() >= service.start_burst {
            let last = self.fault.take().map(|(_, trouble)| format!("{trouble}, and ")).unwrap_or_default();
            self.fault = Some((Fault::StartLimit, format!("{last}it was started too often in a row")));
            return self.enter(Phase::Failed, now);
        }
        self.starts.extend((service.start_burst > 0).then_some(now));
        (self.fault, self.main_exit, self.starts_again) = (None, None, false);
        self.run(service, ExecPhase::StartPre, 0, now);
    }

    /// Runs the command at `index` of a stage, or goes on to what follows the stage.
    fn run(&mut self, service: &Service, stage: ExecPhase, index: usize, now: Timestamp) {
        if stage == ExecPhase::Start && !service.is_oneshot {
            self.main = Some(self.process(stage, index));
        } else if index < service.commands(stage).len() {
            self.control = Some(self.process(stage, index));
            return self.enter(Phase::Doing(stage), now);
        }
        match stage {
            ExecPhase::StartPre => self.run(service, ExecPhase::Start, 0, now),
            ExecPhase::Start => self.run(service, ExecPhase::StartPost, 0, now),
            ExecPhase::StartPost => self.settle(service, now),
            ExecPhase::Stop => self.terminate(service, now),
            ExecPhase::StopPost => self.finish(service, now),
        }
    }

    /// It has started, and may have ended too.
    fn settle(&mut self, service: &Service, now: Timestamp) {
        match () {
            () if self.main.is_some() => self.enter(Phase::Running, now),
            () if self.fault.is_some() => self.terminate(service, now),
            () if service.remains => self.enter(Phase::Exited, now),
            () => self.run(service, ExecPhase::Stop, 0, now),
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
        match () {
            () if self.starts_again => self.start(service, now),
            () if self.is_launched && self.restarts(service) => self.enter(Phase::AutoRestart, now),
            () if self.fault.is_some() => self.enter(Phase::Failed, now),
            () => self.enter(Phase::Dead, now),
        }
    }

    fn restarts(&self, service: &Service) -> bool {
        let among = |exits: &[Exit]| self.main_exit.is_some_and(|exit| exits.contains(&exit));
        let fault = self.fault.as_ref().map(|&(fault, _)| fault);
        let by_policy = match service.restart {
            Restart::No => false,
            Restart::Always => true,
            Restart::OnSuccess => fault.is_none(),
            Restart::OnFailure => fault.is_some(),
            Restart::OnAbnormal => fault.is_some_and(|fault| fault != Fault::Code),
            Restart::OnAbort => fault == Some(Fault::Signal),
        };
        !among(&service.never_restart_after) && (by_policy || among(&service.always_restart_after))
    }

    /// Whether a process did well. If not, that is noted.
    fn judge(&mut self, service: &Service, process: Process, end: Result<Exit, String>) -> bool {
        let Some(command) = process.command(service) else { return true };
        let (exit, is_start) = (*end.as_ref().unwrap_or(&NOT_RUN), process.stage == ExecPhase::Start);
        if is_start {
            self.main_exit = Some(exit);
        }
        let by = |signal: Signal| exit == Exit::Signal(signal.number());
        let as_asked = self.phase == Phase::Terminating && self.signal(service).is_some_and(by);
        let is_clean = service.successes.contains(&exit) || (!service.is_oneshot && CLEAN_SIGNALS.into_iter().any(by));
        if exit.is_success() || command.may_fail || as_asked || (is_start && is_clean) {
            return true;
        }
        let fault = if matches!(exit, Exit::Code(_)) { Fault::Code } else { Fault::Signal };
        let how = end.map_or_else(|why| format!("could not be run: {why}"), |exit| exit.to_string());
        self.fault.get_or_insert((fault, format!("Exec{:?}={} {how}", process.stage, command.program)));
        false
    }
}
