//! How a server finds its cluster, or founds it.
//!
//! A server without a leader asks every server that it has heard of how it stands. If one has a cluster, it asks that
//! cluster's leader to be a member. Only if none has, and `bootstrap_expect` new servers have met, does the one with
//! the lowest id begin a log. Each server follows one log for life, and a new log takes no work until it has
//! `bootstrap_expect` voters, so a wiped server never starts a second cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use drover_model::{ClusterId, ServerId};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::peers::{Peer, PeerError};
use super::steward::Admission;
use crate::store::{StoredIdentity, is_full};
use crate::{Server, StartError, lock};

const RETRY_MIN: Duration = Duration::from_millis(50);
const RETRY_MAX: Duration = Duration::from_secs(2);
/// How long a server that could found a cluster by itself first listens for one that it was in before it was wiped.
const LISTEN_FIRST: Duration = Duration::from_secs(3);
/// The most addresses that a server remembers from others.
const CONTACTS_MAX: usize = 64;

/// What one server tells another about itself.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Standing {
    pub(crate) id: ServerId,
    pub(super) address: String,
    expect: usize,
    pub(crate) lineage: Option<ClusterId>,
    pub(super) leader: Option<String>,
    contacts: BTreeSet<String>,
}

#[derive(Debug, PartialEq)]
enum Move {
    Found,
    Join { lineage: ClusterId, leader: String },
    Wait(Cause),
}

#[derive(Debug, PartialEq, thiserror::Error)]
enum Cause {
    #[error("waiting for a leader")]
    Leader,
    #[error("waiting to be joined to a cluster, since `bootstrap_expect` is not set")]
    Invitation,
    #[error("waiting for more servers: {met} of the {expect} in `bootstrap_expect` have met")]
    Company { met: usize, expect: usize },
    #[error("not founding a cluster: `bootstrap_expect` is {ours} here and {theirs} on another server")]
    Disagreement { ours: usize, theirs: usize },
    #[error("the servers that answer belong to another cluster")]
    OtherCluster,
}

fn decide(us: &Standing, others: &[Standing]) -> Move {
    let lineages = || others.iter().filter_map(|other| other.lineage);
    if let Some(lineage) = us.lineage.or(lineages().next()) {
        let kin = others.iter().filter(|other| other.lineage == Some(lineage));
        return match kin.clone().find_map(|other| other.leader.clone()) {
            Some(leader) => Move::Join { lineage, leader },
            None if kin.count() == 0 && lineages().count() > 0 => Move::Wait(Cause::OtherCluster),
            None => Move::Wait(Cause::Leader),
        };
    }
    let founders = others.iter().filter(|other| other.expect > 0);
    if us.expect == 0 {
        return Move::Wait(Cause::Invitation);
    }
    if let Some(other) = founders.clone().find(|other| other.expect != us.expect) {
        return Move::Wait(Cause::Disagreement { ours: us.expect, theirs: other.expect });
    }
    let met: BTreeSet<_> = others.iter().map(|other| other.id).chain([us.id]).collect();
    match met.len() {
        met if met < us.expect => Move::Wait(Cause::Company { met, expect: us.expect }),
        _ if founders.clone().all(|other| us.id <= other.id) => Move::Found,
        _ => Move::Wait(Cause::Leader),
    }
}

fn standing(server: &Server) -> Standing {
    let mut contacts = lock(&server.contacts).clone();
    contacts.extend(server.membership().nodes().map(|(_, member)| member.address.clone()));
    let leader = server.raft_leader().map(|(_, member)| member.address);
    Standing {
        id: server.id,
        address: server.member.address.clone(),
        expect: server.config.bootstrap_expect,
        lineage: *server.lineage.borrow(),
        leader,
        contacts,
    }
}

/// Hears of the server at `address`, and tells how this one stands.
pub(crate) fn meet(server: &Server, address: String) -> Standing {
    let mut contacts = lock(&server.contacts);
    if contacts.len() < CONTACTS_MAX && address != server.member.address && contacts.insert(address) {
        server.new_contact.notify_one();
    }
    drop(contacts);
    standing(server)
}

/// Whether the leader knows this server as it now is.
fn is_settled(server: &Server) -> bool {
    server.membership().get_node(&server.id) == Some(&server.member) && server.raft_leader().is_some()
}

pub(crate) async fn run(server: &Server) -> Result<Infallible, StartError> {
    if *server.lineage.borrow() == Some(founded_by(server.id)) && server.raft.is_initialized().await == Ok(false) {
        found(server).await?;
    }
    if server.lineage.borrow().is_none() && server.config.bootstrap_expect == 1 && !is_loopback(&server.member.address)
    {
        let _ = tokio::time::timeout(LISTEN_FIRST, server.new_contact.notified()).await;
    }
    let (mut pause, mut told) = (RETRY_MIN, BTreeSet::new());
    loop {
        let troubles = if is_settled(server) { BTreeSet::new() } else { try_once(server).await? };
        // The first moments of any start have troubles that are not worth a word.
        if pause == RETRY_MAX {
            troubles.difference(&told).for_each(|trouble| tracing::warn!("{trouble}"));
            told = troubles;
        }
        let woken = tokio::time::timeout(pause, server.new_contact.notified()).await.is_ok();
        pause = if woken { RETRY_MIN } else { RETRY_MAX.min(pause * 3 / 2) };
    }
}

