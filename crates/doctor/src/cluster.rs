//! How the cluster stands, as far as the API and the caller's token show it.

use std::collections::BTreeSet;
use std::io::Read;

use anyhow::Result;
use drover_client::{Client, Optional, StatusCode};
use drover_command::{Connection, api_error, with_advice};
use drover_model::node::NodeStatus;
use drover_terminal::counted;
use drover_wire::agent::{Member, MemberStatus, RoleHealth};
use drover_wire::node::{Eligibility, NodeStub};
use jiff::{SignedDuration, Timestamp};

use crate::certificates::{CERTIFICATES, first_in_pem};
use crate::{Check, Finding, check_certificate, ports};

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

/// How many of the nodes or servers that share a problem are named.
const NAMES_MAX: usize = 5;

pub(crate) fn check(connection: &Connection, client: &Client) -> Vec<Finding> {
    let mut findings = match check_agent("the agent", client) {
        Ok(findings) => findings,
        Err(error) => {
            let error = with_advice(&error);
            let (found, remedy) = error.split_once('\n').unwrap_or((&error, "Check DROVER_ADDR."));
            // A machine may well be checked before it has an agent.
            return vec![if connection.has_address() { AGENT.fault(found, remedy) } else { AGENT.note(found, remedy) }];
        }
    };
    if matches!(client.agent().certificate_authority().optional(), Ok(None)) {
        return vec![AGENT.fault("what answers there is not drover", "Set DROVER_ADDR to a drover agent.")];
    }
    let has_leader = client.agent().leader().send().is_ok_and(|leader| !leader.is_empty());
    findings.extend(or_unchecked(QUORUM, check_servers(connection, client, has_leader)));
    if has_leader {
        findings.extend(or_unchecked(CERTIFICATES, check_certificates(client)));
        findings.extend(or_unchecked(NODES, check_nodes(client)));
        findings.extend(ports::check(client));
    }
    findings
}

fn or_unchecked(check: Check, findings: Result<Vec<Finding>>) -> Vec<Finding> {
    findings.unwrap_or_else(|error| {
        let remedy = match api_error(&error).and_then(drover_client::Error::status) {
            Some(StatusCode::FORBIDDEN) => "Set DROVER_TOKEN to a token that has `node:read`.",
            _ => "Read the agent's log.",
        };
        vec![check.warning(format_args!("not checked: {}", with_advice(&error)), remedy)]
    })
}

