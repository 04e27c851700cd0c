//! Signalling and restarting an allocation's tasks, and removing what ended allocations have left on a node.

use drover_model::AllocId;
use drover_model::node::Node;
use drover_protocol::call::{Call, Reply};
use drover_wire::EmptyObject;
use drover_wire::alloc::{RestartRequest, SignalRequest};
use drover_wire::node::NodeQuery;

use crate::context::Context;
use crate::endpoints::node_calls::{call, call_about_alloc, target_node, unexpected_reply};
use crate::error::{Error, Result};
use crate::http::answer::{Empty, Json};
use crate::route::input::{Body, Query};

pub(super) async fn signal(cx: Context, Body(request): Body<SignalRequest>) -> Result<Json<EmptyObject>> {
    let signal = request.signal.unwrap_or_else(|| "SIGKILL".into());
    expect_done(call_about_alloc(&cx, Call::Signal { alloc: cx.id()?, task: request.task, signal }).await?)?;
    cx.json(EmptyObject {})
}

pub(super) async fn restart(cx: Context, Body(request): Body<RestartRequest>) -> Result<Json<EmptyObject>> {
    let RestartRequest { task_name: task, all_tasks, no_shutdown_delay: skip_delays } = request;
    if task.is_some() && all_tasks {
        return Err(Error::invalid("give `TaskName` or `AllTasks`, not both"));
    }
    expect_done(call_about_alloc(&cx, Call::Restart { alloc: cx.id()?, task, all_tasks, skip_delays }).await?)?;
    cx.json(EmptyObject {})
}

pub(super) async fn collect_alloc(cx: Context) -> Result<Empty> {
    let alloc = cx.alloc()?;
    collect(&cx, cx.found("the node of allocation", cx.state.node(alloc.node))?, Some(alloc.id)).await
}

pub(super) async fn collect_all(cx: Context, Query(query): Query<NodeQuery>) -> Result<Empty> {
    collect(&cx, target_node(&cx, query.node_id.as_deref())?, None).await
}

async fn collect(cx: &Context, node: &Node, alloc: Option<AllocId>) -> Result<Empty> {
    // Nomad made this a `GET`, which any page can have a browser send, and with no `Origin`.
    if cx.head.headers.get("sec-fetch-site").is_some_and(|site| site != "same-origin" && site != "none") {
        return Err(Error::denied("a page of another site may not call the API"));
    }

    let (reply, _) = call(cx, node.id(), Call::Collect { alloc }).await?;
    expect_done(reply).map(|()| Empty::ok())
}

fn expect_done(reply: Reply) -> Result<()> {
    if matches!(reply, Reply::Done) { Ok(()) } else { Err(unexpected_reply()) }
}
