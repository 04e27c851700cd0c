//! Has the operator's own CNI plugins connect a group's network.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use drover_fs::blocking;
use drover_model::AllocId;
use drover_model::isolation::Isolation;
use drover_model::job::{CNI_PREFIX, Dns};
use drover_model::node::admission::{is_reserved_cni_argument, names_namespace};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokio::process::Command;

use crate::spec::PublishedPort;
use crate::{INTERFACE, NetworkError, NetworkSpec, command};

const CONFIG_EXTENSIONS: [&str; 3] = ["conflist", "conf", "json"];

/// One plugin's settings. All but a few keys are the plugin's own.
type PluginConfig = Map<String, Value>;

/// A file in `cni_config_dir`: a network's plugins, in the order in which they connect it.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct NetworkConfig {
    pub name: String,
    cni_version: String,
    #[serde(default)]
    plugins: Vec<PluginConfig>,
    /// Globs for the namespaces that may join, besides the node's trusted ones.
    #[serde(default, rename = "drover.allowed_namespaces", skip_serializing)]
    allowed_namespaces: Vec<String>,
    /// The node's `cni_path`. It is in the network's record, and not in the operator's file.
    #[serde(default, rename = "folders")]
    plugin_dirs: Vec<PathBuf>,
}

impl NetworkConfig {
    /// In the order of the files' names. A file that cannot be read is logged and skipped.
    pub(crate) fn load_all(config: &Isolation) -> Vec<Self> {
        let is_config = |path: &PathBuf| CONFIG_EXTENSIONS.iter().any(|known| path.extension() == Some(known.as_ref()));
        let entries = fs::read_dir(&config.cni_config_dir).into_iter().flatten().flatten();
        let mut paths: Vec<_> = entries.map(|entry| entry.path()).filter(is_config).collect();
        paths.sort();
        let mut networks = Vec::new();
        for path in paths {
            match Self::load(&path) {
                Ok(network) => networks.push(Self { plugin_dirs: config.cni_path.clone(), ..network }),
                Err(error) => tracing::warn!("cannot read {}: {error}", path.display()),
            }
        }
        networks
    }

    /// A file with no list of plugins is the settings of a single one.
    fn load(path: &Path) -> io::Result<Self> {
        let file: PluginConfig = serde_json::from_str(fs::read_to_string(path)?.trim_start_matches('\u{feff}'))?;
        let network: Self = serde_json::from_value(file.clone().into())?;
        Ok(if network.plugins.is_empty() { Self { plugins: vec![file], ..network } } else { network })
    }

    pub(crate) fn check_installed(&self) -> Result<(), NetworkError> {
        for plugin in &self.plugins {
            self.program(plugin)?;
        }
        Ok(())
    }

    fn program(&self, plugin: &PluginConfig) -> Result<PathBuf, NetworkError> {
        let name = plugin.get("type").and_then(Value::as_str).unwrap_or_default();
        let found = self.plugin_dirs.iter().map(|dir| dir.join(name)).find(|path| path.is_file());
        found.ok_or_else(|| NetworkError::NoCniPlugin(name.to_owned()))
    }
}

/// The globs of the untrusted namespaces that may join each CNI network, by its network mode. It reads files.
pub fn allowed_namespaces(config: &Isolation) -> BTreeMap<String, Vec<String>> {
    let networks = NetworkConfig::load_all(config).into_iter();
    networks.map(|network| (format!("{CNI_PREFIX}{}", network.name), network.allowed_namespaces)).collect()
}

/// The version of each plugin in `cni_path` that tells it, by the plugin's name. It runs each of them.
pub async fn plugin_versions(config: &Isolation) -> BTreeMap<String, String> {
    let dirs = config.cni_path.clone();
    let programs = blocking(move || {
        let entries = dirs.iter().flat_map(fs::read_dir).flatten().flatten();
        entries.map(|entry| entry.path()).filter(|path| path.is_file()).collect::<Vec<_>>()
    });
    let mut versions = BTreeMap::new();
    for path in programs.await {
        // A plugin that is given no command describes itself, as in `CNI bridge plugin v1.5.1`.
        let mut program = Command::new(&path);
        program.env_remove("CNI_COMMAND");
        let Ok(output) = command::output(program, "").await else { continue };
        let about = String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).into_owned();
        let is_version = |word: &&str| word.trim_start_matches('v').starts_with(|c: char| c.is_ascii_digit());
        let version = about.lines().next().and_then(|line| line.split_whitespace().last()).filter(is_version);
        if let Some((name, version)) = path.file_name().zip(version) {
            versions.entry(name.to_string_lossy().into_owned()).or_insert_with(|| version.to_owned());
        }
    }
    versions
}

/// One group's attachment to a CNI network.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Attachment {
    #[serde(rename = "chain")]
    network: NetworkConfig,
    /// `CNI_ARGS`.
    args: String,
    #[serde(rename = "mappings")]
    ports: Vec<PublishedPort>,
    /// What the last plugin to run has printed, which is the next one's `prevResult`.
    result: Option<Value>,
}

