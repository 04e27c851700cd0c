//! Rotates the key of the cluster's certificate authority.

use drover_model::Format;
use drover_protocol::authority::Authority;
use drover_state::{Command, Rejection, State, TrustCommand};

use super::LeaderState;
use crate::{Server, ServerError};

impl Server {
    /// Gives the authority a new key. Each agent then gets a certificate under it, and stops trusting the old key.
    pub async fn rotate_authority(&self) -> Result<std::sync::Arc<State>, ServerError> {
        let state = self.read().await?;
        if state.format() < Format::Three {
            return Err(Rejection::TooNew(Format::Three).into());
        }
        if let Some(node) = state.nodes(..).find(|node| node.info.format() < Format::Three) {
            let name = &node.info.name;
            return Err(ServerError::Invalid(format!(
                "node {name:?} is too old to follow a new key: upgrade or purge it"
            )));
        }
        let present = state.cluster().ok_or(ServerError::NoLeader)?.clone();
        let rotated = Authority::rotate(&present, &self.config.key, self.now())?;
        let is_unchanged = move |state: &State, _: &Command| {
            let changed = || ServerError::Invalid("the authority has changed meanwhile: try again".into());
            (state.cluster() == Some(&present)).then_some(()).ok_or_else(changed)
        };
        self.write_if(Command::Trust(TrustCommand::PutCluster(rotated)), is_unchanged).await
    }
}

/// Ends every node's session after a rotation. On reconnecting, a node's old certificate is refused, so it renews it.
pub(super) async fn renew_sessions(server: &Server, leader: &LeaderState) -> Result<(), ServerError> {
    let latest = |state: &State| state.cluster().and_then(|cluster| cluster.cross_signed.first().cloned());
    let mut seen = latest(&server.fsm.state());
    loop {
        server.until(move |state| latest(state) != seen).await;
        let state = server.fsm.state();
        seen = latest(&state);
        server.credentials_for(&state)?;
        tracing::info!("the cluster's authority has a new key, so every node reconnects for a certificate");
        leader.authority_rotated.notify_waiters();
    }
}
