//! When a job needs another pass although nobody has changed it.

use std::time::Duration;

use drover_model::Timestamp;

/// A pass reads all of a job's allocations. From this many on, passes are spaced in proportion to their number.
const THROTTLED_FROM_ALLOCS: usize = 200;
const THROTTLE_PER_ALLOC: Duration = Duration::from_micros(50);
const THROTTLE_MAX: Duration = Duration::from_secs(5);

/// What triggers a job's next pass. Each pass returns a new policy.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct RequeuePolicy {
    pub(crate) at: Option<Timestamp>,
    /// Whether any report about one of the job's allocations triggers a pass.
    pub(crate) on_report: bool,
    /// A delay between a report and the pass, so that many reports share one.
    pub(crate) after_report: Option<Duration>,
    /// Until then, neither a report nor a timer triggers a pass.
    pub(crate) throttled_until: Option<Timestamp>,
}

impl RequeuePolicy {
    pub(crate) fn no_later_than(&mut self, at: Timestamp) {
        let at = self.throttled_until.map_or(at, |end| at.max(end));
        self.at = Some(self.at.map_or(at, |other| other.min(at)));
    }

    pub(crate) fn merge(&mut self, other: RequeuePolicy) {
        if let Some(at) = other.at {
            self.no_later_than(at);
        }
        self.on_report |= other.on_report;
    }

    /// Delays the next pass of a job that has just had one, if it has enough `allocs` for that to matter.
    pub(crate) fn throttle(&mut self, now: Timestamp, allocs: usize) {
        if allocs >= THROTTLED_FROM_ALLOCS {
            let end = now + THROTTLE_PER_ALLOC.saturating_mul(allocs.try_into().unwrap_or(u32::MAX)).min(THROTTLE_MAX);
            self.at = self.at.map(|at| at.max(end));
            self.throttled_until = Some(end);
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.at.is_none() && !self.on_report && self.after_report.is_none() && self.throttled_until.is_none()
    }
}
