//! What the leader gives a node for a task.

use std::sync::Arc;

use drover_model::input::{Input, InputAnswer};
use drover_model::job::{Identity, Texts};
use drover_model::variable::VariableKey;
use drover_model::{AllocId, EvalId, Job, NodeId};
use drover_protocol::workload::{Watch, WatchUpdate};
use drover_state::{Command, VariableCommand};
use serde_json::json;

use super::world::World;
use crate::rpc::variable_watches::Watches;
use crate::rpc::workloads::sign;

/// A running allocation with the tasks `t` and `u`, its node, and another.
fn running() -> (World, AllocId, [NodeId; 2]) {
    let mut world = World::cluster(1, 1, 2);
    let tasks = ["t", "u"].map(|name| json!({"Name": name, "Driver": "raw_exec", "Identity": {"Env": true}}));
    let group = json!({"Name": "g", "Tasks": tasks});
    // The checker reads each job's rules from its meta.
    let job = json!({"ID": "j", "Meta": {"rack": "", "distinct": "true"}, "TaskGroups": [group]});
    let job = Arc::new(Job::from_json(&job).unwrap());
    let eval = EvalId::from_bits(1);
    world.write(&Command::RegisterJob { job, source: None, expected: None, eval });
    world.until("it runs", |world| world.state().allocs(..).any(|alloc| alloc.has_started()));
    let state = world.state();
    let (alloc, own) = state.allocs(..).map(|alloc| (alloc.id, alloc.node)).next().unwrap();
    let other = state.nodes(..).map(|node| node.id()).find(|&node| node != own).unwrap();
    (world, alloc, [own, other])
}

fn put(world: &mut World, path: &str, word: &str) {
    world.ask_leader(|server| {
        let key = VariableKey::new("default", path);
        let items = Texts::from([("word".into(), word.into())]);
        async move {
            let items = server.encrypt(&key, &items).await?;
            server.write(Command::Variables(VariableCommand::Put { key, items, expected: None, holder: None })).await
        }
    });
}

/// A summary of each update: its watch ids and its answer.
fn summarize(updates: Vec<WatchUpdate>) -> Vec<String> {
    let said = |answer| match answer {
        InputAnswer::Found(list) if list.is_array() => format!("{} listed", list.as_array().unwrap().len()),
        InputAnswer::Found(found) => found["Items"]["word"].to_string(),
        InputAnswer::Absent => "absent".into(),
        InputAnswer::Denied(_) => "denied".into(),
        InputAnswer::Unreachable(why) => why,
    };
    let summarize = |word| match word {
        WatchUpdate::Of(id, answer) => format!("{id} {}", said(answer)),
        WatchUpdate::OfAll(ids, answer) => format!("{ids:?} {}", said(answer)),
        WatchUpdate::Pong => "pong".into(),
    };
    updates.into_iter().map(summarize).collect()
}

#[test]
fn a_change_is_sent_once_for_all_the_tasks_that_may_read_it_and_for_no_other() {
    let (mut world, alloc, [own, _]) = running();
    let server = world.server(0).unwrap().clone();
    let mut watches = Watches::new(&server, own);
    let variable = |path: &str| Input::Variable { namespace: "default".into(), path: path.into() };
    let common = variable("nomad/jobs/j");
    let private = variable("nomad/jobs/j/g/t");
    let list = Input::Variables { namespace: "default".into(), prefix: "nomad/jobs/j/g".into() };

    let readers = [&common, &private, &list].into_iter().flat_map(|input| ["t", "u"].map(|task| (input, task)));
    let begin = |(id, (input, task)): (u64, (&Input, &str))| {
        summarize(watches.begin(
            &world.state(),
            id,
            Watch { alloc, task: task.into(), input: input.clone(), shares: true },
        ))
    };
    let first: Vec<_> = (0..).zip(readers).flat_map(begin).collect();
    assert_eq!(first, ["[0] absent", "[1] absent", "[2] absent", "[3] denied", "[4] 0 listed", "[5] 0 listed"]);

    put(&mut world, "nomad/jobs/j", "both");
    assert_eq!(summarize(watches.changed(&world.state(), false)), [r#"[0, 1] "both""#]);
    put(&mut world, "nomad/jobs/j/g/t", "one");
    assert_eq!(summarize(watches.changed(&world.state(), false)), [r#"[2] "one""#, "[4] 1 listed"]);
    assert_eq!(summarize(watches.changed(&world.state(), true)), [""; 0]);
}

#[test]
fn a_node_is_answered_only_for_its_own_allocations_and_their_declared_identities() {
    let (mut world, alloc, [own, other]) = running();
    let mut signs =
        |node, name| world.ask(0, |server| async move { sign(&server, node, alloc, "t", name).await.is_ok() });
    assert!(signs(own, Identity::DEFAULT) && !signs(other, Identity::DEFAULT) && !signs(own, Identity::FOR_VAULT));
    let input = Input::Variable { namespace: "default".into(), path: "nomad/jobs/j".into() };
    let watch = Watch { alloc, task: "t".into(), input, shares: true };
    let server = world.server(0).unwrap();
    let ask = |node| summarize(Watches::new(&server, node).begin(&world.state(), 0, watch.clone()));
    assert_eq!([ask(own), ask(other)], [["[0] absent"], ["[0] denied"]]);
}
