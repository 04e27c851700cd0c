//! Edits, and nodes that stop matching.

use drover_model::alloc::progress::AllocStatus;
use serde_json::json;

use super::fixtures::{Spec, batch, job, node, service};
use super::world::World;
use crate::{Explainer, Updates};

const NOTHING: [&str; 0] = [];

fn started(nodes: &[&str], spec: &Spec) -> World {
    let mut world = World::new(nodes);
    world.run(spec);
    world.take_actions();
    world
}

#[test]
fn an_edit_rolls_one_alloc_at_a_time_as_each_proves_healthy() {
    let mut world = started(&["a", "b"], &service("web").count(2));
    world.submit(&service("web").count(2).command("v1"));
    assert_eq!(world.take_actions(), ["stop (Updated) web.g[0] on a", "place web.g[0] on a, to follow"]);
    world.wait(60);
    world.sync_nodes();
    world.wait(4);
    world.new_leader();
    world.wait(5);
    assert_eq!(world.take_actions(), NOTHING);
    world.wait(1);
    assert_eq!(world.take_actions(), ["stop (Updated) web.g[1] on b", "place web.g[1] on b, to follow"]);
}

#[test]
fn a_bad_version_takes_down_no_more_than_max_parallel_and_a_good_one_replaces_those_first() {
    let web = service("web").count(5).group("Update", json!({"MaxParallel": 2}));
    let mut world = started(&["a"], &web);
    let first = world.record("web").current.revision();
    world.run(&web.clone().command("bad"));
    for _ in 0..5 {
        for alloc in world.live("web").iter().filter(|alloc| alloc.revision != first) {
            world.exit(alloc, 1);
        }
        world.wait(600);
        world.sync_nodes();
    }
    let survivors = |world: &World| world.live("web").iter().filter(|alloc| alloc.revision == first).count();
    assert_eq!(survivors(&world), 3);
    world.run(&web.command("good"));
    assert_eq!(survivors(&world), 3);
    world.wait(10);
    assert_eq!(survivors(&world), 1);
}

#[test]
fn an_edit_that_fits_nowhere_stops_nothing_and_goes_ahead_once_it_fits() {
    let mut world = started(&["a"], &service("web").memory(600));
    world.run(&service("filler").memory(300));
    world.take_actions();
    world.run(&service("web").memory(900));
    assert_eq!((world.take_actions().len(), world.queued("web")), (0, 1));
    insta::assert_snapshot!(world.why("web"));
    world.stop("filler");
    assert_eq!(world.take_actions(), ["stop (Updated) web.g[0] on a", "place web.g[0] on a, to follow"]);
}

#[test]
fn an_edit_in_place_disturbs_only_the_allocs_that_it_rules_out() {
    let mut world = started(&["a disk=ssd", "b"], &service("web").count(3));
    world.wait(10);
    world.run(&service("web").count(2).on("disk", "ssd"));
    let expected = [
        "stop (NotNeeded) web.g[2] on a",
        "update web.g[0] on a",
        "stop (Updated) web.g[1] on b",
        "place web.g[1] on a, to follow",
    ];
    assert_eq!(world.take_actions(), expected);
    world.wait(10);
    world.run(&service("web").count(2).rule("", "distinct_hosts", "true"));
    assert_eq!(world.nodes_of("web"), "a b");
}

#[test]
fn an_edit_to_more_and_smaller_allocs_is_not_reported_as_short_of_the_capacity_that_it_frees() {
    let mut world = started(&["a"], &service("web").memory(1000));
    world.submit(&service("web").count(2).memory(500));
    assert_eq!(world.nodes_of("web"), "a a");
    assert!(world.plans.iter().filter_map(|plan| plan.backlog.as_ref()).all(|backlog| backlog.unplaced.is_empty()));
}

#[test]
fn a_system_job_rolls_node_by_node_in_its_own_capacity() {
    let agent = job("agent", "system").memory(1000).port(9100);
    let mut world = started(&["a", "b"], &agent);
    world.run(&agent.command("v1"));
    assert_eq!(world.take_actions(), ["stop (Updated) agent.g[0] on a", "place agent.g[0] on a, to follow"]);
    world.wait(10);
    assert_eq!(world.take_actions(), ["stop (Updated) agent.g[0] on b", "place agent.g[0] on b, to follow"]);
}

#[test]
fn a_job_that_is_stopped_and_run_again_waits_for_its_old_alloc_to_exit() {
    let mut world = started(&["a"], &service("web"));
    world.stop("web");
    world.submit(&service("web"));
    assert!(world.only("web").awaits_previous);
    world.sync_nodes();
    assert_eq!(world.only("web").progress.status, AllocStatus::Running);
}

#[test]
fn services_move_off_a_node_that_stops_matching_under_their_migrate_limits() {
    let mut world = started(&["a cold=yes"], &service("web").count(2).on("cold", "yes"));
    world.join("a cold=no");
    assert_eq!((world.nodes_of("web"), world.queued("web")), ("a a".into(), 0));
    insta::assert_snapshot!(world.why("web"));
    world.join("b cold=yes");
    assert_eq!(world.take_actions(), ["stop (NoLongerMatches) web.g[0] on a", "place web.g[0] on b, to follow"]);
    world.sync_nodes();
    world.wait(9);
    assert_eq!(world.nodes_of("web"), "a b");
    world.wait(1);
    assert_eq!(world.nodes_of("web"), "b b");
}

