//! Tasks that fail, nodes that will not start them, and nodes that go away.

use std::collections::BTreeSet;

use drover_model::alloc::progress::{AllocStatus, StartBlocker};
use drover_state::{Command, JobStatus, Retention};
use serde_json::{Value, json};

use super::fixtures::{job, node, node_id, service};
use super::world::World;

const SECOND: u64 = 1_000_000_000;

/// The seconds between each failure and the next placement, for as long as there is one.
fn delays(policy: Value) -> Vec<u64> {
    let mut world = World::new(&["a"]);
    world.run(&service("web").group("ReschedulePolicy", policy));
    let next = |_| {
        world.exit_all("web", 1);
        world.collect(&Retention::default());
        world.new_leader();
        let delay = world.scheduler.next_wake()?.since(world.now).as_secs();
        assert_eq!((world.nodes_of("web"), world.record("web").status()), (String::new(), JobStatus::Pending));
        world.wait(delay);
        world.sync_nodes();
        Some(delay)
    };
    (0..6).map_while(next).collect()
}

#[test]
fn reschedule_follows_its_delay_function_and_its_limits() {
    let growing = |function| json!({"Delay": 5 * SECOND, "DelayFunction": function, "MaxDelay": 35 * SECOND});
    assert_eq!(delays(growing("constant")), [5; 6]);
    assert_eq!(delays(growing("exponential")), [5, 10, 20, 35, 35, 35]);
    assert_eq!(delays(growing("fibonacci")), [5, 5, 10, 15, 25, 35]);
    let limited = |attempts| json!({"Unlimited": false, "Attempts": attempts, "Interval": 3600 * SECOND, "DelayFunction": "constant"});
    assert_eq!(delays(limited(2)), [30, 30]);
    assert_eq!(delays(limited(0)), [0; 0]);
}

#[test]
fn a_failed_alloc_goes_to_a_node_where_it_has_not_failed() {
    let mut world = World::new(&["a", "b"]);
    world.run(&service("web"));
    let failed = world.only("web");
    world.exit(&failed, 3);
    world.wait(4);
    insta::assert_snapshot!(world.why("web"));
    world.wait(26);
    assert_eq!((world.nodes_of("web"), world.only("web").previous), ("b".into(), Some(failed.id)));
}

#[test]
fn a_failed_system_alloc_is_tried_again_on_its_node() {
    let mut world = World::new(&["a"]);
    world.run(&job("agent", "system"));
    world.exit_all("agent", 1);
    assert_eq!(world.nodes_of("agent"), "");
    world.wait(30);
    assert_eq!(world.nodes_of("agent"), "a");
}

#[test]
fn a_stopped_allocation_is_placed_anew_once_it_has_exited() {
    let mut world = World::new(&["a"]);
    world.run(&service("web").port(80));
    world.take_actions();
    world.stop_alloc(&world.only("web"));
    assert_eq!(world.take_actions(), ["place web.g[0] on a, to follow"]);
}

fn port_taken(dynamic: bool) -> StartBlocker {
    StartBlocker::PortTaken { label: "http".into(), address: ([10, 0, 0, 1], 8080).into(), dynamic }
}

#[test]
fn a_held_dynamic_port_is_drawn_again_but_not_in_a_tight_loop() {
    let mut info = node("a", "");
    info.capacity.dynamic_ports = 20_000..=20_003;
    let mut world = World::new(&[]);
    world.join_as(info);
    world.submit(&service("web").port(0));
    let mut drawn = BTreeSet::from([world.only("web").resources.ports[0].number]);
    for _ in 0..3 {
        world.block_start(&world.only("web"), port_taken(true));
        assert!(drawn.insert(world.only("web").resources.ports[0].number), "a held port was drawn again");
        world.command(&Command::Reports(world.pending_reports()));
    }
    let held = world.only("web");
    world.block_start(&held, port_taken(true));
    assert_eq!(world.only("web").id, held.id);
    world.wait(10);
    assert_ne!(world.only("web").id, held.id);
}

#[test]
fn an_alloc_whose_static_port_is_held_stays_until_another_node_can_take_it() {
    let mut world = World::new(&["a"]);
    world.submit(&service("web").port(8080));
    let held = world.only("web");
    world.block_start(&held, port_taken(false));
    world.wait(600);
    assert_eq!(world.only("web").id, held.id);
    insta::assert_snapshot!(world.why("web"));
    world.join("b");
    assert_eq!(world.nodes_of("web"), "b");
}

