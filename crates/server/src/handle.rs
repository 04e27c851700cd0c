//! The handle through which the API uses a running server: reads, writes, and calls to nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use drover_model::trust::{Cluster, Digest, Introduction};
use drover_model::{ClusterId, NodeId, ServerId, Timestamp};
use drover_protocol::PublicKey;
use drover_protocol::authority::{Authority, Issued, Role, fingerprint};
use drover_protocol::call::{Call, CallSender};
use drover_protocol::handshake::{Dialer, Request};
use drover_protocol::net::Stream;
use drover_protocol::secret::{IntroToken, random};
use drover_state::{Command, Retention, State, TrustCommand};
use openraft::ReadPolicy;
use openraft::async_runtime::WatchReceiver;
use openraft::metrics::RaftServerMetrics;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::leader::LeaderState;
use crate::raft::peer_status::PeerStatuses;
use crate::raft::{Member, Raft, StoredMembership, Types};
use crate::store::{Disk, Log, StateMachine};
use crate::waiters::Waiters;
use crate::{Config, Relayed, ServerError};

/// How long a read or write waits for the servers to agree.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(30);
const LEADER_SILENCE_MAX: Duration = Duration::from_secs(2);

/// A running server. Clones are cheap, and share everything.
#[derive(Clone)]
pub struct Server(pub(crate) Arc<ServerInner>);

/// What a server's tasks share. Its fields are private to this crate.
pub struct ServerInner {
    pub(crate) id: ServerId,
    pub(crate) member: Member,
    pub(crate) config: Config,
    pub(crate) raft: Raft,
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) log: Log,
    pub(crate) fsm: StateMachine,
    pub(crate) waiters: Waiters,
    pub(crate) dialer: Dialer,
    pub(crate) random: Mutex<fastrand::Rng>,
    pub(crate) incarnation: watch::Sender<Option<ClusterId>>,
    /// Addresses at which there may be other servers.
    pub(crate) contacts: Mutex<BTreeSet<String>>,
    pub(crate) new_contact: Notify,
    pub(crate) join_requests: Mutex<BTreeMap<ServerId, Member>>,
    pub(crate) new_join_request: Notify,
    pub(crate) leader_disconnected: Notify,
    pub(crate) peer_statuses: PeerStatuses,
    pub(crate) credentials: Mutex<Option<Credentials>>,
    pub(crate) leader_state: watch::Sender<Option<Arc<LeaderState>>>,
    pub(crate) relayed: mpsc::Sender<Relayed>,
    pub(crate) stopping: CancellationToken,
}

/// The opened certificate authority, and when this server's certificate must be renewed.
pub(crate) struct Credentials {
    cluster: Arc<Cluster>,
    authority: Arc<Authority>,
    renew_at: Timestamp,
}

impl Deref for Server {
    type Target = ServerInner;

    fn deref(&self) -> &ServerInner {
        &self.0
    }
}

impl Server {
    pub fn id(&self) -> ServerId {
        self.id
    }

    pub fn now(&self) -> Timestamp {
        self.dialer.clock.now()
    }

    /// Random bits for ids. For secrets, use [`drover_protocol::secret::random`].
    pub fn random_bits(&self) -> u128 {
        self.random.lock().u128(..)
    }

    /// The committed state as this server has it, which may lag the leader's.
    pub fn watch(&self) -> watch::Receiver<Arc<State>> {
        self.fsm.watch()
    }

    /// Resolves once the committed state meets a condition. It is tested after every change, so it must be cheap.
    pub async fn until(&self, holds: impl FnMut(&Arc<State>) -> bool + Send + 'static) {
        self.waiters.until(Box::new(holds)).await;
    }

    /// The events from the index `from` on, as this server applies them.
    pub fn events(&self, from: drover_model::Index) -> crate::EventReader {
        self.fsm.events().follow(from)
    }

    /// A linearizable read: the state with every write that was acknowledged before this call. It needs the leader.
    pub async fn read(&self) -> Result<Arc<State>, ServerError> {
        let leader_state = self.leader_state()?;
        // The only voter cannot be deposed, and applies each write before it acknowledges it.
        if self.membership().voter_ids().eq([self.id]) {
            return Ok(self.fsm.state());
        }
        let confirmed =
            leader_state.closed.run_until_cancelled(timeout(COMMIT_TIMEOUT, self.confirm_leadership())).await;
        confirmed.and_then(Result::ok).unwrap_or(Err(ServerError::NotLeader))
    }

    /// Commits `command` on a quorum of servers, and returns the state just after it.
    pub async fn write(&self, command: Command) -> Result<Arc<State>, ServerError> {
        let leader_state = self.writable_leader_state()?;
        timeout(COMMIT_TIMEOUT, leader_state.write(command)).await.unwrap_or(Err(ServerError::Interrupted))
    }

