//! Services in drover's own catalog, and their checks. Also the fixtures of the `services_` tests.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::harness::{Cluster, OPEN, client_block, server_block, until, until_some};
use crate::tasks::{IDLE, events, job, one, task};

const MAIN_PORT: &str = "network {\n port \"main\" {}\n}";

/// Stands for what a task would serve. It answers with `status`, and keeps the requests.
pub(crate) struct Web {
    pub(crate) port: u16,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    status: AtomicU16,
    requests: Mutex<Vec<String>>,
    closed: AtomicBool,
}

impl Web {
    pub(crate) fn new(status: u16) -> Self {
        Self::over(status, |stream| stream)
    }

    fn over<S: Read + Write>(status: u16, wrap: impl Fn(TcpStream) -> S + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let shared = Arc::new(Shared { status: status.into(), ..Shared::default() });
        let web = Self { port: listener.local_addr().unwrap().port(), shared: shared.clone() };
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten().take_while(|_| !shared.closed.load(Ordering::SeqCst)) {
                shared.answer(wrap(stream)).ok();
            }
        });
        web
    }

    pub(crate) fn set(&self, status: u16) {
        self.shared.status.store(status, Ordering::SeqCst);
    }

    pub(crate) fn requests(&self) -> Vec<String> {
        self.shared.requests.lock().unwrap().clone()
    }

    pub(crate) fn await_probes(&self, more: usize) {
        let enough = self.requests().len() + more;
        until("more probes", || self.requests().len() >= enough);
    }
}

impl Shared {
    fn answer(&self, stream: impl Read + Write) -> std::io::Result<()> {
        let (mut stream, mut request) = (BufReader::new(stream), String::new());
        while stream.read_line(&mut request)? > 2 {}
        let length = request.lines().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
        stream.by_ref().take(length.unwrap_or(0)).read_to_string(&mut request)?;
        let (status, mut requests) = (self.status.load(Ordering::SeqCst), self.requests.lock().unwrap());
        let (status, location) =
            if request.starts_with("GET /moved ") { (302, "Location: /\r\n") } else { (status, "") };
        requests.push(request);
        let body = format!("answer {}", requests.len());
        write!(stream.get_mut(), "HTTP/1.0 {status} -\r\n{location}Content-Length: {}\r\n\r\n{body}", body.len())
    }
}

impl Drop for Web {
    fn drop(&mut self) {
        self.shared.closed.store(true, Ordering::SeqCst);
        TcpStream::connect(("127.0.0.1", self.port)).ok();
    }
}

/// A service in Consul, unless `inner` says otherwise.
pub(crate) fn service(name: &str, port: impl std::fmt::Display, inner: &str) -> String {
    format!("service {{\n name = {name:?}\n port = \"{port}\"\n{inner}\n}}\n")
}

pub(crate) fn own(name: &str, port: impl std::fmt::Display, inner: &str) -> String {
    service(name, port, &format!("provider = \"nomad\"\n{inner}"))
}

pub(crate) fn check(kind: &str, inner: &str) -> String {
    format!("check {{\n type = {kind:?}\n interval = \"1s\"\n timeout = \"10s\"\n{inner}\n}}\n")
}

pub(crate) fn http_check(inner: &str) -> String {
    check("http", &format!("path = \"/\"\n{inner}"))
}

/// Runs the job `j`, with these blocks beside an idle task.
pub(crate) fn run(cluster: &Cluster, blocks: &[&str]) {
    cluster.run_job(&job("service", &[&blocks.concat(), &task("t", "exec sleep 8701", "")]));
}

/// One agent, `solo`, with these settings too.
pub(crate) fn single_with(settings: &str) -> Cluster {
    let mut cluster = Cluster::new();
    cluster.add("solo", &[OPEN, &server_block(1, ""), &client_block(""), settings].concat());
    cluster.node_id("solo");
    cluster
}

#[track_caller]
pub(crate) fn await_instances(cluster: &Cluster, query: &str, count: usize) -> Vec<Value> {
    until_some(&format!("{count} instance(s) of {query}"), || {
        cluster.live().get(&format!("/v1/service/{query}")).as_array().filter(|found| found.len() == count).cloned()
    })
}

#[track_caller]
pub(crate) fn await_why(cluster: &Cluster, text: &str) {
    until(&format!("why says {text:?}"), || cluster.cli(&["why", "j"]).stdout.contains(text));
}

