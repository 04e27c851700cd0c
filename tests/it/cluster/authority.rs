//! Rotating the key of the cluster's certificate authority.

use serde_json::json;

use crate::support::jobspec::shell_job;
use crate::support::{Cluster, NO_ACL, Output, server_block, until};

#[test]
fn nodes_follow_a_new_key_with_their_tasks_running() {
    let mut cluster = Cluster::of_servers(3, "");
    for name in ["present", "absent"] {
        cluster.add_client(name, "");
    }
    cluster.live().put("/v1/jobs", &shell_job("web", "system", 1, "echo ready; exec sleep 8417"));
    let allocs = cluster.await_allocs("web", "running", 2);
    until("both tasks run", || cluster.processes("8417").len() == 2);
    let tasks = cluster.processes("8417");
    let token = cluster.live().put("/v1/acl/identity/client-introduction-token", &json!({}))["JWT"].take();
    cluster.cli(&["operator", "snapshot", "save", "backup"]).ok();
    let authority = |cluster: &Cluster| cluster.live().request("GET", "/v1/agent/ca", &[], b"").1;
    let first = authority(&cluster);

    cluster.agent("absent").kill();
    for _ in 0..2 {
        cluster.cli(&["operator", "authority", "rotate"]).ok();
    }
    cluster.agent("absent").start();
    let late = cluster.prepare_client("late", "");
    late.set_intro_token(token.as_str().unwrap());
    late.start();
    // A node answers for logs over a new connection, which needs a certificate from the new key.
    let await_logs = |cluster: &Cluster| {
        for alloc in &allocs {
            let logs = ["alloc", "logs", alloc["ID"].as_str().unwrap()];
            until("its node answers", || cluster.cli(&logs).stdout == "ready\n");
        }
    };
    await_logs(&cluster);
    cluster.node_id("late");
    let rotated = authority(&cluster);
    assert_ne!(rotated, first);

    cluster.agent("late").kill();
    cluster.cli(&["operator", "snapshot", "restore", "-yes", "backup"]).ok();
    let leader = cluster.leader();
    cluster.agent(&leader).kill();
    cluster.agent("present").restart();
    await_logs(&cluster);
    assert_eq!(authority(&cluster), rotated, "a backup does not bring the old key back");
    assert!(tasks.iter().all(|task| cluster.processes("8417").contains(task)));
}

#[test]
fn https_is_trusted_by_the_authority_of_before_and_after() {
    let mut cluster = Cluster::new();
    cluster.add("solo", &[NO_ACL, "tls { http = true }\n", &server_block(1, "")].concat());
    let address = format!("https://{}:4646", cluster.live().ip);
    let cli = |authority: &str, args: &[&str]| {
        Output::of(cluster.command(args).env("DROVER_ADDR", &address).env("DROVER_CACERT", authority))
    };
    const WRITTEN: &str = "solo/data/ca.pem";
    until("it serves", || cli(WRITTEN, &["job", "status"]).code == 0);
    cluster.write("old.pem", &cluster.read(WRITTEN));
    cli("old.pem", &["operator", "authority", "rotate"]).ok();
    until("it writes the new one", || cluster.read(WRITTEN) != cluster.read("old.pem"));
    for authority in ["old.pem", WRITTEN] {
        cli(authority, &["job", "status"]).ok();
    }
}
