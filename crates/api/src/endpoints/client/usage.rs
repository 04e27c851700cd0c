//! What nodes and jobs are using now. Nodes measure when they are asked.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use drover_model::node::Node;
use drover_model::{JobKey, NodeId, Viewer};
use drover_protocol::call::{Call, Reply};
use drover_protocol::usage::NodeUsage;
use drover_views as views;
use drover_wire::node::NodeQuery;
use drover_wire::usage::{ClusterUsage, HostStats, SilentNode, UsageQuery};
use futures_util::future::join_all;
use tokio::time::timeout;

use crate::context::Context;
use crate::endpoints::jobs;
use crate::endpoints::node_calls::{call, target_node, unexpected_reply};
use crate::error::{Error, Result};
use crate::http::answer::Json;
use crate::route::input::Query;

/// The most nodes that one request asks, each over a connection of its own.
const NODES_MAX: usize = 200;
/// How long one slow node may hold up the figures of all the others.
const NODE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) async fn of_host(cx: Context, Query(query): Query<NodeQuery>) -> Result<Json<HostStats>> {
    let usage = measure(&cx, target_node(&cx, query.node_id.as_deref())?.id(), false).await?;
    cx.json(views::usage::host(&usage.host, cx.server.now()))
}

pub(super) async fn of_cluster(cx: Context, Query(query): Query<UsageQuery>) -> Result<Json<ClusterUsage>> {
    let nodes = nodes_to_ask(&cx, &query);
    let asked: Vec<&Node> = nodes.iter().take(NODES_MAX).filter_map(|&id| Some(&**cx.state.node(id)?)).collect();
    let replies = join_all(asked.iter().map(|node| measure_in_time(&cx, node.id()))).await;

    let mut answer = ClusterUsage { not_asked: nodes.len() - asked.len(), ..ClusterUsage::default() };
    let mut by_job = BTreeMap::<_, Vec<_>>::new();
    for (node, reply) in asked.into_iter().zip(&replies) {
        let usage = match reply {
            Ok(usage) => usage,
            Err(error) => {
                answer.silent.push(SilentNode {
                    id: node.id(),
                    name: node.info.name.clone(),
                    reason: error.message.clone(),
                });
                continue;
            }
        };
        for alloc in usage.allocs.iter().filter(|alloc| !alloc.status.is_final() && is_wanted(&cx, &query, &alloc.job))
        {
            by_job.entry(&alloc.job).or_default().push((node, alloc));
        }
        if cx.caller.reads_nodes() {
            answer.nodes.push(views::usage::node(usage));
        }
    }
    answer.jobs = by_job.iter().map(|(key, allocs)| views::usage::job(key, allocs)).collect();
    cx.json(answer)
}

fn is_wanted(cx: &Context, query: &UsageQuery, key: &JobKey) -> bool {
    cx.scope.covers(&key.namespace) && query.job.as_deref().is_none_or(|job| *job == *key.id)
}

/// Idle nodes come last, so that they are the ones left out of a large cluster.
fn nodes_to_ask(cx: &Context, query: &UsageQuery) -> Vec<NodeId> {
    let candidates: BTreeSet<_> = if cx.caller.reads_nodes() && query.job.is_none() {
        cx.state.nodes(..).map(|node| node.id()).collect()
    } else {
        let jobs = jobs::read::with_prefix(&cx.state, &cx.scope, query.job.as_deref().unwrap_or_default());
        let allocs = jobs.filter(|(key, _)| is_wanted(cx, query, key)).flat_map(|(key, _)| cx.state.allocs_of_job(key));
        allocs.filter(|alloc| !alloc.has_ended()).map(|alloc| alloc.node).collect()
    };
    let is_asked = |&id: &NodeId| cx.state.node_is_up(id) && query.node_id.is_none_or(|only| only == id);
    let mut nodes: Vec<_> = candidates.into_iter().filter(is_asked).collect();
    nodes.sort_by_cached_key(|&id| cx.state.allocs_on_node(id).all(|alloc| alloc.has_ended()));
    nodes
}

async fn measure(cx: &Context, node: NodeId, with_tasks: bool) -> Result<NodeUsage> {
    match call(cx, node, Call::Usage { tasks: with_tasks }).await? {
        (Reply::Usage(usage), _) => Ok(usage),
        _ => Err(unexpected_reply()),
    }
}

async fn measure_in_time(cx: &Context, node: NodeId) -> Result<NodeUsage> {
    let late = |_| Err(Error::internal(format_args!("it did not answer within {NODE_TIMEOUT:?}")));
    timeout(NODE_TIMEOUT, measure(cx, node, true)).await.unwrap_or_else(late)
}
