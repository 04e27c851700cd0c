//! A task as its driver sees it, with everything resolved by the node.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use drover_model::job::interpolate::Redactor;
use drover_model::job::{Dns, Propagation, Signal, Texts, Unit, UnitState};
use drover_model::{AllocId, JobKey, Mhz, Mib};
use drover_supervisor::{Limits, Logs, User};

use crate::DriverConfig;

/// Names a task across all its attempts, as `ALLOC_ID/TASK`. Drivers store this text.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskKey(Arc<str>);

impl TaskKey {
    pub fn new(alloc: AllocId, task: &str) -> Self {
        Self(format!("{alloc}/{task}").into())
    }

    /// A key that was read back from a driver's records.
    pub fn from_stored(text: &str) -> Self {
        Self(text.into())
    }

    /// The task's allocation. `None` for a key that a driver made up for its own use.
    pub fn alloc(&self) -> Option<AllocId> {
        self.0.split_once('/')?.0.parse().ok()
    }

    pub fn task_name(&self) -> &str {
        self.0.split_once('/').map_or(&self.0, |(_, task)| task)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for TaskKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// All that a driver needs to start a task. It has no `Debug`, because it holds secrets.
///
/// For a driver with [`crate::FsIsolation::None`] the node leaves `mounts`, `dns` and the hostname empty.
#[derive(Clone)]
pub struct TaskConfig {
    pub alloc: AllocId,
    pub job: JobKey,
    pub job_name: String,
    pub group_name: String,
    pub name: String,
    /// The names of all the group's tasks, this one included, in the job's order.
    pub group_tasks: Vec<String>,
    /// The task's `config` block.
    pub config: DriverConfig,
    /// The unit file that the job was made from, if it was.
    pub unit: Option<Unit>,

    /// The whole environment, as the task is to see it.
    pub env: Texts,
    /// The names in `env` whose values are, or hold, a token, a secret or a value from an `env` template.
    pub secret_env: BTreeSet<String>,
    /// Knows those secrets. What another program says about the task must pass through it.
    pub redactor: Redactor,
    /// Whether the job's namespace may use the node's own credentials.
    pub is_trusted: bool,

    /// The user of the node to switch to. `None` if the task runs as the agent does, or from an image.
    pub user: Option<User>,
    /// Groups that a driver with [`crate::FsIsolation::Chroot`] must add to the user's. The firewall matches on them.
    pub supplementary_groups: Vec<u32>,
    /// The task's `user`, filled in, for a driver with [`crate::FsIsolation::Image`].
    pub image_user: Option<String>,

    pub dirs: TaskDirs,
    /// The task's volumes. [`Self::mounts_with_network_files`] adds `/etc/hosts` and `/etc/resolv.conf`.
    pub mounts: Vec<Mount>,
    /// Whether another task could swap the source of a mount for a link: `Group::shares_mount_sources`.
    pub shares_mount_sources: bool,

    /// The group's own network, if it has one.
    pub network: Option<GroupNetwork>,
    /// The `dns` block of the group's network, filled in, with one word in each entry.
    pub dns: Option<Dns>,
    /// The group's ports, and those of the task's own `network` block.
    pub ports: Vec<PortMapping>,

    pub resources: TaskResources,
    pub logs: LogConfig,
    /// The task's `kill_signal`, if the job names one.
    pub kill_signal: Option<Signal>,
    /// How long the node waits between [`crate::Driver::stop`] and [`crate::Driver::kill`].
    pub kill_timeout: Duration,
}

impl TaskConfig {
    /// A task with an empty `config` and the job file's defaults, whose allocation's directory is `alloc_dir`.
    pub fn new(alloc: AllocId, job: JobKey, name: &str, alloc_dir: &Path) -> Self {
        Self {
            alloc,
            job_name: job.id.to_string(),
            job,
            group_name: name.to_owned(),
            name: name.to_owned(),
            group_tasks: vec![name.to_owned()],
            config: DriverConfig::default(),
            unit: None,
            env: Texts::new(),
            secret_env: BTreeSet::new(),
            redactor: Redactor::default(),
            is_trusted: false,
            user: None,
            supplementary_groups: Vec::new(),
            image_user: None,
            dirs: TaskDirs::new(alloc_dir, name),
            mounts: Vec::new(),
            shares_mount_sources: false,
            network: None,
            dns: None,
            ports: Vec::new(),
            resources: TaskResources {
                cpu: Mhz(100),
                cores: Vec::new(),
                cpu_per_core: Mhz(1000),
                memory: Mib(300),
                memory_max: None,
                is_memory_unlimited: false,
            },
            logs: LogConfig { is_enabled: true, max_files: 10, max_file_size: Mib(10) },
            kill_signal: None,
            kill_timeout: Duration::from_secs(5),
        }
    }

    pub fn key(&self) -> TaskKey {
        TaskKey::new(self.alloc, &self.name)
    }

    /// The path of the network namespace that the task is to join.
    pub fn network_namespace(&self) -> Option<PathBuf> {
        self.network.as_ref().map(|network| network.namespace.clone())
    }

    /// The task's hostname in its group's own network.
    pub fn hostname(&self) -> Option<&str> {
        self.network.as_ref()?.hostname.as_deref()
    }

    /// The files that take the task's output. `None` if its logs are disabled.
    pub fn log_files(&self) -> Option<Logs> {
        self.logs.is_enabled.then(|| Logs {
            dir: self.dirs.logs.clone(),
            name: self.name.clone(),
            max_files: self.logs.max_files,
            max_file_bytes: bytes(self.logs.max_file_size),
        })
    }
}

/// A task's directories on the node. The node makes them before it calls [`crate::Driver::prepare`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TaskDirs {
    /// The allocation's directory, which holds the next three. Its path passes through no link.
    pub alloc: PathBuf,
    /// The directory that the group's tasks share: `/alloc` to an isolated task.
    pub shared: PathBuf,
    pub logs: PathBuf,
    /// The task's own directory, which holds `local` and `secrets`.
    pub task: PathBuf,
    /// Where the task's `hosts` and `resolv.conf` are written. No task can write here, and it need not exist yet.
    pub network_files: PathBuf,
}

impl TaskDirs {
    /// The usual layout of a task's directories in `alloc_dir`, for a task that runs without a node.
    pub fn new(alloc_dir: &Path, task: &str) -> Self {
        Self {
            alloc: alloc_dir.to_owned(),
            shared: alloc_dir.join("alloc"),
            logs: alloc_dir.join("alloc/logs"),
            task: alloc_dir.join(task),
            network_files: alloc_dir.join(".network"),
        }
    }
}

/// A path of the node that appears inside a task.
#[derive(Debug, Clone, PartialEq)]
pub struct Mount {
    pub source: PathBuf,
    /// An absolute path without `..`.
    pub target: PathBuf,
    /// The target as the job writes it, for messages.
    pub written_target: Option<String>,
    pub read_only: bool,
    pub propagation: Propagation,
    pub selinux_label: Option<String>,
}

/// A network that the node has made for one allocation.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GroupNetwork {
    /// Where the network namespace is mounted.
    pub namespace: PathBuf,
    /// The group's address, unless the network has only a loopback.
    pub address: Option<IpAddr>,
    /// The network's `hostname`, filled in and checked, or else the allocation's short id.
    pub hostname: Option<String>,
}

