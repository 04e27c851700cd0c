//! What can be asked of a stored job: scaling, restarts, actions and tags.

use serde_json::{Value, json};

use crate::support::http::WebServer;
use crate::support::jobspec::{IDLE, check, http_check, job, nomad_service, task};
use crate::support::{Cluster, Output, until};

const QUICK: &str = "update { min_healthy_time = \"100ms\" }";

impl Cluster {
    fn job_command(&self, line: &str) -> Output {
        self.cli_line(&format!("job {line}"))
    }

    /// Runs the service `j`, and waits for its rollout.
    fn roll_out(&self, blocks: &[&str]) {
        self.write("j.hcl", &job("service", &[&[QUICK], blocks].concat()));
        self.job_command("run j.hcl").ok();
    }

    #[track_caller]
    fn refuses(&self, line: &str, words: &str) {
        let result = self.job_command(line);
        assert!(result.code == 1 && result.stderr.contains(words), "{result:?}");
    }
}

#[test]
fn scaling_leaves_running_allocations_alone_keeps_to_its_bounds_and_is_on_record() {
    let cluster = Cluster::single("");
    let scaling = "scaling {\n max = 3\n policy { cooldown = \"1m\" }\n}";
    cluster.roll_out(&[scaling, &task("t", "exec sleep 8701", "")]);
    let first = cluster.processes("8701");
    cluster.job_command("scale j 3").ok();
    assert!(cluster.processes("8701").len() == 3 && cluster.processes("8701").contains(&first[0]));
    cluster.refuses("scale j g 4", "above the `max` of 3");
    cluster.refuses("scale j g 0", "below the `min` of 1");
    cluster.refuses("scale j h 2", "no group \"h\"");
    cluster.refuses("scale -check-index 1 j 2", "expected index 1");

    let agent = cluster.live();
    let target = json!({"Namespace": "default", "Job": "j", "Group": "g"});
    let note = json!({"Target": target, "Error": true, "Message": "no metrics", "Meta": {"tries": 2}});
    assert_eq!(agent.put("/v1/job/j/scale", &note)["EvalID"], "");
    let group = &agent.get("/v1/job/j/scale")["TaskGroups"]["g"];
    assert_eq!(["Desired", "Placed", "Running"].map(|count| group[count].as_u64()), [Some(3); 3]);
    let events = group["Events"]
        .as_array()
        .unwrap()
        .iter()
        .map(|event| json!([event["PreviousCount"], event["Count"], event["Error"]]));
    assert_eq!(events.collect::<Value>(), json!([[3, null, true], [1, 3, false]]));
    assert!(cluster.job_command("scaling-events j").ok().contains("error: no metrics"));

    let listed = &agent.get("/v1/scaling/policies?job=j&type=horizontal")[0];
    assert_eq!(listed["Target"], target);
    let id = &listed["ID"].as_str().unwrap()[..8];
    assert!(cluster.cli(&["scaling", "policy", "list"]).ok().contains(id));
    let policy =
        || serde_json::from_str::<Value>(&cluster.cli(&["scaling", "policy", "info", "-json", id]).ok()).unwrap();
    let summary = |policy: Value| json!([policy["Min"], policy["Max"], policy["Enabled"], policy["Policy"]]);
    assert_eq!(summary(policy()), json!([1, 3, true, {"cooldown": "1m"}]));

    cluster.job_command("scale j 1").ok();
    until("only the first is left", || cluster.processes("8701") == first);
    cluster.refuses("start j", "is not stopped");
    cluster.job_command("stop j").ok();
    assert_eq!(policy()["Enabled"], false);
    cluster.refuses("scale j 2", "drover job start");
    cluster.job_command("start j").ok();
    assert!(cluster.processes("8701").len() == 1 && cluster.processes("8701") != first);
    assert!(cluster.job_command("eval j").ok().contains("planned again"));
}

#[test]
fn a_restart_takes_one_batch_at_a_time_and_only_the_tasks_that_it_names() {
    let cluster = Cluster::single("");
    let script = format!("echo $NOMAD_ALLOC_INDEX >> @DIR@/$NOMAD_TASK_NAME; {IDLE}");
    cluster.roll_out(&["count = 3", &task("web", &script, ""), &task("side", &script, "shutdown_delay = \"1h\"")]);
    let await_starts = |counts| {
        until("the tasks have started", || ["web", "side"].map(|task| cluster.read(task).lines().count()) == counts)
    };
    let ids = || cluster.await_allocs("j", "running", 3).iter().map(|alloc| alloc["ID"].clone()).collect::<Vec<_>>();
    let before = ids();
    await_starts([3, 3]);
    cluster.refuses("restart -task nope j", "no task \"nope\"");
    cluster.refuses("restart -group nope j", "no group \"nope\"");

    assert!(cluster.job_command("restart -task web -batch-size 50% j").ok().contains("Batch 2 of 2"));
    await_starts([6, 3]);
    // Nobody answers its question.
    cluster.refuses("restart -batch-wait ask -no-shutdown-delay j", "stopped after batch 1 of 3");
    await_starts([7, 4]);
    assert_eq!(ids(), before);

    cluster.job_command("restart -reschedule -no-shutdown-delay -batch-size 2 j").ok();
    assert!(ids().iter().all(|id| !before.contains(id)));
}

