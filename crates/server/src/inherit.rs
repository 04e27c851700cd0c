//! Carries an allocation's data from its node to that of the allocation which replaces it.

use drover_model::alloc::Alloc;
use drover_model::job::EphemeralDisk;
use drover_model::{AllocId, NodeId};
use drover_protocol::LinkError;
use drover_protocol::call::{Answering, Call, CallError, Reply};
use drover_protocol::handshake::{Caller, Refusal};
use drover_state::State;

use crate::Server;

/// How many allocations in a row may come to nothing before the data of the one ahead of them is given up.
const FOREBEARS_MAX: usize = 32;

fn disk<'a>(state: &'a State, alloc: &Alloc) -> Option<&'a EphemeralDisk> {
    Some(&state.version(alloc.revision)?.job.group(&alloc.group)?.ephemeral_disk)
}

/// The allocations that may hold the data of `heir`, from the one that it replaces back to the last that ran.
pub(crate) fn forebears(state: &State, heir: &Alloc) -> Vec<(AllocId, NodeId)> {
    if heir.previous.is_none() || !disk(state, heir).is_some_and(EphemeralDisk::is_kept) {
        return Vec::new();
    }
    let line = std::iter::successors(Some(heir), |alloc| Some(&**state.alloc(alloc.previous?)?));
    let line: Vec<_> = line.skip(1).take(FOREBEARS_MAX).collect();
    let count = line.iter().position(|alloc| alloc.has_started()).map_or(0, |last| last + 1);
    line[..count].iter().map(|alloc| (alloc.id, alloc.node)).collect()
}

/// A node gets only data that is due to an allocation of its own.
pub(crate) async fn relay(server: &Server, caller: Caller, heir: AllocId, forebear: AllocId) -> Result<(), LinkError> {
    let holder = {
        let state = server.machine.state();
        let migrates = |alloc: &Alloc| disk(&state, alloc).is_some_and(|disk| disk.migrate);
        let heir =
            state.alloc(heir).filter(|heir| heir.node == caller.key.node_id() && !heir.has_ended() && migrates(heir));
        let holder = heir.and_then(|heir| forebears(&state, heir).into_iter().find(|&(id, _)| id == forebear));
        holder.map(|(_, node)| (node, state.node_is_up(node)))
    };
    let Some((node, is_up)) = holder else {
        return caller.refuse(Refusal::Unable("that data is not due to this node".into())).await;
    };
    let mut heir: Answering = caller.accept(()).await?;
    if !is_up {
        return heir.send(&Reply::Failed(CallError::NotFound("its node is down".into()))).await;
    }
    let mut source = match server.call(node, Call::Pack { alloc: forebear }).await {
        Ok(source) => source,
        Err(error) => return heir.send(&Reply::Failed(CallError::Failed(error.to_string()))).await,
    };
    loop {
        let reply = tokio::select! {
            reply = source.recv() => reply?,
            _ = heir.recv() => return Ok(()),
        };
        heir.send(&reply).await?;
        if !matches!(reply, Reply::Output(..)) {
            return Ok(());
        }
    }
}
