//! Standing for election early, when the leader's process has died.
//!
//! Silence may be a pause, and is given time. A closed connection is better evidence.

use std::convert::Infallible;
use std::ops::Range;
use std::time::Duration;

use tokio::time::sleep;

use super::LEASE_MILLIS;
use crate::{Server, StartError, lock};

/// No server votes while the old leader's lease lasts. The range keeps two from standing at once.
const WAIT_MILLIS: Range<u64> = LEASE_MILLIS + 10..LEASE_MILLIS + 110;

pub(crate) async fn watch(server: &Server) -> Result<Infallible, StartError> {
    loop {
        server.leader_disconnected.notified().await;
        let wait = lock(&server.random).u64(WAIT_MILLIS);
        sleep(Duration::from_millis(wait)).await;
        // With a pre-vote, this comes to nothing if a leader has been heard from meanwhile, here or by the others.
        server.raft.trigger().elect(true).await?;
    }
}
