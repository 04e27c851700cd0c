//! Has Docker fetch one image, and follows how that goes.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::TryStreamExt;
use http_body_util::{BodyExt, StreamBody};
use hyper::StatusCode;
use hyper::body::Frame;
use rustix::fs::OFlags;
use serde::Deserialize;
use tokio::sync::watch;
use tokio_util::io::ReaderStream;

use super::Failure;
use super::credentials::Credentials;
use super::engine::{self, Engine, Error};
use super::pins::open_without_links;
use super::reference::Reference;
use crate::blocking::blocking;

const LINE_BYTES_MAX: usize = 1 << 20;
/// Docker gives most of a registry's refusals the status of an internal error, or none, so only their words tell
/// them from a fault that will pass.
const REFUSALS: [&str; 6] =
    ["unauthorized", "no basic auth credentials", "denied", "manifest unknown", "no matching manifest", "not found:"];

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Source {
    Registry(Option<Credentials>),
    /// A file from `docker save`.
    Archive(PathBuf),
    /// A tar archive of the image's files.
    Files(Bytes),
}

/// How far the download of an image's layers has got.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Progress(HashMap<String, Layer>);

#[derive(Debug, Default, Clone, Copy, PartialEq, Deserialize)]
#[serde(default)]
struct Layer {
    current: u64,
    total: u64,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Line {
    id: String,
    status: String,
    progress_detail: Option<Layer>,
    error: Option<String>,
}

impl Progress {
    fn hear(&mut self, line: Line) {
        match (&*line.status, line.progress_detail) {
            ("Downloading", Some(layer)) => drop(self.0.insert(line.id, layer)),
            ("Download complete", _) => drop(self.0.entry(line.id).and_modify(|layer| layer.current = layer.total)),
            _ => {}
        }
    }
}

impl std::fmt::Display for Progress {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mib = |part: fn(&Layer) -> u64| self.0.values().map(|layer| part(layer) as f64).sum::<f64>() / 1048576.0;
        match self.0.len() {
            0 => f.write_str("no layer has begun to arrive"),
            _ => write!(f, "{:.1} of {:.1} MiB so far", mib(|layer| layer.current), mib(|layer| layer.total)),
        }
    }
}

/// Dropping the future ends the pull.
pub(super) async fn fetch(
    engine: &Engine,
    name: &Reference,
    source: Source,
    silence_max: Duration,
    progress: &watch::Sender<Progress>,
) -> Result<(), Failure> {
    let silent = |_| Failure::Passing(format!("nothing arrived for {} seconds", silence_max.as_secs()));
    let create = engine.post("/images/create");
    let answer = match source {
        Source::Registry(credentials) => {
            let header = credentials.unwrap_or_default().header();
            let request = create.with("fromImage", name).header("X-Registry-Auth", &header);
            tokio::time::timeout(silence_max, request.open()).await.map_err(silent)?
        }
        Source::Files(tar) => create.with("fromSrc", "-").with("repo", name).archive(engine::body(tar)).open().await,
        Source::Archive(path) => {
            let file = blocking(move || open_archive(&path)).await;
            let file = tokio::fs::File::from(file.map_err(|error| Failure::Lasting(format!("`load`: {error}")))?);
            let body = StreamBody::new(ReaderStream::with_capacity(file, 256 << 10).map_ok(Frame::data));
            engine.post("/images/load").archive(body.boxed_unsync()).open().await
        }
    };
    let (mut answer, mut unread) = (answer.map_err(judge)?, BytesMut::new());
    while let Some(chunk) = tokio::time::timeout(silence_max, engine::chunk(&mut answer)).await.map_err(silent)?? {
        unread.extend_from_slice(&chunk);
        while let Some(end) = unread.iter().position(|&byte| byte == b'\n') {
            let mut line: Line = serde_json::from_slice(&unread.split_to(end + 1)).unwrap_or_default();
            if let Some(message) = line.error.take() {
                return Err(judge(Error::Refused { status: StatusCode::INTERNAL_SERVER_ERROR, message }));
            }
            progress.send_modify(|progress| progress.hear(line));
        }
        if unread.len() > LINE_BYTES_MAX {
            return Err(Failure::Passing("Docker's account of it cannot be read".into()));
        }
    }
    Ok(())
}

fn open_archive(path: &Path) -> io::Result<File> {
    let file = File::from(open_without_links(path, OFlags::NONBLOCK)?);
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a file")) }
}

fn judge(error: Error) -> Failure {
    let lasts = matches!(&error, Error::Refused { status, message }
        if (status.is_client_error() && *status != StatusCode::TOO_MANY_REQUESTS)
            || REFUSALS.iter().any(|words| message.contains(words)));
    if lasts { Failure::Lasting(error.to_string()) } else { error.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_adds_up_the_layers_and_does_not_fall_back_when_they_are_unpacked() {
        let mut progress = Progress::default();
        for line in [
            r#"{"status":"Downloading","id":"a","progressDetail":{"current":1,"total":2097152}}"#,
            r#"{"status":"Downloading","id":"b","progressDetail":{"current":524288,"total":1048576}}"#,
            r#"{"status":"Download complete","id":"a","progressDetail":{}}"#,
            r#"{"status":"Extracting","id":"a","progressDetail":{"current":5,"total":2097152}}"#,
        ] {
            progress.hear(serde_json::from_str(line).unwrap());
        }
        assert_eq!(progress.to_string(), "2.5 of 3.0 MiB so far");
    }
}
