//! Simulated nodes: they join and take allocations over the real protocol, and start no process.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::SystemTime;

use drover_model::alloc::progress::{AllocReport, AllocStatus, Progress, TaskPhase, TaskState};
use drover_model::alloc::service::{CONSUL_SERVICES_ATTRIBUTE, Endpoint, Registration};
use drover_model::job::{BRIDGE_MODE, NONE_MODE, Service, Task, driver_names, registration_id};
use drover_model::node::{Capacity, DEFAULT_HOST_NETWORK, DriverHealth, HostAddress, NodeInfo};
use drover_model::privilege::{Capability, Privilege};
use drover_model::{AllocId, DEFAULT_POOL, Mhz, Mib, NodeId, Timestamp};
use drover_protocol::call::{Call, CallError, Reply};
use drover_protocol::session::Assignment;
use drover_protocol::uplink::{Assigned, Event, Uplink};
use tokio::sync::mpsc;

const DISK: Mib = Mib(1 << 20);
const CORE_SPEED: Mhz = Mhz(2000);
const CORES_MAX: u64 = 256;

/// What the nodes of one uplink are like.
#[derive(Debug, Clone)]
pub struct SimulatedNode {
    pub region: String,
    pub cpu: Mhz,
    pub memory: Mib,
    pub racks: u32,
    /// The number in the name of the uplink's first node.
    pub first: u32,
}

impl SimulatedNode {
    fn node(&self, id: NodeId, index: u32) -> NodeInfo {
        // Every simulated node has a loopback address of its own, so that nothing sent to one leaves the machine.
        let ip = Ipv4Addr::from_bits(Ipv4Addr::new(127, 128, 0, 0).to_bits() | (index & 0x7f_ffff)).into();
        let address =
            HostAddress { network: DEFAULT_HOST_NETWORK.into(), device: "lo".into(), ip, reserved_ports: Vec::new() };
        let cores = (0..(self.cpu.0 / CORE_SPEED.0).clamp(1, CORES_MAX) as u16).collect();
        let drivers = driver_names().map(|name| (format!("driver.{name}"), "1".to_owned()));
        NodeInfo {
            id,
            name: format!("sim-{index}"),
            region: self.region.clone(),
            datacenter: "dc1".into(),
            pool: DEFAULT_POOL.into(),
            attributes: crate::fingerprint::release_attributes()
                .into_iter()
                .chain([(CONSUL_SERVICES_ATTRIBUTE.into(), "drover".into())])
                .chain(drivers)
                .collect(),
            meta: [("rack".into(), format!("r{}", index % self.racks.max(1)))].into(),
            drivers: driver_names().map(|name| (name.into(), DriverHealth::Healthy)).collect(),
            privileges: driver_names()
                .map(|name| (name.into(), Capability::usual().into_iter().map(Privilege::Capability).collect()))
                .collect(),
            networks: [BRIDGE_MODE, NONE_MODE].map(|mode| (mode.into(), DriverHealth::Healthy)).into(),
            capacity: Capacity {
                cpu: self.cpu,
                cores,
                memory: self.memory,
                disk: DISK,
                addresses: vec![address],
                ..Capacity::default()
            },
            ..NodeInfo::default()
        }
    }
}

/// Speaks for every node of the uplink, until its events end. An allocation is running at once, and stops when told.
pub async fn simulate(nodes: SimulatedNode, uplink: Uplink, mut events: mpsc::Receiver<Event>) {
    for (id, index) in uplink.node_ids().zip(nodes.first..) {
        uplink.describe(Arc::new(nodes.node(id, index)));
    }
    let mut started: HashMap<AllocId, Timestamp> = HashMap::new();
    while let Some(event) = events.recv().await {
        match event {
            Event::Assigned(Assigned { is_complete: whole, allocs, forgotten, .. }) => {
                let now = SystemTime::now().into();
                let mut earlier = if whole { std::mem::take(&mut started) } else { HashMap::new() };
                for id in forgotten {
                    started.remove(&id);
                }
                for alloc in allocs {
                    let since = started.remove(&alloc.id);
                    let runs = alloc.stop.is_none() && !alloc.ended;
                    let began = since.or_else(|| earlier.remove(&alloc.id)).unwrap_or(now);
                    if runs {
                        started.insert(alloc.id, began);
                    }
                    let is_reported = runs && since.is_some();
                    if !alloc.ended && !is_reported {
                        uplink.report(report(&alloc, began, now));
                    }
                }
            }
            Event::Call { call: Call::Prefetch(_), mut link, .. } => drop(link.send(&Reply::Done).await),
            Event::Call { mut link, .. } => {
                let refusal = CallError::Invalid("this is a simulated node, which has no processes or files".into());
                link.send(&Reply::Failed(refusal)).await.ok();
            }
        }
    }
}

fn report(alloc: &Assignment, started: Timestamp, now: Timestamp) -> AllocReport {
    let job = &alloc.version.job;
    let (status, phase, finished) = match alloc.stop {
        None => (AllocStatus::Running, TaskPhase::Running, None),
        Some(cause) if job.kind.is_batch() && !cause.is_deliberate() => {
            (AllocStatus::Failed, TaskPhase::Dead, Some(now))
        }
        Some(_) => (AllocStatus::Complete, TaskPhase::Dead, Some(now)),
    };
    let tasks = job.group(&alloc.group).into_iter().flat_map(|group| &group.tasks);
    let tasks = tasks.map(|task| TaskState {
        name: task.name.as_str().into(),
        phase,
        started: Some(started),
        finished,
        ..TaskState::default()
    });
    let services = if alloc.stop.is_none() { registrations(alloc) } else { Vec::new() };
    AllocReport {
        alloc: alloc.id,
        progress: Progress { status, tasks: tasks.collect(), services, ..Progress::default() },
    }
}

/// The services as the job writes them, with no checks to fail.
fn registrations(alloc: &Assignment) -> Vec<Registration> {
    let job = &alloc.version.job;
    let Some(group) = job.group(&alloc.group) else { return Vec::new() };
    let registration = |((task, service), serial): ((Option<&Task>, &Service), u32)| {
        let task = task.map(|task| &*task.name);
        let port = alloc.resources.ports.iter().find(|port| Some(&*port.label) == service.port.as_deref());
        let (ip, port) = port.map_or((Ipv4Addr::LOCALHOST.into(), 0), |port| (port.ip, port.number));
        Registration {
            id: registration_id(alloc.node, alloc.id, serial),
            name: service.name_in(job, group, task),
            task: task.map(Into::into),
            endpoint: Endpoint { address: ip.to_string(), port, tags: service.tags.clone() },
            ..Registration::default()
        }
    };
    group.all_services().zip(1..).map(registration).collect()
}
