//! The HTTP API, as a program that was written for Nomad uses it.

use std::io::Write;
use std::net::TcpStream;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::Signal;
use serde_json::{Value, json};
use tungstenite::Message;

use crate::support::http::RawRequest;
use crate::support::jobspec::shell_job;
use crate::support::{Agent, Cluster, NO_ACL, fresh_ip, server_block, until, until_some};

fn idle_job(name: &str, count: u32) -> Value {
    shell_job(name, "service", count, "echo ready; exec sleep 600")
}

fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

fn ids(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|item| item["ID"].as_str().unwrap()).collect()
}

/// A server with no nodes, once it has planned these jobs.
fn server_with(jobs: &[&str]) -> Cluster {
    let cluster = Cluster::of_servers(1, "");
    for name in jobs {
        let receipt = cluster.live().put("/v1/jobs", &idle_job(name, 1));
        let eval = format!("/v1/evaluation/{}", receipt["EvalID"].as_str().unwrap());
        until("it is planned", || cluster.live().get(&eval)["Status"] == "complete");
    }
    cluster
}

#[test]
fn a_blocking_query_is_answered_by_a_change_to_its_own_subject() {
    let cluster = server_with(&["watched"]);
    let agent = cluster.live();
    let ask = |query: &str| RawRequest::get(agent, &format!("/v1/job/watched?{query}"));
    let (Some(index), _) = ask("").answer("X-Nomad-Index") else { panic!("no index") };

    let waiting = ask(&format!("index={index}"));
    agent.put("/v1/jobs", &idle_job("other", 1));
    assert_eq!(ask(&format!("index={index}&wait=10ms")).answer("X-Nomad-Index").0.as_ref(), Some(&index));
    agent.put("/v1/jobs", &idle_job("watched", 2));
    let (later, job) = waiting.answer("X-Nomad-Index");
    assert_eq!(job["Version"], 1);
    assert!(later.unwrap().parse::<u64>().unwrap() > index.parse().unwrap());
}

#[test]
fn pages_cover_a_list_once_in_either_direction() {
    let cluster = server_with(&["c", "a/1.x", "b", "a/2", "d"]);
    let pages = |query: &str| {
        let mut pages = Vec::new();
        let mut next = Some(String::new());
        while let Some(token) = next.filter(|_| pages.len() < 9) {
            let path = format!("/v1/jobs?per_page=2&next_token={token}&{query}");
            let (token, page) = RawRequest::get(cluster.live(), &path).answer("X-Nomad-NextToken");
            pages.push(ids(&page).join(" "));
            next = token;
        }
        pages
    };
    assert_eq!(pages(""), ["a/1.x a/2", "b c", "d"]);
    assert_eq!(pages("reverse=true"), ["d c", "b a/2", "a/1.x"]);
    assert_eq!(pages("prefix=a"), ["a/1.x a/2"]);
    assert_eq!(cluster.live().get("/v1/job/a/2/summary")["Summary"]["g"]["Queued"], 1);
}

#[test]
fn a_job_keeps_its_versions_their_files_and_on_request_its_counts() {
    let cluster = server_with(&[]);
    let agent = cluster.live();
    let file = json!({"Submission": {"Source": "the text", "Format": "hcl2", "VariableFlags": {"size": "3"}}});
    let index = agent.put("/v1/jobs", &with(idle_job("web", 3), file))["JobModifyIndex"].clone();

    let edit = |index: &Value| {
        let options = json!({"EnforceIndex": true, "JobModifyIndex": index, "PreserveCounts": true});
        agent
            .request(
                "POST",
                "/v1/job/web",
                &[],
                with(shell_job("web", "service", 1, "true"), options).to_string().as_bytes(),
            )
            .0
    };
    assert_eq!([edit(&json!(0)), edit(&index), edit(&index)], [409, 200, 409]);

    let history = agent.get("/v1/job/web/versions?diffs=true");
    let versions = history["Versions"].as_array().unwrap().iter();
    let counts: Vec<_> = versions.map(|job| json!([job["Version"], job["TaskGroups"][0]["Count"]])).collect();
    assert_eq!(counts, [json!([1, 3]), json!([0, 3])]);
    assert_eq!(history["Diffs"][0]["Type"], "Edited");
    assert_eq!(agent.get("/v1/job/web/submission?version=0")["VariableFlags"]["size"], "3");
    assert_eq!(agent.request("GET", "/v1/job/web/submission?version=1", &[], b"").0, 404);

    agent.put("/v1/jobs", &json!({"Job": agent.get("/v1/job/web")}));
    assert_eq!(agent.get("/v1/job/web")["Version"], 1, "what was read can be sent back, and is no change");
}

