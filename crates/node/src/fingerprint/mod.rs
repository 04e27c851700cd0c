//! Fingerprints the machine, under Nomad's `attr.*` names. It reads local files only, and contacts nothing.

mod config;
mod drivers;
pub(crate) mod load;
mod network;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use drover_hooks::interface_addresses;
use drover_model::job::Signal;
use drover_model::node::{Capacity, DEFAULT_HOST_NETWORK, NodeInfo};
use drover_model::{Mhz, Mib};
use rustix::thread::CpuSet;

pub use self::config::{HostNetwork, MachineConfig};
pub(crate) use self::drivers::DriverFingerprints;
pub(crate) use self::network::is_port_taken;

/// Assumed for a CPU that does not tell its speed, as many virtual ARM ones do not.
const UNKNOWN_CORE_SPEED: u64 = 1000;
/// The release of Nomad whose jobs drover runs. Jobs test it in constraints.
const NOMAD_VERSION: &str = "1.11.3";

#[derive(Debug, thiserror::Error)]
pub enum FingerprintError {
    #[error("cannot use the folder {path}: {cause}")]
    AllocDir { path: PathBuf, cause: io::Error },
    #[error("cannot list the network interfaces: {0}")]
    Interfaces(io::Error),
    #[error("network_interface {0:?} does not exist, is down, or has no address")]
    NoAddress(String),
    #[error("host_network {network:?} has the cidr {cidr:?}: expected one such as 10.0.0.0/8")]
    BadCidr { network: String, cidr: String },
}

/// Adds the machine's attributes and capacity to what the settings say of a node.
pub fn fingerprint(node: NodeInfo, machine: &MachineConfig, alloc_dir: &Path) -> Result<NodeInfo, FingerprintError> {
    let cpuinfo = read("/proc/cpuinfo");
    let cores = cores();
    let speed = core_speed(&cpuinfo);
    let memory_kib = field(&read("/proc/meminfo"), "MemTotal", ':').and_then(leading_number).unwrap_or(0);
    let disk = rustix::fs::statvfs(alloc_dir);
    let disk = disk.map_err(|errno| FingerprintError::AllocDir { path: alloc_dir.into(), cause: errno.into() })?;
    let disk_bytes = disk.f_blocks * disk.f_frsize;
    let free_bytes = disk.f_bavail * disk.f_frsize;
    let found = interface_addresses().map_err(FingerprintError::Interfaces)?;
    let capacity = Capacity {
        cpu: machine.cpu.unwrap_or(Mhz(speed * cores.len() as u64)),
        cores: machine
            .reservable_cores
            .as_ref()
            .map_or_else(|| cores.clone(), |listed| &cores & &listed.iter().copied().collect()),
        memory: machine.memory.unwrap_or(Mib(memory_kib >> 10)),
        disk: machine.disk.unwrap_or(Mib(free_bytes >> 20)),
        addresses: network::choose_addresses(machine, found, &read("/proc/net/route"))?,
        dynamic_ports: machine.dynamic_ports.clone(),
    };
    let default_address = capacity.addresses.iter().find(|address| address.network == DEFAULT_HOST_NETWORK);
    let measured = [
        ("cpu.frequency", Some(speed.to_string())),
        ("cpu.modelname", field(&cpuinfo, "model name", ':').map(str::to_owned)),
        ("cpu.numcores", Some(cores.len().to_string())),
        ("cpu.reservablecores", Some(capacity.cores.len().to_string())),
        ("cpu.totalcompute", Some(capacity.cpu.0.to_string())),
        ("cpu.usablecompute", Some((capacity.cpu - machine.reserved.cpu).0.to_string())),
        ("memory.totalbytes", Some(capacity.memory.0.saturating_mul(1 << 20).to_string())),
        ("unique.storage.volume", Some(load::disk(alloc_dir).device)),
        ("unique.storage.bytestotal", Some(disk_bytes.to_string())),
        ("unique.storage.bytesfree", Some(free_bytes.to_string())),
        ("unique.network.ip-address", default_address.map(|address| address.ip.to_string())),
        ("unique.advertise.address", Some(node.http_address.clone())),
    ];
    let known =
        measured.into_iter().chain(system_attributes()).filter_map(|(name, value)| Some((name.to_owned(), value?)));
    let attributes: BTreeMap<_, _> = known.chain(release_attributes()).collect();
    Ok(NodeInfo { attributes, capacity, reserved: machine.reserved.clone(), ..node })
}

/// The attributes that every node of this build has, a simulated one too.
pub(crate) fn release_attributes() -> [(String, String); 5] {
    let arch = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "x86" => "386",
        "aarch64" => "arm64",
        other => other,
    };
    let facts = [
        ("kernel.name", "linux"),
        ("cpu.arch", arch),
        ("nomad.version", NOMAD_VERSION),
        ("drover.version", env!("CARGO_PKG_VERSION")),
        (drover_model::FORMAT_ATTRIBUTE, &drover_model::Format::NEWEST.to_string()),
    ];
    facts.map(|(name, value)| (name.to_owned(), value.to_owned()))
}

fn system_attributes() -> [(&'static str, Option<String>); 7] {
    let uname = rustix::system::uname();
    let text = |text: &std::ffi::CStr| Some(text.to_string_lossy().into_owned());
    let os = fs::read_to_string("/etc/os-release").unwrap_or_else(|_| read("/usr/lib/os-release"));
    let os = |name| field(&os, name, '=').map(|value| value.trim_matches(['"', '\'']).to_owned());
    let unified = Path::new("/sys/fs/cgroup/cgroup.controllers").exists();
    [
        ("kernel.arch", text(uname.machine())),
        ("kernel.version", text(uname.release())),
        ("unique.hostname", text(uname.nodename())),
        ("os.name", os("ID")),
        ("os.version", os("VERSION_ID")),
        ("os.signals", Some(Signal::names().join(","))),
        ("os.cgroups.version", Some(if unified { "2" } else { "1" }.to_owned())),
    ]
}

/// The cores that the agent may run on.
fn cores() -> BTreeSet<u16> {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).filter_map(|core| core.try_into().ok()).collect()
}

/// A core's speed in MHz. The rated speed comes first, since the current one changes with load.
fn core_speed(cpuinfo: &str) -> u64 {
    let rated =
        |file| leading_number(&read(&format!("/sys/devices/system/cpu/cpu0/cpufreq/{file}"))).map(|khz| khz / 1000);
    let current = || field(cpuinfo, "cpu MHz", ':').and_then(leading_number);
    let speed = rated("base_frequency").or_else(|| rated("cpuinfo_max_freq")).or_else(current);
    speed.filter(|&speed| speed > 0).unwrap_or(UNKNOWN_CORE_SPEED)
}

fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

fn field<'a>(text: &'a str, name: &str, separator: char) -> Option<&'a str> {
    text.lines()
        .filter_map(|line| line.split_once(separator))
        .find(|(key, _)| key.trim() == name)
        .map(|(_, value)| value.trim())
}

fn leading_number(text: &str) -> Option<u64> {
    text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}
