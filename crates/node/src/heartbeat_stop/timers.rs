//! When each allocation with `stop_on_client_after` must stop. It reads no clock: all times are the machine's uptime.
//!
//! The leader marks a node down no sooner than a TTL after it last heard from it, and replaces such an allocation
//! `stop_on_client_after` and its time to stop later. So the timer rests on the last message that the leader has
//! acknowledged. A message from the leader proves nothing, since the leader may be unable to hear the node.

use std::collections::BTreeMap;
use std::time::Duration;

use drover_driver::{Deadline, TaskKey};
use drover_model::AllocId;
use drover_protocol::uplink::HEARTBEATS_PER_SILENCE;
use serde::{Deserialize, Serialize};

/// The servers' default, for a node that has yet to learn theirs.
const ASSUMED_TTL: Duration = Duration::from_secs(10);
/// The supervisor leaves a live agent this long to begin the stop, because only the agent knows the tasks' order.
const AGENT_ALLOWANCE: Duration = Duration::from_millis(500);

/// What `stop_on_client_after` demands of an allocation now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum HeartbeatStatus {
    /// No task may start until the leader has acknowledged the node.
    Unacknowledged,
    Running,
    /// The allocation must stop, in the usual way. Poststop tasks may start only if it was acknowledged before.
    Expired {
        was_acknowledged: bool,
    },
    /// Its time to stop is used up.
    Overdue,
}

impl HeartbeatStatus {
    pub(crate) fn allows_starts(self) -> bool {
        matches!(self, Self::Running | Self::Expired { was_acknowledged: true })
    }
}

/// The last message that the leader has acknowledged.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ack {
    pub sent: Duration,
    pub ttl: Duration,
}

/// The part of a timer that outlasts the agent.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct TimerState {
    /// When the node learnt that the allocation has the setting.
    since: Duration,
    /// Whether the leader has acknowledged a later message, before the expiry. Until then the node cannot tell how
    /// much time is left: the assignment may have been long on its way, or be from before a reboot.
    is_acknowledged: bool,
    /// This never changes once set: the servers count on the stop even if the node is back in touch.
    expired_at: Option<Duration>,
}

/// What a group says of its stop.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct StopPolicy {
    pub after: Duration,
    pub time_to_stop: Duration,
    /// The key and the kill signal of each task.
    pub tasks: Vec<(TaskKey, i32)>,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Timer {
    pub policy: StopPolicy,
    pub state: TimerState,
}

#[derive(Debug, Default)]
pub(super) struct Timers {
    pub last_ack: Option<Ack>,
    pub allocs: BTreeMap<AllocId, Timer>,
}

impl TimerState {
    pub(super) fn new(now: Duration) -> Self {
        Self { since: now, is_acknowledged: false, expired_at: None }
    }
}

impl Timer {
    /// The timer starts when the next heartbeat is due, and lasts until at least two have been missed.
    fn expiry(&self, last_ack: Option<Ack>) -> Duration {
        let ttl = last_ack.map_or(ASSUMED_TTL, |last_ack| last_ack.ttl);
        let from = last_ack.map_or(self.state.since, |last_ack| last_ack.sent.max(self.state.since));
        let length = self.policy.after.saturating_add(ttl / HEARTBEATS_PER_SILENCE).max(ttl);
        self.state.expired_at.unwrap_or(from.saturating_add(length))
    }

    fn kill_at(&self, last_ack: Option<Ack>) -> Duration {
        self.expiry(last_ack).saturating_add(self.policy.time_to_stop)
    }

    pub(super) fn status(&self, last_ack: Option<Ack>, now: Duration) -> HeartbeatStatus {
        if self.kill_at(last_ack) <= now {
            HeartbeatStatus::Overdue
        } else if self.expiry(last_ack) <= now {
            HeartbeatStatus::Expired { was_acknowledged: self.state.is_acknowledged }
        } else if self.state.is_acknowledged {
            HeartbeatStatus::Running
        } else {
            HeartbeatStatus::Unacknowledged
        }
    }

    /// What the supervisor must do to each task, should the agent do no more.
    pub(super) fn deadlines(&self, last_ack: Option<Ack>) -> impl Iterator<Item = (&TaskKey, Deadline)> {
        let allowance = AGENT_ALLOWANCE.min(self.policy.time_to_stop / 2);
        let stop_at = self.state.expired_at.is_none().then(|| self.expiry(last_ack).saturating_add(allowance));
        let kill_at = self.kill_at(last_ack);
        self.policy.tasks.iter().map(move |(key, signal)| (key, Deadline { stop_at, signal: *signal, kill_at }))
    }
}

