//! Requests that are spelt out by hand.

use drover_http::{HeaderMap, Method, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::request::{Call, JSON};
use crate::{Client, Download, Error, Result};

/// What people type in a query, and no URL may hold.
const FORBIDDEN: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`').add(b'#');

/// A request to any path of the agent, with the client's token and certificates.
#[must_use = "a request does nothing until it is sent"]
pub struct RawRequest(Call);

impl Client {
    /// `target` is a path, with any query. The client's namespace and region are added unless the query has them.
    pub fn raw(&self, method: Method, target: &str, json: Vec<u8>) -> Result<RawRequest> {
        // Anything else would be read as part of the host's name, and the token would go there.
        if !target.starts_with('/') {
            return Err(Error::BadPath);
        }
        let query = target.split_once('?').map_or("", |(_, query)| query);
        let lacks = |name| !query.split('&').any(|pair| pair.split('=').next() == Some(name));
        let has_body = !json.is_empty() || [Method::PUT, Method::POST].contains(&method);
        let call = Call::bare(self, method, utf8_percent_encode(target, FORBIDDEN).to_string())
            .optional_param("namespace", self.namespace().filter(|_| lacks("namespace")))
            .optional_param("region", self.region().filter(|_| lacks("region")));
        Ok(RawRequest(if has_body { call.content(JSON, json) } else { call }))
    }
}

impl RawRequest {
    /// Adds a parameter to the query.
    pub fn param(self, name: &str, value: &str) -> Self {
        Self(self.0.param(&crate::escape(name), value))
    }

    /// The method and the URL.
    pub fn summary(&self) -> String {
        format!("{} {}{}", self.0.method, self.0.client.address(), self.0.target().unwrap_or_default())
    }

    /// Returns the answer whatever its status. `headers` replace those that would be sent.
    pub fn send(&self, headers: HeaderMap) -> Result<(StatusCode, Download)> {
        let response = self.0.client.transport.exchange(&self.0, headers)?;
        Ok((response.status(), Download::new(response)))
    }
}
