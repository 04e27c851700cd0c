//! Runs one allocation: feeds its [`AllocLifecycle`] what happens, stores it, and carries out what it decides.

mod handle;
mod start;
mod task_hooks;

use std::sync::Arc;
use std::time::Duration;

use drover_driver::runtime::sleep_or_forever;
use drover_driver::{Driver, TaskEnd, TaskKey, TaskStatus, TaskUpdate};
use drover_hooks::{AllocRef, EnvBuilder, HookEvent, Hooks};
use drover_model::Timestamp;
use drover_model::alloc::event::TaskEventKind;
use drover_model::alloc::progress::{AllocReport, Progress};
use drover_protocol::uplink::Uplink;
use futures_util::future::{self, BoxFuture};
use futures_util::stream::{BoxStream, FuturesUnordered, SelectAll};
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};

pub(crate) use self::handle::{Admission, AllocHandle, DesiredState, Request, TaskCommand};
use self::start::PreparedStart;
use self::task_hooks::TaskHooks;
use crate::heartbeat_stop::{HeartbeatStatus, HeartbeatStop};
use crate::lifecycle::{AllocLifecycle, CommandError, DriverAction, GroupPolicy, Readiness, TimeAndJitter};
use crate::services::{AllocServices, ServiceRegistry};
use crate::store::{Store, StoreError};

const REQUESTS_QUEUED_MAX: usize = 4;
/// A check's health may flap for ever, and only a sync compacts the store. So one follows this many changes.
const HEALTH_CHANGES_PER_SYNC: u32 = 64;
/// How long the first report waits for every task to start. Some may run, or have failed, long before the last starts.
const FIRST_REPORT_DELAY_MAX: Duration = Duration::from_secs(1);

/// What every runner of a node is built from.
pub(crate) struct RunnerConfig {
    pub env: Arc<EnvBuilder>,
    pub hooks: Hooks,
    pub services: Arc<ServiceRegistry>,
    pub heartbeat_stop: Arc<HeartbeatStop>,
    pub store: Store,
    pub uplink: Uplink,
    pub kill_timeout_max: Duration,
    /// Differs in each boot of the machine.
    pub boot_id: String,
}

/// The result of a call that the runner has made and not waited for.
enum Completion {
    Prepared(usize, PreparedStart),
    Status(usize, TaskStatus),
    Nothing,
}

/// What drivers say of each task's attempts. `None` means that a driver has no record of the task.
type Statuses = SelectAll<BoxStream<'static, (usize, Option<TaskStatus>)>>;

struct AllocRunner {
    config: Arc<RunnerConfig>,
    alloc: AllocRef,
    lifecycle: AllocLifecycle,
    policy: GroupPolicy,
    services: AllocServices,
    task_hooks: TaskHooks,
    health_changes: u32,
    progress: watch::Sender<Progress>,
    pending: FuturesUnordered<BoxFuture<'static, Completion>>,
    stored_alloc: Option<AllocRef>,
    stored_lifecycle: Option<AllocLifecycle>,
    /// Whether each change is reported at once. Until then, a report waits for the tasks to start.
    reports_eagerly: bool,
    first_report_by: Instant,
}

/// Makes a runner for a new allocation, or for one whose lifecycle an earlier agent `stored`. The future ends with the
/// allocation. Returns `None` if the stored lifecycle has a task that the job lacks.
pub(crate) fn new(
    config: Arc<RunnerConfig>,
    desired: DesiredState,
    stored: Option<AllocLifecycle>,
) -> Option<(AllocHandle, impl Future<Output = ()> + Send)> {
    let alloc = AllocRef::new(desired.alloc.clone(), config.env.clone());
    let lifecycle = stored.clone().unwrap_or_else(|| {
        AllocLifecycle::new(alloc.group().tasks.iter().map(|task| task.name.as_str().into()), alloc.now())
    });
    let policy = GroupPolicy::new(&alloc.job, alloc.group(), &lifecycle, config.kill_timeout_max)?;
    config.hooks.restore_alloc(&alloc);
    let (progress, progress_receiver) = watch::channel(lifecycle.progress(&policy));
    let (desired, desired_receiver) = watch::channel(desired);
    let (requests, request_receiver) = mpsc::channel(REQUESTS_QUEUED_MAX);
    let handle = AllocHandle { desired, requests, progress: progress_receiver, first_version: alloc.clone() };
    let runner = AllocRunner {
        services: AllocServices::new(config.services.clone(), &alloc, &lifecycle),
        task_hooks: TaskHooks::new(config.hooks.clone(), config.uplink.clone(), &alloc, &lifecycle),
        stored_alloc: stored.is_some().then(|| alloc.clone()),
        stored_lifecycle: stored,
        config,
        alloc,
        lifecycle,
        policy,
        health_changes: 0,
        progress,
        pending: FuturesUnordered::new(),
        reports_eagerly: false,
        first_report_by: Instant::now() + FIRST_REPORT_DELAY_MAX,
    };
    Some((handle, runner.run(desired_receiver, request_receiver)))
}

