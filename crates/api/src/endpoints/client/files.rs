//! An allocation's files and logs, fetched from its node.

use std::time::Duration;

use drover_protocol::call::{self, Call, CallSender, Output, Reply, Start};
use drover_wire::fleet::JournalQuery;
use drover_wire::fs::{FileInfo, LogStream, LogsQuery, Origin, PathQuery, ReadQuery, StreamFrame, StreamQuery};
use drover_wire::{Base64, Time};
use futures_util::{Stream, TryStreamExt, stream};
use tokio::time::timeout;

use crate::context::Context;
use crate::endpoints::node_calls::{call_about_alloc, open_stream, unexpected_reply};
use crate::error::{Error, Result};
use crate::http::HEARTBEAT;
use crate::http::answer::{Frames, FramesOrText, Json, Text};
use crate::route::input::Query;

const JOURNAL_LINES_DEFAULT: u64 = 10;

pub(super) async fn list(cx: Context, Query(query): Query<PathQuery>) -> Result<Json<Vec<FileInfo>>> {
    match call_about_alloc(&cx, Call::List { alloc: cx.id()?, path: or_root(query.path) }).await? {
        Reply::Files(files) => cx.json(files.into_iter().map(file_info).collect()),
        _ => Err(unexpected_reply()),
    }
}

pub(super) async fn stat(cx: Context, Query(query): Query<PathQuery>) -> Result<Json<FileInfo>> {
    match call_about_alloc(&cx, Call::Stat { alloc: cx.id()?, path: or_root(query.path) }).await? {
        Reply::File(file) => cx.json(file_info(file)),
        _ => Err(unexpected_reply()),
    }
}

pub(super) async fn read(cx: Context, Query(query): Query<ReadQuery>) -> Result<Text> {
    let limit = query.limit.and_then(|limit| u64::try_from(limit).ok()).filter(|&limit| limit > 0);
    let start = start(query.origin, query.offset);
    as_text(&cx, Call::Read { alloc: cx.id()?, path: or_root(query.path), start, limit, follow: false }).await
}

pub(super) async fn stream(cx: Context, Query(query): Query<StreamQuery>) -> Result<Frames<StreamFrame>> {
    let start = start(query.origin, query.offset);
    let follow = query.follow.unwrap_or(true);
    as_frames(&cx, Call::Read { alloc: cx.id()?, path: or_root(query.path), start, limit: None, follow }).await
}

pub(super) async fn logs(cx: Context, Query(query): Query<LogsQuery>) -> Result<FramesOrText<StreamFrame>> {
    let stream = match query.stream {
        Some(LogStream::Stdout) => Output::Stdout,
        Some(LogStream::Stderr) => Output::Stderr,
        None => return Err(Error::invalid("the parameter `type` must be stdout or stderr")),
    };
    let start = start(query.origin, query.offset);
    let call = Call::Logs { alloc: cx.id()?, task: query.task, stream, start, follow: query.follow };
    Ok(if query.plain { as_text(&cx, call).await?.instead_of() } else { as_frames(&cx, call).await?.or_text() })
}

/// The journal of a unit that runs under systemd.
pub(crate) async fn journal(cx: Context, Query(query): Query<JournalQuery>) -> Result<Text> {
    let lines = query.lines.unwrap_or(JOURNAL_LINES_DEFAULT);
    let format = query.output.unwrap_or_else(|| "short".into());
    as_text(&cx, Call::Journal { alloc: cx.id()?, lines, format, follow: query.follow }).await
}

fn or_root(path: Option<String>) -> String {
    path.unwrap_or_else(|| "/".into())
}

fn start(origin: Origin, offset: u64) -> Start {
    match origin {
        Origin::Start => Start::FromStart(offset),
        Origin::End => Start::FromEnd(offset),
    }
}

async fn as_text(cx: &Context, call: Call) -> Result<Text> {
    let link = open_stream(cx, cx.alloc()?.node, call).await?;
    let chunks = frames(link, Duration::MAX).map_ok(|frame| frame.data.unwrap_or_default().0);
    Ok(Text::stream(cx.until_revoked(chunks)))
}

async fn as_frames(cx: &Context, call: Call) -> Result<Frames<StreamFrame>> {
    let link = open_stream(cx, cx.alloc()?.node, call).await?;
    Ok(Frames::stream(cx.until_revoked(frames(link, HEARTBEAT))))
}

/// What the node sends, as fast as the client takes it, and an empty frame after each silence of `heartbeat`.
fn frames(link: CallSender, heartbeat: Duration) -> impl Stream<Item = Result<StreamFrame>> {
    stream::try_unfold(link, move |mut link| async move {
        let frame = match timeout(heartbeat, link.recv()).await.ok().transpose()? {
            None => StreamFrame::default(),
            Some(Reply::Data { file, offset, bytes }) => {
                StreamFrame { file: Some(file), offset: Some(offset), data: Some(Base64(bytes)), file_event: None }
            }
            Some(Reply::Done) => return Ok(None),
            Some(Reply::Failed(error)) => return Err(error.into()),
            Some(_) => return Err(unexpected_reply()),
        };
        Ok(Some((frame, link)))
    })
}

fn file_info(file: call::FileInfo) -> FileInfo {
    let file_mode = format_mode(file.mode);
    FileInfo {
        name: file.name,
        is_dir: file_mode.starts_with('d'),
        size: file.size,
        file_mode,
        mod_time: Time(file.modified),
    }
}

/// `st_mode` as Go writes it.
fn format_mode(mode: u32) -> String {
    let kind = match mode & 0o170_000 {
        0o010_000 => "p",
        0o020_000 => "Dc",
        0o040_000 => "d",
        0o060_000 => "D",
        0o120_000 => "L",
        0o140_000 => "S",
        _ => "-",
    };
    let permissions =
        "rwxrwxrwx".chars().zip((0..9).rev()).map(|(letter, bit)| if mode >> bit & 1 == 1 { letter } else { '-' });
    kind.chars().chain(permissions).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mode_shows_the_kind_of_file_and_its_permissions() {
        assert_eq!([0o100_640, 0o040_755, 0o120_777].map(format_mode), ["-rw-r-----", "drwxr-xr-x", "Lrwxrwxrwx"]);
    }
}
