//! Checks each entry of `docs/compatibility.md`: what it says works does, and the rest is refused by name.

use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tungstenite::Message;

use crate::support::acl::{User, cluster_with_acl};
use crate::support::jobspec::{WEB_JOB, shell_job};
use crate::support::{Cluster, DROVER, Output, RAW_EXEC_ONLY, server_block, until, until_some};

const SCRIPT: &str = include_str!("reference.sh");

/// The cells of each row of the table under a heading.
fn table(heading: &str) -> Vec<Vec<&'static str>> {
    let (_, section) = include_str!("../../../docs/compatibility.md").split_once(heading).unwrap();
    let rows = section.lines().skip_while(|line| !line.starts_with('|')).take_while(|line| line.starts_with('|'));
    rows.skip(2).map(|row| row.split('|').skip(1).map(str::trim).collect()).collect()
}

/// What a cell has between backticks, with `a {b, c}` spelt out as `a b` and `a c`.
fn entries(cell: &str) -> Vec<String> {
    let spell_out = |entry: &str| match entry.strip_suffix('}').and_then(|entry| entry.split_once('{')) {
        Some((start, ends)) => ends.split(", ").map(|end| format!("{start}{end}")).collect(),
        None => vec![entry.to_owned()],
    };
    cell.split('`').skip(1).step_by(2).flat_map(spell_out).collect()
}

/// Runs the script beside this file, in which `nomad` is `program`.
fn run_script(program: &Path) -> Cluster {
    let mut cluster = cluster_with_acl(&format!("client {{\n{RAW_EXEC_ONLY}}}\n"));
    let peers = ["second", "third"].map(|name| cluster.add(name, &server_block(3, "")).ip.clone());
    until("all listen", || cluster.agents.iter().all(|agent| agent.try_get("/v1/status/leader").is_some()));
    std::os::unix::fs::symlink(program, cluster.path("nomad")).unwrap();
    cluster.write("web.hcl", WEB_JOB);
    let home = cluster.path("");
    let nowhere = format!("unix://{}", cluster.path("absent").display());
    let mut shell = Command::new("/bin/sh");
    shell.env_clear().env("PATH", format!("{}:/usr/bin:/bin", home.display())).env("HOME", &home).current_dir(&home);
    shell.env("NOMAD_ADDR", cluster.live().url()).env("PEERS", peers.join(" "));
    // Nomad's `operator debug` would ask any Consul and Vault that run on this machine.
    shell.env("CONSUL_HTTP_ADDR", &nowhere).env("VAULT_ADDR", &nowhere).env("CHECKPOINT_DISABLE", "1");
    let result = Output::of(shell.args(["-c", &format!("exec 2>&1 </dev/null\n{SCRIPT}")]));
    assert_eq!(result.code, 0, "{}", result.stdout);
    cluster
}

#[test]
fn every_command_that_is_said_to_work_does() {
    let commands: Vec<_> = table("## What works").iter().flat_map(|row| entries(row[1])).collect();
    let untried = commands.iter().filter(|command| !SCRIPT.contains(&format!("nomad {command}")));
    assert_eq!(Vec::from_iter(untried), ["config validate", "operator snapshot inspect"]);

    let cluster = run_script(DROVER.as_ref());
    let inspected = cluster.cli(&["operator", "snapshot", "inspect", "-json", "backup.snap"]).ok();
    assert_eq!(serde_json::from_str::<Value>(&inspected).unwrap()["Stats"][2], json!({"Name": "Node", "Count": 1}));
    cluster.cli(&["config", "validate", "solo/agent.hcl"]).ok();
    cluster.write("misspelt.hcl", "datacentre = \"north\"");
    let result = cluster.cli(&["config", "validate", "solo/agent.hcl", "misspelt.hcl"]);
    assert!(result.code == 1 && result.stderr.contains("datacentre"), "{result:#?}");
}

#[test]
#[ignore = "needs nomad"]
fn nomads_own_command_line_does_the_same() {
    let path = std::env::var_os("PATH").unwrap();
    run_script(&std::env::split_paths(&path).map(|dir| dir.join("nomad")).find(|file| file.exists()).unwrap());
}

#[test]
fn all_else_is_refused_by_name_with_what_to_do_instead() {
    let cluster = Cluster::single(RAW_EXEC_ONLY);
    for row in table("## What is refused") {
        let advises = |text: &str| text.contains("drover does not support ") && text.trim_end().ends_with(row[2]);
        for command in entries(row[0]) {
            let result = cluster.cli_line(&command);
            let name = command.split_once(" -").map_or(&*command, |(_, flag)| flag);
            assert!(
                result.code != 0 && advises(&result.stderr) && result.stderr.contains(name),
                "{command}: {result:#?}"
            );
        }
        for endpoint in entries(row[1]) {
            let (method, path) = endpoint.split_once(' ').unwrap_or(("GET", &endpoint));
            let (status, answer) = cluster.live().request(method, &format!("/v1/{path}"), &[], b"");
            assert!(status == 501 && advises(&answer), "{endpoint}: {status} {answer}");
        }
    }
}

