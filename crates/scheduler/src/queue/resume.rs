//! Parked jobs whose template inputs have just appeared.
//!
//! One key can resume many jobs, and their reports arrive in any order. They are batched briefly and then planned by
//! rank, so that the oldest job gets the capacity, not the first to report.

use std::collections::BTreeSet;
use std::time::Duration;

use drover_model::{JobKey, Timestamp};

const QUIET: Duration = Duration::from_millis(300);
const BATCHING_WINDOW_MAX: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(crate) struct ResumeQueue {
    jobs: BTreeSet<JobKey>,
    /// When the first and the latest of the jobs were added.
    span: Option<(Timestamp, Timestamp)>,
}

impl ResumeQueue {
    pub(crate) fn add(&mut self, job: &JobKey, at: Timestamp) {
        self.jobs.insert(job.clone());
        self.span = Some((self.span.map_or(at, |(first, _)| first.min(at)), at));
    }

    pub(crate) fn due_at(&self) -> Option<Timestamp> {
        self.span.map(|(first, latest)| (latest + QUIET).min(first + BATCHING_WINDOW_MAX))
    }

    pub(crate) fn take_due(&mut self, now: Timestamp) -> BTreeSet<JobKey> {
        if self.due_at().is_some_and(|due| due <= now) { std::mem::take(self).jobs } else { BTreeSet::new() }
    }
}
