//! The `client` and `plugin` blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use drover_hcl::{Attribute, Body, Diagnostic, Name, Node, Value};
use drover_model::isolation::Isolation;
use drover_model::job::{DEFAULT_KILL_TIMEOUT_MAX, DOCKER, EXEC, JAVA, RAW_EXEC, SYSTEMD, UNIT};
use drover_model::node::drain::{DrainDeadline, DrainSpec};
use drover_model::node::{Capacity, Reserved};
use drover_model::plugin::DockerPlugin;
use drover_model::{ALL_POOL, DEFAULT_NAMESPACE, DEFAULT_POOL, Mhz, Mib};
use ipnet::IpNet;
use url::Url;

use crate::section::Section;
use crate::value::{FromNode, Result, Secret, error_at, one_of, percentage};
use crate::{Join, docker, isolation};

/// Reads one `plugin` block into a node's settings.
type PluginReader = fn(&mut Client, &mut Section<'_>);

/// The drivers that have settings.
const PLUGINS: [(&str, PluginReader); 4] = [
    (DOCKER, |client, plugin| {
        client.docker = DockerPlugin::default();
        plugin.block("config", |config| docker::read_plugin(&mut client.docker, config));
    }),
    (EXEC, |client, plugin| client.isolation.exec = Some(isolation::read_plugin(plugin))),
    (JAVA, |client, plugin| client.isolation.java = Some(isolation::read_plugin(plugin))),
    (RAW_EXEC, |client, plugin| {
        client.raw_exec_enabled = false;
        client.raw_exec = RawExec::default();
        plugin.block("config", |config| client.read_raw_exec(config));
    }),
];
/// A block for an unknown plugin is ignored, unless its name is close to one of these. `exec` is left out because Nomad
/// has a plugin `exec2`.
const MISSPELLABLE_PLUGINS: [&str; 2] = [RAW_EXEC, DOCKER];

/// The settings of an agent's node.
#[derive(Debug, Clone, PartialEq)]
pub struct Client {
    /// In place of `client` under the agent's data directory.
    pub state_dir: Option<PathBuf>,
    /// In place of `alloc` under the agent's data directory.
    pub alloc_dir: Option<PathBuf>,
    pub join: Join,
    pub intro_token: Option<Secret>,
    pub class: String,
    pub pool: String,
    pub meta: BTreeMap<String, String>,
    pub cpu: Option<Mhz>,
    pub memory: Option<Mib>,
    pub disk: Option<Mib>,
    pub reservable_cores: Option<BTreeSet<u16>>,
    pub reserved: Reserved,
    pub network_interface: Option<String>,
    pub prefer_ipv6: bool,
    pub host_networks: Vec<HostNetwork>,
    pub dynamic_ports: RangeInclusive<u16>,
    /// Globs for the namespaces whose jobs may use the node's own credentials and network.
    pub trusted_namespaces: Vec<String>,
    /// The origins, besides Amazon's, to which the agent's AWS keys may be sent.
    pub s3_endpoints: Vec<String>,
    pub env_denylist: Vec<String>,
    pub function_denylist: Vec<String>,
    /// How stale an answer from Consul to a template may be.
    pub max_stale: Duration,
    pub kill_timeout_max: Duration,
    pub exec_disabled: bool,
    pub gc: Gc,
    /// How the node is drained if its agent leaves the cluster on the signal that stops it.
    pub drain_on_shutdown: Option<DrainSpec>,
    pub artifacts: drover_model::artifact::Limits,
    raw_exec_enabled: bool,
    raw_exec: RawExec,
    docker: DockerPlugin,
    isolation: Isolation,
    allowed_drivers: Vec<String>,
    denied_drivers: Vec<String>,
    allowed_fingerprints: Vec<String>,
    denied_fingerprints: Vec<String>,
}

/// A `host_network` block.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct HostNetwork {
    pub name: String,
    pub interface: Option<String>,
    pub cidr: Option<String>,
    pub reserved_ports: Vec<RangeInclusive<u16>>,
}

