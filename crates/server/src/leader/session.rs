//! The leader's side of a node's session: it stores the node's reports, and pushes the node's allocations to it.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use drover_model::alloc::progress::AllocReport;
use drover_model::node::NodeInfo;
use drover_model::{Format, NodeId};
use drover_protocol::handshake::Caller;
use drover_protocol::session::{NodeMessage, ServerMessage, SessionTerms};
use drover_protocol::{LinkError, Receiver, Sender, nth_node_id};
use drover_state::{Command, State};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::LeaderState;
use super::assignments::{Assignments, is_stopping};
use super::heartbeats::{NodeConnection, Outgoing};
use crate::{Server, ServerError};

const HEARTBEATS_PER_TTL: u32 = 3;
/// The largest message from a node, since its contents go into the log. A correct node stays far below this.
const MESSAGE_BYTES_MAX: usize = 4 << 20;

/// A node's request for a session, already checked against its enrolment.
pub(crate) struct SessionRequest {
    pub(crate) run: u64,
    pub(crate) name: String,
    pub(crate) pool: String,
    pub(crate) node_count: u32,
    pub(crate) from: SocketAddr,
}

#[derive(Debug, thiserror::Error)]
enum SessionEnd {
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error(transparent)]
    Server(#[from] ServerError),
    #[error("the cluster's format has been raised, so it must describe itself again")]
    FormatRaised,
    #[error("it went silent")]
    Silent,
    #[error("it described node {0}, which is not its own or not as it joined")]
    ForeignNode(NodeId),
}

pub(crate) async fn serve(
    server: &Server,
    leader: &LeaderState,
    caller: Caller,
    request: SessionRequest,
) -> Result<(), LinkError> {
    let first = caller.key.node_id();
    let connection = Arc::new(NodeConnection {
        first,
        node_ids: (0..request.node_count).map(|nth| nth_node_id(first, nth)).collect(),
        run: request.run,
        name: request.name,
        from: request.from,
        outgoing: Mutex::default(),
        wake: Notify::new(),
        ended: leader.closed.child_token(),
    });
    let connected = leader.heartbeats.lock().connect(&connection);
    if let Err(refusal) = connected {
        return caller.refuse(refusal).await;
    }
    leader.node_connected.notify_waiters();
    let session = Session {
        server,
        leader,
        connection,
        pool: request.pool,
        last_heard: Mutex::new(Instant::now()),
        synced: false.into(),
        described_in: Mutex::default(),
        reads_format_3: AtomicBool::new(false),
    };
    let terms = SessionTerms { silence_max: server.config.heartbeats.ttl, epoch: server.epoch() };
    let (sender, receiver) = caller.accept(terms).await?.split();
    let Err(ended) = tokio::select! {
        biased;
        () = session.connection.ended.cancelled() => return Ok(()),
        () = leader.authority_rotated.notified() => return Ok(()),
        ended = session.send_loop(sender) => ended,
        ended = session.receive_loop(receiver) => ended,
    };
    tracing::info!("the session of node {:?} has ended: {ended}", session.connection.name);
    Ok(())
}

struct Session<'a> {
    server: &'a Server,
    leader: &'a LeaderState,
    connection: Arc<NodeConnection>,
    pool: String,
    last_heard: Mutex<Instant>,
    /// Whether the node has asked for its allocations, and all of them are queued on the connection.
    synced: AtomicBool,
    /// The format to which the node's description was downgraded, if it was.
    described_in: Mutex<Option<Format>>,
    reads_format_3: AtomicBool,
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.leader.heartbeats.lock().disconnect(&self.connection, self.last_heard.lock().elapsed());
        self.connection.ended.cancel();
    }
}

