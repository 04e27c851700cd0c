//! The settings of the `docker` driver, as a typed view of a task's `config`.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use drover_derive::spec;

use super::{Settings, Texts};
use crate::Mib;
use crate::job::task_path::{from_task_dir, relocate};
use crate::job::{FieldPath, Nanos, Problem, decode};
use crate::node::admission::Restricted;
use crate::privilege::{CapabilityRequest, Privilege};

/// The driver that runs a container.
pub const DOCKER: &str = "docker";

/// A `docker` task's `config`. Keys that Nomad needs for itself or for Windows are dropped.
#[spec(snake, dropped = ["container_exists_attempts", "isolation"])]
pub struct DockerConfig {
    #[spec(required)]
    pub image: String,
    /// An archive of the image, below the task's `local/`.
    pub load: Option<String>,
    pub force_pull: bool,
    pub image_pull_timeout: Option<Nanos>,
    pub auth: Option<RegistryAuth>,
    pub auth_soft_fail: bool,

    pub entrypoint: Vec<String>,
    pub command: Option<String>,
    pub args: Vec<String>,
    pub work_dir: Option<String>,
    pub group_add: Vec<String>,
    pub init: bool,
    pub interactive: bool,
    pub tty: bool,
    pub labels: Texts,
    pub logging: Option<DockerLogging>,
    pub healthchecks: Healthchecks,
    pub runtime: Option<String>,

    pub network_mode: Option<String>,
    pub network_aliases: Vec<String>,
    pub ports: Vec<String>,
    /// The older way to say `to`.
    pub port_map: BTreeMap<String, u16>,
    pub hostname: Option<String>,
    pub mac_address: Option<String>,
    pub ipv4_address: Option<String>,
    pub ipv6_address: Option<String>,
    pub advertise_ipv6_address: bool,
    pub dns_servers: Vec<String>,
    pub dns_search_domains: Vec<String>,
    pub dns_options: Vec<String>,
    pub extra_hosts: Vec<String>,

    /// Each is a [`Bind`].
    pub volumes: Vec<String>,
    pub volume_driver: Option<String>,
    pub mount: Vec<DockerMount>,
    /// The older spelling of `mount`.
    pub mounts: Vec<DockerMount>,
    pub devices: Vec<HostDevice>,
    pub readonly_rootfs: bool,
    pub storage_opt: Texts,
    /// In bytes.
    pub shm_size: u64,

    pub privileged: bool,
    pub cap_add: Vec<String>,
    pub cap_drop: Vec<String>,
    pub security_opt: Vec<String>,
    pub sysctl: Texts,
    pub cgroupns: Option<String>,
    pub ipc_mode: Option<String>,
    pub pid_mode: Option<String>,
    pub uts_mode: Option<String>,
    pub userns_mode: Option<String>,

    pub cpu_hard_limit: bool,
    /// In microseconds.
    #[spec(zero_is_unset, default = 100_000)]
    pub cpu_cfs_period: u32,
    pub cpuset_cpus: Option<String>,
    #[spec(zero_is_unset)]
    pub memory_hard_limit: Option<Mib>,
    #[spec(zero_is_unset)]
    pub pids_limit: Option<u32>,
    pub oom_score_adj: i32,
    /// Each is read by [`ulimit`].
    pub ulimit: Texts,
}

/// A task's own credentials for its image's registry.
#[spec(snake)]
pub struct RegistryAuth {
    pub username: String,
    pub password: String,
    pub email: String,
    pub server_address: String,
}

/// Docker's log driver for the container.
#[spec(snake)]
pub struct DockerLogging {
    #[spec(json = "type")]
    pub kind: Option<String>,
    /// Another spelling of `type`.
    pub driver: Option<String>,
    pub config: Texts,
}

/// What becomes of the image's own health check.
#[spec(snake)]
pub struct Healthchecks {
    pub disable: bool,
}

/// A `mount` block.
#[spec(snake)]
pub struct DockerMount {
    #[spec(json = "type")]
    pub kind: MountKind,
    #[spec(required)]
    pub target: String,
    pub source: String,
    pub readonly: bool,
    pub bind_options: BindOptions,
    pub volume_options: VolumeOptions,
    pub tmpfs_options: TmpfsOptions,
}

#[spec]
pub enum MountKind {
    Volume,
    Bind,
    Tmpfs,
}

#[spec(snake)]
pub struct BindOptions {
    pub propagation: Option<String>,
}

#[spec(snake)]
pub struct VolumeOptions {
    pub no_copy: bool,
    pub labels: Texts,
    pub driver_config: Option<VolumeDriver>,
}

