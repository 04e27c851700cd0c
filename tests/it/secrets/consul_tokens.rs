//! Whose token Consul is asked with.
//!
//! The Consul that the other tests run is too old for a JWT login. So these use a server of their own, which follows
//! Consul's HTTP API for the few endpoints that a node calls.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use base64::Engine;
use serde_json::{Value, json};

use crate::support::jobs::{await_why_in, run_batch_in};
use crate::support::jobspec::{IDLE, job_in, service, task, template};
use crate::support::{Cluster, single_with_shop, until};

const NODES_TOKEN: &str = "token-of-the-node";
const DEFAULTS: &str = "task_identity { aud = [\"tasks\"] }\n service_identity { aud = [\"services\"] }";

#[derive(Default)]
struct ConsulState {
    /// The auth method and the claims of each login. Its token is `token-N`, counted from 1.
    logins: Vec<(String, Value)>,
    logouts: Vec<String>,
    /// The registered services by id, each with the token that registered it in `Token`.
    services: BTreeMap<String, Value>,
    refuses_logins: bool,
    /// Whether tokens last three seconds.
    tokens_expire: bool,
    is_closed: bool,
}

impl ConsulState {
    /// Every key's value is the token that it is read with.
    fn answer(&mut self, method: &str, path: &str, token: &str, body: &Value) -> (u16, Value) {
        let found = match (method, path.split('/').skip(2).collect::<Vec<_>>().as_slice()) {
            ("POST", ["acl", "login"]) if self.refuses_logins => return (403, "Permission denied".into()),
            ("POST", ["acl", "login"]) => {
                let claims = body["BearerToken"].as_str().unwrap().split('.').nth(1).unwrap();
                let claims = serde_json::from_slice(&base64::prelude::BASE64_URL_SAFE_NO_PAD.decode(claims).unwrap());
                self.logins.push((body["AuthMethod"].as_str().unwrap().into(), claims.unwrap()));
                json!({
                    "SecretID": format!("token-{}", self.logins.len()),
                    "CreateTime": "2019-04-29T10:08:08.404370762-05:00",
                    "ExpirationTime": self.tokens_expire.then_some("2019-04-29T10:08:11.404370762-05:00"),
                })
            }
            ("POST", ["acl", "logout"]) => {
                self.logouts.push(token.into());
                true.into()
            }
            ("GET", ["kv", key]) => json!([{"Key": key, "Value": base64::prelude::BASE64_STANDARD.encode(token)}]),
            ("GET", ["status", "leader"]) => "127.0.0.1:8300".into(),
            ("GET", ["agent", "self"]) => json!({"Config": {"Version": "1.20.0"}}),
            ("GET", ["agent", "services"]) => json!(self.services),
            ("PUT", ["agent", "service", "register"]) => {
                let entry =
                    json!({"Service": body["Name"], "Address": body["Address"], "Port": body["Port"], "Token": token});
                json!(self.services.insert(body["ID"].as_str().unwrap().into(), entry))
            }
            ("PUT", ["agent", "service", "deregister", id]) => json!(self.services.remove(*id)),
            _ => return (404, Value::Null),
        };
        (200, found)
    }
}

struct FakeConsul {
    address: SocketAddr,
    state: Arc<Mutex<ConsulState>>,
}

impl FakeConsul {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let consul = Self { address: listener.local_addr().unwrap(), state: Arc::default() };
        let state = consul.state.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten().take_while(|_| !state.lock().unwrap().is_closed) {
                serve(&stream, &state);
            }
        });
        consul
    }

    fn state(&self) -> MutexGuard<'_, ConsulState> {
        self.state.lock().unwrap()
    }

    /// An agent that has this Consul, with `inner` in that block.
    fn agent(&self, inner: &str) -> Cluster {
        single_with_shop(
            "",
            &format!("consul {{\n address = \"{}\"\n token = {NODES_TOKEN:?}\n{inner}\n}}\n", self.address),
            &[],
        )
    }

    fn registered(&self) -> Vec<(String, String)> {
        let pair = |entry: &Value| ["Service", "Token"].map(|key| entry[key].as_str().unwrap().to_owned()).into();
        self.state().services.values().map(pair).collect()
    }
}

impl Drop for FakeConsul {
    fn drop(&mut self) {
        if let Ok(mut state) = self.state.lock() {
            state.is_closed = true;
        }
        TcpStream::connect(self.address).ok();
    }
}

fn serve(mut stream: &TcpStream, state: &Mutex<ConsulState>) -> Option<()> {
    let mut reader = BufReader::new(stream);
    let head: Vec<_> = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name));
    let mut body = vec![0; header("Content-Length: ").map_or(0, |length| length.parse().unwrap())];
    reader.read_exact(&mut body).ok()?;
    let mut words = head.first()?.split([' ', '?']);
    let token = header("X-Consul-Token: ").unwrap_or_default();
    let body = serde_json::from_slice(&body).unwrap_or_default();
    let (status, answer) = state.lock().unwrap().answer(words.next()?, words.next()?, token, &body);
    let answer = answer.to_string();
    write!(stream, "HTTP/1.1 {status} -\r\nX-Consul-Index: 1\r\nContent-Length: {}\r\n\r\n{answer}", answer.len()).ok()
}

fn reads_key(inner: &str) -> String {
    template("{{ key `whoami` }}", "local/f", inner)
}

