//! A simulated node's data transfers: it answers calls on volumes and disks, and fetches disks, as the real node does.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use drover_model::alloc::progress::AllocStatus;
use drover_model::volume::{Dynamic, HostVolume};
use drover_model::{AllocId, NodeId, VolumeId};
use drover_protocol::call::{Call, CallError, CallResponder, Input, Output, Reply, VolumeAction, VolumeUsage};
use drover_protocol::handshake::{HandshakeError, Refusal};
use drover_protocol::uplink::{Unreachable, Uplink};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::data_checker::{Contents, DataChecker};
use super::node_state::{Disk, NodeAlloc, NodeState};

/// How long each step of a copy takes, so that faults can hit during it.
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
    node_state: &'a Mutex<NodeState>,
    data_checker: Arc<Mutex<DataChecker>>,
    /// One call at a time works on a volume's files.
    turns: Mutex<BTreeMap<VolumeId, Arc<tokio::sync::Mutex<()>>>>,
}

impl<'a> Calls<'a> {
    pub(super) fn new(node: NodeId, node_state: &'a Mutex<NodeState>) -> Self {
        Self { node, node_state, data_checker: node_state.lock().data_checker.clone(), turns: Mutex::default() }
    }

    pub(super) async fn answer(&self, call: Call, mut link: CallResponder) {
        let outcome = match call {
            Call::PutVolume { name, volume } => self.put(name, volume),
            Call::DeleteVolume { id } => self.delete(id),
            Call::MarkMoved { id, to } => self.mark_moved(id, to),
            Call::Volume { id, action } => self.work_on(id, action, &mut link).await,
            Call::SendDisk { alloc } => self.pack(alloc, &mut link).await,
            _ => return,
        };
        link.send(&outcome.unwrap_or_else(Reply::Failed)).await.ok();
    }

    fn find(&self, id: VolumeId) -> Result<(String, HostVolume), CallError> {
        let mut volumes = self.node_state.lock().volumes.clone().into_iter();
        let found = volumes.find(|(name, volume)| volume.id(self.node, name) == id);
        found.ok_or_else(|| CallError::NotFound("the node has no such volume".into()))
    }

    fn read(&self, dir: &Path) -> Contents {
        self.data_checker.lock().read(dir).cloned().unwrap_or_default()
    }

    fn put(&self, name: String, volume: Dynamic) -> Result<Reply, CallError> {
        let mut node_state = self.node_state.lock();
        if node_state.volumes.get(&name).is_some_and(|known| known.id(self.node, &name) != volume.id) {
            return Err(CallError::Invalid("the node has a volume of that name".into()));
        }
        let path = node_state.root.join(volume.id.to_string());
        node_state.volumes.insert(name, HostVolume { path, dynamic: Some(volume), ..HostVolume::default() });
        node_state.changed.notify_one();
        Ok(Reply::Done)
    }

    fn mark_moved(&self, id: VolumeId, moved_to: Option<VolumeId>) -> Result<Reply, CallError> {
        let (name, volume) = self.find(id)?;
        let mut node_state = self.node_state.lock();
        node_state.volumes.insert(name, HostVolume { moved_to, ..volume });
        node_state.changed.notify_one();
        Ok(Reply::Done)
    }

    fn delete(&self, id: VolumeId) -> Result<Reply, CallError> {
        let (name, volume) = self.find(id)?;
        let mut node_state = self.node_state.lock();
        let unended = node_state.allocs.values().filter(|local| !local.progress.status.is_final());
        if unended.flat_map(|local| local.sources()).any(|source| source == name) {
            return Err(CallError::Invalid("the volume is in use".into()));
        }
        node_state.volumes.remove(&name);
        node_state.changed.notify_one();
        self.data_checker.lock().replace(&volume.path, Contents::new());
        Ok(Reply::Done)
    }

