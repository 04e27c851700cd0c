//! `stop_on_client_after`: stops the groups that must not run on once the servers may have replaced them.
//!
//! This follows the leader's acknowledgements, tells the runners what `timers` decides, and gives the supervisor the same
//! times as deadlines, for the case that the agent dies or freezes. It has a loop of its own, because a deadline that
//! waited for a busy manager or runner to postpone it would stop a healthy task.

mod timers;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use drover_model::AllocId;
use drover_protocol::uplink::Uplink;
use drover_supervisor::{Supervisor, uptime};
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};

use crate::allocation::{self, Allocation};
use crate::site::sleep;
use crate::store::Store;
pub(crate) use timers::HeartbeatStatus;
use timers::{Ack, StopPolicy, Timer, TimerState, Timers};

/// The runtime's clock stands still during a suspend, and the uptime does not.
const SLEEP_MAX: Duration = Duration::from_secs(1);
/// Only a sync compacts the store.
const WRITES_PER_SYNC: u32 = 256;

/// What the next agent needs in order to count on.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct HeartbeatRecord {
    /// An uptime means nothing in another boot. No task outlives one, and none then starts unacknowledged.
    boot: String,
    #[serde(rename = "heard")]
    last_ack: Option<Ack>,
    #[serde(rename = "counts")]
    timers: BTreeMap<AllocId, TimerState>,
}

pub(crate) struct HeartbeatStop {
    supervisor: Supervisor,
    uplink: Uplink,
    boot: String,
    state: Mutex<State>,
    /// Wakes the loop after an edit.
    edited: Notify,
    /// Speaks when the status of any allocation has changed.
    statuses: watch::Sender<BTreeMap<AllocId, HeartbeatStatus>>,
}

struct State {
    timers: Timers,
    /// The earlier agent's, until their allocations are tracked again.
    remembered: BTreeMap<AllocId, TimerState>,
    /// How many whole lists of work the manager has applied.
    syncs: u64,
}

impl HeartbeatStop {
    pub(crate) fn new(supervisor: Supervisor, uplink: Uplink, record: Option<HeartbeatRecord>) -> Self {
        let boot = drover_supervisor::boot_id().unwrap_or_default();
        let record = record.filter(|record| record.boot == boot).unwrap_or_default();
        let timers = Timers { last_ack: record.last_ack, ..Timers::default() };
        let state = Mutex::new(State { timers, remembered: record.timers, syncs: 0 });
        Self { supervisor, uplink, boot, state, edited: Notify::new(), statuses: watch::Sender::default() }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Follows an allocation's setting as it is now. It must come before the runner hears of the same.
    pub(crate) fn track(&self, work: &Allocation) {
        let group = work.group();
        let Some(after) = group.disconnect.stop_on_client_after else { return self.release(work.id()) };
        let tasks = group.tasks.iter().map(|task| (work.task_key(&task.name), allocation::kill_signal(task).number()));
        let policy = StopPolicy { after: after.0, time_to_stop: group.time_to_stop(), tasks: tasks.collect() };
        let mut state = self.lock();
        let known = state.timers.allocs.get(&work.id()).map(|timer| timer.state);
        let count = known.or(state.remembered.remove(&work.id())).unwrap_or_else(|| TimerState::new(uptime()));
        state.timers.allocs.insert(work.id(), Timer { policy, state: count });
        self.edited.notify_one();
    }

    /// Begins an allocation's time to stop, if it has the setting, because it is known to have been given up.
    pub(crate) fn expire(&self, id: AllocId) {
        self.lock().timers.expire(id, uptime());
        self.edited.notify_one();
    }

    pub(crate) fn release(&self, id: AllocId) {
        let mut state = self.lock();
        let Some(timer) = state.timers.allocs.remove(&id) else { return };
        for (key, _) in &timer.policy.tasks {
            self.supervisor.set_deadline(key, None);
        }
        self.edited.notify_one();
    }

    /// A session's acknowledgements count only once its list of work has been applied: that list names what the
    /// servers have given up, which no acknowledgement may prolong.
    pub(crate) fn count_sync(&self) {
        self.lock().syncs += 1;
        self.edited.notify_one();
    }

    /// It reads the clock, so an agent that has been frozen starts nothing on an old answer.
    pub(crate) fn status(&self, id: AllocId) -> HeartbeatStatus {
        let State { timers, .. } = &*self.lock();
        timers.allocs.get(&id).map_or(HeartbeatStatus::Running, |timer| timer.status(timers.last_ack, uptime()))
    }

    /// Resolves once the allocation's status may differ from `known`.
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
            never = self.follow(&records) => never,
            never = save(records.subscribe(), store) => never,
        }
    }

    async fn follow(&self, records: &watch::Sender<Option<HeartbeatRecord>>) -> Infallible {
        let mut acknowledgements = self.uplink.acknowledgements();
        let mut taken = None;
        loop {
            let wait = {
                let State { timers, syncs, .. } = &mut *self.lock();
                let now = uptime();
                let latest = *acknowledgements.borrow_and_update();
                if let Some(latest) = latest.filter(|it| it.syncs <= *syncs && Some(*it) != taken) {
                    timers.acknowledge(Ack { sent: now.saturating_sub(latest.sent.elapsed()), ttl: latest.ttl }, now);
                    taken = Some(latest);
                }
                timers.advance(now);
                self.uplink.want_acknowledgements(!timers.allocs.is_empty());
                if timers.awaits_acknowledgement() && latest == taken {
                    self.uplink.ask_for_acknowledgement();
                }
                self.publish(timers, now, records);
                timers.next_change(now).map(|next| (next - now).min(SLEEP_MAX))
            };
            tokio::select! {
                Ok(()) = acknowledgements.changed() => {}
                () = self.edited.notified() => {}
                () = sleep(wait) => {}
            }
        }
    }

    /// The supervisor's deadlines are set under the lock that [`Self::status`] takes, so no start gets ahead of them.
    fn publish(&self, timers: &Timers, now: Duration, records: &watch::Sender<Option<HeartbeatRecord>>) {
        for (key, deadline) in timers.allocs.values().flat_map(|timer| timer.deadlines(timers.last_ack)) {
            self.supervisor.set_deadline(key, Some(deadline));
        }
        let statuses = timers.allocs.iter().map(|(&id, timer)| (id, timer.status(timers.last_ack, now)));
        replace_if_changed(&self.statuses, statuses.collect());
        let counts: BTreeMap<_, _> = timers.allocs.iter().map(|(&id, timer)| (id, timer.state)).collect();
        let record = (!counts.is_empty()).then(|| HeartbeatRecord {
            boot: self.boot.clone(),
            last_ack: timers.last_ack,
            timers: counts,
        });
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
        let mut outcome = store.save_heartbeat_stop(record.as_ref()).await;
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
