//! Job and unit files, built from blocks. Unless a test needs more, the job is `j`, its group `g` and its task `t`.

use serde_json::{Value, json};

/// A small service, `web`, with a port, a canary, a scaling policy and an action. Its task prints `hello`.
pub(crate) const WEB_JOB: &str = include_str!("web.nomad.hcl");
/// A script that waits until the test writes the file `go`.
pub(crate) const AWAIT_GO: &str = "until [ -e @DIR@/go ]; do sleep 0.02; done";

/// A script that runs for ever. Unlike one long sleep, it lets the shell run its traps.
pub(crate) const IDLE: &str = "while :; do sleep 0.02; done";

/// For a group: a task that fails is neither restarted nor rescheduled.
pub(crate) const NO_RETRIES: &str = "restart { attempts = 0 }\nreschedule {\n attempts = 0\n unlimited = false\n}\n";

/// A job called `j`, whose one group holds `blocks`.
pub(crate) fn job(kind: &str, blocks: &[&str]) -> String {
    format!("job \"j\" {{\n type = {kind:?}\n group \"g\" {{\n{}\n}}\n}}\n", blocks.join("\n"))
}

/// The job `j`, under another name.
pub(crate) fn renamed(job: &str, name: &str) -> String {
    job.replacen("job \"j\"", &format!("job {name:?}"), 1)
}

/// The job `j` of this namespace.
pub(crate) fn job_in(namespace: &str, kind: &str, blocks: &[&str]) -> String {
    job(kind, blocks).replacen('\n', &format!("\n namespace = {namespace:?}\n"), 1)
}

/// A job in the API's form whose group `g` has `count` allocations of a task `t` that runs `script`.
pub(crate) fn shell_job(name: &str, kind: &str, count: u32, script: &str) -> Value {
    let config = json!({"command": "/bin/sh", "args": ["-c", script]});
    let task = json!({"Name": "t", "Driver": "raw_exec", "Config": config, "Resources": {"CPU": 20, "MemoryMB": 16}});
    json!({"Job": {"ID": name, "Type": kind, "TaskGroups": [{"Name": "g", "Count": count, "Tasks": [task]}]}})
}

/// A task that runs `script`, with `inner` in its block.
pub(crate) fn task(name: &str, script: &str, inner: &str) -> String {
    format!(
        "task {name:?} {{\n driver = \"raw_exec\"\n config {{\n command = \"/bin/sh\"\n args = [\"-c\", {script:?}]\n }}\n{inner}\n}}\n"
    )
}

/// An `exec` task that runs `script`, with `config` and `inner` in those blocks.
pub(crate) fn exec_task(name: &str, script: &str, config: &str, inner: &str) -> String {
    task(name, script, inner).replacen("raw_exec", "exec", 1).replacen("config {", &format!("config {{\n{config}"), 1)
}

/// A service in Consul, unless `inner` says otherwise.
pub(crate) fn service(name: &str, port: impl std::fmt::Display, inner: &str) -> String {
    format!("service {{\n name = {name:?}\n port = \"{port}\"\n{inner}\n}}\n")
}

/// A service in drover's own catalog.
pub(crate) fn nomad_service(name: &str, port: impl std::fmt::Display, inner: &str) -> String {
    service(name, port, &format!("provider = \"nomad\"\n{inner}"))
}

pub(crate) fn check(kind: &str, inner: &str) -> String {
    format!("check {{\n type = {kind:?}\n interval = \"1s\"\n timeout = \"10s\"\n{inner}\n}}\n")
}

pub(crate) fn http_check(inner: &str) -> String {
    check("http", &format!("path = \"/\"\n{inner}"))
}

/// A `template` block that reacts quickly to a change of its inputs.
pub(crate) fn template(data: &str, destination: &str, inner: &str) -> String {
    let timing = "splay = \"0s\"\n wait {\n min = \"50ms\"\n}";
    format!("template {{\n data = {data:?}\n destination = {destination:?}\n {timing}\n {inner}\n}}\n")
}

/// A template whose text becomes the task's environment.
pub(crate) fn env_template(text: &str) -> String {
    format!("template {{\n data = {text:?}\n destination = \"secrets/env\"\n env = true\n splay = \"0s\"\n}}\n")
}

/// A constraint to the node of this name.
pub(crate) fn on_node(node: &str) -> String {
    format!("constraint {{\n attribute = \"${{node.unique.name}}\"\n value = {node:?}\n}}")
}

/// A unit whose process has `marker` as its argument, with `conditions` in its `[X-Fleet]` section.
pub(crate) fn sleep_unit(marker: &str, conditions: &str) -> String {
    format!("[Service]\nExecStart=/bin/sleep {marker}\n\n[X-Fleet]\n{conditions}\n")
}
