//! Who may do what: tokens, policies, roles and namespaces, on real agents.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};

use serde_json::{Value, json};

use crate::support::acl::{User, cluster_with_acl};
use crate::support::http::RawRequest;
use crate::support::jobspec::shell_job;
use crate::support::{Agent, Cluster, fresh_ip, server_block, until, until_some};

/// Makes the namespace, runs a job `api` in it, and returns its running allocation.
fn run_in(user: &User, namespace: &str) -> Value {
    user.ok("PUT", "/v1/namespace", json!({"Name": namespace}));
    user.ok("PUT", "/v1/jobs", job_in(namespace));
    let allocs = format!("/v1/job/api/allocations?namespace={namespace}");
    until_some("it runs", || Some(user.get(&allocs)[0].clone()).filter(|alloc| alloc["ClientStatus"] == "running"))
}

fn job_in(namespace: &str) -> Value {
    let mut job = shell_job("api", "service", 1, "echo ready; exec sleep 600");
    job["Job"]["Namespace"] = namespace.into();
    job["Job"]["TaskGroups"][0]["Scaling"] = json!({"Max": 9});
    job
}

/// The manual's endpoints as `METHOD PATH`. A test of the API's own keeps that list complete.
fn endpoints() -> impl Iterator<Item = &'static str> {
    let cells =
        include_str!("../../../docs/api.md").lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next());
    cells.filter(|cell| cell.contains(" /v1/"))
}

/// The endpoints that do not refuse `user`, when each is aimed at `alloc` and what belongs to it.
fn reach(user: &User, alloc: &Value, policy: &Value, accessor: &str) -> BTreeSet<&'static str> {
    let of = |field: &str| alloc[field].as_str().unwrap();
    let subjects = [
        ("{job}", of("JobID")),
        ("{alloc}", of("ID")),
        ("{eval}", of("EvalID")),
        ("{deployment}", of("DeploymentID")),
        ("{node}", of("NodeID")),
        ("{policy}", policy["ID"].as_str().unwrap()),
        ("{pool}", "default"),
        ("{name}", of("Namespace")),
        ("{token}", accessor),
        ("{role}", accessor),
        ("{id}", accessor),
        ("{name/id}", "web/1"),
        ("{job/versions/tag}", "web/versions/good"),
    ];
    let reaches = |endpoint: &&str| {
        let (method, path) = endpoint.split_once(' ').unwrap();
        let path = subjects.iter().fold(path.to_owned(), |path, (name, value)| path.replace(name, value));
        let body = match path.as_str() {
            _ if method != "PUT" => Value::Null,
            "/v1/search" => json!({"Context": "jobs"}),
            "/v1/search/fuzzy" => json!({"Context": "jobs", "Text": "api"}),
            "/v1/node/pools" | "/v1/node/pool" => json!({"Name": "gpu"}),
            _ => job_in(of("Namespace")),
        };
        // The header makes this a caller from elsewhere, as far as `acl bootstrap` goes.
        let headers = [("X-Nomad-Token", user.token.as_str()), ("X-Forwarded-For", "127.0.0.1")];
        let body = if body.is_null() { String::new() } else { body.to_string() };
        // The log level does not exist, so a monitor that is allowed fails at once and does not stream.
        user.agent
            .request(method, &format!("{path}?namespace={}&log_level=none", of("Namespace")), &headers, body.as_bytes())
            .0
            != 403
    };
    endpoints().filter(reaches).collect()
}

