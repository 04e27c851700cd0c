//! Periodic and parameterized jobs launch each run once, and every run ends with a true outcome.

use std::time::Duration;

use drover_model::alloc::progress::{AllocStatus, Progress};
use drover_model::launch::{Children, Dispatch};
use drover_state::{Command, JobRecord, JobStatus, LaunchCommand, Outcome, Retention};
use serde_json::json;

use super::fixtures::{Spec, batch, job, key};
use super::world::World;

impl Spec {
    pub(super) fn each_minute(self, prohibit_overlap: bool) -> Self {
        self.set("Periodic", json!({"Specs": ["* * * * *"], "ProhibitOverlap": prohibit_overlap}))
    }

    pub(super) fn at_a_time(self, most: u32) -> Self {
        self.set("ParameterizedJob", json!({"MaxConcurrent": most}))
    }

    pub(super) fn only_once(self) -> Self {
        self.group("ReschedulePolicy", json!({"Attempts": 0}))
    }
}

impl World {
    /// The ids of the runs that `parent` has launched and that are still known, oldest first.
    pub(super) fn runs(&self, parent: &str) -> Vec<String> {
        let is_run =
            |record: &&JobRecord| record.current.origin.as_ref().is_some_and(|origin| origin.parent == key(parent));
        let mut runs: Vec<_> = self.state.jobs().map(|(_, record)| &**record).filter(is_run).collect();
        runs.sort_by_key(|record| record.created);
        runs.iter().map(|record| record.job().id.clone()).collect()
    }

    fn request(&self, parent: &str, dispatch: Dispatch) -> Command {
        Command::Launch(LaunchCommand::Dispatch { parent: key(parent), dispatch, mark: 0, eval: self.eval() })
    }

    pub(super) fn dispatch(&mut self, parent: &str, dispatch: Dispatch) -> String {
        self.command(&self.request(parent, dispatch));
        self.runs(parent).pop().unwrap()
    }

    fn force(&self, parent: &str) -> Command {
        Command::Launch(LaunchCommand::Force { parent: key(parent), eval: self.eval() })
    }

    pub(super) fn purge(&mut self, job: &str) {
        self.command(&Command::StopJob { job: key(job), purge: true, skip_delays: false, eval: self.eval() });
    }

    /// The status of each of the parent's recent launches, oldest first.
    pub(super) fn launches(&self, parent: &str) -> Vec<String> {
        self.record(parent).launches.as_ref().unwrap().recent.iter().rev().map(|launch| launch.status()).collect()
    }

    /// Why `command` is refused. It must change nothing.
    pub(super) fn refusal(&self, command: &Command) -> String {
        let mut scratch = self.state.clone();
        let refusal = scratch.apply(self.now, command).unwrap_err();
        assert!(scratch == self.state);
        refusal.to_string()
    }

    pub(super) fn submission(&self, spec: &Spec) -> Command {
        Command::RegisterJob { job: spec.build(), source: None, expected: None, eval: self.eval() }
    }
}

#[test]
fn each_launch_happens_once_whoever_leads_and_whatever_their_clocks_say() {
    let mut world = World::new(&["a"]);
    world.run(&batch("tick").each_minute(false));
    assert_eq!((world.record("tick").status(), world.nodes_of("tick")), (JobStatus::Running, String::new()));
    world.wait(120);
    world.new_leader();
    world.now = drover_model::Timestamp::from_seconds(world.now.seconds() - 90);
    world.new_leader();
    world.run(&batch("tick").each_minute(true));
    world.run(&batch("tick").each_minute(false));
    world.wait(90);
    assert_eq!(world.runs("tick").len(), 2);
    world.wait(60);
    assert_eq!(world.runs("tick").len(), 3);
}

#[test]
fn an_outage_is_made_up_for_by_one_run_and_a_stop_by_none() {
    let mut world = World::new(&["a"]);
    world.run(&batch("tick").each_minute(false));
    world.now = world.now + Duration::from_mins(10);
    world.new_leader();
    assert_eq!(world.launches("tick"), ["skipped", "pending"]);
    assert!(world.record("tick").launches.as_ref().unwrap().recent[1].note().starts_with("9 launches since"));

    world.stop("tick");
    assert_eq!((world.record("tick").status(), world.record("tick").outcome()), (JobStatus::Dead, None));
    world.wait(600);
    world.run(&batch("tick").each_minute(false));
    assert_eq!(world.launches("tick"), ["skipped", "running"]);
}

