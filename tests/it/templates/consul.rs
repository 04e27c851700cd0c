//! Templates that read a real Consul.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use serde_json::{Value, json};

use crate::support::consul::{Consul, TOKEN};
use crate::support::daemon::Daemon;
use crate::support::http::serve_canned;
use crate::support::jobs::{alloc_dir, await_alloc, await_event, await_why};
use crate::support::jobspec::{IDLE, NO_RETRIES, job, shell_job, task, template};
use crate::support::{Cluster, fresh_ip, single_with, until};

const PLANTED: &str = "pl4nted-in-consul";

fn put(consul: &Consul, key: &str, value: &str) {
    until("Consul takes the key", || consul.call("PUT", &format!("kv/{key}"), value).is_some());
}

/// Stands between an agent and Consul, and counts the blocking queries that wait. An idle connection is not one.
struct WatchCounter {
    address: SocketAddr,
    /// Each waiting query holds a clone.
    waiting: Arc<()>,
}

impl WatchCounter {
    fn before(consul: &Consul) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let counter = Self { address: listener.local_addr().unwrap(), waiting: Arc::new(()) };
        let waiting = Arc::downgrade(&counter.waiting);
        let upstream = format!("{}:8500", consul.ip);
        thread::spawn(move || {
            for agent in listener.incoming().flatten() {
                let Ok(consul) = TcpStream::connect(&upstream) else { return };
                let query = Arc::new(Mutex::new(None));
                let waiting = waiting.clone();
                let answered = query.clone();
                relay(&agent, &consul, move |request| {
                    *query.lock().unwrap() = waiting.upgrade().filter(|_| request.contains("index="));
                });
                relay(&consul, &agent, move |_| *answered.lock().unwrap() = None);
            }
        });
        counter
    }

    fn watches(&self) -> usize {
        Arc::strong_count(&self.waiting) - 1
    }
}

/// Copies one direction of a connection on a thread of its own, and closes both directions at its end.
fn relay(from: &TcpStream, to: &TcpStream, observe: impl Fn(&str) + Send + 'static) {
    let [mut from, mut to] = [from, to].map(|stream| stream.try_clone().unwrap());
    thread::spawn(move || {
        let mut buffer = [0; 4096];
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            observe(&String::from_utf8_lossy(&buffer[..count]));
            to.write_all(&buffer[..count]).ok();
        }
        to.shutdown(Shutdown::Both).ok();
    });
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
    let counter = WatchCounter::before(&consul);
    let cluster = single_with(&format!("consul {{ address = \"{}\" }}\n", counter.address));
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
    until("one watch", || counter.watches() == 1);
    put(&consul, "late", "now");
    until("all have run", || cluster.read("order").lines().count() == 1 + waiting_jobs.len());
    assert_eq!(cluster.read("order").lines().skip(1).collect::<Vec<_>>(), waiting_jobs);
    until("no watch", || counter.watches() == 0);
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

/// Runs the job `j`, whose task writes the rendered `data` to the file `got`.
fn render_to_file(cluster: &Cluster, data: &str) {
    let script = format!("cat local/f > @DIR@/got; {IDLE}");
    let pace = "update { min_healthy_time = \"0s\" }";
    cluster.run_job(&job("service", &[pace, &task("t", &script, &template(data, "local/f", ""))]));
}

