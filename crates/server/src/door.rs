//! Connections from other agents: who may ask for what.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use drover_protocol::authority::{Issued, fingerprint};
use drover_protocol::handshake::{Caller, HandshakeError, Refusal, Request};
use drover_protocol::net::{Listener, Stream, host};
use drover_protocol::{LinkError, PublicKey};
use serde::Serialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;

use crate::office::session::{self, Claim};
use crate::office::{Office, enrolment};
use crate::raft::peers;
use crate::{Relayed, Server};

/// The most connections that have not yet said who they are. More wait in the kernel's queue.
const GREETINGS_MAX: usize = 1024;
/// The pause after a failure to accept, which is mostly a lack of file descriptors.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub(crate) async fn run(server: &Server, mut listener: Box<dyn Listener>) -> Infallible {
    let greetings = Arc::new(Semaphore::new(GREETINGS_MAX));
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        let turn = greetings.clone().acquire_owned().await.ok();
        match listener.accept().await {
            Ok((stream, from)) => {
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
    turn: Option<OwnedSemaphorePermit>,
) -> Result<(), HandshakeError> {
    let (caller, request) = Caller::greet(stream, &server.dialer.identity, &server.config.key).await?;
    drop(turn);
    let office = match authorise(server, &caller, &request) {
        Ok(office) => office,
        Err(refusal) => return Ok(caller.refuse(refusal).await?),
    };
    match (request, office) {
        (Request::Peer, _) => peers::serve(server, caller.accept(()).await?).await?,
        (Request::Https { key, names }, _) => {
            let issued = certify_https(server, &caller, &key, &names);
            answer(caller, issued).await?;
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
        (Request::Session { run, name, pool, seats }, Some(office)) => {
            session::serve(server, &office, caller, Claim { run, name, pool, seats, from }).await?;
        }
        (Request::Callback { ticket }, Some(office)) => match office.redeem(ticket, caller.key.node_id()) {
            Some(waiting) => drop(waiting.send(caller.accept(()).await?)),
            None => caller.refuse(Refusal::Unable("nobody waits for that call".into())).await?,
        },
        (Request::Inherit { heir, forebear }, Some(_)) => crate::inherit::relay(server, caller, heir, forebear).await?,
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
        | Request::Discover { .. } => enrolled().map(drop),
        Request::Session { name, pool, seats, .. } => {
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

/// A node gets a certificate for its own names, and so cannot pose to users as a server or another node.
fn certify_https(server: &Server, caller: &Caller, key: &PublicKey, names: &[String]) -> Result<Issued, Refusal> {
    let (state, membership) = (server.machine.state(), server.membership());
    let node = state.node(caller.key.node_id()).ok_or_else(|| not_leader(server))?;
    let own = host(&node.info.http_address);
    let taken = membership.nodes().any(|(_, member)| host(&member.address) == own);
    let is_local =
        |name: &str| name == "localhost" || name.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback());
    match names.iter().find(|name| !is_local(name) && (**name != own || taken)) {
        Some(name) => Err(Refusal::Unable(format!("{name:?} is not this node's own address"))),
        None => Ok(server.certify_https(key, names)?),
    }
}

async fn answer(caller: Caller, verdict: Result<impl Serialize, Refusal>) -> Result<(), LinkError> {
    match verdict {
        Ok(answer) => caller.accept::<_, (), ()>(answer).await.map(drop),
        Err(refusal) => caller.refuse(refusal).await,
    }
}
