//! Nodes and their pools.

use std::ops::RangeInclusive;

use drover_model::Viewer;
use drover_model::node::{Capacity, DriverHealth, Node, NodePool, NodeStatus, Reserved};
use drover_model::volume::HostVolume;
use drover_wire as wire;
use drover_wire::Time;
use drover_wire::node::{DriverInfo, Eligibility, NodeListQuery, NodeStub, NodeVolume};
use drover_wire::resources::{
    DiskResources, MemoryResources, NodeCpu, NodeNetwork, NodeResources, ReservedCpu, ReservedNetworks,
    ReservedResources,
};

use crate::drain;

pub fn stub(node: &Node, query: &NodeListQuery) -> NodeStub {
    let info = &*node.info;
    let host = info.http_address.rsplit_once(':').map_or("", |(host, _)| host);
    let status_description = if node.status == NodeStatus::Down { "It missed its heartbeats" } else { "" };
    let os_name = || info.attributes.get_key_value("os.name").map(|(key, value)| (key.clone(), value.clone()));
    NodeStub {
        id: info.id,
        name: info.name.clone(),
        address: host.trim_matches(['[', ']']).to_owned(),
        datacenter: info.datacenter.clone(),
        node_class: info.class.clone(),
        node_pool: info.pool.clone(),
        version: info.attributes.get("drover.version").cloned().unwrap_or_default(),
        status: node.status,
        status_description: status_description.into(),
        scheduling_eligibility: if node.eligible { Eligibility::Eligible } else { Eligibility::Ineligible },
        drain: node.draining().is_some(),
        last_drain: drain::last(node),
        drivers: info.drivers.iter().map(|(name, health)| (name.clone(), driver(node, health))).collect(),
        attributes: query.os.then(|| os_name().into_iter().collect()),
        node_resources: query.resources.then(|| node_resources(&info.capacity)),
        reserved_resources: query.resources.then(|| reserved_resources(&info.reserved)),
        create_index: node.created.index,
        modify_index: node.modified.index,
    }
}

pub fn full(node: &Node, viewer: &dyn Viewer) -> wire::node::Node {
    let info = &*node.info;
    let stub = stub(node, &NodeListQuery { resources: true, os: false });
    let visible_volumes = info.volumes.iter().filter(|(_, volume)| viewer.sees_volume(volume));
    wire::node::Node {
        stub: NodeStub { attributes: Some(info.attributes.clone()), ..stub },
        http_addr: info.http_address.clone(),
        tls_enabled: info.http_tls,
        meta: info.meta.clone(),
        host_volumes: visible_volumes.map(|(name, volume)| (name.clone(), host_volume(name, volume))).collect(),
        drain_strategy: drain::strategy(node),
        status_updated_at: node.status_since.seconds(),
    }
}

fn host_volume(name: &str, volume: &HostVolume) -> NodeVolume {
    let id = volume.dynamic.as_ref().map(|dynamic| dynamic.id);
    NodeVolume { name: name.to_owned(), path: volume.path.clone(), read_only: volume.read_only, id }
}

fn driver(node: &Node, health: &DriverHealth) -> DriverInfo {
    let (healthy, description) = match health {
        DriverHealth::Healthy => (true, "Healthy"),
        DriverHealth::Unusable(reason) => (false, reason.as_str()),
    };
    DriverInfo {
        detected: true,
        healthy,
        health_description: description.to_owned(),
        update_time: Time(node.modified.at),
    }
}

fn node_resources(capacity: &Capacity) -> NodeResources {
    let Capacity { cpu, cores, memory, disk, addresses, dynamic_ports } = capacity;
    let networks = addresses.iter().map(|address| NodeNetwork {
        mode: "host".into(),
        device: address.device.clone(),
        ip: address.ip,
    });
    NodeResources {
        cpu: NodeCpu { cpu_shares: *cpu, total_cpu_cores: cores.len(), reservable_cpu_cores: cores.clone() },
        memory: MemoryResources { memory_mb: *memory, memory_max_mb: None },
        disk: DiskResources { disk_mb: *disk },
        networks: networks.collect(),
        min_dynamic_port: *dynamic_ports.start(),
        max_dynamic_port: *dynamic_ports.end(),
    }
}

fn reserved_resources(reserved: &Reserved) -> ReservedResources {
    let format_range = |ports: &RangeInclusive<u16>| match (ports.start(), ports.end()) {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    };
    ReservedResources {
        cpu: ReservedCpu { cpu_shares: reserved.cpu, reserved_cpu_cores: reserved.cores.clone() },
        memory: MemoryResources { memory_mb: reserved.memory, memory_max_mb: None },
        disk: DiskResources { disk_mb: reserved.disk },
        networks: ReservedNetworks {
            reserved_host_ports: Vec::from_iter(reserved.ports.iter().map(format_range)).join(","),
        },
    }
}

pub fn pool(pool: &NodePool) -> wire::node::NodePool {
    let NodePool { name, description, meta } = pool.clone();
    wire::node::NodePool { name, description, meta }
}
