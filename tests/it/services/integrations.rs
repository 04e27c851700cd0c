//! Services as other programs meet them: a real Consul, Docker, Traefik and `dig`.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::consul::{Consul, TOKEN};
use crate::support::daemon::Daemon;
use crate::support::docker::{DockerNode, docker};
use crate::support::http::{WebServer, try_request};
use crate::support::jobs::{await_alloc, await_instances, await_why, run_service, task_state};
use crate::support::jobspec::{check, http_check, job, nomad_service, service, task};
use crate::support::{Cluster, NO_ACL, Output, client_block, fresh_ip, server_block, single_with, until};

#[test]
#[ignore = "needs consul"]
fn blocks_that_share_a_name_are_apart_in_consul_each_with_its_check() {
    let consul = Consul::start(fresh_ip(), "");
    let cluster = single_with(&consul.block());
    let labels = ["inlet", "gauge0", "gauge1", "gauge2", "gauge3"];
    let ports: String = labels.map(|label| format!("port {label:?} {{}}\n")).concat();
    let watched = format!("check_restart {{\n limit = 3\n grace = \"5m\"\n}}\n{}", check("tcp", ""));
    let services = labels.map(|label| service(label.trim_end_matches(char::is_numeric), label, &watched)).concat();
    let inner = format!("{services}resources {{\n network {{\n{ports}}}\n}}");
    cluster.run_job(&job("service", &[&task("t", "exec sleep 8711", &inner)]));

    let services = consul.await_all("services", 5);
    let checks = consul.await_all("checks", 5);
    assert_eq!(
        Vec::from_iter(services.iter().map(|service| &service["Service"])),
        ["inlet", "gauge", "gauge", "gauge", "gauge"]
    );
    for service in &services {
        let is_its = |check: &&Value| {
            check["ServiceID"] == service["ID"]
                && check["Output"].to_string().contains(&format!(":{}", service["Port"]))
        };
        until("its own port is probed", || consul.all("checks").iter().filter(is_its).count() == 1);
    }
    assert!(checks.iter().all(|check| check["Type"] == "tcp"));
    assert_eq!(cluster.live().get("/v1/services"), json!([]));
    cluster.cli(&["job", "stop", "-detach", "j"]).ok();
    consul.await_all("services", 0);
    consul.await_all("checks", 0);
}

#[test]
#[ignore = "needs consul"]
fn consul_is_reconciled_after_either_restarts_and_only_our_own_is_removed() {
    let consul = Consul::start(fresh_ip(), "");
    let web = WebServer::new(200);
    let mut cluster = single_with(&consul.block());
    let checks = [
        http_check("header { Host = [\"shop.test\"] }\n check_restart {\n limit = 2\n grace = \"0s\"\n}"),
        check("script", "command = \"/bin/true\""),
        http_check("method = \"POST\"\n body = \"ping\"\n failures_before_warning = 1"),
    ];
    let api = service(
        "api",
        web.port,
        &format!("tags = [\"live\"]\n meta {{ index = \"${{NOMAD_ALLOC_INDEX}}\" }}\n{}", checks.concat()),
    );
    run_service(&cluster, &[&api]);
    consul.await_statuses(&["passing"; 3]);
    let registered = consul.all("services");
    let process = cluster.processes("8701");
    assert_eq!(registered[0]["Meta"], json!({"index": "0"}));
    assert!(web.requests().iter().any(|sent| sent.contains("Host: shop.test") && sent.contains("Consul")));

    let outputs = || cluster.cli(&["alloc", "checks", &await_alloc(&cluster, "running")]).stdout;
    until("Consul's output", || outputs().contains("its URL: 200"));
    assert!(!outputs().contains("answer"), "the page of a passing check is shown");

    let ip = consul.ip.clone();
    drop(consul);
    await_why(&cluster, "does not answer");
    let consul = Consul::start(ip, "");
    consul.await_statuses(&["passing"; 3]);
    assert_eq!(consul.all("services"), registered);

    cluster.agent("solo").kill();
    let id = registered[0]["ID"].as_str().unwrap();
    for other in [format!("{id}00"), "_drover-00000000-1".into(), "hand-made".into()] {
        consul.call("PUT", "agent/service/register", &json!({"ID": other, "Name": "api"}).to_string()).unwrap();
    }
    cluster.agent("solo").start();
    assert!(consul.await_all("services", 3).contains(&registered[0]));
    assert_eq!(cluster.processes("8701"), process);

    web.set(500);
    let alloc = await_alloc(&cluster, "running");
    until("Consul's verdict restarts the task", || task_state(&cluster, &alloc, "t")["Restarts"] == 1);
    assert_eq!(
        Vec::from_iter(consul.all("services").iter().map(|service| &service["ID"])),
        ["_drover-00000000-1", "hand-made"]
    );
}

