//! Lets an election finish when saving a vote takes longer than the election timeout.
//!
//! An election waits for three votes to be saved in turn: the candidate's, a voter's, and the winner's as the leader.
//! Each server's timer runs meanwhile, so on a slow disk one of them would always start the next election first. A
//! server that was slow to save a vote therefore starts none for a while. On a fast disk this does nothing.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use crate::{Server, StartError};

/// Three saves of this length fit well within the shortest election timeout.
const SAVE_FAST_MAX: Duration = Duration::from_millis(50);
/// The wait, in saves like this server's own: two are still to come, and each may queue behind another write.
const SAVES_AWAITED: u32 = 5;
/// One stall of the disk must not keep a server out of elections for long.
const WAIT_MAX: Duration = Duration::from_secs(30);

pub(crate) async fn watch(server: &Server) -> Result<Infallible, StartError> {
    let mut is_saving = server.log.is_saving_vote();
    let mut held_until = None;
    loop {
        let wait = held_until.map_or(Duration::MAX, |until: Instant| until.saturating_duration_since(Instant::now()));
        if timeout(wait, is_saving.wait_for(|is_saving| *is_saving)).await.is_err() {
            held_until = None;
            server.raft.runtime_config().elect(true);
            continue;
        }
        let began = Instant::now();
        if timeout(SAVE_FAST_MAX, is_saving.wait_for(|is_saving| !is_saving)).await.is_err() {
            // Raft does nothing else while it saves a vote, so it sees this before it looks at its timer.
            server.raft.runtime_config().elect(false);
            // One save may follow another at once, so any change means that this one has ended.
            is_saving.changed().await.ok();
            held_until = held_until.max(Some(Instant::now() + WAIT_MAX.min(began.elapsed() * SAVES_AWAITED)));
        }
    }
}
