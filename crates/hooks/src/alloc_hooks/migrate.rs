//! Sticky disks: hands `alloc/data` and each task's `local` from an allocation to the one that replaces it.
//!
//! The data is gathered in a staging directory, which becomes the new allocation's only when it is complete.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use drover_fs::blocking;
use drover_model::alloc::event::TaskEventKind;
use drover_model::job::JobKind;
use drover_model::{AllocId, NodeId};
use drover_protocol::call::{CallError, CallSender, Reply};
use drover_protocol::handshake::{HandshakeError, Refusal};
use drover_protocol::uplink::{Unreachable, Uplink};
use drover_protocol::{LinkError, Sender};
use drover_storage::archive::{self, Origin};
use drover_storage::{AllocDir, ChunkReader, SHARED_DIR, send_archive, subdirs, sync_file_system};
use futures_util::future::BoxFuture;
use tokio::sync::mpsc;
use tokio::time::error::Elapsed;
use tokio::time::timeout;

use crate::allocation::Allocation;
use crate::env::AllocRef;
use crate::hook::{AllocHook, HookError};

const SILENCE_MAX: Duration = Duration::from_secs(60);
/// Enough for an election, or for the other agent to restart.
const TRIES_MAX: u32 = 5;
const RETRY_PAUSE: Duration = Duration::from_secs(2);

pub(crate) struct MigrateHook {
    pub alloc_dir: PathBuf,
    pub uplink: Uplink,
}

