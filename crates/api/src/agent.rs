//! What all the requests to one agent share.

use drover_audit::AuditTrail;
use drover_model::NodeId;
use drover_server::Server;

use crate::cache::IdleCache;
use crate::config::{Backend, Config};
use crate::error::{Error, Result};

pub(crate) struct Agent {
    pub config: Config,
    pub backend: Backend,
    pub audit_trail: Option<AuditTrail>,
    pub cluster_summary: IdleCache<drover_ui::ClusterSummary>,
    pub explainer: IdleCache<drover_scheduler::Explainer>,
}

impl Agent {
    pub(crate) fn new(config: Config, backend: Backend) -> Self {
        let audit_trail = config.audit.as_ref().and_then(AuditTrail::new);
        Self { config, backend, audit_trail, cluster_summary: IdleCache::default(), explainer: IdleCache::default() }
    }

    pub(crate) fn server(&self) -> Option<&Server> {
        match &self.backend {
            Backend::Server { server, .. } => Some(server),
            Backend::Client(_) => None,
        }
    }

    /// The agent's own node, if it is a client.
    pub(crate) fn node(&self) -> Option<NodeId> {
        match &self.backend {
            Backend::Server { node, .. } => *node,
            Backend::Client(uplink) => Some(uplink.node_id()),
        }
    }

    /// Whether the agent has a node, and that has a session with the leader.
    pub(crate) fn is_node_connected(&self) -> bool {
        match &self.backend {
            Backend::Server { server, node } => node.is_some_and(|node| server.watch().borrow().node_is_up(node)),
            Backend::Client(uplink) => uplink.is_connected(),
        }
    }

    /// Refuses another region. Nomad's clients send `global` when nobody has named one.
    pub(crate) fn check_region(&self, asked: &str) -> Result<()> {
        let ours = self.config.region.as_str();
        if ["", "global", ours].contains(&asked) {
            return Ok(());
        }
        Err(Error::unsupported(format_args!("other regions: this is {ours:?}, not {asked:?}")))
    }
}
