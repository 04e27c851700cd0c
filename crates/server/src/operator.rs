//! Operator requests about the servers themselves: membership, leadership, and restoring backups.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use drover_model::ServerId;
use drover_state::{Command, TrustCommand};
use futures_util::future::join_all;
use openraft::ChangeMembers;
use openraft::async_runtime::WatchReceiver;
use tokio::time::timeout;

use crate::raft::peers::Peer;
use crate::raft::{Member, autopilot, joining};
use crate::{Backup, Server, ServerError, run_blocking};

const TRANSFER_TIMEOUT: Duration = Duration::from_secs(3);
/// How many entries a healthy member may be behind its leader.
const HEALTHY_LAG_MAX: u64 = 250;

#[derive(Debug, Clone, PartialEq)]
pub struct MemberStatus {
    pub id: ServerId,
    pub member: Member,
    /// A new server does not vote until it has caught up.
    pub voter: bool,
    pub leader: bool,
}

/// A member's health, as the leader sees it.
#[derive(Debug, Clone, PartialEq)]
pub struct MemberHealth {
    pub status: MemberStatus,
    pub answers: bool,
    pub caught_up: bool,
    /// How long ago the member last answered this leader, if it ever has.
    pub silence: Option<Duration>,
    pub last_index: u64,
}

/// This server's own view of Raft.
#[derive(Debug, Clone, PartialEq)]
pub struct RaftStats {
    /// `Leader`, `Follower`, `Candidate`, `Learner` or `Shutdown`.
    pub role: String,
    pub term: u64,
    pub last_log_index: u64,
    pub commit_index: u64,
    pub applied_index: u64,
    pub snapshot_index: u64,
    pub log_bytes: u64,
    pub disk_full: bool,
}

/// A backup that [`Server::open_snapshot`] has verified, and that this cluster can restore.
pub struct Restorable(Bytes);

impl Server {
    /// This server as it describes itself, whether or not it is a member yet.
    pub fn member(&self) -> &Member {
        &self.member
    }

    pub fn members(&self) -> Vec<MemberStatus> {
        let membership = self.membership();
        let leader = self.raft_leader().map(|(id, _)| id);
        let voters: BTreeSet<_> = membership.voter_ids().collect();
        let status = |(&id, member): (&ServerId, &Member)| MemberStatus {
            id,
            member: member.clone(),
            voter: voters.contains(&id),
            leader: leader == Some(id),
        };
        membership.nodes().map(status).collect()
    }

    /// The members that answer this server now. Asking takes up to a second.
    pub async fn alive(&self) -> BTreeSet<ServerId> {
        let ask = async |known: MemberStatus| {
            let status = Peer::new(&self.dialer, &known.member.address).status(&self.member.address).await;
            status.is_ok_and(|status| status.id == known.id).then_some(known.id)
        };
        let others = self.members().into_iter().filter(|known| known.id != self.id);
        join_all(others.map(ask)).await.into_iter().flatten().chain([self.id]).collect()
    }

    /// Each member's health. Only the leader has the replication figures.
    pub async fn health(&self) -> Vec<MemberHealth> {
        let alive = self.alive().await;
        let metrics = self.raft.metrics().borrow_watched().clone();
        let health = |status: MemberStatus| {
            let heard = metrics.heartbeat.as_ref().and_then(|all| all.get(&status.id)?.as_ref());
            let has = metrics.replication.as_ref().and_then(|all| *all.get(&status.id)?);
            let last_index = has.map_or(0, |has| has.index);
            MemberHealth {
                answers: alive.contains(&status.id),
                caught_up: last_index + HEALTHY_LAG_MAX >= metrics.last_log_index.unwrap_or(0),
                silence: (status.id == self.id)
                    .then_some(Duration::ZERO)
                    .or(heard.map(|at| openraft::Instant::elapsed(&**at))),
                last_index,
                status,
            }
        };
        self.members().into_iter().map(health).collect()
    }

    pub fn raft_stats(&self) -> RaftStats {
        let metrics = self.raft.metrics().borrow_watched().clone();
        let index = |id: Option<crate::raft::LogId>| id.map_or(0, |id| id.index);
        RaftStats {
            role: format!("{:?}", metrics.state),
            term: metrics.current_term,
            last_log_index: metrics.last_log_index.unwrap_or(0),
            commit_index: index(metrics.local_committed),
            applied_index: index(metrics.last_applied),
            snapshot_index: index(metrics.snapshot),
            log_bytes: self.log.bytes(),
            disk_full: self.log.disk_is_full(),
        }
    }

    /// Introduces this server and the one at `address` to each other. Whichever has no cluster joins the other's.
    pub async fn join(&self, address: &str) -> Result<(), ServerError> {
        let theirs = Peer::new(&self.dialer, address).status(&self.member.address).await;
        let theirs = theirs.map_err(|error| ServerError::Failed(format!("cannot join {address}: {error}")))?;
        if theirs.incarnation.zip(*self.incarnation.borrow()).is_some_and(|(theirs, ours)| theirs != ours) {
            return Err(ServerError::Invalid(format!("cannot join {address}: it belongs to another cluster")));
        }
        joining::add_contact(self, address.to_owned());
        Ok(())
    }

