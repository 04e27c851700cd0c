//! The leader's management of the membership: it adds servers as learners, and promotes them once they have caught up.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use drover_model::ServerId;
use openraft::ChangeMembers;
use openraft::async_runtime::WatchReceiver;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::Member;
use super::peers::Peer;
use crate::{Server, ServerError};

const MEMBERS_MAX: usize = 15;
/// How often a learner's progress is checked, and a failed change retried.
const RETRY: Duration = Duration::from_millis(50);
/// Raft acknowledges a change before its metrics show it, so a view may lack a learner that will never ask again.
const RECHECK_INTERVAL: Duration = Duration::from_millis(500);
/// A learner this few entries behind the leader has caught up.
const LAG_MAX: u64 = 4;
const CHANGE_TIMEOUT: Duration = Duration::from_secs(10);

type Change = ChangeMembers<ServerId, Member>;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum JoinResponse {
    /// The server asks again until it is a member.
    Underway,
    /// A server with the same id answers at this address. Two disks must never share a vote.
    #[serde(rename = "Twin")]
    DuplicateId(String),
    Retired,
}

/// Checks a server's request to join, and queues it for [`run`].
pub(super) async fn request_join(server: &Server, id: ServerId, member: Member) -> Result<JoinResponse, ServerError> {
    if !server.raft.is_leader() {
        return Err(ServerError::NotLeader);
    }
    let membership = server.membership();
    let state = server.fsm.state();
    if state.is_retired(id) {
        return Ok(JoinResponse::Retired);
    }
    if let Some(cluster) = state.cluster().filter(|cluster| member.format < cluster.version) {
        return Err(ServerError::Invalid(format!("the cluster writes format {}: run a newer drover", cluster.version)));
    }
    if let Some(listed) = membership.get_node(&id).filter(|listed| listed.address != member.address) {
        let there = Peer::new(&server.dialer, &listed.address).status(&server.member.address).await;
        if there.is_ok_and(|there| there.id == id && there.address != member.address) {
            return Ok(JoinResponse::DuplicateId(listed.address.clone()));
        }
    }
    let known: Vec<_> = membership.nodes().filter(|&(&other, _)| other != id).collect();
    let same_name = known.iter().find(|(_, other)| other.name == member.name && other.address != member.address);
    if let Some((_, other)) = same_name.filter(|(other, _)| server.is_answering(**other)) {
        return Err(ServerError::Invalid(format!("the server at {} is named {:?} already", other.address, other.name)));
    }
    let mut join_requests = server.join_requests.lock();
    if known.len() >= MEMBERS_MAX || join_requests.len() >= MEMBERS_MAX {
        return Err(ServerError::Invalid(format!("a cluster has at most {MEMBERS_MAX} servers: remove one first")));
    }
    join_requests.insert(id, member);
    server.new_join_request.notify_one();
    Ok(JoinResponse::Underway)
}

/// The facts from which the next membership change is decided.
struct MembershipView {
    members: BTreeMap<ServerId, Member>,
    voters: BTreeSet<ServerId>,
    /// Whether an earlier leader left a change of voters in joint consensus.
    joint: bool,
    caught_up: BTreeSet<ServerId>,
    answering: BTreeSet<ServerId>,
}

impl MembershipView {
    fn of(server: &Server) -> Self {
        let metrics = server.raft.metrics().borrow_watched().clone();
        let membership = &metrics.membership_config;
        let last = metrics.last_log_index.unwrap_or(0);
        let progress = metrics.replication.iter().flatten();
        let members: BTreeMap<_, _> = membership.nodes().map(|(&id, member)| (id, member.clone())).collect();
        Self {
            voters: membership.voter_ids().collect(),
            joint: membership.get_joint_config().len() > 1,
            caught_up: progress
                .filter(|(_, has)| has.is_some_and(|has| has.index + LAG_MAX >= last))
                .map(|(&id, _)| id)
                .collect(),
            answering: members.keys().copied().filter(|&id| server.is_answering(id)).collect(),
            members,
        }
    }