#[test]
fn a_restart_goes_on_only_once_the_checks_of_a_batch_pass_again() {
    let cluster = Cluster::single("");
    let web = WebServer::new(200);
    let update = "update {\n min_healthy_time = \"100ms\"\n healthy_deadline = \"5s\"\n max_parallel = 2\n}";
    let starts = task("t", &format!("echo $NOMAD_ALLOC_INDEX >> @DIR@/starts; {IDLE}"), "");
    let blocks = [update, "count = 2", &nomad_service("api", web.port, &http_check("")), &starts];
    cluster.write("j.hcl", &job("service", &blocks));
    cluster.job_command("run j.hcl").ok();
    cluster.job_command("restart j").ok();
    assert_eq!(cluster.live().get("/v1/service/api").as_array().unwrap().len(), 2);

    web.set(503);
    cluster.write("starts", "");
    let words = ["`healthy_deadline` of 5s", "of service \"api\" is failing", "stopped after batch 1 of 2"];
    cluster.job_command("restart -on-error fail j").assert_exit(1, &words);
    cluster.job_command("restart -on-error fail -reschedule j").assert_exit(1, &words);
    assert_eq!(cluster.read("starts"), "0\n0\n");
}

#[test]
fn a_restart_of_one_task_waits_for_a_new_result_of_its_groups_check() {
    let cluster = Cluster::single("");
    let script = "command = \"/bin/sh\"\n args = [\"-c\", \"echo >> @DIR@/probes\"]\n task = \"other\"";
    let web = task("web", &format!("trap 'rm @DIR@/probes; exit' INT; {IDLE}"), "");
    cluster.roll_out(&[&nomad_service("api", 81, &check("script", script)), &web, &task("other", IDLE, "")]);
    cluster.job_command("restart -task web j").ok();
    assert_ne!(cluster.read("probes"), "");
}

#[test]
fn a_restart_does_not_skip_an_allocation_that_is_between_two_runs() {
    let cluster = Cluster::single("");
    let fails_once = format!("echo run >> @DIR@/runs; [ $(wc -l < @DIR@/runs) -gt 1 ] || exit 1; {IDLE}");
    let policy = "restart {\n attempts = 2\n delay = \"1h\"\n interval = \"24h\"\n}";
    cluster.run_job(&job("service", &[&task("t", &fails_once, policy)]));
    cluster.live().await_json("/v1/job/j/allocations", |allocs| allocs[0]["TaskStates"]["t"]["Restarts"] == 1);
    assert!(cluster.job_command("restart j").ok().contains("j has restarted: 1 allocation."));
    until("the task runs again", || cluster.read("runs").lines().count() == 2);
}

#[test]
fn an_action_runs_in_its_task_and_exits_as_it_does() {
    let cluster = Cluster::single("");
    let action = "action \"greet\" {\n command = \"/bin/sh\"\n args = [\"-c\", \"echo hello from ${NOMAD_TASK_NAME}; exit 3\"]\n}";
    cluster.roll_out(&[&task("one", IDLE, action), &task("two", IDLE, action)]);
    let result = cluster.job_command("action -job j -task two greet");
    assert_eq!((result.code, result.stdout.as_str()), (3, "hello from two\n"));
    cluster.refuses("action -job j greet", "-group=g -task=one greet");
    cluster.refuses("action -job j wave", "no such action");
}

#[test]
fn a_tagged_version_is_kept_and_others_can_be_compared_with_it() {
    let cluster = Cluster::single("");
    let submit =
        |release: u32| cluster.run_job(&job("service", &["count = 0", &task("t", &format!("sleep 870{release}"), "")]));
    submit(0);
    cluster.cli(&["job", "tag", "apply", "-name", "known good", "-description", "It worked.", "j"]).ok();
    for release in 1..9 {
        submit(release);
    }
    assert!(cluster.job_command("history j").ok().contains("Tagged \"known good\". It worked."));
    let diff = cluster.cli(&["job", "history", "-version", "8", "-diff-tag", "known good", "j"]).ok();
    assert!(diff.contains("8700") && diff.contains("8708") && !diff.contains("8707"), "{diff}");
    cluster.refuses("history -diff-tag other j", "tag \"other\"");
    cluster.refuses("tag apply -name 12 j", "number of a version");
    cluster.refuses("tag apply -name late -version 1 j", "no version 1");
    cluster.cli(&["job", "tag", "unset", "-name", "known good", "j"]).ok();
    cluster.refuses("tag unset -name other j", "no version with the tag");
    assert!(!cluster.job_command("history j").ok().contains("Tagged"));
}
