//! A failed start or check is reported with the job's text as it was written, never with a secret filled in.

use crate::support::Cluster;
use crate::support::docker::DockerNode;
use crate::support::jobs::{await_alloc, await_why, task_events};
use crate::support::jobspec::{NO_RETRIES, check, exec_task, job, nomad_service, task};
use crate::support::secrets::{PLANTED, assert_no_leak};

const SECRET: &str = "secret \"s\" {\n provider = \"nomad\"\n path = \"keys\"\n}\n";
const WORD: &str = "${secret.s.word}";

/// Each task fails with an event that names the secret, and nothing holds its value.
#[track_caller]
fn assert_quoted_as_written(cluster: &Cluster, tasks: &[String]) {
    cluster.cli(&["var", "put", "keys", &format!("word={PLANTED}")]).ok();
    for block in tasks {
        cluster.run_job(&job("batch", &[NO_RETRIES, block]));
        let messages = task_events(cluster, &await_alloc(cluster, "failed"), "t", "DisplayMessage").join("\n");
        assert!(messages.contains(WORD) && !messages.contains(PLANTED), "{block}\n{messages}");
        assert_no_leak(cluster);
        cluster.cli(&["job", "stop", "-purge", "j"]).ok();
        cluster.cli(&["system", "gc"]).ok();
    }
}

#[test]
fn raw_exec_quotes_its_command_and_its_directory_as_they_are_written() {
    let unrunnable = format!("{SECRET}template {{\n data = \"x\"\n destination = \"secrets/{WORD}\"\n}}");
    let tasks = [
        task("t", "true", SECRET).replace("/bin/sh", &format!("app --password={WORD}")),
        task("t", "true", &unrunnable).replace("/bin/sh", &format!("secrets/{WORD}")),
        task("t", "true", SECRET).replacen("config {", &format!("config {{\n work_dir = \"/{WORD}\""), 1),
    ];
    assert_quoted_as_written(&Cluster::single(""), &tasks);
}

#[test]
#[ignore = "needs root"]
fn exec_quotes_its_command_and_its_directory_as_they_are_written() {
    let tasks = [
        exec_task("t", "true", "", SECRET).replace("/bin/sh", &format!("app --password={WORD}")),
        exec_task("t", "true", &format!("work_dir = \"/{WORD}\""), SECRET),
    ];
    assert_quoted_as_written(&Cluster::single(""), &tasks);
}

#[test]
#[ignore = "needs root, busybox and Docker"]
fn what_docker_quotes_of_a_secret_is_taken_out() {
    let node = DockerNode::new("");
    let tasks = [
        node.task("true", "", SECRET).replace("/bin/sh", &format!("app --password={WORD}")),
        node.task("true", "", &format!("{SECRET}user = \"{WORD}\"")),
    ];
    assert_quoted_as_written(&node.cluster, &tasks);
}

#[test]
fn what_a_check_quotes_of_a_secret_is_taken_out() {
    let cluster = Cluster::single("");
    cluster.cli(&["var", "put", "keys", &format!("word={PLANTED}")]).ok();
    let script = check("script", &format!("command = \"/bin/sh\"\n args = [\"-c\", \"echo no {WORD}; exit 2\"]"));
    cluster.run_job(&job(
        "service",
        &[&task("t", "exec sleep 8354", &[SECRET, &nomad_service("api", 81, &script)].concat())],
    ));
    await_why(&cluster, &format!("no {WORD}"));
    assert_no_leak(&cluster);
}
