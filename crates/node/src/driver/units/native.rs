//! Holds a plain service without systemd: has the supervisor run the commands that its [`ServiceLifecycle`] asks for.

use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use drover_model::event::Exit;
use drover_model::job::interpolate::Scope;
use drover_model::job::{Glob, Signal, Texts};
use drover_supervisor::{Command, Launch, Logs, Run, Supervisor};
use drover_unit::service::{Exec, Host, OptionalPath, Process, Service, ServiceLifecycle, environment_file};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::record::{Holder, Record};
use super::{Shared, Slot};
use crate::account::Account;
use crate::blocking::blocking;
use crate::config;
use crate::driver::Setup;
use crate::driver::raw_exec::{RawExec, check_user, find_program};
use crate::site::{now, sleep};

const ENVIRONMENT_FILE_BYTES_MAX: u64 = 1 << 20;
/// The supervisor knows one number for each run. Its low bits count the commands of one attempt of the task.
const SERIAL_BITS: u32 = 40;

/// All that is needed to run the service, and how far it has come.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Plan {
    host: Host,
    environment: Texts,
    logs: Option<Logs>,
    cycle: ServiceLifecycle,
}

impl Plan {
    /// It may block.
    pub(super) fn new(record: &Record, setup: &Setup, scope: &Scope<'_>, raw_exec: &RawExec) -> Result<Self, String> {
        let settings = raw_exec.settings.as_ref().ok_or("raw_exec is off")?;
        let host = Host {
            hostname: rustix::system::uname().nodename().to_string_lossy().into(),
            machine_id: std::fs::read_to_string("/etc/machine-id").unwrap_or_default().trim().into(),
        };
        service(record, &host)?;
        let mut environment = scope.environment().clone();
        environment.retain(|name, _| !settings.denied_envvars.iter().any(|denied| Glob::new(denied).matches(name)));
        Ok(Self { host, environment, logs: setup.logs(), cycle: ServiceLifecycle::default() })
    }
}

fn service(record: &Record, host: &Host) -> Result<Service, String> {
    let name = record.job.id.parse().map_err(|error| format!("{error}"))?;
    Service::read(&name, &record.options, host).map_err(|error| error.to_string())
}

pub(super) async fn signal(supervisor: &Supervisor, key: &str, signal: Signal) {
    let run = supervisor.watch(key).await.borrow().clone();
    if let Some(run) = run {
        supervisor.signal(key, run.attempt, signal.number()).await;
    }
}

/// The supervisor's key for the main process, or for the other commands.
struct Lane {
    key: String,
    run: watch::Receiver<Option<Run>>,
    signalled: Option<(Process, Signal)>,
}

impl Lane {
    async fn new(supervisor: &Supervisor, key: String) -> Self {
        Self { run: supervisor.watch(&key).await, key, signalled: None }
    }
}

/// Returns once the unit has stopped and is to leave.
pub(super) async fn hold(shared: &Shared, slot: &Slot, record: Record, plan: Plan) {
    let supervisor = &shared.raw_exec.supervisor;
    let mut lanes = [
        Lane::new(supervisor, record.key.clone()).await,
        Lane::new(supervisor, format!("{}+control", record.key)).await,
    ];
    match service(&record, &plan.host) {
        Ok(service) => Held { shared, record, plan, service }.follow(slot, &mut lanes).await,
        Err(why) => tracing::error!("{} is stopped, since {why}", record.job),
    }
    for lane in lanes {
        supervisor.forget(&lane.key).await;
    }
}

struct Held<'a> {
    shared: &'a Shared,
    record: Record,
    plan: Plan,
    service: Service,
}

