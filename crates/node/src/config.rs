//! What a node is told by its agent, and what it is built from.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use drover_driver::Driver;
use drover_hooks::{ConsulAgent, EnvConfig, Hooks, Random};
use drover_model::node::NodeInfo;
use drover_protocol::Clock;
use drover_protocol::uplink::{Event, Uplink};
use drover_storage::{Space, VolumeStore};
use tokio::sync::mpsc;

use crate::heartbeat_stop::BootClock;
use crate::store::Journal;

/// A node's settings.
#[derive(Debug, Clone)]
pub struct Config {
    /// The node's description, without its meta and its drivers. See [`crate::fingerprint`].
    pub info: NodeInfo,
    pub meta: BTreeMap<String, String>,
    pub env: EnvConfig,
    /// Caps a task's `kill_timeout`.
    pub kill_timeout_max: Duration,
    /// Whether a port of a group's own network is mapped on all the node's addresses, and not only on the allocated one.
    pub maps_ports_everywhere: bool,
    /// Whether `alloc exec` is refused.
    pub is_exec_disabled: bool,
    pub gc: GcConfig,
}

/// All that a node has of the outside, so that a test can replace any of it.
pub struct Dependencies {
    pub uplink: Uplink,
    /// The uplink's events.
    pub events: mpsc::Receiver<Event>,
    pub drivers: Vec<Arc<dyn Driver>>,
    pub hooks: Hooks,
    /// Where `consul` services are registered.
    pub consul: Arc<ConsulAgent>,
    pub volumes: VolumeStore,
    /// How full the file system of a directory is.
    pub disk_space: fn(&Path) -> Space,
    pub journal: Box<dyn Journal>,
    pub clock: Clock,
    pub boot_clock: Box<dyn BootClock>,
    pub random: Random,
}

/// When the directories of finished allocations are removed.
#[derive(Debug, Clone)]
pub struct GcConfig {
    /// When the node has more finished allocations than this, not counting those that keep a sticky disk.
    pub allocs_max: usize,
    /// When more than this percentage of the disk is in use.
    pub disk_percent_max: f64,
    pub inode_percent_max: f64,
    /// How long a finished allocation is kept unless the disk is nearly full, and how often the disk is looked at after that.
    pub interval: Duration,
}

impl Default for GcConfig {
    fn default() -> Self {
        Self { allocs_max: 50, disk_percent_max: 80.0, inode_percent_max: 70.0, interval: Duration::from_secs(60) }
    }
}
