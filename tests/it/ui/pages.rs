//! The pages over plain HTTP: sessions, access rules, settings, and agents that relay.

use serde_json::{Value, json};

use crate::support::acl::{User, cluster_with_acl};
use crate::support::http::http_config;
use crate::support::jobspec::shell_job;
use crate::support::{Agent, client_block, fresh_ip, until, until_some};

/// A browser's cookie and key.
struct Session<'a> {
    agent: &'a Agent,
    set_cookie: String,
    key: String,
}

impl<'a> Session<'a> {
    #[track_caller]
    fn open(agent: &'a Agent, proof: &Value) -> Self {
        let client = http_config().build().new_agent();
        let mut answer = client.put(agent.url() + "/ui/session").send(proof.to_string()).unwrap();
        let body: Value = serde_json::from_str(&answer.body_mut().read_to_string().unwrap()).unwrap();
        let set_cookie = answer.headers()["set-cookie"].to_str().unwrap().into();
        Self { agent, set_cookie, key: body["Key"].as_str().unwrap().into() }
    }

    fn of(user: &User<'a>) -> Self {
        Self::open(user.agent, &json!({"Token": user.token}))
    }

    fn send(&self, method: &str, path: &str, key: &str, body: &str) -> (u16, String) {
        let headers = [("Cookie", self.set_cookie.split(';').next().unwrap()), ("X-Drover-Session-Key", key)];
        self.agent.request(method, path, &headers, body.as_bytes())
    }

    fn page(&self, path: &str) -> (u16, String) {
        self.send("GET", path, &self.key, "")
    }

    fn call(&self, method: &str, path: &str, body: &str) -> (u16, String) {
        self.send(method, &format!("/ui/api{path}"), &self.key, body)
    }
}

#[test]
fn a_session_stands_for_its_token_until_either_ends() {
    let cluster = cluster_with_acl("audit { enabled = true }\n");
    let root = User::bootstrap(cluster.live());
    let deployer = root.with_policy("deploy", r#"namespace "default" { policy = "write" }"#);
    let session = Session::of(&deployer);
    let job = shell_job("web", "service", 0, "true").to_string();
    assert!(
        session.set_cookie.ends_with("; Path=/ui; Max-Age=604800; HttpOnly; SameSite=Lax"),
        "{}",
        session.set_cookie
    );
    assert_eq!(session.page("/ui/jobs").0, 200);

    // The cookie alone, which any port of the host is sent, opens neither the API nor a page.
    for path in ["/ui/api/v1/jobs", "/v1/jobs"] {
        assert_eq!([session.send("PUT", path, "", &job).0, session.send("GET", path, "", "").0], [403, 403], "{path}");
    }
    assert_eq!(session.send("GET", "/ui/jobs", "wrong", "").0, 403);
    let cookie = [("Cookie", session.set_cookie.split(';').next().unwrap())];
    let (status, placeholder) = cluster.live().request("GET", "/ui/tokens", &cookie, b"");
    assert!(status == 200 && placeholder.contains("id=\"loader\"") && !placeholder.contains("deploy"), "{placeholder}");
    assert_eq!(session.call("PUT", "/v1/jobs", &job).0, 200);
    assert_eq!(session.call("GET", "/v1/nodes", "").0, 403);
    assert_eq!(session.call("PUT", "/v1/acl/token/onetime", "").0, 403);
    let (_, own) = session.call("GET", "/v1/acl/token/self", "");
    assert!(!own.contains(&deployer.token) && !session.set_cookie.contains(&deployer.token));

    let accessor = serde_json::from_str::<Value>(&own).unwrap()["AccessorID"].take();
    let audit_log = cluster.read("solo/data/audit/audit.log");
    let mut entries = audit_log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["payload"].take());
    let submission = entries.find(|entry| entry["request"]["object"] == "job web").unwrap();
    assert_eq!(
        (&submission["auth"]["accessor_id"], &submission["request"]["endpoint"]),
        (&accessor, &json!("/v1/jobs"))
    );
    assert!(!audit_log.contains(&session.key) && !audit_log.contains(&deployer.token));

    let other = Session::of(&deployer);
    assert_eq!(session.send("DELETE", "/ui/session", "", "").0, 200);
    assert_eq!([session.page("/ui").0, session.call("GET", "/v1/jobs", "").0, other.page("/ui").0], [403, 403, 200]);
    assert_eq!(root.call("DELETE", &format!("/v1/acl/token/{}", accessor.as_str().unwrap()), Value::Null).0, 200);
    let (status, page) = other.page("/ui");
    assert!(status == 403 && page.contains("<h1>Sign in</h1>"), "{page}");
}

