//! The settings of a `docker` task.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::job::problem::Problems;
use crate::job::{
    Bind, DockerConfig, DockerMount, FieldPath, Group, HOST_MODE, MountKind, Network, Severity, Task, ulimit,
};
use crate::privilege::{Capability, UnknownCapability};

/// The one-word sources in `volumes` that can only mean a directory which every task has.
const TASK_DIRS: [&str; 6] = [".", "..", "local", "secrets", "private", "tmp"];
/// The variables that hold a name and no path, so that a source which starts with one reads as a volume's name.
const NAME_VARIABLES: [&str; 12] = [
    "NOMAD_ALLOC_ID",
    "NOMAD_ALLOC_INDEX",
    "NOMAD_ALLOC_NAME",
    "NOMAD_DC",
    "NOMAD_GROUP_NAME",
    "NOMAD_JOB_ID",
    "NOMAD_JOB_NAME",
    "NOMAD_NAMESPACE",
    "NOMAD_REGION",
    "NOMAD_SHORT_ALLOC_ID",
    "NOMAD_TASK_NAME",
    "node.unique.name",
];

pub(in crate::job) fn check(group: &Group, task: &Task, path: &FieldPath, problems: &mut Problems) {
    let config = match DockerConfig::read_at(&task.config, path) {
        Ok(config) => config,
        Err(errors) => return problems.0.extend(errors),
    };
    check_image(&config, path, problems);
    check_ports(group, task, &config, path, problems);
    check_addresses(&config, path, problems);
    check_mounts(&config, path, problems);
    check_volume_names(task, &config, path, problems);
    check_limits(task, &config, path, problems);
    super::no_effect::check_container(task, &config, path, problems);
    check_capabilities("cap_add", &config.cap_add, path, problems);
    check_capabilities("cap_drop", &config.cap_drop, path, problems);
    if group.networks.iter().any(|network| network.mode != HOST_MODE) {
        check_in_group_network(&config, path, problems);
    }
}

/// Whether the text passes the test, or cannot be judged until it is filled in.
fn passes(text: &str, test: impl Fn(&str) -> bool) -> bool {
    text.contains("${") || test(text)
}

fn is_absolute(path: &str) -> bool {
    passes(path, |path| path.starts_with('/'))
}

fn check_image(config: &DockerConfig, path: &FieldPath, problems: &mut Problems) {
    let is_name = |image: &str| {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-/:@[]".contains(c);
        image.trim().chars().all(is_allowed) && image.trim().ends_with(|c: char| !":/@".contains(c))
    };
    problems.require(
        passes(&config.image, is_name),
        path.field("image"),
        "`image` must be a name such as redis:7 or registry.example.com/team/app@sha256:...",
    );
    problems.require(
        config.work_dir.as_deref().is_none_or(is_absolute),
        path.field("work_dir"),
        "`work_dir` must be an absolute path",
    );
}

fn check_ports(group: &Group, task: &Task, config: &DockerConfig, path: &FieldPath, problems: &mut Problems) {
    let networks = group.networks.iter().chain(&task.resources.networks);
    let labels: Vec<_> = networks.flat_map(Network::ports).map(|port| port.label.as_str()).collect();
    let listed = path.each("ports", &config.ports);
    let listed = listed.map(|(path, label)| (Severity::Error, path, label));
    // An unknown label in `port_map` is only a warning: Nomad ignores it, so working jobs have such labels.
    let mapped = config.port_map.keys().map(|label| (Severity::Warning, path.field("port_map"), label));
    for (severity, path, label) in listed.chain(mapped) {
        if !passes(label, |label| labels.contains(&label)) {
            problems
                .add(severity, path, format_args!("group {:?} has no port labelled {label:?}", group.name))
                .help(format_args!("declare it: `network {{ port {label:?} {{}} }}`"))
                .suggest(label, labels.iter().copied());
        }
    }
}

/// Keys that would take the container out of its group's network, or that only a network of Docker's has.
fn check_in_group_network(config: &DockerConfig, path: &FieldPath, problems: &mut Problems) {
    if config.network_mode.is_some() {
        let message = "with `network_mode`, the container is outside its group's network";
        problems.warning(path.field("network_mode"), message).help("remove it, unless that is meant");
        return;
    }
    if !config.port_map.is_empty() {
        let message = "`port_map` has no effect on traffic in a group's own network";
        problems.warning(path.field("port_map"), message).help("write `to` in the group's `port` block");
    }
    let keys = [
        ("mac_address", config.mac_address.is_some()),
        ("ipv4_address", config.ipv4_address.is_some()),
        ("ipv6_address", config.ipv6_address.is_some()),
        ("network_aliases", !config.network_aliases.is_empty()),
    ];
    for (key, given) in keys {
        problems.require(!given, path.field(key), format_args!("`{key}` cannot be set in a group's own network"));
    }
}

