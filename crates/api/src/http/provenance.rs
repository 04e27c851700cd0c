//! Where a request comes from: the checks against web pages, and what a relaying agent says of its caller.

use std::net::{IpAddr, SocketAddr};

use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, HeaderValue, header};
use drover_model::{Index, NodeId};
use serde::{Deserialize, Serialize};

use crate::config::{Config, Peer};
use crate::error::{Error, Result};

/// Carries a [`Provenance`] between agents. From anybody else it counts for nothing.
pub(crate) const PROVENANCE: HeaderName = HeaderName::from_static("x-drover-provenance");

const PROXY_HEADERS: [&str; 6] =
    ["forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip"];

/// What only the agent that took a request can know about it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Provenance {
    /// Whether the request's `Host` is one that a stranger's DNS cannot have pointed at the agent.
    pub known_host: bool,
    /// Whether it came straight from a server's own machine.
    pub servers_machine: bool,
    /// The index in that machine's reset file, which is read only for a bootstrap.
    pub reset: Option<Index>,
    /// The agent's own node.
    pub node: Option<NodeId>,
    /// Whether it came through a task's socket.
    pub from_task: bool,
    /// Where it came from, if that was over TCP.
    pub remote: Option<SocketAddr>,
    /// Whether a client has passed it on.
    pub from_client: bool,
    /// Whether that client will answer the request itself, and asks the server only whether it may.
    #[serde(rename = "asks_leave")]
    pub permission_only: bool,
    /// What the agent's settings add to a page.
    #[serde(skip_serializing_if = "Option::is_none", rename = "look")]
    pub branding: Option<Box<drover_ui::Branding>>,
}

impl Provenance {
    pub(crate) fn of(headers: &HeaderMap, peer: Peer, config: &Config, is_server: bool, node: Option<NodeId>) -> Self {
        let relayed = || headers.get(PROVENANCE).and_then(|value| serde_json::from_slice(value.as_bytes()).ok());
        match peer {
            Peer::Server => relayed().unwrap_or_default(),
            Peer::Client => {
                Self { servers_machine: false, reset: None, from_client: true, ..relayed().unwrap_or_default() }
            }
            // No web page can reach a socket, so its `Host` does not matter.
            Peer::Socket => Self { known_host: true, node, ..Self::default() },
            Peer::Task => Self { known_host: true, node, from_task: true, ..Self::default() },
            Peer::Direct { remote: address, local } => {
                let known_host = headers.get(header::HOST).is_none_or(|host| is_known_host(host, config));
                let remote = address.ip().to_canonical();
                let same_machine = remote.is_loopback() || remote == local.ip().to_canonical();
                let proxied = PROXY_HEADERS.iter().any(|&name| headers.contains_key(name));
                Self {
                    known_host,
                    servers_machine: is_server && same_machine && known_host && !proxied,
                    node,
                    remote: Some(address),
                    ..Self::default()
                }
            }
        }
    }

    pub(crate) fn header(&self) -> Result<HeaderValue> {
        HeaderValue::try_from(serde_json::to_vec(self).map_err(Error::internal)?).map_err(Error::internal)
    }
}

fn is_known_host(host: &HeaderValue, config: &Config) -> bool {
    let Ok(authority) = Authority::try_from(host.as_bytes()) else { return false };
    let host = authority.host().trim_end_matches('.');
    let mut names = config.allowed_hosts.iter().map(String::as_str).chain(["localhost", &config.name]);
    host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok() || names.any(|name| name.eq_ignore_ascii_case(host))
}

/// Refuses what a page of another site sends, and with tokens off what it could send under a name of its own.
pub(crate) fn check_site(headers: &HeaderMap, provenance: &Provenance, config: &Config) -> Result<()> {
    let text = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).to_ascii_lowercase());
    let host = text(header::HOST).unwrap_or_default();
    if let Some(origin) = text(header::ORIGIN).filter(|origin| !is_same_site(origin, &host)) {
        return Err(Error::denied(format_args!("a page from {origin:?} may not call the API at {host:?}")));
    }
    if !config.tokens && !provenance.known_host {
        return Err(Error::denied(format_args!(
            "tokens are off, and the host {host:?} is not among this agent's `http_allowed_hosts`"
        )));
    }
    Ok(())
}

fn is_same_site(origin: &str, host: &str) -> bool {
    let (site, usual_port) = match origin.split_once("://") {
        Some(("http", site)) => (site, ":80"),
        Some(("https", site)) => (site, ":443"),
        _ => return false,
    };
    site.trim_end_matches(usual_port) == host.trim_end_matches(usual_port)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn direct(remote: &str) -> Peer {
        Peer::Direct { remote: remote.parse().unwrap(), local: "10.0.0.5:4646".parse().unwrap() }
    }

    fn config(tokens: bool) -> Config {
        Config { name: "oak".into(), allowed_hosts: vec!["jobs.example".into()], tokens, ..Config::default() }
    }

    fn headers(pairs: &[(&'static str, &str)]) -> HeaderMap {
        pairs.iter().map(|&(name, value)| (HeaderName::from_static(name), value.parse().unwrap())).collect()
    }

    fn passes(tokens: bool, pairs: &[(&'static str, &str)]) -> bool {
        let headers = headers(pairs);
        let config = config(tokens);
        check_site(&headers, &Provenance::of(&headers, direct("10.0.0.9:1"), &config, true, None), &config).is_ok()
    }

    #[test]
    fn an_origin_must_match_the_host() {
        let from = |origin, host| passes(true, &[("origin", origin), ("host", host)]);
        assert!(from("http://oak:4646", "OAK:4646") && from("https://jobs.example", "jobs.example:443"));
        assert!(!from("http://other.example", "oak:4646") && !from("http://oak:8080", "oak:4646"));
        assert!(!from("null", "oak:4646") && !from("http://oak:443", "oak"));
    }

    #[test]
    fn with_tokens_off_the_host_must_be_known() {
        for host in ["10.0.0.5:4646", "[::1]:4646", "localhost", "oak:4646", "Jobs.Example."] {
            assert!(passes(false, &[("host", host)]), "{host}");
        }
        for host in ["other.example", "10.0.0.5.other.example", "localhost.other.example"] {
            assert!(!passes(false, &[("host", host)]) && passes(true, &[("host", host)]), "{host}");
        }
    }

    #[test]
    fn only_a_server_can_vouch_for_its_own_machine() {
        let own = |peer, is_server, pairs: &[_]| {
            Provenance::of(&headers(pairs), peer, &config(true), is_server, None).servers_machine
        };
        assert!(own(direct("127.0.0.1:1"), true, &[]) && own(direct("10.0.0.5:1"), true, &[]));
        assert!(!own(direct("127.0.0.1:1"), false, &[]));
        assert!(!own(direct("127.0.0.1:1"), true, &[("x-forwarded-for", "10.0.0.9")]));
        assert!(!own(direct("127.0.0.1:1"), true, &[("host", "other.example")]));
        let claim = [("x-drover-provenance", r#"{"servers_machine":true}"#)];
        assert!(own(Peer::Server, true, &claim));
        assert!(!own(Peer::Client, true, &claim) && !own(direct("10.0.0.9:1"), true, &claim));
    }
}
