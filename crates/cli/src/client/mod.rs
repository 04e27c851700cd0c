//! Requests to an agent's HTTP API.

mod endpoint;
mod fleet;
mod raw;
pub mod saved_token;
mod tls;
mod transport;

use std::fmt::Display;
use std::io::{BufReader, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use clap::Args;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::pki_types::CertificateDer;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tungstenite::client::IntoClientRequest;
use tungstenite::{HandshakeError, WebSocket};
use ureq::http::{HeaderMap, HeaderValue, Method, Response, StatusCode};
use ureq::unversioned::resolver::DefaultResolver;

pub use endpoint::Stream;
pub use fleet::FleetConnection;

use super::{nomad_variable, variable};
use endpoint::Endpoint;

pub const DEFAULT_ADDRESS: &str = "http://127.0.0.1:4646";
const TOKEN_HEADER: &str = "x-nomad-token";
/// Longer than an agent takes to answer or to give up.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(120);
/// For how long a command that follows something goes without an answer.
const OUTAGE_MAX: Duration = Duration::from_secs(60);
const UPLOAD_CHUNK_BYTES: usize = 256 << 10;
const ANSWER_BYTES_MAX: u64 = 4 << 30;
/// A conflict comes with the variable that stands in the way.
const REFUSAL_BYTES_MAX: u64 = 1 << 20;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// An API path, in which each `{}` stands for a name that may hold any character.
#[macro_export]
macro_rules! escaped_path {
    ($pattern:literal $(, $name:expr)+) => { format!($pattern $(, $crate::client::escaped(&$name))+) };
}
pub use escaped_path as path;

pub fn escaped(text: &impl Display) -> String {
    utf8_percent_encode(&text.to_string(), RESERVED).to_string()
}

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The agent's API [env: DROVER_ADDR] [default: http://127.0.0.1:4646]
    #[arg(long, global = true, hide_short_help = true, value_name = "URL")]
    address: Option<String>,
    /// The secret of an API token [env: DROVER_TOKEN]
    #[arg(long, global = true, hide_short_help = true)]
    token: Option<String>,
    /// The namespace, or * for all [env: DROVER_NAMESPACE]
    #[arg(long, global = true, hide_short_help = true)]
    pub namespace: Option<String>,
    /// The region [env: DROVER_REGION]
    #[arg(long, global = true, hide_short_help = true)]
    region: Option<String>,
    #[command(flatten)]
    tls: tls::Trust,
}

impl Connection {
    pub fn namespace(&self) -> Option<String> {
        self.namespace.clone().or_else(|| variable("NAMESPACE"))
    }

    /// Whether the user has said where the agent is.
    pub fn is_named(&self) -> bool {
        self.address.is_some() || variable("ADDR").is_some()
    }

    fn region(&self) -> Option<String> {
        self.region.clone().or_else(|| variable("REGION"))
    }
}

/// The agent understood the request, and would not or could not do it.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub status: StatusCode,
    message: String,
}

#[derive(Clone)]
pub struct Client {
    agent: ureq::Agent,
    endpoint: Arc<Endpoint>,
    token: Option<HeaderValue>,
    pub namespace: Option<String>,
    region: Option<String>,
}

impl Client {
    pub fn new(connection: &Connection) -> Result<Self> {
        let address = connection.address.clone().or_else(|| variable("ADDR"));
        let endpoint = Endpoint::new(address.as_deref().unwrap_or(DEFAULT_ADDRESS), &connection.tls)?;
        let token = connection.token.clone().or_else(|| variable("TOKEN")).or_else(|| saved_token::read(&endpoint.url));
        Ok(Self { namespace: connection.namespace(), region: connection.region(), ..Self::to(endpoint, token)? })
    }

    /// A client of an agent in this process, whatever the environment says.
    pub fn local(address: &str, token: Option<String>) -> Result<Self> {
        Self::to(Endpoint::new(address, &tls::Trust::default())?, token)
    }

    /// A client of a Nomad, which is told nothing that is meant for drover.
    pub fn of_nomad(address: &str, token: Option<String>) -> Result<Self> {
        let client =
            Self::to(Endpoint::new(address, &tls::Trust::of_nomad())?, token.or_else(|| nomad_variable("TOKEN")))?;
        Ok(Self { region: nomad_variable("REGION"), ..client })
    }

