//! Deployments: health, deadlines, canaries, reverts and retries.

use drover_model::Timestamp;
use drover_model::acl::{AllowDenyList, Namespace};
use drover_model::alloc::event::{Exit, TaskEvent, TaskEventKind};
use drover_model::alloc::input_wait::{InputWait, UnusedResources};
use drover_model::alloc::progress::{Progress, TaskPhase, TaskState};
use drover_model::deployment::{AllocHealth, Deployment};
use drover_model::input::MissingInputs;
use drover_state::{AccessCommand, Command, DeploymentAction, DeploymentCommand, Retention};
use serde_json::{Value, json};

use super::fixtures::{Spec, job, key, service};
use super::world::World;
use crate::Explainer;

const SECOND: u64 = 1_000_000_000;

fn web(count: u32, update: Value) -> Spec {
    service("web").count(count).group("Update", update)
}

/// A cluster in which `spec` has been rolled out as version 0.
fn stable(nodes: &[&str], spec: &Spec) -> World {
    let mut world = World::new(nodes);
    world.run(spec);
    world.wait(10);
    assert_eq!(world.statuses(), ["successful"]);
    world.take_actions();
    world
}

impl World {
    fn latest(&self) -> &Deployment {
        self.state.latest_deployment(&key("web")).unwrap()
    }

    fn statuses(&self) -> Vec<&str> {
        self.state.deployments_of_job(&key("web")).map(|deployment| deployment.status()).collect()
    }

    /// The version of each live allocation, with a star for a canary.
    fn versions(&self) -> String {
        let live = self.live("web");
        let named = live.iter().map(|alloc| {
            format!(
                "{}{}",
                self.state.version(alloc.revision).unwrap().number,
                if alloc.is_canary() { "*" } else { "" }
            )
        });
        let mut versions: Vec<_> = named.collect();
        versions.sort();
        versions.join(" ")
    }

    fn deployment_action(&mut self, order: DeploymentAction) -> Result<(), String> {
        let command = DeploymentCommand::Order { deployment: self.latest().id, order, eval: self.eval() };
        let command = Command::Deployment(command);
        self.state.clone().apply(self.now, &command).map_err(|rejection| rejection.to_string())?;
        self.command(&command);
        Ok(())
    }

    fn resubmit(&mut self, spec: &Spec, redeploy: bool) {
        self.command(&self.state.submission(spec.build(), None, None, redeploy, self.eval()));
        self.sync_nodes();
    }

    /// Lets time pass while nodes do as they are told.
    fn run_for(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.sync_nodes();
            self.wait(1);
        }
        self.sync_nodes();
    }

    fn crash_newest(&mut self) {
        let current = self.record("web").current.revision();
        for alloc in self.live("web").iter().filter(|alloc| alloc.revision == current) {
            self.exit(alloc, 1);
        }
    }
}

#[test]
fn a_deployment_counts_its_allocs_and_makes_its_version_stable() {
    let spec = web(3, json!({"MaxParallel": 2}));
    let mut world = stable(&["a"], &spec);
    world.run(&spec.command("v1"));
    world.wait(9);
    assert_eq!(
        (world.latest().progress().as_str(), world.versions().as_str()),
        ("0 of 3 copies healthy, 2 on trial", "0 1 1")
    );
    world.new_leader();
    world.run_for(5);
    assert_eq!(world.latest().progress(), "2 of 3 copies healthy, 1 on trial");
    assert!(!world.record("web").is_stable(world.latest().revision));
    world.run_for(10);
    assert_eq!(world.statuses(), ["successful", "successful"]);
    assert!(world.record("web").is_stable(world.latest().revision));
}

#[test]
fn an_edit_in_place_of_healthy_allocs_succeeds_at_once_and_no_change_makes_no_deployment() {
    let spec = web(2, json!({}));
    let mut world = stable(&["a"], &spec);
    world.resubmit(&spec, false);
    assert_eq!(world.statuses(), ["successful"]);
    world.resubmit(&spec.priority(60), false);
    assert_eq!(world.statuses(), ["successful", "successful"]);
}

