//! Jobs that `after` holds back. Each watches one job that it lacks, and costs nothing until that one changes.

use std::collections::{BTreeMap, BTreeSet};

use drover_model::JobKey;
use drover_model::job::AfterState;
use drover_model::launch::LaunchGate;
use drover_state::{JobRecord, State};

use super::dependency::is_met;
use crate::cluster::QueueRank;

type Dependency = (JobKey, AfterState);

#[derive(Default)]
pub(super) struct Dependents {
    /// Every waiter, with what it watches once it has been looked at.
    entries: BTreeMap<JobKey, (QueueRank, Option<Dependency>)>,
    watching: BTreeMap<Dependency, BTreeSet<QueueRank>>,
    new: BTreeSet<QueueRank>,
    /// The needs that may have been met, and the waiters whose need has.
    dirty: BTreeSet<Dependency>,
    candidates: BTreeSet<QueueRank>,
}

impl Dependents {
    pub(super) fn update(&mut self, job: &JobKey, record: Option<&JobRecord>) {
        if let Some((rank, dependency)) = self.entries.remove(job) {
            self.new.remove(&rank);
            self.candidates.remove(&rank);
            if let Some(dependency) = dependency
                && self.watching.get_mut(&dependency).is_some_and(|others| others.remove(&rank) && others.is_empty())
            {
                self.watching.remove(&dependency);
            }
        }
        if let Some(record) = record.filter(|record| record.gate == Some(LaunchGate::After)) {
            self.new.insert(QueueRank::of(job, record));
            self.entries.insert(job.clone(), (QueueRank::of(job, record), None));
        }
    }

    pub(super) fn mark_dirty(&mut self, job: &JobKey) {
        if !self.watching.is_empty() {
            let dependencies = [AfterState::Healthy, AfterState::Succeeded].map(|state| (job.clone(), state));
            self.dirty.extend(dependencies.into_iter().filter(|dependency| self.watching.contains_key(dependency)));
        }
    }

    /// A job that has been waiting, and now has all that it needs.
    pub(super) fn next_dirty(&mut self, state: &State) -> Option<JobKey> {
        for dependency in std::mem::take(&mut self.dirty).iter().filter(|(job, wanted)| is_met(state, job, *wanted)) {
            self.candidates.extend(self.watching.remove(dependency).unwrap_or_default());
        }
        loop {
            let rank = self.candidates.pop_first()?;
            if self.is_ready_or_watch(state, &rank) {
                return Some(rank.job);
            }
        }
    }

    /// A job that has just come, and has nothing to wait for.
    pub(super) fn next_new(&mut self, state: &State) -> Option<JobKey> {
        loop {
            let rank = self.new.pop_first()?;
            if self.is_ready_or_watch(state, &rank) {
                return Some(rank.job);
            }
        }
    }

    /// Whether it has all that it needs. If not, it watches the first that it lacks.
    fn is_ready_or_watch(&mut self, state: &State, rank: &QueueRank) -> bool {
        let Some(record) = state.job(&rank.job) else { return false };
        let mut dependencies =
            record.job().after.iter().map(|it| (JobKey::new(&rank.job.namespace, &it.name), it.state));
        let Some(dependency) = dependencies.find(|(job, wanted)| !is_met(state, job, *wanted)) else { return true };
        self.watching.entry(dependency.clone()).or_default().insert(rank.clone());
        self.entries.insert(rank.job.clone(), (rank.clone(), Some(dependency)));
        false
    }
}
