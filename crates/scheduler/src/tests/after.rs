//! `after`: a job waits for others without holding resources, and only for the first start of each version.

use drover_model::launch::Dispatch;
use drover_model::scaling::ScalingRequest;
use drover_state::{Command, JobStatus, Outcome, Retention, ScaleCommand};
use serde_json::json;

use super::fixtures::{Spec, batch, job, key, service};
use super::world::World;

impl Spec {
    fn after(mut self, name: &str, state: &str) -> Self {
        let mut all = self.0["After"].as_array().cloned().unwrap_or_default();
        all.push(json!({"Name": name, "State": state}));
        self.0["After"] = all.into();
        self
    }
}

#[test]
fn jobs_start_in_the_order_of_their_needs_whatever_the_order_of_submission() {
    let specs = [
        service("app").memory(800).after("schema", "succeeded").after("db", "healthy"),
        batch("schema").memory(800).after("db", "healthy"),
        service("db").count(2),
    ];
    for order in [[0, 1, 2], [2, 1, 0], [1, 2, 0]] {
        let mut world = World::new(&["a"]);
        let nodes_of = |world: &World| ["db", "schema", "app"].map(|job| world.nodes_of(job));
        for nth in order {
            world.submit(&specs[nth]);
        }
        world.new_leader();
        assert_eq!(nodes_of(&world), ["a a", "", ""]);
        assert_eq!((world.record("app").status(), world.queued("app")), (JobStatus::Pending, 0));
        world.sync_nodes();
        assert_eq!(nodes_of(&world), ["a a", "a", ""]);
        world.exit_all("schema", 0);
        assert_eq!(nodes_of(&world), ["a a", "", "a"]);
    }
}

#[test]
fn a_job_is_healthy_only_with_all_its_allocs_and_checks() {
    let mut world = World::new(&["a"]);
    let check = json!({"Type": "tcp", "PortLabel": "http", "Interval": 1_000_000_000, "Timeout": 1_000_000_000});
    let checked =
        service("checked").port(0).group("Services", json!([{"Name": "s", "Provider": "nomad", "Checks": [check]}]));
    let needs =
        [checked, service("short").count(2).memory(500), service("none").count(0), job("far", "system").on("x", "y")];
    for need in needs {
        let name = need.build().id.clone();
        world.run(&need);
        world.run(&service(&format!("after-{name}")).after(&name, "healthy"));
        assert_eq!(world.nodes_of(&format!("after-{name}")), "", "{name}");
    }
    assert_eq!(world.nodes_of("checked"), "a");
    assert!(world.why("after-checked").contains("0 of 1 copy"));
    assert!(world.why("after-short").contains("1 of 2 copies run and pass their checks"));
    world.join("b x=y");
    world.sync_nodes();
    assert_eq!(["short", "far"].map(|name| world.live(&format!("after-{name}")).len()), [1, 1]);
}

#[test]
fn a_later_failure_stops_nothing_and_the_old_version_is_kept_whole_while_an_edit_waits() {
    let mut world = World::new(&["a"]);
    let app = service("app").after("db", "healthy");
    for spec in &[service("db"), app.clone()] {
        world.run(spec);
    }
    world.wait(60);
    let old = world.only("app").revision;
    world.stop("db");
    world.sync_nodes();
    for release in 1..9 {
        world.run(&app.clone().command(&format!("v{release}")));
    }
    world.join("b");
    world.lose("a");
    world.collect(&Retention::default());
    world.sync_nodes();
    world.wait(3600);
    assert_eq!((world.nodes_of("app").as_str(), world.only("app").revision), ("b", old));
    assert!(world.why("app").contains("an earlier version goes on, with 1 copy"));
    assert!(world.state.active_deployment(&key("app")).is_none());

    world.run(&service("db"));
    assert_eq!(world.only("app").revision, world.record("app").current.revision());
}

#[test]
fn a_stopped_version_does_not_come_back_while_the_next_waits() {
    let mut world = World::new(&["a"]);
    for spec in &[service("app"), batch("report")] {
        world.run(spec);
    }
    world.stop("app");
    world.exit_all("report", 0);
    world.run(&service("app").after("db", "healthy"));
    world.run(&batch("report").command("v1").after("db", "healthy"));
    assert_eq!([world.nodes_of("app"), world.nodes_of("report")], ["", ""]);
    world.stop("report");
    world.run(&service("db"));
    assert_eq!((world.nodes_of("report").as_str(), world.record("report").outcome()), ("", Some(Outcome::Interrupted)));
}

