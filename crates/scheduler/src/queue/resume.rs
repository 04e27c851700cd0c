//! Parked jobs whose inputs have just appeared.
//!
//! One key wakes many, and their reports come in no order. They are gathered for a moment and then planned by rank, so
//! that the oldest gets the room rather than the quickest.

use std::collections::BTreeSet;
use std::time::Duration;

use drover_model::{JobKey, Timestamp};

const QUIET: Duration = Duration::from_millis(300);
const BATCHING_WINDOW_MAX: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(crate) struct ResumeQueue {
    jobs: BTreeSet<JobKey>,
    /// When the first and the latest of them came.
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
