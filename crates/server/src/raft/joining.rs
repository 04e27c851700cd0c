//! How a server joins its cluster, or bootstraps a new one.
//!
//! A server without a leader asks every server that it knows of for its status. If one has a cluster, it asks that
//! cluster's leader to add it. Only if none has, and `bootstrap_expect` new servers have met, does the one with the
//! lowest id start a log. Each server follows one log for life, and a new log takes no writes until it has
//! `bootstrap_expect` voters, so a wiped server never starts a second cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use drover_model::{ClusterId, ServerId};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::autopilot::JoinResponse;
use super::peers::{Peer, PeerError};
use crate::store::{StoredIdentity, is_full};
use crate::{Server, StartError};

const RETRY_MIN: Duration = Duration::from_millis(50);
const RETRY_MAX: Duration = Duration::from_secs(2);
/// How long a server that could bootstrap alone first waits to be contacted by a cluster that it was wiped from.
const LISTEN_FIRST: Duration = Duration::from_secs(3);
/// The most addresses that a server remembers from others.
const CONTACTS_MAX: usize = 64;

/// What one server reports about itself to another.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct ServerStatus {
    pub(crate) id: ServerId,
    pub(super) address: String,
    expect: usize,
    #[serde(rename = "lineage")]
    pub(crate) incarnation: Option<ClusterId>,
    pub(super) leader: Option<String>,
    contacts: BTreeSet<String>,
}

#[derive(Debug, PartialEq)]
enum JoinStep {
    Bootstrap,
    Join { incarnation: ClusterId, leader: String },
    Wait(WaitReason),
}

#[derive(Debug, PartialEq, thiserror::Error)]
enum WaitReason {
    #[error("waiting for a leader")]
    Leader,
    #[error("waiting to be joined to a cluster, since `bootstrap_expect` is not set")]
    ExplicitJoin,
    #[error("waiting for more servers: {met} of the {expect} in `bootstrap_expect` have met")]
    MoreServers { met: usize, expect: usize },
    #[error("not founding a cluster: `bootstrap_expect` is {ours} here and {theirs} on another server")]
    ExpectMismatch { ours: usize, theirs: usize },
    #[error("the servers that answer belong to another cluster")]
    OtherCluster,
}

fn decide(ours: &ServerStatus, others: &[ServerStatus]) -> JoinStep {
    let incarnations = || others.iter().filter_map(|other| other.incarnation);
    if let Some(incarnation) = ours.incarnation.or(incarnations().next()) {
        let same_cluster = others.iter().filter(|other| other.incarnation == Some(incarnation));
        return match same_cluster.clone().find_map(|other| other.leader.clone()) {
            Some(leader) => JoinStep::Join { incarnation, leader },
            None if same_cluster.count() == 0 && incarnations().count() > 0 => JoinStep::Wait(WaitReason::OtherCluster),
            None => JoinStep::Wait(WaitReason::Leader),
        };
    }
    let bootstrappers = others.iter().filter(|other| other.expect > 0);
    if ours.expect == 0 {
        return JoinStep::Wait(WaitReason::ExplicitJoin);
    }
    if let Some(other) = bootstrappers.clone().find(|other| other.expect != ours.expect) {
        return JoinStep::Wait(WaitReason::ExpectMismatch { ours: ours.expect, theirs: other.expect });
    }
    let met: BTreeSet<_> = others.iter().map(|other| other.id).chain([ours.id]).collect();
    match met.len() {
        met if met < ours.expect => JoinStep::Wait(WaitReason::MoreServers { met, expect: ours.expect }),
        _ if bootstrappers.clone().all(|other| ours.id <= other.id) => JoinStep::Bootstrap,
        _ => JoinStep::Wait(WaitReason::Leader),
    }
}

fn own_status(server: &Server) -> ServerStatus {
    let mut contacts = server.contacts.lock().clone();
    contacts.extend(server.membership().nodes().map(|(_, member)| member.address.clone()));
    let leader = server.raft_leader().map(|(_, member)| member.address);
    ServerStatus {
        id: server.id,
        address: server.member.address.clone(),
        expect: server.config.bootstrap_expect,
        incarnation: *server.incarnation.borrow(),
        leader,
        contacts,
    }
}

