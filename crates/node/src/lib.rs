//! Runs drover's allocations on one machine.
//!
//! The node knows nothing of Raft, the scheduler or HTTP: assignments and calls come from an [`Uplink`], and its
//! description and reports go back there. One loop (`manager`) admits allocations and gives each a `runner`, which
//! carries out what the pure state machine in `life` decides, through a `driver`.

mod account;
mod admission;
mod allocation;
mod blocking;
mod calls;
mod config;
mod consul;
mod disk;
mod driver;
mod environment;
mod fingerprint;
mod folders;
mod gc;
mod ground;
mod heartbeat_stop;
mod held;
mod inputs;
mod lifecycle;
mod manager;
mod meta;
mod network_access;
mod redact;
mod room;
mod runner;
mod services;
mod simulate;
mod site;
mod stage;
mod store;
mod vault;
mod web;

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use drover_protocol::uplink::{Event, Uplink};
use drover_supervisor::{JournalError, Supervisor};
use tokio::sync::{mpsc, watch};

pub use calls::Node;
pub use config::{Config, Gc, HostNetwork, Machine, RawExec, TaskRules};
pub use consul::{BadConsul, ConsulConfig};
pub use driver::docker_helper;
pub use simulate::{SimulatedNode, simulate};
pub use stage::TaskApi;
pub use vault::{BadVault, VaultConfig};

const COMMANDS_QUEUED_MAX: usize = 16;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot use the folder {path}: {cause}")]
    Folder { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Store(#[from] JournalError),
    #[error(transparent)]
    Consul(#[from] BadConsul),
    #[error(transparent)]
    Vault(#[from] BadVault),
    #[error("cannot use the host volume {name:?}: {cause}")]
    Volume { name: String, cause: String },
    #[error("cannot list the network interfaces: {0}")]
    Interfaces(io::Error),
    #[error("network_interface {0:?} does not exist, is down, or has no address")]
    NoAddress(String),
    #[error("host_network {network:?} has the cidr {cidr:?}: expected one such as 10.0.0.0/8")]
    BadCidr { network: String, cidr: String },
}

impl StartError {
    fn folder(path: &Path, cause: io::Error) -> Self {
        Self::Folder { path: path.into(), cause }
    }
}

/// Adopts what an earlier agent left running, and returns the node with the future that runs it. Dropping the future
/// leaves the tasks running.
pub fn start(
    mut config: Config,
    uplink: Uplink,
    events: mpsc::Receiver<Event>,
) -> Result<(Node, impl Future<Output = ()> + Send), StartError> {
    config.alloc_dir = folder(&config.alloc_dir, 0o711)?;
    config.state_dir = folder(&config.state_dir, 0o700)?;
    let info = fingerprint::describe(&config, uplink.node_id())?;
    let services = services::Registry::new(config.consul.as_ref())?;
    let supervisor_dir = config.state_dir.join("keeper");
    let supervisor = Supervisor::attach(&supervisor_dir, config.supervisor.clone())
        .map_err(|cause| StartError::folder(&supervisor_dir, cause))?;
    let (store, mut remembered) = store::Store::open(&config.state_dir.join("allocs.journal"))?;
    let variables =
        std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    let units_dir = config.state_dir.join("units");
    let units = driver::Units::open(&units_dir, supervisor.clone(), &config.tasks);
    let units = units.map_err(|cause| StartError::folder(&units_dir, cause))?;
    let heartbeat_stop =
        heartbeat_stop::HeartbeatStop::new(supervisor.clone(), uplink.clone(), remembered.heartbeat_stop.take());
    let mut drivers = driver::all(supervisor, &config, &info)?;
    drivers.extend(units.drivers());
    let site = Arc::new(site::Site {
        info: watch::Sender::new(Arc::new(info)),
        inherited: environment::inherited(variables, &config.tasks.env_denylist),
        drivers,
        units,
        ground: ground::Ground::new(&config.state_dir),
        services,
        heartbeat_stop,
        held: held::SecretStore::default(),
        vault: config.vault.clone().map(vault::Vault::new).transpose()?.map(Arc::new),
        inputs: inputs::Inputs::default(),
        rendered: stage::Rendered::default(),
        config,
        store,
        uplink,
    });
    let (commands, commanded) = mpsc::channel(COMMANDS_QUEUED_MAX);
    let node = Node::new(site.clone(), commands);
    let managing = manager::Manager::new(site.clone(), node.clone(), remembered).run(events, commanded);
    Ok((node.clone(), async move {
        let collector = gc::Collector::new(site.clone(), node.clone());
        tokio::select! {
            () = managing => {}
            never = site.heartbeat_stop.run(&site.store) => match never {},
            never = vault::describe(&site) => match never {},
            never = collector.run() => match never {},
            never = disk::monitor(site.clone(), node, &collector) => match never {},
        }
    }))
}

/// Makes a folder if it is missing. The path that is returned passes through no link.
fn folder(path: &Path, mode: u32) -> Result<PathBuf, StartError> {
    let made = DirBuilder::new().recursive(true).mode(mode).create(path);
    made.and_then(|()| path.canonicalize()).map_err(|cause| StartError::folder(path, cause))
}
