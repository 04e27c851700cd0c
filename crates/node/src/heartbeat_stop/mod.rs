//! `stop_on_client_after`: stops the groups that must not run on once the servers may have replaced them.
//!
//! This follows the leader's acknowledgements, tells the runners what `timers` decides, and gives the drivers the same
//! times as deadlines, for the case that the agent dies or freezes. It has a loop of its own, because a deadline that
//! waited for a busy manager or runner to postpone it would stop a healthy task.

mod timers;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use drover_driver::runtime::sleep_or_forever;
use drover_driver::{Deadline, Driver, TaskKey};
use drover_hooks::AllocRef;
use drover_model::AllocId;
use drover_protocol::uplink::{Acknowledgement, Uplink};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};

pub(crate) use self::timers::HeartbeatStatus;
use self::timers::{Ack, StopPolicy, Timer, TimerState, Timers};
use crate::store::{Key, Store};

/// The runtime's clock stands still during a suspend and the uptime does not, so no sleep is trusted for longer.
const SLEEP_MAX: Duration = Duration::from_secs(1);
/// Only a sync compacts the store.
const WRITES_PER_SYNC: u32 = 256;

/// The machine's time since it booted, which no setting of the clock changes.
pub trait BootClock: Send + Sync {
    /// Differs in each boot.
    fn boot_id(&self) -> String;
    fn uptime(&self) -> Duration;
}

/// The kernel's own [`BootClock`], by which drivers count their deadlines.
pub struct SystemBootClock;

impl BootClock for SystemBootClock {
    fn boot_id(&self) -> String {
        drover_supervisor::boot_id().unwrap_or_default()
    }

    fn uptime(&self) -> Duration {
        drover_driver::uptime()
    }
}

/// What the next agent needs to go on with the timers.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct HeartbeatRecord {
    /// An uptime means nothing in another boot. No task outlives a boot, and none then starts unacknowledged.
    boot: String,
    #[serde(rename = "heard")]
    last_ack: Option<Ack>,
    #[serde(rename = "counts")]
    timers: BTreeMap<AllocId, TimerState>,
}

pub(crate) struct HeartbeatStop {
    uplink: Uplink,
    clock: Box<dyn BootClock>,
    boot: String,
    state: Mutex<State>,
    /// Wakes the loop after an edit.
    edited: Notify,
    /// Changes whenever the status of any allocation does.
    statuses: watch::Sender<BTreeMap<AllocId, HeartbeatStatus>>,
}

struct State {
    timers: Timers,
    /// The driver of each task that has a timer.
    drivers: BTreeMap<TaskKey, Arc<dyn Driver>>,
    /// The earlier agent's timers, until their allocations are tracked again.
    restored: BTreeMap<AllocId, TimerState>,
    /// How many whole lists of assignments the manager has applied.
    syncs: u64,
}

impl State {
    fn set_deadline(&self, key: &TaskKey, deadline: Option<Deadline>) {
        if let Some(driver) = self.drivers.get(key) {
            driver.set_deadline(key, deadline);
        }
    }
}

impl HeartbeatStop {
    pub(crate) fn new(uplink: Uplink, clock: Box<dyn BootClock>, record: Option<HeartbeatRecord>) -> Self {
        let boot = clock.boot_id();
        let record = record.filter(|record| record.boot == boot).unwrap_or_default();
        let timers = Timers { last_ack: record.last_ack, ..Timers::default() };
        let state = Mutex::new(State { timers, drivers: BTreeMap::new(), restored: record.timers, syncs: 0 });
        Self { uplink, clock, boot, state, edited: Notify::new(), statuses: watch::Sender::default() }
    }

    /// Follows an allocation's setting as it is now. This must come before its runner hears of the same version.
    pub(crate) fn track(&self, alloc: &AllocRef) {
        let id = alloc.id();
        let group = alloc.group();
        let Some(after) = group.disconnect.stop_on_client_after else { return self.release(id) };
        let tasks =
            group.tasks.iter().map(|task| (TaskKey::new(id, &task.name), task.kill_signal_or_default().number()));
        let policy = StopPolicy { after: after.0, time_to_stop: group.time_to_stop(), tasks: tasks.collect() };
        let mut all = self.state.lock();
        let known = all.timers.allocs.get(&id).map(|timer| timer.state);
        let state = known.or(all.restored.remove(&id)).unwrap_or_else(|| TimerState::new(self.clock.uptime()));
        all.timers.allocs.insert(id, Timer { policy, state });
        all.drivers.extend(alloc.tasks().filter_map(|task| Some((task.key(), task.driver().ok()?))));
        self.edited.notify_one();
    }

    /// Begins an allocation's time to stop, if it has the setting, because the servers are known to have given it up.
    pub(crate) fn expire(&self, id: AllocId) {
        self.state.lock().timers.expire(id, self.clock.uptime());
        self.edited.notify_one();
    }

