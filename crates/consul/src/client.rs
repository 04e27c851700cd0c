//! Reaches a Consul agent, with the node's token or another.

use std::io;
use std::time::Duration;

use base64::Engine;
use bytes::Bytes;
use drover_http::header::AUTHORIZATION;
use drover_http::{
    Client, ClientTls, ClientTlsError, HeaderMap, HeaderName, HeaderValue, Method, Options, Proxies, Request, Response,
    StatusCode, Uri, host_and_port, is_server_name,
};
use drover_model::input::InputAnswer;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

const RESPONSE_BYTES_MAX: usize = 64 << 20;
const REASON_CHARS_MAX: usize = 200;
const TOKEN: HeaderName = HeaderName::from_static("x-consul-token");
const NAMESPACE: HeaderName = HeaderName::from_static("x-consul-namespace");
/// The secret of Consul's anonymous token. A request with no token at all would get the Consul agent's default one.
const ANONYMOUS: &str = "anonymous";

/// The node's `consul` settings.
#[derive(Clone)]
pub struct ConsulConfig {
    /// `host:port`, with or without `http://` or `https://`; or `unix://PATH`.
    pub address: String,
    /// Whether to use HTTPS for an address that does not start with `https://`.
    pub https: bool,
    pub tls: ClientTls,
    /// The name to expect in Consul's certificate, if not the address.
    pub server_name: Option<String>,
    pub token: Option<String>,
    /// `user:password`.
    pub auth: Option<String>,
    pub namespace: Option<String>,
    pub timeout: Duration,
    /// For how long a server that answers a query may have been out of touch with Consul's leader. With zero, only the
    /// leader answers.
    pub max_stale: Duration,
    /// The auth method at which services log in.
    pub service_auth_method: String,
    /// The auth method at which tasks log in.
    pub task_auth_method: String,
    /// Whether the node does without Consul if none answers when it starts.
    pub optional: bool,
}

