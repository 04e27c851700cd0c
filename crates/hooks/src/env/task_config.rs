//! Resolves a task into the plain data that its driver gets.

use std::net::SocketAddr;
use std::path::{Component, Path};

use drover_driver::{
    DriverConfig, FsIsolation, GroupNetwork, LogConfig, Mount, PortMapping, PrefetchRequest, TaskConfig, TaskDirs,
    TaskResources,
};
use drover_model::Mhz;
use drover_model::alloc::AllocatedPort;
use drover_model::job::interpolate::{self, Filled, Scope};
use drover_model::job::{Dns, MemoryMax, Port, VolumeMount};

use super::{EnvError, TaskEnv, UnavailableVolume};

/// The kernel's limit.
const HOSTNAME_BYTES_MAX: usize = 64;

/// What is wrong with a `volume_mount` block. Texts are as the job writes them.
#[derive(Debug, thiserror::Error)]
pub enum MountError {
    #[error(transparent)]
    Interpolation(#[from] interpolate::Error),
    #[error("{0:?} must name a place below `/`, without `..`")]
    Destination(String),
    #[error("the group has no volume {0:?}")]
    NoVolume(String),
    #[error(transparent)]
    Unavailable(#[from] UnavailableVolume),
}

impl TaskEnv {
    /// Afterwards `scope` knows the names that were left untouched.
    pub fn task_config(&self, scope: &mut Scope<'_>) -> Result<TaskConfig, EnvError> {
        let Self { alloc, task, .. } = self;
        let group = alloc.group();
        let env = scope.environment().clone();
        let is_secret = |(name, value): &(&String, &String)| self.is_secret(name, value);
        let mut config = TaskConfig {
            alloc: alloc.id(),
            job: alloc.job.key(),
            job_name: alloc.job.name.clone(),
            group_name: group.name.clone(),
            name: task.name.clone(),
            group_tasks: group.tasks.iter().map(|task| task.name.clone()).collect(),
            config: DriverConfig::new(task.config.clone(), |text| scope.fill(text)),
            unit: alloc.job.unit.clone(),
            secret_env: env.iter().filter(is_secret).map(|(name, _)| name.clone()).collect(),
            env,
            redactor: self.redactor(),
            is_trusted: alloc.is_trusted(),
            user: self.user.clone(),
            supplementary_groups: self.alloc_additions.supplementary_groups.clone(),
            image_user: self.image_user(scope)?,
            dirs: TaskDirs {
                alloc: self.dir.root.clone(),
                shared: self.dir.shared(),
                logs: self.dir.logs(),
                task: self.dir.task(&task.name),
                network_files: self.alloc_additions.network_files.clone(),
            },
            mounts: Vec::new(),
            shares_mount_sources: group.shares_mount_sources(),
            network: self.alloc_additions.network.clone(),
            dns: None,
            ports: self.ports(),
            resources: self.resources(),
            logs: LogConfig {
                is_enabled: !task.logs.disabled,
                max_files: task.logs.max_files.into(),
                max_file_size: task.logs.max_file_size,
            },
            kill_signal: task.kill_signal,
            kill_timeout: task.kill_timeout.0,
        };
        if self.isolation != FsIsolation::None {
            config.mounts =
                task.volume_mounts.iter().map(|mount| self.mount(scope, mount)).collect::<Result<_, _>>()?;
            let dns = group.networks.first().and_then(|network| network.dns.clone());
            config.dns = match (dns.map(|dns| fill_dns(dns, scope)).transpose()?, &self.alloc_additions.network_dns) {
                (Some(own), Some(of_network)) => Some(own.or(of_network.clone())),
                (own, of_network) => own.or_else(|| of_network.clone()),
            };
            if let Some(GroupNetwork { hostname, .. }) = &mut config.network {
                *hostname = Some(self.hostname(scope)?);
            }
        }
        Ok(config)
    }

    /// What a driver needs to fetch the task's image. Without `has_inputs`, names that depend on the task's secrets or
    /// `env` templates are unset, and so is any that those could override.
    pub fn prefetch_request(mut self, has_inputs: bool) -> Result<PrefetchRequest, EnvError> {
        if self.task.takes_variables_from_inputs() && !has_inputs {
            self.task.env.clear();
            self.task.secrets.clear();
        }
        // The replacement's ports are not known yet.
        let env = self.without_unset();
        let mut scope = env.scope()?;
        Ok(PrefetchRequest {
            config: DriverConfig::new(env.task.config.clone(), |text| scope.fill(text)),
            namespace: env.alloc.job.namespace.clone(),
            is_trusted: env.alloc.is_trusted(),
            redactor: env.redactor(),
        })
    }

    pub(super) fn image_user(&self, scope: &mut Scope<'_>) -> Result<Option<String>, EnvError> {
        let written = self.task.user.as_ref().filter(|_| self.isolation == FsIsolation::Image);
        let filled = written.map(|user| scope.fill_strict(user)).transpose().map_err(EnvError::in_field("user"))?;
        Ok(filled.map(Filled::into_exposed))
    }

    fn ports(&self) -> Vec<PortMapping> {
        let is_visible = |port: &&AllocatedPort| port.task.as_deref().is_none_or(|owner| owner == self.task.name);
        let mapping = |port: &AllocatedPort| PortMapping {
            label: port.label.to_string(),
            host: SocketAddr::new(port.ip, port.number),
            to: self.alloc.group().port(port.task.as_deref(), &port.label).and_then(Port::mapped_to),
            is_task_port: port.task.is_some(),
        };
        self.alloc.placement.resources.ports.iter().filter(is_visible).map(mapping).collect()
    }

    fn resources(&self) -> TaskResources {
        let asked = &self.task.resources;
        let capacity = &self.node.capacity;
        TaskResources {
            cpu: self.alloc.cpu(&self.task, &self.node),
            cores: self.alloc.cores(&self.task),
            cpu_per_core: Mhz(capacity.cpu.0 / capacity.cores.len().max(1) as u64),
            memory: asked.memory,
            memory_max: asked.memory_ceiling().filter(|_| self.alloc.placement.memory_oversubscription),
            is_memory_unlimited: asked.memory_max == Some(MemoryMax::UNLIMITED),
        }
    }

    fn mount(&self, scope: &mut Scope<'_>, mount: &VolumeMount) -> Result<Mount, MountError> {
        let name = scope.fill_strict(&mount.volume)?;
        let target = Path::new("/").join(scope.fill_strict(&mount.destination)?.expose());
        if target.file_name().is_none() || target.components().any(|step| step == Component::ParentDir) {
            return Err(MountError::Destination(mount.destination.clone()));
        }
        let source = self.alloc_additions.volumes.get(name.expose());
        let source = source.ok_or_else(|| MountError::NoVolume(mount.volume.clone()))?.clone()?;
        let selinux_label = mount.selinux_label.as_deref().map(|label| scope.fill_strict(label)).transpose()?;
        Ok(Mount {
            source: source.path,
            target,
            written_target: Some(mount.destination.clone()),
            read_only: mount.read_only || !source.is_writable,
            propagation: mount.propagation_mode,
            selinux_label: selinux_label.map(Filled::into_exposed),
        })
    }

    /// The task's name in its group's own network.
    fn hostname(&self, scope: &mut Scope<'_>) -> Result<String, EnvError> {
        let Some(written) = self.alloc.group().own_network().and_then(|network| network.hostname.as_ref()) else {
            return Ok(self.alloc.id().short());
        };
        let name = scope.fill_strict(written).map_err(EnvError::in_field("hostname"))?.into_exposed();
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        if is_plain && (1..=HOSTNAME_BYTES_MAX).contains(&name.len()) {
            return Ok(name);
        }
        Err(EnvError::Hostname { written: written.clone(), max: HOSTNAME_BYTES_MAX })
    }
}

/// Each entry must be one word, since it becomes part of a line of `resolv.conf`.
fn fill_dns(mut dns: Dns, scope: &mut Scope<'_>) -> Result<Dns, EnvError> {
    for entry in dns.servers.iter_mut().chain(&mut dns.searches).chain(&mut dns.options) {
        let filled = scope.fill_strict(entry).map_err(EnvError::in_field("dns"))?;
        if filled.expose().split_whitespace().count() != 1 {
            return Err(EnvError::DnsEntry(entry.clone()));
        }
        *entry = filled.expose().trim().to_owned();
    }
    Ok(dns)
}
