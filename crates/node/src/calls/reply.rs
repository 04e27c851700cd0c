//! The node's end of a call.

use drover_protocol::call::{CallError, Input, Reply};
use drover_protocol::{LinkError, Receiver, Sender};

pub(super) type Replies = Sender<Reply>;

/// The last reply to send, or why the call ended early.
pub(super) type CallResult = Result<Reply, Interrupted>;

pub(super) enum Interrupted {
    Failed(CallError),
    HungUp,
}

impl From<CallError> for Interrupted {
    fn from(error: CallError) -> Self {
        Self::Failed(error)
    }
}

impl From<LinkError> for Interrupted {
    fn from(_: LinkError) -> Self {
        Self::HungUp
    }
}

/// Drops `serving` if the caller hangs up, which a call that only sends would not notice while it has nothing to send.
pub(super) async fn until_hung_up(
    mut inputs: Receiver<Input>,
    serving: impl Future<Output = CallResult>,
) -> CallResult {
    tokio::select! {
        result = serving => result,
        () = async { while inputs.recv().await.is_ok() {} } => Err(Interrupted::HungUp),
    }
}