impl Held<'_> {
    async fn follow(mut self, slot: &Slot, [main, control]: &mut [Lane; 2]) {
        let (mut wishes, mut stored) = (slot.wish.subscribe(), self.plan.cycle.clone());
        loop {
            if let Some(launched) = self.record.heed(*wishes.borrow_and_update()) {
                self.plan.cycle.set_launched(&self.service, launched, now());
            }
            // A command is on record before it runs, so that the next agent neither repeats nor loses it.
            if stored != self.plan.cycle {
                stored = self.plan.cycle.clone();
                self.record.update(&self.shared.dir, Holder::Native(Box::new(self.plan.clone()))).await;
            }
            self.tend(main, stored.main, None).await;
            let main_pid = main
                .run
                .borrow()
                .as_ref()
                .filter(|run| run.ended.is_none())
                .and_then(|run| Some(run.started.as_ref()?.pid));
            self.tend(control, stored.control, main_pid).await;
            if stored != self.plan.cycle {
                continue;
            }
            slot.tell(stored.status());
            if self.record.is_leaving && stored.is_at_rest() {
                return;
            }
            tokio::select! {
                Ok(()) = wishes.changed() => {}
                Ok(()) = main.run.changed() => {}
                Ok(()) = control.run.changed() => {}
                () = sleep(stored.time_left(&self.service, now())) => self.plan.cycle.on_timeout(&self.service, now()),
            }
        }
    }

    /// Starts `process` if it has not run, signals it if that is due, and tells the cycle if it has ended.
    async fn tend(&mut self, lane: &mut Lane, process: Option<Process>, main_pid: Option<i32>) {
        let Some(process) = process else { return };
        let (supervisor, attempt) =
            (&self.shared.raw_exec.supervisor, self.record.attempt << SERIAL_BITS | process.serial);
        let known = lane.run.borrow_and_update().clone().filter(|run| run.attempt >= attempt);
        let run = match known {
            Some(run) => Ok(run),
            None => self.start(&lane.key, attempt, process, main_pid).await,
        };
        if let Some(end) = run.map(|run| run.ended.map(|ended| ended.exit)).transpose() {
            return self.plan.cycle.ended(&self.service, process, end.and_then(exit), now());
        }
        if let Some(signal) = self.plan.cycle.signal(&self.service)
            && lane.signalled.replace((process, signal)) != Some((process, signal))
        {
            match signal {
                Signal::SigKill => supervisor.kill(&lane.key).await,
                _ if self.service.signals_only_first => supervisor.signal(&lane.key, attempt, signal.number()).await,
                _ => supervisor.signal_all(&lane.key, attempt, signal.number()).await,
            }
        }
    }

    async fn start(&self, key: &str, attempt: u64, process: Process, main_pid: Option<i32>) -> Result<Run, String> {
        let exec = process.command(&self.service).ok_or("the unit has no such command")?.clone();
        let settings = self.shared.raw_exec.settings.clone().ok_or("the node's settings no longer enable raw_exec")?;
        let (service, mut environment) = (self.service.clone(), self.plan.environment.clone());
        environment.extend(main_pid.map(|pid| ("MAINPID".into(), pid.to_string())));
        let command = blocking(move || command(&service, &exec, environment, &settings)).await?;
        let launch = Launch { key: key.into(), attempt, command, logs: self.plan.logs.clone() };
        Ok(self.shared.raw_exec.supervisor.start(launch).await)
    }
}

fn exit(exit: drover_supervisor::Exit) -> Result<Exit, String> {
    match exit {
        drover_supervisor::Exit::Code(code) => Ok(Exit::Code(code)),
        drover_supervisor::Exit::Signal(signal) => Ok(Exit::Signal(signal)),
        drover_supervisor::Exit::NotStarted(why) => Err(why),
        _ => Ok(Exit::Unknown),
    }
}

/// Users and environment files are looked up for each command, since an earlier one may have made them. It may block.
fn command(service: &Service, exec: &Exec, mut env: Texts, settings: &config::RawExec) -> Result<Command, String> {
    let (agent, mut user) = (rustix::process::geteuid(), None);
    if let Some(name) = &service.user {
        let account = Account::find(name).ok_or_else(|| format!("this node has no user {name:?}"))?;
        if account.user.uid != agent.as_raw() && !agent.is_root() {
            return Err(format!("only an agent that runs as root can run a unit as {name:?}"));
        }
        let own = [("HOME", &account.home), ("USER", &account.name), ("LOGNAME", &account.name)];
        env.extend(own.map(|(name, value)| (name.into(), value.clone())));
        user = (agent.is_root() && !exec.is_privileged).then_some(account.user);
    }
    check_user(&settings.denied_uids, &settings.denied_gids, user.as_ref())?;
    let dir = directory(service.working_directory.as_ref(), &env)?;
    let program = find_program(&exec.program, "/".as_ref(), &env).ok_or("there is no such program on this node")?;
    env.extend(service.environment.clone());
    for OptionalPath { path, is_optional } in &service.environment_files {
        match read(path) {
            Ok(text) => env.extend(environment_file(&text)),
            Err(error) if *is_optional && error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(format!("EnvironmentFile={path}: {error}")),
        }
    }
    Ok(Command {
        program,
        called: exec.called.clone().map(Into::into),
        args: exec.arguments(&env).into_iter().map(Into::into).collect(),
        env: env.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
        dir,
        user,
        ..Command::default()
    })
}

fn directory(wanted: Option<&OptionalPath>, env: &Texts) -> Result<PathBuf, String> {
    let Some(OptionalPath { path, is_optional }) = wanted else { return Ok("/".into()) };
    match PathBuf::from(env.get("HOME").filter(|_| path == "~").unwrap_or(path)) {
        dir if dir.is_absolute() && dir.is_dir() => Ok(dir),
        _ if *is_optional => Ok("/".into()),
        _ => Err(format!("WorkingDirectory={path} is no folder on this node")),
    }
}

fn read(path: &str) -> io::Result<String> {
    // Opening a FIFO would otherwise hold one of the node's few threads for ever.
    let file = std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let text = io::read_to_string(file.take(ENVIRONMENT_FILE_BYTES_MAX + 1))?;
    if text.len() as u64 > ENVIRONMENT_FILE_BYTES_MAX {
        return Err(io::Error::other(format!("it is over the limit of {} MiB", ENVIRONMENT_FILE_BYTES_MAX >> 20)));
    }
    Ok(text)
}
