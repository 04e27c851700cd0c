//! Everything that only the leader does, for one term or until it can no longer commit.
//!
//! `sequencer` orders and commits every write, and `planner` runs the scheduler for it. `session` serves each node
//! its `assignments`, `heartbeats` marks silent nodes down, and `enrolment` admits new ones. `prefetcher` has nodes fetch
//! images. `periodic` and `authority` do the timed and certificate work.

mod assignments;
mod authority;
pub(crate) mod enrolment;
mod heartbeats;
mod periodic;
mod planner;
mod prefetcher;
mod sequencer;
pub(crate) mod session;

use std::sync::Arc;
use std::time::Duration;

use drover_model::trust::Cluster;
use drover_model::{ClusterId, Timestamp};
use drover_protocol::WrongClusterKey;
use drover_protocol::authority::Authority;
use drover_scheduler::Quarantine;
use drover_state::{Command, State, TrustCommand};
use openraft::async_runtime::WatchReceiver;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::raft::autopilot;
use crate::{Server, ServerError, StartError};
use heartbeats::HeartbeatTracker;
use sequencer::{Request, Sequencer, WriteResult};

const REQUESTS_MAX: usize = 4096;
const RETRY_DELAY: Duration = Duration::from_millis(50);
const QUORUM_CHECK_EVERY: Duration = Duration::from_secs(1);
/// After this many failed quorum checks in a row the leader drops its sessions, so that nodes look for the new leader.
const QUORUM_MISSES_MAX: u32 = 2;

/// What the leader's tasks share. A new one is made each time that this server becomes the leader.
pub(crate) struct LeaderState {
    requests: mpsc::Sender<Request>,
    heartbeats: Mutex<HeartbeatTracker>,
    node_connected: tokio::sync::Notify,
    prefetching: prefetcher::ChangedJobs,
    transfer_lock: tokio::sync::Mutex<()>,
    authority_rotated: tokio::sync::Notify,
    pub(crate) transfers: crate::volumes::Transfers,
    /// The planner's latest quarantine, for readers.
    quarantine: Mutex<Arc<Quarantine>>,
    pub(crate) closed: CancellationToken,
}

impl LeaderState {
    /// Runs `decide` on the sequencer's latest state, and commits the command that it returns, if any.
    pub(crate) async fn decide(
        &self,
        decide: impl FnOnce(&State, Timestamp) -> Option<Command> + Send + 'static,
    ) -> WriteResult {
        let (reply, written) = oneshot::channel();
        self.requests
            .send(Request::Write { decide: Box::new(decide), reply })
            .await
            .map_err(|_| ServerError::NotLeader)?;
        written.await.unwrap_or(Err(ServerError::Interrupted))
    }

    pub(crate) async fn write(&self, command: Command) -> WriteResult {
        self.decide(|_, _| Some(command)).await
    }

    /// Refuses users' writes while the guard lives, and finishes those already accepted, so that a leadership transfer
    /// leaves no write in doubt.
    pub(crate) async fn pause_writes(&self, timeout_after: Duration) -> tokio::sync::MutexGuard<'_, ()> {
        let guard = self.transfer_lock.lock().await;
        let _ = timeout(timeout_after, self.decide(|_, _| None)).await;
        guard
    }

    pub(crate) fn is_transferring(&self) -> bool {
        self.transfer_lock.try_lock().is_err()
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.requests.capacity() == 0
    }

    /// Replaces the state with a backup's. This ends the `LeaderState`, and the next one starts from the restored
    /// state.
    pub(crate) async fn restore(&self, backup: bytes::Bytes) -> WriteResult {
        let (reply, written) = oneshot::channel();
        self.requests.send(Request::Restore { backup, reply }).await.map_err(|_| ServerError::NotLeader)?;
        written.await.unwrap_or(Err(ServerError::Interrupted))
    }
}

/// Runs the leader's tasks whenever this server leads. Returns only if the cluster key cannot open the authority.
pub(crate) async fn run(server: &Server) -> StartError {
    let leading = |metrics: &openraft::metrics::RaftServerMetrics<_>| {
        let vote: crate::raft::Vote = metrics.vote;
        metrics.state.is_leader().then_some(vote.leader_id.term)
    };
    loop {
        let metrics = server.until_raft(|metrics| leading(metrics).is_some()).await;
        let term = metrics.vote.leader_id.term;
        tracing::info!("this server leads, in term {term}");
        tokio::select! {
            biased;
            () = server.stopping.cancelled() => break,
            _ = server.until_raft(|metrics| leading(metrics) != Some(term)) => tracing::info!("this server no longer leads"),
            never = autopilot::run(server) => match never {},
            error = lead_for_term(server, term) => return error.into(),
        }
    }
    std::future::pending().await
}

