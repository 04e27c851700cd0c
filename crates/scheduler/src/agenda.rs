//! Which jobs need a look, and when.

use std::collections::{BTreeMap, BTreeSet};

use drover_model::{JobKey, Timestamp};
use drover_state::State;

use crate::cluster::Rank;
use crate::recall::Recall;

/// However often a job is added, it is one piece of work.
#[derive(Default)]
pub(crate) struct Agenda {
    due: BTreeSet<Rank>,
    /// Jobs whose peer has just been placed with room for them, which they must take before others do.
    following: BTreeSet<Rank>,
    alarms: BTreeSet<(Timestamp, JobKey)>,
    recalls: BTreeMap<JobKey, Recall>,
}

impl Agenda {
    pub(crate) fn add(&mut self, state: &State, job: &JobKey) {
        self.due.extend(state.job(job).map(|record| Rank::of(job, record)));
    }

    pub(crate) fn add_follower(&mut self, state: &State, job: &JobKey) {
        self.following.extend(state.job(job).map(|record| Rank::of(job, record)));
    }

    pub(crate) fn next_follower(&self) -> Option<&Rank> {
        self.following.first()
    }

    pub(crate) fn next_due(&self) -> Option<&Rank> {
        self.due.first()
    }

    /// Takes off a job that is being looked at.
    pub(crate) fn strike(&mut self, rank: &Rank) {
        self.due.remove(rank);
        self.following.remove(rank);
    }

    pub(crate) fn set_recall(&mut self, job: &JobKey, recall: Recall) {
        if let Some(Recall { at: Some(at), .. }) = self.recalls.remove(job) {
            self.alarms.remove(&(at, job.clone()));
        }
        self.alarms.extend(recall.at.map(|at| (at, job.clone())));
        if !recall.is_empty() {
            self.recalls.insert(job.clone(), recall);
        }
    }

    /// Brings the next look at `job` forward, if it asked for one after a report like the one that came `at`.
    pub(crate) fn note_report(&mut self, job: &JobKey, at: Timestamp) {
        if let Some(&recall @ Recall { after_report: Some(wait), .. }) = self.recalls.get(job) {
            self.bring_forward(job, recall, at + wait);
        }
    }

    /// Adds `job` for a report that came `at`, or as soon as it has rested.
    pub(crate) fn add_for_report(&mut self, state: &State, job: &JobKey, at: Timestamp) {
        match self.recalls.get(job) {
            Some(&recall) if recall.rests_until > Some(at) => self.bring_forward(job, recall, at),
            _ => self.add(state, job),
        }
    }

    fn bring_forward(&mut self, job: &JobKey, mut recall: Recall, to: Timestamp) {
        let before = recall.at;
        recall.by(to);
        if recall.at != before {
            self.set_recall(job, recall);
        }
    }

    pub(crate) fn awaits_reports(&self, job: &JobKey) -> bool {
        self.recalls.get(job).is_some_and(|recall| recall.on_report)
    }

    pub(crate) fn next_alarm(&self) -> Option<Timestamp> {
        self.alarms.first().map(|&(at, _)| at)
    }

    /// Adds the jobs whose time has come.
    pub(crate) fn ring(&mut self, state: &State, now: Timestamp) {
        while self.next_alarm().is_some_and(|at| at <= now)
            && let Some((_, job)) = self.alarms.pop_first()
        {
            self.add(state, &job);
        }
    }
}
