//! Hands `alloc/data` and each task's `local` from an allocation to the one that replaces it.
//!
//! The data is gathered in a draft, which becomes the new allocation's inheritance only when it is whole.

use std::fs;
use std::io::{self, Read};
use std::path::Path;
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
use crate::allocation::Allocation;
use crate::blocking::blocking;
use crate::folders::{self, Folders, SHARED};
use crate::site::Site;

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
pub(super) async fn take_over(site: &Arc<Site>, work: &Arc<Allocation>) -> Result<Option<String>, String> {
    let folders = site.folders(work.id());
    if folders.shared().exists() || folders.inheritance().exists() {
        return Ok(None);
    }
    let (draft, mut reason) = (folders.inheritance().with_extension("draft"), None);
    for &(forebear, node) in &work.placement.previous_allocs {
        let taken = if node == site.uplink.node_id() {
            let (from, to) = (site.folders(forebear), draft.clone());
            blocking(move || move_here(&from, &to)).await
        } else if work.group().ephemeral_disk.migrate || work.job.kind == JobKind::Service {
            // The servers place a service away from a disk that is not to `migrate` only when it is to go along.
            fetch_patiently(site, work.id(), forebear, &draft).await
        } else {
            Err(Failure::Gone("it was on another node, and the disk is not to `migrate`".into()))
        };
        match taken {
            Ok(()) => {
                let work = work.clone();
                let settle = move || {
                    let tasks: Vec<_> = work.group().tasks.iter().map(|task| task.name.as_str()).collect();
                    follow_renamed_tasks(&draft, &tasks).and_then(|()| fs::rename(&draft, folders.inheritance()))
                };
                return blocking(settle).await.map(|()| None).map_err(|error| error.to_string());
            }
            Err(Failure::Gone(why)) => {
                reason = Some(format!("the data of allocation {} is left behind: {why}", forebear.short()))
            }
            Err(Failure::Passing(why)) => return Err(why),
        }
    }
    Ok(reason)
}

/// Finds a place for the `local` of each task that the group no longer has.
///
/// With one such task and one new one, the task was renamed. With no new one, it was removed. In other cases there is
/// no telling whose the data is, so it goes to the shared folder, which lasts.
fn follow_renamed_tasks(draft: &Path, tasks: &[&str]) -> io::Result<()> {
    let parts = folders::subfolders(draft);
    let gone: Vec<_> = parts.iter().filter(|part| *part != SHARED && !tasks.contains(&part.as_str())).collect();
    let new: Vec<_> = tasks.iter().filter(|&task| !parts.iter().any(|part| part == task)).collect();
    match (&gone[..], &new[..]) {
        ([old], [new]) => fs::rename(draft.join(old), draft.join(new)),
        (_, []) => gone.iter().try_for_each(|old| folders::remove(&draft.join(old))),
        _ => gone.iter().try_for_each(|old| {
            let shared = draft.join(SHARED);
            if !parts.iter().any(|part| part == SHARED) {
                fs::create_dir_all(&shared)?;
            }
            let numbered = (2..).map(|number| format!("local-of-{old}.{number}"));
            let mut names = std::iter::once(format!("local-of-{old}")).chain(numbered);
            let free = names.find(|name| shared.join(name).symlink_metadata().is_err()).unwrap_or_default();
            fs::rename(draft.join(old), shared.join(free))
        }),
    }
}

/// A draft that holds anything is what an earlier agent had moved when it died.
fn move_here(from: &Folders, draft: &Path) -> Result<(), Failure> {
    for (name, folder) in from.bequest() {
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
pub(crate) async fn pack(folders: Folders, replies: &mut Sender<Reply>) -> Result<Reply, CallError> {
    let parts: Vec<_> = folders.bequest().into_iter().map(|(name, path)| (name.into(), path)).collect();
    if parts.is_empty() {
        return Err(CallError::NotFound("its folders have been removed".into()));
    }
    send_archive(parts, replies).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_folder_of_a_task_that_is_gone_is_dropped_only_if_no_task_is_new() {
        let after = |before: &[&str], tasks: &[&str]| {
            let draft = tempfile::tempdir().unwrap();
            before.iter().chain(&[SHARED]).for_each(|part| fs::create_dir(draft.path().join(part)).unwrap());
            follow_renamed_tasks(draft.path(), tasks).unwrap();
            let mut found =
                [draft.path().to_owned(), draft.path().join(SHARED)].map(|it| folders::subfolders(&it)).concat();
            found.sort();
            found.join(" ")
        };
        assert_eq!(after(&["db", "log"], &["postgres", "log"]), "alloc log postgres");
        assert_eq!(after(&["db", "log"], &["db"]), "alloc db");
        assert_eq!(after(&["db", "log"], &["postgres", "vector"]), "alloc local-of-db local-of-log");
    }
}