async fn lead_for_term(server: &Server, term: u64) -> WrongClusterKey {
    loop {
        // This also waits until everything that earlier leaders committed is applied.
        if let Ok(state) = server.confirm_leadership().await {
            if let Some(Err(error)) = state.cluster().map(|cluster| server.config.key.open(&cluster.authority_key)) {
                return error;
            }
            let voters = server.raft.server_metrics().borrow_watched().committed_membership_config.voter_ids().count();
            if (state.cluster().is_some() || voters >= server.config.bootstrap_expect)
                && let Err(error) = lead(server, term, state).await
            {
                tracing::warn!("the leader takes no changes for now: {error}");
            }
        }
        sleep(RETRY_DELAY).await;
    }
}

async fn lead(server: &Server, term: u64, state: Arc<State>) -> Result<(), ServerError> {
    let (requests, queue) = mpsc::channel(REQUESTS_MAX);
    let heartbeats = Mutex::new(HeartbeatTracker::new(&state, server.config.heartbeats));
    let leader = Arc::new(LeaderState {
        requests,
        heartbeats,
        node_connected: tokio::sync::Notify::new(),
        prefetching: prefetcher::ChangedJobs::default(),
        transfer_lock: tokio::sync::Mutex::default(),
        authority_rotated: tokio::sync::Notify::new(),
        transfers: crate::volumes::Transfers::default(),
        quarantine: Mutex::default(),
        closed: CancellationToken::new(),
    });
    let _step_down = StepDownGuard(server, &leader);
    let leader_tasks = async {
        let incarnation = server.incarnation.borrow().unwrap_or_default();
        match state.cluster() {
            None => bootstrap_cluster(server, &leader, incarnation).await?,
            Some(cluster) if cluster.incarnation != incarnation => {
                let epoch = server.now().max(cluster.epoch + Duration::from_secs(1));
                let successor = Cluster { incarnation, epoch, ..Cluster::clone(cluster) };
                leader.write(Command::Trust(TrustCommand::PutCluster(successor))).await?;
            }
            Some(_) => {}
        }
        server.credentials_for(&server.fsm.state())?;
        server.leader_state.send_replace(Some(leader.clone()));
        tokio::try_join!(
            biased;
            watch_quorum(server),
            watch_disk(server),
            heartbeats::watch(&leader),
            periodic::raise_format(server, &leader),
            periodic::run(server, &leader),
            authority::renew_sessions(server, &leader),
            crate::volumes::run(server, &leader),
            prefetcher::run(server, &leader),
        )
    };
    tokio::select! {
        biased;
        ended = Sequencer::new(server, &leader, term, &state, queue).run() => ended,
        Err(error) = leader_tasks => Err(error),
    }
}

/// Withdraws the `LeaderState` and cancels its sessions, however the leader's future ends.
struct StepDownGuard<'a>(&'a Server, &'a LeaderState);

impl Drop for StepDownGuard<'_> {
    fn drop(&mut self) {
        self.0.leader_state.send_replace(None);
        self.1.closed.cancel();
    }
}

async fn bootstrap_cluster(server: &Server, leader: &LeaderState, incarnation: ClusterId) -> Result<(), ServerError> {
    let cluster = Authority::found(incarnation, server.shared_format().number(), &server.config.key, server.now())?;
    let config = Command::SetSchedulerConfig { config: server.config.scheduler.clone(), expected: None };
    tokio::try_join!(biased; leader.write(config), leader.write(Command::Trust(TrustCommand::PutCluster(cluster))))?;
    Ok(())
}

/// Transfers leadership when this server's disk is full, so that it does not refuse writes that the others could take.
async fn watch_disk(server: &Server) -> Result<(), ServerError> {
    loop {
        server.log.filled().await;
        if server.best_transfer_target().is_some_and(|target| !server.peer_statuses.disk_is_full(target.id))
            && let Err(error) = server.transfer_leadership(None).await
        {
            tracing::warn!("cannot hand over to a server with room: {error}");
        }
        sleep(QUORUM_CHECK_EVERY).await;
    }
}

async fn watch_quorum(server: &Server) -> Result<(), ServerError> {
    let mut misses = 0;
    while misses < QUORUM_MISSES_MAX {
        sleep(QUORUM_CHECK_EVERY).await;
        misses = if matches!(
            timeout(QUORUM_CHECK_EVERY * server.config.raft_multiplier, server.confirm_quorum()).await,
            Ok(Ok(()))
        ) {
            0
        } else {
            misses + 1
        };
    }
    Err(ServerError::Failed("most of the servers do not answer it".into()))
}
