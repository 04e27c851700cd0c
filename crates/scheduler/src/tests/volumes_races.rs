//! Volumes under edits that come while an earlier change is still under way.

use drover_model::alloc::progress::{AllocStatus, Progress};
use drover_model::volume::Sharing;
use serde_json::json;

use super::fixtures::service;
use super::volumes::{database, node_with};
use super::world::World;

const SECOND: u64 = 1_000_000_000;

fn has_started_a_new_one(world: &World, job: &str) -> bool {
    world.live(job).iter().any(|alloc| !alloc.awaits_previous)
}

#[test]
fn an_edit_in_place_of_a_replacement_that_has_not_begun_leaves_the_claim_binding() {
    let mut world = World::with_data_on_a(&database(), None);
    world.submit(&database().command("v1"));
    let waiting = world.only("db");
    world.submit(&database().command("v1").priority(60));
    assert_eq!(world.only("db").id, waiting.id);
    world.stop("db");
    world.sync_nodes();
    world.set_eligible("a", false);
    world.run(&database());
    assert_eq!(world.nodes_of("db"), "");
}

#[test]
fn a_group_that_gets_its_old_name_back_waits_for_the_one_between() {
    let mut world = World::with_data_on_a(&database(), None);
    world.run(&database().group("Name", json!("h")));
    world.submit(&database());
    assert_eq!(world.nodes_of("db"), "");
    world.sync_nodes();
    assert_eq!(&*world.only("db").group, "g");
}

#[test]
fn a_writer_is_not_taken_to_stop_itself_on_a_setting_that_its_node_never_heard_of() {
    let stopping_after = |seconds| database().group("Disconnect", json!({"StopOnClientAfter": seconds * SECOND}));
    for before in [database(), stopping_after(1000)] {
        let mut world = World::with_data_on_a(&before, Some(Sharing::Declared));
        let first = world.only("db");
        world.submit(&stopping_after(10));
        world.lose("a");
        world.wait(900);
        assert!(!has_started_a_new_one(&world, "db"));
        world.stop_alloc(&first);
        assert!(has_started_a_new_one(&world, "db"));
    }
}

#[test]
fn a_new_index_leaves_a_single_writers_volume_to_the_index_that_has_claimed_it() {
    let spec = service("db").volume(json!({"AccessMode": "single-node-single-writer"}));
    let mut world = World::new(&[]);
    world.join_as(node_with("a", &["data"], None));
    world.run(&spec.clone().count(2));
    world.wait(20);
    world.report(&world.only("db"), Progress { status: AllocStatus::Failed, ..world.only("db").progress.clone() });
    assert_eq!(world.nodes_of("db"), "");
    world.wait(60);
    assert_eq!(world.only("db").index, 0);
}

#[test]
fn another_job_gets_a_shared_volume_when_its_lost_writer_must_have_stopped_itself() {
    let sole = json!({"AccessMode": "single-node-single-writer"});
    let spec = service("db").volume(sole.clone()).group("Disconnect", json!({"StopOnClientAfter": 10 * SECOND}));
    let mut world = World::with_data_on_a(&spec, Some(Sharing::Declared));
    world.lose("a");
    world.stop("db");
    world.submit(&service("other").volume(sole));
    assert_eq!(world.nodes_of("other"), "");
    world.wait(60);
    assert_eq!(world.nodes_of("other"), "b");
}