#[test]
fn pages_show_what_the_api_would_and_no_more() {
    let cluster = cluster_with_acl("");
    let root = User::bootstrap(cluster.live());
    let mut job = shell_job("payroll", "service", 1, "exec sleep 600");
    job["Job"]["Namespace"] = "bank".into();
    job["Job"]["TaskGroups"][0]["Services"] = json!([{"Name": "payroll", "Provider": "nomad"}]);
    job["Job"]["TaskGroups"][0]["Volumes"] = json!({"v": {"Source": "payroll"}});
    until("the node is ready", || !root.column("/v1/nodes", "ID").is_empty());
    let secret = json!({"Items": {"pin": "hunter2"}});
    let volume = json!({"Volume": {"Name": "payroll", "Namespace": "bank"}});
    for (path, body) in [
        ("/v1/namespace/bank", json!({})),
        ("/v1/volume/host/create", volume),
        ("/v1/jobs", job),
        ("/v1/var/payroll?namespace=bank", secret),
    ] {
        assert_eq!(root.call("PUT", path, body).0, 200, "{path}");
    }
    until("it serves", || !root.column("/v1/service/payroll?namespace=bank", "ID").is_empty());
    let [alloc, node] = ["/v1/allocations?namespace=bank", "/v1/nodes"].map(|list| root.column(list, "ID").remove(0));

    let lists = [
        "/ui".into(),
        "/ui/jobs".into(),
        "/ui/services".into(),
        "/ui/volumes".into(),
        "/ui/volumes?view=claims".into(),
        "/ui/variables".into(),
        format!("/ui/clients/{node}"),
        format!("/ui/search?q={alloc}"),
    ];
    let pages_and_endpoints = [
        ("/ui/jobs/payroll?namespace=bank".to_owned(), "/v1/job/payroll?namespace=bank".to_owned()),
        ("/ui/jobs/payroll/why?namespace=bank".into(), "/v1/job/payroll/why?namespace=bank".into()),
        ("/ui/jobs/payroll/versions?namespace=bank".into(), "/v1/job/payroll/versions?namespace=bank".into()),
        ("/ui/jobs/payroll/definition?namespace=bank".into(), "/v1/job/payroll?namespace=bank".into()),
        ("/ui/jobs/payroll/edit?namespace=bank".into(), "/v1/job/payroll?namespace=bank".into()),
        ("/ui/services/payroll?namespace=bank".into(), "/v1/service/payroll?namespace=bank".into()),
        ("/ui/variables/var/payroll?namespace=bank".into(), "/v1/var/payroll?namespace=bank".into()),
        (format!("/ui/allocations/{alloc}"), format!("/v1/allocation/{alloc}")),
        (format!("/ui/allocations/{alloc}/logs"), format!("/v1/client/fs/logs/{alloc}?task=t&type=stdout")),
        (format!("/ui/allocations/{alloc}/fs"), format!("/v1/client/fs/ls/{alloc}")),
        (format!("/ui/clients/{node}"), format!("/v1/node/{node}")),
        ("/ui/clients".into(), "/v1/nodes".into()),
        ("/ui/servers".into(), "/v1/agent/members".into()),
    ];
    let outsider =
        root.with_policy("outsider", "namespace \"default\" { policy = \"write\" }\nnode { policy = \"read\" }");
    let reader = root.with_policy("reader", r#"namespace "bank" { policy = "read" }"#);
    for user in [&root, &outsider, &reader] {
        let session = Session::of(user);
        for (page, endpoint) in &pages_and_endpoints {
            let (status, text) = session.page(page);
            assert_eq!(status, user.status(endpoint), "{page}");
            assert!(!text.contains("hunter2") && cluster.live().request("GET", page, &[], b"").0 == 403, "{page}");
        }
    }
    let [root, outsider, reader] = [&root, &outsider, &reader].map(Session::of);
    for page in &lists {
        assert_eq!([&root, &outsider].map(|session| session.page(page).1.contains("payroll")), [true, false], "{page}");
    }
    assert_eq!([&root, &reader].map(|session| session.page("/ui").1.contains("solo")), [true, false]);
    assert_eq!([&root, &reader].map(|session| session.page("/ui/tokens").1.contains("Bootstrap Token")), [true, false]);
    assert_eq!(
        [&root, &reader].map(|session| session.page(&pages_and_endpoints[0].0).1.contains("data-asks=\"Stop\"")),
        [true, false]
    );
    let plan = "namespace=bank&source=job+%22x%22+{}";
    assert_eq!(
        [&root, &outsider, &reader].map(|session| session.send("POST", "/ui/plan", &session.key, plan).0),
        [200, 403, 403]
    );
}

#[test]
fn an_agent_that_relays_serves_the_pages_by_its_own_settings() {
    let mut cluster = cluster_with_acl("ui { enabled = false }\n");
    let root = User::bootstrap(cluster.live());
    let token = root.token.clone();
    let (_, intro_token) = root.call("PUT", "/v1/acl/identity/client-introduction-token", json!({}));
    let intro_token = serde_json::from_str::<Value>(&intro_token).unwrap()["JWT"].as_str().unwrap().to_owned();
    let ui = "ui {\n label { text = \"Stäging\" }\n vault { ui_url = \"https://vault.example/ui\" }\n}\n";
    let settings = [ui, &client_block(&format!("servers = [{:?}]", cluster.live().ip))].concat();
    let client = cluster.prepare("far", fresh_ip(), &settings);
    client.set_intro_token(&intro_token);
    client.start();
    let server = &cluster.agents[0];
    let client = &cluster.agents[1];
    let (status, refusal) = server.request("GET", "/ui", &[], b"");
    assert!(status == 404 && refusal.contains("ui { enabled = false }"), "{refusal}");

    let made = until_some("it relays", || {
        Some(User::new(client, token.clone()).call("PUT", "/v1/acl/token/onetime", Value::Null))
            .filter(|answer| answer.0 == 200)
    });
    let proof =
        json!({"OneTimeToken": serde_json::from_str::<Value>(&made.1).unwrap()["OneTimeToken"]["OneTimeSecretID"]});
    let session = Session::open(client, &proof);
    assert_eq!(client.request("PUT", "/ui/session", &[], proof.to_string().as_bytes()).0, 403, "a link works once");
    assert_eq!(session.call("PUT", "/v1/jobs", &shell_job("web", "service", 0, "true").to_string()).0, 200);
    let (status, page) = session.page("/ui/jobs/web");
    assert!(
        status == 200 && page.contains(">Stäging<") && page.contains("href=\"https://vault.example/ui\""),
        "{page}"
    );
    let (status, page) = session.page("/ui/jobs/wbe");
    assert!(status == 404 && page.contains("<h1>Not found</h1>"), "{page}");

    let answer = http_config().build().new_agent().get(client.url() + "/ui/sign-in").call().unwrap();
    assert!(
        answer.headers()["content-security-policy"]
            .to_str()
            .unwrap()
            .starts_with("default-src 'none'; script-src 'self';")
    );
}
