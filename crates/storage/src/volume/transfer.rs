//! Reads and writes a volume's files for a move, an export or an import. The servers keep tasks off it meanwhile.
//!
//! An import is unpacked in a directory inside the volume, so on the same file system. Only when it is whole, durable
//! and committed does it take the volume's place. An agent that dies during that step leaves it for the next to finish.

use std::collections::HashMap;
use std::fs::{self, DirBuilder};
use std::io::{self, Read};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use drover_fs::{blocking_unbounded, remove};
use drover_model::VolumeId;
use drover_model::node::NodeInfo;
use drover_protocol::call::{CallError, Input, Reply, VolumeAction, VolumeUsage};
use drover_protocol::{Receiver, Sender};
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tokio::time::timeout;

use super::store::VolumeError;
use crate::archive::{self, Origin};
use crate::disk::space::Space;
use crate::disk::walk::measure_contents;
use crate::stream::{ChunkReader, failed, send_archive, with_heartbeats};
use crate::tree::{self, INCOMING_DIR, sync_file_system};

/// In [`INCOMING_DIR`]: the files while they are unpacked.
const DRAFT: &str = "draft";
/// In [`INCOMING_DIR`]: the same files, once they are committed.
const COMMITTED: &str = "committed";
/// In [`INCOMING_DIR`]: an empty directory with the attributes for the volume's top. Moving the files out of
/// [`COMMITTED`] changes that one's own.
const ATTRIBUTES: &str = "attributes";

/// A leader that loses power closes no connection, and its import would keep the next one waiting.
const IMPORT_SILENCE_MAX: Duration = Duration::from_secs(600);
/// Long, because the leader has the whole of the original read once more before it commits a move.
const COMMIT_WAIT_MAX: Duration = Duration::from_secs(6 * 3600);

/// Serves the calls on volumes' files, one at a time for each volume.
///
/// A call that has been given up may still be at work on a volume's files, so the next one waits for it.
#[derive(Default)]
pub struct VolumeTransfers(Mutex<HashMap<VolumeId, Arc<tokio::sync::Mutex<()>>>>);

/// A volume's directory, and the lock on its files.
struct LockedVolume {
    top: PathBuf,
    _lock: OwnedMutexGuard<()>,
}

impl VolumeTransfers {
    /// Carries out `action` on one of the volumes of `node`, and returns the last reply to send.
    pub async fn serve(
        &self,
        node: &NodeInfo,
        id: VolumeId,
        action: VolumeAction,
        inputs: Receiver<Input>,
        replies: &mut Sender<Reply>,
    ) -> Result<Reply, CallError> {
        let found = node.volumes.iter().find(|(name, volume)| volume.id(node.id, name) == id);
        let (name, host_volume) = found.ok_or(VolumeError::NotFound(id))?;
        let writes = matches!(action, VolumeAction::Import { .. } | VolumeAction::Erase);
        if writes && host_volume.read_only {
            return Err(CallError::Invalid(format!("the node offers volume {name:?} read-only")));
        }
        let volume =
            LockedVolume { top: host_volume.path.clone(), _lock: with_heartbeats(self.lock(id), replies).await? };
        let work: fn(&LockedVolume) -> io::Result<Reply> = match action {
            VolumeAction::Export => return send_archive(vec![(PathBuf::new(), volume.top.clone())], replies).await,
            VolumeAction::Import { trusted } => {
                return import(volume, if trusted { Origin::Volume } else { Origin::User }, inputs, replies).await;
            }
            VolumeAction::Measure => LockedVolume::measure,
            VolumeAction::Digest => |volume| tree::digest(&volume.top).map(Reply::Digest),
            VolumeAction::Discard => |volume| volume.recover().and_then(|()| volume.measure()),
            VolumeAction::Erase => |volume| volume.erase().map(|()| Reply::Done),
        };
        let done = with_heartbeats(blocking_unbounded(move || work(&volume)), replies).await?;
        done.map_err(|error| failed(&format!("work on volume {name:?}"), error))
    }

    async fn lock(&self, id: VolumeId) -> OwnedMutexGuard<()> {
        let lock = {
            let mut locks = self.0.lock();
            locks.retain(|_, lock| Arc::strong_count(lock) > 1);
            locks.entry(id).or_default().clone()
        };
        lock.lock_owned().await
    }
}