/// Leaves out the credentials.
impl std::fmt::Debug for ConsulConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ConsulConfig").field("address", &self.address).finish_non_exhaustive()
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ConsulConfigError {
    #[error("Consul's address is not host:port, http://host:port, https://host:port or unix://PATH")]
    Address,
    #[error("Consul's {0} holds a character that cannot be sent")]
    Header(&'static str),
    #[error("Consul's TLS: {0}")]
    Tls(#[from] ClientTlsError),
}

#[derive(Debug, thiserror::Error)]
pub enum ConsulError {
    #[error("Consul at {address} does not answer: {cause}")]
    Unreachable { address: String, cause: io::Error },
    #[error("Consul answers {status}: {reason}")]
    Refused { status: StatusCode, reason: String },
    #[error("Consul's answer cannot be read: {0}")]
    Unreadable(#[from] serde_json::Error),
    #[error("Consul has filtered its answer by ACLs: the token needs {needs}")]
    Filtered { needs: &'static str },
}

impl ConsulError {
    /// Whether Consul does not accept the token, as opposed to having failed to check it.
    pub fn is_denial(&self) -> bool {
        matches!(
            self,
            Self::Refused { status: StatusCode::FORBIDDEN | StatusCode::UNAUTHORIZED, .. } | Self::Filtered { .. }
        )
    }

    /// This error, as the answer to a template's query.
    pub fn to_answer(&self) -> InputAnswer {
        if self.is_denial() {
            InputAnswer::Denied(self.to_string())
        } else {
            InputAnswer::Unreachable(self.to_string())
        }
    }
}

/// A job has no identity for Consul, and may not use the node's token.
#[derive(Debug, Clone, Copy, thiserror::Error)]
#[error("the job has no workload identity for Consul, and the node's token is only for its `trusted_namespaces`")]
pub struct TokenWithheld;

/// A Consul agent, and the token to call it with. Clones share their connections.
#[derive(Clone)]
pub struct Consul {
    http: Client,
    /// As the settings write it, for messages.
    address: String,
    /// The scheme, host and port of each request.
    origin: String,
    headers: HeaderMap,
    timeout: Duration,
    pub(crate) max_stale: Duration,
}

impl Consul {
    /// Reads the TLS files, and contacts nothing.
    pub fn new(config: &ConsulConfig) -> Result<Self, ConsulConfigError> {
        let unix_socket = config.address.strip_prefix("unix://");
        let origin = if unix_socket.is_some() { "http://localhost".to_owned() } else { origin(config)? };
        let http = Client::new(Options {
            tls: config.tls.clone(),
            server_name: config.server_name.clone(),
            unix_socket: unix_socket.map(Into::into),
            proxies: Proxies::from_env(),
            ..Options::default()
        });
        if origin.starts_with("https:") {
            http.load_tls()?;
        }
        Ok(Self {
            http,
            address: config.address.clone(),
            origin,
            headers: headers(config)?,
            timeout: config.timeout,
            max_stale: config.max_stale,
        })
    }

    /// The same client, with this token in place of the node's.
    pub fn with_token(&self, token: &str) -> Self {
        let mut other = self.clone();
        other.headers.insert(TOKEN, HeaderValue::try_from(token).unwrap_or(HeaderValue::from_static(ANONYMOUS)));
        other
    }

    pub(crate) fn anonymous(&self) -> Self {
        self.with_token(ANONYMOUS)
    }

    pub fn has_token(&self) -> bool {
        self.headers.contains_key(TOKEN)
    }

    /// The client for a job that has no identity.
    ///
    /// Where the node needs a token, an untrusted job gets no client: Consul would silently leave entries out of the
    /// lists that it gives an anonymous request.
    pub fn for_job(&self, is_trusted: bool) -> Result<Self, TokenWithheld> {
        if is_trusted {
            Ok(self.clone())
        } else if self.has_token() {
            Err(TokenWithheld)
        } else {
            Ok(self.anonymous())
        }
    }

    pub(crate) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, ConsulError> {
        Ok(serde_json::from_slice(&self.call(Method::GET, path, Bytes::new()).await?)?)
    }

    pub(crate) async fn put(&self, path: &str, body: &impl Serialize) -> Result<(), ConsulError> {
        self.call(Method::PUT, path, serde_json::to_vec(body)?.into()).await.map(drop)
    }

    pub(crate) async fn call(&self, method: Method, path: &str, body: Bytes) -> Result<Vec<u8>, ConsulError> {
        success_body(self.send(method, path, body, Duration::ZERO).await?)
    }

    /// `wait` is how long Consul may hold the request, on top of the usual timeout.
    pub(crate) async fn send(
        &self,
        method: Method,
        path: &str,
        body: Bytes,
        wait: Duration,
    ) -> Result<Response<Vec<u8>>, ConsulError> {
        let exchange = async {
            let request = Request::builder().method(method).uri(format!("{}{path}", self.origin));
            let mut request = request.body(body).map_err(io::Error::other)?;
            *request.headers_mut() = self.headers.clone();
            Ok(timeout(self.timeout.saturating_add(wait), self.http.fetch(request, RESPONSE_BYTES_MAX)).await??)
        };
        exchange.await.map_err(|cause| ConsulError::Unreachable { address: self.address.clone(), cause })
    }
}

pub(crate) fn success_body(response: Response<Vec<u8>>) -> Result<Vec<u8>, ConsulError> {
    if response.status().is_success() {
        return Ok(response.into_body());
    }
    let reason = String::from_utf8_lossy(response.body()).trim().chars().take(REASON_CHARS_MAX).collect();
    Err(ConsulError::Refused { status: response.status(), reason })
}

fn origin(config: &ConsulConfig) -> Result<String, ConsulConfigError> {
    let url: Uri = config.address.parse().map_err(|_| ConsulConfigError::Address)?;
    let is_https = match url.scheme_str() {
        None | Some("http") => config.https,
        Some("https") => true,
        Some(_) => return Err(ConsulConfigError::Address),
    };
    let (host, _) = host_and_port(&url).map_err(|_| ConsulConfigError::Address)?;
    let has_path_or_user = url.path().len() > 1 || config.address.contains('@');
    let has_bad_name = is_https && !is_server_name(config.server_name.as_deref().unwrap_or(host));
    let authority = url.authority().filter(|_| !has_path_or_user && !has_bad_name).ok_or(ConsulConfigError::Address)?;
    Ok(format!("{}://{authority}", if is_https { "https" } else { "http" }))
}

fn headers(config: &ConsulConfig) -> Result<HeaderMap, ConsulConfigError> {
    let basic = |auth| format!("Basic {}", base64::prelude::BASE64_STANDARD.encode(auth));
    let mut headers = HeaderMap::new();
    for (name, setting, text) in [
        (AUTHORIZATION, "auth", config.auth.as_ref().map(basic)),
        (TOKEN, "token", config.token.clone()),
        (NAMESPACE, "namespace", config.namespace.clone()),
    ] {
        if let Some(text) = text {
            headers.insert(name, text.try_into().map_err(|_| ConsulConfigError::Header(setting))?);
        }
    }
    Ok(headers)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(address: &str) -> ConsulConfig {
        ConsulConfig {
            address: address.into(),
            https: false,
            tls: ClientTls::default(),
            server_name: None,
            token: None,
            auth: None,
            namespace: None,
            timeout: Duration::from_secs(5),
            max_stale: Duration::ZERO,
            service_auth_method: String::new(),
            task_auth_method: String::new(),
            optional: false,
        }
    }

    #[test]
    fn an_address_is_a_host_and_port_with_or_without_a_scheme() {
        assert_eq!(origin(&config("127.0.0.1:8500")).unwrap(), "http://127.0.0.1:8500");
        assert_eq!(origin(&config("https://[::1]:8501/")).unwrap(), "https://[::1]:8501");
        assert_eq!(origin(&ConsulConfig { https: true, ..config("localhost") }).unwrap(), "https://localhost");
        for address in ["ftp://localhost", "http://localhost/v1", "http://me@localhost", ""] {
            assert!(origin(&config(address)).is_err(), "{address}");
        }
    }

    #[test]
    fn an_untrusted_job_never_gets_the_nodes_token() {
        let open = Consul::new(&config("localhost:1")).unwrap();
        assert_eq!(open.for_job(false).unwrap().headers[TOKEN], ANONYMOUS);
        let guarded = Consul::new(&ConsulConfig { token: Some("own".into()), ..config("localhost:1") }).unwrap();
        assert_eq!(guarded.for_job(true).unwrap().headers[TOKEN], "own");
        assert!(guarded.for_job(false).is_err());
    }
}
