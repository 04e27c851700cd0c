//! Connections from other agents: who may ask for what.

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

use crate::office::session::{self, Claim};
use crate::office::{Office, enrolment};
use crate::raft::peers;
use crate::{Relayed, Server};

/// The most connections that have not yet said who they are. More wait in the kernel's queue.
const GREETINGS_MAX: usize = 1024;
/// One address gets only a part of those, and is hung up on beyond it.
const GREETINGS_PER_ADDRESS: usize = 128;
/// The pause after a failure to accept, which is mostly a lack of file descriptors.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub(crate) async fn run(server: &Server, mut listener: Box<dyn Listener>) -> Infallible {
    let greetings = Arc::new(Semaphore::new(GREETINGS_MAX));
    let mut shares: BTreeMap<IpAddr, Arc<Semaphore>> = BTreeMap::new();
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        let turn = greetings.clone().acquire_owned().await.ok();
        match listener.accept().await {
            Ok((stream, from)) => {
                shares.retain(|_, share| share.available_permits() < GREETINGS_PER_ADDRESS);
                let share = shares.entry(from.ip()).or_insert_with(|| Semaphore::new(GREETINGS_PER_ADDRESS).into());
                let Some(turn) = turn.zip(share.clone().try_acquire_owned().ok()) else { continue };
                let server = server.clone();
                connections.spawn(async move {
                    if let Err(error) = admit(&server, stream, from, turn).await {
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

async fn admit(
    server: &Server,
    stream: Stream,
    from: SocketAddr,
    turn: (OwnedSemaphorePermit, OwnedSemaphorePermit),
) -> Result<(), HandshakeError> {
    let (caller, request) = Caller::greet(stream, &server.dialer.identity, &server.config.key, server.epoch()).await?;
    drop(turn);
    let office = match authorise(server, &caller, &request) {
        Ok(office) => office,
        Err(refusal) => return Ok(caller.refuse(refusal).await?),
    };
    match (request, office) {
        (Request::Peer, _) => peers::serve(server, caller.accept(()).await?).await?,
        (Request::Https { key }, _) => {
            answer(caller, server.certify_https(&key, &https_names(from)).map_err(Into::into)).await?;
        }
        (Request::Discover { namespace, name }, _) => {
            let found = server.machine.state().discover(&namespace, &name);
            answer(caller, Ok(found)).await?;
        }
        (Request::Http { stale: true }, _) | (Request::Http { .. }, Some(_)) => {
            let from_server = caller.is_server;
            let stream = caller.accept::<_, (), ()>(()).await?.into_stream();
            let _ = server.relayed.send(Relayed { stream, from_server }).await;
        }
        (Request::Enrol(application), Some(office)) => {
            let issued = enrolment::enrol(server, &office, &caller, &application).await;
            answer(caller, issued).await?;
        }
        (Request::Session { run, name, pool, node_count: seats }, Some(office)) => {
            session::serve(server, &office, caller, Claim { run, name, pool, seats, from }).await?;
        }
        (Request::Callback { ticket }, Some(office)) => match office.redeem(ticket, caller.key.node_id()) {
            Some(waiting) => drop(waiting.send(caller.accept(()).await?)),
            None => caller.refuse(Refusal::Unable("nobody waits for that call".into())).await?,
        },
        (Request::Inherit { heir, forebear }, Some(_)) => crate::inherit::relay(server, caller, heir, forebear).await?,
        (Request::Watch(input), Some(_)) => crate::watches::serve(server, caller, input).await?,
        (Request::Sign { alloc, task, identity }, Some(_)) => {
            let token = crate::workloads::sign(server, caller.key.node_id(), alloc, &task, &identity).await;
            answer(caller, token).await?;
        }
        (Request::Variables, Some(_)) => crate::variable_watches::serve(server, caller).await?,
        (Request::Drain(spec), Some(_)) => {
            let is_over = crate::self_drain::follow(server, caller.key.node_id(), spec).await;
            answer(caller, is_over).await?;
        }
        (_, None) => caller.refuse(not_leader(server)).await?,
    }
    Ok(())
}

/// Returns the office, if this server holds it.
fn authorise(server: &Server, caller: &Caller, request: &Request) -> Result<Option<Arc<Office>>, Refusal> {
    let office = server.office.borrow().clone();
    let state = server.machine.state();
    let enrolled = || {
        let trusted = state.cluster().and_then(|cluster| fingerprint(&cluster.certificate));
        if !trusted.is_some_and(|trusted| caller.is_certified(trusted, server.now())) {
            return Err(Refusal::NoCertificate);
        }
        state.enrolment(caller.key.node_id()).ok_or(Refusal::NotEnrolled)
    };
    let verdict = match request {
        Request::Peer if caller.is_server => Ok(()),
        Request::Peer => return Err(Refusal::WrongClusterKey),
        Request::Enrol(_) => Ok(()),
        Request::Http { .. } if caller.is_server => Ok(()),
        Request::Http { .. }
        | Request::Https { .. }
        | Request::Callback { .. }
        | Request::Inherit { .. }
        | Request::Watch(_)
        | Request::Sign { .. }
        | Request::Variables
        | Request::Drain(_)
        | Request::Discover { .. } => enrolled().map(drop),
        Request::Session { name, pool, node_count: seats, .. } => {
            enrolled().and_then(|known| enrolment::check(known, name, pool, *seats))
        }
    };
    match verdict {
        Ok(()) => Ok(office),
        // A follower may simply not have heard of the node yet.
        Err(_) if office.is_none() => Err(not_leader(server)),
        Err(refusal) => Err(refusal),
    }
}

fn not_leader(server: &Server) -> Refusal {
    Refusal::NotLeader { leader: server.raft_leader().map(|(_, leader)| leader.address) }
}

/// A node is certified for the address that it calls from and for no name of its choosing, or it could pose to users
/// as a server and be sent their tokens.
fn https_names(from: SocketAddr) -> Vec<String> {
    let names = [&from.ip().to_canonical().to_string(), "localhost", "127.0.0.1", "::1"];
    BTreeSet::from(names).into_iter().map(str::to_owned).collect()
}

async fn answer(caller: Caller, verdict: Result<impl Serialize, Refusal>) -> Result<(), LinkError> {
    match verdict {
        Ok(answer) => caller.accept::<_, (), ()>(answer).await.map(drop),
        Err(refusal) => caller.refuse(refusal).await,
    }
}
