//! Tasks under `kill -9` of their agent, their supervisor, or both.

use rustix::process::{Signal, kill_process};

use crate::support::http::RawRequest;
use crate::support::jobs::{await_alloc, task_events, task_state};
use crate::support::jobspec::{AWAIT_GO, NO_RETRIES, job, task};
use crate::support::{Cluster, until};

fn kill(cluster: &Cluster, name: &str) {
    let [process] = cluster.processes(name)[..] else { panic!("there is not exactly one {name}") };
    kill_process(process, Signal::KILL).unwrap();
    until("it is dead", || !cluster.processes(name).contains(&process));
}

/// After `crash`, the task is the same process, its log has no gap, and it can still be stopped, children and all.
fn a_service_survives(crash: impl FnOnce(&mut Cluster)) {
    let mut cluster = Cluster::single("");
    let script = format!("echo before; (setsid sleep 8202 &); {AWAIT_GO}; echo during; exec sleep 8201");
    cluster.run_job(&job("service", &[&task("t", &script, "")]));
    let alloc = await_alloc(&cluster, "running");
    until("its child runs", || !cluster.processes("8202").is_empty());
    let child = cluster.processes("8202");

    crash(&mut cluster);
    cluster.write("go", "");
    until("the task carries on", || !cluster.processes("8201").is_empty());
    if !cluster.agent("solo").is_running() {
        cluster.agent("solo").start();
    }
    until("its log is whole", || cluster.cli(&["alloc", "logs", &alloc]).stdout == "before\nduring\n");
    assert_eq!(cluster.processes("8202"), child);

    cluster.cli(&["job", "stop", "-detach", "j"]).ok();
    assert_eq!(await_alloc(&cluster, "complete"), alloc);
    assert_eq!(task_events(&cluster, &alloc, "t", "Type"), ["Received", "Started", "Killing", "Terminated", "Killed"]);
    assert_eq!([cluster.processes("8201"), cluster.processes("8202")].concat(), []);
}

#[test]
fn a_service_outlives_its_agent() {
    a_service_survives(|cluster| cluster.agent("solo").kill());
}

#[test]
fn a_service_outlives_its_supervisor() {
    a_service_survives(|cluster| kill(cluster, "keeper"));
}

#[test]
fn a_service_outlives_the_reaper() {
    a_service_survives(|cluster| kill(cluster, "reaper"));
}

#[test]
fn a_service_outlives_both() {
    a_service_survives(|cluster| {
        cluster.agent("solo").kill();
        kill(cluster, "keeper");
    });
}

/// Lets a batch task end with `code` while its agent is dead, and returns the messages of its events afterwards.
fn batch_work_ends_unattended(code: i32, also_killed: &[&str], status: &str) -> Vec<String> {
    let mut cluster = Cluster::single("");
    let script = format!("echo run >> @DIR@/runs; sleep 8203 & {AWAIT_GO}; kill $!; exit {code}");
    cluster.run_job(&job("batch", &[NO_RETRIES, &task("t", &script, "")]));
    await_alloc(&cluster, "running");
    until("it is under way", || !cluster.processes("8203").is_empty());
    cluster.agent("solo").kill();
    for name in also_killed {
        kill(&cluster, name);
    }
    cluster.write("go", "");
    until("all is quiet", || cluster.processes("8203").is_empty() && cluster.processes("keeper").is_empty());
    cluster.agent("solo").start();
    let alloc = await_alloc(&cluster, status);
    assert_eq!(cluster.read("runs"), "run\n");
    task_events(&cluster, &alloc, "t", "DisplayMessage")
}

#[test]
fn an_exit_status_waits_for_the_agent() {
    assert_eq!(batch_work_ends_unattended(0, &[], "complete")[2], "The task exited with code 0");
}

#[test]
fn an_exit_status_waits_for_the_next_supervisor() {
    assert_eq!(batch_work_ends_unattended(0, &["keeper"], "complete")[2], "The task exited with code 0");
}