#[test]
fn a_launch_that_would_overlap_is_skipped_with_its_cause_unless_it_is_forced() {
    let mut world = World::new(&["a"]);
    world.run(&batch("tick").each_minute(true));
    world.wait(180);
    let first = world.runs("tick").remove(0);
    assert_eq!(world.launches("tick"), ["pending", "skipped"]);
    assert!(world.why("tick").contains(&format!("{first} had not ended, and `prohibit_overlap` is set")));

    world.command(&world.force("tick"));
    world.command(&world.force("tick"));
    let runs = world.runs("tick");
    assert_eq!(runs[2], format!("{}-2", runs[1]));
    for run in &runs {
        world.exit_all(run, 0);
    }
    world.wait(60);
    assert_eq!(world.launches("tick"), ["succeeded", "skipped", "succeeded", "succeeded", "pending"]);
}

#[test]
fn a_parent_reports_a_failed_run_until_the_next_is_running() {
    let mut world = World::new(&["a"]);
    world.run(&batch("tick").each_minute(true).only_once());
    world.wait(60);
    world.exit_all(&world.runs("tick")[0], 7);
    world.wait(60);
    assert!(world.why("tick").contains("exited with code 7"));
    world.sync_nodes();
    assert!(crate::Explainer::default().explain(&world.state, &key("tick"), None, world.now).all_running());
}

#[test]
fn dispatches_queue_by_priority_and_age_and_hold_no_capacity_meanwhile() {
    let mut world = World::new(&["a"]);
    world.run(&batch("mail").at_a_time(2).only_once());
    let runs = [None, None, None, None, Some(70), None]
        .map(|priority| world.dispatch("mail", Dispatch { priority, ..Dispatch::default() }));
    let placed = |world: &World| (0..runs.len()).filter(|&nth| !world.live(&runs[nth]).is_empty()).collect::<Vec<_>>();
    assert_eq!((placed(&world), world.queued(&runs[2])), (vec![0, 1], 0));
    assert!(world.why(&runs[3]).ends_with("is queued, and has 2 ahead of it: the `max_concurrent` of mail is 2."));

    world.new_leader();
    world.exit_all(&runs[0], 1);
    assert_eq!(placed(&world), [1, 4]);
    world.stop(&runs[2]);
    world.purge(&runs[1]);
    world.new_leader();
    assert_eq!(placed(&world), [4], "a purged run counts until it has stopped");
    world.sync_nodes();
    assert_eq!(placed(&world), [3, 4]);
    world.run(&batch("mail").at_a_time(3).only_once());
    assert_eq!(placed(&world), [3, 4, 5]);
    assert_eq!(world.launches("mail"), ["failed", "interrupted", "interrupted", "running", "running", "running"]);
    assert_eq!(world.record("mail").launches.as_ref().unwrap().children, Children { pending: 0, running: 3, dead: 3 });
}

#[test]
fn a_token_makes_one_job_even_after_that_is_collected_until_it_is_purged() {
    let mut world = World::new(&["a"]);
    world.run(&batch("mail").at_a_time(9));
    let with = |token: &str| Dispatch { token: Some(token.into()), ..Dispatch::default() };
    let first = world.dispatch("mail", with("x"));
    world.exit_all(&first, 0);
    assert_eq!(world.dispatch("mail", with("x")), first);
    world.collect(&Retention::default());
    assert_eq!((world.runs("mail").len(), world.launches("mail")), (0, vec!["succeeded".into()]));
    world.command(&world.request("mail", with("x")));
    assert_eq!(world.runs("mail").len(), 0);
    let kept = world.state.dispatched_with(&key("mail"), &"x".into()).unwrap();
    assert_eq!((&*kept.job.id, kept.collected_as), (&*first, Some(drover_model::launch::Outcome::Succeeded)));
    // The clock and the mark are the same, so only the kept result stops this run from taking the first one's id.
    assert_ne!(world.dispatch("mail", with("y")), first);
    world.purge(&first);
    world.dispatch("mail", with("x"));
    assert_eq!(world.runs("mail").len(), 2);
}