impl AllocRunner {
    async fn run(mut self, mut desired: watch::Receiver<DesiredState>, mut requests: mpsc::Receiver<Request>) {
        let id = self.alloc.id();
        if self.lifecycle.has_finished() {
            return self.config.hooks.stop_alloc(id).await;
        }
        self.task_hooks.restore(&self.alloc, &self.lifecycle).await;
        let mut statuses = self.adopt().await;
        self.lifecycle.observe_boot(&self.policy, &self.config.boot_id, self.alloc.now());
        let mut driver_events = self.driver_events();
        // With no process left, as after a reboot, the allocation has likely been replaced. Only the servers know.
        let may_run_unconfirmed = self.lifecycle.has_process() || self.alloc.job.kind.is_system();
        if self.lifecycle.has_process() {
            tracing::info!("adopted allocation {}", id.short());
        }
        loop {
            let current = desired.borrow_and_update().clone();
            let (heartbeat, now) = self.step(&current, may_run_unconfirmed).await;
            if self.lifecycle.has_finished() {
                return self.finish().await;
            }
            self.report(current.admission == Admission::Undecided);

            let has_heartbeat_stop = self.alloc.group().disconnect.stop_on_client_after.is_some();
            let drain_ends = self.enforce_drain_deadline(&current, now);
            let wakes = [self.lifecycle.next_wake(now), TaskHooks::next_wake(&self.lifecycle), drain_ends];
            let wake = wakes.into_iter().flatten().min();
            tokio::select! {
                Ok(()) = desired.changed() => {}
                () = self.config.heartbeat_stop.changed(id, heartbeat), if has_heartbeat_stop => {}
                Some(request) = requests.recv() => self.handle_request(request),
                Some((task, status)) = statuses.next() => self.handle_status(task, status),
                Some((task, event)) = driver_events.next() => self.handle_driver_event(task, event),
                (task, event) = self.task_hooks.next_event() => self.handle_hook_event(task, event),
                () = self.services.changed() => self.count_health_change(),
                Some(completion) = self.pending.next() => self.handle_completion(completion),
                () = sleep_or_forever(wake) => {}
                () = sleep_until(self.first_report_by), if !self.reports_eagerly => {}
            }
            // A step stores and reports every task, so one step for each event would cost the square of the group's size.
            while let Some((task, status)) = statuses.next().now_or_never().flatten() {
                self.handle_status(task, status);
            }
            while let Some(completion) = self.pending.next().now_or_never().flatten() {
                self.handle_completion(completion);
            }
        }
    }

    /// Advances the lifecycle, stores it, and makes the drivers' calls. Returns the status and the time that it went by.
    async fn step(&mut self, desired: &DesiredState, may_run_unconfirmed: bool) -> (HeartbeatStatus, Timestamp) {
        self.apply_desired(desired, self.alloc.now());
        self.apply_heartbeat_stop(self.alloc.now());
        let is_wanted = desired.is_confirmed || may_run_unconfirmed;
        let may_start = desired.admission == Admission::Admitted && is_wanted;
        self.reconcile_hooks(may_start, self.alloc.now());
        self.reconcile_services().await;

        // Deregistering may have taken a second, so the time, the heartbeat and the hooks are looked at again.
        let now = self.alloc.now();
        let heartbeat = self.apply_heartbeat_stop(now);
        self.enforce_drain_deadline(desired, now);
        let actions = self.advance(may_start, heartbeat, now);

        let mut stored = self.store().await;
        // After a power cut, an attempt that only the driver remembers would pass for one of the new boot.
        if stored.is_ok()
            && self.policy.has_start_hooks()
            && actions.iter().any(|(_, action)| *action == DriverAction::Start)
        {
            stored = self.config.store.sync().await;
        }
        for (task, action) in actions {
            match (action, &stored) {
                // The next agent would not know of a task whose start could not be stored.
                (DriverAction::Start, Err(error)) => self.fail_start(task, error),
                _ => self.call_driver(task, action),
            }
        }
        for (driver, key) in self.lifecycle.starts_to_cancel(&self.policy).filter_map(|task| self.driver(task)) {
            driver.cancel_start(&key);
        }
        (heartbeat, now)
    }

