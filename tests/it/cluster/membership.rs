//! Several real agents on loopback: joining, relaying, failing, and being backed up.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::jobspec::shell_job;
use crate::support::{
    Agent, CLUSTER_KEY, Cluster, NO_ACL, Output, client_block, fresh_ip, server_block, until, until_some,
};

const SHORT_HEARTBEATS: &str = "min_heartbeat_ttl = \"2s\"\nheartbeat_grace = \"2s\"";

fn field(list: &Value, name: &str) -> BTreeSet<String> {
    list.as_array().unwrap().iter().map(|item| item[name].as_str().unwrap().to_owned()).collect()
}

/// The ids of the servers that vote, once `count` do.
#[track_caller]
fn await_voters(cluster: &Cluster, count: usize) -> BTreeSet<String> {
    until_some(&format!("{count} voters"), || {
        let configuration = cluster.live().try_get("/v1/operator/raft/configuration")?;
        let voters = configuration["Servers"].as_array()?.iter().filter(|server| server["Voter"] == true);
        Some(field(&voters.cloned().collect(), "ID")).filter(|ids| ids.len() == count)
    })
}

fn run(cluster: &Cluster, name: &str, script: &str) -> String {
    cluster.live().put("/v1/jobs", &shell_job(name, "service", 1, script));
    cluster.await_allocs(name, "running", 1)[0]["ID"].as_str().unwrap().to_owned()
}

#[test]
fn any_agent_takes_any_request_logs_and_exec_included() {
    let mut cluster = Cluster::of_servers(3, "");
    cluster.add_client("oak", "");
    let alloc = run(&cluster, "web", "echo hello; exec sleep 9301");
    for agent in &cluster.agents {
        let ask = |args: &[&str]| Output::of(cluster.command(args).env("DROVER_ADDR", agent.url())).ok();
        agent.put("/v1/jobs", &shell_job(&agent.name, "batch", 0, "true"));
        assert!(
            cluster.agents.iter().all(|reader| reader.get(&format!("/v1/job/{}", agent.name))["ID"] == *agent.name)
        );
        until("the task's output", || ask(&["alloc", "logs", &alloc]) == "hello\n");
        assert_eq!(ask(&["alloc", "exec", &alloc, "/bin/echo", "inside"]), "inside\n");
    }
}

#[test]
fn no_acknowledged_job_is_lost_as_leaders_are_killed_and_no_task_restarts() {
    let mut cluster = Cluster::of_servers(3, "");
    cluster.add_client("oak", "");
    let alloc = run(&cluster, "web", "exec sleep 9302");
    let process = until_some("its process", || cluster.processes("9302").pop());
    let mut acknowledged = BTreeSet::from(["web".to_owned()]);
    for round in 0..3 {
        let leader = cluster.leader();
        for number in 0..10 {
            if number == 5 {
                cluster.agent(&leader).kill();
            }
            let name = format!("job-{round}-{number}");
            let job = shell_job(&name, "batch", 0, "true").to_string();
            until("a write", || cluster.live().request("PUT", "/v1/jobs", &[], job.as_bytes()).0 == 200);
            acknowledged.insert(name);
        }
        cluster.agent(&leader).start();
    }
    for server in &mut cluster.agents[..3] {
        server.kill();
    }
    assert_eq!(cluster.processes("9302"), [process]);
    for server in &mut cluster.agents[..3] {
        server.start();
    }
    cluster.leader();
    cluster.live().await_json("/v1/jobs", |jobs| field(jobs, "ID") == acknowledged);
    until("the node is back in touch", || cluster.cli(&["alloc", "fs", &alloc]).code == 0);
    assert_eq!((cluster.processes("9302"), cluster.allocs("web").len()), (vec![process], 1));
}

