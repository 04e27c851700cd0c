//! Judges what the drivers really run, from the events of the machines' processes and the shapes of the jobs alone.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use drover_driver::TaskKey;
use drover_model::alloc::progress::TaskPhase;
use drover_model::job::JobKind;
use drover_model::{AllocId, Mib};
use drover_state::State;

use super::driver::ProcessInfo;
use super::jobs::{KILL_TIMEOUT, MAIN, POSTSTART, POSTSTOP, PRESTART, SIDECAR, Shape, WORKER};
use super::machine::ProcessEvent;
use crate::simulation::network::HostId;
use crate::simulation::node::MEMORY;

/// How long a timer may take to be acted on, while nothing is at fault.
const LAG_MAX: Duration = Duration::from_millis(700);
/// How long a report may then take to be committed: three of the slowest writes to a disk, one after another.
const COMMIT_LAG_MAX: Duration = Duration::from_millis(1400);

pub(super) struct Process {
    pub host: HostId,
    pub info: Arc<ProcessInfo>,
    pub started: Option<Duration>,
    pub signalled: Option<Duration>,
}

impl Process {
    fn task(&self) -> &str {
        self.info.key.task_name()
    }

    pub(super) fn is_serving(&self) -> bool {
        self.task() == MAIN && self.started.is_some() && self.signalled.is_none()
    }
}

/// What has become of an allocation's tasks.
#[derive(Default)]
struct History {
    host: HostId,
    started_in_this_boot: BTreeSet<String>,
    succeeded_in_this_boot: BTreeSet<String>,
    ever_succeeded: BTreeSet<String>,
    has_begun_poststop: bool,
    /// When a restart was asked for that has yet to reach the sidecar.
    restart_asked_at: Option<Duration>,
    /// The last moment at which the servers listed its service.
    listed_at: Option<Duration>,
}

/// What the checker is told of the moment.
#[derive(Clone, Copy)]
pub(super) struct Moment {
    pub now: Duration,
    /// Whether every agent has been running and connected for a while.
    pub is_calm: bool,
    pub has_lost_a_node: bool,
}

pub(super) struct ProcessChecker {
    shapes: Arc<[Shape]>,
    pub processes: BTreeMap<TaskKey, Process>,
    allocs: BTreeMap<AllocId, History>,
    /// By job, how many allocations must keep serving.
    pub floors: BTreeMap<String, usize>,
    /// How often each rule has had something to judge.
    pub judged: BTreeMap<&'static str, u32>,
}

impl ProcessChecker {
    pub(super) fn new(shapes: Arc<[Shape]>) -> Self {
        Self {
            shapes,
            processes: BTreeMap::new(),
            allocs: BTreeMap::new(),
            floors: BTreeMap::new(),
            judged: BTreeMap::new(),
        }
    }

    pub(super) fn note(&mut self, what: &'static str) {
        *self.judged.entry(what).or_default() += 1;
    }

    pub(super) fn serving<'a>(&'a self, job: &'a str) -> impl Iterator<Item = &'a Process> {
        self.processes.values().filter(move |process| *process.info.job == *job && process.is_serving())
    }

    pub(super) fn note_restart_request(&mut self, alloc: AllocId, now: Duration) {
        self.allocs.entry(alloc).or_default().restart_asked_at.get_or_insert(now);
    }

    fn of_alloc(&self, alloc: AllocId) -> impl Iterator<Item = &Process> {
        self.processes.values().filter(move |process| process.info.alloc == alloc)
    }

    pub(super) fn observe(&mut self, host: HostId, event: ProcessEvent, moment: Moment) {
        tracing::debug!("at {:?}, on host {host}: {event:?}", moment.now);
        let shapes = self.shapes.clone();
        let shape_of = |info: &ProcessInfo| shapes.iter().find(|shape| shape.name == *info.job).unwrap();
        match event {
            ProcessEvent::Spawned(info) => {
                self.check_start_order(host, shape_of(&info), &info);
                self.check_neighbours(host, shape_of(&info), &info, moment);
                self.processes.insert(info.key.clone(), Process { host, info, started: None, signalled: None });
            }
            ProcessEvent::Started(key) => {
                let process = self.processes.get_mut(&key).unwrap();
                process.started = Some(moment.now);
                let history = self.allocs.entry(process.info.alloc).or_default();
                history.started_in_this_boot.insert(key.task_name().into());
            }
            ProcessEvent::Signalled(key) => {
                let process = self.processes.get_mut(&key).unwrap();
                assert_eq!(process.signalled.replace(moment.now), None, "{key} is signalled twice");
                let info = process.info.clone();
                self.check_stop_order(shape_of(&info), &info);
                if key.task_name() == MAIN {
                    self.check_delay(shape_of(&info), &info, moment);
                    self.check_floor(&info);
                }
            }
            ProcessEvent::Killed(key) => {
                let waited = self.processes[&key].signalled.map(|at| moment.now - at);
                assert!(
                    waited.is_some_and(|waited| waited + LAG_MAX >= KILL_TIMEOUT),
                    "{key} is killed {waited:?} after its signal"
                );
                self.note("a kill");
            }
            ProcessEvent::Exited(key, exit) => {
                let history = self.allocs.entry(self.processes.remove(&key).unwrap().info.alloc).or_default();
                if exit.is_success() {
                    history.succeeded_in_this_boot.insert(key.task_name().into());
                    history.ever_succeeded.insert(key.task_name().into());
                }
            }
            ProcessEvent::Rebooted => {
                for history in self.allocs.values_mut().filter(|history| history.host == host) {
                    history.started_in_this_boot.clear();
                    history.succeeded_in_this_boot.clear();
                }
            }
        }
    }