    /// Like [`Self::write`], if `check` passes on the exact state that the command would be applied to. `check` blocks
    /// every other write, so it must be cheap.
    pub async fn write_if<E: From<ServerError> + Send + 'static>(
        &self,
        command: Command,
        check: impl FnOnce(&State, &Command) -> Result<(), E> + Send + 'static,
    ) -> Result<Arc<State>, E> {
        let leader_state = self.writable_leader_state()?;
        let (refuse, mut refusal) = tokio::sync::oneshot::channel();
        let written = leader_state.decide(move |state, _| match check(state, &command) {
            Ok(()) => Some(command),
            Err(error) => {
                refuse.send(error).ok();
                None
            }
        });
        let state = timeout(COMMIT_TIMEOUT, written).await.unwrap_or(Err(ServerError::Interrupted))?;
        refusal.try_recv().map_or(Ok(state), Err)
    }

    /// Opens a connection on which `node` answers `call`.
    pub async fn call(&self, node: NodeId, call: Call) -> Result<CallSender, ServerError> {
        self.leader_state()?.call(self.random_bits() as u64, node, call).await
    }

    /// Whether this server is the leader, and ready for reads and writes.
    pub fn is_leader(&self) -> bool {
        self.leader_state.borrow().is_some()
    }

    /// Resolves once [`Self::is_leader`].
    pub async fn leads(&self) {
        // We hold the sender, so the channel cannot close.
        let _ = self.leader_state.subscribe().wait_for(Option::is_some).await;
    }

    /// The leader, once the cluster is bootstrapped.
    pub fn leader(&self) -> Option<Member> {
        let ready = |id| if id == self.id { self.is_leader() } else { self.fsm.state().cluster().is_some() };
        self.raft_leader().filter(|&(id, _)| ready(id)).map(|(_, member)| member)
    }

    /// How long ago this server heard from a leader or, if it is the leader, from a quorum.
    pub fn last_contact(&self) -> Option<Duration> {
        if self.is_leader() {
            return Some(Duration::ZERO);
        }
        let metrics = self.raft.metrics();
        let metrics = metrics.borrow_watched();
        match metrics.state.is_leader() {
            true if metrics.membership_config.voter_ids().count() == 1 => Some(Duration::ZERO),
            true => metrics.last_quorum_acked.map(|at| openraft::Instant::elapsed(&*at)),
            false => metrics.last_leader_contact.map(|at| openraft::Instant::elapsed(&*at)),
        }
    }

    /// Resolves when this server stops being the leader. If it is not the leader now, it never resolves.
    pub fn leadership_lost(&self) -> impl Future<Output = ()> + use<> {
        self.leader_state().map(|leader_state| leader_state.closed.clone()).unwrap_or_default().cancelled_owned()
    }

    /// A connection on which the leader answers HTTP.
    pub async fn relay_http(&self) -> Result<Stream, ServerError> {
        let leader = self.leader().ok_or(ServerError::NoLeader)?;
        let dialled = self.dialer.dial::<(), (), ()>(&leader.address, &Request::Http { stale: false }).await;
        Ok(dialled.map_err(|_| ServerError::NoLeader)?.1.into_stream())
    }

    /// A connection on which `member` answers HTTP, whether or not it is the leader.
    pub async fn relay_http_to(&self, member: &Member) -> Result<Stream, ServerError> {
        let dialled = self.dialer.dial::<(), (), ()>(&member.address, &Request::Http { stale: true }).await;
        let failed = |error| ServerError::Failed(format!("server {:?} does not answer: {error}", member.name));
        Ok(dialled.map_err(failed)?.1.into_stream())
    }

    /// Makes an introduction token. Only its hash is stored.
    pub async fn introduce(&self, introduction: Introduction) -> Result<IntroToken, ServerError> {
        let secret = random();
        let token = drover_protocol::secret::digest(&secret);
        let state = self.write(Command::Trust(TrustCommand::Introduce { token, introduction })).await?;
        let authority = state.cluster().and_then(|cluster| fingerprint(&cluster.certificate));
        Ok(IntroToken { authority: authority.ok_or(ServerError::NoLeader)?, secret })
    }

    pub async fn revoke(&self, token: Digest) -> Result<(), ServerError> {
        self.write(Command::Trust(TrustCommand::Revoke { token })).await.map(drop)
    }

    /// Removes every finished record now.
    pub async fn collect_garbage(&self) -> Result<(), ServerError> {
        self.leader_state()?.collect(self, Retention::default()).await
    }

    /// A certificate from the cluster's authority for serving HTTPS.
    pub fn certify_https(&self, key: &PublicKey, names: &[String]) -> Result<Issued, ServerError> {
        Ok(self.authority()?.issue_https(names, key, self.now())?)
    }

    pub(crate) fn leader_state(&self) -> Result<Arc<LeaderState>, ServerError> {
        self.leader_state.borrow().clone().ok_or(ServerError::NotLeader)
    }

    pub(crate) fn writable_leader_state(&self) -> Result<Arc<LeaderState>, ServerError> {
        match self.leader_state()? {
            leader_state if leader_state.is_transferring() => Err(ServerError::NotLeader),
            _ if !self.has_space() => Err(ServerError::DiskFull),
            leader_state if leader_state.is_busy() => Err(ServerError::Busy),
            leader_state => Ok(leader_state),
        }
    }

    /// Whether this server and a quorum have disk space for a write.
    fn has_space(&self) -> bool {
        let membership = self.membership();
        let full = membership.voter_ids().filter(|&id| id != self.id && self.peer_statuses.disk_is_full(id)).count();
        !self.log.disk_is_full() && 2 * full < membership.voter_ids().count()
    }

    /// Confirms with a quorum that this server is still the leader.
    pub(crate) async fn confirm_quorum(&self) -> Result<(), ServerError> {
        self.raft.get_read_linearizer(ReadPolicy::ReadIndex).await.map(drop).map_err(|_| ServerError::NotLeader)
    }

    /// Confirms leadership, and returns the state once everything committed is applied.
    pub(crate) async fn confirm_leadership(&self) -> Result<Arc<State>, ServerError> {
        self.raft.ensure_linearizable(ReadPolicy::ReadIndex).await.map_err(|_| ServerError::NotLeader)?;
        Ok(self.fsm.state())
    }

    pub(crate) fn epoch(&self) -> Timestamp {
        self.fsm.state().cluster().map(|cluster| cluster.epoch).unwrap_or_default()
    }

    pub(crate) fn membership(&self) -> Arc<StoredMembership> {
        self.raft.server_metrics().borrow_watched().membership_config.clone()
    }

    /// The newest format that every member reads.
    pub(crate) fn shared_format(&self) -> drover_model::Format {
        drover_model::Format::up_to(
            self.membership().nodes().map(|(_, member)| member.format).min().unwrap_or_default(),
        )
    }

    /// The leader according to Raft. Raft remembers a leader until there is another, so one that is silent is left out.
    pub(crate) fn raft_leader(&self) -> Option<(ServerId, Member)> {
        let id = self.raft.server_metrics().borrow_watched().current_leader?;
        self.last_contact().filter(|&silence| silence < LEADER_SILENCE_MAX * self.config.raft_multiplier)?;
        Some((id, self.membership().get_node(&id)?.clone()))
    }

    /// Whether a member answered this server's last request. Only the leader's information is fresh.
    pub fn is_answering(&self, id: ServerId) -> bool {
        id == self.id || self.peer_statuses.is_answering(id)
    }

    /// Waits until Raft's metrics meet a condition. It never resolves once Raft has stopped, which ends the server.
    pub(crate) async fn until_raft(
        &self,
        holds: impl Fn(&RaftServerMetrics<Types>) -> bool,
    ) -> RaftServerMetrics<Types> {
        let mut watcher = self.raft.server_metrics();
        loop {
            let metrics = watcher.borrow_watched().clone();
            if holds(&metrics) {
                return metrics;
            }
            if watcher.changed().await.is_err() {
                std::future::pending::<()>().await;
            }
        }
    }

    pub(crate) fn authority(&self) -> Result<Arc<Authority>, ServerError> {
        self.credentials_for(&self.fsm.state())?.ok_or(ServerError::NoLeader)
    }

    /// Opens the authority in `state`, and renews this server's certificate if that is due.
    pub(crate) fn credentials_for(&self, state: &State) -> Result<Option<Arc<Authority>>, ServerError> {
        let (Some(cluster), now) = (state.cluster(), self.now()) else { return Ok(None) };
        let mut credentials = self.credentials.lock();
        if !credentials.as_ref().is_some_and(|held| held.cluster == *cluster && now < held.renew_at) {
            let authority = Arc::new(Authority::open(cluster, &self.config.key)?);
            let issued = authority.issue(Role::Server, self.dialer.identity.public_key(), now)?;
            self.dialer.identity.set_certificate(&issued);
            *credentials = Some(Credentials { cluster: cluster.clone(), authority, renew_at: issued.renew_at });
        }
        Ok(credentials.as_ref().map(|held| held.authority.clone()))
    }
}
