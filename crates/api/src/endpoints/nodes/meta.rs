//! A node's meta. The node keeps it, so it must be up.

use std::collections::BTreeMap;

use drover_model::NodeId;
use drover_model::acl::Capability;
use drover_model::node::NodeInfo;
use drover_model::reason::Redact;
use drover_protocol::call::{self, Call, Reply};
use drover_wire::node::{NodeMeta, NodeMetaRequest, NodeQuery};

use crate::context::Context;
use crate::endpoints::node_calls::{self, target_node, unexpected_reply};
use crate::error::Result;
use crate::http::READS;
use crate::http::answer::Json;
use crate::route::input::{Body, Query};

pub(super) async fn read(cx: Context, Query(query): Query<NodeQuery>) -> Result<Json<NodeMeta>> {
    let node = target_node(&cx, query.node_id.as_deref())?;
    cx.json(change(&cx, node.id(), BTreeMap::new()).await?)
}

/// Also reports what runs on the node and no longer belongs there.
pub(super) async fn apply(
    cx: Context,
    Query(query): Query<NodeQuery>,
    Body(request): Body<NodeMetaRequest>,
) -> Result<Json<NodeMeta>> {
    let before = target_node(&cx, query.node_id.or(request.node_id).as_deref())?.info.clone();
    let meta = change(&cx, before.id, request.meta).await?;
    let answer = move || {
        let after = NodeInfo { meta: meta.meta.clone(), ..NodeInfo::clone(&before) };
        let may_read =
            |id| cx.state.alloc(id).is_some_and(|alloc| cx.caller.may_in(&alloc.job.namespace, Capability::ReadJob));
        let mut displaced = cx.ask_scheduler(|scheduler| scheduler.displaced(&cx.state, &after));
        displaced.retain(|displaced| may_read(displaced.alloc));
        for displaced in &mut displaced {
            displaced.broken.redact(&cx.caller);
        }
        cx.json(NodeMeta { displaced: Some(displaced), ..meta })
    };
    READS.finish(answer).await
}

async fn change(cx: &Context, node: NodeId, changes: BTreeMap<String, Option<String>>) -> Result<NodeMeta> {
    let (Reply::Meta(meta), _) = node_calls::call(cx, node, Call::Meta { changes }).await? else {
        return Err(unexpected_reply());
    };
    let call::NodeMeta { effective, configured, dynamic } = meta;
    Ok(NodeMeta { meta: effective, configured, dynamic, displaced: None })
}
