//! drover's own service catalog, and the checks of allocations.

use std::collections::BTreeSet;
use std::sync::Arc;

use drover_model::alloc::service::Health;
use drover_model::job::OnUpdate;
use drover_model::{AllocId, Index, NodeId};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::encoding::{or_empty, string_enum};

/// The services of one namespace.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct NamespaceServices {
    pub namespace: Arc<str>,
    #[serde(deserialize_with = "or_empty")]
    pub services: Vec<ServiceStub>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct ServiceStub {
    pub service_name: String,
    /// Those of all its instances.
    #[serde(deserialize_with = "or_empty")]
    pub tags: BTreeSet<String>,
}

string_enum! {
    #[derive(Default)]
    pub enum HealthFilter {
        #[default]
        Passing = "passing",
        Any = "any",
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ServiceQuery {
    pub health: HealthFilter,
    /// `NUMBER|KEY`: that many instances, chosen by rendezvous hashing of the key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub choose: Option<String>,
}

/// One instance of a service.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct ServiceRegistration {
    #[serde(rename = "ID")]
    pub id: String,
    pub service_name: String,
    pub namespace: Arc<str>,
    #[serde(rename = "NodeID")]
    pub node_id: NodeId,
    pub datacenter: String,
    #[serde(rename = "JobID")]
    pub job_id: Arc<str>,
    #[serde(rename = "AllocID")]
    pub alloc_id: AllocId,
    #[serde(deserialize_with = "or_empty")]
    pub tags: Vec<String>,
    pub address: String,
    pub port: u16,
    #[serde(default)]
    pub health: Health,
    pub create_index: Index,
    pub modify_index: Index,
}

string_enum! {
    pub enum CheckMode {
        Healthiness = "healthiness",
        /// The check does not hold up a deployment.
        Readiness = "readiness",
    }
}

string_enum! {
    pub enum CheckStatus {
        Success = "success",
        Pending = "pending",
        Failure = "failure",
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Check {
    #[serde(rename = "ID")]
    pub id: String,
    pub check: String,
    /// The allocation's name.
    pub group: String,
    #[serde(default)]
    pub task: String,
    pub service: String,
    pub mode: CheckMode,
    /// Finer than `Mode`, which does not say whether a warning holds up a deployment.
    #[serde(default)]
    pub on_update: OnUpdate,
    pub status: CheckStatus,
    /// Finer than `Status`, which has no warning.
    #[serde(default)]
    pub health: Health,
    pub output: String,
    /// In seconds since the Unix epoch.
    pub timestamp: u64,
}