/// A failure that a later attempt may not meet.
#[derive(Debug, thiserror::Error)]
enum TransferError {
    #[error(transparent)]
    Files(#[from] io::Error),
    #[error(transparent)]
    Servers(#[from] Unreachable),
    #[error(transparent)]
    Connection(#[from] LinkError),
    #[error(transparent)]
    Silence(#[from] Elapsed),
    #[error(transparent)]
    OtherNode(#[from] CallError),
    #[error("the other node's reply does not fit the request")]
    UnexpectedReply,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot take over its data: {0}")]
struct MigrateError(#[from] TransferError);

/// Why a previous allocation's data cannot be had, now or later.
#[derive(Debug, thiserror::Error)]
enum DataGone {
    #[error("it was on another node, and the disk is not to `migrate`")]
    NotMigrated,
    #[error("its folders have been removed")]
    Removed,
    /// The servers' or the other node's own words.
    #[error("{reason}")]
    Refused { reason: String },
}

type Outcome = Result<Result<(), DataGone>, TransferError>;

impl AllocHook for MigrateHook {
    fn applies(&self, alloc: &Allocation) -> bool {
        !alloc.placement.previous_allocs.is_empty()
    }

    fn start<'a>(&'a self, alloc: &'a AllocRef) -> BoxFuture<'a, Result<Option<TaskEventKind>, HookError>> {
        Box::pin(async move { Ok(self.migrate(alloc).await.map_err(MigrateError)?) })
    }
}

impl MigrateHook {
    /// Takes the data of the latest previous allocation that has any. If none has, returns the event that says why.
    async fn migrate(&self, alloc: &AllocRef) -> Result<Option<TaskEventKind>, TransferError> {
        let dir = alloc.dir();
        if dir.shared().exists() || dir.migrated().exists() {
            return Ok(None);
        }
        let mut left_behind = None;
        for &(previous, node) in &alloc.placement.previous_allocs {
            if let Err(why) = self.gather(alloc, previous, node).await? {
                left_behind = Some(format!("the data of allocation {} is left behind: {why}", previous.short()));
                continue;
            }
            let alloc = alloc.clone();
            let commit = move || {
                let tasks: Vec<_> = alloc.group().tasks.iter().map(|task| task.name.as_str()).collect();
                follow_renamed_tasks(&dir.migrating(), &tasks)?;
                fs::rename(dir.migrating(), dir.migrated())
            };
            blocking(commit).await?;
            return Ok(None);
        }
        Ok(left_behind.map(TaskEventKind::DataLeftBehind))
    }

    async fn gather(&self, alloc: &AllocRef, previous: AllocId, node: NodeId) -> Outcome {
        let staging = alloc.dir().migrating();
        if node == self.uplink.node_id() {
            let from = AllocDir::new(&self.alloc_dir, previous);
            return blocking(move || move_locally(&from, &staging)).await;
        }
        // A service's sticky disk is fetched even without `migrate`: the servers place it on another node only to move it.
        if !alloc.group().ephemeral_disk.migrate && alloc.job.kind != JobKind::Service {
            return Ok(Err(DataGone::NotMigrated));
        }
        let mut tries = 0;
        loop {
            let outcome = self.fetch(alloc.id(), previous, &staging).await;
            tries += 1;
            if !matches!(outcome, Ok(Ok(()))) {
                tokio::fs::remove_dir_all(&staging).await.ok();
            }
            if outcome.is_ok() || tries == TRIES_MAX {
                return outcome;
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    async fn fetch(&self, alloc: AllocId, previous: AllocId, staging: &Path) -> Outcome {
        let link = match self.uplink.fetch_disk(alloc, previous).await {
            Err(Unreachable::Server { cause: HandshakeError::Refused(Refusal::Unable(reason)), .. }) => {
                return Ok(Err(DataGone::Refused { reason }));
            }
            link => link?,
        };
        let (chunks, reader) = ChunkReader::new();
        let staging = staging.to_owned();
        let unpacking = drover_fs::blocking_unbounded(move || unpack(reader, &staging));
        let (received, unpacked) = tokio::join!(receive(link, chunks), unpacking);
        match received? {
            Ok(()) => Ok(Ok(unpacked?)),
            gone => Ok(gone),
        }
    }
}

/// Passes the archive on to the unpacking, until either ends.
async fn receive(mut link: CallSender, chunks: mpsc::Sender<Bytes>) -> Outcome {
    loop {
        match timeout(SILENCE_MAX, link.recv()).await?? {
            Reply::Output(_, bytes) => {
                if chunks.send(bytes).await.is_err() {
                    // The unpacking has ended, and its result says why.
                    return Ok(Ok(()));
                }
            }
            Reply::Done => return Ok(Ok(())),
            Reply::Failed(CallError::NotFound(reason)) => return Ok(Err(DataGone::Refused { reason })),
            Reply::Failed(error) => return Err(error.into()),
            _ => return Err(TransferError::UnexpectedReply),
        }
    }
}

/// Makes the copy durable, since the old node may be switched off as soon as this allocation starts.
fn unpack(stream: impl Read, staging: &Path) -> io::Result<()> {
    fs::remove_dir_all(staging).ok();
    fs::create_dir_all(staging)?;
    archive::unpack(stream, staging, Origin::Task)?;
    sync_file_system(staging)
}

/// Whatever is in `staging` already is what an earlier agent had moved when it died.
fn move_locally(from: &AllocDir, staging: &Path) -> Outcome {
    for (name, dir) in from.to_migrate() {
        fs::create_dir_all(staging)?;
        fs::rename(dir, staging.join(name))?;
    }
    Ok(if staging.exists() { Ok(()) } else { Err(DataGone::Removed) })
}

/// Finds a place for the `local` of each task that the group no longer has.
///
/// With one such task and one new one, the task was renamed. Otherwise nobody can tell whose the data is, so it goes to
/// the shared directory, which is kept.
fn follow_renamed_tasks(staging: &Path, tasks: &[&str]) -> io::Result<()> {
    let parts = subdirs(staging);
    let gone: Vec<_> = parts.iter().filter(|part| *part != SHARED_DIR && !tasks.contains(&part.as_str())).collect();
    let new: Vec<_> = tasks.iter().filter(|&task| !parts.iter().any(|part| part == task)).collect();
    if let ([old], [new]) = (&gone[..], &new[..]) {
        return fs::rename(staging.join(old), staging.join(new));
    }
    let shared = staging.join(SHARED_DIR);
    for old in gone {
        // An empty directory holds nothing worth keeping.
        if fs::remove_dir(staging.join(old)).is_ok() {
            continue;
        }
        if !parts.iter().any(|part| part == SHARED_DIR) {
            fs::create_dir_all(&shared)?;
        }
        let numbered = (2..).map(|number| format!("local-of-{old}.{number}"));
        let mut names = std::iter::once(format!("local-of-{old}")).chain(numbered);
        let free = names.find(|name| shared.join(name).symlink_metadata().is_err()).unwrap_or_default();
        fs::rename(staging.join(old), shared.join(free))?;
    }
    Ok(())
}

/// Sends an allocation's sticky disk to its replacement's node. Its tasks must have ended, so that nothing changes it.
pub async fn send_sticky_disk(dir: AllocDir, replies: &mut Sender<Reply>) -> Result<Reply, CallError> {
    let parts: Vec<_> = dir.to_migrate().into_iter().map(|(name, path)| (name.into(), path)).collect();
    if parts.is_empty() {
        return Err(CallError::NotFound(DataGone::Removed.to_string()));
    }
    send_archive(parts, replies).await
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The directories that are left, at the top and in the shared one. That of a task named `idle` is empty.
    fn after(before: &[&str], tasks: &[&str]) -> String {
        let staging = tempfile::tempdir().unwrap();
        for &part in before.iter().chain(&[SHARED_DIR]) {
            fs::create_dir(staging.path().join(part)).unwrap();
            if part != "idle" {
                fs::write(staging.path().join(part).join("file"), "data").unwrap();
            }
        }
        follow_renamed_tasks(staging.path(), tasks).unwrap();
        let mut found = [subdirs(staging.path()), subdirs(&staging.path().join(SHARED_DIR))].concat();
        found.sort();
        found.join(" ")
    }

    #[test]
    fn the_data_of_a_task_that_is_renamed_or_removed_is_kept() {
        assert_eq!(after(&["db", "log"], &["postgres", "log"]), "alloc log postgres");
        assert_eq!(after(&["db", "log"], &["db"]), "alloc db local-of-log");
        assert_eq!(after(&["db", "idle"], &["db"]), "alloc db");
        assert_eq!(after(&["db", "log"], &["postgres", "vector"]), "alloc local-of-db local-of-log");
    }
}