#[test]
fn a_plan_and_an_evaluation_say_what_ran_out() {
    let cluster = Cluster::single("");
    let mut job = idle_job("big", 3);
    job["Job"]["TaskGroups"][0]["Tasks"][0]["Resources"]["MemoryMB"] = 10_000.into();
    let plan = cluster.live().put("/v1/job/big/plan", &with(job.clone(), json!({"Diff": true})));
    assert_eq!(plan["Diff"]["TaskGroups"][0]["Updates"], json!({"create": 3}));
    assert_eq!(cluster.live().get("/v1/jobs"), json!([]));

    let eval = format!("/v1/evaluation/{}", cluster.live().put("/v1/jobs", &job)["EvalID"].as_str().unwrap());
    until("it is planned", || cluster.live().get(&eval)["Status"] == "complete");
    for answer in [plan, cluster.live().get(&eval)] {
        let failed = &answer["FailedTGAllocs"]["g"];
        assert_eq!((&failed["DimensionExhausted"], &failed["CoalescedFailures"]), (&json!({"memory": 1}), &json!(1)));
    }
}

#[test]
fn what_drover_cannot_honour_is_refused_by_name() {
    let cluster = server_with(&[]);
    let misspelt = with(idle_job("web", 1), json!({"EnforceIndx": true})).to_string();
    let reads_a_file = json!({"JobHCL": "job \"a\" { meta { x = file(\"agent.hcl\") } }"}).to_string();
    for (method, path, body, status, named) in [
        ("GET", "/v1/jobs?filter=Status+%3D+dead", "", 400, "`filter`"),
        ("GET", "/v1/jobs?region=mars", "", 501, "\"mars\""),
        ("GET", "/v1/jobs?index=1&wait=soon", "", 400, "`wait`"),
        ("GET", "/v1/allocation/abc", "", 400, "\"abc\""),
        ("GET", "/v1/job/web", "", 404, "job web not found"),
        ("GET", "/v1/moon", "", 501, "/v1/moon"),
        ("PUT", "/v1/jobs", "{\"Job\":", 400, "line 1"),
        ("PUT", "/v1/jobs", &misspelt, 400, "EnforceIndx"),
        ("PUT", "/v1/jobs", "{\"Job\":{\"Stop\":true}}", 400, "Stop"),
        ("PUT", "/v1/jobs/parse", &reads_a_file, 400, "file"),
        ("PUT", "/v1/namespace/shop", "{\"Quota\":\"small\"}", 400, "Quota"),
    ] {
        let answer = cluster.live().request(method, path, &[], body.as_bytes());
        assert!(answer.0 == status && answer.1.contains(named), "{method} {path}: {answer:?}");
    }
    assert_eq!(cluster.live().get("/v1/jobs"), json!([]));
}

#[test]
fn a_huge_body_and_one_connection_too_many_are_turned_away() {
    let mut cluster = Cluster::new();
    cluster.add("server", &[NO_ACL, "limits { http_max_conns_per_client = 3 }\n", &server_block(1, "")].concat());
    cluster.leader();
    let agent = cluster.live();
    assert!(RawRequest::new(agent, "PUT /v1/jobs HTTP/1.0\r\nContent-Length: 9000000").text().ends_with("over 8 MiB"));

    let mut held = Vec::new();
    until("the limit is reached", || {
        held.push(RawRequest::get(agent, "/v1/jobs?index=1000"));
        agent.request("GET", "/v1/jobs", &[], b"").0 == 429
    });
    drop(held);
    until("clients that left no longer count", || agent.try_get("/v1/jobs").is_some());
}

