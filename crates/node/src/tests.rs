//! The real manager and runner, with a driver, hooks and a journal that exist only in memory.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use drover_driver::runtime::watch_stream;
use drover_driver::{Driver, DriverError, Fingerprint, StartFuture, TaskConfig, TaskEnd, TaskKey, TaskStatus};
use drover_hooks::{
    AllocHook, AllocRef, Allocation, EnvConfig, HookError, HooksBuilder, Random, TaskContext, TaskHook, TaskRef,
};
use drover_model::alloc::StopCause;
use drover_model::alloc::event::{Exit, TaskEventKind};
use drover_model::job::{Signal, Task};
use drover_model::node::NodeInfo;
use drover_model::version::Revision;
use drover_model::{AllocId, Index, Job, Timestamp};
use drover_protocol::net::Tcp;
use drover_protocol::session::{Assignment, Version};
use drover_protocol::uplink::{self, Assigned, Event, Uplink};
use drover_protocol::{Clock, Identity};
use drover_storage::VolumeStore;
use drover_supervisor::JournalError;
use futures_util::future::{self, BoxFuture};
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::{mpsc, watch};
use tokio_util::task::AbortOnDropHandle;

use crate::{Config, Dependencies, GcConfig, Journal, SystemBootClock};

const ALLOC: AllocId = AllocId::from_bits(1);

/// What the driver and the hooks have been asked to do, in order.
#[derive(Clone, Default)]
struct Calls(watch::Sender<Vec<String>>);

impl Calls {
    fn add(&self, call: impl Into<String>) {
        self.0.send_modify(|calls| calls.push(call.into()));
    }

    /// Waits for a call, and takes all calls so far.
    async fn take_until(&self, last: &str) -> Vec<String> {
        let mut calls = self.0.subscribe();
        let arrived = calls.wait_for(|calls| calls.iter().any(|call| call == last)).map(|found| found.is_ok());
        assert_eq!(tokio::time::timeout(Duration::from_secs(60), arrived).await, Ok(true), "{:?}", self.0.borrow());
        self.0.send_replace(Vec::new())
    }
}

#[derive(Clone, Default)]
struct MemoryJournal(Arc<Mutex<BTreeMap<String, Vec<u8>>>>);

impl Journal for MemoryJournal {
    fn read(&self, prefix: &str) -> Result<BTreeMap<String, Vec<u8>>, JournalError> {
        let entries = self.0.lock();
        Ok(entries.iter().filter_map(|(key, value)| Some((key.strip_prefix(prefix)?.into(), value.clone()))).collect())
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<(), JournalError> {
        self.0.lock().insert(key.into(), value.into());
        Ok(())
    }

    fn remove(&mut self, key: &str) -> Result<(), JournalError> {
        self.0.lock().remove(key);
        Ok(())
    }

    fn sync(&mut self) -> Result<(), JournalError> {
        Ok(())
    }
}

/// Runs one task, which starts at once and exits on any signal.
#[derive(Default)]
struct MemoryDriver {
    calls: Calls,
    status: watch::Sender<Option<TaskStatus>>,
}

impl Driver for MemoryDriver {
    fn name(&self) -> &'static str {
        "memory"
    }

    fn fingerprint(&self) -> BoxStream<'static, Fingerprint> {
        stream::iter([Fingerprint::healthy()]).boxed()
    }

    fn prepare(&self, task: &TaskConfig, attempt: u64) -> Result<StartFuture, DriverError> {
        let running = TaskStatus { started: Some(Timestamp(1)), ..TaskStatus::starting(attempt) };
        self.status.send_replace(Some(running.clone()));
        self.calls.add(format!("start attempt {attempt} with {}", task.env["ADDED"]));
        Ok(future::ready(running).boxed())
    }

    fn watch(&self, _: &TaskKey) -> BoxStream<'static, Option<TaskStatus>> {
        watch_stream(self.status.subscribe()).boxed()
    }

    fn signal(&self, key: &TaskKey, _: u64, signal: Signal) -> BoxFuture<'static, ()> {
        self.calls.add(format!("signal {signal}"));
        self.kill(key)
    }

    fn kill(&self, _: &TaskKey) -> BoxFuture<'static, ()> {
        self.status.send_modify(|status| {
            if let Some(status) = status {
                status.ended = Some((Timestamp(2), TaskEnd::Exited(Exit::Code(0))));
            }
        });
        future::ready(()).boxed()
    }

    fn destroy(&self, key: &TaskKey) -> BoxFuture<'static, ()> {
        self.kill(key)
    }
}

/// Records its calls under its name. As a task hook, it appends that name to the variable `ADDED`.
struct RecordingHook(&'static str, Calls);

impl AllocHook for RecordingHook {
    fn applies(&self, _: &Allocation) -> bool {
        true
    }

    fn start<'a>(&'a self, _: &'a AllocRef) -> BoxFuture<'a, Result<Option<TaskEventKind>, HookError>> {
        self.1.add(format!("start {}", self.0));
        future::ok(None).boxed()
    }

    fn stop(&self, _: AllocId) -> BoxFuture<'_, ()> {
        self.1.add(format!("stop {}", self.0));
        future::ready(()).boxed()
    }
}

impl TaskHook for RecordingHook {
    type State = ();
    type Error = Infallible;

