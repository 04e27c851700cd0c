//! Schedules, dispatches, time limits and dependencies, through real agents.

use std::fs;

use serde_json::{Value, json};

use crate::support::jobspec::{AWAIT_GO, IDLE, NO_RETRIES, task};
use crate::support::{Cluster, until, until_some};

/// A batch job with `top` in it, whose one group holds `blocks` and is never tried again.
fn batch(name: &str, top: &str, blocks: &[&str]) -> String {
    format!("job {name:?} {{\n type = \"batch\"\n{top}\n group \"g\" {{\n{NO_RETRIES}{}\n}}\n}}\n", blocks.join("\n"))
}

fn periodic(cron: &str, more: &str) -> String {
    format!("periodic {{\n crons = [{cron:?}]\n{more}\n}}")
}

fn runs(cluster: &Cluster, parent: &str) -> Vec<Value> {
    let jobs = cluster.live().get("/v1/jobs");
    jobs.as_array().unwrap().iter().filter(|job| job["ParentID"] == parent).cloned().collect()
}

#[test]
fn a_dispatch_carries_its_bytes_and_its_meta_and_ends_with_its_outcome() {
    let cluster = Cluster::single("");
    let takes = "parameterized {\n meta_required = [\"to\"]\n meta_optional = [\"tone\"]\n}";
    let script =
        "cp local/in/letter @DIR@/got && printenv NOMAD_META_to NOMAD_META_tone NOMAD_JOB_PARENT_ID > @DIR@/env";
    cluster
        .write("mail.hcl", &batch("mail", takes, &[&task("t", script, "dispatch_payload { file = \"in/letter\" }")]));
    cluster.cli(&["job", "run", "mail.hcl"]).assert_exit(0, &["job dispatch mail"]);
    let letter = b"\xef\xbb\xbf\xff\0 ${NOMAD_DC}\r\n";
    fs::write(cluster.path("letter"), letter).unwrap();
    fs::write(cluster.path("large"), [0; 16_385]).unwrap();
    let dispatch = |args: &[&str]| cluster.cli(&[&["job", "dispatch"], args].concat());

    dispatch(&["mail"]).assert_exit(1, &["needs the meta \"to\""]);
    dispatch(&["-meta", "to", "mail"]).assert_exit(1, &["KEY=VALUE"]);
    dispatch(&["-meta", "to=a", "mail", "large"]).assert_exit(1, &["16384 bytes"]);
    assert!(runs(&cluster, "mail").is_empty());

    let args = ["-wait", "-idempotency-token=one", "-meta", "to=${NOMAD_DC}=$${x}", "ma", "letter"];
    dispatch(&args).assert_exit(0, &["Dispatched Job ID = mail/dispatch-", "succeeded"]);
    assert_eq!(fs::read(cluster.path("got")).unwrap(), letter);
    assert_eq!(cluster.read("env"), "${NOMAD_DC}=$${x}\n\nmail\n");
    dispatch(&args).assert_exit(0, &["already dispatched", "succeeded"]);
    let [run] = &runs(&cluster, "mail")[..] else { panic!("the token made a second job") };
    let run = cluster.live().get(&format!("/v1/job/{}", run["ID"].as_str().unwrap()));
    assert_eq!(json!([run["Dispatched"], run["DispatchIdempotencyToken"]]), json!([true, "one"]));

    dispatch(&["-wait", "-meta", "to=a", "mail"]).assert_exit(1, &["local/in/letter", "did not succeed"]);
    assert_eq!(cluster.live().get("/v1/job/mail/summary")["Children"], json!({"Pending": 0, "Running": 0, "Dead": 2}));
    cluster.cli(&["job", "status", "mail"]).assert_exit(0, &["batch/parameterized", "succeeded", "failed"]);

    let failing = ["-wait", "-idempotency-token=two", "-meta", "to=a", "mail"];
    dispatch(&failing).assert_exit(1, &["did not succeed"]);
    until("the runs are collected", || cluster.cli(&["system", "gc"]).code == 0 && runs(&cluster, "mail").is_empty());
    dispatch(&args).assert_exit(0, &[run["ID"].as_str().unwrap(), "already dispatched", "Its outcome: succeeded"]);
    dispatch(&failing).assert_exit(1, &["already dispatched", "Its outcome: failed"]);
    assert!(runs(&cluster, "mail").is_empty());
}

