//! All the networks of one node.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use drover_model::AllocId;
use drover_model::isolation::Isolation;
use drover_model::job::{BRIDGE_MODE, CNI_PREFIX, NONE_MODE};
use drover_model::node::DriverHealth;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::bridge::{self, BridgeGroup};
use crate::cni::NetworkConfig;
use crate::firewall_changes::{FirewallChanges, POLL};
use crate::host::{check_privileged, lock_bridges};
use crate::spec::Published;
use crate::untrusted::{UntrustedFirewall, check_firewall};
use crate::{NetworkError, NetworkNamespace, NetworkSpec, PortMapping, firewall};

/// An empty file in an allocation's directory, which tells the next agent that it needs the [`UntrustedFirewall`].
const UNTRUSTED_MARKER: &str = "untrusted";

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
    untrusted: UntrustedFirewall,
    /// The groups whose firewall rules are kept in place.
    bridge_groups: Mutex<BTreeMap<AllocId, BridgeGroup>>,
    /// Wakes [`Self::watch_firewall`].
    has_new_rules: Notify,
}

impl Networks {
    /// Adopts the networks that an earlier agent left in its state directory.
    pub fn new(state_dir: &Path, config: &Isolation) -> Self {
        let untrusted = UntrustedFirewall::new(state_dir, config.bridge_name.clone());
        let dir = state_dir.join("networks");
        let networks = Self {
            dir,
            locks: Mutex::default(),
            owners: Mutex::default(),
            untrusted,
            bridge_groups: Mutex::default(),
            has_new_rules: Notify::new(),
        };
        for alloc in networks.allocs() {
            networks.index_address(alloc);
            let namespace = networks.get(alloc);
            networks.keep_rules(namespace.as_bridge_group());
            if namespace.dir().join(UNTRUSTED_MARKER).exists() {
                networks.untrusted.insert(alloc, namespace.address());
            }
        }
        networks
    }

    /// Where an allocation's network is or would be.
    pub fn get(&self, alloc: AllocId) -> NetworkNamespace {
        NetworkNamespace::new(alloc, self.dir.join(alloc.to_string()))
    }

    /// The allocations that have a network, part of one, or only files in its [`NetworkNamespace::dir`].
    pub fn allocs(&self) -> impl Iterator<Item = AllocId> + use<> {
        let entries = std::fs::read_dir(&self.dir).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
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
        self.keep_rules(self.get(alloc).as_bridge_group());
        // The rules for untrusted jobs name the subnets of CNI networks, and this one may be new.
        if spec.mode.starts_with(CNI_PREFIX) && self.untrusted.is_needed() {
            self.untrusted.reconcile().await?;
        }
        Ok(())
    }

    /// Supplies the ports of a network that release 0.2 created, whose record lacks them. It blocks.
    pub fn adopt_ports(&self, alloc: AllocId, ports: &[PortMapping], is_trusted: bool, config: &Isolation) {
        self.keep_rules(
            self.get(alloc).adopt_ports(Published { is_adopted: true, ..Published::new(ports, is_trusted, config) }),
        );
    }

    /// Holds an allocation to the firewall for untrusted jobs until it is removed, and returns once that is in force.
    /// Its own network must have been created. In the host network, its tasks must have [`crate::UNTRUSTED_GID`].
    pub async fn restrict(&self, alloc: AllocId) -> Result<(), NetworkError> {
        check_firewall()?;
        let namespace = self.get(alloc);
        let marker = namespace.dir().join(UNTRUSTED_MARKER);
        let created = std::fs::create_dir_all(namespace.dir()).and_then(|()| std::fs::write(&marker, ""));
        created.map_err(NetworkError::file("create", &marker))?;
        self.untrusted.insert(alloc, namespace.address());
        self.has_new_rules.notify_one();
        self.untrusted.reconcile().await
    }

    /// Repairs the node's rules after a flush or a reload of the firewall. It sleeps while the node has none.
    pub async fn watch_firewall(&self) -> Infallible {
        let needs_rules = || self.untrusted.is_needed() || !self.bridge_groups.lock().is_empty();
        loop {
            while !needs_rules() {
                self.has_new_rules.notified().await;
            }
            let changes = FirewallChanges::subscribe().await;
            let mut was_failing = false;
            while needs_rules() {
                let outcome = self.repair_firewall().await;
                if let Err(error) = &outcome
                    && !was_failing
                {
                    tracing::error!("cannot keep up the firewall's rules: {error}");
                }
                was_failing = outcome.is_err();
                // The rules for untrusted jobs also cover networks that others create, which no notice announces.
                tokio::select! {
                    () = changes.next() => {}
                    () = self.has_new_rules.notified() => sleep(POLL).await,
                    () = sleep(POLL), if was_failing || self.untrusted.is_needed() => {}
                }
            }
        }
    }

    async fn repair_firewall(&self) -> Result<(), NetworkError> {
        let of_untrusted = if self.untrusted.is_needed() { self.untrusted.reconcile().await } else { Ok(()) };
        if self.bridge_groups.lock().is_empty() {
            return of_untrusted;
        }
        // The groups are listed under the lock, so that one which is being removed does not get its rules back.
        let _lock = lock_bridges().await?;
        let groups = self.bridge_groups.lock().values().cloned().collect();
        bridge::repair(groups).await.and(of_untrusted)
    }

    fn keep_rules(&self, group: Option<BridgeGroup>) {
        if let Some(group) = group
            && self.bridge_groups.lock().insert(group.alloc, group).is_none()
        {
            self.has_new_rules.notify_one();
        }
    }

    /// Removes an allocation's network, if it has one. After a failure it can be tried again.
    pub async fn remove(&self, alloc: AllocId) -> Result<(), NetworkError> {
        let lock = self.locks.lock().remove(&alloc).unwrap_or_default();
        let _guard = lock.lock().await;
        self.owners.lock().retain(|_, owner| owner.alloc != alloc);
        self.bridge_groups.lock().remove(&alloc);
        self.untrusted.remove(alloc).await?;
        self.get(alloc).remove().await
    }

    fn index_address(&self, alloc: AllocId) {
        if let Some((address, job_namespace)) = self.get(alloc).address_and_job_namespace() {
            self.owners.lock().insert(address, AddressOwner { alloc, job_namespace });
        }
    }
}
