//! The leader's side of a node's session: it stores what the node says, and pushes the node its own work.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use drover_model::alloc::Alloc;
use drover_model::node::NodeInfo;
use drover_model::progress::AllocReport;
use drover_model::volume::{Backing, Sharing};
use drover_model::{AllocId, Format, NodeId};
use drover_protocol::handshake::Caller;
use drover_protocol::session::{Assignment, BATCH_MAX, NodeMessage, ServerMessage, SessionTerms, Version};
use drover_protocol::{LinkError, Receiver, Sender, nth_node_id};
use drover_state::{Command, State};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::Office;
use super::presence::{Line, Outgoing};
use crate::{Server, ServerError, lock};

const HEARTBEATS_PER_TTL: u32 = 3;
/// What a node says goes into the log. An honest one stays far below this.
const MESSAGE_BYTES_MAX: usize = 4 << 20;
/// Jobs can be large, so a message carries only this many.
const VERSIONS_PER_MESSAGE: usize = 8;

/// What a node says of itself when it asks for a session, already checked against its enrolment.
pub(crate) struct Claim {
    pub(crate) run: u64,
    pub(crate) name: String,
    pub(crate) pool: String,
    pub(crate) seats: u32,
    pub(crate) from: SocketAddr,
}

#[derive(Debug, thiserror::Error)]
enum Ended {
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error(transparent)]
    Server(#[from] ServerError),
    #[error("the cluster's format has been raised, so it must describe itself again")]
    FormatRaised,
    #[error("it went silent")]
    Silent,
    #[error("it described node {0}, which is not its own or not as it joined")]
    Impostor(NodeId),
}

pub(crate) async fn serve(server: &Server, office: &Office, caller: Caller, claim: Claim) -> Result<(), LinkError> {
    let first = caller.key.node_id();
    let line = Arc::new(Line {
        first,
        seats: (0..claim.seats).map(|seat| nth_node_id(first, seat)).collect(),
        run: claim.run,
        name: claim.name,
        from: claim.from,
        outgoing: Mutex::default(),
        wake: Notify::new(),
        ended: office.closed.child_token(),
    });
    let connected = lock(&office.presence).connect(&line);
    if let Err(refusal) = connected {
        return caller.refuse(refusal).await;
    }
    let session = Session {
        server,
        office,
        line,
        pool: claim.pool,
        heard: Mutex::new(Instant::now()),
        synced: false.into(),
        described_in: Mutex::default(),
        reads_format_3: AtomicBool::new(false),
    };
    let terms = SessionTerms { silence_max: server.config.heartbeats.ttl, epoch: server.epoch() };
    let (sender, receiver) = caller.accept(terms).await?.split();
    let Err(ended) = tokio::select! {
        biased;
        () = session.line.ended.cancelled() => return Ok(()),
        () = office.authority_rotated.notified() => return Ok(()),
        ended = session.speak(sender) => ended,
        ended = session.listen(receiver) => ended,
    };
    tracing::info!("the session of node {:?} has ended: {ended}", session.line.name);
    Ok(())
}

struct Session<'a> {
    server: &'a Server,
    office: &'a Office,
    line: Arc<Line>,
    pool: String,
    heard: Mutex<Instant>,
    /// Whether the node has asked for its work, and all of it is in the line's queue.
    synced: AtomicBool,
    /// The format to which the node's description was cut down, if it was.
    described_in: Mutex<Option<Format>>,
    reads_format_3: AtomicBool,
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        lock(&self.office.presence).disconnect(&self.line, lock(&self.heard).elapsed());
    }
}

