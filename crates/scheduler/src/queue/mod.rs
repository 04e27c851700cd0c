//! Which jobs need a look, and when.

mod blocked;
mod requeue;
mod resume;
mod volume_waiters;

use std::collections::{BTreeMap, BTreeSet};

use drover_model::{JobKey, Timestamp};
use drover_state::State;

pub(crate) use self::blocked::{BlockedJobs, BlockedOn};
pub(crate) use self::requeue::RequeuePolicy;
pub(crate) use self::resume::ResumeQueue;
pub(crate) use self::volume_waiters::VolumeWaiters;
use crate::cluster::QueueRank;

/// However often a job is added, it is one piece of work.
#[derive(Default)]
pub(crate) struct EvalQueue {
    due: BTreeSet<QueueRank>,
    /// Jobs whose peer has just been placed with room for them, which they must take before others do.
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

    /// Takes off a job that is being looked at.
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

    /// Brings the next look at `job` forward, if it asked for one after a report like the one that came `at`.
    pub(crate) fn note_report(&mut self, job: &JobKey, at: Timestamp) {
        if let Some(&requeue @ RequeuePolicy { after_report: Some(wait), .. }) = self.requeues.get(job) {
            self.bring_forward(job, requeue, at + wait);
        }
    }

    /// Adds `job` for a report that came `at`, or as soon as it has rested.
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

    /// Adds the jobs whose time has come.
    pub(crate) fn fire_due(&mut self, state: &State, now: Timestamp) {
        while self.next_timer().is_some_and(|at| at <= now)
            && let Some((_, job)) = self.timers.pop_first()
        {
            self.add(state, &job);
        }
    }
}
