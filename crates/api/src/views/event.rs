//! Events, each with its record in the shape that the record's own endpoint gives.

use drover_model::{Index, Timestamp, Viewer};
use drover_state::{Event, EventKind, EventSubject, State};
use serde::Serialize;
use serde_json::Value;

use super::access::{PolicyView, RoleView, TokenView};
use super::alloc::{AllocStub, Extras};
use super::deployment::DeploymentView;
use super::eval::EvalView;
use super::job::JobView;
use super::node::{NodeView, PoolView};
use super::service::InstanceView;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub(crate) enum Topic {
    Job,
    Allocation,
    Evaluation,
    Deployment,
    Service,
    Node,
    NodePool,
    HostVolume,
    #[serde(rename = "ACLPolicy")]
    Policy,
    #[serde(rename = "ACLRole")]
    Role,
    #[serde(rename = "ACLToken")]
    Token,
}

impl Topic {
    /// With the namespace of the record, if it has one.
    pub(crate) fn of(subject: &EventSubject) -> (Self, Option<&str>) {
        match subject {
            EventSubject::Job(record) => (Self::Job, Some(&record.job().namespace)),
            EventSubject::Alloc(alloc) => (Self::Allocation, Some(&alloc.job.namespace)),
            EventSubject::Deployment(deployment) => (Self::Deployment, Some(&deployment.job.namespace)),
            EventSubject::Eval(eval) => (Self::Evaluation, Some(&eval.job.namespace)),
            EventSubject::Instance(instance) => (Self::Service, Some(&instance.job.namespace)),
            EventSubject::Volume(volume) => (Self::HostVolume, dynamic(volume).map(|it| &*it.namespace)),
            EventSubject::Node(_) => (Self::Node, None),
            EventSubject::Pool(_) => (Self::NodePool, None),
            EventSubject::Policy(_) => (Self::Policy, None),
            EventSubject::Role(_) => (Self::Role, None),
            EventSubject::Token(_) => (Self::Token, None),
        }
    }
}

/// The names by which a reader can ask for a record's events.
#[derive(Default, Serialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Keys {
    key: String,
    filter_keys: Vec<String>,
}

impl Keys {
    pub(crate) fn of(state: &State, subject: &EventSubject) -> Self {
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
            EventSubject::Instance(it) => keys(&it.registration.id, &[&it.job.id, &it.registration.name]),
            EventSubject::Volume(it) => dynamic(it).map(|volume| keys(volume.id, &[&it.1])).unwrap_or_default(),
            EventSubject::Node(node) => keys(node.id(), &[&node.info.name]),
            EventSubject::Pool(pool) => keys(&pool.name, &[]),
            EventSubject::Policy(policy) => keys(&policy.name, &[]),
            EventSubject::Role(role) => keys(role.id, &[&role.name]),
            EventSubject::Token(token) => keys(token.accessor, &[]),
        }
    }

    pub(crate) fn contain(&self, wanted: &str) -> bool {
        self.key == wanted || self.filter_keys.iter().any(|key| key == wanted)
    }
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct EventView<'a> {
    topic: Topic,
    r#type: EventKind,
    #[serde(flatten)]
    keys: Keys,
    namespace: &'a str,
    index: Index,
    time: Timestamp,
    payload: Payload<'a>,
}

#[derive(Serialize)]
struct Payload<'a> {
    #[serde(flatten)]
    record: Record<'a>,
    /// Tells a job that is purged or collected from one that is only stopped.
    #[serde(rename = "Deleted", skip_serializing_if = "std::ops::Not::not")]
    deleted: bool,
}

#[derive(Serialize)]
#[allow(clippy::large_enum_variant, reason = "one is made at a time, and written at once")]
enum Record<'a> {
    Job(JobView<'a>),
    Allocation(AllocStub<'a>),
    Deployment(DeploymentView<'a>),
    Evaluation(EvalView<'a>),
    Service(InstanceView<'a>),
    Node(NodeView<'a>),
    NodePool(PoolView<'a>),
    Volume(Option<Value>),
    #[serde(rename = "ACLPolicy")]
    Policy(PolicyView<'a>),
    #[serde(rename = "ACLRole")]
    Role(RoleView<'a>),
    #[serde(rename = "ACLToken")]
    Token(TokenView<'a>),
}

impl<'a> EventView<'a> {
    /// `state` is a later one, and gives only what the record refers to, such as its node's name.
    pub(crate) fn new(state: &'a State, Event { index, at, kind, subject }: &'a Event, viewer: &dyn Viewer) -> Self {
        let ((topic, namespace), deleted) = (Topic::of(subject), *kind == EventKind::JobRemoved);
        let record = match subject {
            EventSubject::Job(record) => Record::Job(JobView::new(&record.current, (!deleted).then_some(record))),
            EventSubject::Alloc(alloc) => {
                Record::Allocation(AllocStub::new(state, alloc, Extras { resources: true, task_states: true }))
            }
            EventSubject::Deployment(deployment) => Record::Deployment(DeploymentView::new(state, deployment, viewer)),
            EventSubject::Eval(eval) => Record::Evaluation(EvalView::new(state, eval, viewer)),
            EventSubject::Instance(instance) => Record::Service(InstanceView::new(state, instance)),
            EventSubject::Volume(volume) => Record::Volume(
                super::volume::HostVolumeView::of_event(&volume.0, &volume.1).map(|it| serde_json::json!(it)),
            ),
            EventSubject::Node(node) => Record::Node(NodeView::new(node, viewer)),
            EventSubject::Pool(pool) => Record::NodePool(PoolView::new(pool)),
            EventSubject::Policy(policy) => Record::Policy(PolicyView::full(policy)),
            EventSubject::Role(role) => Record::Role(RoleView::new(role)),
            EventSubject::Token(token) => Record::Token(TokenView::new(state, token, None)),
        };
        Self {
            topic,
            r#type: *kind,
            keys: Keys::of(state, subject),
            namespace: namespace.unwrap_or_default(),
            index: *index,
            time: *at,
            payload: Payload { record, deleted },
        }
    }
}

fn dynamic(
    (node, name): &(std::sync::Arc<drover_model::node::Node>, String),
) -> Option<&drover_model::volume::Dynamic> {
    node.info.volumes.get(name)?.dynamic.as_ref()
}