    /// A client of the same port at another host. The user has not named that, so it gets no token.
    pub fn sibling(&self, connection: &Connection, host: &str) -> Result<Self> {
        Self::to(Endpoint::new(&self.endpoint.url_at(host), &connection.tls)?, None)
    }

    pub fn has_token(&self) -> bool {
        self.token.is_some()
    }

    pub fn url(&self) -> &str {
        &self.endpoint.url
    }

    /// The agent's own, if it speaks TLS.
    pub fn certificate(&self) -> Result<Option<CertificateDer<'static>>> {
        Ok(match self.endpoint.connect().map_err(|error| self.endpoint.unreachable(error))? {
            Stream::Tls(stream) => stream.conn.peer_certificates().and_then(<[_]>::first).cloned(),
            Stream::Plain(_) => None,
        })
    }

    fn to(endpoint: Endpoint, token: Option<String>) -> Result<Self> {
        // It is often the whole of a file.
        let token = token.map(|token| token.trim_start_matches('\u{feff}').trim().parse());
        let token = token.transpose().context("the token is not well formed")?;
        // A proxy or a redirect would hand the token to a host that the user did not name.
        let config = ureq::Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
        let config = config.timeout_recv_response(Some(ANSWER_TIMEOUT)).build();
        let endpoint = Arc::new(endpoint);
        let agent = ureq::Agent::with_parts(config, transport::Dialer(endpoint.clone()), DefaultResolver::default());
        Ok(Self { agent, endpoint, token, namespace: None, region: None })
    }

    /// A job that names its region overrides the flag and the environment.
    pub fn for_job(&self, job: &drover_model::Job) -> Self {
        Self { region: job.region.clone().or_else(|| self.region.clone()), ..self.in_namespace(&job.namespace) }
    }

    pub fn in_namespace(&self, namespace: &str) -> Self {
        Self { namespace: Some(namespace.to_owned()), ..self.clone() }
    }

    pub fn get(&self, path: impl Into<String>) -> Request<'_> {
        self.request(Method::GET, path.into(), None)
    }

    pub fn put(&self, path: impl Into<String>, body: Value) -> Request<'_> {
        self.request(Method::PUT, path.into(), Some(("application/json", body.to_string().into_bytes())))
    }

    pub fn upload(&self, path: impl Into<String>, bytes: Vec<u8>) -> Request<'_> {
        self.request(Method::PUT, path.into(), Some(("application/octet-stream", bytes)))
    }

    /// Sends content of any length as it is read, and waits for as long as the agent takes over it.
    pub fn upload_from(&self, path: impl Into<String>, content: &mut dyn Read) -> Result<()> {
        let request = self.request(Method::PUT, path.into(), None);
        let head = request.head().header("content-type", "application/octet-stream");
        let mut content = BufReader::with_capacity(UPLOAD_CHUNK_BYTES, content);
        let request = self.agent.configure_request(head.body(ureq::SendBody::from_reader(&mut content))?);
        let response = self.agent.run(request.timeout_recv_response(None).build());
        Self::success(response.map_err(|error| self.endpoint.unreachable(error.into_io()))?).map(drop)
    }

    pub fn delete(&self, path: impl Into<String>) -> Request<'_> {
        self.request(Method::DELETE, path.into(), None)
    }

    fn request(&self, method: Method, target: String, body: Option<Body>) -> Request<'_> {
        let request = Request { client: self, method, target, body };
        request.maybe("namespace", self.namespace.as_ref()).maybe("region", self.region.as_ref())
    }

    fn success(response: Response<ureq::Body>) -> Result<Response<ureq::Body>> {
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let mut body = Vec::new();
        response.into_body().into_reader().take(REFUSAL_BYTES_MAX).read_to_end(&mut body)?;
        Err(Self::refusal(status, &body))
    }

    fn refusal(status: StatusCode, body: &[u8]) -> anyhow::Error {
        let in_json = serde_json::from_slice(body)
            .ok()
            .and_then(|json: Value| Some(json["error"]["message"].as_str().or(json["Conflict"].as_str())?.to_owned()));
        let said = in_json.unwrap_or_else(|| String::from_utf8_lossy(body).trim().to_owned());
        let message = if said.is_empty() { format!("the agent answered {status}") } else { said };
        Refusal { status, message }.into()
    }
}

