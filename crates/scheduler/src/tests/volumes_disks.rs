//! Sticky disks: they outlast stops, hold up drains, and are waited for.

use drover_model::node::drain::{DrainDeadline, DrainSpec, DrainStage};
use drover_state::{DrainAction, Retention};
use serde_json::json;

use super::fixtures::{Spec, node_id, service};
use super::world::World;

fn with_disk(setting: &str) -> Spec {
    service("db").group("EphemeralDisk", json!({ setting: true }))
}

#[test]
fn a_disk_outlasts_a_stop_and_the_collection_of_its_job() {
    let mut world = World::with_data_on_a(&with_disk("Migrate"), None);
    let first = world.only("db");
    world.stop("db");
    world.sync_nodes();
    world.collect(&Retention::default());
    world.run(&service("filler").memory(500).rule("${node.unique.name}", "=", "b"));
    world.submit(&with_disk("Migrate"));
    assert_eq!(world.nodes_of("db"), "a");
    assert_eq!(world.state.disk_sources(&world.only("db")), [(first.id, node_id("a"))]);
    world.sync_nodes();
    world.collect(&Retention::default());
    assert!(world.state.alloc(first.id).is_none(), "the old allocation goes once the new one has its data");
}

#[test]
fn a_disk_that_is_not_to_migrate_keeps_its_service_on_its_node_unless_the_drain_moves_it() {
    let mut world = World::with_data_on_a(&with_disk("Sticky"), None);
    world.drain("a", DrainDeadline::Never);
    assert_eq!(world.nodes_of("db"), "a");
    world.assert_why_has("db", &["The sticky disk of db.g[0] is on a", "-move-volumes"]);
    world.order(
        "a",
        DrainAction::Start(DrainSpec { deadline: DrainDeadline::Never, ignore_system: false, move_volumes: true }),
    );
    assert_eq!(world.nodes_of("db"), "b");
}

#[test]
fn a_drain_ends_only_when_the_disk_has_arrived_even_past_its_deadline() {
    let mut world = World::with_data_on_a(&with_disk("Migrate"), None);
    let first = world.only("db");
    world.drain("a", DrainDeadline::Now);
    world.exit(&first, 0);
    world.wait(60);
    assert_eq!((world.nodes_of("db"), world.stage("a")), ("b".into(), DrainStage::Work));
    assert_eq!(world.waits("a"), ["db.g[0] (ID) has stopped, and its disk has yet to reach its replacement."]);
    world.sync_nodes();
    assert_eq!(world.stage("a"), DrainStage::Complete);
}

#[test]
fn a_replacement_waits_for_the_node_of_its_disk_for_five_minutes_or_lost_after() {
    let patient = with_disk("Sticky").group("Disconnect", json!({"LostAfter": 900_000_000_000_u64}));
    for (spec, seconds, is_restarted) in
        [(with_disk("Migrate"), 300, false), (with_disk("Sticky"), 300, true), (patient, 900, false)]
    {
        let mut world = World::with_data_on_a(&spec, None);
        world.lose("a");
        if is_restarted {
            world.stop("db");
            world.submit(&spec);
        }
        world.wait(seconds - 1);
        assert!(!world.nodes_of("db").contains('b'));
        world.assert_why_has("db", &["The sticky disk of db.g[0] is on a, which is down", "in 1s"]);
        world.wait(1);
        assert_eq!(world.nodes_of("db"), "b");
        assert!(!world.only("db").awaits_previous);
    }
}

#[test]
fn data_that_was_left_behind_is_kept_and_named_until_its_claim_is_deleted() {
    let mut world = World::with_data_on_a(&with_disk("Migrate"), None);
    let first = world.only("db");
    world.lose("a");
    world.wait(300);
    world.sync_nodes();
    world.collect(&Retention::default());
    assert!(world.state.alloc(first.id).is_some() && world.state.node(node_id("a")).is_some());
    world.assert_why_has("db", &["db.g[0] started with an empty disk. Its old data is kept on a"]);
    world.delete_claims();
    world.collect(&Retention::default());
    assert!(world.state.alloc(first.id).is_none());
}
