//! A simulated machine: its processes, journal and boots. They outlive the real node agent that runs on it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use drover_driver::{TaskEnd, TaskKey, TaskStatus};
use drover_hooks::{ArtifactConfig, EnvConfig, Random, StandardConfig, TaskApi, TrustedNamespaces};
use drover_model::alloc::event::Exit;
use drover_model::isolation::Isolation;
use drover_model::node::{Capacity, HostAddress, NodeInfo};
use drover_model::volume::HostVolume;
use drover_model::{DEFAULT_POOL, FORMAT_ATTRIBUTE, Mhz, Mib, Timestamp};
use drover_network::Networks;
use drover_node::{BootClock, Config, Dependencies, GcConfig, Journal};
use drover_protocol::uplink::{self, Membership, Uplink};
use drover_storage::{Amount, Space, VolumeStore};
use drover_supervisor::JournalError;
use futures_util::FutureExt;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;

use super::Defect;
use super::driver::{Behaviour, ProcessInfo, SimulatedDriver};
use super::jobs::{DRIVERS, POSTSTOP, VOLUME};
use crate::simulation::node::MEMORY;
use crate::simulation::world::EPOCH;

/// What happens to the processes of a machine. This is all that the checker knows of it.
#[derive(Debug)]
pub(super) enum ProcessEvent {
    /// The node has asked for the process, which takes a while to start.
    Spawned(Arc<ProcessInfo>),
    Started(TaskKey),
    Signalled(TaskKey),
    Killed(TaskKey),
    Exited(TaskKey, Exit),
    Rebooted,
}

pub(super) struct Process {
    pub attempt: u64,
    pub behaviour: Behaviour,
    /// `None` once it has started.
    pub starts_at: Option<Duration>,
    pub exits: Option<(Duration, Exit)>,
    /// Whether its checks fail.
    pub is_sick: bool,
}

pub(super) struct MachineState {
    pub now: Duration,
    skew: Duration,
    boots: u32,
    booted_at: Duration,
    pub processes: BTreeMap<TaskKey, Process>,
    /// The drivers' records, which are durable.
    pub statuses: BTreeMap<TaskKey, watch::Sender<Option<TaskStatus>>>,
    pub images: BTreeSet<String>,
    pub events: Vec<ProcessEvent>,
    /// Whether poststop tasks that would hang exit instead.
    pub are_hangs_over: bool,
    pub defect: Option<Defect>,
    synced: BTreeMap<String, Vec<u8>>,
    /// The journal's writes since its last sync, in order. `None` is a removal.
    unsynced: Vec<(String, Option<Vec<u8>>)>,
    membership: Option<Membership>,
    dir: tempfile::TempDir,
}

#[derive(Clone)]
pub(in crate::simulation) struct Machine(Arc<Mutex<MachineState>>);

impl MachineState {
    pub(super) fn time_of_day(&self) -> Timestamp {
        EPOCH + self.now + self.skew
    }

    pub(super) fn status(&mut self, key: &TaskKey) -> &watch::Sender<Option<TaskStatus>> {
        self.statuses.entry(key.clone()).or_default()
    }

    fn edit_status(&mut self, key: &TaskKey, edit: impl FnOnce(&mut TaskStatus)) {
        self.status(key).send_modify(|status| edit(status.as_mut().expect("a process has a status")));
    }

    pub(super) fn end(&mut self, key: &TaskKey, exit: Exit) {
        if self.processes.remove(key).is_some() {
            let at = self.time_of_day();
            self.edit_status(key, |status| status.ended = Some((at, TaskEnd::Exited(exit))));
            self.events.push(ProcessEvent::Exited(key.clone(), exit));
        }
    }

    fn sync_journal(&mut self) {
        for (key, value) in std::mem::take(&mut self.unsynced) {
            match value {
                Some(value) => self.synced.insert(key, value),
                None => self.synced.remove(&key),
            };
        }
    }
}

