//! Batch work that has succeeded stays done after its job is collected.

use drover_model::EvalId;
use drover_state::{Outcome, Retention};
use serde_json::json;

use super::fixtures::{Spec, batch, job, key};
use super::world::World;

/// A world in which `spec` has succeeded and been garbage-collected.
fn collected(spec: &Spec) -> World {
    let mut world = World::new(&["a", "b"]);
    world.run(spec);
    world.exit_all("pay", 0);
    world.collect(&Retention::default());
    assert!(world.state.job(&key("pay")).is_none());
    world
}

#[test]
fn the_same_work_does_not_run_again_however_often_it_is_collected() {
    for spec in [batch("pay").count(3), job("pay", "sysbatch")] {
        let mut world = collected(&spec);
        for priority in [50, 60] {
            world.submit(&spec.clone().priority(priority));
            assert_eq!(
                (world.nodes_of("pay"), world.record("pay").outcome()),
                (String::new(), Some(Outcome::Succeeded))
            );
            world.collect(&Retention::default());
        }
    }
}

#[test]
fn what_would_have_run_before_the_collection_runs_after_it() {
    let spec = batch("pay").count(2).clone_group("h");
    let started = |then: &dyn Fn(&mut World)| {
        let mut world = collected(&spec);
        then(&mut world);
        world.live("pay").iter().map(|alloc| alloc.name()).collect::<Vec<_>>()
    };
    let all = ["pay.g[0]", "pay.g[1]", "pay.h[0]", "pay.h[1]"];
    assert_eq!(started(&|world| world.submit(&spec.clone().count(3))), ["pay.g[2]"]);
    assert_eq!(started(&|world| world.submit(&spec.clone().command("v1"))), all[..2]);
    assert_eq!(started(&|world| world.submit(&spec.clone().set("Meta", json!({"day": "2"})))), all);
    for end in [World::stop, World::purge] {
        let after_ending = |world: &mut World| {
            end(world, "pay");
            world.submit(&spec);
        };
        assert_eq!(started(&after_ending), all);
    }
    let redeploy =
        |world: &mut World| world.command(&world.state.submission(spec.build(), None, None, true, EvalId::default()));
    assert_eq!(started(&redeploy), all);
}
