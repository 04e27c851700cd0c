//! Carries out one allocation's [`AllocLifecycle`]: tells it what happens, stores it, and does what it decides.

use std::sync::Arc;

use drover_model::Mib;
use drover_model::alloc::StopCause;
use drover_model::event::TaskEventKind;
use drover_model::job::Signal;
use drover_model::progress::{AllocReport, Progress, StartBlocker};
use drover_supervisor::JournalError;
use futures_util::future::BoxFuture;
use futures_util::stream::{BoxStream, FuturesUnordered, SelectAll};
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{mpsc, oneshot, watch};

use crate::allocation::Allocation;
use crate::blocking::blocking;
use crate::driver::Driver;
use crate::heartbeat_stop::HeartbeatStatus;
use crate::lifecycle::{
    AllocLifecycle, CommandError, DriverAction, End, GroupPolicy, Readiness, TaskStatus, TimeAndJitter,
};
use crate::services::{self, Services};
use crate::site::{Site, now, sleep};
use crate::stage::Stage;

const REQUESTS_QUEUED_MAX: usize = 4;
/// A check's health may change for ever, and only a sync compacts the store. One follows so many changes.
const CHANGES_PER_SYNC: u32 = 64;
/// How many untouched names one event lists, and how long each may be.
const NAMES_MAX: usize = 20;
const NAME_CHARS_MAX: usize = 60;

/// What the node wants of an allocation.
#[derive(Clone, PartialEq)]
pub(crate) struct Orders {
    pub work: Arc<Allocation>,
    pub gate: Gate,
    /// Whether the servers have assigned it since this agent started.
    pub confirmed: bool,
    pub stop: Option<StopCause>,
    /// Whether the stop passes over its `shutdown_delay`s.
    pub skips_delays: bool,
    /// Whether the stop may wait no longer for delays and poststop tasks.
    pub hurry: bool,
}

#[derive(Clone, PartialEq)]
pub(crate) enum Gate {
    Undecided,
    Held(StartBlocker),
    /// It has its room.
    Open,
}

/// A request from a user or from the disk's monitor, for one task or for all that run.
pub(crate) struct Request {
    pub task: Option<String>,
    pub wish: TaskCommand,
    pub answer: oneshot::Sender<Result<(), CommandError>>,
}

#[derive(Clone, Copy)]
pub(crate) enum TaskCommand {
    Signal(Signal),
    Restart { all_tasks: bool, skip_delays: bool },
    NoteOverSize { used: Mib },
    Evict { used: Mib },
}

/// The node's end of a runner.
#[derive(Clone)]
pub(crate) struct Handle {
    pub orders: watch::Sender<Orders>,
    pub requests: mpsc::Sender<Request>,
    pub progress: watch::Receiver<Progress>,
}

