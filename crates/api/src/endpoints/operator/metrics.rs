//! An agent's metrics.

use std::time::SystemTime;

use drover_metrics::Gauges;
use drover_server::Server;
use drover_wire::agent::{Metrics, MetricsFormat, MetricsQuery};

use crate::auth::Scope;
use crate::context::AgentContext;
use crate::error::Result;
use crate::http::READS;
use crate::http::answer::{JsonOrText, Text};
use crate::route::input::Query;

const PROMETHEUS: &str = "text/plain; version=0.0.4; charset=utf-8";

pub(super) async fn read(
    cx: AgentContext,
    scope: Scope,
    Query(query): Query<MetricsQuery>,
) -> Result<JsonOrText<Metrics>> {
    let usage = match &cx.agent.config.meter {
        Some(meter) => Some(meter.0().await?),
        None => None,
    };
    let scrape = move || {
        let agent = &cx.agent;
        let mut gauges = Gauges::new(&agent.config.name);
        let version = [("version", env!("CARGO_PKG_VERSION"))];
        gauges.gauge("drover.build_info", "Always 1; the label gives the release.").add(&version, 1);
        if let Some(trail) = &agent.audit_trail {
            gauges
                .gauge("drover.audit.failing", "Whether the last line of the audit trail was lost.")
                .add(&[], trail.is_failing());
        }
        if let Some(server) = agent.server() {
            measure_server(&mut gauges, server);
        }
        if let Some(usage) = &usage {
            drover_metrics::measure_node(&mut gauges, usage, agent.is_node_connected());
        }
        gauges.retain_namespaces(|namespace| scope.covers(namespace));
        Ok(match query.format {
            MetricsFormat::Prometheus => Text::new(PROMETHEUS, gauges.to_string()).instead_of(),
            MetricsFormat::Json => cx.json(gauges.into_wire(SystemTime::now().into()))?.or_text(),
        })
    };
    READS.run(scrape).await
}

fn measure_server(gauges: &mut Gauges, server: &Server) {
    let raft = server.raft_stats();
    let voters = server.members().iter().filter(|status| status.voter).count();
    for (name, help, value) in [
        ("drover.server.is_leader", "Whether this server leads.", u64::from(server.is_leader())),
        ("drover.server.has_leader", "Whether this server knows of a leader.", server.leader().is_some().into()),
        ("drover.server.disk_full", "Whether this server has no room for its log.", raft.disk_full.into()),
        ("drover.raft.voters", "Servers that vote.", voters as u64),
        ("drover.raft.term", "The term, which rises with each election.", raft.term),
        ("drover.raft.last_index", "The last entry in this server's log.", raft.last_log_index),
        ("drover.raft.applied_index", "The last entry that this server has applied.", raft.applied_index),
        ("drover.raft.log_bytes", "The size of this server's log.", raft.log_bytes),
    ] {
        gauges.gauge(name, help).add(&[], value as f64);
    }
    // Only the leader reports the cluster, so that a sum over all servers counts everything once.
    if server.is_leader() {
        let state = server.watch().borrow().clone();
        drover_metrics::measure_cluster(gauges, &state);
    }
}
