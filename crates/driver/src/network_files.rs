//! Writes the `/etc/hosts` and `/etc/resolv.conf` of a task that has a root of its own.

use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use drover_model::job::{Dns, Propagation};

use crate::{Mount, TaskConfig};

const RESOLV_CONF: &str = "/etc/resolv.conf";
/// Where systemd lists the servers behind its own, which listens only on the machine's loopback.
const UPSTREAM_RESOLV_CONF: &str = "/run/systemd/resolve/resolv.conf";

/// What a task's `config` adds to its group's `network` block.
#[derive(Debug, Default)]
pub struct NameOverrides {
    /// Each list that is not empty replaces the group's.
    pub dns: Dns,
    /// Another name for the group's address.
    pub hostname: Option<String>,
    pub extra_hosts: Vec<(IpAddr, String)>,
    /// Whether the task stays out of the group's network, and so does not have the group's address.
    pub is_outside_group_network: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot write {}: {cause}", path.display())]
pub struct NetworkFileError {
    path: PathBuf,
    cause: io::Error,
}

impl TaskConfig {
    /// The task's volumes, and its own `/etc/resolv.conf` and `/etc/hosts` if it needs them and no volume covers them.
    /// This call writes those files, and so blocks.
    pub fn mounts_with_network_files(&self, overrides: &NameOverrides) -> Result<Vec<Mount>, NetworkFileError> {
        let mut files = Vec::new();
        if self.network.is_some() || self.dns.is_some() {
            let dns = overrides.dns.clone().or(self.dns.clone().unwrap_or_default());
            let node_files =
                [RESOLV_CONF, UPSTREAM_RESOLV_CONF].map(|path| fs::read_to_string(path).unwrap_or_default());
            files.push(("resolv.conf", resolv_conf(&dns, &node_files, self.network.is_some())));
        }
        if let Some(hostname) = self.hostname().filter(|_| !overrides.is_outside_group_network) {
            let address = self.network.as_ref().and_then(|network| network.address);
            files.push(("hosts", hosts(address.unwrap_or(Ipv4Addr::LOCALHOST.into()), hostname, overrides)));
        }
        let mut mounts = self.mounts.clone();
        for (name, text) in files {
            let target = Path::new("/etc").join(name);
            if self.mounts.iter().any(|volume| target.starts_with(&volume.target)) {
                continue;
            }
            let source = self.dirs.network_files.join(format!("{}.{name}", self.name));
            write_if_changed(&source, &text).map_err(|cause| NetworkFileError { path: source.clone(), cause })?;
            mounts.push(Mount {
                source,
                target,
                written_target: None,
                read_only: true,
                propagation: Propagation::Private,
                selinux_label: None,
            });
        }
        Ok(mounts)
    }
}

/// Leaves an unchanged file alone: a running task has it mounted, and must not see it empty.
fn write_if_changed(path: &Path, text: &str) -> io::Result<()> {
    if !fs::read_to_string(path).is_ok_and(|saved| saved == text) {
        if let Some(dir) = path.parent() {
            fs::create_dir_all(dir)?;
        }
        fs::write(path, text)?;
    }
    fs::set_permissions(path, fs::Permissions::from_mode(0o644))
}

fn hosts(address: IpAddr, group_hostname: &str, overrides: &NameOverrides) -> String {
    let own = overrides.hostname.as_deref().into_iter().chain([group_hostname]).map(|name| (address, name));
    let entries = own.chain(overrides.extra_hosts.iter().map(|(address, name)| (*address, name.as_str())));
    let lines: String = entries.map(|(address, name)| format!("{address} {name}\n")).collect();
    format!("127.0.0.1 localhost\n::1 localhost ip6-localhost\n{lines}")
}

/// What `dns` leaves out comes from the first of the node's files that names a server which the task can reach.
fn resolv_conf(dns: &Dns, node_files: &[String], has_own_loopback: bool) -> String {
    let is_reachable = |word: &&str| !(has_own_loopback && word.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback()));
    let file = node_files.iter().find(|file| values_of(file, "nameserver").any(|server| is_reachable(&server)));
    let chosen = |given: &[String], key| match given {
        [] => values_of(file.map_or("", String::as_str), key).filter(is_reachable).map(str::to_owned).collect(),
        given => given.to_vec(),
    };
    let servers = chosen(&dns.servers, "nameserver").into_iter().map(|server| ("nameserver", server));
    let others =
        [("search", &dns.searches), ("options", &dns.options)].map(|(key, given)| (key, chosen(given, key).join(" ")));
    let lines = servers.chain(others).filter(|(_, value)| !value.is_empty());
    lines.map(|(key, value)| format!("{key} {value}\n")).collect()
}

/// The words after `key`, over all the lines of a `resolv.conf` that start with it.
fn values_of<'a>(file: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    let lines = file.lines().filter_map(move |line| line.trim().strip_prefix(key)?.split(['#', ';']).next());
    lines.flat_map(str::split_whitespace)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_is_given_only_name_servers_that_it_can_reach() {
        let node_files =
            ["nameserver 127.0.0.53\noptions edns0\n".into(), "nameserver 192.0.2.1 # lan\r\nsearch a.test\n".into()];
        let searching = Dns { searches: vec!["b.test".into(), "c.test".into()], ..Dns::default() };
        assert_eq!(resolv_conf(&Dns::default(), &node_files, true), "nameserver 192.0.2.1\nsearch a.test\n");
        assert_eq!(
            resolv_conf(&searching, &node_files, false),
            "nameserver 127.0.0.53\nsearch b.test c.test\noptions edns0\n"
        );
    }
}
