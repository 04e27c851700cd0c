//! Saving the cluster's state, and restoring it.

use std::time::Duration;

use axum::body::Bytes;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use drover_protocol::secret::digest;
use drover_server::ServerError;
use drover_views as views;
use drover_views::alloc::Parts;
use drover_wire::DryRunQuery;
use drover_wire::operator::{SNAPSHOT_KEY_HEADER, SnapshotRestore};

use crate::context::Context;
use crate::error::{Error, Result};
use crate::http::answer::{Archive, Json};
use crate::http::{AnswerBuffer, read_body};
use crate::route::input::{Query, Upload};

const SNAPSHOT_BYTES_MAX: usize = 1 << 30;
const UPLOAD_TIMEOUT: Duration = Duration::from_mins(10);

pub(super) fn save(cx: &Context) -> Result<Archive> {
    let backup = drover_server::Backup { taken: cx.server.now(), state: cx.state.clone() };
    let key = backup.key().ok_or(ServerError::NoLeader)?;
    let bytes = cx.server.save_snapshot(&backup)?;
    let checksum = format!("sha-256={}", BASE64_STANDARD.encode(digest(&bytes).0));
    let body = Bytes::from(AnswerBuffer::from_bytes(bytes.into()).map_err(Error::overloaded)?);
    Ok(Archive::new("application/octet-stream", body)
        .with_header("digest", checksum.try_into().map_err(Error::internal)?)
        .with_header(SNAPSHOT_KEY_HEADER, key.short().try_into().map_err(Error::internal)?))
}

/// Answers with the running work that the restore stops. With `dry_run` that is all it does.
pub(super) async fn restore(
    cx: Context,
    Query(DryRunQuery { dry_run }): Query<DryRunQuery>,
    upload: Upload,
) -> Result<Json<SnapshotRestore>> {
    let bytes = read_body(&mut upload.start(&cx).await?, SNAPSHOT_BYTES_MAX, UPLOAD_TIMEOUT).await?;
    let open = move |cx: &Context| {
        let (backup, snapshot) = cx.server.open_snapshot(bytes)?;
        let present = cx.server.watch().borrow().clone();
        let stops = backup.would_stop(&present).map(|alloc| views::alloc::stub(&present, alloc, Parts::NONE)).collect();
        Ok((cx.json(SnapshotRestore { restored: !dry_run, stops })?, snapshot))
    };
    let (cx, (answer, snapshot)) = cx.on_worker(open).await?;
    let server = cx.server.clone();
    // Let go of the old state before the restore builds a new one beside it.
    drop(cx);
    if !dry_run {
        server.restore_snapshot(snapshot).await?;
    }
    Ok(answer)
}
