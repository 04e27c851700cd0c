//! Has the operator's own CNI plugins connect a group's network.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use drover_model::isolation::Isolation;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokio::process::Command;

use super::{INTERFACE, Mapping, NetworkNamespace, tool};
use crate::allocation::Allocation;
use crate::blocking::blocking;
use crate::site::Site;

type Plugin = Map<String, Value>;

/// A network's plugins, in the order in which they connect it.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Chain {
    pub name: String,
    cni_version: String,
    #[serde(default)]
    plugins: Vec<Plugin>,
    /// Where the programs are.
    #[serde(default)]
    folders: Vec<PathBuf>,
}

impl Chain {
    pub(super) fn all(config: &Isolation) -> Vec<Self> {
        let entries = fs::read_dir(&config.cni_config_dir).into_iter().flatten().flatten();
        let is_config =
            |path: &PathBuf| path.extension().is_some_and(|it| it == "conflist" || it == "conf" || it == "json");
        let mut paths: Vec<_> = entries.map(|entry| entry.path()).filter(is_config).collect();
        paths.sort();
        let read = |path: &PathBuf| {
            Self::read(path).inspect_err(|error| tracing::warn!("cannot read {}: {error}", path.display()))
        };
        paths.iter().flat_map(read).map(|chain| Self { folders: config.cni_path.clone(), ..chain }).collect()
    }

    /// A file with no list is that of one plugin.
    fn read(path: &Path) -> std::io::Result<Self> {
        let file: Plugin = serde_json::from_str(fs::read_to_string(path)?.trim_start_matches('\u{feff}'))?;
        let chain: Self = serde_json::from_value(file.clone().into())?;
        Ok(if chain.plugins.is_empty() { Self { plugins: vec![file], ..chain } } else { chain })
    }

    pub(super) fn check(&self) -> Result<(), String> {
        self.plugins.iter().try_for_each(|plugin| self.program(plugin).map(drop))
    }

    fn program(&self, plugin: &Plugin) -> Result<PathBuf, String> {
        let name = plugin.get("type").and_then(Value::as_str).unwrap_or_default();
        let found = self.folders.iter().map(|folder| folder.join(name)).find(|path| path.is_file());
        found.ok_or_else(|| format!("the CNI plugin {name:?} is not in the node's cni_path"))
    }
}

fn takes_ports(plugin: &Plugin) -> bool {
    plugin.get("capabilities").is_some_and(|capabilities| capabilities["portMappings"] == true)
}

/// One group's place in such a network.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Attachment {
    chain: Chain,
    args: String,
    mappings: Vec<Mapping>,
    /// What the last plugin has said.
    result: Option<Value>,
}

impl Attachment {
    pub(super) async fn new(
        site: &Arc<Site>,
        work: &Arc<Allocation>,
        name: &str,
        mappings: Vec<Mapping>,
    ) -> Result<Self, String> {
        let (site, work, name) = (site.clone(), work.clone(), name.to_owned());
        blocking(move || {
            let chain = Chain::all(&site.config.isolation).into_iter().rfind(|chain| chain.name == name);
            let chain = chain.ok_or_else(|| format!("the node has no CNI network {name:?}"))?;
            chain.check()?;
            Ok(Self { chain, args: args(&site, &work)?, mappings, result: None })
        })
        .await
    }

    pub(super) async fn add(&mut self, plot: &NetworkNamespace) -> Result<Option<IpAddr>, String> {
        for plugin in &self.chain.plugins {
            let printed = self.call("ADD", plugin, plot).await?;
            self.result =
                Some(serde_json::from_str(&printed).map_err(|error| format!("a CNI plugin's result: {error}"))?);
        }
        let addresses = self.result.iter().filter_map(|result| result["ips"].as_array()).flatten();
        let addresses = addresses.filter_map(|ip| ip["address"].as_str()?.split('/').next()?.parse().ok());
        Ok(addresses.min_by_key(IpAddr::is_ipv6))
    }

    /// Each plugin gets its turn, even after one has failed.
    pub(super) async fn delete(&self, plot: &NetworkNamespace) -> Result<(), String> {
        let mut outcome = Ok(());
        for plugin in self.chain.plugins.iter().rev() {
            outcome = outcome.and(self.call("DEL", plugin, plot).await.map(drop));
        }
        outcome
    }

    async fn call(&self, verb: &str, plugin: &Plugin, plot: &NetworkNamespace) -> Result<String, String> {
        let mut config = Value::from(plugin.clone());
        (config["name"], config["cniVersion"]) = (json!(self.chain.name), json!(self.chain.cni_version));
        if let Some(result) = &self.result {
            config["prevResult"] = result.clone();
        }
        if takes_ports(plugin) {
            let mapped = |&Mapping { ip, everywhere, outer, inner }: &Mapping| {
                let ip = if everywhere { String::new() } else { ip.to_string() };
                ["tcp", "udp"].map(
                    |protocol| json!({"hostPort": outer, "containerPort": inner, "protocol": protocol, "hostIP": ip}),
                )
            };
            config["runtimeConfig"] =
                json!({"portMappings": self.mappings.iter().flat_map(mapped).collect::<Vec<_>>()});
        }
        let mut command = Command::new(self.chain.program(plugin)?);
        command
            .envs([("CNI_COMMAND", verb), ("CNI_IFNAME", INTERFACE), ("CNI_ARGS", &self.args)])
            .env("CNI_CONTAINERID", plot.id.to_string())
            .env("CNI_NETNS", if plot.has_namespace() { plot.namespace() } else { PathBuf::new() })
            .env("CNI_PATH", std::env::join_paths(&self.chain.folders).unwrap_or_default());
        tool::run(&mut command, &config.to_string()).await
    }
}

/// Who the group is, and its own `cni` block, filled in as for its first task.
fn args(site: &Site, work: &Arc<Allocation>) -> Result<String, String> {
    let (job, group) = (&work.job, work.group());
    let setup = site.setup(work.clone(), group.tasks.first().map_or("", |task| &task.name))?;
    let (mut scope, id) = (setup.scope()?, work.id().to_string());
    let identity = [
        ("IgnoreUnknown", "true"),
        ("NOMAD_REGION", &site.config.region),
        ("NOMAD_NAMESPACE", &job.namespace),
        ("NOMAD_JOB_ID", &job.id),
        ("NOMAD_GROUP_NAME", &group.name),
        ("NOMAD_ALLOC_ID", &id),
    ];
    let identity = identity.into_iter().filter(|(_, value)| !value.contains([';', '=']));
    let mut args: Vec<_> = identity.map(|(key, value)| format!("{key}={value}")).collect();
    for (key, text) in group.own_network().iter().flat_map(|network| &network.cni).flat_map(|cni| &cni.args) {
        match scope.fill_strict(text).map_err(|error| format!("cni: {error}"))? {
            value if value.expose().contains(';') => return Err(format!("the CNI argument {key} holds a `;`")),
            value => args.push(format!("{key}={}", value.expose())),
        }
    }
    Ok(args.join(";"))
}
