//! The hosts of a simulated cluster, and the passing of time.

use std::sync::Arc;
use std::time::Duration;

use drover_model::Timestamp;
use drover_model::plan::SchedulerConfig;
use drover_model::trust::Introduction;
use drover_protocol::secret::IntroToken;
use drover_protocol::uplink::{self, Credential};
use drover_protocol::{Clock, Identity};
use drover_state::{Retention, State};
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::bugs::REPORTED;
use super::checker::Checker;
use super::data_checker::DataChecker;
use super::disk::SimulatedDisk;
use super::network::{HostId, Net, address};
use super::node;
use super::node_state::NodeState;
use super::real_nodes::Machine;
use crate::{Config, Environment, Heartbeats, Server, raft};

pub(super) const TICK: Duration = Duration::from_millis(5);
/// How far ahead of the world's a host's time of day may be.
pub(super) const SKEW_MAX: Duration = Duration::from_secs(2);
pub(super) const KEY: &str = "dGhlIGtleSBvZiBhIHNpbXVsYXRlZCBjbHVzdGVy";
pub(super) const EPOCH: Timestamp = Timestamp(1_800_000_000_000_000_000);
/// How long anything that must happen may take.
const DEADLINE: Duration = Duration::from_secs(180);

pub(super) enum Role {
    Server { disk: SimulatedDisk, config: Box<Config> },
    Node { key: [u8; 32], token: Option<IntroToken>, node_state: Arc<Mutex<NodeState>> },
    RealNode { key: [u8; 32], token: IntroToken, machine: Machine },
}

/// An agent's process. Dropping it ends every task where it stands, as `kill -9` does.
struct Process {
    runtime: Runtime,
    /// Ends only on a fatal error, with its message.
    main: JoinHandle<String>,
    server: Arc<Mutex<Option<Server>>>,
    /// How far the process's clock has fallen behind the world's during a pause.
    missed: Duration,
}

pub(super) struct Host {
    pub(super) role: Role,
    pub(super) paused: bool,
    /// The fatal error with which the agent exited.
    pub(super) fatal: Option<String>,
    process: Option<Process>,
}

pub(super) struct World {
    pub(super) random: fastrand::Rng,
    pub(super) net: Net,
    pub(super) hosts: Vec<Host>,
    pub(super) now: Duration,
    /// How much time a step takes, which is also the least delay of a message.
    pub(super) tick: Duration,
    pub(super) checker: Checker,
    /// Whether the test injects bugs. Otherwise it fails on the first that a server contains.
    pub(super) expects_bugs: bool,
    pub(super) data_checker: Arc<Mutex<DataChecker>>,
}

