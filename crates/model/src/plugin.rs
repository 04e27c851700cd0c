//! What an agent's `plugin "docker"` block says.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use crate::job::Texts;
use crate::privilege::{Capability, Privilege};

/// Starts the name of the bridge of each Docker network that a node makes for a namespace. The firewall matches on it.
pub const DOCKER_BRIDGE_PREFIX: &str = "drd";
/// Starts the name of such a bridge if its namespace is not trusted, so that one firewall rule matches them all.
pub const UNTRUSTED_DOCKER_BRIDGE_PREFIX: &str = "drdx";

/// The settings of the `docker` driver.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DockerPlugin {
    /// The daemon's socket. With `None`, it is the one in `DOCKER_HOST`, or else Docker's default.
    pub socket: Option<PathBuf>,
    pub allow_privileged: bool,
    /// The setting `volumes.enabled`.
    pub allow_host_paths: bool,
    pub allow_caps: BTreeSet<Capability>,
    pub allow_runtimes: Vec<String>,
    pub pids_limit: Option<u32>,
    /// Relabels a task's own directories: `z` or `Z`.
    pub selinux_label: Option<String>,
    /// A file in the form of Docker's `config.json`.
    pub auth_file: Option<PathBuf>,
    /// What follows `docker-credential-` in a program's name.
    pub auth_helper: Option<String>,
    /// The registries on the node's loopback or bridges that untrusted namespaces may pull from, as `HOST[:PORT]`.
    pub local_registries: Vec<String>,
    pub pull_timeout: Duration,
    /// How long a pull may go without progress.
    pub pull_silence_max: Duration,
    pub collect_logs: bool,
    pub log_driver: Option<String>,
    pub log_options: Texts,
    /// Globs of the labels to add, such as `job_name`.
    pub extra_labels: Vec<String>,
    /// The lowest address and the prefix of the range that is divided among namespaces' networks.
    pub namespace_subnet: (Ipv4Addr, u8),
    pub gc: DockerGc,
}

/// What the `docker` driver removes, and when.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DockerGc {
    /// Whether images that the node fetched are removed once they are unused.
    pub images: bool,
    /// How long an image stays after its last use.
    pub image_delay: Duration,
    /// Whether a container is removed when it ends.
    pub containers: bool,
    /// Whether containers with the node's label that belong to no task are removed: `dangling_containers`.
    pub strays: bool,
    /// Whether those are only named in the log.
    pub dry_run: bool,
    pub stray_period: Duration,
}

impl Default for DockerPlugin {
    fn default() -> Self {
        Self {
            socket: None,
            allow_privileged: false,
            allow_host_paths: false,
            allow_caps: Capability::usual(),
            allow_runtimes: vec!["runc".into(), "nvidia".into()],
            pids_limit: None,
            selinux_label: None,
            auth_file: None,
            auth_helper: None,
            local_registries: Vec::new(),
            pull_timeout: Duration::from_mins(5),
            pull_silence_max: Duration::from_mins(2),
            collect_logs: true,
            log_driver: None,
            log_options: Texts::new(),
            extra_labels: Vec::new(),
            namespace_subnet: (Ipv4Addr::new(172, 26, 128, 0), 17),
            gc: DockerGc {
                images: true,
                image_delay: Duration::from_mins(3),
                containers: true,
                strays: true,
                dry_run: false,
                stray_period: Duration::from_mins(5),
            },
        }
    }
}

impl DockerPlugin {
    /// What these settings grant to containers.
    pub fn privileges(&self) -> BTreeSet<Privilege> {
        let switches = [
            self.allow_privileged.then_some(Privilege::Privileged),
            self.allow_host_paths.then_some(Privilege::HostPaths),
        ];
        let capabilities = self.allow_caps.iter().copied().map(Privilege::Capability);
        let runtimes = self.allow_runtimes.iter().cloned().map(Privilege::Runtime);
        switches.into_iter().flatten().chain(capabilities).chain(runtimes).collect()
    }
}
