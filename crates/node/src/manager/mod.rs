//! The node's one loop: takes assignments, gives each allocation a runner, admits them, and has them collected.

mod chores;
mod collection;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use drover_model::alloc::StopCause;
use drover_model::node::{DriverHealth, NodeInfo};
use drover_model::progress::{AllocReport, Progress};
use drover_model::{AllocId, Index, Timestamp};
use drover_protocol::call::{CallError, NodeMeta};
use drover_protocol::session::Assignment;
use drover_protocol::uplink::{Assigned, Event};
use futures_util::stream::{BoxStream, SelectAll};
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::allocation::{self, Allocation};
use crate::driver::Offer;
use crate::ground::volumes;
use crate::lifecycle::AllocLifecycle;
use crate::runner::{self, Gate, Handle, Orders};
use crate::site::{Site, now, sleep};
use crate::store::Remembered;
use crate::{Node, meta, services};

pub(crate) enum Command {
    Find(AllocId, oneshot::Sender<Result<Handle, CallError>>),
    All(oneshot::Sender<Vec<Handle>>),
    Meta(meta::Changes, oneshot::Sender<Result<NodeMeta, CallError>>),
    Volume(volumes::Edit, oneshot::Sender<Result<Option<std::path::PathBuf>, CallError>>),
    Collect(Option<AllocId>, oneshot::Sender<Result<Vec<oneshot::Receiver<()>>, CallError>>),
    StopAll(oneshot::Sender<()>),
}

struct Entry {
    handle: Handle,
    /// A copy of what its runner has been told.
    orders: Orders,
    /// Set once its runner has ended.
    finished: Option<Timestamp>,
    /// Whether the servers no longer know it.
    forgotten: bool,
    /// Those who have asked for it to be collected now, and wait for that.
    collectors: Vec<oneshot::Sender<()>>,
}

impl Entry {
    fn order(&mut self, edit: impl FnOnce(&mut Orders)) {
        let before = self.orders.clone();
        edit(&mut self.orders);
        if self.orders != before {
            self.handle.orders.send_replace(self.orders.clone());
        }
    }

    /// The first cause stands.
    fn stop(&mut self, cause: StopCause) {
        self.order(|orders| orders.stop = orders.stop.or(Some(cause)));
    }

    fn is_waiting(&self) -> bool {
        let Orders { gate, confirmed, stop, .. } = &self.orders;
        *gate != Gate::Open && *confirmed && stop.is_none() && self.finished.is_none()
    }
}

/// What one of the manager's own tasks did.
enum Done {
    Ran(AllocId),
    Collected(AllocId),
    Listed(&'static str, Vec<String>),
    Nothing,
}

pub(crate) struct Manager {
    site: Arc<Site>,
    node: Node,
    allocs: BTreeMap<AllocId, Entry>,
    /// The last reports of collected allocations, until the servers forget them.
    collected: BTreeMap<AllocId, Progress>,
    collecting: bool,
    meta: NodeMeta,
    tasks: JoinSet<Done>,
    has_synced: bool,
    /// The servers' latest restore of a backup.
    restored: Option<Index>,
    /// The allocations with a sticky disk that the servers have lost, as by a restore. Nobody has asked for their data to
    /// be deleted, so each is kept until the next allocation of its index has taken it over.
    orphans: BTreeSet<AllocId>,
    closing: Option<Closing>,
}

struct Closing {
    since: Instant,
    waiters: Vec<oneshot::Sender<()>>,
}

impl Manager {
    pub(crate) fn new(site: Arc<Site>, node: Node, remembered: Remembered) -> Self {
        let mut manager = Self {
            meta: meta::overlay(&site.config.meta, remembered.meta),
            site,
            node,
            allocs: BTreeMap::new(),
            collected: remembered.collected,
            collecting: false,
            tasks: JoinSet::new(),
            has_synced: false,
            restored: None,
            orphans: BTreeSet::new(),
            closing: None,
        };
        for (work, life) in remembered.allocs {
            let gate = if life.as_ref().is_some_and(AllocLifecycle::has_begun) { Gate::Open } else { Gate::Undecided };
            manager.add(
                Orders { work: Arc::new(work), gate, confirmed: false, stop: None, skips_delays: false, hurry: false },
                life,
            );
        }
        manager
    }

