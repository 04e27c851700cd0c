//! Tracks a check's results, to decide when its health changes and when its task must restart.

use std::time::Duration;

use drover_model::Timestamp;
use drover_model::alloc::service::{CheckState, Health};
use drover_model::job::{Check, CheckRestart};

/// How much of a probe's output a report holds.
const REPORTED_BYTES_MAX: usize = 256;

/// What one probe found.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct CheckResult {
    pub health: Health,
    pub output: String,
}

/// How many results in a row change a check's health. Zero counts as one, except that a zero `warning` means never.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Thresholds {
    pub passing: u32,
    pub warning: u32,
    pub failing: u32,
}

impl Thresholds {
    pub(super) fn of(check: &Check) -> Self {
        Self {
            passing: check.success_before_passing,
            warning: check.failures_before_warning,
            failing: check.failures_before_critical,
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct CheckTracker {
    thresholds: Thresholds,
    restart: Option<CheckRestart>,
    interval: Duration,
    /// The latest result, and how many in a row were like it.
    streak: (Health, u32),
    /// The failures in a row that count towards `check_restart`.
    failures: u32,
    last_failure: Timestamp,
    /// The time and the whole output of the latest probe.
    pub latest: Option<(Timestamp, String)>,
}

impl CheckTracker {
    pub(super) fn new(thresholds: Thresholds, restart: Option<CheckRestart>, interval: Duration) -> Self {
        Self { thresholds, restart, interval, ..Self::default() }
    }

    /// Returns whether the check's health has changed. Otherwise `check` is left as it is, and costs no report.
    pub(super) fn record(
        &mut self,
        check: &mut CheckState,
        CheckResult { health, output }: CheckResult,
        now: Timestamp,
    ) -> bool {
        let count = if self.streak.0 == health { self.streak.1.saturating_add(1) } else { 1 };
        self.streak = (health, count);
        let Thresholds { passing, warning, failing } = self.thresholds;
        let next = match (health, check.health) {
            (Health::Passing, _) if count >= passing => Health::Passing,
            (Health::Warning, _) => Health::Warning,
            (Health::Failing, before) if count >= failing || before == Health::Pending => Health::Failing,
            (Health::Failing, Health::Passing) if (1..=count).contains(&warning) => Health::Warning,
            (_, before) => before,
        };
        let changed = next != check.health;
        if changed {
            check.health = next;
            check.since = now;
            check.probed = now;
            check.output = output[..output.floor_char_boundary(REPORTED_BYTES_MAX)].to_owned();
        }
        self.latest = Some((now, output));
        changed
    }

    /// Whether the result just recorded calls for a restart of the task, which started at `started`. However often results
    /// come, only one counts in each interval.
    pub(super) fn needs_restart(&mut self, check: &CheckState, started: Timestamp, now: Timestamp) -> bool {
        let Some(restart) = &self.restart else { return false };
        let is_bad = |health| match health {
            Health::Warning => !restart.ignore_warnings,
            other => other == Health::Failing,
        };
        if !is_bad(self.streak.0) || !is_bad(check.health) || now.since(started) < *restart.grace {
            self.failures = 0;
        } else if self.failures == 0 || now.since(self.last_failure) >= self.interval.mul_f64(0.9) {
            self.failures += 1;
            self.last_failure = now;
        }
        let due = self.failures >= restart.limit;
        if due {
            self.failures = 0;
        }
        due
    }
}

#[cfg(test)]
mod tests {
    use drover_model::job::Nanos;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// Takes one result a second, as its first letter. Gives the health after each, or `!` for a restart.
    fn run(mut tracker: CheckTracker, results: &str) -> String {
        let letters = [('p', Health::Passing), ('w', Health::Warning), ('f', Health::Failing), ('?', Health::Pending)];
        let mut check = CheckState::default();
        let after = |(result, second): (char, u32)| {
            let now = Timestamp(0) + second * SECOND;
            let before = check.clone();
            let health = letters.iter().find(|(letter, _)| *letter == result).unwrap().1;
            let changed = tracker.record(&mut check, CheckResult { health, output: second.to_string() }, now);
            assert_eq!((changed, changed), (check.health != before.health, check != before));
            let letter = letters.iter().find(|(_, health)| *health == check.health).unwrap().0;
            if tracker.needs_restart(&check, Timestamp(0), now) { '!' } else { letter }
        };
        results.chars().zip(0..).map(after).collect()
    }

    fn restarting(limit: u32, grace: u64, ignore_warnings: bool, interval: u32) -> CheckTracker {
        let restart = CheckRestart { limit, grace: Nanos::from_secs(grace), ignore_warnings };
        CheckTracker::new(Thresholds::default(), Some(restart), interval * SECOND)
    }

    #[test]
    fn health_changes_only_after_enough_results_in_a_row() {
        let tracker = || CheckTracker::new(Thresholds { passing: 2, warning: 2, failing: 3 }, None, SECOND);
        assert_eq!(run(tracker(), "ppfpfffpfpp"), "?ppppwffffp");
        assert_eq!(run(tracker(), "fpp"), "ffp");
        assert_eq!(run(CheckTracker::default(), "pfwp"), "pfwp");
    }

    #[test]
    fn a_restart_takes_failures_in_a_row_after_the_grace() {
        assert_eq!(run(restarting(2, 3, false, 1), "ffffpfw"), "ffffpf!");
        assert_eq!(run(restarting(2, 0, true, 1), "fwwff"), "fwwf!");
    }

    #[test]
    fn results_that_come_faster_than_the_interval_count_once() {
        assert_eq!(run(restarting(3, 0, false, 3), "fffffff"), "ffffff!");
    }
}
