//! The resources that one allocation of a group needs.

use std::ops::Add;
use std::sync::Arc;

use drover_model::alloc::AllocatedResources;
use drover_model::job::{Group, Network, NodeFacts, Port, Target};
use drover_model::node::DEFAULT_HOST_NETWORK;
use drover_model::{Mhz, Mib};

use crate::profile::NodeProfile;

/// Amounts of CPU, memory and disk.
///
/// There is no `-` operator: a caller says whether a difference may be negative ([`Self::saturating_sub`]), or whether
/// that would be an accounting error ([`Self::release`]).

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Resources {
    pub(crate) cpu: Mhz,
    pub(crate) memory: Mib,
    pub(crate) disk: Mib,
}

impl Resources {
    pub(crate) fn of(allocated: &AllocatedResources) -> Self {
        Self { cpu: allocated.cpu, memory: allocated.memory, disk: allocated.disk }
    }

    pub(crate) fn covers(self, other: Resources) -> bool {
        self.cpu >= other.cpu && self.memory >= other.memory && self.disk >= other.disk
    }

    /// The difference, with zero for each amount of which `other` has more.
    pub(crate) fn saturating_sub(self, other: Resources) -> Resources {
        Resources { cpu: self.cpu - other.cpu, memory: self.memory - other.memory, disk: self.disk - other.disk }
    }

    /// Takes `held`, which must have been added before, out of a total.
    pub(crate) fn release(&mut self, held: Resources) {
        assert!(self.covers(held), "releasing {held:?} of only {self:?}");
        *self = self.saturating_sub(held);
    }

    pub(crate) fn is_empty(self) -> bool {
        self == Self::default()
    }

    pub(crate) fn amounts(self) -> [u64; 3] {
        [self.cpu.0, self.memory.0, self.disk.0]
    }

    /// A single number by which to compare sizes: the sum of this one's shares of `whole`, in thousandths.
    pub(crate) fn size_relative_to(self, whole: Resources) -> u64 {
        let share = |(part, whole): (u64, u64)| part.saturating_mul(1000).div_ceil(whole.max(1));
        self.amounts()
            .into_iter()
            .zip(whole.amounts())
            .filter(|&(part, _)| part > 0)
            .map(share)
            .fold(0, u64::saturating_add)
    }
}

impl Add for Resources {
    type Output = Resources;

    fn add(self, other: Resources) -> Resources {
        Resources { cpu: self.cpu + other.cpu, memory: self.memory + other.memory, disk: self.disk + other.disk }
    }
}

/// What the `resources` and `network` blocks of a group and its tasks come to.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct ResourceRequest {
    /// Excludes the CPU that `cores` count for, which differs from node to node.
    pub(crate) resources: Resources,
    pub(crate) cores: u32,
    /// Static ports come first, so that no dynamic port takes one of their numbers.
    pub(crate) ports: Vec<PortRequest>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct PortRequest {
    pub(crate) label: Arc<str>,
    pub(crate) task: Option<Arc<str>>,
    pub(crate) fixed: Option<u16>,
    /// Whether the port may be allocated although another allocation has it (`ignore_collision`).
    pub(crate) shared: bool,
    network: HostNetwork,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum HostNetwork {
    Named(String),
    NamedBy(Target),
}

impl ResourceRequest {
    pub(crate) fn of(group: &Group) -> Self {
        let task_resources = || group.tasks.iter().map(|task| &task.resources);
        let of_group = group.networks.iter().flat_map(Network::ports).map(|port| PortRequest::new(port, None));
        let of_tasks = group.tasks.iter().flat_map(|task| {
            task.resources.networks.iter().flat_map(Network::ports).map(|port| PortRequest::new(port, Some(&task.name)))
        });
        let mut ports: Vec<_> = of_group.chain(of_tasks).collect();
        ports.sort_by_key(|port| port.fixed.is_none());
        Self {
            resources: Resources { cpu: group.cpu(), memory: group.memory(), disk: group.ephemeral_disk.size },
            cores: task_resources().map(|task_resources| task_resources.cores).fold(0, u32::saturating_add),
            ports,
        }
    }

    /// The sum of two requests on one node.
    pub(crate) fn with(&self, other: &ResourceRequest) -> Self {
        let mut ports = [&self.ports[..], &other.ports].concat();
        ports.sort_by_key(|port| port.fixed.is_none());
        Self { resources: self.resources + other.resources, cores: self.cores.saturating_add(other.cores), ports }
    }
}

impl PortRequest {
    fn new(port: &Port, task: Option<&str>) -> Self {
        let name = &port.host_network;
        let reference = name.strip_prefix("${").and_then(|backlog| Target::named(backlog.strip_suffix('}')?)?.ok());
        Self {
            label: port.label.as_str().into(),
            task: task.map(Arc::from),
            fixed: port.static_port(),
            shared: port.ignore_collision,
            network: reference.map_or_else(|| HostNetwork::Named(name.clone()), HostNetwork::NamedBy),
        }
    }

    /// Whether the port is dynamic, and on the default host network.
    pub(crate) fn is_plain(&self) -> bool {
        self.fixed.is_none() && matches!(&self.network, HostNetwork::Named(name) if name == DEFAULT_HOST_NETWORK)
    }

    /// The name of the port's host network on `node`.
    pub(crate) fn network<'a>(&'a self, node: &'a NodeProfile) -> Option<&'a str> {
        match &self.network {
            HostNetwork::Named(name) => Some(name),
            HostNetwork::NamedBy(target) => node.facts.fact(target),
        }
    }
}
