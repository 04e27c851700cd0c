//! Real agents on machines of their own, which are network namespaces, and on a disk that really fills.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::support::jobspec::shell_job;
use crate::support::lan::Lan;
use crate::support::{Agent, Cluster, NO_ACL, Output, client_block, fresh_ip, server_block, until, until_some};

/// The command line on an agent's machine, set up as the guide to clusters says.
fn on(agent: &Agent, token: &str, args: &[&str]) -> Output {
    let mut command = agent.local_command();
    command.env("DROVER_ADDR", format!("https://{}:4646", agent.ip)).env("DROVER_CACERT", "data/ca.pem");
    Output::of(command.env("DROVER_TOKEN", token).args(args))
}

fn json(result: Output) -> Option<Value> {
    serde_json::from_str(&result.stdout).ok().filter(|_| result.code == 0)
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn a_cluster_secured_by_default_rides_out_partitions() {
    let lan = Lan::new(5);
    let mut cluster = Cluster::new();
    let servers: Vec<_> = (0..3).map(Lan::address).collect();
    let mut start = |number: usize, name: &str, settings: String| {
        let agent = cluster.prepare(name, Lan::address(number), &settings);
        agent.netns = Some(lan.namespace(number).into());
        agent.start();
    };
    let server =
        format!("server_join {{ retry_join = {servers:?} }}\nmin_heartbeat_ttl = \"3s\"\nheartbeat_grace = \"3s\"");
    for number in 0..3 {
        start(number, &format!("server{number}"), server_block(3, &server));
    }
    let first = &cluster.agents[0];
    let token = until_some("the first token", || json(on(first, "", &["acl", "bootstrap", "-json"])));
    let token = token["SecretID"].as_str().unwrap();
    assert_eq!(on(first, "", &["job", "status"]).code, 1);

    let intro = on(first, token, &["node", "intro", "create"]).ok();
    for (number, name) in [(3, "oak"), (4, "elm")] {
        let client = client_block(&format!("servers = {servers:?}\nintro_token = {:?}", intro.trim()));
        let agent = cluster.prepare(name, Lan::address(number), &client);
        agent.netns = Some(lan.namespace(number).into());
        agent.start();
        until("the client serves HTTPS", || on(agent, token, &["node", "status", name]).stdout.contains("ready"));
    }
    let submit = |machine: usize, name: &str, count| {
        cluster.write("job.json", &shell_job(name, "service", count, "exec sleep 9401").to_string());
        on(&cluster.agents[machine], token, &["job", "run", "-detach", "../job.json"]).code == 0
    };
    assert!(submit(3, "web", 1));
    let process = until_some("its process", || cluster.processes("9401").pop());

    let peers = on(&cluster.agents[0], token, &["operator", "raft", "list-peers"]).ok();
    let leader = peers.lines().find(|line| line.contains("leader")).unwrap();
    let leader = (0..3).find(|number| leader.contains(&format!("server{number}"))).unwrap();
    let majority = (leader + 1) % 3;
    lan.connect(leader, false);
    until("the majority takes writes", || submit(majority, "majority", 0));
    assert!(!submit(leader, "minority", 0), "a server that is cut off acknowledged a write");
    assert_eq!(on(&cluster.agents[leader], token, &["job", "status"]).code, 1, "it served a stale read");
    lan.connect(leader, true);
    let jobs = until_some("it is back", || {
        Some(on(&cluster.agents[leader], token, &["job", "status"])).filter(|result| result.code == 0)
    });
    assert!(jobs.stdout.contains("majority") && !jobs.stdout.contains("minority"), "{jobs:?}");
    assert_eq!(cluster.processes("9401"), [process]);

    let allocs = json(on(&cluster.agents[majority], token, &["job", "allocs", "-json", "web"])).unwrap();
    assert_eq!(allocs.as_array().unwrap().len(), 1, "the election cost a node");
    let home = cluster.agents.iter().position(|agent| allocs[0]["NodeName"] == *agent.name).unwrap();
    lan.connect(home, false);
    until("a replacement beside the allocation that is cut off", || cluster.processes("9401").len() == 2);
    lan.connect(home, true);
    until("the stale allocation stops", || matches!(cluster.processes("9401")[..], [left] if left != process));
}

struct SmallDisk(PathBuf);

impl SmallDisk {
    fn mount(path: PathBuf) -> Self {
        fs::create_dir(&path).unwrap();
        Output::of(Command::new("mount").args(["-t", "tmpfs", "-o", "size=16m", "drover-test"]).arg(&path)).ok();
        Self(path)
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

#[test]
#[ignore = "needs root, to mount a small file system"]
fn a_full_disk_refuses_writes_clearly_loses_none_and_recovers() {
    let mut cluster = Cluster::new();
    let server = cluster.prepare("server0", fresh_ip(), &[NO_ACL, &server_block(1, "")].concat());
    let disk = SmallDisk::mount(server.dir.join("data"));
    server.start();
    until("a leader", || server.try_get("/v1/jobs").is_some());
    assert!(fs::write(disk.0.join("filler"), vec![0; 16 << 20]).is_err());

    let submit = |server: &Agent, name: &str| {
        server.request("PUT", "/v1/jobs", &[], shell_job(name, "batch", 0, "true").to_string().as_bytes())
    };
    let mut answers = (0..100).map(|number| (number, submit(server, &format!("job-{number}"))));
    let (accepted, (status, message)) = answers.find(|(_, (status, _))| *status != 200).unwrap();
    assert!(status == 507 && message.contains("disk is full"), "{status} {message}");
    let stored = |server: &Agent| server.try_get("/v1/jobs")?.as_array().map(Vec::len);
    assert_eq!(stored(server), Some(accepted));

    fs::remove_file(disk.0.join("filler")).unwrap();
    until("a write", || submit(server, "afterwards").0 == 200);
    server.kill();
    server.start();
    until("every acknowledged job", || stored(server) == Some(accepted + 1));
}
