//! A client of Vault's HTTP API. It has no token of its own: secrets are read only for a task.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use drover_model::input::InputAnswer;
use drover_protocol::outside::{ClientTls, ClientTlsError};
use hyper::header::{HOST, LOCATION};
use hyper::{Method, Request, StatusCode, Uri};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::network_access::NetworkAccess;
use crate::site::Site;
use crate::web::{self, Target};

const TIMEOUT: Duration = Duration::from_secs(30);
const DESCRIBE_RETRY: Duration = Duration::from_secs(5);
const DESCRIBE_EVERY: Duration = Duration::from_secs(10 * 60);
const ANSWER_BYTES_MAX: usize = 32 << 20;
const REFUSAL_CHARS_MAX: usize = 300;
/// A template's path may end in a query, such as `?version=2`.
const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.').remove(b'?').remove(b'=').remove(b'&');

#[derive(Debug, Clone)]
pub struct VaultConfig {
    pub address: String,
    pub trust: ClientTls,
    /// What its certificate must name, if not the address.
    pub server_name: Option<String>,
    pub namespace: Option<String>,
    /// Where its JWT login is mounted.
    pub auth_path: String,
    /// For a task that names none.
    pub default_role: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum BadVault {
    #[error("Vault's address is not http://host:port or https://host:port")]
    Address,
    #[error("Vault's TLS: {0}")]
    Trust(#[from] ClientTlsError),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum VaultError {
    #[error("Vault at {address} does not answer: {cause}")]
    Unreachable { address: String, cause: io::Error },
    #[error("Vault answers {status}: {reason}")]
    Refused { status: StatusCode, reason: String },
}

impl VaultError {
    /// Whether Vault has considered the request, and would say the same again.
    pub(crate) fn is_verdict(&self) -> bool {
        matches!(self, Self::Refused { status, .. } if matches!(status.as_u16(), 400..=405))
    }

    pub(crate) fn answer(&self) -> InputAnswer {
        match self {
            Self::Refused { status: StatusCode::NOT_FOUND, .. } => InputAnswer::Absent,
            _ if self.is_verdict() => InputAnswer::Denied(self.to_string()),
            _ => InputAnswer::Unreachable(self.to_string()),
        }
    }
}

pub(crate) struct Vault {
    pub config: VaultConfig,
    target: Target,
}

/// Vault, as one task sees it.
#[derive(Clone)]
pub(crate) struct Session {
    pub vault: Arc<Vault>,
    pub namespace: Option<String>,
    /// Empty before the login.
    pub token: String,
}

/// What a path is in.
pub(crate) enum Mount {
    /// A KV store of version 1.
    Plain,
    /// One of version 2, at this path.
    Versioned(String),
    Other,
}

impl Mount {
    /// As a KV store of version 2 needs it, with `part` after the mount; `None` if it is in no such store.
    pub(crate) fn versioned(&self, path: &str, part: &str) -> Option<String> {
        let Self::Versioned(top) = self else { return None };
        let rest = path.strip_prefix(top)?;
        let is_spelt_out = matches!(rest.split('/').nth(1), Some("data" | "metadata" | "subkeys"));
        Some(if is_spelt_out { path.to_owned() } else { format!("{top}/{part}{rest}") })
    }
}

impl Vault {
    /// It contacts nothing.
    pub(crate) fn new(config: VaultConfig) -> Result<Self, BadVault> {
        Ok(Self { target: target(&config, &config.address)?, config })
    }
}

/// Gives the node the attribute `vault.version`, which the jobs that Nomad hands out ask for.
pub(crate) async fn describe(site: &Site) -> Infallible {
    let Some(vault) = site.vault.clone() else { return std::future::pending().await };
    let stranger = Session { vault, namespace: None, token: String::new() };
    loop {
        let status = stranger.get("sys/seal-status").await.unwrap_or_default();
        if let Some(version) = status["version"].as_str() {
            site.redescribe(|node| drop(node.attributes.insert("vault.version".into(), version.into())));
        }
        sleep(if status.is_null() { DESCRIBE_RETRY } else { DESCRIBE_EVERY }).await;
    }
}

fn target(config: &VaultConfig, address: &str) -> Result<Target, BadVault> {
    let uri: Uri = address.parse().map_err(|_| BadVault::Address)?;
    let https = match uri.scheme_str() {
        Some("https") => true,
        Some("http") => false,
        _ => return Err(BadVault::Address),
    };
    let host = uri.host().ok_or(BadVault::Address)?.trim_matches(['[', ']']).to_owned();
    let name = config.server_name.as_ref().unwrap_or(&host).clone().try_into().map_err(|_| BadVault::Address)?;
    let tls = https.then(|| config.trust.config()).transpose()?.map(|tls| (Arc::new(tls), name));
    Ok(Target { host, port: uri.port_u16().unwrap_or(if https { 443 } else { 80 }), tls, access: NetworkAccess::Node })
}

impl Session {
    pub(crate) async fn get(&self, path: &str) -> Result<Value, VaultError> {
        self.call(Method::GET, path, Bytes::new()).await
    }

    pub(crate) async fn put(&self, path: &str, body: &Value) -> Result<Value, VaultError> {
        self.call(Method::PUT, path, body.to_string().into()).await
    }

    pub(crate) async fn mount(&self, path: &str) -> Result<Mount, VaultError> {
        let path = path.split('?').next().unwrap_or(path);
        let mount = match self.get(&format!("sys/internal/ui/mounts/{path}")).await {
            Err(error) if error.is_verdict() => Value::Null,
            found => found?["data"].take(),
        };
        Ok(match mount["path"].as_str() {
            Some(top) if mount["options"]["version"] == "2" => Mount::Versioned(top.trim_end_matches('/').into()),
            _ if mount["type"] == "kv" || mount["type"] == "generic" => Mount::Plain,
            _ => Mount::Other,
        })
    }

    /// Returns when the token must be replaced.
    pub(crate) async fn keep_token(&self, length: Duration, renewable: bool) {
        let renew =
            || async { Ok(seconds(&self.put("auth/token/renew-self", &json!({})).await?["auth"]["lease_duration"])) };
        keep_renewed(length, renewable, renew).await;
    }

    /// It ends the token's leases too.
    pub(crate) async fn revoke(&self) -> Result<(), VaultError> {
        self.put("auth/token/revoke-self", &json!({})).await.map(drop)
    }

    async fn call(&self, method: Method, path: &str, body: Bytes) -> Result<Value, VaultError> {
        let Vault { config, target: own } = &*self.vault;
        let send = async |target: &Target| {
            let uri = format!("/v1/{}", utf8_percent_encode(path, ESCAPED));
            let mut request = Request::builder().method(&method).uri(uri).header(HOST, target.authority());
            for (name, value) in [("x-vault-token", Some(&self.token)), ("x-vault-namespace", self.namespace.as_ref())]
            {
                request = value.into_iter().filter(|it| !it.is_empty()).fold(request, |to, it| to.header(name, it));
            }
            let request = request.body(body.clone()).map_err(io::Error::other)?;
            web::exchange(target.connect().await?, request, ANSWER_BYTES_MAX).await
        };
        let talk = async {
            let answer = send(own).await?;
            // A standby that does not forward names the active server.
            let place = answer.headers().get(LOCATION).filter(|_| answer.status() == StatusCode::TEMPORARY_REDIRECT);
            let active = place.and_then(|place| target(config, place.to_str().ok()?).ok());
            match active.filter(|active| active.tls.is_some() >= own.tls.is_some()) {
                Some(active) => send(&active).await,
                None => Ok(answer),
            }
        };
        let unreachable = |cause| VaultError::Unreachable { address: config.address.clone(), cause };
        let answer = timeout(TIMEOUT, talk).await.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(unreachable)?;
        match (answer.status(), serde_json::from_slice::<Value>(answer.body())) {
            (StatusCode::NO_CONTENT, _) => Ok(Value::Null),
            (status, json) if status.is_success() => {
                json.map_err(|_| unreachable(io::Error::other("that is not JSON")))
            }
            (status, json) => {
                let json = json.unwrap_or_default();
                let errors = json["errors"].as_array().into_iter().flatten().filter_map(Value::as_str);
                let reason = errors.flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ");
                Err(VaultError::Refused { status, reason: reason.chars().take(REFUSAL_CHARS_MAX).collect() })
            }
        }
    }
}

/// A token or a lease is replaced when one part in this many of its time is left.
const MARGIN: u32 = 8;

/// How long a process may go on with a token or a lease of this `length` once that has been replaced.
pub(crate) fn patience_with_lease(length: Duration) -> Duration {
    length / MARGIN / 2
}

/// Renews a token or a lease of this `length` until it nears an end that Vault will not put off.
///
/// `renew` gives the time that is left. While Vault is away it is tried again, and after a refusal this returns at once.
pub(crate) async fn keep_renewed<F>(length: Duration, renewable: bool, renew: impl Fn() -> F)
where
    F: Future<Output = Result<Duration, VaultError>>,
{
    const RETRY_MAX: Duration = Duration::from_secs(30);
    let margin = length / MARGIN;
    let (mut end, mut pause) = (Instant::now() + length, length / 2);
    while renewable && Instant::now() + pause < end - margin {
        sleep(pause).await;
        match renew().await {
            Ok(left) => (end, pause) = (Instant::now() + left, (left / 2).max(margin)),
            Err(error) if error.is_verdict() => return,
            Err(_) => pause = margin.min(RETRY_MAX),
        }
    }
    sleep_until(end - margin).await;
}

/// Tries a revocation for some minutes, unless Vault gives its verdict.
pub(crate) async fn insist<F>(attempt: impl Fn() -> F) -> Result<(), VaultError>
where
    F: Future<Output = Result<(), VaultError>>,
{
    const TRIES: u32 = 10;
    const PAUSE: Duration = Duration::from_secs(15);

    for _ in 1..TRIES {
        match attempt().await {
            Err(error) if !error.is_verdict() => sleep(PAUSE).await,
            outcome => return outcome,
        }
    }
    attempt().await
}

/// A number of seconds in one of Vault's answers. It is cut to a length that can be added to any time.
pub(crate) fn seconds(json: &Value) -> Duration {
    Duration::from_secs(json.as_u64().unwrap_or(0).min(u32::MAX.into()))
}
