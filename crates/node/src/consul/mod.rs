//! A client of a Consul agent's HTTP API.

pub(crate) mod login;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use bytes::Bytes;
use drover_protocol::net::Stream;
use drover_protocol::outside::{ClientTls, ClientTlsError};
use hyper::header::{AUTHORIZATION, HOST, HeaderMap, HeaderName, HeaderValue};
use hyper::{Method, Request, Response, StatusCode, Uri};
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;
use tokio::time::timeout;

use crate::network_access::NetworkAccess;
use crate::web::{self, Target};

const ANSWER_BYTES_MAX: usize = 64 << 20;
const TOKEN: HeaderName = HeaderName::from_static("x-consul-token");
/// The secret of Consul's anonymous token. A request with no token at all gets the Consul agent's default one.
const ANONYMOUS: &str = "anonymous";
const REFUSAL_CHARS_MAX: usize = 200;

#[derive(Clone)]
pub struct ConsulConfig {
    /// `host:port`, with or without `http://` or `https://`; or `unix://PATH`.
    pub address: String,
    /// For an address that does not say.
    pub https: bool,
    pub trust: ClientTls,
    /// What its certificate must name, if not the address.
    pub server_name: Option<String>,
    pub token: Option<String>,
    /// `user:password`.
    pub auth: Option<String>,
    pub namespace: Option<String>,
    pub timeout: Duration,
    /// The auth methods at which services and tasks log in.
    pub service_auth_method: String,
    pub task_auth_method: String,
    /// Whether the node does without Consul if none answers when it starts.
    pub optional: bool,
}

/// It leaves out the credentials.
impl std::fmt::Debug for ConsulConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ConsulConfig").field("address", &self.address).finish_non_exhaustive()
    }
}

