//! What a node reports of an allocation's services: where each is, and how its checks stand.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Timestamp;
use crate::job::OnUpdate;

/// The attribute of a node that can take `consul` services. Its value says where they go: `consul` or `drover`.
pub const CONSUL_SERVICES_ATTRIBUTE: &str = "drover.consul_services";

/// One service block of one allocation, filled in. It exists while its task runs and is not being stopped.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Registration {
    pub id: String,
    pub name: String,
    /// `None` for a service of the group.
    pub task: Option<Arc<str>>,
    pub catalog: Catalog,
    pub endpoint: Endpoint,
    pub checks: Vec<CheckState>,
    /// Why it is in no catalog.
    pub fault: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Catalog {
    #[default]
    Own,
    Consul,
}

/// What discovery hands out.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    /// An IP address, or whatever the service's `address` says.
    pub address: String,
    /// Zero for a service without one.
    pub port: u16,
    pub tags: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct CheckState {
    pub id: String,
    pub name: String,
    pub on_update: OnUpdate,
    pub health: Health,
    /// Since when it has had this health.
    pub since: Timestamp,
    /// What a probe said, and when. In a report this is the probe that changed its health.
    pub output: String,
    pub probed: Timestamp,
}

/// From best to worst.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Passing,
    /// It has no result yet.
    #[default]
    Pending,
    Warning,
    Failing,
}

impl Health {
    /// From Consul's word for it, which `initial_status` uses too.
    pub fn from_status(status: &str) -> Option<Self> {
        [Self::Passing, Self::Warning, Self::Failing].into_iter().find(|health| health.status() == status)
    }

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
    /// That of its worst check.
    pub fn health(&self) -> Health {
        self.checks.iter().map(|check| check.health).max().unwrap_or(Health::Passing)
    }

    /// What keeps it from being handed out.
    pub fn unhealthy_reasons(&self) -> impl Iterator<Item = UnhealthyReason> {
        let service = || self.name.clone();
        let unlisted = self.fault.clone().map(|why| UnhealthyReason::Unlisted { service: service(), why });
        let checks = self.checks.iter().filter(|check| check.health != Health::Passing && self.fault.is_none());
        unlisted
            .into_iter()
            .chain(checks.map(move |check| UnhealthyReason::Check { service: service(), check: check.clone() }))
    }
}

impl CheckState {
    /// Whether a rollout may go on.
    pub fn is_good_enough(&self) -> bool {
        match self.on_update {
            OnUpdate::RequireHealthy => self.health == Health::Passing,
            OnUpdate::IgnoreWarnings => matches!(self.health, Health::Passing | Health::Warning),
            OnUpdate::Ignore => true,
        }
    }
}

/// Why a running copy is not handed out.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum UnhealthyReason {
    Unlisted { service: String, why: String },
    Check { service: String, check: CheckState },
}

impl fmt::Display for UnhealthyReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unlisted { service, why } => write!(f, "Service {service:?} is not registered: {why}"),
            Self::Check { service, check: CheckState { name, health, output, .. } } => {
                let said = output.split_whitespace().collect::<Vec<_>>().join(" ");
                let colon = if said.is_empty() { "" } else { ": " };
                write!(f, "Check `{name}` of service {service:?} is {health}{colon}{said}")
            }
        }
    }
}
