//! The table of drivers: what each one can do, and how its `config` is checked.
//!
//! Validation and the API have no node to ask, so they read this table. Nothing outside `spec` may test a driver's name.

use super::{DOCKER, DockerConfig, EXEC, ExecConfig, Group, HOST_MODE, JAVA, RAW_EXEC, SYSTEMD, Signal, Task, UNIT};
use crate::job::FieldPath;
use crate::job::problem::Problems;
use crate::job::validate::{docker, task};
use crate::node::admission::Restricted;
use crate::privilege::Privilege;

/// How much of its node's file system a task sees.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FsIsolation {
    /// All of it. The task inherits the agent's variables and can mount nothing.
    None,
    /// The task's directory is its root, with `/alloc`, `/local` and `/secrets` inside. It runs as a user of the node,
    /// `nobody` by default, and inherits no variables.
    Chroot,
    /// An image is its root, with the same three directories mounted. Its user is one of the image's.
    Image,
}

/// What the rest of drover needs to know about a driver.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Capabilities {
    pub fs_isolation: FsIsolation,
    /// Whether a task gets a network of the driver's own, unless its group has one or its `network_mode` says otherwise.
    pub has_own_network: bool,
    /// Whether a task may have no memory limit.
    pub allows_unlimited_memory: bool,
    /// The signal that stops a task which names no `kill_signal`.
    pub default_kill_signal: Signal,
}

impl Capabilities {
    /// A plain process on the node. An unknown driver is taken for one, so that it is never trusted by mistake.
    pub const UNISOLATED: Self = Self {
        fs_isolation: FsIsolation::None,
        has_own_network: false,
        allows_unlimited_memory: false,
        default_kill_signal: Signal::SigInt,
    };

    /// The capabilities of the driver with this name.
    pub fn of(driver: &str) -> Self {
        DriverSpec::find(driver).map_or(Self::UNISOLATED, |spec| spec.capabilities)
    }

    /// Whether a task is kept from its node's files. `alloc exec` into any other task needs `alloc-node-exec`.
    pub fn is_isolated(self) -> bool {
        self.fs_isolation != FsIsolation::None
    }
}

/// One row of the table.
pub(in crate::job) struct DriverSpec {
    pub name: &'static str,
    pub capabilities: Capabilities,
    /// Checks a task's `config`, which is at the given path. `None` for a driver that job files may not name.
    pub check_config: Option<fn(&Group, &Task, &FieldPath, &mut Problems)>,
    /// What a task's `config` needs its node to grant.
    privileges: fn(&Task) -> Vec<(&'static str, Privilege)>,
    /// What in a task's `config` a node allows only to its trusted namespaces.
    restricted: fn(&Task) -> Vec<(&'static str, Restricted)>,
    /// The places on the node that a task's `config` lets it write to.
    writable_on_node: fn(&Task) -> Vec<String>,
    /// The paths that a task's `config` mounts, from the task's directory.
    mount_sources: fn(&Task) -> Vec<String>,
    /// The keys of a `config` that mount paths.
    mount_keys: &'static [&'static str],
}

/// The row that the others start from.
const PLAIN: DriverSpec = DriverSpec {
    name: "",
    capabilities: Capabilities::UNISOLATED,
    check_config: None,
    privileges: |_| Vec::new(),
    restricted: |_| Vec::new(),
    writable_on_node: |_| Vec::new(),
    mount_sources: |_| Vec::new(),
    mount_keys: &[],
};

const CHROOT: DriverSpec = DriverSpec {
    capabilities: Capabilities { fs_isolation: FsIsolation::Chroot, ..Capabilities::UNISOLATED },
    check_config: Some(task::check_exec),
    privileges: |task| ExecConfig::of(task, &FieldPath::root()).map(|config| config.privileges()).unwrap_or_default(),
    ..PLAIN
};

/// Every driver, in the order in which messages list them.
static DRIVERS: &[DriverSpec] = &[
    DriverSpec {
        name: DOCKER,
        capabilities: Capabilities {
            fs_isolation: FsIsolation::Image,
            has_own_network: true,
            default_kill_signal: Signal::SigTerm,
            ..Capabilities::UNISOLATED
        },
        check_config: Some(docker::check),
        privileges: |task| DockerConfig::read(&task.config).map(|config| config.privileges()).unwrap_or_default(),
        restricted: |task| DockerConfig::read(&task.config).map(|config| config.restricted()).unwrap_or_default(),
        writable_on_node: |task| {
            DockerConfig::read(&task.config).map(|config| config.writable_on_node()).unwrap_or_default()
        },
        mount_sources: |task| DockerConfig::read(&task.config).map(|config| config.mount_sources()).unwrap_or_default(),
        mount_keys: &["volumes", "mount", "mounts"],
    },
    DriverSpec { name: EXEC, ..CHROOT },
    DriverSpec { name: JAVA, ..CHROOT },
    DriverSpec {
        name: RAW_EXEC,
        capabilities: Capabilities { allows_unlimited_memory: true, ..Capabilities::UNISOLATED },
        check_config: Some(task::check_raw_exec),
        ..PLAIN
    },
    DriverSpec { name: SYSTEMD, ..PLAIN },
    DriverSpec { name: UNIT, ..PLAIN },
];

impl DriverSpec {
    pub(in crate::job) fn find(name: &str) -> Option<&'static Self> {
        DRIVERS.iter().find(|spec| spec.name == name)
    }
}

