//! Hands `alloc/data` and each task's `local` from an allocation to the one that replaces it.
//!
//! The data is gathered in a draft, which becomes the new allocation's inheritance only when it is whole.

use std::fs;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use drover_model::AllocId;
use drover_protocol::Sender;
use drover_protocol::call::{CallError, Output, Reply};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::time::timeout;

use crate::blocking::blocking;
use crate::folders::Folders;
use crate::site::Site;
use crate::work::Work;

const CHUNK_BYTES: usize = 256 << 10;
const SILENCE_MAX: Duration = Duration::from_secs(60);
/// Enough for an election, or for the other agent to restart.
const TRIES_MAX: u32 = 5;
const RETRY: Duration = Duration::from_secs(2);

enum Failure {
    /// The data cannot be had, now or later.
    Gone(String),
    Passing(String),
}

impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Passing(error.to_string())
    }
}

/// Returns why the allocation must go without, if it must.
pub(super) async fn take_over(site: &Arc<Site>, work: &Arc<Work>) -> Result<Option<String>, String> {
    let folders = site.folders(work.id());
    if folders.shared().exists() || folders.inheritance().exists() {
        return Ok(None);
    }
    let (draft, mut reason) = (folders.inheritance().with_extension("draft"), None);
    for &(forebear, node) in &work.placement.forebears {
        let taken = if node == site.uplink.node_id() {
            let (from, to, work) = (site.folders(forebear), draft.clone(), work.clone());
            blocking(move || move_here(&from, &work, &to)).await
        } else if work.group().ephemeral_disk.migrate {
            fetch_patiently(site, work.id(), forebear, &draft).await
        } else {
            Err(Failure::Gone("it was on another node, and the disk is not to `migrate`".into()))
        };
        match taken {
            Ok(()) => {
                return fs::rename(draft, folders.inheritance()).map(|()| None).map_err(|error| error.to_string());
            }
            Err(Failure::Gone(why)) => {
                reason = Some(format!("the data of allocation {} is left behind: {why}", forebear.short()))
            }
            Err(Failure::Passing(why)) => return Err(why),
        }
    }
    Ok(reason)
}

fn parts(folders: &Folders, work: &Work) -> Vec<(String, PathBuf)> {
    folders.bequest(work.group().tasks.iter().map(|task| task.name.as_str()))
}

/// A draft that holds anything is what an earlier agent had moved when it died.
fn move_here(from: &Folders, work: &Work, draft: &Path) -> Result<(), Failure> {
    for (name, folder) in parts(from, work) {
        fs::create_dir_all(draft)?;
        fs::rename(folder, draft.join(name))?;
    }
    if draft.exists() { Ok(()) } else { Err(Failure::Gone("its folders have been removed".into())) }
}

async fn fetch_patiently(site: &Site, heir: AllocId, forebear: AllocId, draft: &Path) -> Result<(), Failure> {
    let mut tries = 0;
    loop {
        let outcome = fetch(site, heir, forebear, draft).await;
        tries += 1;
        if outcome.is_err() {
            tokio::fs::remove_dir_all(draft).await.ok();
        }
        match outcome {
            Err(Failure::Passing(_)) if tries < TRIES_MAX => tokio::time::sleep(RETRY).await,
            outcome => return outcome,
        }
    }
}

async fn fetch(site: &Site, heir: AllocId, forebear: AllocId, draft: &Path) -> Result<(), Failure> {
    let mut link = site.uplink.inherit(heir, forebear).await?;
    let (reader, writer) = io::pipe()?;
    let (mut writer, draft) = (pipe::Sender::from_owned_fd(writer.into())?, draft.to_owned());
    let unpacking = tokio::task::spawn_blocking(move || unpack(reader, &draft));
    let received = async move {
        loop {
            match timeout(SILENCE_MAX, link.recv()).await?? {
                Reply::Output(_, bytes) if writer.write_all(&bytes).await.is_ok() => {}
                // The unpacking has ended, and tells why.
                Reply::Output(..) | Reply::Done => return Ok(()),
                Reply::Failed(CallError::NotFound(why)) => return Err(Failure::Gone(why)),
                Reply::Failed(error) => return Err(error.into()),
                _ => return Err(Failure::Passing("the other node's reply does not fit the request".into())),
            }
        }
    };
    let (received, unpacked) = (received.await, unpacking.await?);
    received.and_then(|()| Ok(unpacked?))
}