#[test]
fn a_leader_that_hangs_is_replaced_and_then_serves_nothing_stale() {
    let mut cluster = Cluster::of_servers(3, "");
    let leader = cluster.leader();
    cluster.agent(&leader).signal(Signal::STOP);
    let other = cluster.agents.iter().find(|agent| agent.name != leader).unwrap();
    let job = shell_job("meanwhile", "batch", 0, "true").to_string();
    until("a write", || other.request("PUT", "/v1/jobs", &[], job.as_bytes()).0 == 200);
    cluster.agent(&leader).signal(Signal::CONT);
    assert_eq!(cluster.agent(&leader).get("/v1/job/meanwhile")["ID"], "meanwhile");
}

#[test]
fn leadership_is_handed_over_on_request_and_on_stopping() {
    let mut cluster = Cluster::of_servers(3, "");
    let first = cluster.leader();
    let successor = cluster.agents.iter().find(|agent| agent.name != first).unwrap();
    let address = format!("{}:4647", successor.ip);
    let successor = successor.name.clone();
    cluster.cli(&["operator", "raft", "transfer-leadership", "-peer-address", &address]).ok();
    assert_eq!(cluster.leader(), successor);

    cluster.agent(&successor).signal(Signal::TERM);
    assert_eq!(cluster.agent(&successor).exit_code(), 0);
    assert!(cluster.agent(&successor).log().contains("handed the lead to"), "{}", cluster.agent(&successor).log());
    assert_ne!(cluster.leader(), successor);
}

#[test]
fn a_server_that_is_stopped_syncs_its_whole_log_and_warns_of_nothing() {
    let mut cluster = Cluster::of_servers(1, "");
    cluster.live().put("/v1/jobs", &shell_job("last", "batch", 0, "true"));
    let server = cluster.agent("server0");
    server.signal(Signal::TERM);
    assert!(server.exit_code() == 0 && !server.log().contains("WARN"), "{}", server.log());

    let path = server.dir.join("data/server/log");
    let whole = fs::read(&path).unwrap();
    fs::write(&path, &whole[..whole.len() - 1]).unwrap();
    server.start();
    assert!(server.exit_code() == 1 && server.log().contains("is damaged"), "{}", server.log());
}

#[test]
fn servers_are_joined_removed_and_replaced() {
    let mut cluster = Cluster::of_servers(3, "");
    let member = cluster.live().ip.clone();
    let new = cluster.add("server3", &[NO_ACL, &server_block(3, "")].concat()).url();
    until("it is told to join", || cluster.cli(&["server", "join", "-address", &new, &member]).code == 0);
    await_voters(&cluster, 4);

    cluster.agent("server1").kill();
    until("it is seen to have failed", || cluster.cli(&["server", "members"]).stdout.contains("failed"));
    until("it is removed", || cluster.cli(&["server", "force-leave", "server1"]).code == 0);

    let before = await_voters(&cluster, 3);
    let wiped = cluster.agent("server2");
    wiped.kill();
    fs::remove_dir_all(wiped.dir.join("data")).unwrap();
    wiped.start();
    until("it votes under a new id", || await_voters(&cluster, 3).difference(&before).count() == 1);
}

#[test]
fn a_cluster_shrinks_to_one_and_the_servers_that_were_removed_stop() {
    let mut cluster = Cluster::of_servers(3, "");
    for name in ["server2", "server1"] {
        cluster.cli(&["server", "force-leave", name]).ok();
        assert!(cluster.agent(name).exit_code() == 1 && cluster.agent(name).log().contains("was removed"));
    }
    cluster.live().put("/v1/jobs", &shell_job("alone", "batch", 0, "true"));
    assert_eq!(cluster.cli(&["server", "force-leave", "server0"]).code, 1);
}

