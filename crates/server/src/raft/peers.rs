//! Requests between servers, each answered in turn on a connection that proved the cluster key.

use std::time::Duration;

use bytes::Bytes;
use drover_model::{ClusterId, ServerId};
use drover_protocol::handshake::{Dialer, HandshakeError, Request};
use drover_protocol::{Link, LinkError};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, TransferLeaderRequest, TransferLeaderResponse,
    VoteRequest, VoteResponse,
};
use openraft::{RaftNetworkFactory, RaftNetworkV2};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::timeout;

use super::joining::Standing;
use super::roster::Roster;
use super::steward::Admission;
use super::{LogId, Member, Snapshot, SnapshotMeta, Types, Vote};
use crate::Server;
use crate::store::StateMachine;

/// For requests that carry no data. A dead connection must be found before it costs an election.
const PROMPT: Duration = Duration::from_secs(1);
const PATIENT: Duration = Duration::from_secs(10);
const SNAPSHOT_PART_BYTES: usize = 1 << 20;
/// A server asks something of each connection that it still wants at least this often, or opens another.
const IDLE_MAX: Duration = Duration::from_secs(120);

#[derive(Serialize, Deserialize)]
pub(crate) enum Ask {
    /// Answered with [`Standing`]. It tells who asks, so that a server named by only one side is found by both.
    Standing { from: String },
    /// Asks the leader to make this server a member. Answered with [`Admission`].
    Join { lineage: ClusterId, id: ServerId, member: Member },
    /// `to` guards against a wiped server, or another cluster's, at a member's address.
    Raft { lineage: Option<ClusterId>, from: String, to: ServerId, message: Box<Message> },
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Message {
    /// Answered with [`Appended`], and whether the disk is full.
    Append(AppendEntriesRequest<Types>),
    PreVote(VoteRequest<Types>),
    Vote(VoteRequest<Types>),
    SnapshotPart(Bytes),
    Snapshot {
        vote: Vote,
        meta: SnapshotMeta,
    },
    TakeOver(TransferLeaderRequest<Types>),
}

/// [`AppendResult`], which has no serde form of its own.
#[derive(Serialize, Deserialize)]
enum Appended {
    UpTo(Option<LogId>),
    Conflict(LogId),
    HigherVote(Vote),
}

impl From<AppendResult<Types>> for Appended {
    fn from(result: AppendResult<Types>) -> Self {
        match result {
            Ok(last) => Self::UpTo(last),
            Err(AppendError::Conflict { log_id, .. }) => Self::Conflict(log_id),
            Err(AppendError::HigherVote(vote)) => Self::HigherVote(vote),
        }
    }
}

impl From<Appended> for AppendResult<Types> {
    fn from(appended: Appended) -> Self {
        match appended {
            Appended::UpTo(last) => Ok(last),
            Appended::Conflict(log_id) => Err(AppendError::Conflict { log_id, hint: None }),
            Appended::HigherVote(vote) => Err(AppendError::HigherVote(vote)),
        }
    }
}

/// The encoded answer, of the type that goes with the request.
type Answer = Result<Bytes, String>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum PeerError {
    #[error(transparent)]
    Handshake(#[from] HandshakeError),
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error("it did not answer in time")]
    Timeout,
    #[error("{0}")]
    Refused(String),
}

/// Another server, connected to when needed.
pub(crate) struct Peer {
    dialer: Dialer,
    address: String,
    link: Option<Link<Ask, Answer>>,
}

impl Peer {
    pub(crate) fn new(dialer: &Dialer, address: &str) -> Self {
        Self { dialer: dialer.clone(), address: address.to_owned(), link: None }
    }

    pub(crate) async fn standing(&mut self, from: &str) -> Result<Standing, PeerError> {
        self.ask(&Ask::Standing { from: from.to_owned() }, PROMPT).await
    }

    pub(crate) async fn join(
        &mut self,
        lineage: ClusterId,
        id: ServerId,
        member: Member,
    ) -> Result<Admission, PeerError> {
        self.ask(&Ask::Join { lineage, id, member }, PROMPT * 3).await
    }

