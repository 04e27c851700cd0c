//! Reads and writes a volume's files for a move, an export or an import. The servers keep tasks off it meanwhile.
//!
//! An import is unpacked in a folder inside the volume, so on the same file system. Only when it is whole, durable and
//! committed does it take the volume's place, and an agent that dies during that step leaves it for the next to finish.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use drover_model::VolumeId;
use drover_protocol::call::{CallError, Input, Reply, VolumeAction, VolumeUsage};
use drover_protocol::{Receiver, Sender};
use tokio::sync::OwnedMutexGuard;
use tokio::time::timeout;

use super::archive::{self, Origin};
use super::stream::{ChunkReader, failed, send_archive, with_heartbeats};
use super::tree::{self, INCOMING};
use crate::blocking::blocking;
use crate::site::Site;

/// Inside [`INCOMING`]: the files while they are unpacked, the same once they are committed, and then the volume's
/// own attributes, which moving files out would change.
const DRAFT: &str = "draft";
const COMMITTED: &str = "committed";
const ATTRIBUTES: &str = "attributes";

/// A leader that loses power closes no connection, and its import would keep the next one waiting.
const IMPORT_SILENCE_MAX: Duration = Duration::from_secs(600);
/// Before it commits a move, the leader has the whole of the original read once more.
const COMMIT_WAIT_MAX: Duration = Duration::from_secs(6 * 3600);

/// A call that has been given up may still be at work on a volume's files, so the next one waits for it.
#[derive(Default)]
pub(crate) struct Transfers(Mutex<HashMap<VolumeId, Arc<tokio::sync::Mutex<()>>>>);

/// A volume's folder, and the right to work on it.
struct Volume {
    top: PathBuf,
    _lock: OwnedMutexGuard<()>,
}

impl Transfers {
    pub(crate) async fn serve(
        &self,
        site: &Site,
        (id, action): (VolumeId, VolumeAction),
        inputs: Receiver<Input>,
        replies: &mut Sender<Reply>,
    ) -> Result<Reply, CallError> {
        let info = site.info();
        let found = info.volumes.iter().find(|(name, folder)| folder.id(info.id, name) == id);
        let (name, folder) = found.ok_or_else(|| CallError::NotFound(format!("the node has no volume {id}")))?;
        let writes = matches!(action, VolumeAction::Import { .. } | VolumeAction::Erase);
        if writes && folder.read_only {
            return Err(CallError::Invalid(format!("the node offers volume {name:?} read-only")));
        }
        let volume = Volume { top: folder.path.clone(), _lock: with_heartbeats(self.lock(id), replies).await? };
        let work: fn(&Volume) -> io::Result<Reply> = match action {
            VolumeAction::Export => return send_archive(vec![(PathBuf::new(), volume.top.clone())], replies).await,
            VolumeAction::Import { trusted } => {
                return import(volume, if trusted { Origin::Volume } else { Origin::User }, inputs, replies).await;
            }
            VolumeAction::Measure => Volume::measure,
            VolumeAction::Digest => |volume| tree::digest(&volume.top).map(Reply::Digest),
            VolumeAction::Discard => |volume| volume.recover().and_then(|()| volume.measure()),
            VolumeAction::Erase => |volume| volume.erase().map(|()| Reply::Done),
        };
        let done = with_heartbeats(blocking(move || work(&volume)), replies).await?;
        done.map_err(|error| failed(&format!("work on volume {name:?}"), error))
    }

    async fn lock(&self, id: VolumeId) -> OwnedMutexGuard<()> {
        let lock = {
            let mut locks = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            locks.retain(|_, lock| Arc::strong_count(lock) > 1);
            locks.entry(id).or_default().clone()
        };
        lock.lock_owned().await
    }
}

async fn import(
    volume: Volume,
    origin: Origin,
    mut inputs: Receiver<Input>,
    replies: &mut Sender<Reply>,
) -> Result<Reply, CallError> {
    let volume = Arc::new(volume);
    let imported = async {
        let (chunks, reader) = ChunkReader::new();
        let feeding = async {
            let chunks = chunks;
            while let Ok(Ok(Input::Stdin(bytes))) = timeout(IMPORT_SILENCE_MAX, inputs.recv()).await
                && chunks.send(bytes).await.is_ok()
            {}
        };
        let unpacking = blocking({
            let volume = volume.clone();
            move || volume.unpack(reader, origin)
        });
        let (_, digest) = with_heartbeats(async { tokio::join!(feeding, unpacking) }, replies).await?;
        replies.send(&Reply::Digest(digest?)).await.map_err(|error| failed("answer", error))?;
        if !matches!(timeout(COMMIT_WAIT_MAX, inputs.recv()).await, Ok(Ok(Input::Commit))) {
            return Err(CallError::Failed("the import was called off".into()));
        }
        let volume = volume.clone();
        blocking(move || volume.commit()).await.map_err(|error| failed("put the files in place", error))
    };
    let imported = imported.await;
    if imported.is_err() {
        // The caller is told at once. The lock keeps the next call waiting until the draft is gone.
        tokio::task::spawn_blocking(move || volume.recover().ok());
    }
    imported.map(|()| Reply::Done)
}

impl Volume {
    fn incoming(&self, part: &str) -> PathBuf {
        self.top.join(INCOMING).join(part)
    }

    fn measure(&self) -> io::Result<Reply> {
        let disk = rustix::fs::statvfs(&self.top)?;
        Ok(Reply::Volume(VolumeUsage {
            bytes: tree::disk_use(&self.top),
            is_empty: tree::contents(&self.top)?.is_empty(),
            free_bytes: disk.f_bavail.saturating_mul(disk.f_frsize),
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
        // An archive need not say anything of its top.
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
        let incoming = self.top.join(INCOMING);
        let is_folder = |path: &Path| path.symlink_metadata().is_ok_and(|found| found.is_dir());
        let [committed, attributes] = [COMMITTED, ATTRIBUTES].map(|part| self.incoming(part));
        if is_folder(&incoming) && is_folder(&committed) && is_folder(&attributes) {
            for name in tree::contents(&committed)? {
                fs::rename(committed.join(&name), self.top.join(name))?;
            }
            archive::copy_attributes(&attributes, &self.top)?;
            sync_file_system(&self.top)?;
        }
        remove(&incoming)
    }

    fn erase(&self) -> io::Result<()> {
        remove(&self.top.join(INCOMING))?;
        tree::contents(&self.top)?.iter().try_for_each(|name| remove(&self.top.join(name)))
    }
}

fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    }
}

/// One call makes any number of files durable, where a call for each would wait for the disk each time.
pub(super) fn sync_file_system(folder: &Path) -> io::Result<()> {
    Ok(rustix::fs::syncfs(File::open(folder)?)?)
}
