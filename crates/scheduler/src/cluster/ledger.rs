//! Capacity accounting for one node: what is allocated, and what else would fit.

use std::fmt::Debug;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use drover_model::Mhz;
use drover_model::alloc::{AllocatedPort, AllocatedResources};
use drover_model::node::{DEFAULT_HOST_NETWORK, HostAddress, NodeInfo};

use crate::profile::NodeProfile;
use crate::resources::{PortRequest, ResourceRequest, Resources};

/// What a node offers to tasks: its capacity less its reserved resources.
pub(crate) struct NodeCapacity {
    pub(crate) profile: NodeProfile,
    pub(crate) resources: Resources,
    /// The CPU that one dedicated core counts for.
    core_mhz: Mhz,
    /// The default network's first address and its dynamic port range, if no port in the range is reserved. They are
    /// cached because reading them from `NodeInfo` costs more cache misses than the rest of a placement.
    plain_ports: Option<(IpAddr, RangeInclusive<u16>)>,
}

impl NodeCapacity {
    pub(super) fn new(profile: NodeProfile) -> Self {
        let NodeInfo { capacity, reserved, .. } = &*profile.info;
        let core_mhz = Mhz(capacity.cpu.0 / capacity.cores.len().max(1) as u64);
        let reserved_cores = Mhz(core_mhz.0 * capacity.cores.intersection(&reserved.cores).count() as u64);
        let resources = Resources {
            cpu: capacity.cpu - reserved.cpu - reserved_cores,
            memory: capacity.memory - reserved.memory,
            disk: capacity.disk - reserved.disk,
        };
        let dynamic = &capacity.dynamic_ports;
        let default = capacity.addresses.iter().find(|address| address.network == DEFAULT_HOST_NETWORK);
        let is_apart =
            |reserved: &RangeInclusive<u16>| reserved.end() < dynamic.start() || reserved.start() > dynamic.end();
        let unreserved = default.filter(|address| reserved.ports.iter().chain(&address.reserved_ports).all(is_apart));
        let plain_ports = unreserved.map(|address| (address.ip, dynamic.clone()));
        Self { profile, resources, core_mhz, plain_ports }
    }

    /// The resources that `required` takes on this node, with its cores converted to CPU.
    pub(crate) fn cost(&self, required: &ResourceRequest) -> Resources {
        Resources {
            cpu: required.resources.cpu + Mhz(self.core_mhz.0.saturating_mul(required.cores.into())),
            ..required.resources
        }
    }

    /// The node's addresses on the host network of `port`.
    pub(crate) fn addresses<'a>(&'a self, port: &'a PortRequest) -> impl Iterator<Item = &'a HostAddress> {
        let network = port.network(&self.profile);
        self.profile.info.capacity.addresses.iter().filter(move |address| Some(address.network.as_str()) == network)
    }

    fn is_reserved(&self, address: &HostAddress, number: u16) -> bool {
        self.profile.info.reserved.ports.iter().chain(&address.reserved_ports).any(|range| range.contains(&number))
    }
}

/// The resources, cores and ports that are allocated on one node.
///
/// The total may exceed the node's capacity, since a node can shrink under its allocations.
#[derive(Clone, Default)]
pub(crate) struct Ledger {
    pub(super) alloc_count: u32,
    pub(super) used: Resources,
    /// `cores` and `ports` are sorted, and have one entry for each allocation that holds the core or port.
    cores: Vec<u16>,
    ports: Vec<(u16, IpAddr)>,
}

impl Ledger {
    pub(crate) fn add(&mut self, allocated: &AllocatedResources) {
        self.alloc_count += 1;
        self.used = self.used + Resources::of(allocated);
        for &core_mhz in &allocated.cores {
            insert(&mut self.cores, core_mhz);
        }
        for port in &allocated.ports {
            insert(&mut self.ports, (port.number, port.ip));
        }
    }

    /// Removes an allocation, which must have been added with exactly these resources.
    pub(crate) fn remove(&mut self, allocated: &AllocatedResources) {
        assert!(self.alloc_count > 0, "removing an allocation from an empty ledger");
        self.alloc_count -= 1;
        self.used.release(Resources::of(allocated));
        for &core_mhz in &allocated.cores {
            remove(&mut self.cores, core_mhz);
        }
        for port in &allocated.ports {
            remove(&mut self.ports, (port.number, port.ip));
        }
    }

    pub(crate) fn free(&self, offer: &NodeCapacity) -> Resources {
        offer.resources.saturating_sub(self.used)
    }

    pub(crate) fn free_cores<'a>(&'a self, offer: &'a NodeCapacity) -> impl Iterator<Item = u16> + 'a {
        let NodeInfo { capacity, reserved, .. } = &*offer.profile.info;
        capacity
            .cores
            .difference(&reserved.cores)
            .copied()
            .filter(|core_mhz| self.cores.binary_search(core_mhz).is_err())
    }

