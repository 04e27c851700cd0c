//! The leader's periodic work: garbage collection, renewing the authority, and raising the format.

use drover_model::trust::Cluster;
use drover_protocol::authority::{AUTHORITY_LIFE, Authority};
use drover_state::{Command, Retention, TrustCommand};
use openraft::async_runtime::WatchReceiver;

use super::LeaderState;
use crate::{Server, ServerError};

pub(super) async fn run(server: &Server, leader: &LeaderState) -> Result<(), ServerError> {
    let keep = server.config.retention;
    loop {
        // Rewrap before renewing the authority, so that a backup which names the new cluster key needs no other key.
        server.rewrap_root_keys(leader).await?;
        renew_authority(server, leader).await?;
        tokio::time::sleep(server.config.collect_every).await;
        leader.collect(server, keep).await?;
    }
}

/// Renews the authority's certificate half way through its life, or when the cluster key has changed.
async fn renew_authority(server: &Server, leader: &LeaderState) -> Result<(), ServerError> {
    let state = server.fsm.state();
    let key = &server.config.key;
    let now = server.now();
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

/// Raises the cluster's format once every server reads the newer one.
pub(super) async fn raise_format(server: &Server, leader: &LeaderState) -> Result<(), ServerError> {
    let mut memberships = server.raft.server_metrics();
    loop {
        let format = server.shared_format();
        if server.fsm.state().format() < format {
            let key = server.config.key.clone();
            let raise = move |state: &drover_state::State, now| {
                let cluster = Cluster { version: format.number(), ..Cluster::clone(state.cluster()?) };
                // Renew the certificate too: with format 2's, Go's TLS verifier cannot follow a rotation.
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
    /// Removes everything that has been finished for longer than `keep`. The search runs on a snapshot, so the
    /// sequencer only has to recheck what was found.
    pub(crate) async fn collect(&self, server: &Server, keep: Retention) -> Result<(), ServerError> {
        /// Removing a job frees its allocations, and removing those frees its versions, so this takes several rounds.
        /// The limit bounds the work when records finish as fast as they are removed.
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
