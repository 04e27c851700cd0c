//! Networks and ports.

use std::collections::HashMap;

use super::names::clashes;
use crate::job::interpolate::env_name;
use crate::job::problem::Problems;
use crate::job::{FieldPath, Group, HOST_MODE, Network, Port, Task};

const MODES: [&str; 3] = [HOST_MODE, "bridge", "none"];

/// The networks of a group and of its tasks.
pub(super) fn networks<'a>(group: &'a Group, path: &FieldPath) -> impl Iterator<Item = (FieldPath, &'a Network)> {
    let tasks = path.each("Tasks", &group.tasks);
    let of_tasks = tasks.flat_map(|(path, task)| path.field("Resources").each("Networks", &task.resources.networks));
    path.each("Networks", &group.networks).chain(of_tasks)
}

pub(super) fn check(group: &Group, path: &FieldPath, problems: &mut Problems) {
    let mut all_ports = Vec::new();
    for (path, network) in networks(group, path) {
        if !MODES.contains(&&*network.mode) && !network.mode.starts_with("cni/") {
            problems
                .error(path.field("Mode"), format_args!("{:?} is not a network mode", network.mode))
                .help("the modes are host, bridge, none and cni/NAME")
                .suggest(&network.mode, MODES);
        }
        if network.mbits != 0 {
            problems.warning(path.field("MBits"), "`mbits` is retired: no bandwidth is reserved").help("remove it");
        }
        all_ports.extend(ports(&path, network));
    }
    for (path, port) in &all_ports {
        check_port(port, path, problems);
    }
    let exclusive = all_ports.iter().filter(|(_, port)| port.fixed().is_some() && !port.ignore_collision);
    for ((_, first), (path, second)) in clashes(exclusive, |(_, port)| (port.value, &port.host_network)) {
        problems
            .error(path.field("Value"), format_args!("port {} is already taken by {:?}", second.value, first.label));
    }
    check_labels(group, path, problems);
}

/// How every task of a group knows a port in the network of one of them.
pub(super) fn qualified_label(task: &Task, port: &Port) -> String {
    env_name(&format!("{}_{}", task.name, port.label))
}

fn ports<'a>(path: &FieldPath, network: &'a Network) -> impl Iterator<Item = (FieldPath, &'a Port)> + use<'a> {
    path.each("ReservedPorts", &network.reserved_ports).chain(path.each("DynamicPorts", &network.dynamic_ports))
}

fn check_port(port: &Port, path: &FieldPath, problems: &mut Problems) {
    problems.require(!port.label.is_empty(), path.field("Label"), "a port needs a label");
    problems.require((-1..=65_535).contains(&port.to), path.field("To"), "`to` must be a port number, or -1");
    if port.host_network.contains("${") {
        problems
            .error(path.field("HostNetwork"), "drover cannot resolve a reference in `host_network`")
            .help("name the host network itself");
    }
}

/// No two ports that one task can see may share a variable.
fn check_labels(group: &Group, path: &FieldPath, problems: &mut Problems) {
    let ports_in = |path: FieldPath, networks| path.each("Networks", networks).flat_map(|(path, it)| ports(&path, it));
    let of_tasks = || {
        path.each("Tasks", &group.tasks).flat_map(|(path, task)| {
            ports_in(path.field("Resources"), &task.resources.networks).map(move |(path, port)| (task, path, port))
        })
    };
    let of_group = ports_in(path.clone(), &group.networks).map(|(path, port)| (env_name(&port.label), path, port));
    let qualified = of_tasks().map(|(task, path, port)| (qualified_label(task, port), path, port));

    let mut shared: HashMap<String, &Port> = HashMap::new();
    for (label, path, port) in of_group.chain(qualified) {
        if let Some(first) = shared.insert(label.clone(), port) {
            refuse_clash(first, port, &label, path, problems);
        }
    }
    for (_, path, port) in of_tasks() {
        let label = env_name(&port.label);
        if let Some(first) = shared.get(&label) {
            refuse_clash(first, port, &label, path, problems);
        }
    }
}

fn refuse_clash(first: &Port, second: &Port, folded: &str, path: FieldPath, problems: &mut Problems) {
    let (first, second) = (&first.label, &second.label);
    let message = if first == second {
        format!("there is already a port labelled {first:?}")
    } else {
        format!("the ports {first:?} and {second:?} would both be NOMAD_PORT_{folded}")
    };
    problems.error(path, message).help("rename one of them");
}
