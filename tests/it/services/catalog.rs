//! Services in drover's own catalog, and their checks.

use std::sync::Arc;

use serde_json::json;

use crate::support::http::WebServer;
use crate::support::jobs::{await_alloc, await_instances, await_why, run_service, task_events};
use crate::support::jobspec::{IDLE, check, http_check, job, nomad_service, service, task};
use crate::support::{Cluster, single_with, until};

const MAIN_PORT: &str = "network {\n port \"main\" {}\n}";

#[test]
fn service_blocks_with_one_name_stay_apart_and_an_edit_touches_one_in_place() {
    let cluster = Cluster::single("");
    let ledger_service = |tag: &str| nomad_service("ledger", "main", &format!("tags = [{tag:?}]"));
    run_service(&cluster, &[MAIN_PORT, "\n", &ledger_service("in"), &ledger_service("out-${NOMAD_ALLOC_INDEX}")]);
    let before = await_instances(&cluster, "ledger", 2);
    assert_eq!([&before[0]["Tags"], &before[1]["Tags"]], [&json!(["in"]), &json!(["out-0"])]);

    run_service(&cluster, &[MAIN_PORT, "\n", &ledger_service("out-${NOMAD_ALLOC_INDEX}"), &ledger_service("zebra")]);
    let edited = await_instances(&cluster, "ledger?filter=zebra+in+Tags", 1);
    assert_eq!([&edited[0]["ID"], &edited[0]["CreateIndex"]], [&before[0]["ID"], &before[0]["CreateIndex"]]);
    assert_eq!(await_instances(&cluster, "ledger", 2)[1], before[1]);
    assert_eq!(
        await_instances(&cluster, "ledger?choose=1%7Ckey", 1),
        await_instances(&cluster, "ledger?choose=1%7Ckey", 1)
    );
    assert!(cluster.cli(&["service", "list"]).ok().contains("out-0, zebra"));

    cluster.cli(&["service", "delete", "ledger", before[0]["ID"].as_str().unwrap()]).ok();
    run_service(&cluster, &[MAIN_PORT, "\n", &ledger_service("last"), &ledger_service("zebra")]);
    await_instances(&cluster, "ledger?filter=last+in+Tags", 1);
    await_instances(&cluster, "ledger", 1);
    cluster.cli(&["job", "stop", "-detach", "j"]).ok();
    assert_eq!(cluster.live().get("/v1/services"), json!([]));
}

#[test]
fn only_healthy_instances_are_handed_out_and_only_changes_are_written() {
    let mut cluster = Cluster::single("");
    let web = WebServer::new(503);
    run_service(&cluster, &[&nomad_service("api", web.port, &check("http", "path = \"/moved\""))]);
    await_instances(&cluster, "api?health=any&filter=Health==failing", 1);
    await_instances(&cluster, "api", 0);
    assert!(cluster.cli(&["service", "info", "api"]).ok().contains("failing"));

    let alloc = await_alloc(&cluster, "running");
    let written = |cluster: &Cluster| cluster.live().get(&format!("/v1/allocation/{alloc}"))["ModifyIndex"].clone();
    let before = written(&cluster);
    web.set(500);
    await_why(&cluster, "is failing: HTTP 500 Internal Server Error: answer");
    assert!(cluster.cli(&["alloc", "status", &alloc]).ok().contains("HTTP 500"));
    assert_eq!(written(&cluster), before);

    web.set(200);
    let healthy = await_instances(&cluster, "api", 1);
    assert!(cluster.cli(&["alloc", "checks", &alloc]).ok().contains("HTTP 200 OK"));
    cluster.agent("solo").restart();
    web.await_probes(5);
    assert_eq!(await_instances(&cluster, "api", 1), healthy, "a restart of the agent changed the instance");
    web.set(500);
    await_instances(&cluster, "api", 0);
}