    fn advance(&mut self, may_start: bool, heartbeat: HeartbeatStatus, now: Timestamp) -> Vec<(usize, DriverAction)> {
        self.reconcile_hooks(may_start, now);
        let readiness = |task| self.task_hooks.readiness(task);
        self.lifecycle.update_input_wait(&self.policy, self.alloc.placement.parking, readiness, now);
        let is_ready = |task| heartbeat.allows_starts() && *readiness(task) == Readiness::Ready;
        let actions = self.lifecycle.advance(&self.policy, may_start, is_ready, now);
        // Advancing may have made another task due.
        self.reconcile_hooks(may_start, now);
        actions
    }

    /// Releases the network before reporting the end, because the scheduler reuses the ports as soon as it hears.
    async fn finish(mut self) {
        self.config.hooks.stop_tasks(&self.alloc);
        self.config.hooks.stop_alloc(self.alloc.id()).await;
        self.report(false);
        self.sync().await;
    }

    /// Follows every task, after catching up on those that an earlier agent started.
    async fn adopt(&mut self) -> Statuses {
        let mut all = SelectAll::new();
        let mut missed = Vec::new();
        for task in 0..self.policy.tasks.len() {
            let Some((driver, key)) = self.driver(task) else { continue };
            let mut statuses = driver.watch(&key);
            if self.lifecycle.attempt(task) > 0 {
                missed.push((task, statuses.next().await.flatten()));
            }
            all.push(statuses.map(move |status| (task, status)).boxed());
        }
        // A task that exited by itself did so before the supervisor stopped the others, and may have completed the group.
        missed.sort_by_key(|(_, status)| status.as_ref().is_some_and(TaskStatus::has_expired));
        for (task, status) in missed {
            if let Some(action) = self.lifecycle.adopt(&self.policy, task, status, self.time_and_jitter()) {
                self.call_driver(task, action);
            }
        }
        all
    }

