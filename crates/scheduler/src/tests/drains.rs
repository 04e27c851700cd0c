//! Drains, and the commands that have a job planned again.

use std::time::Duration;

use drover_model::alloc::StopCause;
use drover_model::alloc::progress::AllocStatus;
use drover_model::node::drain::{DrainDeadline, DrainSpec, DrainStage};
use drover_state::{Command, DrainAction, DrainCommand, JobStatus, Outcome, Rejection};
use serde_json::json;

use super::fixtures::{Spec, batch, job, key, node_id, service};
use super::world::World;
use crate::Explainer;

const MINUTE: DrainDeadline = DrainDeadline::After(Duration::from_secs(60));

impl World {
    /// A node `a` on which `specs` have settled, and then `others`.
    fn settled_on_a(specs: &[Spec], others: &[&str]) -> Self {
        let mut world = World::new(&["a"]);
        for spec in specs {
            world.run(spec);
        }
        world.wait(20);
        for node in others {
            world.join(node);
        }
        world.sync_nodes();
        world.wait(20);
        world.take_actions();
        world
    }

    pub(super) fn order(&mut self, node: &str, order: DrainAction) {
        self.command(&Command::Drain(DrainCommand {
            node: node_id(node),
            action: order,
            accessor: None,
            meta: [].into(),
        }));
    }

    pub(super) fn drain(&mut self, node: &str, deadline: DrainDeadline) {
        self.order(node, DrainAction::Start(DrainSpec { deadline, ignore_system: false, move_volumes: false }));
    }

    pub(super) fn stage(&self, node: &str) -> DrainStage {
        self.state.node(node_id(node)).unwrap().drain.as_ref().unwrap().stage
    }

    pub(super) fn waits(&self, node: &str) -> Vec<String> {
        Explainer::default()
            .drain_waits(&self.state, node_id(node), self.now)
            .iter()
            .map(|wait| self.without_ids(wait.to_string()))
            .collect()
    }
}

#[test]
fn allocs_move_one_at_a_time_each_once_the_last_is_healthy() {
    let mut world = World::settled_on_a(&[service("web").count(2)], &["b"]);
    world.drain("a", DrainDeadline::Never);
    assert_eq!(world.take_actions(), ["stop (Drained) web.g[0] on a", "place web.g[0] on b, to follow"]);
    assert_eq!(
        world.waits("a"),
        ["web.g[0] (ID) is stopping.", "web.g[1] (ID) waits for its turn, until ID is healthy."]
    );
    assert!(world.why("web").contains("on a is running. Its node is draining, and it waits for its turn"));
    world.sync_nodes();
    world.new_leader();
    world.wait(9);
    assert_eq!(world.nodes_of("web"), "a b");
    world.wait(1);
    assert_eq!((world.nodes_of("web"), world.stage("a")), ("b b".into(), DrainStage::Work));
    world.sync_nodes();
    assert_eq!((world.stage("a"), world.waits("a")), (DrainStage::Complete, vec![]));
    assert!(!world.state.node(node_id("a")).unwrap().eligible);
}

#[test]
fn the_limit_holds_across_nodes_and_counts_an_alloc_that_is_down_for_another_cause() {
    let mut world = World::new(&["a", "b", "c"]);
    world.run(&service("web").count(3));
    world.wait(20);
    world.join("d");
    let on_c = world.live("web").into_iter().find(|alloc| alloc.node == node_id("c")).unwrap();
    world.exit(&on_c, 1);
    world.take_actions();
    for node in ["a", "b"] {
        world.drain(node, DrainDeadline::Never);
    }
    world.wait(29);
    assert_eq!(world.take_actions(), [""; 0]);
    world.wait(1);
    world.sync_nodes();
    world.wait(10);
    assert_eq!(world.take_actions().iter().filter(|line| line.starts_with("stop (Drained)")).count(), 1);
}

#[test]
fn a_service_with_nowhere_to_go_runs_until_a_node_comes_or_its_deadline() {
    let mut world = World::settled_on_a(&[service("big").memory(900), service("small")], &[]);
    world.drain("a", MINUTE);
    let cannot_move = "keeps running, since no other node can take it.";
    assert_eq!(world.waits("a"), [format!("big.g[0] (ID) {cannot_move}"), format!("small.g[0] (ID) {cannot_move}")]);
    assert!(
        Explainer::default()
            .drain_waits(&world.state, node_id("a"), world.now)
            .iter()
            .all(|wait| wait.unplaced.is_some())
    );
    let mut small = super::fixtures::node("b", "");
    small.capacity.memory = drover_model::Mib(500);
    world.join_as(small);
    world.sync_nodes();
    world.wait(59);
    assert_eq!([world.nodes_of("big"), world.nodes_of("small")], ["a", "b"]);
    world.wait(1);
    world.sync_nodes();
    assert_eq!(
        (world.nodes_of("big"), world.queued("big"), world.stage("a")),
        (String::new(), 1, DrainStage::Complete)
    );
}

#[test]
fn with_overlap_a_single_alloc_runs_until_its_replacement_is_healthy() {
    let mut world = World::settled_on_a(&[service("web").group("Migrate", json!({"Overlap": true}))], &["b"]);
    world.drain("a", DrainDeadline::Never);
    assert_eq!(world.take_actions(), ["place web.g[0] on b"]);
    assert_eq!(world.waits("a"), ["web.g[0] (ID) keeps running until its replacement, ID, is healthy."]);
    world.sync_nodes();
    world.wait(9);
    assert_eq!(world.nodes_of("web"), "a b");
    world.wait(1);
    assert_eq!(world.take_actions(), ["stop (Drained) web.g[0] on a"]);
}