/// The names of all drivers, those of fleet's units included.
pub fn driver_names() -> impl Iterator<Item = &'static str> + Clone {
    DRIVERS.iter().map(|spec| spec.name)
}

/// The drivers that a job file may name.
pub fn job_driver_names() -> impl Iterator<Item = &'static str> + Clone {
    DRIVERS.iter().filter(|spec| spec.check_config.is_some()).map(|spec| spec.name)
}

impl Task {
    fn driver_spec(&self) -> &'static DriverSpec {
        DriverSpec::find(&self.driver).unwrap_or(&PLAIN)
    }

    /// The capabilities of the task's driver.
    pub fn capabilities(&self) -> Capabilities {
        self.driver_spec().capabilities
    }

    /// For validation, which has one message for an unknown driver and adds none about what that driver cannot do.
    pub(in crate::job) fn is_known_to_be_unisolated(&self) -> bool {
        DriverSpec::find(&self.driver).is_some_and(|spec| !spec.capabilities.is_isolated())
    }

    /// What a node must grant the task, each with the key of its `config` that asks for it.
    pub fn privileges(&self) -> Vec<(&'static str, Privilege)> {
        (self.driver_spec().privileges)(self)
    }

    /// What in the task's `config` a node allows only to its trusted namespaces, each with the key that asks for it.
    pub fn restricted(&self) -> Vec<(&'static str, Restricted)> {
        (self.driver_spec().restricted)(self)
    }

    /// The paths and named volumes of its node that the task's `config` lets it write to.
    pub fn writable_on_node(&self) -> Vec<String> {
        (self.driver_spec().writable_on_node)(self)
    }

    /// The paths that the task's `config` mounts, from the task's directory, as they are written.
    pub fn mount_sources(&self) -> Vec<String> {
        (self.driver_spec().mount_sources)(self)
    }

    /// The task's `kill_signal`, or else its driver's default.
    pub fn kill_signal_or_default(&self) -> Signal {
        self.kill_signal.unwrap_or(self.capabilities().default_kill_signal)
    }

    /// The `network_mode` in the task's `config`, if its driver reads one.
    pub fn network_mode(&self) -> Option<&serde_json::Value> {
        self.config.get("network_mode").filter(|mode| self.capabilities().has_own_network && !mode.is_null())
    }

    /// Whether the task is in its node's network when its group has none of its own.
    pub fn shares_host_network(&self) -> bool {
        !self.capabilities().has_own_network || self.network_mode().is_some_and(|mode| mode == HOST_MODE)
    }
}

impl Group {
    /// Whether a task of the group runs from an image.
    pub fn has_images(&self) -> bool {
        self.tasks.iter().any(|task| task.capabilities().fs_isolation == FsIsolation::Image)
    }

    /// Whether a task of the group runs in a chroot, and in its node's network.
    pub fn has_sandbox_in_host_network(&self) -> bool {
        let is_sandboxed = |task: &Task| task.capabilities().fs_isolation == FsIsolation::Chroot;
        self.own_network().is_none() && self.tasks.iter().any(is_sandboxed)
    }

    /// Whether one task may be able to write to a directory on the way to what another task's `config` mounts.
    pub fn shares_mount_sources(&self) -> bool {
        let mounts_paths = |task: &Task| task.driver_spec().mount_keys.iter().any(|&key| task.config.contains_key(key));
        self.tasks.len() > 1 && self.tasks.iter().any(mounts_paths)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_drivers_that_confine_a_task_count_as_isolated() {
        let names = driver_names().chain(["qemu", ""]);
        let isolated: Vec<_> = names.filter(|name| Capabilities::of(name).is_isolated()).collect();
        assert_eq!(isolated, [DOCKER, EXEC, JAVA]);
    }
}
