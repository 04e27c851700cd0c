//! Whether a task that has ended starts again, and when.

use std::time::Duration;

use drover_model::Timestamp;
use serde::{Deserialize, Serialize};

/// The most that is added to a delay, as a share of it, so that allocations which failed together restart apart.
const JITTER_MAX: f64 = 0.25;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct RestartPolicy {
    pub attempts: u32,
    pub interval: Duration,
    pub delay: Duration,
    /// Whether a task that has used its attempts fails. Otherwise it waits for the next interval.
    pub fails_when_exhausted: bool,
}

/// The restarts of the current interval.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct RestartTracker {
    opened: Option<Timestamp>,
    used: u32,
}

impl RestartTracker {
    /// The first interval begins with the first start.
    pub(super) fn open(&mut self, now: Timestamp) {
        self.opened.get_or_insert(now);
    }

    /// Counts one end of the task, and returns the wait before its next start. `jitter` is between 0 and 1.
    pub(super) fn next_delay(&mut self, policy: &RestartPolicy, now: Timestamp, jitter: f64) -> Option<Duration> {
        let mut age = now.since(self.opened.unwrap_or(now));
        if age >= policy.interval {
            self.opened = Some(now);
            self.used = 0;
            age = Duration::ZERO;
        }
        self.used = self.used.saturating_add(1);
        if self.used <= policy.attempts {
            Some(policy.delay.saturating_add(policy.delay.mul_f64(JITTER_MAX * jitter)))
        } else if policy.fails_when_exhausted {
            None
        } else {
            Some(policy.delay.max(policy.interval - age))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The delays, in seconds, for a task that starts at 0 and ends at each of these seconds.
    fn delays(fails_when_exhausted: bool, jitter: f64, ends: &[u64]) -> Vec<Option<u64>> {
        let seconds = Duration::from_secs;
        let policy = RestartPolicy { attempts: 2, interval: seconds(600), delay: seconds(20), fails_when_exhausted };
        let mut tracker = RestartTracker::default();
        tracker.open(Timestamp(0));
        let mut delay = |end: u64| tracker.next_delay(&policy, Timestamp(0) + seconds(end), jitter);
        ends.iter().map(|&end| delay(end).map(|delay| delay.as_secs())).collect()
    }

    #[test]
    fn a_task_fails_once_its_attempts_are_used() {
        assert_eq!(delays(true, 0.0, &[60, 120, 180]), [Some(20), Some(20), None]);
    }

    #[test]
    fn a_new_interval_brings_new_attempts() {
        assert_eq!(delays(true, 0.0, &[60, 120, 700, 730, 760]), [Some(20), Some(20), Some(20), Some(20), None]);
    }

    #[test]
    fn in_delay_mode_it_waits_out_the_interval() {
        assert_eq!(delays(false, 0.0, &[60, 120, 180, 601]), [Some(20), Some(20), Some(420), Some(20)]);
    }

    #[test]
    fn jitter_adds_a_quarter_at_most() {
        assert_eq!(delays(true, 1.0, &[60]), [Some(25)]);
    }
}
