//! One HTTP connection, and the limits that keep slow or many clients from wearing the agent down.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::net::IpAddr;
use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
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
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep, timeout};

use crate::error::Error;
use crate::{Api, Peer};

/// How long a connection may take over a request's head, or lie idle.
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);
const HEAD_BYTES_MAX: usize = 64 << 10;
/// How long a client may leave an answer unread. Somebody may be paging through it.
const STALL_TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// How long a connection past the limit has to ask, and be told so.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(1);

impl Api {
    /// Answers HTTP on `stream` until either side closes it.
    pub async fn serve(&self, stream: Stream, peer: Peer) {
        let limit = self.0.config.connections_per_client;
        let seat = match peer {
            Peer::Direct { remote, .. } if limit > 0 => match self.0.seats.take(remote.ip(), limit) {
                None => {
                    let cause = format!(
                        "this address has {limit} connections open: see `limits {{ http_max_conns_per_client }}`"
                    );
                    return Self::refuse(stream, &cause).await;
                }
                seat => seat,
            },
            _ => None,
        };
        let api = self.clone();
        let service = service_fn(move |request: hyper::Request<_>| {
            let api = api.clone();
            contain(async move { api.answer(request.map(Body::new), peer).await }).map(Ok::<_, Infallible>)
        });
        let io = TokioIo::new(Watched { stream, stalled: None, _seat: seat });
        if let Err(error) = builder().serve_connection(io, service).with_upgrades().await {
            tracing::debug!("an HTTP connection ended: {error}");
        }
    }

    /// Answers one request on `stream` with 429, and closes it.
    pub async fn refuse(stream: Stream, cause: &str) {
        let refusal = || Error::new(StatusCode::TOO_MANY_REQUESTS, cause).into_response();
        let service = service_fn(|_| std::future::ready(Ok::<_, Infallible>(refusal())));
        let _ =
            timeout(REFUSAL_TIMEOUT, builder().keep_alive(false).serve_connection(TokioIo::new(stream), service)).await;
    }
}

fn builder() -> http1::Builder {
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(HEAD_BYTES_MAX);
    builder.title_case_headers(true);
    builder
}

/// Keeps a panic to its one request, and a browser from taking a user's text for a page.
async fn contain(answer: impl Future<Output = Response>) -> Response {
    let mut response = AssertUnwindSafe(answer).catch_unwind().await.unwrap_or_else(|_| {
        Error::internal("drover failed on this request, which is a bug: the agent's log says where").into_response()
    });
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

/// How many connections each address has open.
#[derive(Clone, Default)]
pub(crate) struct Seats(Arc<Mutex<HashMap<IpAddr, usize>>>);

struct Seat(Seats, IpAddr);

impl Seats {
    fn take(&self, address: IpAddr, limit: usize) -> Option<Seat> {
        let mut seats = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let taken = seats.entry(address).or_default();
        (*taken < limit).then(|| {
            *taken += 1;
            Seat(self.clone(), address)
        })
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut seats = self.0.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(taken @ 2..) = seats.remove(&self.1) {
            seats.insert(self.1, taken - 1);
        }
    }
}

/// A stream that gives up on a client that has stopped reading. It holds the seat, so a websocket keeps one too.
struct Watched {
    stream: Stream,
    stalled: Option<Pin<Box<Sleep>>>,
    _seat: Option<Seat>,
}

impl Watched {
    fn watch<T>(&mut self, cx: &mut Context<'_>, progress: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        if progress.is_ready() {
            self.stalled = None;
            return progress;
        }
        ready!(self.stalled.get_or_insert_with(|| Box::pin(sleep(STALL_TIMEOUT))).as_mut().poll(cx));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }
}

impl AsyncRead for Watched {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buf)
    }
}

impl AsyncWrite for Watched {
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
        let response = contain(async { panic!("a bug in an endpoint") }).await;
        assert_eq!(response.status(), StatusCode::INTERNAL_SERVER_ERROR);
    }

    #[test]
    fn an_address_has_only_so_many_seats_and_gets_them_back() {
        let (seats, one, other) = (Seats::default(), IpAddr::from([127, 0, 0, 1]), IpAddr::from([127, 0, 0, 2]));
        let mut held = vec![seats.take(one, 2).unwrap(), seats.take(one, 2).unwrap()];
        assert!(seats.take(one, 2).is_none() && seats.take(other, 2).is_some());
        held.pop();
        assert!(seats.take(one, 2).is_some());
        held.pop();
        assert!(seats.0.lock().unwrap().is_empty());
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
            let refusal = crate::request::read(&mut body, 100, Duration::from_secs(60)).await.unwrap_err();
            assert_eq!(refusal.status, status);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_client_that_stops_reading_is_dropped() {
        let (ours, _theirs) = tokio::io::duplex(8);
        let mut watched = Watched { stream: Box::new(ours), stalled: None, _seat: None };
        assert_eq!(watched.write_all(&[0; 9]).await.unwrap_err().kind(), io::ErrorKind::TimedOut);
    }
}
