//! Node pools.

use axum::response::Response;
use drover_model::ALL_POOL;
use drover_model::acl::{Capability, Resource};
use drover_model::node::NodePool;
use drover_server::ServerError;
use drover_state::{Command, Rejection};

use super::{jobs, nodes};
use crate::answer::done;
use crate::context::{Context, with_index};
use crate::error::Result;
use crate::views::node::PoolView;

fn pool(cx: &Context) -> Result<&NodePool> {
    Ok(cx.found("node pool", cx.state.pool(&cx.subject))?)
}

pub(super) fn visible<'a>(cx: &'a Context, prefix: &'a str) -> impl Iterator<Item = &'a NodePool> {
    let named = cx.state.pools().map(|pool| &**pool).filter(move |pool| pool.name.starts_with(prefix));
    named.filter(|pool| cx.caller.may(Capability::Read, &Resource::NodePool, &pool.name))
}

pub(super) fn list(cx: &Context) -> Result<Response> {
    cx.page(visible(cx, cx.prefix()), |pool| pool.name.clone(), |&pool| PoolView::new(pool))
}

pub(super) fn read(cx: &Context) -> Result<Response> {
    cx.json(PoolView::new(pool(cx)?))
}

pub(super) fn nodes(cx: &Context) -> Result<Response> {
    let name = &pool(cx)?.name;
    nodes::list_where(cx, |node| name == ALL_POOL || node.info.pool == *name)
}

pub(super) fn jobs(cx: &Context) -> Result<Response> {
    let name = &pool(cx)?.name;
    jobs::list_where(cx, |job| job.node_pool == *name)
}

pub(super) async fn put(cx: Context) -> Result<Response> {
    let pool = cx.fields().await?.read(|fields| {
        let name = fields.plain_name(&cx.subject)?;
        cx.caller.require(Capability::Write, &Resource::NodePool, &name)?;
        Ok(NodePool { name, description: fields.remark("Description")?, meta: fields.meta()? })
    })?;
    cx.apply(Command::PutPool(pool)).await
}

pub(super) async fn delete(cx: Context) -> Result<Response> {
    match cx.server.write(Command::DeletePool(cx.subject.clone())).await {
        // The user that it names may be any node, or a job of any namespace.
        Err(ServerError::Rejected(Rejection::PoolInUse { pool, .. })) if !cx.caller.is_management => {
            Err(Rejection::PoolInUse { pool, user: "a node or a job".into() }.into())
        }
        written => Ok(with_index(done()?, written?.index())),
    }
}
