//! One storm: an operator's random requests under random faults, after which the cluster must converge.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use drover_driver::TaskKey;
use drover_model::alloc::event::Exit;
use drover_model::alloc::{Alloc, StopCause};
use drover_model::deployment::DeploymentPhase;
use drover_model::job::{JobKind, Texts};
use drover_model::node::NodeStatus;
use drover_model::node::drain::DrainDeadline;
use drover_model::plan::{Preemption, SchedulerConfig};
use drover_model::variable::VariableKey;
use drover_model::{EvalId, JobKey};
use drover_protocol::call::Call;
use drover_scheduler::Explainer;
use drover_state::{Command, State, VariableCommand};

use super::checker::{Moment, ProcessChecker};
use super::jobs::{Flaw, MAIN, POSTSTART, PRESTART, Release, Shape};
use super::{Defect, Machine};
use crate::simulation::drains;
use crate::simulation::network::HostId;
use crate::simulation::world::{EPOCH, Role, SKEW_MAX, World};
use crate::{Server, ServerError};

const TICK: Duration = Duration::from_millis(50);
const STORM: Duration = Duration::from_secs(80);
const NODES: HostId = 3;
const JOBS: usize = 3;
/// After the last fault is repaired, this is enough for every agent to reconnect and report.
const RECOVERY: Duration = Duration::from_secs(12);
/// While nothing is at fault, the servers' view of a task is wrong for no longer than this.
const MISREPORTED_MAX: Duration = Duration::from_secs(2);
/// A job is at rest once all of its allocations have served for this long.
const REST: Duration = Duration::from_secs(3);
/// Enough for every delay and timeout of a stop, and for the time that poststop tasks get.
const FORCED_STOP_MAX: Duration = Duration::from_secs(40);
const CONVERGENCE_MAX: Duration = Duration::from_secs(240);

/// How a storm went. The same seed gives the same course.
#[derive(PartialEq)]
pub(super) struct Course {
    pub judged: BTreeMap<&'static str, u32>,
    ended_at: Duration,
    allocs: Vec<Arc<Alloc>>,
}

pub(super) struct Storm {
    world: World,
    servers: HostId,
    machines: Vec<(HostId, Machine)>,
    shapes: Arc<[Shape]>,
    /// The latest release of each job.
    releases: Vec<Release>,
    checker: ProcessChecker,
    defect: Option<Defect>,
    /// A fault strikes once in this many steps.
    steps_per_fault: u32,
    /// When each host that is at fault is repaired.
    repairs: BTreeMap<HostId, Duration>,
    calm_from: Duration,
    misreported_since: BTreeMap<TaskKey, Duration>,
    /// When each job was last the subject of a request.
    touched_at: Vec<Duration>,
}

impl Storm {
    pub(super) fn new(seed: u64, defect: Option<Defect>) -> Self {
        drover_fs::simulation::enter();
        let mut world = World::new(seed);
        world.tick = TICK;
        world.checker.has_real_nodes = true;
        let servers = if seed % 8 == 7 { 3 } else { 1 };
        for _ in 0..servers {
            let id = world.add_server(servers.into(), 0..servers);
            let preemption = Preemption { service: true, batch: false, system: true, sysbatch: false };
            world.config(id).scheduler = SchedulerConfig { preemption, ..SchedulerConfig::default() };
            world.config(id).log_bytes_max = 1 << 20;
            world.boot(id);
        }
        let token = world.introduction();
        let mut machines = Vec::new();
        for _ in 0..NODES {
            let machine = Machine::new(world.now, SKEW_MAX.mul_f64(world.random.f64()), defect);
            let key = std::array::from_fn(|_| world.random.u8(..));
            let id = world.add(Role::RealNode { key, token: token.clone(), machine: machine.clone() });
            world.boot(id);
            machines.push((id, machine));
        }
        world.until("every node is up", |world| world.state().nodes(..).count() == usize::from(NODES));
        let shapes: Arc<[_]> = (0..JOBS).map(|job| Shape::draw(format!("job-{job}"), &mut world.random)).collect();
        tracing::debug!("{shapes:#?}");
        Self {
            releases: (0..JOBS).map(|_| Release { number: 0, count: world.random.u32(1..=3), flaw: None }).collect(),
            steps_per_fault: world.random.choice([100, 300, 900, u32::MAX]).unwrap(),
            checker: ProcessChecker::new(shapes.clone()),
            world,
            servers,
            machines,
            shapes,
            defect,
            repairs: BTreeMap::new(),
            calm_from: Duration::ZERO,
            misreported_since: BTreeMap::new(),
            touched_at: vec![Duration::ZERO; JOBS],
        }
    }

