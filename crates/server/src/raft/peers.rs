//! RPCs between servers, one at a time on each connection, which has proved the cluster key.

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

use super::autopilot::JoinResponse;
use super::joining::ServerStatus;
use super::peer_status::PeerStatuses;
use super::{LogId, Member, Snapshot, SnapshotMeta, Types, Vote};
use crate::Server;
use crate::store::StateMachine;

/// The timeout of requests that carry no data. A dead connection must be detected before it causes an election.
const SHORT_TIMEOUT: Duration = Duration::from_secs(1);
const LONG_TIMEOUT: Duration = Duration::from_secs(10);
const SNAPSHOT_PART_BYTES: usize = 1 << 20;
/// A server closes a peer's connection that has been idle for this long. The peer reconnects when it needs to.
const IDLE_MAX: Duration = Duration::from_secs(120);

#[derive(Serialize, Deserialize)]
pub(crate) enum PeerRequest {
    /// Answered with [`ServerStatus`]. It names the caller, so that both servers learn of each other.
    #[serde(rename = "Standing")]
    ServerStatus { from: String },
    /// Asks the leader to make this server a member. Answered with [`JoinResponse`].
    Join {
        #[serde(rename = "lineage")]
        incarnation: ClusterId,
        id: ServerId,
        member: Member,
    },
    /// `incarnation` and `to` guard against a wiped server, or another cluster's, at a member's address.
    Raft {
        #[serde(rename = "lineage")]
        incarnation: Option<ClusterId>,
        from: String,
        to: ServerId,
        message: Box<RaftMessage>,
    },
}

#[derive(Serialize, Deserialize)]
pub(crate) enum RaftMessage {
    /// Answered with [`AppendResponse`], and whether the disk is full.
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
enum AppendResponse {
    UpTo(Option<LogId>),
    Conflict(LogId),
    HigherVote(Vote),
}

impl From<AppendResult<Types>> for AppendResponse {
    fn from(result: AppendResult<Types>) -> Self {
        match result {
            Ok(last) => Self::UpTo(last),
            Err(AppendError::Conflict { log_id, .. }) => Self::Conflict(log_id),
            Err(AppendError::HigherVote(vote)) => Self::HigherVote(vote),
        }
    }
}

impl From<AppendResponse> for AppendResult<Types> {
    fn from(appended: AppendResponse) -> Self {
        match appended {
            AppendResponse::UpTo(last) => Ok(last),
            AppendResponse::Conflict(log_id) => Err(AppendError::Conflict { log_id, hint: None }),
            AppendResponse::HigherVote(vote) => Err(AppendError::HigherVote(vote)),
        }
    }
}

/// The encoded answer, of the type that goes with the request.
type PeerResponse = Result<Bytes, String>;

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

/// A client for another server. It connects on first use, and again after a failure.
pub(crate) struct Peer {
    dialer: Dialer,
    address: String,
    link: Option<Link<PeerRequest, PeerResponse>>,
}

impl Peer {
    pub(crate) fn new(dialer: &Dialer, address: &str) -> Self {
        Self { dialer: dialer.clone(), address: address.to_owned(), link: None }
    }

    pub(crate) async fn status(&mut self, from: &str) -> Result<ServerStatus, PeerError> {
        self.call(&PeerRequest::ServerStatus { from: from.to_owned() }, SHORT_TIMEOUT).await
    }

    pub(crate) async fn join(
        &mut self,
        incarnation: ClusterId,
        id: ServerId,
        member: Member,
    ) -> Result<JoinResponse, PeerError> {
        self.call(&PeerRequest::Join { incarnation, id, member }, SHORT_TIMEOUT * 3).await
    }

