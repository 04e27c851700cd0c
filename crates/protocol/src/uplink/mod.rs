//! A node's side of the protocol: joining, finding the leader, and keeping a session with it.
//!
//! The node sends its description and reports through an [`Uplink`], which never blocks, and gets its allocations and
//! calls as [`Event`]s. Everything sent is delivered, across any number of lost connections. `finder` picks a server,
//! `session` talks to it, and `outbox` holds what is unsent.

mod finder;
mod outbox;
mod session;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use drover_model::alloc::progress::AllocReport;
use drover_model::alloc::service::Endpoint;
use drover_model::input::{Input, InputAnswer};
use drover_model::node::NodeInfo;
use drover_model::{AllocId, NodeId, Timestamp};
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use crate::authority::Issued;
use crate::call::{Call, CallResponder, CallSender};
use crate::handshake::{HandshakeError, Request};
use crate::net::{Network, Stream};
use crate::secret::IntroToken;
use crate::session::Assignment;
use crate::workload::{WatchRequest, WatchUpdate};
use crate::{Clock, ClusterKey, Identity, PublicKey, nth_node_id};

pub use finder::Unreachable;
pub use session::HEARTBEATS_PER_SILENCE;

const EVENTS_MAX: usize = 16;

pub struct Config {
    pub network: Arc<dyn Network>,
    pub clock: Clock,
    pub identity: Arc<Identity>,
    /// `host:port` of servers to try.
    pub servers: Vec<String>,
    /// What the node stored when it last ran.
    pub membership: Option<Membership>,
    /// How to join, if the node has not yet.
    pub credential: Option<Credential>,
    pub name: String,
    pub pool: String,
    /// How many nodes the agent registers: one, unless it is a simulator.
    pub node_count: u32,
    /// Random, and new for each process.
    pub run: u64,
}

#[derive(Clone)]
pub enum Credential {
    Token(IntroToken),
    /// A server's own node needs no token.
    Key(ClusterKey),
}

/// What a node must store to find and trust its cluster again.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    pub issued: Issued,
    pub epoch: Timestamp,
    pub servers: Vec<String>,
}

/// What the leader sends a node.
#[expect(clippy::large_enum_variant, reason = "few are ever queued")]
pub enum Event {
    Assigned(Assigned),
    /// Answer `call` on `link`. Dropping the link ends the call.
    Call {
        node: NodeId,
        call: Call,
        link: CallResponder,
    },
}

/// Allocations that are new or changed.
#[derive(Debug, Default)]
pub struct Assigned {
    /// Whether `allocs` is the complete set, as at the start of each session. The node should then stop what is not
    /// listed and report on all that is, since the servers may have been restored to an earlier state.
    pub is_complete: bool,
    pub allocs: Vec<Assignment>,
    /// Allocations that the servers have garbage-collected.
    pub forgotten: Vec<AllocId>,
    /// With `whole`: the index at which a backup was last restored, or 0. `None` if the servers do not know the node.
    pub restored: Option<drover_model::Index>,
}

/// Proof that the leader has heard from the node, and so will not mark it down for a while.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Acknowledgement {
    /// When the node sent the message that the leader has answered.
    pub sent: Instant,
    /// The leader does not mark the node down sooner than this after `sent`.
    pub ttl: Duration,
    /// How many complete [`Assigned`] events came before this acknowledgement.
    pub syncs: u64,
}

/// A node's connection to the servers. Clones share it.
#[derive(Clone)]
pub struct Uplink {
    finder: Arc<finder::ServerFinder>,
    outbox: Arc<outbox::Outbox>,
    /// How many complete [`Assigned`] events have been sent to the node.
    syncs: Arc<AtomicU64>,
    acknowledged: watch::Sender<Option<Acknowledgement>>,
}

impl Uplink {
    /// Makes an uplink, its events, and the future that runs it until the events' receiver is dropped. The future
    /// connects once every node is described, and fails only if another live agent has the same node id.
    pub fn new(config: Config) -> (Self, mpsc::Receiver<Event>, BoxFuture<'static, Result<(), Unreachable>>) {
        let uplink = Self {
            finder: Arc::new(finder::ServerFinder::new(config)),
            outbox: Arc::default(),
            syncs: Arc::default(),
            acknowledged: watch::Sender::default(),
        };
        let (events, receiver) = mpsc::channel(EVENTS_MAX);
        (uplink.clone(), receiver, Box::pin(session::run(uplink, events)))
    }

    /// The ids of the agent's nodes, which are the same in every run.
    pub fn node_ids(&self) -> impl Iterator<Item = NodeId> + use<> {
        let first = self.node_id();
        (0..self.finder.config.node_count).map(move |nth| nth_node_id(first, nth))
    }