/// What `plugin "raw_exec"` denies to tasks.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct RawExec {
    pub denied_uids: Vec<RangeInclusive<u32>>,
    pub denied_gids: Vec<RangeInclusive<u32>>,
    pub denied_envvars: Vec<String>,
}

/// When the directories of finished allocations are removed.
#[derive(Debug, Clone, PartialEq)]
pub struct Gc {
    pub allocs_max: usize,
    pub disk_percent_max: f64,
    pub inode_percent_max: f64,
    pub interval: Duration,
}

impl Client {
    /// A development agent runs `raw_exec` tasks, and offers their ports only to its own machine.
    pub(crate) fn new(dev: bool) -> Self {
        Self {
            state_dir: None,
            alloc_dir: None,
            join: Join::default(),
            intro_token: None,
            class: String::new(),
            pool: DEFAULT_POOL.to_owned(),
            meta: BTreeMap::new(),
            cpu: None,
            memory: None,
            disk: None,
            reservable_cores: None,
            reserved: Reserved::default(),
            network_interface: dev.then(|| "lo".to_owned()),
            prefer_ipv6: false,
            host_networks: Vec::new(),
            dynamic_ports: Capacity::default().dynamic_ports,
            trusted_namespaces: vec![DEFAULT_NAMESPACE.to_owned()],
            s3_endpoints: Vec::new(),
            env_denylist: Vec::new(),
            function_denylist: Vec::new(),
            max_stale: Duration::MAX,
            kill_timeout_max: DEFAULT_KILL_TIMEOUT_MAX,
            exec_disabled: false,
            artifacts: Default::default(),
            drain_on_shutdown: None,
            gc: Gc {
                allocs_max: 50,
                disk_percent_max: 80.0,
                inode_percent_max: 70.0,
                interval: Duration::from_mins(1),
            },
            raw_exec_enabled: dev,
            raw_exec: RawExec::default(),
            docker: DockerPlugin::default(),
            isolation: Isolation::default(),
            allowed_drivers: Vec::new(),
            denied_drivers: Vec::new(),
            allowed_fingerprints: Vec::new(),
            denied_fingerprints: Vec::new(),
        }
    }

    /// The settings of `raw_exec`, if it is enabled and the allowlist and denylist let it be.
    pub fn raw_exec(&self) -> Option<&RawExec> {
        (self.raw_exec_enabled && self.allows(RAW_EXEC)).then_some(&self.raw_exec)
    }

    /// The settings of `docker`, if the allowlist and denylist let it be on.
    pub fn docker(&self) -> Option<&DockerPlugin> {
        self.allows(DOCKER).then_some(&self.docker)
    }

    /// The settings for isolated tasks, without the drivers that the allowlist or denylist leaves out.
    pub fn isolation(&self) -> Isolation {
        let all = self.isolation.clone();
        Isolation {
            exec: all.exec.filter(|_| self.allows(EXEC)),
            java: all.java.filter(|_| self.allows(JAVA)),
            // Whoever names host networks wants each port at its own address.
            bind_wildcard: all.bind_wildcard && self.host_networks.is_empty(),
            ..all
        }
    }

    /// Whether units may be given to systemd. That needs `raw_exec` with no denied ids, because systemd chooses a unit's
    /// user itself.
    pub fn systemd(&self) -> bool {
        let denies_ids = !self.raw_exec.denied_uids.is_empty() || !self.raw_exec.denied_gids.is_empty();
        self.raw_exec_enabled && self.units() && self.allows(SYSTEMD) && !denies_ids
    }

    /// Whether units may run at all. An allowlist need not name them, since one that was written for Nomad does not.
    pub fn units(&self) -> bool {
        !self.denied_drivers.iter().any(|denied| denied == UNIT)
    }

    /// Whether `driver.allowlist` and `driver.denylist` let a driver be on.
    pub fn allows(&self, driver: &str) -> bool {
        let listed = |drivers: &[String]| drivers.iter().any(|listed| listed == driver);
        let is_allowed = self.allowed_drivers.is_empty() || listed(&self.allowed_drivers);
        is_allowed && !listed(&self.denied_drivers)
    }

