//! Running the job `j`, and reading what became of it.

use std::path::PathBuf;

use serde_json::Value;

use super::jobspec::{NO_RETRIES, job, job_in, task};
use super::{Cluster, until, until_some};

/// Runs the job `j`, with these blocks beside an idle task.
pub(crate) fn run_service(cluster: &Cluster, blocks: &[&str]) {
    cluster.run_job(&job("service", &[&blocks.concat(), &task("t", "exec sleep 8701", "")]));
}

/// Runs batch work to its end, and returns what its task `t` printed and then its events. It leaves no job behind.
#[track_caller]
pub(crate) fn run_batch_in(cluster: &Cluster, namespace: &str, blocks: &[&str]) -> (String, String) {
    let flag = format!("-namespace={namespace}");
    let listed = || cluster.live().get(&format!("/v1/job/j/allocations?namespace={namespace}"));
    cluster.run_job(&job_in(namespace, "batch", &[&[NO_RETRIES], blocks].concat()));
    let alloc = until_some("it ends", || {
        Some(listed()[0].clone())
            .filter(|alloc| alloc["ClientStatus"] == "complete" || alloc["ClientStatus"] == "failed")
    });
    let printed = cluster.cli(&["alloc", "logs", &flag, alloc["ID"].as_str().unwrap(), "t"]).stdout;
    cluster.cli(&["job", "stop", &flag, "-purge", "-detach", "j"]).ok();
    cluster.cli(&["system", "gc"]).ok();
    until("it is forgotten", || listed()[0].is_null());
    (printed, alloc["TaskStates"]["t"]["Events"].to_string())
}

/// The id of the one allocation of `j` that has this status, once it has.
#[track_caller]
pub(crate) fn await_alloc(cluster: &Cluster, status: &str) -> String {
    cluster.await_allocs("j", status, 1)[0]["ID"].as_str().unwrap().to_owned()
}

#[track_caller]
pub(crate) fn task_state(cluster: &Cluster, alloc: &str, task: &str) -> Value {
    cluster.live().get(&format!("/v1/allocation/{alloc}"))["TaskStates"][task].clone()
}

/// One field of each of a task's events. There are none until its node first reports. The one about a missing memory
/// cgroup is left out, since it depends on who runs the tests.
#[track_caller]
pub(crate) fn task_events(cluster: &Cluster, alloc: &str, task: &str, field: &str) -> Vec<String> {
    let events = task_state(cluster, alloc, task)["Events"].take();
    let is_everywhere =
        |event: &&Value| !event["DisplayMessage"].as_str().unwrap().contains("without its memory limit");
    events
        .as_array()
        .into_iter()
        .flatten()
        .filter(is_everywhere)
        .map(|event| event[field].as_str().unwrap().to_owned())
        .collect()
}

#[track_caller]
pub(crate) fn await_event(cluster: &Cluster, alloc: &str, task: &str, words: &str) {
    until_some(words, || {
        let alloc = cluster.live().try_get(&format!("/v1/allocation/{alloc}"))?;
        let events = alloc["TaskStates"][task]["Events"].as_array()?;
        events.iter().any(|event| event["DisplayMessage"].as_str().unwrap().contains(words)).then_some(())
    });
}

pub(crate) fn alloc_dir(cluster: &Cluster, alloc: &str) -> PathBuf {
    cluster.path("solo/data/alloc").join(alloc)
}

/// Runs `script` inside a task, and returns what it prints.
#[track_caller]
pub(crate) fn alloc_exec(cluster: &Cluster, alloc: &str, task: &str, script: &str) -> String {
    cluster.cli(&["alloc", "exec", "-task", task, alloc, "sh", "-c", script]).ok()
}

#[track_caller]
pub(crate) fn await_why(cluster: &Cluster, text: &str) {
    until(&format!("why says {text:?}"), || cluster.cli(&["why", "j"]).stdout.contains(text));
}

#[track_caller]
pub(crate) fn await_why_in(cluster: &Cluster, namespace: &str, text: &str) {
    until(text, || cluster.cli(&["why", "-namespace", namespace, "j"]).stdout.contains(text));
}

#[track_caller]
pub(crate) fn await_instances(cluster: &Cluster, query: &str, count: usize) -> Vec<Value> {
    until_some(&format!("{count} instance(s) of {query}"), || {
        cluster
            .live()
            .try_get(&format!("/v1/service/{query}"))?
            .as_array()
            .filter(|found| found.len() == count)
            .cloned()
    })
}

/// Makes a dynamic volume, and returns its directory.
#[track_caller]
pub(crate) fn create_volume(cluster: &Cluster, name: &str, more: &str) -> PathBuf {
    cluster.write("volume.hcl", &format!("type = \"host\"\nname = {name:?}\nplugin_id = \"mkdir\"\n{more}\n"));
    let printed = cluster.cli(&["volume", "create", "volume.hcl"]).ok();
    let id = printed.split_once("the id ").unwrap().1.split('.').next().unwrap();
    cluster.live().get(&format!("/v1/volume/host/{id}"))["HostPath"].as_str().unwrap().into()
}
