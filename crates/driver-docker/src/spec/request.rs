//! Builds Docker's request to create a task's container.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use bollard::models::{
    ContainerCreateBody, DeviceMapping, EndpointIpamConfig, EndpointSettings, HealthConfig, HostConfig,
    HostConfigLogConfig, NetworkingConfig, PortBinding, PortMap, ResourcesUlimits,
};
use drover_driver::{TaskConfig, bytes};
use drover_model::NodeId;
use drover_model::job::{DockerConfig, Glob, HostDevice, ulimit};
use drover_model::plugin::DockerPlugin;
use drover_model::privilege::CapabilityRequest;

use super::convert::{hash_map, signed};
use super::error::SpecError;
use super::mounts::Mounts;
use crate::client::CreateContainer;
use crate::image::ImageName;
use crate::labels;
use crate::networks::DEFAULT_BRIDGE;

/// What the kernel accepts.
const CPU_SHARES: RangeInclusive<u64> = 2..=262_144;
const CPU_QUOTA_MICROSECONDS_MIN: u64 = 1000;
/// Starts the labels that Nomad gives its containers, which other tools read.
const NOMAD_LABEL_PREFIX: &str = "com.hashicorp.nomad.";
/// Docker's default log driver.
const JSON_FILE: &str = "json-file";
/// How many times larger short lines are in Docker's log, which adds about 70 bytes to each.
const LOG_OVERHEAD_FACTOR: u64 = 10;
/// A file of Docker's log is not made larger than this to allow for that overhead.
const LOG_WITH_OVERHEAD_MIB_MAX: u64 = 100;

pub(super) struct RequestBuilder<'a> {
    pub task: &'a TaskConfig,
    pub config: &'a DockerConfig,
    pub plugin: &'a DockerPlugin,
    pub node_id: NodeId,
    pub node_name: &'a str,
}