    pub(super) fn run(mut self) -> Course {
        for job in 0..JOBS {
            if self.world.random.u8(..5) > 0 {
                self.put_variable(job);
            }
            self.submit(job);
        }
        let ends = self.world.now + STORM;
        while self.world.now < ends {
            if self.world.random.u32(..70) == 0 {
                self.act();
            }
            if self.world.random.u32(..self.steps_per_fault) == 0 {
                self.inject_fault();
            }
            self.step();
        }
        self.checker.floors.clear();
        self.until(CONVERGENCE_MAX, |storm| (!storm.is_calm()).then(|| "a fault is not repaired".into()));
        self.force_a_drain();
        self.converge();
        let allocs = self.world.state().allocs(..).cloned().collect();
        self.stop_everything();
        Course { judged: self.checker.judged, ended_at: self.world.now, allocs }
    }

    fn is_calm(&self) -> bool {
        self.repairs.is_empty() && self.world.now >= self.calm_from
    }

    fn step(&mut self) {
        self.repair();
        self.world.step();
        let now = self.world.now;
        let moment = Moment { now, is_calm: self.is_calm(), has_lost_a_node: self.world.checker.saw_a_node_down };
        let state = self.world.state();
        // A job that gives way to another, or loses a node, has no limit to keep.
        let is_preempted =
            |alloc: &&Arc<Alloc>| matches!(alloc.stop, Some(StopCause::Preempted { .. })) && !alloc.has_ended();
        for alloc in state.allocs(..).filter(is_preempted) {
            self.checker.floors.remove(&*alloc.job.id);
        }
        if state.nodes(..).any(|node| node.status == NodeStatus::Down) {
            self.checker.floors.clear();
        }
        for (host, machine) in &self.machines {
            for event in std::mem::take(&mut machine.lock().events) {
                self.checker.observe(*host, event, moment);
            }
        }
        self.checker.observe_state(&state, moment);
        if (now.as_millis() / TICK.as_millis()).is_multiple_of(10) {
            self.check_reports(&state);
        }
    }

    fn check_reports(&mut self, state: &State) {
        let now = self.world.now;
        let misreported = if self.is_calm() { self.checker.misreported(state) } else { BTreeSet::new() };
        self.misreported_since.retain(|key, _| misreported.contains(key));
        for key in misreported {
            // A node that was given up learns of that when it is back, and then takes its time to stop.
            let is_lost = key.alloc().and_then(|id| state.alloc(id)).is_none_or(|alloc| alloc.has_ended());
            let since = *self.misreported_since.entry(key.clone()).or_insert(now);
            let is_excused = is_lost && self.world.checker.saw_a_node_down;
            assert!(is_excused || now - since <= MISREPORTED_MAX, "the servers are wrong about {key} since {since:?}");
        }
    }

    /// Steps until `why_not` has nothing to say.
    #[track_caller]
    fn until(&mut self, limit: Duration, mut why_not: impl FnMut(&Self) -> Option<String>) {
        let deadline = self.world.now + limit;
        while let Some(why_not) = why_not(self) {
            assert!(self.world.now < deadline, "after {limit:?}, {why_not}");
            for _ in 0..10 {
                self.step();
            }
        }
    }