/// The library keeps every entry inside `draft`, whatever its path or the links before it.
fn unpack(mut stream: impl Read, draft: &Path) -> io::Result<()> {
    fs::remove_dir_all(draft).ok();
    let mut archive = tar::Archive::new(&mut stream);
    archive.set_preserve_permissions(true);
    archive.set_preserve_ownerships(rustix::process::geteuid().is_root());
    archive.set_mask(libc::S_ISUID);
    archive.unpack(draft)?;
    io::copy(&mut stream, &mut io::sink()).map(drop)
}

/// Sends the data of an allocation whose tasks are all gone, so that nothing changes it meanwhile.
pub(crate) async fn pack(folders: Folders, work: &Work, replies: &mut Sender<Reply>) -> Result<Reply, CallError> {
    let failed = |error: &dyn std::error::Error| CallError::Failed(format!("cannot send the data: {error}"));
    let parts = parts(&folders, work);
    if parts.is_empty() {
        return Err(CallError::NotFound("its folders have been removed".into()));
    }
    let (reader, writer) = io::pipe().map_err(|error| failed(&error))?;
    let mut reader = pipe::Receiver::from_owned_fd(reader.into()).map_err(|error| failed(&error))?;
    let packing = tokio::task::spawn_blocking(move || write_archive(writer, parts));
    let mut chunk = vec![0; CHUNK_BYTES];
    while let length @ 1.. = reader.read(&mut chunk).await.map_err(|error| failed(&error))? {
        let reply = Reply::Output(Output::Stdout, Bytes::copy_from_slice(&chunk[..length]));
        replies.send(&reply).await.map_err(|error| failed(&error))?;
    }
    packing.await.map_err(|error| failed(&error))?.map(|()| Reply::Done).map_err(|error| failed(&error))
}

/// Links go as links. Sockets, pipes and devices stay.
fn write_archive(stream: impl Write, parts: Vec<(String, PathBuf)>) -> io::Result<()> {
    let mut archive = tar::Builder::new(io::BufWriter::with_capacity(CHUNK_BYTES, stream));
    archive.follow_symlinks(false);
    let mut pending: Vec<_> = parts.into_iter().map(|(name, path)| (PathBuf::from(name), path)).collect();
    while let Some((name, path)) = pending.pop() {
        let kind = path.symlink_metadata()?.file_type();
        if kind.is_dir() || kind.is_file() || kind.is_symlink() {
            archive.append_path_with_name(&path, &name)?;
        }
        for entry in kind.is_dir().then(|| fs::read_dir(&path)).transpose()?.into_iter().flatten() {
            let entry = entry?;
            pending.push((name.join(entry.file_name()), entry.path()));
        }
    }
    archive.into_inner()?.flush()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

    use super::*;

    #[test]
    fn data_travels_with_its_modes_and_no_link_is_followed() {
        let dir = tempfile::tempdir().unwrap();
        let [data, outside, draft] = ["data", "outside", "draft"].map(|name| dir.path().join(name));
        fs::create_dir_all(data.join("deep")).unwrap();
        fs::write(&outside, "private").unwrap();
        fs::write(data.join("deep/run"), "x").unwrap();
        fs::set_permissions(data.join("deep/run"), fs::Permissions::from_mode(0o4750)).unwrap();
        symlink(&outside, data.join("link")).unwrap();
        let _socket = std::os::unix::net::UnixListener::bind(data.join("socket")).unwrap();

        let mut archive = Vec::new();
        write_archive(&mut archive, vec![("t".into(), data)]).unwrap();
        assert!(!archive.windows(7).any(|bytes| bytes == b"private"));
        unpack(&archive[..], &draft).unwrap();
        assert_eq!(draft.join("t/deep/run").metadata().unwrap().mode() & 0o7777, 0o750);
        assert_eq!(fs::read_link(draft.join("t/link")).unwrap(), outside);
    }
}
