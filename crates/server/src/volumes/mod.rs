//! The leader's work on volume files: it runs moves, and cleans up after interrupted transfers.
//!
//! The pending work is all in the state and each step is idempotent, so a new leader simply starts again.

mod calls;
mod mover;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use drover_model::volume::{VolumeRecord, VolumeStatus};
use drover_model::{MoveId, VolumeId};
use drover_protocol::call::Call;
use drover_state::{Command, State, Table, Transfer, VolumeCommand};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

pub use self::calls::{Import, TransferError, VolumeFiles};
pub use self::mover::{MoveProgress, MoveStep};
use crate::leader::LeaderState;
use crate::{Server, ServerError};

/// How many moves copy data at once. The writers of queued moves keep running until their copy starts.
const COPIES_MAX: usize = 4;
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// The leader's in-memory state of transfers.
pub(crate) struct Transfers {
    /// The volumes for which a [`VolumeLock`] lives.
    locked: Mutex<BTreeSet<VolumeId>>,
    lock_dropped: Notify,
    progress: Mutex<BTreeMap<MoveId, MoveProgress>>,
    copies: Semaphore,
}

impl Default for Transfers {
    fn default() -> Self {
        Self {
            locked: Mutex::default(),
            lock_dropped: Notify::new(),
            progress: Mutex::default(),
            copies: Semaphore::new(COPIES_MAX),
        }
    }
}

/// Keeps allocations off a volume during an export or an import. If it is dropped without [`Self::release`], the leader
/// cleans up and unlocks the volume.
pub struct VolumeLock {
    leader: Arc<LeaderState>,
    volume: VolumeId,
}

impl VolumeLock {
    pub async fn release(self) -> Result<(), ServerError> {
        self.leader.write(Command::Volume(VolumeCommand::Unlock(self.volume))).await.map(drop)
    }
}

impl Drop for VolumeLock {
    fn drop(&mut self) {
        self.leader.transfers.locked.lock().remove(&self.volume);
        self.leader.transfers.lock_dropped.notify_one();
    }
}

impl Server {
    /// Keeps other requests, but not allocations, off a volume's files.
    pub fn reserve_volume(&self, volume: VolumeId) -> Result<VolumeLock, ServerError> {
        let leader = self.leader_state()?;
        if !leader.transfers.locked.lock().insert(volume) {
            return Err(ServerError::Invalid("the volume is being exported, imported or deleted already".into()));
        }
        Ok(VolumeLock { leader, volume })
    }

    pub async fn lock_volume(&self, volume: VolumeId, transfer: Transfer) -> Result<VolumeLock, ServerError> {
        let guard = self.reserve_volume(volume)?;
        self.write(Command::Volume(VolumeCommand::Lock(volume, transfer))).await?;
        Ok(guard)
    }

