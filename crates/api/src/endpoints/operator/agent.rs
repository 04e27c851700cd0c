//! What an agent says of itself, and of the servers that it knows.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use drover_model::ServerId;
use drover_protocol::AGENT_PORT;
use drover_server::{Member, Server, ServerError};
use drover_state::State;
use drover_wire as wire;
use drover_wire::agent::{
    AgentConfig, AgentHealth, AgentMember, AgentSelf, AgentStats, AgentVersion, ClientStats, Feature, ForceLeaveQuery,
    HealthQuery, JoinQuery, JoinResult, LeaderStats, MemberTags, Members, RaftStats, RoleHealth, UiConfig,
};
use drover_wire::decode::DecodeError;

use crate::agent::Agent;
use crate::config::{Backend, Config};
use crate::context::{AgentContext, Context};
use crate::error::{Error, Result};
use crate::http::answer::{Empty, Json, Text};
use crate::route::input::Query;

pub(super) async fn leader(cx: Context) -> Result<Json<String>> {
    cx.json(leader_address(&cx.server))
}

fn leader_address(server: &Server) -> String {
    server.leader().map(|leader| leader.address).unwrap_or_default()
}

pub(super) async fn peers(cx: Context) -> Result<Json<Vec<String>>> {
    cx.json(member_addresses(&cx.server))
}

fn member_addresses(server: &Server) -> Vec<String> {
    server.members().into_iter().map(|status| status.member.address).collect()
}

pub(super) fn servers(cx: &AgentContext) -> Result<Json<Vec<String>>> {
    let mut addresses = match &cx.agent.backend {
        Backend::Server { server, .. } => member_addresses(server),
        Backend::Client(uplink) => {
            uplink.membership().borrow().iter().flat_map(|known| known.servers.clone()).collect()
        }
    };
    addresses.sort();
    cx.json(addresses)
}

pub(super) async fn regions(cx: Context) -> Result<Json<Vec<String>>> {
    cx.json(vec![cx.agent.config.region.clone()])
}

/// The certificate of the cluster's authority, as PEM.
pub(super) async fn authority(cx: Context) -> Result<Text> {
    Ok(Text::new("application/x-pem-file", authority_pem(&cx.state)?))
}

pub(super) fn authority_pem(state: &State) -> Result<String> {
    let cluster = state.cluster().ok_or(ServerError::NoLeader)?;
    Ok(drover_http::certificate_pem(&cluster.certificate))
}

pub(super) fn health(cx: &AgentContext, Query(query): Query<HealthQuery>) -> Result<Json<AgentHealth>> {
    let names_roles = query.roles.first().is_some_and(|role| !role.is_empty());
    // A role that the agent does not have is reported only if it is asked about.
    let report = |role: &str, health: Option<RoleHealth>| {
        if !names_roles {
            return health;
        }
        query
            .roles
            .iter()
            .any(|asked| asked == role)
            .then(|| health.unwrap_or_else(|| role_health(Some("it is not enabled"))))
    };
    let health = AgentHealth {
        client: report("client", client_health(&cx.agent)),
        server: report("server", cx.agent.server().map(server_health)),
    };
    let is_healthy = health.client.iter().chain(&health.server).all(|role| role.ok);
    Ok(cx.json(health)?.with_status(if is_healthy { StatusCode::OK } else { StatusCode::INTERNAL_SERVER_ERROR }))
}

fn role_health(fault: Option<&str>) -> RoleHealth {
    RoleHealth { ok: fault.is_none(), message: fault.unwrap_or("ok").to_owned() }
}

fn server_health(server: &Server) -> RoleHealth {
    role_health(match server.leader() {
        None => Some("no cluster leader"),
        Some(_) => server.raft_stats().disk_full.then_some("the disk is full"),
    })
}

/// `None` if the agent is no client.
fn client_health(agent: &Agent) -> Option<RoleHealth> {
    agent.node()?;
    let fault = if agent.server().is_some() { "the node is not ready" } else { "it has no session with the leader" };
    Some(role_health((!agent.is_node_connected()).then_some(fault)))
}

