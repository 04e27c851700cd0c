//! `stop_on_client_after`, on a node whose servers are silent or whose agent is dead or frozen.

use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::support::docker::{DockerNode, DockerProxy, docker};
use crate::support::jobs::{await_alloc, task_events};
use crate::support::jobspec::{IDLE, NO_RETRIES, job, task};
use crate::support::{Cluster, until};

/// The heartbeat grace is long, so that no test depends on when the node is marked down.
const HEARTBEATS: &str = "min_heartbeat_ttl = \"6s\"\nheartbeat_grace = \"10m\"";
const AFTER: &str = "disconnect { stop_on_client_after = \"1s\" }";
const POSTSTOP: &str = "lifecycle { hook = \"poststop\" }";
const ONE_SECOND: &str = "kill_timeout = \"1s\"";

fn server_and_worker() -> Cluster {
    let mut cluster = Cluster::of_servers(1, HEARTBEATS);
    cluster.add_client("worker", "");
    cluster
}

/// A script that only SIGKILL ends.
fn ignoring_signals(marker: &str) -> String {
    format!("trap '' INT TERM; exec sleep {marker}")
}

#[track_caller]
fn await_process(cluster: &Cluster, marker: &str, runs: bool) {
    until(&format!("whether {marker} runs is {runs}"), || cluster.processes(marker).is_empty() != runs);
}

#[track_caller]
fn assert_stopped_for_the_setting(cluster: &Cluster, status: &str) {
    let messages = task_events(cluster, &await_alloc(cluster, status), "t", "DisplayMessage");
    assert!(messages.iter().any(|event| event.contains("`stop_on_client_after`")), "{messages:?}");
    assert_eq!(messages.last().unwrap(), "The task was stopped");
}

#[test]
fn a_connected_node_stops_nothing_though_heartbeats_are_further_apart_than_the_setting() {
    let cluster = server_and_worker();
    cluster.run_job(&job("batch", &[NO_RETRIES, AFTER, &task("t", "sleep 14", "")]));
    assert_eq!(
        task_events(&cluster, &await_alloc(&cluster, "complete"), "t", "Type"),
        ["Received", "Started", "Terminated"]
    );
}

#[test]
fn a_poststop_task_gets_only_what_is_left_of_the_time_to_stop() {
    let mut cluster = server_and_worker();
    let poststop = task("last", &ignoring_signals("8502"), &format!("{POSTSTOP}\nkill_timeout = \"6s\""));
    cluster.run_job(&job("batch", &[NO_RETRIES, AFTER, &task("t", &ignoring_signals("8501"), ONE_SECOND), &poststop]));
    await_process(&cluster, "8501", true);
    cluster.agent("server0").signal(Signal::STOP);
    await_process(&cluster, "8502", true);
    assert_eq!(cluster.processes("8501"), []);
    await_process(&cluster, "8502", false);
    cluster.agent("server0").signal(Signal::CONT);
    assert_stopped_for_the_setting(&cluster, "failed");
}

#[test]
fn the_supervisor_signals_the_task_of_a_dead_agent_and_its_exit_is_no_success() {
    let mut cluster = server_and_worker();
    let script = format!("trap 'echo signalled >> @DIR@/log; exit 0' INT; echo up >> @DIR@/log; {IDLE}");
    let poststop = task("last", "touch @DIR@/poststop", &format!("{POSTSTOP}\n{ONE_SECOND}"));
    cluster.run_job(&job("batch", &[NO_RETRIES, AFTER, &task("t", &script, ""), &poststop]));
    until("it runs", || cluster.read("log") == "up\n");
    cluster.agent("worker").kill();
    until("it has had its signal", || cluster.read("log") == "up\nsignalled\n");
    cluster.agent("worker").start();
    assert_stopped_for_the_setting(&cluster, "failed");
}

