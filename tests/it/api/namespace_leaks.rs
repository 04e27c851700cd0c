//! A marker in every name and value of one namespace, and a search for it in all that another's callers can obtain.

use std::collections::BTreeSet;
use std::io::Read;
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::acl::{User, cluster_with_acl};
use crate::support::http::http_config;
use crate::support::jobspec::shell_job;
use crate::support::{Cluster, Output, client_block, fresh_ip, until, until_some};

const MARKER: &str = "planted";
/// The marker in the node's meta, reading which needs `node:read`.
const NODE_MARKER: &str = "stamped";
const THEIRS: &str = "planted-namespace";
const OURS: &str = "shop";
const TASK_METRICS: &str = "telemetry { publish_allocation_metrics = true }\n";
const TOPICS: [&str; 8] = ["*", "Job", "Allocation", "Evaluation", "Deployment", "Service", "Node", "HostVolume"];
const WRITER: &str = r#"
namespace "shop" {
  policy = "write"
  variables {
    path "*" { capabilities = ["read", "list", "write"] }
  }
}
host_volume "*" { policy = "write" }
"#;

/// A job with the marker in all that can be named.
const THEIR_JOB: &str = r#"
job "planted-job" {
  namespace = "planted-namespace"
  meta { planted-key = "planted-meta" }
  group "planted-group" {
    scaling {
      max = 3
      policy { planted-policy = "planted-value" }
    }
    network {
      port "planted_port" {}
    }
    service {
      name     = "planted-service"
      provider = "nomad"
      port     = "planted_port"
      tags     = ["planted-tag"]
    }
    task "planted-task" {
      driver = "raw_exec"
      env { PLANTED = "planted-env" }
      config {
        command = "/bin/sh"
        args    = ["-c", "echo planted-output; exec sleep 600"]
      }
      template {
        data        = "{{ with nomadVar \"nomad/jobs/planted-job\" }}{{ .planted_item }}{{ end }}"
        destination = "local/planted-file"
      }
      action "planted-action" { command = "planted-command" }
    }
  }
}
"#;

fn cli(cluster: &Cluster, user: &User, args: &[&str]) -> Output {
    cluster.cli_as(&user.token, args)
}

fn job_in(namespace: &str, name: &str, kind: &str, memory: u32) -> Value {
    let mut job = shell_job(name, kind, 1, "echo $NOMAD_TOKEN; exec sleep 600");
    job["Job"]["Namespace"] = namespace.into();
    job["Job"]["TaskGroups"][0]["Tasks"][0]["Resources"]["MemoryMB"] = memory.into();
    job
}

fn running(root: &User, namespace: &str, job: &str) -> Value {
    let path = format!("/v1/job/{job}/allocations?namespace={namespace}");
    until_some("it runs", || Some(root.get(&path)[0].clone()).filter(|alloc| alloc["ClientStatus"] == "running"))
}

fn await_blocked(root: &User, namespace: &str, job: &str) {
    let path = format!("/v1/job/{job}/evaluations?namespace={namespace}");
    until("it waits", || root.column(&path, "Status").contains(&"blocked".into()));
}

