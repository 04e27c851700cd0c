//! Which jobs are refused, and in what words.

use serde_json::{Value, json};

use super::*;

/// A sound job, with each patch merged into the job, its group and its task.
fn job(of_job: &Value, of_group: &Value, of_task: &Value) -> Job {
    let patched = |mut block: Value, patch: &Value| {
        block.as_object_mut().unwrap().extend(patch.as_object().cloned().unwrap_or_default());
        block
    };
    let task = patched(json!({ "Name": "t", "Driver": "raw_exec", "Config": { "command": "serve" } }), of_task);
    let group = patched(json!({ "Name": "g", "Tasks": [task] }), of_group);
    Job::from_json(&patched(json!({ "ID": "web", "TaskGroups": [group] }), of_job)).unwrap()
}

#[track_caller]
fn assert_one_problem(job: &Job, expected: &str) {
    let problems: Vec<_> = admit(job).iter().map(Problem::to_string).collect();
    assert!(matches!(&problems[..], [only] if only.contains(expected)), "wanted {expected:?} in {problems:#?}");
}

const NONE: &Value = &Value::Null;

#[test]
fn the_defaults_of_every_type_are_sound() {
    for kind in ["service", "batch", "system", "sysbatch"] {
        assert_eq!(admit(&job(&json!({ "Type": kind }), NONE, NONE)), [], "{kind}");
    }
}

#[test]
fn mistakes_in_a_job_are_named() {
    let zone = json!([{ "LTarget": "${meta.zone}", "RTarget": "a" }]);
    for (patch, expected) in [
        (json!({ "ID": "my web" }), "ID: a job's id cannot contain a space"),
        (json!({ "Meta": { "a": "x".repeat(MAX_INHERITED_META_BYTES) } }), "over the limit of 16 MiB"),
        (json!({ "Priority": 101 }), "from 1 to 100"),
        (json!({ "TaskGroups": [] }), "has no group"),
        (json!({ "Namespace": "../x" }), "the name of a namespace"),
        (json!({ "Datacenters": ["${node.datacenter}"] }), "Datacenters[0]: a datacenter must be a plain name"),
        (json!({ "Type": "system", "Affinities": zone }), "takes no `affinity`"),
        (json!({ "Type": "batch", "Update": { "Stagger": "1s" } }), "Update: a batch job is not rolled out"),
        (json!({ "Update": { "MinHealthyTime": "6m" } }), "Update.MinHealthyTime: `min_healthy_time` (6m)"),
        (json!({ "Constraints": [{ "LTarget": "${node.klass}", "RTarget": "a" }] }), "LTarget: `node.klass`"),
        (json!({ "Constraints": [{ "LTarget": "${node.class}", "RTarget": "${X}" }] }), "RTarget: \"${X}\" cannot"),
        (json!({ "Spreads": [{ "Attribute": "rack" }] }), "not a fact about a node"),
        (json!({ "Meta": { "a": "${NOMAD_META_a}" } }), "Meta.a: values refer to each other in a cycle"),
    ] {
        assert_one_problem(&job(&patch, NONE, NONE), expected);
    }
}

#[test]
fn mistakes_in_a_group_are_named() {
    let ports = |ports| json!({ "Networks": [{ "ReservedPorts": ports }] });
    for (patch, expected) in [
        (json!({ "Count": 600_000 }), "Count: 600000 copies are over the limit"),
        (json!({ "RestartPolicy": { "Attempts": 500 } }), "500 restarts 15s apart do not fit in an interval of 30m"),
        (json!({ "ReschedulePolicy": { "Attempts": 2 } }), "add `unlimited = false`"),
        (json!({ "EphemeralDisk": { "SizeMB": 50 } }), "would fill the group's disk"),
        (json!({ "Networks": [{ "Mode": "hots" }] }), "did you mean `host`?"),
        (ports(json!([{ "Label": "a-b", "Value": 1 }, { "Label": "a_b", "Value": 2 }])), "\"a-b\" and \"a_b\""),
        (ports(json!([{ "Label": "a", "Value": 80 }, { "Label": "b", "Value": 80 }])), "port 80 is already taken"),
    ] {
        assert_one_problem(&job(NONE, &patch, NONE), expected);
    }
}