    pub fn node_id(&self) -> NodeId {
        self.finder.config.identity.public_key().node_id()
    }

    pub fn describe(&self, node: Arc<NodeInfo>) {
        self.outbox.describe(node);
    }

    /// Queues a report, replacing any unsent one on the same allocation.
    pub fn report(&self, report: AllocReport) {
        self.outbox.report(report);
    }

    /// Resolves once all that was reported is durable on the servers.
    pub async fn flushed(&self) {
        self.outbox.flushed().await;
    }

    /// The latest acknowledgement. The leader acknowledges every batch of reports.
    pub fn acknowledgements(&self) -> watch::Receiver<Option<Acknowledgement>> {
        self.acknowledged.subscribe()
    }

    /// Sets whether heartbeats are acknowledged too. That costs the leader more, so it is off by default.
    pub fn want_acknowledgements(&self, wanted: bool) {
        self.outbox.want_acknowledgements(wanted);
    }

    /// Asks for an acknowledgement without waiting for the next heartbeat.
    pub fn ask_for_acknowledgement(&self) {
        self.outbox.ask_for_acknowledgement();
    }

    /// Whether there is a session with the leader.
    pub fn is_connected(&self) -> bool {
        self.finder.connected.load(std::sync::atomic::Ordering::Relaxed)
    }

    pub fn membership(&self) -> watch::Receiver<Option<Membership>> {
        self.finder.membership.subscribe()
    }

    /// A connection on which the leader, or with `stale` any server, answers HTTP.
    pub async fn relay_http(&self, stale: bool) -> Result<Stream, Unreachable> {
        let (_, (), link) = self.finder.ask::<(), (), ()>(&self.finder.dialer()?, &Request::Http { stale }).await?;
        Ok(link.into_stream())
    }

    /// A service's healthy instances, as any server knows them.
    pub async fn discover(&self, namespace: &str, name: &str) -> Result<Vec<Endpoint>, Unreachable> {
        let request = Request::Discover { namespace: namespace.into(), name: name.into() };
        Ok(self.finder.ask::<_, (), ()>(&self.finder.dialer()?, &request).await?.1)
    }

    /// A connection on which the leader sends the value of `input`, and then each change. `None` is a heartbeat.
    pub async fn watch(&self, input: Input) -> Result<crate::Link<(), Option<InputAnswer>>, Unreachable> {
        let (_, (), link) = self.finder.ask(&self.finder.dialer()?, &Request::Watch(input)).await?;
        Ok(link)
    }

    /// A signed identity for a task of one of this node's allocations.
    pub async fn sign(&self, alloc: AllocId, task: &str, identity: &str) -> Result<String, Unreachable> {
        let request = Request::Sign { alloc, task: task.into(), identity: identity.into() };
        Ok(self.finder.ask::<_, (), ()>(&self.finder.dialer()?, &request).await?.1)
    }

    /// Drains this node if there is a `spec`, and after a short wait returns whether the drain has ended.
    pub async fn drain(&self, spec: Option<drover_model::node::drain::DrainSpec>) -> Result<bool, Unreachable> {
        Ok(self.finder.ask::<_, (), ()>(&self.finder.dialer()?, &Request::Drain(spec)).await?.1)
    }

    /// A connection on which to watch variables.
    pub async fn watch_variables(&self) -> Result<crate::Link<WatchRequest, WatchUpdate>, Unreachable> {
        let (_, (), link) = self.finder.ask(&self.finder.dialer()?, &Request::Variables).await?;
        Ok(link)
    }

    /// A connection that streams the sticky disk of `previous` from its node, for `alloc`.
    pub async fn fetch_disk(&self, alloc: AllocId, previous: AllocId) -> Result<CallSender, Unreachable> {
        let (_, (), link) = self.finder.ask(&self.finder.dialer()?, &Request::MigrateDisk { alloc, previous }).await?;
        Ok(link)
    }

    /// A certificate for this agent's HTTPS key, for the address that the servers see it at.
    pub async fn certify_https(&self, key: PublicKey) -> Result<Issued, Unreachable> {
        let (_, issued, _) = self.finder.ask::<_, (), ()>(&self.finder.dialer()?, &Request::Https { key }).await?;
        Ok(issued)
    }

    async fn call_back(&self, leader: &str, ticket: u64) -> Result<CallResponder, HandshakeError> {
        let dialer = self.finder.dialer().map_err(|_| crate::handshake::Refusal::NotEnrolled)?;
        let ((), link) = dialer.dial(leader, &Request::Callback { ticket }).await?;
        Ok(link)
    }
}
