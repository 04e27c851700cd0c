//! A cluster with ACLs on, and callers with tokens.

use serde_json::{Value, json};

use super::{Agent, Cluster, client_block, server_block};

/// An agent, called with one token, or with none if that is empty.
#[derive(Clone)]
pub(crate) struct User<'a> {
    pub(crate) agent: &'a Agent,
    pub(crate) token: String,
}

impl<'a> User<'a> {
    pub(crate) fn new(agent: &'a Agent, token: String) -> Self {
        Self { agent, token }
    }

    pub(crate) fn bootstrap(agent: &'a Agent) -> Self {
        User::new(agent, String::new()).with_token("/v1/acl/bootstrap", json!({}))
    }

    /// The user of the token that a PUT to `path` makes.
    pub(crate) fn with_token(&self, path: &str, body: Value) -> Self {
        Self::new(self.agent, self.ok("PUT", path, body)["SecretID"].as_str().unwrap().into())
    }

    /// Applies a policy, and makes a token that has it.
    pub(crate) fn with_policy(&self, name: &str, rules: &str) -> Self {
        self.ok("PUT", &format!("/v1/acl/policy/{name}"), json!({"Rules": rules}));
        self.with_token("/v1/acl/token", json!({"Type": "client", "Policies": [name]}))
    }

    pub(crate) fn call(&self, method: &str, path: &str, body: Value) -> (u16, String) {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        self.agent.request(method, path, &[("X-Nomad-Token", &self.token)], body.as_bytes())
    }

    #[track_caller]
    pub(crate) fn ok(&self, method: &str, path: &str, body: Value) -> Value {
        let (status, answer) = self.call(method, path, body);
        assert_eq!(status, 200, "{method} {path}: {answer}");
        serde_json::from_str(&answer).unwrap_or_default()
    }

    #[track_caller]
    pub(crate) fn get(&self, path: &str) -> Value {
        self.ok("GET", path, Value::Null)
    }

    pub(crate) fn status(&self, path: &str) -> u16 {
        self.call("GET", path, Value::Null).0
    }

    /// One field of each item of a list.
    #[track_caller]
    pub(crate) fn column(&self, path: &str, field: &str) -> Vec<String> {
        self.get(path).as_array().unwrap().iter().map(|item| item[field].as_str().unwrap().into()).collect()
    }
}

/// One agent, `solo`, that is server and client and wants tokens. Its first token has yet to be made.
pub(crate) fn cluster_with_acl(settings: &str) -> Cluster {
    let mut cluster = Cluster::new();
    cluster.add("solo", &[settings, &server_block(1, ""), &client_block("")].concat());
    // A job that arrives before the node has a blocked evaluation besides its own.
    cluster.live().await_json("/v1/agent/health", |health| health["client"]["ok"] == true);
    cluster.leader();
    cluster
}