#[test]
fn dispatches_wait_their_turn_across_a_restart() {
    let mut cluster = Cluster::single("");
    let script = format!("echo start $NOMAD_META_n >> @DIR@/log; {AWAIT_GO}; echo end >> @DIR@/log");
    let takes = "parameterized {\n meta_required = [\"n\"]\n max_concurrent = 1\n}";
    cluster.run_job(&batch("line", takes, &[&task("t", &script, "")]));
    cluster.cli(&["job", "dispatch", "-meta=n=1", "line"]).ok();
    cluster.cli(&["job", "dispatch", "-meta=n=2", "line"]).assert_exit(0, &["is queued, and is next"]);
    until("the first has started", || !cluster.read("log").is_empty());
    cluster.cli(&["job", "stop", "line"]).assert_exit(0, &["does not stop its 2 runs"]);
    cluster.cli(&["job", "start", "line"]).ok();
    let name = cluster.leader();
    cluster.agent(&name).restart();
    assert_eq!(cluster.leader(), name);
    cluster.write("go", "");
    cluster.cli(&["job", "dispatch", "-wait", "-meta=n=3", "line"]).ok();
    assert_eq!(cluster.read("log"), "start 1\nend\nstart 2\nend\nstart 3\nend\n");
}

#[test]
fn a_run_that_lacks_a_variable_fails_by_name_and_later_ones_read_their_parents() {
    let cluster = Cluster::single("");
    let template = r#"template {
      destination = "local/out"
      error_on_missing_key = true
      data = "{{ with nomadVar \"nomad/jobs/sweep\" }}{{ .broom }}{{ end }}"
    }"#;
    let every_second = periodic("* * * * * * *", "prohibit_overlap = true");
    cluster.run_job(&batch("sweep", &every_second, &[&task("t", &format!("cp local/out @DIR@; {IDLE}"), template)]));
    let failed =
        until_some("a run fails", || runs(&cluster, "sweep").into_iter().find(|run| run["Outcome"] == "failed"));
    cluster.cli(&["why", failed["ID"].as_str().unwrap()]).assert_exit(2, &["nomad/jobs/sweep"]);

    cluster.cli(&["var", "put", "nomad/jobs/sweep", "broom=birch"]).ok();
    until("a later run reads it", || cluster.read("out") == "birch");
    let latest = || cluster.live().get("/v1/job/sweep/launches")["Launches"][0].clone();
    until("launches are skipped", || latest()["Outcome"] == "skipped" && latest()["Count"].as_u64() > Some(1));
    cluster.cli(&["job", "status", "sweep"]).assert_exit(0, &["Next launch", "skipped", "`prohibit_overlap` is set"]);
    assert_eq!(runs(&cluster, "sweep").iter().filter(|run| run["Status"] != "dead").count(), 1);
}

#[test]
fn an_impossible_schedule_is_refused_and_a_rare_one_can_be_forced() {
    let cluster = Cluster::single("");
    let run = |top: &str| {
        cluster.write("dawn.hcl", &batch("dawn", top, &[&task("t", "echo ran >> @DIR@/log", "")]));
        cluster.cli(&["job", "run", "dawn.hcl"])
    };
    run(&periodic("15 2 30 2 *", "")).assert_exit(1, &["dawn.hcl:4", "no date matches it"]);
    run(&periodic("0 0 1 1 * 2001", "")).assert_exit(1, &["has passed"]);
    run(&periodic("@daily", "time_zone = \"Europe/Olso\"")).assert_exit(1, &["no time zone \"Europe/Olso\""]);
    assert_eq!(cluster.live().get("/v1/jobs"), json!([]));

    // Oslo's clocks skip from 02:00 to 03:00 that night.
    let in_the_gap = periodic("15 2 29 3 * 2099", "time_zone = \"Europe/Oslo\"");
    run(&in_the_gap).assert_exit(0, &["2099-03-29T03:00:00+02:00"]);
    cluster.cli(&["job", "plan", "dawn.hcl"]).assert_exit(0, &["2099-03-29T03:00:00+02:00"]);
    cluster.cli(&["job", "periodic", "force", "-wait", "dawn"]).assert_exit(0, &["dawn/periodic-", "succeeded"]);
    assert_eq!(cluster.read("log"), "ran\n");
    cluster.cli(&["why", "dawn"]).assert_exit(0, &["launches its next run at 2099-03-29T01:00:00Z"]);
}

