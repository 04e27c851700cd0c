//! What has been given out on one node, and what more can be.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use drover_model::Mhz;
use drover_model::alloc::{AllocatedPort, AllocatedResources};
use drover_model::node::{DEFAULT_HOST_NETWORK, HostAddress, NodeInfo};

use crate::demand::{Demand, PortDemand, Room};
use crate::profile::Profile;

/// A node's whole offer to tasks.
pub(crate) struct Supply {
    pub(crate) profile: Profile,
    pub(crate) room: Room,
    /// The processor time that one core stands for.
    core: Mhz,
    /// The first address of the default network and its dynamic ports, if none of those is reserved. Reading them
    /// from the node's description would cost more cache misses than all the rest of a placement.
    plain_ports: Option<(IpAddr, RangeInclusive<u16>)>,
}

impl Supply {
    pub(super) fn new(profile: Profile) -> Self {
        let NodeInfo { capacity, reserved, .. } = &*profile.info;
        let core = Mhz(capacity.cpu.0 / capacity.cores.len().max(1) as u64);
        let kept_cores = Mhz(core.0 * capacity.cores.intersection(&reserved.cores).count() as u64);
        let room = Room {
            cpu: capacity.cpu - reserved.cpu - kept_cores,
            memory: capacity.memory - reserved.memory,
            disk: capacity.disk - reserved.disk,
        };
        let (dynamic, default) =
            (&capacity.dynamic_ports, capacity.addresses.iter().find(|it| it.network == DEFAULT_HOST_NETWORK));
        let is_apart = |kept: &RangeInclusive<u16>| kept.end() < dynamic.start() || kept.start() > dynamic.end();
        let unreserved = default.filter(|address| reserved.ports.iter().chain(&address.reserved_ports).all(is_apart));
        let plain_ports = unreserved.map(|address| (address.ip, dynamic.clone()));
        Self { profile, room, core, plain_ports }
    }

    /// The room that `demand` takes here.
    pub(crate) fn cost(&self, demand: &Demand) -> Room {
        Room { cpu: demand.room.cpu + Mhz(self.core.0.saturating_mul(demand.cores.into())), ..demand.room }
    }

    /// The addresses at which `port` may be given.
    pub(crate) fn addresses<'a>(&'a self, port: &'a PortDemand) -> impl Iterator<Item = &'a HostAddress> {
        let network = port.network(&self.profile);
        self.profile.info.capacity.addresses.iter().filter(move |address| Some(address.network.as_str()) == network)
    }

    fn keeps(&self, address: &HostAddress, number: u16) -> bool {
        self.profile.info.reserved.ports.iter().chain(&address.reserved_ports).any(|range| range.contains(&number))
    }
}

#[derive(Clone, Default)]
pub(crate) struct Ledger {
    pub(super) grants: u32,
    pub(super) used: Room,
    /// Both are sorted, and hold one entry for each grant.
    cores: Vec<u16>,
    ports: Vec<(u16, IpAddr)>,
}

impl Ledger {
    pub(crate) fn add(&mut self, grant: &AllocatedResources) {
        self.grants += 1;
        self.used = self.used + Room::of(grant);
        grant.cores.iter().for_each(|&core| insert(&mut self.cores, core));
        grant.ports.iter().for_each(|port| insert(&mut self.ports, (port.number, port.ip)));
    }

    pub(crate) fn remove(&mut self, grant: &AllocatedResources) {
        self.grants -= 1;
        self.used = self.used - Room::of(grant);
        grant.cores.iter().for_each(|&core| remove(&mut self.cores, core));
        grant.ports.iter().for_each(|port| remove(&mut self.ports, (port.number, port.ip)));
    }

    pub(crate) fn free(&self, supply: &Supply) -> Room {
        supply.room - self.used
    }

    pub(crate) fn free_cores<'a>(&'a self, supply: &'a Supply) -> impl Iterator<Item = u16> + 'a {
        let NodeInfo { capacity, reserved, .. } = &*supply.profile.info;
        capacity.cores.difference(&reserved.cores).copied().filter(|core| self.cores.binary_search(core).is_err())
    }

