//! Reaches Vault, with a task's token or none.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use drover_http::header::LOCATION;
use drover_http::{
    Client, ClientTls, ClientTlsError, Method, Options, Proxies, Request, Response, StatusCode, Uri, host_and_port,
    is_server_name,
};
use drover_model::input::InputAnswer;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use tokio::time::timeout;

const TIMEOUT: Duration = Duration::from_secs(30);
const RESPONSE_BYTES_MAX: usize = 32 << 20;
const REASON_CHARS_MAX: usize = 300;
/// A template's path may end in a query, such as `?version=2`.
const ESCAPED_IN_PATH: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.').remove(b'?').remove(b'=').remove(b'&');

/// The node's `vault` settings.
#[derive(Debug, Clone)]
pub struct VaultConfig {
    pub address: String,
    pub tls: ClientTls,
    /// The name to expect in Vault's certificate, if not the address.
    pub server_name: Option<String>,
    pub namespace: Option<String>,
    /// Where the JWT auth method is mounted.
    pub auth_path: String,
    /// The role of a task that names none.
    pub default_role: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum VaultConfigError {
    #[error("Vault's address is not http://host:port or https://host:port, with or without a path")]
    Address,
    #[error("Vault's TLS: {0}")]
    Tls(#[from] ClientTlsError),
}

#[derive(Debug, thiserror::Error)]
pub enum VaultError {
    #[error("Vault at {address} does not answer: {cause}")]
    Unreachable { address: String, cause: io::Error },
    #[error("Vault answers {status}: {reason}")]
    Refused { status: StatusCode, reason: String },
}

impl VaultError {
    /// Whether Vault has considered the request, and would say the same again.
    pub fn is_permanent(&self) -> bool {
        matches!(self, Self::Refused { status, .. } if matches!(status.as_u16(), 400..=405))
    }

    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Refused { status: StatusCode::NOT_FOUND, .. })
    }

    /// This error, as the answer to a template's query.
    pub fn to_answer(&self) -> InputAnswer {
        if self.is_not_found() {
            InputAnswer::Absent
        } else if self.is_permanent() {
            InputAnswer::Denied(self.to_string())
        } else {
            InputAnswer::Unreachable(self.to_string())
        }
    }
}

/// A Vault cluster. Clones share their connections.
#[derive(Clone)]
pub struct Vault {
    config: Arc<VaultConfig>,
    origin: Origin,
    http: Client,
}

#[derive(Debug, Clone, PartialEq)]
struct Origin {
    is_https: bool,
    authority: String,
    /// The path that comes before `/v1/`, as under a proxy. It is empty, or starts with a slash.
    prefix: String,
}

impl Origin {
    fn parse(address: &str, config: &VaultConfig) -> Option<Self> {
        let url: Uri = address.parse().ok()?;
        let scheme = url.scheme_str().filter(|scheme| matches!(*scheme, "http" | "https"))?;
        let (host, port) = host_and_port(&url).ok()?;
        let authority = format!("{}:{port}", url.host()?);
        // A standby's redirect is to a whole URL of the API.
        let prefix = url.path().split("/v1/").next().unwrap_or_default().trim_end_matches('/').to_owned();
        is_server_name(config.server_name.as_deref().unwrap_or(host)).then_some(Self {
            is_https: scheme == "https",
            authority,
            prefix,
        })
    }

    fn url(&self, path: &str) -> String {
        let scheme = if self.is_https { "https" } else { "http" };
        format!("{scheme}://{}{}/v1/{}", self.authority, self.prefix, utf8_percent_encode(path, ESCAPED_IN_PATH))
    }
}

impl Vault {
    /// Reads the TLS files, and contacts nothing.
    pub fn new(config: VaultConfig) -> Result<Self, VaultConfigError> {
        let has_user_or_query = config.address.contains(['@', '?']);
        let origin =
            Origin::parse(&config.address, &config).filter(|_| !has_user_or_query).ok_or(VaultConfigError::Address)?;
        let http = Client::new(Options {
            tls: config.tls.clone(),
            server_name: config.server_name.clone(),
            proxies: Proxies::from_env(),
            ..Options::default()
        });
        if origin.is_https {
            http.load_tls()?;
        }
        Ok(Self { config: Arc::new(config), origin, http })
    }

    pub fn config(&self) -> &VaultConfig {
        &self.config
    }

    /// A session with no token yet, in one of Vault's namespaces.
    pub fn session(&self, namespace: Option<String>) -> Session {
        Session { vault: self.clone(), namespace, token: String::new() }
    }

