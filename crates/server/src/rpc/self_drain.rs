//! Serves a node that drains itself as it shuts down.

use std::time::Duration;

use drover_model::NodeId;
use drover_model::node::drain::DrainSpec;
use drover_protocol::handshake::Refusal;
use drover_state::{Command, DrainAction, DrainCommand, State};
use tokio::time::timeout;

use crate::Server;

/// How long one request waits for the drain to end. It is shorter than the node's request timeout.
const WAIT_MAX: Duration = Duration::from_secs(5);

/// Starts the drain if there is a `spec`, waits briefly, and returns whether the drain has ended.
pub(crate) async fn follow(server: &Server, node: NodeId, spec: Option<DrainSpec>) -> Result<bool, Refusal> {
    if let Some(spec) = spec {
        let meta = [("message".to_owned(), "shutting down".to_owned())].into();
        let command = DrainCommand { node, action: DrainAction::Start(spec), accessor: None, meta };
        server.write(Command::Drain(command)).await?;
    }
    let is_over = |state: &State| state.node(node).is_none_or(|node| node.draining().is_none());
    let mut states = server.watch();
    Ok(timeout(WAIT_MAX, states.wait_for(|state| is_over(state))).await.is_ok_and(|state| state.is_ok()))
}