    /// Whether `fingerprint.allowlist` names a fingerprint, such as `env_aws`, and `fingerprint.denylist` does not.
    pub fn asks_for_fingerprint(&self, name: &str) -> bool {
        let listed = |names: &[String]| names.iter().any(|listed| listed == name);
        listed(&self.allowed_fingerprints) && !listed(&self.denied_fingerprints)
    }

    pub(crate) fn read(&mut self, section: &mut Section<'_>) {
        section.set("state_dir", &mut self.state_dir);
        section.set("alloc_dir", &mut self.alloc_dir);
        self.join.add("servers", section);
        section.block("server_join", |join| self.join.read(join));
        section.set("intro_token", &mut self.intro_token);
        section.set("node_class", &mut self.class);
        section.set_with("node_pool", &mut self.pool, pool);
        section.set("trusted_namespaces", &mut self.trusted_namespaces);
        self.read_meta(section);
        self.read_machine(section);
        self.read_network(section);
        isolation::read(&mut self.isolation, section);
        section.block("template", |template| {
            template.set("function_blacklist", &mut self.function_denylist);
            template.set("function_denylist", &mut self.function_denylist);
            template.set("max_stale", &mut self.max_stale);
            template
                .ignore("block_query_wait consul_retry disable_file_sandbox nomad_retry vault_retry wait wait_bounds");
        });
        section.block("options", |options| self.read_options(options));
        section.set_nonzero::<Duration, _>("max_kill_timeout", &mut self.kill_timeout_max);
        // As in Nomad, no later file turns exec back on.
        self.exec_disabled |= section.get("disable_remote_exec", Node::boolean).unwrap_or(false);
        section.set_nonzero::<usize, _>("gc_max_allocs", &mut self.gc.allocs_max);
        section.set_with("gc_disk_usage_threshold", &mut self.gc.disk_percent_max, percentage);
        section.set_with("gc_inode_usage_threshold", &mut self.gc.inode_percent_max, percentage);
        section.set_nonzero::<Duration, _>("gc_interval", &mut self.gc.interval);
        section.block("artifact", |artifact| {
            artifact.set_with("s3_endpoints", &mut self.s3_endpoints, origins);
            crate::artifact::read_limits(&mut self.artifacts, artifact);
        });
        section.block("drain_on_shutdown", |drain| self.drain_on_shutdown = Some(read_drain(drain)));
        ignore_the_rest(section);
    }

    fn read_machine(&mut self, section: &mut Section<'_>) {
        section.set_nonzero::<Mhz, _>("cpu_total_compute", &mut self.cpu);
        section.set_nonzero::<Mib, _>("memory_total_mb", &mut self.memory);
        section.set_nonzero::<Mib, _>("disk_total_mb", &mut self.disk);
        section.set_nonzero::<Mib, _>("disk_free_mb", &mut self.disk);
        section.set("reservable_cores", &mut self.reservable_cores);
        section.block("reserved", |reserved| {
            reserved.set("cpu", &mut self.reserved.cpu);
            reserved.set("cores", &mut self.reserved.cores);
            reserved.set("memory", &mut self.reserved.memory);
            reserved.set("disk", &mut self.reserved.disk);
            reserved.set("reserved_ports", &mut self.reserved.ports);
        });
    }

    fn read_network(&mut self, section: &mut Section<'_>) {
        section.set_with("network_interface", &mut self.network_interface, interface);
        let families = [("ipv4", false), ("ipv6", true)];
        section.set_with("preferred_address_family", &mut self.prefer_ipv6, |node| one_of(node, &families));
        let (mut first, mut last) = self.dynamic_ports.clone().into_inner();
        section.set_nonzero::<u16, _>("min_dynamic_port", &mut first);
        section.set_nonzero::<u16, _>("max_dynamic_port", &mut last);
        self.dynamic_ports = first..=last;
        for block in section.blocks("host_network", 1) {
            let mut network = HostNetwork { name: block.labels[0].text.clone(), ..HostNetwork::default() };
            section.enter(block, |settings| {
                settings.set_with("interface", &mut network.interface, interface);
                settings.set_with("cidr", &mut network.cidr, cidr);
                settings.set("reserved_ports", &mut network.reserved_ports);
            });
            self.host_networks.retain(|earlier| earlier.name != network.name);
            self.host_networks.push(network);
        }
    }