#[derive(Clone)]
#[must_use]
pub struct Request<'a> {
    client: &'a Client,
    method: Method,
    /// The path and the query.
    target: String,
    body: Option<Body>,
}

/// The type of a request's content, and the content.
type Body = (&'static str, Vec<u8>);

/// An answer, with what its headers say of the list that it is part of.
pub struct Page {
    pub value: Value,
    pub next_token: Option<String>,
    index: u64,
}

impl Request<'_> {
    pub fn query(mut self, name: &str, value: impl Display) -> Self {
        let separator = if self.target.contains('?') { '&' } else { '?' };
        self.target += &format!("{separator}{name}={}", escaped(&value));
        self
    }

    pub fn maybe(self, name: &str, value: Option<impl Display>) -> Self {
        match value {
            Some(value) => self.query(name, value),
            None => self,
        }
    }

    pub fn flag(self, name: &str, on: bool) -> Self {
        self.maybe(name, on.then_some(true))
    }

    /// Sends the request, for the sake of what it does.
    pub fn send(self) -> Result<()> {
        self.response().map(drop)
    }

    pub fn value(self) -> Result<Value> {
        Ok(self.page()?.value)
    }

    pub fn read<T: DeserializeOwned>(self) -> Result<T> {
        decode(self.value()?)
    }

    /// As `read`, but what does not exist is `None`.
    pub fn find<T: DeserializeOwned>(self) -> Result<Option<T>> {
        unless_missing(self.read())
    }

    /// Reads once the answer differs from the one that gave `index`, or after `patience`. Index 0 does not wait.
    pub fn changed<T: DeserializeOwned>(self, index: &mut u64, patience: Duration) -> Result<T> {
        let request = self.query("index", *index).query("wait", format_args!("{}ms", patience.as_millis()));
        // What is being followed goes on through an election, a busy spell or a restart, so the following does too.
        let mut failing_since = None;
        let mut may_pass = |error: &anyhow::Error| {
            error.downcast_ref().is_none_or(Refusal::may_pass)
                && failing_since.get_or_insert_with(Instant::now).elapsed() < OUTAGE_MAX
        };
        let page = loop {
            match request.clone().page() {
                Err(error) if *index > 0 && may_pass(&error) => {}
                answer => break answer?,
            }
            std::thread::sleep(Duration::from_secs(1));
        };
        *index = page.index.max(1);
        decode(page.value)
    }

    pub fn page(self) -> Result<Page> {
        let response = self.response()?;
        let header =
            |name| response.headers().get(name).and_then(|value| value.to_str().ok()).filter(|text| !text.is_empty());
        let index = header("x-nomad-index").and_then(|index| index.parse().ok()).unwrap_or(0);
        let next_token = header("x-nomad-nexttoken").map(str::to_owned);
        let bytes = response
            .into_body()
            .into_with_config()
            .limit(ANSWER_BYTES_MAX)
            .read_to_vec()
            .context("the answer broke off")?;
        let value =
            if bytes.is_empty() { Value::Null } else { serde_json::from_slice(&bytes).context(NOT_AN_AGENT)? };
        Ok(Page { value, next_token, index })
    }

    /// The answer whatever its status, with the time that the agent's clock showed.
    pub fn dated(self) -> Result<(Value, Option<jiff::Timestamp>)> {
        let response = self.exchange()?;
        let date = response.headers().get("date");
        let date = date.and_then(|date| jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(date).ok());
        let bytes = response.into_body().into_with_config().limit(REFUSAL_BYTES_MAX).read_to_vec()?;
        Ok((serde_json::from_slice(&bytes).context(NOT_AN_AGENT)?, date))
    }

    /// The answer as it arrives, for as long as the agent sends it.
    pub fn stream(self) -> Result<BufReader<impl Read + Send + use<>>> {
        Ok(Self::body_of(self.response()?))
    }

    /// The same, with the value of one header.
    pub fn stream_with(self, header: &str) -> Result<(Option<String>, BufReader<impl Read + Send + use<>>)> {
        let response = self.response()?;
        let value = response.headers().get(header).and_then(|value| value.to_str().ok()).map(str::to_owned);
        Ok((value, Self::body_of(response)))
    }

    fn body_of(response: Response<ureq::Body>) -> BufReader<ureq::BodyReader<'static>> {
        BufReader::with_capacity(64 << 10, response.into_body().into_reader())
    }

    pub fn websocket(self) -> Result<WebSocket<Stream>> {
        let Client { endpoint, token, .. } = self.client;
        let mut request = format!("ws://{}{}", endpoint.base, self.target).into_client_request()?;
        if let Some(token) = token {
            request.headers_mut().insert(TOKEN_HEADER, token.clone());
        }
        let stream = endpoint.connect().map_err(|error| endpoint.unreachable(error))?;
        stream.socket().set_read_timeout(Some(ANSWER_TIMEOUT))?;
        match tungstenite::client(request, stream) {
            Ok((socket, _)) => Ok(socket),
            Err(HandshakeError::Failure(tungstenite::Error::Http(response))) => {
                Err(Client::refusal(response.status(), response.body().as_deref().unwrap_or_default()))
            }
            Err(error) => Err(anyhow!("{} did not open a session: {error}", endpoint.url)),
        }
    }

    fn head(&self) -> ureq::http::request::Builder {
        let Client { endpoint, token, .. } = self.client;
        // The transport adds TLS where the address asks for it.
        let head =
            ureq::http::Request::builder().method(&self.method).uri(format!("http://{}{}", endpoint.base, self.target));
        token.iter().fold(head, |head, token| head.header(TOKEN_HEADER, token))
    }

    fn exchange(self) -> Result<Response<ureq::Body>> {
        self.exchange_with(HeaderMap::new())
    }

    /// The answer whatever its status. `headers` replace those that would be sent.
    pub fn exchange_with(self, headers: HeaderMap) -> Result<Response<ureq::Body>> {
        let Client { agent, endpoint, .. } = self.client;
        let mut request = self.head();
        if let Some((kind, _)) = &self.body {
            request = request.header("content-type", *kind);
        }
        request.headers_mut().context("the request's path is not well formed")?.extend(headers);
        let sent = match self.body {
            Some((_, bytes)) => agent.run(request.body(bytes)?),
            None => agent.run(request.body(())?),
        };
        sent.map_err(|error| endpoint.unreachable(error.into_io()))
    }

    fn response(self) -> Result<Response<ureq::Body>> {
        Client::success(self.exchange()?)
    }
}

