//! The settings by which a node refuses jobs. It reports them, so that those jobs are placed on other nodes.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::job::Glob;

/// The key of a CNI network's configuration file that lists the untrusted namespaces which may join it.
pub const ALLOWED_NAMESPACES_KEY: &str = "drover.allowed_namespaces";

/// This is not among the node's attributes, because any job can read those, and these name namespaces.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct AdmissionSettings {
    /// The globs of `client { trusted_namespaces }`.
    pub trusted_namespaces: Vec<String>,
    /// The globs of each CNI network's [`ALLOWED_NAMESPACES_KEY`], by its network mode.
    pub allowed_namespaces: BTreeMap<String, Vec<String>>,
    pub has_vault: bool,
    /// Whether the agent can add firewall rules.
    pub has_firewall: bool,
    pub has_consul_token: bool,
    /// Whether the servers have a `service_identity`. The leader sets this, since its settings are not in the state.
    pub has_service_identity: bool,
    /// Whether the servers have a `task_identity`. The leader sets this too.
    pub has_task_identity: bool,
}

/// Something in a job that a node may allow only to its `trusted_namespaces`.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Restricted {
    /// Docker's `load`.
    ImageLoad,
    /// A Docker `logging` type that is not local.
    LogDriver,
    /// A container's `network_mode = "host"`.
    ContainerInHostNetwork,
    /// A sandboxed task in the host network, which only a firewall keeps from what the node reaches.
    SandboxInHostNetwork,
    /// A Consul service without an identity of its own.
    ConsulService,
    /// A template that reads Consul, in a task without an identity of its own for Consul.
    ConsulTemplate {
        /// Whether the task or its group has a `consul` block, which gives it the servers' `task_identity`.
        has_consul_block: bool,
    },
    /// The CNI network of this network mode.
    CniNetwork(String),
    /// A CNI argument that could pass for one that the node sets.
    CniArgument,
}

impl AdmissionSettings {
    /// Whether the node lets a job of `namespace` use `feature`.
    pub fn allows(&self, namespace: &str, feature: &Restricted) -> bool {
        let needs_no_trust = match feature {
            Restricted::ImageLoad | Restricted::LogDriver | Restricted::CniArgument => false,
            Restricted::ContainerInHostNetwork => false,
            Restricted::SandboxInHostNetwork => self.has_firewall,
            Restricted::ConsulService => !self.has_consul_token || self.has_service_identity,
            Restricted::ConsulTemplate { has_consul_block } => {
                !self.has_consul_token || (*has_consul_block && self.has_task_identity)
            }
            Restricted::CniNetwork(mode) => {
                self.allowed_namespaces.get(mode).is_some_and(|globs| names_namespace(globs, namespace))
            }
        };
        needs_no_trust || names_namespace(&self.trusted_namespaces, namespace)
    }
}

/// Whether any of `globs` matches `namespace`.
pub fn names_namespace(globs: &[String], namespace: &str) -> bool {
    globs.iter().any(|glob| Glob::new(glob).matches(namespace))
}

/// Whether a CNI argument of this name could pass for one that the node sets. A plugin takes the last of two arguments
/// with one name, and may grant access by the group's identity.
pub fn is_reserved_cni_argument(name: &str) -> bool {
    name.starts_with("NOMAD_") || name.contains([';', '='])
}

impl fmt::Display for Restricted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ImageLoad => f.write_str("`load`"),
            Self::LogDriver => f.write_str("its `logging` type"),
            Self::ContainerInHostNetwork => f.write_str("a container in the host network"),
            Self::SandboxInHostNetwork => f.write_str("the host network of a node without iptables"),
            Self::ConsulService => f.write_str("a Consul service with no workload identity"),
            Self::ConsulTemplate { .. } => f.write_str("a template that reads Consul with no workload identity"),
            Self::CniNetwork(mode) => write!(f, "network mode {mode:?}"),
            Self::CniArgument => f.write_str("a CNI argument that starts with NOMAD_"),
        }
    }
}
