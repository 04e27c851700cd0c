//! Holds a plain service without systemd: has the supervisor run the commands that its [`ServiceLifecycle`] asks for.

use drover_driver::TaskConfig;
use drover_driver::process::RawExecPolicy;
use drover_driver::runtime::{now, sleep_or_forever};
use drover_fs::blocking;
use drover_model::alloc::event::Exit;
use drover_model::job::Signal;
use drover_supervisor::{Launch, Run, Supervisor};
use drover_unit::BadName;
use drover_unit::service::{Host, NeedsSystemd, Process, Service, ServiceLifecycle};
use tokio::sync::watch;

use crate::command::{self, CommandError};
use crate::handle::UnitHandle;
use crate::record::{Backend, NativeState, RecordDir, UnitRecord};

/// The supervisor knows one attempt number for each process. Its low bits count the commands of one attempt of the task.
const SERIAL_BITS: u32 = 40;

/// Why a unit cannot run without systemd.
#[derive(Debug, thiserror::Error)]
pub(crate) enum NotNative {
    #[error("raw_exec is off")]
    RawExecDisabled,
    #[error(transparent)]
    Name(#[from] BadName),
    #[error(transparent)]
    NeedsSystemd(#[from] NeedsSystemd),
}

/// Runs plain services as processes of the supervisor.
pub(crate) struct Native {
    pub supervisor: Supervisor,
    /// `None` if `raw_exec` is off, in which case no command starts.
    pub policy: Option<RawExecPolicy>,
}

impl Native {
    /// The state in which a unit starts out, if it can run without systemd. This call blocks.
    pub(crate) fn prepare(&self, record: &UnitRecord, task: &TaskConfig) -> Result<NativeState, NotNative> {
        let policy = self.policy.as_ref().ok_or(NotNative::RawExecDisabled)?;
        let host = Host {
            hostname: rustix::system::uname().nodename().to_string_lossy().into(),
            machine_id: std::fs::read_to_string("/etc/machine-id").unwrap_or_default().trim().into(),
        };
        read_service(record, &host)?;
        let environment = policy.allowed_env(&task.env, &[]);
        Ok(NativeState { host, environment, logs: task.log_files(), lifecycle: ServiceLifecycle::default() })
    }

    /// Sends a signal to the service's main process.
    pub(crate) async fn signal(&self, key: &str, signal: Signal) {
        let run = self.supervisor.watch(key).await.borrow().clone();
        if let Some(run) = run {
            self.supervisor.signal(key, run.attempt, signal.number()).await;
        }
    }

    /// Returns once the unit is to be unloaded and has stopped.
    pub(crate) async fn run(&self, records: &RecordDir, handle: &UnitHandle, record: UnitRecord, state: NativeState) {
        let mut main = ProcessSlot::new(&self.supervisor, record.key.clone()).await;
        let mut control = ProcessSlot::new(&self.supervisor, format!("{}+control", record.key)).await;
        match read_service(&record, &state.host) {
            Ok(service) => {
                let unit = NativeUnit { native: self, records, record, state, service };
                unit.reconcile(handle, &mut main, &mut control).await;
            }
            Err(error) => tracing::error!("{} is stopped, since {error}", record.job),
        }
        self.supervisor.forget(&main.key).await;
        self.supervisor.forget(&control.key).await;
    }
}

fn read_service(record: &UnitRecord, host: &Host) -> Result<Service, NotNative> {
    Ok(Service::read(&record.job.id.parse()?, &record.options, host)?)
}

/// One key of the supervisor's. A service has one for its main process, and one for its other commands, as in systemd.
struct ProcessSlot {
    key: String,
    run: watch::Receiver<Option<Run>>,
    last_signal: Option<(Process, Signal)>,
}

impl ProcessSlot {
    async fn new(supervisor: &Supervisor, key: String) -> Self {
        Self { run: supervisor.watch(&key).await, key, last_signal: None }
    }

    fn pid(&self) -> Option<i32> {
        let run = self.run.borrow();
        Some(run.as_ref().filter(|run| run.ended.is_none())?.started.as_ref()?.pid)
    }
}

/// The loop of one service.
struct NativeUnit<'a> {
    native: &'a Native,
    records: &'a RecordDir,
    record: UnitRecord,
    state: NativeState,
    service: Service,
}

impl NativeUnit<'_> {
    async fn reconcile(mut self, handle: &UnitHandle, main: &mut ProcessSlot, control: &mut ProcessSlot) {
        let mut desired = handle.desired.subscribe();
        let mut stored = self.state.lifecycle.clone();
        loop {
            if let Some(launched) = self.record.should_launch(*desired.borrow_and_update()) {
                self.state.lifecycle.set_launched(&self.service, launched, now());
            }
            // Record a command before it runs, so that the next agent neither repeats nor loses it.
            if stored != self.state.lifecycle {
                stored = self.state.lifecycle.clone();
                self.records.update(&mut self.record, Backend::Native(Box::new(self.state.clone()))).await;
            }
            if let Some(process) = stored.main {
                self.advance(main, process, None).await;
            }
            if let Some(process) = stored.control {
                self.advance(control, process, main.pid()).await;
            }
            if stored != self.state.lifecycle {
                continue;
            }
            handle.report(stored.status());
            if self.record.is_unloading && stored.is_at_rest() {
                return;
            }
            let timeout = sleep_or_forever(stored.time_left(&self.service, now()));
            tokio::select! {
                Ok(()) = desired.changed() => {}
                Ok(()) = main.run.changed() => {}
                Ok(()) = control.run.changed() => {}
                () = timeout => self.state.lifecycle.on_timeout(&self.service, now()),
            }
        }
    }

