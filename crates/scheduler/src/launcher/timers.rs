//! When each periodic job is next due.

use std::collections::{BTreeMap, BTreeSet};

use drover_model::{JobKey, Timestamp};

#[derive(Default)]
pub(super) struct LaunchTimers {
    in_order: BTreeSet<(Timestamp, JobKey)>,
    of_job: BTreeMap<JobKey, Timestamp>,
}

impl LaunchTimers {
    pub(super) fn set(&mut self, job: &JobKey, at: Option<Timestamp>) {
        if let Some(old) = self.of_job.remove(job) {
            self.in_order.remove(&(old, job.clone()));
        }
        if let Some(at) = at {
            self.in_order.insert((at, job.clone()));
            self.of_job.insert(job.clone(), at);
        }
    }

    pub(super) fn first(&self) -> Option<Timestamp> {
        self.in_order.first().map(|&(at, _)| at)
    }

    pub(super) fn take_due(&mut self, now: Timestamp) -> Option<JobKey> {
        let (_, job) = self.in_order.first().filter(|&&(at, _)| at <= now)?.clone();
        self.set(&job, None);
        Some(job)
    }
}