impl Timers {
    /// Makes final each expiry that has come.
    pub(super) fn advance(&mut self, now: Duration) {
        for timer in self.allocs.values_mut() {
            timer.state.expired_at = Some(timer.expiry(self.last_ack)).filter(|&expiry| expiry <= now);
        }
    }

    /// An acknowledgement that comes after an expiry does not undo it.
    pub(super) fn acknowledge(&mut self, last_ack: Ack, now: Duration) {
        self.advance(now);
        self.last_ack = Some(last_ack);
        for Timer { state, .. } in self.allocs.values_mut() {
            state.is_acknowledged |= state.expired_at.is_none() && last_ack.sent >= state.since;
        }
    }

    /// Expires an allocation that the servers are known to have given up, though its own time may not have come.
    pub(super) fn expire(&mut self, id: AllocId, now: Duration) {
        if let Some(timer) = self.allocs.get_mut(&id) {
            timer.state.expired_at = Some(timer.expiry(self.last_ack).min(now));
        }
    }

    pub(super) fn awaits_acknowledgement(&self) -> bool {
        self.allocs.values().any(|timer| !timer.state.is_acknowledged && timer.state.expired_at.is_none())
    }

    /// When a status next changes, if nothing is heard.
    pub(super) fn next_change(&self, now: Duration) -> Option<Duration> {
        let times = self.allocs.values().flat_map(|timer| [timer.expiry(self.last_ack), timer.kill_at(self.last_ack)]);
        times.filter(|&time| time > now).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: AllocId = AllocId::from_bits(1);

    fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    /// An allocation that arrived at 100, and has five seconds to stop.
    fn timers(after: u64) -> Timers {
        let policy =
            StopPolicy { after: seconds(after), time_to_stop: seconds(5), tasks: vec![(TaskKey::new(ID, "t"), 2)] };
        Timers { last_ack: None, allocs: [(ID, Timer { policy, state: TimerState::new(seconds(100)) })].into() }
    }

    fn acknowledge(timers: &mut Timers, sent: u64, now: u64) {
        timers.acknowledge(Ack { sent: seconds(sent), ttl: seconds(30) }, seconds(now));
    }

    fn status(timers: &Timers, now: u64) -> HeartbeatStatus {
        timers.allocs[&ID].status(timers.last_ack, seconds(now))
    }

    #[test]
    fn nothing_starts_on_an_acknowledgement_from_before_the_assignment() {
        let mut timers = timers(60);
        acknowledge(&mut timers, 99, 101);
        assert_eq!(status(&timers, 101), HeartbeatStatus::Unacknowledged);
        acknowledge(&mut timers, 101, 102);
        assert_eq!(status(&timers, 102), HeartbeatStatus::Running);
    }

    #[test]
    fn the_timer_starts_when_a_heartbeat_is_due_and_outlasts_the_gap_between_two() {
        for (after, expiry) in [(60, 170), (3, 130)] {
            let mut timers = timers(after);
            acknowledge(&mut timers, 100, 101);
            let statuses = [expiry - 1, expiry, expiry + 4, expiry + 5].map(|now| status(&timers, now));
            let expired = HeartbeatStatus::Expired { was_acknowledged: true };
            assert_eq!(statuses, [HeartbeatStatus::Running, expired, expired, HeartbeatStatus::Overdue]);
        }
    }

    #[test]
    fn an_allocation_that_was_given_up_during_a_reboot_starts_no_poststop_task() {
        let mut timers = timers(60);
        timers.expire(ID, seconds(101));
        acknowledge(&mut timers, 101, 102);
        assert!((100..200).all(|now| !status(&timers, now).allows_starts()));
    }

    #[test]
    fn a_late_acknowledgement_moves_no_deadline_and_the_supervisor_then_only_kills() {
        let mut timers = timers(60);
        acknowledge(&mut timers, 100, 101);
        let deadline = |timers: &Timers| timers.allocs[&ID].deadlines(timers.last_ack).next().unwrap().1;
        assert_eq!(deadline(&timers).stop_at, Some(seconds(170) + AGENT_ALLOWANCE));
        acknowledge(&mut timers, 171, 172);
        assert_eq!(deadline(&timers), Deadline { stop_at: None, signal: 2, kill_at: seconds(175) });
    }
}
