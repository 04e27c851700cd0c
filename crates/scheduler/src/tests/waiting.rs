//! Which blocked job is placed next, and what unblocks it.

use drover_model::eval::EvalStatus;
use drover_state::JobStatus;

use super::fixtures::{batch, key, service};
use super::world::World;

#[test]
fn waiting_work_is_served_by_priority_then_age_and_the_impossible_blocks_nothing() {
    let mut world = World::new(&[]);
    world.submit(&service("never").memory(5000).priority(90));
    for (name, priority) in [("old", 50), ("new", 50), ("vip", 55), ("newest", 50)] {
        world.submit(&service(name).memory(500).priority(priority));
    }
    world.join("a");
    assert_eq!(world.take_actions(), ["place vip.g[0] on a", "place old.g[0] on a"]);
    world.stop("vip");
    assert_eq!(world.take_actions(), ["place new.g[0] on a"]);
}

#[test]
fn a_blocked_job_keeps_one_evaluation_until_it_is_placed() {
    let mut world = World::new(&[]);
    world.submit(&service("web").count(2).memory(600));
    let blocked = world.record("web").backlog.blocked.unwrap();
    world.join("a");
    assert_eq!((world.record("web").backlog.blocked, world.queued("web")), (Some(blocked), 1));
    world.join("b");
    assert_eq!(world.record("web").backlog.blocked, None);
    let statuses: Vec<_> = world.state.evals_of_job(&key("web")).map(|eval| eval.status).collect();
    assert_eq!(statuses, [EvalStatus::Complete; 2]);
}

#[test]
fn small_new_jobs_cannot_starve_a_large_old_one() {
    let mut world = World::new(&["a", "b"]);
    world.run(&batch("early").count(4).memory(400));
    world.run(&batch("large").memory(900));
    world.run(&batch("small").count(4).memory(200));
    assert_eq!(world.nodes_of("small"), "b");
    insta::assert_snapshot!([world.why("large"), world.why("small")].join("\n\n---\n\n"));

    world.run(&batch("vip").memory(200).priority(51));
    assert_eq!(world.nodes_of("vip"), "a");
    world.exit_all("vip", 0);
    let on_a: Vec<_> =
        world.live("early").into_iter().filter(|alloc| alloc.node == super::fixtures::node_id("a")).collect();
    world.exit(&on_a[0], 0);
    assert_eq!(world.nodes_of("small"), "b");
    world.exit(&on_a[1], 0);
    assert_eq!(world.nodes_of("large"), "a");
}

#[test]
fn a_node_is_reserved_only_while_ending_batch_work_will_free_enough() {
    let mut world = World::new(&["a"]);
    world.run(&batch("early").memory(400));
    world.run(&service("large").memory(900));
    world.run(&service("small").memory(200));
    assert_eq!(world.nodes_of("small"), "");
    world.run(&service("vip").memory(200).priority(55));
    assert_eq!((world.record("large").backlog.reservation, world.nodes_of("small")), (None, "a".into()));
}

#[test]
fn changes_that_cannot_help_write_nothing() {
    let mut world = World::new(&["a"]);
    world.run(&service("picky").on("role", "db"));
    world.run(&service("huge").memory(5000));
    world.submit(&batch("brief").count(3));
    world.plans.clear();
    world.sync_nodes();
    world.exit_all("brief", 0);
    world.join("b");
    world.new_leader();
    assert_eq!((world.plans.len(), world.scheduler.next_wake()), (0, None));
}

#[test]
fn a_paused_scheduler_places_nothing_until_it_is_resumed() {
    let mut world = World::new(&["a"]);
    world.configure(|config| config.paused = true);
    world.submit(&service("web"));
    assert_eq!((world.nodes_of("web"), world.record("web").status()), (String::new(), JobStatus::Pending));
    assert!(world.why("web").starts_with("The scheduler is paused"));
    world.configure(|config| config.paused = false);
    assert_eq!(world.nodes_of("web"), "a");
}