#[test]
fn health_and_staleness_are_true_without_a_quorum() {
    let mut cluster = Cluster::of_servers(3, "");
    cluster.add_client("oak", "");
    let leader = cluster.leader();
    let health = |agent: &Agent| agent.request("GET", "/v1/agent/health", &[], b"").0;
    until("all are well", || cluster.agents.iter().all(|agent| health(agent) == 200));
    let survivor = cluster.agents.iter().position(|agent| agent.name != leader).unwrap();
    for server in (0..3).filter(|&server| server != survivor) {
        cluster.agents[server].kill();
    }
    until("they say that they are not", || [survivor, 3].iter().all(|&agent| health(&cluster.agents[agent]) == 500));
    let stale =
        ureq::get(cluster.agents[survivor].url() + "/v1/jobs?stale").config().proxy(None).build().call().unwrap();
    assert_eq!(stale.headers()["x-nomad-knownleader"], "false");
    assert!(stale.headers()["x-nomad-lastcontact"].to_str().unwrap().parse::<u32>().unwrap() >= 2000);
}

#[test]
fn a_collected_node_is_still_listed_and_purged_by_name() {
    let mut cluster = Cluster::of_servers(1, "min_heartbeat_ttl = \"1s\"\nheartbeat_grace = \"100ms\"");
    cluster.add_client("oak", "");
    cluster.agent("oak").kill();
    until("it is collected", || {
        cluster.cli(&["system", "gc"]).code == 0 && cluster.live().get("/v1/nodes") == json!([])
    });
    assert!(cluster.cli(&["node", "status", "-collected"]).ok().contains("oak"));
    cluster.cli(&["node", "purge", "oak"]).ok();
    assert_eq!(cluster.live().get("/v1/nodes/collected"), json!([]));
}

#[test]
fn work_leaves_a_dead_node_and_the_stale_allocation_stops_when_it_returns() {
    let mut cluster = Cluster::of_servers(1, SHORT_HEARTBEATS);
    cluster.add_client("oak", "");
    run(&cluster, "web", "exec sleep 9303");
    let stale = until_some("its process", || cluster.processes("9303").pop());
    cluster.add_client("elm", "");
    cluster.agent("oak").kill();
    cluster.await_allocs("web", "lost", 1);
    assert_eq!(cluster.await_allocs("web", "running", 1)[0]["NodeName"], "elm");
    cluster.agent("oak").start();
    until("only the replacement runs", || matches!(cluster.processes("9303")[..], [left] if left != stale));
}

#[test]
fn a_client_joins_only_with_a_live_token_for_its_pool() {
    let mut cluster = Cluster::of_servers(1, "");
    let intro = |cluster: &Cluster, pool: &str| {
        let made = cluster.cli(&["node", "intro", "create", "-json", "-node-pool", pool, "-ttl", "2160h"]).ok();
        serde_json::from_str::<Value>(&made).unwrap()
    };
    let edge = intro(&cluster, "edge");
    let revoked = intro(&cluster, "edge");
    cluster.cli(&["node", "intro", "revoke", revoked["ID"].as_str().unwrap()]).ok();
    let foreign = intro(&Cluster::of_servers(1, ""), "edge");
    let cases = [
        ("none", "edge", &json!({"JWT": ""}), "has not joined a cluster"),
        ("revoked", "edge", &revoked, "unknown, expired or revoked"),
        ("foreign", "edge", &foreign, "belongs to another cluster"),
        ("misplaced", "core", &edge, "only with the node pool \"edge\""),
        ("welcome", "edge", &edge, "in touch with the leader"),
    ];
    for (name, pool, token, message) in cases {
        let agent = cluster.prepare_client(name, &format!("node_pool = {pool:?}"));
        agent.env.push(("NOMAD_CLIENT_INTRO_TOKEN".into(), token["JWT"].as_str().unwrap().into()));
        agent.start();
        until(message, || agent.log().contains(message));
    }
    cluster.node_id("welcome");
    assert_eq!(field(&cluster.live().get("/v1/nodes"), "Name"), ["welcome".to_owned()].into());
}

