//! What a node is told by its agent.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use drover_model::isolation::Isolation;
use drover_model::node::Reserved;
use drover_model::plugin::DockerPlugin;
use drover_model::{Mhz, Mib};
use drover_supervisor::Program;

#[derive(Debug, Clone)]
pub struct Config {
    /// For the node's own records. It is made private to the agent's user.
    pub state_dir: PathBuf,
    /// Holds a folder for each allocation.
    pub alloc_dir: PathBuf,
    /// Holds a folder for each dynamic host volume.
    pub volumes_dir: PathBuf,
    /// More of the agent's own that no isolated task may see.
    pub private: Vec<PathBuf>,
    pub isolation: Isolation,
    pub supervisor: Program,
    pub name: String,
    pub region: String,
    pub datacenter: String,
    pub class: String,
    pub pool: String,
    /// `host:port` of the agent's HTTP API.
    pub http_address: String,
    pub http_tls: bool,
    pub meta: BTreeMap<String, String>,
    pub machine: Machine,
    pub tasks: TaskRules,
    pub gc: Gc,
    /// Without it, `consul` services go to drover's own catalog.
    pub consul: Option<crate::ConsulConfig>,
    pub vault: Option<crate::VaultConfig>,
    pub artifacts: drover_model::job::source::Limits,
    /// The origins, besides Amazon's, to which the agent's AWS keys may be sent.
    pub s3_endpoints: Vec<String>,
    /// Globs for the namespaces whose jobs may use the node's own credentials and network.
    pub trusted_namespaces: Vec<String>,
    pub task_api: crate::TaskApi,
}

impl Config {
    pub(crate) fn trusts(&self, namespace: &str) -> bool {
        self.trusted_namespaces.iter().any(|glob| drover_model::job::Glob::new(glob).matches(namespace))
    }
}

/// What the settings say about the machine, in place of what would be measured.
#[derive(Debug, Clone)]
pub struct Machine {
    pub cpu: Option<Mhz>,
    pub memory: Option<Mib>,
    pub disk: Option<Mib>,
    /// The cores that tasks may be given for themselves; without it, all that the agent may run on.
    pub reservable_cores: Option<Vec<u16>>,
    pub reserved: Reserved,
    /// Where ports are given by default; without it, the interface of the default route.
    pub network_interface: Option<String>,
    pub prefer_ipv6: bool,
    pub host_networks: Vec<HostNetwork>,
    pub dynamic_ports: RangeInclusive<u16>,
}

impl Default for Machine {
    fn default() -> Self {
        Self {
            cpu: None,
            memory: None,
            disk: None,
            reservable_cores: None,
            reserved: Reserved::default(),
            network_interface: None,
            prefer_ipv6: false,
            host_networks: Vec::new(),
            dynamic_ports: drover_model::node::Capacity::default().dynamic_ports,
        }
    }
}

/// The addresses that are on `interface` and within `cidr`, as far as either is given.
#[derive(Debug, Clone, Default)]
pub struct HostNetwork {
    pub name: String,
    pub interface: Option<String>,
    pub cidr: Option<String>,
    pub reserved_ports: Vec<RangeInclusive<u16>>,
}

/// What tasks may do on this node.
#[derive(Debug, Clone)]
pub struct TaskRules {
    /// Without it the driver is off.
    pub raw_exec: Option<RawExec>,
    /// Without it the driver is off.
    pub docker: Option<DockerPlugin>,
    /// Whether units may be given to systemd, where there is one.
    pub systemd: bool,
    /// Variables of the agent that tasks do not inherit, besides the credentials that they never do.
    pub env_denylist: Vec<String>,
    /// Globs for the functions that no template may call.
    pub function_denylist: Vec<String>,
    /// Caps a task's `kill_timeout`.
    pub kill_timeout_max: Duration,
    /// Refuses `alloc exec`.
    pub exec_disabled: bool,
}

impl Default for TaskRules {
    fn default() -> Self {
        let kill_timeout_max = Duration::from_secs(30);
        Self {
            raw_exec: None,
            systemd: false,
            docker: None,
            env_denylist: Vec::new(),
            function_denylist: Vec::new(),
            kill_timeout_max,
            exec_disabled: false,
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct RawExec {
    pub denied_uids: Vec<RangeInclusive<u32>>,
    pub denied_gids: Vec<RangeInclusive<u32>>,
    /// Taken out of every task's environment. A name may start or end with `*`.
    pub denied_envvars: Vec<String>,
}

/// When the folders of finished allocations are removed.
#[derive(Debug, Clone)]
pub struct Gc {
    /// When the node has more finished allocations than this, not counting those that keep a sticky disk.
    pub allocs_max: usize,
    /// When more than this percentage of the disk is in use.
    pub disk_percent_max: f64,
    pub inode_percent_max: f64,
    /// How long a finished allocation is kept unless the disk is nearly full, and how often the disk is looked at after that.
    pub interval: Duration,
}

impl Default for Gc {
    fn default() -> Self {
        let interval = Duration::from_secs(60);
        Self { allocs_max: 50, disk_percent_max: 80.0, inode_percent_max: 70.0, interval }
    }
}