#[test]
fn work_that_runs_too_long_times_out_even_if_it_then_exits_well() {
    let cluster = Cluster::single("");
    let poststop = task("after", "touch @DIR@/cleared", "lifecycle { hook = \"poststop\" }");
    let slow = task("t", &format!("trap 'exit 0' INT; {IDLE}"), "");
    cluster.write("slow.hcl", &batch("slow", "", &["max_run_duration = \"500ms\"", &slow, &poststop]));
    cluster.cli(&["job", "run", "-wait", "slow.hcl"]).assert_exit(1, &["`max_run_duration` of 500ms", "timed out"]);
    assert!(cluster.path("cleared").exists());
    assert_eq!(cluster.live().get("/v1/job/slow")["Outcome"], "timed-out");
    cluster.cli(&["job", "status"]).assert_exit(0, &["timed out"]);
}

#[test]
fn a_job_waits_for_another_and_says_when_that_has_failed() {
    let cluster = Cluster::single("");
    let after = |name: &str| format!("after {name:?} {{ state = \"succeeded\" }}");
    let run = |name: &str, top: &str, script: &str, flags: &[&str]| {
        cluster.write(&format!("{name}.hcl"), &batch(name, top, &[&task("t", script, "")]));
        cluster.cli(&[&["job", "run"], flags, &[&format!("{name}.hcl")]].concat())
    };
    let report = |flags| run("report", &after("load"), "echo report >> @DIR@/log", flags);
    report(&[]).assert_exit(2, &["report needs load to succeed (report.hcl:3)", "no such job"]);
    run("load", &after("report"), "true", &[]).assert_exit(1, &["load after report after load"]);
    run("load", "", "echo no disk >&2; exit 3", &[]).ok();
    report(&["-wait"]).assert_exit(1, &["A dependency has failed", "exited with code 3", "no disk"]);
    cluster.cli(&["job", "status"]).assert_exit(0, &["pending (after load)"]);

    run("load", "", "echo load >> @DIR@/log", &["-detach"]).ok();
    report(&["-wait"]).assert_exit(0, &["report succeeded"]);
    assert_eq!(cluster.read("log"), "load\nreport\n");
}

#[test]
fn up_runs_files_in_the_order_of_their_needs_and_ends_when_one_fails() {
    let workdir = Cluster::new();
    workdir.write("up.hcl", "ports { http = 0 }");
    workdir.write("b.hcl", &batch("b", "after \"a\" { state = \"succeeded\" }", &[&task("t", "cat @DIR@/made", "")]));
    let up = |script: &str| {
        workdir.write("a.hcl", &batch("a", "", &[&task("t", script, "")]));
        workdir.cli(&["up", "-config=up.hcl", "b.hcl", "a.hcl"])
    };
    let failed = up("exit 3");
    failed.assert_exit(1, &["b needs a to succeed", "that job failed"]);
    assert!(!failed.text().contains("b.g[0]"), "{failed:#?}");
    up("echo by a > @DIR@/made").assert_exit(0, &["b.g[0] | by a", "b succeeded"]);
    workdir.cli(&["up", "-config=up.hcl", "b.hcl"]).assert_exit(2, &["there is no such job"]);
}

#[test]
fn a_schedule_whose_dates_have_passed_is_not_started_again() {
    let cluster = Cluster::single("");
    let stored = until_some("it is stored before its one moment", || {
        let moment = jiff::Timestamp::now() + jiff::SignedDuration::from_secs(3);
        let cron = moment.strftime("%S %M %H %d %m * %Y").to_string();
        cluster.write("once.hcl", &batch("once", &periodic(&cron, ""), &[&task("t", "true", "")]));
        (cluster.cli(&["job", "run", "once.hcl"]).code == 0).then_some(moment)
    });
    cluster.cli(&["job", "stop", "once"]).ok();
    until("the moment has passed", || jiff::Timestamp::now() > stored);
    cluster.cli(&["job", "start", "once"]).assert_exit(1, &["every date that it names has passed"]);
}
