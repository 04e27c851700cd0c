//! What one copy of a group needs of a node.

use std::ops::{Add, Sub};
use std::sync::Arc;

use drover_model::alloc::AllocatedResources;
use drover_model::job::{Group, Network, NodeFacts, Port, Target};
use drover_model::node::DEFAULT_HOST_NETWORK;
use drover_model::{Mhz, Mib};

use crate::profile::Profile;

/// The amounts of a node that are shared out by number alone. Differences saturate.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Room {
    pub(crate) cpu: Mhz,
    pub(crate) memory: Mib,
    pub(crate) disk: Mib,
}

impl Room {
    pub(crate) fn of(grant: &AllocatedResources) -> Self {
        Self { cpu: grant.cpu, memory: grant.memory, disk: grant.disk }
    }

    pub(crate) fn holds(self, other: Room) -> bool {
        self.cpu >= other.cpu && self.memory >= other.memory && self.disk >= other.disk
    }

    pub(crate) fn is_empty(self) -> bool {
        self == Self::default()
    }

    pub(crate) fn amounts(self) -> [u64; 3] {
        [self.cpu.0, self.memory.0, self.disk.0]
    }

    /// One figure by which to compare rooms: the sum of its shares of `whole`, in thousandths.
    pub(crate) fn size_beside(self, whole: Room) -> u64 {
        let share = |(part, whole): (u64, u64)| part.saturating_mul(1000).div_ceil(whole.max(1));
        self.amounts()
            .into_iter()
            .zip(whole.amounts())
            .filter(|&(part, _)| part > 0)
            .map(share)
            .fold(0, u64::saturating_add)
    }
}

impl Add for Room {
    type Output = Room;

    fn add(self, other: Room) -> Room {
        Room { cpu: self.cpu + other.cpu, memory: self.memory + other.memory, disk: self.disk + other.disk }
    }
}

impl Sub for Room {
    type Output = Room;

    fn sub(self, other: Room) -> Room {
        Room { cpu: self.cpu - other.cpu, memory: self.memory - other.memory, disk: self.disk - other.disk }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Demand {
    /// Without the processor time that `cores` stand for, which differs from node to node.
    pub(crate) room: Room,
    pub(crate) cores: u32,
    /// Static ports come first, so that no dynamic one is drawn on top of them.
    pub(crate) ports: Vec<PortDemand>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct PortDemand {
    pub(crate) label: Arc<str>,
    pub(crate) task: Option<Arc<str>>,
    pub(crate) fixed: Option<u16>,
    /// Whether it may be given although other work has it.
    pub(crate) shared: bool,
    network: HostNetwork,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum HostNetwork {
    Named(String),
    NamedBy(Target),
}

impl Demand {
    pub(crate) fn of(group: &Group) -> Self {
        let resources = || group.tasks.iter().map(|task| &task.resources);
        let of_group = group.networks.iter().flat_map(Network::ports).map(|port| PortDemand::new(port, None));
        let of_tasks = group.tasks.iter().flat_map(|task| {
            task.resources.networks.iter().flat_map(Network::ports).map(|port| PortDemand::new(port, Some(&task.name)))
        });
        let mut ports: Vec<_> = of_group.chain(of_tasks).collect();
        ports.sort_by_key(|port| port.fixed.is_none());
        Self {
            room: Room {
                cpu: resources().map(|resources| resources.cpu).sum(),
                memory: resources().map(|resources| resources.memory).sum(),
                disk: group.ephemeral_disk.size,
            },
            cores: resources().map(|resources| resources.cores).fold(0, u32::saturating_add),
            ports,
        }
    }

    /// What the two need on one node.
    pub(crate) fn with(&self, other: &Demand) -> Self {
        let mut ports = [&self.ports[..], &other.ports].concat();
        ports.sort_by_key(|port| port.fixed.is_none());
        Self { room: self.room + other.room, cores: self.cores.saturating_add(other.cores), ports }
    }
}

impl PortDemand {
    fn new(port: &Port, task: Option<&str>) -> Self {
        let name = &port.host_network;
        let reference = name.strip_prefix("${").and_then(|rest| Target::named(rest.strip_suffix('}')?)?.ok());
        Self {
            label: port.label.as_str().into(),
            task: task.map(Arc::from),
            fixed: port.fixed(),
            shared: port.ignore_collision,
            network: reference.map_or_else(|| HostNetwork::Named(name.clone()), HostNetwork::NamedBy),
        }
    }

    /// Whether it is dynamic, and on the default network.
    pub(crate) fn is_plain(&self) -> bool {
        self.fixed.is_none() && matches!(&self.network, HostNetwork::Named(name) if name == DEFAULT_HOST_NETWORK)
    }

    /// The name of its host network on `node`.
    pub(crate) fn network<'a>(&'a self, node: &'a Profile) -> Option<&'a str> {
        match &self.network {
            HostNetwork::Named(name) => Some(name),
            HostNetwork::NamedBy(target) => node.facts.fact(target),
        }
    }
}
