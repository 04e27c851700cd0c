//! What tasks' inputs mean for the lifecycle: parking while one is missing, failing without it, and restarting on a change.

use std::collections::BTreeSet;

use drover_model::Timestamp;
use drover_model::alloc::event::TaskEventKind;
use drover_model::alloc::input_wait::{InputWait, Parking, UnusedResources};
use drover_model::input::MissingInputs;
use drover_model::job::Phase;
use serde::{Deserialize, Serialize};

use super::task::{AfterStop, TaskLifecycle, TaskOutcome, TaskStep};
use super::{AllocLifecycle, GroupPolicy};

/// Where a task is in its lifecycle.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum StartState {
    /// The task waits for other tasks, or for its restart delay.
    Later,
    /// The task starts as soon as it may.
    Due,
    /// The task is being started or stopped.
    Changing,
    Running,
    Done,
}

/// What a task's hooks have said about its start.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Readiness {
    Unknown,
    Missing(MissingInputs),
    Ready,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Parked {
    #[serde(rename = "pause")]
    pub wait: InputWait,
    since: Timestamp,
    /// The tasks whose resources are given up. None of them starts until the leader has resumed the allocation.
    pub idle: BTreeSet<usize>,
}

impl AllocLifecycle {
    pub(crate) fn is_shutting_down(&self) -> bool {
        self.shutdown.is_some()
    }

    pub(crate) fn parked_since(&self) -> Option<Timestamp> {
        self.parked.as_ref().map(|parked| parked.since)
    }

    pub(crate) fn start_states(&self, policy: &GroupPolicy, now: Timestamp) -> Vec<StartState> {
        let gate = self.start_gate(policy);
        let state_of = |(task, task_policy): (&TaskLifecycle, &super::TaskPolicy)| match task.step {
            TaskStep::Done(_) => StartState::Done,
            TaskStep::Running => StartState::Running,
            _ if task.is_active() => StartState::Changing,
            _ if gate.is_due(task, task_policy, now) => StartState::Due,
            _ => StartState::Later,
        };
        self.tasks.iter().zip(&policy.tasks).map(state_of).collect()
    }

