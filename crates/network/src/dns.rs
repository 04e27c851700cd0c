//! The text of the `/etc/resolv.conf` and `/etc/hosts` that a task gets.

use std::fmt::Write;
use std::fs;
use std::net::IpAddr;

use drover_model::job::Dns;

/// The second is where systemd lists the servers behind its own, which listens only on the machine's loopback.
const HOST_FILES: [&str; 2] = ["/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"];

/// A task's own settings over its group's: each list that is not empty replaces the group's.
pub fn overlay_dns(task: &Dns, group: Dns) -> Dns {
    let pick = |task: &[String], group| if task.is_empty() { group } else { task.to_vec() };
    Dns {
        servers: pick(&task.servers, group.servers),
        searches: pick(&task.searches, group.searches),
        options: pick(&task.options, group.options),
    }
}

/// A `hosts` file: `localhost`, and then these entries.
pub fn hosts<'a>(entries: impl IntoIterator<Item = (IpAddr, &'a str)>) -> String {
    let mut text = "127.0.0.1 localhost\n::1 localhost ip6-localhost\n".to_owned();
    for (address, name) in entries {
        writeln!(text, "{address} {name}").ok();
    }
    text
}

/// A `resolv.conf`. What `dns` leaves out is read from the first of the machine's files that names a server which the
/// task can reach. Each entry of `dns` must be one word.
pub fn resolv_conf(dns: &Dns, has_own_loopback: bool) -> String {
    merge(dns, &HOST_FILES.map(|path| fs::read_to_string(path).unwrap_or_default()), has_own_loopback)
}

fn merge(dns: &Dns, host_files: &[String], has_own_loopback: bool) -> String {
    let is_loopback = |word: &str| word.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback());
    let is_reachable = |word: &&str| !has_own_loopback || !is_loopback(word);
    let host_file = host_files.iter().find(|file| values(file, "nameserver").any(|server| is_reachable(&server)));
    let host_file = host_file.map_or("", String::as_str);
    let given_or_hosts = |given: &[String], key| match given {
        [] => values(host_file, key).filter(is_reachable).map(str::to_owned).collect(),
        given => given.to_vec(),
    };
    let servers = given_or_hosts(&dns.servers, "nameserver").into_iter().map(|server| ("nameserver", server));
    let others = [("search", &dns.searches), ("options", &dns.options)];
    let others = others.map(|(key, given)| (key, given_or_hosts(given, key).join(" ")));
    let lines = servers.chain(others).filter(|(_, value)| !value.is_empty());
    lines.map(|(key, value)| format!("{key} {value}\n")).collect()
}

/// The words after `key`, on all the lines of a `resolv.conf` that start with it.
fn values<'a>(file: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    let lines = file.lines().filter_map(move |line| line.trim().strip_prefix(key)?.split(['#', ';']).next());
    lines.flat_map(str::split_whitespace)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_is_given_only_name_servers_that_it_can_reach() {
        let files =
            ["nameserver 127.0.0.53\noptions edns0\n".into(), "nameserver 192.0.2.1 # lan\r\nsearch a.test\n".into()];
        let searching = Dns { searches: vec!["b.test".into(), "c.test".into()], ..Dns::default() };
        assert_eq!(merge(&Dns::default(), &files, true), "nameserver 192.0.2.1\nsearch a.test\n");
        assert_eq!(merge(&searching, &files, false), "nameserver 127.0.0.53\nsearch b.test c.test\noptions edns0\n");
    }
}
