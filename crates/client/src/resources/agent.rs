//! What the agent being asked knows of itself and of the servers.

use std::io::BufRead;

use drover_wire::agent::{
    AgentHealth, AgentSelf, ForceLeaveQuery, HealthQuery, JoinQuery, JoinResult, Members, Metrics, MetricsFormat,
    MetricsQuery, MonitorQuery,
};

use super::{Ack, Base};
use crate::frames::unframed;
use crate::{Client, Download, Method, Query, Result, WriteRequest};

impl Client {
    /// The agent being asked.
    pub fn agent(&self) -> Agent<'_> {
        Agent(Base::new(self, "/v1"))
    }
}

/// The agent being asked.
#[derive(Debug, Clone)]
pub struct Agent<'a>(Base<'a>);

impl Agent<'_> {
    /// The agent's configuration and statistics.
    pub fn info(&self) -> Query<AgentSelf> {
        self.0.get("/agent/self")
    }

    /// The health of each of the agent's roles. Bad health is an answer, and not an error.
    pub fn health(&self) -> Query<AgentHealth, HealthQuery> {
        self.0.get("/agent/health").reporting_when(|_, _| true)
    }

    /// The addresses of the servers that the agent knows.
    pub fn servers(&self) -> Query<Vec<String>> {
        self.0.get("/agent/servers")
    }

    /// The cluster's servers.
    pub fn members(&self) -> Query<Members> {
        self.0.get("/agent/members")
    }

    /// The leader's address, which is empty while there is none.
    pub fn leader(&self) -> Query<String> {
        self.0.get("/status/leader")
    }

    /// The addresses of the Raft peers.
    pub fn peers(&self) -> Query<Vec<String>> {
        self.0.get("/status/peers")
    }

    /// The names of the regions.
    pub fn regions(&self) -> Query<Vec<String>> {
        self.0.get("/regions")
    }

    /// The certificate of the cluster's authority, in PEM.
    pub fn certificate_authority(&self) -> Result<Download> {
        self.0.call(Method::GET, "/agent/ca").download()
    }

    /// The API's OpenAPI description.
    pub fn openapi(&self) -> Query<serde_json::Value> {
        self.0.get("/openapi.json")
    }

    /// The agent's metrics.
    pub fn metrics(&self) -> Query<Metrics> {
        self.0.get("/metrics")
    }

    /// The agent's metrics, in Prometheus's text format.
    pub fn prometheus_metrics(&self) -> Result<Download> {
        self.0.call(Method::GET, "/metrics").params(&MetricsQuery { format: MetricsFormat::Prometheus }).download()
    }

    /// Follows an agent's own log.
    pub fn monitor(&self, query: &MonitorQuery) -> Result<impl BufRead + Send + use<>> {
        let framed = MonitorQuery { plain: false, ..query.clone() };
        self.0.call(Method::GET, "/agent/monitor").params(&framed).download().map(unframed)
    }

    /// Has this server meet others.
    pub fn join(&self, addresses: Vec<String>) -> WriteRequest<JoinResult> {
        self.0.trigger("/agent/join").with(JoinQuery { address: addresses })
    }

    /// Removes a server that is gone for good.
    pub fn force_leave(&self, server: &str) -> WriteRequest<Ack> {
        self.0.trigger("/agent/force-leave").with(ForceLeaveQuery { node: server.to_owned() })
    }
}