impl Machine {
    pub(super) fn new(now: Duration, skew: Duration, defect: Option<Defect>) -> Self {
        // Allocations' directories are real. In memory, writing them costs no sync.
        let dir = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        Self(Arc::new(Mutex::new(MachineState {
            now,
            skew,
            boots: 0,
            booted_at: now,
            processes: BTreeMap::new(),
            statuses: BTreeMap::new(),
            images: BTreeSet::new(),
            events: Vec::new(),
            are_hangs_over: false,
            defect,
            synced: BTreeMap::new(),
            unsynced: Vec::new(),
            membership: None,
            dir,
        })))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, MachineState> {
        self.0.lock()
    }

    pub(in crate::simulation) fn skew(&self) -> Duration {
        self.lock().skew
    }

    pub(in crate::simulation) fn membership(&self) -> Option<Membership> {
        self.lock().membership.clone()
    }

    pub(in crate::simulation) fn pass_time(&self, now: Duration) {
        let state = &mut *self.lock();
        state.now = now;
        let mut started = Vec::new();
        let mut exited = Vec::new();
        for (key, process) in &mut state.processes {
            if process.starts_at.take_if(|at| *at <= now).is_some() {
                let Behaviour { run_time, exit_code, .. } = process.behaviour;
                process.exits = run_time.map(|time| (now + time, Exit::Code(exit_code)));
                started.push(key.clone());
            } else if let Some((_, exit)) = process.exits.filter(|(at, _)| *at <= now) {
                exited.push((key.clone(), exit));
            } else if state.are_hangs_over && process.starts_at.is_none() && key.task_name() == POSTSTOP {
                exited.push((key.clone(), Exit::Code(0)));
            }
        }
        let at = state.time_of_day();
        for key in started {
            state.edit_status(&key, |status| status.started = Some(at));
            state.events.push(ProcessEvent::Started(key));
        }
        for (key, exit) in exited {
            state.end(&key, exit);
        }
    }

    /// Ends every process. Of the journal's writes since its last sync, only the share `kept` survives.
    pub(super) fn reboot(&self, kept: f64) {
        let state = &mut *self.lock();
        for key in state.processes.keys().cloned().collect::<Vec<_>>() {
            state.end(&key, Exit::Unknown);
        }
        state.unsynced.truncate((state.unsynced.len() as f64 * kept) as usize);
        state.sync_journal();
        state.boots += 1;
        state.booted_at = state.now;
        state.events.push(ProcessEvent::Rebooted);
    }

    /// Runs the real node, with the standard hooks. Returns only on a fatal error.
    pub(in crate::simulation) async fn run_agent(self, uplink_config: uplink::Config) -> String {
        let clock = uplink_config.clock;
        let random = Random::with_seed(uplink_config.run);
        let name = uplink_config.name.clone();
        let (uplink, events, connection) = Uplink::new(uplink_config);
        tokio::spawn(connection);
        let dir = self.lock().dir.path().to_owned();
        let volumes =
            VolumeStore { state_dir: dir.clone(), alloc_dir: dir.join("alloc"), volumes_dir: dir.join("volumes") };
        let config = Config {
            info: NodeInfo { id: uplink.node_id(), name, ..self.describe(&dir) },
            meta: [("rack".into(), "r1".into())].into(),
            env: EnvConfig {
                alloc_dir: volumes.alloc_dir.clone(),
                trusted_namespaces: TrustedNamespaces(vec!["*".into()]),
                ..EnvConfig::default()
            },
            kill_timeout_max: Duration::from_secs(30),
            maps_ports_everywhere: false,
            is_exec_disabled: false,
            gc: GcConfig { allocs_max: 3, interval: Duration::from_secs(10), ..GcConfig::default() },
        };
        let isolation = Isolation::default();
        let consul = Arc::default();
        let hooks = drover_hooks::standard(StandardConfig {
            alloc_dir: volumes.alloc_dir.clone(),
            uplink: uplink.clone(),
            networks: Arc::new(Networks::new(&dir, &isolation)),
            isolation,
            consul: Arc::clone(&consul),
            vault: None,
            task_api: TaskApi(Arc::new(|_| async {}.boxed())),
            artifacts: ArtifactConfig { limits: Default::default(), s3_endpoints: Vec::new() },
            function_denylist: Vec::new(),
        });
        let mut memberships = uplink.membership();
        let dependencies = Dependencies {
            uplink,
            events,
            drivers: DRIVERS.map(|name| Arc::new(SimulatedDriver { name, machine: self.clone() }) as _).into(),
            hooks,
            consul,
            volumes,
            disk_space: |_| Space {
                size: Amount { bytes: 1 << 40, inodes: 1 << 30 },
                available: 1 << 40,
                ..Space::default()
            },
            journal: Box::new(self.clone()),
            clock,
            boot_clock: Box::new(self.clone()),
            random,
        };
        let running = match drover_node::start(config, dependencies) {
            Ok((_, running)) => running,
            Err(error) => return error.to_string(),
        };
        let saving = async {
            while memberships.changed().await.is_ok() {
                self.lock().membership = memberships.borrow().clone();
            }
        };
        tokio::join!(running, saving);
        "the node has ended".into()
    }

    fn describe(&self, dir: &Path) -> NodeInfo {
        // The leader tells only a node of format 3 of its drain's deadline.
        let format = if self.lock().defect == Some(Defect::IgnoresDrainDeadline) { "2" } else { "3" };
        // No interface has an address from this range for documentation, so no port on it is ever found taken.
        let ip = [192, 0, 2, 1].into();
        let address = HostAddress { network: "default".into(), device: "eth0".into(), ip, reserved_ports: Vec::new() };
        NodeInfo {
            region: "global".into(),
            datacenter: "dc1".into(),
            pool: DEFAULT_POOL.into(),
            attributes: [(FORMAT_ATTRIBUTE.into(), format.into())].into(),
            capacity: Capacity {
                cpu: Mhz(100_000),
                memory: MEMORY,
                disk: Mib(100_000),
                addresses: vec![address],
                ..Capacity::default()
            },
            volumes: [(VOLUME.into(), HostVolume { path: dir.join(VOLUME), ..HostVolume::default() })].into(),
            ..NodeInfo::default()
        }
    }
}

impl BootClock for Machine {
    fn boot_id(&self) -> String {
        let state = self.lock();
        if state.defect == Some(Defect::MissesReboots) { 0 } else { state.boots }.to_string()
    }

    fn uptime(&self) -> Duration {
        let state = self.lock();
        state.now - state.booted_at
    }
}

impl Journal for Machine {
    fn read(&self, prefix: &str) -> Result<BTreeMap<String, Vec<u8>>, JournalError> {
        let state = self.lock();
        let synced = state.synced.iter().map(|(key, value)| (key, Some(value)));
        let writes = synced.chain(state.unsynced.iter().map(|(key, value)| (key, value.as_ref())));
        let latest: BTreeMap<_, _> =
            writes.filter_map(|(key, value)| Some((key.strip_prefix(prefix)?, value))).collect();
        Ok(latest.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?.clone()))).collect())
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<(), JournalError> {
        self.lock().unsynced.push((key.into(), Some(value.into())));
        Ok(())
    }

    fn remove(&mut self, key: &str) -> Result<(), JournalError> {
        self.lock().unsynced.push((key.into(), None));
        Ok(())
    }

    fn sync(&mut self) -> Result<(), JournalError> {
        self.lock().sync_journal();
        Ok(())
    }
}
