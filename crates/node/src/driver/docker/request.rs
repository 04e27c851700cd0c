//! Writes the body of Docker's request to create a task's container.

use std::collections::{BTreeMap, BTreeSet};

use drover_model::Mib;
use drover_model::alloc::AllocatedPort;
use drover_model::job::interpolate::{Filled, Scope};
use drover_model::job::{DockerConfig, Glob, HostDevice, Port, Task, Texts, ulimit};
use drover_model::node::NodeInfo;
use drover_model::plugin::DockerPlugin;
use drover_model::privilege::Capabilities;
use serde_json::{Value, json};

use super::mounts::Mounts;
use super::{NODE_LABEL, TASK_LABEL};
use crate::allocation::Allocation;

/// What the kernel accepts.
const CPU_SHARES: std::ops::RangeInclusive<u64> = 2..=262_144;
const CPU_QUOTA_MIN: u64 = 1000;
/// How many times larger short lines are in Docker's log, which adds about 70 bytes to each.
const LOG_SWELLING: u64 = 10;
/// A file of Docker's log is not made larger than this to allow for that.
const SWOLLEN_LOG_MIB_MAX: u64 = 100;

fn merged<const N: usize>(objects: [Value; N]) -> Value {
    objects.iter().filter_map(Value::as_object).flatten().map(|(key, value)| (key.clone(), value.clone())).collect()
}

/// To Docker an empty list may override the image's, where null does not.
fn unless_empty(words: &[String]) -> Option<&[String]> {
    Some(words).filter(|words| !words.is_empty())
}

pub(super) struct Draft<'a> {
    pub work: &'a Allocation,
    pub task: &'a Task,
    pub config: &'a DockerConfig,
    pub plugin: &'a DockerPlugin,
    pub node: &'a NodeInfo,
    pub hostname: Option<String>,
}