impl Attachment {
    pub(crate) async fn new(
        config: &Isolation,
        name: &str,
        alloc: AllocId,
        spec: &NetworkSpec,
        ports: Vec<PublishedPort>,
    ) -> Result<Self, NetworkError> {
        let config = config.clone();
        let name = name.to_owned();
        let network = blocking(move || {
            let found = NetworkConfig::load_all(&config).into_iter().rfind(|network| network.name == name);
            let network = found.ok_or(NetworkError::NoCniNetwork(name))?;
            network.check_installed().map(|()| network)
        });
        let network = network.await?;
        if !spec.is_trusted && !names_namespace(&network.allowed_namespaces, &spec.job_namespace) {
            return Err(NetworkError::CniNamespaceNotAllowed(network.name));
        }
        Ok(Self { network, args: cni_args(alloc, spec)?, ports, result: None })
    }

    /// Connects the network namespace at `path`, and returns its address, IPv4 if it has one.
    pub(crate) async fn add(&mut self, alloc: AllocId, path: &Path) -> Result<Option<IpAddr>, NetworkError> {
        for plugin in &self.network.plugins {
            let printed = self.call("ADD", plugin, alloc, Some(path)).await?;
            self.result = Some(serde_json::from_str(&printed).map_err(NetworkError::CniResult)?);
        }
        Ok(self.result.as_ref().and_then(sandbox_address))
    }

    pub(crate) fn dns(&self) -> Option<Dns> {
        self.result.as_ref().and_then(dns)
    }

    /// The group's ports, if any plugin maps them.
    pub(crate) fn published_ports(&self) -> &[PublishedPort] {
        if self.network.plugins.iter().any(maps_ports) { &self.ports } else { &[] }
    }

    /// Runs every plugin, even after one has failed, and returns the first failure. There is no `path` after a reboot.
    pub(crate) async fn delete(&self, alloc: AllocId, path: Option<&Path>) -> Result<(), NetworkError> {
        let mut outcome = Ok(());
        for plugin in self.network.plugins.iter().rev() {
            outcome = outcome.and(self.call("DEL", plugin, alloc, path).await.map(drop));
        }
        outcome
    }

    async fn call(
        &self,
        operation: &str,
        plugin: &PluginConfig,
        alloc: AllocId,
        path: Option<&Path>,
    ) -> Result<String, NetworkError> {
        let mut program = Command::new(self.network.program(plugin)?);
        program
            .envs([("CNI_COMMAND", operation), ("CNI_IFNAME", INTERFACE), ("CNI_ARGS", &self.args)])
            .env("CNI_CONTAINERID", alloc.to_string())
            .env("CNI_NETNS", path.unwrap_or(Path::new("")))
            .env("CNI_PATH", std::env::join_paths(&self.network.plugin_dirs).unwrap_or_default());
        command::run(program, &self.input(plugin).to_string()).await
    }

    /// What a plugin reads on its standard input.
    fn input(&self, plugin: &PluginConfig) -> Value {
        let mut input = Value::from(plugin.clone());
        input["name"] = json!(self.network.name);
        input["cniVersion"] = json!(self.network.cni_version);
        if let Some(result) = &self.result {
            input["prevResult"] = result.clone();
        }
        if maps_ports(plugin) {
            let mappings: Vec<_> = self.ports.iter().flat_map(port_mappings).collect();
            input["runtimeConfig"] = json!({ "portMappings": mappings });
        }
        input
    }
}

fn maps_ports(plugin: &PluginConfig) -> bool {
    plugin.get("capabilities").is_some_and(|capabilities| capabilities["portMappings"] == true)
}

/// The group's own address in a result, which may also list those of the node's end of the link and of the loopback.
fn sandbox_address(result: &Value) -> Option<IpAddr> {
    let ranked = |entry: &Value| {
        let address: IpAddr = entry["address"].as_str()?.split('/').next()?.parse().ok()?;
        let interface = entry["interface"].as_u64().and_then(|index| result["interfaces"].get(index as usize));
        let is_on_node = interface.is_some_and(|interface| interface["sandbox"].as_str().is_none_or(str::is_empty));
        let is_on_another = interface.is_some_and(|interface| interface["name"] != INTERFACE);
        (!is_on_node && !address.is_loopback()).then_some(((is_on_another, address.is_ipv6()), address))
    };
    result["ips"].as_array()?.iter().filter_map(ranked).min_by_key(|(rank, _)| *rank).map(|(_, address)| address)
}

/// The resolver settings in a result. As in `resolv.conf`, the domain is searched only if there is no search list.
fn dns(result: &Value) -> Option<Dns> {
    let words = |value: &Value| {
        let texts =
            value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().filter_map(Value::as_str);
        texts.flat_map(str::split_whitespace).map(str::to_owned).collect::<Vec<_>>()
    };
    let [servers, searches, domain, options] =
        ["nameservers", "search", "domain", "options"].map(|key| words(&result["dns"][key]));
    let dns = Dns { servers, searches: if searches.is_empty() { domain } else { searches }, options };
    (dns != Dns::default()).then_some(dns)
}