#[test]
#[ignore = "needs consul"]
fn a_list_that_acls_have_emptied_is_reported_until_the_token_may_read_it() {
    const OWN: &str = "11111111-1111-4111-8111-111111111111";
    let acl =
        format!("acl {{ enabled = true default_policy = \"deny\" tokens {{ master = {TOKEN:?} agent = {TOKEN:?} }} }}");
    let consul = Consul::start(fresh_ip(), &format!("node_name = \"oak\" primary_datacenter = \"dc1\" {acl}"));
    let policy = |rules: &str| {
        let rules =
            format!("agent_prefix \"\" {{ policy = \"read\" }} service_prefix \"\" {{ policy = \"write\" }} {rules}");
        json!({"Name": "node", "Rules": rules}).to_string()
    };
    let created: Value = serde_json::from_str(&consul.call("PUT", "acl/policy", &policy("")).unwrap()).unwrap();
    consul.call("PUT", "acl/token", &json!({"SecretID": OWN, "Policies": [{"Name": "node"}]}).to_string()).unwrap();
    consul.call("PUT", "agent/service/register", &json!({"Name": "db", "Port": 5432}).to_string()).unwrap();
    put(&consul, "app/a", "1");
    put(&consul, "nothing-for-us", "1");
    let cluster = single_with(&consul.block().replace('}', &format!("\n token = {OWN:?}\n}}")).replace('{', "{\n"));

    let data = r#"{{ len (ls "app") }} {{ len (service "db") }} {{ len nodes }} {{ len (service "none") }} {{ len (ls "no") }}"#;
    render_to_file(&cluster, data);
    for input in ["Consul folder \"app\"", "Consul service \"db\"", "Consul's list of nodes"] {
        await_why(&cluster, &format!("access to {input} is denied: Consul has filtered its answer by ACLs"));
    }
    assert_eq!(cluster.read("got"), "");
    let enough =
        r#"key_prefix "app/" { policy = "read" } key_prefix "no/" { policy = "read" } node "oak" { policy = "read" }"#;
    consul.call("PUT", &format!("acl/policy/{}", created["ID"].as_str().unwrap()), &policy(enough)).unwrap();
    until("it runs", || cluster.read("got") == "1 1 1 0 0");
}

#[test]
fn a_list_that_consul_marks_as_filtered_is_not_rendered() {
    let address = serve_canned(|request| match request.split(' ').nth(1).unwrap() {
        path if path.starts_with("/v1/kv/app/") => {
            let head = "200 OK\r\nX-Consul-Index: 5\r\nX-Consul-Results-Filtered-By-ACLs: true";
            (head.into(), json!([{"Key": "app/a", "Value": "MQ=="}]).to_string())
        }
        _ => ("200 OK".into(), "{}".into()),
    });
    let cluster = single_with(&format!("consul {{ address = \"{address}\" }}\n"));
    render_to_file(&cluster, r#"{{ len (tree "app") }}"#);
    await_why(&cluster, "Consul has filtered its answer by ACLs: the token needs `key:read`");
}

#[test]
#[ignore = "needs consul"]
fn a_name_that_is_no_folder_lists_the_keys_that_begin_with_it() {
    let consul = Consul::start(fresh_ip(), "");
    let cluster = single_with(&consul.block());
    put(&consul, "web_a", "1");
    render_to_file(&cluster, r#"{{ range tree "web" }}{{ .Key }}={{ .Value }} {{ end }}{{ len (tree "web/") }}"#);
    until("the prefix is listed", || cluster.read("got") == "_a=1 0");
    put(&consul, "web/b", "2");
    until("the folder is listed", || cluster.read("got") == "b=2 1");
}

#[test]
#[ignore = "needs consul"]
fn a_template_is_rendered_while_consul_has_no_leader_unless_max_stale_forbids_it() {
    let consul = Consul::start(fresh_ip(), "autopilot { server_stabilization_time = \"1ms\" }");
    let other = fresh_ip();
    put(&consul, "word", "kept");
    let dir = tempfile::tempdir().unwrap();
    let data = format!("-data-dir={}", dir.path().display());
    let second = Daemon::start(
        "consul",
        &[
            "agent",
            "-server",
            "-node=other",
            &data,
            "-bind",
            &other,
            "-client",
            &other,
            "-retry-join",
            &consul.ip,
            "-hcl",
            "disable_update_check = true",
        ],
    );
    until("both vote", || {
        consul
            .call("GET", "operator/raft/configuration", "")
            .is_some_and(|all| all.matches("\"Voter\": true").count() == 2)
    });
    drop(second);
    until("there is no leader", || {
        consul.call("GET", "status/leader", "").is_some_and(|leader| leader.trim() == "\"\"")
    });

    let cluster = single_with(&consul.block());
    render_to_file(&cluster, r#"{{ key "word" }}"#);
    until("it runs", || cluster.read("got") == "kept");
    let strict = single_with(&format!("{}client {{\n template {{ max_stale = \"1ms\" }}\n}}\n", consul.block()));
    render_to_file(&strict, r#"{{ key "word" }}"#);
    await_why(&strict, "Consul key \"word\" cannot be fetched");
}