    /// How far this leader has got with a move.
    pub fn move_progress(&self, id: MoveId) -> Option<MoveProgress> {
        self.leader_state().ok()?.transfers.progress.lock().get(&id).copied()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Task {
    Move(MoveId),
    /// The volume is the target of a move that has failed, or is locked for a transfer that has ended.
    CleanUp(VolumeId),
    /// The volume's node has yet to record that the data has moved, or that the old copy is deleted.
    NotifyNode(VolumeId),
}

fn task_for(state: &State, volume: &VolumeRecord, locked: &BTreeSet<VolumeId>) -> Option<Task> {
    match volume.status {
        VolumeStatus::Moving(id) => Some(Task::Move(id)),
        VolumeStatus::Receiving(id) if state.volume_move(id).is_some_and(|volume_move| volume_move.is_active()) => None,
        VolumeStatus::Ready | VolumeStatus::Stale => Some(Task::NotifyNode(volume.id)),
        _ if locked.contains(&volume.id) => None,
        _ => Some(Task::CleanUp(volume.id)),
    }
}

pub(crate) async fn run(server: &Server, leader: &LeaderState) -> Result<(), ServerError> {
    let mut running = BTreeSet::new();
    let mut tasks = FuturesUnordered::new();
    loop {
        let state = server.fsm.state();
        let locked = leader.transfers.locked.lock().clone();
        let due: BTreeSet<_> = state.busy_volumes().filter_map(|volume| task_for(&state, volume, &locked)).collect();
        for task in due.into_iter().filter(|&task| running.insert(task)) {
            tasks.push(async move { (task, perform(server, leader, task).await) });
        }
        let seen = state.modified(Table::Volumes);
        drop(state);
        let has_work =
            move |state: &Arc<State>| state.modified(Table::Volumes) > seen && state.busy_volumes().next().is_some();
        tokio::select! {
            biased;
            Some((task, outcome)) = tasks.next() => {
                running.remove(&task);
                outcome?;
            }
            () = leader.transfers.lock_dropped.notified() => {}
            () = server.until(has_work) => {}
        }
    }
}

async fn perform(server: &Server, leader: &LeaderState, task: Task) -> Result<(), ServerError> {
    let command = match task {
        Task::Move(id) => mover::run_move(server, leader, id).await,
        Task::CleanUp(volume) if leader.transfers.locked.lock().contains(&volume) => return Ok(()),
        Task::CleanUp(volume) => clean_up(server, volume).await,
        Task::NotifyNode(volume) if notify_node(server, volume).await.is_some() => return Ok(()),
        Task::NotifyNode(_) => None,
    };
    let Some(command) = command else {
        tokio::time::sleep(RETRY_DELAY).await;
        return Ok(());
    };
    match leader.write(Command::Volume(command)).await {
        // A rejection means that a user has cancelled the move meanwhile.
        Ok(_) | Err(ServerError::Rejected(_)) => Ok(()),
        Err(ServerError::DiskFull | ServerError::Busy) => {
            tokio::time::sleep(RETRY_DELAY).await;
            Ok(())
        }
        Err(error) => Err(error),
    }
}

/// Returns `None` if the node has to be asked again later.
async fn notify_node(server: &Server, id: VolumeId) -> Option<()> {
    let volume = server.fsm.state().volume(id)?.clone();
    calls::call(server, volume.node()?, Call::MarkMoved { id, to: volume.moved_to }).await.ok()?;
    let described = server.until(move |state| state.volume(id).is_none_or(|volume| volume.is_node_in_sync()));
    tokio::time::timeout(RETRY_DELAY, described).await.ok().map(drop)
}

/// Returns `None` if the volume's node has to be asked again later.
async fn clean_up(server: &Server, id: VolumeId) -> Option<VolumeCommand> {
    let state = server.fsm.state();
    let volume = state.volume(id)?.clone();
    let is_offered = state.nodes_offering(id).next().is_some();
    let files = VolumeFiles::of(server, &state, id);
    let of_move = match volume.status {
        VolumeStatus::Receiving(of_move) => state.volume_move(of_move).cloned(),
        VolumeStatus::Importing if is_offered => {
            drop(state);
            return files.ok()?.discard().await.ok().map(|_| VolumeCommand::Unlock(id));
        }
        _ => return Some(VolumeCommand::Unlock(id)),
    };
    drop(state);
    let is_empty = !is_offered || files.ok()?.discard().await.ok()?.is_empty;
    let was_made_for_it = of_move.as_ref().is_some_and(|volume_move| volume_move.created == volume.created);
    if is_offered && is_empty && was_made_for_it {
        calls::call(server, volume.node()?, Call::DeleteVolume { id }).await.ok()?;
        // The record is removed with the node's next description. Until then its status keeps allocations off it.
        server.until(move |state| state.nodes_offering(id).next().is_none()).await;
    }
    // Files that were there before the move copied anything are not a stale copy.
    let was_copied_to = of_move.is_none_or(|volume_move| volume_move.has_copied);
    Some(VolumeCommand::Discarded { volume: id, is_empty: is_empty || !was_copied_to })
}