#[test]
fn a_canary_runs_beside_the_others_and_takes_a_place_once_promoted() {
    let spec = web(2, json!({"Canary": 1}));
    let mut world = stable(&["a", "b"], &spec);
    let planned = Explainer::default()
        .preview(&world.state, &spec.clone().command("v1").build(), None, false, world.now)
        .unwrap()
        .groups["g"];
    assert_eq!((planned.canary, planned.destructive), (1, 2));
    world.run(&spec.command("v1"));
    let refusal = "the group g cannot be promoted yet: 0 of its 1 canaries are healthy";
    assert_eq!(world.deployment_action(DeploymentAction::Promote(vec![])), Err(refusal.into()));
    world.wait(3600);
    assert_eq!((world.versions().as_str(), world.latest().status()), ("0 0 1*", "running"));
    assert!(world.why("web").contains("has healthy canaries, and waits for `drover deployment promote"));
    let canary = world.latest().groups["g"].canaries[0];
    assert!(world.deployment_action(DeploymentAction::Promote(vec!["other".into()])).is_err());
    world.deployment_action(DeploymentAction::Promote(vec![])).unwrap();
    assert_eq!(world.versions(), "0 1 1", "the canary's elder waits for its tags to be swapped");
    world.run_for(10);
    assert_eq!((world.versions().as_str(), world.latest().status()), ("1 1", "successful"));
    assert!(world.state.alloc(canary).unwrap().is_live());
}

#[test]
fn until_a_promotion_old_allocs_come_back_in_the_old_version_and_the_group_does_not_grow() {
    let spec = web(2, json!({"Canary": 1}));
    let mut world = stable(&["a", "b", "c"], &spec);
    world.run(&spec.command("v1").count(3));
    world.lose("a");
    world.run_for(10);
    let old = world.live("web").into_iter().find(|alloc| !alloc.is_canary()).unwrap();
    world.exit(&old, 1);
    world.run_for(30);
    assert_eq!(world.versions(), "0 0 1*");
    world.deployment_action(DeploymentAction::Promote(vec![])).unwrap();
    world.run_for(30);
    assert_eq!((world.versions().as_str(), world.latest().status()), ("1 1 1", "successful"));
}

#[test]
fn canaries_promote_themselves_if_asked_and_go_when_their_deployment_fails() {
    let spec = web(2, json!({"Canary": 2, "AutoPromote": true}));
    let mut world = stable(&["a"], &spec);
    world.run(&spec.clone().command("v1"));
    assert_eq!(world.versions(), "0 0 1* 1*");
    world.run_for(11);
    assert_eq!((world.versions().as_str(), world.latest().status()), ("1 1", "successful"));
    world.run(&spec.command("v2"));
    world.deployment_action(DeploymentAction::Fail).unwrap();
    world.run_for(60);
    assert_eq!(world.versions(), "1 1");
    assert!(world.deployment_action(DeploymentAction::Pause).unwrap_err().ends_with("has ended: its status is failed"));
}

#[test]
fn a_system_job_makes_canaries_of_a_share_of_its_nodes() {
    let spec = job("web", "system").group("Update", json!({"Canary": 30, "MaxParallel": 4}));
    let mut world = stable(&["a", "b", "c", "d"], &spec);
    world.run(&spec.command("v1"));
    world.join("e");
    world.run_for(20);
    assert_eq!(world.versions(), "0 0 0 1* 1*");
    world.deployment_action(DeploymentAction::Promote(vec![])).unwrap();
    world.run_for(10);
    assert_eq!((world.versions().as_str(), world.latest().status()), ("1 1 1 1 1", "successful"));
}

#[test]
fn a_node_that_only_the_previous_version_matches_has_it_as_soon_as_the_canaries_are_placed() {
    let spec = job("web", "system").group("Update", json!({"Canary": 50}));
    let mut world = stable(&["a rack=r1", "b"], &spec);
    world.submit(&spec.command("v1").on("rack", "r1"));
    assert_eq!((world.versions(), world.nodes_of("web")), ("0 1*".into(), "a b".into()));
}