    async fn work_on(&self, id: VolumeId, action: VolumeAction, link: &mut CallResponder) -> Result<Reply, CallError> {
        let dir = self.find(id)?.1.path;
        let turn = self.turns.lock().entry(id).or_default().clone();
        let mut waiting = std::pin::pin!(turn.lock());
        let _turn = loop {
            match timeout(HEARTBEAT, &mut waiting).await {
                Ok(turn) => break turn,
                Err(_) => link.send(&Reply::Output(Output::Stdout, Bytes::new())).await.map_err(failed)?,
            }
        };
        let contents = self.read(&dir);
        match action {
            VolumeAction::Measure | VolumeAction::Discard => {
                let bytes = contents.len() as u64;
                Ok(Reply::Volume(VolumeUsage { bytes, is_empty: contents.is_empty(), free_bytes: u64::MAX }))
            }
            VolumeAction::Export => send_archive(&contents, link).await,
            VolumeAction::Digest => Ok(digest(&contents)),
            VolumeAction::Import { .. } if contents.is_empty() => self.import(&dir, link).await,
            VolumeAction::Import { .. } => Err(CallError::Invalid("the volume is not empty".into())),
            VolumeAction::Erase => {
                self.data_checker.lock().replace(&dir, Contents::new());
                Ok(Reply::Done)
            }
        }
    }

    async fn import(&self, dir: &Path, link: &mut CallResponder) -> Result<Reply, CallError> {
        let mut archive = Vec::new();
        while let Input::Stdin(bytes) = link.recv().await.map_err(failed)? {
            archive.extend(bytes);
        }
        let unpacked = unpack(&archive);
        link.send(&digest(&unpacked)).await.map_err(failed)?;
        if link.recv().await.map_err(failed)? != Input::Commit {
            return Err(failed("the import was called off"));
        }
        self.data_checker.lock().replace(dir, unpacked);
        sleep(STEP).await;
        Ok(Reply::Done)
    }

    async fn pack(&self, alloc: AllocId, link: &mut CallResponder) -> Result<Reply, CallError> {
        let contents = {
            let node_state = self.node_state.lock();
            let local = node_state.allocs.get(&alloc).ok_or_else(|| CallError::NotFound("it is not here".into()))?;
            if !local.progress.status.is_final() {
                return Err(failed("it is still running"));
            }
            self.data_checker.lock().read(&node_state.disk_path(alloc)).cloned()
        };
        send_archive(&contents.ok_or_else(|| CallError::NotFound("it has no folders".into()))?, link).await
    }
}

/// Returns `None` if the data is gone for good.
async fn fetch(uplink: &Uplink, alloc_id: AllocId, previous: AllocId) -> Result<Option<Contents>, CallError> {
    let mut link = match uplink.fetch_disk(alloc_id, previous).await {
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

async fn fetch_with_retries(
    uplink: &Uplink,
    alloc_id: AllocId,
    previous: AllocId,
) -> Result<Option<Contents>, CallError> {
    for _ in 1..TRIES_MAX {
        match fetch(uplink, alloc_id, previous).await {
            Err(_) => sleep(RETRY_DELAY).await,
            outcome => return outcome,
        }
    }
    fetch(uplink, alloc_id, previous).await
}

/// Gives the allocation the disk of its latest predecessor that has one, or fails it.
pub(super) async fn take_over_disk(node_state: &Mutex<NodeState>, uplink: &Uplink, alloc_id: AllocId) {
    let Some(previous_allocs) =
        node_state.lock().allocs.get(&alloc_id).map(|local| local.assignment.previous_allocs.clone())
    else {
        return;
    };
    let data_checker = node_state.lock().data_checker.clone();
    let own = node_state.lock().disk_path(alloc_id);
    let mut is_left_behind = false;
    for (previous, node) in previous_allocs {
        if !node_state.lock().allocs.get(&alloc_id).is_some_and(NodeAlloc::may_start) {
            return;
        }
        let is_taken = if node == uplink.node_id() {
            let old = node_state.lock().disk_path(previous);
            data_checker.lock().rename(&old, &own)
        } else {
            let Ok(found) = fetch_with_retries(uplink, alloc_id, previous).await else {
                return node_state.lock().end(alloc_id, AllocStatus::Failed);
            };
            found.map(|contents| data_checker.lock().replace(&own, contents)).is_some()
        };
        is_left_behind = !is_taken;
        if is_taken {
            break;
        }
    }
    if let Some(local) = node_state.lock().allocs.get_mut(&alloc_id) {
        local.disk = Disk::InPlace { is_left_behind };
    }
}
