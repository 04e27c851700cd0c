//! Jobs that the scheduler has failed on, and that are skipped so that the jobs behind them are still planned.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use drover_model::{JobKey, Timestamp};

/// The jobs that are set aside, each until it changes or [`Self::BACKOFF`] has passed.
///
/// This outlives a [`crate::Scheduler`], which is rebuilt after a fault. It is not stored, so a new leader, which may
/// run a fixed release, tries every job again.
#[derive(Debug, Clone, Default)]
pub struct Quarantine {
    retry_at: BTreeMap<JobKey, Timestamp>,
    /// The jobs that the scheduler has failed on since they last changed.
    failed_before: BTreeSet<JobKey>,
}

impl Quarantine {
    /// Long, since each retry that fails costs a rebuild of the scheduler and a pass over every job.
    pub const BACKOFF: Duration = Duration::from_mins(10);

    /// Records a fault on `job`, and returns whether the job is now set aside.
    ///
    /// The first fault is forgiven: its cause may have been a damaged index, which the rebuild repairs.
    pub fn record_fault(&mut self, job: &JobKey, now: Timestamp) -> bool {
        let is_first = self.failed_before.insert(job.clone());
        if !is_first {
            self.retry_at.insert(job.clone(), now + Self::BACKOFF);
        }
        !is_first
    }

    /// Gives a job that has changed a fresh start. Returns whether it was set aside.
    pub fn forget(&mut self, job: &JobKey) -> bool {
        self.failed_before.remove(job);
        self.retry_at.remove(job).is_some()
    }

    /// Releases the jobs whose back-off has passed. One more fault sets such a job aside again.
    pub fn take_due(&mut self, now: Timestamp) -> Vec<JobKey> {
        self.retry_at.extract_if(.., |_, at| *at <= now).map(|(job, _)| job).collect()
    }

    pub fn next_retry(&self) -> Option<Timestamp> {
        self.retry_at.values().min().copied()
    }

    /// When `job` is tried again, if it is set aside.
    pub fn retry_at(&self, job: &JobKey) -> Option<Timestamp> {
        self.retry_at.get(job).copied()
    }

    pub(crate) fn jobs(&self) -> impl Iterator<Item = &JobKey> {
        self.retry_at.keys()
    }
}