/// What a request may name, each with the namespace to ask in.
type Subjects = Vec<(String, &'static str)>;

fn ids_of(alloc: &Value, namespace: &'static str) -> Subjects {
    ["ID", "EvalID", "DeploymentID"].map(|field| (alloc[field].as_str().unwrap().to_owned(), namespace)).into()
}

/// Fills their namespace, and leaves a job of theirs waiting for the node, which is then kept for it.
fn plant(cluster: &Cluster, root: &User) -> Subjects {
    root.ok("PUT", "/v1/namespace", json!({"Name": THEIRS, "Description": MARKER, "Meta": {MARKER: MARKER}}));
    root.with_policy("planted-policy", &format!("namespace {THEIRS:?} {{ policy = \"write\" }}"));
    let items = json!({"Items": {"planted_item": "planted-secret"}});
    root.ok("PUT", &format!("/v1/var/nomad/jobs/planted-job?namespace={THEIRS}"), items);
    cluster.write("volume.hcl", &format!("type = \"host\"\nname = \"planted-volume\"\nnamespace = {THEIRS:?}"));
    cli(cluster, root, &["volume", "create", "volume.hcl"]).ok();
    cluster.write("theirs.hcl", THEIR_JOB);
    cli(cluster, root, &["job", "run", "-detach", "theirs.hcl"]).ok();
    let alloc = running(root, THEIRS, "planted-job");
    until("it serves", || !root.column(&format!("/v1/service/planted-service?namespace={THEIRS}"), "ID").is_empty());
    root.ok("PUT", "/v1/jobs", job_in(THEIRS, "planted-busy", "batch", 10_000));
    running(root, THEIRS, "planted-busy");
    root.ok("PUT", "/v1/jobs", job_in(THEIRS, "planted-large", "batch", 12_000));
    await_blocked(root, THEIRS, "planted-large");

    let mut subjects = ids_of(&alloc, OURS);
    for list in ["/v1/volumes", "/v1/scaling/policies"] {
        let id = root.column(&format!("{list}?namespace={THEIRS}"), "ID").remove(0);
        subjects.extend([(id.clone(), OURS), (id, THEIRS)]);
    }
    let names = ["planted-job", "planted-service", "nomad/jobs/planted-job", "planted-policy", THEIRS];
    subjects.extend(names.map(|name| (name.to_owned(), THEIRS)));
    subjects.push(("planted-service".into(), "*"));
    subjects
}

/// The answer, or as much of a stream as comes within a second.
fn fetch(agent: &ureq::Agent, user: &User, method: &str, target: &str, body: &Value) -> String {
    let request = ureq::http::Request::builder().method(method).uri(user.agent.url() + target);
    let body = if body.is_null() { String::new() } else { body.to_string() };
    let answer = agent.run(request.header("X-Nomad-Token", &user.token).body(body).unwrap()).unwrap();
    let mut bytes = format!("{:?}", answer.headers()).into_bytes();
    answer.into_body().into_reader().read_to_end(&mut bytes).ok();
    String::from_utf8_lossy(&bytes).to_lowercase()
}

/// Asks each route of `method` about each subject. Returns the text around each marker that was not in the request.
fn sweep(user: &User, method: &str, subjects: &Subjects, bodies: &[Value], markers: &[&str]) -> BTreeSet<String> {
    let mut targets = Vec::new();
    for (_, path) in drover_api::routes().filter(|route| route.0 == method) {
        match path.split(['{', '}']).collect::<Vec<_>>()[..] {
            [before, _, after] => {
                let named = subjects
                    .iter()
                    .map(|(subject, namespace)| (format!("{before}{subject}{after}"), &**subject, *namespace));
                targets.extend(named.map(|(path, subject, namespace)| (path + "?", subject, namespace)));
            }
            _ => targets.extend([OURS, "*", THEIRS].map(|namespace| (format!("{path}?"), "", namespace))),
        }
    }
    if method == "GET" {
        targets.extend(TOPICS.map(|topic| (format!("/v1/event/stream?topic={topic}&index=1&"), "", "*")));
        targets.extend(["/v1/metrics?format=prometheus&", "/ui/search?q=plant&"].map(|path| (path.into(), "", "*")));
    }
    let config = http_config().http_status_as_error(false).max_redirects(0);
    let agent = config.timeout_recv_body(Some(Duration::from_secs(1))).build().new_agent();
    let mut found = BTreeSet::new();
    for (path, subject, namespace) in targets {
        let target = format!("{path}namespace={namespace}");
        // A body is refused where the path names something else, so only the first is worth sending there.
        for body in bodies.iter().take(if subject.is_empty() { usize::MAX } else { 1 }) {
            let mut text = fetch(&agent, user, method, &target, body);
            for sent in
                [subject, &subject.replace('/', "%2f"), namespace].into_iter().filter(|name| name.contains(MARKER))
            {
                text = text.replace(sent, "");
            }
            if let Some(at) = markers.iter().find_map(|marker| text.find(marker)) {
                let around = &text[text.floor_char_boundary(at.saturating_sub(80))..text.floor_char_boundary(at + 60)];
                found.insert(format!("{method} {target}: {around}"));
            }
        }
    }
    found
}

#[test]
fn no_route_shows_another_namespace_or_node_meta() {
    let cluster = cluster_with_acl(&[TASK_METRICS, "client {\n meta { customer = \"stamped-meta\" }\n}\n"].concat());
    let root = User::bootstrap(cluster.live());
    root.ok("PUT", "/v1/namespace", json!({"Name": OURS}));
    let mut web = job_in(OURS, "web", "service", 16);
    web["Job"]["Spreads"] = json!([{"Attribute": "${meta.customer}", "Weight": 50}]);
    web["Job"]["TaskGroups"][0]["Tasks"][0]["Identity"] = json!({"Env": true});
    root.ok("PUT", "/v1/jobs", web);
    let own = running(&root, OURS, "web");
    let logs = ["alloc", "logs", "-namespace", OURS, own["ID"].as_str().unwrap()];
    let identity =
        until_some("its identity", || Some(cli(&cluster, &root, &logs).stdout).filter(|log| log.ends_with('\n')));

    let mut subjects = plant(&cluster, &root);
    let small = job_in(OURS, "small", "batch", 16);
    let mut picky = job_in(OURS, "picky", "service", 16);
    // One letter from the node's value, so that it would be suggested.
    picky["Job"]["Constraints"] = json!([{"LTarget": "${meta.customer}", "Operand": "=", "RTarget": "stomped-meta"}]);
    for job in [&small, &picky] {
        root.ok("PUT", "/v1/jobs", job.clone());
        await_blocked(&root, OURS, job["Job"]["ID"].as_str().unwrap());
    }
    subjects.extend(ids_of(&own, OURS));
    subjects.extend(
        ["web", "small", "picky", "default", own["NodeID"].as_str().unwrap()].map(|subject| (subject.into(), OURS)),
    );

    // The same search finds both markers for a caller who may see them.
    let few = subjects.iter().filter(|(subject, _)| ["small", "picky"].contains(&&**subject)).cloned().collect();
    let shown = sweep(&root, "GET", &few, &[Value::Null], &[MARKER, NODE_MARKER]);
    for start in ["/v1/job/small/why", "/v1/job/picky/why", "/v1/evaluations", "/v1/metrics", "/v1/event", "/ui/jobs?"]
    {
        assert!(shown.iter().any(|line| line.starts_with(&format!("GET {start}"))), "{start}: {shown:#?}");
    }

    let readers =
        ["node", "agent", "operator", "node_pool \"*\""].map(|block| format!("{block} {{ policy = \"read\" }}\n"));
    let callers = [
        (User::new(root.agent, identity.trim().into()), &[MARKER, NODE_MARKER][..]),
        (root.with_policy("writer", WRITER), &[MARKER, NODE_MARKER]),
        (root.with_policy("watcher", &(readers.concat() + WRITER)), &[MARKER]),
    ];
    assert_eq!(callers[0].0.status("/v1/services?namespace=*"), 200, "a task has its own namespace's services");
    let searches = [json!({"Context": "all", "Prefix": "plant"}), json!({"Context": "all", "Text": "plant"})];
    let bodies = [&[small][..], &searches].concat();
    let mut found = BTreeSet::new();
    // Reads come first, since the other methods change the callers' own jobs.
    for (method, bodies) in
        [("GET", &[Value::Null][..]), ("PUT", &bodies), ("PATCH", &bodies), ("DELETE", &[Value::Null])]
    {
        for (user, markers) in &callers {
            found.extend(sweep(user, method, &subjects, bodies, markers));
        }
    }
    assert_eq!(found, BTreeSet::new());
    let plan = callers[1].0.ok("PUT", "/v1/job/picky/plan", picky).to_string();
    assert!(plan.contains("meta.customer") && !plan.contains(NODE_MARKER), "{plan}");

    cli(&cluster, &root, &["operator", "snapshot", "save", "backup"]).ok();
    let backup = std::fs::read(cluster.path("backup")).unwrap();
    assert!(!String::from_utf8_lossy(&backup).contains(MARKER), "a backup is encrypted");
}

#[test]
fn a_filter_tests_only_what_the_token_may_read() {
    let cluster = cluster_with_acl("");
    let root = User::bootstrap(cluster.live());
    let mut job = shell_job("pay", "service", 0, "true");
    job["Job"]["Meta"] = json!({"team": "bank"});
    job["Job"]["TaskGroups"][0]["Tasks"][0]["Env"] = json!({"PASSWORD": "plum"});
    root.ok("PUT", "/v1/jobs", job);
    let lister = root.with_policy("lister", r#"namespace "default" { capabilities = ["list-jobs"] }"#);
    let guess = |word: &str| format!("/v1/jobs?filter=TaskGroups.0.Tasks.0.Env.PASSWORD=={word}");
    assert_eq!([root.column(&guess("plum"), "ID").len(), root.column(&guess("pear"), "ID").len()], [1, 0]);
    assert_eq!([lister.status(&guess("plum")), lister.status(&guess("pear"))], [400, 400]);
    assert_eq!(lister.column("/v1/jobs?filter=Meta.team==bank", "ID"), ["pay"]);
}

#[test]
fn a_clients_metrics_name_only_the_jobs_that_the_token_may_list() {
    let mut cluster = cluster_with_acl("");
    let root = User::bootstrap(cluster.live());
    let token = root.token.clone();
    let intro_token = root.ok("PUT", "/v1/acl/identity/client-introduction-token", json!({}))["JWT"].take();
    let settings = client_block(&format!("servers = [{:?}]", cluster.live().ip));
    let client = cluster.prepare("far", fresh_ip(), &(settings + TASK_METRICS));
    client.set_intro_token(intro_token.as_str().unwrap());
    client.start();
    let root = User::new(cluster.live(), token);
    for (namespace, name) in [(OURS, "web"), (THEIRS, "planted-job")] {
        root.ok("PUT", "/v1/namespace", json!({"Name": namespace}));
        root.ok("PUT", "/v1/jobs", job_in(namespace, name, "system", 16));
    }
    let scraper = root.with_policy("scraper", &format!("agent {{ policy = \"read\" }}\n{WRITER}"));
    let scrape =
        |user: &User| User::new(&cluster.agents[1], user.token.clone()).call("GET", "/v1/metrics", Value::Null).1;
    until("both are measured", || [MARKER, OURS].iter().all(|name| scrape(&root).contains(name)));
    let metrics = scrape(&scraper);
    assert!(metrics.contains(OURS) && !metrics.contains(MARKER), "{metrics}");
}

#[test]
fn a_stream_ends_with_the_identity_that_opened_it() {
    let cluster = cluster_with_acl("");
    let root = User::bootstrap(cluster.live());
    cluster.write("logs.hcl", r#"namespace "default" { capabilities = ["read-logs"] }"#);
    cli(&cluster, &root, &["acl", "policy", "apply", "-namespace=default", "logs", "logs.hcl"]).ok();
    root.ok("PUT", "/v1/jobs", shell_job("talker", "service", 1, "echo hello; exec sleep 600"));
    let talker = running(&root, "default", "talker");
    let logs_of =
        |alloc: &Value| format!("/v1/client/fs/logs/{}?task=t&type=stdout&plain=true", alloc["ID"].as_str().unwrap());
    let mut reader = job_in("default", "reader", "service", 16);
    reader["Job"]["TaskGroups"][0]["Tasks"][0]["Identity"] = json!({"Env": true});
    root.ok("PUT", "/v1/jobs", reader);
    let own_logs = logs_of(&running(&root, "default", "reader"));
    let identity = until_some("its identity", || {
        Some(root.call("GET", &own_logs, Value::Null).1).filter(|log| log.ends_with('\n'))
    });

    let config = http_config().timeout_global(Some(Duration::from_secs(120)));
    let request = config.build().new_agent().get(format!("{}{}&follow=true", root.agent.url(), logs_of(&talker)));
    let mut stream = request.header("X-Nomad-Token", identity.trim()).call().unwrap().into_body().into_reader();
    stream.read_exact(&mut [0; "hello".len()]).unwrap();
    let reading = std::thread::spawn(move || stream.read_to_end(&mut Vec::new()).ok());
    root.ok("DELETE", "/v1/job/reader", Value::Null);
    until("the stream ends", || reading.is_finished());
}

#[test]
#[ignore = "needs root and dig"]
fn neither_dns_nor_a_tasks_proc_and_sys_show_another_namespace() {
    let cluster = cluster_with_acl("dns { enabled = true }\n");
    let root = User::bootstrap(cluster.live());
    root.ok("PUT", "/v1/namespace", json!({"Name": OURS}));
    let mut web = job_in(OURS, "web", "service", 64);
    web["Job"]["TaskGroups"][0]["Tasks"][0]["Driver"] = "exec".into();
    root.ok("PUT", "/v1/jobs", web);
    let own = running(&root, OURS, "web");
    plant(&cluster, &root);
    let theirs = running(&root, THEIRS, "planted-job");

    let script = "find /proc /sys; cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ /proc/[0-9]*/cgroup \
                  /proc/[0-9]*/mountinfo /proc/net/unix /proc/locks; true";
    let exec = ["alloc", "exec", "-namespace", OURS, "-task=t", own["ID"].as_str().unwrap(), "sh", "-c", script];
    let seen = cli(&cluster, &root, &exec).ok();
    assert!(seen.contains("/proc/1/cmdline"), "{seen}");
    let their_id = &theirs["ID"].as_str().unwrap()[..8];
    let leaks = seen.lines().filter(|line| line.contains(MARKER) || line.contains(their_id));
    assert_eq!(Vec::from_iter(leaks), [""; 0]);

    let server = format!("@{}", cluster.live().ip);
    for kind in ["A", "SRV"] {
        let name = format!("planted-service.service.{THEIRS}.drover");
        let answer =
            Output::of(std::process::Command::new("dig").args([&server, "-r", "-p", "4653", &name, kind])).ok();
        assert!(answer.contains("status: NXDOMAIN"), "{answer}");
    }
}