impl Session<'_> {
    async fn listen(&self, mut receiver: Receiver<NodeMessage>) -> Result<Infallible, Ended> {
        loop {
            let message = timeout(self.server.config.heartbeats.ttl, receiver.recv_within(MESSAGE_BYTES_MAX))
                .await
                .map_err(|_| Ended::Silent)??;
            *lock(&self.heard) = Instant::now();
            match message {
                NodeMessage::Describe(nodes) => self.describe(nodes).await?,
                NodeMessage::Sync => self.sync(),
                NodeMessage::Reports(reports) => self.store(reports).await?,
                NodeMessage::Heartbeat => {}
            }
        }
    }

    async fn describe(&self, mut nodes: Vec<Arc<NodeInfo>>) -> Result<(), Ended> {
        let line = &self.line;
        let is_own = |node: &NodeInfo| {
            line.seats.contains(&node.id) && node.pool == self.pool && (line.seats.len() > 1 || node.name == line.name)
        };
        if let Some(node) = nodes.iter().find(|node| !is_own(node)) {
            return Err(Ended::Impostor(node.id));
        }
        self.reads_format_3.store(nodes.iter().all(|node| node.format() >= Format::Three), Ordering::Relaxed);
        let first = line.first;
        let format = self.server.machine.state().format();
        for info in &mut nodes {
            if let Some(downgraded) = info.downgraded(format) {
                *info = Arc::new(downgraded);
                *lock(&self.described_in) = Some(format);
            }
        }
        let news = move |state: &State, _| {
            nodes.retain(|info| {
                !state.node_is_up(info.id) || state.node(info.id).is_some_and(|node| node.info != *info)
            });
            (!nodes.is_empty() && state.enrolment(first).is_some()).then_some(Command::NodesUp(nodes))
        };
        self.office.decide(news).await?;
        Ok(())
    }

    fn sync(&self) {
        let state = self.server.machine.state();
        let work = self.line.seats.iter().flat_map(|&node| state.allocs_on_node(node)).map(|alloc| alloc.id);
        self.line.post(|outgoing| outgoing.changed.extend(work));
        self.synced.store(true, Ordering::Relaxed);
    }

    async fn store(&self, mut reports: Vec<AllocReport>) -> Result<(), Ended> {
        let line = self.line.clone();
        let news = move |state: &State, _| {
            let is_news = |report: &AllocReport| {
                let own = state.alloc(report.alloc).filter(|alloc| line.seats.contains(&alloc.node));
                own.is_some_and(|alloc| alloc.progress != report.progress || alloc.unconfirmed)
            };
            reports.retain(is_news);
            (!reports.is_empty()).then_some(Command::Reports(reports))
        };
        self.office.decide(news).await?;
        self.line.post(|outgoing| outgoing.messages.push(ServerMessage::Stored));
        Ok(())
    }

    async fn speak(&self, mut sender: Sender<ServerMessage>) -> Result<Infallible, Ended> {
        let (mut told_synced, mut told_servers) = (false, Vec::new());
        loop {
            let servers: Vec<_> = self.server.membership().nodes().map(|(_, member)| member.address.clone()).collect();
            if servers != told_servers {
                told_servers = servers.clone();
                sender.send(&ServerMessage::Servers(servers)).await?;
            }
            let synced = self.synced.load(Ordering::Relaxed);
            let Outgoing { changed, messages } = std::mem::take(&mut *lock(&self.line.outgoing));
            let state = self.server.machine.state();
            if lock(&self.described_in).is_some_and(|format| format < state.format()) {
                return Err(Ended::FormatRaised);
            }
            let mut changed = changed.into_iter();
            while changed.len() > 0 {
                sender.send(&assign(&state, &self.server.config.workloads, &mut changed)).await?;
            }
            let restored = state.restored();
            drop(state);
            if synced && !std::mem::replace(&mut told_synced, true) {
                if restored > drover_model::Index(0) && self.reads_format_3.load(Ordering::Relaxed) {
                    sender.send(&ServerMessage::Restored(restored)).await?;
                }
                sender.send(&ServerMessage::Synced).await?;
            }
            for message in messages {
                sender.send(&message).await?;
            }
            if timeout(self.server.config.heartbeats.ttl / HEARTBEATS_PER_TTL, self.line.wake.notified()).await.is_err()
            {
                sender.send(&ServerMessage::Heartbeat).await?;
            }
        }
    }
}

/// One message's worth of `changed`, as they stand in `state`.
fn assign(state: &State, workloads: &crate::Workloads, changed: &mut impl Iterator<Item = AllocId>) -> ServerMessage {
    let (mut versions, mut allocs, mut forgotten) = (BTreeMap::new(), Vec::new(), Vec::new());
    for id in changed.take(BATCH_MAX) {
        let Some(alloc) = state.alloc(id) else {
            forgotten.push(id);
            continue;
        };
        let Some(version) = state.version(alloc.revision).filter(|_| !alloc.awaits_previous) else { continue };
        let revision = alloc.revision;
        let format = state.node(alloc.node).map_or(Format::One, |node| node.info.format());
        versions.entry(revision).or_insert_with(|| Version {
            revision,
            number: version.number,
            job: version.job.as_read_by(format),
            origin: version.origin.clone(),
        });
        allocs.push(Assignment {
            id,
            node: alloc.node,
            version: revision,
            group: alloc.group.clone(),
            index: alloc.index,
            resources: alloc.resources.clone(),
            previous_allocs: state.disk_sources(alloc),
            network_volumes: network_volumes(state, alloc),
            parking: alloc.parking,
            restart_turn: alloc.restart_turn,
            canary: alloc.is_canary(),
            stop: alloc.stop.map(|cause| cause.as_read_by(format)),
            skips_delays: alloc.skips_delays,
            ended: alloc.has_ended(),
            unconfirmed: alloc.unconfirmed,
            memory_oversubscription: state.scheduler_config().memory_oversubscription,
            consul_identities: workloads.consul.clone().filter(|_| format >= Format::Three),
        });
        if versions.len() == VERSIONS_PER_MESSAGE {
            break;
        }
    }
    ServerMessage::Assign { versions: versions.into_values().collect(), allocs, forgotten }
}

fn network_volumes(state: &State, alloc: &Alloc) -> BTreeMap<String, String> {
    let given = alloc.volumes.iter().filter_map(|it| state.volume(it.volume));
    let places = given.filter_map(|volume| match &volume.backing {
        Backing::Shared(Sharing::Network(place)) => Some((volume.name.clone(), place.clone())),
        Backing::Shared(Sharing::Declared) | Backing::Local { .. } => None,
    });
    places.collect()
}
