//! What a caller or a job cannot do to the audit log, or to what an operator reads.

use serde_json::{Value, json};

use crate::support::acl::{User, cluster_with_acl};
use crate::support::jobspec::shell_job;
use crate::support::{Cluster, until_some};

#[test]
fn no_caller_pushes_anothers_change_out_of_the_audit_log() {
    let sink = "audit {\n sink \"small\" {\n rotate_bytes = 16000\n rotate_max_files = 1\n }\n}\n";
    let cluster = cluster_with_acl(sink);
    let root = User::bootstrap(cluster.live());
    let busy = root.with_policy("busy", r#"namespace "default" { policy = "write" }"#);
    root.ok("PUT", "/v1/namespace/on-record", json!({}));
    for _ in 0..100 {
        assert_eq!(User::new(root.agent, String::new()).status("/v1/jobs"), 403);
        busy.ok("DELETE", "/v1/job/absent", Value::Null);
    }
    let dir = std::fs::read_dir(cluster.path("solo/data/audit")).unwrap();
    let files: Vec<_> = dir.map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    assert!(files.iter().any(|text| text.contains("namespace on-record")));
    assert!(cluster.read("solo/data/audit/audit.refused.log").contains("\"status_code\":403"));
}

#[test]
fn a_jobs_text_neither_starts_a_line_nor_acts_on_a_terminal() {
    let cluster = Cluster::single("");
    let mut job = shell_job("odd", "service", 1, "exec sleep 600");
    job["Job"]["Meta"] = json!({"note": "\u{9b}2J\u{202e}"});
    let group = &mut job["Job"]["TaskGroups"][0];
    group["Networks"] = json!([{"DynamicPorts": [{"Label": "http"}]}]);
    let check = json!({"Name": "x\nFORGED", "Type": "tcp", "Interval": 1_000_000_000, "Timeout": 1_000_000_000});
    group["Services"] = json!([{"Name": "odd", "Provider": "nomad", "PortLabel": "http", "Checks": [check]}]);
    cluster.live().put("/v1/jobs", &job);
    let why = until_some("it names the check", || {
        Some(cluster.cli(&["why", "odd"]).stdout).filter(|text| text.contains("FORGED"))
    });
    assert!(why.contains("x\\nFORGED") && !why.contains("\nFORGED"), "{why}");

    let json = cluster.cli(&["job", "inspect", "odd"]).ok();
    assert!(json.contains(r#""\u009b2J\u202e""#), "{json}");
}
