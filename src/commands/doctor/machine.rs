//! What this machine offers to tasks.

use std::ops::RangeInclusive;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use drover_settings::{Client, Settings};

use drover_doctor::{Check, Finding};

const KERNEL: Check = Check("kernel");
const CGROUPS: Check = Check("cgroups");
const DRIVERS: Check = Check("drivers");
const NETWORKS: Check = Check("networks");
const PORTS: Check = Check("ports");

/// Without settings, the machine is checked as a client with the defaults.
pub(super) fn check(settings: Option<&Settings>) -> Vec<Finding> {
    let client = match settings.map(|settings| settings.client.as_ref()) {
        Some(None) => return Vec::new(),
        client => client.flatten(),
    };
    let read = |path: &Path| std::fs::read_to_string(path).unwrap_or_default();
    let mut findings = vec![
        kernel(&rustix::system::uname().release().to_string_lossy()),
        cgroups(&read("/proc/self/mounts".as_ref()), |mount| read(&Path::new(mount).join("cgroup.controllers"))),
    ];
    findings.extend(drivers(client));
    findings.push(if is_installed("iptables") {
        NETWORKS.ok("`iptables` is installed")
    } else {
        NETWORKS.note("`iptables` is not installed", "Bridge networks need iptables.")
    });
    let outgoing = read("/proc/sys/net/ipv4/ip_local_port_range".as_ref());
    findings.extend(client.and_then(|client| dynamic_ports(&client.dynamic_ports, &outgoing)));
    findings
}

fn kernel(release: &str) -> Finding {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse::<u32>().unwrap_or(0));
    let found = format!("Linux {release}");
    match (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) {
        version if version >= (5, 12) => KERNEL.ok(found),
        (5, 11) => KERNEL.warning(found, "The exec and java drivers need Linux 5.12."),
        _ => KERNEL.fault(found, "A node needs Linux 5.11 or later."),
    }
}

/// `controllers` gives those of the unified hierarchy at a mount point.
fn cgroups(mounts: &str, controllers: impl Fn(&str) -> String) -> Finding {
    let mut is_read_only = false;
    let mut offered = Vec::new();
    for mount in mounts.lines() {
        let (version, names, options) = match mount.split(' ').collect::<Vec<_>>()[..] {
            [_, mount_point, "cgroup2", options, ..] => ("v2", controllers(mount_point), options),
            [_, _, "cgroup", options, ..] => ("v1", options.to_owned(), options),
            _ => continue,
        };
        let wanted =
            ["cpu", "memory"].into_iter().filter(|name| names.split([',', ' ', '\n']).any(|offered| offered == *name));
        for name in wanted {
            is_read_only |= options.split(',').any(|option| option == "ro");
            offered.push((name, version));
        }
    }
    let version_of =
        |wanted| offered.iter().find(|(name, _)| *name == wanted).map(|(_, version)| version).ok_or(wanted);
    match version_of("cpu").and(version_of("memory")) {
        Err(name) => CGROUPS.warning(
            format_args!("there is no `{name}` controller, so the exec and java drivers are off"),
            format_args!("Mount cgroup2 at /sys/fs/cgroup; some kernels need `cgroup_enable={name}` at boot."),
        ),
        Ok(_) if is_read_only => CGROUPS.warning(
            "they are mounted read-only, so the exec and java drivers are off",
            "In a container, run it privileged and with the host's cgroup namespace.",
        ),
        Ok(version) => CGROUPS.ok(format_args!("{version}, with the cpu and memory controllers")),
    }
}

fn drivers(client: Option<&Client>) -> Vec<Finding> {
    let isolation = client.map(Client::isolation).unwrap_or_default();
    let docker = client.map_or(Some(None), |client| client.docker().map(|plugin| plugin.socket.clone()));
    let mut findings = Vec::from_iter(docker.map(docker_at));
    if isolation.exec.is_some() && !rustix::process::geteuid().is_root() {
        findings.push(DRIVERS.note("exec and java need root, which this user is not", "Run the agent as root."));
    }
    if isolation.java.is_some() && !is_installed("java") {
        findings.push(DRIVERS.note("java: it is not installed", "Install a Java runtime if jobs use that driver."));
    }
    if client.is_some_and(|client| client.raw_exec().is_none()) {
        let remedy = "To allow them, write `plugin \"raw_exec\" { config { enabled = true } }`.";
        findings.push(DRIVERS.note("raw_exec and unit files are off", remedy));
    }
    findings
}

fn docker_at(socket: Option<PathBuf>) -> Finding {
    let named = || Some(PathBuf::from(std::env::var("DOCKER_HOST").ok()?.strip_prefix("unix://")?));
    let socket = socket.or_else(named).unwrap_or_else(|| "/var/run/docker.sock".into());
    let path = socket.display();
    match UnixStream::connect(&socket) {
        Ok(_) => DRIVERS.ok(format_args!("docker: its daemon listens at {path}")),
        Err(_) if !socket.exists() => {
            DRIVERS.note(format_args!("docker: there is no {path}"), "Install Docker if jobs use that driver.")
        }
        Err(error) => DRIVERS.warning(
            format_args!("docker: cannot use {path}: {error}"),
            "Start Docker, and run the agent as root or in the group `docker`.",
        ),
    }
}

fn is_installed(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut dirs = std::env::split_paths(&path).chain(["/usr/sbin", "/sbin"].map(PathBuf::from));
    dirs.any(|dir| dir.join(program).is_file())
}

/// The kernel may give a port of its `outgoing` range to a connection, just before a task is to listen on it.
fn dynamic_ports(dynamic: &RangeInclusive<u16>, outgoing: &str) -> Option<Finding> {
    let mut ends = outgoing.split_whitespace().map(str::parse::<u16>);
    let first = ends.next()?.ok()?;
    let last = ends.next()?.ok()?;
    (first <= *dynamic.end() && *dynamic.start() <= last).then(|| {
        PORTS.warning(
            format_args!("tasks' ports overlap {first}-{last}, which the kernel gives to outgoing connections"),
            "Change `min_dynamic_port` and `max_dynamic_port`, or the sysctl net.ipv4.ip_local_port_range.",
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use drover_doctor::Level;

    #[test]
    fn a_kernel_is_judged_by_number_and_not_as_text() {
        let levels = ["5.4.0-generic", "5.11.2", "5.12-rc1", "6.1.0", "10.0"].map(|release| kernel(release).level);
        assert_eq!(levels, [Level::Fault, Level::Warning, Level::Ok, Level::Ok, Level::Ok]);
    }

    #[test]
    fn controllers_are_found_in_either_hierarchy() {
        let unified = "cgroup2 /sys/fs/cgroup cgroup2 rw,nosuid 0 0\n";
        let old = "cgroup /a cgroup rw,cpu,cpuacct 0 0\ncgroup /b cgroup rw,memory 0 0\n";
        let found = |mounts: &str, controllers: &str| cgroups(mounts, |_| controllers.into()).found;
        assert!(found(unified, "cpu io memory\n").starts_with("v2"));
        assert!(found(&[unified, old].concat(), "").starts_with("v1"));
        assert!(found(unified, "cpuset memory\n").contains("no `cpu` controller"));
        assert!(found(&unified.replace("rw", "ro"), "cpu memory").contains("read-only"));
    }

    #[test]
    fn dynamic_ports_must_keep_clear_of_the_kernels() {
        assert_eq!(dynamic_ports(&(20000..=32000), "32768\t60999\n"), None);
        assert!(dynamic_ports(&(20000..=32000), "1024\t65535\n").is_some());
    }
}
