//! Variables, root keys and workload identities.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::acl::{User, cluster_with_acl};
use crate::support::jobs::{await_alloc, await_why};
use crate::support::jobspec::{AWAIT_GO, IDLE, NO_RETRIES, env_template, job, task};
use crate::support::secrets::{PLANTED, assert_no_leak, follow_across_a_restart};
use crate::support::{CLUSTER_KEY, Cluster, until, until_some};

#[test]
fn a_variable_is_replaced_or_purged_only_as_its_writer_expects() {
    let cluster = Cluster::single("");
    let var = |args: &[&str]| cluster.cli(&[&["var"], args].concat());
    var(&["put", "shop/db", "word=a=b ${x}\n"]).ok();
    assert!(var(&["put", "shop/db", "word=other"]).text().contains("-force"));
    assert!(var(&["put", "-check-index=1", "shop/db", "word=other"]).text().contains("expected index 1"));
    assert!(var(&["purge", "-check-index=1", "shop/db"]).text().contains("expected index 1"));
    for layout in ["-out=hcl", "-out=json"] {
        cluster.write("saved", &format!("\u{feff}{}", var(&["get", layout, "shop/db"]).ok().replace('\n', "\r\n")));
        var(&["put", "@saved", "more=1"]).ok();
        assert_eq!(var(&["get", "-item", "word", "shop/db"]).ok(), "a=b ${x}\n");
        assert_eq!(var(&["put", "@saved"]).code, 1, "the file is out of date by now");
    }
    assert!(var(&["put", "a.b", "k=v"]).text().contains("letters, digits"));
    assert!(var(&["put", "big", &format!("k={}", "v".repeat(64 << 10))]).text().contains("64 KiB"));
    assert_eq!(var(&["list", "-out=terse", "sh"]).ok(), "shop/db\n");
    var(&["purge", "shop/db"]).ok();
    assert_eq!(cluster.live().request("GET", "/v1/var/shop/db", &[], b"").0, 404);
}

#[test]
fn a_lock_has_one_holder_until_its_command_ends() {
    let cluster = Cluster::single("");
    let mut holder =
        cluster.command(&["var", "lock", "turn", "touch held; until [ -e go ]; do sleep 0.02; done; exit 7"]);
    let mut holder = holder.stdin(Stdio::null()).spawn().unwrap();
    until("it is held", || cluster.path("held").exists());
    cluster.cli(&["var", "lock", "-early-return", "turn", "touch", "second"]).ok();
    let refusal = cluster.cli(&["var", "put", "-force", "turn", "k=v"]).text();
    let ran_beside = cluster.path("second").exists();
    cluster.write("go", "");
    assert_eq!(holder.wait().unwrap().code(), Some(7));
    assert!(refusal.contains("is locked") && !ran_beside, "{refusal}");
    assert_eq!(cluster.cli(&["var", "lock", "-shell=false", "turn", "echo", "-n", "free"]).ok(), "free");
}

#[test]
fn a_secret_reaches_its_task_and_outlives_both_keys_but_is_written_nowhere_else() {
    let mut cluster = Cluster::single("");
    let secret = "secret \"db\" {\n provider = \"nomad\"\n path = \"nomad/jobs/${NOMAD_JOB_ID}\"\n}";
    let env = "env { B = \"${secret.db.word}\" }\n";
    let template = env_template("A={{ with nomadVar \"nomad/jobs/j\" }}{{ .word }}{{ end }}");
    cluster.write(
        "j.hcl",
        &job("batch", &[NO_RETRIES, secret, &task("t", "echo $A $B > @DIR@/got", &[env, &template].concat())]),
    );
    assert!(cluster.cli(&["job", "plan", "j.hcl"]).text().contains("variable \"nomad/jobs/j\" does not exist"));
    cluster.cli(&["job", "run", "-detach", "j.hcl"]).ok();
    await_why(&cluster, "variable \"nomad/jobs/j\" does not exist");
    cluster.cli(&["var", "put", "nomad/jobs/j", &format!("word={PLANTED}")]).ok();
    await_alloc(&cluster, "complete");
    assert_eq!(cluster.read("got"), format!("{PLANTED} {PLANTED}\n"));
    assert_no_leak(&cluster);

    let first = cluster.live().get("/v1/operator/keyring/keys")[0]["KeyID"].as_str().unwrap().to_owned();
    let keyring = |args: &[&str]| cluster.cli(&[&["operator", "root", "keyring"], args].concat());
    keyring(&["rotate", "-now"]).ok();
    assert!(keyring(&["remove", "-force", &first]).text().contains("-full"));
    keyring(&["rotate", "-full"]).ok();
    keyring(&["remove", &first]).ok();

    let new = cluster.cli(&["operator", "gossip", "keyring", "generate"]).ok();
    let settings = cluster.read("solo/agent.hcl");
    for keys in [format!("{},{CLUSTER_KEY}", new.trim()), new.trim().into()] {
        cluster.agent("solo").kill();
        cluster.write("solo/agent.hcl", &settings.replace(CLUSTER_KEY, &keys));
        cluster.agent("solo").start();
        until("the keys are wrapped anew", || cluster.live().log().contains("renewed the cluster's authority"));
        cluster.live().await_json("/v1/var/nomad/jobs/j", |variable| variable["Items"]["word"] == PLANTED);
    }
}

