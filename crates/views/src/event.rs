//! Events, each with its record in the shape that the record's own endpoint gives.

use std::sync::Arc;

use drover_model::Viewer;
use drover_model::node::Node;
use drover_model::volume::Dynamic;
use drover_state::{EventKind, EventSubject, State};
use drover_wire::event::{Event, EventPayload, EventRecord, EventType, Topic};

use crate::{acl, alloc, deployment, eval, job, node, service, volume};

/// The topic of an event, and the namespace of its record if that has one.
pub fn topic(subject: &EventSubject) -> (Topic, Option<&str>) {
    match subject {
        EventSubject::Job(record) => (Topic::Job, Some(&record.job().namespace)),
        EventSubject::Alloc(alloc) => (Topic::Allocation, Some(&alloc.job.namespace)),
        EventSubject::Deployment(deployment) => (Topic::Deployment, Some(&deployment.job.namespace)),
        EventSubject::Eval(eval) => (Topic::Evaluation, Some(&eval.job.namespace)),
        EventSubject::Instance(instance) => (Topic::Service, Some(&instance.job.namespace)),
        EventSubject::Volume(volume) => (Topic::HostVolume, dynamic(volume).map(|volume| &*volume.namespace)),
        EventSubject::Node(_) => (Topic::Node, None),
        EventSubject::Pool(_) => (Topic::NodePool, None),
        EventSubject::Policy(_) => (Topic::AclPolicy, None),
        EventSubject::Role(_) => (Topic::AclRole, None),
        EventSubject::Token(_) => (Topic::AclToken, None),
    }
}

/// The names by which a reader can ask for a record's events.
#[derive(Default)]
pub struct Keys {
    key: String,
    filter_keys: Vec<String>,
}

impl Keys {
    pub fn of(state: &State, subject: &EventSubject) -> Self {
        fn keys(key: impl ToString, more: &[&str]) -> Keys {
            Keys { key: key.to_string(), filter_keys: more.iter().map(|&key| key.to_owned()).collect() }
        }
        match subject {
            EventSubject::Job(record) => keys(&record.job().id, &[]),
            EventSubject::Alloc(alloc) => match state.deployment_of(alloc) {
                Some(deployment) => keys(alloc.id, &[&alloc.job.id, &deployment.id.to_string()]),
                None => keys(alloc.id, &[&alloc.job.id]),
            },
            EventSubject::Deployment(deployment) => keys(deployment.id, &[&deployment.job.id]),
            EventSubject::Eval(eval) => keys(eval.id, &[&eval.job.id]),
            EventSubject::Instance(instance) => {
                keys(&instance.registration.id, &[&instance.job.id, &instance.registration.name])
            }
            EventSubject::Volume(volume) => {
                dynamic(volume).map(|dynamic| keys(dynamic.id, &[&volume.1])).unwrap_or_default()
            }
            EventSubject::Node(node) => keys(node.id(), &[&node.info.name]),
            EventSubject::Pool(pool) => keys(&pool.name, &[]),
            EventSubject::Policy(policy) => keys(&policy.name, &[]),
            EventSubject::Role(role) => keys(role.id, &[&role.name]),
            EventSubject::Token(token) => keys(token.accessor, &[]),
        }
    }

    pub fn contain(&self, wanted: &str) -> bool {
        self.key == wanted || self.filter_keys.iter().any(|key| key == wanted)
    }
}

/// `state` is later than the event, and gives only what the record refers to, such as its node's name.
pub fn full(state: &State, event: &drover_state::Event, viewer: &dyn Viewer) -> Event {
    let deleted = event.kind == EventKind::JobRemoved;
    let record = match &event.subject {
        EventSubject::Job(record) => EventRecord::Job(job::version(&record.current, (!deleted).then_some(record))),
        EventSubject::Alloc(record) => EventRecord::Allocation(alloc::stub(state, record, alloc::Parts::ALL)),
        EventSubject::Deployment(record) => EventRecord::Deployment(deployment::full(state, record, viewer)),
        EventSubject::Eval(record) => EventRecord::Evaluation(eval::full(state, record, viewer)),
        EventSubject::Instance(record) => EventRecord::Service(service::registration(state, record)),
        EventSubject::Volume(record) => EventRecord::Volume(volume::as_described(&record.0, &record.1)),
        EventSubject::Node(record) => EventRecord::Node(node::full(record, viewer)),
        EventSubject::Pool(record) => EventRecord::NodePool(node::pool(record)),
        EventSubject::Policy(record) => EventRecord::AclPolicy(acl::policy(record)),
        EventSubject::Role(record) => EventRecord::AclRole(acl::role(record)),
        EventSubject::Token(record) => EventRecord::AclToken(acl::token(state, record, None)),
    };
    let (topic, namespace) = topic(&event.subject);
    let Keys { key, filter_keys } = Keys::of(state, &event.subject);
    Event {
        topic,
        kind: event_type(event.kind),
        key,
        filter_keys,
        namespace: namespace.unwrap_or_default().to_owned(),
        index: event.index,
        time: event.at,
        payload: EventPayload { record, deleted },
    }
}

fn event_type(kind: EventKind) -> EventType {
    match kind {
        EventKind::JobStopped | EventKind::JobRemoved => EventType::JobDeregistered,
        EventKind::AllocationPlaced => EventType::PlanResult,
        EventKind::JobRegistered => EventType::JobRegistered,
        EventKind::JobStatusUpdate => EventType::JobStatusUpdate,
        EventKind::AllocationUpdated => EventType::AllocationUpdated,
        EventKind::AllocationUpdateDesiredStatus => EventType::AllocationUpdateDesiredStatus,
        EventKind::DeploymentStatusUpdate => EventType::DeploymentStatusUpdate,
        EventKind::DeploymentAllocHealth => EventType::DeploymentAllocHealth,
        EventKind::DeploymentPromotion => EventType::DeploymentPromotion,
        EventKind::EvaluationUpdated => EventType::EvaluationUpdated,
        EventKind::NodeRegistration => EventType::NodeRegistration,
        EventKind::NodeEvent => EventType::NodeEvent,
        EventKind::NodeEligibility => EventType::NodeEligibility,
        EventKind::NodeDrain => EventType::NodeDrain,
        EventKind::NodeDeregistration => EventType::NodeDeregistration,
        EventKind::NodePoolUpserted => EventType::NodePoolUpserted,
        EventKind::NodePoolDeleted => EventType::NodePoolDeleted,
        EventKind::HostVolumeRegistered => EventType::HostVolumeRegistered,
        EventKind::HostVolumeDeleted => EventType::HostVolumeDeleted,
        EventKind::ServiceRegistration => EventType::ServiceRegistration,
        EventKind::ServiceDeregistration => EventType::ServiceDeregistration,
        EventKind::PolicyUpserted => EventType::AclPolicyUpserted,
        EventKind::PolicyDeleted => EventType::AclPolicyDeleted,
        EventKind::RoleUpserted => EventType::AclRoleUpserted,
        EventKind::RoleDeleted => EventType::AclRoleDeleted,
        EventKind::TokenUpserted => EventType::AclTokenUpserted,
        EventKind::TokenDeleted => EventType::AclTokenDeleted,
    }
}

fn dynamic((node, name): &(Arc<Node>, String)) -> Option<&Dynamic> {
    node.info.volumes.get(name)?.dynamic.as_ref()
}
