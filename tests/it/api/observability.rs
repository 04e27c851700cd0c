//! Watching a cluster: events, metrics, logs and the audit log.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::{Child, Command};

use serde_json::{Value, json};

use crate::support::acl::{User, cluster_with_acl};
use crate::support::http::http_config;
use crate::support::jobspec::shell_job;
use crate::support::{Agent, Cluster, NO_ACL, Output, client_block, server_block, until, until_some};

/// The lines of an open event stream. Reading fails after a minute.
struct Stream(Box<dyn Iterator<Item = Value>>);

impl Stream {
    fn open(agent: &Agent, token: &str, query: &str) -> Self {
        let config = http_config().timeout_global(Some(std::time::Duration::from_mins(1)));
        let request = config.build().new_agent().get(format!("{}/v1/event/stream?{query}", agent.url()));
        let body = request.header("X-Nomad-Token", token).call().unwrap().into_body().into_reader();
        Self(Box::new(BufReader::new(body).lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap())))
    }

    /// The events up to the end of the line with the first one that meets `is_last`.
    fn until(&mut self, is_last: impl Fn(&Value) -> bool) -> Vec<Value> {
        let mut events = Vec::new();
        while !events.iter().any(&is_last) {
            events.extend(self.0.next().unwrap()["Events"].as_array().cloned().unwrap_or_default());
        }
        events
    }
}

/// A command that runs on, with both of its streams in a file of the cluster's.
struct Running(Child);

