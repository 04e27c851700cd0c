//! Node pools.

use drover_model::ALL_POOL;
use drover_model::acl::{Capability, Resource};
use drover_model::node::NodePool;
use drover_server::ServerError;
use drover_state::{Command, Rejection};
use drover_views as views;
use drover_wire as wire;
use drover_wire::job::{JobListQuery, JobStub};
use drover_wire::node::{NodeListQuery, NodePoolRequest, NodeStub};

use super::records;
use crate::context::Context;
use crate::endpoints::{fields, jobs};
use crate::error::Result;
use crate::http::answer::{Empty, Json, Page};
use crate::route::input::{Body, Query, Unchecked};

fn pool(cx: &Context) -> Result<&NodePool> {
    Ok(cx.found("node pool", cx.state.pool(&cx.subject))?)
}

pub(crate) fn visible<'a>(cx: &'a Context, prefix: &'a str) -> impl Iterator<Item = &'a NodePool> {
    let named = cx.state.pools().map(|pool| &**pool).filter(move |pool| pool.name.starts_with(prefix));
    named.filter(|pool| cx.caller.may(Capability::Read, &Resource::NodePool, &pool.name))
}

pub(super) fn list(cx: &Context) -> Result<Page<wire::node::NodePool>> {
    cx.page(visible(cx, cx.prefix()), |pool| pool.name.clone(), |pool| views::node::pool(pool))
}

pub(super) fn read(cx: &Context) -> Result<Json<wire::node::NodePool>> {
    cx.json(views::node::pool(pool(cx)?))
}

pub(super) fn nodes(cx: &Context, Query(query): Query<NodeListQuery>) -> Result<Page<NodeStub>> {
    let name = &pool(cx)?.name;
    records::page(cx, &query, |node| name == ALL_POOL || node.info.pool == *name)
}

pub(super) fn jobs(cx: &Context, Query(query): Query<JobListQuery>) -> Result<Page<JobStub>> {
    let name = &pool(cx)?.name;
    jobs::read::page(cx, &query, |job| job.node_pool == *name)
}

/// Stores the pool that the path names.
pub(super) async fn put(cx: Context, Body(request): Body<NodePoolRequest>) -> Result<Empty> {
    cx.apply(Command::PutPool(from_request(&cx, request)?)).await
}

pub(super) async fn put_named_in_body(cx: Context, request: Unchecked<Body<NodePoolRequest>>) -> Result<Empty> {
    let pool =
        request.authorize(&cx, |Body(request)| from_request(&cx, request).map(|pool| (pool.name.clone(), pool)))?;
    cx.apply(Command::PutPool(pool)).await
}

fn from_request(cx: &Context, request: NodePoolRequest) -> Result<NodePool> {
    Ok(NodePool {
        name: fields::plain_name(request.name, &cx.subject)?,
        description: fields::short_text("Description", request.description)?,
        meta: fields::meta(request.meta)?,
    })
}

pub(super) async fn delete(cx: Context) -> Result<Empty> {
    match cx.server.write(Command::DeletePool(cx.subject.clone())).await {
        // Hide the pool's user from other callers: it may be any node, or a job of any namespace.
        Err(ServerError::Rejected(Rejection::PoolInUse { pool, .. })) if !cx.caller.is_management => {
            Err(Rejection::PoolInUse { pool, user: "a node or a job".into() }.into())
        }
        written => Ok(Empty::ok().with_index(written?.index())),
    }
}