#[test]
fn callers_cannot_use_up_the_files_that_a_server_needs_to_write() {
    let mut cluster = Cluster::new();
    let settings = [NO_ACL, "limits { http_max_conns_per_client = 0 }\n", &server_block(1, "")].concat();
    let agent = cluster.prepare("server", fresh_ip(), &settings);
    agent.launcher = ["sh", "-c", r#"ulimit -n 128 && exec "$0" "$@""#].map(String::from).into();
    agent.start();
    cluster.leader();
    let agent = cluster.live();
    let body = idle_job("late", 0).to_string();
    let mut write = RawRequest::new(agent, &format!("PUT /v1/jobs HTTP/1.0\r\nContent-Length: {}", body.len()));

    let mut held = Vec::new();
    let refusal = until_some("the files run low", || {
        held.extend((0..4).map(|_| RawRequest::get(agent, "/v1/nodes?index=1000")));
        Some(agent.request("GET", "/v1/jobs", &[], b"")).filter(|answer| answer.0 == 429)
    });
    assert!(refusal.1.contains("limit of open files"), "{refusal:?}");
    let silent = |port| (0..40).filter_map(move |_| TcpStream::connect((agent.ip.as_str(), port)).ok());
    let idle_connections: Vec<_> = silent(4646).chain(silent(4647)).collect();
    until("the last are hung up on", || agent.log().contains("limit of open files"));

    write.0.write_all(body.as_bytes()).unwrap();
    assert!(write.text().contains("JobModifyIndex"));
    drop((held, idle_connections));
    agent.await_json("/v1/job/late", |job| job["ID"] == "late");
}

/// What a command prints when it is given `input`, and its exit code.
fn exec(agent: &Agent, alloc: &str, script: &str, input: &str) -> (String, Value) {
    let command = json!(["/bin/sh", "-c", script]).to_string();
    let command = percent_encoding::utf8_percent_encode(&command, percent_encoding::NON_ALPHANUMERIC);
    let url = format!("ws://{}:4646/v1/client/allocation/{alloc}/exec?task=t&command={command}", agent.ip);
    let (mut socket, _) = tungstenite::client(url, TcpStream::connect((agent.ip.as_str(), 4646)).unwrap()).unwrap();
    for stdin in [json!({"data": BASE64_STANDARD.encode(input)}), json!({"close": true})] {
        socket.send(Message::text(json!({"stdin": stdin}).to_string())).unwrap();
    }
    let mut output = Vec::new();
    loop {
        let frame: Value = serde_json::from_slice(&socket.read().unwrap().into_data()).unwrap();
        output.extend(BASE64_STANDARD.decode(frame["stdout"]["data"].as_str().unwrap_or_default()).unwrap());
        if frame["exited"] == true {
            return (String::from_utf8(output).unwrap(), frame["result"]["exit_code"].clone());
        }
    }
}

#[test]
fn leaders_followers_and_clients_all_take_writes_streams_and_websockets() {
    let mut cluster = Cluster::of_servers(2, "");
    let node = cluster.add_client("oak", "meta { rack = \"r1\" }");
    for agent in &cluster.agents {
        agent.put("/v1/jobs", &idle_job(&agent.name, 1));
        let alloc = cluster.await_allocs(&agent.name, "running", 1)[0]["ID"].as_str().unwrap().to_owned();
        let read = |path: &str| agent.request("GET", &format!("/v1/client/fs/{}", path.replace('@', &alloc)), &[], b"");
        until("its output", || read("logs/@?task=t&type=stdout&plain") == (200, "ready\n".into()));
        assert_eq!(read("readat/@?path=alloc/logs/t.stdout.0&offset=1&limit=3"), (200, "ead".into()));
        assert_eq!(read("cat/@?path=absent").0, 404);
        assert_eq!(exec(agent, &alloc, "tr a-z A-Z; exit 7", "plum"), ("PLUM".into(), json!(7)));
        assert_eq!(agent.get(&format!("/v1/client/metadata?node_id={node}"))["Meta"]["rack"], "r1");
        assert_eq!(agent.get("/v1/agent/self")["config"]["NodeName"], *agent.name);
    }
    assert_eq!(cluster.agent("oak").put("/v1/client/metadata", &json!({"Meta": {"rack": "r2"}}))["Meta"]["rack"], "r2");
    assert_eq!(cluster.agent("server0").request("GET", "/v1/client/metadata", &[], b"").0, 400);
}

#[test]
fn without_a_leader_only_a_stale_read_is_answered() {
    let mut cluster = Cluster::of_servers(2, "");
    cluster.live().put("/v1/jobs", &idle_job("web", 1));
    until("both have it", || cluster.agents.iter().all(|agent| agent.try_get("/v1/job/web?stale").is_some()));
    let leader = cluster.leader();
    cluster.agent(&leader).kill();
    assert_eq!(cluster.live().request("GET", "/v1/jobs", &[], b"").0, 503);
    assert_eq!(ids(&cluster.live().get("/v1/jobs?stale")), ["web"]);
}

#[test]
fn a_query_that_waits_on_a_leader_that_hangs_moves_to_the_next() {
    let mut cluster = Cluster::of_servers(3, "");
    let leader = cluster.leader();
    cluster.agents.sort_by_key(|agent| agent.name == leader);
    let [follower, _, leader] = &cluster.agents[..] else { unreachable!() };
    let waiting = RawRequest::get(follower, "/v1/jobs?index=1");
    assert_eq!(follower.get("/v1/jobs"), json!([]));
    leader.signal(Signal::STOP);
    let job = idle_job("web", 1).to_string();
    until("a write is taken", || follower.request("PUT", "/v1/jobs", &[], job.as_bytes()).0 == 200);
    assert_eq!(ids(&waiting.answer("X-Nomad-Index").1), ["web"]);
}

#[test]
fn an_introduction_token_is_listed_without_its_secret_until_it_is_revoked() {
    const TOKEN: &str = "/v1/acl/identity/client-introduction-token";
    let cluster = server_with(&[]);
    let mut made = cluster.live().put(TOKEN, &json!({"NodePool": "gpu", "TTL": "2160h"}));
    made.as_object_mut().unwrap().remove("JWT").unwrap();
    assert_eq!(cluster.live().get(&format!("{TOKEN}s")), json!([made]));
    let revoke = || cluster.live().request("DELETE", &format!("{TOKEN}/{}", made["ID"].as_str().unwrap()), &[], b"").0;
    assert_eq!([revoke(), revoke()], [200, 404]);
}
