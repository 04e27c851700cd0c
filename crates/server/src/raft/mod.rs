//! Replicates the log with the other servers, through `openraft`.
//!
//! `peers` is the transport, and `peer_status` what it has learned. `joining` finds or bootstraps the cluster,
//! `autopilot` manages its membership, `early_election` reacts to a dead leader, `slow_disk` gives an election time
//! to finish, and `recovery` handles a lost quorum.

pub(crate) mod autopilot;
pub(crate) mod early_election;
pub(crate) mod joining;
pub(crate) mod peer_status;
pub(crate) mod peers;
pub(crate) mod recovery;
pub(crate) mod slow_disk;

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use drover_model::{Index, ServerId, Timestamp};
use openraft::type_config::alias;
use serde::{Deserialize, Serialize};

use crate::store::StateMachine;

openraft::declare_raft_types!(
    pub(crate) Types: D = Proposal, R = Applied, NodeId = ServerId, Node = Member, AsyncRuntime = Runtime
);

#[cfg(not(test))]
type Runtime = openraft::impls::TokioRuntime;
/// Takes election timeouts from a seed, so that a simulation replays.
#[cfg(test)]
pub(crate) type Runtime = openraft::rt::deterministic_rng::DeterministicRng<openraft::impls::TokioRuntime>;

pub(crate) type Raft = openraft::Raft<Types, StateMachine>;
pub(crate) type Entry = alias::EntryOf<Types>;
pub(crate) type LogId = alias::LogIdOf<Types>;
pub(crate) type Vote = alias::VoteOf<Types>;
pub(crate) type StoredMembership = alias::StoredMembershipOf<Types>;
pub(crate) type SnapshotMeta = alias::SnapshotMetaOf<Types>;
pub(crate) type Snapshot = alias::SnapshotOf<Types, Bytes>;

/// A server, as the others know it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    pub datacenter: String,
    /// `host:port` at which agents reach it.
    pub address: String,
    /// The server's release.
    pub build: String,
    /// The newest format that the server reads. The cluster's format is raised once every member's has been.
    pub format: u32,
}

/// One entry of the log, as the leader proposes it.
///
/// The leader computes it against a state that is not yet committed. It takes effect only in the term and on the exact
/// state that it assumed, so nothing that a deposed leader planned can be applied.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Proposal {
    pub(crate) format: u32,
    pub(crate) term: u64,
    pub(crate) base: Index,
    pub(crate) step: Step,
    pub(crate) bytes: Bytes,
}

/// What a proposal's bytes are.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Step {
    /// `(Timestamp, Command)` pairs, one after another.
    Commands,
    BackupPart {
        number: usize,
    },
    /// No bytes: the backup parts sent so far become the state.
    Restore {
        at: Timestamp,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Applied {
    Yes,
    Stale,
}

/// Leaves out the bytes, which may hold users' secrets.
impl fmt::Debug for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} of {} bytes after {}", self.step, self.bytes.len(), self.base)
    }
}

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// For how long after a leader's last message a server refuses to vote for another.
const LEASE_MILLIS: u64 = 500;

/// `multiplier` scales the times.
pub(crate) fn config(multiplier: u32) -> Arc<openraft::Config> {
    let multiplier = u64::from(multiplier);
    Arc::new(openraft::Config {
        // A follower starts an election after the lease and then a random timeout: 800 to 1,000 ms. Allowing for the
        // gap between heartbeats, a leader survives a pause of 700 ms.
        heartbeat_interval: 100 * multiplier,
        election_timeout_min: 300 * multiplier,
        election_timeout_max: LEASE_MILLIS * multiplier,
        enable_pre_vote: Some(true),
        // Resend entries to a follower whose disk has lost them, where openraft would otherwise stop the leader. Such a
        // follower can vote before any leader has seen its log, so refusing it here would protect no write.
        allow_log_reversion: Some(true),
        install_snapshot_timeout: 10 * 60 * 1000,
        // Entries differ too much in size to be counted: see `maintenance::compact`.
        snapshot_policy: openraft::SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: 16,
        api_channel_size: Some(1024),
        notification_channel_size: Some(1024),
        ..openraft::Config::default()
    })
}
