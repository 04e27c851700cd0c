//! Tasks and a real Vault.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::support::daemon::Daemon;
use crate::support::http::{serve_canned, try_request};
use crate::support::jobs::{alloc_exec, await_alloc, await_why, task_events};
use crate::support::jobspec::{AWAIT_GO, NO_RETRIES, env_template, exec_task, job, renamed, task};
use crate::support::secrets::{PLANTED, assert_no_leak, follow_across_a_restart};
use crate::support::{Cluster, fresh_ip, single_with, until, until_some};

const ROOT: &str = "root-of-drovers-tests";

/// A development server on a loopback address of its own, which trusts one cluster's tasks.
/// It keeps nothing when it stops.
struct Vault {
    address: String,
    _process: Daemon,
}

impl Vault {
    fn start() -> (Self, Cluster) {
        Self::start_with(&[])
    }

    /// A Vault in which each read of the store `old` returns a lease of its own, as a database's credentials have.
    fn leasing() -> (Self, Cluster) {
        let (vault, cluster) = Self::start_with(&["-dev-leased-kv"]);
        vault.put("sys/mounts/old", json!({"type": "kv"}));
        vault.admit_tasks("1h");
        (vault, cluster)
    }

    fn start_with(more: &[&str]) -> (Self, Cluster) {
        let address = format!("{}:8200", fresh_ip());
        let flags = [
            "server",
            "-dev",
            "-dev-no-store-token",
            "-log-level=error",
            "-dev-root-token-id",
            ROOT,
            "-dev-listen-address",
            &address,
        ];
        let vault = Self { _process: Daemon::start("vault", &[&flags, more].concat()), address };
        until("Vault is ready", || vault.call("GET", "sys/mounts/secret", ROOT, &Value::Null).is_some());
        let cluster = single_with(&format!("vault {{\n enabled = true\n address = \"http://{}\"\n}}\n", vault.address));
        vault.put("sys/auth/jwt-nomad", json!({"type": "jwt"}));
        let keys = format!("{}/.well-known/jwks.json", cluster.live().url());
        vault.put(
            "auth/jwt-nomad/config",
            json!({"jwks_url": keys, "jwt_supported_algs": ["RS256", "EdDSA"], "default_role": "tasks"}),
        );
        let rules = ["secret/*", "old/*", "pki/*"]
            .map(|path| format!("path {path:?} {{ capabilities = [\"read\", \"list\", \"update\"] }}\n"));
        vault.put("sys/policies/acl/tasks", json!({"policy": rules.concat()}));
        (vault, cluster)
    }

    fn admit_tasks(&self, period: &str) {
        let claims = json!({"nomad_job_id": "j", "nomad_task": "t"});
        let role = json!({"role_type": "jwt", "bound_audiences": ["vault.io"], "bound_claims": claims, "user_claim": "nomad_job_id", "token_period": period, "token_policies": ["tasks"]});
        self.put("auth/jwt-nomad/role/tasks", role);
    }

    fn call(&self, method: &str, path: &str, token: &str, body: &Value) -> Option<Value> {
        let answer = try_request(
            method,
            &format!("http://{}/v1/{path}", self.address),
            ("X-Vault-Token", token),
            &body.to_string(),
        )?;
        Some(serde_json::from_str(&answer).unwrap_or_default())
    }

    fn put(&self, path: &str, body: Value) {
        until(path, || self.call("PUT", path, ROOT, &body).is_some());
    }

    /// What Vault knows of each lease of a path.
    fn leases(&self, path: &str) -> Vec<Value> {
        let listed = self.call("GET", &format!("sys/leases/lookup/{path}?list=true"), ROOT, &Value::Null);
        let look_up = |name: &Value| {
            let asked = json!({"lease_id": format!("{path}/{}", name.as_str()?)});
            Some(self.call("PUT", "sys/leases/lookup", ROOT, &asked)?["data"].take())
        };
        listed.unwrap_or_default()["data"]["keys"].as_array().into_iter().flatten().filter_map(look_up).collect()
    }

