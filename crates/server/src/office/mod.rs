//! All that only the leader does. An office lasts for one term, or until its leader can no longer commit.

mod authority;
mod chores;
pub(crate) mod enrolment;
mod presence;
mod sequencer;
pub(crate) mod session;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use drover_model::trust::Cluster;
use drover_model::{ClusterId, Timestamp};
use drover_protocol::WrongClusterKey;
use drover_protocol::authority::Authority;
use drover_state::{Command, State, TrustCommand};
use openraft::async_runtime::WatchReceiver;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::raft::steward;
use crate::{Server, ServerError, StartError};
use presence::Presence;
use sequencer::{Request, Sequencer, Written};

const REQUESTS_MAX: usize = 4096;
const REOPEN_DELAY: Duration = Duration::from_millis(50);
const QUORUM_CHECK_EVERY: Duration = Duration::from_secs(1);
/// After this many failed checks in a row the office closes, so that its nodes go and look for the new leader.
const QUORUM_MISSES_MAX: u32 = 2;

pub(crate) struct Office {
    requests: mpsc::Sender<Request>,
    presence: Mutex<Presence>,
    handover: tokio::sync::Mutex<()>,
    authority_rotated: tokio::sync::Notify,
    pub(crate) transfers: crate::volumes::Transfers,
    pub(crate) closed: CancellationToken,
}

impl Office {
    /// Commits the command that `decide` makes, if it makes one, of the state as it will be by then.
    pub(crate) async fn decide(
        &self,
        decide: impl FnOnce(&State, Timestamp) -> Option<Command> + Send + 'static,
    ) -> Written {
        let (reply, written) = oneshot::channel();
        self.requests
            .send(Request::Write { decide: Box::new(decide), reply })
            .await
            .map_err(|_| ServerError::NotLeader)?;
        written.await.unwrap_or(Err(ServerError::Interrupted))
    }

    pub(crate) async fn write(&self, command: Command) -> Written {
        self.decide(|_, _| Some(command)).await
    }

    /// Turns users' writes away for as long as the guard lives, and first finishes those that it has taken, so that a
    /// planned change of leader leaves none in doubt.
    pub(crate) async fn hand_over(&self, patience: Duration) -> tokio::sync::MutexGuard<'_, ()> {
        let guard = self.handover.lock().await;
        let _ = timeout(patience, self.decide(|_, _| None)).await;
        guard
    }

    pub(crate) fn is_handing_over(&self) -> bool {
        self.handover.try_lock().is_err()
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.requests.capacity() == 0
    }

    /// Replaces the state with a backup's. The office closes, and the next one starts from that.
    pub(crate) async fn restore(&self, backup: bytes::Bytes) -> Written {
        let (reply, written) = oneshot::channel();
        self.requests.send(Request::Restore { backup, reply }).await.map_err(|_| ServerError::NotLeader)?;
        written.await.unwrap_or(Err(ServerError::Interrupted))
    }
}

/// Opens an office whenever this server leads. It ends only if the cluster key does not open the cluster.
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
            never = steward::run(server) => match never {},
            error = keep_open(server, term) => return error.into(),
        }
    }
    std::future::pending().await
}

async fn keep_open(server: &Server, term: u64) -> WrongClusterKey {
    loop {
        // This also waits until all that earlier leaders committed is applied.
        if let Ok(state) = server.confirm_lead().await {
            if let Some(Err(error)) = state.cluster().map(|cluster| server.config.key.open(&cluster.authority_key)) {
                return error;
            }
            let voters = server.raft.server_metrics().borrow_watched().committed_membership_config.voter_ids().count();
            if (state.cluster().is_some() || voters >= server.config.bootstrap_expect)
                && let Err(error) = hold(server, term, state).await
            {
                tracing::warn!("the leader takes no changes for now: {error}");
            }
        }
        sleep(REOPEN_DELAY).await;
    }
}

async fn hold(server: &Server, term: u64, state: Arc<State>) -> Result<(), ServerError> {
    let (requests, queue) = mpsc::channel(REQUESTS_MAX);
    let presence = Mutex::new(Presence::new(&state, server.config.heartbeats));
    let office = Arc::new(Office {
        requests,
        presence,
        handover: tokio::sync::Mutex::default(),
        authority_rotated: tokio::sync::Notify::new(),
        transfers: crate::volumes::Transfers::default(),
        closed: CancellationToken::new(),
    });
    let _closes = Closes(server, &office);
    let duties = async {
        let lineage = server.lineage.borrow().unwrap_or_default();
        match state.cluster() {
            None => found(server, &office, lineage).await?,
            Some(cluster) if cluster.incarnation != lineage => {
                let epoch = server.now().max(cluster.epoch + Duration::from_secs(1));
                let successor = Cluster { incarnation: lineage, epoch, ..Cluster::clone(cluster) };
                office.write(Command::Trust(TrustCommand::PutCluster(successor))).await?;
            }
            Some(_) => {}
        }
        server.credentials_for(&server.machine.state())?;
        server.office.send_replace(Some(office.clone()));
        tokio::try_join!(
            biased;
            watch_quorum(server),
            watch_disk(server),
            presence::watch(&office),
            chores::raise_format(server, &office),
            chores::run(server, &office),
            authority::renew_sessions(server, &office),
            crate::volumes::run(server, &office),
        )
    };
    tokio::select! {
        biased;
        ended = Sequencer::new(server, &office, term, &state, queue).run() => ended,
        Err(error) = duties => Err(error),
    }
}

/// Closes the office however its future ends.
struct Closes<'a>(&'a Server, &'a Office);

impl Drop for Closes<'_> {
    fn drop(&mut self) {
        self.0.office.send_replace(None);
        self.1.closed.cancel();
    }
}

async fn found(server: &Server, office: &Office, lineage: ClusterId) -> Result<(), ServerError> {
    let cluster = Authority::found(lineage, server.shared_format().number(), &server.config.key, server.now())?;
    let config = Command::SetSchedulerConfig { config: server.config.scheduler.clone(), expected: None };
    tokio::try_join!(biased; office.write(config), office.write(Command::Trust(TrustCommand::PutCluster(cluster))))?;
    Ok(())
}

/// Gives way to a server with room, rather than refuse writes that the others could take.
async fn watch_disk(server: &Server) -> Result<(), ServerError> {
    loop {
        server.log.filled().await;
        if server.best_heir().is_some_and(|heir| !server.roster.disk_is_full(heir.id))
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
        misses = if matches!(timeout(QUORUM_CHECK_EVERY, server.confirm_quorum()).await, Ok(Ok(()))) {
            0
        } else {
            misses + 1
        };
    }
    Err(ServerError::Failed("most of the servers do not answer it".into()))
}
