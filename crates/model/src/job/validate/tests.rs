//! Which jobs are refused, and in what words.

use serde_json::{Value, json};

use super::*;

/// A valid job, with each patch merged into the job, its group and its task.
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
fn the_defaults_of_every_type_are_valid() {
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
fn mistakes_in_scaling_and_actions_are_named() {
    for (patch, expected) in [
        (json!({ "Scaling": {} }), "`scaling` needs a `max`"),
        (json!({ "Scaling": { "Min": 3, "Max": 2 } }), "Min: `min` (3) is above `max` (2)"),
        (json!({ "Count": 1, "Scaling": { "Min": 2, "Max": 4 } }), "Count: a count of 1 is below"),
        (json!({ "Count": 5, "Scaling": { "Max": 4 } }), "Count: a count of 5 is above"),
    ] {
        assert_one_problem(&job(NONE, &patch, NONE), expected);
    }
    assert_one_problem(&job(&json!({ "Type": "system" }), &json!({ "Scaling": { "Max": 1 } }), NONE), "no `scaling`");
    let action = |name| json!({ "Name": name, "Command": "true" });
    for (patch, expected) in [
        (json!({ "Actions": [action("a b")] }), "the name of an action"),
        (json!({ "Actions": [action("a"), action("a")] }), "already an action named \"a\""),
        (json!({ "ScalingPolicies": [{ "Type": "vertical_cpu" }] }), "only listed for autoscalers"),
    ] {
        assert_one_problem(&job(NONE, NONE, &patch), expected);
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
fn mistakes_in_launches_and_dependencies_are_named() {
    let batch = |field: &str, value: Value| json!({ "Type": "batch", field: value });
    let payload =
        |file: &str| json!({ "DispatchPayload": { "File": file }, "Templates": [{ "DestPath": "./local/a" }] });
    let takes = batch("ParameterizedJob", json!({ "Payload": "required" }));
    for (job, expected) in [
        (job(&batch("Periodic", json!({ "TimeZone": "UTC" })), NONE, NONE), "has no schedule"),
        (job(&batch("Periodic", json!({ "Spec": "@daily", "Specs": ["@daily"] })), NONE, NONE), "not both"),
        (
            job(&batch("ParameterizedJob", json!({ "MetaRequired": ["a"], "MetaOptional": ["a"] })), NONE, NONE),
            "both required and optional",
        ),
        (job(&batch("After", json!([{ "Name": "a" }, { "Name": "a" }])), NONE, NONE), "already an `after \"a\"`"),
        (job(&json!({ "ID": "a", "After": [{ "Name": "a" }] }), NONE, NONE), "cannot come after itself"),
        (job(NONE, &json!({ "MaxRunDuration": 1_000_000_000 }), NONE), "only batch work can have"),
        (job(&takes, NONE, &payload("../a")), "must name a file in the task's `local` folder"),
        (job(&takes, NONE, &payload("a")), "a template is written to local/a too"),
    ] {
        let problems = validate(&job);
        assert!(
            problems.iter().any(|problem| problem.is_error() && problem.message.contains(expected)),
            "{expected}: {problems:?}"
        );
    }
    let never_written = validate(&job(
        NONE,
        NONE,
        &json!({
 "DispatchPayload": { "File": "a" }, "Templates": [{ "DestPath": "local/a", "EmbeddedTmpl": "x" }] }),
    ));
    assert!(matches!(&never_written[..], [only] if !only.is_error()), "{never_written:?}");
}

#[test]
fn what_cannot_run_is_refused_by_name_but_is_no_mistake() {
    let job = job(
        NONE,
        &json!({ "Migrate": { "HealthCheck": "manual" } }),
        &json!({ "Driver": "qemu", "Vault": { "Cluster": "other" } }),
    );
    assert_eq!(validate(&job), []);
    let refusals: Vec<_> = unsupported(&job).into_iter().map(|problem| problem.message).collect();
    let expected = ["`health_check = \"manual\"` yet", "the driver \"qemu\"", "a second Vault `cluster` yet"]
        .map(|feature| format!("drover does not support {feature}"));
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
