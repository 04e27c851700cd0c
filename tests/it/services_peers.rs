//! Services as other programs meet them: a real Consul, Docker, Traefik and `dig`.

use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::docker_rig::{Rig, docker};
use crate::harness::{Cluster, OPEN, Ran, client_block, fresh_ip, server_block, until, until_some};
use crate::services::{Web, await_instances, await_why, check, http_check, own, run, service, single_with};
use crate::tasks::{job, one, task};

pub(crate) const TOKEN: &str = "6f0c1d2e-consul-of-drovers-tests";

/// Dropping it ends it.
pub(crate) struct Program(Child);

impl Program {
    pub(crate) fn start(name: &str, args: &[&str]) -> Self {
        let mut command = Command::new(name);
        command.args(args).env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        Self(command.stdout(Stdio::null()).spawn().unwrap_or_else(|error| panic!("cannot run {name}: {error}")))
    }

    /// Traefik at port 8080 of `ip`, routing to all of the cluster's services or to those that ask for it.
    pub(crate) fn traefik(cluster: &Cluster, ip: &str, exposes_all: bool) -> Self {
        Self::start(
            "traefik",
            &[
                "--global.checkNewVersion=false",
                "--global.sendAnonymousUsage=false",
                &format!("--entryPoints.web.address={ip}:8080"),
                &format!("--providers.nomad.endpoint.address={}", cluster.live().url()),
                &format!("--providers.nomad.exposedByDefault={exposes_all}"),
                "--providers.nomad.refreshInterval=200ms",
                "--providers.providersThrottleDuration=50ms",
            ],
        )
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

/// The body of a good answer.
pub(crate) fn ask(method: &str, url: &str, header: (&str, &str), body: &str) -> Option<String> {
    let request = ureq::http::Request::builder().method(method).uri(url).header(header.0, header.1).body(body).unwrap();
    ureq::Agent::config_builder().proxy(None).build().new_agent().run(request).ok()?.body_mut().read_to_string().ok()
}

/// At a loopback address of its own. It keeps nothing when it stops.
pub(crate) struct Consul {
    pub(crate) ip: String,
    _process: Program,
}

impl Consul {
    pub(crate) fn start(ip: String, settings: &str) -> Self {
        let settings = format!("disable_update_check = true\n{settings}");
        let process = Program::start("consul", &["agent", "-dev", "-bind", &ip, "-client", &ip, "-hcl", &settings]);
        let consul = Self { ip, _process: process };
        until("Consul is ready", || consul.get("catalog/services")["consul"].is_array());
        consul
    }

    pub(crate) fn block(&self) -> String {
        format!("consul {{ address = \"{}:8500\" }}\n", self.ip)
    }

    pub(crate) fn call(&self, method: &str, path: &str, body: &str) -> Option<String> {
        ask(method, &format!("http://{}:8500/v1/{path}", self.ip), ("X-Consul-Token", TOKEN), body)
    }

    fn get(&self, path: &str) -> Value {
        self.call("GET", path, "").map_or(Value::Null, |body| serde_json::from_str(&body).unwrap())
    }

    /// The agent's services or checks, in order of id.
    fn all(&self, kind: &str) -> Vec<Value> {
        self.get(&format!("agent/{kind}")).as_object().into_iter().flat_map(|all| all.values().cloned()).collect()
    }

    #[track_caller]
    fn await_all(&self, kind: &str, count: usize) -> Vec<Value> {
        until_some(&format!("{count} {kind} in Consul"), || Some(self.all(kind)).filter(|all| all.len() == count))
    }

    #[track_caller]
    fn await_statuses(&self, statuses: &[&str]) {
        until(&format!("{statuses:?} in Consul"), || self.all("checks").iter().map(|it| &it["Status"]).eq(statuses));
    }
}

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

    let (services, checks) = (consul.await_all("services", 5), consul.await_all("checks", 5));
    assert_eq!(Vec::from_iter(services.iter().map(|it| &it["Service"])), ["inlet", "gauge", "gauge", "gauge", "gauge"]);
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
fn consul_is_put_right_after_either_restarts_and_only_our_own_is_removed() {
    let (consul, web) = (Consul::start(fresh_ip(), ""), Web::new(200));
    let mut cluster = single_with(&consul.block());
    let checks = [
        http_check("header { Host = [\"shop.test\"] }\n check_restart {\n limit = 2\n grace = \"0s\"\n}"),
        check("script", "command = \"/bin/true\""),
        http_check("method = \"POST\"\n body = \"ping\"\n failures_before_warning = 1"),
    ];
    let api = service(
        "api",
        web.port,
        &format!("tags = [\"live\"]\n meta {{ copy = \"${{NOMAD_ALLOC_INDEX}}\" }}\n{}", checks.concat()),
    );
    run(&cluster, &[&api]);
    consul.await_statuses(&["passing"; 3]);
    let (registered, process) = (consul.all("services"), cluster.processes("8701"));
    assert_eq!(registered[0]["Meta"], json!({"copy": "0"}));
    assert!(web.requests().iter().any(|sent| sent.contains("Host: shop.test") && sent.contains("Consul")));

    let outputs = || cluster.cli(&["alloc", "checks", &one(&cluster, "running")]).stdout;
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
    let alloc = one(&cluster, "running");
    until("Consul's verdict restarts the task", || crate::tasks::state(&cluster, &alloc, "t")["Restarts"] == 1);
    assert_eq!(Vec::from_iter(consul.all("services").iter().map(|it| &it["ID"])), ["_drover-00000000-1", "hand-made"]);
}

#[test]
#[ignore = "needs consul"]
fn consul_is_reached_with_a_token_over_mutual_tls_and_its_refusals_are_told() {
    let (mut cluster, ip) = (Cluster::new(), fresh_ip());
    let made = rcgen::generate_simple_self_signed([ip.clone()]).unwrap();
    cluster.write("cert.pem", &made.cert.pem());
    cluster.write("key.pem", &made.signing_key.serialize_pem());
    let (cert, key) = (cluster.path("cert.pem"), cluster.path("key.pem"));
    let files = format!("ca_file = {cert:?}\ncert_file = {cert:?}\nkey_file = {key:?}\n");
    let acl = format!("acl {{\n enabled = true\n default_policy = \"deny\"\n tokens {{ master = {TOKEN:?} }}\n}}\n");
    let consul = Consul::start(ip, &format!("{files}{acl}verify_incoming_https = true\nports {{ https = 8501 }}"));
    let rules = "agent_prefix \"\" { policy = \"read\" }\nservice \"api\" { policy = \"write\" }";
    consul.call("PUT", "acl/policy", &json!({"Name": "drover", "Rules": rules}).to_string()).unwrap();
    let token = consul.call("PUT", "acl/token", &json!({"Policies": [{"Name": "drover"}]}).to_string()).unwrap();
    let token = &serde_json::from_str::<Value>(&token).unwrap()["SecretID"];
    let block = format!("consul {{\n address = \"{}:8501\"\n ssl = true\n token = {token}\n{files}}}\n", consul.ip);
    cluster.add("solo", &[OPEN, &server_block(1, ""), &client_block(""), &block].concat());
    cluster.node_id("solo");

    run(&cluster, &[&service("other", 80, ""), &service("api", 80, "")]);
    await_why(&cluster, "Service \"other\" is not registered: Consul answers 403");
    assert_eq!(consul.await_all("services", 1)[0]["Service"], "api");
}

#[test]
#[ignore = "needs traefik"]
fn traefik_routes_to_healthy_instances_that_ask_for_it() {
    let (cluster, ip, [shop, hidden]) = (Cluster::single(""), fresh_ip(), [200, 200].map(Web::new));
    let _traefik = Program::traefik(&cluster, &ip, false);
    let tags = "tags = [\"traefik.enable=true\", \"traefik.http.routers.shop.rule=Host(`shop.test`)\"]\n";
    run(&cluster, &[&own("shop", shop.port, &[tags, &http_check("")].concat()), &own("shop", hidden.port, "")]);
    let visit = || ask("GET", &format!("http://{ip}:8080/basket"), ("Host", "shop.test"), "");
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
    let (mut cluster, web) = (Cluster::new(), Web::new(200));
    cluster.add("server0", &[OPEN, &server_block(1, ""), dns].concat());
    cluster.leader();
    let client = cluster.prepare_client("oak", "");
    let settings = client.dir.join("agent.hcl");
    std::fs::write(&settings, std::fs::read_to_string(&settings).unwrap() + dns).unwrap();
    let token = cluster.cli(&["node", "intro", "create"]).ok();
    cluster.agent("oak").env.push(("DROVER_CLIENT_INTRO_TOKEN".into(), token.trim().into()));
    cluster.agent("oak").start();
    cluster.node_id("oak");
    let checked = own("api", web.port, &format!("tags = [\"live\"]\n{}", http_check("")));
    run(&cluster, &[&checked, &own("api", 81, "address = \"::1\"")]);
    await_instances(&cluster, "api", 2);

    let dig = |ip: &str, words: &str| {
        let server = [&format!("@{ip}"), "-r", "-p", "4653", "+short"];
        Ran::of(Command::new("dig").args(server).args(words.split(' '))).ok().trim().to_owned()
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
        cluster.agents.iter().all(|it| dig(&it.ip, "api.service.drover A").is_empty())
    });
}

/// One of Docker's. Dropping it removes it.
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
    let rig = Rig::new("");
    let inside = check("script", "command = \"/bin/sh\"\n args = [\"-c\", \"test -d /local\"]");
    let config = format!("network_mode = {:?}", network.0);
    let container = rig.task("exec sleep 8712", &config, &own("api", "http", &inside));
    rig.cluster.run_job(&job("service", &["network {\n port \"http\" { to = 8080 }\n}\n", &container]));
    let found = &await_instances(&rig.cluster, "api", 1)[0];
    let format = "{{range .Containers}}{{.IPv4Address}}{{end}}";
    let given = docker(&["network", "inspect", "--format", format, &network.0]).stdout;
    assert_eq!((found["Address"].as_str(), &found["Port"]), (given.split('/').next(), &json!(8080)));
}
