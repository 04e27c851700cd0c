//! How the cluster stands, as far as the API and the caller's token show it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use ureq::http::StatusCode;

use super::{Check, Finding, certificates, some_of};
use crate::client::{Client, Connection, Refusal, decode};
use crate::output::counted;
use crate::records::{Texts, records};

const AGENT: Check = Check("agent");
const QUORUM: Check = Check("quorum");
const CLOCKS: Check = Check("clocks");
const VERSIONS: Check = Check("versions");
const NODES: Check = Check("nodes");
const DRIVERS: Check = Check("drivers");

/// HTTP gives the time in whole seconds.
const SKEW_NOTICED: SignedDuration = SignedDuration::from_secs(3);
const SKEW_MAX: SignedDuration = SignedDuration::from_mins(1);
const AUTHORITY_BYTES_MAX: u64 = 64 << 10;

records! {
    struct Members {
        members: Vec<Member>,
    }

    struct Member {
        name: String,
        addr: String,
        status: String,
        tags: Texts,
    }

    struct Node {
        name: String,
        status: String,
        scheduling_eligibility: String,
        drivers: BTreeMap<String, Driver>,
    }

    struct Driver {
        healthy: bool,
        health_description: String,
    }
}

#[derive(serde::Deserialize)]
struct Health {
    ok: bool,
    message: String,
}

pub(crate) fn examine(connection: &Connection, client: &Client) -> Vec<Finding> {
    let mut findings = match sound("the agent", client) {
        Ok(findings) => findings,
        Err(error) => {
            let error = format!("{error:#}");
            let (found, remedy) = error.split_once('\n').unwrap_or((&error, "Check DROVER_ADDR."));
            // A machine may well be examined before it has an agent.
            return vec![if connection.is_named() { AGENT.fault(found, remedy) } else { AGENT.note(found, remedy) }];
        }
    };
    if client.get("/v1/agent/ca").send().is_err_and(|error| status_of(&error) == Some(StatusCode::NOT_FOUND)) {
        return vec![AGENT.fault("what answers there is not drover", "Set DROVER_ADDR to a drover agent.")];
    }
    let has_leader = client.get("/v1/status/leader").read::<String>().is_ok_and(|leader| !leader.is_empty());
    findings.extend(or_unchecked(QUORUM, servers(connection, client, has_leader)));
    if has_leader {
        findings.extend(or_unchecked(Check("certificates"), trust(client)));
        findings.extend(or_unchecked(NODES, client.get("/v1/nodes").read().map(|all: Vec<Node>| nodes(&all))));
    }
    findings
}

fn status_of(error: &anyhow::Error) -> Option<StatusCode> {
    error.downcast_ref::<Refusal>().map(|refusal| refusal.status)
}

fn or_unchecked(check: Check, findings: Result<Vec<Finding>>) -> Vec<Finding> {
    findings.unwrap_or_else(|error| {
        let remedy = match status_of(&error) {
            Some(StatusCode::FORBIDDEN) => "Set DROVER_TOKEN to a token that has `node:read`.",
            _ => "Read the agent's log.",
        };
        vec![check.warning(format_args!("not checked: {error:#}"), remedy)]
    })
}

/// What one agent says of its own health, and what its clock shows.
fn sound(name: &str, client: &Client) -> Result<Vec<Finding>> {
    let asked = Timestamp::now();
    let (answer, shown) = client.get("/v1/agent/health").dated()?;
    let roles: BTreeMap<String, Health> = decode(answer)?;
    let unwell = roles.iter().filter(|(_, health)| !health.ok).map(|(role, Health { message, .. })| {
        let remedy = "Read its log. It needs room on its disk, and a way to the servers' port 4647.";
        AGENT.fault(format_args!("{name} is unwell as a {role}: {message}"), remedy)
    });
    let mut findings: Vec<_> = unwell.collect();
    if findings.is_empty() {
        findings.push(AGENT.ok(format_args!("{name} is well")));
    }
    findings
        .extend(shown.map(|shown| clock(name, shown.duration_since(shown.clamp(asked, Timestamp::now().max(asked))))));
    Ok(findings)
}

fn clock(name: &str, ahead: SignedDuration) -> Finding {
    let side = if ahead.is_negative() { "behind" } else { "ahead of" };
    let found = format!("{name} is {}s {side} this machine", ahead.as_secs().abs());
    let remedy = "Run NTP on both: schedules, tokens and certificates go by the clock.";
    match ahead.abs() {
        skew if skew < SKEW_NOTICED => CLOCKS.ok(format_args!("{name} agrees with this machine")),
        skew if skew < SKEW_MAX => CLOCKS.warning(found, remedy),
        _ => CLOCKS.fault(found, remedy),
    }
}

fn servers(connection: &Connection, client: &Client, has_leader: bool) -> Result<Vec<Finding>> {
    let Members { members } = match client.get("/v1/agent/members").read() {
        Err(_) if !has_leader => Members::default(),
        members => members?,
    };
    let mut findings = vec![quorum(&members, has_leader)];
    let builds: BTreeSet<_> = members.iter().filter_map(|member| member.tags.get("build").cloned()).collect();
    if builds.len() > 1 {
        let found = format!("the servers run {}", Vec::from_iter(builds).join(" and "));
        findings.push(VERSIONS.warning(found, "Finish the upgrade: until then, new features are off."));
    }
    for member in members.iter().filter(|member| member.status == "alive" && members.len() > 1) {
        findings.extend(match client.sibling(connection, &member.addr).and_then(|its| sound(&member.name, &its)) {
            Ok(findings) => findings,
            Err(_) => {
                let found = format!("not compared with {}, whose API does not answer at the same port", member.name);
                vec![CLOCKS.note(found, "Run `drover doctor` with its address.")]
            }
        });
    }
    Ok(findings)
}