#[test]
fn a_version_that_makes_no_progress_is_reverted_without_touching_what_it_never_reached() {
    let spec = web(3, json!({"AutoRevert": true, "HealthyDeadline": 15 * SECOND, "ProgressDeadline": 20 * SECOND}));
    let mut world = stable(&["a"], &spec);
    let untouched = world.live("web")[1..].to_vec();
    world.run(&spec.command("bad"));
    world.crash_newest();
    world.wait(19);
    assert_eq!(world.statuses(), ["successful", "running"]);
    world.run_for(11);
    assert_eq!((world.statuses(), world.versions()), (vec!["successful", "failed", "successful"], "2 2 2".into()));
    assert!(untouched.iter().all(|alloc| world.state.alloc(alloc.id).unwrap().is_live()));
    let failed = world.state.deployments_of_job(&key("web")).nth(1).unwrap();
    assert_eq!(failed.description(), "Failed due to progress deadline - rolling back to job version 0");
    insta::assert_snapshot!(world.without_ids(failed.to_string()));
}

#[test]
fn the_latest_stable_version_outlasts_the_history_and_collection() {
    let spec = web(1, json!({"AutoRevert": true}));
    let mut world = stable(&["a"], &spec);
    for nth in 1..=8 {
        world.run(&spec.clone().command(&format!("v{nth}")));
    }
    world.collect(&Retention::default());
    assert_eq!(world.statuses(), ["running"]);
    world.deployment_action(DeploymentAction::Fail).unwrap();
    assert_eq!(*world.record("web").job(), spec.build());
}

#[test]
fn an_alloc_that_never_starts_is_unhealthy_at_its_deadline() {
    let spec = web(2, json!({"HealthyDeadline": 20 * SECOND, "ProgressDeadline": 0}));
    let mut world = World::new(&["a"]);
    world.submit(&spec);
    world.wait(19);
    assert_eq!(world.statuses(), ["running"]);
    world.wait(1);
    assert_eq!(world.latest().description(), "Failed due to unhealthy allocations");
}

#[test]
fn a_new_leader_hears_from_the_nodes_before_it_holds_a_deployment_to_its_deadlines() {
    let mut world = World::new(&["a"]);
    world.submit(&web(1, json!({})));
    world.now = world.now + std::time::Duration::from_secs(3600);
    world.new_leader();
    world.wait(2);
    world.run_for(10);
    assert_eq!(world.statuses(), ["successful"]);
}

#[test]
fn a_new_leader_finds_no_alloc_healthy_on_a_report_from_before_its_time() {
    let spec = web(2, json!({}));
    let mut world = stable(&["a"], &spec);
    world.run(&spec.command("bad"));
    world.now = world.now + std::time::Duration::from_secs(60);
    world.new_leader();
    world.wait(2);
    world.crash_newest();
    assert_eq!((world.versions().as_str(), world.latest().groups["g"].healthy), ("0", 0));
}

#[test]
fn a_version_that_had_no_deployment_is_stable_if_it_is_healthy_when_the_next_one_comes() {
    for (crashes, outcome) in [(0, "rolling back to job version 0"), (1, "no stable job version to auto revert to")] {
        let mut world = World::new(&["a"]);
        world.run(&web(2, json!({"MaxParallel": 0})));
        world.wait(10);
        for alloc in world.live("web")[..crashes].iter() {
            world.exit(alloc, 1);
        }
        world.run(&web(2, json!({"AutoRevert": true})).command("bad"));
        world.deployment_action(DeploymentAction::Fail).unwrap();
        let failed = world.state.deployments_of_job(&key("web")).next().unwrap();
        assert_eq!(failed.description(), format!("Deployment marked as failed - {outcome}"));
    }
}

#[test]
fn an_alloc_has_its_whole_healthy_deadline_after_a_pause() {
    let mut world = World::new(&["a"]);
    world.submit(&web(1, json!({})));
    world.deployment_action(DeploymentAction::Pause).unwrap();
    world.wait(3600);
    world.sync_nodes();
    world.deployment_action(DeploymentAction::Resume).unwrap();
    world.wait(10);
    assert_eq!(world.statuses(), ["successful"]);
}

#[test]
fn a_plan_keeps_the_canaries_that_an_edit_does_not_replace() {
    let spec = web(2, json!({"Canary": 1}));
    let mut world = stable(&["a"], &spec);
    world.run(&spec.clone().command("v1"));
    let planned = |spec: Spec| {
        Explainer::default().preview(&world.state, &spec.build(), None, false, world.now).unwrap().groups["g"]
    };
    let [kept, replaced] = [spec.clone().command("v1").priority(60), spec.command("v2")].map(planned);
    assert_eq!([(kept.in_place, kept.stop), (replaced.in_place, replaced.stop)], [(1, 0), (0, 1)]);
}

