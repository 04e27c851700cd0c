//! Relays a sticky disk from the node of an old allocation to the node of its replacement.

use std::time::Duration;

use bytes::Bytes;
use drover_model::alloc::Alloc;
use drover_model::job::JobKind;
use drover_model::node::NodeStatus;
use drover_model::{AllocId, NodeId};
use drover_protocol::LinkError;
use drover_protocol::call::{Call, CallError, CallResponder, CallSender, Output, Reply};
use drover_protocol::handshake::{Caller, Refusal};
use drover_state::State;

use crate::{Server, ServerError};

const RETRY_DELAY: Duration = Duration::from_secs(1);

/// The node of `previous`, if `alloc` is entitled to its data.
fn source_node(state: &State, alloc: &Alloc, previous: AllocId) -> Option<NodeId> {
    let (kind, group) = state.group_of(alloc).filter(|_| !alloc.has_ended())?;
    let must_migrate = kind == JobKind::Service && state.has_volume_records();
    let sources = state.disk_sources(alloc).into_iter().filter(|_| group.ephemeral_disk.migrate || must_migrate);
    sources.filter(|&(id, _)| id == previous).map(|(_, node)| node).next()
}

/// If `alloc` has been stopped, an error that does not say that the data is gone.
///
/// Its node may not know of the stop yet. If told that the data is gone, the node would start `alloc` on an empty disk,
/// which the next allocation would then inherit.
fn stopped_error(state: &State, alloc: AllocId) -> Option<CallError> {
    state.alloc(alloc).filter(|alloc| !alloc.is_live()).map(|_| CallError::Failed("it has been stopped".into()))
}

/// Whether `alloc` should keep waiting for `node`, which does not answer. A service waits as long as it would to be
/// placed.
fn is_worth_waiting(server: &Server, alloc: AllocId, node: NodeId) -> bool {
    let state = server.fsm.state();
    let Some((alloc, node)) = state.alloc(alloc).filter(|alloc| alloc.is_live()).zip(state.node(node)) else {
        return false;
    };
    let Some((kind, group)) = state.group_of(alloc) else { return false };
    // An allocation placed after the node went down has already waited, or a user has ended the wait.
    let was_placed_before = alloc.created.at < node.status_since;
    let may_return = kind == JobKind::Service
        && was_placed_before
        && server.now() < state.disk_wait_end(group, node)
        && state.claim_held_by(alloc.id).is_some();
    node.status == NodeStatus::Ready || may_return
}

/// Asks `node` for the data until it answers or the wait ends. Empty output on `link` keeps the caller waiting.
async fn open_source(
    server: &Server,
    link: &mut CallResponder,
    (alloc, previous): (AllocId, AllocId),
    node: NodeId,
) -> Result<Result<CallSender, CallError>, LinkError> {
    loop {
        match server.call(node, Call::SendDisk { alloc: previous }).await {
            Ok(source) => return Ok(Ok(source)),
            Err(ServerError::NodeAway(_)) if is_worth_waiting(server, alloc, node) => {}
            Err(ServerError::NodeAway(_)) => {
                let failure = stopped_error(&server.fsm.state(), alloc);
                return Ok(Err(failure.unwrap_or_else(|| CallError::NotFound("its node is down".into()))));
            }
            Err(error) => return Ok(Err(CallError::Failed(error.to_string()))),
        }
        link.send(&Reply::Output(Output::Stdout, Bytes::new())).await?;
        tokio::time::sleep(RETRY_DELAY).await;
    }
}

/// Streams the data of `previous` to the caller, which must be the node of `alloc`.
pub(crate) async fn relay(server: &Server, caller: Caller, alloc: AllocId, previous: AllocId) -> Result<(), LinkError> {
    let (node, failure) = {
        let state = server.fsm.state();
        let own = state.alloc(alloc).filter(|alloc| alloc.node == caller.key.node_id());
        (own.and_then(|alloc| source_node(&state, alloc, previous)), own.and_then(|_| stopped_error(&state, alloc)))
    };
    if let Some(failure) = failure {
        let mut alloc: CallResponder = caller.accept(()).await?;
        return alloc.send(&Reply::Failed(failure)).await;
    }
    let Some(node) = node else {
        return caller.refuse(Refusal::Unable("it is on another node, and is not due to this one".into())).await;
    };
    let allocs = (alloc, previous);
    let mut alloc: CallResponder = caller.accept(()).await?;
    let mut source = match open_source(server, &mut alloc, allocs, node).await? {
        Ok(source) => source,
        Err(error) => return alloc.send(&Reply::Failed(error)).await,
    };
    loop {
        let reply = tokio::select! {
            reply = source.recv() => reply?,
            _ = alloc.recv() => return Ok(()),
        };
        alloc.send(&reply).await?;
        if !matches!(reply, Reply::Output(..)) {
            return Ok(());
        }
    }
}
