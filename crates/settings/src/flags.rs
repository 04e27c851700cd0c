//! The flags of `drover agent`. Each stands for one key, and is read as a tiny file that sets it.

use serde_json::{Value, json};

/// One command-line flag.
#[derive(Debug, PartialEq, Eq)]
pub struct Flag {
    pub name: &'static str,
    pub kind: FlagKind,
    /// Empty for a flag that is accepted only so that Nomad's command lines keep working.
    pub help: &'static str,
    /// The dotted path of the setting that the flag stands for.
    key: &'static str,
}

/// What a flag takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FlagKind {
    /// Takes `true` or `false`.
    Switch,
    /// Takes one value; the last one given counts.
    Value,
    /// May be given several times, and all values count.
    List,
}

impl Flag {
    /// The settings file, in JSON, that is equivalent to giving this flag these values.
    pub(crate) fn as_file(&self, values: &[String]) -> String {
        let value = match (self.kind, self.key) {
            // An object for each pair, so that a value may hold commas.
            (_, "client.meta") => values.iter().map(|text| meta(text)).collect(),
            (FlagKind::List, _) => json!(values.join(",")),
            _ => json!(values.last()),
        };
        self.key.rsplit('.').fold(value, |inner, key| json!({ key: inner })).to_string()
    }
}

/// Reads one `-meta` value: `a=1,b=2` is two keys, as in fleet, and `a=1,2` is one, as in Nomad.
fn meta(text: &str) -> Value {
    match text.split_once('=') {
        Some((key, value)) if !text.split(',').all(|pair| pair.contains('=')) => json!({ key: value }),
        _ => json!(text),
    }
}

const fn flag(name: &'static str, kind: FlagKind, key: &'static str, help: &'static str) -> Flag {
    Flag { name, kind, help, key }
}

/// Every flag that stands for a setting.
pub const FLAGS: &[Flag] = {
    use FlagKind::{List, Switch, Value};
    &[
        flag("node", Value, "name", "The agent's name [default: the host name]"),
        flag("region", Value, "region", "The agent's region"),
        flag("dc", Value, "datacenter", "The agent's datacenter"),
        flag("data-dir", Value, "data_dir", "Where the agent keeps its data"),
        flag("bind", Value, "bind_addr", "The address to listen on [default: 127.0.0.1]"),
        flag("log-level", Value, "log_level", "trace, debug, info, warn, error or off"),
        flag("acl-enabled", Switch, "acl.enabled", "Whether the API needs a token [default: true]"),
        flag("server", Switch, "server.enabled", "Run a server"),
        flag("bootstrap-expect", Value, "server.bootstrap_expect", "How many servers start the cluster"),
        flag("encrypt", Value, "server.encrypt", "The cluster's key"),
        flag("join", List, "server.server_join.start_join", "The same as -retry-join"),
        flag("retry-join", List, "server.server_join.retry_join", "Another server's address"),
        flag("client", Switch, "client.enabled", "Run tasks"),
        flag("servers", List, "client.servers", "The servers' addresses, with commas between them"),
        flag("client-intro-token", Value, "client.intro_token", "The token that admits a new client"),
        flag("node-class", Value, "client.node_class", "The node's class"),
        flag("node-pool", Value, "client.node_pool", "The node's pool"),
        flag("meta", List, "client.meta", "The node's metadata, as key=value"),
        flag("network-interface", Value, "client.network_interface", "Where tasks get their ports"),
        flag("state-dir", Value, "client.state_dir", "Where the client keeps its records"),
        flag("alloc-dir", Value, "client.alloc_dir", "Where allocations get their folders"),
        flag("acl-replication-token", Value, "acl.replication_token", ""),
        flag("log-include-location", Switch, "log_include_location", "Name the source of each line of the log"),
        flag("log-json", Switch, "log_json", "Write the log as JSON"),
        flag("plugin-dir", Value, "plugin_dir", ""),
        flag("rejoin", Switch, "server.rejoin_after_leave", ""),
        flag("retry-interval", Value, "server.server_join.retry_interval", ""),
        flag("retry-max", Value, "server.server_join.retry_max", ""),
        flag("consul-address", Value, "consul.address", "Where the Consul agent listens"),
        flag("consul-auth", Value, "consul.auth", ""),
        flag("consul-auto-advertise", Switch, "consul.auto_advertise", ""),
        flag("consul-ca-file", Value, "consul.ca_file", ""),
        flag("consul-cert-file", Value, "consul.cert_file", ""),
        flag("consul-checks-use-advertise", Switch, "consul.checks_use_advertise", ""),
        flag("consul-client-auto-join", Switch, "consul.client_auto_join", ""),
        flag("consul-client-service-name", Value, "consul.client_service_name", ""),
        flag("consul-key-file", Value, "consul.key_file", ""),
        flag("consul-server-auto-join", Switch, "consul.server_auto_join", ""),
        flag("consul-server-service-name", Value, "consul.server_service_name", ""),
        flag("consul-ssl", Switch, "consul.ssl", ""),
        flag("consul-token", Value, "consul.token", ""),
        flag("consul-verify-ssl", Switch, "consul.verify_ssl", ""),
        flag("vault-address", Value, "vault.address", ""),
        flag("vault-ca-file", Value, "vault.ca_file", ""),
        flag("vault-ca-path", Value, "vault.ca_path", ""),
        flag("vault-create-from-role", Value, "vault.create_from_role", ""),
        flag("vault-enabled", Switch, "vault.enabled", ""),
        flag("vault-token", Value, "vault.token", ""),
    ]
};
