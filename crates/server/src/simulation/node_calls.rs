//! A node's part in carrying data: it answers the calls on volumes and disks, and fetches disks, as the real one does.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use drover_model::progress::AllocStatus;
use drover_model::volume::{Dynamic, HostVolume};
use drover_model::{AllocId, NodeId, VolumeId};
use drover_protocol::call::{Call, CallError, CallResponder, Input, Output, Reply, VolumeAction, VolumeUsage};
use drover_protocol::handshake::{HandshakeError, Refusal};
use drover_protocol::uplink::{Unreachable, Uplink};
use tokio::time::{sleep, timeout};

use super::folders::{Contents, Folders};
use super::premises::{Disk, Premises, Work};
use crate::lock;

/// How long each step of a copy takes, so that faults have time to strike during it.
const STEP: Duration = Duration::from_millis(400);
const SILENCE_MAX: Duration = Duration::from_secs(60);
const HEARTBEAT: Duration = Duration::from_secs(10);
const TRIES_MAX: u32 = 5;
const RETRY_DELAY: Duration = Duration::from_secs(2);

fn failed(error: impl ToString) -> CallError {
    CallError::Failed(error.to_string())
}

fn digest(contents: &Contents) -> Reply {
    let mut hasher = DefaultHasher::new();
    contents.hash(&mut hasher);
    Reply::Digest(std::array::from_fn(|position| hasher.finish().to_le_bytes()[position % 8]))
}

fn unpack(archive: &[u8]) -> Contents {
    archive.as_chunks().0.iter().map(|&bytes| u64::from_le_bytes(bytes)).collect()
}

async fn send_archive(contents: &Contents, link: &mut CallResponder) -> Result<Reply, CallError> {
    let (first, second) = contents.split_at(contents.len() / 2);
    for part in [first, second] {
        let bytes = part.iter().flat_map(|write| write.to_le_bytes()).collect();
        link.send(&Reply::Output(Output::Stdout, bytes)).await.map_err(failed)?;
        sleep(STEP).await;
    }
    Ok(Reply::Done)
}

pub(super) struct Calls<'a> {
    node: NodeId,
    premises: &'a Mutex<Premises>,
    folders: Arc<Mutex<Folders>>,
    /// One call at a time works on a volume's files.
    turns: Mutex<BTreeMap<VolumeId, Arc<tokio::sync::Mutex<()>>>>,
}

impl<'a> Calls<'a> {
    pub(super) fn new(node: NodeId, premises: &'a Mutex<Premises>) -> Self {
        Self { node, premises, folders: lock(premises).folders.clone(), turns: Mutex::default() }
    }

    pub(super) async fn answer(&self, call: Call, mut link: CallResponder) {
        let outcome = match call {
            Call::PutVolume { name, volume } => self.put(name, volume),
            Call::DeleteVolume { id } => self.delete(id),
            Call::MarkMoved { id, to } => self.mark_moved(id, to),
            Call::Volume { id, action } => self.work_on(id, action, &mut link).await,
            Call::Pack { alloc } => self.pack(alloc, &mut link).await,
            _ => return,
        };
        link.send(&outcome.unwrap_or_else(Reply::Failed)).await.ok();
    }

    fn find(&self, id: VolumeId) -> Result<(String, HostVolume), CallError> {
        let mut volumes = lock(self.premises).volumes.clone().into_iter();
        let found = volumes.find(|(name, volume)| volume.id(self.node, name) == id);
        found.ok_or_else(|| CallError::NotFound("the node has no such volume".into()))
    }

    fn read(&self, folder: &Path) -> Contents {
        lock(&self.folders).read(folder).cloned().unwrap_or_default()
    }

    fn put(&self, name: String, volume: Dynamic) -> Result<Reply, CallError> {
        let mut premises = lock(self.premises);
        if premises.volumes.get(&name).is_some_and(|known| known.id(self.node, &name) != volume.id) {
            return Err(CallError::Invalid("the node has a volume of that name".into()));
        }
        let path = premises.root.join(volume.id.to_string());
        premises.volumes.insert(name, HostVolume { path, dynamic: Some(volume), ..HostVolume::default() });
        premises.changed.notify_one();
        Ok(Reply::Done)
    }

    fn mark_moved(&self, id: VolumeId, moved_to: Option<VolumeId>) -> Result<Reply, CallError> {
        let (name, volume) = self.find(id)?;
        let mut premises = lock(self.premises);
        premises.volumes.insert(name, HostVolume { moved_to, ..volume });
        premises.changed.notify_one();
        Ok(Reply::Done)
    }

    fn delete(&self, id: VolumeId) -> Result<Reply, CallError> {
        let (name, volume) = self.find(id)?;
        let mut premises = lock(self.premises);
        let unended = premises.work.values().filter(|work| !work.progress.status.is_final());
        if unended.flat_map(|work| work.sources()).any(|source| source == name) {
            return Err(CallError::Invalid("the volume is in use".into()));
        }
        premises.volumes.remove(&name);
        premises.changed.notify_one();
        lock(&self.folders).replace(&volume.path, Contents::new());
        Ok(Reply::Done)
    }

