//! Requests that the user has spelt out.

use anyhow::{Result, ensure};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use ureq::http::Method;

use super::{Client, Request};

/// What people type in a query, and no URL may hold.
const FORBIDDEN: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`').add(b'#');

impl Client {
    /// `typed` is a path with any query, or a URL of this client's agent: another host would be given the token.
    pub fn spelt_out(&self, method: Method, typed: &str, body: Vec<u8>) -> Result<Request<'_>> {
        let target = typed.strip_prefix(self.url()).unwrap_or(typed);
        ensure!(target.starts_with('/'), "give a path such as /v1/jobs, and the agent's address in -address");
        let query = target.split_once('?').map_or("", |(_, query)| query);
        let lacks = |name| !query.split('&').any(|pair| pair.split('=').next() == Some(name));
        let body =
            (!body.is_empty() || [Method::PUT, Method::POST].contains(&method)).then_some(("application/json", body));
        let request =
            Request { client: self, method, target: utf8_percent_encode(target, FORBIDDEN).to_string(), body };
        let request = request.maybe("namespace", self.namespace.as_ref().filter(|_| lacks("namespace")));
        Ok(request.maybe("region", self.region.as_ref().filter(|_| lacks("region"))))
    }
}

impl Request<'_> {
    /// Its method and URL.
    pub fn summary(&self) -> String {
        format!("{} {}{}", self.method, self.client.url(), self.target)
    }
}
