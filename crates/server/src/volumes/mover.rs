//! Runs one move: prepares its targets, stops the users, copies the data through the leader, and verifies it.

use std::sync::Arc;
use std::time::Duration;

use drover_model::alloc::Alloc;
use drover_model::job::JobKind;
use drover_model::volume::{MoveStage, VolumeMove};
use drover_model::{Mib, MoveId, VolumeId};
use drover_protocol::call::Call;
use drover_state::{Command, State, VolumeCommand};
use futures_util::TryStreamExt;
use serde::Serialize;

use super::RETRY_DELAY;
use super::calls::{TransferError, VolumeFiles, call};
use crate::leader::LeaderState;
use crate::{Server, ServerError};

/// How often a move restarts after a broken connection. An agent's restart uses one try.
const TRIES_MAX: u32 = 5;
/// How long a node has to report the volume that it has just created.
const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct MoveProgress {
    pub step: MoveStep,
    pub copied_bytes: u64,
    /// The files' size on disk, which only approximates the bytes sent.
    pub total_bytes: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum MoveStep {
    #[default]
    Preparing,
    Queued,
    Stopping,
    Copying,
    Verifying,
}

#[derive(Debug, thiserror::Error)]
enum MoveError {
    #[error(transparent)]
    Transfer(#[from] TransferError),
    #[error("the volume {0:?} on the other node is not empty")]
    NotEmpty(String),
    #[error("it needs {needed}, and the other node has {free} free")]
    NoSpace { needed: Mib, free: Mib },
    #[error("the copy of {0:?} differs from the original, so something else writes to it or a disk is failing")]
    Differs(String),
}

impl From<ServerError> for MoveError {
    fn from(error: ServerError) -> Self {
        Self::Transfer(error.into())
    }
}

struct Mover<'a> {
    server: &'a Server,
    leader: &'a LeaderState,
    order: Arc<VolumeMove>,
}

impl Drop for Mover<'_> {
    fn drop(&mut self) {
        self.leader.transfers.progress.lock().remove(&self.order.id);
    }
}

/// Runs a move, and returns the command that ends it unless it has already ended.
pub(super) async fn run_move(server: &Server, leader: &LeaderState, id: MoveId) -> Option<VolumeCommand> {
    let order = server.fsm.state().volume_move(id)?.clone();
    let nodes = [order.from, order.to];
    let cannot_finish = move |state: &Arc<State>| {
        !state.volume_move(id).is_some_and(|volume_move| volume_move.is_active())
            || nodes.iter().any(|&node| !state.node_is_up(node))
    };
    let mover = Mover { server, leader, order };
    let failure = tokio::select! {
        biased;
        () = server.until(cannot_finish) => {
            let state = server.fsm.state();
            let down = nodes.into_iter().find(|&node| !state.node_is_up(node))?;
            format!("node {} went down", state.node(down).map_or_else(|| down.short(), |node| node.info.name.clone()))
        }
        outcome = mover.run_with_retries() => match outcome {
            Ok(()) => return Some(VolumeCommand::CompleteMove(id)),
            Err(error) => error.to_string(),
        },
    };
    tracing::warn!("the move {} of a volume has failed: {failure}", id.short());
    Some(VolumeCommand::FailMove(id, failure))
}