async fn import(
    volume: LockedVolume,
    origin: Origin,
    mut inputs: Receiver<Input>,
    replies: &mut Sender<Reply>,
) -> Result<Reply, CallError> {
    let volume = Arc::new(volume);
    let imported = async {
        let (chunks, reader) = ChunkReader::new();
        let feeding = async {
            // Dropping the sender at the end of this block ends the archive.
            let chunks = chunks;
            while let Ok(Ok(Input::Stdin(bytes))) = timeout(IMPORT_SILENCE_MAX, inputs.recv()).await
                && chunks.send(bytes).await.is_ok()
            {}
        };
        let unpacking = blocking_unbounded({
            let volume = volume.clone();
            move || volume.unpack(reader, origin)
        });
        let (_, digest) = with_heartbeats(async { tokio::join!(feeding, unpacking) }, replies).await?;
        replies.send(&Reply::Digest(digest?)).await.map_err(|error| failed("answer", error))?;
        if !matches!(timeout(COMMIT_WAIT_MAX, inputs.recv()).await, Ok(Ok(Input::Commit))) {
            return Err(CallError::Failed("the import was called off".into()));
        }
        let volume = volume.clone();
        blocking_unbounded(move || volume.commit()).await.map_err(|error| failed("put the files in place", error))
    };
    let imported = imported.await;
    if imported.is_err() {
        // The caller is told at once. The lock keeps the next call waiting until the draft is gone.
        tokio::task::spawn_blocking(move || volume.recover().ok());
    }
    imported.map(|()| Reply::Done)
}

impl LockedVolume {
    fn incoming(&self, part: &str) -> PathBuf {
        self.top.join(INCOMING_DIR).join(part)
    }

    fn measure(&self) -> io::Result<Reply> {
        let space = Space::read(&self.top)?;
        Ok(Reply::Volume(VolumeUsage {
            bytes: measure_contents(&self.top).bytes,
            is_empty: tree::contents(&self.top)?.is_empty(),
            free_bytes: space.available,
        }))
    }

    fn unpack(&self, stream: impl Read, origin: Origin) -> Result<[u8; 32], CallError> {
        let unwritable = |error| failed("write to the volume", error);
        self.recover().map_err(unwritable)?;
        if let Some(name) = tree::contents(&self.top).map_err(unwritable)?.first() {
            return Err(CallError::Invalid(format!("the volume is not empty: it has {name:?}")));
        }
        let draft = self.incoming(DRAFT);
        DirBuilder::new().recursive(true).mode(0o700).create(&draft).map_err(unwritable)?;
        // An archive may have no entry for its top, which then keeps the volume's attributes.
        archive::copy_attributes(&self.top, &draft).map_err(unwritable)?;
        archive::unpack(stream, &draft, origin)
            .map_err(|error| CallError::Invalid(format!("cannot unpack: {error}")))?;
        sync_file_system(&draft).map_err(unwritable)?;
        tree::digest(&draft).map_err(|error| failed("read the copy back", error))
    }

    fn commit(&self) -> io::Result<()> {
        fs::create_dir(self.incoming(ATTRIBUTES))?;
        archive::copy_attributes(&self.incoming(DRAFT), &self.incoming(ATTRIBUTES))?;
        fs::rename(self.incoming(DRAFT), self.incoming(COMMITTED))?;
        sync_file_system(&self.top)?;
        self.recover()
    }

    /// Finishes an import that was committed, and removes one that was not.
    fn recover(&self) -> io::Result<()> {
        let incoming = self.top.join(INCOMING_DIR);
        let is_dir = |path: &Path| path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir());
        let [committed, attributes] = [COMMITTED, ATTRIBUTES].map(|part| self.incoming(part));
        if is_dir(&incoming) && is_dir(&committed) && is_dir(&attributes) {
            for name in tree::contents(&committed)? {
                fs::rename(committed.join(&name), self.top.join(name))?;
            }
            archive::copy_attributes(&attributes, &self.top)?;
            sync_file_system(&self.top)?;
        }
        remove(&incoming)
    }

    fn erase(&self) -> io::Result<()> {
        remove(&self.top.join(INCOMING_DIR))?;
        tree::contents(&self.top)?.iter().try_for_each(|name| remove(&self.top.join(name)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An empty volume into which an archive of one file, `rows`, has been unpacked.
    fn with_draft(top: &Path) -> LockedVolume {
        let source = tempfile::tempdir().unwrap();
        fs::write(source.path().join("rows"), "data").unwrap();
        let mut packed = Vec::new();
        archive::write(&mut packed, &[(PathBuf::new(), source.path().to_owned())]).unwrap();
        let lock = Arc::new(tokio::sync::Mutex::new(())).try_lock_owned().unwrap();
        let volume = LockedVolume { top: top.to_owned(), _lock: lock };
        assert_eq!(volume.unpack(&packed[..], Origin::Volume).unwrap(), tree::digest(source.path()).unwrap());
        volume
    }

    #[test]
    fn recovery_discards_an_import_that_was_not_committed() {
        let top = tempfile::tempdir().unwrap();
        with_draft(top.path()).recover().unwrap();
        assert_eq!(fs::read_dir(top.path()).unwrap().count(), 0);
    }

    #[test]
    fn recovery_finishes_an_import_that_was_committed() {
        let top = tempfile::tempdir().unwrap();
        let volume = with_draft(top.path());
        fs::create_dir(volume.incoming(ATTRIBUTES)).unwrap();
        fs::rename(volume.incoming(DRAFT), volume.incoming(COMMITTED)).unwrap();
        volume.recover().unwrap();
        assert_eq!(fs::read_to_string(top.path().join("rows")).unwrap(), "data");
        assert_eq!(fs::read_dir(top.path()).unwrap().count(), 1);
    }
}