fn check_addresses(config: &DockerConfig, path: &FieldPath, problems: &mut Problems) {
    for (path, server) in path.each("dns_servers", &config.dns_servers) {
        problems.require(passes(server, |text| text.parse::<IpAddr>().is_ok()), path, "a DNS server is an IP address");
    }
    for (path, host) in path.each("extra_hosts", &config.extra_hosts) {
        problems.require(passes(host, |text| text.contains(':')), path, "an extra host is written NAME:ADDRESS");
    }
    let holds = |text: &Option<String>, test: fn(&str) -> bool| text.as_ref().is_none_or(|text| passes(text, test));
    let rules = [
        ("ipv4_address", holds(&config.ipv4_address, |text| text.parse::<Ipv4Addr>().is_ok()), "an IPv4 address"),
        ("ipv6_address", holds(&config.ipv6_address, |text| text.parse::<Ipv6Addr>().is_ok()), "an IPv6 address"),
        ("cgroupns", holds(&config.cgroupns, |text| ["host", "private"].contains(&text)), "host or private"),
        ("uts_mode", holds(&config.uts_mode, |text| text == "host"), "host"),
    ];
    for (key, holds, expected) in rules {
        problems.require(holds, path.field(key), format_args!("`{key}` must be {expected}"));
    }
}

fn check_mounts(config: &DockerConfig, path: &FieldPath, problems: &mut Problems) {
    let is_bind = |text: &str| Bind::read(text).is_some_and(|bind| is_absolute(bind.target));
    for (path, volume) in path.each("volumes", &config.volumes) {
        problems.require(passes(volume, is_bind), path, "a volume is written SOURCE:/TARGET or SOURCE:/TARGET:OPTIONS");
    }
    for (path, mount) in path.each("mount", &config.mount).chain(path.each("mounts", &config.mounts)) {
        let DockerMount { kind, source, target, .. } = mount;
        problems.require(is_absolute(target), path.field("target"), "`target` must be an absolute path");
        problems.require(*kind != MountKind::Bind || !source.is_empty(), path.clone(), "a bind mount needs a `source`");
        problems.require(*kind != MountKind::Tmpfs || source.is_empty(), path.field("source"), "tmpfs has no `source`");
    }
    for (path, device) in path.each("devices", &config.devices) {
        problems.require(
            passes(&device.cgroup_permissions, |text| text.chars().all(|c| "rwm".contains(c))),
            path.field("cgroup_permissions"),
            "`cgroup_permissions` is made of the letters r, w and m",
        );
    }
}

/// Docker reads `pgdata:/data` as a named volume. In a job it is one only with `volume_driver`, and otherwise a directory
/// of the task, whose data the next allocation does not get.
fn check_volume_names(task: &Task, config: &DockerConfig, path: &FieldPath, problems: &mut Problems) {
    for (path, volume) in path.each("volumes", &config.volumes) {
        let Some(Bind { source, .. }) = Bind::read(volume).filter(|bind| is_bare_name(bind.source)) else { continue };
        let as_dir = format!("./{}", volume.trim());
        match (config.volume_driver.is_some(), is_in_task_dir(task, source)) {
            (false, false) => {
                let message = format!(
                    "{source:?} looks like a named volume, but without `volume_driver` it is a folder of the task, \
                     and its data is lost when the allocation is replaced"
                );
                problems.error(path, message).help(format_args!(
                    "for a named volume of Docker's, add `volume_driver = \"local\"`; for a folder of the task, write {as_dir:?}"
                ));
            }
            (true, true) => {
                let message =
                    format!("with `volume_driver`, {source:?} is a named volume, and not the task's own {source:?}");
                problems.warning(path, message).help(format_args!("for the task's own, write {as_dir:?}"));
            }
            (false, true) | (true, false) => {}
        }
    }
}

/// Whether a source is one word. One that starts with any other variable may turn out to be a path.
fn is_bare_name(source: &str) -> bool {
    let first_variable = source.strip_prefix("${").and_then(|rest| rest.split_once('}'));
    !source.contains('/') && first_variable.is_none_or(|(name, _)| NAME_VARIABLES.contains(&name))
}

/// Whether the task's directory has this entry before the container starts.
fn is_in_task_dir(task: &Task, name: &str) -> bool {
    let of_templates = task.templates.iter().map(|template| template.destination.as_str());
    let of_artifacts = task.artifacts.iter().filter_map(|artifact| artifact.destination.as_deref());
    let starts_there = |destination: &str| destination.split('/').find(|part| !matches!(*part, "" | ".")) == Some(name);
    TASK_DIRS.contains(&name) || of_templates.chain(of_artifacts).any(starts_there)
}

fn check_limits(task: &Task, config: &DockerConfig, path: &FieldPath, problems: &mut Problems) {
    for (name, _) in config.ulimit.iter().filter(|(_, text)| !passes(text, |text| ulimit(text).is_some())) {
        problems.error(path.field("ulimit"), format_args!("the ulimit {name:?} must be a number, or SOFT:HARD"));
    }
    let memory = task.resources.memory;
    problems.require(
        config.memory_hard_limit.is_none_or(|limit| limit >= memory),
        path.field("memory_hard_limit"),
        format_args!("`memory_hard_limit` must be at least `memory`, which is {memory}"),
    );
    problems.require(
        (1000..=1_000_000).contains(&config.cpu_cfs_period),
        path.field("cpu_cfs_period"),
        "`cpu_cfs_period` must be from 1000 to 1000000",
    );
    problems.require(
        (0..=1000).contains(&config.oom_score_adj),
        path.field("oom_score_adj"),
        "`oom_score_adj` must be from 0 to 1000",
    );
}

pub(super) fn check_capabilities(key: &str, names: &[String], path: &FieldPath, problems: &mut Problems) {
    for (path, name) in path.each(key, names) {
        if let Err(ref error @ UnknownCapability(ref name)) = Capability::named(std::slice::from_ref(name)) {
            problems.error(path, error).suggest(name, Capability::NAMES);
        }
    }
}