    pub(crate) fn release(&self, id: AllocId) {
        let mut state = self.state.lock();
        let Some(timer) = state.timers.allocs.remove(&id) else { return };
        for (key, _) in &timer.policy.tasks {
            state.set_deadline(key, None);
            state.drivers.remove(key);
        }
        self.edited.notify_one();
    }

    /// A session's acknowledgements count only once its list of assignments has been applied. That list names what the
    /// servers have given up, which no acknowledgement may prolong.
    pub(crate) fn count_sync(&self) {
        self.state.lock().syncs += 1;
        self.edited.notify_one();
    }

    /// Reads the clock, so that an agent which has been frozen starts nothing on an old answer.
    pub(crate) fn status(&self, id: AllocId) -> HeartbeatStatus {
        let State { timers, .. } = &*self.state.lock();
        timers
            .allocs
            .get(&id)
            .map_or(HeartbeatStatus::Running, |timer| timer.status(timers.last_ack, self.clock.uptime()))
    }

    /// Resolves once the allocation's status differs from `known`.
    pub(crate) async fn changed(&self, id: AllocId, known: HeartbeatStatus) {
        let mut statuses = self.statuses.subscribe();
        while self.status(id) == known {
            // The sender is in `self`, so the channel is open.
            statuses.changed().await.ok();
        }
    }

    pub(crate) async fn run(&self, store: &Store) -> Infallible {
        let records = watch::Sender::default();
        tokio::select! {
            never = self.follow_acknowledgements(&records) => never,
            never = save(records.subscribe(), store) => never,
        }
    }

    async fn follow_acknowledgements(&self, records: &watch::Sender<Option<HeartbeatRecord>>) -> Infallible {
        let mut acknowledgements = self.uplink.acknowledgements();
        let mut applied = None;
        loop {
            let latest = *acknowledgements.borrow_and_update();
            let wait = self.advance(latest, &mut applied, records);
            tokio::select! {
                Ok(()) = acknowledgements.changed() => {}
                () = self.edited.notified() => {}
                () = sleep_or_forever(wait) => {}
            }
        }
    }

    /// Returns how soon a status may change.
    fn advance(
        &self,
        latest: Option<Acknowledgement>,
        applied: &mut Option<Acknowledgement>,
        records: &watch::Sender<Option<HeartbeatRecord>>,
    ) -> Option<Duration> {
        let state = &mut *self.state.lock();
        let now = self.clock.uptime();
        if let Some(new) = latest.filter(|ack| ack.syncs <= state.syncs && latest != *applied) {
            state.timers.acknowledge(Ack { sent: now.saturating_sub(new.sent.elapsed()), ttl: new.ttl }, now);
            *applied = latest;
        }
        state.timers.advance(now);
        self.uplink.want_acknowledgements(!state.timers.allocs.is_empty());
        if state.timers.awaits_acknowledgement() && latest == *applied {
            self.uplink.ask_for_acknowledgement();
        }
        self.publish(state, now, records);
        state.timers.next_change(now).map(|next| (next - now).min(SLEEP_MAX))
    }

    /// The drivers' deadlines are set under the lock that [`Self::status`] takes, so no start gets ahead of them.
    fn publish(&self, state: &State, now: Duration, records: &watch::Sender<Option<HeartbeatRecord>>) {
        let Timers { last_ack, allocs } = &state.timers;
        for (key, deadline) in allocs.values().flat_map(|timer| timer.deadlines(*last_ack)) {
            state.set_deadline(key, Some(deadline));
        }
        replace_if_changed(
            &self.statuses,
            allocs.iter().map(|(&id, timer)| (id, timer.status(*last_ack, now))).collect(),
        );
        let timers: BTreeMap<_, _> = allocs.iter().map(|(&id, timer)| (id, timer.state)).collect();
        let record =
            (!timers.is_empty()).then(|| HeartbeatRecord { boot: self.boot.clone(), last_ack: *last_ack, timers });
        replace_if_changed(records, record);
    }
}

fn replace_if_changed<T: PartialEq>(channel: &watch::Sender<T>, new: T) {
    channel.send_if_modified(|current| {
        let old = std::mem::replace(current, new);
        old != *current
    });
}

/// A record that is late or missing only makes the next agent stop tasks sooner, or wait for the servers.
async fn save(mut records: watch::Receiver<Option<HeartbeatRecord>>, store: &Store) -> Infallible {
    let mut unsynced = 0;
    while records.changed().await.is_ok() {
        let record = records.borrow_and_update().clone();
        let mut outcome = store.set(Key::HeartbeatStop, record.as_ref()).await;
        unsynced = (unsynced + 1) % WRITES_PER_SYNC;
        if unsynced == 0 {
            outcome = outcome.and(store.sync().await);
        }
        if let Err(error) = outcome {
            tracing::warn!("{error}");
        }
    }
    std::future::pending().await
}