    /// Vault's version, which it gives to anyone.
    pub async fn version(&self) -> Result<Option<String>, VaultError> {
        Ok(self.session(None).get("sys/seal-status").await?["version"].as_str().map(str::to_owned))
    }

    /// The active server that a standby redirects to. A redirect never takes the token from HTTPS to HTTP.
    fn active_server(&self, response: &Response<Vec<u8>>) -> Option<Origin> {
        let location = response.headers().get(LOCATION).filter(|_| response.status() == StatusCode::TEMPORARY_REDIRECT);
        Origin::parse(location?.to_str().ok()?, &self.config).filter(|active| active.is_https || !self.origin.is_https)
    }

    fn unreachable(&self, cause: io::Error) -> VaultError {
        VaultError::Unreachable { address: self.config.address.clone(), cause }
    }
}

/// Vault, as one task sees it.
#[derive(Clone)]
pub struct Session {
    pub(crate) vault: Vault,
    pub namespace: Option<String>,
    /// Empty before the login.
    pub token: String,
}

impl Session {
    /// The same session, with another token.
    pub fn with_token(&self, token: &str) -> Self {
        Self { token: token.to_owned(), ..self.clone() }
    }

    pub(crate) async fn get(&self, path: &str) -> Result<Value, VaultError> {
        self.call(Method::GET, path, Bytes::new()).await
    }

    pub(crate) async fn put(&self, path: &str, body: &Value) -> Result<Value, VaultError> {
        self.call(Method::PUT, path, body.to_string().into()).await
    }

    async fn call(&self, method: Method, path: &str, body: Bytes) -> Result<Value, VaultError> {
        let vault = &self.vault;
        let exchange = async {
            let response = self.send(&vault.origin, &method, path, &body).await?;
            match vault.active_server(&response) {
                Some(active) => self.send(&active, &method, path, &body).await,
                None => Ok(response),
            }
        };
        let response = timeout(TIMEOUT, exchange).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        let response = response.map_err(|cause| vault.unreachable(cause))?;
        let json = serde_json::from_slice::<Value>(response.body());
        match response.status() {
            StatusCode::NO_CONTENT => Ok(Value::Null),
            status if status.is_success() => json.map_err(|_| vault.unreachable(io::Error::other("that is not JSON"))),
            status => Err(VaultError::Refused { status, reason: reason(&json.unwrap_or_default()) }),
        }
    }

    async fn send(&self, origin: &Origin, method: &Method, path: &str, body: &Bytes) -> io::Result<Response<Vec<u8>>> {
        let mut request = Request::builder().method(method).uri(origin.url(path));
        let namespace = self.namespace.as_deref().unwrap_or_default();
        for (name, value) in [("x-vault-token", self.token.as_str()), ("x-vault-namespace", namespace)] {
            if !value.is_empty() {
                request = request.header(name, value);
            }
        }
        let request = request.body(body.clone()).map_err(io::Error::other)?;
        Ok(self.vault.http.fetch(request, RESPONSE_BYTES_MAX).await?)
    }
}

/// The `errors` of a refusal, on one line.
fn reason(body: &Value) -> String {
    let errors = body["errors"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let words: Vec<_> = errors.flat_map(str::split_whitespace).collect();
    words.join(" ").chars().take(REASON_CHARS_MAX).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_standby_is_followed_but_never_from_https_to_http() {
        let active = |own: &str, location: &str| {
            let config = VaultConfig {
                address: own.into(),
                tls: ClientTls { skip_verify: true, ..ClientTls::default() },
                server_name: None,
                namespace: None,
                auth_path: String::new(),
                default_role: None,
            };
            let response = Response::builder().status(307).header(LOCATION, location).body(Vec::new()).unwrap();
            Some(Vault::new(config).unwrap().active_server(&response)?.url("a b?c=d"))
        };
        assert_eq!(active("http://a.test", "https://b.test/v1/x").unwrap(), "https://b.test:443/v1/a%20b?c=d");
        assert_eq!(active("http://a.test", "http://[::1]:8200/").unwrap(), "http://[::1]:8200/v1/a%20b?c=d");
        assert_eq!(active("http://a.test", "http://b.test/p/v1/x").unwrap(), "http://b.test:80/p/v1/a%20b?c=d");
        assert_eq!(active("https://a.test", "http://b.test/v1/x"), None);
    }
}