    /// Asks the leader, if there is one, and does not wait for its answer.
    fn ask<F>(&mut self, work: impl FnOnce(Server) -> F)
    where
        F: Future<Output = Result<(), ServerError>> + Send + 'static,
    {
        if let Some(leader) = self.world.leader() {
            self.world.spawn(leader, work);
        }
    }

    fn write(&mut self, command: Command) {
        self.ask(|server| async move { server.write(command).await.map(drop) });
    }

    fn eval(&mut self) -> EvalId {
        EvalId::from_bits(self.world.random.u128(..))
    }

    fn key(&self, job: usize) -> JobKey {
        JobKey::new("default", &self.shapes[job].name)
    }

    fn submit(&mut self, job: usize) {
        let eval = self.eval();
        self.write(self.world.state().submission(self.shapes[job].job(self.releases[job]), None, None, false, eval));
    }

    fn put_variable(&mut self, job: usize) {
        let key = VariableKey::new("default", &self.shapes[job].variable());
        let items = Texts::from([("word".into(), self.world.random.u32(..).to_string())]);
        self.ask(|server| async move {
            let items = server.encrypt(&key, &items).await?;
            server.write(Command::Variables(VariableCommand::Put { key, items, expected: None, holder: None })).await?;
            Ok(())
        });
    }

    /// How many allocations of a job serve, if all that it wants have done so for a while and nothing is under way.
    fn serving_at_rest(&self, job: usize) -> Option<usize> {
        let state = self.world.state();
        let key = self.key(job);
        let record =
            state.job(&key).filter(|record| self.shapes[job].kind != JobKind::Batch && !record.current.stopped)?;
        state
            .deployment_for(record.current.revision())
            .filter(|rollout| rollout.phase == DeploymentPhase::Successful)?;
        let now = self.world.now;
        let own = || self.checker.processes.values().filter(|process| *process.info.job == *key.id);
        let is_settled =
            own().all(|process| process.signalled.is_none() && process.started.is_some_and(|at| at + REST <= now));
        let serving = self.checker.serving(&key.id).count();
        let is_whole = state.allocs_of_job(&key).filter(|alloc| !alloc.has_ended()).count() == serving
            && state.allocs_of_job(&key).all(|alloc| alloc.is_live() || alloc.has_ended())
            && record.backlog == Default::default();
        // A sick task, or a template's change, takes a few seconds to show.
        let is_quiet = self.is_calm() && now >= self.touched_at[job] + 3 * REST;
        (is_settled && is_whole && is_quiet && state.nodes(..).all(|node| node.draining().is_none())).then_some(serving)
    }

    /// Notes a request that may take down up to `limit` of a job's allocations at once. `None` is any number.
    fn disrupt(&mut self, job: usize, limit: Option<u32>) {
        let name = self.shapes[job].name.clone();
        match self.serving_at_rest(job).zip(limit) {
            Some((serving, limit)) => self.checker.floors.insert(name, serving.saturating_sub(limit as usize)),
            None => self.checker.floors.remove(&name),
        };
        self.touched_at[job] = self.world.now;
    }

