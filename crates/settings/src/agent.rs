//! The top level of a settings file, and the checks that need all files to have been read.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use drover_hcl::{Diagnostic, Node};

use crate::address::{Addresses, Host};
use crate::audit::{Audit, AuditBuilder};
use crate::consul::Consul;
use crate::dns::Dns;
use crate::log_file::{LogFile, LogFileBuilder};
use crate::section::Section;
use crate::telemetry::Telemetry;
use crate::value::{FromNode, Result, one_of};
use crate::{Client, HttpListener, Server};

/// An agent's settings, with every file and flag merged and every default filled in.
#[derive(Debug, Clone, PartialEq)]
pub struct Settings {
    /// Whether the agent was started with `-dev`.
    pub dev: bool,
    pub name: String,
    pub region: String,
    pub datacenter: String,
    /// An absolute path. Only a development agent may be without one.
    pub data_dir: Option<PathBuf>,
    pub log_level: LogLevel,
    pub log_json: bool,
    /// Whether each log line names the source line that wrote it.
    pub log_location: bool,
    pub log_file: Option<LogFile>,
    pub telemetry: Telemetry,
    pub ui: crate::Ui,
    pub audit: Option<Audit>,
    /// Never empty. A port of 0 asks for any free one.
    pub http: Vec<HttpListener>,
    /// The address that other agents connect to.
    pub rpc: SocketAddr,
    /// The `host:port` that others are given for the API.
    pub advertise_http: String,
    /// The `host:port` that other agents are given to connect to.
    pub advertise_rpc: String,
    /// The user's own certificate for HTTPS, in place of one from the cluster's authority.
    pub certificate: Option<Certificate>,
    /// More names that a request's `Host` header may have.
    pub http_allowed_hosts: Vec<String>,
    /// A Unix socket at which the API is served too.
    pub fleet_socket: Option<PathBuf>,
    /// The most connections from one address; 0 for no limit.
    pub http_connections_per_client: usize,
    pub acl: Acl,
    pub consul: Consul,
    pub vault: crate::Vault,
    /// The address of the DNS server, if it is enabled.
    pub dns: Option<SocketAddr>,
    /// Globs for the namespaces whose services are answered in DNS, which has no access control.
    pub dns_namespaces: Vec<String>,
    pub leave_on: LeaveOn,
    pub server: Option<Server>,
    pub client: Option<Client>,
    /// The keys that were given and have no effect in drover, sorted, for the log.
    pub ignored: Vec<String>,
}

/// The signals on which a client with `drain_on_shutdown` is drained.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct LeaveOn {
    pub interrupt: bool,
    pub terminate: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LogLevel {
    Trace,
    Debug,
    Info,
    Warn,
    Error,
    Off,
}

/// The PEM files of a certificate for HTTPS.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Certificate {
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
}

/// The `acl` block.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Acl {
    pub enabled: bool,
    /// The shortest and longest TTL that an expiring token may be given.
    pub token_lifetimes: RangeInclusive<Duration>,
}

/// The settings so far. Each file overrides what the earlier ones set.
pub(crate) struct SettingsBuilder {
    dev: bool,
    name: Option<String>,
    region: String,
    datacenter: String,
    data_dir: Option<PathBuf>,
    log_level: LogLevel,
    log_json: bool,
    log_location: bool,
    log_file: LogFileBuilder,
    telemetry: Telemetry,
    ui: crate::Ui,
    audit: AuditBuilder,
    addresses: Addresses,
    https: Option<bool>,
    cert_file: Option<PathBuf>,
    key_file: Option<PathBuf>,
    allowed_hosts: Vec<String>,
    fleet_socket: Option<PathBuf>,
    connections_per_client: usize,
    acl: Option<bool>,
    token_lifetime_min: Duration,
    token_lifetime_max: Duration,
    consul: Consul,
    vault: crate::Vault,
    dns: Dns,
    leave_on: LeaveOn,
    is_server: bool,
    server: Server,
    is_client: bool,
    client: Client,
}

const LOG_LEVELS: [(&str, LogLevel); 6] = [
    ("trace", LogLevel::Trace),
    ("debug", LogLevel::Debug),
    ("info", LogLevel::Info),
    ("warn", LogLevel::Warn),
    ("error", LogLevel::Error),
    ("off", LogLevel::Off),
];