    pub(crate) async fn run(mut self, mut events: mpsc::Receiver<Event>, mut commands: mpsc::Receiver<Command>) {
        let mut health = self.describe().await;
        self.tasks.spawn(services::sync::keep(self.site.clone()).map(|()| Done::Nothing));
        loop {
            let wake = self.do_chores();
            tokio::select! {
                Some(event) = events.recv() => self.hear(event).await,
                Some(command) = commands.recv() => self.obey(command).await,
                Some((driver, health)) = health.next() => self.site.redescribe(|info| set_health(&self.site, info, driver, health)),
                Some(done) = self.tasks.join_next() => match done.map_err(|error| error.try_into_panic()) {
                    Ok(done) => self.conclude(done).await,
                    // Its allocation would be left with nobody in charge. A restarted agent adopts it.
                    Err(Ok(panic)) => std::panic::resume_unwind(panic),
                    Err(Err(_)) => return,
                },
                () = sleep(wake) => {}
            }
        }
    }

    /// Tells the servers what the node is, and returns later changes in its drivers' health.
    async fn describe(&mut self) -> SelectAll<BoxStream<'static, (&'static str, DriverHealth)>> {
        let (mut all, mut first) = (SelectAll::new(), Vec::new());
        for (&name, driver) in &self.site.drivers {
            let mut health = driver.health().map(move |health| (name, health)).boxed();
            first.extend(health.next().await);
            all.push(health);
        }
        let of_consul = services::sync::first_attributes(&self.site).await;
        self.site.redescribe(|info| {
            info.meta = self.meta.effective.clone();
            info.attributes.extend(of_consul);
            first.into_iter().for_each(|(driver, health)| set_health(&self.site, info, driver, health));
        });
        all
    }

    fn add(&mut self, orders: Orders, life: Option<AllocLifecycle>) {
        let id = orders.work.id();
        let Some((handle, runner)) = runner::new(self.site.clone(), orders.clone(), life) else {
            return tracing::error!("the record of allocation {} does not fit its job", id.short());
        };
        self.site.heartbeat_stop.track(&orders.work);
        self.allocs.insert(id, Entry { handle, orders, finished: None, forgotten: false, collectors: Vec::new() });
        self.tasks.spawn(async move {
            runner.await;
            Done::Ran(id)
        });
    }

    async fn hear(&mut self, event: Event) {
        match event {
            Event::Assigned(Assigned { whole, allocs, mut forgotten, restored }) => {
                if whole {
                    let listed: HashSet<_> = allocs.iter().map(|alloc| alloc.id).collect();
                    forgotten.extend(self.allocs.keys().chain(self.collected.keys()).filter(|id| !listed.contains(id)));
                    self.find_orphans(&forgotten, restored);
                    self.look_for_strays();
                }
                for alloc in allocs {
                    self.assign(alloc, whole);
                }
                for id in forgotten {
                    self.forget(id).await;
                }
                if whole {
                    self.site.heartbeat_stop.count_sync();
                }
            }
            Event::Call { call, link, .. } => {
                let node = self.node.clone();
                self.tasks.spawn(async move {
                    node.answer(call, link).await;
                    Done::Nothing
                });
            }
        }
    }

    fn assign(&mut self, assignment: Assignment, report_again: bool) {
        let Assignment { id, ended, unconfirmed, skips_delays, .. } = assignment;
        let stop = assignment.stop.or(ended.then_some(StopCause::NodeLost));
        let report = |progress: &Progress| {
            if report_again {
                self.site.uplink.report(AllocReport { alloc: id, progress: progress.clone() });
            }
        };
        if let Some(last) = self.collected.get(&id) {
            return report(last);
        }
        let Some(mut work) = Allocation::assigned(assignment) else {
            return tracing::error!("allocation {} names a group that its job does not have", id.short());
        };
        work.placement.restored = self.restored;
        work.placement.previous_allocs.extend(self.orphans_for(&work));
        let work = Arc::new(work);
        match self.allocs.get_mut(&id) {
            Some(entry) => {
                report(&entry.handle.progress.borrow());
                entry.forgotten = false;
                if entry.finished.is_none() {
                    self.site.heartbeat_stop.track(&work);
                }
                if ended || stop == Some(StopCause::NodeLost) {
                    self.site.heartbeat_stop.expire(id);
                }
                entry.order(|orders| {
                    (orders.confirmed, orders.stop) = (true, orders.stop.or(stop));
                    orders.skips_delays = skips_delays;
                    if orders.work.placement.parking.resumed != work.placement.parking.resumed {
                        // Whoever had its room meanwhile may not have exited yet.
                        orders.gate = Gate::Undecided;
                    }
                    if orders.work != work {
                        orders.work = work;
                    }
                });
            }
            None if unconfirmed => {
                let progress = Progress { status: drover_model::progress::AllocStatus::Lost, ..Progress::default() };
                self.site.uplink.report(AllocReport { alloc: id, progress });
            }
            None if ended => {}
            None => self
                .add(Orders { work, gate: Gate::Undecided, confirmed: true, stop, skips_delays, hurry: false }, None),
        }
    }

