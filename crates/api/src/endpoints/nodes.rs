//! Nodes.

use axum::response::Response;
use drover_model::acl::{Capability, Resource};
use drover_model::node::Node;
use drover_model::{Index, NodeId};
use drover_state::{Command, State, Table};
use serde_json::json;

use crate::context::Context;
use crate::error::{Error, Result};
use crate::views::alloc::{AllocView, Victims};
use crate::views::node::{Extras, NodeStub, NodeView};

pub(super) fn changed(cx: &Context) -> Index {
    cx.node().map_or(cx.state.modified(Table::Nodes), |node| node.modified.index)
}

pub(super) fn allocs_changed(cx: &Context) -> Index {
    let latest = cx.id().ok().and_then(|id| cx.state.allocs_on_node(id).map(|alloc| alloc.modified.index).max());
    latest.unwrap_or_else(|| changed(cx))
}

pub(super) fn with_prefix<'a>(state: &'a State, prefix: &str) -> impl Iterator<Item = &'a Node> {
    NodeId::with_prefix(prefix).into_iter().flat_map(|ids| state.nodes(ids)).map(|node| &**node)
}

pub(super) fn list(cx: &Context) -> Result<Response> {
    list_where(cx, |_| true)
}

pub(super) fn list_where(cx: &Context, wanted: impl Fn(&Node) -> bool) -> Result<Response> {
    let extras = Extras { resources: cx.flag("resources")?, os: cx.flag("os")? };
    let nodes = with_prefix(&cx.state, cx.prefix()).filter(|node| wanted(node));
    cx.page_of_stubs(
        nodes,
        |node| node.id(),
        |&node| NodeStub::new(node, extras),
        |&node| NodeView::new(node, &cx.caller),
    )
}

pub(super) fn read(cx: &Context) -> Result<Response> {
    cx.json(NodeView::new(cx.node()?, &cx.caller))
}

pub(super) fn allocs(cx: &Context) -> Result<Response> {
    let node = cx.node()?.id();
    let (allocs, victims) = (cx.state.allocs_on_node(node), Victims::on(&cx.state, node));
    let visible = allocs.filter(|alloc| cx.caller.may(Capability::ReadJob, &Resource::Namespace, &alloc.job.namespace));
    cx.page(
        visible,
        |alloc| cx.by_age(alloc.created.index, alloc.id),
        |&alloc| AllocView::new(&cx.state, alloc, &victims),
    )
}

pub(super) async fn set_eligibility(cx: Context) -> Result<Response> {
    let eligible = cx.fields().await?.read(|fields| {
        fields.name("NodeID", &cx.subject)?;
        match fields.required::<String>("Eligibility")?.as_str() {
            "eligible" => Ok(true),
            "ineligible" => Ok(false),
            other => {
                Err(Error::invalid(format_args!("`Eligibility` must be \"eligible\" or \"ineligible\", not {other:?}")))
            }
        }
    })?;
    update(&cx, Command::SetEligibility { node: cx.id()?, eligible }).await
}

pub(super) fn collected(cx: &Context) -> Result<Response> {
    let nodes = cx.state.collected_nodes();
    cx.json(
        nodes
            .map(|(id, key)| json!({ "ID": id, "Name": key.joined_as, "NodePool": key.pool, "Status": "collected" }))
            .collect::<Vec<_>>(),
    )
}

pub(super) async fn purge(cx: Context) -> Result<Response> {
    update(&cx, Command::PurgeNode(cx.id()?)).await
}

pub(super) fn receipt(index: drover_model::Index) -> serde_json::Value {
    json!({ "EvalIDs": [], "EvalCreateIndex": 0, "NodeModifyIndex": index, "Index": index })
}

async fn update(cx: &Context, command: Command) -> Result<Response> {
    cx.write(command, |state| cx.json(receipt(state.index()))).await
}