    /// Applies the servers' `parking`, and asks to be parked if a task that is due is missing an input.
    pub(crate) fn update_input_wait<'a>(
        &mut self,
        policy: &GroupPolicy,
        parking: Parking,
        readiness: impl Fn(usize) -> &'a Readiness,
        now: Timestamp,
    ) {
        let number = parking.resumed + 1;
        let is_shutting_down = self.is_shutting_down();
        self.parked.take_if(|parked| parked.wait.number < number || is_shutting_down);
        let is_missing_input = |task| matches!(readiness(task), Readiness::Missing(_));
        let is_parked = self.parked.is_some() || parking.released.is_some();
        let may_park = is_parked || (0..self.tasks.len()).any(is_missing_input);
        if is_shutting_down || !may_park {
            return;
        }
        let states = self.start_states(policy, now);
        let is_stalled = |task: usize| states[task] == StartState::Due && is_missing_input(task);
        if !is_parked && !(0..states.len()).any(is_stalled) {
            return;
        }
        // Only a node that has lost its records is parked without having asked.
        let is_parked_unasked = self.parked.is_none() && parking.released.is_some();
        let is_idle = |&task: &usize| match self.tasks[task].step {
            TaskStep::Done(_) => true,
            TaskStep::Waiting => is_parked_unasked || states[task] == StartState::Later || is_missing_input(task),
            _ => is_stalled(task),
        };
        let (before, since, mut idle) = match self.parked.take() {
            Some(parked) => (parked.wait.tasks, parked.since, parked.idle),
            None => (Vec::new(), now, BTreeSet::new()),
        };
        idle.extend((0..states.len()).filter(is_idle));

        let mut wait =
            InputWait { number, tasks: Vec::new(), ready: false, unused: self.unused_resources(policy, &idle) };
        for &task in idle.iter().filter(|&&task| states[task] == StartState::Due) {
            let name = &self.tasks[task].state.name;
            match (readiness(task), before.iter().find(|(known, _)| known == name)) {
                (Readiness::Missing(missing), _) => wait.tasks.push((name.clone(), missing.clone())),
                // After a restart of the agent, the hooks have yet to say again what is missing.
                (Readiness::Unknown, Some(known)) => wait.tasks.push(known.clone()),
                (Readiness::Ready | Readiness::Unknown, _) => wait.ready = true,
            }
        }
        self.parked = Some(Parked { wait, since, idle });
    }

    fn unused_resources(&self, policy: &GroupPolicy, idle: &BTreeSet<usize>) -> UnusedResources {
        if idle.len() == self.tasks.len() && !self.has_begun() {
            return UnusedResources::All;
        }
        let peak_without = |left_out: &BTreeSet<usize>| {
            let tasks = policy.tasks.iter().enumerate().filter(|(task, _)| !left_out.contains(task));
            let cpu = Phase::peak(tasks.clone().map(|(_, task)| (task.phases, task.cpu)));
            (cpu, Phase::peak(tasks.map(|(_, task)| (task.phases, task.memory))))
        };
        let (held_cpu, held_memory) = peak_without(&BTreeSet::new());
        let (used_cpu, used_memory) = peak_without(idle);
        UnusedResources::Part { cpu: held_cpu - used_cpu, memory: held_memory - used_memory }
    }

    /// Fails a task whose hooks have failed. A task that runs already is left to run.
    pub(crate) fn fail_unstarted(&mut self, policy: &GroupPolicy, task: usize, why: String, now: Timestamp) {
        let lifecycle = &mut self.tasks[task];
        if lifecycle.is_active() {
            lifecycle.add_event(
                now,
                TaskEventKind::TemplateMessage(format!("Its files are no longer kept up to date: {why}")),
            );
        } else if !lifecycle.is_done() {
            lifecycle.add_event(now, TaskEventKind::SetupFailed(why));
            lifecycle.enter(TaskStep::Done(TaskOutcome::Failed), now);
            self.shut_down_if_done(policy, now);
        }
    }

    pub(crate) fn set_stale_templates(&mut self, task: usize, problems: Vec<String>) {
        self.tasks[task].state.stale_templates = problems;
    }

    /// Marks a running task for [`AllocLifecycle::restart_outdated`]. After `by`, it does not wait for a turn.
    pub(crate) fn mark_outdated(&mut self, task: usize, change: String, by: Option<Timestamp>) {
        let lifecycle = &mut self.tasks[task];
        lifecycle.outdated_by.get_or_insert(change);
        lifecycle.restart_by = lifecycle.restart_by.into_iter().chain(by).min();
    }

    /// Whether a task waits for a turn to restart.
    pub(crate) fn awaits_restart_turn(&self) -> bool {
        self.tasks.iter().any(|task| task.outdated_by.is_some() && task.step == TaskStep::Running)
    }

    pub(crate) fn is_outdated(&self, task: usize) -> bool {
        self.tasks[task].outdated_by.is_some()
    }

    /// Restarts the outdated tasks without using up their attempts. With `last_turn`, it first asks the leader for the next turn.
    pub(crate) fn restart_outdated(&mut self, policy: &GroupPolicy, last_turn: Option<u32>, now: Timestamp) {
        let is_outdated =
            |&task: &usize| self.tasks[task].outdated_by.is_some() && self.tasks[task].step == TaskStep::Running;
        let outdated: Vec<_> = (0..self.tasks.len()).filter(is_outdated).collect();
        if outdated.is_empty() {
            // The turn lasts until the old processes have gone, since those still count as running.
            self.restart_turn.take_if(|_| !self.tasks.iter().any(|task| task.after_stop() == Some(AfterStop::Restart)));
            return;
        }
        let is_asking_now = self.restart_turn.is_none();
        let is_overdue = outdated.iter().any(|&task| self.tasks[task].restart_by.is_some_and(|by| by <= now));
        let must_wait =
            last_turn.filter(|_| !is_overdue).is_some_and(|given| *self.restart_turn.get_or_insert(given + 1) > given);
        for task in outdated {
            let change = self.tasks[task].outdated_by.clone().unwrap_or_default();
            if !must_wait {
                self.interrupt(policy, task, TaskEventKind::RestartedFor(change), AfterStop::Restart, now);
            } else if is_asking_now {
                let message = format!("It restarts when `update`'s `max_parallel` allows, because {change}");
                self.tasks[task].add_event(now, TaskEventKind::TemplateMessage(message));
            }
        }
    }

    pub(crate) fn abort(&mut self, policy: &GroupPolicy, task: usize, why: String, now: Timestamp) {
        self.interrupt(policy, task, TaskEventKind::Aborted(why), AfterStop::Fail, now);
    }

    pub(super) fn interrupt(
        &mut self,
        policy: &GroupPolicy,
        task: usize,
        event: TaskEventKind,
        after: AfterStop,
        now: Timestamp,
    ) {
        if self.tasks[task].step == TaskStep::Running && !self.is_shutting_down() {
            self.tasks[task].add_event(now, event);
            self.stop_task(policy, task, after, now);
        }
    }
}
