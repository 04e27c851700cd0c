//! The settings of the `exec` and `java` drivers, of groups' own networks, and of host volumes.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::{Component, PathBuf};

use drover_hcl::{Attribute, Diagnostic, Node};
use drover_model::isolation::{ExecPlugin, Isolation};
use drover_model::job::NamespaceMode;
use drover_model::volume::{HostVolume, Sharing};
use ipnet::Ipv4Net;

use crate::section::Section;
use crate::value::{FromNode, Result, error_at, one_of};

/// The kernel's limit.
const INTERFACE_BYTES_MAX: usize = 15;

/// Reads a `plugin "exec"` or `plugin "java"` block.
pub(crate) fn read_plugin(section: &mut Section<'_>) -> ExecPlugin {
    let mode = |node: &Node| one_of(node, &[("private", NamespaceMode::Private), ("host", NamespaceMode::Host)]);
    let mut plugin = ExecPlugin::default();
    section.block("config", |config| {
        config.set_with("default_pid_mode", &mut plugin.pid_mode, mode);
        config.set_with("default_ipc_mode", &mut plugin.ipc_mode, mode);
        config.set("allow_privileged", &mut plugin.privileged);
        config.set_with("allow_caps", &mut plugin.capabilities, crate::docker::capabilities);
        config.set("denied_host_uids", &mut plugin.denied_uids);
        config.set("denied_host_gids", &mut plugin.denied_gids);
        config.ignore("no_pivot_root");
    });
    plugin
}

/// Reads the parts of the `client` block that belong here.
pub(crate) fn read(isolation: &mut Isolation, client: &mut Section<'_>) {
    client.set_with("bridge_network_name", &mut isolation.bridge_name, interface_name);
    client.set_with("bridge_network_subnet", &mut isolation.bridge_subnet, subnet);
    client.refuse_if("bridge_network_subnet_ipv6", |_| Ok(true), "the bridge has only IPv4; use a CNI network");
    client.set("bind_wildcard_default_host_network", &mut isolation.bind_wildcard);
    let search_path = |node: &Node| Ok(std::env::split_paths(&String::from_node(node)?).collect());
    client.set_with("cni_path", &mut isolation.cni_path, search_path);
    client.set("cni_config_dir", &mut isolation.cni_config_dir);
    client.set("host_volumes_dir", &mut isolation.volumes_dir);
    read_host_volumes(&mut isolation.volumes, client);
    for block in client.blocks("chroot_env", 0) {
        match block.body.attributes.iter().map(chroot_entry).collect::<Result<BTreeMap<_, _>>>() {
            Ok(dirs) if dirs.is_empty() => {}
            Ok(dirs) => isolation.chroot_env = dirs,
            Err(error) => client.fail(error),
        }
    }
}

fn read_host_volumes(volumes: &mut BTreeMap<String, HostVolume>, client: &mut Section<'_>) {
    for block in client.blocks("host_volume", 1) {
        let name = block.labels[0].clone();
        let mut path = None::<PathBuf>;
        let mut read_only = false;
        let mut is_shared = false;
        client.enter(block, |volume| {
            volume.set("path", &mut path);
            volume.set("read_only", &mut read_only);
            volume.set("shared", &mut is_shared);
        });
        let Some(path) = path else {
            client.fail(Diagnostic::error(name.span, "a host volume needs a `path`"));
            continue;
        };
        let sharing = is_shared.then_some(Sharing::Declared);
        volumes.insert(name.text, HostVolume { path, read_only, sharing, ..HostVolume::default() });
    }
}

/// A directory of the node, and its place in a task.
fn chroot_entry(entry: &Attribute) -> Result<(PathBuf, PathBuf)> {
    let source = PathBuf::from(&entry.name.text);
    let target = PathBuf::from(String::from_node(&entry.value)?);
    let is_below_root = target.file_name().is_some() && !target.components().any(|part| part == Component::ParentDir);
    if !source.is_absolute() || !is_below_root {
        return Err(error_at(&entry.value, "expected an absolute path of the machine, and a place below `/`"));
    }
    Ok((source, PathBuf::from("/").join(target)))
}

/// Reads the client's `options` that belong here.
pub(crate) fn read_options(isolation: &mut Isolation, options: &mut Section<'_>) {
    for key in ["user.denylist", "user.blacklist"] {
        // An empty text usually leaves a setting as it is, but here it empties the list.
        if options.has(key) {
            isolation.denied_users.clear();
        }
        options.set(key, &mut isolation.denied_users);
    }
}

fn interface_name(node: &Node) -> Result<String> {
    let name = String::from_node(node)?;
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    if name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(is_allowed)
        && name.len() <= INTERFACE_BYTES_MAX
    {
        return Ok(name);
    }
    Err(error_at(node, format!("an interface's name is up to {INTERFACE_BYTES_MAX} letters, digits, `-` and `_`")))
}

/// Reads an IPv4 subnet as its lowest address and the length of its prefix.
pub(crate) fn subnet(node: &Node) -> Result<(Ipv4Addr, u8)> {
    match String::from_node(node)?.parse::<Ipv4Net>() {
        Ok(subnet) if (8..=30).contains(&subnet.prefix_len()) => Ok((subnet.network(), subnet.prefix_len())),
        _ => Err(error_at(node, "expected an IPv4 subnet from /8 to /30, such as \"172.26.64.0/20\"")),
    }
}
