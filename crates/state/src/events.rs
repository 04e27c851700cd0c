//! The events of a command, for the event stream. An event only points at a record, so it is cheap to make.

use std::collections::BTreeMap;
use std::sync::Arc;

use drover_model::acl::{Policy, Role, Token};
use drover_model::alloc::Alloc;
use drover_model::deployment::Deployment;
use drover_model::eval::Eval;
use drover_model::node::{Node, NodePool};
use drover_model::version::Revision;
use drover_model::{DeploymentId, Index, JobKey, Timestamp};
use serde::Serialize;

use crate::{Instance, JobRecord, JobStatus, Stamped, Txn};

/// One entry of the event stream.
#[derive(Debug, Clone, PartialEq)]
pub struct Event {
    pub index: Index,
    pub at: Timestamp,
    pub kind: EventKind,
    pub subject: EventSubject,
}

/// The `Type` of an event in Nomad's event stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum EventKind {
    JobRegistered,
    JobStatusUpdate,
    #[serde(rename = "JobDeregistered")]
    JobStopped,
    #[serde(rename = "JobDeregistered")]
    JobRemoved,
    #[serde(rename = "PlanResult")]
    AllocationPlaced,
    AllocationUpdated,
    AllocationUpdateDesiredStatus,
    DeploymentStatusUpdate,
    DeploymentAllocHealth,
    DeploymentPromotion,
    EvaluationUpdated,
    NodeRegistration,
    NodeEvent,
    NodeEligibility,
    NodeDrain,
    NodeDeregistration,
    NodePoolUpserted,
    NodePoolDeleted,
    HostVolumeRegistered,
    HostVolumeDeleted,
    ServiceRegistration,
    ServiceDeregistration,
    #[serde(rename = "ACLPolicyUpserted")]
    PolicyUpserted,
    #[serde(rename = "ACLPolicyDeleted")]
    PolicyDeleted,
    #[serde(rename = "ACLRoleUpserted")]
    RoleUpserted,
    #[serde(rename = "ACLRoleDeleted")]
    RoleDeleted,
    #[serde(rename = "ACLTokenUpserted")]
    TokenUpserted,
    #[serde(rename = "ACLTokenDeleted")]
    TokenDeleted,
}

/// The record as the command left it, or as it was before it was removed.
#[derive(Debug, Clone, PartialEq)]
pub enum EventSubject {
    Job(Arc<JobRecord>),
    Alloc(Arc<Alloc>),
    Deployment(Arc<Deployment>),
    Eval(Arc<Eval>),
    Node(Arc<Node>),
    Pool(Arc<NodePool>),
    /// A node, and the name of one of its dynamic volumes.
    Volume(Arc<(Arc<Node>, String)>),
    Instance(Arc<Instance>),
    Policy(Arc<Stamped<Policy>>),
    Role(Arc<Stamped<Role>>),
    Token(Arc<Stamped<Token>>),
}

/// The events of one command.
#[derive(Default)]
pub(crate) struct EventBuffer {
    events: Vec<Event>,
    /// Each job's version and status before the command first touched it. Most touches only change a count, and emit
    /// nothing.
    jobs: BTreeMap<JobKey, Option<(Revision, JobStatus)>>,
    /// The position in `events` of each deployment's latest event.
    deployments: BTreeMap<DeploymentId, usize>,
}