    fn token(&self, token: &str) -> Option<Value> {
        self.call("GET", "auth/token/lookup-self", token, &json!({}))
    }
}

#[test]
#[ignore = "needs Vault"]
fn a_task_waits_for_its_role_and_secrets_and_its_token_ends_with_it() {
    let (vault, cluster) = Vault::start();
    vault.put("sys/mounts/old", json!({"type": "kv"}));
    vault.put("old/a", json!({"word": "first"}));
    vault.put("secret/data/b", json!({"data": {"word": PLANTED}}));
    let text = r#"A={{ with secret "old/a" }}{{ .Data.word }}{{ end }}-{{ with secret "secret/c" }}{{ .Data.data.word }}{{ end }}-{{ secrets "secret" | join "," }}"#;
    let blocks = "vault { policies = [\"old\"] }\nsecret \"b\" {\n provider = \"vault\"\n path = \"secret/data/b\"\n}\nenv { B = \"${secret.b.word}\" }\n";
    let script = format!("echo $A $B $VAULT_TOKEN > @DIR@/got; {AWAIT_GO}");
    cluster.write("j.hcl", &job("batch", &[NO_RETRIES, &task("t", &script, &(env_template(text) + blocks))]));
    assert_eq!(cluster.cli(&["job", "run", "-detach", "j.hcl"]).text().matches("the role in Vault decides").count(), 1);
    await_why(&cluster, "could not be found");
    vault.admit_tasks("1h");
    await_why(&cluster, "Vault secret \"secret/c\" does not exist");
    vault.put("secret/data/c", json!({"data": {"word": "second"}}));
    let got = until_some("it runs", || Some(cluster.read("got")).filter(|got| got.ends_with('\n')));
    let (values, token) = got.trim().rsplit_once(' ').unwrap();
    assert!(values.starts_with("first-second-b") && values.ends_with(PLANTED), "{values}");
    assert!(vault.token(token).is_some());
    cluster.write("go", "");
    await_alloc(&cluster, "complete");
    until("the token is revoked", || vault.token(token).is_none());
    assert_no_leak(&cluster);
}