/// Remembers the server at `address`, and returns this server's status for it.
pub(crate) fn add_contact(server: &Server, address: String) -> ServerStatus {
    let mut contacts = server.contacts.lock();
    if contacts.len() < CONTACTS_MAX && address != server.member.address && contacts.insert(address) {
        server.new_contact.notify_one();
    }
    drop(contacts);
    own_status(server)
}

/// Whether there is a leader, and the membership has this server's current name, address and release.
fn is_registered(server: &Server) -> bool {
    server.membership().get_node(&server.id) == Some(&server.member) && server.raft_leader().is_some()
}

pub(crate) async fn run(server: &Server) -> Result<Infallible, StartError> {
    if *server.incarnation.borrow() == Some(bootstrapped_by(server.id))
        && server.raft.is_initialized().await == Ok(false)
    {
        bootstrap(server).await?;
    }
    if server.incarnation.borrow().is_none()
        && server.config.bootstrap_expect == 1
        && !is_loopback(&server.member.address)
    {
        let _ = tokio::time::timeout(LISTEN_FIRST, server.new_contact.notified()).await;
    }
    let mut pause = RETRY_MIN;
    let mut logged = BTreeSet::new();
    loop {
        let problems = if is_registered(server) { BTreeSet::new() } else { try_once(server).await? };
        // Log only once the back-off is at its longest: every start has brief problems that need no warning.
        if pause == RETRY_MAX {
            for problem in problems.difference(&logged) {
                tracing::warn!("{problem}");
            }
            logged = problems;
        }
        let woken = tokio::time::timeout(pause, server.new_contact.notified()).await.is_ok();
        pause = if woken { RETRY_MIN } else { RETRY_MAX.min(pause * 3 / 2) };
    }
}

