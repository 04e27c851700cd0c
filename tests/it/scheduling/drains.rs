//! Taking the work off a node.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::daemon::Daemon;
use crate::support::http::try_request;
use crate::support::jobspec::{IDLE, job, renamed, sleep_unit, task};
use crate::support::{Cluster, Output, RAW_EXEC_ONLY, fresh_ip, until};

const QUICK: &str = "migrate { min_healthy_time = \"100ms\" }\nupdate { min_healthy_time = \"100ms\" }";

/// A task that writes to the file `history` as it starts and stops.
fn logging_task(name: &str) -> String {
    let note = |what: &str| format!("echo {what} {name} ${{node.unique.name}} >> @DIR@/history");
    task("t", &format!("trap '{}; exit' INT TERM; {}; {IDLE}", note("stop"), note("start")), "")
}

fn named(name: &str, kind: &str, blocks: &[&str]) -> String {
    renamed(&job(kind, blocks), name)
}

impl Cluster {
    fn drain(&self, flags: &str) -> Output {
        self.cli_line(&format!("node drain {flags}"))
    }

    fn node(&self, name: &str) -> Value {
        let nodes = self.live().get("/v1/nodes");
        let id = nodes.as_array().unwrap().iter().find(|node| node["Name"] == name).unwrap()["ID"].as_str().unwrap();
        self.live().get(&format!("/v1/node/{id}"))
    }

    fn await_logged(&self, line: &str) {
        until(&format!("the history says {line:?}"), || self.read("history").contains(line));
    }
}

#[test]
fn a_command_goes_on_following_while_its_agent_restarts() {
    let mut cluster = Cluster::single("");
    cluster.run_job(&named("sum", "batch", &[&task("t", "until [ -e @DIR@/go ]; do sleep 0.05; done", "")]));
    cluster.await_allocs("sum", "running", 1);
    let mut drain = cluster.command(&["node", "drain", "-enable", "-self"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(drain.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.ends_with("is left to finish.")));
    let name = cluster.leader();
    cluster.agent(&name).restart();
    cluster.write("go", "");
    assert!(lines.any(|line| line.ends_with("is complete.")) && drain.wait().unwrap().success());
}

#[test]
fn a_drain_says_what_it_waits_for_moves_services_and_units_and_stops_system_jobs_last() {
    let mut cluster = Cluster::of_servers(1, "");
    cluster.add_client("old", RAW_EXEC_ONLY);
    cluster.run_job(&named("web", "service", &[QUICK, &logging_task("web")]));
    cluster.run_job(&named("logs", "system", &[&logging_task("logs")]));
    cluster.run_job(&named("sum", "batch", &[&task("t", "until [ -e @DIR@/go ]; do sleep 0.05; done", "")]));
    cluster.write("main.service", &sleep_unit("8601", ""));
    cluster.write("helper.service", &sleep_unit("8602", "MachineOf=main.service"));
    cluster.fleet("start main.service helper.service").ok();
    for line in ["start web old", "start logs old"] {
        cluster.await_logged(line);
    }
    cluster.await_allocs("sum", "running", 1);

    let mut drain = cluster.command(&["node", "drain", "-enable", "-no-deadline", "-m", "new disks", "old"]);
    let mut drain = drain.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(drain.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.starts_with("  web.g[0]") && line.ends_with("no other node can take it.")));
    let status = cluster.cli(&["node", "status", "old"]).ok();
    for words in ["draining, with no deadline (new disks)", "is left to finish", "once the node's other work has gone"]
    {
        assert!(status.contains(words), "{status}");
    }
    assert!(cluster.cli(&["node", "eligibility", "-enable", "old"]).stderr.contains("node old is draining"));
    let node = cluster.node("old");
    assert_eq!((&node["Drain"], &node["DrainStrategy"]["Deadline"]), (&json!(true), &json!(0)));
    assert!(!cluster.read("history").contains("stop"));

    cluster.add_client("new", RAW_EXEC_ONLY);
    cluster.await_logged("start web new");
    until("the units have moved", || {
        ["main.service", "helper.service"].iter().all(|unit| cluster.running_on(unit) == ["new"])
    });
    assert!(!cluster.read("history").contains("stop logs"));
    cluster.write("go", "");
    assert_eq!(lines.last().unwrap(), "The drain of old is complete.");
    assert!(drain.wait().unwrap().success());

    let history = cluster.read("history");
    let events: Vec<_> = history.lines().filter(|line| !line.starts_with("start logs")).collect();
    assert_eq!(events, ["start web old", "stop web old", "start web new", "stop logs old"]);
    let node = cluster.node("old");
    assert_eq!((&node["DrainStrategy"], &node["SchedulingEligibility"]), (&Value::Null, &json!("ineligible")));
    assert_eq!(
        (&node["LastDrain"]["Status"], &node["LastDrain"]["Meta"]),
        (&json!("complete"), &json!({"message": "new disks"}))
    );
    assert_eq!(cluster.live().get("/v1/job/sum")["Outcome"], "succeeded");
}

