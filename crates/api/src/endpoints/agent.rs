//! What an agent says of itself, and of the servers that it knows.

use std::collections::BTreeMap;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use drover_protocol::AGENT_PORT;
use drover_server::{Member, Server};
use serde_json::{Value, json};

use crate::answer::done;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::request::Request;
use crate::{Api, Backend, Config};

pub(super) async fn leader(cx: Context) -> Result<Response> {
    cx.json(cx.server.leader().map(|leader| leader.address).unwrap_or_default())
}

pub(super) async fn peers(cx: Context) -> Result<Response> {
    cx.json(cx.server.members().into_iter().map(|known| known.member.address).collect::<Vec<_>>())
}

pub(super) fn servers(api: &Api, request: &Request) -> Result<Response> {
    let mut addresses: Vec<_> = match &api.0.backend {
        Backend::Server { server, .. } => server.members().into_iter().map(|known| known.member.address).collect(),
        Backend::Client(uplink) => {
            uplink.membership().borrow().iter().flat_map(|known| known.servers.clone()).collect()
        }
    };
    addresses.sort();
    request.json(addresses)
}

pub(super) async fn regions(cx: Context) -> Result<Response> {
    cx.json([&cx.api.0.config.region])
}

/// The certificate of the cluster's authority, as PEM.
pub(super) async fn authority(cx: Context) -> Result<Response> {
    let cluster = cx.state.cluster().ok_or(drover_server::ServerError::NoLeader)?;
    let pem = drover_protocol::outside::certificate_pem(&cluster.certificate);
    Ok(([(header::CONTENT_TYPE, "application/x-pem-file")], pem).into_response())
}

pub(super) fn health(api: &Api, request: &Request) -> Result<Response> {
    let faults = match &api.0.backend {
        Backend::Server { server, node } => {
            let absent = node.map(|node| !server.watch().borrow().node_is_up(node));
            let client = absent.map(|absent| absent.then_some("the node is not ready"));
            [("server", Some(server_fault(server))), ("client", client)]
        }
        Backend::Client(uplink) => {
            [("server", None), ("client", Some((!uplink.is_in_touch()).then_some("it has no session with the leader")))]
        }
    };
    let asked = |role| request.text("type").is_none() || request.all("type").any(|asked| asked == role);
    let faults: BTreeMap<_, _> = (faults.into_iter().filter(|&(role, _)| asked(role)))
        .filter_map(|(role, fault)| Some((role, fault.or(request.text("type").map(|_| Some("it is not enabled")))?)))
        .collect();
    let report =
        |(&role, fault): (_, &Option<&str>)| (role, json!({ "ok": fault.is_none(), "message": fault.unwrap_or("ok") }));
    let status = if faults.values().all(Option::is_none) { StatusCode::OK } else { StatusCode::INTERNAL_SERVER_ERROR };
    Ok((status, request.json(faults.iter().map(report).collect::<BTreeMap<_, _>>())?).into_response())
}

fn server_fault(server: &Server) -> Option<&'static str> {
    match server.leader() {
        None => Some("no cluster leader"),
        Some(_) => server.raft_stats().disk_full.then_some("the disk is full"),
    }
}

pub(super) fn describe(api: &Api, request: &Request) -> Result<Response> {
    let Config { name, region, datacenter, tokens, .. } = &api.0.config;
    let mut stats = json!({ "nomad": { "server": api.server().is_some().to_string() } });
    let mut member = json!({ "Name": name });
    if let Some(server) = api.server() {
        stats["nomad"]["leader"] = server.is_leader().to_string().into();
        stats["nomad"]["leader_addr"] = server.leader().map(|leader| leader.address).unwrap_or_default().into();
        stats["raft"] = raft_stats(server);
        member = member_view(&api.0.config, server.id(), server.member(), true);
    }
    if let Some(node) = api.node() {
        stats["client"] = json!({ "node_id": node });
    }
    let config = json!({
        "NodeName": name,
        "Region": region,
        "Datacenter": datacenter,
        "Version": { "Version": env!("CARGO_PKG_VERSION") },
        "Server": { "Enabled": api.server().is_some() },
        "Client": { "Enabled": api.node().is_some() },
        "ACL": { "Enabled": tokens },
        "UI": { "Enabled": api.0.config.pages.is_some(), "ShowCLIHints": false },
    });
    request.json(json!({ "config": config, "member": member, "stats": stats }))
}

/// Nomad's clients take every figure as text.
fn raft_stats(server: &Server) -> Value {
    let figures = server.raft_stats();
    json!({
        "state": figures.role,
        "term": figures.term.to_string(),
        "last_log_index": figures.last_log_index.to_string(),
        "commit_index": figures.commit_index.to_string(),
        "applied_index": figures.applied_index.to_string(),
        "last_snapshot_index": figures.snapshot_index.to_string(),
        "log_bytes": figures.log_bytes.to_string(),
        "disk_full": figures.disk_full.to_string(),
        "num_peers": server.members().iter().filter(|known| known.voter && known.id != server.id()).count().to_string(),
    })
}

/// A server's name as Nomad shows it.
pub(super) fn full_name(config: &Config, member: &Member) -> String {
    format!("{}.{}", member.name, config.region)
}

fn member_view(config: &Config, id: drover_model::ServerId, member: &Member, alive: bool) -> Value {
    let (host, port) = member.address.rsplit_once(':').unwrap_or((&member.address, ""));
    let host = host.trim_matches(['[', ']']);
    json!({
        "Name": full_name(config, member),
        "Addr": host,
        "Port": port.parse().unwrap_or(AGENT_PORT),
        "Status": if alive { "alive" } else { "failed" },
        "Tags": {
            "id": id,
            "role": "nomad",
            "region": config.region,
            "dc": member.datacenter,
            "build": member.build,
            "rpc_addr": host,
            "port": port,
        },
    })
}

pub(super) async fn members(cx: Context) -> Result<Response> {
    let (config, server) = (&cx.api.0.config, &cx.server);
    let alive = server.alive().await;
    let mut members: BTreeMap<_, _> = server.members().into_iter().map(|known| (known.id, known.member)).collect();
    members.entry(server.id()).or_insert_with(|| server.member().clone());
    let members: Vec<_> =
        members.iter().map(|(&id, member)| member_view(config, id, member, alive.contains(&id))).collect();
    cx.json(json!({ "ServerName": config.name, "ServerRegion": config.region, "ServerDC": config.datacenter, "Members": members }))
}

pub(super) async fn join(cx: Context) -> Result<Response> {
    cx.required::<String>("address")?;
    let (mut joined, mut errors) = (0, Vec::new());
    for address in cx.all("address") {
        match cx.server.join(&drover_settings::join_address(address).map_err(Error::invalid)?).await {
            Ok(()) => joined += 1,
            Err(error) => errors.push(error.to_string()),
        }
    }
    cx.json(json!({ "num_joined": joined, "error": errors.join("; ") }))
}

pub(super) async fn force_leave(cx: Context) -> Result<Response> {
    let name: String = cx.required("node")?;
    cx.server.remove_server(name.strip_suffix(&format!(".{}", cx.api.0.config.region)).unwrap_or(&name)).await?;
    done()
}