#[test]
fn an_http_check_sends_its_method_body_and_headers_and_verifies_tls_by_default() {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let config = rustls::ServerConfig::builder_with_provider(drover_protocol::crypto_provider());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let key = made.signing_key.serialize_der().try_into().unwrap();
    let config = Arc::new(config.with_single_cert(vec![made.cert.der().clone()], key).unwrap());
    let web = WebServer::over(200, move |stream| {
        rustls::StreamOwned::new(rustls::ServerConnection::new(config.clone()).unwrap(), stream)
    });
    let cluster = Cluster::single("");
    let asking = "protocol = \"https\"\n tls_skip_verify = true\n method = \"POST\"\n body = \"ping\"\n\
                  header { Host = [\"${NOMAD_JOB_ID}.test\"] }";
    let verifying = nomad_service("wary", web.port, &http_check("protocol = \"https\""));
    run_service(&cluster, &[&nomad_service("api", web.port, &http_check(asking)), &verifying]);
    await_instances(&cluster, "api", 1);
    let sent = &web.requests()[0];
    assert!(sent.starts_with("POST / ") && sent.contains("Host: j.test\r\n") && sent.ends_with("\r\nping"), "{sent}");
    await_why(&cluster, "of service \"wary\" is failing");
    await_why(&cluster, "certificate");
}

#[test]
fn a_script_that_keeps_failing_restarts_its_task_until_the_attempts_are_used() {
    let cluster = Cluster::single("");
    let script = "command = \"/bin/sh\"\n args = [\"-c\", \"test -e $MARK || exit 2\"]\n\
                  check_restart {\n limit = 2\n grace = \"0s\"\n}";
    let inner = [
        "env { MARK = \"@DIR@/well\" }\nrestart {\n attempts = 1\n delay = \"10ms\"\n}\n",
        &nomad_service("api", 80, &check("script", script)),
    ];
    cluster.write("well", "");
    cluster.run_job(&job("service", &[&task("t", "echo start >> @DIR@/starts; exec sleep 8702", &inner.concat())]));
    await_instances(&cluster, "api", 1);
    std::fs::remove_file(cluster.path("well")).unwrap();
    let alloc = await_alloc(&cluster, "failed");
    assert_eq!(cluster.read("starts"), "start\nstart\n");
    assert!(task_events(&cluster, &alloc, "t", "DisplayMessage").iter().any(|event| event.contains("keeps failing")));
    await_instances(&cluster, "api?health=any", 0);
}

#[test]
fn a_service_is_withdrawn_before_its_task_is_signalled() {
    let cluster = Cluster::single("");
    let script = format!("trap 'touch @DIR@/signalled' INT; touch @DIR@/up; {IDLE}");
    cluster.run_job(&job("service", &[&nomad_service("api", 80, ""), &task("t", &script, "kill_timeout = \"30s\"")]));
    await_instances(&cluster, "api", 1);
    until("the trap is set", || cluster.path("up").exists());
    cluster.cli(&["alloc", "restart", &await_alloc(&cluster, "running")]).ok();
    until("the signal", || cluster.path("signalled").exists());
    assert_eq!(cluster.live().get("/v1/service/api?health=any"), json!([]));
}

#[test]
fn a_rollout_waits_for_checks() {
    let cluster = Cluster::single("");
    let web = WebServer::new(200);
    let release = |seconds: u32| {
        let blocks =
            ["count = 2\nupdate { min_healthy_time = \"10ms\" }", &nomad_service("api", web.port, &http_check(""))];
        cluster.run_job(&job("service", &[&blocks.join("\n"), &task("t", &format!("exec sleep {seconds}"), "")]));
    };
    release(8703);
    await_instances(&cluster, "api", 2);
    web.set(500);
    release(8704);
    until("one new allocation", || cluster.processes("8704").len() == 1);
    web.await_probes(5);
    assert_eq!(cluster.processes("8703").len(), 1);
    web.set(200);
    until("both new allocations", || cluster.processes("8704").len() == 2);
}

