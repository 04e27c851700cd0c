//! Requests that are being put together.

use std::fmt::{Display, Write};
use std::marker::PhantomData;
use std::time::{Duration, Instant};

use bytes::Bytes;
use drover_http::{HeaderMap, Method, StatusCode};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::client::require_success;
use crate::{Client, Download, Error, Optional, Response, Result};

pub(crate) const JSON: &str = "application/json";
pub(crate) const OCTET_STREAM: &str = "application/octet-stream";
/// For how long [`Query::next_change`] goes without an answer.
const OUTAGE_MAX: Duration = Duration::from_secs(60);
const RETRY_DELAY: Duration = Duration::from_secs(1);
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// Percent-encodes a name, so that it is one segment of a path or one value of a query whatever it holds.
pub fn escape(name: impl Display) -> String {
    utf8_percent_encode(&name.to_string(), RESERVED).to_string()
}

/// An HTTP request, without the types of its parameters and answer.
#[derive(Clone)]
pub(crate) struct Call {
    pub(crate) client: Client,
    pub(crate) method: Method,
    /// The path and the query.
    target: String,
    pub(crate) body: Option<Content>,
    /// How long the agent may hold the answer on purpose.
    pub(crate) blocks_for: Duration,
    /// Why the body or the parameters could not be encoded. Sending reports it, so that building need not.
    encode_error: Option<String>,
}

#[derive(Clone)]
pub(crate) struct Content {
    pub(crate) content_type: &'static str,
    pub(crate) bytes: Bytes,
}

impl Call {
    /// A request in the client's namespace and region.
    pub(crate) fn new(client: &Client, method: Method, path: impl Into<String>) -> Self {
        let call = Self::bare(client, method, path.into());
        call.optional_param("namespace", client.namespace()).optional_param("region", client.region())
    }

    pub(crate) fn bare(client: &Client, method: Method, target: String) -> Self {
        Self { client: client.clone(), method, target, body: None, blocks_for: Duration::ZERO, encode_error: None }
    }

    pub(crate) fn get(client: &Client, path: impl Into<String>) -> Self {
        Self::new(client, Method::GET, path)
    }

    pub(crate) fn target(&self) -> Result<&str> {
        match &self.encode_error {
            Some(message) => Err(Error::Encode(serde::ser::Error::custom(message))),
            None => Ok(&self.target),
        }
    }

    pub(crate) fn param(mut self, name: &str, value: impl Display) -> Self {
        let separator = if self.target.contains('?') { '&' } else { '?' };
        write!(self.target, "{separator}{name}={}", escape(value)).unwrap_or_default();
        self
    }

    pub(crate) fn optional_param(self, name: &str, value: Option<impl Display>) -> Self {
        match value {
            Some(value) => self.param(name, value),
            None => self,
        }
    }

    /// Adds each field of one of `wire`'s query types. A list repeats its parameter.
    pub(crate) fn params(mut self, params: &impl Serialize) -> Self {
        match serde_json::to_value(params) {
            Ok(Value::Object(fields)) => fields.into_iter().fold(self, |call, (name, value)| call.field(&name, value)),
            Ok(_) => self,
            Err(error) => {
                self.encode_error = Some(error.to_string());
                self
            }
        }
    }

    fn field(self, name: &str, value: Value) -> Self {
        match value {
            Value::Null => self,
            Value::Array(items) => items.into_iter().fold(self, |call, item| call.field(name, item)),
            Value::String(text) => self.param(name, text),
            other => self.param(name, other),
        }
    }

    pub(crate) fn content(self, content_type: &'static str, bytes: impl Into<Bytes>) -> Self {
        Self { body: Some(Content { content_type, bytes: bytes.into() }), ..self }
    }

    pub(crate) fn json(self, body: &impl Serialize) -> Self {
        match serde_json::to_vec(body) {
            Ok(bytes) => self.content(JSON, bytes),
            Err(error) => Self { encode_error: Some(error.to_string()), ..self },
        }
    }

    /// The answer as it arrives, for as long as the agent sends it.
    pub(crate) fn download(&self) -> Result<Download> {
        require_success(self.client.transport.exchange(self, HeaderMap::new())?).map(Download::new)
    }
}

/// A read that has not been sent. `T` is its answer, and `P` holds the parameters that only its endpoint has.
#[must_use = "a query does nothing until it is sent"]
pub struct Query<T, P = ()> {
    call: Call,
    /// Whether an answer with the status of an error is still a `T`.
    is_report: fn(StatusCode, &HeaderMap) -> bool,
    types: PhantomData<fn(P) -> T>,
}

impl<T, P> Clone for Query<T, P> {
    fn clone(&self) -> Self {
        Self { call: self.call.clone(), ..*self }
    }
}

impl<T: DeserializeOwned, P: Serialize> Query<T, P> {
    pub(crate) fn new(call: Call) -> Self {
        Self { call, is_report: |_, _| false, types: PhantomData }
    }

    pub(crate) fn reporting_when(self, is_report: fn(StatusCode, &HeaderMap) -> bool) -> Self {
        Self { is_report, ..self }
    }

    fn map(self, change: impl FnOnce(Call) -> Call) -> Self {
        Self { call: change(self.call), ..self }
    }

    /// Sets the endpoint's own parameters.
    pub fn with(self, params: P) -> Query<T> {
        Query { call: self.call.params(&params), is_report: self.is_report, types: PhantomData }
    }

    /// Whether any server may answer from what it has, even with no leader.
    pub fn stale(self, allowed: bool) -> Self {
        self.map(|call| call.optional_param("stale", allowed.then_some(true)))
    }