    /// Removes a server, given by name, address or id, from the cluster. If it is running, it stops and cannot rejoin.
    pub async fn remove_server(&self, which: &str) -> Result<(), ServerError> {
        self.read().await?;
        let MemberStatus { id, voter, .. } = self.find_member(which)?;
        if id == self.id {
            // A leader cannot remove itself. The caller retries on the new leader.
            self.transfer_leadership(None).await?;
            return Err(ServerError::NotLeader);
        }
        let alive = self.alive().await;
        let staying: Vec<_> = self.membership().voter_ids().filter(|&other| other != id).collect();
        if 2 * staying.iter().filter(|other| alive.contains(other)).count() <= staying.len() {
            return Err(ServerError::Invalid(
                "the servers that would be left have no quorum: remove dead ones first".into(),
            ));
        }
        if alive.contains(&id) {
            self.write(Command::Trust(TrustCommand::Retire(id))).await?;
        }
        let change = if voter { ChangeMembers::RemoveVoters } else { ChangeMembers::RemoveNodes };
        autopilot::change_membership(self, change([id].into())).await
    }

    /// Transfers leadership to the server with this name, address or id, or else to the most up-to-date one.
    pub async fn transfer_leadership(&self, to: Option<&str>) -> Result<MemberStatus, ServerError> {
        let leader_state = self.leader_state()?;
        let target = match to {
            Some(which) => self.find_member(which)?,
            None => self
                .best_transfer_target()
                .ok_or_else(|| ServerError::Invalid("no other server can take the lead".into()))?,
        };
        if !target.voter || !self.is_answering(target.id) {
            return Err(ServerError::Invalid(format!(
                "server {:?} cannot lead: it is behind or away",
                target.member.name
            )));
        }
        let _writes_paused = leader_state.pause_writes(TRANSFER_TIMEOUT).await;
        if target.id != self.id {
            self.raft
                .trigger()
                .transfer_leader(target.id)
                .await
                .map_err(|error| ServerError::Failed(error.to_string()))?;
        }
        let taken = timeout(
            TRANSFER_TIMEOUT * self.config.raft_multiplier,
            self.until_raft(|metrics| metrics.current_leader == Some(target.id)),
        )
        .await;
        taken.map_err(|_| ServerError::Failed(format!("server {:?} did not take the lead", target.member.name)))?;
        Ok(MemberStatus { leader: true, ..target })
    }

    pub(crate) fn best_transfer_target(&self) -> Option<MemberStatus> {
        let progress = self.raft.metrics().borrow_watched().replication.clone()?;
        let targets = self
            .members()
            .into_iter()
            .filter(|target| target.voter && target.id != self.id && self.is_answering(target.id));
        targets.max_by_key(|target| (!self.peer_statuses.disk_is_full(target.id), progress.get(&target.id).copied()))
    }

    fn find_member(&self, which: &str) -> Result<MemberStatus, ServerError> {
        let names = |known: &MemberStatus| {
            let Member { name, address, .. } = &known.member;
            [name.clone(), address.clone(), known.id.to_string(), known.id.short()]
        };
        // A server and its replacement briefly share a name. Prefer the one that does not answer: it is the old one.
        let found = self.members().into_iter().filter(|known| names(known).iter().any(|name| name == which));
        found.min_by_key(|known| self.is_answering(known.id)).ok_or_else(|| ServerError::NoSuchServer(which.to_owned()))
    }

    /// Reads a backup and checks that this cluster could restore it. It changes nothing.
    pub fn open_snapshot(&self, bytes: Bytes) -> Result<(Backup, Restorable), ServerError> {
        let refuse = |cause: &dyn std::fmt::Display| ServerError::Invalid(format!("nothing was restored: {cause}"));
        let bytes = run_blocking(|| crate::backup::decrypt(bytes, &self.config.key)).map_err(|cause| refuse(&cause))?;
        let backup =
            run_blocking(|| Backup::read(&bytes)).map_err(|cause| refuse(&format_args!("the snapshot {cause}")))?;
        let cluster = backup.state.cluster().ok_or_else(|| refuse(&"the snapshot holds no cluster"))?;
        if backup.state.format() > self.shared_format() {
            return Err(refuse(&drover_state::Rejection::TooNew(backup.state.format())));
        }
        self.config.key.open(&cluster.authority_key).map_err(|cause| refuse(&cause))?;
        for key in backup.state.root_keys() {
            self.config.key.open(&key.secret).map_err(|cause| refuse(&cause))?;
        }
        Ok((backup, Restorable(bytes)))
    }

    /// Replaces the cluster's whole state with a backup's.
    pub async fn restore_snapshot(&self, Restorable(bytes): Restorable) -> Result<(), ServerError> {
        self.writable_leader_state()?.restore(bytes).await.map(drop)
    }
}