impl Draft<'_> {
    /// `TASK-ALLOC`. A task whose name Docker would refuse goes by its position.
    pub(super) fn name(&self) -> String {
        let name = &self.task.name;
        let fits = name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
        let position = self.work.group().tasks.iter().position(|task| task.name == *name).unwrap_or(0);
        if fits { format!("{name}-{}", self.work.id()) } else { format!("{}.{position}", self.work.id()) }
    }

    /// All but the image.
    pub(super) fn request(&self, scope: &mut Scope<'_>, mounts: &Mounts, joins_group: bool) -> Result<Value, String> {
        let mut request = self.process(scope)?;
        let storage = json!({ "Binds": mounts.binds, "Mounts": mounts.mounts });
        request["HostConfig"] = merged([self.host()?, self.limits()?, storage]);
        self.connect(&mut request, joins_group)?;
        Ok(request)
    }

    fn process(&self, scope: &mut Scope<'_>) -> Result<Value, String> {
        let Self { task, config, hostname, .. } = self;
        let user = task.user.as_ref().map(|user| scope.fill_strict(user).map(Filled::into_exposed)).transpose();
        let user = user.map_err(|error| format!("user: {error}"))?;
        let command: Vec<_> = config.command.iter().chain(&config.args).cloned().collect();
        Ok(json!({
            "Entrypoint": unless_empty(&config.entrypoint),
            "Cmd": unless_empty(&command),
            "Env": scope.environment().iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>(),
            "User": user,
            "WorkingDir": config.work_dir,
            "Hostname": hostname,
            "Tty": config.tty,
            "OpenStdin": config.interactive,
            "StopSignal": task.kill_signal,
            "Healthcheck": config.healthchecks.disable.then(|| json!({ "Test": ["NONE"] })),
            "Labels": self.labels(),
        }))
    }

    /// The driver's own come last, so that a job cannot pass its container off as another's.
    fn labels(&self) -> Texts {
        let Self { work, task, node, .. } = self;
        let extra = [
            ("job_name", work.job.name.clone()),
            ("job_id", work.job.id.clone()),
            ("task_group_name", work.group().name.clone()),
            ("task_name", task.name.clone()),
            ("namespace", work.job.namespace.clone()),
            ("node_name", node.name.clone()),
            ("node_id", node.id.to_string()),
        ];
        let is_wanted = |name| self.plugin.extra_labels.iter().any(|glob| Glob::new(glob).matches(name));
        let nomads = extra.into_iter().filter(|(name, _)| is_wanted(name)).chain([("alloc_id", work.id().to_string())]);
        let mut labels = self.config.labels.clone();
        labels.extend(nomads.map(|(name, value)| (format!("com.hashicorp.nomad.{name}"), value)));
        labels.extend([(NODE_LABEL.into(), node.id.to_string()), (TASK_LABEL.into(), work.task_key(&task.name))]);
        labels
    }

    fn host(&self) -> Result<Value, String> {
        let config = self.config;
        let capabilities = Capabilities::new(&config.cap_add, &config.cap_drop).map_err(|error| error.to_string())?;
        let named =
            capabilities.effective(&self.plugin.privileges()).into_iter().map(|it| format!("CAP_{it}").to_uppercase());
        let device = |HostDevice { host_path, container_path, cgroup_permissions }: &HostDevice| {
            let inside = container_path.as_ref().unwrap_or(host_path);
            json!({ "PathOnHost": host_path, "PathInContainer": inside, "CgroupPermissions": cgroup_permissions })
        };
        Ok(json!({
            "Privileged": config.privileged,
            "CapDrop": (!config.privileged).then_some(["ALL"]),
            "CapAdd": (!config.privileged).then(|| named.collect::<Vec<_>>()),
            "SecurityOpt": config.security_opt.iter().map(|option| security_option(option)).collect::<Result<Vec<_>, _>>()?,
            "Devices": config.devices.iter().map(device).collect::<Vec<_>>(),
            "GroupAdd": config.group_add,
            "Init": config.init.then_some(true),
            "Runtime": config.runtime,
            "ReadonlyRootfs": config.readonly_rootfs,
            "StorageOpt": config.storage_opt,
            "VolumeDriver": config.volume_driver,
            "Sysctls": config.sysctl,
            "CgroupnsMode": config.cgroupns,
            "IpcMode": config.ipc_mode,
            "PidMode": config.pid_mode,
            "UTSMode": config.uts_mode,
            "UsernsMode": config.userns_mode,
            "LogConfig": self.logging(),
        }))
    }

    /// Docker's log is all that there is while the agent is away, so by default it keeps as much as the task's files.
    fn logging(&self) -> Value {
        let (kind, mut options) = match &self.config.logging {
            Some(own) => (own.kind.as_deref().or(own.driver.as_deref()), own.config.clone()),
            None => (self.plugin.log_driver.as_deref(), self.plugin.log_options.clone()),
        };
        let (kind, logs) = (kind.unwrap_or("json-file"), &self.task.logs);
        if kind == "json-file" && !options.contains_key("max-size") {
            let mib = logs.max_file_size.0.saturating_mul(logs.max_files.into());
            let mib = mib.max(mib.saturating_mul(LOG_SWELLING).min(SWOLLEN_LOG_MIB_MAX));
            options.insert("max-size".into(), format!("{mib}m"));
            options.entry("max-file".into()).or_insert("2".into());
        }
        json!({ "Type": kind, "Config": options })
    }

    fn limits(&self) -> Result<Value, String> {
        let Self { work, task, config, plugin, node, .. } = self;
        let bytes = |size: Mib| size.0.saturating_mul(1 << 20);
        let reserved = task.resources.memory;
        let memory_max = task.resources.memory_ceiling().filter(|_| work.placement.memory_oversubscription);
        let limit = config.memory_hard_limit.max(memory_max).unwrap_or(reserved);
        let (cores, core_mhz) =
            (work.cores(task), (node.capacity.cpu.0 / node.capacity.cores.len().max(1) as u64).max(1));
        let mhz = if cores.is_empty() { task.resources.cpu.0 } else { core_mhz * cores.len() as u64 };
        let pinned = (!cores.is_empty()).then(|| cores.iter().map(u16::to_string).collect::<Vec<_>>().join(","));
        let period = config.cpu_hard_limit.then_some(u64::from(config.cpu_cfs_period));
        if let Some(most) = plugin.pids_limit.filter(|&most| config.pids_limit > Some(most)) {
            return Err(format!("`pids_limit` is above this node's limit of {most}"));
        }
        let limit_of = |(name, text): (&String, &String)| {
            let (soft, hard) =
                ulimit(text).ok_or_else(|| format!("the ulimit {name:?} is not a number or SOFT:HARD"))?;
            Ok(json!({ "Name": name, "Soft": soft, "Hard": hard }))
        };
        Ok(json!({
            "Memory": bytes(limit),
            "MemorySwap": bytes(limit),
            "MemoryReservation": (limit > reserved).then(|| bytes(reserved)),
            "CpuShares": mhz.clamp(*CPU_SHARES.start(), *CPU_SHARES.end()),
            "CpuPeriod": period,
            "CpuQuota": period.map(|period| (period * mhz / core_mhz).max(CPU_QUOTA_MIN)),
            "CpusetCpus": pinned.or(config.cpuset_cpus.clone()),
            "PidsLimit": config.pids_limit.or(plugin.pids_limit),
            "OomScoreAdj": config.oom_score_adj,
            "ShmSize": config.shm_size,
            "Ulimits": config.ulimit.iter().map(limit_of).collect::<Result<Vec<_>, String>>()?,
        }))
    }

    fn connect(&self, request: &mut Value, joins_group: bool) -> Result<(), String> {
        let config = self.config;
        let host = &mut request["HostConfig"];
        host["NetworkMode"] = json!(config.network_mode);
        host["Dns"] = json!(config.dns_servers);
        host["DnsSearch"] = json!(config.dns_search_domains);
        host["DnsOptions"] = json!(config.dns_options);
        host["ExtraHosts"] = json!(config.extra_hosts);
        let mode = config.network_mode.as_deref().unwrap_or("bridge");
        if joins_group || matches!(mode, "host" | "none") || mode.starts_with("container:") {
            return Ok(());
        }
        let bindings = self.port_bindings()?;
        request["ExposedPorts"] = bindings.keys().map(|port| (port.clone(), json!({}))).collect();
        request["HostConfig"]["PortBindings"] = json!(bindings);
        request["MacAddress"] = json!(config.mac_address);
        let addresses = json!({ "IPv4Address": config.ipv4_address, "IPv6Address": config.ipv6_address });
        if config.ipv4_address.is_some() || config.ipv6_address.is_some() || !config.network_aliases.is_empty() {
            let endpoint = json!({ "Aliases": config.network_aliases, "IPAMConfig": addresses });
            request["NetworkingConfig"] = json!({ "EndpointsConfig": { mode: endpoint } });
        }
        Ok(())
    }

    /// The ports that the `config` names, and all those of the task's own `network`.
    fn port_bindings(&self) -> Result<BTreeMap<String, Vec<Value>>, String> {
        let Self { work, task, config, .. } = self;
        let granted = work.placement.resources.ports.iter();
        let visible: Vec<_> =
            granted.filter(|port| port.task.as_deref().is_none_or(|owner| owner == task.name)).collect();
        let named: BTreeSet<_> = config.ports.iter().chain(config.port_map.keys()).map(String::as_str).collect();
        if let Some(label) = config.ports.iter().find(|&label| !visible.iter().any(|port| *port.label == **label)) {
            return Err(format!("the group has no port labelled {label:?}"));
        }
        let mut bindings = BTreeMap::<_, Vec<_>>::new();
        for AllocatedPort { label, task: owner, ip, number } in visible {
            if owner.is_some() || named.contains(&**label) {
                let to = work.group().port(owner.as_deref(), label).and_then(Port::mapped_to);
                let inside = config.port_map.get(&**label).copied().or(to).unwrap_or(*number);
                for protocol in ["tcp", "udp"] {
                    let binding = json!({ "HostIp": ip, "HostPort": number.to_string() });
                    bindings.entry(format!("{inside}/{protocol}")).or_default().push(binding);
                }
            }
        }
        Ok(bindings)
    }
}

/// People name a seccomp profile by its file, and the daemon wants its text.
fn security_option(option: &str) -> Result<String, String> {
    match option.strip_prefix("seccomp=").filter(|profile| profile.starts_with('/')) {
        Some(path) => match std::fs::read_to_string(path) {
            Ok(profile) => Ok(format!("seccomp={}", profile.trim_start_matches('\u{feff}'))),
            Err(error) => Err(format!("cannot read the seccomp profile {path}: {error}")),
        },
        None => Ok(option.into()),
    }
}
