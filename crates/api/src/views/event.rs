//! Events, each with its record in the shape that the record's own endpoint gives.

use drover_model::{Index, Timestamp, Viewer};
use drover_state::{Event, EventKind, State, Subject};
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
    pub(crate) fn of(subject: &Subject) -> (Self, Option<&str>) {
        match subject {
            Subject::Job(record) => (Self::Job, Some(&record.job().namespace)),
            Subject::Alloc(alloc) => (Self::Allocation, Some(&alloc.job.namespace)),
            Subject::Deployment(deployment) => (Self::Deployment, Some(&deployment.job.namespace)),
            Subject::Eval(eval) => (Self::Evaluation, Some(&eval.job.namespace)),
            Subject::Instance(instance) => (Self::Service, Some(&instance.job.namespace)),
            Subject::Volume(volume) => (Self::HostVolume, dynamic(volume).map(|it| &*it.namespace)),
            Subject::Node(_) => (Self::Node, None),
            Subject::Pool(_) => (Self::NodePool, None),
            Subject::Policy(_) => (Self::Policy, None),
            Subject::Role(_) => (Self::Role, None),
            Subject::Token(_) => (Self::Token, None),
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
    pub(crate) fn of(state: &State, subject: &Subject) -> Self {
        fn keys(key: impl ToString, more: &[&str]) -> Keys {
            Keys { key: key.to_string(), filter_keys: more.iter().map(|&key| key.to_owned()).collect() }
        }
        match subject {
            Subject::Job(record) => keys(&record.job().id, &[]),
            Subject::Alloc(alloc) => match state.deployment_of(alloc) {
                Some(deployment) => keys(alloc.id, &[&alloc.job.id, &deployment.id.to_string()]),
                None => keys(alloc.id, &[&alloc.job.id]),
            },
            Subject::Deployment(deployment) => keys(deployment.id, &[&deployment.job.id]),
            Subject::Eval(eval) => keys(eval.id, &[&eval.job.id]),
            Subject::Instance(it) => keys(&it.registration.id, &[&it.job.id, &it.registration.name]),
            Subject::Volume(it) => dynamic(it).map(|volume| keys(volume.id, &[&it.1])).unwrap_or_default(),
            Subject::Node(node) => keys(node.id(), &[&node.info.name]),
            Subject::Pool(pool) => keys(&pool.name, &[]),
            Subject::Policy(policy) => keys(&policy.name, &[]),
            Subject::Role(role) => keys(role.id, &[&role.name]),
            Subject::Token(token) => keys(token.accessor, &[]),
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
            Subject::Job(record) => Record::Job(JobView::new(&record.current, (!deleted).then_some(record))),
            Subject::Alloc(alloc) => {
                Record::Allocation(AllocStub::new(state, alloc, Extras { resources: true, task_states: true }))
            }
            Subject::Deployment(deployment) => Record::Deployment(DeploymentView::new(state, deployment, viewer)),
            Subject::Eval(eval) => Record::Evaluation(EvalView::new(state, eval, viewer)),
            Subject::Instance(instance) => Record::Service(InstanceView::new(state, instance)),
            Subject::Volume(volume) => Record::Volume(
                super::volume::HostVolumeView::of_event(&volume.0, &volume.1).map(|it| serde_json::json!(it)),
            ),
            Subject::Node(node) => Record::Node(NodeView::new(node, viewer)),
            Subject::Pool(pool) => Record::NodePool(PoolView::new(pool)),
            Subject::Policy(policy) => Record::Policy(PolicyView::full(policy)),
            Subject::Role(role) => Record::Role(RoleView::new(role)),
            Subject::Token(token) => Record::Token(TokenView::new(state, token, None)),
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