impl Session<'_> {
    async fn receive_loop(&self, mut receiver: Receiver<NodeMessage>) -> Result<Infallible, SessionEnd> {
        loop {
            let message = timeout(self.server.config.heartbeats.ttl, receiver.recv_within(MESSAGE_BYTES_MAX))
                .await
                .map_err(|_| SessionEnd::Silent)??;
            *self.last_heard.lock() = Instant::now();
            match message {
                NodeMessage::Describe(nodes) => self.describe(nodes).await?,
                NodeMessage::Sync => self.sync(),
                NodeMessage::Reports(reports) => self.store(reports).await?,
                NodeMessage::Heartbeat => {}
            }
        }
    }

    async fn describe(&self, mut nodes: Vec<Arc<NodeInfo>>) -> Result<(), SessionEnd> {
        let connection = &self.connection;
        let is_own = |node: &NodeInfo| {
            connection.node_ids.contains(&node.id)
                && node.pool == self.pool
                && (connection.node_ids.len() > 1 || node.name == connection.name)
        };
        if let Some(node) = nodes.iter().find(|node| !is_own(node)) {
            return Err(SessionEnd::ForeignNode(node.id));
        }
        self.reads_format_3.store(nodes.iter().all(|node| node.format() >= Format::Three), Ordering::Relaxed);
        let first = connection.first;
        let format = self.server.fsm.state().format();
        for info in &mut nodes {
            if let Some(downgraded) = info.downgraded(format) {
                *info = Arc::new(downgraded);
                *self.described_in.lock() = Some(format);
            }
            // A node describes itself to each new leader, so these follow the settings that its allocations are sent with.
            if let Some(identities) = &self.server.config.workloads.consul
                && let Some(admission) = &mut Arc::make_mut(info).admission
            {
                admission.has_service_identity = identities.service.is_some();
                admission.has_task_identity = identities.task.is_some();
            }
        }
        let decide = move |state: &State, _| {
            nodes.retain(|info| {
                !state.node_is_up(info.id) || state.node(info.id).is_some_and(|node| node.info != *info)
            });
            (!nodes.is_empty() && state.enrolment(first).is_some()).then_some(Command::NodesUp(nodes))
        };
        self.leader.decide(decide).await?;
        Ok(())
    }

    fn sync(&self) {
        let state = self.server.fsm.state();
        let alloc_ids =
            self.connection.node_ids.iter().flat_map(|&node| state.allocs_on_node(node)).map(|alloc| alloc.id);
        self.connection.post(|outgoing| outgoing.changed.extend(alloc_ids));
        self.synced.store(true, Ordering::Relaxed);
    }

    async fn store(&self, mut reports: Vec<AllocReport>) -> Result<(), SessionEnd> {
        let connection = self.connection.clone();
        let decide = move |state: &State, _| {
            for report in &mut reports {
                report.progress.downgrade(state.format());
            }
            let is_changed = |report: &AllocReport| {
                let own = state.alloc(report.alloc).filter(|alloc| connection.node_ids.contains(&alloc.node));
                own.is_some_and(|alloc| alloc.progress != report.progress || alloc.unconfirmed)
            };
            reports.retain(is_changed);
            (!reports.is_empty()).then_some(Command::Reports(reports))
        };
        self.leader.decide(decide).await?;
        self.connection.post(|outgoing| outgoing.messages.push(ServerMessage::Stored));
        Ok(())
    }

    async fn send_loop(&self, mut sender: Sender<ServerMessage>) -> Result<Infallible, SessionEnd> {
        let mut sent_synced = false;
        let mut sent_servers = Vec::new();
        loop {
            let servers: Vec<_> = self.server.membership().nodes().map(|(_, member)| member.address.clone()).collect();
            if servers != sent_servers {
                sent_servers = servers.clone();
                sender.send(&ServerMessage::Servers(servers)).await?;
            }
            let synced = self.synced.load(Ordering::Relaxed);
            let Outgoing { mut changed, drained, messages } = std::mem::take(&mut *self.connection.outgoing.lock());
            let state = self.server.fsm.state();
            if self.described_in.lock().is_some_and(|format| format < state.format()) {
                return Err(SessionEnd::FormatRaised);
            }
            let on_drained = drained.into_iter().flat_map(|node| state.allocs_on_node(node));
            changed.extend(on_drained.filter(|alloc| is_stopping(alloc)).map(|alloc| alloc.id));
            let assignments =
                Assignments { state: &state, workloads: &self.server.config.workloads, now: self.server.now() };
            let mut changed = changed.into_iter();
            while changed.len() > 0 {
                sender.send(&assignments.next_message(&mut changed)).await?;
            }
            let restored = state.restored();
            drop(state);
            if synced && !std::mem::replace(&mut sent_synced, true) {
                if restored > drover_model::Index(0) && self.reads_format_3.load(Ordering::Relaxed) {
                    sender.send(&ServerMessage::Restored(restored)).await?;
                }
                sender.send(&ServerMessage::Synced).await?;
            }
            for message in messages {
                sender.send(&message).await?;
            }
            if timeout(self.server.config.heartbeats.ttl / HEARTBEATS_PER_TTL, self.connection.wake.notified())
                .await
                .is_err()
            {
                sender.send(&ServerMessage::Heartbeat).await?;
            }
        }
    }
}