    /// One file may not set a key twice, however it spells the two. A later file overrides an earlier.
    fn read_meta(&mut self, section: &mut Section<'_>) {
        let mut entries = Vec::new();
        let written = section.node("meta").map_or(Ok(()), |node| meta_entries(&node, &mut entries));
        let blocks = section.blocks("meta", 0);
        if let Err(error) =
            written.and_then(|()| blocks.iter().try_for_each(|block| meta_block(&block.body, &mut entries)))
        {
            section.fail(error);
        }
        let mut seen = BTreeMap::new();
        for (Name { text, span }, value) in entries {
            // The reader has already reported a key that is repeated within one block.
            if seen.insert(text.clone(), span).is_some() && !section.has_error_at(span) {
                let error = Diagnostic::error(span, format!("the meta key `{text}` is set twice"));
                section.fail(error.help("a node has one value for each key; give each value a key of its own"));
            }
            self.meta.insert(text, value);
        }
    }

    fn read_options(&mut self, options: &mut Section<'_>) {
        for key in ["driver.allowlist", "driver.whitelist"] {
            options.set(key, &mut self.allowed_drivers);
        }
        for key in ["driver.denylist", "driver.blacklist"] {
            options.set(key, &mut self.denied_drivers);
        }
        for key in ["env.denylist", "env.blacklist"] {
            options.set(key, &mut self.env_denylist);
        }
        docker::read_options(&mut self.docker, options);
        isolation::read_options(&mut self.isolation, options);
        options.set("driver.raw_exec.enable", &mut self.raw_exec_enabled);
        let names_raw_exec = |node: &Node| Ok(Vec::<String>::from_node(node)?.iter().any(|driver| driver == RAW_EXEC));
        options.refuse_if("user.checked_drivers", names_raw_exec, "use `denied_host_uids` in the raw_exec plugin");
        for key in ["fingerprint.allowlist", "fingerprint.whitelist"] {
            options.set(key, &mut self.allowed_fingerprints);
        }
        for key in ["fingerprint.denylist", "fingerprint.blacklist"] {
            options.set(key, &mut self.denied_fingerprints);
        }
        options.ignore("fingerprint.network.disallow_link_local");
        options.ignore_starting_with(&["driver.docker.", "driver.java.", "driver.qemu.", "driver.raw_exec.no_"]);
    }

    /// A plugin's block replaces any earlier one for it.
    pub(crate) fn read_plugins(&mut self, section: &mut Section<'_>) {
        for block in section.blocks("plugin", 1) {
            let Name { text: name, span } = &block.labels[0];
            let reader = PLUGINS.iter().find(|(plugin, _)| plugin == name);
            if let Some((_, read)) = reader {
                section.enter(block, |plugin| {
                    read(self, plugin);
                    plugin.ignore("args");
                });
            } else if drover_hcl::closest(name, MISSPELLABLE_PLUGINS).is_some() {
                let error = Diagnostic::error(*span, format!("there is no plugin `{name}`"));
                section.fail(error.suggest(name, MISSPELLABLE_PLUGINS));
            } else {
                section.enter(block, |plugin| plugin.ignore("args config"));
            }
        }
    }

    fn read_raw_exec(&mut self, config: &mut Section<'_>) {
        config.set("enabled", &mut self.raw_exec_enabled);
        config.set("denied_host_uids", &mut self.raw_exec.denied_uids);
        config.set("denied_host_gids", &mut self.raw_exec.denied_gids);
        config.set("denied_envvars", &mut self.raw_exec.denied_envvars);
        config.ignore("no_cgroups");
    }
}