/// What one agent says of its own health, and what its clock shows.
fn check_agent(name: &str, client: &Client) -> Result<Vec<Finding>> {
    let asked = Timestamp::now();
    let response = client.agent().health().response()?;
    let answered = Timestamp::now().max(asked);
    let health = response.decode()?;
    let mut findings = Vec::new();
    for (role, health) in [("client", health.client), ("server", health.server)] {
        if let Some(RoleHealth { ok: false, message }) = health {
            let remedy = "Read its log. It needs room on its disk, and a way to the servers' port 4647.";
            findings.push(AGENT.fault(format_args!("{name} is unwell as a {role}: {message}"), remedy));
        }
    }
    if findings.is_empty() {
        findings.push(AGENT.ok(format_args!("{name} is well")));
    }
    let parser = jiff::fmt::rfc2822::DateTimeParser::new();
    if let Some(date) = response.header("date").and_then(|date| parser.parse_timestamp(date).ok()) {
        findings.push(clock(name, date.duration_since(date.clamp(asked, answered))));
    }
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

fn check_servers(connection: &Connection, client: &Client, has_leader: bool) -> Result<Vec<Finding>> {
    let members = match client.agent().members().send() {
        Err(_) if !has_leader => Vec::new(),
        answer => answer?.members,
    };
    let (alive, down): (Vec<_>, Vec<_>) = members.iter().partition(|member| member.status == MemberStatus::Alive);
    let down: Vec<_> = down.iter().map(|member| member.name.as_str()).collect();
    let mut findings = vec![quorum(alive.len(), &down, has_leader)];
    let builds: BTreeSet<_> = members.iter().map(|member| member.tags.build.as_str()).collect();
    if builds.len() > 1 {
        let found = format!("the servers run {}", Vec::from_iter(builds).join(" and "));
        findings.push(VERSIONS.warning(found, "Finish the upgrade: until then, new features are off."));
    }
    for Member { name, addr, .. } in alive.into_iter().filter(|_| members.len() > 1) {
        let checked = connection.client_at_host(addr).and_then(|client| check_agent(name, &client));
        findings.extend(checked.unwrap_or_else(|_| {
            let found = format!("not compared with {name}, whose API does not answer at the same port");
            vec![CLOCKS.note(found, "Run `drover doctor` with its address.")]
        }));
    }
    Ok(findings)
}

fn quorum(up: usize, down: &[&str], has_leader: bool) -> Finding {
    let all = up + down.len();
    let spare = up.saturating_sub(all / 2 + 1);
    let found = format!("{up} of {} up, and {spare} more can be lost", counted(all, "server is", "servers are"));
    match (first_names(down).as_str(), all) {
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
        ("", _) if all.is_multiple_of(2) => {
            QUORUM.warning(found, "An even number survives no more than one fewer: add a server.")
        }
        ("", _) => QUORUM.ok(found),
        (down, _) => {
            QUORUM.warning(found, format_args!("Start {down}, or if gone for good `drover server force-leave`."))
        }
    }
}

fn check_certificates(client: &Client) -> Result<Vec<Finding>> {
    let mut pem = Vec::new();
    client.agent().certificate_authority()?.take(AUTHORITY_BYTES_MAX).read_to_end(&mut pem)?;
    let now = Timestamp::now();
    let remedy = "The leader renews it by itself: read its log.";
    let mut findings = vec![check_certificate("the cluster's authority", first_in_pem(&pem).as_deref(), now, remedy)];
    if let Some(own) = client.peer_certificate()? {
        let remedy = "If it is your own, replace it and send SIGHUP. Otherwise the agent cannot reach a leader.";
        findings.push(check_certificate("the agent's HTTPS certificate", Some(&own), now, remedy));
    }
    Ok(findings)
}

fn check_nodes(client: &Client) -> Result<Vec<Finding>> {
    let all = client.nodes().list().send()?;
    let (ready, down): (Vec<_>, Vec<_>) = all.iter().partition(|node| node.status == NodeStatus::Ready);
    let found = format!("{} of {} ready", ready.len(), counted(all.len(), "node is", "nodes are"));
    let mut findings = vec![match (&all[..], &down[..]) {
        ([], _) => NODES.warning("there are none, so nothing can run", "`drover node intro create` admits clients."),
        (_, []) => NODES.ok(found),
        _ => NODES.warning(found, format_args!("Start the agent on {}, or `drover node purge`.", node_names(&down))),
    }];
    let ineligible: Vec<_> =
        ready.iter().copied().filter(|node| node.scheduling_eligibility != Eligibility::Eligible).collect();
    if !ineligible.is_empty() {
        let found = format!("no new work goes to {}", node_names(&ineligible));
        findings.push(NODES.note(found, "`drover node eligibility -enable` changes that."));
    }
    let drivers: BTreeSet<_> = ready.iter().flat_map(|node| node.drivers.keys()).collect();
    findings.extend(drivers.into_iter().map(|name| check_driver(name, &ready)));
    Ok(findings)
}

fn check_driver(name: &str, nodes: &[&NodeStub]) -> Finding {
    let nodes = nodes.iter().copied().filter(|node| node.drivers.contains_key(name));
    let (healthy, unhealthy): (Vec<_>, Vec<_>) = nodes.partition(|node| node.drivers[name].healthy);
    match unhealthy.first() {
        None => DRIVERS.ok(format_args!("{name} works on {}", counted(healthy.len(), "node", "nodes"))),
        Some(node) => DRIVERS.note(
            format_args!("{name} is unusable on {}: {}", node_names(&unhealthy), node.drivers[name].health_description),
            "If jobs need it there, run `drover doctor` on that machine.",
        ),
    }
}

fn node_names(nodes: &[&NodeStub]) -> String {
    first_names(&nodes.iter().map(|node| node.name.as_str()).collect::<Vec<_>>())
}

/// The first few names, and how many more there are.
fn first_names(names: &[&str]) -> String {
    let (shown, rest) = names.split_at(names.len().min(NAMES_MAX));
    if rest.is_empty() { shown.join(", ") } else { format!("{} and {} more", shown.join(", "), rest.len()) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Level::*;

    #[test]
    fn a_quorum_is_judged_by_how_many_more_servers_it_can_lose() {
        let judged = |up: usize, down: usize, has_leader| {
            let finding = quorum(up, &vec!["s"; down], has_leader);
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
