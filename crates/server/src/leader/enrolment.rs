//! Decides whether a node may join the cluster, and with which name and pool.

use drover_model::trust::Enrolment;
use drover_model::{ALL_POOL, NodeId, Timestamp};
use drover_protocol::authority::{Issued, Role};
use drover_protocol::handshake::{Caller, JoinRequest, Refusal};
use drover_protocol::secret::digest;
use drover_protocol::session::NODES_PER_AGENT_MAX;
use drover_state::{Command, State, TrustCommand};

use super::LeaderState;
use crate::Server;

/// Issues a node its certificate, if it has joined before or may now.
pub(crate) async fn enrol(
    server: &Server,
    leader: &LeaderState,
    caller: &Caller,
    join_request: &JoinRequest,
) -> Result<Issued, Refusal> {
    let node = caller.key.node_id();
    let state = server.read().await?;
    let enrolment = decide_enrolment(&state, node, caller.is_server, join_request, server.now())?;
    let is_new = state.enrolment(node).is_none_or(|known| **known != enrolment);
    if is_new || state.rotations_missed(node) > 0 {
        leader.write(Command::Trust(TrustCommand::Enrol { node, enrolment })).await?;
    }
    if is_new {
        tracing::info!("node {:?} has joined, as {}", join_request.name, node.short());
    }
    Ok(server.authority()?.issue(Role::Node, &caller.key, server.now()).map_err(crate::ServerError::from)?)
}

fn decide_enrolment(
    state: &State,
    node: NodeId,
    is_server: bool,
    join_request: &JoinRequest,
    now: Timestamp,
) -> Result<Enrolment, Refusal> {
    let JoinRequest { secret, name, pool, node_count } = join_request;
    if pool == ALL_POOL || !(1..=NODES_PER_AGENT_MAX).contains(node_count) {
        return Err(Refusal::Unable(format!(
            "an agent is 1 to {NODES_PER_AGENT_MAX} nodes, in a pool other than {ALL_POOL:?}"
        )));
    }
    let asked = Enrolment { joined_as: name.clone(), pool: pool.clone(), node_name: None, node_count: *node_count };
    let allowed = match (state.enrolment(node), secret) {
        _ if is_server => asked,
        (Some(known), _) => Enrolment::clone(known),
        (None, None) => return Err(Refusal::NotEnrolled),
        (None, Some(secret)) => {
            let token =
                state.introduction(&digest(secret)).filter(|token| now < token.expires).ok_or(Refusal::BadToken)?;
            let node_count = if token.node_name.is_some() { 1 } else { asked.node_count };
            Enrolment {
                pool: token.pool.clone().unwrap_or(asked.pool),
                node_name: token.node_name.clone(),
                node_count,
                ..asked
            }
        }
    };
    check(&allowed, name, pool, *node_count)?;
    Ok(allowed)
}

/// Checks that a node has the pool, name and node count that it enrolled with.
pub(crate) fn check(allowed: &Enrolment, name: &str, pool: &str, node_count: u32) -> Result<(), Refusal> {
    let terms = [
        ("the node pool", &*allowed.pool, pool),
        ("the name", allowed.node_name.as_deref().unwrap_or(name), name),
        ("the number of nodes", &allowed.node_count.to_string(), &node_count.to_string()),
    ];
    match terms.into_iter().find(|(_, allowed, asked)| allowed != asked) {
        Some((what, allowed, asked)) => {
            Err(Refusal::NotAsAgreed { what: what.into(), allowed: allowed.into(), asked: asked.into() })
        }
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use drover_model::trust::Introduction;

    use super::*;

    const NODE: NodeId = NodeId::from_bits(1);
    const SECRET: [u8; 32] = [7; 32];

    fn with(state: &mut State, command: TrustCommand) {
        state.apply(Timestamp(0), &Command::Trust(command)).unwrap();
    }

    /// A cluster with one token, for the pool `edge` until the time 100.
    fn cluster() -> State {
        let mut state = State::default();
        let introduction = Introduction { pool: Some("edge".into()), node_name: None, expires: Timestamp(100) };
        with(&mut state, TrustCommand::Introduce { token: digest(&SECRET), introduction });
        state
    }

    fn ask(state: &State, secret: Option<[u8; 32]>, pool: &str, now: i64) -> Result<Enrolment, Refusal> {
        decide_enrolment(
            state,
            NODE,
            false,
            &JoinRequest { secret, name: "oak".into(), pool: pool.into(), node_count: 1 },
            Timestamp(now),
        )
    }

    #[test]
    fn a_new_node_needs_a_live_token_for_its_pool() {
        let mut state = cluster();
        assert_eq!(ask(&state, Some(SECRET), "edge", 99).unwrap().pool, "edge");
        assert_eq!(ask(&state, None, "edge", 99), Err(Refusal::NotEnrolled));
        assert_eq!(ask(&state, Some([8; 32]), "edge", 99), Err(Refusal::BadToken));
        assert_eq!(ask(&state, Some(SECRET), "edge", 100), Err(Refusal::BadToken));
        assert!(matches!(ask(&state, Some(SECRET), "core", 99), Err(Refusal::NotAsAgreed { .. })));
        with(&mut state, TrustCommand::Revoke { token: digest(&SECRET) });
        assert_eq!(ask(&state, Some(SECRET), "edge", 99), Err(Refusal::BadToken));
    }

    #[test]
    fn a_node_that_has_joined_needs_no_token_and_keeps_its_pool() {
        let mut state = cluster();
        let enrolment = ask(&state, Some(SECRET), "edge", 0).unwrap();
        with(&mut state, TrustCommand::Enrol { node: NODE, enrolment: enrolment.clone() });
        assert_eq!(ask(&state, Some(SECRET), "edge", 1000), Ok(enrolment.clone()));
        assert_eq!(ask(&state, None, "edge", 1000), Ok(enrolment));
        assert!(matches!(ask(&state, None, "core", 1000), Err(Refusal::NotAsAgreed { .. })));
    }
}
