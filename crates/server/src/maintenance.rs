//! Background work on every server, leader or not: renewing its certificate and compacting its log.

use std::convert::Infallible;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::raft::LogId;
use crate::{Server, StartError};

const CERTIFICATE_CHECK_EVERY: Duration = Duration::from_secs(60 * 60);
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(60);
/// Gives Raft time to purge the log before its size is read again.
const COMPACTION_PAUSE: Duration = Duration::from_secs(1);

pub(crate) async fn run(server: &Server) -> Result<Infallible, StartError> {
    let rewrapped = Notify::new();
    tokio::select! {
        biased;
        never = keep_credentials(server, &rewrapped) => match never {},
        ended = compact(server, &rewrapped) => ended,
    }
}

async fn keep_credentials(server: &Server, rewrapped: &Notify) -> Infallible {
    let mut states = server.watch();
    let mut wrapped_by = None;
    loop {
        let cluster = states.borrow_and_update().cluster().cloned();
        let key = cluster.as_ref().map(|cluster| (cluster.authority_key.key, cluster.cross_signed.first().cloned()));
        if std::mem::replace(&mut wrapped_by, key.clone()).is_some_and(|before| Some(before) != key) {
            rewrapped.notify_one();
        }
        // A server that is catching up replays states from before its cluster key, so failure is not fatal here.
        if let Err(error) = server.credentials_for(&server.fsm.state()) {
            tracing::info!("no certificate for this server yet: {error}");
        }
        let _ = timeout(CERTIFICATE_CHECK_EVERY, states.wait_for(|state| state.cluster() != cluster.as_ref())).await;
    }
}

/// Takes a snapshot whenever the log has grown by more than a snapshot's size, which keeps the two in proportion. It
/// also takes one after the cluster key or the authority's key changes, so that nothing of the old key stays on disk.
async fn compact(server: &Server, rewrapped: &Notify) -> Result<Infallible, StartError> {
    let mut floor = 0;
    loop {
        let due = floor + server.config.log_bytes_max.max(server.fsm.snapshot_bytes());
        let keep_nothing = tokio::select! {
            biased;
            () = rewrapped.notified() => true,
            () = server.log.grown_to(due) => false,
        };
        let needed = server.fsm.applied();
        server.raft.trigger().snapshot().await?;
        let covers = |metrics: &openraft::RaftMetrics<_>| metrics.snapshot >= needed;
        let taken = server.raft.wait(Some(SNAPSHOT_TIMEOUT)).metrics(covers, "a snapshot").await;
        match taken.ok().and_then(|metrics| metrics.snapshot) {
            Some(LogId { index, .. }) if keep_nothing => server.raft.trigger().purge_log(index).await?,
            None if keep_nothing => rewrapped.notify_one(),
            _ => {}
        }
        sleep(COMPACTION_PAUSE).await;
        floor = server.log.bytes();
    }
}