fn read_drain(section: &mut Section<'_>) -> DrainSpec {
    let mut wait = Duration::from_hours(1);
    let mut force = false;
    let mut ignore_system = false;
    section.set("deadline", &mut wait);
    section.set("force", &mut force);
    section.set("ignore_system_jobs", &mut ignore_system);
    let deadline = match wait {
        _ if force => DrainDeadline::Now,
        Duration::ZERO => DrainDeadline::Never,
        wait => DrainDeadline::After(wait),
    };
    DrainSpec { deadline, ignore_system, move_volumes: false }
}

fn ignore_the_rest(section: &mut Section<'_>) {
    section.block("users", |users| users.ignore("dynamic_user_min dynamic_user_max"));
    section.ignore(
        "alloc_mounts_dir bridge_network_hairpin_mode cgroup_parent client_max_port client_min_port
         common_plugin_dir cpu_disable_dmidecode gc_parallel_destroys gc_volumes_on_node_gc host_volume_plugin_dir
         network_speed no_host_uuid node_max_allocs stats",
    );
}

fn pool(node: &Node) -> Result<String> {
    let name = String::from_node(node)?;
    if name == ALL_POOL {
        return Err(error_at(node, "every node is in the pool `all` already, so it cannot be a node's own"));
    }
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    let is_valid = (1..=128).contains(&name.len()) && name.chars().all(is_allowed);
    if is_valid { Ok(name) } else { Err(error_at(node, "a pool's name is 1 to 128 letters, digits, `-` and `_`")) }
}

/// Reads URLs as origins, `SCHEME://HOST[:PORT]`, in the form that an artifact's URL is compared in.
fn origins(node: &Node) -> Result<Vec<String>> {
    let origin = |text: &String| {
        let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()))?;
        let is_bare =
            url.username().is_empty() && url.password().is_none() && url.path() == "/" && url.query().is_none();
        is_bare.then(|| url.origin().ascii_serialization())
    };
    let origins = Vec::<String>::from_node(node)?.iter().map(origin).collect::<Option<_>>();
    origins.ok_or_else(|| error_at(node, "expected URLs with no path, such as \"https://s3.example.com:9000\""))
}

fn interface(node: &Node) -> Result<Option<String>> {
    let name = String::from_node(node)?;
    if name.contains("{{") {
        Err(error_at(node, "drover cannot evaluate a template here; name the interface"))
    } else {
        Ok(Some(name))
    }
}

fn cidr(node: &Node) -> Result<Option<String>> {
    let text = String::from_node(node)?;
    text.parse::<IpNet>().map_err(|_| error_at(node, "expected a prefix such as \"10.0.0.0/16\""))?;
    Ok(Some(text))
}

/// Reads meta from an object, a list of them, or fleet's `"key=value,key=value"`.
fn meta_entries(node: &Node, entries: &mut Vec<(Name, String)>) -> Result<()> {
    match &node.value {
        Value::List(items) => items.iter().try_for_each(|item| meta_entries(item, entries)),
        Value::Object(attributes) => meta_attributes(attributes, entries),
        _ => Vec::<String>::from_node(node)?.iter().try_for_each(|pair| {
            let split = pair.split_once('=').filter(|(key, _)| !key.trim().is_empty());
            let (key, value) = split.ok_or_else(|| error_at(node, format!("`{pair}` is not key=value")))?;
            entries.push((Name { text: key.trim().to_owned(), span: node.span }, value.trim().to_owned()));
            Ok(())
        }),
    }
}

fn meta_block(body: &Body, entries: &mut Vec<(Name, String)>) -> Result<()> {
    match body.blocks.first() {
        Some(block) => Err(Diagnostic::error(block.kind.span, "`meta` holds only `key = \"value\"` lines")),
        None => meta_attributes(&body.attributes, entries),
    }
}

fn meta_attributes(attributes: &[Attribute], entries: &mut Vec<(Name, String)>) -> Result<()> {
    for Attribute { name, value } in attributes.iter().filter(|attribute| !attribute.value.is_absent()) {
        entries.push((name.clone(), value.text()?.plain()));
    }
    Ok(())
}
