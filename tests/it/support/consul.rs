//! A real Consul agent.

use serde_json::Value;

use super::daemon::Daemon;
use super::http::try_request;
use super::{until, until_some};

pub(crate) const TOKEN: &str = "6f0c1d2e-consul-of-drovers-tests";

/// A development agent on a loopback address of its own. It keeps nothing when it stops.
pub(crate) struct Consul {
    pub(crate) ip: String,
    _process: Daemon,
}

impl Consul {
    pub(crate) fn start(ip: String, settings: &str) -> Self {
        let settings = format!("disable_update_check = true\n{settings}");
        let process = Daemon::start("consul", &["agent", "-dev", "-bind", &ip, "-client", &ip, "-hcl", &settings]);
        let consul = Self { ip, _process: process };
        until("Consul is ready", || consul.try_get("catalog/services").is_some_and(|all| all["consul"].is_array()));
        consul
    }

    pub(crate) fn block(&self) -> String {
        format!("consul {{ address = \"{}:8500\" }}\n", self.ip)
    }

    pub(crate) fn call(&self, method: &str, path: &str, body: &str) -> Option<String> {
        try_request(method, &format!("http://{}:8500/v1/{path}", self.ip), ("X-Consul-Token", TOKEN), body)
    }

    fn try_get(&self, path: &str) -> Option<Value> {
        self.call("GET", path, "").map(|body| serde_json::from_str(&body).unwrap())
    }

    /// The agent's `services` or `checks`, in order of id.
    #[track_caller]
    pub(crate) fn all(&self, kind: &str) -> Vec<Value> {
        self.try_all(kind).expect("Consul answers")
    }

    fn try_all(&self, kind: &str) -> Option<Vec<Value>> {
        Some(self.try_get(&format!("agent/{kind}"))?.as_object()?.values().cloned().collect())
    }

    #[track_caller]
    pub(crate) fn await_all(&self, kind: &str, count: usize) -> Vec<Value> {
        until_some(&format!("{count} {kind} in Consul"), || self.try_all(kind).filter(|all| all.len() == count))
    }

    #[track_caller]
    pub(crate) fn await_statuses(&self, statuses: &[&str]) {
        until(&format!("{statuses:?} in Consul"), || {
            self.try_all("checks").is_some_and(|checks| checks.iter().map(|check| &check["Status"]).eq(statuses))
        });
    }
}
