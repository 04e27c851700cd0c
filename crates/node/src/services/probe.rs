//! One run of a check.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use drover_driver::DriverError;
use drover_hooks::TaskRef;
use drover_model::alloc::service::Health;
use drover_model::job::Nanos;
use hyper::header::{CONNECTION, HOST, HeaderValue, LOCATION, USER_AGENT};
use hyper::http::uri::PathAndQuery;
use hyper::{HeaderMap, Method, Request, Response, StatusCode};
use tokio::time::timeout;

use super::check_tracker::CheckResult;
use super::connection::{self, Target};

const OUTPUT_BYTES_MAX: usize = 3 << 10;
const REDIRECTS_MAX: usize = 10;

pub(super) enum Probe {
    Tcp(Target),
    Http(Box<HttpProbe>),
    Grpc { target: Target, service: String },
    Script { task: TaskRef, command: Vec<String> },
}

pub(super) struct HttpProbe {
    pub target: Target,
    pub method: Method,
    pub path: PathAndQuery,
    pub headers: HeaderMap,
    pub body: Bytes,
}

/// Why a probe got no result. It counts as a failure of the check.
#[derive(Debug, thiserror::Error)]
enum ProbeError {
    #[error("{address}: {cause}")]
    Connection { address: String, cause: io::Error },
    #[error(transparent)]
    Script(#[from] DriverError),
    #[error("no answer within {0}")]
    TimedOut(Nanos),
}

impl Probe {
    /// `None` for a script.
    pub(super) fn target(&self) -> Option<&Target> {
        match self {
            Self::Tcp(target) | Self::Grpc { target, .. } => Some(target),
            Self::Http(http) => Some(&http.target),
            Self::Script { .. } => None,
        }
    }

    pub(super) async fn run(&self, time_limit: Duration) -> CheckResult {
        let at = |target: &Target, cause| ProbeError::Connection { address: target.authority(), cause };
        let probe = async {
            match self {
                Self::Tcp(target) => tcp(target).await.map_err(|error| at(target, error)),
                Self::Http(http) => http.run().await.map_err(|error| at(&http.target, error)),
                Self::Grpc { target, service } => grpc(target, service).await.map_err(|error| at(target, error)),
                Self::Script { task, command } => Ok(script(task, command.clone()).await?),
            }
        };
        let outcome = timeout(time_limit, probe).await.unwrap_or(Err(ProbeError::TimedOut(Nanos(time_limit))));
        outcome.unwrap_or_else(|error| CheckResult { health: Health::Failing, output: error.to_string() })
    }
}

fn result(health: Health, headline: impl std::fmt::Display, output: &[u8]) -> CheckResult {
    let output = match String::from_utf8_lossy(output).trim() {
        "" => headline.to_string(),
        output => format!("{headline}: {output}"),
    };
    CheckResult { health, output }
}

async fn tcp(target: &Target) -> io::Result<CheckResult> {
    target.connect().await?;
    Ok(result(Health::Passing, target.authority(), b"connected"))
}

impl HttpProbe {
    /// A redirect is followed only to a path at the same address, so that a task cannot aim the agent at another.
    async fn run(&self) -> io::Result<CheckResult> {
        let mut response = self.send(self.path.clone(), true).await?;
        for _ in 0..REDIRECTS_MAX {
            let status = response.status();
            let location = response.headers().get(LOCATION).filter(|_| status.is_redirection());
            let Some(path) = location.and_then(|location| self.own_path(location)) else {
                // The body of a passing check is of no use, and may not be meant for those who can read the job.
                let (health, body) = match status {
                    _ if status.is_success() || status.is_redirection() => (Health::Passing, &[][..]),
                    StatusCode::TOO_MANY_REQUESTS => (Health::Warning, &response.body()[..]),
                    _ => (Health::Failing, &response.body()[..]),
                };
                return Ok(result(health, format_args!("HTTP {status}"), body));
            };
            let as_before = matches!(status, StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT);
            response = self.send(path, as_before).await?;
        }
        Err(io::Error::other(format!("more than {REDIRECTS_MAX} redirects")))
    }

    fn own_path(&self, location: &HeaderValue) -> Option<PathAndQuery> {
        let location = location.to_str().ok()?;
        let path = location.strip_prefix(&self.target.origin()).unwrap_or(location);
        path.parse().ok().filter(|_| path.starts_with('/') && !path.starts_with("//"))
    }

