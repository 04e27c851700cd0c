//! Turns a task into the request for its container, once the node is seen to allow all that it asks for.

mod convert;
mod error;
mod fill;
mod image;
mod mounts;
mod request;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use drover_driver::{ConfigError, DriverError, NameOverrides, Redactor, TaskConfig};
use drover_model::NodeId;
use drover_model::job::{Dns, DockerConfig, Settings};
use drover_model::plugin::DockerPlugin;
use drover_supervisor::Logs;

use self::error::SpecError;
pub(crate) use self::image::ImageSpec;
use self::mounts::MountSources;
use self::request::RequestBuilder;
use crate::client::CreateContainer;
use crate::networks::{JobNamespace, NetworkLease};
use crate::pins::Pins;

/// What a container's request takes from its node.
pub(crate) struct NodeSettings<'a> {
    pub plugin: &'a DockerPlugin,
    pub id: NodeId,
    pub name: &'a str,
    /// What `host-gateway` stands for in `extra_hosts`.
    pub bridge_ip: Option<IpAddr>,
    pub pins_dir: &'a Path,
}

/// All that is needed to create one attempt's container. It is kept until the attempt has ended.
pub(crate) struct ContainerSpec {
    pub name: String,
    /// The task's `config`, filled in.
    pub config: DockerConfig,
    /// Knows the task's secrets, and every value that was filled into `config`.
    pub redactor: Redactor,
    pub image: ImageSpec,
    /// The group's network namespace, if the container is to join it.
    pub network_namespace: Option<PathBuf>,
    pub pins: Option<Pins>,
    pub logs: Option<Logs>,
    pub request: CreateContainer,
    network_lease: Option<NetworkLease>,
}

impl ContainerSpec {
    /// This call blocks.
    pub(crate) fn new(node: &NodeSettings<'_>, task: &TaskConfig) -> Result<Self, DriverError> {
        let mut redactor = task.redactor.clone();
        let settings = fill::fill(&task.config, &mut redactor)?;
        Self::build(node, task, &settings, &redactor).map_err(|error| DriverError::setup(redactor.wrap(error)))
    }

    fn build(
        node: &NodeSettings<'_>,
        task: &TaskConfig,
        settings: &Settings,
        redactor: &Redactor,
    ) -> Result<Self, SpecError> {
        let plugin = node.plugin;
        let mut config = DockerConfig::read(settings).map_err(ConfigError::Invalid)?;
        config.relocate_task_dirs(&DockerConfig::read(task.config.written()).map_err(ConfigError::Invalid)?);
        check_privileges(plugin, task, &config)?;
        if !task.is_trusted {
            check_untrusted(&config)?;
        }
        let mut image = ImageSpec::new(&config, redactor, &task.job.namespace, task.is_trusted)?;
        // Where host paths are allowed, a swapped link gives a task nothing that it could not ask for.
        let pins = if task.shares_mount_sources && !plugin.allow_host_paths {
            Pins::new(node.pins_dir).map_err(|cause| SpecError::UseDir { path: node.pins_dir.into(), cause })?
        } else {
            None
        };
        let network_namespace = task.network_namespace().filter(|_| config.network_mode.is_none());
        let joins_group = network_namespace.is_some();
        let node_mounts = task.mounts_with_network_files(&name_overrides(&config, joins_group, node.bridge_ip)?)?;
        let sources = MountSources { dirs: &task.dirs, plugin, pins: pins.as_ref() };
        let mounts = sources.all_mounts(&config, node_mounts)?;
        image.archive = config.load.as_ref().map(|file| sources.resolve(Path::new("local").join(file))).transpose()?;
        let builder = RequestBuilder { task, config: &config, plugin, node_id: node.id, node_name: node.name };
        let request = builder.build(&image.name, mounts, joins_group)?;
        Ok(Self {
            name: container_name(task),
            config,
            redactor: redactor.clone(),
            image,
            network_namespace,
            pins,
            logs: task.log_files().filter(|_| plugin.collect_logs),
            request,
            network_lease: None,
        })
    }

