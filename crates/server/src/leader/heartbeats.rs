//! Tracks which nodes are connected, queues their messages, and marks down those that stay away.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use drover_model::alloc::Alloc;
use drover_model::node::{Node, NodeStatus};
use drover_model::{AllocId, NodeId};
use drover_protocol::call::{Call, CallSender};
use drover_protocol::handshake::Refusal;
use drover_protocol::session::{BATCH_MAX, ServerMessage};
use drover_state::{Change, Command, State};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout_at};
use tokio_util::sync::CancellationToken;

use super::LeaderState;
use crate::{Heartbeats, ServerError};

/// Absence is counted in ticks, not read from a clock, so that a leader which was itself paused marks no node down.
const TICK: Duration = Duration::from_millis(250);
/// The extra time that a new leader gives every node: enough to give up on the old leader and try each server.
const ELECTION_ALLOWANCE: Duration = Duration::from_secs(15);
const CALLS_MAX: usize = 4096;
/// How long a call waits for a node that counts as up and has no session, as while its agent restarts.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(8);
const CALLBACK_TIMEOUT: Duration = Duration::from_secs(10);

/// One connected agent, as the leader's other tasks see it.
pub(super) struct NodeConnection {
    /// The agent's first node, whose id is derived from its key.
    pub(super) first: NodeId,
    pub(super) node_ids: BTreeSet<NodeId>,
    pub(super) run: u64,
    pub(super) name: String,
    pub(super) from: SocketAddr,
    pub(super) outgoing: Mutex<Outgoing>,
    pub(super) wake: Notify,
    pub(super) ended: CancellationToken,
}

/// What has yet to be sent on a connection.
#[derive(Default)]
pub(super) struct Outgoing {
    /// Each allocation is read when it is sent, so a slow node costs at most one id for each of its allocations.
    pub(super) changed: BTreeSet<AllocId>,
    /// The nodes whose drain has another deadline.
    pub(super) drained: BTreeSet<NodeId>,
    pub(super) messages: Vec<ServerMessage>,
}

impl NodeConnection {
    pub(super) fn post(&self, add: impl FnOnce(&mut Outgoing)) {
        add(&mut self.outgoing.lock());
        self.wake.notify_one();
    }
}

pub(super) struct HeartbeatTracker {
    config: Heartbeats,
    connections: BTreeMap<NodeId, Arc<NodeConnection>>,
    /// Nodes that count as up but have no session, with the time that each has left.
    disconnected: BTreeMap<NodeId, Duration>,
    /// Calls whose node has yet to connect, by ticket.
    calls: BTreeMap<u64, (NodeId, oneshot::Sender<CallSender>)>,
}

impl HeartbeatTracker {
    pub(super) fn new(state: &State, config: Heartbeats) -> Self {
        let time = config.ttl + config.grace + ELECTION_ALLOWANCE;
        let up = state.nodes(..).filter(|node| node.status == NodeStatus::Ready);
        Self {
            config,
            connections: BTreeMap::new(),
            disconnected: up.map(|node| (node.id(), time)).collect(),
            calls: BTreeMap::new(),
        }
    }

    pub(super) fn connect(&mut self, connection: &Arc<NodeConnection>) -> Result<(), Refusal> {
        match self.connections.get(&connection.first) {
            Some(old) if old.run != connection.run => {
                return Err(Refusal::Duplicate {
                    node: old.first,
                    name: old.name.clone(),
                    address: old.from.ip().to_string(),
                    lapses_in: self.config.ttl,
                });
            }
            Some(old) => old.ended.cancel(),
            None => {}
        }
        for &node in &connection.node_ids {
            self.connections.insert(node, connection.clone());
            self.disconnected.remove(&node);
        }
        Ok(())
    }

    pub(super) fn disconnect(&mut self, connection: &Arc<NodeConnection>, silent_for: Duration) {
        let left = self.config.grace + self.config.ttl.saturating_sub(silent_for);
        for node in &connection.node_ids {
            if self.connections.get(node).is_some_and(|current| Arc::ptr_eq(current, connection)) {
                self.connections.remove(node);
                self.disconnected.insert(*node, left);
            }
        }
    }

