//! What an agent gives its API.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use drover_model::NodeId;
use drover_protocol::call::CallError;
use drover_protocol::uplink::Uplink;
use drover_protocol::usage::NodeUsage;
use drover_server::Server;
use futures_util::future::BoxFuture;

use crate::error::Result;

#[derive(Debug, Clone)]
pub struct Config {
    /// The agent's name.
    pub name: String,
    pub region: String,
    pub datacenter: String,
    /// Whether requests need a token.
    pub tokens: bool,
    /// How long a token that expires may last.
    pub token_lifetimes: RangeInclusive<Duration>,
    /// The names by which the agent may be called, besides its own, `localhost` and addresses.
    pub allowed_hosts: Vec<String>,
    /// 0 is no limit.
    pub connections_per_client: usize,
    /// The file that allows `acl bootstrap` again.
    pub bootstrap_reset: Option<PathBuf>,
    /// The settings of the audit trail, with the path filled in.
    pub audit: Option<drover_settings::Audit>,
    /// `None` if the agent has no node to measure.
    pub meter: Option<Meter>,
    /// `None` if the agent serves no pages.
    pub pages: Option<drover_ui::Branding>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            name: String::new(),
            region: "global".into(),
            datacenter: "dc1".into(),
            tokens: true,
            token_lifetimes: Duration::from_secs(60)..=Duration::from_secs(24 * 60 * 60),
            allowed_hosts: Vec::new(),
            connections_per_client: 100,
            bootstrap_reset: None,
            audit: None,
            meter: None,
            pages: None,
        }
    }
}

/// Measures the agent's own node, for its metrics.
#[derive(Clone)]
pub struct Meter(pub Arc<dyn Fn() -> BoxFuture<'static, Result<NodeUsage, CallError>> + Send + Sync>);

impl std::fmt::Debug for Meter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Meter")
    }
}

/// Whether the agent is a server or only a client.
#[derive(Clone)]
pub enum Backend {
    /// `node` is the server's own node, if it is a client too.
    Server {
        server: Server,
        node: Option<NodeId>,
    },
    Client(Uplink),
}

/// Who is at the other end of a connection.
#[derive(Debug, Clone, Copy)]
pub enum Peer {
    /// A caller over TCP.
    Direct { remote: SocketAddr, local: SocketAddr },
    /// Somebody on this machine, through the Unix socket.
    Socket,
    /// A task, through the socket in its secrets directory.
    Task,
    /// A server that relays its callers' requests. It has proved the cluster key.
    Server,
    /// A client that relays its callers' requests.
    Client,
}

impl Peer {
    /// Whether the peer is another agent, which passes on what its own callers ask.
    pub(crate) fn is_relay(self) -> bool {
        matches!(self, Self::Server | Self::Client)
    }
}