    /// The members that `id` replaces: those with its name or address that no longer answer.
    fn replaced_by(&self, id: ServerId) -> impl Iterator<Item = ServerId> {
        let new = self.members.get(&id);
        let same = move |old: &Member| new.is_some_and(|new| new.name == old.name || new.address == old.address);
        self.members
            .iter()
            .filter(move |(old, member)| same(member) && !self.answering.contains(old))
            .map(|(&old, _)| old)
    }

    fn learners(&self) -> impl Iterator<Item = ServerId> {
        self.members.keys().copied().filter(|id| !self.voters.contains(id))
    }

    fn next_change(&self) -> Option<Change> {
        let ready: Vec<_> =
            self.learners().filter(|id| self.caught_up.contains(id) && self.answering.contains(id)).collect();
        if self.joint {
            return Some(Change::AddVoterIds(BTreeSet::new()));
        }
        if !ready.is_empty() {
            let replaced: BTreeSet<_> = ready.iter().flat_map(|&id| self.replaced_by(id)).collect();
            return Some(Change::ReplaceAllVoters(self.voters.difference(&replaced).copied().chain(ready).collect()));
        }
        let replaced = self.answering.iter().flat_map(|&id| self.replaced_by(id));
        let idle: BTreeSet<_> = replaced.filter(|id| !self.voters.contains(id)).collect();
        (!idle.is_empty()).then_some(Change::RemoveNodes(idle))
    }
}

/// Runs for as long as this server leads.
pub(crate) async fn run(server: &Server) -> Infallible {
    loop {
        let view = MembershipView::of(server);
        let mut join_requests = std::mem::take(&mut *server.join_requests.lock());
        join_requests.insert(server.id, server.member.clone());
        join_requests.retain(|id, member| view.members.get(id) != Some(member));
        let change = if join_requests.is_empty() || view.joint {
            view.next_change()
        } else {
            Some(Change::SetNodes(join_requests))
        };
        match change {
            Some(change) => {
                if let Err(error) = change_membership(server, change).await {
                    tracing::debug!("{error}");
                    sleep(RETRY).await;
                }
            }
            None => {
                let wait = if view.learners().next().is_some() { RETRY } else { RECHECK_INTERVAL };
                let _ = timeout(wait, server.new_join_request.notified()).await;
            }
        }
    }
}

pub(crate) async fn change_membership(server: &Server, change: Change) -> Result<(), ServerError> {
    let changed = timeout(CHANGE_TIMEOUT, server.raft.change_membership(change, false)).await;
    let changed = changed.map_err(|_| ServerError::Interrupted)?;
    changed.map_err(|error| ServerError::Failed(format!("cannot change the set of servers: {error}")))?;
    let membership = server.membership();
    let voters: Vec<_> = membership.voter_ids().filter_map(|id| Some(&*membership.get_node(&id)?.name)).collect();
    tracing::info!("the servers that vote are {}", voters.join(", "));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ids(ids: &[u64]) -> BTreeSet<ServerId> {
        ids.iter().map(|&id| id.into()).collect()
    }

    /// Voters 1, 2 and 3, and the learner 4, which has the address of 3.
    fn view(caught_up: &[u64], answering: &[u64]) -> MembershipView {
        let member =
            |name: &str, address: &str| Member { name: name.into(), address: address.into(), ..Member::default() };
        let members = [member("a", "a:1"), member("b", "b:1"), member("c", "c:1"), member("d", "c:1")];
        let members = (1..).map(ServerId::from).zip(members).collect();
        MembershipView {
            members,
            voters: ids(&[1, 2, 3]),
            joint: false,
            caught_up: ids(caught_up),
            answering: ids(answering),
        }
    }

    #[test]
    fn a_new_server_votes_only_once_it_has_caught_up() {
        assert_eq!(view(&[1, 2], &[1, 2, 4]).next_change(), None);
    }

    #[test]
    fn a_wiped_server_takes_the_vote_of_the_one_that_it_was() {
        assert_eq!(view(&[1, 2, 4], &[1, 2, 4]).next_change(), Some(Change::ReplaceAllVoters(ids(&[1, 2, 4]))));
    }
}
