//! What a task with a root of its own gets mounted: its volumes, and the files that describe its network.

use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use drover_model::job::interpolate::{Filled, Scope};
use drover_model::job::{Dns, Propagation, VolumeMount};

use crate::driver::Setup;

const RESOLVER: &str = "/etc/resolv.conf";
/// Where systemd lists the servers behind its own, which listens only on the machine's loopback.
const UPSTREAM_RESOLVER: &str = "/run/systemd/resolve/resolv.conf";

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Mount {
    /// On the machine.
    pub source: PathBuf,
    pub target: PathBuf,
    /// As the job writes it, if a job does.
    pub written_target: Option<String>,
    pub read_only: bool,
    pub propagation: Propagation,
    pub selinux_label: Option<String>,
}

/// What a task's own settings add to its group's `network`.
#[derive(Default)]
pub(crate) struct Names {
    /// Each list that is not empty replaces the group's.
    pub dns: Dns,
    /// Another name for the group's address.
    pub hostname: Option<String>,
    pub hosts: Vec<(IpAddr, String)>,
    /// Whether it stays out of the group's network, and so does not have that address.
    pub is_apart: bool,
}

pub(crate) fn mounts(setup: &Setup, scope: &mut Scope<'_>, names: &Names) -> Result<Vec<Mount>, String> {
    let volumes = setup.task.volume_mounts.iter().map(|mount| volume(setup, scope, mount));
    let mut mounts = volumes.collect::<Result<Vec<_>, _>>().map_err(|why| format!("volume_mount: {why}"))?;
    let group = setup.work.group();
    let (is_own, dns) =
        (group.own_network().is_some(), group.networks.first().and_then(|network| network.dns.as_ref()));
    let mut files = Vec::new();
    if is_own || dns.is_some() {
        let dns = filled(dns.cloned().unwrap_or_default(), scope).map_err(|why| format!("dns: {why}"))?;
        let dns = overlaid(&names.dns, dns);
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        files.push(("resolv.conf", resolver(&dns, &[read(RESOLVER), read(UPSTREAM_RESOLVER)], is_own)));
    }
    if let Some(name) = setup.hostname(scope)?.filter(|_| !names.is_apart) {
        let address = setup.plot.address().unwrap_or(Ipv4Addr::LOCALHOST.into());
        files.push(("hosts", hosts(address, &name, names)));
    }
    files.retain(|(name, _)| !mounts.iter().any(|mount| Path::new("/etc").join(name).starts_with(&mount.target)));
    for (name, text) in files {
        let source = setup.plot.dir.join(format!("{}.{name}", setup.task.name));
        save(&source, &text).map_err(|error| format!("cannot write {}: {error}", source.display()))?;
        let (target, propagation) = (Path::new("/etc").join(name), Propagation::Private);
        mounts.push(Mount { source, target, written_target: None, read_only: true, propagation, selinux_label: None });
    }
    Ok(mounts)
}

/// A running task has the file mounted, and must not see it empty.
fn save(path: &Path, text: &str) -> std::io::Result<()> {
    if !fs::read_to_string(path).is_ok_and(|saved| saved == text) {
        path.parent().into_iter().try_for_each(fs::create_dir_all)?;
        fs::write(path, text)?;
    }
    fs::set_permissions(path, fs::Permissions::from_mode(0o644))
}

fn volume(setup: &Setup, scope: &mut Scope<'_>, mount: &VolumeMount) -> Result<Mount, String> {
    let mut fill = |text| scope.fill_strict(text).map_err(|error| error.to_string());
    let (name, target) = (fill(&mount.volume)?, Path::new("/").join(fill(&mount.destination)?.expose()));
    if target.file_name().is_none() || target.components().any(|step| step == Component::ParentDir) {
        return Err(format!("{:?} must name a place below `/`, without `..`", mount.destination));
    }
    let work = &setup.work;
    let asked =
        work.group().volumes.get(name.expose()).ok_or_else(|| format!("the group has no volume {:?}", mount.volume))?;
    let request = asked.request(&work.job.namespace, work.placement.index);
    let volume = request.on(&setup.info).map_err(|unmet| format!("{:?}: the node has {unmet}", request.source))?;
    Ok(Mount {
        source: volume.path.clone(),
        target,
        written_target: Some(mount.destination.clone()),
        read_only: mount.read_only || !request.writes,
        propagation: mount.propagation_mode,
        selinux_label: mount.selinux_label.as_deref().map(fill).transpose()?.map(Filled::into_exposed),
    })
}

fn filled(mut dns: Dns, scope: &mut Scope<'_>) -> Result<Dns, String> {
    for word in dns.servers.iter_mut().chain(&mut dns.searches).chain(&mut dns.options) {
        let text = scope.fill_strict(word).map_err(|error| error.to_string())?;
        if text.expose().split_whitespace().count() != 1 {
            return Err(format!("{word:?} is not one word"));
        }
        *word = text.expose().trim().to_owned();
    }
    Ok(dns)
}

fn overlaid(own: &Dns, group: Dns) -> Dns {
    let pick = |own: &[String], group| if own.is_empty() { group } else { own.to_vec() };
    Dns {
        servers: pick(&own.servers, group.servers),
        searches: pick(&own.searches, group.searches),
        options: pick(&own.options, group.options),
    }
}

fn hosts(address: IpAddr, of_group: &str, names: &Names) -> String {
    let own = names.hostname.as_deref().into_iter().chain([of_group]).map(|name| (address, name));
    let lines = own.chain(names.hosts.iter().map(|(address, name)| (*address, name.as_str())));
    let lines: String = lines.map(|(address, name)| format!("{address} {name}\n")).collect();
    format!("127.0.0.1 localhost\n::1 localhost ip6-localhost\n{lines}")
}

/// What `dns` leaves out comes from the first of the machine's files that names a server which the task can reach.
fn resolver(dns: &Dns, machines: &[String], has_own_loopback: bool) -> String {
    fn words<'a>(file: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
        let lines = file.lines().filter_map(move |line| line.trim().strip_prefix(key)?.split(['#', ';']).next());
        lines.flat_map(str::split_whitespace)
    }
    let is_reached = |word: &&str| !(has_own_loopback && word.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback()));
    let file = machines.iter().find(|file| words(file, "nameserver").any(|server| is_reached(&server)));
    let chosen = |given: &[String], key| match given {
        [] => words(file.map_or("", String::as_str), key).filter(is_reached).map(str::to_owned).collect(),
        given => given.to_vec(),
    };
    let servers = chosen(&dns.servers, "nameserver").into_iter().map(|server| ("nameserver", server));
    let others =
        [("search", &dns.searches), ("options", &dns.options)].map(|(key, given)| (key, chosen(given, key).join(" ")));
    servers
        .chain(others)
        .filter(|(_, value)| !value.is_empty())
        .map(|(key, value)| format!("{key} {value}\n"))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_is_given_only_name_servers_that_it_can_reach() {
        let machines =
            ["nameserver 127.0.0.53\noptions edns0\n".into(), "nameserver 192.0.2.1 # lan\r\nsearch a.test\n".into()];
        let searching = Dns { searches: vec!["b.test".into(), "c.test".into()], ..Dns::default() };
        assert_eq!(resolver(&Dns::default(), &machines, true), "nameserver 192.0.2.1\nsearch a.test\n");
        assert_eq!(
            resolver(&searching, &machines, false),
            "nameserver 127.0.0.53\nsearch b.test c.test\noptions edns0\n"
        );
    }
}