/// What comes of a call to a driver.
enum Outcome {
    Planned { task: usize, news: Option<TaskEventKind>, untouched: Vec<String>, start: BoxFuture<'static, TaskStatus> },
    Seen(usize, TaskStatus),
    Nothing,
}

pub(crate) struct Runner {
    site: Arc<Site>,
    work: Arc<Allocation>,
    life: AllocLifecycle,
    rules: GroupPolicy,
    services: Services,
    stage: Stage,
    health_changes: u32,
    progress: watch::Sender<Progress>,
    pending: FuturesUnordered<BoxFuture<'static, Outcome>>,
    stored_work: Option<Arc<Allocation>>,
    stored_life: Option<AllocLifecycle>,
    has_reported: bool,
}

/// Makes a runner for new work, or for work that an earlier agent left in `life`. The future ends with the allocation.
pub(crate) fn new(
    site: Arc<Site>,
    orders: Orders,
    life: Option<AllocLifecycle>,
) -> Option<(Handle, impl Future<Output = ()> + Send)> {
    let (work, stored_life) = (orders.work.clone(), life.clone());
    let life = life
        .unwrap_or_else(|| AllocLifecycle::new(work.group().tasks.iter().map(|task| task.name.as_str().into()), now()));
    let rules = work.policy(life.task_names(), site.config.tasks.kill_timeout_max)?;
    let (progress, watched) = watch::channel(life.progress(&rules));
    let (orders, ordered) = watch::channel(orders);
    let (requests, requested) = mpsc::channel(REQUESTS_QUEUED_MAX);
    let stored_work = stored_life.as_ref().map(|_| work.clone());
    let pending = FuturesUnordered::new();
    let services = Services::new(site.clone(), &work, &life);
    let stage = Stage::new(site.clone(), &work, &life);
    let runner = Runner {
        site,
        work,
        life,
        rules,
        services,
        stage,
        health_changes: 0,
        progress,
        pending,
        stored_work,
        stored_life,
        has_reported: false,
    };
    Some((Handle { orders, requests, progress: watched }, runner.run(ordered, requested)))
}

fn moment() -> TimeAndJitter {
    TimeAndJitter { now: now(), jitter: fastrand::f64() }
}

impl Runner {
    async fn run(mut self, mut orders: watch::Receiver<Orders>, mut requests: mpsc::Receiver<Request>) {
        if self.life.has_finished() {
            return self.site.ground.clear(&self.site, self.work.id()).await;
        }
        self.stage.adopt(&self.life).await;
        let mut sightings = self.adopt().await;
        let mut news = self.news();
        // With nothing left running, as after a reboot, the work has likely been replaced: only the servers know.
        let may_go_on_alone = self.life.has_process() || self.work.job.kind.is_system();
        if self.life.has_process() {
            tracing::info!("adopted allocation {}", self.work.id().short());
        }
        loop {
            let current = orders.borrow_and_update().clone();
            self.obey(&current, now());
            self.obey_heartbeat_stop(now());
            let may_start = current.gate == Gate::Open && (current.confirmed || may_go_on_alone);
            self.tend_stage(may_start, now());
            self.tend_services().await;
            let now = now();
            let status = self.obey_heartbeat_stop(now);
            let actions = self.advance(may_start, status, now);
            let stored = self.store().await;
            for (task, action) in actions {
                self.act(task, action, stored.as_ref().err());
            }
            for (driver, key) in self.life.starts_to_cancel(&self.rules).filter_map(|task| self.driver(task)) {
                driver.abandon(&key);
            }
            if self.life.has_finished() {
                self.site.held.release(self.work.id());
                crate::consul::login::log_out_all(&self.site, self.work.id()).await;
                // Its ports go to others as soon as its end is known.
                self.site.ground.clear(&self.site, self.work.id()).await;
            }
            self.report(current.gate == Gate::Undecided);
            if self.life.has_finished() {
                return self.sync().await;
            }
            let has_timer = self.work.group().disconnect.stop_on_client_after.is_some();
            tokio::select! {
                Ok(()) = orders.changed() => {}
                () = self.site.heartbeat_stop.changed(self.work.id(), status), if has_timer => {}
                Some(request) = requests.recv() => self.grant(request),
                Some((task, seen)) = sightings.next() => self.take(seen.map_or(Outcome::Nothing, |seen| Outcome::Seen(task, seen))),
                Some((task, what)) = news.next() => self.tell(task, what),
                heard = self.stage.listen() => self.has_reported |= self.stage.take(heard, &mut self.life, &self.rules, crate::site::now()),
                () = self.services.news() => self.count_health_change(),
                Some(outcome) = self.pending.next() => self.take(outcome),
                () = sleep(self.life.next_wake(now).into_iter().chain(Stage::next_wake(&self.life)).min()) => {}
            }
            // A turn stores and reports every task, so all that is ready shares one, or a group would cost its square.
            while let Some((task, seen)) = sightings.next().now_or_never().flatten() {
                self.take(seen.map_or(Outcome::Nothing, |seen| Outcome::Seen(task, seen)));
            }
            while let Some(outcome) = self.pending.next().now_or_never().flatten() {
                self.take(outcome);
            }
        }
    }

    /// Follows every task, after catching up on those that an earlier agent started.
    async fn adopt(&mut self) -> SelectAll<BoxStream<'static, (usize, Option<TaskStatus>)>> {
        let mut all = SelectAll::new();
        let mut missed = Vec::new();
        for task in 0..self.rules.tasks.len() {
            let Some((driver, key)) = self.driver(task) else { continue };
            let mut sightings = driver.follow(key);
            if self.life.attempt(task) > 0 {
                missed.push((task, sightings.next().await.flatten()));
            }
            all.push(sightings.map(move |seen| (task, seen)).boxed());
        }
        // A task that ended by itself did so before the supervisor stopped the others, and may have completed the group.
        missed.sort_by_key(|(_, seen)| seen.as_ref().is_some_and(TaskStatus::has_expired));
        for (task, seen) in missed {
            if let Some(action) = self.life.adopt(&self.rules, task, seen, moment()) {
                self.act(task, action, None);
            }
        }
        all
    }