#[test]
#[ignore = "needs consul"]
fn consul_is_reached_with_a_token_over_mutual_tls_and_its_refusals_are_reported() {
    let mut cluster = Cluster::new();
    let ip = fresh_ip();
    let made = rcgen::generate_simple_self_signed([ip.clone()]).unwrap();
    cluster.write("cert.pem", &made.cert.pem());
    cluster.write("key.pem", &made.signing_key.serialize_pem());
    let cert = cluster.path("cert.pem");
    let key = cluster.path("key.pem");
    let files = format!("ca_file = {cert:?}\ncert_file = {cert:?}\nkey_file = {key:?}\n");
    let acl = format!("acl {{\n enabled = true\n default_policy = \"deny\"\n tokens {{ master = {TOKEN:?} }}\n}}\n");
    let consul = Consul::start(ip, &format!("{files}{acl}verify_incoming_https = true\nports {{ https = 8501 }}"));
    let rules = "agent_prefix \"\" { policy = \"read\" }\nservice \"api\" { policy = \"write\" }";
    consul.call("PUT", "acl/policy", &json!({"Name": "drover", "Rules": rules}).to_string()).unwrap();
    let token = consul.call("PUT", "acl/token", &json!({"Policies": [{"Name": "drover"}]}).to_string()).unwrap();
    let token = &serde_json::from_str::<Value>(&token).unwrap()["SecretID"];
    let block = format!("consul {{\n address = \"{}:8501\"\n ssl = true\n token = {token}\n{files}}}\n", consul.ip);
    cluster.add("solo", &[NO_ACL, &server_block(1, ""), &client_block(""), &block].concat());
    cluster.node_id("solo");

    run_service(&cluster, &[&service("other", 80, ""), &service("api", 80, "")]);
    await_why(&cluster, "Service \"other\" is not registered: Consul answers 403");
    assert_eq!(consul.await_all("services", 1)[0]["Service"], "api");
}

#[test]
#[ignore = "needs traefik"]
fn traefik_routes_to_healthy_instances_that_ask_for_it() {
    let cluster = Cluster::single("");
    let ip = fresh_ip();
    let [shop, hidden] = [200, 200].map(WebServer::new);
    let _traefik = Daemon::traefik(&cluster, &ip, false);
    let tags = "tags = [\"traefik.enable=true\", \"traefik.http.routers.shop.rule=Host(`shop.test`)\"]\n";
    run_service(
        &cluster,
        &[
            &nomad_service("shop", shop.port, &[tags, &http_check("")].concat()),
            &nomad_service("shop", hidden.port, ""),
        ],
    );
    let visit = || try_request("GET", &format!("http://{ip}:8080/basket"), ("Host", "shop.test"), "");
    until("the route", || visit().is_some());
    assert!((0..4).all(|_| visit().is_some()) && hidden.requests().is_empty());
    shop.set(500);
    until("the failing instance gets no more visits", || {
        let visits = || shop.requests().iter().filter(|sent| sent.contains("/basket")).count();
        let before = visits();
        visit().is_none() && visits() == before
    });
}

