//! Templates that read a real Consul.

use std::fs;

use serde_json::json;

use crate::support::consul::{Consul, TOKEN};
use crate::support::jobs::{alloc_dir, await_alloc, await_event, await_why};
use crate::support::jobspec::{IDLE, NO_RETRIES, job, shell_job, task, template};
use crate::support::{Cluster, fresh_ip, single_with, until};

const PLANTED: &str = "pl4nted-in-consul";

fn put(consul: &Consul, key: &str, value: &str) {
    until("Consul takes the key", || consul.call("PUT", &format!("kv/{key}"), value).is_some());
}

/// How many connections to Consul's HTTP port are open.
fn connections(consul: &Consul) -> usize {
    let ip: std::net::Ipv4Addr = consul.ip.parse().unwrap();
    let open = format!(" {:08X}:{:04X} 01 ", u32::from_ne_bytes(ip.octets()), 8500);
    fs::read_to_string("/proc/net/tcp").unwrap().matches(&open).count()
}

#[test]
#[ignore = "needs consul"]
fn keys_and_the_catalog_are_rendered_and_kept_when_consul_goes() {
    let consul = Consul::start(fresh_ip(), "node_name = \"keeper\"");
    let cluster = single_with(&consul.block());
    for (key, value) in [("app/a%20b", "1"), ("app/db/host", "h"), ("apple", "no")] {
        put(&consul, key, value);
    }
    consul
        .call("PUT", "agent/service/register", &json!({"Name": "db", "Port": 5432, "Tags": ["x"]}).to_string())
        .unwrap();
    let data = r#"{{ key "app/a b" }} {{ tree "app" | explode | toJSON }} {{ range service "x.db" }}{{ .Node }}:{{ .Port }}{{ end }}
        {{- range services }} {{ .Name }}{{ end }} {{ (node).Node.Node }} {{ len nodes }} {{ datacenters }} {{ keyExists "no" }}"#;
    cluster.run_job(&job(
        "service",
        &[&task("t", &format!("cut -c1 local/f >> @DIR@/starts; {IDLE}"), &template(data, "local/f", ""))],
    ));
    let alloc = await_alloc(&cluster, "running");
    let file = || fs::read_to_string(alloc_dir(&cluster, &alloc).join("t/local/f")).unwrap();
    until("all is rendered", || {
        file() == r#"1 {"a b":"1","db":{"host":"h"}} keeper:5432 consul db keeper 1 [dc1] false"#
    });
    put(&consul, "app/a%20b", "2");
    until("a restart", || cluster.read("starts").ends_with("2\n"));

    let starts = cluster.read("starts");
    let text = file();
    drop(consul);
    await_event(&cluster, &alloc, "t", "cannot be fetched: Consul at");
    assert_eq!((cluster.read("starts"), file()), (starts, text));
}

#[test]
#[ignore = "needs consul"]
fn waiting_jobs_share_one_watch_block_no_other_job_and_start_oldest_first() {
    let consul = Consul::start(fresh_ip(), "");
    let cluster = single_with(&consul.block());
    let submit = |name: &str, templates| {
        let mut job = shell_job(name, "batch", 1, &format!("echo {name} >> {}", cluster.path("order").display()));
        let task = &mut job["Job"]["TaskGroups"][0]["Tasks"][0];
        task["Resources"]["MemoryMB"] = 10000.into();
        task["Templates"] = templates;
        cluster.live().put("/v1/jobs", &job);
    };
    let waiting_jobs = ["w9", "w1", "w7", "w3", "w5", "w2", "w8", "w4"];
    for name in waiting_jobs {
        submit(name, json!([{"EmbeddedTmpl": "{{ key `late` }}", "DestPath": "local/f"}]));
    }
    submit("healthy", json!([]));
    cluster.await_allocs("healthy", "complete", 1);
    until("one watch", || connections(&consul) == 1);
    put(&consul, "late", "now");
    until("all have run", || cluster.read("order").lines().count() == 1 + waiting_jobs.len());
    assert_eq!(cluster.read("order").lines().skip(1).collect::<Vec<_>>(), waiting_jobs);
    until("no watch", || connections(&consul) == 0);
}

#[test]
#[ignore = "needs consul"]
fn a_plan_names_all_that_is_missing_and_nothing_shows_a_value() {
    let consul = Consul::start(fresh_ip(), "");
    let cluster = single_with(&consul.block());
    put(&consul, "secret", PLANTED);
    let data = r#"{{ key "secret" }}{{ key "one" }}{{ key (env "NOMAD_JOB_NAME") }}{{ key "secret" | parseInt }}"#;
    let text = job("batch", &[NO_RETRIES, &task("t", "true", &template(data, "secrets/f", ""))]);
    cluster.write("j.hcl", &text);
    let missing = r#"Consul key "j" does not exist; Consul key "one" does not exist"#;
    let plan = cluster.cli(&["job", "plan", "j.hcl"]).text();
    assert!(plan.contains(missing), "{plan}");
    cluster.run_job(&text);
    await_why(&cluster, missing);
    for key in ["one", "j"] {
        put(&consul, key, "");
    }
    let alloc = await_alloc(&cluster, "failed");
    await_why(&cluster, "`parseInt`: the string is not a whole number");

    assert!(!(plan + &cluster.live().get(&format!("/v1/allocation/{alloc}")).to_string()).contains(PLANTED));
    let found = std::process::Command::new("grep").args(["-rlF", PLANTED]).arg(cluster.path("solo")).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&found.stdout), "");
}

#[test]
#[ignore = "needs consul"]
fn a_denied_key_is_not_taken_for_an_absent_one() {
    let acl = format!(
        "primary_datacenter = \"dc1\"\nacl {{ enabled = true, default_policy = \"deny\", tokens {{ master = {TOKEN:?} }} }}"
    );
    let consul = Consul::start(fresh_ip(), &acl);
    let cluster: Cluster = single_with(&consul.block());
    put(&consul, "theirs", "x");
    let strict = template(r#"{{ keyOrDefault "theirs" "d" }}"#, "local/f", "error_on_missing_key = true");
    cluster.run_job(&job("batch", &[NO_RETRIES, &task("t", "true", &strict)]));
    await_why(&cluster, "access to Consul key \"theirs\" is denied");
    await_alloc(&cluster, "pending");
}