#[test]
fn a_drain_can_be_called_off_and_its_deadline_stops_what_has_nowhere_to_go() {
    let cluster = Cluster::single("");
    cluster.run_job(&named("web", "service", &[QUICK, &logging_task("web")]));
    cluster.run_job(&named("logs", "system", &[&logging_task("logs")]));
    for line in ["start web", "start logs"] {
        cluster.await_logged(line);
    }
    for wrong in ["-self", "-enable -self -force -deadline 1m", "-disable -self -force", "-enable -self -deadline 0s"] {
        assert_eq!(cluster.drain(wrong).code, 1, "{wrong}");
    }
    assert_eq!(cluster.node("solo")["LastDrain"], Value::Null);

    cluster.drain("-enable -self -detach -meta ticket=7").ok();
    assert_eq!(cluster.node("solo")["DrainStrategy"]["Deadline"], 3_600_000_000_000_u64);
    cluster.drain("-disable -self -keep-ineligible -m oops").ok();
    let node = cluster.node("solo");
    assert_eq!(node["LastDrain"]["Meta"], json!({"ticket": "7", "cancel_message": "oops"}));
    assert_eq!((&node["SchedulingEligibility"], cluster.drain("-monitor -self").code), (&json!("ineligible"), 1));

    let drained = cluster.drain("-enable -self -deadline 3s -ignore-system");
    assert!(drained.code == 0 && drained.stderr.contains("web is short of 1 copy"), "{drained:?}");
    let history = cluster.read("history");
    assert!(history.contains("stop web") && !history.contains("stop logs"), "{history}");
    assert_eq!(cluster.cli(&["why", "web"]).code, 2);
    cluster.drain("-disable -self").ok();
    cluster.await_allocs("web", "running", 1);
}

#[test]
fn a_client_drains_itself_before_it_exits_and_with_overlap_leaves_no_gap() {
    let mut cluster = Cluster::of_servers(1, "");
    cluster.add_client("old", "drain_on_shutdown { deadline = \"5m\" }");
    let settings = cluster.agent("old").dir.join("agent.hcl");
    std::fs::write(&settings, std::fs::read_to_string(&settings).unwrap() + "leave_on_terminate = true\n").unwrap();
    let overlap = "migrate {\n overlap = true\n min_healthy_time = \"1s\"\n}";
    cluster.run_job(&named("web", "service", &[overlap, &logging_task("web")]));
    cluster.await_logged("start web old");
    cluster.agent("old").signal(Signal::TERM);
    assert_eq!((cluster.agent("old").exit_code(), cluster.node("old")["LastDrain"].is_null()), (0, true));

    cluster.agent("old").start();
    cluster.add_client("new", "");
    until("it listens again", || cluster.agent("old").try_get("/v1/agent/self").is_some());
    cluster.agent("old").signal(Signal::TERM);
    assert_eq!(cluster.agent("old").exit_code(), 0);
    assert_eq!(cluster.read("history"), "start web old\nstart web new\nstop web old\n");
    assert_eq!(cluster.node("old")["LastDrain"]["Status"], "complete");
}

/// Two allocations that serve the word `release`, and keep serving after they have left the catalog. On a busy machine
/// Traefik can take seconds to notice that.
fn shop(release: &str) -> String {
    let serve = format!("echo {release} > word; exec python3 -m http.server -b $NOMAD_IP_http $NOMAD_PORT_http");
    let service = r#"
        count = 2
        shutdown_delay = "8s"
        network {
          port "http" {}
        }
        service {
          name     = "shop"
          provider = "nomad"
          port     = "http"
          tags     = ["traefik.http.routers.shop.rule=Host(`shop.test`)"]
          check {
            type     = "http"
            path     = "/word"
            interval = "1s"
            timeout  = "5s"
          }
        }"#;
    let health_times = "migrate { min_healthy_time = \"1s\" }\nupdate { min_healthy_time = \"1s\" }";
    named("shop", "service", &[service, health_times, &task("t", &serve, "")])
}

/// Stops the clients when it is dropped, even if the test fails.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[test]
#[ignore = "needs traefik and python3"]
fn behind_traefik_no_request_is_lost_in_a_rollout_or_a_drain() {
    const CLIENTS: usize = 3;
    const REQUESTS_MAX: usize = 20_000;
    const PACE: Duration = Duration::from_millis(20);

    let mut cluster = Cluster::of_servers(1, "");
    let ip = fresh_ip();
    cluster.add_client("old", "");
    let _traefik = Daemon::traefik(&cluster, &ip, true);
    for release in ["first", "second"] {
        cluster.write(release, &shop(release));
    }
    cluster.cli(&["job", "run", "first"]).ok();
    let request = || try_request("GET", &format!("http://{ip}:8080/word"), ("Host", "shop.test"), "");
    until("the route", || request().is_some());

    let stopped = AtomicBool::new(false);
    let keep_requesting = || {
        let requests = (0..REQUESTS_MAX).take_while(|_| !stopped.load(Ordering::Relaxed));
        requests.map(|_| request()).inspect(|_| std::thread::sleep(PACE)).collect::<Vec<_>>()
    };
    let answers: Vec<_> = std::thread::scope(|scope| {
        let stop_clients = StopOnDrop(&stopped);
        let clients = [(); CLIENTS].map(|()| scope.spawn(keep_requesting));
        cluster.cli(&["job", "run", "second"]).ok();
        cluster.add_client("new", "");
        cluster.drain("-enable old").ok();
        until("both allocations run on the new node", || cluster.running_on("shop") == ["new", "new"]);
        drop(stop_clients);
        clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
    });
    let count = |word: Option<&str>| answers.iter().filter(|answer| answer.as_deref() == word).count();
    assert_eq!(count(None), 0, "of {} requests", answers.len());
    assert!(count(Some("first\n")) > 0 && count(Some("second\n")) > 0);
}