/// The `driver_config` of a volume.
#[spec(snake)]
pub struct VolumeDriver {
    pub name: String,
    pub options: Texts,
}

#[spec(snake)]
pub struct TmpfsOptions {
    /// In bytes.
    pub size: u64,
    pub mode: u32,
}

/// An entry of `devices`.
#[spec(snake)]
pub struct HostDevice {
    #[spec(required)]
    pub host_path: String,
    pub container_path: Option<String>,
    #[spec(default = "rwm".to_owned())]
    pub cgroup_permissions: String,
}

/// An entry of `volumes`: `SOURCE:TARGET` or `SOURCE:TARGET:OPTIONS`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Bind<'a> {
    pub source: &'a str,
    pub target: &'a str,
    pub options: Option<&'a str>,
}

impl<'a> Bind<'a> {
    /// `None` if the source or the target is missing.
    pub fn read(text: &'a str) -> Option<Self> {
        let mut parts = text.splitn(3, ':').map(str::trim);
        let bind = Self { source: parts.next()?, target: parts.next()?, options: parts.next() };
        (!bind.source.is_empty() && !bind.target.is_empty()).then_some(bind)
    }
}

/// The soft and the hard limit in `"1024"` or `"1024:4096"`.
pub fn ulimit(text: &str) -> Option<(i64, i64)> {
    let (soft, hard) = text.split_once(':').unwrap_or((text, text));
    Some((soft.trim().parse().ok()?, hard.trim().parse().ok()?))
}

impl DockerConfig {
    /// Reads a task's `config`, leaving `${...}` as it is. The paths of the problems start at the `config`.
    pub fn read(config: &Settings) -> Result<Self, Vec<Problem>> {
        Self::read_at(config, &FieldPath::root())
    }

    pub(in crate::job) fn read_at(config: &Settings, path: &FieldPath) -> Result<Self, Vec<Problem>> {
        decode::typed(&serde_json::json!(config), path)
    }

    /// Makes each source on the node that is `written` with the variable of a task's directory relative to the task's own.
    pub fn relocate_task_dirs(&mut self, written: &Self) {
        for (filled, written) in self.volumes.iter_mut().zip(&written.volumes) {
            relocate(filled, written);
        }
        let mounts = self.mount.iter_mut().chain(&mut self.mounts).zip(written.mount.iter().chain(&written.mounts));
        for (filled, written) in mounts.filter(|(mount, _)| mount.kind == MountKind::Bind) {
            relocate(&mut filled.source, &written.source);
        }
        if let Some((filled, written)) = self.load.as_mut().zip(written.load.as_deref())
            && from_task_dir(written) != written
        {
            relocate(filled, written);
            filled.insert_str(0, "../");
        }
    }

    /// The paths and Docker volumes of its node that the container can write to, outside its allocation's directory.
    pub fn writable_on_node(&self) -> Vec<String> {
        let is_read_only =
            |bind: &Bind| bind.options.is_some_and(|options| options.split(',').any(|option| option == "ro"));
        let is_local_driver = self.volume_driver.as_deref() == Some("local");
        let is_local_volume = |bind: &Bind| is_local_driver && !bind.source.contains('/');
        let is_on_node = |bind: &Bind| leaves_allocation(bind.source) || is_local_volume(bind);
        let binds = self.binds().filter(|bind| is_on_node(bind) && !is_read_only(bind));
        let mounts = self.mount.iter().chain(&self.mounts).filter(|mount| match mount.kind {
            _ if mount.readonly => false,
            MountKind::Bind => leaves_allocation(&mount.source),
            MountKind::Volume => !mount.source.is_empty(),
            MountKind::Tmpfs => false,
        });
        let sources = binds.map(|bind| bind.source).chain(mounts.map(|mount| mount.source.as_str()));
        let holds_no_data = |source: &&str| source.ends_with(".sock") || source.starts_with("/dev/");
        sources.filter(|source| !holds_no_data(source)).map(str::to_owned).collect()
    }

