//! Host volumes: reading and deleting them, and who may do what with one.

pub(super) mod claims;
pub(super) mod create;
pub(super) mod data;

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use axum::response::Response;
use drover_model::acl::{Capability, Resource};
use drover_model::volume::{MKDIR, VolumeRecord, VolumeStatus};
use drover_model::{Index, VolumeId};
use drover_protocol::call::Call;
use drover_server::VolumeFiles;
use drover_state::{Command, Rejection, State, Table, VolumeCommand};
use serde_json::json;

use super::calls::ask;
use crate::context::{Context, with_index};
use crate::error::{Error, Result};
use crate::views::alloc::{AllocStub, Extras};
use crate::views::volume::{HostVolumeView, VolumeClaimView};

/// How long an answer waits for the node's new description to be stored.
const STORE_TIMEOUT: Duration = Duration::from_secs(10);

/// A volume is ready only while its node is up.
pub(super) fn changed(cx: &Context) -> Index {
    cx.state.modified(Table::Volumes).max(cx.state.modified(Table::Nodes))
}

/// A static volume is part of its node, and is seen by those who may read nodes.
fn sees_static(cx: &Context) -> bool {
    cx.caller.may(Capability::Read, &Resource::Node, "")
}

/// The volume that the path names.
fn find(cx: &Context, state: &State) -> Result<Arc<VolumeRecord>> {
    let id: VolumeId = cx.id()?;
    let is_seen =
        |volume: &&Arc<VolumeRecord>| volume.namespace().map_or_else(|| sees_static(cx), |it| it == cx.namespace());
    state.volume(id).filter(is_seen).cloned().ok_or_else(|| Error::not_found(format_args!("volume {id}")))
}

/// The same, for a caller who reads or changes its files.
fn find_for_files(cx: &Context, mount: Capability) -> Result<Arc<VolumeRecord>> {
    let volume = find(cx, &cx.state.with_volume_records())?;
    cx.object.get_or_init(|| crate::audit::Object::volume(cx.namespace(), &volume.name));
    require_files(cx, &volume, mount).map(|()| volume)
}

/// A job of the caller's could mount the volume. A static one may hold any namespace's data, so it takes the node too.
fn require_files(cx: &Context, volume: &VolumeRecord, mount: Capability) -> Result<()> {
    cx.caller.require(mount, &Resource::HostVolume, &volume.name)?;
    match volume.namespace() {
        Some(namespace) => cx.require(Capability::HostVolumeWrite, namespace),
        None => cx.caller.require(Capability::Write, &Resource::Node, ""),
    }
}

pub(super) fn list(cx: &Context) -> Result<Response> {
    let kind = cx.text("type").unwrap_or("host");
    if !["host", "csi"].contains(&kind) {
        return Err(Error::invalid(format_args!("`type={kind}`: expected host or csi")));
    }
    let state = cx.state.with_volume_records();
    let with_static = cx.flag("static")? && sees_static(cx);
    let node_prefix = cx.text("node_id").unwrap_or_default();
    let is_on_wanted_node = |volume: &VolumeRecord| {
        let pool = cx.text("node_pool");
        let is_in_pool = |id| pool.is_none_or(|pool| state.node(id).is_some_and(|node| node.info.pool == pool));
        let mut nodes = volume.node().into_iter().chain(state.nodes_offering(volume.id));
        node_prefix.is_empty() && pool.is_none()
            || nodes.any(|id| id.to_string().starts_with(node_prefix) && is_in_pool(id))
    };
    let is_wanted = |volume: &&Arc<VolumeRecord>| {
        kind == "host"
            && volume.namespace().map_or(with_static, |namespace| cx.scope.covers(namespace))
            && volume.id.to_string().starts_with(cx.prefix())
            && MKDIR.starts_with(cx.text("plugin_id").unwrap_or_default())
            && is_on_wanted_node(volume)
    };
    cx.page(state.volumes(..).filter(is_wanted), |it| it.id.to_string(), |it| json!(HostVolumeView::new(&state, it)))
}