    /// Makes this a blocking query: the agent holds the answer until its index has passed `index`, or for `wait`.
    pub fn after_index(self, index: u64, wait: Duration) -> Self {
        let call = self.call.param("index", index).param("wait", format_args!("{}ms", wait.as_millis()));
        Self { call: Call { blocks_for: wait, ..call }, ..self }
    }

    /// Sends the query, and keeps the answer as the agent gave it.
    pub fn response(&self) -> Result<Response<T>> {
        let mut response = self.call.client.transport.exchange(&self.call, HeaderMap::new())?;
        if !(self.is_report)(response.status(), response.headers()) {
            response = require_success(response)?;
        }
        Response::read(response)
    }

    /// Sends the query, and decodes the answer.
    pub fn send(&self) -> Result<T> {
        self.response()?.decode()
    }

    /// Like [`Self::send`], but what does not exist is `None`.
    pub fn find(&self) -> Result<Option<T>> {
        self.send().optional()
    }

    /// Returns the answer once it has changed since `index`, or after `wait`, and moves `index` on. Start with an
    /// index of 0, which does not wait.
    ///
    /// After the first answer it retries [transient](Error::is_transient) failures for up to a minute, since what is
    /// being watched goes on through an election or a restart.
    pub fn next_change(&self, index: &mut u64, wait: Duration) -> Result<T> {
        let query = self.clone().after_index(*index, wait);
        let mut failing_since = None;
        let response = loop {
            match query.response() {
                Err(error) if *index > 0 && error.is_transient() => {
                    if failing_since.get_or_insert_with(Instant::now).elapsed() >= OUTAGE_MAX {
                        return Err(error);
                    }
                    std::thread::sleep(RETRY_DELAY);
                }
                answer => break answer?,
            }
        };
        *index = response.index().max(1);
        response.decode()
    }
}

/// The options of lists.
impl<T: DeserializeOwned, P: Serialize> Query<Vec<T>, P> {
    /// Only the items whose id or name starts with `prefix`.
    pub fn prefix(self, prefix: &str) -> Self {
        self.map(|call| call.param("prefix", prefix))
    }

    /// Only the items that pass a test such as `Status == "running"`.
    pub fn filter(self, expression: &str) -> Self {
        self.map(|call| call.param("filter", expression))
    }

    /// At most `count` items. [`Response::next_token`] says where the rest starts.
    pub fn per_page(self, count: usize) -> Self {
        self.map(|call| call.param("per_page", count))
    }

    /// Starts where an earlier page ended.
    pub fn page_token(self, token: &str) -> Self {
        self.map(|call| call.param("next_token", token))
    }

    /// Lists the items backwards.
    pub fn reverse(self) -> Self {
        self.map(|call| call.param("reverse", true))
    }
}

/// A write that has not been sent. `T` is its answer, and `P` holds the parameters that only its endpoint has.
#[must_use = "a write does nothing until it is sent"]
pub struct WriteRequest<T, P = ()> {
    call: Call,
    types: PhantomData<fn(P) -> T>,
}

impl<T, P> Clone for WriteRequest<T, P> {
    fn clone(&self) -> Self {
        Self { call: self.call.clone(), ..*self }
    }
}

impl<T: DeserializeOwned, P: Serialize> WriteRequest<T, P> {
    pub(crate) fn new(call: Call) -> Self {
        Self { call, types: PhantomData }
    }

    /// Sets the endpoint's own parameters, such as the index for a check-and-set.
    pub fn with(self, params: P) -> WriteRequest<T> {
        WriteRequest::new(self.call.params(&params))
    }

    /// For a write that replaces a whole record: keeps the fields of `stored`, the record's JSON as it was read, that
    /// the request does not have. Without this, a field that only a newer agent knows would be reset. No key of a
    /// map can be removed in this way.
    pub fn keeping_fields_of(self, mut stored: Value) -> Self {
        let changes = self.call.body.as_ref().and_then(|body| serde_json::from_slice(&body.bytes).ok());
        let Some(changes) = changes else { return self };
        overlay(&mut stored, changes);
        Self::new(self.call.json(&stored))
    }

    /// Sends the write, and keeps the answer as the agent gave it.
    pub fn response(&self) -> Result<Response<T>> {
        Response::read(require_success(self.call.client.transport.exchange(&self.call, HeaderMap::new())?)?)
    }

    /// Sends the write, and decodes the answer.
    pub fn send(&self) -> Result<T> {
        self.response()?.decode()
    }
}

fn overlay(base: &mut Value, changes: Value) {
    match (base, changes) {
        (Value::Object(fields), Value::Object(changes)) => {
            for (name, change) in changes {
                overlay(fields.entry(name).or_insert(Value::Null), change);
            }
        }
        (base, change) => *base = change,
    }
}

#[cfg(test)]
mod tests {
    use drover_wire::acl::NamespaceRequest;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_write_can_keep_the_fields_that_it_does_not_know() {
        let client = Client::new(Default::default()).unwrap();
        let request = NamespaceRequest { description: "new".into(), ..Default::default() };
        let stored = json!({"Description": "old", "Later": 1, "Capabilities": {"Later": 2}});
        let body = client.namespaces().put(&request).keeping_fields_of(stored).call.body.unwrap().bytes;
        let sent: Value = serde_json::from_slice(&body).unwrap();
        assert_eq!(json!([sent["Description"], sent["Later"], sent["Capabilities"]["Later"]]), json!(["new", 1, 2]));
    }
}
