//! Tasks on a node: hooks, restarts, stops, ports and directories.

use std::net::TcpListener;

use serde_json::{Value, json};

use crate::support::jobs::{await_alloc, task_events, task_state};
use crate::support::jobspec::{AWAIT_GO, IDLE, NO_RETRIES, job, renamed, shell_job, task};
use crate::support::{Cluster, until};

fn hook(hook: &str, sidecar: bool) -> String {
    format!("lifecycle {{\n hook = {hook:?}\n sidecar = {sidecar}\n}}")
}

#[test]
fn hooks_run_in_order_and_the_leader_ends_the_group() {
    let cluster = Cluster::single("");
    let record = |word: &str| format!("echo {word} >> @DIR@/order");
    let until_stopped = |word: &str| format!("trap '{}; exit' INT; touch @DIR@/{word}; {IDLE}", record(word));
    cluster.run_job(&job(
        "batch",
        &[
            NO_RETRIES,
            &task("first", &record("prestart"), &hook("prestart", false)),
            &task("aside", &until_stopped("sidecar"), &hook("prestart", true)),
            &task("lead", &format!("{AWAIT_GO}; {}", record("leader")), "leader = true"),
            &task("second", &until_stopped("follower"), ""),
            &task("then", &record("poststart"), &hook("poststart", false)),
            &task("last", &record("poststop"), &hook("poststop", false)),
        ],
    ));
    until("all have started", || {
        cluster.read("order").contains("poststart")
            && ["sidecar", "follower"].iter().all(|name| cluster.path(name).exists())
    });
    cluster.write("go", "");
    let alloc = await_alloc(&cluster, "complete");
    assert_eq!(cluster.read("order"), "prestart\npoststart\nleader\nfollower\nsidecar\npoststop\n");
    let expected = ["Received", "Started", "Leader Task Dead", "Killing", "Terminated", "Killed"];
    assert_eq!(task_events(&cluster, &alloc, "second", "Type"), expected);
}

#[test]
fn a_task_that_uses_up_its_restarts_fails_its_group() {
    let cluster = Cluster::single("");
    let policy = "restart {\n attempts = 2\n delay = \"10ms\"\n}";
    let tasks = [task("flaky", "echo run >> @DIR@/runs; exit 3", policy), task("bystander", "exec sleep 8101", "")];
    cluster.run_job(&job("batch", &[NO_RETRIES, &tasks[0], &tasks[1]]));
    let alloc = await_alloc(&cluster, "failed");
    assert_eq!(cluster.read("runs"), "run\n".repeat(3));
    let flaky = task_state(&cluster, &alloc, "flaky");
    assert_eq!((&flaky["Restarts"], &flaky["Failed"]), (&json!(2), &json!(true)));
    assert!(task_events(&cluster, &alloc, "bystander", "Type").contains(&"Sibling Task Failed".into()));
    assert_eq!(cluster.processes("8101"), []);
}

#[test]
fn a_missing_command_fails_at_once_and_is_named() {
    let cluster = Cluster::single("");
    let missing = task("t", "", "restart { attempts = 5 }").replace("/bin/sh", "no-such-tool");
    cluster.run_job(&job("batch", &[NO_RETRIES, &missing]));
    let alloc = await_alloc(&cluster, "failed");
    let expected = "It could not start: \"no-such-tool\" is neither in the task's folder nor on its PATH";
    assert_eq!(task_events(&cluster, &alloc, "t", "DisplayMessage").last().unwrap(), expected);
}

#[test]
fn a_task_that_ignores_its_signal_is_killed_with_all_its_children() {
    let cluster = Cluster::single("");
    let script = format!("trap 'echo heard > @DIR@/signal' USR2; (setsid sleep 8102 &); sleep 8102 & {IDLE}");
    cluster.run_job(&job("service", &[&task("t", &script, "kill_signal = \"SIGUSR2\"\nkill_timeout = \"2s\"")]));
    until("both children run", || cluster.processes("8102").len() == 2);
    cluster.cli(&["job", "stop", "-detach", "j"]).ok();
    await_alloc(&cluster, "complete");
    assert_eq!(cluster.read("signal"), "heard\n");
    assert_eq!(cluster.processes("8102"), []);
}

#[test]
fn new_work_waits_until_the_allocation_that_held_its_capacity_has_exited() {
    let cluster = Cluster::single("");
    let most = "resources { memory = 10000 }\nkill_timeout = \"30s\"";
    cluster.run_job(&job("service", &[&task("t", &format!("trap '' INT; touch @DIR@/up; {AWAIT_GO}"), most)]));
    until("the first runs", || cluster.path("up").exists());
    let first = await_alloc(&cluster, "running");
    cluster.cli(&["job", "stop", "-detach", "j"]).ok();
    cluster.run_job(&renamed(&job("batch", &[NO_RETRIES, &task("t", "test -e @DIR@/go", most)]), "next"));
    until("it says whom it waits for", || cluster.allocs("next").iter().any(|alloc| is_blocked_by(alloc, &first[..8])));
    cluster.write("go", "");
    cluster.await_allocs("next", "complete", 1);
}

