//! What `why` says.

use drover_model::Mib;
use drover_model::alloc::event::{Exit, TaskEvent, TaskEventKind};
use drover_model::alloc::progress::{AllocStatus, Progress, TaskState};
use drover_state::Command;
use insta::assert_snapshot;
use serde_json::json;

use super::fixtures::{job, key, node, node_id, service};
use super::world::World;
use crate::Explainer;

#[test]
fn each_rule_is_shown_with_its_line_the_nodes_it_rules_out_and_what_would_help() {
    let describe = |index: u32| {
        let (meta, gib) = match index {
            0..2 => ("role=api rank=pet", 6),
            2..20 => ("role=api rank=cattle", 16),
            20..1120 => ("role=db", 16),
            _ => ("", 16),
        };
        let mut info = node(&format!("web-{index}"), meta);
        info.capacity.memory = Mib(gib * 1024);
        info.into()
    };
    let mut world = World::new(&[]);
    world.command(&Command::NodesUp((0..1200).map(describe).collect()));
    world.submit(&service("api").count(3).memory(8192).on("role", "api").on("rank", "pet"));
    assert_snapshot!(world.why("api"));
    let why = Explainer::default().explain(&world.state, &key("api"), None, world.now);
    assert!(!why.all_running());
    assert_eq!(why.groups[0].unplaced.as_ref(), world.record("api").backlog.unplaced.first());
}

#[test]
fn a_key_that_no_node_has_gets_a_suggestion() {
    let mut world = World::new(&["a rack=r1", "b rack=r2"]);
    world.submit(&service("typo").on("rakc", "r1"));
    world.submit(&service("family").on("kernel.name", "linux"));
    world.submit(&service("novel").on("colour", "red"));
    let advice = |job| world.record(job).backlog.unplaced[0].filters[0].unknown_keys[0].to_string();
    assert_eq!(advice("typo"), "No node has meta.rakc. Did you mean meta.rack?");
    assert_eq!(advice("family"), "No node has meta.kernel.name. Did you mean attr.kernel.name?");
    assert_eq!(advice("novel"), "No node has meta.colour.");
}

#[test]
fn a_system_job_says_why_it_runs_nowhere_or_not_everywhere() {
    let mut world = World::new(&["a rank=pet", "b rank=cattle role=api"]);
    world.run(&job("nowhere", "system").on("role", "api").on("rank", "pet"));
    world.run(&service("squatter").port(9100));
    world.run(&job("exporter", "system").port(9100));
    assert_snapshot!([world.why("nowhere"), world.why("exporter")].join("\n\n---\n\n"));
}

#[test]
fn running_work_says_why_it_is_where_it_is_and_what_another_node_lacks() {
    let mut world = World::new(&["a rack=r1 disk=ssd", "b rack=r2", "c rack=r3"]);
    let web = service("web")
        .count(2)
        .rule("${meta.rack}", "!=", "r3")
        .set("Spreads", json!([{"Attribute": "${meta.rack}", "Weight": 100}]));
    world.run(&web.set("Affinities", json!([{"LTarget": "${meta.disk}", "RTarget": "ssd", "Weight": 10}])));
    world.lose("c");
    let of_c = Explainer::default().explain(&world.state, &key("web"), Some(node_id("c")), world.now);
    assert!(of_c.all_running());
    assert_snapshot!([world.why("web"), of_c.to_string()].join("\n\n---\n\n"));
}

#[test]
fn a_restarting_task_is_named_with_its_last_exit() {
    let mut world = World::new(&["a"]);
    world.run(&service("web"));
    let kinds = [
        TaskEventKind::Started,
        TaskEventKind::Terminated(Exit::Code(2)),
        TaskEventKind::Restarting { delay: Default::default() },
    ];
    let events = kinds.map(|kind| TaskEvent { at: world.now, kind }).to_vec();
    let task = TaskState { name: "t".into(), restarts: 1, started: Some(world.now), events, ..TaskState::default() };
    let alloc = world.only("web");
    world.report(&alloc, Progress { status: AllocStatus::Running, tasks: vec![task], ..Progress::default() });
    let why = Explainer::default().explain(&world.state, &key("web"), None, world.now);
    assert_eq!(
        why.failures().map(|(index, failure)| (index.alloc, &*failure.task)).collect::<Vec<_>>(),
        [(alloc.id, "t")]
    );
    assert_snapshot!(world.why("web"));
}

#[test]
fn a_job_with_no_nodes_a_stopped_job_and_an_unknown_one_each_say_so() {
    let mut world = World::new(&[]);
    world.submit(&service("web"));
    assert_eq!(world.why("web"), "web is not running: 0 of 1 copy placed. The cluster has no nodes yet.");
    world.stop("web");
    assert!(world.why("web").starts_with("web is not running: it was stopped."));
    assert_eq!(world.why("other"), "There is no job other.");
}