    fn applies(&self, _: &Allocation, _: &Task) -> bool {
        true
    }

    async fn start(&self, context: &TaskContext) -> Result<(), Infallible> {
        context.task.add(|additions| additions.variables.entry("ADDED".into()).or_default().push_str(self.0));
        self.1.add(format!("start {}{}", self.0, if context.options.is_running { " again" } else { "" }));
        Ok(())
    }

    fn stop(&self, _: &TaskRef) {
        self.1.add(format!("stop {}", self.0));
    }
}

/// What outlasts an agent.
struct Machine {
    dir: tempfile::TempDir,
    driver: Arc<MemoryDriver>,
    journal: MemoryJournal,
}

/// Dropping it is a crash.
struct Agent {
    events: mpsc::Sender<Event>,
    _running: AbortOnDropHandle<()>,
}

impl Machine {
    fn new() -> Self {
        Self { dir: tempfile::tempdir().unwrap(), driver: Arc::default(), journal: MemoryJournal::default() }
    }

    fn start_agent(&self) -> Agent {
        // The uplink's own future is dropped, so it connects to nothing.
        let (uplink, _, _) = Uplink::new(uplink::Config {
            network: Arc::new(Tcp),
            clock: Clock::System,
            identity: Identity::from_seed(&[1; 32]),
            servers: Vec::new(),
            membership: None,
            credential: None,
            name: "n".into(),
            pool: "default".into(),
            node_count: 1,
            run: 1,
        });
        let dir = || self.dir.path().to_owned();
        let config = Config {
            info: NodeInfo { datacenter: "dc1".into(), pool: "default".into(), ..NodeInfo::default() },
            meta: BTreeMap::new(),
            env: EnvConfig { alloc_dir: dir(), ..EnvConfig::default() },
            kill_timeout_max: Duration::from_secs(30),
            maps_ports_everywhere: false,
            is_exec_disabled: false,
            gc: GcConfig::default(),
        };
        let hook = |name| RecordingHook(name, self.driver.calls.clone());
        let hooks = HooksBuilder::default().alloc_hook(hook("a")).alloc_hook(hook("b"));
        let (sender, events) = mpsc::channel(1);
        let dependencies = Dependencies {
            uplink,
            events,
            drivers: vec![self.driver.clone()],
            hooks: hooks.task_hook(hook("x")).task_hook(hook("y")).build(),
            consul: Arc::default(),
            volumes: VolumeStore { state_dir: dir(), alloc_dir: dir(), volumes_dir: dir() },
            disk_space: drover_storage::Space::of,
            journal: Box::new(self.journal.clone()),
            clock: Clock::System,
            boot_clock: Box::new(SystemBootClock),
            random: Random::with_seed(1),
        };
        let (_, running) = crate::start(config, dependencies).unwrap();
        Agent { events: sender, _running: AbortOnDropHandle::new(tokio::spawn(running)) }
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        drover_storage::AllocDir::new(self.dir.path(), ALLOC).unmount_secrets();
    }
}

impl Agent {
    async fn assign(&self, stop: Option<StopCause>) {
        let job = json!({"ID": "j", "TaskGroups": [{"Name": "g", "Tasks": [{"Name": "t", "Driver": "memory"}]}]});
        let assignment = Assignment {
            id: ALLOC,
            node: Default::default(),
            version: Version {
                revision: Revision(Index(1)),
                number: 0,
                job: Arc::new(Job::from_json(&job).unwrap()),
                origin: None,
            },
            group: "g".into(),
            index: 0,
            resources: Default::default(),
            previous_allocs: Vec::new(),
            network_volumes: BTreeMap::new(),
            parking: Default::default(),
            restart_turn: 0,
            canary: false,
            stop,
            skips_delays: false,
            drain_time_left: None,
            ended: false,
            unconfirmed: false,
            memory_oversubscription: false,
            consul_identities: None,
        };
        let assigned = Assigned { allocs: vec![assignment], ..Assigned::default() };
        assert!(self.events.send(Event::Assigned(assigned)).await.is_ok());
    }
}

#[tokio::test]
async fn hooks_start_in_order_add_to_the_task_and_stop_in_the_opposite_order() {
    let machine = Machine::new();
    let calls = &machine.driver.calls;
    let agent = machine.start_agent();
    agent.assign(None).await;
    let started = ["start a", "start b", "start x", "start y", "start a", "start b", "start attempt 1 with xy"];
    assert_eq!(calls.take_until("start attempt 1 with xy").await, started);

    agent.assign(Some(StopCause::JobStopped)).await;
    assert_eq!(calls.take_until("stop a").await, ["signal SIGINT", "stop y", "stop x", "stop b", "stop a"]);
}

#[tokio::test]
async fn the_next_agent_runs_the_hooks_again_and_leaves_the_task_running() {
    let machine = Machine::new();
    let calls = &machine.driver.calls;
    let first = machine.start_agent();
    first.assign(None).await;
    calls.take_until("start attempt 1 with xy").await;
    drop(first);

    let second = machine.start_agent();
    assert_eq!(calls.take_until("start y again").await, ["start a", "start b", "start x again", "start y again"]);
    second.assign(Some(StopCause::JobStopped)).await;
    assert_eq!(calls.take_until("stop a").await, ["signal SIGINT", "stop y", "stop x", "stop b", "stop a"]);
}