    pub(crate) fn fits(&self, supply: &Supply, demand: &Demand) -> bool {
        self.free(supply).holds(supply.cost(demand))
            && (demand.cores == 0 || self.free_cores(supply).count() >= demand.cores as usize)
            && self.port_lacking(supply, demand).is_none()
    }

    /// The position of the first port of `demand` that cannot be given.
    pub(crate) fn port_lacking(&self, supply: &Supply, demand: &Demand) -> Option<usize> {
        // This is asked of many nodes at a time, and counting nearly always settles it.
        let plenty =
            self.ports.len() + demand.ports.len() <= supply.plain_ports.as_ref().map_or(0, |(_, range)| range.len());
        if plenty && demand.ports.iter().all(PortDemand::is_plain) {
            return None;
        }
        self.find_ports(supply, demand, &[], || 0).err()
    }

    /// What `demand` would be given. Dynamic ports are found from `draw` on, and are none of `shunned`.
    pub(crate) fn grant(
        &self,
        supply: &Supply,
        demand: &Demand,
        shunned: &[u16],
        draw: impl FnMut() -> u64,
    ) -> Option<AllocatedResources> {
        let cost = supply.cost(demand);
        let cores = match demand.cores {
            0 => Vec::new(),
            cores => self.free_cores(supply).take(cores as usize).collect(),
        };
        if !self.free(supply).holds(cost) || cores.len() < demand.cores as usize {
            return None;
        }
        // Where ports are scarce, a draw may leave none for a later port that the lowest numbers would have left.
        let found =
            self.find_ports(supply, demand, shunned, draw).or_else(|_| self.find_ports(supply, demand, &[], || 0));
        let ports = demand.ports.iter().zip(found.ok()?).map(|(port, (number, ip))| AllocatedPort {
            label: port.label.clone(),
            task: port.task.clone(),
            ip,
            number,
        });
        Some(AllocatedResources { cpu: cost.cpu, memory: cost.memory, disk: cost.disk, cores, ports: ports.collect() })
    }

    fn find_ports(
        &self,
        supply: &Supply,
        demand: &Demand,
        shunned: &[u16],
        mut draw: impl FnMut() -> u64,
    ) -> Result<Vec<(u16, IpAddr)>, usize> {
        let mut found = Vec::new();
        for (position, port) in demand.ports.iter().enumerate() {
            let is_free = |place| self.ports.binary_search(&place).is_err() && !found.contains(&place);
            let mut drawn = |ip, range, is_kept: &dyn Fn(u16) -> bool| {
                let number =
                    round(range, draw()).find(|&it| is_free((it, ip)) && !is_kept(it) && !shunned.contains(&it));
                Some((number?, ip))
            };
            let plain = supply.plain_ports.as_ref().filter(|_| port.is_plain());
            let place = plain.and_then(|(ip, range)| drawn(*ip, range, &|_| false)).or_else(|| {
                supply.addresses(port).find_map(|address| match port.fixed {
                    Some(number) => Some((number, address.ip))
                        .filter(|&place| !supply.keeps(address, number) && (port.shared || is_free(place))),
                    None => {
                        drawn(address.ip, &supply.profile.info.capacity.dynamic_ports, &|it| supply.keeps(address, it))
                    }
                })
            });
            found.push(place.ok_or(position)?);
        }
        Ok(found)
    }
}

/// Every number of `range`, starting `offset` in and wrapping round.
fn round(range: &RangeInclusive<u16>, offset: u64) -> impl Iterator<Item = u16> + use<> {
    let (low, high) = (*range.start(), *range.end());
    let first = low + (offset % range.len().max(1) as u64) as u16;
    (first..=high).chain(low..first)
}

fn insert<T: Ord>(sorted: &mut Vec<T>, item: T) {
    sorted.insert(sorted.partition_point(|other| *other < item), item);
}

fn remove<T: Ord>(sorted: &mut Vec<T>, item: T) {
    if let Ok(position) = sorted.binary_search(&item) {
        sorted.remove(position);
    }
}
