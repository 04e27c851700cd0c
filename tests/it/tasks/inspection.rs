//! Looking into a running allocation: logs, files and commands.

use std::fs::File;

use crate::support::jobs::{await_alloc, task_state};
use crate::support::jobspec::{AWAIT_GO, IDLE, NO_RETRIES, job, task};
use crate::support::{Cluster, Output, until};

fn numbers(range: std::ops::RangeInclusive<u32>) -> String {
    range.map(|number| format!("{number}\n")).collect()
}

#[test]
fn logs_rotate_and_are_read_as_one_text() {
    let cluster = Cluster::single("");
    let logs = "logs {\n max_files = 2\n max_file_size = 1\n}";
    cluster.run_job(&job("batch", &[NO_RETRIES, &task("t", "seq 500000", logs)]));
    let alloc = await_alloc(&cluster, "complete");
    let listing = cluster.live().get(&format!("/v1/client/fs/ls/{alloc}?path=alloc/logs"));
    let names: Vec<_> = listing.as_array().unwrap().iter().map(|file| &file["Name"]).collect();
    assert_eq!(names, ["t.stderr.0", "t.stdout.2", "t.stdout.3"]);

    let kept = cluster.cli(&["alloc", "logs", &alloc]).ok();
    assert!(kept.len() > 1 << 20 && numbers(1..=500_000).ends_with(&kept));
    let tail = format!("/v1/client/fs/logs/{alloc}?task=t&type=stdout&plain=true&origin=end&offset=14");
    assert_eq!(cluster.live().request("GET", &tail, &[], b""), (200, "499999\n500000\n".into()));
}

#[test]
fn following_a_log_crosses_rotations_and_ends_with_the_task() {
    let cluster = Cluster::single("");
    let script = format!("echo 0; {AWAIT_GO}; seq 400000");
    cluster.run_job(&job("batch", &[NO_RETRIES, &task("t", &script, "logs { max_file_size = 1 }")]));
    let mut follow = cluster.command(&["alloc", "logs", "-f", "-stdout", &await_alloc(&cluster, "running")]);
    let mut follower = follow.stdout(File::create(cluster.path("followed")).unwrap()).spawn().unwrap();
    until("the first line arrives", || cluster.read("followed") == "0\n");
    cluster.write("go", "");
    until("the follower ends", || follower.try_wait().unwrap().is_some());
    assert!(follower.wait().unwrap().success());
    assert!(cluster.read("followed") == numbers(0..=400_000));
}

#[test]
fn files_are_served_but_not_secrets_or_what_lies_outside() {
    let cluster = Cluster::single("");
    cluster.write("outside", "not the task's");
    let script = "echo plain > local/note; echo hidden > secrets/key; ln -s @DIR@/outside local/out; ln -s ../secrets/key local/in";
    // Secrets that are in memory last only as long as their allocation.
    cluster.run_job(&job("service", &[&task("t", &format!("{script}; touch @DIR@/made; exec sleep 8221"), "")]));
    let alloc = await_alloc(&cluster, "running");
    until("its files are made", || cluster.path("made").exists());
    let cat = |path: &str| cluster.live().request("GET", &format!("/v1/client/fs/cat/{alloc}?path={path}"), &[], b"");
    assert_eq!(cat("t/local/note"), (200, "plain\n".into()));
    for path in ["t/secrets/key", "t/local/in", "t/local/out", "../../../../outside"] {
        assert_eq!(cat(path).0, 403, "{path}");
    }
}

#[test]
fn a_command_runs_in_the_tasks_directory_and_environment_and_ends_with_it() {
    let cluster = Cluster::single("");
    cluster.run_job(&job("service", &[&task("t", "exec sleep 8301", "env { SHADE = \"teal\" }")]));
    let alloc = await_alloc(&cluster, "running");
    cluster.write("input", "typed\n");
    let script = "cat; echo $SHADE $(basename $PWD); echo aside >&2; sleep 8302 & exit 5";
    let mut exec = cluster.command(&["alloc", "exec", &alloc, "sh", "-c", script]);
    let result = Output::of(exec.stdin(File::open(cluster.path("input")).unwrap()));
    assert_eq!((result.code, &*result.stdout, &*result.stderr), (5, "typed\nteal t\n", "aside\n"));

    until("what it left behind runs", || !cluster.processes("8302").is_empty());
    cluster.cli(&["job", "stop", "-detach", "j"]).ok();
    await_alloc(&cluster, "complete");
    assert_eq!(cluster.processes("8302"), []);
}

#[test]
fn a_user_can_signal_and_restart_a_task_that_has_no_restarts_left() {
    let cluster = Cluster::single("");
    let script = format!("trap 'echo hup >> @DIR@/history' HUP; echo start >> @DIR@/history; {IDLE}");
    cluster.run_job(&job("service", &[NO_RETRIES, &task("t", &script, "")]));
    let alloc = await_alloc(&cluster, "running");
    until("it is ready", || cluster.read("history") == "start\n");
    cluster.cli(&["alloc", "signal", "-s", "hup", &alloc]).ok();
    until("the signal arrives", || cluster.read("history") == "start\nhup\n");
    cluster.cli(&["alloc", "restart", &alloc]).ok();
    until("it starts again", || cluster.read("history") == "start\nhup\nstart\n");
    until("the restart is counted", || task_state(&cluster, &alloc, "t")["Restarts"] == 1);
}