    /// Starts `process` if it has not run, signals it if that is due, and notifies the lifecycle if it has ended.
    async fn advance(&mut self, slot: &mut ProcessSlot, process: Process, main_pid: Option<i32>) {
        use drover_supervisor::Exit as ProcessExit;

        let attempt = self.record.attempt << SERIAL_BITS | process.serial;
        let known = slot.run.borrow_and_update().clone().filter(|run| run.attempt >= attempt);
        let run = match known {
            Some(run) => Ok(run),
            None => self.start(&slot.key, attempt, process, main_pid).await,
        };
        let end = match run.map(|run| run.ended.map(|ended| ended.exit)) {
            Ok(None) => return self.signal_if_due(slot, attempt, process).await,
            Ok(Some(ProcessExit::Code(code))) => Ok(Exit::Code(code)),
            Ok(Some(ProcessExit::Signal(signal))) => Ok(Exit::Signal(signal)),
            Ok(Some(ProcessExit::NotStarted(reason))) => Err(reason),
            Ok(Some(_)) => Ok(Exit::Unknown),
            Err(error) => Err(error.to_string()),
        };
        self.state.lifecycle.ended(&self.service, process, end, now());
    }

    async fn signal_if_due(&self, slot: &mut ProcessSlot, attempt: u64, process: Process) {
        let Some(signal) = self.state.lifecycle.signal(&self.service) else { return };
        if slot.last_signal.replace((process, signal)) == Some((process, signal)) {
            return;
        }
        let supervisor = &self.native.supervisor;
        if signal == Signal::SigKill {
            supervisor.kill(&slot.key).await;
        } else if self.service.signals_only_first {
            supervisor.signal(&slot.key, attempt, signal.number()).await;
        } else {
            supervisor.signal_all(&slot.key, attempt, signal.number()).await;
        }
    }

    async fn start(
        &self,
        key: &str,
        attempt: u64,
        process: Process,
        main_pid: Option<i32>,
    ) -> Result<Run, CommandError> {
        let exec = process.command(&self.service).ok_or(CommandError::NoCommand)?.clone();
        let policy = self.native.policy.clone().ok_or(CommandError::RawExecDisabled)?;
        let service = self.service.clone();
        let mut env = self.state.environment.clone();
        env.extend(main_pid.map(|pid| ("MAINPID".into(), pid.to_string())));
        let command = blocking(move || command::build(&service, &exec, env, &policy)).await?;
        let launch = Launch { key: key.into(), attempt, command, logs: self.state.logs.clone() };
        Ok(self.native.supervisor.start(launch).await)
    }
}