#[test]
fn a_dispatched_schedule_hands_its_payload_and_its_identity_down() {
    let mut world = World::new(&["a"]);
    world.run(&batch("sync").each_minute(false).set("ParameterizedJob", json!({"Payload": "optional"})));
    world.wait(120);
    assert!(world.runs("sync").is_empty());
    let schedule = world.dispatch("sync", Dispatch { payload: "hello".into(), ..Dispatch::default() });
    world.wait(60);
    let run = world.runs(&schedule).pop().unwrap();
    assert_eq!(world.record(&run).current.origin.as_ref().unwrap().payload, "hello");
    assert_eq!(world.state.workload(world.only(&run).id, "t").unwrap().job, key("sync"));
}

#[test]
fn what_cannot_be_launched_or_changed_is_refused_and_changes_nothing() {
    let mut world = World::new(&["a"]);
    let disabled = batch("off").set("Periodic", json!({"Specs": ["@daily"], "Enabled": false}));
    for spec in &[batch("plain"), batch("mail").at_a_time(1), disabled] {
        world.run(spec);
    }
    let run = world.dispatch("mail", Dispatch::default());
    let unknown = Dispatch { meta: [("cc".into(), "x".into())].into(), ..Dispatch::default() };
    for (command, expected) in [
        (world.request("plain", Dispatch::default()), "is not parameterized"),
        (world.request(&run, Dispatch::default()), "is not parameterized"),
        (world.request("mail", unknown), "does not take the meta \"cc\""),
        (world.force("mail"), "has no `periodic` block"),
        (world.force("off"), "`enabled = false`"),
        (world.submission(&batch("plain").each_minute(false)), "is a plain job and cannot become a periodic job"),
        (world.submission(&batch(&run)), "was launched by mail, and cannot be edited"),
    ] {
        assert!(world.refusal(&command).contains(expected), "{}", world.refusal(&command));
    }
    world.stop("mail");
    assert!(world.refusal(&world.request("mail", Dispatch::default())).contains("is stopped"));
}

#[test]
fn work_that_timed_out_is_not_run_again() {
    let mut world = World::new(&["a"]);
    world.run(&batch("slow"));
    world.report(&world.only("slow"), Progress { status: AllocStatus::Failed, timed_out: true, ..Progress::default() });
    world.wait(600);
    assert_eq!((world.nodes_of("slow"), world.record("slow").outcome()), (String::new(), Some(Outcome::TimedOut)));
    assert!(world.why("slow").contains("has failed. Work that timed out is not run again."), "{}", world.why("slow"));
    world.stop("slow");
    world.collect(&Retention { jobs: Duration::MAX, ..Retention::default() });
    assert_eq!(world.record("slow").outcome(), Some(Outcome::TimedOut));
}

#[test]
fn work_that_timed_out_runs_again_when_it_is_forced() {
    let mut world = World::new(&["a"]);
    world.run(&batch("slow"));
    world.report(&world.only("slow"), Progress { status: AllocStatus::Failed, timed_out: true, ..Progress::default() });
    world.command(&Command::EvaluateJob { job: key("slow"), force_reschedule: true, eval: world.eval() });
    assert_eq!((world.nodes_of("slow").as_str(), world.record("slow").outcome()), ("a", None));
}

#[test]
fn a_run_that_ends_before_it_is_seen_running_has_a_start() {
    let mut world = World::new(&["a"]);
    world.run(&batch("mail").at_a_time(1));
    let run = world.dispatch("mail", Dispatch::default());
    world.exit_all(&run, 0);
    let run = world.record("mail").launches.as_ref().unwrap().latest_run().unwrap();
    assert_eq!([run.started, run.ended], [Some(world.now); 2]);
}

#[test]
fn the_plan_of_a_parent_places_nothing_and_says_whether_a_run_would_fit() {
    let world = World::new(&["a"]);
    for parent in [batch("tick").each_minute(false), batch("mail").at_a_time(1)] {
        for (memory, unplaced) in [(10, 0), (99_999, 1)] {
            let job = parent.clone().memory(memory).build();
            let plan = crate::Explainer::default().preview(&world.state, &job, None, false, world.now).unwrap();
            assert_eq!(
                (plan.unplaced.len(), plan.groups.values().map(|updates| updates.place).sum()),
                (unplaced, 0_u32)
            );
        }
    }
}

