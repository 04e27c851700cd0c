//! One attempt at an artifact, from download to delivery.

use std::fs::{DirEntry, File};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use drover_model::artifact::{Checksum, Getter, Sum};
use drover_model::job::{Glob, Nanos};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::http::Downloader;
use crate::tree::{self, Budget, Dir};
use crate::{ArtifactError, Request, Staging, checksum, git, http, s3, unpack};

/// Makes one attempt. Dropping the future stops it.
pub async fn fetch(request: &Arc<Request>, staging: &Arc<Staging>) -> Result<(), ArtifactError> {
    let (limit, setting) = match request.source.getter {
        Getter::Http => (request.limits.http_time, "http_read_timeout"),
        Getter::S3 => (request.limits.s3_time, "s3_timeout"),
        Getter::Git => (request.limits.git_time, "git_timeout"),
    };
    match timeout(limit, download_and_deliver(request, staging)).await {
        Ok(Err(ArtifactError::Files(error)))
            if error.kind() == io::ErrorKind::StorageFull && staging.is_for_secrets() =>
        {
            Err(ArtifactError::TooBigForSecrets)
        }
        Ok(outcome) => outcome,
        Err(_) => Err(ArtifactError::TimedOut { limit: Nanos(limit), setting }),
    }
}

async fn download_and_deliver(request: &Arc<Request>, staging: &Arc<Staging>) -> Result<(), ArtifactError> {
    staging.create()?;
    let downloader = Downloader::new(request, staging);
    let sum = match &request.source.checksum {
        Some(Checksum::ListedAt(list)) => Some(checksum::fetch_listed(&downloader, list).await?),
        Some(Checksum::Sum(sum)) => Some(sum.clone()),
        None => None,
    };
    match request.source.getter {
        Getter::Http => http::fetch(&downloader).await?,
        Getter::S3 => s3::fetch(&downloader).await?,
        Getter::Git => git::fetch(&downloader).await?,
    }
    // Unpacking has a thread of its own, which must stop when this future is dropped.
    let cancel = CancellationToken::new();
    let _cancel_on_drop = cancel.clone().drop_guard();
    let request = request.clone();
    let staging = staging.clone();
    tokio::task::spawn_blocking(move || deliver(&request, &staging, sum.as_ref(), &cancel))
        .await
        .map_err(io::Error::other)?
}

/// A getter leaves either one download or a tree.
fn deliver(
    request: &Request,
    staging: &Staging,
    sum: Option<&Sum>,
    cancel: &CancellationToken,
) -> Result<(), ArtifactError> {
    let Request { source, destination, limits, .. } = request;
    let budget = || Budget::new(limits, cancel.clone());
    if staging.download().exists() {
        if let Some(sum) = sum {
            checksum::verify(File::open(staging.download())?, sum)?;
        }
        let name = destination.file_name.as_ref().unwrap_or(&source.name);
        unpack::unpack(&staging.download(), source.archive, name, &Dir::open(&staging.tree())?, &mut budget())?;
        if tree::entries(&staging.tree())?.is_empty() {
            return Err(ArtifactError::EmptyArchive);
        }
    } else if sum.is_some() {
        return Err(ArtifactError::ChecksumOfDir);
    }
    let top = find_subdir(staging.tree(), &source.subdir)?;
    tree::validate(&top, 0, &mut budget())?;
    let target = Dir::from((destination.open_dir)()?);
    let Some(name) = &destination.file_name else { return Ok(target.move_all_in(&top, destination.owner)?) };
    match &tree::entries(&top)?[..] {
        [only] if only.file_type()?.is_file() => Ok(target.move_in(&only.path(), name.as_ref(), destination.owner)?),
        _ => Err(ArtifactError::NotOneFile),
    }
}

/// A component of `subdir` may be a glob, for a directory whose name changes with each release. No link is followed.
fn find_subdir(mut top: PathBuf, subdir: &str) -> Result<PathBuf, ArtifactError> {
    for component in subdir.split('/').filter(|component| !matches!(*component, "" | ".")) {
        let pattern = Glob::new(component);
        let matches = |entry: &DirEntry| {
            entry.file_type().is_ok_and(|kind| kind.is_dir()) && pattern.matches(&entry.file_name().to_string_lossy())
        };
        let found: Vec<_> = tree::entries(&top)?.into_iter().filter(matches).collect();
        let [only] = &found[..] else { return Err(ArtifactError::NoSubdir) };
        top = only.path();
    }
    Ok(top)
}