#[test]
fn instances_go_with_their_node_and_come_back_with_it() {
    let mut cluster = Cluster::of_servers(1, "min_heartbeat_ttl = \"1s\"\nheartbeat_grace = \"1s\"");
    cluster.add_client("oak", "");
    run_service(&cluster, &["disconnect { lost_after = \"1h\" }\n", &nomad_service("api", 80, "")]);
    let id = await_instances(&cluster, "api", 1)[0]["ID"].clone();
    cluster.agent("oak").kill();
    await_instances(&cluster, "api?health=any", 0);
    cluster.agent("oak").start();
    assert_eq!(await_instances(&cluster, "api", 1)[0]["ID"], id);
}

#[test]
fn a_name_that_cannot_be_filled_in_fails_the_task_by_name() {
    let cluster = Cluster::single("");
    run_service(&cluster, &[&nomad_service("api-${FLAVOUR}", 80, "")]);
    await_why(&cluster, "a service's name: ${FLAVOUR} is not set");
    assert_eq!(cluster.processes("8701"), []);
}

#[test]
fn a_nodes_meta_that_is_unset_in_a_check_fails_the_task_by_name() {
    let cluster = Cluster::single("");
    run_service(&cluster, &[&nomad_service("api", 80, &check("http", "path = \"/${meta.rack}\""))]);
    await_why(&cluster, "a check: ${meta.rack} is not set");
    assert_eq!(cluster.processes("8701"), []);
}

#[test]
fn an_edit_that_cannot_be_filled_in_takes_out_one_allocation_until_it_can() {
    let cluster = Cluster::single("");
    let release = |tag: &str| {
        let blocks = [
            "count = 2\nupdate { min_healthy_time = \"10ms\" }",
            &nomad_service("api", 80, &format!("tags = [{tag:?}]")),
        ];
        job("service", &[&blocks.join("\n"), &task("t", "exec sleep 8705", "")])
    };
    cluster.run_job(&release("plain"));
    await_instances(&cluster, "api", 2);
    cluster.write("next.hcl", &release("${meta.rack}"));
    let plan = cluster.cli(&["job", "plan", "next.hcl"]).stdout;
    assert!(plan.contains("Name: \"api\"") && plan.contains("2 copies updated in place"), "{plan}");
    cluster.run_job(&release("${meta.rack}"));
    await_why(&cluster, "is not registered: tags: ${meta.rack} is not set");
    await_why(&cluster, "still on an earlier version");
    assert_eq!(await_instances(&cluster, "api", 1)[0]["Tags"], json!(["plain"]));
    cluster.cli(&["node", "meta", "apply", "rack=r1"]).ok();
    await_instances(&cluster, "api?filter=r1+in+Tags", 2);
}

#[test]
fn a_consul_service_waits_for_consul_unless_the_node_does_without() {
    let cluster = Cluster::single("");
    run_service(&cluster, &[&service("api", 80, "")]);
    await_why(&cluster, "It would run with a Consul agent");

    let cluster = single_with("consul { enabled = false }");
    run_service(&cluster, &[&service("api", 80, "")]);
    await_instances(&cluster, "api", 1);

    cluster.write("once.hcl", &job("batch", &[&service("api", 80, ""), &task("t", "sleep 1", "")]));
    let result = cluster.cli(&["up", "once.hcl"]);
    assert!(result.code == 0 && result.text().contains("no Consul answered"), "{result:?}");
}

#[test]
fn lists_are_filtered_by_fields_of_the_whole_record() {
    let cluster = Cluster::single("meta { rack = \"r1\" }");
    run_service(&cluster, &[]);
    await_alloc(&cluster, "running");
    for (list, field, value) in [
        ("jobs", "TaskGroups.0.Name", "g"),
        ("nodes", "Meta.rack", "r1"),
        ("allocations", "Job.ID", "j"),
        ("namespaces", "Name", "default"),
    ] {
        let count = |test: &str| {
            cluster.live().get(&format!("/v1/{list}?filter={field}{test}{value}")).as_array().map(Vec::len)
        };
        assert_eq!([count("=="), count("!=")], [Some(1), Some(0)], "{list}");
    }
    assert!(cluster.cli(&["node", "status", "-filter", "Nmae == j"]).stderr.contains("no field \"Nmae\""));
    assert_eq!(cluster.live().request("GET", "/v1/job/j?filter=ID==j", &[], b"").0, 501);
}