fn is_loopback(address: &str) -> bool {
    drover_protocol::net::host(address).parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

/// Returns what stands in the way.
async fn try_once(server: &Server) -> Result<BTreeSet<String>, StartError> {
    let (others, mut troubles) = survey(server).await;
    let us = standing(server);
    for (&id, listed) in server.membership().nodes() {
        let found = others.iter().filter(|other| other.id == id && other.lineage == us.lineage);
        if let Some(real) = found.max_by_key(|other| other.address == listed.address) {
            server.roster.note_move(id, &listed.address, &real.address);
        }
    }
    match decide(&us, &others) {
        // With no others to outvote it, it must hear from each that it knows of that there is no cluster.
        Move::Found if us.expect == 1 && !troubles.is_empty() => {
            troubles.insert("not founding a cluster until every server that it is to join has answered".into());
        }
        Move::Found => {
            follow(server, founded_by(server.id)).await?;
            found(server).await?;
        }
        Move::Join { lineage, leader } => {
            follow(server, lineage).await?;
            match Peer::new(&server.dialer, &leader).join(lineage, server.id, server.member.clone()).await {
                Ok(Admission::Underway) => {}
                Ok(Admission::Twin(address)) => return Err(StartError::Twin(address)),
                Ok(Admission::Retired) => return Err(StartError::Retired),
                Err(error) => troubles.extend([format!("cannot join the leader at {leader}: {error}")]),
            }
        }
        Move::Wait(cause) => troubles.extend([cause.to_string()]),
    }
    Ok(troubles)
}

/// Asks every server that can be heard of, and those that they have heard of.
async fn survey(server: &Server) -> (Vec<Standing>, BTreeSet<String>) {
    let mut answers: BTreeMap<String, Result<Standing, PeerError>> = BTreeMap::new();
    let mut unasked = standing(server).contacts;
    unasked.remove(&server.member.address);
    while !unasked.is_empty() && answers.len() < CONTACTS_MAX {
        let ask = async |address: String| {
            let answer = Peer::new(&server.dialer, &address).standing(&server.member.address).await;
            (address, answer)
        };
        answers.extend(join_all(unasked.into_iter().map(ask)).await);
        let heard_of = answers.values().flatten().flat_map(|other| &other.contacts);
        unasked = heard_of.filter(|&at| !answers.contains_key(at) && *at != server.member.address).cloned().collect();
    }
    let failed = answers.iter().filter_map(|(address, answer)| Some((address, answer.as_ref().err()?)));
    let troubles = failed.map(|(address, error)| format!("cannot reach the server at {address}: {error}")).collect();
    (answers.into_values().flatten().filter(|other| other.id != server.id).collect(), troubles)
}

async fn follow(server: &Server, lineage: ClusterId) -> Result<(), StartError> {
    if server.lineage.borrow().is_none() {
        let identity = StoredIdentity { id: server.id, lineage: Some(lineage) };
        while let Err(error) = identity.save(&*server.disk).await {
            if !is_full(&error) {
                return Err(error.into());
            }
            tracing::warn!("cannot join a cluster until there is room: {error}");
            tokio::time::sleep(RETRY_MAX).await;
        }
        server.lineage.send_replace(Some(lineage));
    }
    Ok(())
}

/// A log is named after its founder, who can so tell that it crashed before writing the first entry.
fn founded_by(founder: ServerId) -> ClusterId {
    ClusterId::from_bits(founder.bits())
}

async fn found(server: &Server) -> Result<(), StartError> {
    tracing::info!("founding a new cluster");
    let alone = BTreeMap::from([(server.id, server.member.clone())]);
    server.raft.initialize(alone).await.map_err(|error| StartError::Raft(error.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn new(id: u64, expect: usize) -> Standing {
        Standing {
            id: id.into(),
            address: String::new(),
            expect,
            lineage: None,
            leader: None,
            contacts: BTreeSet::new(),
        }
    }

    fn member(id: u64, lineage: u128, leader: Option<&str>) -> Standing {
        Standing { lineage: Some(ClusterId::from_bits(lineage)), leader: leader.map(Into::into), ..new(id, 3) }
    }

    #[test]
    fn the_lowest_id_founds_once_enough_have_met() {
        assert_eq!(decide(&new(1, 1), &[]), Move::Found);
        assert_eq!(decide(&new(1, 3), &[new(2, 3), new(2, 3)]), Move::Wait(Cause::Company { met: 2, expect: 3 }));
        assert_eq!(decide(&new(1, 3), &[new(2, 3), new(3, 3)]), Move::Found);
        assert_eq!(decide(&new(2, 3), &[new(1, 3), new(3, 3)]), Move::Wait(Cause::Leader));
        assert_eq!(decide(&new(1, 1), &[new(2, 3)]), Move::Wait(Cause::Disagreement { ours: 1, theirs: 3 }));
    }

    #[test]
    fn wiped_servers_never_found_beside_a_survivor() {
        let others = [new(2, 3), new(3, 3), member(4, 9, None)];
        assert_eq!(decide(&new(1, 3), &others), Move::Wait(Cause::Leader));
        let join = Move::Join { lineage: ClusterId::from_bits(9), leader: "d:4647".into() };
        assert_eq!(decide(&new(1, 1), &[member(4, 9, Some("d:4647"))]), join);
    }

    #[test]
    fn a_member_of_one_cluster_never_joins_another() {
        assert_eq!(decide(&member(1, 8, None), &[member(4, 9, Some("d:4647"))]), Move::Wait(Cause::OtherCluster));
    }
}