fn is_loopback(address: &str) -> bool {
    drover_protocol::net::host(address).parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

/// Makes one attempt to join or bootstrap, and returns the problems that it met.
async fn try_once(server: &Server) -> Result<BTreeSet<String>, StartError> {
    let (others, mut problems) = poll_servers(server).await;
    let ours = own_status(server);
    for (&id, listed) in server.membership().nodes() {
        let matching = others.iter().filter(|other| other.id == id && other.incarnation == ours.incarnation);
        if let Some(real) = matching.max_by_key(|other| other.address == listed.address) {
            server.peer_statuses.note_move(id, &listed.address, &real.address);
        }
    }
    match decide(&ours, &others) {
        // A lone server cannot be outvoted, so every server that it knows of must first confirm that there is no
        // cluster.
        JoinStep::Bootstrap if ours.expect == 1 && !problems.is_empty() => {
            problems.insert("not founding a cluster until every server that it is to join has answered".into());
        }
        JoinStep::Bootstrap => {
            adopt_incarnation(server, bootstrapped_by(server.id)).await?;
            bootstrap(server).await?;
        }
        JoinStep::Join { incarnation, leader } => {
            adopt_incarnation(server, incarnation).await?;
            match Peer::new(&server.dialer, &leader).join(incarnation, server.id, server.member.clone()).await {
                Ok(JoinResponse::Underway) => {}
                Ok(JoinResponse::DuplicateId(address)) => return Err(StartError::DuplicateId(address)),
                Ok(JoinResponse::Retired) => return Err(StartError::Retired),
                Err(error) => problems.extend([format!("cannot join the leader at {leader}: {error}")]),
            }
        }
        JoinStep::Wait(cause) => problems.extend([cause.to_string()]),
    }
    Ok(problems)
}

/// Gets the status of every known server, and of the servers that those know.
async fn poll_servers(server: &Server) -> (Vec<ServerStatus>, BTreeSet<String>) {
    let mut answers: BTreeMap<String, Result<ServerStatus, PeerError>> = BTreeMap::new();
    let mut unasked = own_status(server).contacts;
    unasked.remove(&server.member.address);
    while !unasked.is_empty() && answers.len() < CONTACTS_MAX {
        let ask = async |address: String| {
            let answer = Peer::new(&server.dialer, &address).status(&server.member.address).await;
            (address, answer)
        };
        answers.extend(join_all(unasked.into_iter().map(ask)).await);
        let heard_of = answers.values().flatten().flat_map(|other| &other.contacts);
        unasked = heard_of.filter(|&at| !answers.contains_key(at) && *at != server.member.address).cloned().collect();
    }
    let failed = answers.iter().filter_map(|(address, answer)| Some((address, answer.as_ref().err()?)));
    let problems = failed.map(|(address, error)| format!("cannot reach the server at {address}: {error}")).collect();
    (answers.into_values().flatten().filter(|other| other.id != server.id).collect(), problems)
}

async fn adopt_incarnation(server: &Server, incarnation: ClusterId) -> Result<(), StartError> {
    if server.incarnation.borrow().is_none() {
        let identity = StoredIdentity { id: server.id, incarnation: Some(incarnation) };
        while let Err(error) = identity.save(&*server.disk).await {
            if !is_full(&error) {
                return Err(error.into());
            }
            tracing::warn!("cannot join a cluster until there is room: {error}");
            tokio::time::sleep(RETRY_MAX).await;
        }
        server.incarnation.send_replace(Some(incarnation));
    }
    Ok(())
}

/// An incarnation is named after the server that bootstraps it, which can so detect a crash before the first entry.
fn bootstrapped_by(bootstrapper: ServerId) -> ClusterId {
    ClusterId::from_bits(bootstrapper.bits())
}

async fn bootstrap(server: &Server) -> Result<(), StartError> {
    tracing::info!("founding a new cluster");
    let alone = BTreeMap::from([(server.id, server.member.clone())]);
    server.raft.initialize(alone).await.map_err(|error| StartError::Raft(error.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn new(id: u64, expect: usize) -> ServerStatus {
        ServerStatus {
            id: id.into(),
            address: String::new(),
            expect,
            incarnation: None,
            leader: None,
            contacts: BTreeSet::new(),
        }
    }

    fn member(id: u64, incarnation: u128, leader: Option<&str>) -> ServerStatus {
        ServerStatus {
            incarnation: Some(ClusterId::from_bits(incarnation)),
            leader: leader.map(Into::into),
            ..new(id, 3)
        }
    }

    #[test]
    fn the_lowest_id_bootstraps_once_enough_have_met() {
        assert_eq!(decide(&new(1, 1), &[]), JoinStep::Bootstrap);
        assert_eq!(
            decide(&new(1, 3), &[new(2, 3), new(2, 3)]),
            JoinStep::Wait(WaitReason::MoreServers { met: 2, expect: 3 })
        );
        assert_eq!(decide(&new(1, 3), &[new(2, 3), new(3, 3)]), JoinStep::Bootstrap);
        assert_eq!(decide(&new(2, 3), &[new(1, 3), new(3, 3)]), JoinStep::Wait(WaitReason::Leader));
        assert_eq!(decide(&new(1, 1), &[new(2, 3)]), JoinStep::Wait(WaitReason::ExpectMismatch { ours: 1, theirs: 3 }));
    }

    #[test]
    fn wiped_servers_never_bootstrap_beside_a_survivor() {
        let others = [new(2, 3), new(3, 3), member(4, 9, None)];
        assert_eq!(decide(&new(1, 3), &others), JoinStep::Wait(WaitReason::Leader));
        let join = JoinStep::Join { incarnation: ClusterId::from_bits(9), leader: "d:4647".into() };
        assert_eq!(decide(&new(1, 1), &[member(4, 9, Some("d:4647"))]), join);
    }

    #[test]
    fn a_member_of_one_cluster_never_joins_another() {
        assert_eq!(
            decide(&member(1, 8, None), &[member(4, 9, Some("d:4647"))]),
            JoinStep::Wait(WaitReason::OtherCluster)
        );
    }
}
