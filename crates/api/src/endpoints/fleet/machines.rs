//! The nodes that are up, and changes to their meta.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use drover_model::NodeId;
use drover_model::node::NodeStatus;
use drover_protocol::call::Call;
use drover_wire::fleet::{FleetPageQuery, Machine, MachinePage, MetadataPatch};

use super::{machine_id, page};
use crate::context::Context;
use crate::endpoints::node_calls::call;
use crate::error::{Error, Result};
use crate::http::answer::{Empty, Json};
use crate::route::input::{FleetBody, Query};

pub(super) fn list(cx: &Context, Query(query): Query<FleetPageQuery>) -> Result<Json<MachinePage>> {
    let up = cx.state.nodes(..).filter(|node| node.status == NodeStatus::Ready);
    let (nodes, next_page_token) =
        page("machines", query.next_page_token, up.map(|node| (machine_id(node.id()), &node.info)))?;
    let machines = nodes.into_iter().map(|info| Machine {
        id: machine_id(info.id),
        primary_ip: info.attributes.get("unique.network.ip-address").cloned().unwrap_or_default(),
        metadata: info.meta.clone(),
    });
    cx.json(MachinePage { machines: machines.collect(), next_page_token })
}

/// The machine, the key, and its new value.
fn read_change(patch: &MetadataPatch) -> Result<(NodeId, String, Option<String>)> {
    let is_word = |word: &str| !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    let target = patch.path.strip_prefix('/').and_then(|path| path.split_once("/metadata/"));
    let target =
        target.filter(|(_, key)| key.split('.').all(is_word)).and_then(|(id, key)| Some((id.parse().ok()?, key)));
    let (node, key) =
        target.ok_or_else(|| Error::invalid(format_args!("the path {:?} is not /ID/metadata/KEY", patch.path)))?;
    // fleet's manual has the first form, and fleet took only the second.
    let value = patch.value.as_str().or(patch.value["value"].as_str()).filter(|value| !value.is_empty());
    match (patch.op.as_str(), value) {
        ("add" | "replace", Some(value)) => Ok((node, key.into(), Some(value.into()))),
        ("add" | "replace", None) => Err(Error::invalid(format_args!("{} needs a value", patch.op))),
        ("remove", _) => Ok((node, key.into(), None)),
        (other, _) => Err(Error::invalid(format_args!("the op {other:?} is not add, replace or remove"))),
    }
}

/// Checks all the changes before it applies any. A node keeps its own meta, so it must be up.
pub(super) async fn patch(cx: Context, FleetBody(patches): FleetBody<Vec<MetadataPatch>>) -> Result<Empty> {
    let mut changes: BTreeMap<_, BTreeMap<_, _>> = BTreeMap::new();
    for patch in &patches {
        let (node, key, value) = read_change(patch)?;
        changes.entry(node).or_default().insert(key, value);
    }
    if let Some(&absent) = changes.keys().find(|&&node| !cx.state.node_is_up(node)) {
        let message =
            format_args!("machine {} is not in the cluster now, so its metadata cannot be set", machine_id(absent));
        return Err(Error::new(StatusCode::NOT_FOUND, message));
    }
    for (node, changes) in changes {
        call(&cx, node, Call::Meta { changes }).await?;
    }
    Ok(Empty::no_content())
}
