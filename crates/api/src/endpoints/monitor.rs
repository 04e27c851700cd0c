//! An agent's own log, as it is written.

use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use drover_protocol::call::{Call, CallSender, Reply};
use drover_protocol::monitor::{Level, LogFilter, LogTap};
use drover_server::{Member, Server};
use serde_json::json;
use tokio::time::timeout;

use super::calls::{HEARTBEAT, ask, node_of_this_release, unexpected};
use crate::Api;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::request::Request;

const LEADER: &str = "leader";

/// Whether the request asks for the log of this agent, and that is a server. The leader fetches any other.
pub(crate) fn names_this_server(api: &Api, request: &Request) -> bool {
    let Some(server) = api.server().filter(|_| request.text("node_id").is_none()) else { return false };
    match request.text("server_id") {
        Some(name) => member(api, server, name).is_some_and(|member| member.address == server.member().address),
        None => !request.provenance.from_client,
    }
}

fn member(api: &Api, server: &Server, name: &str) -> Option<Member> {
    let is_named = |member: &Member| member.name == name || super::agent::full_name(&api.0.config, member) == name;
    let found = server.members().into_iter().find(|known| is_named(&known.member) || known.id.to_string() == name);
    found.map(|known| known.member)
}

enum Source {
    Here(LogTap),
    Node(Box<CallSender>),
}

impl Source {
    async fn next(&mut self) -> Result<Bytes> {
        match self {
            Self::Here(tap) => Ok(tap.next().await.into()),
            Self::Node(link) => match link.recv().await? {
                Reply::Output(_, lines) => Ok(lines),
                _ => Err(unexpected()),
            },
        }
    }
}

pub(super) async fn monitor(cx: Context) -> Result<Response> {
    let level = cx.parsed("log_level")?.unwrap_or(Level::Info);
    let wanted = LogFilter { level, json: cx.flag("log_json")?, location: cx.flag("log_include_location")? };
    let source = match (cx.text("node_id"), cx.text("server_id")) {
        (Some(_), Some(_)) => return Err(Error::invalid("give `node_id` or `server_id`, not both")),
        (None, name) if name == Some(LEADER) || names_this_server(&cx.api, &cx) => Source::Here(LogTap::open(wanted)),
        (None, Some(name)) => {
            let member = member(&cx.api, &cx.server, name);
            let member = member.ok_or_else(|| Error::not_found(format_args!("server {name:?}")))?;
            return crate::relay::pass_on(cx.server.relay_http_to(&member).await?, &cx).await;
        }
        (_, None) => match ask(&cx, node_of_this_release(&cx)?, Call::Monitor(wanted)).await? {
            (Reply::Opened, link) => Source::Node(Box::new(link)),
            _ => return Err(unexpected()),
        },
    };
    let plain = cx.flag("plain")?;
    let start = (source, Box::pin(cx.withdrawn()));
    let chunks = futures_util::stream::try_unfold(start, move |(mut source, mut withdrawn)| async move {
        tokio::select! {
            biased;
            refusal = &mut withdrawn => Err(refusal),
            chunk = next_chunk(&mut source, plain) => Ok(Some((chunk?, (source, withdrawn)))),
        }
    });
    let content_type = if plain { "text/plain; charset=utf-8" } else { "application/json" };
    Ok(([(header::CONTENT_TYPE, content_type)], Body::from_stream(chunks)).into_response())
}

async fn next_chunk(source: &mut Source, plain: bool) -> Result<Bytes> {
    if plain {
        return source.next().await;
    }
    let frame = match timeout(HEARTBEAT, source.next()).await {
        Ok(lines) => json!({ "Data": BASE64_STANDARD.encode(lines?), "FileEvent": "log" }),
        Err(_) => json!({}),
    };
    Ok(format!("{frame}\n").into())
}