#[test]
fn twin_blocks_stay_apart_and_an_edit_touches_one_in_place() {
    let cluster = Cluster::single("");
    let twin = |tag: &str| own("ledger", "main", &format!("tags = [{tag:?}]"));
    run(&cluster, &[MAIN_PORT, "\n", &twin("in"), &twin("out-${NOMAD_ALLOC_INDEX}")]);
    let before = await_instances(&cluster, "ledger", 2);
    assert_eq!([&before[0]["Tags"], &before[1]["Tags"]], [&json!(["in"]), &json!(["out-0"])]);

    run(&cluster, &[MAIN_PORT, "\n", &twin("out-${NOMAD_ALLOC_INDEX}"), &twin("zebra")]);
    let edited = await_instances(&cluster, "ledger?filter=zebra+in+Tags", 1);
    assert_eq!([&edited[0]["ID"], &edited[0]["CreateIndex"]], [&before[0]["ID"], &before[0]["CreateIndex"]]);
    assert_eq!(await_instances(&cluster, "ledger", 2)[1], before[1]);
    assert_eq!(
        await_instances(&cluster, "ledger?choose=1%7Ckey", 1),
        await_instances(&cluster, "ledger?choose=1%7Ckey", 1)
    );
    assert!(cluster.cli(&["service", "list"]).ok().contains("out-0, zebra"));

    cluster.cli(&["service", "delete", "ledger", before[0]["ID"].as_str().unwrap()]).ok();
    run(&cluster, &[MAIN_PORT, "\n", &twin("last"), &twin("zebra")]);
    await_instances(&cluster, "ledger?filter=last+in+Tags", 1);
    await_instances(&cluster, "ledger", 1);
    cluster.cli(&["job", "stop", "-detach", "j"]).ok();
    assert_eq!(cluster.live().get("/v1/services"), json!([]));
}

#[test]
fn only_healthy_instances_are_handed_out_and_only_changes_are_written() {
    let (mut cluster, web) = (Cluster::single(""), Web::new(503));
    run(&cluster, &[&own("api", web.port, &check("http", "path = \"/moved\""))]);
    await_instances(&cluster, "api?health=any&filter=Health==failing", 1);
    await_instances(&cluster, "api", 0);
    assert!(cluster.cli(&["service", "info", "api"]).ok().contains("failing"));

    let alloc = one(&cluster, "running");
    let written = |cluster: &Cluster| cluster.live().get(&format!("/v1/allocation/{alloc}"))["ModifyIndex"].clone();
    let before = written(&cluster);
    web.set(500);
    await_why(&cluster, "is failing: HTTP 500 Internal Server Error: answer");
    assert!(cluster.cli(&["alloc", "status", &alloc]).ok().contains("HTTP 500"));
    assert_eq!(written(&cluster), before);

    web.set(200);
    let healthy = await_instances(&cluster, "api", 1);
    assert!(cluster.cli(&["alloc", "checks", &alloc]).ok().contains("HTTP 200 OK"));
    cluster.agent("solo").kill();
    cluster.agent("solo").start();
    web.await_probes(5);
    assert_eq!(await_instances(&cluster, "api", 1), healthy, "a restart of the agent changed the instance");
    web.set(500);
    await_instances(&cluster, "api", 0);
}

#[test]
fn an_http_check_sends_what_it_is_told_and_trusts_no_stranger_unless_told() {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let config = rustls::ServerConfig::builder_with_provider(drover_protocol::crypto_provider());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let key = made.signing_key.serialize_der().try_into().unwrap();
    let config = Arc::new(config.with_single_cert(vec![made.cert.der().clone()], key).unwrap());
    let web = Web::over(200, move |stream| {
        rustls::StreamOwned::new(rustls::ServerConnection::new(config.clone()).unwrap(), stream)
    });
    let cluster = Cluster::single("");
    let asking = "protocol = \"https\"\n tls_skip_verify = true\n method = \"POST\"\n body = \"ping\"\n\
                  header { Host = [\"${NOMAD_JOB_ID}.test\"] }";
    let wary = own("wary", web.port, &http_check("protocol = \"https\""));
    run(&cluster, &[&own("api", web.port, &http_check(asking)), &wary]);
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
        &own("api", 80, &check("script", script)),
    ];
    cluster.write("well", "");
    cluster.run_job(&job("service", &[&task("t", "echo start >> @DIR@/starts; exec sleep 8702", &inner.concat())]));
    await_instances(&cluster, "api", 1);
    std::fs::remove_file(cluster.path("well")).unwrap();
    let alloc = one(&cluster, "failed");
    assert_eq!(cluster.read("starts"), "start\nstart\n");
    assert!(events(&cluster, &alloc, "t", "DisplayMessage").iter().any(|event| event.contains("keeps failing")));
    await_instances(&cluster, "api?health=any", 0);
}

