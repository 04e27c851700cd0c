//! What only a node can do: signal and restart its tasks, and change its meta.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::http::StatusCode;
use axum::response::Response;
use drover_model::NodeId;
use drover_protocol::call::{Asking, Call, Reply};
use serde_json::json;
use tokio::time::timeout;

use crate::context::Context;
use crate::error::{Error, Result};

/// How often a quiet stream shows that it is alive, for the proxies on its way.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(10);
/// How long a node has for its first reply. It is under what a relaying agent waits.
const REPLY_TIMEOUT: Duration = Duration::from_secs(25);

/// The node's first reply, and the link that carries the rest.
pub(super) async fn ask(cx: &Context, node: NodeId, call: Call) -> Result<(Reply, Asking)> {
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
        (task, all_tasks) => Ok(Call::Restart { alloc: cx.id()?, task, all_tasks }),
    })?;
    command(&cx, call).await
}

pub(super) async fn read_meta(cx: Context) -> Result<Response> {
    meta(&cx, None, BTreeMap::new()).await
}

pub(super) async fn apply_meta(cx: Context) -> Result<Response> {
    let (node, changes) = cx.fields().await?.read(|fields| Ok((fields.text("NodeID")?, fields.required("Meta")?)))?;
    meta(&cx, node, changes).await
}

async fn meta(cx: &Context, in_body: Option<String>, changes: BTreeMap<String, Option<String>>) -> Result<Response> {
    let named = cx.text("node_id").or(in_body.as_deref()).map(str::parse).transpose().map_err(Error::invalid)?;
    let id = named.or(cx.provenance.node).ok_or_else(|| Error::invalid("this agent is no client: give `node_id`"))?;
    cx.state.node(id).ok_or_else(|| Error::not_found(format_args!("node {id}")))?;
    let (Reply::Meta(meta), _) = ask(cx, id, Call::Meta { changes }).await? else { return Err(unexpected()) };
    cx.json(json!({ "Meta": meta.effective, "Static": meta.configured, "Dynamic": meta.dynamic }))
}
