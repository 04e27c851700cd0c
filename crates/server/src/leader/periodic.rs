//! What the leader does by the clock: collecting finished records, renewing the authority, and raising the format.

use drover_model::trust::Cluster;
use drover_protocol::authority::{AUTHORITY_LIFE, Authority};
use drover_state::{Command, Retention, TrustCommand};
use openraft::async_runtime::WatchReceiver;

use super::LeaderState;
use crate::{Server, ServerError};

pub(super) async fn run(server: &Server, leader: &LeaderState) -> Result<(), ServerError> {
    let keep = server.config.retention;
    loop {
        // First, so that a backup which names the new cluster key needs no other.
        server.rewrap_root_keys(leader).await?;
        renew_authority(server, leader).await?;
        tokio::time::sleep(server.config.collect_every).await;
        leader.collect(server, keep).await?;
    }
}

/// Gives the authority a new certificate half way through the old one's life, and wraps it in a new cluster key.
async fn renew_authority(server: &Server, leader: &LeaderState) -> Result<(), ServerError> {
    let (state, key, now) = (server.fsm.state(), &server.config.key, server.now());
    let Some(cluster) = state.cluster() else { return Ok(()) };
    if cluster.authority_key.key != key.fingerprint() || cluster.certificate_expires.since(now) < AUTHORITY_LIFE / 2 {
        let renewed = Authority::renew(cluster, key, now)?;
        // The format may have been raised meanwhile, or the key rotated.
        let renew = move |state: &drover_state::State, _| {
            state.cluster().filter(|present| present.cross_signed == renewed.cross_signed)?;
            Some(Command::Trust(TrustCommand::PutCluster(Cluster { version: state.format().number(), ..renewed })))
        };
        leader.decide(renew).await?;
        tracing::info!("renewed the cluster's authority, under the cluster key {}", key.fingerprint().short());
    }
    Ok(())
}

/// Lets the log take a newer format once every server reads it.
pub(super) async fn raise_format(server: &Server, leader: &LeaderState) -> Result<(), ServerError> {
    let mut memberships = server.raft.server_metrics();
    loop {
        let format = server.shared_format();
        if server.fsm.state().format() < format {
            let key = server.config.key.clone();
            let raise = move |state: &drover_state::State, now| {
                let cluster = Cluster { version: format.number(), ..Cluster::clone(state.cluster()?) };
                // The certificate is renewed too: that of format 2 lets Go's verifier follow no rotation.
                Some(Command::Trust(TrustCommand::PutCluster(Authority::renew(&cluster, &key, now).unwrap_or(cluster))))
            };
            leader.decide(raise).await?;
            tracing::info!("every server reads format {format}, so the cluster now writes it");
        }
        if memberships.changed().await.is_err() {
            return Ok(());
        }
    }
}

impl LeaderState {
    /// Removes all that has been finished for longer than `keep`. It is looked for in a snapshot, so the writer only
    /// has to check what was found.
    pub(crate) async fn collect(&self, server: &Server, keep: Retention) -> Result<(), ServerError> {
        /// A job's end exposes its allocations, and theirs its versions. This also bounds the work when records finish
        /// as fast as they are removed.
        const ROUNDS_MAX: usize = 5;
        for _ in 0..ROUNDS_MAX {
            let Some(mut found) = crate::run_blocking(|| server.fsm.state().garbage(server.now(), &keep)) else {
                break;
            };
            while !found.is_empty() {
                let batch = found.next_batch();
                self.decide(move |state, now| batch.still(state, now, &keep).map(Command::Collect)).await?;
            }
        }
        Ok(())
    }
}