pub(super) fn describe(cx: &AgentContext) -> Result<Json<AgentSelf>> {
    let settings = &cx.agent.config;
    let server = cx.agent.server();
    let config = AgentConfig {
        node_name: settings.name.clone(),
        region: settings.region.clone(),
        datacenter: settings.datacenter.clone(),
        version: AgentVersion { version: env!("CARGO_PKG_VERSION").into() },
        server: Feature { enabled: server.is_some() },
        client: Feature { enabled: cx.agent.node().is_some() },
        acl: Feature { enabled: settings.tokens },
        ui: UiConfig { enabled: settings.pages.is_some(), show_cli_hints: false },
    };
    let member = match server {
        Some(server) => AgentMember::Server(member(settings, server.id(), server.member(), true)),
        None => AgentMember::Client { name: settings.name.clone() },
    };
    let stats = AgentStats {
        nomad: LeaderStats {
            server: server.is_some(),
            leader: server.map(|server| server.is_leader().to_string()),
            leader_addr: server.map(leader_address),
        },
        raft: server.map(raft_stats),
        client: cx.agent.node().map(|node_id| ClientStats { node_id }),
    };
    cx.json(AgentSelf { config, member, stats })
}

fn raft_stats(server: &Server) -> RaftStats {
    let stats = server.raft_stats();
    RaftStats {
        state: stats.role.to_string(),
        term: stats.term,
        last_log_index: stats.last_log_index,
        commit_index: stats.commit_index,
        applied_index: stats.applied_index,
        last_snapshot_index: stats.snapshot_index,
        log_bytes: stats.log_bytes,
        disk_full: stats.disk_full,
        num_peers: server.members().iter().filter(|status| status.voter && status.id != server.id()).count(),
    }
}

/// A server's name as Nomad shows it.
pub(super) fn full_name(config: &Config, member: &Member) -> String {
    format!("{}.{}", member.name, config.region)
}

pub(super) fn member_status(is_alive: bool) -> wire::agent::MemberStatus {
    if is_alive { wire::agent::MemberStatus::Alive } else { wire::agent::MemberStatus::Failed }
}

fn member(config: &Config, id: ServerId, member: &Member, is_alive: bool) -> wire::agent::Member {
    let (host, port) = member.address.rsplit_once(':').unwrap_or((&member.address, ""));
    let host = host.trim_matches(['[', ']']);
    wire::agent::Member {
        name: full_name(config, member),
        addr: host.to_owned(),
        port: port.parse().unwrap_or(AGENT_PORT),
        status: member_status(is_alive),
        tags: MemberTags {
            id,
            role: "nomad".into(),
            region: config.region.clone(),
            dc: member.datacenter.clone(),
            build: member.build.clone(),
            rpc_addr: host.to_owned(),
            port: port.to_owned(),
        },
    }
}

pub(super) async fn members(cx: Context) -> Result<Json<Members>> {
    let config = &cx.agent.config;
    let alive = cx.server.alive().await;
    let mut members: BTreeMap<_, _> =
        cx.server.members().into_iter().map(|status| (status.id, status.member)).collect();
    members.entry(cx.server.id()).or_insert_with(|| cx.server.member().clone());
    cx.json(Members {
        server_name: config.name.clone(),
        server_region: config.region.clone(),
        server_dc: config.datacenter.clone(),
        members: members.iter().map(|(&id, known)| member(config, id, known, alive.contains(&id))).collect(),
    })
}

pub(super) async fn join(cx: Context, Query(query): Query<JoinQuery>) -> Result<Json<JoinResult>> {
    if query.address.first().is_none_or(String::is_empty) {
        return Err(DecodeError::MissingParameter("address").into());
    }
    let mut num_joined = 0;
    let mut errors = Vec::new();
    for address in &query.address {
        match cx.server.join(&drover_settings::join_address(address).map_err(Error::invalid)?).await {
            Ok(()) => num_joined += 1,
            Err(error) => errors.push(error.to_string()),
        }
    }
    cx.json(JoinResult { num_joined, error: errors.join("; ") })
}

pub(super) async fn force_leave(cx: Context, Query(ForceLeaveQuery { node }): Query<ForceLeaveQuery>) -> Result<Empty> {
    cx.server.remove_server(node.strip_suffix(&format!(".{}", cx.agent.config.region)).unwrap_or(&node)).await?;
    Ok(Empty::ok())
}