    fn news(&self) -> SelectAll<BoxStream<'static, (usize, TaskEventKind)>> {
        let news = |task| self.driver(task).map(|(driver, key)| driver.news(key).map(move |what| (task, what)).boxed());
        (0..self.rules.tasks.len()).filter_map(news).collect()
    }

    /// A start with news is a slow one, so the servers hear of it before it ends.
    fn tell(&mut self, task: usize, what: TaskEventKind) {
        self.life.add_event(task, now(), what);
        self.has_reported = true;
    }

    fn obey(&mut self, orders: &Orders, now: drover_model::Timestamp) {
        if !Arc::ptr_eq(&orders.work, &self.work)
            && let Some(rules) = orders.work.policy(self.life.task_names(), self.site.config.tasks.kill_timeout_max)
        {
            (self.work, self.rules) = (orders.work.clone(), rules);
        }
        self.site.units.heed(&self.work);
        match &orders.gate {
            Gate::Undecided => {}
            Gate::Held(hold) => self.life.set_blocker(Some(hold), now),
            Gate::Open => self.life.set_blocker(None, now),
        }
        if orders.skips_delays || orders.hurry {
            self.life.skip_delays(&mut self.rules);
        }
        if let Some(cause) = orders.stop {
            self.life.stop(&self.rules, cause, now);
        }
        if orders.hurry {
            self.life.skip_poststop();
        }
    }

    fn obey_heartbeat_stop(&mut self, now: drover_model::Timestamp) -> HeartbeatStatus {
        let status = self.site.heartbeat_stop.status(self.work.id());
        match status {
            HeartbeatStatus::Unacknowledged | HeartbeatStatus::Running => {}
            HeartbeatStatus::Expired { .. } => self.life.expire(&self.rules, now),
            HeartbeatStatus::Overdue => self.life.kill(&self.rules, now),
        }
        status
    }

    fn tend_stage(&mut self, may_start: bool, now: drover_model::Timestamp) {
        for (task, signal) in self.stage.tend(&self.work, &mut self.life, &self.rules, may_start, now) {
            self.act(task, DriverAction::Signal(signal), None);
        }
    }

    /// Time has passed since the stage was tended, and the steps themselves may bring another task's turn.
    fn advance(
        &mut self,
        may_start: bool,
        status: HeartbeatStatus,
        now: drover_model::Timestamp,
    ) -> Vec<(usize, DriverAction)> {
        self.tend_stage(may_start, now);
        let readiness = |task| self.stage.readiness(task);
        self.life.update_input_wait(&self.rules, self.work.placement.parking, readiness, now);
        let is_ready = |task| status.allows_starts() && *readiness(task) == Readiness::Ready;
        let actions = self.life.advance(&self.rules, may_start, is_ready, now);
        self.tend_stage(may_start, now);
        actions
    }

    /// It comes before any step is taken, so that catalogs drop a service before its task is signalled.
    async fn tend_services(&mut self) {
        if self.services.tend(&self.work, &mut self.life, &self.rules) {
            self.store().await.ok();
            self.report(false);
            self.services.withdrawn().await;
        }
    }

    fn count_health_change(&mut self) {
        self.health_changes = (self.health_changes + 1) % CHANGES_PER_SYNC;
        if self.health_changes == 0 {
            self.pending.push(self.sync().map(|()| Outcome::Nothing).boxed());
        }
    }

    fn name(&self, task: usize) -> Arc<str> {
        self.life.task_names().nth(task).cloned().unwrap_or_default()
    }

    fn driver(&self, task: usize) -> Option<(Arc<dyn Driver>, String)> {
        let name = self.name(task);
        Some((self.site.driver(&self.work, &name).ok()?, self.work.task_key(&name)))
    }

    /// A start that could not be stored is not made, since the next agent would not know of the task.
    fn act(&mut self, task: usize, action: DriverAction, unstored: Option<&JournalError>) {
        let attempt = self.life.attempt(task);
        let failed = move |end| {
            Outcome::Seen(task, TaskStatus { attempt, started: None, ended: Some((now(), end)), dropping: None })
        };
        let call = match (action, unstored, self.driver(task)) {
            (DriverAction::Start, Some(error), _) => {
                std::future::ready(failed(End::NotStarted(error.to_string()))).boxed()
            }
            (DriverAction::Start, None, _) => {
                let (site, work, name) = (self.site.clone(), self.work.clone(), self.name(task));
                Box::pin(async move {
                    let news = match site.ground.prepare(&site, &work).await {
                        Ok(news) => news,
                        Err(why) => return failed(End::NotStarted(why)),
                    };
                    let planned = blocking(move || plan(&site, work, &name, task, attempt, news)).await;
                    planned.unwrap_or_else(|why| failed(End::Hopeless(why)))
                })
            }
            (DriverAction::Signal(signal), _, Some((driver, key))) => {
                driver.signal(key, attempt, signal).map(|()| Outcome::Nothing).boxed()
            }
            (DriverAction::Stop(signal), _, Some((driver, key))) => {
                driver.stop(key, attempt, signal).map(|()| Outcome::Nothing).boxed()
            }
            (DriverAction::Kill, _, Some((driver, key))) => driver.kill(key).map(|()| Outcome::Nothing).boxed(),
            (_, _, None) => return,
        };
        self.pending.push(call);
    }

    fn take(&mut self, outcome: Outcome) {
        match outcome {
            Outcome::Planned { task, news, untouched, start } => {
                news.into_iter().for_each(|news| self.life.add_event(task, now(), news));
                if self.life.attempt(task) == 1 && !untouched.is_empty() {
                    self.life.add_event(task, now(), TaskEventKind::LeftUntouched(untouched));
                }
                self.pending.push(start.map(move |seen| Outcome::Seen(task, seen)).boxed());
            }
            Outcome::Seen(task, seen) => {
                let ends_a_restart = seen.ended.is_some() && seen.attempt > 1;
                self.life.observe(&self.rules, task, seen, moment());
                if ends_a_restart {
                    // A task may restart for ever, and only a sync compacts the store.
                    self.pending.push(self.sync().map(|()| Outcome::Nothing).boxed());
                }
            }
            Outcome::Nothing => {}
        }
    }

    fn grant(&mut self, Request { task, wish, answer }: Request) {
        let index = task.map(|task| {
            self.life.task_names().position(|name| **name == task).ok_or(CommandError::NotRunning(task.into()))
        });
        let outcome = index.transpose().and_then(|task| match wish {
            TaskCommand::Restart { all_tasks, skip_delays } => {
                let rules = if skip_delays { &self.rules.without_delays() } else { &self.rules };
                if all_tasks { self.life.restart_all(rules, now()) } else { self.life.restart(rules, task, now()) }
            }
            TaskCommand::NoteOverSize { used } => {
                self.life.note_over_size(used, self.work.group().ephemeral_disk.size, now());
                Ok(())
            }
            TaskCommand::Evict { used } => {
                self.life.evict(&self.rules, used, self.work.group().ephemeral_disk.size, now());
                Ok(())
            }
            TaskCommand::Signal(signal) => self.life.running(task).map(|tasks| {
                for task in tasks {
                    self.life.add_event(task, now(), TaskEventKind::Signalled { signal: signal.to_string() });
                    self.act(task, DriverAction::Signal(signal), None);
                }
            }),
        });
        answer.send(outcome).ok();
    }

    async fn store(&mut self) -> Result<(), JournalError> {
        let id = self.work.id();
        let complain = |error: &JournalError| tracing::error!("cannot record allocation {}: {error}", id.short());
        if !self.stored_work.as_ref().is_some_and(|stored| Arc::ptr_eq(stored, &self.work)) {
            self.site.store.save_work(&self.work).await.inspect_err(complain)?;
            self.stored_work = Some(self.work.clone());
        }
        if self.stored_life.as_ref() != Some(&self.life) {
            self.site.store.save_life(id, &self.life).await.inspect_err(complain)?;
            self.stored_life = Some(self.life.clone());
        }
        Ok(())
    }

    fn sync(&self) -> impl Future<Output = ()> + use<> {
        let site = self.site.clone();
        // A task of its own: it must not hold the store's lock while this runner waits for that lock.
        tokio::spawn(async move { site.store.sync().await.inspect_err(|error| tracing::error!("{error}")) }).map(drop)
    }

    fn report(&mut self, undecided: bool) {
        let progress = self.life.progress(&self.rules);
        // Word that it has merely arrived would cost the servers a write, and hold up the word that it runs.
        let too_early = !self.has_reported
            && !self.life.has_finished()
            && (undecided || self.life.is_starting() || self.stage.is_busy());
        let (uplink, alloc) = (&self.site.uplink, self.work.id());
        // Sent under the channel's lock, so that the node cannot repeat an older report after this one.
        self.progress.send_if_modified(|current| {
            let changed = *current != progress;
            if !too_early && (changed || !self.has_reported) {
                uplink.report(AllocReport { alloc, progress: progress.clone() });
                self.has_reported = true;
            }
            *current = progress;
            changed
        });
    }
}

fn plan(
    site: &Site,
    work: Arc<Allocation>,
    name: &str,
    task: usize,
    attempt: u64,
    news: Option<TaskEventKind>,
) -> Result<Outcome, TaskEventKind> {
    let driver = site.driver(&work, name).map_err(TaskEventKind::SetupFailed)?;
    services::validate(site, &work, name).map_err(TaskEventKind::SetupFailed)?;
    let setup = site.setup(work, name).map_err(TaskEventKind::SetupFailed)?;
    let mut scope = setup.scope().map_err(TaskEventKind::SetupFailed)?;
    let start = driver.plan(&setup, &mut scope, attempt)?;
    let untouched = scope.unknown().iter().take(NAMES_MAX).map(|name| name.chars().take(NAME_CHARS_MAX).collect());
    Ok(Outcome::Planned { task, news, untouched: untouched.collect(), start })
}
