//! Calls that work on a volume's files, made to a node that offers the volume.

use std::time::Duration;

use bytes::Bytes;
use drover_model::{Format, NodeId, VolumeId};
use drover_protocol::call::{Call, CallError, CallSender, Input, Reply, VolumeAction, VolumeUsage};
use drover_protocol::{LinkError, Receiver, Sender};
use drover_state::State;
use tokio::time::timeout;

use crate::{Server, ServerError};

/// A busy node sends an empty reply every ten seconds.
const SILENCE_MAX: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum TransferError {
    #[error("no node that offers the volume is up and runs this release")]
    NoNode,
    #[error(transparent)]
    Server(#[from] ServerError),
    #[error("the connection to a node was lost: {0}")]
    Link(#[from] LinkError),
    #[error("a node went silent")]
    Silent,
    #[error("a node's reply does not fit the request")]
    Unexpected,
    #[error(transparent)]
    Node(#[from] CallError),
}

/// The next reply that is not a keep-alive.
async fn next(replies: &mut Receiver<Reply>) -> Result<Reply, TransferError> {
    loop {
        match timeout(SILENCE_MAX, replies.recv()).await.map_err(|_| TransferError::Silent)?? {
            Reply::Output(_, bytes) if bytes.is_empty() => {}
            Reply::Failed(error) => return Err(error.into()),
            reply => return Ok(reply),
        }
    }
}

/// A call that has one answer.
pub(super) async fn call(server: &Server, node: NodeId, call: Call) -> Result<Reply, TransferError> {
    let (_inputs, mut replies) = server.call(node, call).await?.split();
    next(&mut replies).await
}

/// The files of one volume, on one node.
pub struct VolumeFiles {
    server: Server,
    node: NodeId,
    id: VolumeId,
}

impl VolumeFiles {
    pub fn of(server: &Server, state: &State, id: VolumeId) -> Result<Self, TransferError> {
        let can_answer = |&id: &NodeId| {
            state.node_is_up(id) && state.node(id).is_some_and(|node| node.info.format() >= Format::Three)
        };
        let node = state.nodes_offering(id).find(can_answer).ok_or(TransferError::NoNode)?;
        Ok(Self { server: server.clone(), node, id })
    }

    async fn ask(&self, action: VolumeAction) -> Result<Reply, TransferError> {
        call(&self.server, self.node, Call::Volume { id: self.id, action }).await
    }

    async fn open(&self, action: VolumeAction) -> Result<CallSender, TransferError> {
        Ok(self.server.call(self.node, Call::Volume { id: self.id, action }).await?)
    }

    async fn usage_after(&self, action: VolumeAction) -> Result<VolumeUsage, TransferError> {
        match self.ask(action).await? {
            Reply::Volume(usage) => Ok(usage),
            _ => Err(TransferError::Unexpected),
        }
    }

    pub(super) async fn measure(&self) -> Result<VolumeUsage, TransferError> {
        self.usage_after(VolumeAction::Measure).await
    }

    /// Removes the leftovers of an interrupted import.
    pub async fn discard(&self) -> Result<VolumeUsage, TransferError> {
        self.usage_after(VolumeAction::Discard).await
    }

    pub(super) async fn digest(&self) -> Result<[u8; 32], TransferError> {
        match self.ask(VolumeAction::Digest).await? {
            Reply::Digest(digest) => Ok(digest),
            _ => Err(TransferError::Unexpected),
        }
    }

    pub async fn erase(&self) -> Result<(), TransferError> {
        self.ask(VolumeAction::Erase).await.map(drop)
    }

    /// The volume as a tar archive. An error is the stream's last item.
    pub async fn export(
        &self,
    ) -> Result<impl futures_util::Stream<Item = Result<Bytes, TransferError>> + Send + use<>, TransferError> {
        let link = self.open(VolumeAction::Export).await?.split();
        Ok(futures_util::stream::try_unfold(link, |(inputs, mut replies)| async move {
            match next(&mut replies).await? {
                Reply::Output(_, bytes) => Ok(Some((bytes, (inputs, replies)))),
                Reply::Done => Ok(None),
                _ => Err(TransferError::Unexpected),
            }
        }))
    }

    /// Starts an import. Set `trusted` only for an archive from [`Self::export`].
    pub async fn import(&self, trusted: bool) -> Result<Import, TransferError> {
        let (inputs, replies) = self.open(VolumeAction::Import { trusted }).await?.split();
        Ok(Import { inputs, replies })
    }
}

/// An import in progress. Dropping it before [`Self::commit`] leaves the volume unchanged.
pub struct Import {
    inputs: Sender<Input>,
    replies: Receiver<Reply>,
}

impl Import {
    /// Sends the whole archive, and returns the digest of the unpacked files.
    pub async fn send<E: From<TransferError>>(
        &mut self,
        archive: impl futures_util::Stream<Item = Result<Bytes, E>>,
    ) -> Result<[u8; 32], E> {
        let Self { inputs, replies } = self;
        let sending = async {
            let mut archive = Box::pin(archive);
            // When a send fails the node has hung up, and its last reply says why.
            while let Some(bytes) = futures_util::TryStreamExt::try_next(&mut archive).await?
                && inputs.send(&Input::Stdin(bytes)).await.is_ok()
            {}
            drop(archive);
            inputs.send(&Input::CloseStdin).await.ok();
            std::future::pending().await
        };
        tokio::select! {
            biased;
            reply = next(replies) => match reply? {
                Reply::Digest(digest) => Ok(digest),
                _ => Err(TransferError::Unexpected.into()),
            },
            failure = sending => failure,
        }
    }

    pub async fn commit(mut self) -> Result<(), TransferError> {
        self.inputs.send(&Input::Commit).await?;
        next(&mut self.replies).await.map(drop)
    }
}
