//! The hints that `why` adds to an unmet rule, and to an allocation that is not replaced.

use serde_json::json;

use super::fixtures::service;
use super::world::World;

const SECOND: u64 = 1_000_000_000;

#[track_caller]
fn assert_says(world: &World, job: &str, words: &str) {
    let why = world.why(job);
    assert!(why.contains(words), "{why}");
}

#[test]
fn a_beside_rule_says_what_became_of_its_peer() {
    let mut world = World::new(&["a"]);
    world.run(&service("ledger").memory(5000));
    world.run(&service("scribe").beside("ledger"));
    world.run(&service("clerk").beside("legder"));
    assert_says(&world, "scribe", "ledger is on no node itself: see `drover why ledger`.");
    assert_says(&world, "clerk", r#"There is no job "legder" to run beside. Did you mean "ledger"?"#);
}

#[test]
fn a_misspelt_value_gets_a_suggestion_and_another_number_does_not() {
    let mut world = World::new(&["a stage=production rack=rack-1", "b rack=rack-2", "c rack=rack-3", "d rack=rack-4"]);
    world.run(&service("typo").on("stage", "Prodution"));
    world.run(&service("early").on("rack", "rack-5"));
    assert_says(&world, "typo", r#"No node has meta.stage = "Prodution". Did you mean "production"?"#);
    assert_says(&world, "early", r#"1 has "rack-3", 1 has another value)"#);
    assert!(!world.why("early").contains("Did you mean"));
}

#[test]
fn a_version_that_fails_only_for_its_suffix_is_pointed_to_semver() {
    let mut world = World::new(&["a kernel=6.1.0-18-amd64"]);
    world.run(&service("modern").rule("${meta.kernel}", "version", "> 3.19"));
    world.run(&service("future").rule("${meta.kernel}", "version", "> 9"));
    assert_says(&world, "modern", "`semver` would let pass");
    assert!(!world.why("future").contains("semver"));
    world.run(&service("modern").rule("${meta.kernel}", "semver", "> 3.19"));
    assert_eq!(world.nodes_of("modern"), "a");
}

#[test]
fn the_job_that_is_in_the_way_is_named() {
    let mut world = World::new(&["a"]);
    world.run(&service("proxy-1").port(80));
    world.run(&service("web").port(80));
    world.run(&service("shy").rule("", "away_from", "proxy-[0-9]"));
    assert_says(&world, "web", "with the port in use by proxy-1.");
    assert_says(&world, "shy", "with proxy-1 on it.");
}

#[test]
fn only_the_first_few_jobs_that_stay_away_from_another_are_named() {
    let mut world = World::new(&["a", "b", "c", "d", "e"]);
    for name in ["v", "w", "x", "y", "z"] {
        world.run(&service(name).rule("", "away_from", "*"));
    }
    world.run(&service("late"));
    assert_eq!(world.record("late").backlog.unplaced[0].filters.len(), 4);
    assert_says(&world, "late", "the away_from rules of 2 more jobs  rules out the last 2");
}

#[test]
fn preemption_is_offered_only_where_it_would_help() {
    let mut world = World::new(&["a"]);
    world.run(&service("filler").memory(900).priority(20));
    world.run(&service("equal").memory(500).priority(25));
    world.run(&service("vip").memory(500).priority(30));
    assert!(!world.why("equal").contains("preempt"));
    assert_says(&world, "vip", "on a, after `drover operator scheduler set-config -preempt-service-scheduler=true`");
    world.configure(|config| config.preemption.service = true);
    assert_eq!(world.nodes_of("vip"), "a");
}

#[test]
fn an_alloc_that_is_not_replaced_says_what_it_waits_for() {
    let mut world = World::new(&["a"]);
    world.run(&service("single").group("Disconnect", json!({"Replace": false})));
    world.run(&service("fenced").group("Disconnect", json!({"StopOnClientAfter": 90 * SECOND})));
    world.run(&service("web").count(2));
    world.run(&service("web").count(2).command("v1"));
    assert_says(&world, "web", "is running. It is of an earlier version, and waits for the new copies");
    world.join("b");
    world.lose("a");
    world.wait(30);
    assert_says(&world, "single", "keeps it from being replaced");
    assert_says(&world, "fenced", "once it has surely ended, in 1m7s at the latest.");
}
