//! The claims that tie groups to volumes and sticky disks.

use std::sync::Arc;

use axum::response::Response;
use drover_model::ClaimId;
use drover_model::volume::{Claim, Claimed};
use drover_state::{Command, VolumeCommand};
use serde_json::json;

use crate::context::Context;
use crate::error::Result;
use crate::views::volume::VolumeClaimView;

pub(in crate::endpoints) fn list(cx: &Context) -> Result<Response> {
    let state = cx.state.with_volume_records();
    let prefix = cx.text("claim_id").unwrap_or(cx.prefix());
    let is_wanted = |claim: &&Arc<Claim>| {
        let has_source = |name| matches!(&claim.data, Claimed::Volume { source, .. } if source == name);
        cx.scope.covers(&claim.owner.job.namespace)
            && cx.text("job_id").is_none_or(|id| *id == *claim.owner.job.id)
            && cx.text("task_group").is_none_or(|name| *name == *claim.owner.group)
            && cx.text("volume_name").is_none_or(has_source)
    };
    let claims = ClaimId::with_prefix(prefix).into_iter().flat_map(|ids| state.claims(ids)).filter(is_wanted);
    cx.page(claims, |claim| claim.id.to_string(), |claim| json!(VolumeClaimView::new(&state, claim)))
}

pub(in crate::endpoints) async fn delete(cx: Context) -> Result<Response> {
    let id = cx.id()?;
    let state = cx.state.with_volume_records();
    cx.found("volume claim", state.claim(id).filter(|claim| *claim.owner.job.namespace == *cx.namespace()))?;
    cx.write(Command::Volume(VolumeCommand::DeleteClaim(id)), |_| cx.json(json!({}))).await
}
