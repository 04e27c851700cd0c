//! Deleting a host volume, with its data.

use drover_model::VolumeId;
use drover_model::acl::{Capability, Resource};
use drover_model::volume::VolumeStatus;
use drover_protocol::call::Call;
use drover_server::VolumeFiles;
use drover_state::{Command, Rejection, State, VolumeCommand};
use drover_wire::EmptyObject;
use drover_wire::volume::DeleteVolumeQuery;

use super::access::{audit_as_volume, find};
use super::wait_until_stored;
use crate::context::Context;
use crate::endpoints::node_calls::call;
use crate::error::{Error, Result};
use crate::http::answer::Json;
use crate::route::input::Query;

pub(super) async fn delete(cx: Context, Query(query): Query<DeleteVolumeQuery>) -> Result<Json<EmptyObject>> {
    let state = cx.state.with_volume_records();
    let volume = find(&cx, &state)?;
    let id = volume.id;
    audit_as_volume(&cx, cx.namespace(), &volume.name);
    if volume.namespace().is_none() {
        cx.caller.require(Capability::Write, &Resource::Node, "")?;
    }
    state.check_volume_deletion(id).map_err(Rejection::from)?;
    let node = state.nodes_offering(id).next();
    let mut index = state.index();
    match node {
        None if query.force => {}
        None => {
            return Err(Error::invalid(
                "no node offers the volume, so its data cannot be deleted: `-force` forgets it",
            ));
        }
        Some(node) if volume.dynamic().is_some() => {
            call(&cx, node, Call::DeleteVolume { id }).await?;
            index = wait_until_stored(&cx, |state| state.nodes_offering(id).next().is_none()).await?.index();
        }
        Some(_) if volume.status == VolumeStatus::Stale => return empty_stale_volume(&cx, id).await,
        Some(_) => {
            return Err(Error::invalid("a static volume goes when its `host_volume` block does, and keeps its data"));
        }
    }
    if cx.state.has_volume_records() {
        return cx.write(Command::Volume(VolumeCommand::Forget(id)), |_| cx.json(EmptyObject {})).await;
    }
    Ok(cx.json(EmptyObject {})?.with_index(index))
}

/// Empties the directory that a static volume left behind when it moved. Its node then offers it again.
async fn empty_stale_volume(cx: &Context, id: VolumeId) -> Result<Json<EmptyObject>> {
    // A second request must not erase what work has written since the first.
    let _reservation = cx.server.reserve_volume(id)?;
    let is_in_step = |state: &State| state.volume(id).is_none_or(|volume| volume.is_node_in_sync());
    let state = wait_until_stored(cx, is_in_step).await?;
    if state.volume(id).is_none_or(|volume| volume.status != VolumeStatus::Stale) {
        return cx.json(EmptyObject {});
    }
    VolumeFiles::of(&cx.server, &state, id)?.erase().await?;
    let answer = cx.write(Command::Volume(VolumeCommand::Forget(id)), |_| cx.json(EmptyObject {})).await?;
    wait_until_stored(cx, is_in_step).await.map(|_| answer)
}
