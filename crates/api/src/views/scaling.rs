//! What autoscalers read: policies, counts and events.

use std::collections::BTreeMap;

use drover_model::deployment::AllocHealth;
use drover_model::job::{Group, Scaling, ScalingKind, Settings};
use drover_model::progress::AllocStatus;
use drover_model::scaling::ScalingEvent;
use drover_model::version::Revision;
use drover_model::{EvalId, Index, PolicyId, Timestamp};
use drover_state::{JobRecord, Scalable, State};
use serde::Serialize;

use super::Indexes;
use crate::form::Described;

#[derive(Described, Serialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct ScalingPolicyStub<'a> {
    #[serde(rename = "ID")]
    id: PolicyId,
    /// False too while its job is stopped.
    enabled: bool,
    r#type: ScalingKind,
    target: ScalingTarget<'a>,
    #[serde(flatten)]
    indexes: Indexes,
}

#[derive(Described, Serialize)]
#[serde(rename_all = "PascalCase")]
struct ScalingTarget<'a> {
    namespace: &'a str,
    job: &'a str,
    group: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    task: Option<&'a str>,
}

impl<'a> ScalingPolicyStub<'a> {
    pub(crate) fn new(&Scalable { policy, version, target, scaling }: &Scalable<'a>) -> Self {
        Self {
            id: policy.id,
            enabled: scaling.enabled && !version.stopped,
            r#type: scaling.kind,
            target: ScalingTarget {
                namespace: &version.job.namespace,
                job: &version.job.id,
                group: &target.group,
                task: target.task.as_deref(),
            },
            indexes: Indexes::new(policy.created, policy.modified),
        }
    }
}

#[derive(Described, Serialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct ScalingPolicyView<'a> {
    #[serde(flatten)]
    stub: ScalingPolicyStub<'a>,
    namespace: &'a str,
    min: Option<u32>,
    max: Option<u32>,
    policy: &'a Settings,
}

impl<'a> ScalingPolicyView<'a> {
    pub(crate) fn new(scalable: &Scalable<'a>) -> Self {
        let (Scaling { min, max, policy, .. }, namespace) = (scalable.scaling, &scalable.version.job.namespace);
        Self { stub: ScalingPolicyStub::new(scalable), namespace, min: *min, max: *max, policy }
    }
}

#[derive(Described, Serialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct ScaleStatusView<'a> {
    #[serde(rename = "JobID")]
    job: &'a str,
    namespace: &'a str,
    job_create_index: Index,
    job_modify_index: Revision,
    job_stopped: bool,
    task_groups: BTreeMap<&'a str, GroupScale<'a>>,
}

#[derive(Default, Described, Serialize)]
#[serde(rename_all = "PascalCase")]
struct GroupScale<'a> {
    desired: u32,
    placed: u32,
    running: u32,
    healthy: u32,
    unhealthy: u32,
    events: Option<Vec<ScalingEventView<'a>>>,
}

impl<'a> ScaleStatusView<'a> {
    pub(crate) fn new(state: &'a State, record: &'a JobRecord) -> Self {
        let (job, key) = (record.job(), record.job().key());
        let start = |group: &'a Group| {
            let events = state.scaling_events(&key, &group.name);
            let events = (!events.is_empty()).then(|| events.iter().map(ScalingEventView::new).collect());
            (group.name.as_str(), GroupScale { desired: group.count, events, ..GroupScale::default() })
        };
        let mut task_groups: BTreeMap<_, _> = job.groups.iter().map(start).collect();
        for alloc in state.allocs_of_job(&key).filter(|alloc| alloc.is_live()) {
            let Some(group) = task_groups.get_mut(&*alloc.group) else { continue };
            let verdict = alloc.deployment_status.as_ref().map(|trial| trial.health);
            group.placed += 1;
            group.running += u32::from(alloc.progress.status == AllocStatus::Running);
            group.healthy += u32::from(verdict == Some(AllocHealth::Healthy));
            group.unhealthy += u32::from(verdict == Some(AllocHealth::Unhealthy));
        }
        Self {
            job: &job.id,
            namespace: &job.namespace,
            job_create_index: record.created.index,
            job_modify_index: record.current.revision(),
            job_stopped: record.current.stopped,
            task_groups,
        }
    }
}

#[derive(Described, Serialize)]
#[serde(rename_all = "PascalCase")]
struct ScalingEventView<'a> {
    count: Option<u32>,
    previous_count: u32,
    message: &'a str,
    error: bool,
    meta: &'a Settings,
    #[serde(rename = "EvalID")]
    eval: Option<EvalId>,
    time: Timestamp,
    create_index: Index,
}

impl<'a> ScalingEventView<'a> {
    fn new(ScalingEvent { request, previous_count, eval, created }: &'a ScalingEvent) -> Self {
        Self {
            count: request.count,
            previous_count: *previous_count,
            message: &request.message,
            error: request.is_error,
            meta: &request.meta,
            eval: *eval,
            time: created.at,
            create_index: created.index,
        }
    }
}
