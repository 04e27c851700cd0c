//! Decides which job is planned next.
//!
//! [`EvalQueue`] holds the jobs that are due, and the timers of their [`RequeuePolicy`]. The other modules hold jobs
//! that are not due until something happens: `blocked` (no node has capacity), `volume_waiters` (a volume is in use),
//! `resume` (template inputs have just appeared) and `quarantine` (planning the job has failed).

mod blocked;
mod quarantine;
mod requeue;
mod resume;
mod volume_waiters;

use std::collections::{BTreeMap, BTreeSet};

use drover_model::{JobKey, Timestamp};
use drover_state::State;

pub(crate) use self::blocked::{BlockedJobs, BlockedOn};
pub use self::quarantine::Quarantine;
pub(crate) use self::requeue::RequeuePolicy;
pub(crate) use self::resume::ResumeQueue;
pub(crate) use self::volume_waiters::VolumeWaiters;
use crate::cluster::QueueRank;

/// The jobs that need a scheduling pass, in order of rank. A job that is added many times is queued once.
#[derive(Default)]
pub(crate) struct EvalQueue {
    due: BTreeSet<QueueRank>,
    /// Jobs whose `beside` peer has just been placed. They go first, before other jobs take the capacity left for them.
    followers: BTreeSet<QueueRank>,
    timers: BTreeSet<(Timestamp, JobKey)>,
    requeues: BTreeMap<JobKey, RequeuePolicy>,
}

impl EvalQueue {
    pub(crate) fn add(&mut self, state: &State, job: &JobKey) {
        self.due.extend(state.job(job).map(|record| QueueRank::of(job, record)));
    }

    pub(crate) fn add_follower(&mut self, state: &State, job: &JobKey) {
        self.followers.extend(state.job(job).map(|record| QueueRank::of(job, record)));
    }

    pub(crate) fn next_follower(&self) -> Option<&QueueRank> {
        self.followers.first()
    }

    pub(crate) fn next_due(&self) -> Option<&QueueRank> {
        self.due.first()
    }

    /// Dequeues a job as its pass begins.
    pub(crate) fn remove(&mut self, rank: &QueueRank) {
        self.due.remove(rank);
        self.followers.remove(rank);
    }

    pub(crate) fn set_requeue(&mut self, job: &JobKey, requeue: RequeuePolicy) {
        if let Some(RequeuePolicy { at: Some(at), .. }) = self.requeues.remove(job) {
            self.timers.remove(&(at, job.clone()));
        }
        self.timers.extend(requeue.at.map(|at| (at, job.clone())));
        if !requeue.is_empty() {
            self.requeues.insert(job.clone(), requeue);
        }
    }

    /// Moves the job's next pass forward for a report received `at`, if its policy has an `after_report` delay.
    pub(crate) fn note_report(&mut self, job: &JobKey, at: Timestamp) {
        if let Some(&requeue @ RequeuePolicy { after_report: Some(wait), .. }) = self.requeues.get(job) {
            self.bring_forward(job, requeue, at + wait);
        }
    }

    /// Queues `job` for a report received `at`. A throttled job is queued when its throttle ends.
    pub(crate) fn add_for_report(&mut self, state: &State, job: &JobKey, at: Timestamp) {
        match self.requeues.get(job) {
            Some(&requeue) if requeue.throttled_until > Some(at) => self.bring_forward(job, requeue, at),
            _ => self.add(state, job),
        }
    }

    fn bring_forward(&mut self, job: &JobKey, mut requeue: RequeuePolicy, to: Timestamp) {
        let before = requeue.at;
        requeue.no_later_than(to);
        if requeue.at != before {
            self.set_requeue(job, requeue);
        }
    }

    pub(crate) fn awaits_reports(&self, job: &JobKey) -> bool {
        self.requeues.get(job).is_some_and(|requeue| requeue.on_report)
    }

    pub(crate) fn next_timer(&self) -> Option<Timestamp> {
        self.timers.first().map(|&(at, _)| at)
    }

    /// Queues the jobs whose timers have expired.
    pub(crate) fn fire_due(&mut self, state: &State, now: Timestamp) {
        while self.next_timer().is_some_and(|at| at <= now)
            && let Some((_, job)) = self.timers.pop_first()
        {
            self.add(state, &job);
        }
    }
}
