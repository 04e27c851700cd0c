//! Networks and ports.

use std::collections::HashMap;

use super::names::clashes;
use crate::job::interpolate::env_name;
use crate::job::problem::Problems;
use crate::job::{BRIDGE_MODE, CNI_PREFIX, FieldPath, Group, HOST_MODE, NONE_MODE, Network, Port, Task};

const MODES: [&str; 3] = [HOST_MODE, BRIDGE_MODE, NONE_MODE];

/// The networks of a group and of its tasks.
fn networks<'a>(group: &'a Group, path: &FieldPath) -> impl Iterator<Item = (FieldPath, &'a Network)> {
    let tasks = path.each("Tasks", &group.tasks);
    let of_tasks = tasks.flat_map(|(path, task)| path.field("Resources").each("Networks", &task.resources.networks));
    path.each("Networks", &group.networks).chain(of_tasks)
}

pub(super) fn check(group: &Group, path: &FieldPath, problems: &mut Problems) {
    let mut all_ports = Vec::new();
    for (path, network) in networks(group, path) {
        let is_cni = network.mode.strip_prefix(CNI_PREFIX).is_some_and(|name| !name.is_empty());
        if !is_cni && !MODES.contains(&&*network.mode) {
            problems
                .error(path.field("Mode"), format_args!("{:?} is not a network mode", network.mode))
                .help("the modes are host, bridge, none and cni/NAME")
                .suggest(&network.mode, MODES);
        }
        if network.mbits != 0 {
            problems.warning(path.field("MBits"), "`mbits` is retired: no bandwidth is reserved").help("remove it");
        }
        check_own(group, network, &path, problems);
        all_ports.extend(ports(&path, network));
    }
    for (path, port) in &all_ports {
        check_port(port, path, problems);
    }
    let exclusive = all_ports.iter().filter(|(_, port)| port.static_port().is_some() && !port.ignore_collision);
    for ((_, first), (path, second)) in clashes(exclusive, |(_, port)| (port.value, &port.host_network)) {
        problems
            .error(path.field("Value"), format_args!("port {} is already taken by {:?}", second.value, first.label));
    }
    check_labels(group, path, problems);
}

/// All tasks of a group are in one network, which its first `network` block describes.
fn check_own(group: &Group, network: &Network, path: &FieldPath, problems: &mut Problems) {
    let is_first = group.networks.first().is_some_and(|first| std::ptr::eq(first, network));
    let is_own = network.mode != HOST_MODE;
    let described = [
        ("Mode", "mode", is_own && group.own_network().is_none_or(|own| own.mode != network.mode)),
        ("Hostname", "hostname", network.hostname.is_some()),
        ("DNS", "dns", network.dns.is_some()),
        ("CNI", "cni", network.cni.is_some()),
    ];
    for (field, key, _) in described.into_iter().filter(|&(_, _, given)| given && !is_first) {
        problems.error(path.field(field), format_args!("`{key}` belongs in the group's first `network` block"));
    }
    problems.require(
        is_own || network.hostname.is_none(),
        path.field("Hostname"),
        "`hostname` needs a mode other than host",
    );
    problems.require(
        network.mode.starts_with(CNI_PREFIX) || network.cni.is_none(),
        path.field("CNI"),
        "`cni` needs a mode cni/NAME",
    );
    problems.require(
        network.mode != NONE_MODE || group.ports().next().is_none(),
        path.field("Mode"),
        "no port can be reached in the mode none",
    );
    let sets_names = network.dns.is_some() || network.hostname.is_some();
    for task in group.tasks.iter().filter(|task| sets_names && task.is_known_to_be_unisolated()) {
        let message =
            format_args!("task {:?} keeps its node's name and name servers, as {} tasks do", task.name, task.driver);
        problems.warning(path.clone(), message).help("use the exec driver");
    }
    let servers = network.dns.iter().flat_map(|dns| path.field("DNS").each("Servers", &dns.servers));
    for (path, server) in servers.filter(|(_, server)| !server.contains("${")) {
        let is_address = server.trim().parse::<std::net::IpAddr>().is_ok();
        problems.require(is_address, path, format_args!("a name server is an IP address, which {server:?} is not"));
    }
    for (key, value) in network.cni.iter().flat_map(|cni| &cni.args) {
        let is_plain = !key.contains([';', '=']) && !value.contains(';');
        problems.require(is_plain, path.field("CNI").field("Args").field(key), "a CNI argument cannot hold `;`");
    }
}

/// The label by which a group's other tasks know a port of one task's own network.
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
    let ports_in =
        |path: FieldPath, networks| path.each("Networks", networks).flat_map(|(path, network)| ports(&path, network));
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
    let first = &first.label;
    let second = &second.label;
    let message = if first == second {
        format!("there is already a port labelled {first:?}")
    } else {
        format!("the ports {first:?} and {second:?} would both be NOMAD_PORT_{folded}")
    };
    problems.error(path, message).help("rename one of them");
}
