//! What a node's settings say about isolated tasks, groups' own networks, and host volumes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use crate::job::NamespaceMode;
use crate::privilege::Capability;
use crate::volume::HostVolume;

pub(crate) const DEFAULT_CHROOT_DIRS: [&str; 7] = ["/bin", "/etc", "/lib", "/lib32", "/lib64", "/sbin", "/usr"];

/// A node's settings for sandboxes, networks and host volumes.
#[derive(Debug, Clone, PartialEq)]
pub struct Isolation {
    /// `None` if the `exec` driver is off.
    pub exec: Option<ExecPlugin>,
    /// `None` if the `java` driver is off.
    pub java: Option<ExecPlugin>,
    /// The node's directories that an isolated task sees, each with its place in the task: `chroot_env`.
    pub chroot_env: BTreeMap<PathBuf, PathBuf>,
    pub denied_users: Vec<String>,
    pub bridge_name: String,
    /// The subnet's lowest address, and the length of its prefix.
    pub bridge_subnet: (Ipv4Addr, u8),
    /// Whether a mapped port is open on all the node's addresses.
    pub bind_wildcard: bool,
    pub cni_path: Vec<PathBuf>,
    pub cni_config_dir: PathBuf,
    pub volumes: BTreeMap<String, HostVolume>,
    /// Where dynamic host volumes go, in place of `host_volumes` under the agent's data directory.
    pub volumes_dir: Option<PathBuf>,
}

/// A `plugin "exec"` or `plugin "java"` block.
#[derive(Debug, Clone, PartialEq)]
pub struct ExecPlugin {
    pub pid_mode: NamespaceMode,
    pub ipc_mode: NamespaceMode,
    /// Whether a task may share the node's PID and IPC namespaces.
    pub privileged: bool,
    /// The capabilities that tasks may have.
    pub capabilities: BTreeSet<Capability>,
    pub denied_uids: Vec<RangeInclusive<u32>>,
    pub denied_gids: Vec<RangeInclusive<u32>>,
}

impl Default for ExecPlugin {
    fn default() -> Self {
        // With these a task could become any user, whatever the lists of denied users say.
        let changes_user = |capability: &Capability| ["setuid", "setgid"].contains(&&*capability.to_string());
        Self {
            pid_mode: NamespaceMode::Private,
            ipc_mode: NamespaceMode::Private,
            privileged: false,
            capabilities: Capability::usual().into_iter().filter(|capability| !changes_user(capability)).collect(),
            denied_uids: Vec::new(),
            denied_gids: Vec::new(),
        }
    }
}

impl Default for Isolation {
    fn default() -> Self {
        Self {
            exec: Some(ExecPlugin::default()),
            java: Some(ExecPlugin::default()),
            chroot_env: DEFAULT_CHROOT_DIRS.map(|dir| (dir.into(), dir.into())).into(),
            denied_users: vec!["root".into()],
            bridge_name: "drover".into(),
            bridge_subnet: (Ipv4Addr::new(172, 26, 64, 0), 20),
            bind_wildcard: true,
            cni_path: vec!["/opt/cni/bin".into()],
            cni_config_dir: "/opt/cni/config".into(),
            volumes: BTreeMap::new(),
            volumes_dir: None,
        }
    }
}