#[test]
fn the_nodes_token_serves_only_trusted_namespaces() {
    let consul = FakeConsul::start();
    let cluster = consul.agent("");
    let reader = task("t", "cat local/f; echo $CONSUL_TOKEN", &reads_key(""));
    assert_eq!(run_batch_in(&cluster, "default", &["consul {}", &reader]).0, format!("{NODES_TOKEN}\n"));

    // The name of the second key would reveal the value of the first.
    let leaking_task = task("t", "true", &template("{{ (key `whoami` | printf `x/%s` | key) }}", "local/f", ""));
    cluster.write("j.hcl", &job_in("shop", "service", &[&leaking_task]));
    assert!(!cluster.cli(&["job", "plan", "j.hcl"]).text().contains(NODES_TOKEN));
    for blocks in [reader, service("api", 81, "") + &task("t", IDLE, "")] {
        cluster.write("j.hcl", &job_in("shop", "service", &[&blocks]));
        let words = ["\"shop\" in trusted_namespaces", "or with a workload identity for Consul"];
        cluster.cli(&["job", "run", "j.hcl"]).assert_exit(2, &words);
    }

    // Only the node can read a template that comes from a file.
    let writer = task("w", "echo '{{ key `whoami` }}' > ../alloc/source", "lifecycle { hook = \"prestart\" }");
    let from_file = "template {\n source = \"../alloc/source\"\n destination = \"local/f\"\n}";
    cluster.run_job(&job_in("shop", "service", &[&writer, &task("t", IDLE, from_file)]));
    await_why_in(&cluster, "shop", "access to Consul key \"whoami\" is denied: the job has no workload identity");
    assert_eq!((consul.registered(), consul.state().logins.len()), (vec![], 0));
}

#[test]
fn a_task_and_a_service_each_log_in_once_keep_their_tokens_through_a_restart_and_log_out() {
    let consul = FakeConsul::start();
    let mut cluster = consul.agent(&format!("{DEFAULTS}\n service_auth_method = \"for-services\""));
    let script = format!("echo $CONSUL_TOKEN $(cat secrets/consul_token) $(cat local/f) >> @DIR@/seen; {IDLE}");
    let named = service("${NOMAD_JOB_NAME}-api", 81, "");
    cluster.run_job(&job_in("shop", "service", &["consul {}", &named, &task("t", &script, &reads_key(""))]));
    until("it is registered", || consul.registered() == [("j-api".into(), "token-2".into())]);
    until("the task has its token", || cluster.read("seen") == "token-1 token-1 token-1\n");
    let keys = ["aud", "nomad_namespace", "nomad_task", "nomad_service"];
    let logins: Vec<_> =
        consul.state().logins.iter().map(|(method, claims)| json!([method, keys.map(|key| &claims[key])])).collect();
    let expected = json!([
        ["nomad-workloads", [["tasks"], "shop", "t", null]],
        ["for-services", [["services"], "shop", null, "j-api"]],
    ]);
    assert_eq!(json!(logins), expected);

    cluster.agent("solo").kill();
    consul.state().services.clear();
    cluster.agent("solo").start();
    until("it is registered again", || consul.registered() == [("j-api".into(), "token-2".into())]);
    until("it is stopped", || cluster.cli(&["job", "stop", "-namespace=shop", "-detach", "j"]).code == 0);
    until("both log out", || consul.state().logouts.len() == 2 && consul.state().services.is_empty());
    let mut state = consul.state();
    state.logouts.sort();
    assert_eq!((state.logouts.join(" "), state.logins.len()), ("token-1 token-2".into(), 2));
    assert_eq!(cluster.read("seen").lines().count(), 1);
}

#[test]
fn a_jobs_own_identities_wait_out_a_refusal_and_their_tokens_are_replaced_before_they_end() {
    let consul = FakeConsul::start();
    consul.state().refuses_logins = true;
    consul.state().tokens_expire = true;
    let cluster = consul.agent("");
    let identity = "identity {\n name = \"consul_default\"\n aud = [\"own\"]\n}\n";
    let inner =
        [identity, &reads_key("change_mode = \"noop\""), &service("api", 81, "identity { aud = [\"own\"] }")].concat();
    let script = "while :; do cat local/f > @DIR@/seen; sleep 0.05; done";
    cluster.run_job(&job_in("default", "service", &[&task("t", script, &inner)]));
    await_why_in(&cluster, "default", "the login at the auth method \"nomad-workloads\" fails: Consul answers 403");

    consul.state().refuses_logins = false;
    let is_later = |token: &str| token.strip_prefix("token-").and_then(|number| number.parse::<u32>().ok()) > Some(2);
    until("the service has another token", || consul.registered().iter().any(|(_, token)| is_later(token)));
    until("the template has another token", || is_later(&cluster.read("seen")));
    assert!(consul.state().logins.iter().all(|(_, claims)| claims["aud"] == json!(["own"])));
}

#[test]
fn job_run_exits_2_while_a_service_cannot_be_registered() {
    let consul = FakeConsul::start();
    consul.state().refuses_logins = true;
    let cluster = consul.agent(DEFAULTS);
    let run = |namespace, update| {
        cluster.write("j.hcl", &job_in(namespace, "service", &[update, &service("api", 81, ""), &task("t", IDLE, "")]));
        cluster.cli(&["job", "run", "j.hcl"])
    };
    let without_deployment = "update { max_parallel = 0 }";
    run("default", without_deployment).assert_exit(2, &["Service \"api\" is not registered", "403"]);
    run("shop", "").assert_exit(2, &["Service \"api\" is not registered", "The rollout goes on"]);

    consul.state().refuses_logins = false;
    until("why exits 0", || cluster.cli(&["why", "j"]).code == 0);
    run("default", without_deployment).assert_exit(0, &["j is running: 1 copy."]);
}
