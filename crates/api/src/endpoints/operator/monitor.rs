//! An agent's own log, as it is written.

use axum::body::Bytes;
use drover_protocol::call::{Call, CallSender, Reply};
use drover_protocol::monitor::{Level, LogFilter, LogTap};
use drover_server::{Member, Server};
use drover_wire::Base64;
use drover_wire::agent::MonitorQuery;
use drover_wire::decode::parameters;
use drover_wire::fs::StreamFrame;
use futures_util::stream;
use tokio::time::timeout;

use super::agent::full_name;
use crate::agent::Agent;
use crate::context::Context;
use crate::endpoints::node_calls::{open_stream, target_node, unexpected_reply};
use crate::error::{Error, Result};
use crate::http::answer::{Answer, Frames, FramesOrText, Text};
use crate::http::{HEARTBEAT, Request, relay};
use crate::route::input::Query;

const LEADER: &str = "leader";

/// Whether the request asks for the log of this agent, and that is a server. The leader fetches any other log.
pub(super) fn names_this_server(agent: &Agent, request: &Request) -> bool {
    let Some(server) = agent.server().filter(|_| request.parameter("node_id").is_none()) else { return false };
    match request.parameter("server_id") {
        Some(name) => find_member(agent, server, name).is_some_and(|member| member.address == server.member().address),
        None => !request.provenance.from_client,
    }
}

fn find_member(agent: &Agent, server: &Server, name: &str) -> Option<Member> {
    let is_named = |member: &Member| member.name == name || full_name(&agent.config, member) == name;
    let found = server.members().into_iter().find(|status| is_named(&status.member) || status.id.to_string() == name);
    found.map(|status| status.member)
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
                _ => Err(unexpected_reply()),
            },
        }
    }
}

pub(super) async fn monitor(cx: Context, Query(query): Query<MonitorQuery>) -> Result<FramesOrText<StreamFrame>> {
    let level = query.log_level.map_or(Ok(Level::Info), |level| parameters::parse("log_level", &level))?;
    let filter = LogFilter { level, json: query.log_json, location: query.log_include_location };
    let source = match (query.node_id.as_deref(), query.server_id.as_deref()) {
        (Some(_), Some(_)) => return Err(Error::invalid("give `node_id` or `server_id`, not both")),
        (None, name) if name == Some(LEADER) || names_this_server(&cx.agent, &cx) => Source::Here(LogTap::open(filter)),
        (None, Some(name)) => {
            let member = find_member(&cx.agent, &cx.server, name);
            let member = member.ok_or_else(|| Error::not_found(format_args!("server {name:?}")))?;
            // That server runs this same handler.
            return relay::relay_over(cx.server.relay_http_to(&member).await?, &cx).await.map(Answer::unchecked);
        }
        (node, None) => {
            Source::Node(Box::new(open_stream(&cx, target_node(&cx, node)?.id(), Call::Monitor(filter)).await?))
        }
    };
    if query.plain {
        let lines = stream::try_unfold(source, |mut source| async move { Ok(Some((source.next().await?, source))) });
        return Ok(Text::stream(cx.until_revoked(lines)).instead_of());
    }
    let frames =
        stream::try_unfold(source, |mut source| async move { Ok(Some((next_frame(&mut source).await?, source))) });
    Ok(Frames::stream(cx.until_revoked(frames)).or_text())
}

async fn next_frame(source: &mut Source) -> Result<StreamFrame> {
    let Ok(lines) = timeout(HEARTBEAT, source.next()).await else { return Ok(StreamFrame::default()) };
    Ok(StreamFrame { data: Some(Base64(lines?)), file_event: Some("log".into()), ..StreamFrame::default() })
}