    async fn forget(&mut self, id: AllocId) {
        if let Some(entry) = self.allocs.get_mut(&id) {
            entry.forgotten = true;
            entry.stop(StopCause::NotNeeded);
        } else if self.collected.remove(&id).is_some()
            && let Err(error) = self.site.store.forget(id).await
        {
            tracing::warn!("{error}");
        }
    }

    /// A driver holds tasks that the node does not know only if the node's own records were lost.
    fn look_for_strays(&mut self) {
        if std::mem::replace(&mut self.has_synced, true) {
            return;
        }
        for id in self.site.ground.occupants().filter(|id| !self.allocs.contains_key(id)) {
            let site = self.site.clone();
            self.tasks.spawn(async move {
                site.ground.clear(&site, id).await;
                Done::Nothing
            });
        }
        for (&name, driver) in &self.site.drivers {
            let keys = driver.keys();
            self.tasks.spawn(async move { Done::Listed(name, keys.await) });
        }
    }

    async fn conclude(&mut self, done: Done) {
        match done {
            Done::Ran(id) => {
                self.site.heartbeat_stop.release(id);
                if let Some(entry) = self.allocs.get_mut(&id) {
                    let last = entry.handle.progress.borrow().tasks.iter().filter_map(|task| task.finished).max();
                    entry.finished = Some(last.unwrap_or_else(now));
                }
            }
            Done::Collected(id) => {
                self.collecting = false;
                self.orphans.remove(&id);
                let Some(entry) = self.allocs.remove(&id) else { return };
                self.collected.insert(id, entry.handle.progress.borrow().clone());
                if entry.forgotten {
                    self.forget(id).await;
                }
            }
            Done::Listed(driver, keys) => {
                for key in keys
                    .into_iter()
                    .filter(|key| !allocation::alloc_of(key).is_some_and(|id| self.allocs.contains_key(&id)))
                {
                    let forgotten = self.site.drivers[driver].forget(key);
                    self.tasks.spawn(async move {
                        forgotten.await;
                        Done::Nothing
                    });
                }
            }
            Done::Nothing => {}
        }
    }

    async fn obey(&mut self, command: Command) {
        match command {
            Command::Find(id, answer) => {
                let why = if self.collected.contains_key(&id) { "has been collected from" } else { "is not on" };
                let missing =
                    || CallError::NotFound(format!("allocation {} {why} node {}", id.short(), self.site.config.name));
                answer.send(self.allocs.get(&id).map(|entry| entry.handle.clone()).ok_or_else(missing)).ok();
            }
            Command::All(answer) => drop(answer.send(self.allocs.values().map(|entry| entry.handle.clone()).collect())),
            Command::Meta(changes, answer) => drop(answer.send(self.apply_meta(changes).await)),
            Command::Volume(edit, answer) => {
                let running = self.allocs.values().filter(|entry| entry.finished.is_none());
                let running: Vec<_> = running.map(|entry| entry.orders.work.clone()).collect();
                answer.send(volumes::edit(&self.site, edit, &running).await).ok();
            }
            Command::Collect(only, answer) => drop(answer.send(self.hasten_collection(only))),
            Command::StopAll(waiter) => {
                let closing =
                    self.closing.get_or_insert_with(|| Closing { since: Instant::now(), waiters: Vec::new() });
                closing.waiters.push(waiter);
            }
        }
    }

    async fn apply_meta(&mut self, changes: meta::Changes) -> Result<NodeMeta, CallError> {
        let meta = meta::apply(&self.meta, changes)?;
        if meta != self.meta {
            self.site.store.save_meta(&meta.dynamic).await.map_err(|error| CallError::Failed(error.to_string()))?;
            self.site.redescribe(|info| info.meta = meta.effective.clone());
            self.meta = meta.clone();
        }
        Ok(meta)
    }
}

fn set_health(site: &Site, info: &mut NodeInfo, driver: &str, health: DriverHealth) {
    let (Offer { attributes, permits }, prefix) = (site.drivers[driver].offer(), format!("driver.{driver}."));
    // What a daemon said of itself is kept while it is away, since restarting tasks may refer to it.
    info.attributes.extend(attributes.into_iter().map(|(name, value)| (format!("{prefix}{name}"), value)));
    if !permits.is_empty() {
        info.privileges.insert(driver.into(), permits);
    }
    let attribute = format!("driver.{driver}");
    match health {
        DriverHealth::Healthy => info.attributes.insert(attribute, "1".into()),
        DriverHealth::Unusable(_) => info.attributes.remove(&attribute),
    };
    info.drivers.insert(driver.into(), health);
}