impl RequestBuilder<'_> {
    pub(super) fn build(
        &self,
        image: &ImageName,
        mounts: Mounts,
        joins_group: bool,
    ) -> Result<CreateContainer, SpecError> {
        let config = self.config;
        let mut host = HostConfig { binds: Some(mounts.binds), mounts: Some(mounts.mounts), ..self.host_config()? };
        self.set_limits(&mut host)?;
        let mut body = ContainerCreateBody { image: Some(image.to_string()), ..self.process() };
        let mut mac_address = None;
        let mode = config.network_mode.as_deref().unwrap_or(DEFAULT_BRIDGE);
        let has_own_endpoint = !(joins_group || matches!(mode, "host" | "none") || mode.starts_with("container:"));
        if has_own_endpoint {
            let bindings = self.port_bindings()?;
            body.exposed_ports = Some(bindings.keys().cloned().collect());
            body.networking_config = self.networking_config(mode);
            host.port_bindings = Some(bindings);
            mac_address = config.mac_address.clone();
        }
        body.host_config = Some(host);
        Ok(CreateContainer { body, mac_address })
    }

    fn process(&self) -> ContainerCreateBody {
        let Self { task, config, .. } = self;
        let no_healthcheck = || HealthConfig { test: Some(vec!["NONE".into()]), ..HealthConfig::default() };
        ContainerCreateBody {
            entrypoint: unless_empty(config.entrypoint.clone()),
            cmd: unless_empty(config.command.iter().chain(&config.args).cloned().collect()),
            env: Some(task.env.iter().map(|(name, value)| format!("{name}={value}")).collect()),
            user: task.image_user.clone(),
            working_dir: config.work_dir.clone(),
            hostname: config.hostname.as_deref().or(task.hostname()).map(str::to_owned),
            tty: Some(config.tty),
            open_stdin: Some(config.interactive),
            stop_signal: task.kill_signal.map(|signal| signal.to_string()),
            healthcheck: config.healthchecks.disable.then(no_healthcheck),
            labels: Some(self.labels()),
            ..ContainerCreateBody::default()
        }
    }

    /// The driver's own labels come last, so that a job cannot pass its container off as another's.
    fn labels(&self) -> HashMap<String, String> {
        let task = self.task;
        let optional = [
            ("job_name", task.job_name.clone()),
            ("job_id", task.job.id.to_string()),
            ("task_group_name", task.group_name.clone()),
            ("task_name", task.name.clone()),
            ("namespace", task.job.namespace.to_string()),
            ("node_name", self.node_name.to_owned()),
            ("node_id", self.node_id.to_string()),
        ];
        let is_wanted = |name| self.plugin.extra_labels.iter().any(|glob| Glob::new(glob).matches(name));
        let nomads =
            optional.into_iter().filter(|(name, _)| is_wanted(name)).chain([("alloc_id", task.alloc.to_string())]);
        let mut all = hash_map(&self.config.labels);
        all.extend(nomads.map(|(name, value)| (format!("{NOMAD_LABEL_PREFIX}{name}"), value)));
        all.insert(labels::NODE.into(), self.node_id.to_string());
        all.insert(labels::TASK.into(), task.key().to_string());
        all
    }

    /// All of `HostConfig` but limits, mounts and ports.
    fn host_config(&self) -> Result<HostConfig, SpecError> {
        let config = self.config;
        let capabilities =
            CapabilityRequest::new(&config.cap_add, &config.cap_drop)?.effective(&self.plugin.privileges());
        let cap_add = capabilities.into_iter().map(|capability| format!("CAP_{capability}").to_uppercase());
        let cgroupns_mode = config.cgroupns.as_deref().map(str::parse).transpose();
        Ok(HostConfig {
            privileged: Some(config.privileged),
            cap_drop: (!config.privileged).then(|| vec!["ALL".into()]),
            cap_add: (!config.privileged).then(|| cap_add.collect()),
            security_opt: Some(
                config.security_opt.iter().map(|option| security_option(option)).collect::<Result<_, _>>()?,
            ),
            devices: Some(config.devices.iter().map(device_mapping).collect()),
            group_add: Some(config.group_add.clone()),
            init: config.init.then_some(true),
            runtime: config.runtime.clone(),
            readonly_rootfs: Some(config.readonly_rootfs),
            storage_opt: Some(hash_map(&config.storage_opt)),
            volume_driver: config.volume_driver.clone(),
            sysctls: Some(hash_map(&config.sysctl)),
            cgroupns_mode: cgroupns_mode
                .map_err(|_| SpecError::UnknownWord { key: "cgroupns", expected: "host or private" })?,
            ipc_mode: config.ipc_mode.clone(),
            pid_mode: config.pid_mode.clone(),
            uts_mode: config.uts_mode.clone(),
            userns_mode: config.userns_mode.clone(),
            log_config: Some(self.log_config()),
            network_mode: config.network_mode.clone(),
            dns: Some(config.dns_servers.clone()),
            dns_search: Some(config.dns_search_domains.clone()),
            dns_options: Some(config.dns_options.clone()),
            extra_hosts: Some(config.extra_hosts.clone()),
            ..HostConfig::default()
        })
    }

    /// Without a relay, Docker's log is all that there is, so by default it keeps as much as the task's files.
    fn log_config(&self) -> HostConfigLogConfig {
        let (driver, options) = match &self.config.logging {
            Some(own) => (own.kind.as_deref().or(own.driver.as_deref()), &own.config),
            None => (self.plugin.log_driver.as_deref(), &self.plugin.log_options),
        };
        let driver = driver.unwrap_or(JSON_FILE);
        let mut options = hash_map(options);
        if driver == JSON_FILE && !options.contains_key("max-size") {
            let task_mib = self.task.logs.max_file_size.0.saturating_mul(self.task.logs.max_files);
            let with_overhead = task_mib.saturating_mul(LOG_OVERHEAD_FACTOR).min(LOG_WITH_OVERHEAD_MIB_MAX);
            options.insert("max-size".into(), format!("{}m", task_mib.max(with_overhead)));
            options.entry("max-file".into()).or_insert("2".into());
        }
        HostConfigLogConfig { typ: Some(driver.to_owned()), config: Some(options) }
    }

    fn set_limits(&self, host: &mut HostConfig) -> Result<(), SpecError> {
        let Self { task, config, plugin, .. } = self;
        let resources = &task.resources;
        let memory_limit = config.memory_hard_limit.max(resources.memory_max).unwrap_or(resources.memory);
        host.memory = Some(signed(bytes(memory_limit)));
        // Docker counts memory and swap together here, so the same value means no swap.
        host.memory_swap = host.memory;
        host.memory_reservation = (memory_limit > resources.memory).then(|| signed(bytes(resources.memory)));

        let mhz = resources.cpu.0;
        host.cpu_shares = Some(signed(mhz.clamp(*CPU_SHARES.start(), *CPU_SHARES.end())));
        if config.cpu_hard_limit {
            let period = u64::from(config.cpu_cfs_period);
            let quota = period.saturating_mul(mhz) / resources.cpu_per_core.0.max(1);
            host.cpu_period = Some(signed(period));
            host.cpu_quota = Some(signed(quota.max(CPU_QUOTA_MICROSECONDS_MIN)));
        }
        let cores: Vec<_> = resources.cores.iter().map(u16::to_string).collect();
        host.cpuset_cpus = if cores.is_empty() { config.cpuset_cpus.clone() } else { Some(cores.join(",")) };

        if let Some(max) = plugin.pids_limit.filter(|&max| config.pids_limit > Some(max)) {
            return Err(SpecError::PidsLimit { max });
        }
        host.pids_limit = config.pids_limit.or(plugin.pids_limit).map(i64::from);
        host.oom_score_adj = Some(config.oom_score_adj.into());
        host.shm_size = Some(signed(config.shm_size));
        host.ulimits =
            Some(config.ulimit.iter().map(|(name, text)| parse_ulimit(name, text)).collect::<Result<_, _>>()?);
        Ok(())
    }

    /// The container's addresses and aliases on `network`, if its `config` names any.
    fn networking_config(&self, network: &str) -> Option<NetworkingConfig> {
        let config = self.config;
        if config.ipv4_address.is_none() && config.ipv6_address.is_none() && config.network_aliases.is_empty() {
            return None;
        }
        let addresses = EndpointIpamConfig {
            ipv4_address: config.ipv4_address.clone(),
            ipv6_address: config.ipv6_address.clone(),
            link_local_ips: None,
        };
        let aliases = Some(config.network_aliases.clone());
        let endpoint = EndpointSettings { aliases, ipam_config: Some(addresses), ..EndpointSettings::default() };
        Some(NetworkingConfig { endpoints_config: Some([(network.to_owned(), endpoint)].into()) })
    }

    /// Publishes the ports that the `config` names, and all those of the task's own `network`.
    fn port_bindings(&self) -> Result<PortMap, SpecError> {
        let Self { task, config, .. } = self;
        if let Some(label) = config.ports.iter().find(|&label| !task.ports.iter().any(|port| port.label == *label)) {
            return Err(SpecError::UnknownPort { label: label.clone() });
        }
        let is_named = |label: &String| config.ports.contains(label) || config.port_map.contains_key(label);
        let mut bindings = PortMap::new();
        for port in task.ports.iter().filter(|port| port.is_task_port || is_named(&port.label)) {
            let inside = config.port_map.get(&port.label).copied().or(port.to).unwrap_or(port.host.port());
            let binding = PortBinding {
                host_ip: Some(port.host.ip().to_string()),
                host_port: Some(port.host.port().to_string()),
            };
            for protocol in ["tcp", "udp"] {
                bindings
                    .entry(format!("{inside}/{protocol}"))
                    .or_default()
                    .get_or_insert_default()
                    .push(binding.clone());
            }
        }
        Ok(bindings)
    }
}