impl SettingsBuilder {
    pub(crate) fn new(dev: bool) -> Self {
        Self {
            dev,
            name: None,
            region: "global".to_owned(),
            datacenter: "dc1".to_owned(),
            data_dir: None,
            log_level: LogLevel::Info,
            log_json: false,
            log_location: false,
            log_file: LogFileBuilder::default(),
            telemetry: Telemetry::default(),
            ui: crate::Ui::default(),
            audit: AuditBuilder::default(),
            addresses: Addresses::default(),
            https: None,
            cert_file: None,
            key_file: None,
            allowed_hosts: Vec::new(),
            fleet_socket: None,
            connections_per_client: 100,
            acl: None,
            token_lifetime_min: Duration::from_mins(1),
            token_lifetime_max: Duration::from_hours(24),
            consul: Consul::default(),
            vault: crate::Vault::default(),
            dns: Dns::default(),
            leave_on: LeaveOn::default(),
            is_server: dev,
            server: Server { bootstrap_expect: usize::from(dev), ..Server::default() },
            is_client: dev,
            client: Client::new(dev),
        }
    }

    pub(crate) fn read(&mut self, file: &mut Section<'_>, host: &Host) {
        file.set("name", &mut self.name);
        file.set("region", &mut self.region);
        file.set("datacenter", &mut self.datacenter);
        file.set("data_dir", &mut self.data_dir);
        file.set_with("log_level", &mut self.log_level, |node| one_of(node, &LOG_LEVELS));
        file.set("log_json", &mut self.log_json);
        file.set("leave_on_interrupt", &mut self.leave_on.interrupt);
        file.set("leave_on_terminate", &mut self.leave_on.terminate);
        file.set("log_include_location", &mut self.log_location);
        self.log_file.read(file);
        file.block("telemetry", |telemetry| self.telemetry.read(telemetry));
        file.block("ui", |ui| self.ui.read(ui));
        file.block("audit", |audit| self.audit.read(audit));
        self.addresses.read(file, host);
        self.allowed_hosts.extend(file.get("http_allowed_hosts", Vec::<String>::from_node).unwrap_or_default());
        file.set("fleet_socket", &mut self.fleet_socket);
        file.block("tls", |tls| self.read_tls(tls));
        file.block("acl", |acl| {
            acl.set_safeguard("enabled", &mut self.acl);
            acl.set_nonzero::<Duration, _>("token_min_expiration_ttl", &mut self.token_lifetime_min);
            acl.set_nonzero::<Duration, _>("token_max_expiration_ttl", &mut self.token_lifetime_max);
            acl.ignore("policy_ttl replication_token role_ttl token_ttl");
        });
        file.block("consul", |consul| self.consul.read(consul));
        file.block("vault", |vault| self.vault.read(vault));
        file.block("dns", |dns| self.dns.read(dns));
        file.block("limits", |limits| {
            limits.set("http_max_conns_per_client", &mut self.connections_per_client);
            limits.ignore("https_handshake_timeout rpc_handshake_timeout rpc_max_conns_per_client");
        });
        // As in Nomad, a shared file that says `enabled = false` does not undo the file that gave the agent its role.
        file.block("server", |server| {
            self.is_server |= server.get("enabled", Node::boolean).unwrap_or(false);
            self.server.read(server);
        });
        file.block("client", |client| {
            self.is_client |= client.get("enabled", Node::boolean).unwrap_or(false);
            self.client.read(client);
        });
        self.client.read_plugins(file);
        refuse_missing_safeguards(file);
        ignore_unused_keys(file);
    }

    fn read_tls(&mut self, tls: &mut Section<'_>) {
        tls.set_safeguard("http", &mut self.https);
        tls.set("cert_file", &mut self.cert_file);
        tls.set("key_file", &mut self.key_file);
        tls.refuse_if(
            "verify_https_client",
            Node::boolean,
            "the API checks tokens, not client certificates; remove this",
        );
        let is_above_tls12 =
            |node: &Node| one_of(node, &[("tls10", false), ("tls11", false), ("tls12", false), ("tls13", true)]);
        tls.refuse_if("tls_min_version", is_above_tls12, "HTTPS accepts TLS 1.2 and 1.3; remove this");
        tls.refuse_if("tls_cipher_suites", |_| Ok(true), "only forward-secret AEAD suites are offered; remove this");
        tls.ignore("ca_file rpc rpc_upgrade_mode tls_prefer_server_cipher_suites verify_server_hostname");
    }

