//! Batch work runs once, and its outcome is true.

use std::time::Duration;

use drover_state::{JobStatus, Outcome, Retention};
use serde_json::json;

use super::fixtures::{batch, job, service};
use super::world::World;

const KEEP_JOBS: Retention = Retention {
    jobs: Duration::MAX,
    evals: Duration::ZERO,
    batch_evals: Duration::ZERO,
    nodes: Duration::ZERO,
    deployments: Duration::ZERO,
};

fn placements(world: &World) -> usize {
    world.plans.iter().map(|plan| plan.place.len()).sum()
}

#[test]
fn finished_work_does_not_run_again_by_accident() {
    let mut world = World::new(&["a"]);
    world.run(&batch("crunch").count(2));
    let first = world.live("crunch")[0].clone();
    world.exit_all("crunch", 0);
    world.stop_alloc(&first);
    world.collect(&KEEP_JOBS);
    world.run(&batch("crunch").count(2));
    world.run(&batch("crunch").count(1).priority(70));
    world.collect(&KEEP_JOBS);
    world.lose("a");
    world.join("a");
    world.run(&batch("crunch").count(2).rule("${meta.disk}", "!=", "tape"));
    world.new_leader();
    assert_eq!((placements(&world), world.record("crunch").outcome()), (2, Some(Outcome::Succeeded)));
}

#[test]
fn more_allocs_a_new_command_or_a_stop_and_a_run_do_run_it() {
    let mut world = World::new(&["a"]);
    for (spec, running) in
        [(batch("crunch"), "a"), (batch("crunch").count(3), "a a"), (batch("crunch").count(3).command("v1"), "a a a")]
    {
        world.run(&spec);
        assert_eq!(world.nodes_of("crunch"), running);
        world.exit_all("crunch", 0);
    }
    world.stop("crunch");
    assert_eq!(world.record("crunch").outcome(), Some(Outcome::Succeeded), "it had ended before the stop");
    world.run(&batch("crunch").count(3).command("v1"));
    assert_eq!(world.nodes_of("crunch"), "a a a");
    world.stop("crunch");
    world.sync_nodes();
    assert_eq!(world.record("crunch").outcome(), Some(Outcome::Interrupted));
}

#[test]
fn a_job_has_failed_only_once_its_attempts_are_used_up() {
    let mut world = World::new(&["a"]);
    world.run(&batch("crunch"));
    world.exit_all("crunch", 1);
    assert_eq!((world.record("crunch").status(), world.record("crunch").outcome()), (JobStatus::Pending, None));
    world.wait(5);
    world.exit_all("crunch", 1);
    world.collect(&KEEP_JOBS);
    world.run(&batch("crunch").priority(70));
    world.wait(1_000_000);
    world.new_leader();
    assert_eq!((placements(&world), world.record("crunch").outcome()), (2, Some(Outcome::Failed)));
    insta::assert_snapshot!(world.why("crunch"));
}

#[test]
fn work_that_finished_while_its_node_was_lost_is_not_run_again() {
    let mut world = World::new(&["a"]);
    world.run(&batch("crunch"));
    let alloc = world.only("crunch");
    world.lose("a");
    assert_eq!(world.queued("crunch"), 1);
    world.join("a");
    world.exit(&alloc, 0);
    world.wait(60);
    assert_eq!((placements(&world), world.record("crunch").outcome()), (1, Some(Outcome::Succeeded)));
}

#[test]
fn work_that_was_cut_short_with_its_node_is_run_again() {
    let mut world = World::new(&["a"]);
    world.run(&batch("crunch"));
    let alloc = world.only("crunch");
    world.lose("a");
    world.join("a");
    world.exit(&alloc, 130);
    assert_eq!(world.nodes_of("crunch"), "a");
}

#[test]
fn a_disconnected_alloc_that_succeeded_ends_its_replacement() {
    let mut world = World::new(&["a", "b"]);
    world.run(&batch("crunch").group("Disconnect", json!({"LostAfter": 60_000_000_000_u64})));
    let original = world.only("crunch");
    world.lose("a");
    world.sync_nodes();
    world.join("a");
    world.exit(&original, 0);
    world.sync_nodes();
    world.collect(&KEEP_JOBS);
    world.new_leader();
    assert_eq!((placements(&world), world.record("crunch").outcome()), (2, Some(Outcome::Succeeded)));
}

#[test]
fn preempted_work_runs_again_unless_it_finished_just_in_time() {
    for (code, runs) in [(0, 1), (130, 2)] {
        let mut world = World::new(&["a edge=yes", "b"]);
        world.run(&batch("crunch").memory(1000).priority(10));
        let victim = world.only("crunch");
        world.submit(&job("agent", "system").on("edge", "yes"));
        world.exit(&victim, code);
        assert_eq!(placements(&world) - 1, runs);
    }
}

#[test]
fn a_sysbatch_job_runs_once_on_each_node_and_reaches_new_ones_only_until_it_ends() {
    let mut world = World::new(&["a"]);
    world.run(&job("sweep", "sysbatch"));
    world.join("b");
    world.exit_all("sweep", 0);
    world.collect(&KEEP_JOBS);
    world.lose("a");
    world.join("a");
    world.join("c");
    world.new_leader();
    assert_eq!((placements(&world), world.record("sweep").outcome()), (2, Some(Outcome::Succeeded)));
    world.run(&job("sweep", "sysbatch"));
    assert_eq!(world.nodes_of("sweep"), "c");
}

#[test]
fn collection_removes_finished_and_stopped_jobs_but_not_a_service_with_no_allocs() {
    let mut world = World::new(&["a"]);
    for spec in &[batch("done"), service("stopped"), service("resting").count(0)] {
        world.run(spec);
    }
    world.exit_all("done", 0);
    world.stop("stopped");
    world.sync_nodes();
    world.collect(&Retention::default());
    assert_eq!(world.state.jobs().map(|(key, _)| &*key.id).collect::<Vec<_>>(), ["resting"]);
    assert_eq!(world.state.allocs(..).count(), 0);
}
