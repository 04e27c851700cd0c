//! How the rest of the node talks to the manager.

use std::path::PathBuf;

use drover_model::AllocId;
use drover_protocol::call::{CallError, NodeMeta};
use drover_protocol::uplink::Assigned;
use drover_storage::VolumeEdit;
use tokio::sync::{mpsc, oneshot};

use crate::alloc_runner::AllocHandle;
use crate::meta::MetaChanges;

const COMMANDS_QUEUED_MAX: usize = 16;

type Reply<T> = oneshot::Sender<Result<T, CallError>>;

pub(crate) enum Command {
    Assigned(Assigned),
    Find(AllocId, Reply<AllocHandle>),
    List(oneshot::Sender<Vec<AllocHandle>>),
    ApplyMeta(MetaChanges, Reply<NodeMeta>),
    EditVolume(VolumeEdit, Reply<Option<PathBuf>>),
    Collect(Option<AllocId>, Reply<Vec<oneshot::Receiver<()>>>),
    StopAll(oneshot::Sender<()>),
}

#[derive(Clone)]
pub(crate) struct ManagerHandle(mpsc::Sender<Command>);

impl ManagerHandle {
    pub(crate) fn new() -> (Self, mpsc::Receiver<Command>) {
        let (sender, receiver) = mpsc::channel(COMMANDS_QUEUED_MAX);
        (Self(sender), receiver)
    }

    /// Returns once the assignments are queued, so that any later command sees them.
    pub(crate) async fn assign(&self, assigned: Assigned) {
        self.0.send(Command::Assigned(assigned)).await.ok();
    }

    pub(crate) async fn find(&self, id: AllocId) -> Result<AllocHandle, CallError> {
        self.ask(|reply| Command::Find(id, reply)).await?
    }

    /// Every allocation that has not been collected, finished or not.
    pub(crate) async fn allocs(&self) -> Result<Vec<AllocHandle>, CallError> {
        self.ask(Command::List).await
    }

    pub(crate) async fn apply_meta(&self, changes: MetaChanges) -> Result<NodeMeta, CallError> {
        self.ask(|reply| Command::ApplyMeta(changes, reply)).await?
    }

    /// Returns the directory of a deleted volume. The caller erases it, since that may take longer than the manager can wait.
    pub(crate) async fn edit_volume(&self, edit: VolumeEdit) -> Result<Option<PathBuf>, CallError> {
        self.ask(|reply| Command::EditVolume(edit, reply)).await?
    }

    /// Returns once a finished allocation has been collected. Without one, it collects all that keep no sticky disk.
    pub(crate) async fn collect(&self, alloc: Option<AllocId>) -> Result<(), CallError> {
        // Each receiver resolves when its sender is dropped with the allocation's entry.
        futures_util::future::join_all(self.ask(|reply| Command::Collect(alloc, reply)).await??).await;
        Ok(())
    }

    pub(crate) async fn stop_all(&self) {
        self.ask(Command::StopAll).await.ok();
    }

    async fn ask<T>(&self, command: impl FnOnce(oneshot::Sender<T>) -> Command) -> Result<T, CallError> {
        let (reply, replied) = oneshot::channel();
        self.0.send(command(reply)).await.ok();
        replied.await.map_err(|_| CallError::Failed("the node is stopping".into()))
    }
}
