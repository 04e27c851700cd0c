//! Reading host volumes.

use drover_model::acl::Capability;
use drover_model::volume::{MKDIR, VolumeRecord};
use drover_model::{NodeId, Viewer};
use drover_views as views;
use drover_views::alloc::Parts;
use drover_wire::volume::{HostVolume, HostVolumeDetail, VolumeListQuery, VolumeType};

use super::access::find;
use crate::context::Context;
use crate::error::Result;
use crate::http::answer::{Json, Page};
use crate::route::input::Query;

pub(super) fn list(cx: &Context, Query(query): Query<VolumeListQuery>) -> Result<Page<HostVolume>> {
    let state = cx.state.with_volume_records();
    let with_static = query.with_static && cx.caller.reads_nodes();
    let selects_nodes = query.node_id.is_some() || query.node_pool.is_some();
    let is_wanted_node = |id: NodeId| {
        let is_in_pool = |pool: &String| state.node(id).is_some_and(|node| node.info.pool == *pool);
        query.node_id.as_ref().is_none_or(|prefix| id.to_string().starts_with(prefix))
            && query.node_pool.as_ref().is_none_or(is_in_pool)
    };
    let is_on_wanted_node = |volume: &VolumeRecord| {
        !selects_nodes || volume.node().into_iter().chain(state.nodes_offering(volume.id)).any(is_wanted_node)
    };
    let wanted = state.volumes(..).filter(|volume| {
        query.kind == VolumeType::Host
            && volume.namespace().map_or(with_static, |namespace| cx.scope.covers(namespace))
            && volume.id.to_string().starts_with(cx.prefix())
            && MKDIR.starts_with(query.plugin_id.as_deref().unwrap_or_default())
            && is_on_wanted_node(volume)
    });
    cx.page(wanted, |volume| volume.id.to_string(), |volume| views::volume::full(&state, volume))
}

pub(super) fn read(cx: &Context) -> Result<Json<HostVolumeDetail>> {
    let state = cx.state.with_volume_records();
    let volume = find(cx, &state)?;
    let users = state
        .allocs_using(volume.id)
        .filter(|alloc| !alloc.has_ended() && cx.caller.may_in(&alloc.job.namespace, Capability::ReadJob));
    let claims = state
        .claims_on(volume.id)
        .filter(|claim| cx.caller.may_in(&claim.owner.job.namespace, Capability::HostVolumeRead));
    cx.json(HostVolumeDetail {
        volume: views::volume::full(&state, &volume),
        allocations: users
            .map(|alloc| views::alloc::stub(&state, alloc, Parts { resources: false, task_states: true }))
            .collect(),
        claims: claims.map(|claim| views::volume::claim(&state, claim)).collect(),
    })
}
