//! What the leader gives a node for a task.

use std::sync::Arc;

use drover_model::input::{Answer, Input};
use drover_model::job::Identity;
use drover_model::{EvalId, Job};
use drover_protocol::workload::Watch;
use drover_state::Command;
use serde_json::json;

use super::world::World;
use crate::workloads::{look, sign};

#[test]
fn a_node_is_answered_only_for_its_own_allocations_and_their_declared_identities() {
    let mut world = World::cluster(1, 1, 2);
    let task = json!({"Name": "t", "Driver": "raw_exec", "Identity": {"Env": true}});
    let group = json!({"Name": "g", "Tasks": [task]});
    // The checker reads what to hold each job to from its meta.
    let job = json!({"ID": "j", "Meta": {"rack": "", "distinct": "true"}, "TaskGroups": [group]});
    let (job, eval) = (Arc::new(Job::from_json(&job).unwrap()), EvalId::from_bits(1));
    world.ask_leader(|server| {
        let command = Command::RegisterJob { job: job.clone(), source: None, expected: None, eval };
        async move { server.write(command).await }
    });
    world.until("it runs", |world| world.state().allocs(..).any(|alloc| alloc.has_started()));
    let state = world.state();
    let (alloc, own) = state.allocs(..).map(|alloc| (alloc.id, alloc.node)).next().unwrap();
    let other = state.nodes(..).map(|node| node.id()).find(|&node| node != own).unwrap();

    let mut signs =
        |node, name| world.ask(0, |server| async move { sign(&server, node, alloc, "t", name).await.is_ok() });
    assert!(signs(own, Identity::DEFAULT) && !signs(other, Identity::DEFAULT) && !signs(own, Identity::FOR_VAULT));
    let input = Input::Variable { namespace: "default".into(), path: "nomad/jobs/j".into() };
    let (watch, server) = (Watch { alloc, task: "t".into(), input }, world.server(0).unwrap());
    assert_eq!(look(&server, &state, own, &watch), Answer::Absent);
    assert!(matches!(look(&server, &state, other, &watch), Answer::Denied(_)));
}