    async fn work_on(&self, id: VolumeId, action: VolumeAction, link: &mut CallResponder) -> Result<Reply, CallError> {
        let folder = self.find(id)?.1.path;
        let turn = lock(&self.turns).entry(id).or_default().clone();
        let mut waiting = std::pin::pin!(turn.lock());
        let _turn = loop {
            match timeout(HEARTBEAT, &mut waiting).await {
                Ok(turn) => break turn,
                Err(_) => link.send(&Reply::Output(Output::Stdout, Bytes::new())).await.map_err(failed)?,
            }
        };
        let contents = self.read(&folder);
        match action {
            VolumeAction::Measure | VolumeAction::Discard => {
                let bytes = contents.len() as u64;
                Ok(Reply::Volume(VolumeUsage { bytes, is_empty: contents.is_empty(), free_bytes: u64::MAX }))
            }
            VolumeAction::Export => send_archive(&contents, link).await,
            VolumeAction::Digest => Ok(digest(&contents)),
            VolumeAction::Import { .. } if contents.is_empty() => self.import(&folder, link).await,
            VolumeAction::Import { .. } => Err(CallError::Invalid("the volume is not empty".into())),
            VolumeAction::Erase => {
                lock(&self.folders).replace(&folder, Contents::new());
                Ok(Reply::Done)
            }
        }
    }

    async fn import(&self, folder: &Path, link: &mut CallResponder) -> Result<Reply, CallError> {
        let mut archive = Vec::new();
        while let Input::Stdin(bytes) = link.recv().await.map_err(failed)? {
            archive.extend(bytes);
        }
        let draft = unpack(&archive);
        link.send(&digest(&draft)).await.map_err(failed)?;
        if link.recv().await.map_err(failed)? != Input::Commit {
            return Err(failed("the import was called off"));
        }
        lock(&self.folders).replace(folder, draft);
        sleep(STEP).await;
        Ok(Reply::Done)
    }

    async fn pack(&self, alloc: AllocId, link: &mut CallResponder) -> Result<Reply, CallError> {
        let contents = {
            let premises = lock(self.premises);
            let work = premises.work.get(&alloc).ok_or_else(|| CallError::NotFound("it is not here".into()))?;
            if !work.progress.status.is_final() {
                return Err(failed("it is still running"));
            }
            lock(&self.folders).read(&premises.disk_path(alloc)).cloned()
        };
        send_archive(&contents.ok_or_else(|| CallError::NotFound("it has no folders".into()))?, link).await
    }
}

/// Returns `None` if the data cannot be had, now or later.
async fn fetch(uplink: &Uplink, heir: AllocId, forebear: AllocId) -> Result<Option<Contents>, CallError> {
    let mut link = match uplink.inherit(heir, forebear).await {
        Err(Unreachable::Server { cause: HandshakeError::Refused(Refusal::Unable(_)), .. }) => return Ok(None),
        link => link.map_err(failed)?,
    };
    let mut archive = Vec::new();
    loop {
        match timeout(SILENCE_MAX, link.recv()).await.map_err(failed)?.map_err(failed)? {
            Reply::Output(_, bytes) => archive.extend(bytes),
            Reply::Done => return Ok(Some(unpack(&archive))),
            Reply::Failed(CallError::NotFound(_)) => return Ok(None),
            reply => return Err(failed(format!("{reply:?}"))),
        }
    }
}

async fn fetch_patiently(uplink: &Uplink, heir: AllocId, forebear: AllocId) -> Result<Option<Contents>, CallError> {
    for _ in 1..TRIES_MAX {
        match fetch(uplink, heir, forebear).await {
            Err(_) => sleep(RETRY_DELAY).await,
            outcome => return outcome,
        }
    }
    fetch(uplink, heir, forebear).await
}

/// Gives `heir` the disk of the latest of its forebears that has one, or fails it.
pub(super) async fn take_over_disk(premises: &Mutex<Premises>, uplink: &Uplink, heir: AllocId) {
    let Some(forebears) = lock(premises).work.get(&heir).map(|work| work.assignment.previous_allocs.clone()) else {
        return;
    };
    let folders = lock(premises).folders.clone();
    let own = lock(premises).disk_path(heir);
    let mut is_left_behind = false;
    for (forebear, node) in forebears {
        if !lock(premises).work.get(&heir).is_some_and(Work::may_start) {
            return;
        }
        let is_taken = if node == uplink.node_id() {
            let old = lock(premises).disk_path(forebear);
            lock(&folders).rename(&old, &own)
        } else {
            let Ok(found) = fetch_patiently(uplink, heir, forebear).await else {
                return lock(premises).end(heir, AllocStatus::Failed);
            };
            found.map(|contents| lock(&folders).replace(&own, contents)).is_some()
        };
        is_left_behind = !is_taken;
        if is_taken {
            break;
        }
    }
    if let Some(work) = lock(premises).work.get_mut(&heir) {
        work.disk = Disk::InPlace { is_left_behind };
    }
}