    pub(crate) fn finish(self, host: &Host, ignored: Vec<String>) -> Result<Settings> {
        self.check()?;
        let sockets = self.addresses.http_sockets();
        let rpc = self.addresses.rpc_socket();
        let reachable = sockets.iter().find(|socket| !socket.ip().is_loopback()).unwrap_or(&sockets[0]);
        let listener =
            |&address: &SocketAddr| HttpListener { address, tls: self.https.unwrap_or(!address.ip().is_loopback()) };
        Ok(Settings {
            dev: self.dev,
            name: self.name.unwrap_or_else(|| host.name.clone()),
            region: self.region,
            datacenter: self.datacenter,
            data_dir: self.data_dir,
            log_level: self.log_level,
            log_json: self.log_json,
            leave_on: self.leave_on,
            log_location: self.log_location,
            log_file: self.log_file.finish(),
            telemetry: self.telemetry,
            ui: self.ui,
            audit: self.audit.finish(),
            http: sockets.iter().map(listener).collect(),
            rpc,
            advertise_http: self.addresses.http.advertised("http", *reachable, host)?,
            advertise_rpc: self.addresses.rpc.advertised("rpc", rpc, host)?,
            certificate: self
                .cert_file
                .zip(self.key_file)
                .map(|(cert_file, key_file)| Certificate { cert_file, key_file }),
            http_allowed_hosts: self.allowed_hosts,
            fleet_socket: self.fleet_socket,
            http_connections_per_client: self.connections_per_client,
            acl: Acl {
                enabled: self.acl.unwrap_or(true),
                token_lifetimes: self.token_lifetime_min..=self.token_lifetime_max,
            },
            consul: self.consul,
            vault: self.vault,
            dns_namespaces: self.dns.namespaces(self.acl.unwrap_or(true)),
            dns: self.dns.port().map(|port| SocketAddr::new(self.addresses.bind_ip(), port)),
            server: self.is_server.then_some(self.server),
            client: self.is_client.then_some(self.client),
            ignored,
        })
    }

    fn check(&self) -> Result<()> {
        let only_joins = self.server.bootstrap_expect == 0 && !self.server.join.addresses.is_empty();
        let has_peers = self.server.bootstrap_expect > 1 || only_joins;
        let checks = [
            (
                !self.is_server && !self.is_client,
                "the agent is neither a server nor a client",
                "pass -dev to try drover out, or set `enabled = true` in a `server` or `client` block",
            ),
            (
                !self.dev && self.data_dir.is_none(),
                "the agent has nowhere to keep its data",
                "set `data_dir`, or pass -data-dir",
            ),
            (
                self.is_server && has_peers && self.server.encrypt.is_none(),
                "the servers of a cluster need a shared key",
                "give each the same `server { encrypt = \"...\" }`: 32 random bytes in base64",
            ),
            (
                self.is_client && !self.is_server && self.client.join.addresses.is_empty(),
                "the client knows of no server",
                "set `client { servers = [\"ADDRESS\"] }`; drover does not look for servers in Consul",
            ),
            (
                self.cert_file.is_some() != self.key_file.is_some(),
                "`tls` has half of a certificate",
                "set both `cert_file` and `key_file`",
            ),
            (
                self.client.dynamic_ports.is_empty(),
                "there are no dynamic ports",
                "put `min_dynamic_port` below `max_dynamic_port`",
            ),
            (
                self.token_lifetime_min > self.token_lifetime_max,
                "no token could expire",
                "put `token_min_expiration_ttl` below `token_max_expiration_ttl`",
            ),
        ];
        match checks.into_iter().find(|&(is_broken, ..)| is_broken) {
            Some((_, message, help)) => Err(Diagnostic::general(message).help(help)),
            None => Ok(()),
        }
    }
}

/// Refuses Nomad's security features that drover lacks, since ignoring them would weaken the cluster.
fn refuse_missing_safeguards(file: &mut Section<'_>) {
    for block in file.blocks("sentinel", 0) {
        file.refuse(&block.kind, "drover enforces no Sentinel policies; remove this to run without them");
    }
    for block in file.blocks("keyring", 1) {
        if block.labels[0].text == "aead" {
            file.enter(block, |keyring| keyring.ignore("active name"));
        } else {
            file.refuse(&block.kind, "secrets are wrapped by `server { encrypt }`, not by a key service; remove this");
        }
    }
}

fn ignore_unused_keys(file: &mut Section<'_>) {
    file.block("autopilot", |autopilot| {
        autopilot.ignore(
            "cleanup_dead_servers disable_upgrade_migration enable_custom_upgrades enable_redundancy_zones
             last_contact_threshold max_trailing_logs min_quorum server_stabilization_time",
        );
    });
    file.ignore(
        "disable_anonymous_signature disable_update_check enable_debug enable_syslog eventlog http_api_response_headers
         plugin_dir reporting rpc syslog_facility",
    );
}
