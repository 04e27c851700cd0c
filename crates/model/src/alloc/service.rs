//! What a node reports of an allocation's services: their addresses, and the state of their checks.

use std::fmt;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Timestamp;
use crate::job::OnUpdate;

/// The attribute of a node that can take `consul` services. Its value says where they go: `consul` or `drover`.
pub const CONSUL_SERVICES_ATTRIBUTE: &str = "drover.consul_services";

/// One `service` block of one allocation, interpolated. It exists while its task runs and is not being stopped.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Registration {
    pub id: String,
    pub name: String,
    /// `None` for a service of the group.
    pub task: Option<Arc<str>>,
    pub catalog: Catalog,
    pub endpoint: Endpoint,
    pub checks: Vec<CheckState>,
    /// Why the service could not be registered.
    #[serde(rename = "fault")]
    pub error: Option<String>,
}

/// Where a service is registered.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Catalog {
    /// drover's own catalog.
    #[default]
    Own,
    Consul,
}

/// The address that service discovery gives for an instance.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    /// An IP address, or whatever the service's `address` says.
    pub address: String,
    /// Zero for a service without a port.
    pub port: u16,
    pub tags: Vec<String>,
}

/// The result of one health check.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CheckState {
    pub id: String,
    pub name: String,
    pub on_update: OnUpdate,
    pub health: Health,
    /// When `health` last changed.
    pub since: Timestamp,
    /// The output of the probe at `probed`. In a report, that is the probe that changed `health`.
    pub output: String,
    pub probed: Timestamp,
}

/// The health of a check or a service, ordered from best to worst.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Passing,
    /// The check has no result yet.
    #[default]
    Pending,
    Warning,
    Failing,
}

impl Health {
    /// Parses Consul's name for a status, which `initial_status` uses too.
    pub fn from_status(status: &str) -> Option<Self> {
        [Self::Passing, Self::Warning, Self::Failing].into_iter().find(|health| health.status() == status)
    }

    /// Whether a check of this health lets a rollout or a restart go on.
    pub fn satisfies(self, on_update: OnUpdate) -> bool {
        match on_update {
            OnUpdate::RequireHealthy => self == Self::Passing,
            OnUpdate::IgnoreWarnings => matches!(self, Self::Passing | Self::Warning),
            OnUpdate::Ignore => true,
        }
    }

    /// Consul's name for the status.
    pub fn status(self) -> &'static str {
        match self {
            Self::Passing => "passing",
            Self::Warning => "warning",
            Self::Pending | Self::Failing => "critical",
        }
    }
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Passing => "passing",
            Self::Pending => "pending",
            Self::Warning => "warning",
            Self::Failing => "failing",
        })
    }
}

impl Registration {
    /// The health of the worst check.
    pub fn health(&self) -> Health {
        self.checks.iter().map(|check| check.health).max().unwrap_or(Health::Passing)
    }

    /// What keeps the instance out of service discovery.
    pub fn unhealthy_reasons(&self) -> impl Iterator<Item = UnhealthyReason> {
        let service = || self.name.clone();
        let unlisted = self.error.clone().map(|why| UnhealthyReason::Unlisted { service: service(), why });
        let checks = self.checks.iter().filter(|check| check.health != Health::Passing && self.error.is_none());
        unlisted
            .into_iter()
            .chain(checks.map(move |check| UnhealthyReason::Check { service: service(), check: check.clone() }))
    }
}

impl CheckState {
    /// Whether the check's health lets a rollout go on, by its `on_update`.
    pub fn allows_rollout(&self) -> bool {
        self.health.satisfies(self.on_update)
    }
}

/// Why a running allocation's service is left out of service discovery.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum UnhealthyReason {
    Unlisted { service: String, why: String },
    Check { service: String, check: CheckState },
}

impl fmt::Display for UnhealthyReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unlisted { service, why } => write!(f, "Service {service:?} is not registered: {why}"),
            Self::Check { service, check: CheckState { name, health, output, .. } } => {
                let output = output.split_whitespace().collect::<Vec<_>>().join(" ");
                let colon = if output.is_empty() { "" } else { ": " };
                write!(f, "Check `{name}` of service {service:?} is {health}{colon}{output}")
            }
        }
    }
}
