//! The servers as Raft sees them.

use axum::http::StatusCode;
use drover_server::MemberHealth;
use drover_wire::operator::{
    AutopilotHealth, LeadershipTransfer, PeerQuery, RaftConfiguration, RaftPeer, RaftServer, ServerHealth,
};

use super::agent::{full_name, member_status};
use crate::context::Context;
use crate::error::{Error, Result};
use crate::http::answer::{Empty, Json};
use crate::route::input::Query;

pub(super) fn configuration(cx: &Context) -> Result<Json<RaftConfiguration>> {
    let servers = cx.server.members().into_iter().map(|status| RaftServer {
        id: status.id,
        node: full_name(&cx.agent.config, &status.member),
        address: status.member.address,
        leader: status.leader,
        voter: status.voter,
    });
    cx.json(RaftConfiguration { servers: servers.collect(), index: cx.state.index() })
}

/// Answers as Nomad's autopilot does, with 429 for an unhealthy cluster.
pub(super) async fn health(cx: Context) -> Result<Json<AutopilotHealth>> {
    let servers: Vec<_> = cx.server.health().await.into_iter().map(|health| server_health(&cx, health)).collect();
    let voters: Vec<_> = servers.iter().filter(|server| server.voter).map(|server| server.id).collect();
    let healthy_voters = servers.iter().filter(|server| server.voter && server.healthy).count();
    let quorum = voters.len() / 2 + 1;
    let healthy = servers.iter().all(|server| server.healthy);
    let report = AutopilotHealth {
        healthy,
        failure_tolerance: healthy_voters.saturating_sub(quorum),
        leader: cx.server.id(),
        voters,
        servers,
    };
    Ok(cx.json(report)?.with_status(if healthy { StatusCode::OK } else { StatusCode::TOO_MANY_REQUESTS }))
}

fn server_health(cx: &Context, health: MemberHealth) -> ServerHealth {
    let status = health.status;
    ServerHealth {
        id: status.id,
        name: full_name(&cx.agent.config, &status.member),
        address: status.member.address,
        serf_status: member_status(health.answers),
        version: status.member.build,
        leader: status.leader,
        voter: status.voter,
        healthy: health.answers && health.caught_up,
        last_contact: health.silence.map_or("-1ns".into(), |silence| format!("{}ms", silence.as_millis())),
        last_index: health.last_index,
    }
}

fn named_server(query: &PeerQuery) -> Result<Option<&str>> {
    match (query.id.as_deref(), query.address.as_deref()) {
        (Some(_), Some(_)) => Err(Error::invalid("give `id` or `address`, not both")),
        (id, address) => Ok(id.or(address)),
    }
}

pub(super) async fn remove_peer(cx: Context, Query(query): Query<PeerQuery>) -> Result<Empty> {
    cx.server.remove_server(named_server(&query)?.ok_or_else(|| Error::invalid("give `id` or `address`"))?).await?;
    Ok(Empty::ok())
}

pub(super) async fn transfer_leadership(
    cx: Context,
    Query(query): Query<PeerQuery>,
) -> Result<Json<LeadershipTransfer>> {
    let target = cx.server.transfer_leadership(named_server(&query)?).await?;
    cx.json(LeadershipTransfer {
        from: RaftPeer { id: cx.server.id(), address: cx.server.member().address.clone() },
        to: RaftPeer { id: target.id, address: target.member.address },
        noop: target.id == cx.server.id(),
    })
}
