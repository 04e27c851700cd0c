//! One HTTP connection, and the limits that keep slow or many clients from wearing the agent down.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::net::IpAddr;
use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use drover_protocol::net::Stream;
use futures_util::FutureExt;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep, timeout};

use crate::error::Error;

/// How long a connection may take over a request's head, or lie idle.
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);
const HEAD_BYTES_MAX: usize = 64 << 10;
/// How long a client may leave an answer unread. Somebody may be paging through it.
const STALL_TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// How long a connection past the limit has to ask, and be told so.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(1);

/// Answers each request on `stream` with `answer`, until either side closes it.
pub(crate) async fn serve<F>(
    stream: Stream,
    permit: Option<ConnectionPermit>,
    answer: impl Fn(hyper::Request<Body>) -> F,
) where
    F: Future<Output = Response>,
{
    let service =
        service_fn(|request: hyper::Request<_>| catch_panic(answer(request.map(Body::new))).map(Ok::<_, Infallible>));
    let io = TokioIo::new(StallGuard { stream, stalled: None, _permit: permit });
    if let Err(error) = builder().serve_connection(io, service).with_upgrades().await {
        tracing::debug!("an HTTP connection ended: {error}");
    }
}

/// Answers one request on `stream` with 429, and closes it.
pub(crate) async fn refuse(stream: Stream, cause: &str) {
    let refusal = || Error::new(StatusCode::TOO_MANY_REQUESTS, cause).into_response();
    let service = service_fn(|_| std::future::ready(Ok::<_, Infallible>(refusal())));
    let connection = builder().keep_alive(false).serve_connection(TokioIo::new(stream), service);
    let _ = timeout(REFUSAL_TIMEOUT, connection).await;
}

fn builder() -> http1::Builder {
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(HEAD_BYTES_MAX);
    builder.title_case_headers(true);
    builder
}

/// Turns a panic into a 500 for its one request. Also sets `nosniff`, lest a browser take a user's text for a page.
async fn catch_panic(answer: impl Future<Output = Response>) -> Response {
    let mut response = AssertUnwindSafe(answer).catch_unwind().await.unwrap_or_else(|_| {
        Error::internal("drover failed on this request, which is a bug: the agent's log says where").into_response()
    });
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

/// How many connections each address has open.
#[derive(Clone, Default)]
pub(crate) struct ConnectionCounts(Arc<Mutex<HashMap<IpAddr, usize>>>);

/// Counts one connection until it is dropped.
pub(crate) struct ConnectionPermit {
    counts: ConnectionCounts,
    address: IpAddr,
}

impl ConnectionCounts {
    /// `None` if `address` has `limit` connections already.
    pub(crate) fn acquire(&self, address: IpAddr, limit: usize) -> Option<ConnectionPermit> {
        let mut counts = self.0.lock();
        let open = counts.entry(address).or_default();
        if *open >= limit {
            return None;
        }
        *open += 1;
        Some(ConnectionPermit { counts: self.clone(), address })
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        let mut counts = self.counts.0.lock();
        if let Some(open @ 2..) = counts.remove(&self.address) {
            counts.insert(self.address, open - 1);
        }
    }
}

/// A stream that gives up on a client that has stopped reading. It holds the permit, so that a websocket counts too.
struct StallGuard {
    stream: Stream,
    stalled: Option<Pin<Box<Sleep>>>,
    _permit: Option<ConnectionPermit>,
}

impl StallGuard {
    fn watch<T>(&mut self, cx: &mut Context<'_>, progress: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        if progress.is_ready() {
            self.stalled = None;
            return progress;
        }
        ready!(self.stalled.get_or_insert_with(|| Box::pin(sleep(STALL_TIMEOUT))).as_mut().poll(cx));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }
}

impl AsyncRead for StallGuard {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buf)
    }
}

impl AsyncWrite for StallGuard {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[io::IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let progress = Pin::new(&mut self.stream).poll_write_vectored(cx, bufs);
        self.watch(cx, progress)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let progress = Pin::new(&mut self.stream).poll_flush(cx);
        self.watch(cx, progress)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let progress = Pin::new(&mut self.stream).poll_shutdown(cx);
        self.watch(cx, progress)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn a_panic_costs_one_request() {
        let response = catch_panic(async { panic!("a bug in an endpoint") }).await;
        assert_eq!(response.status(), StatusCode::INTERNAL_SERVER_ERROR);
    }

    #[test]
    fn an_address_has_only_so_many_connections_and_gets_them_back() {
        let counts = ConnectionCounts::default();
        let one = IpAddr::from([127, 0, 0, 1]);
        let other = IpAddr::from([127, 0, 0, 2]);
        let mut held = vec![counts.acquire(one, 2).unwrap(), counts.acquire(one, 2).unwrap()];
        assert!(counts.acquire(one, 2).is_none() && counts.acquire(other, 2).is_some());
        held.pop();
        assert!(counts.acquire(one, 2).is_some());
        held.pop();
        assert!(counts.0.lock().is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn a_client_that_trickles_its_head_is_dropped() {
        let (ours, mut theirs) = tokio::io::duplex(1024);
        theirs.write_all(b"GET / HTTP/1.1\r\nA: ").await.unwrap();
        tokio::spawn(async move {
            while theirs.write_all(b"a").await.is_ok() {
                sleep(Duration::from_secs(7)).await;
            }
        });
        let service = service_fn(|_| async { Ok::<_, Infallible>(().into_response()) });
        let ended = timeout(2 * HEAD_TIMEOUT, builder().serve_connection(TokioIo::new(ours), service)).await;
        assert!(ended.unwrap().unwrap_err().is_timeout());
    }

    #[tokio::test(start_paused = true)]
    async fn a_body_that_never_ends_is_cut_off_by_time_or_by_size() {
        for (pause, status) in [(7, StatusCode::REQUEST_TIMEOUT), (0, StatusCode::PAYLOAD_TOO_LARGE)] {
            let chunk = move |()| sleep(Duration::from_secs(pause)).map(|()| Some((io::Result::Ok("a"), ())));
            let mut body = Body::from_stream(futures_util::stream::unfold((), chunk));
            let refusal = crate::http::read_body(&mut body, 100, Duration::from_secs(60)).await.unwrap_err();
            assert_eq!(refusal.status, status);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_client_that_stops_reading_is_dropped() {
        let (ours, _theirs) = tokio::io::duplex(8);
        let mut guarded = StallGuard { stream: Box::new(ours), stalled: None, _permit: None };
        assert_eq!(guarded.write_all(&[0; 9]).await.unwrap_err().kind(), io::ErrorKind::TimedOut);
    }
}