impl World {
    pub(super) fn new(seed: u64) -> Self {
        REPORTED.take();
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            net: Net::new(random.u64(..)),
            random,
            hosts: Vec::new(),
            now: Duration::ZERO,
            tick: TICK,
            checker: Checker::default(),
            expects_bugs: false,
            data_checker: Arc::default(),
        }
    }

    /// A running cluster. The servers are the first hosts.
    pub(super) fn cluster(seed: u64, servers: HostId, nodes: HostId) -> Self {
        let mut world = Self::new(seed);
        for _ in 0..servers {
            let id = world.add_server(servers.into(), 0..servers);
            world.boot(id);
        }
        world.add_nodes(nodes);
        world.until("every node is up", |world| world.state().nodes(..).count() == usize::from(nodes));
        world
    }

    pub(super) fn add_server(&mut self, bootstrap_expect: usize, join: impl Iterator<Item = HostId>) -> HostId {
        let id = self.hosts.len() as HostId;
        let long = Duration::MAX;
        let short = Duration::from_secs(20);
        let config = Box::new(Config {
            name: format!("server-{id}"),
            datacenter: "dc1".into(),
            address: address(id),
            key: KEY.parse().unwrap(),
            bootstrap_expect,
            join: join.map(address).collect(),
            heartbeats: Heartbeats { ttl: Duration::from_secs(3), grace: Duration::from_secs(10) },
            raft_multiplier: 1,
            retention: Retention { jobs: long, evals: short, batch_evals: short, nodes: long, deployments: short },
            collect_every: Duration::from_secs(7),
            workloads: crate::Workloads::default(),
            scheduler: SchedulerConfig::default(),
            // Small, so that servers which fall behind need a snapshot.
            log_bytes_max: 16 << 10,
        });
        let disk = SimulatedDisk::new(self.random.u64(..));
        self.add(Role::Server { disk, config })
    }

    /// A token with which any number of nodes can join.
    pub(super) fn introduction(&mut self) -> IntroToken {
        let introduction =
            Introduction { pool: None, node_name: None, expires: EPOCH + self.now + Duration::from_hours(1) };
        self.ask_leader(move |server| {
            let introduction = introduction.clone();
            async move { server.introduce(introduction).await }
        })
    }

    pub(super) fn add_nodes(&mut self, count: HostId) {
        let token = self.introduction();
        for _ in 0..count {
            let key = std::array::from_fn(|_| self.random.u8(..));
            let node_state = NodeState::new(format!("/node-{}", self.hosts.len()).into(), self.data_checker.clone());
            let id =
                self.add(Role::Node { key, token: Some(token.clone()), node_state: Arc::new(Mutex::new(node_state)) });
            self.boot(id);
        }
    }

    pub(super) fn add(&mut self, role: Role) -> HostId {
        self.hosts.push(Host { role, paused: false, fatal: None, process: None });
        self.hosts.len() as HostId - 1
    }

    pub(super) fn host(&mut self, id: HostId) -> &mut Host {
        &mut self.hosts[usize::from(id)]
    }

    pub(super) fn server_ids(&self) -> Vec<HostId> {
        (0..).zip(&self.hosts).filter(|(_, host)| matches!(host.role, Role::Server { .. })).map(|(id, _)| id).collect()
    }

    pub(super) fn disk(&self, id: HostId) -> &SimulatedDisk {
        let Role::Server { disk, .. } = &self.hosts[usize::from(id)].role else { panic!("host {id} is a node") };
        disk
    }

    pub(super) fn node_states(&self) -> impl Iterator<Item = &Arc<Mutex<NodeState>>> {
        self.hosts
            .iter()
            .filter_map(|host| if let Role::Node { node_state, .. } = &host.role { Some(node_state) } else { None })
    }

    /// Starts a host's agent, unless it runs.
    pub(super) fn boot(&mut self, id: HostId) {
        if self.host(id).process.is_some() {
            return;
        }
        let seed = self.random.u64(..);
        let mut builder = Builder::new_current_thread();
        #[cfg(tokio_unstable)]
        builder.rng_seed(tokio::runtime::RngSeed::from_bytes(&seed.to_le_bytes()));
        let runtime = builder.enable_time().start_paused(true).build().unwrap();
        let skew = match &self.hosts[usize::from(id)].role {
            Role::RealNode { machine, .. } => machine.skew(),
            _ => Duration::from_millis(self.random.u64(..SKEW_MAX.as_millis() as u64)),
        };
        let clock = Clock::Simulated { shows: EPOCH + self.now + skew, at: runtime.block_on(async { Instant::now() }) };
        self.net.reset(id);
        self.net.change(|conditions| conditions.powered_off.retain(|&host| host != id));

        let network = self.net.port(id);
        let server = Arc::<Mutex<_>>::default();
        let uplink_config = |key, token: Option<&IntroToken>, membership| uplink::Config {
            network: network.clone(),
            clock,
            identity: Identity::from_seed(key),
            servers: self.server_ids().into_iter().map(address).collect(),
            membership,
            credential: token.cloned().map(Credential::Token),
            name: format!("node-{id}"),
            pool: drover_model::DEFAULT_POOL.into(),
            node_count: 1,
            run: seed,
        };
        let agent = match &self.hosts[usize::from(id)].role {
            Role::Server { disk, config } => {
                let disk = Arc::new(disk.clone());
                let listener = self.net.listen(id);
                let network = network.clone();
                let environment = Environment { disk, network, listener, clock, key_seed: [id; 32], id_seed: seed };
                serve(Config::clone(config), environment, server.clone()).boxed()
            }
            Role::Node { key, token, node_state } => {
                let config = uplink_config(key, token.as_ref(), node_state.lock().membership.clone());
                node::run(config, format!("r{}", id % 2), node_state.clone()).map(|()| String::new()).boxed()
            }
            Role::RealNode { key, token, machine } => {
                machine.clone().run_agent(uplink_config(key, Some(token), machine.membership())).boxed()
            }
        };
        let main = runtime.spawn(raft::Runtime::scope(seed, agent));
        let host = self.host(id);
        host.process = Some(Process { runtime, main, server, missed: Duration::ZERO });
        host.paused = false;
        host.fatal = None;
    }

    /// Kills a host's agent. Its connections close, and its writes in flight may be torn.
    pub(super) fn kill(&mut self, id: HostId) {
        self.host(id).process = None;
        if let Role::Server { disk, .. } = &self.host(id).role {
            disk.0.lock().lose_power();
        }
    }

    /// Like `kill`, but the connections go silent and do not close.
    pub(super) fn cut_power(&mut self, id: HostId) {
        self.net.change(|conditions| conditions.powered_off.extend([id]));
        self.kill(id);
    }

    pub(super) fn wipe(&mut self, id: HostId) {
        self.cut_power(id);
        self.disk(id).0.lock().files.clear();
    }

    pub(super) fn server(&self, id: HostId) -> Option<Server> {
        self.hosts[usize::from(id)].process.as_ref()?.server.lock().clone()
    }

    pub(super) fn servers(&self) -> impl Iterator<Item = (HostId, Server)> {
        (0..self.hosts.len() as HostId).filter_map(|id| Some((id, self.server(id)?)))
    }

    /// Of the servers that believe they lead, the one with the latest term.
    pub(super) fn leader(&self) -> Option<HostId> {
        let leading = self.servers().filter(|(_, server)| server.is_leader());
        leading.max_by_key(|(_, server)| server.raft_stats().term).map(|(id, _)| id)
    }

    /// The latest state that any running server has.
    pub(super) fn state(&self) -> Arc<State> {
        self.servers().map(|(_, server)| server.fsm.state()).max_by_key(|state| state.index()).unwrap_or_default()
    }

    /// Starts `work` in a server's process, as its API would.
    pub(super) fn spawn<F>(&self, id: HostId, work: impl FnOnce(Server) -> F) -> Option<JoinHandle<F::Output>>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        Some(self.hosts[usize::from(id)].process.as_ref()?.runtime.spawn(work(self.server(id)?)))
    }

    /// Runs `work` on one server, and returns its result.
    pub(super) fn ask<F>(&mut self, id: HostId, work: impl FnOnce(Server) -> F) -> F::Output
    where
        F: Future<Output: Send> + Send + 'static,
    {
        self.until("the server has started", |world| world.server(id).is_some());
        let answer = self.spawn(id, work).unwrap();
        self.until("an answer", |_| answer.is_finished());
        answer.now_or_never().unwrap().unwrap()
    }

    /// Runs `work` on whichever server leads, and retries until it succeeds.
    pub(super) fn ask_leader<T: Send + 'static, F>(&mut self, work: impl Fn(Server) -> F) -> T
    where
        F: Future<Output = Result<T, crate::ServerError>> + Send + 'static,
    {
        let mut errors = Vec::new();
        while errors.len() < 10 {
            self.until("a leader", |world| world.leader().is_some());
            match self.ask(self.leader().unwrap(), &work) {
                Ok(answer) => return answer,
                Err(error) => errors.push(error),
            }
            // A server retries a full disk only periodically, so it notices free space late.
            if matches!(errors.last(), Some(crate::ServerError::DiskFull)) {
                self.run_for(Duration::from_millis(200));
            }
        }
        panic!("the leader keeps failing: {errors:?}");
    }

    pub(super) fn step(&mut self) {
        let tick = self.tick;
        self.now += tick;
        self.net.deliver(self.now);
        for host in &self.hosts {
            match &host.role {
                Role::Node { node_state, .. } => node_state.lock().pass_time(self.now),
                Role::RealNode { machine, .. } => machine.pass_time(self.now),
                Role::Server { .. } => {}
            }
        }
        for (id, host) in self.hosts.iter_mut().enumerate() {
            let Some(process) = &mut host.process else { continue };
            if host.paused {
                process.missed += tick;
                continue;
            }
            let _named = tracing::warn_span!("", host = id, at = ?self.now).entered();
            let missed = std::mem::take(&mut process.missed);
            process.runtime.block_on(async {
                if !missed.is_zero() {
                    tokio::time::advance(missed).await;
                }
                tokio::time::sleep(tick).await;
            });
            if process.main.is_finished() {
                host.fatal = Some((&mut process.main).now_or_never().unwrap().unwrap());
                host.process = None;
            }
        }
        REPORTED.with_borrow(|bugs| assert!(self.expects_bugs || bugs.is_empty(), "at {:?}, {bugs:?}", self.now));
        let states: Vec<_> = self.servers().map(|(id, server)| (id, server.fsm.state())).collect();
        for (id, state) in &states {
            self.checker.observe(*id, state);
        }
        let mut data_checker = self.data_checker.lock();
        if let Some((_, latest)) = self.checker.history.last_key_value() {
            data_checker.observe(latest, self.now);
        }
        if let Some(fault) = data_checker.fault.take() {
            panic!("at {:?}, {fault}", self.now);
        }
    }

    pub(super) fn run_for(&mut self, time: Duration) {
        for _ in 0..time.as_millis() / self.tick.as_millis() {
            self.step();
        }
    }

    /// Lets a long time pass in an instant, as if every host had been suspended.
    pub(super) fn skip(&mut self, time: Duration) {
        self.now += time;
        for process in self.hosts.iter_mut().filter_map(|host| host.process.as_mut()) {
            process.missed += time;
        }
    }

    #[track_caller]
    pub(super) fn until(&mut self, what: &str, mut holds: impl FnMut(&Self) -> bool) {
        let deadline = self.now + DEADLINE;
        while !holds(self) {
            let fatal: Vec<_> = self.hosts.iter().filter_map(|host| host.fatal.as_ref()).collect();
            assert!(self.now < deadline, "not within {DEADLINE:?}: {what}; agents that gave up: {fatal:?}");
            self.step();
        }
    }
}

async fn serve(config: Config, environment: Environment, handle: Arc<Mutex<Option<Server>>>) -> String {
    match Server::start(config, environment).await {
        Ok(running) => {
            *handle.lock() = Some(running.server);
            running.work.await.to_string()
        }
        Err(error) => error.to_string(),
    }
}