/// To Docker an empty list may override the image's, where an absent one does not.
fn unless_empty(words: Vec<String>) -> Option<Vec<String>> {
    Some(words).filter(|words| !words.is_empty())
}

fn device_mapping(device: &HostDevice) -> DeviceMapping {
    DeviceMapping {
        path_on_host: Some(device.host_path.clone()),
        path_in_container: Some(device.container_path.as_ref().unwrap_or(&device.host_path).clone()),
        cgroup_permissions: Some(device.cgroup_permissions.clone()),
    }
}

fn parse_ulimit(name: &str, text: &str) -> Result<ResourcesUlimits, SpecError> {
    let (soft, hard) = ulimit(text).ok_or_else(|| SpecError::Ulimit { name: name.to_owned() })?;
    Ok(ResourcesUlimits { name: Some(name.to_owned()), soft: Some(soft), hard: Some(hard) })
}

/// People name a seccomp profile by its file, and the daemon wants its text.
fn security_option(option: &str) -> Result<String, SpecError> {
    let Some(path) = option.strip_prefix("seccomp=").filter(|profile| profile.starts_with('/')) else {
        return Ok(option.to_owned());
    };
    let profile =
        std::fs::read_to_string(path).map_err(|cause| SpecError::SeccompProfile { path: path.into(), cause })?;
    Ok(format!("seccomp={}", profile.trim_start_matches('\u{feff}')))
}