#[test]
#[ignore = "needs dig"]
fn servers_and_clients_answer_dns_with_healthy_instances() {
    let dns = "dns { enabled = true }\n";
    let mut cluster = Cluster::new();
    let web = WebServer::new(200);
    cluster.add("server0", &[NO_ACL, &server_block(1, ""), dns].concat());
    cluster.leader();
    let client = cluster.prepare_client("oak", "");
    let settings = client.dir.join("agent.hcl");
    std::fs::write(&settings, std::fs::read_to_string(&settings).unwrap() + dns).unwrap();
    let token = cluster.cli(&["node", "intro", "create"]).ok();
    cluster.agent("oak").set_intro_token(token.trim());
    cluster.agent("oak").start();
    cluster.node_id("oak");
    let checked = nomad_service("api", web.port, &format!("tags = [\"live\"]\n{}", http_check("")));
    run_service(&cluster, &[&checked, &nomad_service("api", 81, "address = \"::1\"")]);
    await_instances(&cluster, "api", 2);

    let dig = |ip: &str, words: &str| {
        let server = [&format!("@{ip}"), "-r", "-p", "4653", "+short"];
        Output::of(Command::new("dig").args(server).args(words.split(' '))).ok().trim().to_owned()
    };
    for agent in &cluster.agents {
        assert_eq!(dig(&agent.ip, "api.service.drover A"), "127.0.0.1");
        assert_eq!(dig(&agent.ip, "+tcp API.service.default.drover AAAA"), "::1");
        assert_eq!(dig(&agent.ip, "live.api.service.drover SRV"), format!("1 1 {} 7f000001.addr.drover.", web.port));
        assert_eq!(dig(&agent.ip, "7f000001.addr.drover A"), "127.0.0.1");
        assert_eq!(dig(&agent.ip, "api.service.elsewhere.drover A"), "");
    }
    web.set(500);
    until("it is no longer handed out", || {
        cluster.agents.iter().all(|agent| dig(&agent.ip, "api.service.drover A").is_empty())
    });
}

/// A Docker network, which is removed when this is dropped.
struct Network(String);

impl Drop for Network {
    fn drop(&mut self) {
        docker(&["network", "rm", &self.0]);
    }
}

#[test]
#[ignore = "needs Docker and busybox-static"]
fn a_container_on_its_own_network_is_advertised_there_and_checked_inside() {
    let network = Network(format!("drover-test-{}", fresh_ip()));
    docker(&["network", "create", "--internal", &network.0]).ok();
    let node = DockerNode::new("");
    let inside = check("script", "command = \"/bin/sh\"\n args = [\"-c\", \"test -d /local\"]");
    let config = format!("network_mode = {:?}", network.0);
    let container = node.task("exec sleep 8712", &config, &nomad_service("api", "http", &inside));
    node.cluster.run_job(&job("service", &["network {\n port \"http\" { to = 8080 }\n}\n", &container]));
    let found = &await_instances(&node.cluster, "api", 1)[0];
    let format = "{{range .Containers}}{{.IPv4Address}}{{end}}";
    let given = docker(&["network", "inspect", "--format", format, &network.0]).stdout;
    assert_eq!((found["Address"].as_str(), &found["Port"]), (given.split('/').next(), &json!(8080)));
}

#[test]
#[ignore = "needs consul"]
fn a_check_passes_and_fails_when_consul_discards_its_output() {
    let consul = Consul::start(fresh_ip(), "discard_check_output = true");
    let web = WebServer::new(500);
    let cluster = single_with(&consul.block());
    let check = http_check("").replace("10s", "1s");
    run_service(
        &cluster,
        &[
            "update { min_healthy_time = \"0s\" }",
            &service("api", web.port, &format!("address = \"127.0.0.1\"\n{check}")),
        ],
    );
    await_why(&cluster, "of service \"api\" is failing");
    web.set(200);
    cluster.live().await_json("/v1/job/j/deployment", |deployment| deployment["Status"] == "successful");
}
