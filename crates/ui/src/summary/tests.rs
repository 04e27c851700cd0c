//! The summary against a state that commands and plans have made.

use drover_model::alloc::progress::{AllocReport, AllocStatus, Progress};
use drover_model::job::Target;
use drover_model::node::{DriverHealth, NodeInfo};
use drover_model::{EvalId, Job, Mhz, Mib, NodeId};
use drover_scheduler::Scheduler;
use drover_state::Command;
use fastrand::Rng;
use serde_json::json;

use super::*;
use crate::condition::{Class, Condition, NodeCondition};

const NOW: Timestamp = Timestamp(1);

/// Applies `command` if it can be, and then every plan that follows.
fn settle(state: &mut State, command: &Command) {
    state.apply(NOW, command).ok();
    while let Some(plan) = Scheduler::new(state, state.index().0).next_plan(state, NOW) {
        state.apply(NOW, &Command::Plan(plan)).unwrap();
    }
}

fn node(number: u128, rack: &str) -> Command {
    let id = NodeId::from_bits(number);
    let name = format!("n{number}");
    let mut info = NodeInfo { id, name, pool: "default".into(), datacenter: "dc1".into(), ..NodeInfo::default() };
    info.meta.extend((!rack.is_empty()).then(|| ("rack".into(), rack.into())));
    info.drivers.insert("raw_exec".into(), DriverHealth::Healthy);
    info.capacity.cpu = Mhz(1000);
    info.capacity.memory = Mib(1000);
    info.capacity.disk = Mib(100_000);
    Command::NodesUp(vec![Arc::new(info)])
}

/// A job whose allocations each take three tenths of a node.
fn job(state: &State, name: &str, count: u32) -> Command {
    let resources = json!({"CPU": 100, "MemoryMB": 300});
    let task = json!({"Name": "t", "Driver": "raw_exec", "Config": {"command": "x"}, "Resources": resources});
    let job = Job::from_json(&json!({"ID": name, "TaskGroups": [{"Name": "g", "Count": count, "Tasks": [task]}]}));
    let eval = EvalId::from_bits(state.index().0.into());
    Command::RegisterJob { job: Arc::new(job.unwrap()), source: None, expected: None, eval }
}

fn reports(state: &State, mut status: impl FnMut() -> AllocStatus) -> Command {
    let report = |alloc| AllocReport { alloc, progress: Progress { status: status(), ..Progress::default() } };
    Command::Reports(state.allocs(..).map(|alloc| alloc.id).map(report).collect())
}

fn summary_of(state: &State) -> ClusterSummary {
    let mut summary = ClusterSummary::default();
    summary.follow(&Arc::new(state.clone()));
    summary
}

#[test]
fn it_sums_resources_and_lists_trouble_first() {
    let mut state = State::default();
    for command in [node(10, "r1"), node(2, "r1"), node(3, "")].iter() {
        settle(&mut state, command);
    }
    settle(&mut state, &Command::NodesDown(vec![NodeId::from_bits(3)]));
    for (name, count) in [("api", 2), ("web", 9)] {
        let command = job(&state, name, count);
        settle(&mut state, &command);
    }
    let command = reports(&state, || AllocStatus::Running);
    settle(&mut state, &command);

    let ClusterSummary { nodes, jobs, .. } = &summary_of(&state);
    assert_eq!(Vec::from_iter(nodes.members(&nodes.all).map(|entry| &entry.node.info.name)), ["n3", "n2", "n10"]);
    assert_eq!((nodes.all.used.memory, nodes.all.capacity.memory), (Mib(1800), Mib(2000)));
    assert_eq!((nodes.all.count(NodeCondition::Down), nodes.all.tenths[9]), (1, 2));
    let listed = Class::ALL.iter().flat_map(|&class| jobs.of(&["default"], class)).map(|(is, job)| (*is, &*job.id));
    assert_eq!(Vec::from_iter(listed), [(Condition::Unplaced, "web"), (Condition::Running, "api")]);
}

#[test]
fn a_summary_that_follows_changes_equals_a_fresh_one() {
    let rack = Target::Meta("rack".into());
    for seed in 0..10 {
        let mut rng = Rng::with_seed(seed);
        let mut state = State::default();
        let mut kept = ClusterSummary::default();
        for _ in 0..60 {
            let number = rng.u128(..5);
            let statuses = [AllocStatus::Running, AllocStatus::Running, AllocStatus::Running, AllocStatus::Failed];
            let command = match rng.u32(..10) {
                0..3 => node(number, ["r1", "r2", ""][rng.usize(..3)]),
                3 => Command::NodesDown(vec![NodeId::from_bits(number)]),
                4 => Command::PurgeNode(NodeId::from_bits(number)),
                5..8 => job(&state, &format!("j{number}"), rng.u32(..4)),
                _ => reports(&state, || statuses[rng.usize(..4)]),
            };
            settle(&mut state, &command);
            if rng.bool() {
                kept.follow(&Arc::new(state.clone()));
                let fresh = summary_of(&state);
                assert_eq!(kept.jobs, fresh.jobs, "with seed {seed}");
                assert_eq!((&kept.nodes.all, &kept.nodes.meta_keys), (&fresh.nodes.all, &fresh.nodes.meta_keys));
                assert_eq!(*kept.nodes.grouped_by(&rack), *fresh.nodes.grouped_by(&rack), "with seed {seed}");
            }
        }
    }
}
