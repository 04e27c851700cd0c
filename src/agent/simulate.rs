//! `drover simulate`: nodes that exist only on paper, over the real protocol.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use drover_model::{DEFAULT_POOL, Mhz, Mib};
use drover_node::SimulatedNode;
use drover_protocol::net::Tcp;
use drover_protocol::secret::random;
use drover_protocol::session::NODES_PER_AGENT_MAX;
use drover_protocol::uplink::{self, Credential, Uplink};
use drover_protocol::{Clock, Identity};
use drover_settings::LogLevel;

use super::{StopSignals, client, logging, runtime};

pub(crate) struct Simulation {
    /// Each is `host:port`.
    pub(crate) servers: Vec<String>,
    pub(crate) nodes: u32,
    pub(crate) cpu: Mhz,
    pub(crate) memory: Mib,
    pub(crate) racks: u32,
    /// How many connections the nodes share.
    pub(crate) connections: u32,
}

/// Runs until SIGINT or SIGTERM.
pub(crate) fn simulate(simulation: &Simulation) -> Result<()> {
    let &Simulation { nodes, cpu, memory, racks, connections, .. } = simulation;
    ensure!(nodes > 0 && racks > 0 && connections > 0, "-nodes, -racks and -connections must each be at least 1");
    let nodes_per_connection = nodes.div_ceil(connections);
    ensure!(
        nodes_per_connection <= NODES_PER_AGENT_MAX,
        "a connection carries at most {NODES_PER_AGENT_MAX} nodes: raise -connections"
    );
    let token = client::intro_token(None)?
        .context("set DROVER_CLIENT_INTRO_TOKEN to a token from `drover node intro create`")?;
    logging::start(LogLevel::Warn, false, false, None);
    runtime()?.block_on(async {
        let mut stop = StopSignals::new()?;
        for first in (0..nodes).step_by(nodes_per_connection as usize) {
            let (uplink, events, connection) = Uplink::new(uplink::Config {
                network: Arc::new(Tcp),
                clock: Clock::System,
                identity: Identity::from_seed(&random()),
                servers: simulation.servers.clone(),
                membership: None,
                credential: Some(Credential::Token(token.clone())),
                name: format!("sim-{first}"),
                pool: DEFAULT_POOL.to_owned(),
                node_count: nodes_per_connection.min(nodes - first),
                run: u64::from_le_bytes(random()),
            });
            tokio::spawn(connection);
            tokio::spawn(drover_node::simulate(
                SimulatedNode { region: "global".into(), cpu, memory, racks, first },
                uplink,
                events,
            ));
        }
        stop.received().await;
        Ok(())
    })
}
