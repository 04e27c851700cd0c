//! What the leader does by the clock: collecting finished records, and renewing the authority.

use drover_model::trust::Cluster;
use drover_protocol::authority::{AUTHORITY_LIFE, Authority};
use drover_state::{Command, Retention, TrustCommand};
use tokio::sync::oneshot;

use super::Office;
use crate::{Server, ServerError};

pub(super) async fn run(server: &Server, office: &Office) -> Result<(), ServerError> {
    let keep = server.config.retention;
    loop {
        // First, so that a backup which names the new cluster key needs no other.
        server.rewrap_root_keys(office).await?;
        renew_authority(server, office).await?;
        raise_version(server, office).await?;
        tokio::time::sleep(server.config.collect_every).await;
        // Looked for in a snapshot first, so that the writer is held up only when there is something to remove.
        if crate::heavy(|| server.machine.state().garbage(server.now(), &keep)).is_some() {
            office.collect(keep).await?;
        }
    }
}

/// Gives the authority a new certificate half way through the old one's life, and wraps it in a new cluster key.
async fn renew_authority(server: &Server, office: &Office) -> Result<(), ServerError> {
    let (state, key, now) = (server.machine.state(), &server.config.key, server.now());
    let Some(cluster) = state.cluster() else { return Ok(()) };
    if cluster.authority_key.key != key.fingerprint() || cluster.certificate_expires.since(now) < AUTHORITY_LIFE / 2 {
        office.write(Command::Trust(TrustCommand::PutCluster(Authority::renew(cluster, key, now)?))).await?;
        tracing::info!("renewed the cluster's authority, under the cluster key {}", key.fingerprint().short());
    }
    Ok(())
}

/// Lets the log take a newer format once every server reads it.
async fn raise_version(server: &Server, office: &Office) -> Result<(), ServerError> {
    let version = server.membership().nodes().map(|(_, member)| member.format).min().unwrap_or_default();
    let raise = move |state: &drover_state::State, _| {
        let cluster = state.cluster().filter(|cluster| cluster.version < version)?;
        Some(Command::Trust(TrustCommand::PutCluster(Cluster { version, ..Cluster::clone(cluster) })))
    };
    office.decide(raise).await.map(drop)
}

impl Office {
    /// Removes all that has been finished for longer than `keep`.
    pub(crate) async fn collect(&self, keep: Retention) -> Result<(), ServerError> {
        /// Bounds the work when records finish as fast as they are removed.
        const SWEEPS_MAX: usize = 1000;
        for _ in 0..SWEEPS_MAX {
            let (found, any) = oneshot::channel();
            let sweep = move |state: &drover_state::State, now| {
                let garbage = state.garbage(now, &keep)?;
                let _ = found.send(());
                Some(Command::Collect(garbage))
            };
            self.decide(sweep).await?;
            if any.await.is_err() {
                break;
            }
        }
        Ok(())
    }
}