#[test]
fn an_allocation_is_not_healthy_while_its_poststart_task_is_retried() {
    let warm =
        json!({"Name": "warm", "Driver": "raw_exec", "Config": {"command": "x"}, "Lifecycle": {"Hook": "poststart"}});
    let main = json!({"Name": "main", "Driver": "raw_exec", "Config": {"command": "x"}});
    let failure = vec![TaskEvent { at: Timestamp(0), kind: TaskEventKind::Terminated(Exit::Code(1)) }];
    let cases = [
        (TaskPhase::Running, vec![], "successful"),
        (TaskPhase::Pending, failure.clone(), "running"),
        (TaskPhase::Running, failure.clone(), "running"),
        (TaskPhase::Dead, failure, "successful"),
    ];
    for (phase, events, expected) in cases {
        let mut world = World::new(&["a"]);
        world.run(&service("web").group("Tasks", json!([warm, main])));
        let alloc = world.only("web");
        let mut progress = alloc.progress.clone();
        progress.tasks = vec![
            TaskState { name: "warm".into(), phase, events, ..TaskState::default() },
            TaskState { name: "main".into(), phase: TaskPhase::Running, ..TaskState::default() },
        ];
        world.report(&alloc, progress);
        world.wait(15);
        assert_eq!(world.statuses(), [expected], "{phase:?}");
    }
}

#[test]
fn a_system_job_spaces_its_steps_by_its_stagger() {
    let read_back = json!({"Stagger": 30 * SECOND, "AutoRevert": false});
    let updates = [(json!({"Stagger": 20 * SECOND}), 20), (json!({"Stagger": 30 * SECOND}), 30), (read_back, 10)];
    for (update, seconds) in updates {
        let spec = job("web", "system").group("Update", update);
        let mut world = World::new(&["a", "b"]);
        world.run(&spec);
        world.run_for(60);
        world.run(&spec.command("v1"));
        world.run_for(seconds - 1);
        assert_eq!(world.versions(), "0 1");
        world.run_for(1);
        assert_eq!(world.versions(), "1 1");
    }
}

#[test]
fn reports_and_health_results_that_trickle_in_share_their_passes() {
    /// Nodes report on one allocation a millisecond. Returns how many passes the job took until its deployment ended.
    fn passes(world: &mut World, spec: &Spec) -> u64 {
        let before = world.scheduler.passes();
        world.submit(spec);
        while world.latest().is_active() {
            for report in world.pending_reports() {
                world.advance(std::time::Duration::from_millis(1));
                let alloc = world.state.alloc(report.alloc).unwrap().clone();
                let mut progress = report.progress;
                progress.tasks[0].started = Some(world.now);
                world.report(&alloc, progress);
            }
            world.wait(1);
        }
        assert_eq!(world.latest().status(), "successful");
        world.scheduler.passes() - before
    }

    let spec = web(400, json!({"MaxParallel": 200})).task("Resources", json!({"CPU": 1, "MemoryMB": 10}));
    let mut world = World::new(&["a", "b", "c", "d", "e", "f"]);
    assert_eq!(passes(&mut world, &spec), 4, "placing, reports, verdicts and the end");
    // 800 reports, and 400 allocations that each become healthy at a different moment.
    let rolling = passes(&mut world, &spec.command("v1"));
    assert!(rolling < 100, "{rolling} looks");
}

#[test]
fn a_failed_rollout_spreads_no_further_and_submitting_again_tries_again() {
    let never = json!({"Attempts": 0, "Unlimited": false});
    let spec = web(3, json!({})).group("ReschedulePolicy", never);
    let mut world = stable(&["a", "b", "c"], &spec);
    let edited = spec.command("v1");
    world.run(&edited);
    world.crash_newest();
    assert_eq!(world.latest().description(), "Failed due to unhealthy allocations");
    world.lose("b");
    world.run_for(20);
    assert_eq!(world.versions(), "0 0");
    world.resubmit(&edited, false);
    world.run_for(30);
    assert_eq!((world.statuses(), world.versions()), (vec!["successful", "failed", "successful"], "2 2 2".into()));

    world.crash_newest();
    world.resubmit(&edited, false);
    assert_eq!(world.versions(), "3 3 3", "its reschedules were used up");
}