impl Running {
    fn start(cluster: &Cluster, file: &str, args: &[&str]) -> Self {
        let out = File::create(cluster.path(file)).unwrap();
        Self(cluster.command(args).stdout(out.try_clone().unwrap()).stderr(out).spawn().unwrap())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

fn submit(user: &User, namespace: &str, name: &str, script: &str) {
    let (status, answer) =
        user.call("PUT", &format!("/v1/jobs?namespace={namespace}"), shell_job(name, "batch", 1, script));
    assert_eq!(status, 200, "{answer}");
}

fn has_ended(event: &Value) -> bool {
    event["Payload"]["Job"]["Status"] == "dead"
}

#[test]
fn events_keep_to_their_topic_namespace_and_token() {
    let cluster = cluster_with_acl("");
    let root = User::bootstrap(cluster.live());
    root.call("PUT", "/v1/namespace/shop", json!({}));
    let viewer = root.with_policy("viewer", r#"namespace "shop" { policy = "read" }"#);
    for query in ["", "topic=Job", "topic=Node", "topic=ACLToken&namespace=shop"] {
        assert_eq!(viewer.status(&format!("/v1/event/stream?{query}")), 403, "{query}");
    }
    assert_eq!(root.status("/v1/event/stream?topic=Jobs"), 400);

    let mut stream = Stream::open(cluster.live(), &viewer.token, "topic=Job&topic=Allocation:seen&namespace=*");
    submit(&root, "default", "seen", "true");
    submit(&root, "shop", "seen", "true");
    let events = stream.until(has_ended);
    assert!(events.iter().all(|event| event["Namespace"] == "shop"), "{events:#?}");
    assert_eq!([&events[0]["Type"], &events[1]["Type"]], ["JobRegistered", "PlanResult"]);
    assert!(events.iter().any(|event| event["Payload"]["Allocation"]["ClientStatus"] == "complete"));

    let all = Stream::open(cluster.live(), &root.token, "").until(|event| event["Key"] == "seen");
    assert_eq!(all.iter().filter(|event| event["Type"] == "ACLTokenUpserted").count(), 2);
    assert!(![&root.token, &viewer.token].iter().any(|secret| json!(all).to_string().contains(*secret)));

    root.call("DELETE", "/v1/acl/policy/viewer", Value::Null);
    let last = stream.0.last().unwrap();
    assert!(last["Error"].as_str().unwrap().starts_with("Permission denied"), "{last}");
}

#[test]
fn a_namespace_that_is_made_again_shows_no_events_of_the_old_one() {
    let cluster = cluster_with_acl("");
    let root = User::bootstrap(cluster.live());
    root.call("PUT", "/v1/namespace/shop", json!({}));
    submit(&root, "shop", "old", "true");
    root.call("DELETE", "/v1/job/old?namespace=shop&purge=true", Value::Null);
    until("the namespace is deleted", || root.call("DELETE", "/v1/namespace/shop", Value::Null).0 == 200);

    root.call("PUT", "/v1/namespace/shop", json!({}));
    let viewer = root.with_policy("viewer", r#"namespace "shop" { policy = "read" }"#);
    submit(&root, "shop", "new", "true");
    let query = "topic=Job&topic=Allocation&topic=Evaluation&namespace=shop&index=1";
    let events = Stream::open(cluster.live(), &viewer.token, query).until(|event| event["Key"] == "new");
    assert!(!json!(events).to_string().contains(r#""old""#), "{events:#?}");
}

#[test]
fn a_reader_resumes_at_the_next_leader() {
    let mut cluster = Cluster::of_servers(3, "");
    let put_pool = |cluster: &Cluster, name: &str| {
        until("a leader takes it", || {
            cluster.live().request("PUT", &format!("/v1/node/pool/{name}"), &[], b"{}").0 == 200
        })
    };
    for name in ["a", "b"] {
        put_pool(&cluster, name);
    }
    let first = Stream::open(cluster.live(), "", "topic=NodePool:a").until(|_| true)[0]["Index"].as_u64().unwrap();
    let leader = cluster.leader();
    cluster.agent(&leader).kill();
    put_pool(&cluster, "c");
    let query = format!("topic=NodePool&index={}", first + 1);
    let events = Stream::open(cluster.live(), "", &query).until(|event| event["Key"] == "c");
    assert_eq!([&events[0]["Key"], &events[1]["Key"]], ["b", "c"]);
}

/// A node with an awkward class, one job that runs, and one that fits nowhere.
fn measured_cluster() -> Cluster {
    let mut cluster = Cluster::new();
    let telemetry = "telemetry { publish_allocation_metrics = true }\n";
    cluster.add("solo", &[NO_ACL, telemetry, &server_block(1, ""), &client_block("node_class = \"a\\\"b\"")].concat());
    cluster.node_id("solo");
    let mut huge = shell_job("huge", "service", 3, "true");
    huge["Job"]["TaskGroups"][0]["Tasks"][0]["Resources"]["MemoryMB"] = 1_000_000.into();
    cluster.live().put("/v1/jobs", &huge);
    cluster.live().put("/v1/jobs", &shell_job("idle", "service", 2, "exec sleep 600"));
    cluster.await_allocs("idle", "running", 2);
    cluster
}

fn prometheus(cluster: &Cluster) -> String {
    cluster.cli(&["operator", "metrics", "-format=prometheus"]).ok()
}

#[test]
fn metrics_and_top_follow_the_work_and_say_what_it_waits_for() {
    let cluster = measured_cluster();
    let text = prometheus(&cluster);
    let figures = |name: &str, label: &str| -> Vec<_> {
        let lines = text.lines().filter(|line| line.starts_with(&format!("{name}{{")) && line.contains(label));
        lines.map(|line| line.rsplit(' ').next().unwrap()).collect()
    };
    assert_eq!(figures("nomad_nomad_job_summary_running", "job=\"idle\""), ["2"], "{text}");
    assert_eq!(figures("drover_waiting_copies", "job=\"huge\",namespace=\"default\",reason=\"memory\""), ["3"]);
    assert_eq!(figures("nomad_client_allocated_memory", "node_class=\"a\\\"b\""), ["32"]);
    assert_eq!(figures("nomad_client_allocs_memory_allocated", ""), ["16777216"; 2]);
    let gauges = cluster.live().get("/v1/metrics")["Gauges"].as_array().unwrap().clone();
    let blocked = gauges.iter().find(|gauge| gauge["Name"] == "nomad.nomad.blocked_evals.total_blocked").unwrap();
    assert_eq!((&blocked["Value"], &blocked["Labels"]), (&json!(1.0), &json!({"host": "solo"})));

    let top = cluster.cli(&["top"]).ok();
    assert!(top.contains("of 32.0 MiB") && top.contains("solo") && !top.contains("huge"), "{top}");
    assert!(cluster.cli(&["top", "idle"]).ok().contains("idle.g[1]"));
    let memory = &cluster.live().get("/v1/client/stats")["Memory"];
    assert!(0 < memory["Used"].as_u64().unwrap() && memory["Used"].as_u64() < memory["Total"].as_u64(), "{memory}");
}

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_the_metrics_and_the_example_alerts() {
    let cluster = measured_cluster();
    let text = prometheus(&cluster);
    let alerts = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/alerts.yml");
    fs::write(cluster.path("metrics"), &text).unwrap();
    let metrics = File::open(cluster.path("metrics")).unwrap();
    let verdict = Output::of(Command::new("promtool").args(["check", "metrics"]).stdin(metrics));
    // Some releases remark on one of Nomad's names, and exit 3 for it.
    let is_remark = |line: &str| line.ends_with("metric name should not include type 'summary'");
    assert!([0, 3].contains(&verdict.code) && verdict.text().lines().all(is_remark), "{verdict:#?}");
    Output::of(Command::new("promtool").args(["check", "rules", alerts])).ok();
    let rules = fs::read_to_string(alerts).unwrap();
    let words = rules.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    for name in words.filter(|word| word.starts_with("drover_") || word.starts_with("nomad_")) {
        assert!(text.contains(&format!("# TYPE {name} ")), "an alert uses {name}, which is no metric");
    }
}

#[test]
fn a_client_has_its_own_metrics_and_any_agents_log_can_be_followed() {
    let mut cluster = Cluster::of_servers(3, "");
    cluster.add_client("oak", "");
    let text = cluster.agent("oak").request("GET", "/v1/metrics?format=prometheus", &[], b"").1;
    assert!(text.contains("nomad_client_uptime{host=\"oak\"") && !text.contains("drover_raft"), "{text}");

    for (name, flag) in [("oak", "-node-id=oak"), ("server1", "-server-id=server1"), ("server2", "-server-id=server2")]
    {
        let _monitor = Running::start(&cluster, "monitor", &["monitor", "-json", flag]);
        let line = until_some("the agent's warning is heard", || {
            cluster.agent(name).signal(rustix::process::Signal::HUP);
            cluster.read("monitor").lines().find(|line| line.contains("SIGHUP")).map(str::to_owned)
        });
        assert_eq!(serde_json::from_str::<Value>(&line).unwrap()["@level"], "warn");
    }
}

#[test]
fn a_jobs_logs_are_merged_and_follow_a_replacement() {
    let cluster = Cluster::single("");
    cluster
        .live()
        .put("/v1/jobs", &shell_job("talk", "service", 2, "echo out $NOMAD_ALLOC_ID; echo err >&2; exec sleep 600"));
    let line = |alloc: &Value| {
        let id = alloc["ID"].as_str().unwrap();
        format!("{} {} | out {id}\n", alloc["Name"].as_str().unwrap(), &id[..8])
    };
    let first = cluster.await_allocs("talk", "running", 2);
    let mut following = Running::start(&cluster, "logs", &["job", "logs", "-f", "talk"]);
    let _events = Running::start(&cluster, "events", &["events", "talk"]);
    until("both are shown", || first.iter().all(|alloc| cluster.read("logs").contains(&line(alloc))));

    cluster.cli(&["alloc", "stop", "-detach", first[0]["ID"].as_str().unwrap()]).ok();
    let successor = until_some("a replacement", || cluster.allocs("talk").get(2).cloned());
    until("it is shown too", || cluster.read("logs").contains(&line(&successor)));
    let printed = cluster.cli(&["job", "logs", "-stdout", "talk"]);
    assert_eq!((printed.stdout, printed.stderr), (line(&first[1]) + &line(&successor), String::new()));
    assert!(cluster.cli(&["job", "logs", "-task=x", "talk"]).stderr.contains("talk has no task \"x\""));

    cluster.cli(&["job", "stop", "-detach", "talk"]).ok();
    assert!(until_some("it ends with the job", || following.0.try_wait().unwrap()).success());
    assert_eq!(cluster.read("logs").matches("| err\n").count(), 3);
    until("the events tell of it", || cluster.read("events").contains("talk is dead"));
    assert!(cluster.read("events").contains("is to stop: a user stopped it"));
}

#[test]
fn following_loses_and_repeats_nothing_when_the_agent_restarts() {
    let mut cluster = Cluster::single("");
    let count =
        format!("for n in $(seq 6000); do echo $n; echo $n >> {}; sleep 0.05; done", cluster.path("said").display());
    cluster.live().put("/v1/jobs", &shell_job("count", "service", 1, &count));
    cluster.await_allocs("count", "running", 1);
    let _logs = Running::start(&cluster, "logs", &["job", "logs", "-f", "count"]);
    let _events = Running::start(&cluster, "events", &["events", "count"]);
    let lines = |cluster: &Cluster, file| cluster.read(file).lines().count();
    until("both follow", || lines(&cluster, "logs") > 0 && lines(&cluster, "events") > 0);
    for _ in 0..2 {
        cluster.agent("solo").kill();
        let printed = lines(&cluster, "said") + 5;
        until("the task goes on alone", || lines(&cluster, "said") > printed);
        cluster.agent("solo").start();
        until("the log catches up", || lines(&cluster, "logs") > printed);
    }
    let shown = cluster.read("logs");
    assert!(shown.lines().zip(1..).all(|(line, number)| line.ends_with(&format!("| {number}"))), "{shown}");
    cluster.cli(&["job", "stop", "-detach", "count"]).ok();
    until("the events go on", || cluster.read("events").contains("count is dead"));
    let events = cluster.read("events");
    assert_eq!(["was submitted", "The task started"].map(|words| events.matches(words).count()), [1, 1], "{events}");
}

#[test]
fn events_show_what_goes_wrong_in_any_namespace_and_the_audit_log_follows_its_filters() {
    let mut cluster = Cluster::new();
    let filters = r#"audit {
      filter "whole" {
        endpoints  = ["/v1/namespace/*"]
        stages     = ["*"]
        operations = ["PUT"]
      }
      filter "half" { endpoints = ["*"] }
    }
    "#;
    cluster.add("solo", &[NO_ACL, filters, &server_block(1, ""), &client_block("")].concat());
    cluster.node_id("solo");
    let agent = cluster.live();
    agent.put("/v1/namespace/shop", &json!({}));
    let mut crash = shell_job("crash", "batch", 1, "exit 7");
    let mut huge = shell_job("huge", "service", 1, "true");
    crash["Job"]["TaskGroups"][0]["RestartPolicy"] = json!({"Attempts": 0, "Mode": "fail"});
    huge["Job"]["TaskGroups"][0]["Tasks"][0]["Resources"]["MemoryMB"] = 1_000_000.into();
    agent.put("/v1/jobs", &crash);
    agent.put("/v1/jobs?namespace=shop", &huge);
    agent.put("/v1/volume/host/create", &json!({"Volume": {"Name": "data", "Namespace": "shop", "PluginID": "mkdir"}}));
    for (args, words) in [
        (&["events"][..], "`drover why huge` says why [shop]"),
        (&["events", "crash"], "is failed: The task exited with code 7"),
        (&["events", "crush"], "there is no job \"crush\""),
        (&["events", "-topic=HostVolume"], "HostVolume data ("),
    ] {
        let _events = Running::start(&cluster, "events", args);
        until(words, || cluster.read("events").contains(words));
    }

    let audit_log = cluster.read("solo/data/audit/audit.log");
    assert!(
        audit_log.contains(r#"{"id":"shop"},"object":"volume data""#) && !audit_log.contains("/v1/namespace"),
        "{audit_log}"
    );
    assert!(agent.log().contains("audit.filter.half (without `stages` it matches nothing)"), "{}", agent.log());
}

#[test]
fn the_log_goes_to_its_file_too_and_an_agent_that_cannot_write_it_says_so_once() {
    let mut cluster = Cluster::new();
    let logs = cluster.path("logs");
    let taken = cluster.path("taken");
    let settings = |path: String| [NO_ACL, &format!("log_file = {path:?}\n"), &server_block(1, "")].concat();
    cluster.add("one", &(settings(format!("{}/", logs.display())) + "\nlog_rotate_bytes = 1\n"));
    let lines = || {
        let mut files: Vec<_> = fs::read_dir(&logs).into_iter().flatten().flatten().map(|file| file.path()).collect();
        files.sort();
        Vec::from_iter(files.iter().filter_map(|file| fs::read_to_string(file).ok()))
    };
    let log = || cluster.agents[0].log();
    until("each line has a file", || lines().len() > 2 && lines().iter().eq(log().split_inclusive('\n')));

    fs::create_dir(&taken).unwrap();
    let other = cluster.add("other", &settings(taken.display().to_string()));
    until("it leads", || other.log().contains("this server leads"));
    assert_eq!(other.log().matches("cannot write the `log_file`").count(), 1);
}

#[test]
fn the_audit_log_and_the_history_name_who_did_it_and_hold_no_secret() {
    const SECRET: &str = "a-value-that-stays-private";
    let cluster = cluster_with_acl("log_json = true\n");
    let root = User::bootstrap(cluster.live());
    let reader = root.with_policy("reader", r#"namespace "default" { policy = "read" }"#);
    let cli = |args: &[&str]| cluster.cli_as(&root.token, args).ok();
    cli(&["var", "put", "app", &format!("key={SECRET}")]);
    submit(&root, "default", "web", &format!("KEY={SECRET} exec sleep 600"));
    until("it runs", || root.column("/v1/allocations", "ClientStatus") == ["running"]);
    cli(&["alloc", "exec", "-job", "web", "echo", SECRET]);
    let mistake = ["alloc", "exec", "-job", "web", &format!("KEY={SECRET}"), "true"];
    cluster.cli_as(&root.token, &mistake);
    assert_eq!(reader.call("DELETE", "/v1/job/web", Value::Null).0, 403);
    assert_eq!(reader.status("/v1/nodes"), 403);
    root.call("DELETE", &format!("/v1/acl/token/{}", reader.token), Value::Null);
    assert!(cli(&["job", "history", "web"]).contains(" by Bootstrap Token ("));

    let audit_log = cluster.read("solo/data/audit/audit.log");
    let entries: Vec<Value> = audit_log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let entry = |end: &str| {
        let mut payloads = entries.iter().map(|entry| &entry["payload"]);
        payloads.find(|payload| payload["request"]["endpoint"].as_str().unwrap().ends_with(end)).unwrap()
    };
    assert_eq!([&entry("/jobs")["auth"]["name"], &entry("/jobs")["request"]["object"]], ["Bootstrap Token", "job web"]);
    assert_eq!(entry("/exec")["request"]["parameters"], json!({"program": "echo", "task": "t"}));
    for refused in [entry("/job/web"), entry("/nodes")] {
        assert_eq!(
            (&refused["auth"]["policies"], &refused["response"]["status_code"]),
            (&json!(["reader"]), &json!(403))
        );
    }
    assert!(!audit_log.contains("/v1/allocations"), "a read was recorded");

    cli(&["operator", "debug", "-duration=0s"]);
    let unpack = "tar -tzf drover-debug-*.tar.gz && tar -xzOf drover-debug-*.tar.gz";
    let archive = Output::of(Command::new("sh").args(["-c", unpack]).current_dir(cluster.path(""))).ok();
    assert!(archive.contains("server/solo.global/monitor.log") && archive.contains("\"JobID\": \"web\""), "{archive}");
    assert!(!archive.contains("missing.txt"), "{archive}");
    let log = cluster.live().log();
    assert!(log.lines().all(|line| serde_json::from_str::<Value>(line).unwrap()["@message"].is_string()));
    for text in [&audit_log, &archive, &log] {
        assert!(![SECRET, &root.token, &reader.token].iter().any(|secret| text.contains(secret)), "{text}");
    }
}

#[test]
fn an_enforced_audit_log_that_cannot_be_written_stops_changes() {
    let mut cluster = Cluster::new();
    cluster.write("blocked", "a file where the trail's folder should be");
    let sink = format!("sink \"file\" {{ path = {:?} }}", cluster.path("blocked/audit.log"));
    cluster.add("solo", &format!("{NO_ACL}{}audit {{\n enabled = true\n {sink}\n}}\n", server_block(1, "")));
    cluster.leader();
    let put = || cluster.live().request("PUT", "/v1/namespace/shop", &[], b"{}");
    assert!(put().1.starts_with("nothing was done, since the audit trail cannot be written"));
    assert_eq!(cluster.live().request("GET", "/v1/namespace/shop", &[], b"").0, 404);

    fs::remove_file(cluster.path("blocked")).unwrap();
    assert_eq!(put().0, 200);
    let stage = |line| serde_json::from_str::<Value>(line).unwrap()["payload"]["stage"].clone();
    let audit_log = cluster.read("blocked/audit.log");
    assert_eq!(audit_log.lines().map(stage).collect::<Vec<_>>(), ["OperationReceived", "OperationComplete"]);
}