    fn act(&mut self) {
        let job = self.world.random.usize(..JOBS);
        let shapes = self.shapes.clone();
        let shape = &shapes[job];
        let state = self.world.state();
        let live: Vec<_> = state.allocs_of_job(&self.key(job)).filter(|alloc| alloc.is_live()).collect();
        let alloc = self.world.random.choice(live);
        let action = self.world.random.u8(..20);
        tracing::warn!("at {:?}, action {action} on {}", self.world.now, shape.name);
        match (action, alloc) {
            (0..4, _) => self.release(job, None, Some(shape.max_parallel)),
            (4..6, _) if shape.has_image => self.release(job, Some(Flaw::MissingImage), Some(0)),
            (4..7, _) => {
                let failing = self.world.random.choice([PRESTART, MAIN, POSTSTART]).map(Flaw::Fails);
                self.release(job, failing, None);
            }
            (7, _) => {
                self.disrupt(job, None);
                self.releases[job].count = self.world.random.u32(1..=3);
                self.submit(job);
            }
            (8..11, _) => {
                self.disrupt(job, Some(if shape.has_template { shape.max_parallel } else { 0 }));
                self.put_variable(job);
            }
            (11..14, Some(alloc)) => {
                self.disrupt(job, None);
                let skip_delays = self.defect == Some(Defect::RestartsWithoutDelay);
                let all_tasks = self.world.random.u8(..3) == 0;
                let call = Call::Restart { alloc: alloc.id, task: None, all_tasks, skip_delays };
                let node = alloc.node;
                self.checker.note_restart_request(alloc.id, self.world.now);
                self.ask(|server| async move {
                    server.call(node, call).await?.recv().await.ok();
                    Ok(())
                });
            }
            (14, Some(alloc)) => {
                self.disrupt(job, None);
                let eval = self.eval();
                self.write(Command::StopAlloc { alloc: alloc.id, skip_delays: false, eval });
            }
            (15..17, _) => self.drain_or_cancel(&state),
            (17, _) if self.world.random.bool() => {
                self.disrupt(job, None);
                let eval = self.eval();
                self.write(Command::StopJob { job: self.key(job), purge: false, skip_delays: false, eval });
            }
            _ => self.break_a_task(job),
        }
    }

    fn release(&mut self, job: usize, flaw: Option<Flaw>, limit: Option<u32>) {
        // `auto_revert` may have brought back another count.
        let count = self.world.state().job(&self.key(job)).map(|record| record.job().groups[0].count);
        self.disrupt(job, limit);
        let last = self.releases[job];
        self.releases[job] = Release { number: last.number + 1, count: count.unwrap_or(last.count), flaw };
        self.submit(job);
    }

    fn drain_or_cancel(&mut self, state: &State) {
        let node = self.world.random.choice(state.nodes(..).collect::<Vec<_>>());
        let Some(node) = state.nodes(..).find(|node| !node.eligible).or(node) else { return };
        if !node.eligible {
            return self.write(drains::cancel(node.id()));
        }
        let deadlines = [DrainDeadline::Now, DrainDeadline::After(Duration::from_secs(3)), DrainDeadline::Never];
        let deadline = self.world.random.choice(deadlines).unwrap();
        for job in 0..JOBS {
            self.disrupt(job, (deadline == DrainDeadline::Never).then_some(1));
        }
        self.write(drains::start(node.id(), deadline));
    }

    /// Has one of a job's processes crash, or fail its checks.
    fn break_a_task(&mut self, job: usize) {
        self.disrupt(job, None);
        let name = &self.shapes[job].name;
        let own =
            self.checker.processes.values().filter(|process| *process.info.job == **name && process.started.is_some());
        let Some(victim) = self.world.random.choice(own.collect::<Vec<_>>()) else { return };
        let mut machine = self.machine(victim.host).lock();
        let crashes = self.world.now.as_millis().is_multiple_of(2 * TICK.as_millis());
        match machine.processes.get_mut(&victim.info.key) {
            Some(process) if !crashes => process.is_sick = true,
            _ => machine.end(&victim.info.key, Exit::Code(1)),
        }
    }

    fn machine(&self, host: HostId) -> &Machine {
        &self.machines[usize::from(host - self.servers)].1
    }

    fn inject_fault(&mut self) {
        let hosts = self.servers + NODES;
        let world = &mut self.world;
        let host = world.random.u8(..hosts);
        if self.repairs.contains_key(&host) {
            return;
        }
        let is_long = world.random.u8(..4) == 0;
        let length =
            Duration::from_millis(if is_long { world.random.u64(10_000..25_000) } else { world.random.u64(..3000) });
        let fault = world.random.u8(..8);
        tracing::warn!("at {:?}, fault {fault} strikes host {host} for {length:?}", world.now);
        self.repairs.insert(host, world.now + length);
        // A short restart of one agent must not loosen any limit.
        if is_long || fault >= 3 {
            self.checker.floors.clear();
        }
        match fault {
            0..3 => world.kill(host),
            3..6 => {
                world.cut_power(host);
                let kept = if fault == 3 { world.random.f64() } else { 1.0 };
                if host >= self.servers {
                    self.machine(host).reboot(kept);
                }
            }
            6 => world.host(host).paused = true,
            _ => world.net.change(|net| net.cuts.extend((0..hosts).flat_map(|peer| [(host, peer), (peer, host)]))),
        }
    }

