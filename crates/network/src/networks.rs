//! All the networks of one node.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use drover_model::AllocId;
use drover_model::isolation::Isolation;
use drover_model::job::{BRIDGE_MODE, CNI_PREFIX, NONE_MODE};
use drover_model::node::DriverHealth;
use parking_lot::Mutex;

use crate::cni::NetworkConfig;
use crate::host::check_privileged;
use crate::host_network::HostFirewall;
use crate::{NetworkError, NetworkNamespace, NetworkSpec, firewall};

/// An empty file in an allocation's directory, which tells the next agent that it needs the [`HostFirewall`].
const HOST_FIREWALL_MARKER: &str = "host-firewall";

/// Each network mode of this node, and whether it can be used. It reads files.
pub fn modes(config: &Isolation) -> BTreeMap<String, DriverHealth> {
    let health = |installed: Result<(), NetworkError>| {
        let usable = check_privileged().and(installed);
        usable.map_or_else(|error| DriverHealth::Unusable(error.to_string()), |()| DriverHealth::Healthy)
    };
    let mut modes = BTreeMap::new();
    modes.insert(NONE_MODE.to_owned(), health(Ok(())));
    modes.insert(BRIDGE_MODE.to_owned(), health(firewall::check_installed()));
    for network in NetworkConfig::load_all(config) {
        modes.insert(format!("{CNI_PREFIX}{}", network.name), health(network.check_installed()));
    }
    modes
}

struct AddressOwner {
    alloc: AllocId,
    job_namespace: String,
}

/// Creates and removes allocations' networks, and knows who has each address.
pub struct Networks {
    /// Holds one directory for each [`NetworkNamespace`].
    dir: PathBuf,
    /// The tasks of one allocation start side by side, and each asks for the network.
    locks: Mutex<HashMap<AllocId, Arc<tokio::sync::Mutex<()>>>>,
    owners: Mutex<HashMap<IpAddr, AddressOwner>>,
    host_firewall: HostFirewall,
}

impl Networks {
    /// Adopts the networks that an earlier agent left in its state directory.
    pub fn new(state_dir: &Path) -> Self {
        let dir = state_dir.join("networks");
        let has_marker = |alloc: &AllocId| dir.join(alloc.to_string()).join(HOST_FIREWALL_MARKER).exists();
        let host_firewall = HostFirewall::new(state_dir, allocs_in(&dir).filter(has_marker).collect());
        let networks = Self { dir, locks: Mutex::default(), owners: Mutex::default(), host_firewall };
        for alloc in networks.allocs() {
            networks.index_address(alloc);
        }
        networks
    }

    /// Where an allocation's network is or would be.
    pub fn get(&self, alloc: AllocId) -> NetworkNamespace {
        NetworkNamespace::new(alloc, self.dir.join(alloc.to_string()))
    }

    /// The allocations that have a network, part of one, or only files in its [`NetworkNamespace::dir`].
    pub fn allocs(&self) -> impl Iterator<Item = AllocId> + use<> {
        allocs_in(&self.dir)
    }

    /// The namespace of the job whose group has this address.
    pub fn job_namespace_at(&self, address: IpAddr) -> Option<String> {
        self.owners.lock().get(&address).map(|owner| owner.job_namespace.clone())
    }

    /// Creates an allocation's network, unless it is there and complete.
    pub async fn create(&self, alloc: AllocId, spec: &NetworkSpec, config: &Isolation) -> Result<(), NetworkError> {
        let lock = self.locks.lock().entry(alloc).or_default().clone();
        let _guard = lock.lock().await;
        self.get(alloc).create(spec, config).await?;
        self.index_address(alloc);
        Ok(())
    }

    /// Limits what tasks with the group [`crate::UNTRUSTED_GID`] reach from the host network, until this allocation is
    /// removed.
    pub async fn restrict_host_network(&self, alloc: AllocId, config: &Isolation) -> Result<(), NetworkError> {
        let namespace = self.get(alloc);
        let marker = namespace.dir().join(HOST_FIREWALL_MARKER);
        let created = std::fs::create_dir_all(namespace.dir()).and_then(|()| std::fs::write(&marker, ""));
        created.map_err(NetworkError::file("create", &marker))?;
        self.host_firewall.add(alloc, &config.bridge_name).await
    }

    /// Removes an allocation's network, if it has one. After a failure it can be tried again.
    pub async fn remove(&self, alloc: AllocId) -> Result<(), NetworkError> {
        let lock = self.locks.lock().remove(&alloc).unwrap_or_default();
        let _guard = lock.lock().await;
        self.owners.lock().retain(|_, owner| owner.alloc != alloc);
        self.host_firewall.remove(alloc).await?;
        self.get(alloc).remove().await
    }

    fn index_address(&self, alloc: AllocId) {
        if let Some((address, job_namespace)) = self.get(alloc).address_and_job_namespace() {
            self.owners.lock().insert(address, AddressOwner { alloc, job_namespace });
        }
    }
}

fn allocs_in(dir: &Path) -> impl Iterator<Item = AllocId> + use<> {
    let entries = std::fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}
