//! Hands `alloc/data` and each task's `local` from an allocation to the one that replaces it.
//!
//! The data is gathered in a draft, which becomes the new allocation's inheritance only when it is whole.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use drover_model::AllocId;
use drover_model::job::JobKind;
use drover_protocol::Sender;
use drover_protocol::call::{CallError, Reply};
use drover_protocol::handshake::{HandshakeError, Refusal};
use drover_protocol::uplink::Unreachable;
use tokio::time::timeout;

use super::archive::{self, Origin};
use super::stream::{ChunkReader, send_archive};
use super::transfer::sync_file_system;
use crate::blocking::blocking;
use crate::folders::Folders;
use crate::site::Site;
use crate::work::Work;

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
        } else if work.group().ephemeral_disk.migrate || work.job.kind == JobKind::Service {
            // The servers place a service away from a disk that is not to `migrate` only when it is to go along.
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
    let mut link = match site.uplink.inherit(heir, forebear).await {
        Err(Unreachable::Server { cause: HandshakeError::Refused(Refusal::Unable(why)), .. }) => {
            return Err(Failure::Gone(why));
        }
        link => link?,
    };
    let (chunks, reader) = ChunkReader::new();
    let draft = draft.to_owned();
    let unpacking = tokio::task::spawn_blocking(move || unpack(reader, &draft));
    let received = async move {
        loop {
            match timeout(SILENCE_MAX, link.recv()).await?? {
                Reply::Output(_, bytes) => {
                    if chunks.send(bytes).await.is_err() {
                        // The unpacking has ended, and tells why.
                        return Ok(());
                    }
                }
                Reply::Done => return Ok(()),
                Reply::Failed(CallError::NotFound(why)) => return Err(Failure::Gone(why)),
                Reply::Failed(error) => return Err(error.into()),
                _ => return Err(Failure::Passing("the other node's reply does not fit the request".into())),
            }
        }
    };
    let received = received.await;
    let unpacked = unpacking.await?;
    received.and_then(|()| Ok(unpacked?))
}

/// The copy is made durable, since the old node may be switched off as soon as this allocation starts.
fn unpack(stream: impl Read, draft: &Path) -> io::Result<()> {
    fs::remove_dir_all(draft).ok();
    fs::create_dir_all(draft)?;
    archive::unpack(stream, draft, Origin::Task)?;
    sync_file_system(draft)
}

/// Sends the data of an allocation whose tasks are all gone, so that nothing changes it meanwhile.
pub(crate) async fn pack(folders: Folders, work: &Work, replies: &mut Sender<Reply>) -> Result<Reply, CallError> {
    let parts: Vec<_> = parts(&folders, work).into_iter().map(|(name, path)| (name.into(), path)).collect();
    if parts.is_empty() {
        return Err(CallError::NotFound("its folders have been removed".into()));
    }
    send_archive(parts, replies).await
}