#[test]
fn an_exit_that_nobody_saw_is_not_taken_for_a_success() {
    let message = &batch_work_ends_unattended(4, &["reaper", "keeper"], "failed")[2];
    // The exit status may still be readable, if init is slow to reap the task.
    assert!(message.ends_with("an unknown exit status") || message.ends_with("code 4"), "{message}");
}

#[test]
fn work_that_succeeds_as_its_supervisor_dies_runs_once_and_keeps_its_output() {
    let cluster = Cluster::single("");
    let script = format!("echo >> @DIR@/began; {AWAIT_GO}; echo last words");
    cluster.run_job(&job("batch", &["count = 10", &task("t", &script, "restart { delay = \"10ms\" }")]));
    cluster.await_allocs("j", "running", 10);
    let supervisor = cluster.processes("keeper")[0];
    kill_process(supervisor, Signal::STOP).unwrap();
    cluster.write("go", "");
    let script = script.replace("@DIR@", cluster.path("").to_str().unwrap().trim_end_matches('/'));
    until("all have exited", || cluster.read("began").len() == 10 && cluster.processes(&script).is_empty());
    kill_process(supervisor, Signal::KILL).unwrap();
    for alloc in cluster.await_allocs("j", "complete", 10) {
        assert_eq!(cluster.cli(&["alloc", "logs", alloc["ID"].as_str().unwrap()]).ok(), "last words\n");
    }
    assert_eq!(cluster.read("began").len(), 10);
    until("only the new keeper's reaper is left", || cluster.processes("reaper").len() == 1);
}

#[test]
fn a_node_with_no_server_adopts_its_tasks_and_keeps_counting_their_restarts() {
    let mut cluster = Cluster::of_servers(1, "");
    cluster.add_client("worker", "");
    let policy = "restart {\n attempts = 2\n delay = \"10ms\"\n}";
    cluster.run_job(&job("batch", &[NO_RETRIES, &task("t", "echo run >> @DIR@/runs; exec sleep 8204", policy)]));
    let crash_task = |cluster: &Cluster, runs: usize| {
        until("the task runs", || {
            cluster.read("runs").lines().count() == runs && !cluster.processes("8204").is_empty()
        });
        kill_process(cluster.processes("8204")[0], Signal::KILL).unwrap();
    };
    crash_task(&cluster, 1);
    until("it has restarted", || cluster.read("runs").lines().count() == 2);

    cluster.agent("server0").kill();
    cluster.agent("worker").restart();
    until("the task is adopted", || cluster.agent("worker").log().contains("adopted"));
    crash_task(&cluster, 2);
    crash_task(&cluster, 3);
    cluster.agent("server0").start();
    assert_eq!(task_state(&cluster, &await_alloc(&cluster, "failed"), "t")["Restarts"], 2);
    assert_eq!(cluster.read("runs").lines().count(), 3);
}

#[test]
fn work_that_was_purged_while_its_node_was_away_is_stopped() {
    let mut cluster = Cluster::of_servers(1, "");
    cluster.add_client("worker", "");
    cluster.run_job(&job("service", &[&task("t", "exec sleep 8205", "")]));
    until("it runs", || !cluster.processes("8205").is_empty());
    cluster.agent("worker").kill();
    cluster.cli(&["job", "stop", "-purge", "-detach", "j"]).ok();
    cluster.agent("worker").start();
    until("it is stopped", || cluster.processes("8205").is_empty());
}

#[test]
fn a_call_for_logs_waits_for_an_agent_that_is_restarting() {
    let mut cluster = Cluster::of_servers(1, "");
    cluster.add_client("oak", "");
    cluster.run_job(&job("service", &[&task("t", "echo hello; exec sleep 600", "")]));
    let alloc = await_alloc(&cluster, "running");
    until("it has printed", || cluster.cli(&["alloc", "logs", &alloc]).stdout == "hello\n");

    cluster.agent("oak").kill();
    let call = RawRequest::get(cluster.live(), &format!("/v1/client/fs/logs/{alloc}?task=t&type=stdout&plain=true"));
    cluster.agent("oak").start();
    let answer = call.text();
    assert!(answer.ends_with("\r\n\r\nhello\n"), "{answer}");
}