    /// Sends the check's own method and body if `as_written`, and otherwise a plain GET.
    async fn send(&self, path: PathAndQuery, as_written: bool) -> io::Result<Response<Vec<u8>>> {
        let mut request = Request::new(Bytes::new());
        if as_written {
            *request.method_mut() = self.method.clone();
            *request.body_mut() = self.body.clone();
        }
        *request.uri_mut() = path.into();
        *request.headers_mut() = self.headers.clone();
        let headers = request.headers_mut();
        headers.entry(HOST).or_insert(self.target.authority().try_into().map_err(io::Error::other)?);
        headers.entry(USER_AGENT).or_insert(HeaderValue::from_static("drover-check"));
        headers.entry(CONNECTION).or_insert(HeaderValue::from_static("close"));
        connection::exchange(self.target.connect().await?, request, OUTPUT_BYTES_MAX).await
    }
}

/// `grpc.health.v1`, whose two messages have one field each.
async fn grpc(target: &Target, service: &str) -> io::Result<CheckResult> {
    let request = Request::post(format!("{}/grpc.health.v1.Health/Check", target.origin()));
    let request = request.header("content-type", "application/grpc").header("te", "trailers");
    let request = request.body(()).map_err(io::Error::other)?;
    let stream = target.connect().await?;
    let (sender, connection) = h2::client::handshake(stream).await.map_err(io::Error::other)?;
    let call = async {
        let (response, mut body) = sender.ready().await?.send_request(request, false)?;
        body.send_data(grpc_request(service).into(), true)?;
        let (head, mut body) = response.await?.into_parts();
        // No capacity is released, so the stream's flow-control window bounds this.
        let mut message = Vec::new();
        while let Some(bytes) = body.data().await {
            message.extend(bytes?);
        }
        Ok::<_, h2::Error>((message, body.trailers().await?.unwrap_or(head.headers)))
    };
    let (message, trailers) = connection::with_connection(call, connection).await.map_err(io::Error::other)?;
    let trailer = |name| trailers.get(name).map_or(&[][..], HeaderValue::as_bytes);
    Ok(match (trailer("grpc-status"), &message[..]) {
        (b"0", [0, _, _, _, _, 0x08, 1, ..]) => result(Health::Passing, "gRPC", b"SERVING"),
        (b"0", _) => result(Health::Failing, "gRPC", b"NOT_SERVING"),
        (b"", _) => result(Health::Failing, "the answer is not gRPC", b""),
        (code, _) => {
            result(Health::Failing, format_args!("gRPC error {}", code.escape_ascii()), trailer("grpc-message"))
        }
    })
}

fn grpc_request(service: &str) -> Vec<u8> {
    let mut message = vec![0x0a];
    let mut length = service.len();
    while length >= 0x80 {
        message.push(length as u8 | 0x80);
        length >>= 7;
    }
    message.push(length as u8);
    message.extend(service.as_bytes());
    [&[0], &(message.len() as u32).to_be_bytes()[..], &message].concat()
}

async fn script(task: &TaskRef, command: Vec<String>) -> Result<CheckResult, DriverError> {
    let (code, output) = task.exec(command).await?.capture(OUTPUT_BYTES_MAX).await?;
    let health = match code {
        0 => Health::Passing,
        1 => Health::Warning,
        _ => Health::Failing,
    };
    Ok(result(health, format_args!("exit code {code}"), &output))
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    /// Answers one call as a health service does that knows only `shop`.
    async fn serve_health(listener: &TcpListener, status: u8) {
        let mut connection = h2::server::handshake(listener.accept().await.unwrap().0).await.unwrap();
        let (mut request, mut respond) = connection.accept().await.unwrap().unwrap();
        assert_eq!(request.uri().path(), "/grpc.health.v1.Health/Check");
        let response = async {
            let known = request.body_mut().data().await.unwrap().unwrap() == b"\0\0\0\0\x06\x0a\x04shop"[..];
            let mut body = respond.send_response(Response::new(()), false).unwrap();
            body.send_data(if known { vec![0, 0, 0, 0, 2, 0x08, status].into() } else { Bytes::new() }, false).unwrap();
            let code = HeaderValue::from(if known { 0 } else { 5 });
            body.send_trailers([("grpc-status".try_into().unwrap(), code)].into_iter().collect()).unwrap();
        };
        tokio::join!(response, connection.accept());
    }

    #[tokio::test]
    async fn a_grpc_check_passes_only_for_a_known_service_that_is_serving() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let target = Target {
            host: "127.0.0.1".into(),
            port: listener.local_addr().unwrap().port(),
            tls: None,
            access: Default::default(),
        };
        for (service, status, health, output) in [
            ("shop", 1, Health::Passing, "gRPC: SERVING"),
            ("shop", 2, Health::Failing, "gRPC: NOT_SERVING"),
            ("bank", 1, Health::Failing, "gRPC error 5"),
        ] {
            let (outcome, ()) = tokio::join!(grpc(&target, service), serve_health(&listener, status));
            assert_eq!(outcome.unwrap(), CheckResult { health, output: output.into() });
        }
    }
}
