//! What the inputs of tasks mean for an allocation's life: pausing for them, failing without them, and restarting.

use std::collections::BTreeSet;

use drover_model::Timestamp;
use drover_model::event::TaskEventKind;
use drover_model::input::MissingInputs;
use drover_model::parking::{InputWait, Parking, UnusedResources};
use serde::{Deserialize, Serialize};

use super::task::{AfterStop, TaskLifecycle, TaskOutcome, TaskStep};
use super::{AllocLifecycle, GroupPolicy, LifecycleRole};

/// Where a task is in its lifecycle.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum StartState {
    Later,
    /// It starts as soon as it may.
    Due,
    /// It is being started or stopped.
    Busy,
    Running,
    Done,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Readiness {
    Unknown,
    Missing(MissingInputs),
    Ready,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Parked {
    pub wait: InputWait,
    since: Timestamp,
    /// The tasks whose room is given up. None of them starts until the leader has resumed the allocation.
    pub idle: BTreeSet<usize>,
}

impl TaskLifecycle {
    pub(super) fn is_due(&self, turns: &[LifecycleRole], role: LifecycleRole, now: Timestamp) -> bool {
        match self.step {
            TaskStep::Waiting => turns.contains(&role),
            TaskStep::Backoff(timer) => timer.is_over(now),
            _ => false,
        }
    }
}

impl AllocLifecycle {
    pub(crate) fn is_shutting_down(&self) -> bool {
        self.shutdown.is_some()
    }

    pub(crate) fn parked_since(&self) -> Option<Timestamp> {
        self.parked.as_ref().map(|paused| paused.since)
    }

    pub(crate) fn start_states(&self, rules: &GroupPolicy, now: Timestamp) -> Vec<StartState> {
        let turns = self.startable_roles(rules);
        let cue = |(task, rule): (&TaskLifecycle, &super::TaskPolicy)| match task.step {
            TaskStep::Done(_) => StartState::Done,
            TaskStep::Running => StartState::Running,
            _ if task.is_active() => StartState::Busy,
            _ if task.is_due(&turns, rule.role, now) => StartState::Due,
            _ => StartState::Later,
        };
        self.tasks.iter().zip(&rules.tasks).map(cue).collect()
    }

    /// Takes in the servers' word, and pauses if a task that is due lacks an input.
    pub(crate) fn update_input_wait<'a>(
        &mut self,
        rules: &GroupPolicy,
        parking: Parking,
        readiness: impl Fn(usize) -> &'a Readiness,
        now: Timestamp,
    ) {
        let (number, is_ending) = (parking.resumed + 1, self.is_shutting_down());
        self.parked.take_if(|paused| paused.wait.number < number || is_ending);
        let lacks = |task| matches!(readiness(task), Readiness::Missing(_));
        let may_pause = self.parked.is_some() || parking.released.is_some() || (0..self.tasks.len()).any(lacks);
        let cues = if may_pause && !is_ending { self.start_states(rules, now) } else { return };
        let is_stalled = |task: usize| cues[task] == StartState::Due && lacks(task);
        if self.parked.is_none() && parking.released.is_none() && !(0..cues.len()).any(is_stalled) {
            return;
        }
        // Only a node that has lost its records is parked without knowing it.
        let is_surprised = self.parked.is_none() && parking.released.is_some();
        let is_idle = |&task: &usize| match self.tasks[task].step {
            TaskStep::Done(_) => true,
            TaskStep::Waiting => is_surprised || cues[task] == StartState::Later || lacks(task),
            _ => is_stalled(task),
        };
        let (before, since, mut idle) =
            self.parked.take().map_or((None, now, BTreeSet::new()), |it| (Some(it.wait), it.since, it.idle));
        idle.extend((0..cues.len()).filter(is_idle));

        let (mut tasks, mut ready) = (Vec::new(), false);
        for &task in idle.iter().filter(|&&task| cues[task] == StartState::Due) {
            let name = &self.tasks[task].state.name;
            match (readiness(task), &before) {
                (Readiness::Missing(lacking), _) => tasks.push((name.clone(), lacking.clone())),
                (Readiness::Unknown, Some(before))
                    if let Some(old) = before.tasks.iter().find(|old| old.0 == *name) =>
                {
                    tasks.push(old.clone());
                }
                (Readiness::Ready | Readiness::Unknown, _) => ready = true,
            }
        }
        let rooms = || idle.iter().map(|&task| &rules.tasks[task]);
        let frees = match idle.len() == cues.len() && !self.has_begun() {
            true => UnusedResources::All,
            false => UnusedResources::Part {
                cpu: rooms().map(|rule| rule.cpu).sum(),
                memory: rooms().map(|rule| rule.memory).sum(),
            },
        };
        self.parked = Some(Parked { wait: InputWait { number, tasks, ready, frees }, since, idle });
    }

    /// A task that runs already is left to run.
    pub(crate) fn fail_unstarted(&mut self, rules: &GroupPolicy, task: usize, why: String, now: Timestamp) {
        let life = &mut self.tasks[task];
        if life.is_active() {
            life.add_event(now, TaskEventKind::TemplateNews(format!("Its files are no longer kept up to date: {why}")));
        } else if !life.is_done() {
            life.add_event(now, TaskEventKind::SetupFailed(why));
            life.enter(TaskStep::Done(TaskOutcome::Failed), now);
            self.shut_down_if_done(rules, now);
        }
    }

    /// Marks a running task for [`AllocLifecycle::restart_outdated`]. After `by`, it does not wait for a turn.
    pub(crate) fn mark_outdated(&mut self, task: usize, change: String, by: Option<Timestamp>) {
        let life = &mut self.tasks[task];
        life.outdated_by.get_or_insert(change);
        life.restart_by = life.restart_by.into_iter().chain(by).min();
    }

    /// Whether a task waits for a turn to restart.
    pub(crate) fn awaits_restart_turn(&self) -> bool {
        self.tasks.iter().any(|task| task.outdated_by.is_some() && task.step == TaskStep::Running)
    }

    pub(crate) fn is_outdated(&self, task: usize) -> bool {
        self.tasks[task].outdated_by.is_some()
    }

    /// Restarts those tasks without using up their attempts. With `turns`, it first asks the leader for the next one.
    pub(crate) fn restart_outdated(&mut self, rules: &GroupPolicy, turns: Option<u32>, now: Timestamp) {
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
            turns.filter(|_| !is_overdue).is_some_and(|given| *self.restart_turn.get_or_insert(given + 1) > given);
        for task in outdated {
            let change = self.tasks[task].outdated_by.clone().unwrap_or_default();
            if !must_wait {
                self.interrupt(rules, task, TaskEventKind::RestartedFor(change), AfterStop::Restart, now);
            } else if is_asking_now {
                let news = format!("It restarts when `update`'s `max_parallel` allows, because {change}");
                self.tasks[task].add_event(now, TaskEventKind::TemplateNews(news));
            }
        }
    }

    pub(crate) fn abort(&mut self, rules: &GroupPolicy, task: usize, why: String, now: Timestamp) {
        self.interrupt(rules, task, TaskEventKind::Aborted(why), AfterStop::Fail, now);
    }

    fn interrupt(&mut self, rules: &GroupPolicy, task: usize, what: TaskEventKind, then: AfterStop, now: Timestamp) {
        if self.tasks[task].step == TaskStep::Running && !self.is_shutting_down() {
            self.tasks[task].add_event(now, what);
            self.tasks[task].stop(&rules.tasks[task], then, now);
        }
    }
}
