//! Allocations, their tasks, and what has happened to those.

use std::collections::BTreeMap;

use drover_model::alloc::event::{self, Exit, TaskEventKind};
use drover_model::alloc::progress;
use drover_model::alloc::{Alloc, StopCause};
use drover_model::deployment::AllocHealth;
use drover_model::job::Nanos;
use drover_model::{AllocId, NodeId};
use drover_state::State;
use drover_wire::Time;
use drover_wire::alloc::{
    AllocDeploymentStatus, AllocStub, Allocation, DesiredStatus, DesiredTransition, RescheduleEvent, RescheduleTracker,
    TaskEvent, TaskState,
};
use drover_wire::eval::AllocMetrics;

use crate::{resources, text_or_empty};

/// The optional parts of an allocation's entry in a list.
#[derive(Clone, Copy)]
pub struct Parts {
    pub resources: bool,
    pub task_states: bool,
}

impl Parts {
    pub const NONE: Self = Self { resources: false, task_states: false };
    pub const ALL: Self = Self { resources: true, task_states: true };
}

pub fn stub(state: &State, alloc: &Alloc, parts: Parts) -> AllocStub {
    let version = state.version(alloc.revision);
    let group = version.filter(|_| parts.resources).and_then(|version| version.job.group(&alloc.group));
    let (desired_status, preempted_by_allocation) = match alloc.stop {
        None => (DesiredStatus::Run, None),
        Some(StopCause::Preempted { by }) => (DesiredStatus::Evict, Some(by)),
        Some(_) => (DesiredStatus::Stop, None),
    };
    let task_states = || alloc.progress.tasks.iter().map(|task| (task.name.clone(), task_state(task))).collect();
    let hold = text_or_empty(alloc.progress.blocker.as_deref());
    AllocStub {
        id: alloc.id,
        name: alloc.name(),
        namespace: alloc.job.namespace.clone(),
        job_id: alloc.job.id.clone(),
        job_type: version.map(|version| version.job.kind),
        job_version: version.map(|version| version.number),
        task_group: alloc.group.clone(),
        eval_id: alloc.eval,
        node_id: alloc.node,
        node_name: state.node(alloc.node).map(|node| node.info.name.clone()).unwrap_or_default(),
        desired_status,
        desired_description: text_or_empty(alloc.stop),
        desired_transition: DesiredTransition { migrate: (alloc.stop == Some(StopCause::Drained)).then_some(true) },
        client_status: alloc.progress.status,
        client_description: hold.clone(),
        hold,
        task_states: parts.task_states.then(task_states),
        allocated_resources: group.map(|group| resources::allocated(alloc, group)),
        next_allocation: alloc.next,
        preempted_by_allocation,
        reschedule_tracker: reschedule_tracker(alloc),
        deployment_id: state.deployment_of(alloc).map(|deployment| deployment.id),
        deployment_status: deployment_status(alloc),
        followup_eval_id: None,
        create_index: alloc.created.index,
        modify_index: alloc.modified.index,
        create_time: alloc.created.at,
        modify_time: alloc.modified.at,
    }
}

/// The preempted allocations of one node, by the allocation that preempted them.
pub struct Preemptions(BTreeMap<AllocId, Vec<AllocId>>);

impl Preemptions {
    pub fn on(state: &State, node: NodeId) -> Self {
        let mut preempted = BTreeMap::<_, Vec<_>>::new();
        for alloc in state.allocs_on_node(node) {
            if let Some(StopCause::Preempted { by }) = alloc.stop {
                preempted.entry(by).or_default().push(alloc.id);
            }
        }
        Self(preempted)
    }
}

pub fn full(state: &State, alloc: &Alloc) -> Allocation {
    full_with(state, alloc, &Preemptions::on(state, alloc.node))
}

/// For many allocations of one node, whose preemptions are found only once.
pub fn full_with(state: &State, alloc: &Alloc, preemptions: &Preemptions) -> Allocation {
    let stub = stub(state, alloc, Parts::ALL);
    let allocated = stub.allocated_resources.as_ref();
    let record = state.job(&alloc.job).filter(|record| record.owns(alloc)).map(|record| &**record);
    Allocation {
        job: state.version(alloc.revision).map(|version| crate::job::version(version, record)),
        previous_allocation: alloc.previous,
        preempted_allocations: preemptions.0.get(&alloc.id).cloned().unwrap_or_default(),
        resources: allocated.map(|allocated| resources::flat_total(alloc, allocated)),
        task_resources: allocated.map(resources::flat_by_task),
        // The scheduler looks a node up in an index, and scores no others.
        metrics: AllocMetrics { nodes_evaluated: 1, ..AllocMetrics::default() },
        stub,
    }
}

fn reschedule_tracker(alloc: &Alloc) -> Option<RescheduleTracker> {
    let events = alloc.reschedules.iter().map(|event| RescheduleEvent {
        reschedule_time: event.at,
        prev_alloc_id: event.alloc,
        prev_node_id: event.node,
        delay: Nanos(event.delay),
    });
    (!alloc.reschedules.is_empty()).then(|| RescheduleTracker { events: events.collect() })
}

/// `None` until the allocation's health is known, unless it is a canary.
fn deployment_status(alloc: &Alloc) -> Option<AllocDeploymentStatus> {
    let status = alloc.deployment_status?;
    let healthy = (status.health != AllocHealth::Pending).then_some(status.health == AllocHealth::Healthy);
    let canary = alloc.is_canary();
    (healthy.is_some() || canary).then_some(AllocDeploymentStatus {
        healthy,
        canary,
        timestamp: Time(status.since),
        modify_index: alloc.modified.index,
    })
}

fn task_state(task: &progress::TaskState) -> TaskState {
    TaskState {
        state: task.phase,
        failed: task.failed,
        restarts: task.restarts,
        last_restart: task.last_restart.map(Time),
        started_at: task.started.map(Time),
        finished_at: task.finished.map(Time),
        events: task.events.iter().map(task_event).collect(),
    }
}

fn task_event(event: &event::TaskEvent) -> TaskEvent {
    let mut view = TaskEvent {
        kind: event.kind.type_name().into(),
        time: event.at,
        display_message: event.kind.to_string(),
        fails_task: event.kind.fails_task(),
        exit_code: 0,
        signal: 0,
        details: BTreeMap::new(),
    };
    if let TaskEventKind::Terminated(exit) = event.kind {
        view.exit_code = exit.code();
        if let Exit::Signal(signal) = exit {
            view.signal = signal;
        }
        view.details = BTreeMap::from([
            ("exit_code".into(), view.exit_code.to_string()),
            ("oom_killed".into(), (exit == Exit::OutOfMemory).to_string()),
            ("signal".into(), view.signal.to_string()),
        ]);
    }
    view
}
