//! When a job must be looked at again although nothing is asked of it.

use std::time::Duration;

use drover_model::Timestamp;

/// Each look goes over all of a job's allocations. So from this many on, it rests for a time in proportion to them.
const LARGE_JOB: usize = 200;
const REST_PER_ALLOC: Duration = Duration::from_micros(50);
const REST_MAX: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Recall {
    pub(crate) at: Option<Timestamp>,
    /// On any report about one of its allocations.
    pub(crate) on_report: bool,
    /// This long after one, so that many share a look.
    pub(crate) after_report: Option<Duration>,
    /// Until then neither a report nor the time brings a look.
    pub(crate) rests_until: Option<Timestamp>,
}

impl Recall {
    pub(crate) fn by(&mut self, at: Timestamp) {
        let at = self.rests_until.map_or(at, |end| at.max(end));
        self.at = Some(self.at.map_or(at, |other| other.min(at)));
    }

    pub(crate) fn merge(&mut self, other: Recall) {
        other.at.into_iter().for_each(|at| self.by(at));
        self.on_report |= other.on_report;
    }

    /// Lets a job rest that has just been looked at, if it has enough `allocs` for that to matter.
    pub(crate) fn rest(&mut self, now: Timestamp, allocs: usize) {
        if allocs >= LARGE_JOB {
            let end = now + REST_PER_ALLOC.saturating_mul(allocs.try_into().unwrap_or(u32::MAX)).min(REST_MAX);
            (self.at, self.rests_until) = (self.at.map(|at| at.max(end)), Some(end));
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.at.is_none() && !self.on_report && self.after_report.is_none() && self.rests_until.is_none()
    }
}
