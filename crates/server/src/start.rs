//! Starts, runs and stops a server.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use drover_model::plan::SchedulerConfig;
use drover_model::{ClusterId, ServerId};
use drover_protocol::handshake::{Dialer, Trust};
use drover_protocol::net::{Listener, Network, Stream};
use drover_protocol::{Clock, ClusterKey, Identity};
use drover_state::Retention;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use openraft::async_runtime::WatchReceiver;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::handle::ServerInner;
use crate::raft::peer_status::PeerStatuses;
use crate::raft::peers::Peers;
use crate::raft::recovery::PeerRecovery;
use crate::raft::{self, Member, Raft, joining};
use crate::store::{Disk, FORMAT, Log, RECOVERY_FILE, StateMachine, StoredIdentity};
use crate::waiters::Waiters;
use crate::{Server, StartError, leader, maintenance, rpc};

const RELAYED_MAX: usize = 64;

/// A server's settings.
#[derive(Clone)]
pub struct Config {
    pub name: String,
    pub datacenter: String,
    /// `host:port` at which other agents reach this server.
    pub address: String,
    pub key: ClusterKey,
    /// How many servers must meet before they bootstrap a cluster. With 0, this server only joins an existing one.
    pub bootstrap_expect: usize,
    /// `host:port` of other servers.
    pub join: Vec<String>,
    pub heartbeats: Heartbeats,
    /// Scales Raft's heartbeats and timeouts, for a slow network. It is at least 1.
    pub raft_multiplier: u32,
    pub retention: Retention,
    /// How often garbage collection runs.
    pub collect_every: Duration,
    pub workloads: crate::Workloads,
    /// The scheduler settings of a new cluster.
    pub scheduler: SchedulerConfig,
    /// A snapshot is taken when the log has grown by this much, or by the size of the last snapshot if that is more.
    pub log_bytes_max: u64,
}

/// A node is marked down once it has been silent for `ttl` plus `grace`.
#[derive(Debug, Clone, Copy)]
pub struct Heartbeats {
    pub ttl: Duration,
    pub grace: Duration,
}

/// A server's access to the outside world, real or simulated.
pub struct Environment {
    pub disk: Arc<dyn Disk>,
    pub network: Arc<dyn Network>,
    pub listener: Box<dyn Listener>,
    pub clock: Clock,
    /// Random and secret. The server's TLS key for this run is derived from it.
    pub key_seed: [u8; 32],
    /// Random. Every id is derived from it.
    pub id_seed: u64,
}

/// A connection from another agent, on which to answer HTTP.
pub struct Relayed {
    pub stream: Stream,
    /// Whether that agent is a server.
    pub from_server: bool,
}

/// A server that has started.
pub struct Running {
    pub server: Server,
    pub relayed: mpsc::Receiver<Relayed>,
    /// Runs the server, and resolves only on a fatal error. Dropping it is equivalent to a crash.
    pub work: BoxFuture<'static, StartError>,
}

