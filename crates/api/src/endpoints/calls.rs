//! What only a node can do: signal and restart its tasks, clear up after them, and change its meta.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::http::StatusCode;
use axum::response::Response;
use drover_model::acl::Capability;
use drover_model::node::{Node, NodeInfo};
use drover_model::reason::Redact;
use drover_model::{AllocId, NodeId};
use drover_protocol::call::{Call, CallSender, NodeMeta, Reply};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::context::Context;
use crate::error::{Error, Result};
use crate::load::READS;

/// How often a quiet stream shows that it is alive, for the proxies on its way.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(10);
/// How long a node has for its first reply. It is under what a relaying agent waits.
const REPLY_TIMEOUT: Duration = Duration::from_secs(25);

/// The node's first reply, and the link that carries the rest.
pub(super) async fn ask(cx: &Context, node: NodeId, call: Call) -> Result<(Reply, CallSender)> {
    let mut link = cx.server.call(node, call).await?;
    match timeout(REPLY_TIMEOUT, link.recv()).await {
        Ok(Ok(Reply::Failed(error))) => Err(error.into()),
        Ok(reply) => Ok((reply?, link)),
        Err(_) => {
            Err(Error::new(StatusCode::GATEWAY_TIMEOUT, format_args!("node {} did not answer in time", node.short())))
        }
    }
}

/// The one reply of the node that has the allocation in the path.
pub(super) async fn ask_alloc(cx: &Context, call: Call) -> Result<Reply> {
    Ok(ask(cx, cx.alloc()?.node, call).await?.0)
}

/// The node that `node_id` names, or else that of the agent that was asked. It must know the calls of format 2.
pub(super) fn node_of_this_release(cx: &Context) -> Result<NodeId> {
    match named_node(cx, None)? {
        node if node.info.format() < drover_model::Format::Two => Err(too_old(node)),
        node => Ok(node.id()),
    }
}

fn named_node<'a>(cx: &'a Context, in_body: Option<&str>) -> Result<&'a Node> {
    let named = cx.text("node_id").or(in_body).map(str::parse).transpose().map_err(Error::invalid)?;
    let id = named.or(cx.provenance.node).ok_or_else(|| Error::invalid("this agent is no client: give `node_id`"))?;
    Ok(cx.state.node(id).ok_or_else(|| Error::not_found(format_args!("node {id}")))?)
}

pub(super) fn too_old(node: &Node) -> Error {
    Error::new(StatusCode::NOT_IMPLEMENTED, format_args!("node {:?} must be upgraded to answer this", node.info.name))
}

pub(super) fn unexpected() -> Error {
    Error::new(StatusCode::BAD_GATEWAY, "the node's reply does not fit the request")
}

async fn command(cx: &Context, call: Call) -> Result<Response> {
    match ask_alloc(cx, call).await? {
        Reply::Done => cx.json(json!({})),
        _ => Err(unexpected()),
    }
}

pub(super) async fn signal(cx: Context) -> Result<Response> {
    let call = cx.fields().await?.read(|fields| {
        let signal = fields.text("Signal")?.unwrap_or_else(|| "SIGKILL".into());
        Ok(Call::Signal { alloc: cx.id()?, task: fields.text("Task")?, signal })
    })?;
    command(&cx, call).await
}

pub(super) async fn restart(cx: Context) -> Result<Response> {
    let call = cx.fields().await?.read(|fields| match (fields.text("TaskName")?, fields.take("AllTasks")?) {
        (Some(_), true) => Err(Error::invalid("give `TaskName` or `AllTasks`, not both")),
        (task, all_tasks) => {
            Ok(Call::Restart { alloc: cx.id()?, task, all_tasks, skip_delays: fields.take("NoShutdownDelay")? })
        }
    })?;
    command(&cx, call).await
}

pub(super) async fn collect_alloc(cx: Context) -> Result<Response> {
    let alloc = cx.alloc()?;
    collect(&cx, cx.found("the node of allocation", cx.state.node(alloc.node))?, Some(alloc.id)).await
}

pub(super) async fn collect_all(cx: Context) -> Result<Response> {
    collect(&cx, named_node(&cx, None)?, None).await
}

async fn collect(cx: &Context, node: &Node, alloc: Option<AllocId>) -> Result<Response> {
    // Nomad made this a `GET`, which any page can have a browser send, and with no `Origin`.
    if cx.head.headers.get("sec-fetch-site").is_some_and(|site| site != "same-origin" && site != "none") {
        return Err(Error::denied("a page of another site may not call the API"));
    }
    if node.info.format() < drover_model::Format::Two {
        return Err(too_old(node));
    }
    match ask(cx, node.id(), Call::Collect { alloc }).await? {
        (Reply::Done, _) => crate::answer::done(),
        _ => Err(unexpected()),
    }
}

pub(super) async fn read_meta(cx: Context) -> Result<Response> {
    let (_, meta) = change_meta(&cx, None, BTreeMap::new()).await?;
    cx.json(meta_view(&meta))
}

/// Also tells what runs on the node, and no longer belongs there.
pub(super) async fn apply_meta(cx: Context) -> Result<Response> {
    let (node, changes) = cx.fields().await?.read(|fields| Ok((fields.text("NodeID")?, fields.required("Meta")?)))?;
    let (before, meta) = change_meta(&cx, node, changes).await?;
    let mut answer = meta_view(&meta);
    READS
        .finish(move || {
            let after = NodeInfo { meta: meta.effective, ..before };
            let mut displaced = cx.ask_scheduler(|it| it.displaced(&cx.state, &after));
            displaced.retain(|copy| {
                cx.state
                    .alloc(copy.alloc)
                    .is_some_and(|alloc| cx.require(Capability::ReadJob, &alloc.job.namespace).is_ok())
            });
            for copy in &mut displaced {
                copy.broken.redact(&cx.caller);
            }
            answer["Displaced"] = json!(displaced);
            cx.json(answer)
        })
        .await
}

fn meta_view(meta: &NodeMeta) -> Value {
    json!({ "Meta": meta.effective, "Static": meta.configured, "Dynamic": meta.dynamic })
}

/// The node as it was, and its meta as it is now.
async fn change_meta(
    cx: &Context,
    in_body: Option<String>,
    changes: BTreeMap<String, Option<String>>,
) -> Result<(NodeInfo, NodeMeta)> {
    let node = named_node(cx, in_body.as_deref())?;
    let (Reply::Meta(meta), _) = ask(cx, node.id(), Call::Meta { changes }).await? else { return Err(unexpected()) };
    Ok((NodeInfo::clone(&node.info), meta))
}
