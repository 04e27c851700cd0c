//! The nodes that are up, and changes to their meta.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use drover_model::NodeId;
use drover_model::node::NodeStatus;
use drover_protocol::call::Call;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{body, machine_id, page, sparse};
use crate::context::Context;
use crate::endpoints::calls::ask;
use crate::error::{Error, Result};

pub(super) fn list(cx: &Context) -> Result<Response> {
    let up = cx.state.nodes(..).filter(|node| node.status == NodeStatus::Ready);
    page(cx, "machines", up.map(|node| (machine_id(node.id()), &node.info)), |info| {
        let address = info.attributes.get("unique.network.ip-address");
        sparse(json!({ "id": machine_id(info.id), "primaryIP": address, "metadata": info.meta }))
    })
}

#[derive(Deserialize)]
struct Operation {
    op: String,
    path: String,
    #[serde(default)]
    value: Value,
}

impl Operation {
    /// The machine, the key, and its new value.
    fn read(&self) -> Result<(NodeId, String, Option<String>)> {
        let is_word =
            |word: &str| !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
        let target = self.path.strip_prefix('/').and_then(|path| path.split_once("/metadata/"));
        let target =
            target.filter(|(_, key)| key.split('.').all(is_word)).and_then(|(id, key)| Some((id.parse().ok()?, key)));
        let (node, key) =
            target.ok_or_else(|| Error::invalid(format_args!("the path {:?} is not /ID/metadata/KEY", self.path)))?;
        // fleet's manual has the first form, and fleet took only the second.
        let value = self.value.as_str().or(self.value["value"].as_str()).filter(|value| !value.is_empty());
        match (self.op.as_str(), value) {
            ("add" | "replace", Some(value)) => Ok((node, key.into(), Some(value.into()))),
            ("add" | "replace", None) => Err(Error::invalid(format_args!("{} needs a value", self.op))),
            ("remove", _) => Ok((node, key.into(), None)),
            (other, _) => Err(Error::invalid(format_args!("the op {other:?} is not add, replace or remove"))),
        }
    }
}

/// All of it is checked before any is applied. A node keeps its own meta, so it must be up.
pub(super) async fn patch(cx: Context) -> Result<Response> {
    let mut changes: BTreeMap<_, BTreeMap<_, _>> = BTreeMap::new();
    for operation in body::<Vec<Operation>>(&cx).await? {
        let (node, key, value) = operation.read()?;
        changes.entry(node).or_default().insert(key, value);
    }
    if let Some(&absent) = changes.keys().find(|&&node| !cx.state.node_is_up(node)) {
        let message =
            format_args!("machine {} is not in the cluster now, so its metadata cannot be set", machine_id(absent));
        return Err(Error::new(StatusCode::NOT_FOUND, message));
    }
    for (node, changes) in changes {
        ask(&cx, node, Call::Meta { changes }).await?;
    }
    Ok(StatusCode::NO_CONTENT.into_response())
}
