//! A driver whose tasks start slowly, fail, hang and ignore signals, as their variables say.

use std::sync::Arc;
use std::time::Duration;

use drover_driver::runtime::watch_stream;
use drover_driver::{
    Driver, DriverConfig, DriverError, Exec, ExecRequest, Fingerprint, PrefetchError, PrefetchRequest, StartFuture,
    TaskConfig, TaskEnd, TaskKey, TaskStatus,
};
use drover_model::alloc::event::Exit;
use drover_model::job::{Signal, Texts};
use drover_model::{AllocId, Mib};
use futures_util::future::{self, BoxFuture};
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};

use super::Defect;
use super::machine::{Machine, Process, ProcessEvent};

/// The image that no registry has.
pub(super) const MISSING_IMAGE: &str = "app:missing";
const PULL_TIME: Duration = Duration::from_secs(2);
const KILLED: Exit = Exit::Signal(9);

/// What a task does when it runs.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Behaviour {
    pub start_time: Duration,
    /// `None` if it runs until it is stopped.
    pub run_time: Option<Duration>,
    pub exit_code: i32,
    /// How long it takes to exit after a signal. `None` if it ignores signals.
    pub stop_time: Option<Duration>,
}

impl Behaviour {
    pub(super) fn to_env(self) -> Texts {
        let times = [("START_MS", Some(self.start_time)), ("RUN_MS", self.run_time), ("STOP_MS", self.stop_time)];
        let times = times.into_iter().filter_map(|(name, time)| Some((name.into(), time?.as_millis().to_string())));
        times.chain([("EXIT_CODE".into(), self.exit_code.to_string())]).collect()
    }

    fn from_env(env: &Texts) -> Self {
        let time = |name: &str| env.get(name).map(|text| Duration::from_millis(text.parse().unwrap()));
        Self {
            start_time: time("START_MS").unwrap(),
            run_time: time("RUN_MS"),
            exit_code: env["EXIT_CODE"].parse().unwrap(),
            stop_time: time("STOP_MS"),
        }
    }
}

/// What the node has told the driver about a process.
#[derive(Debug)]
pub(super) struct ProcessInfo {
    pub key: TaskKey,
    pub alloc: AllocId,
    pub job: Arc<str>,
    pub index: u32,
    pub memory: Mib,
    pub ports: Vec<u16>,
}

pub(super) struct SimulatedDriver {
    pub name: &'static str,
    pub machine: Machine,
}

fn image_of(config: &DriverConfig) -> Option<String> {
    Some(config.written().get("image")?.as_str()?.to_owned())
}

impl Machine {
    /// Makes the attempt, unless it has been made or another still runs.
    fn spawn(&self, info: ProcessInfo, attempt: u64, behaviour: Behaviour, image: Option<String>) {
        let state = &mut *self.lock();
        let key = info.key.clone();
        let is_made = state.status(&key).borrow().as_ref().is_some_and(|status| status.attempt >= attempt);
        if is_made || state.processes.contains_key(&key) {
            return;
        }
        if image.as_deref() == Some(MISSING_IMAGE) {
            let refused = TaskStatus::failed(attempt, state.time_of_day(), TaskEnd::ImageRefused("not found".into()));
            state.status(&key).send_replace(Some(refused));
            return;
        }
        let pull_time = if image.is_some_and(|image| state.images.insert(image)) { PULL_TIME } else { Duration::ZERO };
        let starts_at = Some(state.now + pull_time + behaviour.start_time);
        state.status(&key).send_replace(Some(TaskStatus::starting(attempt)));
        state.processes.insert(key, Process { attempt, behaviour, starts_at, exits: None, is_sick: false });
        state.events.push(ProcessEvent::Spawned(Arc::new(info)));
    }
}

impl Driver for SimulatedDriver {
    fn name(&self) -> &'static str {
        self.name
    }

    fn fingerprint(&self) -> BoxStream<'static, Fingerprint> {
        stream::iter([Fingerprint::healthy()]).boxed()
    }

    fn prefetch(&self, request: PrefetchRequest) -> BoxFuture<'static, Result<(), PrefetchError>> {
        let machine = self.machine.clone();
        let image = image_of(&request.config).filter(|_| machine.lock().defect != Some(Defect::FetchesNothingAhead));
        Box::pin(async move {
            let Some(image) = image.filter(|image| !machine.lock().images.contains(image)) else { return Ok(()) };
            tokio::time::sleep(PULL_TIME).await;
            if image == MISSING_IMAGE {
                return Err(PrefetchError::Refused("not found".into()));
            }
            machine.lock().images.insert(image);
            Ok(())
        })
    }

    fn prepare(&self, task: &TaskConfig, attempt: u64) -> Result<StartFuture, DriverError> {
        let info = ProcessInfo {
            key: task.key(),
            alloc: task.alloc,
            job: task.job.id.clone(),
            index: task.env["NOMAD_ALLOC_INDEX"].parse().unwrap(),
            memory: task.resources.memory,
            ports: task.ports.iter().map(|port| port.host.port()).collect(),
        };
        let machine = self.machine.clone();
        let behaviour = Behaviour::from_env(&task.env);
        let image = image_of(&task.config);
        Ok(Box::pin(async move {
            let mut statuses = machine.lock().status(&info.key).subscribe();
            machine.spawn(info, attempt, behaviour, image);
            let is_decided = |status: &TaskStatus| status.started.is_some() || status.ended.is_some();
            let decided = statuses.wait_for(|status| status.as_ref().is_some_and(is_decided)).await;
            decided.unwrap().clone().unwrap()
        }))
    }

    fn watch(&self, key: &TaskKey) -> BoxStream<'static, Option<TaskStatus>> {
        watch_stream(self.machine.lock().status(key).subscribe()).boxed()
    }

    fn signal(&self, key: &TaskKey, attempt: u64, _: Signal) -> BoxFuture<'static, ()> {
        let state = &mut *self.machine.lock();
        let running =
            state.processes.get_mut(key).filter(|process| process.attempt == attempt && process.starts_at.is_none());
        if let Some(process) = running {
            let on_signal = process.behaviour.stop_time.map(|time| (state.now + time, Exit::Signal(2)));
            process.exits = process.exits.into_iter().chain(on_signal).min_by_key(|(at, _)| *at);
            state.events.push(ProcessEvent::Signalled(key.clone()));
        }
        future::ready(()).boxed()
    }

    fn kill(&self, key: &TaskKey) -> BoxFuture<'static, ()> {
        let mut state = self.machine.lock();
        if state.processes.contains_key(key) {
            state.events.push(ProcessEvent::Killed(key.clone()));
            state.end(key, KILLED);
        }
        future::ready(()).boxed()
    }

    fn destroy(&self, key: &TaskKey) -> BoxFuture<'static, ()> {
        let killed = self.kill(key);
        self.machine.lock().statuses.remove(key);
        killed
    }

    fn task_keys(&self) -> BoxFuture<'static, Vec<TaskKey>> {
        future::ready(self.machine.lock().statuses.keys().cloned().collect()).boxed()
    }

    /// Any command is the task's health check.
    fn exec(&self, request: ExecRequest) -> BoxFuture<'static, Result<Exec, DriverError>> {
        let is_well = self.machine.lock().processes.get(&request.key).is_some_and(|process| !process.is_sick);
        let exit_code = if is_well { 0 } else { 2 };
        future::ok(Exec::Remote(Box::new(move |_| future::ok(exit_code).boxed()))).boxed()
    }
}