    pub(crate) fn namespace(&self) -> JobNamespace<'_> {
        JobNamespace { name: &self.image.namespace, is_trusted: self.image.is_trusted }
    }

    /// In `PATH = "/opt/bin:${PATH}"` the inner name is the image's, which is not known until the image is here.
    pub(crate) fn inherit_env(&mut self, image_env: &[String]) {
        let inherited: BTreeMap<_, _> = image_env.iter().filter_map(|variable| variable.split_once('=')).collect();
        for variable in self.request.body.env.iter_mut().flatten() {
            if let Some((name, value)) = variable.split_once('=')
                && let Some(inner) = inherited.get(name)
            {
                *variable = format!("{name}={}", value.replace(&format!("${{{name}}}"), inner));
            }
        }
    }

    /// Puts the container into the network of another.
    pub(crate) fn join_container_network(&mut self, id: &str) {
        self.set_network_mode(format!("container:{id}"));
    }

    /// Puts the container on its namespace's network, in place of the default bridge.
    pub(crate) fn use_network(&mut self, network: NetworkLease) {
        let networking = self.request.body.networking_config.as_mut();
        if let Some(endpoints) = networking.and_then(|networking| networking.endpoints_config.as_mut()) {
            *endpoints = endpoints.drain().map(|(_, endpoint)| (network.name.clone(), endpoint)).collect();
        }
        self.set_network_mode(network.name.clone());
        self.network_lease = Some(network);
    }

    fn set_network_mode(&mut self, mode: String) {
        self.request.body.host_config.get_or_insert_default().network_mode = Some(mode);
    }
}

/// `TASK-ALLOC`. A task whose name Docker would refuse goes by its position in the group.
fn container_name(task: &TaskConfig) -> String {
    let name = &task.name;
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
    if name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.chars().all(is_allowed) {
        return format!("{name}-{}", task.alloc);
    }
    format!("{}.{}", task.alloc, task.group_tasks.iter().position(|other| other == name).unwrap_or(0))
}

/// The scheduler has checked the `config` as it is written. This checks it again, filled in.
fn check_privileges(plugin: &DockerPlugin, task: &TaskConfig, config: &DockerConfig) -> Result<(), SpecError> {
    let names_container_of = |name: &String| config.network_mode == Some(format!("container:{name}-{}", task.alloc));
    let mut asked = config.privileges();
    // Joining the network of a task in the same allocation needs no privilege.
    if task.group_tasks.iter().any(names_container_of) {
        asked.retain(|&(key, _)| key != "network_mode");
    }
    let granted = plugin.privileges();
    match asked.into_iter().find(|(_, privilege)| !granted.contains(privilege)) {
        Some((key, privilege)) => Err(SpecError::NotGranted { key, privilege }),
        None => Ok(()),
    }
}

/// Refuses what would let a job outside the node's `trusted_namespaces` act with the daemon's authority.
fn check_untrusted(config: &DockerConfig) -> Result<(), SpecError> {
    if config.load.is_some() {
        return Err(SpecError::UntrustedLoad);
    }
    // The firewall cannot tell such a container's connections from the node's own.
    if config.is_in_host_network() {
        return Err(SpecError::UntrustedHostNetwork);
    }
    match config.remote_log_driver() {
        Some(driver) => Err(SpecError::UntrustedLogDriver { driver: driver.into() }),
        None => Ok(()),
    }
}

/// Docker does not write `/etc/hosts` or `/etc/resolv.conf` where the node mounts its own, so those must say it all.
fn name_overrides(
    config: &DockerConfig,
    joins_group: bool,
    bridge_ip: Option<IpAddr>,
) -> Result<NameOverrides, SpecError> {
    let parse_host = |entry: &str| {
        let (name, address) = entry.split_once(':')?;
        let address =
            if address == "host-gateway" { bridge_ip } else { address.trim_matches(['[', ']', ' ']).parse().ok() };
        Some((address?, name.trim().to_owned()))
    };
    let entries = config.extra_hosts.iter().filter(|_| joins_group);
    let extra_hosts =
        entries.map(|entry| parse_host(entry).ok_or_else(|| SpecError::ExtraHost { entry: entry.clone() }));
    Ok(NameOverrides {
        dns: Dns {
            servers: config.dns_servers.clone(),
            searches: config.dns_search_domains.clone(),
            options: config.dns_options.clone(),
        },
        hostname: config.hostname.clone(),
        extra_hosts: extra_hosts.collect::<Result<_, _>>()?,
        is_outside_group_network: !joins_group,
    })
}

