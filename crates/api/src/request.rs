//! A request's parameters and body.

use std::fmt::Display;
use std::str::FromStr;
use std::sync::OnceLock;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, header};
use drover_model::{DEFAULT_NAMESPACE, JobKey};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::error::{Error, Result};
use crate::fields::Fields;
use crate::guard::Provenance;
use crate::load::{Lane, READS};

/// Room for the largest job beside the file that it was read from.
const BODY_BYTES_MAX: usize = 8 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);
pub(crate) const UPLOAD_TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// How long the rest of an unwanted body is read and thrown away.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Request {
    pub head: Parts,
    /// What the path names: a job's id, say.
    pub subject: String,
    pub provenance: Provenance,
    /// What it turned out to change, for the audit trail.
    pub object: OnceLock<crate::audit::Object>,
    /// Where its body is read.
    pub lane: &'static Lane,
    parameters: Vec<(String, String)>,
    password: Option<Vec<u8>>,
    payload: Mutex<Payload>,
}

/// A body is left unread until its request is allowed, and then kept in case another server must be asked.
enum Payload {
    Unread(Body),
    Read(Bytes),
    Gone,
}

impl Request {
    pub(crate) fn new(head: Parts, body: Body, provenance: Provenance) -> Self {
        let parameters = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
        let password = crate::endpoints::fleet::password(&head);
        Self {
            head,
            subject: String::new(),
            provenance,
            object: OnceLock::new(),
            lane: &READS,
            parameters,
            password,
            payload: Mutex::new(Payload::Unread(body)),
        }
    }

    pub(crate) fn is_read(&self) -> bool {
        matches!(self.head.method, Method::GET | Method::HEAD)
    }

    pub(crate) fn parameters(&self) -> &[(String, String)] {
        &self.parameters
    }

    /// Every value of a parameter.
    pub(crate) fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.parameters.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    /// Clients send an empty parameter to mean none.
    pub(crate) fn text(&self, name: &str) -> Option<&str> {
        self.all(name).next().filter(|value| !value.is_empty())
    }

    pub(crate) fn parsed<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>> {
        let parse = |text: &str| text.parse().map_err(|error| Error::invalid(format_args!("`{name}={text}`: {error}")));
        self.text(name).map(parse).transpose()
    }

    pub(crate) fn required<T: FromStr<Err: Display>>(&self, name: &str) -> Result<T> {
        self.parsed(name)?.ok_or_else(|| Error::invalid(format_args!("the parameter `{name}` is required")))
    }

    /// A bare `?name` is true.
    pub(crate) fn flag_or(&self, name: &str, default: bool) -> Result<bool> {
        match self.all(name).next().map(str::to_ascii_lowercase).as_deref() {
            None => Ok(default),
            Some("" | "1" | "t" | "true") => Ok(true),
            Some("0" | "f" | "false") => Ok(false),
            Some(other) => Err(Error::invalid(format_args!("`{name}={other}`: expected true or false"))),
        }
    }

    pub(crate) fn flag(&self, name: &str) -> Result<bool> {
        self.flag_or(name, false)
    }

    pub(crate) fn prefix(&self) -> &str {
        self.text("prefix").unwrap_or_default()
    }

    pub(crate) fn namespace(&self) -> &str {
        self.text("namespace").unwrap_or(DEFAULT_NAMESPACE)
    }

    pub(crate) fn job(&self) -> JobKey {
        JobKey::new(self.namespace(), &self.subject)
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

    pub(crate) async fn bytes(&self) -> Result<Bytes> {
        let mut payload = self.payload.lock().await;
        match &mut *payload {
            Payload::Read(bytes) => Ok(bytes.clone()),
            Payload::Gone => Err(gone()),
            Payload::Unread(body) => {
                let bytes = read(body, BODY_BYTES_MAX, BODY_TIMEOUT).await?;
                *payload = Payload::Read(bytes.clone());
                Ok(bytes)
            }
        }
    }

    /// The body as a JSON object, whatever its `Content-Type`.
    pub(crate) async fn fields(&self) -> Result<Fields> {
        let bytes = self.bytes().await?;
        self.lane.run(move || Fields::parse(&bytes)).await
    }

    /// The body, for the few that are too large to keep. It can be had once.
    pub(crate) async fn upload(&self) -> Result<Body> {
        match std::mem::replace(&mut *self.payload.lock().await, Payload::Gone) {
            Payload::Unread(body) => Ok(body),
            Payload::Read(bytes) => Ok(bytes.into()),
            Payload::Gone => Err(gone()),
        }
    }
}

/// Closing a connection with data unread resets it, and the client would then never see why it was refused.
impl Drop for Request {
    fn drop(&mut self) {
        if let Payload::Unread(mut body) = std::mem::replace(self.payload.get_mut(), Payload::Gone)
            && !body.is_end_stream()
        {
            tokio::spawn(timeout(DISCARD_TIMEOUT, async move { while let Some(Ok(_)) = body.frame().await {} }));
        }
    }
}

fn gone() -> Error {
    Error::new(StatusCode::SERVICE_UNAVAILABLE, "the leader changed during the upload, and nothing was done: try again")
}

pub(crate) async fn read(body: &mut Body, limit: usize, patience: Duration) -> Result<Bytes> {
    let too_large = || Error::new(StatusCode::PAYLOAD_TOO_LARGE, format_args!("the body is over {} MiB", limit >> 20));
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large());
    }
    match timeout(patience, Limited::new(body, limit).collect()).await {
        Ok(Ok(collected)) => Ok(collected.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(error)) => Err(Error::invalid(format_args!("the body could not be read: {error}"))),
        Err(_) => Err(Error::new(StatusCode::REQUEST_TIMEOUT, format_args!("the body took over {patience:?}"))),
    }
}
