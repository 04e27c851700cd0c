//! What a job says about the lifecycle of a group's tasks.

use std::time::Duration;

use drover_model::job::{Group, Hook, Phase, RestartMode, Signal, Task};
use drover_model::{Job, Mhz, Mib};

use super::AllocLifecycle;
use super::restart::RestartPolicy;

/// Its tasks are in the same order as those of the [`AllocLifecycle`].
#[derive(Debug, Clone)]
pub(crate) struct GroupPolicy {
    pub batch: bool,
    pub max_run: Option<Duration>,
    pub shutdown_delay: Duration,
    pub tasks: Vec<TaskPolicy>,
}

impl GroupPolicy {
    /// `None` unless the group has every task of the lifecycle.
    pub(crate) fn new(
        job: &Job,
        group: &Group,
        lifecycle: &AllocLifecycle,
        kill_timeout_max: Duration,
    ) -> Option<Self> {
        let batch = job.kind.is_batch();
        let tasks =
            lifecycle.task_names().map(|name| Some(TaskPolicy::new(group.task(name)?, batch, kill_timeout_max)));
        Some(Self {
            batch,
            max_run: group.max_run_duration.map(|limit| limit.0),
            shutdown_delay: group.shutdown_delay.0,
            tasks: tasks.collect::<Option<_>>()?,
        })
    }

    pub(crate) fn has_start_hooks(&self) -> bool {
        self.tasks.iter().any(TaskPolicy::is_start_hook)
    }

    pub(crate) fn without_delays(&self) -> Self {
        let tasks = self.tasks.iter().map(|task| TaskPolicy { shutdown_delay: Duration::ZERO, ..task.clone() });
        Self { shutdown_delay: Duration::ZERO, tasks: tasks.collect(), ..self.clone() }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct TaskPolicy {
    pub role: LifecycleRole,
    pub sidecar: bool,
    pub leader: bool,
    pub restarts_on_success: bool,
    pub restart: RestartPolicy,
    pub shutdown_delay: Duration,
    pub kill_signal: Signal,
    pub kill_timeout: Duration,
    /// Whether that is the node's `max_kill_timeout`, and less than the job asks for.
    pub is_kill_timeout_capped: bool,
    /// These decide what the task gives up while its allocation is parked.
    pub phases: &'static [Phase],
    pub cpu: Mhz,
    pub memory: Mib,
}

/// A task's `lifecycle.hook`, in the order of starting.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum LifecycleRole {
    Prestart,
    Main,
    Poststart,
    Poststop,
}

impl TaskPolicy {
    fn new(task: &Task, batch: bool, kill_timeout_max: Duration) -> Self {
        let role = task.lifecycle.as_ref().map_or(LifecycleRole::Main, |lifecycle| match lifecycle.hook {
            Hook::Prestart => LifecycleRole::Prestart,
            Hook::Poststart => LifecycleRole::Poststart,
            Hook::Poststop => LifecycleRole::Poststop,
        });
        let sidecar = role != LifecycleRole::Poststop && task.lifecycle.as_ref().is_some_and(|block| block.sidecar);
        let is_service = role == LifecycleRole::Main && !batch;
        Self {
            role,
            sidecar,
            leader: task.leader,
            restarts_on_success: sidecar || is_service,
            restart: RestartPolicy {
                attempts: task.restart.attempts,
                interval: task.restart.interval.0,
                delay: task.restart.delay.0,
                fails_when_exhausted: task.restart.mode == RestartMode::Fail,
            },
            shutdown_delay: task.shutdown_delay.0,
            kill_signal: task.kill_signal_or_default(),
            kill_timeout: task.kill_timeout.0.min(kill_timeout_max),
            is_kill_timeout_capped: task.kill_timeout.0 > kill_timeout_max,
            phases: task.phases(),
            cpu: task.resources.cpu,
            memory: task.resources.memory,
        }
    }

    /// Whether the task starts just before the main tasks, or just after them.
    pub(super) fn is_start_hook(&self) -> bool {
        matches!(self.role, LifecycleRole::Prestart | LifecycleRole::Poststart)
    }

    /// Tasks are stopped in rising order of this.
    pub(super) fn stop_rank(&self) -> u8 {
        match self {
            Self { role: LifecycleRole::Poststop, .. } => 3,
            Self { leader: true, .. } => 0,
            Self { sidecar: false, .. } => 1,
            Self { sidecar: true, .. } => 2,
        }
    }
}