#[test]
fn a_secret_block_keeps_its_items_across_the_agents_restart_though_its_variable_is_gone() {
    let mut cluster = Cluster::single("");
    cluster.cli(&["var", "put", "once", &format!("word={PLANTED}")]).ok();
    let blocks = "secret \"s\" {\n provider = \"nomad\"\n path = \"once\"\n}\nenv { WORD = \"${secret.s.word}\" }\n";
    follow_across_a_restart(&mut cluster, blocks, |cluster| drop(cluster.cli(&["var", "purge", "once"]).ok()));
    assert_eq!(cluster.read("words"), format!("{PLANTED} before\n{PLANTED} after\n"));
    assert_no_leak(&cluster);
}

/// The status of a GET through a task's socket.
fn status_over_socket(socket: &str, path: &str, token: &str) -> String {
    let mut stream = UnixStream::connect(socket).unwrap();
    let mut answer = String::new();
    write!(stream, "GET {path} HTTP/1.0\r\nAuthorization: Bearer {token}\r\n\r\n").unwrap();
    stream.read_to_string(&mut answer).unwrap();
    answer.split(' ').nth(1).unwrap().into()
}

const IDENTITIES: &str =
    "identity { env = true }\nidentity {\n name = \"far\"\n aud = [\"far.test\"]\n file = true\n}\n";
const SAVE_CREDENTIALS: &str = "echo $NOMAD_UNIX_ADDR $NOMAD_TOKEN $(cat secrets/nomad_far.jwt) > @DIR@/credentials";

/// The task's socket, its own token, and the one for somebody else.
fn await_credentials(cluster: &Cluster) -> [String; 3] {
    until_some("the task has saved its credentials", || {
        let words: Vec<_> =
            cluster.read("credentials").replace("unix://", "").split_whitespace().map(str::to_owned).collect();
        words.try_into().ok()
    })
}

#[test]
fn a_task_reads_its_own_variables_and_others_only_by_policy() {
    let cluster = cluster_with_acl("");
    let root = User::bootstrap(cluster.live());
    let cli = |args: &[&str]| cluster.cli_as(&root.token, args);
    for path in ["nomad/jobs/j", "nomad/jobs/other", "shared/a"] {
        cli(&["var", "put", path, "k=v"]).ok();
    }
    let template = env_template("A={{ with nomadVar \"shared/a\" }}{{ .k }}{{ end }}");
    cluster.write(
        "j.hcl",
        &job(
            "batch",
            &[NO_RETRIES, &task("t", &format!("{SAVE_CREDENTIALS}; {AWAIT_GO}"), &[IDENTITIES, &template].concat())],
        ),
    );
    cli(&["job", "run", "-detach", "j.hcl"]).ok();
    until("the denial is named", || cli(&["why", "j"]).stdout.contains("access to variable \"shared/a\" is denied"));
    let rules = "namespace \"default\" {\n variables {\n path \"shared/*\" { capabilities = [\"read\"] }\n}\n}";
    cluster.write("rules", rules);
    cli(&["acl", "policy", "apply", "-job", "j", "-group", "g", "sharing", "rules"]).ok();

    let [socket, own, far] = await_credentials(&cluster);
    let paths = ["/v1/var/nomad/jobs/j", "/v1/var/shared/a", "/v1/services", "/v1/var/nomad/jobs/other", "/v1/jobs"];
    assert_eq!(paths.map(|path| status_over_socket(&socket, path, &own)), ["200", "200", "200", "403", "403"]);
    assert_eq!(status_over_socket(&socket, paths[0], &far), "403", "an identity for somebody else opens nothing");
    let task = User::new(root.agent, own);
    let reader = root.with_policy("reader", rules);
    assert_eq!(task.column("/v1/vars", "Path"), ["nomad/jobs/j", "shared/a"]);
    assert_eq!(reader.column("/v1/vars", "Path"), ["shared/a"]);
    for user in [&task, &reader] {
        assert_eq!(user.call("PUT", "/v1/var/shared/a", json!({"Items": {"k": "w"}})).0, 403);
        assert_eq!(user.call("DELETE", "/v1/var/nomad/jobs/j", Value::Null).0, 403);
    }
    cluster.write("go", "");
    until("the identity ends with its allocation", || task.status(paths[0]) == 403);
}

#[test]
fn an_identity_is_renewed_and_its_socket_is_never_open_even_with_tokens_off() {
    let mut cluster = Cluster::single("");
    let brief = "identity {\n name = \"brief\"\n aud = [\"a\"]\n file = true\n ttl = \"2s\"\n change_mode = \"signal\"\n change_signal = \"SIGHUP\"\n}";
    let script = format!(
        "trap 'cat secrets/nomad_brief.jwt > @DIR@/new' HUP; cp secrets/nomad_brief.jwt @DIR@/old; {SAVE_CREDENTIALS}; {IDLE}"
    );
    cluster.run_job(&job("service", &[&task("t", &script, &[IDENTITIES, brief].concat())]));
    let [socket, own, _] = await_credentials(&cluster);
    assert_eq!(["", &own].map(|token| status_over_socket(&socket, "/v1/jobs", token)), ["403", "200"]);
    assert_eq!(cluster.live().get("/.well-known/jwks.json")["keys"][0]["alg"], "EdDSA");

    cluster.agent("solo").kill();
    cluster.write("new", "");
    cluster.agent("solo").start();
    until("it is signalled for a new token", || !["", &cluster.read("old")].contains(&&*cluster.read("new")));
    assert_eq!(status_over_socket(&socket, "/v1/jobs", &own), "200");
}
