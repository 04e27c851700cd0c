//! Accepts connections from other agents, authorises each request, and dispatches it.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use drover_protocol::LinkError;
use drover_protocol::authority::fingerprint;
use drover_protocol::handshake::{Caller, HandshakeError, Refusal, Request};
use drover_protocol::net::{Listener, Stream};
use serde::Serialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;

use super::{disk_migration, self_drain, variable_watches, watches, workloads};
use crate::leader::session::{self, SessionRequest};
use crate::leader::{LeaderState, enrolment};
use crate::raft::peers;
use crate::{Relayed, Server};

/// The most connections that may be in their handshake at once. More wait in the kernel's queue.
const HANDSHAKES_MAX: usize = 1024;
/// One address may have only this many of them. Its further connections are closed.
const HANDSHAKES_PER_ADDRESS: usize = 128;
/// The pause after `accept` fails, which is usually for lack of file descriptors.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub(crate) async fn run(server: &Server, mut listener: Box<dyn Listener>) -> Infallible {
    let handshakes = Arc::new(Semaphore::new(HANDSHAKES_MAX));
    let mut per_address: BTreeMap<IpAddr, Arc<Semaphore>> = BTreeMap::new();
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        let permit = handshakes.clone().acquire_owned().await.ok();
        match listener.accept().await {
            Ok((stream, from)) => {
                per_address.retain(|_, address_permits| address_permits.available_permits() < HANDSHAKES_PER_ADDRESS);
                let address_permits =
                    per_address.entry(from.ip()).or_insert_with(|| Semaphore::new(HANDSHAKES_PER_ADDRESS).into());
                let Some(permit) = permit.zip(address_permits.clone().try_acquire_owned().ok()) else { continue };
                let server = server.clone();
                connections.spawn(async move {
                    if let Err(error) = serve_connection(&server, stream, from, permit).await {
                        tracing::debug!("connection from {from}: {error}");
                    }
                });
            }
            Err(error) => {
                tracing::warn!("cannot accept a connection from an agent: {error}");
                tokio::time::sleep(ACCEPT_RETRY).await;
            }
        }
    }
}

async fn serve_connection(
    server: &Server,
    stream: Stream,
    from: SocketAddr,
    permit: (OwnedSemaphorePermit, OwnedSemaphorePermit),
) -> Result<(), HandshakeError> {
    let (caller, request) =
        Caller::handshake(stream, &server.dialer.identity, &server.config.key, server.epoch()).await?;
    drop(permit);
    let leader_state = match authorise(server, &caller, &request) {
        Ok(leader_state) => leader_state,
        Err(refusal) => return Ok(caller.refuse(refusal).await?),
    };
    match (request, leader_state) {
        (Request::Peer, _) => peers::serve(server, caller.accept(()).await?).await?,
        (Request::Https { key }, _) => {
            answer(caller, server.certify_https(&key, &https_names(from)).map_err(Into::into)).await?;
        }
        (Request::Discover { namespace, name }, _) => {
            let found = server.fsm.state().discover(&namespace, &name);
            answer(caller, Ok(found)).await?;
        }
        (Request::Http { stale: true }, _) | (Request::Http { .. }, Some(_)) => {
            let from_server = caller.is_server;
            let stream = caller.accept::<_, (), ()>(()).await?.into_stream();
            let _ = server.relayed.send(Relayed { stream, from_server }).await;
        }
        (Request::Enrol(join_request), Some(leader_state)) => {
            let issued = enrolment::enrol(server, &leader_state, &caller, &join_request).await;
            answer(caller, issued).await?;
        }
        (Request::Session { run, name, pool, node_count }, Some(leader_state)) => {
            session::serve(server, &leader_state, caller, SessionRequest { run, name, pool, node_count, from }).await?;
        }
        (Request::Callback { ticket }, Some(leader_state)) => {
            match leader_state.take_pending_call(ticket, caller.key.node_id()) {
                Some(waiting) => drop(waiting.send(caller.accept(()).await?)),
                None => caller.refuse(Refusal::Unable("nobody waits for that call".into())).await?,
            }
        }
        (Request::MigrateDisk { alloc, previous }, Some(_)) => {
            disk_migration::relay(server, caller, alloc, previous).await?
        }
        (Request::Watch(input), Some(_)) => watches::serve(server, caller, input).await?,
        (Request::Sign { alloc, task, identity }, Some(_)) => {
            let token = workloads::sign(server, caller.key.node_id(), alloc, &task, &identity).await;
            answer(caller, token).await?;
        }
        (Request::Variables, Some(_)) => variable_watches::serve(server, caller).await?,
        (Request::Drain(spec), Some(_)) => {
            let is_over = self_drain::follow(server, caller.key.node_id(), spec).await;
            answer(caller, is_over).await?;
        }
        (_, None) => caller.refuse(not_leader(server)).await?,
    }
    Ok(())
}

/// Checks that `caller` may make `request`. Returns the leader's state if this server is the leader.
fn authorise(server: &Server, caller: &Caller, request: &Request) -> Result<Option<Arc<LeaderState>>, Refusal> {
    let leader_state = server.leader_state.borrow().clone();
    let state = server.fsm.state();
    let enrolled = || {
        let trusted = state.cluster().and_then(|cluster| fingerprint(&cluster.certificate));
        if !trusted.is_some_and(|trusted| caller.is_certified(trusted, server.now())) {
            return Err(Refusal::NoCertificate);
        }
        state.enrolment(caller.key.node_id()).ok_or(Refusal::NotEnrolled)
    };
    let result = match request {
        Request::Peer if caller.is_server => Ok(()),
        Request::Peer => return Err(Refusal::WrongClusterKey),
        Request::Enrol(_) => Ok(()),
        Request::Http { .. } if caller.is_server => Ok(()),
        Request::Http { .. }
        | Request::Https { .. }
        | Request::Callback { .. }
        | Request::MigrateDisk { .. }
        | Request::Watch(_)
        | Request::Sign { .. }
        | Request::Variables
        | Request::Drain(_)
        | Request::Discover { .. } => enrolled().map(drop),
        Request::Session { name, pool, node_count, .. } => {
            enrolled().and_then(|known| enrolment::check(known, name, pool, *node_count))
        }
    };
    match result {
        Ok(()) => Ok(leader_state),
        // A follower may simply not have applied the node's enrolment yet.
        Err(_) if leader_state.is_none() => Err(not_leader(server)),
        Err(refusal) => Err(refusal),
    }
}

fn not_leader(server: &Server) -> Refusal {
    Refusal::NotLeader { leader: server.raft_leader().map(|(_, leader)| leader.address) }
}

/// The names in a node's HTTPS certificate. The node cannot choose them, or it could pose as a server and be sent
/// users' tokens.
fn https_names(from: SocketAddr) -> Vec<String> {
    let names = [&from.ip().to_canonical().to_string(), "localhost", "127.0.0.1", "::1"];
    BTreeSet::from(names).into_iter().map(str::to_owned).collect()
}

async fn answer(caller: Caller, result: Result<impl Serialize, Refusal>) -> Result<(), LinkError> {
    match result {
        Ok(answer) => caller.accept::<_, (), ()>(answer).await.map(drop),
        Err(refusal) => caller.refuse(refusal).await,
    }
}
