//! Agreeing on the log with the other servers, through `openraft`.

pub(crate) mod autopilot;
pub(crate) mod early_election;
pub(crate) mod joining;
pub(crate) mod peer_status;
pub(crate) mod peers;
pub(crate) mod recovery;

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
/// Draws election time-outs from a seed.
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
    /// Its release.
    pub build: String,
    /// The newest format that it reads. The cluster's version may rise once every member's has.
    pub format: u32,
}

/// One entry of the log, as the leader proposes it.
///
/// The leader works it out against a state that is not yet committed. It takes effect only in the term and on the
/// very state that it assumed, so nothing that a deposed leader planned can land.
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
    /// There are none: the parts sent so far become the state.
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

/// For how long after a leader's last word a server votes for no other.
const LEASE_MILLIS: u64 = 500;

pub(crate) fn config() -> Arc<openraft::Config> {
    Arc::new(openraft::Config {
        // A follower stands for election after the lease and then a random time-out: 800 to 1,000 ms. With the
        // gap between heartbeats, a leader keeps its office through a pause of 700 ms.
        heartbeat_interval: 100,
        election_timeout_min: 300,
        election_timeout_max: LEASE_MILLIS,
        enable_pre_vote: Some(true),
        // A follower whose disk has lost entries is sent them again. Otherwise it would stay behind for ever.
        allow_log_reversion: Some(true),
        install_snapshot_timeout: 10 * 60 * 1000,
        // Entries differ too much in size to be counted: see `upkeep::compact`.
        snapshot_policy: openraft::SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: 16,
        api_channel_size: Some(1024),
        notification_channel_size: Some(1024),
        ..openraft::Config::default()
    })
}