fn quorum(members: &[Member], has_leader: bool) -> Finding {
    let down: Vec<_> = members.iter().filter(|it| it.status != "alive").map(|it| it.name.as_str()).collect();
    let (all, up) = (members.len(), members.len() - down.len());
    let spare = up.saturating_sub(all / 2 + 1);
    let found = format!("{up} of {} up, and {spare} more can be lost", counted(all, "server is", "servers are"));
    match (some_of(&down).as_str(), all) {
        (down, _) if !has_leader => QUORUM.fault(
            if down.is_empty() {
                "there is no leader".into()
            } else {
                format!("there is no leader, and no sign of {down}")
            },
            "Start the servers that are down, and check their `encrypt`, `retry_join` and `bootstrap_expect`.\n\
             If most are gone for good, see \"When the quorum is lost\" in the manual.",
        ),
        ("", 1) => QUORUM.note("there is one server", "While it is down nothing can change. Three survive a loss."),
        ("", _) if all % 2 == 0 => {
            QUORUM.warning(found, "An even number survives no more than one fewer: add a server.")
        }
        ("", _) => QUORUM.ok(found),
        (down, _) => {
            QUORUM.warning(found, format_args!("Start {down}, or if gone for good `drover server force-leave`."))
        }
    }
}

fn trust(client: &Client) -> Result<Vec<Finding>> {
    let mut pem = Vec::new();
    client.get("/v1/agent/ca").stream()?.take(AUTHORITY_BYTES_MAX).read_to_end(&mut pem)?;
    let (authority, now) = (CertificateDer::from_pem_slice(&pem).ok(), Timestamp::now());
    let remedy = "The leader renews it by itself: read its log.";
    let mut findings = vec![certificates::judge("the cluster's authority", authority, now, remedy)];
    findings.extend(client.certificate()?.map(|own| {
        let remedy = "If it is your own, replace it and send SIGHUP. Otherwise the agent cannot reach a leader.";
        certificates::judge("the agent's HTTPS certificate", Some(own), now, remedy)
    }));
    Ok(findings)
}

fn nodes(all: &[Node]) -> Vec<Finding> {
    let (ready, away): (Vec<_>, Vec<_>) = all.iter().partition(|node| node.status == "ready");
    let names = |nodes: &[&Node]| some_of(&nodes.iter().map(|node| node.name.as_str()).collect::<Vec<_>>());
    let found = format!("{} of {} ready", ready.len(), counted(all.len(), "node is", "nodes are"));
    let mut findings = vec![match (all, &away[..]) {
        ([], _) => NODES.warning("there are none, so nothing can run", "`drover node intro create` admits clients."),
        (_, []) => NODES.ok(found),
        _ => NODES.warning(found, format_args!("Start the agent on {}, or `drover node purge`.", names(&away))),
    }];
    let closed: Vec<_> = ready.iter().copied().filter(|node| node.scheduling_eligibility != "eligible").collect();
    if !closed.is_empty() {
        let found = format!("no new work goes to {}", names(&closed));
        findings.push(NODES.note(found, "`drover node eligibility -enable` changes that."));
    }
    let mut drivers = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
    for node in &ready {
        for (name, driver) in &node.drivers {
            let (sound, unusable) = drivers.entry(name).or_default();
            if driver.healthy { sound } else { unusable }.push(*node);
        }
    }
    findings.extend(drivers.into_iter().map(|(name, (sound, unusable))| match unusable.first() {
        None => DRIVERS.ok(format_args!("{name} works on {}", counted(sound.len(), "node", "nodes"))),
        Some(node) => DRIVERS.note(
            format_args!("{name} is unusable on {}: {}", names(&unusable), node.drivers[name].health_description),
            "If jobs need it there, run `drover doctor` on that machine.",
        ),
    }));
    findings
}

#[cfg(test)]
mod tests {
    use super::super::Level::*;
    use super::*;

    #[test]
    fn a_quorum_is_judged_by_how_many_more_servers_it_can_lose() {
        let judged = |up: usize, down: usize, has_leader| {
            let statuses = [vec!["alive"; up], vec!["failed"; down]].concat();
            let member = |status: &str| Member { name: "s".into(), status: status.into(), ..Member::default() };
            let finding = quorum(&statuses.into_iter().map(member).collect::<Vec<_>>(), has_leader);
            (finding.level, finding.found)
        };
        assert_eq!(judged(5, 0, true), (Ok, "5 of 5 servers are up, and 2 more can be lost".into()));
        assert_eq!(judged(4, 0, true), (Warning, "4 of 4 servers are up, and 1 more can be lost".into()));
        assert_eq!(judged(2, 1, true), (Warning, "2 of 3 servers are up, and 0 more can be lost".into()));
        assert_eq!(judged(1, 2, false), (Fault, "there is no leader, and no sign of s, s".into()));
    }

    #[test]
    fn a_clock_may_be_wrong_either_way() {
        let levels = [-1, 2, 10, -10, -3600].map(|seconds| clock("s", SignedDuration::from_secs(seconds)).level);
        assert_eq!(levels, [Ok, Ok, Warning, Warning, Fault]);
        assert_eq!(clock("s", SignedDuration::from_secs(-90)).found, "s is 90s behind this machine");
    }
}