#[test]
fn a_result_is_remembered_past_collection_until_the_job_is_submitted_again() {
    let mut world = World::new(&["a"]);
    for spec in &[batch("good"), batch("bad").only_once()] {
        world.run(spec);
    }
    world.exit_all("good", 0);
    world.exit_all("bad", 1);
    world.collect(&Retention::default());
    world.run(&batch("first").after("good", "succeeded"));
    world.run(&batch("second").after("bad", "succeeded"));
    assert_eq!([world.nodes_of("first"), world.nodes_of("second")], ["a", ""]);
    assert!(world.why("second").contains("but that job failed"));

    world.run(&batch("good").command("v1"));
    world.run(&batch("third").after("good", "succeeded"));
    world.purge("good");
    assert!(world.why("third").contains("there is no such job yet"));
}

#[test]
fn each_launch_waits_for_the_run_that_was_launched_with_it() {
    let mut world = World::new(&["a"]);
    world.run(&batch("a-report").each_minute(false).after("b-load", "succeeded"));
    world.run(&batch("b-load").each_minute(true).only_once());
    for code in [0, 1] {
        world.wait(60);
        let [report, load] = ["a-report", "b-load"].map(|parent| world.runs(parent).pop().unwrap());
        assert_eq!(world.nodes_of(&report), "");
        world.exit_all(&load, code);
        assert_eq!(world.nodes_of(&report), if code == 0 { "a" } else { "" });
        world.exit_all(&report, 0);
    }
    world.wait(60);
    world.exit_all(&world.runs("b-load").pop().unwrap(), 0);
    world.sync_nodes();
    assert_eq!(world.launches("a-report"), ["succeeded", "running", "skipped"]);
}

#[test]
fn dispatches_that_wait_together_still_start_in_turn() {
    let mut world = World::new(&["a"]);
    world.run(&batch("mail").at_a_time(1).after("relay", "healthy"));
    let runs = [(); 3].map(|()| world.dispatch("mail", Dispatch::default()));
    world.run(&service("relay"));
    assert_eq!(runs.map(|run| world.nodes_of(&run)), ["a", "", ""]);
}

#[test]
fn why_follows_the_chain_to_its_root() {
    let mut world = World::new(&["a"]);
    world.run(&service("app").after("seed", "succeeded").after("cache", "healthy"));
    world.run(&batch("seed").after("schema", "succeeded"));
    world.run(&batch("schema").only_once());
    world.exit_all("schema", 3);
    let expected = "\
app waits for seed and cache. A dependency has failed.
  app needs seed to succeed (app.hcl:1), but that job waits too.
  app needs cache to be healthy (app.hcl:1), but there is no such job yet.
  seed needs schema to succeed (seed.hcl:1), but that job failed.
It starts by itself once that changes. Until then it holds no room.

schema is not running";
    let why = world.why("app");
    assert!(why.starts_with(expected) && why.contains("exited with code 3"), "{why}");
}

#[test]
fn a_cycle_is_refused_by_its_names() {
    let mut world = World::new(&["a"]);
    for spec in &[service("x").after("y", "healthy"), service("y").after("z", "healthy")] {
        world.run(spec);
    }
    let closing = service("z").after("x", "healthy");
    assert!(world.refusal(&world.submission(&closing)).contains("these would: z after x after y after z."));
    world.stop("y");
    world.run(&closing);
    assert!(
        world.refusal(&world.submission(&service("y").after("z", "healthy"))).contains("y after z after x after y")
    );
}

#[test]
fn a_run_that_waits_gives_way_to_the_next_launch_once_its_parent_is_edited() {
    let mut world = World::new(&["a"]);
    world.run(&batch("report").each_minute(true).after("laod", "succeeded"));
    world.wait(120);
    world.run(&batch("report").each_minute(true));
    assert_eq!(world.launches("report"), ["pending", "skipped"]);
    world.wait(60);
    world.sync_nodes();
    assert_eq!(world.launches("report"), ["interrupted", "skipped", "running"]);
}

#[test]
fn a_job_that_runs_is_scaled_whatever_has_become_of_what_it_came_after() {
    let mut world = World::new(&["a"]);
    for spec in &[service("db"), service("app").count(2).after("db", "healthy")] {
        world.run(spec);
    }
    world.stop("db");
    // Scaling up from zero is a first start again.
    for (count, nodes_of) in [(3, "a a a"), (1, "a"), (0, ""), (1, "")] {
        world.sync_nodes();
        world.wait(60);
        let job = key("app");
        let group = world.record("app").job().groups[0].name.clone();
        let request = ScalingRequest { count: Some(count), ..ScalingRequest::default() };
        world.command(&Command::ScaleJob(ScaleCommand { job, group, request, expected: None, eval: world.eval() }));
        assert_eq!(world.nodes_of("app"), nodes_of);
    }
}