impl Refusal {
    fn may_pass(&self) -> bool {
        [StatusCode::TOO_MANY_REQUESTS, StatusCode::BAD_GATEWAY, StatusCode::SERVICE_UNAVAILABLE].contains(&self.status)
    }
}

pub fn unless_missing<T>(answer: Result<T>) -> Result<Option<T>> {
    match answer {
        Err(error) if error.downcast_ref::<Refusal>().is_some_and(|it| it.status == StatusCode::NOT_FOUND) => Ok(None),
        other => other.map(Some),
    }
}

const NOT_AN_AGENT: &str = "the answer is not what a drover agent of this version gives";

/// The variants of drover's own reasons that hold an `Option`. Their `null` is a value.
const OPTIONAL_VARIANTS: [&str; 2] = ["Deferred", "InTurn"];

/// Reads an answer. Nomad's shapes have `null` for an empty list or map, so a null field counts as left out.
pub fn decode<T: DeserializeOwned>(mut value: Value) -> Result<T> {
    drop_nulls(&mut value);
    serde_json::from_value(value).context(NOT_AN_AGENT)
}

fn drop_nulls(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        Value::Object(fields) => {
            fields.retain(|name, field| !field.is_null() || OPTIONAL_VARIANTS.contains(&name.as_str()));
            fields.values_mut().for_each(drop_nulls);
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use drover_model::reason::{DrainBlocker, ReplacementBlocker};

    use super::*;

    #[test]
    fn a_reason_that_holds_nothing_is_read_back() {
        let reasons = (ReplacementBlocker::Deferred(None), DrainBlocker::InTurn(None));
        assert_eq!(decode::<(ReplacementBlocker, DrainBlocker)>(serde_json::json!(reasons)).unwrap(), reasons);
    }
}