#[cfg(test)]
mod tests {
    use drover_driver::{DriverConfig, PortMapping};
    use drover_model::job::Signal;
    use drover_model::{AllocId, JobKey};
    use serde_json::{Value, json};

    use super::*;

    /// The body that Docker gets for a task with this `config`, or why the task is refused.
    fn request(config: Value, edit: impl FnOnce(&mut TaskConfig)) -> Result<Value, DriverError> {
        let dir = tempfile::tempdir().unwrap();
        let alloc_dir = dir.path().canonicalize().unwrap();
        for name in ["alloc", "t/local", "t/secrets"] {
            std::fs::create_dir_all(alloc_dir.join(name)).unwrap();
        }
        let mut task = TaskConfig::new(AllocId::from_bits(1), JobKey::new("default", "j"), "t", &alloc_dir);
        task.config = DriverConfig::literal(serde_json::from_value(config).unwrap());
        edit(&mut task);
        let plugin = DockerPlugin::default();
        let node = NodeSettings {
            plugin: &plugin,
            id: NodeId::from_bits(2),
            name: "n",
            bridge_ip: None,
            pins_dir: dir.path(),
        };
        Ok(json!(ContainerSpec::new(&node, &task)?.request))
    }

    #[test]
    fn a_request_has_the_fields_that_old_daemons_read() {
        let config = json!({ "image": "app", "ports": ["web"], "mac_address": "02:00:00:00:00:01" });
        let body = request(config, |task| {
            let host = "127.0.0.1:20001".parse().unwrap();
            task.ports = vec![PortMapping { label: "web".into(), host, to: Some(80), is_task_port: false }];
            task.kill_signal = Some(Signal::SigQuit);
        });
        let body = body.unwrap();
        assert_eq!(body["MacAddress"], "02:00:00:00:00:01");
        assert_eq!(
            [&body["Image"], &body["StopSignal"], &body["Cmd"]],
            [&json!("app:latest"), &json!("SIGQUIT"), &Value::Null]
        );
        assert_eq!(body["ExposedPorts"], json!({ "80/tcp": {}, "80/udp": {} }));
        assert_eq!(
            body["HostConfig"]["PortBindings"]["80/udp"],
            json!([{ "HostIp": "127.0.0.1", "HostPort": "20001" }])
        );
    }

    #[test]
    fn a_job_cannot_give_its_container_another_nodes_label() {
        let body = request(json!({ "image": "app", "labels": { "drover.node": "other" } }), |_| {}).unwrap();
        assert_eq!(body["Labels"]["drover.node"], NodeId::from_bits(2).to_string());
    }

    #[test]
    fn only_a_trusted_namespace_may_load_an_archive_join_the_host_network_or_use_a_log_driver_that_connects() {
        let logging = |key: &str, driver: &str| json!({ "image": "app", "logging": [{ key: driver }] });
        for config in [
            json!({ "image": "app", "load": "app.tar" }),
            json!({ "image": "app", "network_mode": "host" }),
            logging("type", "syslog"),
            logging("driver", "awslogs"),
        ] {
            request(config.clone(), |task| task.is_trusted = true).unwrap();
            let refusal = request(config, |task| task.is_trusted = false).unwrap_err().to_string();
            assert!(refusal.contains("`trusted_namespaces`"), "{refusal}");
        }
        request(logging("type", "local"), |task| task.is_trusted = false).unwrap();
    }

    #[test]
    fn a_refusal_quotes_no_secret() {
        let refusal =
            request(json!({ "image": "hunter2?" }), |task| task.redactor.add("hunter2", "${TOKEN}")).unwrap_err();
        assert_eq!(refusal.to_string(), "${TOKEN}? names no image");
        assert!(!format!("{refusal:?}").contains("hunter2"));
    }
}
