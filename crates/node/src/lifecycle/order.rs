//! The order in which a group's tasks start and stop, which holds for restarts and reboots as for the first start.

use drover_model::Timestamp;
use drover_model::alloc::event::TaskEventKind;

use super::task::{AfterStop, TaskLifecycle, TaskOutcome, TaskStep, Timer};
use super::{AllocLifecycle, GroupPolicy, LifecycleRole, TaskPolicy};

const REBOOTED: &str = "The machine has restarted, so the group's tasks start again in order";

/// Which tasks the others let start.
pub(super) struct StartGate {
    /// The roles whose turn has come in this pass through the lifecycle.
    open: Vec<LifecycleRole>,
    /// The earliest role with a task that is being restarted.
    first_restarting: Option<LifecycleRole>,
    /// The highest stop rank among the tasks that have yet to exit for a restart.
    last_stopping: Option<u8>,
}

impl StartGate {
    pub(super) fn is_due(&self, task: &TaskLifecycle, policy: &TaskPolicy, now: Timestamp) -> bool {
        let is_open = self.open.contains(&policy.role);
        let awaits_earlier = self.first_restarting.is_some_and(|role| role < policy.role);
        match task.step {
            TaskStep::Waiting => is_open && !awaits_earlier,
            TaskStep::Backoff(timer) => {
                let awaits_stops = task.is_restarting && self.last_stopping >= Some(policy.stop_rank());
                timer.is_over(now) && (task.has_started || is_open) && !awaits_earlier && !awaits_stops
            }
            _ => false,
        }
    }
}

impl AllocLifecycle {
    pub(super) fn start_gate(&self, policy: &GroupPolicy) -> StartGate {
        let restarting = || self.tasks.iter().zip(&policy.tasks).filter(|(task, _)| task.is_restarting);
        let stopping = restarting().filter(|(task, _)| task.after_stop().is_some());
        StartGate {
            open: self.open_roles(policy),
            first_restarting: restarting().map(|(_, task_policy)| task_policy.role).min(),
            last_stopping: stopping.map(|(_, task_policy)| task_policy.stop_rank()).max(),
        }
    }

    fn open_roles(&self, policy: &GroupPolicy) -> Vec<LifecycleRole> {
        let all = |role, test: fn(&TaskLifecycle, &TaskPolicy) -> bool| {
            let mut tasks = self.tasks.iter().zip(&policy.tasks);
            tasks.all(|(task, task_policy)| task_policy.role != role || test(task, task_policy))
        };
        let ahead = [LifecycleRole::Prestart, LifecycleRole::Main, LifecycleRole::Poststart];
        if self.shutdown.is_some() {
            let stopped = ahead.into_iter().all(|role| all(role, |task, _| task.is_done()));
            return if stopped { vec![LifecycleRole::Poststop] } else { Vec::new() };
        }
        let is_resetting = self.tasks.iter().any(|task| task.after_stop() == Some(AfterStop::Reset));
        let is_prepared =
            all(
                LifecycleRole::Prestart,
                |task, task_policy| {
                    if task_policy.sidecar { task.has_started } else { task.is_done() }
                },
            );
        let open = [!is_resetting, is_prepared, all(LifecycleRole::Main, |task, _| task.has_started)];
        ahead.into_iter().zip(open).map_while(|(role, open)| open.then_some(role)).collect()
    }

    /// Stops a task while its group goes on, or changes what follows if its stop has begun. Its services are
    /// deregistered at once. It is signalled after both `shutdown_delay`s, and after the tasks that stop before it.
    pub(super) fn stop_task(&mut self, policy: &GroupPolicy, index: usize, after: AfterStop, now: Timestamp) {
        let task = &mut self.tasks[index];
        task.is_restarting = matches!(after, AfterStop::Restart | AfterStop::Retry);
        if task.step != TaskStep::Running {
            return task.set_after_stop(after);
        }
        if !policy.shutdown_delay.is_zero() {
            task.add_event(now, TaskEventKind::ShutdownDelay { delay: policy.shutdown_delay });
        }
        let group_delay = Timer { from: now, length: policy.shutdown_delay };
        task.step = TaskStep::StopQueued { group_delay, own_delay: policy.tasks[index].shutdown_delay, after };
    }

    /// Begins the queued stops whose turn has come: the leader's, then the other tasks', then the sidecars'.
    pub(super) fn advance_queued_stops(&mut self, policy: &GroupPolicy, now: Timestamp) {
        let stopping = self.tasks.iter().zip(&policy.tasks).filter(|(task, _)| task.after_stop().is_some());
        let rank = stopping.map(|(_, task_policy)| task_policy.stop_rank()).min();
        for (task, task_policy) in self.tasks.iter_mut().zip(&policy.tasks) {
            if let TaskStep::StopQueued { group_delay, own_delay, after } = task.step
                && group_delay.is_over(now)
                && Some(task_policy.stop_rank()) == rank
            {
                task.begin_stop(own_delay, after, now);
            }
        }
    }

    /// Notes the machine's boot, once the drivers have said what became of the tasks.
    ///
    /// What prestart and poststart tasks have set up may not have outlived a reboot, so they run again in their turn. A
    /// main task that has succeeded does not.
    pub(crate) fn observe_boot(&mut self, policy: &GroupPolicy, boot_id: &str, now: Timestamp) {
        let has_rebooted = self.boot_id.replace(boot_id.to_owned()).is_some_and(|before| before != boot_id);
        if !has_rebooted || !policy.has_start_hooks() || self.shutdown.is_some() {
            return;
        }
        for (task, task_policy) in self.tasks.iter_mut().zip(&policy.tasks) {
            match task.step {
                TaskStep::Done(TaskOutcome::Succeeded) if task_policy.is_start_hook() => task.reset(now),
                TaskStep::Backoff(_) => task.has_started = false,
                TaskStep::Waiting if task.has_started => task.has_started = false,
                _ => continue,
            }
            task.add_event(now, TaskEventKind::DriverMessage(REBOOTED.into()));
        }
    }
}
