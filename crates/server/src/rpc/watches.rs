//! Streams changes of the service catalog to nodes whose templates read it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use drover_model::Index;
use drover_model::input::{Input, InputAnswer};
use drover_protocol::LinkError;
use drover_protocol::handshake::Caller;
use drover_protocol::session::WATCH_SILENCE_MAX;
use drover_state::{Instance, State, Table};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};

use crate::Server;

const HEARTBEATS_PER_SILENCE: u32 = 3;

/// Serves one watch until leadership is lost, since a follower may be cut off and stale without knowing it.
pub(crate) async fn serve(server: &Server, caller: Caller, input: Input) -> Result<(), LinkError> {
    let (mut sender, mut receiver) = caller.accept::<_, Option<InputAnswer>, ()>(()).await?.split();
    let input = Arc::new(input);
    let mut leader = server.leader_state.subscribe();
    let mut last_sent = None;
    let mut heartbeat_at = Instant::now();
    while leader.borrow_and_update().is_some() {
        let state = server.fsm.state();
        let index = Some(modified(&state, &input));
        let is_changed = std::mem::replace(&mut last_sent, index) != index;
        let answer = is_changed
            .then(|| catalog(&state, &input).unwrap_or_else(|| InputAnswer::Denied("it is not served here".into())));
        drop(state);
        if is_changed || heartbeat_at <= Instant::now() {
            sender.send(&answer).await?;
            heartbeat_at = Instant::now() + WATCH_SILENCE_MAX / HEARTBEATS_PER_SILENCE;
        }
        let input = input.clone();
        tokio::select! {
            () = server.until(move |state| Some(modified(state, &input)) != last_sent) => {}
            Ok(()) = leader.changed() => {}
            _ = receiver.recv() => break,
            () = sleep_until(heartbeat_at) => {}
        }
    }
    Ok(())
}

fn modified(state: &State, input: &Input) -> Index {
    match input {
        Input::Service { namespace, name } => state.service_modified(namespace, name).max(state.restored()),
        _ => state.modified(Table::Services),
    }
}

/// The service catalog's answer for an input, or `None` if the input is not about the catalog.
pub fn catalog(state: &State, input: &Input) -> Option<InputAnswer> {
    Some(InputAnswer::Found(match input {
        Input::Service { namespace, name } => {
            state.instances_of(namespace, name).map(|listed| instance(state, listed)).collect()
        }
        Input::Services { namespace } => {
            let mut names = BTreeMap::<_, BTreeSet<_>>::new();
            for Instance { registration, .. } in state.instances().filter(|listed| *listed.job.namespace == **namespace)
            {
                names.entry(&registration.name).or_default().extend(&registration.endpoint.tags);
            }
            let names: Value =
                names.into_iter().map(|(name, tags)| json!({"ServiceName": name, "Tags": tags})).collect();
            json!([{"Services": names}])
        }
        _ => return None,
    }))
}

fn instance(state: &State, Instance { registration, job, alloc, node, .. }: &Instance) -> Value {
    let info = state.node(*node).map(|node| &node.info);
    let endpoint = &registration.endpoint;
    json!({
        "ID": registration.id,
        "ServiceName": registration.name,
        "NodeID": node,
        "NodeName": info.map(|info| &info.name),
        "Datacenter": info.map(|info| &info.datacenter),
        "JobID": job.id,
        "AllocID": alloc,
        "Tags": endpoint.tags,
        "Address": endpoint.address,
        "Port": endpoint.port,
        "Health": registration.health(),
    })
}
