//! Jobs that are held by `after`. Each watches one unmet dependency, and costs nothing until that job changes.

use std::collections::{BTreeMap, BTreeSet};

use drover_model::JobKey;
use drover_model::job::AfterState;
use drover_model::launch::LaunchGate;
use drover_state::{JobRecord, State};

use super::dependency::is_met;
use crate::cluster::QueueRank;
use crate::fault::blame;

type Dependency = (JobKey, AfterState);

#[derive(Default)]
pub(super) struct Dependents {
    /// Every held job, with the dependency that it watches once it has been checked.
    entries: BTreeMap<JobKey, (QueueRank, Option<Dependency>)>,
    watching: BTreeMap<Dependency, BTreeSet<QueueRank>>,
    new: BTreeSet<QueueRank>,
    /// `dirty` dependencies may have been met. `candidates` are the jobs whose watched dependency has been.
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

    /// A job that was waiting, and whose dependencies are now all met.
    pub(super) fn next_dirty(&mut self, state: &State) -> Option<JobKey> {
        for dependency in std::mem::take(&mut self.dirty).iter().filter(|(job, wanted)| is_met(state, job, *wanted)) {
            self.candidates.extend(self.watching.remove(dependency).unwrap_or_default());
        }
        loop {
            let rank = self.candidates.pop_first()?;
            if blame(&rank.job, || self.is_ready_or_watch(state, &rank)) {
                return Some(rank.job);
            }
        }
    }

    /// A newly submitted job whose dependencies are already met.
    pub(super) fn next_new(&mut self, state: &State) -> Option<JobKey> {
        loop {
            let rank = self.new.pop_first()?;
            if blame(&rank.job, || self.is_ready_or_watch(state, &rank)) {
                return Some(rank.job);
            }
        }
    }

    /// Whether all of the job's dependencies are met. If not, the job watches the first unmet one.
    fn is_ready_or_watch(&mut self, state: &State, rank: &QueueRank) -> bool {
        let Some(record) = state.job(&rank.job) else { return false };
        let mut dependencies =
            record.job().after.iter().map(|after| (JobKey::new(&rank.job.namespace, &after.name), after.state));
        let Some(dependency) = dependencies.find(|(job, wanted)| !is_met(state, job, *wanted)) else { return true };
        self.watching.entry(dependency.clone()).or_default().insert(rank.clone());
        self.entries.insert(rank.job.clone(), (rank.clone(), Some(dependency)));
        false
    }
}
