//! Docker's Engine API over its Unix socket. Each request has a connection of its own.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::{Method, StatusCode};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::net::UnixStream;

/// The oldest and the newest API, by minor version, that the requests here were written for.
const API_MIN: u32 = 40;
const API_MAX: u32 = 44;
const ANSWER_BYTES_MAX: usize = 32 << 20;
/// How long a daemon may take over a request that does not wait for a container or a registry.
const PATIENCE: Duration = Duration::from_mins(5);
/// The pause before a daemon that did not answer is asked again.
pub(super) const RETRY: Duration = Duration::from_secs(1);

pub(super) type Body = UnsyncBoxBody<Bytes, io::Error>;

#[derive(Debug, Clone, thiserror::Error)]
pub(super) enum Error {
    /// The request may or may not have been carried out.
    #[error("Docker does not answer: {0}")]
    Unreachable(String),
    #[error("Docker says: {message}")]
    Refused { status: StatusCode, message: String },
}

impl Error {
    pub(super) fn unreachable(cause: impl ToString) -> Self {
        Self::Unreachable(cause.to_string())
    }

    pub(super) fn status(&self) -> Option<StatusCode> {
        match self {
            Self::Unreachable(_) => None,
            Self::Refused { status, .. } => Some(*status),
        }
    }
}

pub(super) struct Engine {
    pub socket: PathBuf,
    /// The minor version of the API in use; zero until one is agreed.
    api: AtomicU32,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Version {
    pub version: String,
    pub os: String,
    api_version: String,
    #[serde(rename = "MinAPIVersion", default)]
    oldest_api_version: String,
}

impl Version {
    fn agreed(&self) -> Option<u32> {
        let minor = |version: &str| version.strip_prefix("1.")?.parse::<u32>().ok();
        let newest = minor(&self.api_version).filter(|&newest| newest >= API_MIN)?;
        Some(newest.min(API_MAX).max(minor(&self.oldest_api_version).unwrap_or(0)))
    }
}

impl Engine {
    pub(super) fn new(socket: PathBuf) -> Self {
        Self { socket, api: AtomicU32::new(0) }
    }

    /// Agrees on a version of the API. A daemon that has been away may have come back as another release.
    pub(super) async fn negotiate(&self) -> Result<Version, Error> {
        let answer = self.exchange(hyper::Request::get("/version"), body(Bytes::new()));
        let version: Version = in_time(async { decode(answer.await?).await }).await?;
        let too_old = || format!("its API {} is older than 1.{API_MIN}", version.api_version);
        self.api.store(version.agreed().ok_or_else(|| Error::Unreachable(too_old()))?, Ordering::Relaxed);
        Ok(version)
    }

    pub(super) fn get(&self, path: impl ToString) -> Request<'_> {
        self.request(Method::GET, path)
    }

    pub(super) fn post(&self, path: impl ToString) -> Request<'_> {
        self.request(Method::POST, path)
    }

    pub(super) fn delete(&self, path: impl ToString) -> Request<'_> {
        self.request(Method::DELETE, path)
    }

    fn request(&self, method: Method, path: impl ToString) -> Request<'_> {
        let head = hyper::Request::builder().method(method);
        Request { engine: self, head, path: path.to_string(), query: Vec::new(), body: body(Bytes::new()) }
    }

    async fn exchange(&self, head: hyper::http::request::Builder, body: Body) -> Result<Answer, Error> {
        let stream = UnixStream::connect(&self.socket).await;
        let stream = stream.map_err(|error| Error::unreachable(format_args!("{}: {error}", self.socket.display())))?;
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(Error::unreachable)?;
        tokio::spawn(connection.with_upgrades());
        let request = head.header("Host", "docker").body(body).map_err(Error::unreachable)?;
        let answer = sender.send_request(request).await.map_err(Error::unreachable)?;
        let status = answer.status();
        if !status.is_client_error() && !status.is_server_error() {
            return Ok(answer);
        }
        let said = decode::<Value>(answer).await.unwrap_or_default();
        Err(Error::Refused { status, message: said["message"].as_str().unwrap_or(status.as_str()).trim().into() })
    }
}

type Answer = hyper::Response<Incoming>;

#[must_use]
pub(super) struct Request<'a> {
    engine: &'a Engine,
    head: hyper::http::request::Builder,
    path: String,
    query: Vec<(&'static str, String)>,
    body: Body,
}

impl Request<'_> {
    pub(super) fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.query.push((name, value.to_string()));
        self
    }

    pub(super) fn header(self, name: &str, value: &str) -> Self {
        Self { head: self.head.header(name, value), ..self }
    }

    pub(super) fn json(self, value: &Value) -> Self {
        Self { body: body(value.to_string()), ..self.header("Content-Type", "application/json") }
    }

    pub(super) fn archive(self, body: Body) -> Self {
        Self { body, ..self.header("Content-Type", "application/x-tar") }
    }

    /// For an answer that may take any time, or have no end.
    pub(super) async fn open(self) -> Result<Answer, Error> {
        let Self { engine, head, path, query, body } = self;
        if engine.api.load(Ordering::Relaxed) == 0 {
            engine.negotiate().await?;
        }
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
        engine.exchange(head.uri(format!("/v1.{}{path}?{query}", engine.api.load(Ordering::Relaxed))), body).await
    }

    pub(super) async fn send(self) -> Result<(), Error> {
        in_time(self.open()).await.map(drop)
    }

    pub(super) async fn read<T: DeserializeOwned>(self) -> Result<T, Error> {
        in_time(async { decode(self.open().await?).await }).await
    }

    /// `None` if there is no such thing.
    pub(super) async fn find<T: DeserializeOwned>(self) -> Result<Option<T>, Error> {
        match self.read().await {
            Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => Ok(None),
            outcome => outcome.map(Some),
        }
    }
}

/// The answer to a request that makes or finds something.
#[derive(Deserialize)]
pub(super) struct Identified {
    #[serde(rename = "Id")]
    pub id: String,
}

pub(super) fn body(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

/// The next part of a streamed answer; `None` at its end.
pub(super) async fn chunk(answer: &mut Answer) -> Result<Option<Bytes>, Error> {
    let frame = answer.frame().await.transpose().map_err(Error::unreachable)?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}

async fn decode<T: DeserializeOwned>(answer: Answer) -> Result<T, Error> {
    let bytes = Limited::new(answer.into_body(), ANSWER_BYTES_MAX).collect().await.map_err(Error::unreachable)?;
    serde_json::from_slice(&bytes.to_bytes()).map_err(Error::unreachable)
}

async fn in_time<T>(request: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let late = |_| Error::unreachable(format_args!("{} seconds have passed", PATIENCE.as_secs()));
    tokio::time::timeout(PATIENCE, request).await.map_err(late)?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_api_that_both_sides_know_is_agreed() {
        let agreed = |oldest: &str, newest: &str| {
            let (version, os) = Default::default();
            Version { version, os, api_version: newest.into(), oldest_api_version: oldest.into() }.agreed()
        };
        assert_eq!(agreed("1.12", "1.41"), Some(41));
        assert_eq!(agreed("1.24", "1.50"), Some(44));
        assert_eq!(agreed("1.48", "1.55"), Some(48));
        assert_eq!(agreed("1.12", "1.39"), None);
    }
}
