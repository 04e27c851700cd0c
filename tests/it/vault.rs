//! Tasks and a real Vault.

use serde_json::{Value, json};

use crate::harness::{Cluster, fresh_ip, until, until_some};
use crate::services::{await_why, single_with};
use crate::services_peers::{Program, ask};
use crate::tasks::{AWAIT_GO, ONCE, job, one, task};
use crate::variables::{PLANTED, assert_no_leak, env_template, follow_across_a_restart};

const ROOT: &str = "root-of-drovers-tests";

/// At a loopback address of its own, with a cluster whose tasks it lets in. It keeps nothing when it stops.
struct Vault {
    address: String,
    _process: Program,
}

impl Vault {
    fn start() -> (Self, Cluster) {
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
        let vault = Self { _process: Program::start("vault", &flags), address };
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
        let answer =
            ask(method, &format!("http://{}/v1/{path}", self.address), ("X-Vault-Token", token), &body.to_string())?;
        Some(serde_json::from_str(&answer).unwrap_or_default())
    }

    fn put(&self, path: &str, body: Value) {
        until(path, || self.call("PUT", path, ROOT, &body).is_some());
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
    cluster.write("j.hcl", &job("batch", &[ONCE, &task("t", &script, &(env_template(text) + blocks))]));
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
    one(&cluster, "complete");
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

    cluster.agent("solo").kill();
    cluster.agent("solo").start();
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
