//! Rotates the key of the cluster's certificate authority.

use drover_model::Format;
use drover_protocol::authority::{Authority, EARLIER_KEYS_MAX};
use drover_state::{Command, Rejection, State, TrustCommand};

use super::LeaderState;
use crate::{Server, ServerError};

/// How many nodes a refused rotation names.
const STRANDED_NAMED_MAX: usize = 10;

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
        check_no_node_is_stranded(&state)?;
        let present = state.cluster().ok_or(ServerError::NoLeader)?.clone();
        let rotated = Authority::rotate(&present, &self.config.key, self.now())?;
        let is_unchanged = move |state: &State, _: &Command| {
            let changed = || ServerError::Invalid("the authority has changed meanwhile: try again".into());
            (state.cluster() == Some(&present)).then_some(()).ok_or_else(changed)
        };
        self.write_if(Command::Trust(TrustCommand::PutCluster(rotated)), is_unchanged).await
    }
}

/// Checks that every enrolled node could follow one more rotation. One that could not would never trust a server again.
fn check_no_node_is_stranded(state: &State) -> Result<(), ServerError> {
    let stranded: Vec<_> =
        state.enrolments().filter(|&(id, _)| state.rotations_missed(id) >= EARLIER_KEYS_MAX).collect();
    if stranded.is_empty() {
        return Ok(());
    }
    let mut names = Vec::new();
    for &(id, enrolment) in stranded.iter().take(STRANDED_NAMED_MAX) {
        let name = state.node(id).map_or(&enrolment.joined_as, |node| &node.info.name);
        names.push(format!("node {name:?} ({})", id.short()));
    }
    if stranded.len() > names.len() {
        names.push(format!("{} more", stranded.len() - names.len()));
    }
    Err(ServerError::Invalid(format!(
        "another rotation would lock out {}, for having missed the last {EARLIER_KEYS_MAX}: start or purge each such node first",
        names.join(", ")
    )))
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
