//! A container's output reaches the task's files whole, whatever becomes of the agent, the supervisor or Docker.

use std::fs;

use rustix::process::{Signal, kill_process};

use crate::support::docker::{AWAIT_GO, DockerNode, DockerProxy, docker};
use crate::support::jobs::{await_alloc, task_events};
use crate::support::jobspec::{NO_RETRIES, job};
use crate::support::until;

/// Docker's own log keeps next to nothing.
const SMALL_LOG: &str = "logging {\n config = { max-size = \"1k\", max-file = 2 }\n}";

fn stream(node: &DockerNode, alloc: &str, name: &str) -> Vec<u8> {
    let file = |index| fs::read(node.dir(alloc).join(format!("alloc/logs/t.{name}.{index}"))).ok();
    (0..).map_while(file).flatten().collect()
}

fn numbers(last: u32) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn no_byte_is_lost_or_changed_while_the_agent_is_away() {
    let mut node = DockerNode::new("");
    let script =
        format!("{AWAIT_GO}; cat /bin/busybox; seq 300000 >&2; head -c 100000 /dev/zero; printf 'unfinished\\377' >&2");
    let logs = "logs { max_file_size = 1 }";
    node.cluster.run_job(&job("batch", &[NO_RETRIES, &node.task(&script, SMALL_LOG, logs)]));
    let alloc = await_alloc(&node.cluster, "running");
    node.cluster.agent("solo").kill();
    node.go(&alloc);
    docker(&["wait", &format!("t-{alloc}")]).ok();
    node.cluster.agent("solo").start();
    await_alloc(&node.cluster, "complete");
    assert!(stream(&node, &alloc, "stdout") == [fs::read("/bin/busybox").unwrap(), vec![0; 100_000]].concat());
    assert!(stream(&node, &alloc, "stderr") == [numbers(300_000).as_bytes(), b"unfinished\xff"].concat());
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn output_outlasts_the_supervisor_and_needs_no_log_of_dockers() {
    let node = DockerNode::new("");
    let script = format!("printf 'prompt\\377'; {AWAIT_GO}; seq 1000");
    node.cluster.run_job(&job("batch", &[NO_RETRIES, &node.task(&script, "logging { type = \"none\" }", "")]));
    let alloc = await_alloc(&node.cluster, "running");
    until("half a line is in the file", || stream(&node, &alloc, "stdout") == b"prompt\xff");
    kill_process(node.cluster.processes("keeper")[0], Signal::KILL).unwrap();
    node.go(&alloc);
    await_alloc(&node.cluster, "complete");
    assert_eq!(stream(&node, &alloc, "stdout"), [b"prompt\xff", numbers(1000).as_bytes()].concat());
}

/// Cuts the connections to Docker after the script has printed `before`, and lets it end before they are back.
fn output_around_a_break(script: &str, before: &[u8]) -> Vec<u8> {
    let node = DockerNode::new("endpoint = \"unix://@DIR@/docker.sock\"");
    let proxy = DockerProxy::at(node.cluster.path("docker.sock"));
    node.cluster.run_job(&job("batch", &[NO_RETRIES, &node.task(script, SMALL_LOG, "")]));
    let alloc = await_alloc(&node.cluster, "running");
    until("its first output is in the file", || stream(&node, &alloc, "stdout") == before);
    drop(proxy);
    node.go(&alloc);
    docker(&["wait", &format!("t-{alloc}")]).ok();
    let _proxy = DockerProxy::at(node.cluster.path("docker.sock"));
    await_alloc(&node.cluster, "complete");
    assert!(task_events(&node.cluster, &alloc, "t", "DisplayMessage").concat().contains("Docker's own log"));
    stream(&node, &alloc, "stdout")
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn dockers_log_takes_over_in_the_middle_of_a_line() {
    let script = format!("printf 'a\\377\\nha'; {AWAIT_GO}; echo lf; echo last");
    assert_eq!(output_around_a_break(&script, b"a\xff\nha"), b"a\xff\nhalf\nlast\n");
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn the_log_says_so_where_docker_dropped_output_after_a_break() {
    let output = output_around_a_break(&format!("echo first; {AWAIT_GO}; seq 500"), b"first\n");
    let log = String::from_utf8(output).unwrap();
    assert!(log.starts_with("first\n\n[drover may have missed output") && log.ends_with("499\n500\n"), "{log}");
}
