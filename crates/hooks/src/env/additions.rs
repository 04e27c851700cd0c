//! What hooks add to an allocation and to its tasks. It is kept in memory, and hooks restore it after a restart.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use drover_driver::GroupNetwork;
use drover_http::NetworkAccess;
use drover_model::job::{Dns, Texts};
use drover_model::volume::VolumeMismatch;
use drover_network::NetworkNamespace;
use drover_vault::Session;

/// What all tasks of an allocation get.
#[derive(Clone, Default)]
pub struct AllocAdditions {
    /// The group's own network, without a hostname, which each task fills in.
    pub network: Option<GroupNetwork>,
    /// The handle on that network.
    pub network_namespace: Option<NetworkNamespace>,
    /// The resolver settings that the network's CNI plugins gave.
    pub network_dns: Option<Dns>,
    /// Where drivers write the tasks' `hosts` and `resolv.conf`.
    pub network_files: PathBuf,
    /// From where the node connects to an address that the job names, for an artifact or a check.
    pub network_access: NetworkAccess,
    /// Groups that a sandboxed task has besides its user's.
    pub supplementary_groups: Vec<u32>,
    /// By the name of the group's `volume` block.
    pub volumes: BTreeMap<String, Result<VolumeSource, UnavailableVolume>>,
}

/// Where a volume is on the node.
#[derive(Debug, Clone)]
pub struct VolumeSource {
    pub path: PathBuf,
    pub is_writable: bool,
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("{name:?}: the node has {unmet}")]
pub struct UnavailableVolume {
    pub name: String,
    pub unmet: VolumeMismatch,
}

/// What one task gets. It has no `Debug`, because nearly all of it is secret.
#[derive(Clone, Default)]
pub struct TaskAdditions {
    /// Environment variables, such as tokens.
    pub variables: Texts,
    /// What each `${secret.NAME.KEY}` stands for, once all are fetched.
    pub secrets: Option<Arc<Texts>>,
    pub vault: Option<Session>,
    pub consul_token: Option<String>,
    /// The variables of the task's `env` templates, once all are rendered.
    pub template_variables: Option<Arc<Texts>>,
}
