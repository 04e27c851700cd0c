//! The settings of the `exec` and `java` drivers, of groups' own networks, and of host volumes.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::{Component, PathBuf};

use drover_hcl::{Diagnostic, Node};
use drover_model::isolation::{ExecPlugin, Isolation};
use drover_model::job::NamespaceMode;
use drover_model::volume::{HostVolume, Sharing};

use crate::section::Section;
use crate::value::{FromNode, Result, fault, one_of};

/// The kernel's limit.
const INTERFACE_BYTES_MAX: usize = 15;

pub(crate) fn read_plugin(plugin: &mut Section<'_>) -> ExecPlugin {
    let mode = |node: &Node| one_of(node, &[("private", NamespaceMode::Private), ("host", NamespaceMode::Host)]);
    let mut own = ExecPlugin::default();
    plugin.block("config", |config| {
        config.set_with("default_pid_mode", &mut own.pid_mode, mode);
        config.set_with("default_ipc_mode", &mut own.ipc_mode, mode);
        config.set("allow_privileged", &mut own.privileged);
        config.set_with("allow_caps", &mut own.capabilities, crate::docker::capabilities);
        config.set("denied_host_uids", &mut own.denied_uids);
        config.set("denied_host_gids", &mut own.denied_gids);
        config.ignore("no_pivot_root");
    });
    plugin.ignore("args");
    own
}

pub(crate) fn read(own: &mut Isolation, client: &mut Section<'_>) {
    client.set_with("bridge_network_name", &mut own.bridge_name, interface_name);
    client.set_with("bridge_network_subnet", &mut own.bridge_subnet, subnet);
    client.refuse_if("bridge_network_subnet_ipv6", |_| Ok(true), "the bridge has only IPv4; use a CNI network");
    client.set("bind_wildcard_default_host_network", &mut own.ports_everywhere);
    let folders = |node: &Node| Ok(std::env::split_paths(&String::from_node(node)?).collect());
    client.set_with("cni_path", &mut own.cni_path, folders);
    client.set("cni_config_dir", &mut own.cni_config_dir);
    client.set("host_volumes_dir", &mut own.volumes_dir);
    for block in client.blocks("host_volume", 1) {
        let (name, mut path, mut read_only) = (block.labels[0].clone(), None::<PathBuf>, false);
        let mut shared = false;
        client.enter(block, |volume| {
            volume.set("path", &mut path);
            volume.set("read_only", &mut read_only);
            volume.set("shared", &mut shared);
        });
        let sharing = shared.then_some(Sharing::Declared);
        match path {
            Some(path) => {
                drop(own.volumes.insert(name.text, HostVolume { path, read_only, sharing, ..HostVolume::default() }))
            }
            None => client.fail(Diagnostic::error(name.span, "a host volume needs a `path`")),
        }
    }
    for block in client.blocks("chroot_env", 0) {
        let entries = block.body.attributes.iter().map(|entry| {
            let (source, target) = (PathBuf::from(&entry.name.text), PathBuf::from(String::from_node(&entry.value)?));
            let is_plain =
                target.file_name().is_some() && !target.components().any(|step| step == Component::ParentDir);
            let mistake = || fault(&entry.value, "expected an absolute path of the machine, and a place below `/`");
            (source.is_absolute() && is_plain).then(|| (source, PathBuf::from("/").join(target))).ok_or_else(mistake)
        });
        match entries.collect::<Result<BTreeMap<_, _>>>() {
            Ok(system) if system.is_empty() => {}
            Ok(system) => own.system = system,
            Err(mistake) => client.fail(mistake),
        }
    }
}

pub(crate) fn read_options(own: &mut Isolation, options: &mut Section<'_>) {
    for key in ["user.denylist", "user.blacklist"] {
        // Here an empty text does say something.
        if options.has(key) {
            own.denied_users.clear();
        }
        options.set(key, &mut own.denied_users);
    }
}

fn interface_name(node: &Node) -> Result<String> {
    let name = String::from_node(node)?;
    let is_plain = name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    let mistake =
        || fault(node, format!("an interface's name is up to {INTERFACE_BYTES_MAX} letters, digits, `-` and `_`"));
    (is_plain && name.len() <= INTERFACE_BYTES_MAX).then_some(name).ok_or_else(mistake)
}

pub(crate) fn subnet(node: &Node) -> Result<(Ipv4Addr, u8)> {
    let read = |(ip, prefix): (&str, &str)| {
        let (ip, prefix) =
            (ip.parse::<Ipv4Addr>().ok()?, prefix.parse::<u8>().ok().filter(|it| (8..=30).contains(it))?);
        Some((Ipv4Addr::from_bits(ip.to_bits() & u32::MAX << (32 - prefix)), prefix))
    };
    let mistake = || fault(node, "expected an IPv4 subnet from /8 to /30, such as \"172.26.64.0/20\"");
    String::from_node(node)?.split_once('/').and_then(read).ok_or_else(mistake)
}