    fn check_start_order(&mut self, host: HostId, shape: &Shape, info: &ProcessInfo) {
        let key = &info.key;
        let task = key.task_name();
        let other = self.of_alloc(info.alloc).next().map(|other| other.info.key.clone());
        let history = self.allocs.entry(info.alloc).or_default();
        history.host = host;
        assert!(task == POSTSTOP || !history.has_begun_poststop, "start order: {key} starts after the poststop task");
        let has_started = |task: &str| !shape.has(task) || history.started_in_this_boot.contains(task);
        match task {
            MAIN | WORKER => {
                let is_prepared = !shape.has(PRESTART) || history.succeeded_in_this_boot.contains(PRESTART);
                assert!(is_prepared, "start order: {key} starts before the prestart task has succeeded in this boot");
                assert!(has_started(SIDECAR), "start order: {key} starts before the sidecar in this boot");
            }
            POSTSTART => {
                let has_run = |task: &str| has_started(task) || history.ever_succeeded.contains(task);
                assert!(has_run(MAIN) && has_run(WORKER), "start order: {key} starts before the main tasks");
            }
            POSTSTOP => {
                assert_eq!(other, None, "start order: {key} starts while another task runs");
                history.has_begun_poststop = true;
            }
            _ => return,
        }
        self.note("a start in order");
    }

    fn check_neighbours(&self, host: HostId, shape: &Shape, info: &ProcessInfo, moment: Moment) {
        let key = &info.key;
        let on_host = || self.processes.values().filter(|other| other.host == host).map(|other| &other.info);
        let memory = info.memory + on_host().map(|other| other.memory).sum::<Mib>();
        assert!(memory <= MEMORY, "with {key}, the processes on host {host} have {memory}");
        for other in on_host().filter(|other| other.alloc != info.alloc) {
            assert!(!other.ports.iter().any(|port| info.ports.contains(port)), "{key} has a port of {}", other.key);
        }
        let may_run_twice =
            shape.kind == JobKind::System || shape.has_canary || (moment.has_lost_a_node && !shape.has_volume);
        let is_twin = |other: &&Process| {
            other.info.job == info.job && other.info.index == info.index && other.info.alloc != info.alloc
        };
        if let Some(twin) = self.processes.values().find(is_twin).filter(|_| !may_run_twice) {
            panic!("{key} starts while {} runs the same index", twin.info.key);
        }
    }

    /// A leader stops first, and a sidecar last.
    fn check_stop_order(&mut self, shape: &Shape, info: &ProcessInfo) {
        let key = &info.key;
        let is_earlier = |other: &&Process| match key.task_name() {
            SIDECAR => matches!(other.task(), MAIN | WORKER),
            WORKER => shape.has_leader && other.task() == MAIN && other.signalled.is_some(),
            _ => false,
        };
        // A restart leaves alone a task that had not started when it was asked for.
        let asked_at = self.allocs[&info.alloc].restart_asked_at.unwrap_or(Duration::MAX);
        let is_included = |other: &&Process| other.started.is_some_and(|at| at < asked_at);
        if let Some(earlier) = self.of_alloc(info.alloc).filter(is_included).find(is_earlier) {
            panic!("stop order: {key} is signalled while {} runs", earlier.info.key);
        }
        if key.task_name() == SIDECAR {
            self.allocs.entry(info.alloc).or_default().restart_asked_at = None;
            self.note("a sidecar's stop");
        }
    }

    fn check_delay(&mut self, shape: &Shape, info: &ProcessInfo, moment: Moment) {
        let delay = shape.group_delay + shape.main_delay;
        let Some(listed_at) = self.allocs[&info.alloc].listed_at.filter(|_| moment.is_calm && !delay.is_zero()) else {
            return;
        };
        let waited = moment.now - listed_at;
        assert!(
            waited + COMMIT_LAG_MAX >= delay,
            "shutdown delay: {} is signalled {waited:?} after it was last listed",
            info.key
        );
        self.note("a shutdown delay");
    }

    fn check_floor(&mut self, info: &ProcessInfo) {
        let Some(&floor) = self.floors.get(&*info.job) else { return };
        let serving = self.serving(&info.job).count();
        assert!(serving >= floor, "disruption: stopping {} leaves {serving} serving, where {floor} must", info.key);
        self.note("a disruption within its limit");
    }

    /// Call this after each step, with the servers' latest state.
    pub(super) fn observe_state(&mut self, state: &State, moment: Moment) {
        for process in self.processes.values() {
            let ProcessInfo { key, alloc, .. } = &*process.info;
            let is_overdue = process.signalled.is_some_and(|at| moment.now > at + KILL_TIMEOUT + LAG_MAX);
            assert!(!(is_overdue && moment.is_calm), "{key} outlives its kill_timeout");
            if process.is_serving() && state.alloc(*alloc).is_some_and(|alloc| !alloc.progress.services.is_empty()) {
                self.allocs.entry(*alloc).or_default().listed_at = Some(moment.now);
            }
        }
    }

    /// The tasks that the servers show as running and do not run, or the other way round.
    pub(super) fn misreported(&self, state: &State) -> BTreeSet<TaskKey> {
        let running = self.processes.iter().filter(|(_, process)| process.started.is_some());
        let running: BTreeSet<_> = running.map(|(key, _)| key.clone()).collect();
        let shown = state.allocs(..).filter(|alloc| !alloc.has_ended()).flat_map(|alloc| {
            let tasks = alloc.progress.tasks.iter().filter(|task| task.phase == TaskPhase::Running);
            tasks.map(|task| TaskKey::new(alloc.id, &task.name))
        });
        running.symmetric_difference(&shown.collect()).cloned().collect()
    }
}
