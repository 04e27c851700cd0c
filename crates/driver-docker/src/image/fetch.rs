//! Has Docker fetch one image, and follows its progress.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fmt, io};

use bollard::models::CreateImageInfo;
use bytes::Bytes;
use drover_fs::blocking;
use futures_util::TryStreamExt;
use rustix::fs::OFlags;
use tokio::sync::watch;
use tokio_util::io::ReaderStream;

use super::credentials::Credentials;
use super::name::ImageName;
use crate::client::{self, Client, Streamed, status};
use crate::pins::open_without_links;

const UPLOAD_CHUNK_BYTES: usize = 256 << 10;
/// A tar archive of no files is two blocks of zeros.
const EMPTY_TAR: &[u8] = &[0; 1024];
/// Docker gives most of a registry's refusals the status of an internal error, or none, so only their words tell
/// them from a fault that will pass.
const REGISTRY_REFUSALS: [&str; 6] =
    ["unauthorized", "no basic auth credentials", "denied", "manifest unknown", "no matching manifest", "not found:"];

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum ImageSource {
    Registry(Option<Credentials>),
    /// A file from `docker save`.
    Archive(PathBuf),
    /// An image with no files.
    Empty,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum FetchError {
    /// A request about the images on the node has failed.
    #[error(transparent)]
    Inspect(#[from] client::Error),
    /// The pull or the load itself has failed.
    #[error(transparent)]
    Transfer(client::Error),
    #[error("nothing arrived for {} seconds", .0.as_secs())]
    Stalled(Duration),
    #[error("`load`: {0}")]
    OpenArchive(io::Error),
    #[error("what was fetched holds no image of that name")]
    WrongName,
}

impl FetchError {
    /// Whether fetching again would fail too.
    pub(crate) fn is_permanent(&self) -> bool {
        match self {
            Self::Inspect(error) => error.is_bad_request(),
            Self::Transfer(client::Error::Refused { status, message }) => {
                let is_bad_request = (400..500).contains(status) && *status != status::TOO_MANY_REQUESTS;
                is_bad_request || REGISTRY_REFUSALS.iter().any(|words| message.contains(words))
            }
            Self::Transfer(client::Error::Unreachable(_)) | Self::Stalled(_) => false,
            Self::OpenArchive(_) | Self::WrongName => true,
        }
    }
}

/// How far the download of an image's layers has got, by the id of each layer.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Progress(HashMap<String, LayerProgress>);

#[derive(Debug, PartialEq)]
struct LayerProgress {
    received_bytes: i64,
    total_bytes: i64,
}

impl Progress {
    fn update(&mut self, info: CreateImageInfo) {
        let id = info.id.unwrap_or_default();
        match (info.status.as_deref(), info.progress_detail) {
            (Some("Downloading"), Some(detail)) => {
                let received_bytes = detail.current.unwrap_or(0);
                self.0.insert(id, LayerProgress { received_bytes, total_bytes: detail.total.unwrap_or(0) });
            }
            (Some("Download complete"), _) => {
                self.0.entry(id).and_modify(|layer| layer.received_bytes = layer.total_bytes);
            }
            _ => {}
        }
    }

    fn mib(&self, bytes: fn(&LayerProgress) -> i64) -> f64 {
        self.0.values().map(|layer| bytes(layer) as f64).sum::<f64>() / f64::from(1 << 20)
    }
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return f.write_str("no layer has begun to arrive");
        }
        write!(
            f,
            "{:.1} of {:.1} MiB so far",
            self.mib(|layer| layer.received_bytes),
            self.mib(|layer| layer.total_bytes)
        )
    }
}

/// Fails if Docker says nothing for `silence_max`. Dropping the future ends the fetch.
pub(super) async fn fetch(
    client: &Client,
    name: &ImageName,
    source: ImageSource,
    silence_max: Duration,
    progress: &watch::Sender<Progress>,
) -> Result<(), FetchError> {
    let update = |info| progress.send_modify(|progress| progress.update(info));
    match source {
        ImageSource::Registry(credentials) => {
            follow(client.pull_image(name.as_str(), credentials.map(Into::into)), silence_max, update).await
        }
        ImageSource::Empty => {
            follow(client.import_image(name.as_str(), Bytes::from(EMPTY_TAR)), silence_max, update).await
        }
        ImageSource::Archive(path) => {
            let file = blocking(move || open_archive(&path)).await.map_err(FetchError::OpenArchive)?;
            let mut messages =
                client.load_image(ReaderStream::with_capacity(tokio::fs::File::from(file), UPLOAD_CHUNK_BYTES));
            // Docker is silent until it has the whole archive, however long that takes.
            match messages.try_next().await.map_err(FetchError::Transfer)? {
                Some(()) => follow(messages, silence_max, drop).await,
                None => Ok(()),
            }
        }
    }
}

/// Passes each of Docker's messages about a fetch to `handle`, until the fetch has ended.
async fn follow<T>(mut messages: Streamed<'_, T>, silence_max: Duration, handle: impl Fn(T)) -> Result<(), FetchError> {
    loop {
        let next = tokio::time::timeout(silence_max, messages.try_next()).await;
        match next.map_err(|_| FetchError::Stalled(silence_max))?.map_err(FetchError::Transfer)? {
            Some(message) => handle(message),
            None => return Ok(()),
        }
    }
}

/// A task may have put a FIFO there, which must not hold the thread.
fn open_archive(path: &Path) -> io::Result<File> {
    let file = File::from(open_without_links(path, OFlags::NONBLOCK)?);
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a file")) }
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
            progress.update(serde_json::from_str(line).unwrap());
        }
        assert_eq!(progress.to_string(), "2.5 of 3.0 MiB so far");
    }
}
