//! Whether an agent could start here with its settings, and would be safe.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use drover_http::read_pem;
use drover_settings::{Request, Settings};
use rustix::fs::{Access, access, statvfs};

use drover_doctor::{Check, Finding, check_certificate, first_in_pem};

const SETTINGS: Check = Check("settings");
const DATA: Check = Check("data folder");
const PORTS: Check = Check("ports");

const FREE_MIB_LOW: u64 = 1024;
const FREE_MIB_MIN: u64 = 64;

pub(super) fn check(paths: &[PathBuf]) -> (Option<Settings>, Vec<Finding>) {
    if paths.is_empty() {
        let remedy = "On an agent's machine, give -config to have its settings, ports and data folder checked.";
        return (None, vec![SETTINGS.note("none were read", remedy)]);
    }
    let settings = match drover_settings::load(&Request { paths: paths.to_vec(), ..Request::default() }) {
        Ok(settings) => settings,
        Err(error) => {
            let found = format!("{:#}", anyhow::Error::from(error));
            return (None, vec![SETTINGS.fault(found, "No agent starts with these until that is mended.")]);
        }
    };
    let mut findings = check_exposure(&settings);
    findings.extend(settings.data_dir.as_deref().map(data_dir));
    findings.extend(ports(&settings));
    findings.extend(settings.certificate.iter().map(|own| {
        let certificate = read_pem(&own.cert_file).ok().and_then(|pem| first_in_pem(&pem));
        let name = own.cert_file.display().to_string();
        check_certificate(
            &name,
            certificate.as_deref(),
            jiff::Timestamp::now(),
            "Replace it, and send the agent SIGHUP.",
        )
    }));
    (Some(settings), findings)
}

fn check_exposure(settings: &Settings) -> Vec<Finding> {
    let mut findings = vec![match settings.ignored.as_slice() {
        [] => SETTINGS.ok("every key is understood"),
        keys => SETTINGS.note(format_args!("these mean nothing to drover: {}", keys.join(", ")), "They can go."),
    }];
    for listener in settings.http.iter().filter(|listener| !listener.address.ip().is_loopback()) {
        let address = listener.address;
        if !settings.acl.enabled {
            let found = format!("whoever can reach {address} can run anything, since tokens are off");
            findings
                .push(SETTINGS.warning(found, "Remove `acl { enabled = false }`, then run `drover acl bootstrap`."));
        } else if !listener.tls {
            let found = format!("tokens reach {address} unencrypted");
            findings.push(SETTINGS.warning(found, "Remove `tls { http = false }`, unless the network is trusted."));
        }
    }
    findings
}

fn data_dir(dir: &Path) -> Finding {
    let name = dir.display();
    // The agent makes what is missing.
    let nearest = dir.ancestors().find(|path| path.exists()).unwrap_or(dir);
    if !nearest.is_dir() {
        return DATA.fault(format_args!("{} is not a folder", nearest.display()), "Change `data_dir`.");
    }
    let space = match access(nearest, Access::WRITE_OK).and_then(|()| statvfs(nearest)) {
        Ok(space) => space,
        Err(error) => {
            return DATA.fault(format_args!("cannot write to {name}: {error}"), "Run this as the agent's user.");
        }
    };
    let free = space.f_bavail.saturating_mul(space.f_frsize) >> 20;
    let found = format!("{name} has {free} MiB free");
    let remedy = "Make room: `drover system gc` forgets finished work.";
    match free {
        ..FREE_MIB_MIN => DATA.fault(found, remedy),
        FREE_MIB_MIN..FREE_MIB_LOW => DATA.warning(found, remedy),
        _ => DATA.ok(found),
    }
}

/// An agent locks its data directory. Trying the lock could keep an agent from starting, so the kernel's list is read instead.
fn has_agent(dir: &Path) -> bool {
    let Ok(dir) = dir.metadata() else { return false };
    let locks = std::fs::read_to_string("/proc/locks").unwrap_or_default();
    locks.lines().any(|lock| lock.contains("FLOCK") && lock.contains(&format!(":{} ", dir.ino())))
}

fn ports(settings: &Settings) -> Vec<Finding> {
    if settings.data_dir.as_deref().is_some_and(has_agent) {
        return vec![PORTS.ok("the agent is running, and holds its own")];
    }
    let http = settings.http.iter().map(|listener| ("http", listener.address));
    http.chain(settings.server.as_ref().map(|_| ("rpc", settings.rpc)))
        .map(|(key, address)| port(key, address))
        .collect()
}

fn port(key: &str, address: SocketAddr) -> Finding {
    match TcpListener::bind(address) {
        Ok(_) => PORTS.ok(format_args!("{address} is free")),
        Err(error) if error.kind() == ErrorKind::AddrInUse => PORTS.fault(
            format_args!("{address} is in use by another program"),
            format_args!("`ss -ltnp` names it. Stop it, or set `ports {{ {key} }}`; Nomad has the same ports."),
        ),
        Err(error) => PORTS.fault(
            format_args!("cannot listen at {address}: {error}"),
            "Set `bind_addr` to an address of this machine. A port below 1024 needs root.",
        ),
    }
}