#[test]
fn the_starter_volume_and_pool_can_be_made_in_either_form() {
    let cluster = Cluster::single(RAW_EXEC_ONLY);
    for form in ["hcl", "json"] {
        cluster.cli(&["volume", "init", "-out", form]).ok();
        cluster.cli(&["volume", "create", &format!("volume.{form}")]).ok();
        cluster.cli(&["volume", "delete", "example"]).ok();
        cluster.cli(&["node", "pool", "init", "-out", form]).ok();
        cluster.cli(&["node", "pool", "apply", &format!("pool.nomad.{form}")]).ok();
    }
}

#[test]
fn a_node_collects_garbage_after_finished_work_when_asked_and_spares_the_rest() {
    let cluster = Cluster::single(RAW_EXEC_ONLY);
    let agent = cluster.live();
    let jobs = [("one", "true", "complete"), ("two", "true", "complete"), ("busy", "exec sleep 600", "running")];
    let allocs = jobs.map(|(name, script, status)| {
        agent.put("/v1/jobs", &shell_job(name, "batch", 1, script));
        cluster.await_allocs(name, status, 1)[0]["ID"].as_str().unwrap().to_owned()
    });
    let kept = || allocs.each_ref().map(|id| agent.dir.join("data/alloc").join(id).exists());
    let collect = |path: &str| agent.request("GET", &format!("/v1/client/{path}"), &[], b"");

    assert_eq!(agent.request("GET", "/v1/client/gc", &[("Sec-Fetch-Site", "cross-site")], b"").0, 403);
    let (status, refusal) = collect(&format!("allocation/{}/gc", allocs[2]));
    assert!(status == 400 && refusal.ends_with("has not finished"), "{refusal}");
    until("its runner has ended", || collect(&format!("allocation/{}/gc", allocs[0])).0 == 200);
    assert_eq!(kept(), [false, true, true]);
    until("the other has gone", || collect("gc").0 == 200 && kept() == [false, false, true]);
    assert_eq!(cluster.allocs("one")[0]["ClientStatus"], "complete");
}

#[test]
fn a_websocket_may_bring_its_token_in_its_first_frame() {
    let cluster = cluster_with_acl(&format!("client {{\n{RAW_EXEC_ONLY}}}\n"));
    let root = User::bootstrap(cluster.live());
    let reader = root.with_policy("reader", r#"namespace "default" { policy = "read" }"#);
    assert_eq!(root.call("PUT", "/v1/jobs", shell_job("web", "service", 1, "exec sleep 600")).0, 200);
    let list = "/v1/job/web/allocations?filter=ClientStatus==running";
    let alloc = until_some("it runs", || root.column(list, "ID").pop());
    let answer = |first: Value| {
        let ip = root.agent.ip.as_str();
        let query = "task=t&command=%5B%22/bin/false%22%5D&ws_handshake=true";
        let url = format!("ws://{ip}:4646/v1/client/allocation/{alloc}/exec?{query}");
        let (mut socket, _) = tungstenite::client(url, TcpStream::connect((ip, 4646)).unwrap()).unwrap();
        socket.send(Message::text(first.to_string())).unwrap();
        socket.read().unwrap().into_text().unwrap().to_string()
    };
    let exited: Value = serde_json::from_str(&answer(json!({"version": 1, "auth_token": root.token}))).unwrap();
    assert_eq!(exited["result"]["exit_code"], 1);
    for token in ["", &reader.token] {
        assert!(answer(json!({"version": 1, "auth_token": token})).starts_with("Permission denied"));
    }
    assert!(answer(json!({"stdin": {"close": true}})).contains("the first frame"));
}

#[test]
fn a_silent_server_makes_the_cluster_unhealthy() {
    let mut cluster = Cluster::of_servers(3, "");
    cluster.live().await_json("/v1/operator/autopilot/health", |health| health["FailureTolerance"] == 1);
    let leader = cluster.leader();
    cluster.agents.iter_mut().find(|agent| agent.name != leader).unwrap().kill();
    assert_eq!(cluster.live().request("GET", "/v1/operator/autopilot/health", &[], b"").0, 429);
    let template = "{{.Healthy}} {{.FailureTolerance}}";
    assert_eq!(cluster.cli(&["operator", "autopilot", "health", "-t", template]).ok(), "false 0\n");
}