#[derive(Debug, thiserror::Error)]
pub enum BadConsul {
    #[error("Consul's address is not host:port, http://host:port, https://host:port or unix://PATH")]
    Address,
    #[error("Consul's {0} holds a character that cannot be sent")]
    Header(&'static str),
    #[error("Consul's TLS: {0}")]
    Trust(#[from] ClientTlsError),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ConsulError {
    #[error("Consul at {address} does not answer: {cause}")]
    Unreachable { address: String, cause: io::Error },
    #[error("Consul answers {status}: {reason}")]
    Refused { status: StatusCode, reason: String },
    #[error("Consul's answer cannot be read: {0}")]
    Unreadable(#[from] serde_json::Error),
}

impl ConsulError {
    /// Whether Consul does not accept the token, rather than failed to judge it.
    pub(crate) fn is_denial(&self) -> bool {
        matches!(self, Self::Refused { status: StatusCode::FORBIDDEN | StatusCode::UNAUTHORIZED, .. })
    }
}

/// A job has no identity for Consul, and may not use the node's token.
#[derive(Debug, Clone, Copy, thiserror::Error)]
#[error("the job has no workload identity for Consul, and the node's token is only for its `trusted_namespaces`")]
pub(crate) struct TokenWithheld;

#[derive(Clone)]
enum Place {
    Network(Target),
    Socket(PathBuf),
}

#[derive(Clone)]
pub(crate) struct Consul {
    address: String,
    place: Place,
    headers: HeaderMap,
    timeout: Duration,
}

impl Consul {
    /// It contacts nothing.
    pub(crate) fn new(config: &ConsulConfig) -> Result<Self, BadConsul> {
        let (place, host) = match config.address.strip_prefix("unix://") {
            Some(path) => (Place::Socket(path.into()), "localhost".to_owned()),
            None => target(config).map(|target| (Place::Network(target.clone()), target.authority()))?,
        };
        let basic = |auth| format!("Basic {}", base64::prelude::BASE64_STANDARD.encode(auth));
        let mut headers = HeaderMap::new();
        for (name, what, text) in [
            (HOST, "address", Some(host)),
            (AUTHORIZATION, "auth", config.auth.as_ref().map(basic)),
            (TOKEN, "token", config.token.clone()),
            (HeaderName::from_static("x-consul-namespace"), "namespace", config.namespace.clone()),
        ] {
            let value = text.map(HeaderValue::try_from).transpose().map_err(|_| BadConsul::Header(what))?;
            headers.extend(value.map(|value| (name, value)));
        }
        Ok(Self { address: config.address.clone(), place, headers, timeout: config.timeout })
    }

    /// The same client, with this token in place of the node's.
    pub(crate) fn with_token(&self, token: &str) -> Self {
        let mut other = self.clone();
        other.headers.insert(TOKEN, HeaderValue::try_from(token).unwrap_or(HeaderValue::from_static(ANONYMOUS)));
        other
    }

    /// The client for a job that has no identity. Where the node needs a token, an anonymous request would get lists
    /// with entries left out in silence, so none is made.
    pub(crate) fn for_job(&self, is_trusted: bool) -> Result<Self, TokenWithheld> {
        match (is_trusted, self.headers.contains_key(TOKEN)) {
            (true, _) => Ok(self.clone()),
            (false, false) => Ok(self.with_token(ANONYMOUS)),
            (false, true) => Err(TokenWithheld),
        }
    }

    pub(crate) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, ConsulError> {
        Ok(serde_json::from_slice(&self.call(Method::GET, path, Bytes::new()).await?)?)
    }

    pub(crate) async fn put(&self, path: &str, body: &serde_json::Value) -> Result<(), ConsulError> {
        self.call(Method::PUT, path, body.to_string().into()).await.map(drop)
    }

    /// A query that Consul may hold for up to `wait`. Returns its body, null if there is no such thing, and its index.
    pub(crate) async fn wait_for(
        &self,
        path: &str,
        wait: Duration,
    ) -> Result<(serde_json::Value, Option<u64>), ConsulError> {
        let answer = self.exchange(Method::GET, path, Bytes::new(), wait).await?;
        let index = answer.headers().get("x-consul-index").and_then(|index| index.to_str().ok()?.parse().ok());
        // A 404 without an index is from something else, such as a proxy, and says nothing of the key.
        if answer.status() == StatusCode::NOT_FOUND && index.is_some() {
            return Ok((serde_json::Value::Null, index));
        }
        Ok((serde_json::from_slice(&body_of(answer)?)?, index))
    }

    async fn call(&self, method: Method, path: &str, body: Bytes) -> Result<Vec<u8>, ConsulError> {
        body_of(self.exchange(method, path, body, Duration::ZERO).await?)
    }

    async fn exchange(
        &self,
        method: Method,
        path: &str,
        body: Bytes,
        wait: Duration,
    ) -> Result<Response<Vec<u8>>, ConsulError> {
        let talk = async {
            let mut request = Request::builder().method(method).uri(path).body(body).map_err(io::Error::other)?;
            *request.headers_mut() = self.headers.clone();
            let stream: Stream = match &self.place {
                Place::Network(target) => target.connect().await?,
                Place::Socket(path) => Box::new(UnixStream::connect(path).await?),
            };
            web::exchange(stream, request, ANSWER_BYTES_MAX).await
        };
        let answer =
            timeout(self.timeout.saturating_add(wait), talk).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        answer.map_err(|cause| ConsulError::Unreachable { address: self.address.clone(), cause })
    }
}

fn body_of(answer: Response<Vec<u8>>) -> Result<Vec<u8>, ConsulError> {
    if answer.status().is_success() {
        return Ok(answer.into_body());
    }
    let reason = String::from_utf8_lossy(answer.body()).trim().chars().take(REFUSAL_CHARS_MAX).collect();
    Err(ConsulError::Refused { status: answer.status(), reason })
}

fn target(config: &ConsulConfig) -> Result<Target, BadConsul> {
    let uri: Uri = config.address.parse().map_err(|_| BadConsul::Address)?;
    let https = match uri.scheme_str() {
        None | Some("http") => config.https,
        Some("https") => true,
        Some(_) => return Err(BadConsul::Address),
    };
    let is_plain = uri.path().len() <= 1 && !config.address.contains('@');
    let host = uri.host().filter(|_| is_plain).ok_or(BadConsul::Address)?.trim_matches(['[', ']']).to_owned();
    let mut target = Target {
        host,
        port: uri.port_u16().unwrap_or(if https { 443 } else { 80 }),
        tls: None,
        access: NetworkAccess::Node,
    };
    if https {
        let name = config.server_name.as_ref().unwrap_or(&target.host).clone();
        target.tls = Some((Arc::new(config.trust.config()?), name.try_into().map_err(|_| BadConsul::Address)?));
    }
    Ok(target)
}
