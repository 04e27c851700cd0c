//! Runs each task's hooks once the task is due to start, and applies what they report to the lifecycle: which tasks may
//! start, whether the allocation is parked, and what `change_mode` does to a running task.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use drover_hooks::{AllocRef, Changes, HookEvent, HookOptions, Hooks, Lease, TaskRef};
use drover_model::Timestamp;
use drover_model::alloc::event::TaskEventKind;
use drover_model::job::{ChangeScript, Signal};
use drover_protocol::uplink::Uplink;
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::lifecycle::{AllocLifecycle, GroupPolicy, Readiness, StartState};

const EVENTS_QUEUED_MAX: usize = 4;
/// A restart that no server can give a turn goes ahead after between this long and twice that. The wait outlasts an
/// election, and its jitter keeps allocations on different nodes from restarting together.
const DISCONNECTED_WAIT_MIN: Duration = Duration::from_secs(10);
/// How often a task that waits for its restart turn checks whether it must wait longer.
const TURN_POLL: Duration = Duration::from_millis(500);

/// The hooks of all tasks of one allocation. Tasks go by their position in the [`AllocLifecycle`].
pub(super) struct TaskHooks {
    hooks: Hooks,
    uplink: Uplink,
    /// A task to which no hook applies starts without a runner.
    tasks_with_hooks: BTreeSet<usize>,
    runners: BTreeMap<usize, HookRunner>,
    /// When a restart stops waiting for its turn, unless a server answers first.
    restart_without_turn_at: Option<Instant>,
}

/// One run of a task's hooks. Dropping it ends their reconciling.
struct HookRunner {
    readiness: Readiness,
    has_failed: bool,
    has_templates: bool,
    sender: mpsc::Sender<HookEvent>,
    events: mpsc::Receiver<HookEvent>,
    /// Changes that have yet to be applied to the task.
    pending: Changes,
    /// Leases that only a process which is due for a restart still uses, with that process's attempt.
    leases_in_use: Vec<(u64, Lease)>,
    /// The last moment at which the task was seen to have no process.
    idle_at: Option<Instant>,
    /// The task's attempt and cores when the hooks started.
    attempt: u64,
    cores: Vec<u16>,
    _running: AbortOnDropHandle<()>,
    scripts: Option<AbortOnDropHandle<()>>,
}

impl TaskHooks {
    pub(super) fn new(hooks: Hooks, uplink: Uplink, alloc: &AllocRef, lifecycle: &AllocLifecycle) -> Self {
        let with_hooks =
            lifecycle.task_names().enumerate().filter(|(_, name)| hooks.apply_to(&alloc.task(Arc::clone(name))));
        let tasks_with_hooks = with_hooks.map(|(task, _)| task).collect();
        Self { hooks, uplink, tasks_with_hooks, runners: BTreeMap::new(), restart_without_turn_at: None }
    }

    /// Reads back what the hooks had added to tasks that an earlier agent started, before a check or a call needs it.
    pub(super) async fn restore(&mut self, alloc: &AllocRef, lifecycle: &AllocLifecycle) {
        for &task in self.tasks_with_hooks.iter().filter(|&&task| lifecycle.attempt(task) > 0) {
            self.hooks.restore_task(&alloc.task(lifecycle.task_name(task))).await;
        }
    }

    pub(super) fn readiness(&self, task: usize) -> &Readiness {
        match self.runners.get(&task) {
            Some(runner) => &runner.readiness,
            None if self.tasks_with_hooks.contains(&task) => &Readiness::Unknown,
            None => &Readiness::Ready,
        }
    }