#[test]
#[ignore = "needs Vault"]
fn a_token_and_its_leases_outlast_the_agent_and_a_lost_one_restarts_the_task() {
    let (vault, mut cluster) = Vault::start();
    vault.admit_tasks("6s");
    vault.put("sys/mounts/pki", json!({"type": "pki"}));
    vault.put("pki/root/generate/internal", json!({"common_name": "top.test", "key_type": "ec"}));
    vault.put("pki/roles/any", json!({"allow_any_name": true, "key_type": "ec", "generate_lease": true, "ttl": "1h"}));
    let template =
        env_template(r#"LEASE={{ with secret "pki/issue/any" "common_name=a.test" }}{{ .LeaseID }}{{ end }}"#);
    cluster.run_job(&job(
        "service",
        &[&task(
            "t",
            "echo $VAULT_TOKEN $LEASE >> @DIR@/starts; exec sleep 600",
            &(template + "vault {}\nconstraint {\n attribute = \"${attr.vault.version}\"\n semver = \">= 0.6.1\"\n}"),
        )],
    ));
    let first = until_some("it runs", || Some(cluster.read("starts")).filter(|got| got.ends_with('\n')));
    let (token, lease) = first.trim().split_once(' ').unwrap();
    let has_lease = || vault.call("PUT", "sys/leases/lookup", ROOT, &json!({"lease_id": lease})).is_some();

    cluster.agent("solo").restart();
    until("the token is renewed past its first life", || {
        let known = &vault.token(token).unwrap()["data"];
        known["last_renewal_time"].as_i64() >= known["creation_time"].as_i64().map(|made| made + 5)
    });
    assert!(cluster.read("starts") == first && has_lease());

    vault.put("auth/token/revoke", json!({"token": token}));
    until("it runs with a new token and lease", || {
        cluster.read("starts").lines().last().is_some_and(|line| !line.contains(token) && !line.contains(lease))
    });
}

#[test]
#[ignore = "needs Vault"]
fn other_inputs_are_followed_when_the_agent_restarts_while_vault_is_away() {
    let (vault, mut cluster) = Vault::start();
    vault.admit_tasks("1h");
    follow_across_a_restart(&mut cluster, "vault {}\nenv { WORD = \"${VAULT_TOKEN}\" }\n", |_| drop(vault));
    let words = cluster.read("words");
    let (token, _) = words.split_once(' ').unwrap();
    assert_eq!(words, format!("{token} before\n{token} after\n"));
}

#[test]
#[ignore = "needs Vault"]
fn one_task_watches_a_secret_and_each_reads_it_with_its_own_token() {
    let (vault, cluster) = Vault::start();
    for (role, policy) in [("tasks", "tasks"), ("stranger", "default")] {
        let rules = json!({"role_type": "jwt", "bound_audiences": ["vault.io"], "user_claim": "nomad_job_id", "token_policies": [policy]});
        vault.put(&format!("auth/jwt-nomad/role/{role}"), rules);
    }
    vault.put("sys/mounts/old", json!({"type": "kv"}));
    vault.put("old/a", json!({"word": "first", "ttl": "1s"}));
    vault.put("sys/audit/file", json!({"type": "file", "options": {"file_path": cluster.path("audit")}}));
    let reader = |role: &str| {
        let template = env_template(r#"A={{ with secret "old/a" }}{{ .Data.word }}{{ end }}"#);
        task("t", "echo $A >> @DIR@/words; exec sleep 600", &format!("{template}vault {{ role = {role:?} }}"))
    };
    let reads_by_token = || {
        let mut reads = BTreeMap::<String, usize>::new();
        for entry in cluster.read("audit").lines().flat_map(serde_json::from_str::<Value>) {
            let request = &entry["request"];
            if entry["type"] == "request" && request["operation"] == "read" && request["path"] == "old/a" {
                *reads.entry(request["client_token"].to_string()).or_default() += 1;
            }
        }
        let mut counts: Vec<_> = reads.into_values().collect();
        counts.sort_unstable();
        counts
    };
    let readers = job("service", &["count = 3\nupdate { max_parallel = 0 }", &reader("tasks")]);
    cluster.run_job(&renamed(&readers, "readers"));
    until("it is looked at several times", || matches!(reads_by_token()[..], [_, _, most] if most > 3));
    assert_eq!(reads_by_token()[..2], [1, 1]);

    cluster.write("j.hcl", &job("service", &[&reader("stranger")]));
    cluster.cli(&["job", "run", "-detach", "j.hcl"]).ok();
    await_why(&cluster, "access to Vault secret \"old/a\" is denied");
    vault.put("old/a", json!({"word": "second", "ttl": "1s"}));
    until("all who may have it", || cluster.read("words") == "first\n".repeat(3) + &"second\n".repeat(3));
    await_why(&cluster, "is denied");
}

#[test]
#[ignore = "needs Vault"]
fn the_lease_of_a_secret_block_is_renewed_across_the_agents_restart_and_replaced_when_it_ends() {
    let (vault, mut cluster) = Vault::leasing();
    vault.put("old/db", json!({"word": "first", "ttl": "10s"}));
    let blocks =
        "vault {}\nsecret \"db\" {\n provider = \"vault\"\n path = \"old/db\"\n}\nenv { A = \"${secret.db.word}\" }";
    let copy = "\ntemplate {\n data = \"{{ env `A` }}\"\n destination = \"secrets/a\"\n change_mode = \"noop\"\n}";
    let inner = [blocks, copy].concat();
    cluster.run_job(&job("service", &[&task("t", "echo $A >> @DIR@/words; exec sleep 600", &inner)]));
    until("it runs", || cluster.read("words") == "first\n");
    let lease = || vault.leases("old/db").pop().unwrap();
    let first = lease();
    until("it is renewed", || lease()["last_renewal"].is_string());
    cluster.agent("solo").kill();
    let before = lease()["last_renewal"].take();
    cluster.agent("solo").start();
    until("the next agent renews it", || lease()["last_renewal"] != before);
    assert_eq!((&lease()["id"], vault.leases("old/db").len()), (&first["id"], 1));

    vault.put("sys/leases/revoke", json!({"lease_id": first["id"], "sync": true}));
    vault.put("old/db", json!({"word": PLANTED, "ttl": "10s"}));
    until("it runs with another", || cluster.read("words") == format!("first\n{PLANTED}\n"));
    let copy = format!("solo/data/alloc/{}/t/secrets/a", await_alloc(&cluster, "running"));
    until("a template that reads it follows", || cluster.read(&copy) == PLANTED);
    assert_no_leak(&cluster);
}

#[test]
#[ignore = "needs Vault"]
fn a_lease_that_no_template_uses_ends_once_the_process_that_had_it_has_gone() {
    let (vault, cluster) = Vault::leasing();
    for name in ["a", "b"] {
        vault.put(&format!("old/{name}"), json!({"word": name, "ttl": "1h"}));
    }
    let choose = |name: &str| cluster.cli(&["var", "put", "-force", "which", &format!("name={name}")]).ok();
    let template =
        env_template(r#"A={{ with secret (print "old/" (nomadVar "which").name) }}{{ .Data.word }}{{ end }}"#);
    let inner = template + "vault {}\nkill_timeout = \"1s\"\n";
    choose("a");
    let pace = "update { min_healthy_time = \"0s\" }";
    cluster.run_job(&job("service", &[pace, &task("t", "echo $A >> @DIR@/words; exec sleep 600", &inner)]));
    until("it runs", || cluster.read("words") == "a\n");

    // The name comes from a secret, so it is not shown. What the task has stays good meanwhile.
    choose(PLANTED);
    let alloc = await_alloc(&cluster, "running");
    let messages = || task_events(&cluster, &alloc, "t", "DisplayMessage").concat();
    until("the missing secret is reported", || {
        messages().contains("Vault secret \"<made from a secret at line 1>\" does not exist")
    });
    assert_eq!(vault.leases("old/a").len(), 1);

    choose("b");
    until("the first lease ends", || vault.leases("old/a").is_empty());
    assert_eq!((cluster.read("words"), vault.leases("old/b").len()), ("a\nb\n".into(), 1));
    choose("a");
    until("the second ends, and there is a new one", || vault.leases("old/b").is_empty());
    assert_eq!((cluster.read("words"), vault.leases("old/a").len()), ("a\nb\na\n".into(), 1));
    assert_no_leak(&cluster);
}

#[test]
#[ignore = "needs root and Vault"]
fn with_disable_file_the_token_is_nowhere_in_a_tasks_directory_and_outlasts_the_agent() {
    let (vault, mut cluster) = Vault::start();
    vault.admit_tasks("1h");
    cluster.run_job(&job("service", &[&exec_task("t", "exec sleep 600", "", "vault { disable_file = true }")]));
    let alloc = await_alloc(&cluster, "running");
    let token = |cluster: &Cluster| alloc_exec(cluster, &alloc, "t", "printf %s $VAULT_TOKEN");
    let first = token(&cluster);
    assert!(vault.token(&first).is_some());
    assert_eq!(alloc_exec(&cluster, &alloc, "t", "grep -rlsF $VAULT_TOKEN /private /secrets /local /alloc; true"), "");
    let served = cluster.cli(&["alloc", "fs", &alloc, ".safe-t/vault_token"]).text();
    assert!(served.contains("not served"), "{served}");

    cluster.agent("solo").restart();
    let asked = ["alloc", "exec", &alloc, "sh", "-c", "printf %s $VAULT_TOKEN"];
    until("the next agent has the same", || cluster.cli(&asked).stdout == first);
    cluster.cli(&["job", "stop", "j"]).ok();
    until("it is revoked", || vault.token(&first).is_none());
}

#[test]
#[ignore = "needs Vault"]
fn the_token_of_a_task_that_ended_while_the_agent_was_down_is_revoked_by_the_next() {
    let (vault, mut cluster) = Vault::start();
    vault.admit_tasks("1h");
    let script = format!("echo $$ $VAULT_TOKEN > @DIR@/got; {AWAIT_GO}");
    cluster.run_job(&job("batch", &[NO_RETRIES, &task("t", &script, "vault {}")]));
    let got = until_some("it runs", || Some(cluster.read("got")).filter(|got| got.ends_with('\n')));
    let (pid, token) = got.trim().split_once(' ').unwrap();
    await_alloc(&cluster, "running");

    cluster.agent("solo").kill();
    cluster.write("go", "");
    until("the task has ended", || !std::path::Path::new("/proc").join(pid).exists());
    assert!(vault.token(token).is_some());
    cluster.agent("solo").start();
    until("the token is revoked", || vault.token(token).is_none());
}

#[test]
#[ignore = "needs Vault"]
fn an_approle_secret_id_is_issued_with_no_data_and_kept_for_its_life() {
    let (vault, mut cluster) = Vault::start();
    vault.admit_tasks("1h");
    vault.put("sys/auth/approle", json!({"type": "approle"}));
    vault.put("sys/policies/acl/tasks", json!({"policy": r#"path "auth/approle/*" { capabilities = ["update"] }"#}));
    let template = |role: &str, ttl: &str| {
        vault.put(&format!("auth/approle/role/{role}"), json!({"secret_id_ttl": ttl}));
        let text = format!(r#"WORD={{{{ (secret "auth/approle/role/{role}/secret-id" "").Data.secret_id }}}}"#);
        env_template(&text).replace("secrets/env", "secrets/id") + "vault {}\n"
    };
    follow_across_a_restart(&mut cluster, &template("long", "24h"), |_| {});
    let ids = |cluster: &Cluster| BTreeSet::from_iter(cluster.read("words").lines().map(|line| line[..36].to_owned()));
    assert_eq!(ids(&cluster).len(), 1);

    let script = "echo $WORD >> @DIR@/words; exec sleep 600";
    cluster.run_job(&job(
        "service",
        &["update { min_healthy_time = \"0s\" }", &task("t", script, &template("short", "3s"))],
    ));
    until("one that runs out is replaced", || ids(&cluster).len() >= 3);
}

#[test]
#[ignore = "needs Vault"]
fn a_role_can_bind_the_extra_claims_of_the_servers_settings() {
    let (vault, mut cluster) = Vault::start();
    let claims = "vault {\n default_identity {\n extra_claims { who = \"${job.namespace}:${job.id}:${task.name}@${node.pool}\" }\n}\n}\n";
    cluster.write("solo/agent.hcl", &(cluster.read("solo/agent.hcl") + claims));
    cluster.agent("solo").restart();
    cluster.leader();
    let bound = json!({"/extra_claims/who": "default:j:t@default"});
    let role = json!({"role_type": "jwt", "bound_audiences": ["vault.io"], "bound_claims": bound, "user_claim": "/extra_claims/who", "user_claim_json_pointer": true});
    vault.put("auth/jwt-nomad/role/tasks", role);
    cluster.run_job(&job("batch", &[NO_RETRIES, &task("t", "true", "vault {}")]));
    await_alloc(&cluster, "complete");
}

#[test]
fn vault_is_reached_under_the_path_in_its_address() {
    let address = serve_canned(|request| match request.starts_with("GET /behind/proxy/v1/sys/seal-status ") {
        true => ("200 OK".into(), json!({"version": "9.9.9"}).to_string()),
        false => ("404 Not Found".into(), String::new()),
    });
    let cluster =
        single_with(&format!("vault {{\n enabled = true\n address = \"http://{address}/behind/proxy/\"\n}}\n"));
    let node = format!("/v1/node/{}", cluster.node_id("solo"));
    cluster.live().await_json(&node, |node| node["Attributes"]["vault.version"] == "9.9.9");
}
