//! The `network` block: gives a group its own network, and decides from where the node connects on the job's behalf.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Once};

use drover_driver::GroupNetwork;
use drover_fs::blocking;
use drover_http::{InternalSubnets, NetworkAccess};
use drover_model::AllocId;
use drover_model::alloc::AllocatedPort;
use drover_model::alloc::event::TaskEventKind;
use drover_model::alloc::port::PortProbe;
use drover_model::isolation::Isolation;
use drover_model::job::interpolate::Filled;
use drover_model::job::{NONE_MODE, Network, Port, Task, Texts};
use drover_network::{
    NetworkError, NetworkNamespace, NetworkSpec, Networks, PortMapping, UNTRUSTED_GID, internal_subnets,
    plugin_versions,
};
use futures_util::future::BoxFuture;
use ipnet::Ipv4Net;

use crate::allocation::Allocation;
use crate::description::NodeDescription;
use crate::env::{AllocRef, EnvError};
use crate::hook::{AllocHook, HookError};

pub(crate) struct NetworkHook {
    pub networks: Arc<Networks>,
    pub isolation: Isolation,
}

#[derive(Debug, thiserror::Error)]
enum SetupError {
    #[error("cannot set up its network: {0}")]
    Network(#[from] NetworkError),
    #[error("cannot set up its network: {0}")]
    Env(#[from] EnvError),
    #[error("cannot set up the firewall that a job outside the node's `trusted_namespaces` needs: {0}")]
    Firewall(NetworkError),
}

impl AllocHook for NetworkHook {
    fn applies(&self, alloc: &Allocation) -> bool {
        let group = alloc.group();
        group.own_network().is_some() || group.has_sandbox_in_host_network() || has_container_network(alloc)
    }

    fn restore(&self, alloc: &AllocRef) {
        let namespace = self.networks.get(alloc.id());
        let network = alloc.group().own_network().map(|_| GroupNetwork {
            namespace: namespace.path(),
            address: namespace.address(),
            hostname: None,
        });
        if network.is_some() {
            self.networks.adopt_ports(alloc.id(), &port_mappings(alloc), alloc.is_trusted(), &self.isolation);
        }
        let network_namespace = network.is_some().then(|| namespace.clone());
        let network_dns = network_namespace.as_ref().and_then(NetworkNamespace::dns);
        let needs_group = !alloc.is_trusted() && alloc.group().has_sandbox_in_host_network();
        alloc.add(|additions| {
            additions.network_access = self.access(alloc, network.as_ref());
            additions.network_files = namespace.dir().to_owned();
            additions.network = network;
            additions.network_namespace = network_namespace;
            additions.network_dns = network_dns;
            additions.supplementary_groups = Vec::from_iter(needs_group.then_some(UNTRUSTED_GID));
        });
    }

    fn start<'a>(&'a self, alloc: &'a AllocRef) -> BoxFuture<'a, Result<Option<TaskEventKind>, HookError>> {
        Box::pin(async move {
            if let Some(network) = alloc.group().own_network() {
                self.create(alloc, network).await?;
                self.restore(alloc);
            }
            if !alloc.is_trusted() {
                self.restrict(alloc).await?;
            }
            Ok(None)
        })
    }

    fn reconcile(&self, known: &BTreeSet<AllocId>) -> Vec<AllocId> {
        self.networks.allocs().filter(|id| !known.contains(id)).collect()
    }

    fn stop(&self, alloc: AllocId) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            if let Err(why) = self.networks.remove(alloc).await {
                tracing::warn!("cannot remove the network of allocation {}: {why}", alloc.short());
            }
        })
    }

    fn fingerprint<'a>(&'a self, node: &'a NodeDescription) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            let versions = plugin_versions(&self.isolation).await.into_iter();
            let attributes = versions.map(|(plugin, version)| (format!("plugins.cni.version.{plugin}"), version));
            node.update(|info| info.attributes.extend(attributes));
        })
    }
}

impl NetworkHook {
    /// A job outside `trusted_namespaces` gets no further through the agent than its own tasks would.
    fn access(&self, alloc: &AllocRef, own_network: Option<&GroupNetwork>) -> NetworkAccess {
        if alloc.is_trusted() {
            NetworkAccess::Node
        } else if let Some(network) = own_network {
            NetworkAccess::Group(network.namespace.clone())
        } else if alloc.group().tasks.iter().any(Task::shares_host_network) {
            NetworkAccess::Host(self.internal_subnets())
        } else {
            NetworkAccess::Container(self.internal_subnets())
        }
    }