    /// Starts and drops runners as the tasks need, and applies changes to running tasks. Returns the signals to send.
    pub(super) fn reconcile(
        &mut self,
        alloc: &AllocRef,
        lifecycle: &mut AllocLifecycle,
        policy: &GroupPolicy,
        may_start: bool,
        now: Timestamp,
    ) -> Vec<(usize, Signal)> {
        let mut signals = Vec::new();
        if self.tasks_with_hooks.is_empty() {
            return signals;
        }
        let states = lifecycle.start_states(policy, now);
        for &index in &self.tasks_with_hooks {
            let task = alloc.task(lifecycle.task_name(index));
            let state = states[index];
            let attempt = lifecycle.attempt(index);
            let is_due = state == StartState::Due;
            let rerenders = is_due && attempt > 0 && task.spec().is_some_and(|spec| spec.restart.render_templates);

            let is_stale = |runner: &HookRunner| is_due && runner.is_stale(alloc, attempt, rerenders);
            if state == StartState::Done || self.runners.get(&index).is_some_and(is_stale) {
                self.runners.remove(&index);
            }
            let has_process = matches!(state, StartState::Changing | StartState::Running);
            let is_starting = is_due && (may_start || lifecycle.is_shutting_down());
            if has_process || is_starting {
                let options =
                    HookOptions { is_running: has_process, rerenders, parked_since: lifecycle.parked_since() };
                self.runners.entry(index).or_insert_with(|| HookRunner::start(&self.hooks, &task, attempt, options));
            }

            let Some(runner) = self.runners.get_mut(&index) else { continue };
            let is_idle = matches!(state, StartState::Due | StartState::Later);
            if state == StartState::Running {
                let to_send = runner.apply_changes(&task, lifecycle, index, now);
                signals.extend(to_send.into_iter().map(|signal| (index, signal)));
            } else if is_idle {
                runner.idle_at = Some(Instant::now());
                revoke_leases(&task, runner.pending.unused_leases.drain(..));
            }
            let released = runner.leases_in_use.extract_if(.., |(user, _)| is_idle || *user < attempt);
            revoke_leases(&task, released.map(|(_, lease)| lease));
        }
        let waits_for_turn = self.waits_for_turn(alloc, lifecycle);
        lifecycle.restart_outdated(policy, alloc.restart_turn().filter(|_| waits_for_turn), now);
        signals
    }

    /// Whether a restart still waits for the leader to give it a turn.
    fn waits_for_turn(&mut self, alloc: &AllocRef, lifecycle: &AllocLifecycle) -> bool {
        if !lifecycle.awaits_restart_turn() || self.uplink.is_connected() {
            self.restart_without_turn_at = None;
            return true;
        }
        let deadline = || Instant::now() + DISCONNECTED_WAIT_MIN.mul_f64(1.0 + alloc.random().fraction());
        Instant::now() < *self.restart_without_turn_at.get_or_insert_with(deadline)
    }

    /// How soon [`Self::reconcile`] must be called again even if nothing happens.
    pub(super) fn next_wake(lifecycle: &AllocLifecycle) -> Option<Duration> {
        lifecycle.awaits_restart_turn().then_some(TURN_POLL)
    }

    /// Waits for an event from any task's hooks. No event is lost if the future is dropped.
    pub(super) async fn next_event(&mut self) -> (usize, HookEvent) {
        std::future::poll_fn(|cx| {
            for (&task, runner) in &mut self.runners {
                if let Poll::Ready(Some(event)) = runner.events.poll_recv(cx) {
                    return Poll::Ready((task, event));
                }
            }
            Poll::Pending
        })
        .await
    }

    pub(super) fn handle_event(
        &mut self,
        task: usize,
        event: HookEvent,
        lifecycle: &mut AllocLifecycle,
        policy: &GroupPolicy,
        now: Timestamp,
    ) {
        let Some(runner) = self.runners.get_mut(&task) else { return };
        match event {
            HookEvent::Task(event) => lifecycle.add_event(task, now, event),
            // The task cannot wait, because the leader resumes no allocation that is shutting down.
            HookEvent::Missing(inputs) if lifecycle.is_shutting_down() => {
                lifecycle.fail_unstarted(policy, task, inputs.to_string(), now);
            }
            HookEvent::Missing(inputs) => {
                lifecycle.add_event(task, now, TaskEventKind::AwaitsInputs(inputs.clone()));
                runner.readiness = Readiness::Missing(inputs);
            }
            HookEvent::StaleTemplates(problems) => lifecycle.set_stale_templates(task, problems),
            HookEvent::Ready => runner.readiness = Readiness::Ready,
            HookEvent::Changed(changes) => runner.pending.merge(changes),
            HookEvent::Failed(error) => {
                runner.readiness = Readiness::Unknown;
                runner.has_failed = true;
                if runner.has_templates {
                    lifecycle.set_stale_templates(task, vec![format!("Its templates are no longer rendered: {error}")]);
                }
                lifecycle.fail_unstarted(policy, task, error.to_string(), now);
            }
            HookEvent::Abort(why) => lifecycle.abort(policy, task, why, now),
        }
    }