fn port_mappings(port: &PublishedPort) -> [Value; 2] {
    let ip = if port.on_all_addresses { String::new() } else { port.host_ip.to_string() };
    ["tcp", "udp"].map(|protocol| {
        json!({"hostPort": port.host_port, "containerPort": port.container_port, "protocol": protocol, "hostIP": ip})
    })
}

/// Who the group is, and then the `args` of its `cni` block. The format cannot escape `;` or `=`.
fn cni_args(alloc: AllocId, spec: &NetworkSpec) -> Result<String, NetworkError> {
    let identity = [
        ("IgnoreUnknown", "true"),
        ("NOMAD_REGION", &spec.region),
        ("NOMAD_NAMESPACE", &spec.job_namespace),
        ("NOMAD_JOB_ID", &spec.job_id),
        ("NOMAD_GROUP_NAME", &spec.group),
        ("NOMAD_ALLOC_ID", &alloc.to_string()),
    ];
    let identity = identity.into_iter().filter(|(_, value)| !value.contains([';', '=']));
    let mut args: Vec<_> = identity.map(|(key, value)| format!("{key}={value}")).collect();
    for (key, value) in &spec.cni_args {
        if value.expose().contains(';') {
            return Err(NetworkError::CniArgument(key.clone()));
        }
        if is_reserved_cni_argument(key) && !spec.is_trusted {
            return Err(NetworkError::ReservedCniArgument(key.clone()));
        }
        args.push(format!("{key}={}", value.expose()));
    }
    Ok(args.join(";"))
}

#[cfg(test)]
mod tests {
    use drover_model::job::interpolate::Filled;

    use super::*;

    #[tokio::test]
    async fn a_network_is_open_to_trusted_namespaces_and_to_those_that_its_file_names() {
        let dir = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| fs::write(dir.path().join(name), text).unwrap();
        write("mock", "");
        write("a.conf", r#"{"name": "closed", "cniVersion": "1.0.0", "type": "mock"}"#);
        write(
            "b.conf",
            r#"{"name": "open", "cniVersion": "1.0.0", "type": "mock", "drover.allowed_namespaces": ["sh*"]}"#,
        );
        let config =
            Isolation { cni_path: vec![dir.path().into()], cni_config_dir: dir.path().into(), ..Isolation::default() };
        let may_join = async |network, namespace: &str| {
            let spec = NetworkSpec {
                is_trusted: namespace == "default",
                job_namespace: namespace.into(),
                ..Default::default()
            };
            match Attachment::new(&config, network, AllocId::default(), &spec, Vec::new()).await {
                Err(NetworkError::CniNamespaceNotAllowed(_)) => false,
                attachment => attachment.map(|_| true).unwrap(),
            }
        };
        assert!(may_join("closed", "default").await && may_join("open", "default").await);
        assert!(may_join("open", "shop").await);
        assert!(!may_join("closed", "shop").await && !may_join("open", "lab").await);
        let reported = [("cni/closed".into(), vec![]), ("cni/open".into(), vec!["sh*".into()])];
        assert_eq!(allowed_namespaces(&config), reported.into());
    }

    #[test]
    fn only_a_trusted_job_may_tell_a_plugin_that_it_is_another() {
        let is_accepted = |key: &str, is_trusted| {
            let spec =
                NetworkSpec { is_trusted, cni_args: vec![(key.into(), Filled::literal("x"))], ..Default::default() };
            cni_args(AllocId::default(), &spec).is_ok()
        };
        assert!(is_accepted("IP", false) && is_accepted("NOMAD_NAMESPACE", true));
        assert!(!is_accepted("NOMAD_NAMESPACE", false) && !is_accepted("A=b;NOMAD_NAMESPACE", false));
    }

    #[test]
    fn the_groups_address_is_that_of_its_own_interface() {
        let interfaces = json!([{"name": "br0"}, {"name": "net1", "sandbox": "/n"}, {"name": "eth0", "sandbox": "/n"}]);
        let address = |ips: &[(&str, usize)]| {
            let ips = ips.iter().map(|(address, interface)| json!({"address": address, "interface": interface}));
            sandbox_address(&json!({"interfaces": interfaces, "ips": Vec::from_iter(ips)})).map(|ip| ip.to_string())
        };
        let all = [("10.0.0.1/8", 0), ("10.1.0.2/16", 1), ("fd00::2/64", 2), ("10.0.0.2/8", 2)];
        assert_eq!(address(&all).unwrap(), "10.0.0.2");
        assert_eq!(address(&all[..2]).unwrap(), "10.1.0.2");
        assert_eq!(address(&all[..1]), None);
    }
}