#[test]
fn batch_work_finishes_and_system_jobs_stop_last() {
    let mut world = World::settled_on_a(&[batch("sum"), job("logs", "system")], &["b"]);
    world.drain("a", DrainDeadline::Never);
    world.wait(600);
    let waits = ["logs.g[0] (ID) stops once the node's other work has gone.", "sum.g[0] (ID) is left to finish."];
    assert_eq!((world.take_actions(), world.waits("a")), (vec![], waits.map(String::from).to_vec()));
    world.exit_all("sum", 0);
    assert_eq!(
        (world.take_actions(), world.stage("a")),
        (vec!["stop (Drained) logs.g[0] on a".into()], DrainStage::System)
    );
    world.sync_nodes();
    assert_eq!((world.nodes_of("logs"), world.stage("a")), ("b".into(), DrainStage::Complete));
    world.command(&Command::SetEligibility { node: node_id("a"), eligible: true });
    assert_eq!(world.nodes_of("logs"), "a b");
}

#[test]
fn force_stops_all_but_the_system_jobs_that_are_spared_and_batch_work_runs_again() {
    let mut world = World::settled_on_a(&[service("web").count(3), batch("sum"), job("logs", "system")], &["b"]);
    let interrupted = world.only("sum").id;
    world.order(
        "a",
        DrainAction::Start(DrainSpec { deadline: DrainDeadline::Now, ignore_system: true, move_volumes: false }),
    );
    world.sync_nodes();
    world.wait(10);
    assert_eq!(["web", "sum", "logs"].map(|job| world.nodes_of(job)), ["b b b", "b", "a b"]);
    let interrupted = world.state.alloc(interrupted).unwrap();
    assert_eq!((interrupted.stop, interrupted.progress.status), (Some(StopCause::Drained), AllocStatus::Failed));
    assert_eq!(world.stage("a"), DrainStage::Complete);
}

#[test]
fn a_sysbatch_job_that_a_deadline_cut_short_is_interrupted_and_says_where() {
    let mut world = World::new(&["a", "b"]);
    world.run(&job("patch", "sysbatch"));
    world.drain("a", DrainDeadline::Now);
    world.sync_nodes();
    world.exit_all("patch", 0);
    assert_eq!(world.record("patch").outcome(), Some(Outcome::Interrupted));
    let why = world.why("patch");
    assert!(why.starts_with("patch is not running") && why.contains("on a was stopped: its node was drained"), "{why}");
}

#[test]
fn work_that_runs_beside_other_work_follows_it() {
    let mut world = World::settled_on_a(&[service("db"), service("cache").beside("db")], &["b", "c"]);
    world.drain("a", DrainDeadline::Never);
    world.sync_nodes();
    assert_eq!((world.nodes_of("cache"), world.stage("a")), (world.nodes_of("db"), DrainStage::Complete));
}

#[test]
fn a_drain_that_is_called_off_moves_and_stops_no_more() {
    let mut world = World::settled_on_a(&[service("web").count(2)], &["b"]);
    world.drain("a", MINUTE);
    let eligible = Command::SetEligibility { node: node_id("a"), eligible: true };
    assert_eq!(world.state.clone().apply(world.now, &eligible), Err(Rejection::Draining("a".into())));
    world.order("a", DrainAction::Cancel { make_eligible: true });
    world.sync_nodes();
    world.wait(600);
    assert_eq!((world.nodes_of("web"), world.stage("a")), ("a b".into(), DrainStage::Canceled));
    assert!(world.state.node(node_id("a")).unwrap().eligible);
}

#[test]
fn a_node_that_goes_down_ends_its_drain_unless_an_alloc_there_must_never_run_twice() {
    let lone = service("lone").group("Disconnect", json!({"Replace": false}));
    let mut world = World::new(&["a"]);
    world.run(&service("web"));
    world.drain("a", MINUTE);
    world.lose("a");
    assert_eq!(world.stage("a"), DrainStage::Complete);

    let mut world = World::settled_on_a(&[lone], &[]);
    world.drain("a", MINUTE);
    world.lose("a");
    world.join("b");
    world.wait(600);
    assert_eq!(world.waits("a"), ["lone.g[0] (ID) may be running still, until `drover alloc stop` gives it up."]);
}

#[test]
fn a_node_that_goes_down_as_its_deadline_passes_loses_its_allocations_and_ends_its_drain() {
    let web = service("web").group("Disconnect", json!({"LostAfter": 600_000_000_000_u64}));
    let mut world = World::settled_on_a(&[web], &[]);
    let first = world.only("web").id;
    world.drain("a", MINUTE);
    world.now = world.now + Duration::from_secs(60);
    world.lose("a");
    assert_eq!(
        (world.state.alloc(first).unwrap().progress.status, world.stage("a")),
        (AllocStatus::Lost, DrainStage::Complete)
    );
}

#[test]
fn a_forced_evaluation_places_once_more_what_had_been_given_up() {
    let once = json!({"Attempts": 1, "Interval": 3_600_000_000_000_u64, "Unlimited": false});
    let mut world = World::settled_on_a(&[batch("sum").group("ReschedulePolicy", once)], &[]);
    for _ in 0..2 {
        world.exit_all("sum", 1);
        world.wait(60);
        world.sync_nodes();
    }
    let evaluate = |world: &mut World, force_reschedule| {
        world.command(&Command::EvaluateJob { job: key("sum"), force_reschedule, eval: world.eval() });
        world.sync_nodes();
        world.record("sum").status()
    };
    assert_eq!([false, true].map(|force| evaluate(&mut world, force)), [JobStatus::Dead, JobStatus::Running]);
    world.exit_all("sum", 1);
    world.wait(60);
    assert_eq!(world.record("sum").status(), JobStatus::Dead);
}
