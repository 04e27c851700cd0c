//! Service instances and checks.

use drover_model::alloc::Alloc;
use drover_model::job::OnUpdate;
use drover_model::service::{CheckState, Health, Registration};
use drover_model::{AllocId, NodeId, Timestamp};
use drover_state::{Instance, State};
use serde::Serialize;

use super::Indexes;
use crate::form::Described;

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct InstanceView<'a> {
    #[serde(rename = "ID")]
    id: &'a str,
    service_name: &'a str,
    namespace: &'a str,
    #[serde(rename = "NodeID")]
    node: NodeId,
    datacenter: &'a str,
    #[serde(rename = "JobID")]
    job: &'a str,
    #[serde(rename = "AllocID")]
    alloc: AllocId,
    tags: &'a [String],
    address: &'a str,
    port: u16,
    health: Health,
    #[serde(flatten)]
    indexes: Indexes,
}

impl<'a> InstanceView<'a> {
    pub(crate) fn new(state: &'a State, instance: &'a Instance) -> Self {
        let Registration { id, name, endpoint, .. } = &instance.registration;
        Self {
            id,
            service_name: name,
            namespace: &instance.job.namespace,
            node: instance.node,
            datacenter: state.node(instance.node).map_or("", |node| &node.info.datacenter),
            job: &instance.job.id,
            alloc: instance.alloc,
            tags: &endpoint.tags,
            address: &endpoint.address,
            port: endpoint.port,
            health: instance.registration.health(),
            indexes: Indexes::new(instance.created, instance.modified),
        }
    }
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct CheckView<'a> {
    #[serde(rename = "ID")]
    id: &'a str,
    check: &'a str,
    group: String,
    task: &'a str,
    service: &'a str,
    mode: &'static str,
    status: &'static str,
    health: Health,
    output: &'a str,
    /// In seconds.
    timestamp: u64,
}

impl<'a> CheckView<'a> {
    pub(crate) fn new(alloc: &Alloc, service: &'a Registration, check: &'a CheckState) -> Self {
        Self {
            id: &check.id,
            check: &check.name,
            group: alloc.name(),
            task: service.task.as_deref().unwrap_or_default(),
            service: &service.name,
            mode: if check.on_update == OnUpdate::Ignore { "readiness" } else { "healthiness" },
            status: match check.health {
                Health::Passing => "success",
                Health::Pending => "pending",
                Health::Warning | Health::Failing => "failure",
            },
            health: check.health,
            output: &check.output,
            timestamp: check.probed.max(check.since).since(Timestamp(0)).as_secs(),
        }
    }
}