fn is_blocked_by(alloc: &Value, text: &str) -> bool {
    alloc["ClientStatus"] == "pending" && alloc["Hold"].as_str().is_some_and(|hold| hold.contains(text))
}

#[test]
fn a_static_port_that_another_program_holds_is_named_and_waited_for() {
    let cluster = Cluster::single("");
    let other_program = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = other_program.local_addr().unwrap().port();
    let network = format!("network {{\n port \"door\" {{ static = {port} }}\n}}");
    cluster.run_job(&job("service", &[&network, &task("t", "exec sleep 8103", "")]));
    until("the port is named", || {
        cluster.allocs("j").iter().any(|alloc| is_blocked_by(alloc, &format!("127.0.0.1:{port}")))
    });
    let why = cluster.cli(&["why", "j"]);
    assert!(why.code == 2 && why.stdout.contains(&port.to_string()), "{why:?}");
    assert_eq!(cluster.processes("8103"), []);
    drop(other_program);
    await_alloc(&cluster, "running");
}

#[test]
fn a_dynamic_port_that_another_program_holds_is_drawn_again() {
    // All but the last of a few neighbouring ports are held, so the first draws are likely to miss.
    let bind = |port: u16| TcpListener::bind(("127.0.0.1", port)).ok();
    let neighbours = |low: u16| Some((low, (low..low + 4).map(bind).collect::<Option<Vec<_>>>()?));
    let (low, mut held_ports) = (10_000 + std::process::id() as u16 % 5000..20_000).find_map(neighbours).unwrap();
    held_ports.pop();
    let cluster = Cluster::single(&format!("min_dynamic_port = {low}\nmax_dynamic_port = {}", low + 3));
    let script = "echo $NOMAD_PORT_web >> @DIR@/ports; exec sleep 8104";
    cluster.run_job(&job("service", &["network {\n port \"web\" {}\n}", &task("t", script, "")]));
    until("it runs", || !cluster.processes("8104").is_empty());
    assert_eq!(cluster.read("ports"), format!("{}\n", low + 3));
}

#[test]
fn directories_go_when_there_are_too_many_or_the_servers_forget_them() {
    let cluster = Cluster::single("gc_max_allocs = 2\ngc_interval = \"50ms\"");
    let run = |name: &str| {
        cluster.live().put("/v1/jobs", &shell_job(name, "batch", 1, "mkdir -p local/a/b; chmod 500 local/a"));
        let alloc = cluster.await_allocs(name, "complete", 1).remove(0);
        cluster.path("solo/data/alloc").join(alloc["ID"].as_str().unwrap())
    };
    let [oldest, older, newest] = ["a", "b", "c"].map(run);
    until("the oldest is collected", || !oldest.exists());
    assert!(older.join("t/local/a/b").is_dir() && newest.exists());
    cluster.cli(&["system", "gc"]).ok();
    until("the others are collected", || !older.exists() && !newest.exists());
}

#[test]
#[ignore = "needs root, to change user"]
fn a_task_with_a_user_runs_as_that_user_in_directories_that_it_can_write() {
    let cluster = Cluster::single("");
    let script = "touch local/a secrets/b $NOMAD_ALLOC_DIR/data/c && echo $(id -un) $USER > /dev/stdout";
    cluster.run_job(&job("batch", &[NO_RETRIES, &task("t", script, "user = \"nobody\"")]));
    assert_eq!(cluster.cli(&["alloc", "logs", &await_alloc(&cluster, "complete")]).ok(), "nobody nobody\n");
}

#[test]
fn a_restart_of_a_task_that_is_already_restarting_is_accepted() {
    let cluster = Cluster::single("");
    let script = format!("trap 'touch @DIR@/stopping; {AWAIT_GO}; exit' INT; echo start >> @DIR@/starts; {IDLE}");
    cluster.run_job(&job("service", &[NO_RETRIES, &task("t", &script, "kill_timeout = \"30s\"")]));
    let alloc = await_alloc(&cluster, "running");
    until("the trap is set", || cluster.read("starts") == "start\n");
    cluster.cli(&["alloc", "restart", &alloc]).ok();
    until("the task is stopping", || cluster.path("stopping").exists());

    cluster.cli(&["alloc", "restart", &alloc]).ok();
    cluster.write("go", "");
    until("the task starts again", || cluster.read("starts") == "start\nstart\n");
    until("one restart meets both requests", || task_state(&cluster, &alloc, "t")["Restarts"] == 1);
}
