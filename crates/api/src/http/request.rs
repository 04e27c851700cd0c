//! A request's parameters, credentials and body.

use std::fmt::Display;
use std::str::FromStr;
use std::sync::OnceLock;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use drover_model::job::Nanos;
use drover_model::variable::VariableKey;
use drover_model::{DEFAULT_NAMESPACE, JobKey};
use drover_wire::decode::parameters;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::provenance::Provenance;
use crate::error::{Error, Result};

pub(crate) const FLEET_PREFIX: &str = "/fleet/v1";
const OLD_FLEET_PREFIX: &str = "/v1-alpha";

/// Enough for the largest job, together with the file that it was read from.
const BODY_BYTES_MAX: usize = 8 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);
/// How long the rest of an unwanted body is read and thrown away.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Request {
    pub head: Parts,
    /// What the path names, such as a job's id.
    pub subject: String,
    pub provenance: Provenance,
    pub audit_object: OnceLock<AuditObject>,
    parameters: Vec<(String, String)>,
    password: Option<Vec<u8>>,
    payload: Mutex<Payload>,
}

/// What a request turned out to change, for the audit trail. Its path does not always say.
pub(crate) struct AuditObject {
    pub namespace: Option<String>,
    /// The kind and the name, as in `job web`.
    pub name: String,
}

/// A body is left unread until its request is allowed, and then kept in case another server must be asked.
enum Payload {
    Unread(Body),
    Read(Bytes),
    Taken,
}

impl Request {
    pub(crate) fn new(head: Parts, body: Body, provenance: Provenance) -> Self {
        let parameters = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
        let password = fleet_password(&head);
        let payload = Mutex::new(Payload::Unread(body));
        Self { head, subject: String::new(), provenance, audit_object: OnceLock::new(), parameters, password, payload }
    }

    pub(crate) fn parameters(&self) -> &[(String, String)] {
        &self.parameters
    }

    fn first(&self, name: &str) -> Option<&str> {
        self.parameters.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    /// One of the parameters that many endpoints share. Clients send an empty parameter to mean none.
    pub(crate) fn parameter(&self, name: &str) -> Option<&str> {
        self.first(name).filter(|value| !value.is_empty())
    }

    pub(crate) fn parsed<T: FromStr<Err: Display>>(&self, name: &'static str) -> Result<Option<T>> {
        Ok(self.parameter(name).map(|text| parameters::parse(name, text)).transpose()?)
    }

    pub(crate) fn flag(&self, name: &'static str) -> Result<bool> {
        Ok(self.first(name).map_or(Ok(false), |text| parameters::parse_flag(name, text))?)
    }

    /// How long a blocking query may wait for a change. Zero for any other request.
    pub(crate) fn wait_time(&self) -> Result<Duration> {
        const DEFAULT: Duration = Duration::from_mins(5);
        const MAX: Duration = Duration::from_mins(10);
        let wait = self.parameter("wait").map(str::parse).transpose();
        let wait = wait.map_err(|error| Error::invalid(format_args!("`wait`: {error}")))?;
        Ok(match (self.parsed("index")?, wait) {
            (None | Some(0u64), _) => Duration::ZERO,
            (Some(_), None | Some(Nanos::ZERO)) => DEFAULT,
            (Some(_), Some(Nanos(wait))) => wait.min(MAX),
        })
    }

    pub(crate) fn prefix(&self) -> &str {
        self.parameter("prefix").unwrap_or_default()
    }

    pub(crate) fn namespace(&self) -> &str {
        self.parameter("namespace").unwrap_or(DEFAULT_NAMESPACE)
    }

    /// The subject, as a job.
    pub(crate) fn job_key(&self) -> JobKey {
        JobKey::new(self.namespace(), &self.subject)
    }

    /// The subject, as a variable.
    pub(crate) fn variable_key(&self) -> VariableKey {
        VariableKey::new(self.namespace(), &self.subject)
    }

    /// The subject, as an id.
    pub(crate) fn id<T: FromStr<Err: Display>>(&self) -> Result<T> {
        self.subject.parse().map_err(Error::invalid)
    }

    /// The secret of the caller's token.
    pub(crate) fn secret(&self) -> Option<&[u8]> {
        let value = |name: &str| Some(self.head.headers.get(name)?.as_bytes()).filter(|value| !value.is_empty());
        value("x-nomad-token").or(self.password.as_deref()).or_else(|| {
            let (scheme, secret) = value(header::AUTHORIZATION.as_str())?.split_at_checked("Bearer ".len())?;
            scheme.eq_ignore_ascii_case(b"Bearer ").then(|| secret.trim_ascii())
        })
    }

    /// The whole body.
    pub(crate) async fn bytes(&self) -> Result<Bytes> {
        let mut payload = self.payload.lock().await;
        match &mut *payload {
            Payload::Read(bytes) => Ok(bytes.clone()),
            Payload::Taken => Err(upload_interrupted()),
            Payload::Unread(body) => {
                let bytes = read_body(body, BODY_BYTES_MAX, BODY_TIMEOUT).await?;
                *payload = Payload::Read(bytes.clone());
                Ok(bytes)
            }
        }
    }

    /// The body as a stream, for the few that are too large to keep. A second call fails.
    pub(crate) async fn upload(&self) -> Result<Body> {
        match std::mem::replace(&mut *self.payload.lock().await, Payload::Taken) {
            Payload::Unread(body) => Ok(body),
            Payload::Read(bytes) => Ok(bytes.into()),
            Payload::Taken => Err(upload_interrupted()),
        }
    }
}

/// Closing a connection with data unread resets it, and the client would then never see why it was refused.
impl Drop for Request {
    fn drop(&mut self) {
        if let Payload::Unread(mut body) = std::mem::replace(self.payload.get_mut(), Payload::Taken)
            && !body.is_end_stream()
        {
            tokio::spawn(timeout(DISCARD_TIMEOUT, async move { while let Some(Ok(_)) = body.frame().await {} }));
        }
    }
}

fn upload_interrupted() -> Error {
    Error::new(StatusCode::SERVICE_UNAVAILABLE, "the leader changed during the upload, and nothing was done: try again")
}

pub(crate) async fn read_body(body: &mut Body, limit: usize, time_limit: Duration) -> Result<Bytes> {
    let too_large = || Error::new(StatusCode::PAYLOAD_TOO_LARGE, format_args!("the body is over {} MiB", limit >> 20));
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large());
    }
    match timeout(time_limit, Limited::new(body, limit).collect()).await {
        Ok(Ok(collected)) => Ok(collected.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(error)) => Err(Error::invalid(format_args!("the body could not be read: {error}"))),
        Err(_) => Err(Error::new(StatusCode::REQUEST_TIMEOUT, format_args!("the body took over {time_limit:?}"))),
    }
}

/// What follows the prefix, if `path` belongs to fleet's API.
pub(crate) fn fleet_path(path: &str) -> Option<&str> {
    let rest = path.strip_prefix(FLEET_PREFIX).or(path.strip_prefix(OLD_FLEET_PREFIX))?;
    (rest.is_empty() || rest.starts_with('/')).then_some(rest)
}

/// fleetctl can send a token only as the password in its endpoint's URL.
fn fleet_password(head: &Parts) -> Option<Vec<u8>> {
    fleet_path(head.uri.path())?;
    let (scheme, encoded) = head.headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let pair = BASE64_STANDARD.decode(encoded.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    pair.splitn(2, |&byte| byte == b':').nth(1).map(<[u8]>::to_vec)
}