    /// Queues committed changes for the nodes that they affect.
    pub(super) fn notify_nodes(&self, changes: &[Change]) {
        for change in changes {
            match change {
                Change::Alloc { before, after } if concerns_node(before.as_deref(), after.as_deref()) => {
                    let Some(alloc) = after.as_ref().or(before.as_ref()) else { continue };
                    if let Some(connection) = self.connections.get(&alloc.node) {
                        connection.post(|outgoing| outgoing.changed.extend([alloc.id]));
                    }
                }
                Change::Node { before: Some(node), after: None } => {
                    self.connections.get(&node.id()).inspect(|connection| connection.ended.cancel());
                }
                Change::Node { before: Some(before), after: Some(node) } => {
                    let deadline = |node: &Node| node.draining().and_then(|drain| drain.force_deadline);
                    if let Some(connection) = self.connections.get(&node.id())
                        && deadline(before) != deadline(node)
                    {
                        connection.post(|outgoing| outgoing.drained.extend([node.id()]));
                    }
                }
                _ => {}
            }
        }
    }

    /// Counts one tick against each disconnected node, and returns whether any is overdue.
    fn tick(&mut self) -> bool {
        for left in self.disconnected.values_mut() {
            *left = left.saturating_sub(TICK);
        }
        self.disconnected.values().any(Duration::is_zero)
    }

    fn take_overdue(&mut self) -> Vec<NodeId> {
        self.disconnected.extract_if(.., |_, left| left.is_zero()).map(|(node, _)| node).take(BATCH_MAX * 10).collect()
    }
}

/// Whether the node must be sent this change. Most changes are the node's own reports, which it need not be.
fn concerns_node(before: Option<&Alloc>, after: Option<&Alloc>) -> bool {
    let node_visible = |alloc: &Alloc| {
        (
            alloc.revision,
            alloc.is_canary(),
            alloc.stop,
            alloc.no_shutdown_delay,
            alloc.awaits_previous,
            alloc.unconfirmed,
            alloc.parking,
            alloc.restart_turn,
        )
    };
    before.map(node_visible) != after.map(node_visible)
}

/// Marks down the nodes that stay disconnected.
pub(super) async fn watch(leader: &Arc<LeaderState>) -> Result<(), ServerError> {
    let mut ticks = interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        if leader.heartbeats.lock().tick() {
            let shared = leader.clone();
            // Decide inside the sequencer, so that a node which has just reconnected is never marked down afterwards.
            let mark_down = move |state: &State, _| {
                let mut overdue = shared.heartbeats.lock().take_overdue();
                overdue.retain(|&node| state.node_is_up(node));
                let name = &state.node(*overdue.first()?)?.info.name;
                tracing::warn!("{} node(s) missed their heartbeats and are down, among them {name:?}", overdue.len());
                Some(Command::NodesDown(overdue))
            };
            leader.decide(mark_down).await?;
        }
    }
}

impl LeaderState {
    /// Servers never dial nodes: this asks the node, over its session, to open a connection for `call`.
    pub(crate) async fn call(&self, ticket: u64, node: NodeId, call: Call) -> Result<CallSender, ServerError> {
        let reconnect_by = Instant::now() + if call.waits_for_node() { RECONNECT_TIMEOUT } else { Duration::ZERO };
        loop {
            let connection = self.connection_to(node, reconnect_by).await?;
            let (reply, mut connected) = oneshot::channel();
            {
                let mut tracker = self.heartbeats.lock();
                tracker.calls.retain(|_, (_, reply)| !reply.is_closed());
                if tracker.calls.len() >= CALLS_MAX || connection.outgoing.lock().messages.len() >= CALLS_MAX {
                    return Err(ServerError::Busy);
                }
                tracker.calls.insert(ticket, (connection.first, reply));
            }
            connection
                .post(|outgoing| outgoing.messages.push(ServerMessage::Call { ticket, node, call: call.clone() }));
            tokio::select! {
                biased;
                link = &mut connected => return link.map_err(|_| ServerError::NodeAway(node)),
                () = sleep(CALLBACK_TIMEOUT) => return Err(ServerError::NodeAway(node)),
                () = connection.ended.cancelled() => {}
            }
            // A node acts on a call only once its ticket has been taken, so one that is still here can be made again.
            if self.take_pending_call(ticket, connection.first).is_none() {
                return connected.await.map_err(|_| ServerError::NodeAway(node));
            }
        }
    }