    /// Whether some task's hooks have yet to say if it can start.
    pub(super) fn are_starting(&self) -> bool {
        self.runners.values().any(|runner| runner.readiness == Readiness::Unknown)
    }
}

impl HookRunner {
    fn start(hooks: &Hooks, task: &TaskRef, attempt: u64, options: HookOptions) -> Self {
        let (sender, events) = mpsc::channel(EVENTS_QUEUED_MAX);
        let running = tokio::spawn(hooks.clone().run_task(task.clone(), options, sender.clone()));
        Self {
            readiness: Readiness::Unknown,
            has_failed: false,
            has_templates: task.spec().is_some_and(|spec| !spec.templates.is_empty()),
            sender,
            events,
            pending: Changes::default(),
            leases_in_use: Vec::new(),
            idle_at: None,
            attempt,
            cores: task.alloc.placement.resources.cores.clone(),
            _running: AbortOnDropHandle::new(running),
            scripts: None,
        }
    }

    /// Whether a task that is due to start needs its hooks run again from the first.
    fn is_stale(&self, alloc: &AllocRef, attempt: u64, rerenders: bool) -> bool {
        let is_parked = alloc.placement.parking.released.is_some();
        let has_other_cores = !is_parked && self.cores != alloc.placement.resources.cores;
        let has_old_templates = rerenders && self.attempt < attempt;
        self.has_failed || has_other_cores || has_old_templates
    }

    /// Marks the running task for a restart, or else runs its change scripts and returns its signals.
    fn apply_changes(
        &mut self,
        task: &TaskRef,
        lifecycle: &mut AllocLifecycle,
        index: usize,
        now: Timestamp,
    ) -> Vec<Signal> {
        let Changes { at, restart, restart_within, signals, scripts, unused_leases } =
            std::mem::take(&mut self.pending);
        let started_before_change = at > self.idle_at;
        let needs_restart = restart.is_some() && started_before_change;
        if needs_restart || lifecycle.is_outdated(index) {
            self.leases_in_use.extend(unused_leases.into_iter().map(|lease| (lifecycle.attempt(index), lease)));
        } else {
            revoke_leases(task, unused_leases);
        }
        if !started_before_change {
            return Vec::new();
        }
        if let Some(why) = restart {
            lifecycle.mark_outdated(index, why, restart_within.map(|limit| now + limit));
            return Vec::new();
        }
        for signal in &signals {
            let message = format!("Sent {signal}, because a template or a credential has changed");
            lifecycle.add_event(index, now, TaskEventKind::TemplateMessage(message));
        }
        if !scripts.is_empty() {
            self.queue_scripts(task.clone(), scripts);
        }
        signals
    }

    /// Runs the scripts in order, after those of earlier changes.
    fn queue_scripts(&mut self, task: TaskRef, scripts: Vec<ChangeScript>) {
        let earlier = self.scripts.take();
        let events = self.sender.clone();
        self.scripts = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            if let Some(earlier) = earlier {
                earlier.await.ok();
            }
            for script in scripts {
                events.send(drover_hooks::run_change_script(&task, script).await).await.ok();
            }
        })));
    }
}

/// Gives the task its `kill_timeout` to stop using the leases.
fn revoke_leases(task: &TaskRef, leases: impl IntoIterator<Item = Lease>) {
    for lease in leases {
        let grace = task.spec().map(|spec| spec.kill_timeout.0).unwrap_or_default();
        tokio::spawn(async move {
            tokio::time::sleep(grace).await;
            lease.revoke().await;
        });
    }
}