#[test]
fn interrupted_work_runs_again_unless_its_reschedule_forbids_it() {
    let lose: fn(&mut World) = |world| world.lose("a");
    let preempt: fn(&mut World) = |world| world.run(&job("agent", "system").on("edge", "yes"));
    for interrupt in [lose, preempt] {
        for (spec, nodes_of, outcome) in
            [(batch("crunch"), "b", None), (batch("crunch").only_once(), "", Some(Outcome::Interrupted))]
        {
            let mut world = World::new(&["a edge=yes"]);
            world.run(&spec.memory(1000).priority(10));
            world.join("b");
            interrupt(&mut world);
            assert_eq!((world.nodes_of("crunch").as_str(), world.record("crunch").outcome()), (nodes_of, outcome));
            assert_eq!(world.why("crunch").contains("keeps it from running again"), outcome.is_some());
        }
    }
}

#[test]
fn an_edit_of_a_parent_reaches_its_queued_runs_and_keeps_what_their_dispatch_set() {
    let parent = |command, default| {
        let rules = json!({"MaxConcurrent": 1, "MetaOptional": ["given", "default"]});
        batch("report").command(command).set("ParameterizedJob", rules).set("Meta", json!({"default": default}))
    };
    let mut world = World::new(&["a"]);
    world.submit(&parent("v0", "old"));
    let dispatch =
        || Dispatch { meta: [("given".into(), "mine".into())].into(), priority: Some(70), ..Dispatch::default() };
    let [first, second] = [(); 2].map(|()| world.dispatch("report", dispatch()));
    world.sync_nodes();
    world.submit(&parent("v1", "new"));
    // A stop of the parent ends its launches, and does not take the edit back.
    world.command(&Command::StopJob { job: key("report"), purge: false, skip_delays: false, eval: world.eval() });
    world.exit_all(&first, 0);

    let command = |job: &str| world.record(job).job().groups[0].tasks[0].config["command"].clone();
    assert_eq!([command(&first), command(&second)], ["v0", "v1"]);
    let run = world.record(&second).job();
    assert_eq!((run.priority, &*run.meta["given"], &*run.meta["default"]), (70, "mine", "new"));
    assert_eq!(world.live(&second).len(), 1);
}

#[test]
fn an_edit_of_a_parent_reaches_a_run_that_waits_for_a_node_unless_it_requires_more_than_the_run_has() {
    let parent = |command, rules| batch("report").command(command).set("ParameterizedJob", rules);
    let mut world = World::new(&[]);
    world.submit(&parent("v0", json!({"MetaOptional": ["day"]})));
    let with = world.dispatch("report", Dispatch { meta: [("day".into(), "1".into())].into(), ..Dispatch::default() });
    let without = world.dispatch("report", Dispatch::default());
    let commands = |world: &World| {
        [&with, &without].map(|job| world.record(job).job().groups[0].tasks[0].config["command"].clone())
    };
    world.submit(&parent("v1", json!({"MetaRequired": ["day"]})));
    assert_eq!(commands(&world), ["v1", "v0"]);
    world.submit(&parent("v2", json!({"MetaOptional": ["day"], "Payload": "required"})));
    assert_eq!(commands(&world), ["v1", "v0"]);
}

#[test]
fn an_edit_of_a_parent_reaches_the_schedules_that_were_dispatched_from_it() {
    let parent = |command| batch("report").command(command).each_minute(false).set("ParameterizedJob", json!({}));
    let mut world = World::new(&["a"]);
    world.submit(&parent("v0"));
    let schedules = [(); 2].map(|()| world.dispatch("report", Dispatch::default()));
    world.submit(&parent("v1"));
    world.wait(60);
    for schedule in schedules {
        let [run] = world.runs(&schedule).try_into().unwrap();
        assert_eq!(world.record(&run).job().groups[0].tasks[0].config["command"], "v1");
    }
}
