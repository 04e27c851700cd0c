//! Asking a node for what only it can do or know.

use std::time::Duration;

use axum::http::StatusCode;
use drover_model::NodeId;
use drover_model::node::Node;
use drover_protocol::call::{Call, CallSender, Reply};
use tokio::time::timeout;

use crate::context::Context;
use crate::error::{Error, Result};

/// How long a node has for its first reply. It is shorter than the wait of an agent that relays the request.
const REPLY_TIMEOUT: Duration = Duration::from_secs(25);

/// The node's first reply, and the link that carries the rest.
pub(super) async fn call(cx: &Context, node: NodeId, call: Call) -> Result<(Reply, CallSender)> {
    let mut link = cx.server.call(node, call).await?;
    match timeout(REPLY_TIMEOUT, link.recv()).await {
        Ok(Ok(Reply::Failed(error))) => Err(error.into()),
        Ok(reply) => Ok((reply?, link)),
        Err(_) => {
            Err(Error::new(StatusCode::GATEWAY_TIMEOUT, format_args!("node {} did not answer in time", node.short())))
        }
    }
}

/// The one reply of the node that runs the allocation in the path.
pub(super) async fn call_about_alloc(cx: &Context, request: Call) -> Result<Reply> {
    Ok(call(cx, cx.alloc()?.node, request).await?.0)
}

/// For a call that is answered with a stream. Returns the link once the node has opened that.
pub(super) async fn open_stream(cx: &Context, node: NodeId, request: Call) -> Result<CallSender> {
    match call(cx, node, request).await? {
        (Reply::Opened, link) => Ok(link),
        _ => Err(unexpected_reply()),
    }
}

/// The node with this id, or without one the node of the agent that was asked.
pub(super) fn target_node<'a>(cx: &'a Context, id: Option<&str>) -> Result<&'a Node> {
    let named = id.map(str::parse).transpose().map_err(Error::invalid)?;
    let id = named.or(cx.provenance.node).ok_or_else(|| Error::invalid("this agent is no client: give `node_id`"))?;
    Ok(cx.state.node(id).ok_or_else(|| Error::not_found(format_args!("node {id}")))?)
}

pub(super) fn unexpected_reply() -> Error {
    Error::new(StatusCode::BAD_GATEWAY, "the node's reply does not fit the request")
}