    fn repair(&mut self) {
        let world = &mut self.world;
        let now = world.now;
        for (host, _) in self.repairs.extract_if(.., |_, due| *due <= now) {
            world.net.change(|net| net.cuts.retain(|&(from, to)| from != host && to != host));
            world.host(host).paused = false;
            world.boot(host);
            self.calm_from = now + RECOVERY;
        }
        for (id, host) in world.hosts.iter().enumerate() {
            assert_eq!(host.fatal, None, "the agent of host {id} gave up");
        }
    }

    fn force_a_drain(&mut self) {
        let host = self.world.random.u8(self.servers..self.servers + NODES);
        let state = self.world.state();
        let node = state.nodes(..).find(|node| node.info.name == format!("node-{host}")).unwrap();
        self.write(drains::start(node.id(), DrainDeadline::After(Duration::from_secs(2))));
        self.until(FORCED_STOP_MAX, |storm| {
            let state = storm.world.state();
            // The servers have given up a lost allocation, and a drain does not wait for it.
            let is_awaited = |id| state.alloc(id).is_some_and(|alloc| !alloc.has_ended());
            let left = storm
                .checker
                .processes
                .values()
                .filter(|process| process.host == host && is_awaited(process.info.alloc));
            let left: Vec<_> = left.map(|process| &process.info.key).collect();
            (!left.is_empty()).then(|| format!("{left:?} outlive the drain"))
        });
    }

    /// With good releases, inputs and nodes, every job must run or have no node, and `why` must say which.
    fn converge(&mut self) {
        for (_, machine) in &self.machines {
            let mut machine = machine.lock();
            machine.are_hangs_over = true;
            for process in machine.processes.values_mut() {
                process.is_sick = false;
            }
        }
        for node in self.world.state().nodes(..) {
            self.write(drains::cancel(node.id()));
        }
        for job in 0..JOBS {
            self.put_variable(job);
            self.release(job, None, None);
        }
        for _ in 0..10 {
            self.step();
        }
        let mut explainer = Explainer::default();
        self.until(CONVERGENCE_MAX, |storm| (0..JOBS).find_map(|job| storm.why_unsettled(job, &mut explainer)));
    }

    fn why_unsettled(&self, job: usize, explainer: &mut Explainer) -> Option<String> {
        let state = self.world.state();
        let key = self.key(job);
        let why = explainer.explain(&state, &key, None, EPOCH + self.world.now);
        let Some(group) = why.groups.first() else { return Some(why.to_string()) };
        let lacks_a_node = group.unplaced.is_some();
        if !lacks_a_node && (!why.is_healthy() || state.active_deployment(&key).is_some()) {
            return Some(format!("the job has not converged: {why}"));
        }
        let serving = self.checker.serving(&key.id).count();
        let is_true = lacks_a_node || serving == group.running as usize;
        let misreported = self.checker.misreported(&state);
        (!is_true || !misreported.is_empty())
            .then(|| format!("{serving} serve, {misreported:?} are misreported, and {why}"))
    }

    fn stop_everything(&mut self) {
        for job in 0..JOBS {
            let eval = self.eval();
            self.write(Command::StopJob { job: self.key(job), purge: false, skip_delays: false, eval });
        }
        self.until(FORCED_STOP_MAX, |storm| {
            let state = storm.world.state();
            let unended =
                state.allocs(..).find(|alloc| !alloc.has_ended()).map(|alloc| format!("{} has not ended", alloc.id));
            unended.or_else(|| Some(format!("{} still runs", storm.checker.processes.keys().next()?)))
        });
    }
}
