//! A volume's files: moving them to another node, and streaming them out and in as a tar archive.

use std::time::Duration;

use axum::body::Bytes;
use axum::http::StatusCode;
use drover_model::acl::Capability;
use drover_model::plan::MoveOrder;
use drover_model::volume::VolumeStatus;
use drover_model::{Format, MoveId};
use drover_server::VolumeFiles;
use drover_state::{Command, Rejection, State, Transfer, VolumeCommand};
use drover_views as views;
use drover_wire::decode::DecodeError;
use drover_wire::volume::{MoveRequest, VolumeMove};
use drover_wire::{DryRunQuery, EmptyObject};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};

use super::access::{find, find_for_files, require_files};
use crate::context::Context;
use crate::error::{Error, Result};
use crate::http::READS;
use crate::http::answer::{Archive, Json};
use crate::route::input::{Body, Query, Upload};

/// How long an upload may send nothing, while it keeps the volume's work from starting.
const UPLOAD_SILENCE_MAX: Duration = Duration::from_secs(300);

fn show_move(cx: &Context, state: &State, id: MoveId) -> Result<Json<VolumeMove>> {
    let record = cx.found("a move of volume", state.volume_move(id))?;
    cx.json(views::volume::volume_move(state, record, cx.server.move_progress(id)))
}

/// The latest move that had the volume as a source.
pub(super) async fn read_move(cx: Context) -> Result<Json<VolumeMove>> {
    let volume = find(&cx, &cx.state.with_volume_records())?;
    let latest = cx.state.moves_of(volume.id).max_by_key(|record| record.created.index);
    show_move(&cx, &cx.state, cx.found("a move of volume", latest)?.id)
}

pub(super) async fn start_move(cx: Context, Body(request): Body<MoveRequest>) -> Result<Json<VolumeMove>> {
    let to = request.node_id.ok_or(DecodeError::MissingField("NodeID"))?;
    let volume = find_for_files(&cx, Capability::MountReadwrite)?;
    if !cx.state.has_volume_records() {
        return Err(Rejection::TooNew(Format::Three).into());
    }
    // The same request again, as after a Ctrl-C, joins the move that it started.
    if let VolumeStatus::Moving(id) = volume.status
        && cx.state.volume_move(id).is_some_and(|record| record.to == to)
    {
        return show_move(&cx, &cx.state, id);
    }
    for other in cx.state.volumes_moving_with(volume.id).into_iter().filter_map(|id| cx.state.volume(id)) {
        require_files(&cx, other, Capability::MountReadwrite)?;
        if let Some((dynamic, target)) = other.dynamic().zip(cx.state.node(to)) {
            cx.state.check_volume_pool(&dynamic.namespace, &target.info.pool)?;
        }
    }
    let order = MoveOrder { id: MoveId::from_bits(cx.server.random_bits()), volume: volume.id, to };
    cx.state.check_move(order).map_err(Rejection::from)?;
    let check = move || {
        let fit = cx.ask_scheduler(|scheduler| scheduler.check_move(&cx.state, order, cx.server.now()));
        let refuse =
            |unfit| Error::invalid(format_args!("the work that owns the volume could not run on that node: {unfit}"));
        fit.map_err(refuse).map(|()| cx)
    };
    let cx = READS.run(check).await?;
    cx.write(Command::Volume(VolumeCommand::StartMove(order)), |state| show_move(&cx, state, order.id)).await
}

pub(super) async fn cancel_move(cx: Context) -> Result<Json<VolumeMove>> {
    let volume = find_for_files(&cx, Capability::MountReadwrite)?;
    let (VolumeStatus::Moving(id) | VolumeStatus::Receiving(id)) = volume.status else {
        return Err(Error::invalid(format_args!("volume {:?} is not being moved", volume.name)));
    };
    cx.write(Command::Volume(VolumeCommand::CancelMove(id)), |state| show_move(&cx, state, id)).await
}

/// A failure breaks the response off, so that no client takes a part for the whole.
pub(super) async fn export(cx: Context) -> Result<Archive> {
    let volume = find_for_files(&cx, Capability::MountReadonly)?;
    // Nothing is placed on the stale volume that a move leaves behind, so it needs no lock.
    let is_stale = volume.status == VolumeStatus::Stale;
    let lock = if is_stale { None } else { Some(cx.server.lock_volume(volume.id, Transfer::Export).await?) };
    let mut archive = Box::pin(VolumeFiles::of(&cx.server, &cx.state, volume.id)?.export().await?.map_err(Error::from));
    // Wait for the first chunk, so that an early failure still gets its own status.
    let first = archive.try_next().await?;
    let unlocking = stream::iter(lock).then(async |lock| lock.release().await.map_err(Error::from));
    let unlock_failure = unlocking.filter_map(async |released| released.err().map(Err));
    let chunks = stream::iter(first.map(Ok)).chain(archive).chain(unlock_failure);
    Ok(Archive::new("application/x-tar", axum::body::Body::from_stream(cx.until_revoked(chunks))))
}

/// With `dry_run` it only says whether the volume could take an archive, which spares the sending of a large one.
pub(super) async fn import(
    cx: Context,
    Query(DryRunQuery { dry_run }): Query<DryRunQuery>,
    upload: Upload,
) -> Result<Json<EmptyObject>> {
    let volume = find_for_files(&cx, Capability::MountReadwrite)?;
    let files = VolumeFiles::of(&cx.server, &cx.state, volume.id)?;
    let mut upload = Box::pin(chunks_of(upload.start(&cx).await?));
    let lock = cx.server.lock_volume(volume.id, Transfer::Import).await?;
    let importing = async {
        if !files.discard().await?.is_empty {
            return Err(Error::invalid(format_args!(
                "volume {:?} is not empty, and an import overwrites nothing",
                volume.name
            )));
        } else if dry_run {
            return Ok(());
        }
        let mut import = files.import(false).await?;
        import.send(&mut upload).await?;
        Ok(import.commit().await?)
    };
    let imported = tokio::select! {
        biased;
        refusal = cx.revoked() => Err(refusal),
        imported = importing => imported,
    };
    // The volume is free again by the time of the answer, if its node can be reached.
    if imported.is_ok() || files.discard().await.is_ok() {
        lock.release().await?;
    }
    // Read the rest: a client that is still sending would see only a broken connection, and not the cause.
    if imported.as_ref().is_err_and(|error| error.status != StatusCode::FORBIDDEN) {
        while let Some(Ok(_)) = upload.next().await {}
    }
    imported.and_then(|()| cx.json(EmptyObject {}))
}

fn chunks_of(body: axum::body::Body) -> impl Stream<Item = Result<Bytes>> {
    let chunks = stream::try_unfold(body.into_data_stream(), async |mut body| {
        let stalled = |_| Error::new(StatusCode::REQUEST_TIMEOUT, "the upload has stalled");
        let chunk = tokio::time::timeout(UPLOAD_SILENCE_MAX, body.try_next()).await.map_err(stalled)?;
        Ok(chunk.map_err(Error::invalid)?.map(|chunk| (chunk, body)))
    });
    chunks.fuse()
}
