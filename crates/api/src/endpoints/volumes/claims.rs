//! The claims that tie groups to volumes and sticky disks.

use std::sync::Arc;

use drover_model::ClaimId;
use drover_model::volume::{Claim, Claimed};
use drover_state::{Command, VolumeCommand};
use drover_views as views;
use drover_wire::EmptyObject;
use drover_wire::volume::{ClaimListQuery, VolumeClaim};

use crate::context::Context;
use crate::error::Result;
use crate::http::answer::{Json, Page};
use crate::route::input::Query;

pub(super) fn list(cx: &Context, Query(query): Query<ClaimListQuery>) -> Result<Page<VolumeClaim>> {
    let state = cx.state.with_volume_records();
    let prefix = query.claim_id.as_deref().unwrap_or(cx.prefix());
    let is_wanted = |claim: &&Arc<Claim>| {
        let has_source = |name| matches!(&claim.data, Claimed::Volume { source, .. } if source == name);
        cx.scope.covers(&claim.owner.job.namespace)
            && query.job_id.as_deref().is_none_or(|id| *id == *claim.owner.job.id)
            && query.task_group.as_deref().is_none_or(|name| *name == *claim.owner.group)
            && query.volume_name.as_deref().is_none_or(has_source)
    };
    let claims = ClaimId::with_prefix(prefix).into_iter().flat_map(|ids| state.claims(ids)).filter(is_wanted);
    cx.page(claims, |claim| claim.id.to_string(), |claim| views::volume::claim(&state, claim))
}

pub(super) async fn delete(cx: Context) -> Result<Json<EmptyObject>> {
    let id = cx.id()?;
    let state = cx.state.with_volume_records();
    cx.found("volume claim", state.claim(id).filter(|claim| *claim.owner.job.namespace == *cx.namespace()))?;
    cx.write(Command::Volume(VolumeCommand::DeleteClaim(id)), |_| cx.json(EmptyObject {})).await
}