#[test]
fn the_supervisor_kills_the_task_of_a_frozen_agent_which_then_starts_nothing() {
    let mut cluster = server_and_worker();
    let script = format!("(setsid sleep 8504 &); {}", ignoring_signals("8503"));
    let poststop = task("last", "touch @DIR@/poststop", &format!("{POSTSTOP}\n{ONE_SECOND}"));
    cluster.run_job(&job("batch", &[NO_RETRIES, AFTER, &task("t", &script, ONE_SECOND), &poststop]));
    await_process(&cluster, "8503", true);
    cluster.agent("worker").signal(Signal::STOP);
    await_process(&cluster, "8503", false);
    await_process(&cluster, "8504", false);
    cluster.agent("worker").signal(Signal::CONT);
    assert_stopped_for_the_setting(&cluster, "failed");
    assert!(!cluster.path("poststop").exists());
}

#[test]
fn the_count_goes_on_however_often_the_agent_restarts() {
    let mut cluster = server_and_worker();
    cluster.run_job(&job("batch", &[NO_RETRIES, AFTER, &task("t", &ignoring_signals("8505"), ONE_SECOND)]));
    await_process(&cluster, "8505", true);
    cluster.agent("server0").kill();
    let mut restarted = Instant::now();
    until("the task is stopped", || {
        if restarted.elapsed() > Duration::from_secs(2) {
            cluster.agent("worker").restart();
            restarted = Instant::now();
        }
        cluster.processes("8505").is_empty()
    });
    cluster.agent("server0").start();
    assert_stopped_for_the_setting(&cluster, "failed");
}

#[test]
fn an_agent_that_is_back_in_time_keeps_its_task() {
    let mut cluster = server_and_worker();
    let after = "disconnect { stop_on_client_after = \"10s\" }";
    cluster.run_job(&job("batch", &[NO_RETRIES, after, &task("t", "sleep 16", ONE_SECOND)]));
    await_alloc(&cluster, "running");
    cluster.agent("worker").restart();
    assert_eq!(
        task_events(&cluster, &await_alloc(&cluster, "complete"), "t", "Type"),
        ["Received", "Started", "Terminated"]
    );
}

/// Runs `script` in a container, and kills the agent once the script has printed a line.
fn leave_container(node: &mut DockerNode, script: &str) -> String {
    node.cluster.run_job(&job("batch", &[NO_RETRIES, AFTER, &node.task(script, "", "kill_timeout = \"4s\"")]));
    let alloc = await_alloc(&node.cluster, "running");
    until("it is up", || node.logs(&alloc) == "up\n");
    node.cluster.agent("solo").kill();
    alloc
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn the_supervisor_signals_the_container_of_a_dead_agent_and_its_exit_is_no_success() {
    let mut node = DockerNode::new("");
    let alloc = leave_container(&mut node, &format!("trap 'echo bye; exit 0' TERM; echo up; {IDLE}"));
    assert_eq!(docker(&["wait", &format!("t-{alloc}")]).ok(), "0\n");
    node.cluster.agent("solo").start();
    assert_stopped_for_the_setting(&node.cluster, "failed");
    assert_eq!(node.logs(&alloc), "up\nbye\n");
}

#[test]
#[ignore = "needs root, Docker and busybox-static"]
fn the_supervisor_kills_a_container_even_while_docker_does_not_answer() {
    let mut node = DockerNode::new("endpoint = \"unix://@DIR@/docker.sock\"");
    let proxy = DockerProxy::at(node.cluster.path("docker.sock"));
    let alloc = leave_container(&mut node, &format!("echo up; {}", ignoring_signals("8506")));
    drop(proxy);
    let is_running = || docker(&["inspect", "--format={{.State.Running}}", &format!("t-{alloc}")]).ok() == "true\n";
    until("it is killed", || !is_running());
    let _proxy = DockerProxy::at(node.cluster.path("docker.sock"));
    node.cluster.agent("solo").start();
    assert_stopped_for_the_setting(&node.cluster, "failed");
}
