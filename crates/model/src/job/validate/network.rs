//! Networks and ports.

use super::names::clashes;
use crate::job::interpolate::env_name;
use crate::job::problem::Problems;
use crate::job::{FieldPath, Group, HOST_MODE, Network, Port};

const MODES: [&str; 3] = [HOST_MODE, "bridge", "none"];

/// The networks of a group and of its tasks.
pub(super) fn networks<'a>(group: &'a Group, path: &FieldPath) -> impl Iterator<Item = (FieldPath, &'a Network)> {
    let tasks = path.each("Tasks", &group.tasks);
    let of_tasks = tasks.flat_map(|(path, task)| path.field("Resources").each("Networks", &task.resources.networks));
    path.each("Networks", &group.networks).chain(of_tasks)
}

pub(super) fn check(group: &Group, path: &FieldPath, problems: &mut Problems) {
    let mut ports = Vec::new();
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
        ports.extend(path.each("ReservedPorts", &network.reserved_ports));
        ports.extend(path.each("DynamicPorts", &network.dynamic_ports));
    }
    for (path, port) in &ports {
        check_port(port, path, problems);
    }
    check_clashes(&ports, problems);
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

fn check_clashes(ports: &[(FieldPath, &Port)], problems: &mut Problems) {
    for ((_, first), (path, second)) in clashes(ports, |(_, port)| env_name(&port.label)) {
        let (first, second) = (&first.label, &second.label);
        let message = if first == second {
            format!("the group already has a port labelled {first:?}")
        } else {
            format!("the ports {first:?} and {second:?} would both be NOMAD_PORT_{}", env_name(first))
        };
        problems.error(path.clone(), message).help("rename one of them");
    }
    let exclusive = ports.iter().filter(|(_, port)| port.fixed().is_some() && !port.ignore_collision);
    for ((_, first), (path, second)) in clashes(exclusive, |(_, port)| (port.value, &port.host_network)) {
        let message = format_args!("port {} is already taken by {:?}", second.value, first.label);
        problems.error(path.field("Value"), message);
    }
}