#[test]
fn a_second_agent_with_a_copy_of_a_nodes_key_is_refused_by_name() {
    let mut cluster = Cluster::of_servers(1, SHORT_HEARTBEATS);
    cluster.add_client("oak", "");
    let original = cluster.agent("oak").dir.join("data/client/identity.json");
    until("its membership is saved", || fs::read_to_string(&original).unwrap().contains("issued"));
    let clone = cluster.prepare_client("clone", "");
    fs::create_dir_all(clone.dir.join("data/client")).unwrap();
    fs::copy(original, clone.dir.join("data/client/identity.json")).unwrap();
    clone.start();
    assert!(clone.exit_code() == 1 && clone.log().contains("is connected already, as \"oak\""), "{}", clone.log());
    assert_eq!(field(&cluster.live().get("/v1/nodes"), "Name"), ["oak".to_owned()].into());
}

#[test]
fn a_second_agent_on_one_data_directory_is_refused() {
    let cluster = Cluster::of_servers(1, "");
    let second = Output::of(cluster.live().local_command().args(["agent", "-config=agent.hcl", "-bind", &fresh_ip()]));
    assert!(second.code == 1 && second.stderr.contains("another agent is using the data folder"), "{second:?}");
}

#[test]
fn a_torn_log_is_repaired_and_a_damaged_or_newer_one_stops_the_server() {
    let mut cluster = Cluster::of_servers(1, "");
    cluster.live().put("/v1/jobs", &shell_job("kept", "batch", 0, "true"));
    let server = cluster.agent("server0");
    server.kill();
    let path = server.dir.join("data/server/log");
    let whole = fs::read(&path).unwrap();
    for (at, message) in [(40, "is damaged at byte 12"), (9, "run a newer drover")] {
        let mut changed = whole.clone();
        changed[at] ^= 1;
        fs::write(&path, &changed).unwrap();
        server.start();
        assert!(server.exit_code() == 1 && server.log().contains(message), "{}", server.log());
        assert!(fs::read(&path).unwrap() == changed, "the file was touched");
    }
    fs::write(&path, [&whole[..], b"half of a fra"].concat()).unwrap();
    server.start();
    server.await_json("/v1/job/kept", |job| job["ID"] == "kept");
}

#[test]
fn a_backup_restored_onto_empty_machines_gets_the_old_clients_back() {
    let mut cluster = Cluster::of_servers(3, "");
    cluster.add_client("oak", "");
    let alloc = run(&cluster, "web", "exec sleep 9304");
    let process = until_some("its process", || cluster.processes("9304").pop());
    cluster.cli(&["operator", "snapshot", "save", "backup"]).ok();
    run(&cluster, "later", "exec sleep 9305");
    let unconfirmed = cluster.cli(&["operator", "snapshot", "restore", "backup"]);
    assert!(unconfirmed.code == 1 && unconfirmed.stdout.contains("later"), "{unconfirmed:?}");

    for server in &mut cluster.agents[..3] {
        server.kill();
        fs::remove_dir_all(server.dir.join("data")).unwrap();
    }
    for server in &mut cluster.agents[..3] {
        server.start();
    }
    cluster.leader();
    until("the client refuses the new cluster", || cluster.agent("oak").log().contains("belongs to another cluster"));
    assert_eq!(cluster.processes("9305").len(), 1);

    cluster.cli(&["operator", "snapshot", "restore", "backup"]).ok();
    until("the node is back in touch", || cluster.cli(&["alloc", "fs", &alloc]).code == 0);
    until("the later job stops", || cluster.processes("9305").is_empty());
    assert_eq!(cluster.processes("9304"), [process]);
}

#[test]
fn a_lone_servers_own_node_follows_it_into_a_restored_cluster() {
    let old = Cluster::single("");
    old.live().put("/v1/jobs", &shell_job("everywhere", "system", 1, "exec sleep 9306"));
    old.cli(&["operator", "snapshot", "save", "backup"]).ok();
    let new = Cluster::single("");
    new.cli(&["operator", "snapshot", "restore", old.path("backup").to_str().unwrap()]).ok();
    until("the restored job runs on it", || new.processes("9306").len() == 1);
}