    fn driver_events(&self) -> SelectAll<BoxStream<'static, (usize, TaskEventKind)>> {
        let events_of = |task| {
            let (driver, key) = self.driver(task)?;
            Some(driver.events(&key).map(move |event| (task, event)).boxed())
        };
        (0..self.policy.tasks.len()).filter_map(events_of).collect()
    }

    fn apply_desired(&mut self, desired: &DesiredState, now: Timestamp) {
        let alloc = self.alloc.updated(desired.alloc.clone());
        if !alloc.is_same_version(&self.alloc)
            && let Some(policy) =
                GroupPolicy::new(&alloc.job, alloc.group(), &self.lifecycle, self.config.kill_timeout_max)
        {
            self.alloc = alloc;
            self.policy = policy;
        }
        self.update_drivers();
        match &desired.admission {
            Admission::Undecided => {}
            Admission::Blocked(blocker) => self.lifecycle.set_blocker(Some(blocker), now),
            Admission::Admitted => self.lifecycle.set_blocker(None, now),
        }
        if desired.skips_delays || desired.is_forced {
            self.lifecycle.skip_delays(&mut self.policy);
        }
        if let Some(cause) = desired.stop {
            self.lifecycle.stop(&self.policy, cause, now);
        }
        if desired.is_forced {
            self.lifecycle.skip_poststop();
        }
    }

    /// Returns how soon to call this again.
    fn enforce_drain_deadline(&mut self, desired: &DesiredState, now: Timestamp) -> Option<Duration> {
        self.lifecycle.enforce_drain_deadline(&self.policy, desired.drain_deadline?, now)
    }

    fn update_drivers(&self) {
        let Some(unit) = &self.alloc.job.unit else { return };
        for (driver, key) in (0..self.policy.tasks.len()).filter_map(|task| self.driver(task)) {
            driver.update(&key, TaskUpdate { unit_state: Some(unit.state) });
        }
    }

    fn apply_heartbeat_stop(&mut self, now: Timestamp) -> HeartbeatStatus {
        let status = self.config.heartbeat_stop.status(self.alloc.id());
        match status {
            HeartbeatStatus::Unacknowledged | HeartbeatStatus::Running => {}
            HeartbeatStatus::Expired { .. } => self.lifecycle.expire(&self.policy, now),
            HeartbeatStatus::Overdue => self.lifecycle.kill(&self.policy, now),
        }
        status
    }

    fn reconcile_hooks(&mut self, may_start: bool, now: Timestamp) {
        for (task, signal) in self.task_hooks.reconcile(&self.alloc, &mut self.lifecycle, &self.policy, may_start, now)
        {
            self.call_driver(task, DriverAction::Signal(signal));
        }
    }

    /// Comes before the lifecycle advances, so that catalogs drop a service before its task is signalled.
    async fn reconcile_services(&mut self) {
        let has_deregistered = self.services.reconcile(&self.alloc, &mut self.lifecycle, &self.policy);
        if has_deregistered {
            self.store().await.ok();
            self.report(false);
            self.services.deregistered().await;
        }
    }

    fn time_and_jitter(&self) -> TimeAndJitter {
        TimeAndJitter { now: self.alloc.now(), jitter: self.alloc.random().fraction() }
    }

    fn driver(&self, task: usize) -> Option<(Arc<dyn Driver>, TaskKey)> {
        let task = self.alloc.task(self.lifecycle.task_name(task));
        Some((task.driver().ok()?, task.key()))
    }

    fn fail_start(&mut self, task: usize, error: &StoreError) {
        let status =
            TaskStatus::failed(self.lifecycle.attempt(task), self.alloc.now(), TaskEnd::NotStarted(error.to_string()));
        self.pending.push(future::ready(Completion::Status(task, status)).boxed());
    }

    fn call_driver(&mut self, task: usize, action: DriverAction) {
        let attempt = self.lifecycle.attempt(task);
        let call = match (action, self.driver(task)) {
            (DriverAction::Start, _) => {
                let task_ref = self.alloc.task(self.lifecycle.task_name(task));
                let prepared =
                    start::prepare(self.config.hooks.clone(), task_ref, attempt, self.policy.tasks[task].kill_timeout);
                return self.pending.push(prepared.map(move |start| Completion::Prepared(task, start)).boxed());
            }
            (DriverAction::Signal(signal), Some((driver, key))) => driver.signal(&key, attempt, signal),
            (DriverAction::Stop(signal), Some((driver, key))) => driver.stop(&key, attempt, signal),
            (DriverAction::Kill, Some((driver, key))) => driver.kill(&key),
            (_, None) => return,
        };
        self.pending.push(call.map(|()| Completion::Nothing).boxed());
    }

    fn handle_completion(&mut self, completion: Completion) {
        match completion {
            Completion::Prepared(task, PreparedStart { events, start }) => {
                for event in events {
                    self.lifecycle.add_event(task, self.alloc.now(), event);
                }
                self.pending.push(start.map(move |status| Completion::Status(task, status)).boxed());
            }
            Completion::Status(task, status) => self.handle_status(task, Some(status)),
            Completion::Nothing => {}
        }
    }

    fn handle_status(&mut self, task: usize, status: Option<TaskStatus>) {
        let Some(status) = status else { return };
        let has_exited_again = status.ended.is_some() && status.attempt > 1;
        self.lifecycle.observe(&self.policy, task, status, self.time_and_jitter());
        if has_exited_again {
            // A task may restart for ever, and only a sync compacts the store.
            self.sync_in_background();
        }
    }

    /// A start with events, such as an image's pull, is a slow one. So the servers hear of them before it ends.
    fn handle_driver_event(&mut self, task: usize, event: TaskEventKind) {
        self.lifecycle.add_event(task, self.alloc.now(), event);
        self.reports_eagerly = true;
    }

    fn handle_hook_event(&mut self, task: usize, event: HookEvent) {
        self.reports_eagerly |= matches!(event, HookEvent::Task(_) | HookEvent::Missing(_));
        self.task_hooks.handle_event(task, event, &mut self.lifecycle, &self.policy, self.alloc.now());
    }

    fn count_health_change(&mut self) {
        self.health_changes = (self.health_changes + 1) % HEALTH_CHANGES_PER_SYNC;
        if self.health_changes == 0 {
            self.sync_in_background();
        }
    }

    fn handle_request(&mut self, Request { task, command, reply }: Request) {
        reply.send(self.run_command(task.as_deref(), command)).ok();
    }

    fn run_command(&mut self, task: Option<&str>, command: TaskCommand) -> Result<(), CommandError> {
        let position = |task: &str| {
            let found = self.lifecycle.task_names().position(|name| **name == *task);
            found.ok_or_else(|| CommandError::NotRunning(task.into()))
        };
        let task = task.map(position).transpose()?;
        let now = self.alloc.now();
        let disk_size = self.alloc.group().ephemeral_disk.size;
        match command {
            TaskCommand::Restart { all_tasks, skip_delays } => {
                let policy = if skip_delays { &self.policy.without_delays() } else { &self.policy };
                if all_tasks {
                    self.lifecycle.restart_all(policy, now)?;
                } else {
                    self.lifecycle.restart(policy, task, now)?;
                }
            }
            TaskCommand::WarnOverSize { used } => self.lifecycle.warn_over_size(used, disk_size, now),
            TaskCommand::Evict { used } => self.lifecycle.evict(&self.policy, used, disk_size, now),
            TaskCommand::Signal(signal) => {
                for task in self.lifecycle.running(task)? {
                    self.lifecycle.add_event(task, now, TaskEventKind::Signalled { signal: signal.to_string() });
                    self.call_driver(task, DriverAction::Signal(signal));
                }
            }
        }
        Ok(())
    }

    /// Writes whichever of the allocation and its lifecycle has changed.
    async fn store(&mut self) -> Result<(), StoreError> {
        let id = self.alloc.id();
        let log = |error: &StoreError| tracing::error!("cannot record allocation {}: {error}", id.short());
        if !self.stored_alloc.as_ref().is_some_and(|stored| stored.is_same_version(&self.alloc)) {
            self.config.store.save_alloc(&self.alloc).await.inspect_err(log)?;
            self.stored_alloc = Some(self.alloc.clone());
        }
        if self.stored_lifecycle.as_ref() != Some(&self.lifecycle) {
            self.config.store.save_lifecycle(id, &self.lifecycle).await.inspect_err(log)?;
            self.stored_lifecycle = Some(self.lifecycle.clone());
        }
        Ok(())
    }

    /// The sync is spawned, because polled by this runner it could hold the store's lock while the runner waits for it.
    fn sync(&self) -> impl Future<Output = ()> + use<> {
        let store = self.config.store.clone();
        tokio::spawn(async move { store.sync().await.inspect_err(|error| tracing::error!("{error}")) }).map(drop)
    }

    fn sync_in_background(&mut self) {
        self.pending.push(self.sync().map(|()| Completion::Nothing).boxed());
    }

    fn report(&mut self, is_undecided: bool) {
        let progress = self.lifecycle.progress(&self.policy);
        let is_starting = is_undecided || self.lifecycle.is_starting() || self.task_hooks.are_starting();
        // A report that the allocation has merely arrived would cost the servers a write, and delay the one that it runs.
        let may_wait = !self.reports_eagerly && Instant::now() < self.first_report_by;
        let is_too_early = is_starting && may_wait && !self.lifecycle.has_finished();
        // Reporting under the channel's lock keeps the manager from repeating an older report after this one.
        self.progress.send_if_modified(|current| {
            let has_changed = *current != progress;
            let is_unreported = has_changed || !self.reports_eagerly;
            if is_unreported && !is_too_early {
                self.config.uplink.report(AllocReport { alloc: self.alloc.id(), progress: progress.clone() });
                self.reports_eagerly = true;
            }
            *current = progress;
            has_changed
        });
    }
}