pub(super) fn read(cx: &Context) -> Result<Response> {
    let state = cx.state.with_volume_records();
    let volume = find(cx, &state)?;
    let may = |capability, namespace: &str| cx.require(capability, namespace).is_ok();
    let users =
        state.allocs_using(volume.id).filter(|it| !it.has_ended() && may(Capability::ReadJob, &it.job.namespace));
    let stubs = users.map(|alloc| AllocStub::new(&state, alloc, Extras { resources: false, task_states: true }));
    let claims = state.claims_on(volume.id).filter(|it| may(Capability::HostVolumeRead, &it.owner.job.namespace));
    let mut view = json!(HostVolumeView::new(&state, &volume));
    view["Allocations"] = json!(stubs.collect::<Vec<_>>());
    view["Claims"] = json!(claims.map(|claim| VolumeClaimView::new(&state, claim)).collect::<Vec<_>>());
    cx.json(view)
}

pub(super) async fn delete(cx: Context) -> Result<Response> {
    let state = cx.state.with_volume_records();
    let volume = find(&cx, &state)?;
    let id = volume.id;
    cx.object.get_or_init(|| crate::audit::Object::volume(cx.namespace(), &volume.name));
    if volume.namespace().is_none() {
        cx.caller.require(Capability::Write, &Resource::Node, "")?;
    }
    state.check_volume_deletion(id).map_err(Rejection::from)?;
    let node = state.nodes_offering(id).next();
    let mut index = state.index();
    match node {
        None if cx.flag("force")? => {}
        None => {
            return Err(Error::invalid(
                "no node offers the volume, so its data cannot be deleted: `-force` forgets it",
            ));
        }
        Some(node) if volume.dynamic().is_some() => {
            ask(&cx, node, Call::DeleteVolume { id }).await?;
            index = stored(&cx, |state| state.nodes_offering(id).next().is_none()).await?.index();
        }
        Some(_) if volume.status == VolumeStatus::Stale => return empty_old_copy(&cx, id).await,
        Some(_) => {
            return Err(Error::invalid("a static volume goes when its `host_volume` block does, and keeps its data"));
        }
    }
    if cx.state.has_volume_records() {
        return cx.write(Command::Volume(VolumeCommand::Forget(id)), |_| cx.json(json!({}))).await;
    }
    Ok(with_index(cx.json(json!({}))?, index))
}

/// Empties the folder of a static volume, which is then offered again.
async fn empty_old_copy(cx: &Context, id: VolumeId) -> Result<Response> {
    // A second request must not erase what work has written since the first.
    let _turn = cx.server.reserve_volume(id)?;
    let is_in_step = |state: &State| state.volume(id).is_none_or(|it| it.is_node_in_step());
    let state = stored(cx, is_in_step).await?;
    if state.volume(id).is_none_or(|volume| volume.status != VolumeStatus::Stale) {
        return cx.json(json!({}));
    }
    VolumeFiles::of(&cx.server, &state, id)?.erase().await?;
    let answer = cx.write(Command::Volume(VolumeCommand::Forget(id)), |_| cx.json(json!({}))).await?;
    stored(cx, is_in_step).await.map(|_| answer)
}

/// The first state that passes the test, which waits for a node's new description.
async fn stored(cx: &Context, test: impl Fn(&State) -> bool) -> Result<State> {
    let mut states = cx.server.watch();
    let state = tokio::time::timeout(STORE_TIMEOUT, states.wait_for(|state| test(&state.with_volume_records()))).await;
    state.ok().and_then(|state| Some(state.ok()?.with_volume_records().into_owned())).ok_or_else(|| {
        Error::new(StatusCode::GATEWAY_TIMEOUT, "the node has done it, but has not told the servers yet")
    })
}
