//! What an allocation was given, in the several shapes that Nomad's clients read.

use std::collections::BTreeMap;
use std::net::IpAddr;

use drover_model::alloc::{Alloc, AllocatedPort, AllocatedResources};
use drover_model::job::{Group, Task};
use drover_model::progress::TaskPhase;
use drover_model::{Mhz, Mib};
use serde::Serialize;

use crate::form::Described;

#[derive(Serialize, Described)]
pub(super) struct Memory {
    #[serde(rename = "MemoryMB")]
    pub memory: Mib,
    #[serde(rename = "MemoryMaxMB", skip_serializing_if = "Option::is_none")]
    pub max: Option<Mib>,
}

#[derive(Serialize, Described)]
pub(super) struct Disk {
    #[serde(rename = "DiskMB")]
    pub disk: Mib,
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Allocated<'a> {
    tasks: BTreeMap<&'a str, TaskShare<'a>>,
    shared: Shared<'a>,
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
struct TaskShare<'a> {
    cpu: Cpu<'a>,
    memory: Memory,
    networks: Vec<Network<'a>>,
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
struct Cpu<'a> {
    cpu_shares: Mhz,
    reserved_cores: &'a [u16],
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
struct Shared<'a> {
    #[serde(flatten)]
    disk: Disk,
    networks: Vec<Network<'a>>,
    ports: Vec<Port<'a>>,
}

#[derive(Clone, Serialize, Described)]
#[serde(rename_all = "PascalCase")]
struct Network<'a> {
    #[serde(rename = "IP")]
    ip: IpAddr,
    reserved_ports: Vec<Port<'a>>,
    dynamic_ports: Vec<Port<'a>>,
}

#[derive(Clone, Serialize, Described)]
#[serde(rename_all = "PascalCase")]
struct Port<'a> {
    label: &'a str,
    value: u16,
    to: i32,
    #[serde(rename = "HostIP")]
    ip: IpAddr,
    #[serde(skip)]
    is_static: bool,
}

/// The older shape, for a whole allocation or for one task.
#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Flat<'a> {
    #[serde(rename = "CPU")]
    cpu: Mhz,
    cores: usize,
    #[serde(flatten)]
    memory: Memory,
    #[serde(flatten)]
    disk: Disk,
    networks: Vec<Network<'a>>,
}

impl<'a> Allocated<'a> {
    /// While it is parked, only its running tasks are shown with a share.
    pub(super) fn new(alloc: &'a Alloc, group: &'a Group) -> Self {
        let runs =
            |task: &Task| alloc.progress.tasks.iter().any(|it| *it.name == task.name && it.phase == TaskPhase::Running);
        let held = |task: &Task| match &task.resources {
            resources if !alloc.is_parked() || runs(task) => (resources.cpu, resources.memory),
            _ => Default::default(),
        };
        let grant = &alloc.resources;
        let unpinned: Mhz = group.tasks.iter().filter(|task| task.resources.cores == 0).map(|task| held(task).0).sum();
        let per_core = (grant.cpu - unpinned).0.checked_div(grant.cores.len() as u64).unwrap_or(0);
        let mut cores_left = &grant.cores[..];
        let share = |task: &'a Task| {
            let (resources, (cpu, memory)) = (&task.resources, held(task));
            let cores = cores_left.split_off(..resources.cores as usize).unwrap_or_default();
            let cpu_shares = if cores.is_empty() { cpu } else { Mhz(per_core * cores.len() as u64) };
            let share = TaskShare {
                cpu: Cpu { cpu_shares, reserved_cores: cores },
                memory: Memory { memory, max: resources.memory_ceiling() },
                networks: networks(&ports(grant, group, Some(&task.name))),
            };
            (task.name.as_str(), share)
        };
        let ports = ports(grant, group, None);
        let shared = Shared { disk: Disk { disk: grant.disk }, networks: networks(&ports), ports };
        Self { tasks: group.tasks.iter().map(share).collect(), shared }
    }

    pub(super) fn total(&self, grant: &AllocatedResources) -> Flat<'a> {
        let of_tasks = self.tasks.values().flat_map(|task| &task.networks);
        Flat {
            cpu: grant.cpu,
            cores: grant.cores.len(),
            memory: Memory { memory: grant.memory, max: None },
            disk: Disk { disk: grant.disk },
            networks: self.shared.networks.iter().chain(of_tasks).cloned().collect(),
        }
    }

    pub(super) fn by_task(&self) -> BTreeMap<&'a str, Flat<'a>> {
        let flat = |task: &TaskShare<'a>| Flat {
            cpu: task.cpu.cpu_shares,
            cores: task.cpu.reserved_cores.len(),
            memory: Memory { ..task.memory },
            disk: Disk { disk: Mib(0) },
            networks: task.networks.clone(),
        };
        self.tasks.iter().map(|(&name, task)| (name, flat(task))).collect()
    }
}

/// The ports of one task's own networks, or with no task the group's.
fn ports<'a>(grant: &'a AllocatedResources, group: &Group, task: Option<&str>) -> Vec<Port<'a>> {
    let view = |granted: &'a AllocatedPort| {
        let asked = group.port(task, &granted.label);
        let (to, is_static) = asked.map_or((0, false), |port| (port.to, port.fixed().is_some()));
        Port { label: &granted.label, value: granted.number, to, ip: granted.ip, is_static }
    };
    grant.ports.iter().filter(|port| port.task.as_deref() == task).map(view).collect()
}

/// One network for each address.
fn networks<'a>(ports: &[Port<'a>]) -> Vec<Network<'a>> {
    let mut networks = BTreeMap::new();
    for port in ports {
        let empty = Network { ip: port.ip, reserved_ports: Vec::new(), dynamic_ports: Vec::new() };
        let network = networks.entry(port.ip).or_insert(empty);
        if port.is_static { &mut network.reserved_ports } else { &mut network.dynamic_ports }.push(port.clone());
    }
    networks.into_values().collect()
}