#[test]
fn a_service_is_withdrawn_before_its_task_is_signalled() {
    let cluster = Cluster::single("");
    let script = format!("trap 'touch @DIR@/signalled' INT; touch @DIR@/up; {IDLE}");
    cluster.run_job(&job("service", &[&own("api", 80, ""), &task("t", &script, "kill_timeout = \"30s\"")]));
    await_instances(&cluster, "api", 1);
    until("the trap is set", || cluster.path("up").exists());
    cluster.cli(&["alloc", "restart", &one(&cluster, "running")]).ok();
    until("the signal", || cluster.path("signalled").exists());
    assert_eq!(cluster.live().get("/v1/service/api?health=any"), json!([]));
}

#[test]
fn a_rollout_waits_for_checks() {
    let (cluster, web) = (Cluster::single(""), Web::new(200));
    let release = |seconds: u32| {
        let blocks = ["count = 2\nupdate { min_healthy_time = \"10ms\" }", &own("api", web.port, &http_check(""))];
        cluster.run_job(&job("service", &[&blocks.join("\n"), &task("t", &format!("exec sleep {seconds}"), "")]));
    };
    release(8703);
    await_instances(&cluster, "api", 2);
    web.set(500);
    release(8704);
    until("one new copy", || cluster.processes("8704").len() == 1);
    web.await_probes(5);
    assert_eq!(cluster.processes("8703").len(), 1);
    web.set(200);
    until("both new copies", || cluster.processes("8704").len() == 2);
}

#[test]
fn instances_go_with_their_node_and_come_back_with_it() {
    let mut cluster = Cluster::of_servers(1, "min_heartbeat_ttl = \"1s\"\nheartbeat_grace = \"1s\"");
    cluster.add_client("oak", "");
    run(&cluster, &["disconnect { lost_after = \"1h\" }\n", &own("api", 80, "")]);
    let id = await_instances(&cluster, "api", 1)[0]["ID"].clone();
    cluster.agent("oak").kill();
    await_instances(&cluster, "api?health=any", 0);
    cluster.agent("oak").start();
    assert_eq!(await_instances(&cluster, "api", 1)[0]["ID"], id);
}

#[test]
fn a_name_that_cannot_be_filled_in_fails_the_task_by_name() {
    let cluster = Cluster::single("");
    run(&cluster, &[&own("api-${FLAVOUR}", 80, "")]);
    await_why(&cluster, "a service's name: ${FLAVOUR} is not set");
    assert_eq!(cluster.processes("8701"), []);
}

#[test]
fn a_nodes_meta_that_is_unset_in_a_check_fails_the_task_by_name() {
    let cluster = Cluster::single("");
    run(&cluster, &[&own("api", 80, &check("http", "path = \"/${meta.rack}\""))]);
    await_why(&cluster, "a check: ${meta.rack} is not set");
    assert_eq!(cluster.processes("8701"), []);
}

#[test]
fn an_edit_that_cannot_be_filled_in_takes_out_one_copy_until_it_can() {
    let cluster = Cluster::single("");
    let release = |tag: &str| {
        let blocks =
            ["count = 2\nupdate { min_healthy_time = \"10ms\" }", &own("api", 80, &format!("tags = [{tag:?}]"))];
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
    run(&cluster, &[&service("api", 80, "")]);
    await_why(&cluster, "It would run with a Consul agent");

    let cluster = single_with("consul { enabled = false }");
    run(&cluster, &[&service("api", 80, "")]);
    await_instances(&cluster, "api", 1);

    cluster.write("once.hcl", &job("batch", &[&service("api", 80, ""), &task("t", "sleep 1", "")]));
    let ran = cluster.cli(&["up", "once.hcl"]);
    assert!(ran.code == 0 && ran.text().contains("no Consul answered"), "{ran:?}");
}

#[test]
fn lists_are_filtered_by_fields_of_the_whole_record() {
    let cluster = Cluster::single("meta { rack = \"r1\" }");
    run(&cluster, &[]);
    one(&cluster, "running");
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