    pub(crate) fn fits(&self, offer: &NodeCapacity, required: &ResourceRequest) -> bool {
        self.free(offer).covers(offer.cost(required))
            && (required.cores == 0 || self.free_cores(offer).count() >= required.cores as usize)
            && self.first_unavailable_port(offer, required).is_none()
    }

    /// The position in `required.ports` of the first port that cannot be allocated.
    pub(crate) fn first_unavailable_port(&self, offer: &NodeCapacity, required: &ResourceRequest) -> Option<usize> {
        // Fast path: this runs for many nodes in a row, and counting ports nearly always gives the answer.
        let plenty =
            self.ports.len() + required.ports.len() <= offer.plain_ports.as_ref().map_or(0, |(_, range)| range.len());
        if plenty && required.ports.iter().all(PortRequest::is_plain) {
            return None;
        }
        self.find_ports(offer, required, &[], || 0).err()
    }

    /// Picks cores and ports for `required`, without recording them. The search for each dynamic port starts at an
    /// offset from `draw`, and skips `avoided`.
    pub(crate) fn allocate(
        &self,
        offer: &NodeCapacity,
        required: &ResourceRequest,
        avoided: &[u16],
        draw: impl FnMut() -> u64,
    ) -> Option<AllocatedResources> {
        let cost = offer.cost(required);
        let cores = match required.cores {
            0 => Vec::new(),
            cores => self.free_cores(offer).take(cores as usize).collect(),
        };
        if !self.free(offer).covers(cost) || cores.len() < required.cores as usize {
            return None;
        }
        // With few ports free, a random choice may take the one that a later port needs. Retry from the lowest numbers.
        let found =
            self.find_ports(offer, required, avoided, draw).or_else(|_| self.find_ports(offer, required, &[], || 0));
        let ports = required.ports.iter().zip(found.ok()?).map(|(port, (number, ip))| AllocatedPort {
            label: port.label.clone(),
            task: port.task.clone(),
            ip,
            number,
        });
        Some(AllocatedResources { cpu: cost.cpu, memory: cost.memory, disk: cost.disk, cores, ports: ports.collect() })
    }

    fn find_ports(
        &self,
        offer: &NodeCapacity,
        required: &ResourceRequest,
        avoided: &[u16],
        mut draw: impl FnMut() -> u64,
    ) -> Result<Vec<(u16, IpAddr)>, usize> {
        let mut found = Vec::new();
        for (position, port) in required.ports.iter().enumerate() {
            let is_free = |binding| self.ports.binary_search(&binding).is_err() && !found.contains(&binding);
            let mut drawn = |ip, range, is_reserved: &dyn Fn(u16) -> bool| {
                let number = wrapping_range(range, draw())
                    .find(|&number| is_free((number, ip)) && !is_reserved(number) && !avoided.contains(&number));
                Some((number?, ip))
            };
            let plain = offer.plain_ports.as_ref().filter(|_| port.is_plain());
            let binding = plain.and_then(|(ip, range)| drawn(*ip, range, &|_| false)).or_else(|| {
                offer.addresses(port).find_map(|address| match port.fixed {
                    Some(number) => Some((number, address.ip))
                        .filter(|&binding| !offer.is_reserved(address, number) && (port.shared || is_free(binding))),
                    None => drawn(address.ip, &offer.profile.info.capacity.dynamic_ports, &|number| {
                        offer.is_reserved(address, number)
                    }),
                })
            });
            found.push(binding.ok_or(position)?);
        }
        Ok(found)
    }
}

/// Every number of `range`, starting `offset` in and wrapping round.
fn wrapping_range(range: &RangeInclusive<u16>, offset: u64) -> impl Iterator<Item = u16> + use<> {
    let low = *range.start();
    let high = *range.end();
    let first = low + (offset % range.len().max(1) as u64) as u16;
    (first..=high).chain(low..first)
}

fn insert<T: Ord>(sorted: &mut Vec<T>, item: T) {
    sorted.insert(sorted.partition_point(|other| *other < item), item);
}

fn remove<T: Ord + Debug>(sorted: &mut Vec<T>, item: T) {
    let position = sorted.binary_search(&item).unwrap_or_else(|_| panic!("releasing {item:?}, which is not allocated"));
    sorted.remove(position);
}

#[cfg(test)]
mod tests {
    use drover_model::Mib;

    use super::*;

    fn allocated(memory: u64, core: u16) -> AllocatedResources {
        AllocatedResources { memory: Mib(memory), cores: vec![core], ..AllocatedResources::default() }
    }

    fn remove_from_ledger_of_one(removed: &AllocatedResources) {
        let mut ledger = Ledger::default();
        ledger.add(&allocated(100, 0));
        ledger.remove(removed);
    }

    #[test]
    #[should_panic = "of only"]
    fn releasing_more_than_was_allocated_is_a_bug() {
        remove_from_ledger_of_one(&allocated(101, 0));
    }

    #[test]
    #[should_panic = "is not allocated"]
    fn releasing_another_core_is_a_bug() {
        remove_from_ledger_of_one(&allocated(100, 1));
    }
}