#[test]
fn every_endpoint_refuses_no_token_the_wrong_namespace_and_a_readers_writes() {
    let cluster = cluster_with_acl("");
    let root = User::bootstrap(cluster.live());
    let alloc = run_in(&root, "bank");
    let accessor = root.get("/v1/acl/token/self")["AccessorID"].as_str().unwrap().to_owned();
    let policy = root.get("/v1/scaling/policies?namespace=bank")[0].clone();
    let reach = |user: &User| reach(user, &alloc, &policy, &accessor);

    let open = BTreeSet::from(["GET /v1/status/leader", "GET /v1/agent/health", "GET /v1/agent/ca"]);
    assert_eq!(reach(&User::new(root.agent, String::new())), open);
    assert_eq!(reach(&User::new(root.agent, accessor.clone())), open, "an accessor is no secret");

    let mut any_token = open;
    any_token.insert("GET /v1/vars");
    any_token.insert("PUT /v1/acl/token/onetime");
    any_token.insert("GET /v1/openapi.json");
    any_token.extend(["GET /v1/status/peers", "GET /v1/regions", "GET /v1/namespaces", "GET /v1/node/pools"]);
    any_token.extend([
        "GET /v1/acl/token/self",
        "GET /v1/acl/policies",
        "GET /v1/acl/policy/self",
        "GET /v1/acl/roles",
    ]);
    root.ok("PUT", "/v1/namespace/shop", json!({}));
    let neighbour = root.with_policy("neighbour", r#"namespace "shop" { policy = "write" }"#);
    assert_eq!(reach(&neighbour), any_token);

    let mut reading = any_token;
    let of_work = [
        "GET /v1/job",
        "GET /v1/allocation",
        "GET /v1/evaluation",
        "GET /v1/deployment",
        "GET /v1/volume",
        "GET /v1/service",
    ];
    reading.extend(endpoints().filter(|endpoint| of_work.iter().any(|start| endpoint.starts_with(start))));
    reading.extend(["GET /v1/client/allocation/{alloc}/checks", "GET /v1/client/allocation/{alloc}/stats"]);
    reading.extend(["GET /v1/client/allocation/{alloc}/ports", "GET /v1/usage", "PUT /v1/search/fuzzy"]);
    reading.extend(["GET /v1/scaling/policies", "GET /v1/scaling/policy/{policy}"]);
    reading.remove("GET /v1/job/{job}/action");
    reading.remove("GET /v1/volume/host/{id}/export");
    reading.extend(["GET /v1/namespace/{name}", "PUT /v1/search", "PUT /v1/jobs/parse", "PUT /v1/validate/job"]);
    assert_eq!(reach(&root.with_policy("reader", r#"namespace "bank" { policy = "read" }"#)), reading);

    let mut watching = reading;
    watching.extend(endpoints().filter(|endpoint| endpoint.starts_with("GET /v1/node")));
    watching.extend(["GET /v1/client/metadata", "GET /v1/agent/self", "GET /v1/agent/members"]);
    watching.extend(["GET /v1/metrics", "GET /v1/agent/monitor", "GET /v1/client/stats"]);
    watching.extend(["GET /v1/operator/scheduler/configuration", "GET /v1/operator/autopilot/health"]);
    watching.insert("GET /v1/agent/servers");
    let blocks = [r#"namespace "*""#, r#"node_pool "*""#, "node", "agent", "operator"];
    let rules = blocks.map(|block| format!("{block} {{ policy = \"read\" }}\n")).concat();
    assert_eq!(reach(&root.with_policy("watcher", &rules)), watching);

    // Compare only these fields, since a deployment may have marked the allocation healthy meanwhile.
    let stable_fields =
        |alloc: &Value| ["ID", "JobVersion", "DesiredStatus", "TaskStates"].map(|field| alloc[field].clone());
    let now = root.get("/v1/job/api/allocations?namespace=bank");
    assert_eq!(
        Vec::from_iter(now.as_array().unwrap().iter().map(stable_fields)),
        [stable_fields(&alloc)],
        "nothing was touched"
    );
}

#[test]
fn lists_and_searches_show_only_what_the_token_may_see() {
    let cluster = cluster_with_acl("");
    let root = User::bootstrap(cluster.live());
    let shop = run_in(&root, "shop");
    let _bank = run_in(&root, "bank");
    let rules =
        "namespace \"*\" { policy = \"read\" }\nnamespace \"b*\" { policy = \"deny\" }\nnode { policy = \"read\" }";
    let user = root.with_policy("viewer", rules);

    let on_node = format!("/v1/node/{}/allocations", shop["NodeID"].as_str().unwrap());
    for list in ["/v1/jobs?namespace=*", "/v1/allocations?namespace=*", "/v1/evaluations?namespace=*", &on_node] {
        assert_eq!(user.column(list, "Namespace"), ["shop"], "{list}");
        assert_eq!(root.column(list, "Namespace").len(), 2, "{list}");
    }
    assert_eq!(user.column("/v1/namespaces", "Name"), ["default", "shop"]);
    let found = user.ok("PUT", "/v1/search?namespace=*", json!({"Context": "all"}))["Matches"].clone();
    assert_eq!((&found["allocs"], &found["jobs"]), (&json!([shop["ID"]]), &json!(["api"])));
    assert_eq!((&found["namespaces"], &found["node_pools"]), (&json!(["default", "shop"]), &json!([])));
    let found =
        user.ok("PUT", "/v1/search/fuzzy?namespace=*", json!({"Context": "all", "Text": "PI"}))["Matches"].clone();
    assert_eq!(found["jobs"], json!([{"ID": "api", "Scope": ["shop", "api"]}]));
    assert_eq!(found["allocs"], json!([{"ID": "api.g[0]", "Scope": ["shop", shop["ID"]]}]));
}

#[test]
fn a_job_is_checked_in_the_namespace_that_it_lands_in() {
    let cluster = cluster_with_acl("");
    let root = User::bootstrap(cluster.live());
    let alloc = run_in(&root, "shop");
    root.ok("PUT", "/v1/namespace/bank", json!({"Capabilities": {"DisabledTaskDrivers": ["raw_exec"]}}));
    let user = root.with_policy("writer", r#"namespace "shop" { policy = "write" }"#);

    assert_eq!(user.call("PUT", "/v1/jobs", job_in("bank")).0, 403);
    assert_eq!(user.call("PUT", "/v1/jobs?namespace=shop", job_in("bank")).0, 400);
    assert_eq!(user.call("PUT", "/v1/jobs?namespace=shop", job_in("default")).0, 200);
    let refusal = (400, r#"namespace "bank" does not allow the driver "raw_exec""#.to_owned());
    assert_eq!(root.call("PUT", "/v1/jobs", job_in("bank")), refusal);
    assert_eq!(root.column("/v1/jobs?namespace=*", "Namespace"), ["shop"]);

    let exec = format!("/v1/client/allocation/{}/exec?task=t", alloc["ID"].as_str().unwrap());
    assert!(user.call("GET", &exec, Value::Null).1.contains("alloc-node-exec"));
}

#[test]
fn a_namespace_is_deleted_only_once_its_jobs_are_dead_and_takes_them_along() {
    let cluster = cluster_with_acl("");
    let root = User::bootstrap(cluster.live());
    run_in(&root, "shop");
    assert_eq!(root.call("DELETE", "/v1/namespace/default", Value::Null).0, 400);
    assert_eq!(root.call("DELETE", "/v1/namespace/shop", Value::Null).0, 409);
    root.ok("DELETE", "/v1/job/api?namespace=shop", Value::Null);
    until("it can be deleted", || root.call("DELETE", "/v1/namespace/shop", Value::Null).0 == 200);
    assert_eq!(root.call("PUT", "/v1/jobs", job_in("shop")).0, 404);

    root.ok("PUT", "/v1/namespace/shop", json!({}));
    for list in ["jobs", "allocations", "evaluations"] {
        assert_eq!(root.get(&format!("/v1/{list}?namespace=shop")), json!([]), "{list}");
    }
}

#[test]
fn a_policy_is_attached_only_to_a_namespace_that_exists() {
    let cluster = cluster_with_acl("");
    let root = User::bootstrap(cluster.live());
    let policy = json!({"Rules": "node { policy = \"read\" }", "JobACL": {"Namespace": "shop"}});
    let (status, refusal) = root.call("PUT", "/v1/acl/policy/attached", policy.clone());
    assert_eq!(status, 400);
    assert!(refusal.contains("there is no namespace"), "{refusal}");
    root.call("PUT", "/v1/namespace/shop", json!({}));
    assert_eq!(root.call("PUT", "/v1/acl/policy/attached", policy).0, 200);
}

#[test]
fn changes_to_policies_roles_and_tokens_hold_at_once() {
    let cluster = cluster_with_acl("");
    let root = User::bootstrap(cluster.live());
    let nobody = User::new(root.agent, String::new());
    root.with_policy("nodes", r#"node { policy = "read" }"#);
    let role = root.ok("PUT", "/v1/acl/role", json!({"Name": "ops", "Policies": [{"Name": "nodes"}]}));
    let user = root.with_token("/v1/acl/token", json!({"Type": "client", "Roles": [{"Name": "ops"}]}));
    assert_eq!((user.status("/v1/nodes"), user.status("/v1/jobs"), nobody.status("/v1/jobs")), (200, 403, 403));

    root.with_policy("anonymous", r#"namespace "default" { capabilities = ["list-jobs"] }"#);
    assert_eq!((user.status("/v1/jobs"), nobody.status("/v1/jobs"), nobody.status("/v1/nodes")), (403, 200, 403));

    root.ok("DELETE", &format!("/v1/acl/role/{}", role["ID"].as_str().unwrap()), Value::Null);
    assert_eq!(user.status("/v1/nodes"), 403);

    let own = format!("/v1/acl/token/{}", user.get("/v1/acl/token/self")["AccessorID"].as_str().unwrap());
    root.ok("PUT", &own, json!({"Type": "client", "Policies": ["nodes"]}));
    assert_eq!(user.status("/v1/nodes"), 200);
    assert_eq!(root.get(&own)["SecretID"], Value::Null, "the servers do not have it");
    root.ok("DELETE", &own, Value::Null);
    assert_eq!(user.call("GET", "/v1/jobs", Value::Null), (403, "ACL token not found".into()));

    let bearer = format!("Bearer {}", root.token);
    assert_eq!(root.agent.request("GET", "/v1/acl/tokens", &[("Authorization", &bearer)], b"").0, 200);
}

#[test]
fn a_log_stream_ends_when_its_token_no_longer_allows_it() {
    let cluster = cluster_with_acl("");
    let root = User::bootstrap(cluster.live());
    let logs =
        format!("/v1/client/fs/logs/{}?task=t&type=stdout&follow&plain", run_in(&root, "shop")["ID"].as_str().unwrap());
    let user = root.with_policy("logs", r#"namespace "shop" { capabilities = ["read-logs"] }"#);
    let stream = RawRequest::new(root.agent, &format!("GET {logs} HTTP/1.0\r\nX-Nomad-Token: {}", user.token));
    assert!(BufReader::new(&stream.0).lines().any(|line| line.unwrap() == "ready"));
    root.ok("DELETE", "/v1/acl/policy/logs", Value::Null);
    assert_eq!(stream.text(), "");
}

#[test]
fn a_token_expires_and_is_then_collected() {
    let cluster = cluster_with_acl("acl { token_min_expiration_ttl = \"1ms\" }\n");
    let root = User::bootstrap(cluster.live());
    let lasting = |ttl| json!({"Name": ttl, "Type": "management", "ExpirationTTL": ttl});
    assert!(root.call("PUT", "/v1/acl/token", lasting("25h")).1.contains("token_max_expiration_ttl"));
    let brief = root.with_token("/v1/acl/token", lasting("50ms"));
    let long = root.with_token("/v1/acl/token", lasting("1h"));
    until("it expires", || brief.call("GET", "/v1/jobs", Value::Null) == (403, "ACL token expired".into()));
    long.ok("PUT", "/v1/system/gc", Value::Null);
    assert_eq!(root.column("/v1/acl/tokens", "Name"), ["Bootstrap Token", "1h"]);
}

#[test]
fn bootstrap_works_once_on_any_servers_own_machine_until_the_reset_file_allows_it_again() {
    let mut cluster = Cluster::new();
    let ips = [fresh_ip(), fresh_ip()];
    let settings = server_block(2, &format!("server_join {{ retry_join = {ips:?} }}"));
    for (name, ip) in ["server0", "server1"].into_iter().zip(ips) {
        cluster.prepare(name, ip, &settings).start();
    }
    let leader = cluster.leader();
    let follower = cluster.agents.iter().position(|agent| agent.name != leader).unwrap();
    let bootstrap = |agent: &Agent, headers: &[_]| agent.request("POST", "/v1/acl/bootstrap", headers, b"");

    assert_eq!(bootstrap(&cluster.agents[follower], &[("Via", "1.1 proxy")]).0, 403);
    let root = User::bootstrap(&cluster.agents[follower]);
    let intro_token = root.ok("PUT", "/v1/acl/identity/client-introduction-token", Value::Null)["JWT"].clone();
    let (status, refusal) = bootstrap(root.agent, &[]);
    assert_eq!(status, 400);
    let index = refusal.strip_prefix("ACL bootstrap already done (reset index: ").unwrap().trim_end_matches(')');
    std::fs::write(root.agent.dir.join("data/server/acl-bootstrap-reset"), format!("{index}\r\n")).unwrap();

    let client = cluster.prepare_client("oak", "");
    client.set_intro_token(intro_token.as_str().unwrap());
    client.start();
    until("the client refuses it", || bootstrap(client, &[]).0 == 403);
    assert_eq!([0, 1].map(|_| bootstrap(&cluster.agents[follower], &[]).0), [200, 400]);
}

#[test]
fn with_tokens_off_a_web_page_still_gets_nowhere_and_no_token_can_be_planted() {
    let cluster = Cluster::single("");
    let job = shell_job("forged", "batch", 1, "true").to_string();
    let submit = |headers: &[_]| cluster.live().request("POST", "/v1/jobs", headers, job.as_bytes());
    assert_eq!(submit(&[("Origin", "http://other.example")]).0, 403);
    let (status, refusal) = submit(&[("Origin", "http://other.example"), ("Host", "other.example")]);
    assert!(status == 403 && refusal.contains("http_allowed_hosts"), "{refusal}");
    assert_eq!(cluster.live().get("/v1/jobs"), json!([]));
    assert_eq!(submit(&[("Origin", &cluster.live().url())]).0, 200);

    for path in ["/v1/acl/bootstrap", "/v1/acl/token"] {
        assert!(cluster.live().request("PUT", path, &[], b"").1.starts_with("ACL support disabled"));
    }
}

#[test]
fn the_commands_go_from_a_bare_cluster_to_a_role_in_one_namespace() {
    let cluster = cluster_with_acl("");
    let secret = "5f0c3b1e-8a47-4d29-9c60-2b7e1d4a9f83";
    cluster.write("secret", &format!("\u{feff}{secret}\r\n"));
    assert!(cluster.cli(&["acl", "bootstrap", "secret"]).ok().contains(secret));
    let run_as = |token: &str, line: &str| cluster.cli_as(token, &line.split(' ').collect::<Vec<_>>());
    let run = |line: &str| run_as(secret, line);
    let json = |line: &str| serde_json::from_str::<Value>(&run(line).ok()).unwrap();

    cluster.write("shop.hcl", "name = \"shop\"\nmeta { owner = \"web\" }\n");
    run("namespace apply shop.hcl").ok();
    run("namespace apply -description Sales shop").ok();
    let shop = json("namespace inspect shop");
    assert_eq!((&shop["Description"], &shop["Meta"]), (&json!("Sales"), &json!({"owner": "web"})));

    cluster.write("jobs.hcl", "namespace \"shop\" {\n  policy = \"raed\"\n}\n");
    assert!(run("acl policy apply jobs jobs.hcl").stderr.contains("did you mean `read`?"));
    cluster.write("jobs.hcl", "namespace \"shop\" {\n  policy = \"read\"\n}\n");
    cluster.write("nodes.hcl", "node { policy = \"read\" }");
    run("acl policy apply jobs jobs.hcl").ok();
    run("acl policy apply nodes nodes.hcl").ok();
    run("acl role create -name support -policy jobs").ok();
    assert!(run("acl token create -policy jbos").stderr.contains("there is no policy \"jbos\""));

    let token = json("acl token create -json -name ci -role-name support -ttl 1h");
    let [accessor, user] = ["AccessorID", "SecretID"].map(|field| token[field].as_str().unwrap());
    let codes = || ["job status -namespace shop", "node status", "job status"].map(|line| run_as(user, line).code);
    assert_eq!(codes(), [0, 1, 1]);
    run("acl role update -policy nodes support").ok();
    assert_eq!(json(&format!("acl token update -json -name nightly {}", &accessor[..8]))["Name"], "nightly");
    assert_eq!(codes(), [0, 0, 1]);
    run(&format!("acl token delete {accessor}")).ok();
    assert_eq!(codes(), [1, 1, 1]);
}

#[test]
fn a_job_mounts_only_the_volumes_that_its_submitter_may() {
    let cluster = cluster_with_acl("");
    let root = User::bootstrap(cluster.live());
    let user = root.with_policy(
        "user",
        "namespace \"default\" { policy = \"write\" }\nhost_volume \"certs-*\" { policy = \"read\" }",
    );
    let submit = |source: &str, read_only: bool| {
        let mut job = shell_job("j", "service", 1, "true");
        job["Job"]["TaskGroups"][0]["Volumes"] =
            json!({"v": {"Type": "host", "Source": source, "ReadOnly": read_only}});
        cluster.live().request("PUT", "/v1/jobs", &[("X-Nomad-Token", &user.token)], job.to_string().as_bytes()).0
    };
    assert_eq!([submit("certs-web", true), submit("certs-web", false), submit("other", true)], [200, 403, 403]);
}
