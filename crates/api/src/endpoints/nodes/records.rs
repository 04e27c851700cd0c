//! Reading nodes, and setting their eligibility.

use drover_model::acl::Capability;
use drover_model::node::Node;
use drover_model::{Index, NodeId};
use drover_state::{Command, State, Table};
use drover_views as views;
use drover_views::alloc::Preemptions;
use drover_wire as wire;
use drover_wire::alloc::Allocation;
use drover_wire::node::{CollectedNode, Eligibility, EligibilityRequest, NodeListQuery, NodeReceipt, NodeStub};

use crate::context::Context;
use crate::endpoints::fields::check_matches_path;
use crate::error::Result;
use crate::http::answer::{Json, Page};
use crate::route::input::{Body, Query};

pub(super) fn changed(cx: &Context) -> Index {
    cx.node().map_or(cx.state.modified(Table::Nodes), |node| node.modified.index)
}

pub(super) fn allocs_changed(cx: &Context) -> Index {
    let latest = cx.id().ok().and_then(|id| cx.state.allocs_on_node(id).map(|alloc| alloc.modified.index).max());
    latest.unwrap_or_else(|| changed(cx))
}

pub(crate) fn with_prefix<'a>(state: &'a State, prefix: &str) -> impl Iterator<Item = &'a Node> {
    NodeId::with_prefix(prefix).into_iter().flat_map(|ids| state.nodes(ids)).map(|node| &**node)
}

pub(super) fn list(cx: &Context, Query(query): Query<NodeListQuery>) -> Result<Page<NodeStub>> {
    page(cx, &query, |_| true)
}

pub(super) fn page(cx: &Context, query: &NodeListQuery, is_wanted: impl Fn(&Node) -> bool) -> Result<Page<NodeStub>> {
    cx.page_of_stubs(
        with_prefix(&cx.state, cx.prefix()).filter(|node| is_wanted(node)),
        |node| node.id(),
        |node| views::node::stub(node, query),
        |node| views::node::full(node, &cx.caller),
    )
}

pub(super) fn read(cx: &Context) -> Result<Json<wire::node::Node>> {
    cx.json(views::node::full(cx.node()?, &cx.caller))
}

pub(super) fn allocs(cx: &Context) -> Result<Page<Allocation>> {
    let node = cx.node()?.id();
    let preemptions = Preemptions::on(&cx.state, node);
    cx.page(
        cx.state.allocs_on_node(node).filter(|alloc| cx.caller.may_in(&alloc.job.namespace, Capability::ReadJob)),
        |alloc| cx.by_age(alloc.created.index, alloc.id),
        |alloc| views::alloc::full_with(&cx.state, alloc, &preemptions),
    )
}

pub(super) fn collected(cx: &Context) -> Result<Json<Vec<CollectedNode>>> {
    let nodes = cx.state.collected_nodes().map(|(id, key)| CollectedNode {
        id,
        name: key.joined_as.clone(),
        node_pool: key.pool.clone(),
        status: "collected".into(),
    });
    cx.json(nodes.collect())
}

pub(super) async fn set_eligibility(cx: Context, Body(request): Body<EligibilityRequest>) -> Result<Json<NodeReceipt>> {
    check_matches_path("NodeID", request.node_id.as_deref(), &cx.subject)?;
    let command = Command::SetEligibility { node: cx.id()?, eligible: request.eligibility == Eligibility::Eligible };
    cx.write(command, |state| cx.json(receipt(state))).await
}

pub(super) async fn purge(cx: Context) -> Result<Json<NodeReceipt>> {
    cx.write(Command::PurgeNode(cx.id()?), |state| cx.json(receipt(state))).await
}

pub(super) fn receipt(state: &State) -> NodeReceipt {
    let index = state.index();
    NodeReceipt { eval_ids: Vec::new(), eval_create_index: Index(0), node_modify_index: index, index, warnings: None }
}
