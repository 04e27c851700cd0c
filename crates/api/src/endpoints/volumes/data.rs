//! A volume's files: moving them to another node, and streaming them out and in as a tar archive.

use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use drover_model::acl::Capability;
use drover_model::plan::MoveOrder;
use drover_model::volume::VolumeStatus;
use drover_model::{Format, MoveId, NodeId};
use drover_server::VolumeFiles;
use drover_state::{Command, Rejection, State, Transfer, VolumeCommand};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde_json::json;

use super::{find, find_for_files};
use crate::context::Context;
use crate::error::{Error, Result};
use crate::load::READS;
use crate::views::volume::VolumeMoveView;

/// How long an upload may send nothing, while it keeps the volume's work from starting.
const UPLOAD_SILENCE_MAX: Duration = Duration::from_secs(300);

fn show_move(cx: &Context, state: &State, id: MoveId) -> Result<Response> {
    cx.json(state.volume_move(id).map(|record| VolumeMoveView::new(state, record, cx.server.move_progress(id))))
}

/// The latest move that had the volume as a source.
pub(in crate::endpoints) async fn read_move(cx: Context) -> Result<Response> {
    let volume = find(&cx, &cx.state.with_volume_records())?;
    let latest = cx.state.moves_of(volume.id).max_by_key(|it| it.created.index);
    show_move(&cx, &cx.state, cx.found("a move of volume", latest)?.id)
}

pub(in crate::endpoints) async fn start_move(cx: Context) -> Result<Response> {
    let to: NodeId = cx.fields().await?.read(|fields| fields.name("NodeID", "")?.parse().map_err(Error::invalid))?;
    let volume = find_for_files(&cx, Capability::MountReadwrite)?;
    if !cx.state.has_volume_records() {
        return Err(Rejection::TooNew(Format::Three).into());
    }
    // The same request again, as after a Ctrl-C, joins the move that it started.
    if let VolumeStatus::Moving(id) = volume.status
        && cx.state.volume_move(id).is_some_and(|it| it.to == to)
    {
        return show_move(&cx, &cx.state, id);
    }
    for other in cx.state.volumes_moving_with(volume.id).into_iter().filter_map(|id| cx.state.volume(id)) {
        super::require_files(&cx, other, Capability::MountReadwrite)?;
    }
    let order = MoveOrder { id: MoveId::from_bits(cx.server.random_bits()), volume: volume.id, to };
    cx.state.check_move(order).map_err(Rejection::from)?;
    let check = move || {
        let fit = cx.ask_scheduler(|it| it.check_move(&cx.state, order, cx.server.now()));
        let refuse =
            |unfit| Error::invalid(format_args!("the work that owns the volume could not run on that node: {unfit}"));
        fit.map_err(refuse).map(|()| cx)
    };
    let cx = READS.run(check).await?;
    cx.write(Command::Volume(VolumeCommand::StartMove(order)), |state| show_move(&cx, state, order.id)).await
}

pub(in crate::endpoints) async fn cancel_move(cx: Context) -> Result<Response> {
    let volume = find_for_files(&cx, Capability::MountReadwrite)?;
    let (VolumeStatus::Moving(id) | VolumeStatus::Receiving(id)) = volume.status else {
        return Err(Error::invalid(format_args!("volume {:?} is not being moved", volume.name)));
    };
    cx.write(Command::Volume(VolumeCommand::CancelMove(id)), |state| show_move(&cx, state, id)).await
}

/// A failure breaks the response off, so that no client takes a part for the whole.
pub(in crate::endpoints) async fn export(cx: Context) -> Result<Response> {
    let volume = find_for_files(&cx, Capability::MountReadonly)?;
    // Nothing is placed on an old copy, so it needs no lock.
    let is_stale = volume.status == VolumeStatus::Stale;
    let lock = if is_stale { None } else { Some(cx.server.lock_volume(volume.id, Transfer::Export).await?) };
    let mut archive = Box::pin(VolumeFiles::of(&cx.server, &cx.state, volume.id)?.export().await?.map_err(Error::from));
    // What goes wrong at once can still be told with a status.
    let first = archive.try_next().await?;
    let unlocking = stream::iter(lock).then(async |lock| lock.release().await.map_err(Error::from));
    let ending = unlocking.filter_map(async |released| released.err().map(Err));
    let chunks = Box::pin(stream::iter(first.map(Ok)).chain(archive).chain(ending));
    let until_withdrawn =
        stream::try_unfold((chunks, Box::pin(cx.withdrawn())), async |(mut chunks, mut withdrawn)| {
            tokio::select! {
                biased;
                refusal = &mut withdrawn => Err(refusal),
                chunk = chunks.try_next() => Ok(chunk?.map(|chunk| (chunk, (chunks, withdrawn)))),
            }
        });
    Ok(([(header::CONTENT_TYPE, "application/x-tar")], Body::from_stream(until_withdrawn)).into_response())
}

/// With `dry_run` it only says whether the volume could take an archive, which spares the sending of a large one.
pub(in crate::endpoints) async fn import(cx: Context) -> Result<Response> {
    let volume = find_for_files(&cx, Capability::MountReadwrite)?;
    let dry_run = cx.flag("dry_run")?;
    let files = VolumeFiles::of(&cx.server, &cx.state, volume.id)?;
    let mut upload = Box::pin(chunks_of(cx.upload().await?));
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
        refusal = cx.withdrawn() => Err(refusal),
        imported = importing => imported,
    };
    // The volume is free again by the time of the answer, if its node can be reached.
    if imported.is_ok() || files.discard().await.is_ok() {
        lock.release().await?;
    }
    // A client that is still sending would see only a broken connection, and not the cause.
    if imported.as_ref().is_err_and(|error| error.status != StatusCode::FORBIDDEN) {
        while let Some(Ok(_)) = upload.next().await {}
    }
    imported.and_then(|()| cx.json(json!({})))
}

fn chunks_of(body: Body) -> impl Stream<Item = Result<Bytes>> {
    let chunks = stream::try_unfold(body.into_data_stream(), async |mut body| {
        let stalled = |_| Error::new(StatusCode::REQUEST_TIMEOUT, "the upload has stalled");
        let chunk = tokio::time::timeout(UPLOAD_SILENCE_MAX, body.try_next()).await.map_err(stalled)?;
        Ok(chunk.map_err(Error::invalid)?.map(|chunk| (chunk, body)))
    });
    chunks.fuse()
}