    async fn call<T: DeserializeOwned>(
        &mut self,
        request: &PeerRequest,
        timeout_after: Duration,
    ) -> Result<T, PeerError> {
        // Keep the link only after a complete exchange, so that a late answer is never matched to the next request.
        let exchange = async {
            let mut link = match self.link.take() {
                Some(link) => link,
                None => self.dialer.dial::<(), _, _>(&self.address, &Request::Peer).await?.1,
            };
            link.send(request).await?;
            let answer = link.recv().await?.map_err(PeerError::Refused)?;
            self.link = Some(link);
            Ok(drover_protocol::decode(&answer).map_err(LinkError::Io)?)
        };
        timeout(timeout_after, exchange).await.map_err(|_| PeerError::Timeout)?
    }
}

/// Answers a peer until it hangs up.
pub(crate) async fn serve(server: &Server, mut link: Link<PeerResponse, PeerRequest>) -> Result<(), LinkError> {
    let mut snapshot = Vec::new();
    let mut was_leader = false;
    let answering = async {
        while let Ok(request) = timeout(IDLE_MAX, link.recv()).await {
            was_leader |= matches!(&request, Ok(PeerRequest::Raft { message, .. }) if matches!(**message, RaftMessage::Append(_)));
            link.send(&answer(server, request?, &mut snapshot).await).await?;
        }
        Ok(())
    };
    let ended = answering.await;
    if was_leader && ended.is_err() {
        server.leader_disconnected.notify_one();
    }
    ended
}

async fn answer(server: &Server, request: PeerRequest, snapshot: &mut Vec<u8>) -> PeerResponse {
    fn reply<T: Serialize>(result: Result<T, impl ToString>) -> PeerResponse {
        let value = result.map_err(|error| error.to_string())?;
        drover_protocol::encode(&value).map(Bytes::from).map_err(|error| error.to_string())
    }
    let raft = &server.raft;
    let ours = *server.incarnation.borrow();
    let message = match request {
        PeerRequest::ServerStatus { from } => return reply(Ok::<_, String>(super::joining::add_contact(server, from))),
        PeerRequest::Join { incarnation, id, member } if Some(incarnation) == ours => {
            return reply(super::autopilot::request_join(server, id, member).await);
        }
        PeerRequest::Raft { incarnation, to, message, .. } if incarnation == ours && to == server.id => *message,
        PeerRequest::Raft { to, from, .. } if to != server.id => {
            // This is how a wiped server learns of the cluster that it was in.
            super::joining::add_contact(server, from);
            return Err(format!("server {} is no longer here", to.short()));
        }
        PeerRequest::Join { .. } | PeerRequest::Raft { .. } => return Err("it belongs to another cluster".into()),
    };
    match message {
        RaftMessage::Append(request) => reply(
            raft.append_entries(request).await.map(|result| (AppendResponse::from(result), server.log.disk_is_full())),
        ),
        RaftMessage::PreVote(request) => reply(raft.pre_vote(request).await),
        RaftMessage::Vote(request) => reply(raft.vote(request).await),
        RaftMessage::SnapshotPart(bytes) => {
            snapshot.extend(bytes);
            reply(Ok::<_, String>(()))
        }
        RaftMessage::Snapshot { vote, meta } => {
            StateMachine::verify(snapshot).map_err(|cause| format!("the snapshot {cause}"))?;
            reply(raft.install_full_snapshot(vote, Snapshot { meta, snapshot: std::mem::take(snapshot).into() }).await)
        }
        RaftMessage::TakeOver(request) => reply(raft.handle_transfer_leader(request).await),
    }
}

/// The network factory that `openraft` gets its connections from.
#[derive(Clone)]
pub(crate) struct Peers {
    pub(crate) dialer: Dialer,
    pub(crate) incarnation: watch::Receiver<Option<ClusterId>>,
    /// This server's own address.
    pub(crate) from: String,
    pub(crate) peer_statuses: PeerStatuses,
    pub(crate) raft_multiplier: u32,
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
        message: RaftMessage,
        timeout_after: Duration,
    ) -> Result<T, Unreachable<Types>> {
        let Peers { incarnation, from, peer_statuses, raft_multiplier, .. } = &self.peers;
        let request = PeerRequest::Raft {
            incarnation: *incarnation.borrow(),
            from: from.clone(),
            to: self.id,
            message: Box::new(message),
        };
        self.peer.address = peer_statuses.address(self.id, &self.member.address);
        let answer = self.peer.call(&request, timeout_after * *raft_multiplier).await;
        let answered_before = peer_statuses.note_answer(self.id, answer.is_ok());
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

type RpcResult<T> = Result<T, RPCError<Types>>;

impl RaftNetworkV2<Types> for RaftPeer {
    type SnapshotData = Bytes;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> RpcResult<AppendResult<Types>> {
        let timeout_after = if request.entries.is_empty() { SHORT_TIMEOUT } else { LONG_TIMEOUT };
        let (appended, disk_full): (AppendResponse, bool) =
            self.send(RaftMessage::Append(request), timeout_after).await?;
        self.peers.peer_statuses.note_disk(self.id, disk_full);
        Ok(appended.into())
    }

    async fn pre_vote(&mut self, request: VoteRequest<Types>, _: RPCOption) -> RpcResult<VoteResponse<Types>> {
        Ok(self.send(RaftMessage::PreVote(request), SHORT_TIMEOUT).await?)
    }

    async fn vote(&mut self, request: VoteRequest<Types>, _: RPCOption) -> RpcResult<VoteResponse<Types>> {
        // The answer waits for the voter's disk.
        Ok(self.send(RaftMessage::Vote(request), LONG_TIMEOUT).await?)
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> RpcResult<TransferLeaderResponse<Types>> {
        Ok(self.send(RaftMessage::TakeOver(request), SHORT_TIMEOUT).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        Snapshot { meta, snapshot }: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        option: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        // The receiver buffers parts by connection, so use a new one: an abandoned attempt may have left parts there.
        self.peer.link = None;
        let transfer = async {
            for part in snapshot.chunks(SNAPSHOT_PART_BYTES) {
                self.send::<()>(RaftMessage::SnapshotPart(snapshot.slice_ref(part)), LONG_TIMEOUT).await?;
            }
            let installing = LONG_TIMEOUT * (1 + (snapshot.len() / (10 * SNAPSHOT_PART_BYTES)) as u32);
            Ok(self.send(RaftMessage::Snapshot { vote, meta }, installing.min(option.hard_ttl())).await?)
        };
        tokio::select! {
            biased;
            closed = cancel => Err(closed.into()),
            sent = transfer => sent,
        }
    }
}
