//! Allocations, their tasks, and what has happened to those.

use std::collections::BTreeMap;

use drover_model::alloc::{Alloc, RescheduleEvent, StopCause};
use drover_model::event::{Exit, TaskEvent, TaskEventKind};
use drover_model::job::JobKind;
use drover_model::progress::{AllocStatus, StartBlocker, TaskPhase, TaskState};
use drover_model::{AllocId, DeploymentId, EvalId, Index, NodeId, Timestamp};
use drover_state::State;
use serde::Serialize;

use super::deployment::TrialView;
use super::eval::Metrics;
use super::job::JobView;
use super::resources::{Allocated, Flat};
use super::{Text, Time};
use crate::form::Described;

/// What a list shows only when asked to, or unless asked not to.
#[derive(Clone, Copy)]
pub(crate) struct Extras {
    pub resources: bool,
    pub task_states: bool,
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct AllocStub<'a> {
    #[serde(rename = "ID")]
    id: AllocId,
    name: String,
    namespace: &'a str,
    #[serde(rename = "JobID")]
    job: &'a str,
    job_type: Option<JobKind>,
    job_version: Option<u64>,
    task_group: &'a str,
    #[serde(rename = "EvalID")]
    eval: Text<EvalId>,
    #[serde(rename = "NodeID")]
    node: NodeId,
    node_name: &'a str,
    desired_status: &'static str,
    desired_description: Text<StopCause>,
    desired_transition: Transition,
    client_status: AllocStatus,
    client_description: Text<&'a StartBlocker>,
    hold: Text<&'a StartBlocker>,
    task_states: Option<BTreeMap<&'a str, TaskView<'a>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    allocated_resources: Option<Allocated<'a>>,
    next_allocation: Text<AllocId>,
    preempted_by_allocation: Text<AllocId>,
    reschedule_tracker: Option<Reschedules>,
    #[serde(rename = "DeploymentID")]
    deployment: Text<DeploymentId>,
    deployment_status: Option<TrialView>,
    /// No evaluation stands for a rescheduling.
    #[serde(rename = "FollowupEvalID")]
    followup_eval: &'static str,
    create_index: Index,
    modify_index: Index,
    create_time: Timestamp,
    modify_time: Timestamp,
}

impl<'a> AllocStub<'a> {
    pub(crate) fn new(state: &'a State, alloc: &'a Alloc, extras: Extras) -> Self {
        let version = state.version(alloc.revision);
        let group = version.filter(|_| extras.resources).and_then(|version| version.job.group(&alloc.group));
        let (desired_status, preempted_by) = match alloc.stop {
            None => ("run", None),
            Some(StopCause::Preempted { by }) => ("evict", Some(by)),
            Some(_) => ("stop", None),
        };
        let tasks = alloc.progress.tasks.iter().map(|task| (&*task.name, TaskView::new(task)));
        let reschedules = || Reschedules { events: alloc.reschedules.iter().map(RescheduleView::new).collect() };
        Self {
            id: alloc.id,
            name: alloc.name(),
            namespace: &alloc.job.namespace,
            job: &alloc.job.id,
            job_type: version.map(|version| version.job.kind),
            job_version: version.map(|version| version.number),
            task_group: &alloc.group,
            eval: Text(alloc.eval),
            node: alloc.node,
            node_name: state.node(alloc.node).map_or("", |node| &node.info.name),
            desired_status,
            desired_description: Text(alloc.stop),
            desired_transition: Transition { migrate: (alloc.stop == Some(StopCause::Drained)).then_some(true) },
            client_status: alloc.progress.status,
            client_description: Text(alloc.progress.hold.as_deref()),
            hold: Text(alloc.progress.hold.as_deref()),
            task_states: extras.task_states.then(|| tasks.collect()),
            allocated_resources: group.map(|group| Allocated::new(alloc, group)),
            next_allocation: Text(alloc.next),
            preempted_by_allocation: Text(preempted_by),
            reschedule_tracker: (!alloc.reschedules.is_empty()).then(reschedules),
            deployment: Text(state.deployment_of(alloc).map(|deployment| deployment.id)),
            deployment_status: TrialView::new(alloc),
            followup_eval: "",
            create_index: alloc.created.index,
            modify_index: alloc.modified.index,
            create_time: alloc.created.at,
            modify_time: alloc.modified.at,
        }
    }
}