#[test]
fn a_paused_rollout_replaces_nothing_and_misses_no_deadline() {
    let spec = web(2, json!({}));
    let mut world = stable(&["a"], &spec);
    world.run(&spec.command("v1"));
    world.deployment_action(DeploymentAction::Pause).unwrap();
    world.wait(3600);
    assert_eq!((world.versions().as_str(), world.latest().status()), ("0 1", "paused"));
    world.deployment_action(DeploymentAction::Resume).unwrap();
    world.run_for(10);
    assert_eq!((world.versions().as_str(), world.latest().status()), ("1 1", "successful"));
}

#[test]
fn with_manual_health_only_a_user_moves_the_rollout_on() {
    let mut world = stable(&["a"], &web(2, json!({})));
    world.run(&web(2, json!({"HealthCheck": "manual"})).command("v1"));
    world.wait(400);
    let [first, old] = [0, 1].map(|index| world.live("web")[index].id);
    assert_eq!(world.versions(), "0 1");
    assert!(world.why("web").contains("waits for a user to say whether its new copies are healthy"));
    assert!(world.deployment_action(DeploymentAction::SetHealth { healthy: vec![old], unhealthy: vec![] }).is_err());
    world.deployment_action(DeploymentAction::SetHealth { healthy: vec![first], unhealthy: vec![] }).unwrap();
    assert_eq!(world.versions(), "1 1");
    let second = world.live("web")[1].id;
    world.deployment_action(DeploymentAction::SetHealth { healthy: vec![], unhealthy: vec![second] }).unwrap();
    assert_eq!((world.latest().status(), world.live("web")[1].health()), ("failed", Some(AllocHealth::Unhealthy)));
}

#[test]
fn a_redeploy_rolls_an_unchanged_job() {
    let spec = web(2, json!({}));
    let mut world = stable(&["a"], &spec);
    world.resubmit(&spec, true);
    assert_eq!(world.take_actions(), ["stop (Updated) web.g[0] on a", "place web.g[0] on a, to follow"]);
    world.run_for(20);
    assert_eq!((world.versions().as_str(), world.latest().status()), ("1 1", "successful"));
}

#[test]
fn a_rollout_halts_at_an_alloc_that_waits_for_an_input() {
    let spec = web(4, json!({"MaxParallel": 2}));
    let mut world = stable(&["a"], &spec);
    world.submit(&spec.command("v1"));
    world.command(&Command::Reports(world.pending_reports()));
    let waiter = world.live("web")[0].clone();
    let tasks = vec![("t".into(), MissingInputs::new(Vec::new()))];
    let input_wait = InputWait { number: 1, tasks, ready: false, unused: UnusedResources::All };
    world.report(&waiter, Progress { input_wait: Some(Box::new(input_wait)), ..Progress::default() });
    let others: Vec<_> = world.pending_reports().into_iter().filter(|report| report.alloc != waiter.id).collect();
    world.command(&Command::Reports(others));
    world.wait(400);
    assert_eq!(
        (world.versions().as_str(), world.latest().progress().as_str()),
        ("0 0 1 1", "1 of 4 copies healthy, 1 on trial")
    );
}

#[test]
fn a_newer_version_or_a_stop_cancels_a_deployment_and_a_purged_job_leaves_none() {
    let spec = web(1, json!({}));
    let mut world = World::new(&["a"]);
    world.run(&spec);
    world.run(&spec.command("v1"));
    world.command(&Command::StopJob { job: key("web"), purge: true, skip_delays: false, eval: world.eval() });
    let described: Vec<_> =
        world.state.deployments_of_job(&key("web")).map(|deployment| deployment.description()).collect();
    assert_eq!(described, ["Cancelled due to newer version of job", "Cancelled because job is stopped"]);
    world.collect(&Retention::default());
    assert_eq!(world.state.deployments(..).count(), 0);
}