impl Server {
    /// The future is boxed so that it is compiled here, and not in the crate that polls it.
    pub fn start(config: Config, environment: Environment) -> BoxFuture<'static, Result<Running, StartError>> {
        Self::open(config, environment).boxed()
    }

    async fn open(config: Config, environment: Environment) -> Result<Running, StartError> {
        let Environment { disk, network, listener, clock, key_seed, id_seed } = environment;
        let mut random = fastrand::Rng::with_seed(id_seed);
        let member = Member {
            name: config.name.clone(),
            datacenter: config.datacenter.clone(),
            address: config.address.clone(),
            build: env!("CARGO_PKG_VERSION").to_owned(),
            format: FORMAT,
        };

        let stored = StoredIdentity::load(&*disk).await?;
        let (log, writer) = Log::open(disk.clone(), stored.is_some()).await?;
        let fsm = StateMachine::open(disk.clone(), log.is_purged()).await?;
        let mut tasks = JoinSet::new();
        tasks.spawn(
            writer.map(|ended| ended.err().map_or_else(|| StartError::Raft("its log is closed".into()), Into::into)),
        );
        let mut identity =
            stored.unwrap_or_else(|| StoredIdentity { id: ServerId::from_bits(random.u128(..)), incarnation: None });

        let dialer =
            Dialer { network, identity: Identity::from_seed(&key_seed), trust: Trust::Key(config.key.clone()), clock };
        if disk.read(RECOVERY_FILE).await?.is_some() {
            let recovery =
                PeerRecovery { disk: &*disk, log: log.clone(), fsm: fsm.clone(), dialer: &dialer, member: &member };
            recovery.recover_alone(&mut identity, ClusterId::from_bits(random.u128(..))).await?;
        }

        let incarnation = watch::Sender::new(identity.incarnation);
        let peer_statuses = PeerStatuses::default();
        let peers = Peers {
            dialer: dialer.clone(),
            from: member.address.clone(),
            incarnation: incarnation.subscribe(),
            peer_statuses: peer_statuses.clone(),
            raft_multiplier: config.raft_multiplier,
        };
        let raft = Raft::new(identity.id, raft::config(config.raft_multiplier), peers, log.clone(), fsm.clone()).await;
        let (relay, relayed) = mpsc::channel(RELAYED_MAX);
        let server = Server(Arc::new(ServerInner {
            id: identity.id,
            member,
            raft: raft.map_err(|error| StartError::Raft(error.to_string()))?,
            disk,
            log,
            waiters: Waiters::new(fsm.watch()),
            fsm,
            dialer,
            random: Mutex::new(random),
            incarnation,
            contacts: Mutex::new(config.join.iter().cloned().collect()),
            new_contact: Notify::new(),
            join_requests: Mutex::default(),
            new_join_request: Notify::new(),
            leader_disconnected: Notify::new(),
            peer_statuses,
            credentials: Mutex::default(),
            leader_state: watch::Sender::new(None),
            relayed: relay,
            stopping: CancellationToken::new(),
            config,
        }));
        Ok(Running { server: server.clone(), relayed, work: server.work(tasks, listener).boxed() })
    }

    async fn work(self, mut tasks: JoinSet<StartError>, listener: Box<dyn Listener>) -> StartError {
        let for_listener = self.clone();
        let leader = self.clone();
        let readers = self.clone();
        tasks.spawn(async move { match readers.waiters.run().await {} });
        tasks.spawn(async move { match rpc::listener::run(&for_listener, listener).await {} });
        tasks.spawn(async move { leader::run(&leader).await });
        let Err(error) = tokio::select! {
            biased;
            Some(ended) = tasks.join_next() => Err(ended.unwrap_or_else(|panic| StartError::Raft(panic.to_string()))),
            ended = watch_raft(&self) => ended,
            ended = joining::run(&self) => ended,
            ended = raft::early_election::watch(&self) => ended,
            ended = raft::slow_disk::watch(&self) => ended,
            ended = maintenance::run(&self) => ended,
        };
        error
    }

    /// Transfers leadership if this server has it, so that the others need not wait for an election, and stops Raft.
    pub async fn stop(&self) {
        if let Ok(target) = self.transfer_leadership(None).await {
            tracing::info!("handed the lead to {}", target.member.name);
        }
        self.stopping.cancel();
        // Close the log first, since its writer ends when Raft does.
        if let Err(error) = self.log.close().await {
            tracing::warn!("{error}");
        }
        let _ = self.raft.shutdown().await;
    }
}

async fn watch_raft(server: &Server) -> Result<Infallible, StartError> {
    // The server metrics change rarely, and their channel closes when Raft stops.
    let mut metrics = server.raft.server_metrics();
    while metrics.changed().await.is_ok() {}
    let state = server.raft.metrics().borrow_watched().running_state.clone();
    Err(StartError::Raft(state.err().map_or_else(|| "it was shut down".into(), |fatal| fatal.to_string())))
}