#[test]
fn with_overlap_the_old_alloc_stays_until_the_new_one_is_healthy() {
    let mut world = started(
        &["a cold=yes", "b cold=yes"],
        &service("web").on("cold", "yes").group("Migrate", json!({"Overlap": true})),
    );
    world.join("a");
    world.sync_nodes();
    world.wait(9);
    assert_eq!(world.take_actions(), ["place web.g[0] on b"]);
    world.wait(1);
    assert_eq!(world.take_actions(), ["stop (NoLongerMatches) web.g[0] on a"]);
}

#[test]
fn system_jobs_stop_where_they_no_longer_match_while_batch_work_and_data_stay() {
    let mut world = started(&["a cold=yes", "b cold=yes"], &job("agent", "system").on("cold", "yes"));
    world.run(&batch("crunch").on("cold", "yes"));
    world.run(&service("db").on("cold", "yes").group("EphemeralDisk", json!({"Sticky": true})));
    world.run(&service("web").on("cold", "yes"));
    world.run(&service("easy"));
    let listed = Explainer::default()
        .displaced(&world.state, &node("a", ""))
        .iter()
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join("\n");
    insta::assert_snapshot!(world.without_ids(listed));
    world.join("a");
    assert_eq!(["agent", "crunch", "db", "web", "easy"].map(|job| world.nodes_of(job)), ["b", "a", "a", "b", "a"]);
    world.join("b");
    assert_eq!(world.nodes_of("agent"), "b", "one copy stops at a time");
    world.sync_nodes();
    assert_eq!(world.nodes_of("agent"), "");
}

#[test]
fn attributes_and_drivers_gate_only_new_placements() {
    let web = service("web").rule("", "match", "attr.kernel.name=linux AND cold=yes");
    let mut world = started(&["a cold=yes", "b cold=yes"], &web);
    let mut changed = node("a", "cold=yes");
    changed.attributes.clear();
    changed.drivers.clear();
    world.join_as(changed);
    world.run(&web.priority(60));
    assert_eq!(world.take_actions(), ["update web.g[0] on a"]);
    world.join("a");
    assert_eq!(world.nodes_of("web"), "b");
}

#[test]
fn a_preview_covers_the_whole_rollout_and_distinguishes_an_edit_in_place_from_no_change() {
    let trio = service("trio").count(3).memory(200);
    let mut world = started(&["a"], &trio);
    world.run(&service("filler").memory(300).priority(10));
    let updates = |world: &World, spec: Spec| {
        Explainer::default().preview(&world.state, &spec.build(), None, false, world.now).unwrap().groups["g"]
    };
    let none = Updates::default();
    assert_eq!(updates(&world, trio.clone()), Updates { ignore: 3, ..none });
    assert_eq!(updates(&world, trio.clone().command("v1")), Updates { destructive: 3, ..none });
    assert_eq!(updates(&world, trio.clone().memory(2000)), Updates { destructive: 3, ..none });
    assert_eq!(
        updates(&world, trio.clone().task("KillTimeout", json!(9_000_000_000_u64))),
        Updates { in_place: 3, ..none }
    );
    assert_eq!(updates(&world, trio.clone().count(1)), Updates { stop: 2, in_place: 1, ..none });

    world.configure(|config| config.preemption.service = true);
    let grown = Explainer::default().preview(&world.state, &trio.count(7).build(), None, false, world.now).unwrap();
    assert_eq!(grown.groups["g"], Updates { place: 4, in_place: 3, preemptions: 1, ..none });
    assert_eq!((grown.unplaced[0].count, grown.preempted), (2, world.live("filler")));
}

#[test]
fn an_alloc_that_finds_no_node_keeps_no_other_from_being_replaced_where_it_is() {
    let mut world = World::new(&["a", "b", "c"]);
    let web = service("web").count(3).group("Update", json!({"MaxParallel": 0}));
    world.run(&web.clone().memory(300));
    world.run(&service("squatter").memory(700));
    world.run(&web.memory(800));
    let current = world.record("web").current.revision();
    let updated: Vec<_> = world.live("web").iter().map(|alloc| alloc.revision == current).collect();
    assert_eq!((updated, world.nodes_of("web")), (vec![false, true, true], "a b c".into()));
}

#[test]
fn an_update_that_fits_nowhere_goes_on_at_whichever_node_gets_room_first() {
    for (kind, count) in [("system", 1), ("service", 2)] {
        for freed in ["a", "b"] {
            let web = job("web", kind).count(count).memory(400);
            let mut world = started(&["a", "b"], &web);
            for name in ["a", "b"] {
                let filler = service(name).rule("${node.unique.name}", "=", name).priority(90);
                world.run(&filler.memory(400));
            }
            world.run(&web.memory(800));
            world.wait(20);
            world.take_actions();
            world.stop(freed);
            let placed = |action: &String| action.starts_with("place web.") && action.contains(&format!(" on {freed}"));
            assert!(world.take_actions().iter().any(placed), "{kind} on {freed}: {}", world.why("web"));
        }
    }
}
