//! Maintenance of the whole cluster.

use drover_wire as wire;

use super::agent::authority_pem;
use crate::context::Context;
use crate::error::Result;
use crate::http::answer::{Empty, Json};

pub(super) async fn rotate_authority(cx: Context) -> Result<Json<wire::operator::Authority>> {
    let state = cx.server.rotate_authority().await?;
    Ok(cx.json(wire::operator::Authority { certificate: authority_pem(&state)? })?.with_index(state.index()))
}

/// Does nothing: a summary changes in the same step as its allocations, so it never needs repair.
pub(super) async fn reconcile_summaries(_: Context) -> Result<Empty> {
    Ok(Empty::ok())
}

pub(super) async fn collect_garbage(cx: Context) -> Result<Empty> {
    cx.server.collect_garbage().await?;
    Ok(Empty::ok())
}
