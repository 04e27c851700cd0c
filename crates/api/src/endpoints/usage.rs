//! What machines and jobs are using now. Nodes measure when they are asked.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use axum::response::Response;
use drover_model::acl::{Capability, Resource};
use drover_model::node::Node;
use drover_model::{Format, JobKey, NodeId};
use drover_protocol::call::{Call, Reply};
use drover_protocol::usage::NodeUsage;
use futures_util::future::join_all;
use tokio::time::timeout;

use super::calls::{ask, node_of_this_release, too_old, unexpected};
use crate::context::Context;
use crate::error::{Error, Result};
use crate::views::usage::{HostView, JobUse, NodeUse, Silent, UsageView};

/// The most nodes that one request asks, each over a connection of its own. Idle ones come last.
const NODES_MAX: usize = 200;
const PATIENCE: Duration = Duration::from_secs(5);

async fn measure(cx: &Context, node: NodeId, tasks: bool) -> Result<NodeUsage> {
    match ask(cx, node, Call::Usage { tasks }).await? {
        (Reply::Usage(usage), _) => Ok(usage),
        _ => Err(unexpected()),
    }
}

pub(super) async fn of_host(cx: Context) -> Result<Response> {
    let usage = measure(&cx, node_of_this_release(&cx)?, false).await?;
    cx.json(HostView::new(&usage.host, cx.server.now()))
}

pub(super) async fn of_cluster(cx: Context) -> Result<Response> {
    let (job, only_node) = (cx.text("job"), cx.parsed::<NodeId>("node_id")?);
    let reads_nodes = cx.caller.may(Capability::Read, &Resource::Node, "");
    let is_wanted = |key: &JobKey| cx.scope.covers(&key.namespace) && job.is_none_or(|job| job == &*key.id);
    let mut nodes: BTreeSet<_> =
        cx.state.nodes(..).map(|node| node.id()).filter(|_| reads_nodes && job.is_none()).collect();
    if nodes.is_empty() {
        let jobs = super::jobs::with_prefix(&cx.state, &cx.scope, job.unwrap_or_default());
        let allocs = jobs.filter(|(key, _)| is_wanted(key)).flat_map(|(key, _)| cx.state.allocs_of_job(key));
        nodes.extend(allocs.filter(|alloc| !alloc.has_ended()).map(|alloc| alloc.node));
    }
    nodes.retain(|&id| cx.state.node_is_up(id) && only_node.is_none_or(|only| only == id));
    let mut nodes = Vec::from_iter(nodes);
    nodes.sort_by_cached_key(|&id| cx.state.allocs_on_node(id).all(|alloc| alloc.has_ended()));
    let asked: Vec<&Node> = nodes.iter().take(NODES_MAX).filter_map(|&id| Some(&**cx.state.node(id)?)).collect();
    let answers = join_all(asked.iter().map(|node| measure_in_time(&cx, node))).await;

    let mut view = UsageView { not_asked: nodes.len() - asked.len(), ..UsageView::default() };
    let mut jobs = BTreeMap::new();
    for (node, answer) in asked.into_iter().zip(&answers) {
        match answer {
            Ok(usage) => {
                for alloc in usage.allocs.iter().filter(|alloc| !alloc.status.is_final() && is_wanted(&alloc.job)) {
                    jobs.entry(&alloc.job).or_insert_with(|| JobUse::new(&alloc.job)).add(node, alloc);
                }
                view.nodes.extend(reads_nodes.then(|| NodeUse::new(usage)));
            }
            Err(error) => view.silent.push(Silent { id: node.id(), name: &node.info.name, reason: &error.message }),
        }
    }
    view.jobs = jobs.into_values().collect();
    cx.json(view)
}

async fn measure_in_time(cx: &Context, node: &Node) -> Result<NodeUsage> {
    if node.info.format() < Format::Two {
        return Err(too_old(node));
    }
    let late = |_| Err(Error::internal(format_args!("it did not answer within {PATIENCE:?}")));
    timeout(PATIENCE, measure(cx, node.id(), true)).await.unwrap_or_else(late)
}