#[derive(Described, Serialize)]
#[serde(rename_all = "PascalCase")]
struct Transition {
    /// Whether a drain has taken it off its node.
    migrate: Option<bool>,
}

/// The allocations of one node that gave way, by the one that each gave way to.
pub(crate) struct Victims(BTreeMap<AllocId, Vec<AllocId>>);

impl Victims {
    pub(crate) fn on(state: &State, node: NodeId) -> Self {
        let mut victims = BTreeMap::<_, Vec<_>>::new();
        for alloc in state.allocs_on_node(node) {
            if let Some(StopCause::Preempted { by }) = alloc.stop {
                victims.entry(by).or_default().push(alloc.id);
            }
        }
        Self(victims)
    }
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct AllocView<'a> {
    #[serde(flatten)]
    stub: AllocStub<'a>,
    job: Option<JobView<'a>>,
    previous_allocation: Text<AllocId>,
    preempted_allocations: Vec<AllocId>,
    resources: Option<Flat<'a>>,
    task_resources: Option<BTreeMap<&'a str, Flat<'a>>>,
    /// Nomad's command line needs it to be there.
    metrics: Metrics,
}

impl<'a> AllocView<'a> {
    pub(crate) fn new(state: &'a State, alloc: &'a Alloc, victims: &Victims) -> Self {
        let preempted = victims.0.get(&alloc.id).map_or(&[][..], Vec::as_slice);
        let stub = AllocStub::new(state, alloc, Extras { resources: true, task_states: true });
        let record = state.job(&alloc.job).filter(|record| record.owns(alloc));
        Self {
            job: state.version(alloc.revision).map(|version| JobView::new(version, record.map(|record| &**record))),
            previous_allocation: Text(alloc.previous),
            preempted_allocations: preempted.to_vec(),
            resources: stub.allocated_resources.as_ref().map(|allocated| allocated.total(&alloc.resources)),
            task_resources: stub.allocated_resources.as_ref().map(Allocated::by_task),
            metrics: Metrics::of_placed(),
            stub,
        }
    }
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
struct Reschedules {
    events: Vec<RescheduleView>,
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
struct RescheduleView {
    reschedule_time: Timestamp,
    #[serde(rename = "PrevAllocID")]
    alloc: AllocId,
    #[serde(rename = "PrevNodeID")]
    node: NodeId,
    /// In nanoseconds.
    delay: u128,
}

impl RescheduleView {
    fn new(&RescheduleEvent { at, alloc, node, delay }: &RescheduleEvent) -> Self {
        Self { reschedule_time: at, alloc, node, delay: delay.as_nanos() }
    }
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
struct TaskView<'a> {
    state: TaskPhase,
    failed: bool,
    restarts: u32,
    last_restart: Option<Time>,
    started_at: Option<Time>,
    finished_at: Option<Time>,
    events: Vec<EventView<'a>>,
}

impl<'a> TaskView<'a> {
    fn new(task: &'a TaskState) -> Self {
        Self {
            state: task.phase,
            failed: task.failed,
            restarts: task.restarts,
            last_restart: task.last_restart.map(Time),
            started_at: task.started.map(Time),
            finished_at: task.finished.map(Time),
            events: task.events.iter().map(EventView::new).collect(),
        }
    }
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
struct EventView<'a> {
    r#type: &'static str,
    time: Timestamp,
    display_message: Text<&'a TaskEventKind>,
    fails_task: bool,
    exit_code: i32,
    signal: i32,
    details: BTreeMap<&'static str, String>,
}

impl<'a> EventView<'a> {
    fn new(TaskEvent { at, kind: what }: &'a TaskEvent) -> Self {
        let ending = match *what {
            TaskEventKind::Terminated(exit @ Exit::Signal(signal)) => Some((exit.code(), signal)),
            TaskEventKind::Terminated(exit) => Some((exit.code(), 0)),
            _ => None,
        };
        let details =
            ending.iter().flat_map(|(code, signal)| [("exit_code", code.to_string()), ("signal", signal.to_string())]);
        let oom = ending.map(|_| ("oom_killed", (*what == TaskEventKind::Terminated(Exit::OutOfMemory)).to_string()));
        let (exit_code, signal) = ending.unwrap_or_default();
        Self {
            r#type: what.title(),
            time: *at,
            display_message: Text(Some(what)),
            fails_task: what.fails_task(),
            exit_code,
            signal,
            details: details.chain(oom).collect(),
        }
    }
}
