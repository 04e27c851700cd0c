//! What an allocation was given, in the several shapes that Nomad's clients read.

use std::collections::BTreeMap;

use drover_model::alloc::Alloc;
use drover_model::alloc::progress::TaskPhase;
use drover_model::job::{Group, Phase, Task};
use drover_model::{Mhz, Mib};
use drover_wire::resources::{
    AllocNetwork, AllocPort, AllocatedResources, FlatResources, MemoryResources, SharedResources, TaskCpu,
    TaskResources,
};

/// While an allocation is parked, only its running tasks are shown with CPU and memory.
pub(crate) fn allocated(alloc: &Alloc, group: &Group) -> AllocatedResources {
    let is_running = |task: &Task| {
        alloc.progress.tasks.iter().any(|state| *state.name == task.name && state.phase == TaskPhase::Running)
    };
    let held = |task: &Task| {
        if !alloc.is_parked() || is_running(task) {
            (task.resources.cpu, task.resources.memory)
        } else {
            Default::default()
        }
    };
    let total = &alloc.resources;
    let unpinned: Mhz = Phase::peak(group.tasks.iter().map(|task| (task.phases(), held(task).0)));
    let mhz_per_core = (total.cpu - unpinned).0.checked_div(total.cores.len() as u64).unwrap_or(0);
    let mut cores_left = &total.cores[..];
    let mut tasks = BTreeMap::new();
    for task in &group.tasks {
        let (cpu, memory_mb) = held(task);
        let cores = cores_left.split_off(..task.resources.cores as usize).unwrap_or_default();
        let cpu_shares = if cores.is_empty() { cpu } else { Mhz(mhz_per_core * cores.len() as u64) };
        let resources = TaskResources {
            cpu: TaskCpu { cpu_shares, reserved_cores: cores.to_vec() },
            memory: MemoryResources { memory_mb, memory_max_mb: task.resources.memory_ceiling() },
            networks: networks(ports(alloc, group, Some(&task.name))),
        };
        tasks.insert(task.name.clone(), resources);
    }
    let shared = SharedResources {
        disk_mb: total.disk,
        networks: networks(ports(alloc, group, None)),
        ports: ports(alloc, group, None).map(|(port, _)| port).collect(),
    };
    AllocatedResources { tasks, shared }
}

pub(crate) fn flat_total(alloc: &Alloc, allocated: &AllocatedResources) -> FlatResources {
    let task_networks = allocated.tasks.values().flat_map(|task| &task.networks);
    FlatResources {
        cpu: alloc.resources.cpu,
        cores: alloc.resources.cores.len(),
        memory: MemoryResources { memory_mb: alloc.resources.memory, memory_max_mb: None },
        disk_mb: alloc.resources.disk,
        networks: allocated.shared.networks.iter().chain(task_networks).cloned().collect(),
    }
}

pub(crate) fn flat_by_task(allocated: &AllocatedResources) -> BTreeMap<String, FlatResources> {
    let flat = |task: &TaskResources| FlatResources {
        cpu: task.cpu.cpu_shares,
        cores: task.cpu.reserved_cores.len(),
        memory: task.memory,
        disk_mb: Mib(0),
        networks: task.networks.clone(),
    };
    allocated.tasks.iter().map(|(name, task)| (name.clone(), flat(task))).collect()
}

/// The ports of one task's own networks, or with no task those of the group, and whether each is static.
fn ports(alloc: &Alloc, group: &Group, task: Option<&str>) -> impl Iterator<Item = (AllocPort, bool)> {
    alloc.resources.ports.iter().filter(move |port| port.task.as_deref() == task).map(move |port| {
        let requested = group.port(task, &port.label);
        let to = requested.map_or(0, |requested| requested.to);
        let is_static = requested.is_some_and(|requested| requested.static_port().is_some());
        (AllocPort { label: port.label.to_string(), value: port.number, to, host_ip: port.ip }, is_static)
    })
}

/// One network for each address.
fn networks(ports: impl Iterator<Item = (AllocPort, bool)>) -> Vec<AllocNetwork> {
    let mut networks = BTreeMap::new();
    for (port, is_static) in ports {
        let empty = AllocNetwork { ip: port.host_ip, reserved_ports: Vec::new(), dynamic_ports: Vec::new() };
        let network = networks.entry(port.host_ip).or_insert(empty);
        if is_static {
            network.reserved_ports.push(port);
        } else {
            network.dynamic_ports.push(port);
        }
    }
    networks.into_values().collect()
}