    /// Docker can be used without root or `iptables`, so a node that lacks them warns and runs containers anyway.
    async fn restrict(&self, alloc: &AllocRef) -> Result<(), SetupError> {
        static WARNING: Once = Once::new();
        let group = alloc.group();
        if group.own_network().is_some_and(|network| network.mode == NONE_MODE) && !has_container_network(alloc) {
            return Ok(());
        }
        let can_do_without = !group.has_sandbox_in_host_network();
        match self.networks.restrict(alloc.id()).await {
            Err(why @ (NetworkError::NotRoot | NetworkError::NotInstalled(_))) if can_do_without => {
                WARNING
                    .call_once(|| tracing::warn!("untrusted containers can reach the cloud's metadata service: {why}"));
                Ok(())
            }
            outcome => outcome.map_err(SetupError::Firewall),
        }
    }

    fn internal_subnets(&self) -> InternalSubnets {
        let (base, prefix) = self.isolation.bridge_subnet;
        let bridge = Ipv4Net::new(base, prefix).unwrap_or_default();
        InternalSubnets::new(move || async move {
            let mut subnets = internal_subnets().await.map_err(io::Error::other)?;
            subnets.push(bridge.into());
            Ok(subnets)
        })
    }

    async fn create(&self, alloc: &AllocRef, network: &Network) -> Result<(), SetupError> {
        let group = alloc.group();
        // The arguments of a network that exists are not used, and may refer to node meta that has gone since.
        let cni = network.cni.as_ref().filter(|_| !self.networks.get(alloc.id()).is_complete());
        let cni_args = cni.map(|cni| cni.args.clone()).unwrap_or_default();
        let spec = NetworkSpec {
            mode: network.mode.clone(),
            ports: port_mappings(alloc),
            is_trusted: alloc.is_trusted(),
            job_namespace: alloc.job.namespace.clone(),
            region: alloc.node().region.clone(),
            job_id: alloc.job.id.clone(),
            group: group.name.clone(),
            cni_args: fill_cni_args(alloc, cni_args).await?,
        };
        Ok(self.networks.create(alloc.id(), &spec, &self.isolation).await?)
    }
}

fn port_mappings(alloc: &Allocation) -> Vec<PortMapping> {
    let mapping = |port: &AllocatedPort| {
        let to = alloc.group().port(port.task.as_deref(), &port.label).and_then(Port::mapped_to);
        PortMapping { host_ip: port.ip, host_port: port.number, container_port: to.unwrap_or(port.number) }
    };
    alloc.placement.resources.ports.iter().map(mapping).collect()
}

/// Tries each port that the allocation's own network publishes.
pub async fn probe_ports(alloc: &AllocRef) -> Result<Vec<PortProbe>, NetworkError> {
    let Some(namespace) = alloc.additions().network_namespace else { return Ok(Vec::new()) };
    let labelled = |(PortMapping { host_ip, host_port, container_port }, fault)| {
        let port =
            alloc.placement.resources.ports.iter().find(|port| (port.ip, port.number) == (host_ip, host_port))?;
        Some(PortProbe {
            label: port.label.to_string(),
            address: (host_ip, host_port).into(),
            to: container_port,
            fault,
        })
    };
    Ok(namespace.probe_ports().await?.into_iter().filter_map(labelled).collect())
}

/// Whether a task's driver may put it on a network of the driver's own.
fn has_container_network(alloc: &Allocation) -> bool {
    !alloc.group().tasks.iter().all(Task::shares_host_network)
}

async fn fill_cni_args(alloc: &AllocRef, args: Texts) -> Result<Vec<(String, Filled)>, EnvError> {
    let Some(task) = alloc.tasks().next().filter(|_| !args.is_empty()) else { return Ok(Vec::new()) };
    blocking(move || {
        let env = task.env()?;
        let mut scope = env.scope()?;
        let fill = |(name, value): (String, String)| Ok((name, scope.fill_strict(&value)?));
        args.into_iter().map(fill).collect::<Result<_, _>>().map_err(|cause| EnvError::Field { field: "cni", cause })
    })
    .await
}
