//! Nodes and their pools.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::RangeInclusive;

use drover_model::node::{Capacity, DriverHealth, Node, NodePool, NodeStatus, Reserved};
use drover_model::volume::HostVolume;
use drover_model::{Mhz, NodeId, Viewer};
use serde::Serialize;

use super::drain::{DrainStrategyView, LastDrainView};
use super::resources::{Disk, Memory};
use super::{Indexes, Time};
use crate::form::Described;

/// What a list shows only when asked to.
#[derive(Clone, Copy)]
pub(crate) struct Extras {
    pub resources: bool,
    pub os: bool,
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct NodeStub<'a> {
    #[serde(rename = "ID")]
    id: NodeId,
    name: &'a str,
    address: &'a str,
    datacenter: &'a str,
    node_class: &'a str,
    node_pool: &'a str,
    version: &'a str,
    status: NodeStatus,
    status_description: &'static str,
    scheduling_eligibility: &'static str,
    drain: bool,
    last_drain: Option<LastDrainView<'a>>,
    drivers: BTreeMap<&'a str, Driver<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    attributes: Option<BTreeMap<&'a String, &'a String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    node_resources: Option<NodeResources<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reserved_resources: Option<ReservedResources<'a>>,
    #[serde(flatten)]
    indexes: Indexes,
}

impl<'a> NodeStub<'a> {
    pub(crate) fn new(node: &'a Node, extras: Extras) -> Self {
        let info = &*node.info;
        let host = info.http_address.rsplit_once(':').map_or("", |(host, _)| host);
        Self {
            id: info.id,
            name: &info.name,
            address: host.trim_matches(['[', ']']),
            datacenter: &info.datacenter,
            node_class: &info.class,
            node_pool: &info.pool,
            version: info.attributes.get("drover.version").map_or("", String::as_str),
            status: node.status,
            status_description: if node.status == NodeStatus::Down { "It missed its heartbeats" } else { "" },
            scheduling_eligibility: if node.eligible { "eligible" } else { "ineligible" },
            drain: node.draining().is_some(),
            last_drain: LastDrainView::of(node),
            drivers: info.drivers.iter().map(|(name, health)| (name.as_str(), Driver::new(node, health))).collect(),
            attributes: extras.os.then(|| info.attributes.get_key_value("os.name").into_iter().collect()),
            node_resources: extras.resources.then(|| NodeResources::new(&info.capacity)),
            reserved_resources: extras.resources.then(|| ReservedResources::new(&info.reserved)),
            indexes: Indexes::new(node.created, node.modified),
        }
    }
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct NodeView<'a> {
    #[serde(flatten)]
    stub: NodeStub<'a>,
    #[serde(rename = "HTTPAddr")]
    http_address: &'a str,
    #[serde(rename = "TLSEnabled")]
    tls: bool,
    meta: &'a BTreeMap<String, String>,
    host_volumes: BTreeMap<&'a str, serde_json::Value>,
    drain_strategy: Option<DrainStrategyView>,
    /// In seconds.
    status_updated_at: i64,
}

impl<'a> NodeView<'a> {
    pub(crate) fn new(node: &'a Node, viewer: &dyn Viewer) -> Self {
        let stub = NodeStub::new(node, Extras { resources: true, os: false });
        Self {
            stub: NodeStub { attributes: Some(node.info.attributes.iter().collect()), ..stub },
            http_address: &node.info.http_address,
            tls: node.info.http_tls,
            meta: &node.info.meta,
            host_volumes: node
                .info
                .volumes
                .iter()
                .filter(|(_, volume)| viewer.sees_volume(volume))
                .map(|(name, volume)| (name.as_str(), host_volume(name, volume)))
                .collect(),
            drain_strategy: DrainStrategyView::of(node),
            status_updated_at: node.status_since.0 / 1_000_000_000,
        }
    }
}

fn host_volume(name: &str, volume: &HostVolume) -> serde_json::Value {
    let id = volume.dynamic.as_ref().map(|dynamic| dynamic.id.to_string()).unwrap_or_default();
    serde_json::json!({"Name": name, "Path": volume.path, "ReadOnly": volume.read_only, "ID": id})
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
struct Driver<'a> {
    detected: bool,
    healthy: bool,
    health_description: &'a str,
    update_time: Time,
}

impl<'a> Driver<'a> {
    fn new(node: &Node, health: &'a DriverHealth) -> Self {
        let (healthy, health_description) = match health {
            DriverHealth::Healthy => (true, "Healthy"),
            DriverHealth::Unusable(reason) => (false, reason.as_str()),
        };
        Self { detected: true, healthy, health_description, update_time: Time(node.modified.at) }
    }
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
struct NodeResources<'a> {
    cpu: NodeCpu<'a>,
    memory: Memory,
    disk: Disk,
    networks: Vec<Network<'a>>,
    min_dynamic_port: u16,
    max_dynamic_port: u16,
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
struct NodeCpu<'a> {
    cpu_shares: Mhz,
    total_cpu_cores: usize,
    reservable_cpu_cores: &'a BTreeSet<u16>,
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
struct Network<'a> {
    mode: &'static str,
    device: &'a str,
    #[serde(rename = "IP")]
    ip: IpAddr,
}

impl<'a> NodeResources<'a> {
    fn new(capacity: &'a Capacity) -> Self {
        let Capacity { cpu, cores, memory, disk, addresses, dynamic_ports } = capacity;
        Self {
            cpu: NodeCpu { cpu_shares: *cpu, total_cpu_cores: cores.len(), reservable_cpu_cores: cores },
            memory: Memory { memory: *memory, max: None },
            disk: Disk { disk: *disk },
            networks: addresses.iter().map(|at| Network { mode: "host", device: &at.device, ip: at.ip }).collect(),
            min_dynamic_port: *dynamic_ports.start(),
            max_dynamic_port: *dynamic_ports.end(),
        }
    }
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
struct ReservedResources<'a> {
    cpu: ReservedCpu<'a>,
    memory: Memory,
    disk: Disk,
    networks: ReservedPorts,
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
struct ReservedCpu<'a> {
    cpu_shares: Mhz,
    reserved_cpu_cores: &'a BTreeSet<u16>,
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
struct ReservedPorts {
    reserved_host_ports: String,
}

impl<'a> ReservedResources<'a> {
    fn new(reserved: &'a Reserved) -> Self {
        let spell = |ports: &RangeInclusive<u16>| match (ports.start(), ports.end()) {
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("{first}-{last}"),
        };
        Self {
            cpu: ReservedCpu { cpu_shares: reserved.cpu, reserved_cpu_cores: &reserved.cores },
            memory: Memory { memory: reserved.memory, max: None },
            disk: Disk { disk: reserved.disk },
            networks: ReservedPorts {
                reserved_host_ports: reserved.ports.iter().map(spell).collect::<Vec<_>>().join(","),
            },
        }
    }
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct PoolView<'a> {
    name: &'a str,
    description: &'a str,
    meta: &'a BTreeMap<String, String>,
}

impl<'a> PoolView<'a> {
    pub(crate) fn new(NodePool { name, description, meta }: &'a NodePool) -> Self {
        Self { name, description, meta }
    }
}