    /// What the node must grant, each with the key that asks for it. A value that has yet to be filled in asks for
    /// nothing, so the node looks again once it has been.
    pub fn privileges(&self) -> Vec<(&'static str, Privilege)> {
        let shares =
            |mode: &Option<String>| mode.as_deref().is_some_and(|mode| mode == "host" || joins_namespace(mode));
        // The node decides about a filled-in name, which may be that of a container in the task's own allocation.
        let joins_network = |mode: &str| joins_namespace(mode) && !mode.contains("${");
        // Any profile or label that a job names may be laxer than the one that it replaces.
        let unconfines = |option: &String| !option.starts_with("no-new-privileges") && !option.starts_with("${");
        let privileged = [
            ("privileged", self.privileged),
            ("network_mode", self.network_mode.as_deref().is_some_and(joins_network)),
            ("cgroupns", shares(&self.cgroupns)),
            ("ipc_mode", shares(&self.ipc_mode)),
            ("pid_mode", shares(&self.pid_mode)),
            ("uts_mode", shares(&self.uts_mode)),
            ("userns_mode", shares(&self.userns_mode)),
            ("security_opt", self.security_opt.iter().any(unconfines)),
        ];
        let is_on_host = |mount: &DockerMount| match mount.kind {
            MountKind::Volume => true,
            MountKind::Bind => leaves_allocation(&mount.source),
            MountKind::Tmpfs => false,
        };
        let host_paths = [
            ("volumes", self.binds().any(|bind| leaves_allocation(bind.source))),
            ("volume_driver", self.volume_driver.is_some()),
            ("mount", self.mount.iter().any(is_on_host)),
            ("mounts", self.mounts.iter().any(is_on_host)),
            ("devices", !self.devices.is_empty()),
        ];
        let mut asked = Vec::new();
        asked.extend(privileged.iter().filter(|(_, asks)| *asks).map(|&(key, _)| (key, Privilege::Privileged)));
        asked.extend(host_paths.iter().filter(|(_, asks)| *asks).map(|&(key, _)| (key, Privilege::HostPaths)));
        // A privileged container has every capability anyway.
        if !self.privileged
            && let Ok(capabilities) = CapabilityRequest::new(&self.cap_add, &self.cap_drop)
        {
            asked.extend(capabilities.added.into_iter().map(|added| ("cap_add", Privilege::Capability(added))));
        }
        let runtime = self.runtime.clone().filter(|runtime| !runtime.contains("${"));
        asked.extend(runtime.map(|runtime| ("runtime", Privilege::Runtime(runtime))));
        asked
    }

    /// The `logging` type, unless it only writes to Docker's own files, or nowhere. Any other acts as the daemon, from
    /// its network.
    pub fn remote_log_driver(&self) -> Option<&str> {
        let named = self.logging.iter().flat_map(|logging| logging.kind.iter().chain(&logging.driver));
        named.map(String::as_str).find(|driver| !["json-file", "local", "none"].contains(driver))
    }

    pub fn is_in_host_network(&self) -> bool {
        self.network_mode.as_deref() == Some(super::HOST_MODE)
    }

    /// What a node allows only to its trusted namespaces, each with the key that asks for it. The node decides about
    /// a `logging` type that has yet to be filled in.
    pub fn restricted(&self) -> Vec<(&'static str, Restricted)> {
        let load = self.load.as_ref().map(|_| ("load", Restricted::ImageLoad));
        let log_driver = self.remote_log_driver().filter(|driver| !driver.contains("${"));
        let log_driver = log_driver.map(|_| ("logging", Restricted::LogDriver));
        let host_network = self.is_in_host_network().then_some(("network_mode", Restricted::ContainerInHostNetwork));
        [load, log_driver, host_network].into_iter().flatten().collect()
    }

    /// The sources of `volumes` and of bind mounts, from the task's directory.
    pub fn mount_sources(&self) -> Vec<String> {
        let mounts = self.mount.iter().chain(&self.mounts).filter(|mount| mount.kind == MountKind::Bind);
        let sources = self.binds().map(|bind| bind.source).chain(mounts.map(|mount| mount.source.as_str()));
        sources.map(|source| from_task_dir(source).into_owned()).collect()
    }

    /// The entries of `volumes` that are well formed.
    fn binds(&self) -> impl Iterator<Item = Bind<'_>> {
        self.volumes.iter().filter_map(|volume| Bind::read(volume))
    }
}

/// Whether a `*_mode` names the namespace of another container or, as Podman allows, one at a path.
fn joins_namespace(mode: &str) -> bool {
    mode.starts_with("container:") || mode.starts_with("ns:")
}

/// Whether a path, taken from a task's directory, is outside the allocation's directory above it.
fn leaves_allocation(source: &str) -> bool {
    let step = |depth: usize, part| match part {
        Component::Normal(_) => Some(depth + 1),
        Component::CurDir => Some(depth),
        Component::ParentDir => depth.checked_sub(1),
        Component::RootDir | Component::Prefix(_) => None,
    };
    Path::new(&*from_task_dir(source)).components().try_fold(1, step).is_none()
}