fn disable_host_network(world: &mut World) {
    let network_modes = AllowDenyList { disabled: vec!["host".into()], ..AllowDenyList::default() };
    let namespace = Namespace { name: "default".into(), network_modes, ..Namespace::default() };
    world.command(&Command::Access(AccessCommand::PutNamespace(namespace)));
}

#[test]
fn why_names_the_rule_that_a_namespace_gained_after_its_job_was_submitted() {
    let mut world = stable(&["a"], &web(1, json!({})));
    disable_host_network(&mut world);
    let why = Explainer::default().explain(&world.state, &key("web"), None, world.now);
    assert!(why.all_running() && !why.is_healthy());
    let text = why.to_string();
    assert!(
        text.starts_with(r#"web would now be refused: namespace "default" does not allow the network mode"#),
        "{text}"
    );
}

#[test]
fn a_stable_version_that_is_no_longer_allowed_is_named_and_not_reverted_to() {
    let spec = web(1, json!({"AutoRevert": true}));
    let mut world = stable(&["a"], &spec);
    world.run(&spec.command("bad"));
    disable_host_network(&mut world);
    world.deployment_action(DeploymentAction::Fail).unwrap();
    let description = world.state.latest_deployment(&key("web")).unwrap().description();
    assert!(description.ends_with("stable job version 0, which would now be refused"), "{description}");
    assert_eq!(world.record("web").current.number, 1);
}

#[test]
fn away_from_holds_for_an_allocation_until_the_rollout_that_drops_it_has_replaced_it() {
    let plain = web(1, json!({"Canary": 1}));
    let mut world = stable(&["a"], &plain.clone().rule("", "away_from", "db"));
    world.run(&service("db").priority(90));
    world.run(&plain.command("v1"));
    world.run_for(15);
    assert_eq!((world.versions(), world.nodes_of("db")), ("0 1*".into(), String::new()));
    assert!(world.why("db").contains("the away_from rule of web"), "{}", world.why("db"));
    world.deployment_action(DeploymentAction::Promote(vec![])).unwrap();
    world.run_for(15);
    assert_eq!((world.versions(), world.nodes_of("db")), ("1".into(), "a".into()));
}

#[test]
fn an_allocation_that_a_held_rollout_has_not_reached_follows_the_peer_of_its_own_version() {
    let mut world = World::new(&["a", "b"]);
    let on = |node| service("db").rule("${node.unique.name}", "=", node);
    let plain = web(1, json!({"Canary": 1}));
    world.run(&on("a"));
    world.run(&plain.clone().beside("db"));
    world.run_for(15);
    world.run(&plain.command("v1"));
    world.run_for(15);
    world.deployment_action(DeploymentAction::Fail).unwrap();
    world.run_for(15);
    assert_eq!(world.nodes_of("web"), "a");
    world.run(&on("b"));
    world.run_for(15);
    assert_eq!((world.versions(), world.nodes_of("web")), ("0".into(), "b".into()));
}

#[test]
fn an_allocation_that_was_out_of_touch_is_not_replaced_by_a_version_that_failed_meanwhile() {
    let spec = service("web").group("Disconnect", json!({"LostAfter": 3600 * SECOND, "Replace": false}));
    let mut world = stable(&["a"], &spec);
    world.lose("a");
    world.run(&spec.command("v1"));
    world.deployment_action(DeploymentAction::Fail).unwrap();
    world.join("a");
    world.run_for(15);
    assert_eq!((world.versions(), world.statuses()), ("0".into(), vec!["successful", "failed"]));
}

#[test]
fn a_revert_to_a_stable_version_has_no_canaries() {
    let good = web(2, json!({"Canary": 1, "AutoRevert": true}));
    let mut world = stable(&["a", "b"], &good);
    world.run(&good.clone().command("v1"));
    world.wait(10);
    world.deployment_action(DeploymentAction::Promote(Vec::new())).unwrap();
    world.sync_nodes();
    world.deployment_action(DeploymentAction::Fail).unwrap();
    assert_eq!((world.latest().version, world.latest().groups["g"].desired_canaries), (2, 0));
    for _ in 0..3 {
        world.sync_nodes();
        world.wait(10);
    }
    assert_eq!((world.versions().as_str(), world.latest().status()), ("2 2", "successful"));
}