impl Txn<'_> {
    pub(crate) fn emit(&mut self, kind: EventKind, subject: EventSubject) {
        self.event_buffer.events.push(Event { index: self.now.index, at: self.now.at, kind, subject });
    }

    /// Call this before a job's record is created or changed.
    pub(crate) fn watch_job(&mut self, key: &JobKey) {
        if !self.event_buffer.jobs.contains_key(key) {
            let before = self.state.job(key).map(|record| (record.current.revision(), record.status()));
            self.event_buffer.jobs.insert(key.clone(), before);
        }
    }

    /// The jobs that the command has touched so far, each with its previous status unless it is new.
    pub(crate) fn touched_jobs(&self) -> impl Iterator<Item = (&JobKey, Option<JobStatus>)> {
        self.event_buffer.jobs.iter().map(|(key, before)| (key, before.map(|(_, status)| status)))
    }

    /// The job's status before the command, or `None` if the job is new or has not been touched.
    pub(crate) fn status_before(&self, key: &JobKey) -> Option<JobStatus> {
        self.event_buffer.jobs.get(key)?.map(|(_, status)| status)
    }

    pub(crate) fn emit_alloc_event(&mut self, before: Option<&Alloc>, after: &Arc<Alloc>) {
        let kind = match before {
            None => EventKind::AllocationPlaced,
            Some(before) if before.stop != after.stop => EventKind::AllocationUpdateDesiredStatus,
            Some(_) => EventKind::AllocationUpdated,
        };
        self.emit(kind, EventSubject::Alloc(after.clone()));
    }

    /// A command may update one deployment thousands of times, so consecutive events of one kind are merged.
    pub(crate) fn emit_deployment_event(&mut self, before: Option<&Deployment>, after: &Arc<Deployment>) {
        let promoted = |deployment: &Deployment| deployment.groups.values().filter(|group| group.promoted).count();
        let judged = |deployment: &Deployment| {
            deployment.groups.values().map(|group| group.healthy + group.unhealthy).sum::<u32>()
        };
        let kind = match before.filter(|before| before.phase == after.phase) {
            Some(before) if promoted(before) != promoted(after) => EventKind::DeploymentPromotion,
            Some(before) if judged(before) != judged(after) => EventKind::DeploymentAllocHealth,
            _ => EventKind::DeploymentStatusUpdate,
        };
        let EventBuffer { events, deployments, .. } = &mut self.event_buffer;
        match deployments.get(&after.id).map(|&position| &mut events[position]) {
            Some(out) if out.kind == kind => out.subject = EventSubject::Deployment(after.clone()),
            _ => {
                deployments.insert(after.id, events.len());
                self.emit(kind, EventSubject::Deployment(after.clone()));
            }
        }
    }

    pub(crate) fn emit_node_event(&mut self, before: Option<&Arc<Node>>, after: &Arc<Node>) {
        let kind = match before {
            None => EventKind::NodeRegistration,
            Some(before) if before.drain != after.drain => EventKind::NodeDrain,
            Some(before) if before.eligible != after.eligible => EventKind::NodeEligibility,
            Some(_) => EventKind::NodeEvent,
        };
        self.emit(kind, EventSubject::Node(after.clone()));
        for (name, volume) in after.info.volumes.iter().filter(|(_, volume)| volume.dynamic.is_some()) {
            if before.and_then(|before| before.info.volumes.get(name)) != Some(volume) {
                self.emit(
                    EventKind::HostVolumeRegistered,
                    EventSubject::Volume(Arc::new((after.clone(), name.clone()))),
                );
            }
        }
        let Some(before) = before else { return };
        for (name, volume) in &before.info.volumes {
            if volume.dynamic.is_some() && !after.info.volumes.contains_key(name) {
                self.emit(EventKind::HostVolumeDeleted, EventSubject::Volume(Arc::new((before.clone(), name.clone()))));
            }
        }
    }

    /// Appends the command's events to `out`. A new version comes before its effects, and a new status after its cause.
    pub(crate) fn flush_events(&mut self, out: &mut Vec<Event>) {
        let EventBuffer { mut events, jobs, .. } = std::mem::take(&mut self.event_buffer);
        for (key, before) in jobs {
            let Some(record) = self.state.job(&key) else { continue };
            let event = |kind| Event {
                index: self.now.index,
                at: self.now.at,
                kind,
                subject: EventSubject::Job(record.clone()),
            };
            match before.filter(|&(revision, _)| revision == record.current.revision()) {
                None if record.current.stopped => out.push(event(EventKind::JobStopped)),
                None => out.push(event(EventKind::JobRegistered)),
                Some((_, status)) if status != record.status() => events.push(event(EventKind::JobStatusUpdate)),
                Some(_) => {}
            }
        }
        out.append(&mut events);
    }
}