#[test]
fn only_raw_exec_may_go_without_a_memory_limit() {
    let with = |driver| json!({ "Driver": driver, "Resources": { "MemoryMaxMB": -1 } });
    assert_one_problem(&job(NONE, NONE, &with("exec")), "only a raw_exec task can go without a memory limit");
    assert_eq!(admit(&job(NONE, NONE, &with("raw_exec"))), []);
}

#[test]
fn mistakes_in_a_task_are_named() {
    let network = json!({ "Networks": [{ "DynamicPorts": [{ "Label": "http" }] }] });
    for (patch, expected) in [
        (json!({ "Name": ".." }), "cannot be the name of a task's folder"),
        (json!({ "Name": "alloc" }), "cannot be the name of a task's folder"),
        (json!({ "Driver": "rawexec" }), "did you mean `raw_exec`?"),
        (json!({ "Config": {} }), "Config.command: `command` is missing"),
        (json!({ "Config": { "command": "a", "args": "b" } }), "Config.args: expected a list"),
        (json!({ "Config": { "command": "a", "args": ["${NOMAD_ADDR_htp}"] } }), "did you mean `NOMAD_ADDR_http`?"),
        (json!({ "Resources": { "CPU": 100, "Cores": 1 } }), "not both"),
        (json!({ "Resources": { "MemoryMaxMB": 200 } }), "`memory_max` must be at least `memory`"),
        (json!({ "Lifecycle": { "Hook": "prestart" } }), "has no main task"),
        (json!({ "Constraints": [{ "Operand": "distinct_hosts" }] }), "move it to the group"),
        (json!({ "Env": { "A": "${B}", "B": "${A}" } }), "Env.A: values refer to each other in a cycle: A -> B -> A"),
        (json!({ "Env": { "A": "${NOMAD_TASKDIR}/x" } }), "did you mean `NOMAD_TASK_DIR`?"),
        (json!({ "Meta": { "a-b": "1", "a_b": "2" } }), "would both be the variable NOMAD_META_A_B"),
        (json!({ "Meta": { "tier": "1", "Tier": "2" } }), "would both be the variable NOMAD_META_TIER"),
        (json!({ "KillTimeout": "11m" }), "`kill_timeout` is longer"),
    ] {
        assert_one_problem(&job(NONE, &network, &patch), expected);
    }
}

#[test]
fn what_a_shell_or_the_job_itself_defines_is_left_alone() {
    let script = "${MYENV} $${NOMAD_PORT_x} ${NOMAD_PORT_x:-80} ${NOMAD_PORT_mine} ${NOMAD_ADDR} ${NOMAD_TOKEN}";
    let task = json!({ "Env": { "NOMAD_PORT_mine": "1", "PATH": "/opt:${PATH}", "RUN": script } });
    assert_eq!(admit(&job(NONE, NONE, &task)), []);
}

#[test]
fn what_cannot_run_is_refused_by_name_but_is_no_mistake() {
    let job =
        job(NONE, &json!({ "Update": { "Canary": 1 } }), &json!({ "Driver": "qemu", "Vault": { "Cluster": "other" } }));
    assert_eq!(validate(&job), []);
    let refusals: Vec<_> = unsupported(&job).into_iter().map(|problem| problem.message).collect();
    let expected = ["`canary` yet", "the driver \"qemu\"", "a second Vault `cluster` yet"]
        .map(|it| format!("drover does not support {it}"));
    assert_eq!(refusals, expected);
}

#[test]
fn tasks_may_share_a_port_label_with_each_other_but_not_with_their_group() {
    let networks = |label| json!([{ "DynamicPorts": [{ "Label": label }] }]);
    let task = |name| {
        let config = json!({ "command": "serve", "args": ["${NOMAD_PORT_http}", "${NOMAD_ADDR_a_http}"] });
        json!({ "Name": name, "Driver": "raw_exec", "Config": config, "Resources": { "Networks": networks("http") } })
    };
    assert_eq!(admit(&job(NONE, &json!({ "Tasks": [task("a"), task("b")] }), NONE)), []);
    for (label, expected) in [("http", "already a port labelled"), ("a-http", "both be NOMAD_PORT_a_http")] {
        assert_one_problem(&job(NONE, &json!({ "Tasks": [task("a")], "Networks": networks(label) }), NONE), expected);
    }
}