impl Mover<'_> {
    async fn run_with_retries(&self) -> Result<(), MoveError> {
        let mut tries = 0;
        loop {
            match self.attempt().await {
                // These retries are unlimited: the node either reconnects soon or is marked down, which fails the move.
                Err(MoveError::Transfer(TransferError::Server(_))) => {}
                Err(MoveError::Transfer(TransferError::Link(_) | TransferError::Silent)) if tries < TRIES_MAX => {
                    tries += 1
                }
                outcome => return outcome,
            }
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }

    async fn attempt(&self) -> Result<(), MoveError> {
        let id = self.order.id;
        let is_preparing = self
            .server
            .fsm
            .state()
            .volume_move(id)
            .is_some_and(|volume_move| volume_move.stage == MoveStage::Preparing);
        let mut total_bytes = 0;
        for &(source, target) in &self.order.volumes {
            total_bytes += self.files(source)?.measure().await?.bytes;
            if is_preparing {
                self.prepare(target, total_bytes).await?;
            }
        }
        self.report(|progress| *progress = MoveProgress { step: MoveStep::Queued, copied_bytes: 0, total_bytes });
        let _permit = self.leader.transfers.copies.acquire().await;
        if is_preparing {
            // Wait for batch and system users first, so that services are not down while those finish.
            self.await_users(|state, alloc| state.group_of(alloc).is_some_and(|(kind, _)| kind != JobKind::Service))
                .await;
            self.leader.write(Command::Volume(VolumeCommand::BeginCopy(id))).await?;
        }
        self.report(|progress| progress.step = MoveStep::Stopping);
        self.await_users(|_, _| true).await;
        for &(source, target) in &self.order.volumes {
            self.copy(source, target).await?;
        }
        Ok(())
    }

    /// Creates and checks a target, so that predictable failures happen before any user is stopped.
    async fn prepare(&self, target: VolumeId, bytes: u64) -> Result<(), MoveError> {
        let missing = {
            let state = self.server.fsm.state();
            state.volume(target).filter(|_| state.nodes_offering(target).next().is_none()).cloned()
        };
        if let Some((name, volume)) = missing.and_then(|volume| Some((volume.name.clone(), volume.dynamic()?.clone())))
        {
            call(self.server, self.order.to, Call::PutVolume { name, volume }).await?;
            let described = self.server.until(move |state| state.nodes_offering(target).next().is_some());
            tokio::time::timeout(DESCRIBE_TIMEOUT, described).await.map_err(|_| TransferError::Silent)?;
        }
        let usage = self.files(target)?.discard().await?;
        if !usage.is_empty {
            return Err(MoveError::NotEmpty(self.name(target)));
        }
        let free = self.reserve_space(usage.free_bytes, bytes);
        if free < bytes {
            return Err(MoveError::NoSpace { needed: Mib(bytes.div_ceil(1 << 20)), free: Mib(free >> 20) });
        }
        Ok(())
    }

    /// Returns what other moves to the same node leave of `free`. If that is enough, this move's `bytes` are reserved.
    fn reserve_space(&self, free: u64, bytes: u64) -> u64 {
        let state = self.server.fsm.state();
        let mut progress = self.leader.transfers.progress.lock();
        let is_other_move =
            |id: MoveId| id != self.order.id && state.volume_move(id).is_some_and(|other| other.to == self.order.to);
        let other_moves = progress.iter().filter(|(id, _)| is_other_move(**id));
        let free = free
            .saturating_sub(other_moves.map(|(_, other)| other.total_bytes.saturating_sub(other.copied_bytes)).sum());
        if bytes <= free {
            progress.entry(self.order.id).or_default().total_bytes = bytes;
        }
        free
    }

    /// Waits until every user of the sources for which `counts` is true has stopped.
    async fn await_users(&self, counts: fn(&State, &Alloc) -> bool) {
        let order = self.order.clone();
        let have_stopped = move |state: &Arc<State>| {
            let mut users = order.volumes.iter().flat_map(|&(source, _)| state.allocs_using(source));
            users.all(|alloc| alloc.has_stopped() || !counts(state, alloc))
        };
        self.server.until(have_stopped).await;
    }

    async fn copy(&self, source: VolumeId, target: VolumeId) -> Result<(), MoveError> {
        let from = self.files(source)?;
        let to = self.files(target)?;
        if !to.discard().await?.is_empty {
            // An earlier attempt may have completed the copy. Existing files are never overwritten.
            self.report(|progress| progress.step = MoveStep::Verifying);
            let (original, found) = tokio::try_join!(biased; from.digest(), to.digest())?;
            return if original == found { Ok(()) } else { Err(MoveError::NotEmpty(self.name(target))) };
        }
        self.report(|progress| progress.step = MoveStep::Copying);
        let mut import = to.import(true).await?;
        let (sent, all_sent) = tokio::sync::oneshot::channel::<()>();
        let archive = from.export().await?.inspect_ok(move |bytes| {
            // The stream owns the sender, so its end wakes the receiver.
            let _ = &sent;
            self.report(|progress| progress.copied_bytes += bytes.len() as u64);
        });
        // Digest the original after the copy, to detect anything that wrote to it meanwhile.
        let original = async {
            all_sent.await.ok();
            self.report(|progress| progress.step = MoveStep::Verifying);
            from.digest().await
        };
        let (copied, original) = tokio::try_join!(biased; import.send(archive), original)?;
        if copied != original {
            return Err(MoveError::Differs(self.name(source)));
        }
        Ok(import.commit().await?)
    }

    fn files(&self, volume: VolumeId) -> Result<VolumeFiles, TransferError> {
        VolumeFiles::of(self.server, &self.server.fsm.state(), volume)
    }

    fn name(&self, volume: VolumeId) -> String {
        self.server.fsm.state().volume(volume).map(|volume| volume.name.clone()).unwrap_or_default()
    }

    fn report(&self, edit: impl FnOnce(&mut MoveProgress)) {
        edit(self.leader.transfers.progress.lock().entry(self.order.id).or_default());
    }
}