    async fn ask<T: DeserializeOwned>(&mut self, ask: &Ask, patience: Duration) -> Result<T, PeerError> {
        // The link is put back only after a whole exchange, so an answer is never taken for that of a later request.
        let exchange = async {
            let mut link = match self.link.take() {
                Some(link) => link,
                None => self.dialer.dial::<(), _, _>(&self.address, &Request::Peer).await?.1,
            };
            link.send(ask).await?;
            let answer = link.recv().await?.map_err(PeerError::Refused)?;
            self.link = Some(link);
            Ok(drover_protocol::decode(&answer).map_err(LinkError::Io)?)
        };
        timeout(patience, exchange).await.map_err(|_| PeerError::Timeout)?
    }
}

/// Answers a peer until it hangs up.
pub(crate) async fn serve(server: &Server, mut link: Link<Answer, Ask>) -> Result<(), LinkError> {
    let (mut snapshot, mut has_led) = (Vec::new(), false);
    let answering = async {
        while let Ok(ask) = timeout(IDLE_MAX, link.recv()).await {
            has_led |= matches!(&ask, Ok(Ask::Raft { message, .. }) if matches!(**message, Message::Append(_)));
            link.send(&answer(server, ask?, &mut snapshot).await).await?;
        }
        Ok(())
    };
    let ended = answering.await;
    if has_led && ended.is_err() {
        server.leader_hung_up.notify_one();
    }
    ended
}

async fn answer(server: &Server, ask: Ask, snapshot: &mut Vec<u8>) -> Answer {
    fn reply<T: Serialize>(result: Result<T, impl ToString>) -> Answer {
        let value = result.map_err(|error| error.to_string())?;
        drover_protocol::encode(&value).map(Bytes::from).map_err(|error| error.to_string())
    }
    let (raft, ours) = (&server.raft, *server.lineage.borrow());
    let message = match ask {
        Ask::Standing { from } => return reply(Ok::<_, String>(super::joining::meet(server, from))),
        Ask::Join { lineage, id, member } if Some(lineage) == ours => {
            return reply(super::steward::apply(server, id, member).await);
        }
        Ask::Raft { lineage, to, message, .. } if lineage == ours && to == server.id => *message,
        Ask::Raft { to, from, .. } if to != server.id => {
            // A wiped server hears in this way of the cluster that it was in.
            super::joining::meet(server, from);
            return Err(format!("server {} is no longer here", to.short()));
        }
        Ask::Join { .. } | Ask::Raft { .. } => return Err("it belongs to another cluster".into()),
    };
    match message {
        Message::Append(request) => {
            reply(raft.append_entries(request).await.map(|result| (Appended::from(result), server.log.disk_is_full())))
        }
        Message::PreVote(request) => reply(raft.pre_vote(request).await),
        Message::Vote(request) => reply(raft.vote(request).await),
        Message::SnapshotPart(bytes) => {
            snapshot.extend(bytes);
            reply(Ok::<_, String>(()))
        }
        Message::Snapshot { vote, meta } => {
            StateMachine::verify(snapshot).map_err(|cause| format!("the snapshot {cause}"))?;
            reply(raft.install_full_snapshot(vote, Snapshot { meta, snapshot: std::mem::take(snapshot).into() }).await)
        }
        Message::TakeOver(request) => reply(raft.handle_transfer_leader(request).await),
    }
}

/// Makes `openraft` its connections.
#[derive(Clone)]
pub(crate) struct Peers {
    pub(crate) dialer: Dialer,
    pub(crate) lineage: watch::Receiver<Option<ClusterId>>,
    /// This server's own address.
    pub(crate) from: String,
    pub(crate) roster: Roster,
}

impl RaftNetworkFactory<Types> for Peers {
    type Network = RaftPeer;

    async fn new_client(&mut self, id: ServerId, member: &Member) -> RaftPeer {
        RaftPeer { peer: Peer::new(&self.dialer, &member.address), id, member: member.clone(), peers: self.clone() }
    }
}

pub(crate) struct RaftPeer {
    peer: Peer,
    id: ServerId,
    member: Member,
    peers: Peers,
}

impl RaftPeer {
    async fn send<T: DeserializeOwned>(
        &mut self,
        message: Message,
        patience: Duration,
    ) -> Result<T, Unreachable<Types>> {
        let Peers { lineage, from, roster, .. } = &self.peers;
        let ask = Ask::Raft { lineage: *lineage.borrow(), from: from.clone(), to: self.id, message: Box::new(message) };
        self.peer.address = roster.address(self.id, &self.member.address);
        let answer = self.peer.ask(&ask, patience).await;
        let answered_before = roster.note_answer(self.id, answer.is_ok());
        match (&answer, answered_before) {
            (Ok(_), Some(false)) => tracing::info!("server {} answers again", self.member.name),
            (Err(error), None | Some(true)) => {
                tracing::warn!("cannot reach server {} at {}: {error}", self.member.name, self.peer.address);
            }
            _ => {}
        }
        answer.map_err(|error| Unreachable::new(&error))
    }
}

type Sent<T> = Result<T, RPCError<Types>>;

impl RaftNetworkV2<Types> for RaftPeer {
    type SnapshotData = Bytes;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Sent<AppendResult<Types>> {
        let patience = if request.entries.is_empty() { PROMPT } else { PATIENT };
        let (appended, disk_full): (Appended, bool) = self.send(Message::Append(request), patience).await?;
        self.peers.roster.note_disk(self.id, disk_full);
        Ok(appended.into())
    }

    async fn pre_vote(&mut self, request: VoteRequest<Types>, _: RPCOption) -> Sent<VoteResponse<Types>> {
        Ok(self.send(Message::PreVote(request), PROMPT).await?)
    }

    async fn vote(&mut self, request: VoteRequest<Types>, _: RPCOption) -> Sent<VoteResponse<Types>> {
        Ok(self.send(Message::Vote(request), PROMPT).await?)
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Sent<TransferLeaderResponse<Types>> {
        Ok(self.send(Message::TakeOver(request), PROMPT).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        Snapshot { meta, snapshot }: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        option: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        // The receiver gathers the parts for each connection, so an abandoned attempt must not leave it any.
        self.peer.link = None;
        let transfer = async {
            for part in snapshot.chunks(SNAPSHOT_PART_BYTES) {
                self.send::<()>(Message::SnapshotPart(snapshot.slice_ref(part)), PATIENT).await?;
            }
            let installing = PATIENT * (1 + (snapshot.len() / (10 * SNAPSHOT_PART_BYTES)) as u32);
            Ok(self.send(Message::Snapshot { vote, meta }, installing.min(option.hard_ttl())).await?)
        };
        tokio::select! {
            biased;
            closed = cancel => Err(closed.into()),
            sent = transfer => sent,
        }
    }
}
