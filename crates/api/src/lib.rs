//! drover's HTTP API: Nomad's `/v1`, and who may call it.
//!
//! `endpoints` holds the table of routes, each with its rule, and their handlers; `views` holds the shapes on the
//! wire. `dispatch` takes a request from one to the other, or has `relay` pass it to the leader. `pages` has the
//! routes under `/ui`, which take the same way. `lacks` answers for the endpoints of Nomad's that are not here.

mod admission;
mod answer;
mod audit;
mod caller;
mod connection;
mod context;
mod dispatch;
mod endpoints;
mod error;
mod fields;
mod form;
mod guard;
mod handshake;
mod kept;
pub mod lacks;
mod load;
mod metrics;
mod pages;
mod query;
mod relay;
mod request;
mod route;
mod unique;
mod views;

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

use crate::kept::Kept;
pub use drover_logfile::RotatingFile;
pub use endpoints::tokens::owner_token;
pub use pages::session::{LINK_PARAMETER, owner_link};

/// Every mistake for which the rules of a policy would be refused.
pub fn check_policy(name: &str, text: &str) -> Result<(), String> {
    drover_policy::parse(name, text).map(drop).map_err(|error| error.to_string())
}

/// The method and path of every route: Nomad's, fleet's and the pages'. A path may have one `{subject}`.
pub fn routes() -> impl Iterator<Item = (&'static str, &'static str)> {
    let all = endpoints::ROUTES.iter().chain(&*endpoints::fleet::ROUTES).chain(&*pages::ROUTES);
    all.map(|route| (route.method.as_str(), route.path))
}

#[derive(Debug, Clone)]
pub struct Config {
    /// The agent's.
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
    /// With its path filled in.
    pub audit: Option<drover_settings::Audit>,
    pub meter: Option<Meter>,
    /// `None` if it serves no pages.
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

/// What the agent is.
#[derive(Clone)]
pub enum Backend {
    /// `node` is its own, if it is a client too.
    Server {
        server: Server,
        node: Option<NodeId>,
    },
    Client(Uplink),
}

/// Who is at the other end of a connection.
#[derive(Debug, Clone, Copy)]
pub enum Peer {
    Direct {
        remote: SocketAddr,
        local: SocketAddr,
    },
    /// Somebody on this machine, through the Unix socket.
    Socket,
    /// A task, through the socket in its secrets folder.
    Task,
    /// A server that relays its callers' requests. It has proved the cluster key.
    Server,
    /// A client that does so.
    Client,
}

#[derive(Clone)]
pub struct Api(Arc<Shared>);

struct Shared {
    config: Config,
    backend: Backend,
    seats: connection::Seats,
    census: Kept<drover_ui::ClusterSummary>,
    explainer: Kept<drover_scheduler::Explainer>,
    trail: Option<audit::Trail>,
}

impl Api {
    pub fn new(config: Config, backend: Backend) -> Self {
        let trail = config.audit.as_ref().and_then(|settings| audit::Trail::new(settings, config.tokens));
        Self(Arc::new(Shared {
            config,
            backend,
            trail,
            seats: connection::Seats::default(),
            census: Kept::default(),
            explainer: Kept::default(),
        }))
    }

    fn server(&self) -> Option<&Server> {
        match &self.0.backend {
            Backend::Server { server, .. } => Some(server),
            Backend::Client(_) => None,
        }
    }

    fn node(&self) -> Option<NodeId> {
        match &self.0.backend {
            Backend::Server { node, .. } => *node,
            Backend::Client(uplink) => Some(uplink.node_id()),
        }
    }
}