#[test]
fn a_node_that_disputes_a_rule_does_not_hold_an_alloc_for_ever() {
    let mut world = World::new(&["a"]);
    world.submit(&service("web"));
    world.block_start(&world.only("web"), StartBlocker::Mismatch { rule: "a rule".into() });
    world.wait(10);
    world.sync_nodes();
    assert_eq!((world.nodes_of("web"), world.queued("web")), (String::new(), 1));
    world.wait(300);
    assert_eq!(world.nodes_of("web"), "a", "the node gets another chance");
}

#[test]
fn work_on_a_lost_node_is_replaced_at_once_and_stays_lost() {
    let mut world = World::new(&["a", "b"]);
    world.run(&service("web"));
    world.run(&job("agent", "system"));
    let lost = world.only("web");
    world.lose("a");
    assert_eq!([world.nodes_of("web"), world.nodes_of("agent")], ["b", "b"]);
    world.join("a");
    world.report(&lost, lost.progress.clone());
    assert_eq!([world.nodes_of("web"), world.nodes_of("agent")], ["b", "a b"]);
    assert_eq!(world.state.alloc(lost.id).unwrap().progress.status, AllocStatus::Lost);
}

fn disconnected(policy: Value) -> World {
    let mut world = World::new(&["a", "b"]);
    world.run(&service("web").group("Disconnect", policy));
    world.wait(5);
    world.take_actions();
    world.lose("a");
    world.sync_nodes();
    world
}

#[test]
fn an_alloc_that_comes_back_in_time_is_reconciled_with_its_replacement() {
    for (reconcile, kept) in
        [("keep_original", "a"), ("keep_replacement", "b"), ("longest_running", "a"), ("best_score", "a")]
    {
        let mut world = disconnected(json!({"LostAfter": 60 * SECOND, "Reconcile": reconcile}));
        assert_eq!(world.take_actions(), ["disconnect web.g[0] on a", "place web.g[0] on b"]);
        world.wait(59);
        world.join("a");
        world.sync_nodes();
        world.wait(600);
        assert_eq!((world.nodes_of("web"), world.record("web").counts["g"].running), (kept.into(), 1), "{reconcile}");
    }
}

#[test]
fn a_disconnected_alloc_is_lost_once_its_time_is_up() {
    let mut world = disconnected(json!({"LostAfter": 60 * SECOND}));
    world.take_actions();
    world.wait(60);
    assert_eq!(world.take_actions(), ["stop (NodeLost) web.g[0] on a"]);
}

#[test]
fn an_alloc_that_must_not_be_replaced_waits_for_its_node_or_for_a_user() {
    let mut world = disconnected(json!({"Replace": false}));
    world.wait(100_000);
    assert_eq!(world.only("web").progress.status, AllocStatus::Unknown);
    world.join("a");
    assert_eq!(world.only("web").progress.status, AllocStatus::Running);
    world.lose("a");
    world.command(&Command::PurgeNode(node_id("a")));
    assert_eq!(world.nodes_of("web"), "b");
}

#[test]
fn an_alloc_that_its_node_will_stop_is_replaced_only_after_that() {
    let mut world = disconnected(json!({"StopOnClientAfter": 90 * SECOND}));
    // Its task has five seconds to stop, and two more are a margin.
    world.wait(96);
    assert_eq!((world.nodes_of("web"), world.record("web").status()), (String::new(), JobStatus::Pending));
    world.wait(1);
    assert_eq!(world.nodes_of("web"), "b");
}

#[test]
fn an_alloc_whose_node_returns_before_stopping_it_is_replaced_only_once_it_has_stopped() {
    let returned = || {
        let mut world = disconnected(json!({"StopOnClientAfter": 90 * SECOND}));
        world.wait(30);
        world.join("a");
        world.wait(9);
        assert_eq!(world.nodes_of("web"), "");
        world
    };
    let mut world = returned();
    let lost = world.state.allocs(..).next().cloned().unwrap();
    world.exit(&lost, 0);
    assert_eq!(world.live("web").len(), 1);

    let mut silent = returned();
    silent.wait(1);
    assert_eq!(silent.live("web").len(), 1);
}