/// A port that the scheduler gave the allocation.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PortMapping {
    pub label: String,
    pub host: SocketAddr,
    /// The port inside the task, if the job maps it with `to`.
    pub to: Option<u16>,
    /// Whether the task's own `network` block declares it, and not the group's.
    pub is_task_port: bool,
}

/// A task's share of its node.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TaskResources {
    /// The task's `cpu`, or what its `cores` are worth.
    pub cpu: Mhz,
    /// The cores that the task has to itself. With none, it may run on any.
    pub cores: Vec<u16>,
    /// The node's CPU divided by the number of its cores.
    pub cpu_per_core: Mhz,
    pub memory: Mib,
    /// The task's `memory_max`, if that is a size and the cluster allows oversubscription.
    pub memory_max: Option<Mib>,
    /// Whether its `memory_max` says that the task has no limit.
    pub is_memory_unlimited: bool,
}

impl TaskResources {
    /// The cgroup limits for a process of the supervisor.
    pub fn limits(&self) -> Limits {
        Limits {
            cpu_mhz: Some(self.cpu.0),
            is_cpu_optional: false,
            memory_bytes: bytes(self.memory_max.unwrap_or(self.memory)),
            reserved_bytes: bytes(self.memory),
        }
    }
}

/// A task's `logs` block.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LogConfig {
    pub is_enabled: bool,
    pub max_files: u64,
    pub max_file_size: Mib,
}

/// The parts of a job that reach a running task without a restart.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct TaskUpdate {
    /// The state that the job's unit is meant to be in, if the job is a unit.
    pub unit_state: Option<UnitState>,
}

/// A size in bytes.
pub fn bytes(size: Mib) -> u64 {
    size.0.saturating_mul(1 << 20)
}
