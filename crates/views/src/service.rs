//! Service instances and checks.

use std::collections::BTreeMap;

use drover_model::Timestamp;
use drover_model::alloc::Alloc;
use drover_model::alloc::service::{CheckState, Health, Registration};
use drover_model::job::OnUpdate;
use drover_state::{Instance, State};
use drover_wire::service::{Check, CheckMode, CheckStatus, ServiceRegistration};

pub fn registration(state: &State, instance: &Instance) -> ServiceRegistration {
    let Registration { id, name, endpoint, .. } = &instance.registration;
    ServiceRegistration {
        id: id.clone(),
        service_name: name.clone(),
        namespace: instance.job.namespace.clone(),
        node_id: instance.node,
        datacenter: state.node(instance.node).map(|node| node.info.datacenter.clone()).unwrap_or_default(),
        job_id: instance.job.id.clone(),
        alloc_id: instance.alloc,
        tags: endpoint.tags.clone(),
        address: endpoint.address.clone(),
        port: endpoint.port,
        health: instance.registration.health(),
        create_index: instance.created.index,
        modify_index: instance.modified.index,
    }
}

/// The checks of an allocation's `services`, by id.
pub fn checks(alloc: &Alloc, services: &[Registration]) -> BTreeMap<String, Check> {
    let states = services.iter().flat_map(|service| service.checks.iter().map(move |state| (service, state)));
    states.map(|(service, state)| (state.id.clone(), check(alloc, service, state))).collect()
}

fn check(alloc: &Alloc, service: &Registration, state: &CheckState) -> Check {
    Check {
        id: state.id.clone(),
        check: state.name.clone(),
        group: alloc.name(),
        task: crate::text_or_empty(service.task.as_deref()),
        service: service.name.clone(),
        mode: if state.on_update == OnUpdate::Ignore { CheckMode::Readiness } else { CheckMode::Healthiness },
        on_update: state.on_update,
        status: match state.health {
            Health::Passing => CheckStatus::Success,
            Health::Pending => CheckStatus::Pending,
            Health::Warning | Health::Failing => CheckStatus::Failure,
        },
        health: state.health,
        output: state.output.clone(),
        timestamp: state.probed.max(state.since).since(Timestamp(0)).as_secs(),
    }
}