#[test]
fn a_lone_server_makes_its_own_key_and_keeps_it_private_and_out_of_its_data() {
    let mut cluster = Cluster::new();
    let settings = [NO_ACL, "server {\n enabled = true\n bootstrap_expect = 1\n}\n", &client_block("")].concat();
    let dir = cluster.add("solo", &settings).dir.join("data/server");
    cluster.node_id("solo");
    cluster.cli(&["operator", "snapshot", "save", "backup"]).ok();
    assert_eq!(fs::metadata(dir.join("cluster.key")).unwrap().permissions().mode() & 0o777, 0o600);
    let key = fs::read_to_string(dir.join("cluster.key")).unwrap();
    for file in [dir.join("log"), cluster.path("backup"), cluster.path("solo/agent.log")] {
        assert!(!String::from_utf8_lossy(&fs::read(&file).unwrap()).contains(key.trim()), "{file:?} holds the key");
    }

    let other = Cluster::of_servers(1, "");
    assert_ne!(key.trim(), CLUSTER_KEY);
    let refused = other.cli(&["operator", "snapshot", "restore", cluster.path("backup").to_str().unwrap()]);
    assert!(refused.code == 1 && refused.stderr.contains("nothing was restored"), "{refused:?}");
    assert_eq!(other.live().get("/v1/nodes"), json!([]));
}

#[test]
fn https_is_served_with_the_users_own_certificate() {
    let mut cluster = Cluster::new();
    let ip = fresh_ip();
    let own = rcgen::generate_simple_self_signed([ip.clone()]).unwrap();
    let from_windows = |pem: String| format!("\u{feff}{}", pem.replace('\n', "\r\n"));
    cluster.write("cert.pem", &from_windows(own.cert.pem()));
    cluster.write("key.pem", &from_windows(own.signing_key.serialize_pem()));
    let tls = "tls {\n http = true\n cert_file = \"../cert.pem\"\n key_file = \"../key.pem\"\n}\n";
    cluster.prepare("server0", ip.clone(), &[NO_ACL, tls, &server_block(1, "")].concat()).start();
    let settings = format!("data_dir = \"data\"\nbind_addr = {ip:?}\n{}", server_block(1, ""));
    cluster.write("own.hcl", &(settings + &tls.replace("../", "")));
    let address = format!("-address=https://{ip}:4646");
    until("an answer", || cluster.cli(&["job", "status", &address, "-ca-cert=cert.pem"]).code == 0);
    cluster.cli(&["job", "status", &address, "-ca-path=."]).ok();
    let examined = cluster.cli(&["doctor", &address, "-ca-path=.", "-config=own.hcl"]).stdout;
    assert!(examined.contains("cert.pem is valid until"), "{examined}");
    assert_eq!(cluster.cli(&["job", "status", &address]).code, 1);
    assert!(cluster.cli(&["job", "status"]).stderr.contains("speaks HTTPS"));
}

#[test]
fn simulated_nodes_join_and_report_work_running() {
    let cluster = Cluster::of_servers(1, "");
    let token = cluster.cli(&["node", "intro", "create"]).ok();
    let mut simulate =
        cluster.command(&["simulate", "-servers", &cluster.live().ip, "-nodes=25", "-racks=5", "-connections=3"]);
    let mut simulator = simulate.env("DROVER_CLIENT_INTRO_TOKEN", token).spawn().unwrap();
    let names: BTreeSet<_> = (0..25).map(|number| format!("sim-{number}")).collect();
    until("25 nodes", || field(&cluster.live().get("/v1/nodes"), "Name") == names);
    let mut job = shell_job("rack", "system", 1, "exec sleep 9307");
    job["Job"]["Constraints"] = json!([{"LTarget": "${meta.rack}", "Operand": "=", "RTarget": "r3"}]);
    cluster.live().put("/v1/jobs", &job);
    let running_on = field(&cluster.await_allocs("rack", "running", 5).into(), "NodeName");
    assert_eq!(running_on, [3, 8, 13, 18, 23].map(|number| format!("sim-{number}")).into());
    assert_eq!(cluster.processes("9307"), []);
    simulator.kill().unwrap();
    simulator.wait().unwrap();
}
