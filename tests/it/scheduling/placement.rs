//! Where work goes on real nodes, and what `why` says of it.

use std::net::TcpListener;

use crate::support::{Cluster, until};

/// A job whose one task runs `script`. `rules` start on line 3, and `group` goes inside the group.
fn job(name: &str, kind: &str, rules: &str, group: &str, script: &str) -> String {
    format!(
        r#"job "{name}" {{
  type = "{kind}"
  {rules}
  group "g" {{
    {group}
    task "t" {{
      driver = "raw_exec"
      config {{
        command = "/bin/sh"
        args    = ["-c", {script:?}]
      }}
      resources {{
        memory = 100
      }}
    }}
  }}
}}
"#
    )
}

const POWERED: &str = r#"constraint { attribute = "${meta.power}", value = "mains" }"#;

/// Waits until `why` exits with `code` and says all of `words`.
#[track_caller]
fn await_why(cluster: &Cluster, name: &str, code: i32, words: &[&str]) {
    until(&format!("why {name} exits {code} and says {words:?}"), || {
        let why = cluster.cli(&["why", name]);
        why.code == code && words.iter().all(|word| why.stdout.contains(word))
    });
}

#[test]
fn a_rule_still_holds_after_its_node_has_changed() {
    let mut cluster = Cluster::single("meta { power = \"mains\" }");
    // The task takes a moment to stop, during which its replacement must not start.
    let script = "trap 'sleep 0.3; echo stop >> @DIR@/history; exit' INT TERM; \
        echo start ${node.unique.name} >> @DIR@/history; while :; do sleep 0.05; done";
    cluster.run_job(&job("press", "service", POWERED, "", script));
    cluster.run_job(&job("meter", "system", POWERED, "", "exec sleep 8101"));
    cluster.run_job(&job("render", "batch", POWERED, "", "exec sleep 8102"));
    for name in ["press", "meter", "render"] {
        await_why(&cluster, name, 0, &["is running"]);
    }
    until("the service has started", || cluster.read("history") == "start solo\n");

    let listed = cluster.cli(&["node", "meta", "apply", "power=battery"]).ok();
    assert!(["press.g[0]", "meter.g[0]", "render.g[0]"].iter().all(|alloc| listed.contains(alloc)), "{listed}");
    await_why(&cluster, "press", 0, &["job.nomad.hcl:3", "meta.power = \"battery\"", "nowhere to go"]);
    await_why(&cluster, "render", 0, &["left to finish"]);
    await_why(&cluster, "meter", 2, &["job.nomad.hcl:3", "1 has \"battery\""]);
    until("the system job stops", || cluster.processes("8101").is_empty());
    assert_eq!(cluster.read("history"), "start solo\n");

    cluster.add_client("spare", "meta { power = \"mains\" }");
    until("the service moves, and never runs twice", || cluster.read("history") == "start solo\nstop\nstart spare\n");
    await_why(&cluster, "meter", 0, &["on spare is running"]);
    assert_eq!((cluster.allocs("render").len(), cluster.processes("8102").len()), (1, 1));
}

#[test]
fn an_allocation_whose_port_another_program_holds_says_so_and_can_be_given_another_by_an_edit() {
    let cluster = Cluster::single("");
    let other_program = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = other_program.local_addr().unwrap().port().to_string();
    let network = |port: &str| format!("network {{\n port \"door\" {{ {port} }}\n }}");
    cluster.run_job(&job("shop", "service", "", &network(&format!("static = {port}")), "exec sleep 8103"));
    await_why(&cluster, "shop", 2, &["\"door\"", &port, "held by another program"]);
    assert_eq!(cluster.processes("8103"), []);

    cluster.run_job(&job("shop", "service", "", &network(""), "exec sleep 8103"));
    await_why(&cluster, "shop", 0, &["is running: 1 of 1"]);
}

#[test]
fn a_job_beside_another_waits_for_its_peer_and_a_cycle_is_refused() {
    let cluster = Cluster::single("");
    let beside = |peer: &str| format!("constraint {{ operator = \"beside\", value = \"{peer}\" }}");
    cluster.run_job(&job("scribe", "service", &beside("ledger"), "", "exec sleep 8104"));
    await_why(&cluster, "scribe", 2, &["beside \"ledger\""]);

    cluster.write("loop.hcl", &job("ledger", "service", &beside("scribe"), "", "exec sleep 8105"));
    let refused = cluster.cli(&["job", "run", "loop.hcl"]);
    assert!(refused.code == 1 && refused.text().contains("ledger beside scribe beside ledger"), "{refused:#?}");

    cluster.run_job(&job("ledger", "service", "", "", "exec sleep 8105"));
    await_why(&cluster, "scribe", 0, &["on solo is running"]);
}

#[test]
fn failing_work_is_explained_by_its_exit_and_its_last_output() {
    let cluster = Cluster::single("");
    let once = "restart { attempts = 0 }\nreschedule { attempts = 0 }";
    cluster.run_job(&job("import", "batch", "", once, "echo the ledger is locked >&2; exit 7"));
    await_why(
        &cluster,
        "import",
        2,
        &["exited with code 7", "No `reschedule` attempt is left", "the ledger is locked"],
    );
}

#[test]
fn a_memory_max_that_the_cluster_would_not_honour_gets_a_warning() {
    let cluster = Cluster::single("");
    let text = job("cache", "service", "", "", "exec sleep 8109");
    cluster.write("cache.hcl", &text.replace("memory = 100", "memory = 100\n memory_max = 200"));
    let warns = || cluster.cli(&["job", "run", "-detach", "cache.hcl"]).text().contains("`memory_max` of task");
    assert!(warns());
    cluster.cli(&["operator", "scheduler", "set-config", "-memory-oversubscription=true"]).ok();
    assert!(!warns());
}