    async fn connection_to(&self, node: NodeId, deadline: Instant) -> Result<Arc<NodeConnection>, ServerError> {
        loop {
            let has_connected = self.node_connected.notified();
            let may_return = {
                let tracker = self.heartbeats.lock();
                match tracker.connections.get(&node) {
                    Some(connection) if !connection.ended.is_cancelled() => return Ok(connection.clone()),
                    ending => ending.is_some() || tracker.disconnected.contains_key(&node),
                }
            };
            if !may_return || self.closed.is_cancelled() || timeout_at(deadline, has_connected).await.is_err() {
                return Err(ServerError::NodeAway(node));
            }
        }
    }

    /// Takes the call that is waiting for `caller` to connect with this ticket.
    pub(crate) fn take_pending_call(&self, ticket: u64, caller: NodeId) -> Option<oneshot::Sender<CallSender>> {
        let calls = &mut self.heartbeats.lock().calls;
        calls.get(&ticket).filter(|(node, _)| *node == caller)?;
        calls.remove(&ticket).map(|(_, reply)| reply)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NODE: NodeId = NodeId::from_bits(1);

    fn tracker() -> HeartbeatTracker {
        HeartbeatTracker::new(&State::default(), Heartbeats { ttl: TICK * 8, grace: TICK * 4 })
    }

    fn connection(run: u64) -> Arc<NodeConnection> {
        Arc::new(NodeConnection {
            first: NODE,
            node_ids: [NODE].into(),
            run,
            name: "oak".into(),
            from: ([127, 0, 0, 1], 9).into(),
            outgoing: Mutex::default(),
            wake: Notify::new(),
            ended: CancellationToken::new(),
        })
    }

    fn ticks_until_overdue(tracker: &mut HeartbeatTracker) -> Option<usize> {
        (1..100).find(|_| tracker.tick())
    }

    #[test]
    fn a_node_is_overdue_its_ttl_and_grace_after_it_was_last_heard() {
        let mut tracker = tracker();
        let connection = connection(1);
        tracker.connect(&connection).unwrap();
        assert_eq!(ticks_until_overdue(&mut tracker), None);
        tracker.disconnect(&connection, TICK * 3);
        assert_eq!(ticks_until_overdue(&mut tracker), Some(9));
        assert_eq!(tracker.take_overdue(), [NODE]);
        assert_eq!(ticks_until_overdue(&mut tracker), None);
    }

    #[test]
    fn the_end_of_a_replaced_session_does_not_count_against_its_node() {
        let mut tracker = tracker();
        let old = connection(1);
        let new = connection(1);
        tracker.connect(&old).unwrap();
        tracker.connect(&new).unwrap();
        assert!(old.ended.is_cancelled());
        tracker.disconnect(&old, Duration::ZERO);
        assert_eq!(ticks_until_overdue(&mut tracker), None);
    }

    #[test]
    fn a_second_agent_with_the_same_key_is_refused_by_name() {
        let mut tracker = tracker();
        tracker.connect(&connection(1)).unwrap();
        let refusal =
            Refusal::Duplicate { node: NODE, name: "oak".into(), address: "127.0.0.1".into(), lapses_in: TICK * 8 };
        assert_eq!(tracker.connect(&connection(2)), Err(refusal));
    }
}
