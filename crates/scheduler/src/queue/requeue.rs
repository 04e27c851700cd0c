//! When a job must be looked at again although nothing is asked of it.

use std::time::Duration;

use drover_model::Timestamp;

/// Each look goes over all of a job's allocations. So from this many on, it rests for a time in proportion to them.
const THROTTLED_FROM_ALLOCS: usize = 200;
const THROTTLE_PER_ALLOC: Duration = Duration::from_micros(50);
const THROTTLE_MAX: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct RequeuePolicy {
    pub(crate) at: Option<Timestamp>,
    /// On any report about one of its allocations.
    pub(crate) on_report: bool,
    /// This long after one, so that many share a look.
    pub(crate) after_report: Option<Duration>,
    /// Until then neither a report nor the time brings a look.
    pub(crate) throttled_until: Option<Timestamp>,
}

impl RequeuePolicy {
    pub(crate) fn no_later_than(&mut self, at: Timestamp) {
        let at = self.throttled_until.map_or(at, |end| at.max(end));
        self.at = Some(self.at.map_or(at, |other| other.min(at)));
    }

    pub(crate) fn merge(&mut self, other: RequeuePolicy) {
        other.at.into_iter().for_each(|at| self.no_later_than(at));
        self.on_report |= other.on_report;
    }

    /// Lets a job rest that has just been looked at, if it has enough `allocs` for that to matter.
    pub(crate) fn throttle(&mut self, now: Timestamp, allocs: usize) {
        if allocs >= THROTTLED_FROM_ALLOCS {
            let end = now + THROTTLE_PER_ALLOC.saturating_mul(allocs.try_into().unwrap_or(u32::MAX)).min(THROTTLE_MAX);
            (self.at, self.throttled_until) = (self.at.map(|at| at.max(end)), Some(end));
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.at.is_none() && !self.on_report && self.after_report.is_none() && self.throttled_until.is_none()
    }
}
