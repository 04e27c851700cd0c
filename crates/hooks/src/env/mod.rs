//! Everything about a task that depends on where and when it runs: its variables, its user and its driver's config.

mod additions;
mod refs;
mod task_config;
mod task_env;
mod variables;

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use drover_driver::{AccountError, Driver};
use drover_model::Timestamp;
use drover_model::job::{Texts, interpolate};
use drover_model::node::admission::names_namespace;
use drover_protocol::Clock;

pub use self::additions::{AllocAdditions, TaskAdditions, UnavailableVolume, VolumeSource};
pub use self::refs::{AllocRef, TaskRef};
pub use self::task_config::MountError;
pub use self::task_env::TaskEnv;
use crate::description::NodeDescription;
use crate::time::Random;

/// Globs for the namespaces whose jobs may use the node's own credentials and network.
#[derive(Debug, Clone, Default)]
pub struct TrustedNamespaces(pub Vec<String>);

impl TrustedNamespaces {
    pub fn contains(&self, namespace: &str) -> bool {
        names_namespace(&self.0, namespace)
    }
}

/// The node's settings for tasks' environments.
#[derive(Debug, Clone, Default)]
pub struct EnvConfig {
    /// Holds a directory for each allocation. Its path passes through no link.
    pub alloc_dir: PathBuf,
    pub trusted_namespaces: TrustedNamespaces,
    /// The agent's own variables.
    pub agent_env: Texts,
    /// Those that tasks do not inherit, besides the credentials that they never do.
    pub env_denylist: Vec<String>,
}

/// What the environments of all tasks on a node are built from.
pub struct EnvBuilder {
    alloc_dir: PathBuf,
    trusted_namespaces: TrustedNamespaces,
    /// What tasks of a trusted namespace inherit of the agent's variables.
    inherited: Texts,
    node: NodeDescription,
    drivers: BTreeMap<&'static str, Arc<dyn Driver>>,
    clock: Clock,
    random: Random,
}

impl EnvBuilder {
    pub fn new(
        config: EnvConfig,
        node: NodeDescription,
        drivers: Vec<Arc<dyn Driver>>,
        clock: Clock,
        random: Random,
    ) -> Self {
        Self {
            inherited: variables::inherited(config.agent_env.into_iter(), &config.env_denylist),
            alloc_dir: config.alloc_dir,
            trusted_namespaces: config.trusted_namespaces,
            node,
            drivers: drivers.into_iter().map(|driver| (driver.name(), driver)).collect(),
            clock,
            random,
        }
    }

    /// The time by the node's clock.
    pub fn now(&self) -> Timestamp {
        self.clock.now()
    }

    pub fn drivers(&self) -> impl Iterator<Item = &Arc<dyn Driver>> {
        self.drivers.values()
    }
}

/// Why a task's environment cannot be built. The text goes into the task's events, and holds no filled-in value.
#[derive(Debug, thiserror::Error)]
pub enum EnvError {
    #[error("the group has no task {0:?}")]
    NoTask(Arc<str>),
    #[error("this node has no driver {0:?}")]
    NoDriver(String),
    #[error(transparent)]
    Interpolation(#[from] interpolate::Error),
    #[error("{field}: {cause}")]
    Field { field: &'static str, cause: interpolate::Error },
    #[error(transparent)]
    Account(#[from] AccountError),
    #[error("hostname: {written:?} must come to 1 to {max} letters, digits, `-`, `_` and `.`")]
    Hostname { written: String, max: usize },
    #[error("dns: {0:?} is not one word")]
    DnsEntry(String),
    #[error("volume_mount: {0}")]
    Mount(#[from] MountError),
    #[error("cannot make its folders in {}: {cause}", path.display())]
    Dirs { path: PathBuf, cause: io::Error },
}

impl EnvError {
    fn in_field(field: &'static str) -> impl Fn(interpolate::Error) -> Self {
        move |cause| Self::Field { field, cause }
    }
}
