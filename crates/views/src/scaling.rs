//! What autoscalers read: policies, counts and events.

use std::collections::BTreeMap;

use drover_model::alloc::progress::AllocStatus;
use drover_model::deployment::AllocHealth;
use drover_state::{JobRecord, Scalable, State};
use drover_wire::scaling::{
    GroupScaleStatus, ScaleStatus, ScalingEvent, ScalingPolicy, ScalingPolicyStub, ScalingTarget,
};

pub fn policy_stub(&Scalable { policy, version, target, scaling }: &Scalable<'_>) -> ScalingPolicyStub {
    ScalingPolicyStub {
        id: policy.id,
        enabled: scaling.enabled && !version.stopped,
        kind: scaling.kind,
        target: ScalingTarget {
            namespace: version.job.namespace.clone(),
            job: version.job.id.clone(),
            group: target.group.clone(),
            task: target.task.clone(),
        },
        create_index: policy.created.index,
        modify_index: policy.modified.index,
    }
}

pub fn policy(scalable: &Scalable<'_>) -> ScalingPolicy {
    ScalingPolicy {
        stub: policy_stub(scalable),
        namespace: scalable.version.job.namespace.clone(),
        min: scalable.scaling.min,
        max: scalable.scaling.max,
        policy: scalable.scaling.policy.clone(),
    }
}

pub fn status(state: &State, record: &JobRecord) -> ScaleStatus {
    let job = record.job();
    let key = job.key();
    let mut task_groups = BTreeMap::new();
    for group in &job.groups {
        let events = state.scaling_events(&key, &group.name).iter().map(event).collect();
        task_groups.insert(
            group.name.clone(),
            GroupScaleStatus { desired: group.count, events, ..GroupScaleStatus::default() },
        );
    }
    for alloc in state.allocs_of_job(&key).filter(|alloc| alloc.is_live()) {
        let Some(group) = task_groups.get_mut(&*alloc.group) else { continue };
        let health = alloc.deployment_status.map(|status| status.health);
        group.placed += 1;
        group.running += u32::from(alloc.progress.status == AllocStatus::Running);
        group.healthy += u32::from(health == Some(AllocHealth::Healthy));
        group.unhealthy += u32::from(health == Some(AllocHealth::Unhealthy));
    }
    ScaleStatus {
        job_id: job.id.clone(),
        namespace: job.namespace.clone(),
        job_create_index: record.created.index,
        job_modify_index: record.current.revision(),
        job_stopped: record.current.stopped,
        task_groups,
    }
}

fn event(event: &drover_model::scaling::ScalingEvent) -> ScalingEvent {
    ScalingEvent {
        count: event.request.count,
        previous_count: event.previous_count,
        message: event.request.message.clone(),
        error: event.request.is_error,
        meta: event.request.meta.clone(),
        eval_id: event.eval,
        time: event.created.at,
        create_index: event.created.index,
    }
}
