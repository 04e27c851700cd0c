//! Turns a task into an order for a container, once the node is seen to allow all that it asks for.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use drover_model::job::interpolate::{Scope, env_name};
use drover_model::job::{Dns, DockerConfig, Group, Task, Texts};
use drover_supervisor::Logs;
use serde_json::Value;

use super::Shared;
use super::fill;
use super::mounts::Sources;
use super::pins::Pins;
use super::reference::Reference;
use super::request::Draft;
use crate::allocation::Allocation;
use crate::driver::Setup;
use crate::ground::Names;
use crate::redact::Redactor;

pub(super) struct Order {
    pub name: String,
    pub config: DockerConfig,
    pub redactor: Redactor,
    /// Whether the node's own credentials may be used to pull its image.
    pub is_trusted: bool,
    pub image: Reference,
    pub archive: Option<PathBuf>,
    /// The namespace of the group's network, if the container is to join it.
    pub network: Option<PathBuf>,
    /// That of its job.
    pub namespace: String,
    pub network_use: Option<super::network::Use>,
    pub pins: Option<Pins>,
    pub logs: Option<Logs>,
    /// The body of Docker's request to create it.
    pub request: Value,
}

/// The `NOMAD_PORT_*` that a `port_map` changes.
pub(crate) fn mapped_ports(task: &Task) -> Texts {
    let map = DockerConfig::read(&task.config).map(|config| config.port_map).unwrap_or_default();
    map.into_iter().map(|(label, port)| (env_name(&format!("NOMAD_PORT_{label}")), port.to_string())).collect()
}

/// Whether one of its tasks may be able to write to a folder on the way to what another mounts.
fn shares_sources(group: &Group) -> bool {
    let mounts = |task: &Task| ["volumes", "mount", "mounts"].iter().any(|&key| task.config.contains_key(key));
    group.tasks.len() > 1 && group.tasks.iter().any(mounts)
}

/// Whether its `network_mode` names the container of a task in its own allocation.
fn joins_sibling(config: &DockerConfig, work: &Allocation) -> bool {
    let names = |task: &Task| config.network_mode == Some(format!("container:{}-{}", task.name, work.id()));
    work.group().tasks.iter().any(names)
}

/// Docker does not write `/etc/hosts` or `/etc/resolv.conf` where the node mounts its own, so those must say it all.
fn names(shared: &Shared, config: &DockerConfig, joins_group: bool) -> Result<Names, String> {
    let attributes = shared.standing.borrow().clone().map(|standing| standing.attributes).unwrap_or_default();
    let gateway = attributes.iter().find(|(name, _)| *name == "bridge_ip").map(|(_, address)| address.as_str());
    let host = |entry: &String| {
        let (name, address) = entry.split_once(':')?;
        let address = if address == "host-gateway" { gateway? } else { address.trim_matches(['[', ']', ' ']) };
        Some((address.parse().ok()?, name.trim().to_owned()))
    };
    let hosts = config.extra_hosts.iter().filter(|_| joins_group);
    let hosts = hosts.map(|entry| host(entry).ok_or_else(|| format!("the extra host {entry:?} has no IP address")));
    let dns = Dns {
        servers: config.dns_servers.clone(),
        searches: config.dns_search_domains.clone(),
        options: config.dns_options.clone(),
    };
    Ok(Names {
        dns,
        hostname: config.hostname.clone(),
        hosts: hosts.collect::<Result<_, _>>()?,
        is_apart: !joins_group,
    })
}

impl Order {
    /// Makes the task's folders, and so blocks.
    pub(super) fn new(shared: &Shared, setup: &Setup, scope: &mut Scope<'_>) -> Result<Self, String> {
        let mut redactor = setup.redactor();
        let config = fill::config(&setup.task.config, scope, &mut redactor)?;
        Self::of(shared, setup, scope, config, redactor.clone()).map_err(|why| redactor.as_written(&why))
    }

    fn of(
        shared: &Shared,
        setup: &Setup,
        scope: &mut Scope<'_>,
        config: DockerConfig,
        redactor: Redactor,
    ) -> Result<Self, String> {
        let (Setup { work, task, folders, .. }, Shared { plugin, node, .. }) = (setup, shared);
        let granted = plugin.privileges();
        let mut asked = config.privileges();
        asked.retain(|&(key, _)| key != "network_mode" || !joins_sibling(&config, work));
        if let Some((key, permit)) = asked.into_iter().find(|(_, permit)| !granted.contains(permit)) {
            return Err(format!("`{key}` asks for {permit}, which needs {} on the node", permit.setting()));
        }
        let image = Reference::read(&config.image).ok_or_else(|| format!("{} names no image", config.image))?;
        setup.make_folders()?;
        let pins = match shares_sources(work.group()) && !plugin.allow_host_paths {
            true => {
                Pins::new(&shared.pins).map_err(|error| format!("cannot use {}: {error}", shared.pins.display()))?
            }
            false => None,
        };
        let sources = Sources { folders, task: &task.name, plugin, pins: pins.as_ref() };
        let network = setup.netns().filter(|_| config.network_mode.is_none());
        let mounts = sources.gather(&config, setup.mounts(scope, &names(shared, &config, network.is_some())?)?)?;
        let archive = config.load.as_ref().map(|file| sources.resolve(Path::new("local").join(file))).transpose()?;
        let hostname = config.hostname.clone().or(setup.hostname(scope)?);
        let draft = Draft { work, task, config: &config, plugin, node, hostname };
        let (name, request) = (draft.name(), draft.request(scope, &mounts, network.is_some())?);
        let logs = setup.logs().filter(|_| plugin.collect_logs);
        Ok(Self {
            name,
            config,
            redactor,
            is_trusted: setup.is_trusted,
            image,
            archive,
            network,
            namespace: work.job.namespace.clone(),
            network_use: None,
            pins,
            logs,
            request,
        })
    }

    /// The image as the job writes it.
    pub(super) fn shown_image(&self) -> String {
        self.redactor.as_written(&self.config.image)
    }

    /// In `PATH = "/opt/bin:${PATH}"` the inner name is the image's, which is not known until the image is here.
    pub(super) fn inherit(&mut self, of_image: &[String]) {
        let inherited: BTreeMap<_, _> = of_image.iter().filter_map(|variable| variable.split_once('=')).collect();
        for variable in self.request["Env"].as_array_mut().into_iter().flatten() {
            if let Some((name, value)) = variable.as_str().and_then(|variable| variable.split_once('='))
                && let Some(inner) = inherited.get(name)
            {
                *variable = format!("{name}={}", value.replace(&format!("${{{name}}}"), inner)).into();
            }
        }
    }
}
