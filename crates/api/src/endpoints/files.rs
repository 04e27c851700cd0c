//! An allocation's files and logs, fetched from its node.

use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use drover_protocol::call::{Call, CallSender, FileInfo, Output, Reply, Start};
use serde::Serialize;
use serde_json::json;
use tokio::time::timeout;

use super::calls::{HEARTBEAT, ask, ask_alloc, unexpected};
use crate::context::Context;
use crate::error::{Error, Result};
use crate::views::{Each, Time};

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct FileView<'a> {
    name: &'a str,
    is_dir: bool,
    size: u64,
    file_mode: String,
    mod_time: Time,
}

impl<'a> FileView<'a> {
    fn new(file: &'a FileInfo) -> Self {
        let file_mode = spell_mode(file.mode);
        Self {
            name: &file.name,
            is_dir: file_mode.starts_with('d'),
            size: file.size,
            file_mode,
            mod_time: Time(file.modified),
        }
    }
}

/// `st_mode` as Go writes it.
fn spell_mode(mode: u32) -> String {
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

fn path(cx: &Context) -> String {
    cx.text("path").unwrap_or("/").to_owned()
}

fn start(cx: &Context) -> Result<Start> {
    let offset = cx.parsed("offset")?.unwrap_or(0);
    match cx.text("origin") {
        None | Some("start") => Ok(Start::FromStart(offset)),
        Some("end") => Ok(Start::FromEnd(offset)),
        Some(other) => Err(Error::invalid(format_args!("`origin={other}`: expected start or end"))),
    }
}

pub(super) async fn list(cx: Context) -> Result<Response> {
    match ask_alloc(&cx, Call::List { alloc: cx.id()?, path: path(&cx) }).await? {
        Reply::Files(files) => cx.json(Each(files.iter().map(FileView::new))),
        _ => Err(unexpected()),
    }
}

pub(super) async fn stat(cx: Context) -> Result<Response> {
    match ask_alloc(&cx, Call::Stat { alloc: cx.id()?, path: path(&cx) }).await? {
        Reply::File(file) => cx.json(FileView::new(&file)),
        _ => Err(unexpected()),
    }
}

pub(super) async fn read(cx: Context) -> Result<Response> {
    let limit = cx.parsed::<i64>("limit")?.and_then(|limit| u64::try_from(limit).ok()).filter(|&limit| limit > 0);
    let call = Call::Read { alloc: cx.id()?, path: path(&cx), start: start(&cx)?, limit, follow: false };
    pour(&cx, call, Framing::Plain).await
}

pub(super) async fn stream(cx: Context) -> Result<Response> {
    let follow = cx.flag_or("follow", true)?;
    pour(&cx, Call::Read { alloc: cx.id()?, path: path(&cx), start: start(&cx)?, limit: None, follow }, Framing::Json)
        .await
}

pub(super) async fn logs(cx: Context) -> Result<Response> {
    let stream = match cx.text("type") {
        Some("stdout") => Output::Stdout,
        Some("stderr") => Output::Stderr,
        _ => return Err(Error::invalid("the parameter `type` must be stdout or stderr")),
    };
    let (task, follow) = (cx.required("task")?, cx.flag("follow")?);
    let framing = if cx.flag("plain")? { Framing::Plain } else { Framing::Json };
    pour(&cx, Call::Logs { alloc: cx.id()?, task, stream, start: start(&cx)?, follow }, framing).await
}

pub(super) async fn journal(cx: Context) -> Result<Response> {
    let (lines, format) = (cx.parsed("lines")?.unwrap_or(10), cx.text("output").unwrap_or("short").to_owned());
    pour(&cx, Call::Journal { alloc: cx.id()?, lines, format, follow: cx.flag("follow")? }, Framing::Plain).await
}

#[derive(Clone, Copy, PartialEq)]
enum Framing {
    Plain,
    Json,
}

/// Answers with what the node sends, as fast as the client takes it.
async fn pour(cx: &Context, call: Call, framing: Framing) -> Result<Response> {
    let (Reply::Opened, link) = ask(cx, cx.alloc()?.node, call).await? else { return Err(unexpected()) };
    let chunks = futures_util::stream::try_unfold(
        (link, Box::pin(cx.withdrawn())),
        move |(mut link, mut withdrawn)| async move {
            tokio::select! {
                biased;
                refusal = &mut withdrawn => Err(refusal),
                chunk = next_chunk(&mut link, framing) => Ok(chunk?.map(|chunk| (chunk, (link, withdrawn)))),
            }
        },
    );
    // Whatever a task has written, a browser must not run it.
    let content_type = if framing == Framing::Json { "application/json" } else { "text/plain; charset=utf-8" };
    Ok(([(header::CONTENT_TYPE, content_type)], Body::from_stream(chunks)).into_response())
}

/// A failure breaks the response off, so that no client takes a part for the whole.
async fn next_chunk(link: &mut CallSender, framing: Framing) -> Result<Option<Bytes>> {
    let quiet = if framing == Framing::Json { HEARTBEAT } else { Duration::MAX };
    let Ok(reply) = timeout(quiet, link.recv()).await else { return Ok(Some("{}\n".into())) };
    match reply? {
        Reply::Data { bytes, .. } if framing == Framing::Plain => Ok(Some(bytes)),
        Reply::Data { file, offset, bytes } => {
            let frame = json!({ "File": file, "Offset": offset, "Data": BASE64_STANDARD.encode(bytes) });
            Ok(Some(format!("{frame}\n").into()))
        }
        Reply::Done => Ok(None),
        Reply::Failed(error) => Err(error.into()),
        _ => Err(unexpected()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mode_shows_the_kind_of_file_and_its_permissions() {
        assert_eq!([0o100_640, 0o040_755, 0o120_777].map(spell_mode), ["-rw-r-----", "drwxr-xr-x", "Lrwxrwxrwx"]);
    }
}
