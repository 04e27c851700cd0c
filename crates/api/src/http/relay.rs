//! Passing a request on to a server, and its answer back: streams and websockets too.

use std::fmt::Display;
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::response::Response;
use drover_protocol::net::Stream;
use hyper::client::conn::http1;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::time::{sleep, timeout};

use super::provenance::PROVENANCE;
use super::request::Request;
use crate::config::Backend;
use crate::error::{Error, Result};

/// How long a server has to begin its answer, beyond any wait that the request asks for.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(45);
/// How long a leader that has handed over has to finish what it was asked.
const HANDOVER_GRACE: Duration = Duration::from_secs(1);

/// How a request's body is passed on.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum BodyMode {
    /// Read whole first, so that the request can be sent again.
    Buffered,
    /// As it comes, because it is too large to keep.
    Streamed,
}

/// Has the leader answer, or with `stale` any server.
///
/// Fails with [`Error::NOT_LEADER`] only when sending the request again can do no harm.
pub(crate) async fn relay(backend: &Backend, request: &Request, mode: BodyMode, stale: bool) -> Result<Response> {
    let buffered = match mode {
        BodyMode::Buffered => Some(request.bytes().await?),
        BodyMode::Streamed => None,
    };
    let stream = match backend {
        Backend::Server { server, .. } => server.relay_http().await.map_err(try_again)?,
        Backend::Client(uplink) => uplink.relay_http(stale).await.map_err(try_again)?,
    };
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await.map_err(try_again)?;
    tokio::spawn(connection.with_upgrades());

    let (body, time_limit) = match buffered {
        Some(bytes) => (bytes.into(), request.wait_time()? + ANSWER_TIMEOUT),
        // A volume's archive may take hours. The leader ends an upload that stalls.
        None => (request.upload().await?, Duration::MAX),
    };
    let answer = tokio::select! {
        answer = sender.send_request(forwarded(request, body)?) => answer.map_err(|error| lost(request, error))?,
        () = sleep(time_limit) => return Err(lost(request, format_args!("no answer within {time_limit:?}"))),
        () = leader_replaced(backend) => return Err(lost(request, "another server has taken over")),
    };
    pass_back(request, answer.map(Body::new))
}

/// Resolves a little after another leader is known, because a leader that hangs or is cut off closes no connection.
async fn leader_replaced(backend: &Backend) {
    let Backend::Server { server, .. } = backend else { return std::future::pending().await };
    let asked = server.leader();
    while server.leader().is_none_or(|leader| Some(leader) == asked) {
        sleep(HANDOVER_GRACE).await;
    }
    sleep(HANDOVER_GRACE).await;
}

/// Has the server at the other end of `stream` answer a request that has no body.
pub(crate) async fn relay_over(stream: Stream, request: &Request) -> Result<Response> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await.map_err(try_again)?;
    tokio::spawn(connection);
    let answer = timeout(ANSWER_TIMEOUT, sender.send_request(forwarded(request, Body::empty())?)).await;
    pass_back(request, answer.map_err(try_again)?.map_err(try_again)?.map(Body::new))
}

fn try_again(cause: impl Display) -> Error {
    Error::new(Error::NOT_LEADER, cause)
}

/// The error for a request that was sent and never answered. Only a plain read is safe to send again.
fn lost(request: &Request, cause: impl Display) -> Error {
    let is_read = matches!(request.head.method, Method::GET | Method::HEAD);
    if is_read && !request.head.headers.contains_key(header::UPGRADE) {
        return try_again(cause);
    }
    Error::new(
        StatusCode::BAD_GATEWAY,
        format_args!("the leader was lost ({cause}): this may or may not have been done"),
    )
}

fn forwarded(request: &Request, body: Body) -> Result<hyper::Request<Body>> {
    let mut forwarded = hyper::Request::new(body);
    *forwarded.method_mut() = request.head.method.clone();
    *forwarded.uri_mut() = request.head.uri.path_and_query().cloned().map(Into::into).unwrap_or_default();
    let headers = forwarded.headers_mut();
    *headers = request.head.headers.clone();
    drop_hop_headers(headers);
    headers.remove(header::CONTENT_LENGTH);
    headers.insert(PROVENANCE, request.provenance.header()?);
    Ok(forwarded)
}

fn pass_back(request: &Request, mut answer: Response) -> Result<Response> {
    match (answer.status(), request.head.extensions.get::<OnUpgrade>()) {
        (Error::NOT_LEADER, _) => return Err(try_again("the server that was asked no longer leads")),
        (StatusCode::SWITCHING_PROTOCOLS, Some(caller)) => {
            tokio::spawn(splice(caller.clone(), hyper::upgrade::on(&mut answer)));
        }
        _ => drop_hop_headers(answer.headers_mut()),
    }
    Ok(answer)
}

/// Drops what concerns one connection only.
fn drop_hop_headers(headers: &mut HeaderMap) {
    headers.remove(header::TRANSFER_ENCODING);
    headers.remove(header::EXPECT);
    if !headers.contains_key(header::UPGRADE) {
        headers.remove(header::CONNECTION);
    }
}

async fn splice(caller: OnUpgrade, server: OnUpgrade) {
    if let Ok((caller, server)) = tokio::try_join!(caller, server) {
        // An error ends the session just as a close does, and there is nobody to report it to.
        let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(caller), &mut TokioIo::new(server)).await;
    }
}
