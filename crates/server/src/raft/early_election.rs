//! Starts an election early when the leader's process has died.
//!
//! A silent leader may only be paused, so it gets the full timeout. A closed connection is stronger evidence.

use std::convert::Infallible;
use std::ops::Range;
use std::time::Duration;

use tokio::time::sleep;

use super::LEASE_MILLIS;
use crate::{Server, StartError};

/// No server votes during the old leader's lease. The random range keeps two servers from campaigning at once.
const WAIT_MILLIS: Range<u64> = LEASE_MILLIS + 10..LEASE_MILLIS + 110;

pub(crate) async fn watch(server: &Server) -> Result<Infallible, StartError> {
    loop {
        server.leader_disconnected.notified().await;
        let wait = server.random.lock().u64(WAIT_MILLIS);
        sleep(Duration::from_millis(wait) * server.config.raft_multiplier).await;
        // A trigger would override the wait that `slow_disk` has set.
        if !server.raft.runtime_config().is_elect_enabled() {
            continue;
        }
        // The pre-vote makes this harmless if any server has heard from a leader meanwhile.
        server.raft.trigger().elect(true).await?;
    }
}
