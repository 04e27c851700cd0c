//! Jobs that `after` holds back. Each watches one job that it lacks, and costs nothing until that one changes.

use std::collections::{BTreeMap, BTreeSet};

use drover_model::JobKey;
use drover_model::job::AfterState;
use drover_model::launch::LaunchGate;
use drover_state::{JobRecord, State};

use super::lag::is_met;
use crate::cluster::Rank;

type Need = (JobKey, AfterState);

#[derive(Default)]
pub(super) struct Waiters {
    /// Every waiter, with what it watches once it has been looked at.
    places: BTreeMap<JobKey, (Rank, Option<Need>)>,
    watching: BTreeMap<Need, BTreeSet<Rank>>,
    new: BTreeSet<Rank>,
    /// The needs that may have been met, and the waiters whose need has.
    stirred: BTreeSet<Need>,
    hopeful: BTreeSet<Rank>,
}

impl Waiters {
    pub(super) fn renew(&mut self, job: &JobKey, record: Option<&JobRecord>) {
        if let Some((rank, need)) = self.places.remove(job) {
            self.new.remove(&rank);
            self.hopeful.remove(&rank);
            if let Some(need) = need
                && self.watching.get_mut(&need).is_some_and(|others| others.remove(&rank) && others.is_empty())
            {
                self.watching.remove(&need);
            }
        }
        if let Some(record) = record.filter(|record| record.gate == Some(LaunchGate::After)) {
            self.new.insert(Rank::of(job, record));
            self.places.insert(job.clone(), (Rank::of(job, record), None));
        }
    }

    pub(super) fn stir(&mut self, job: &JobKey) {
        if !self.watching.is_empty() {
            let needs = [AfterState::Healthy, AfterState::Succeeded].map(|state| (job.clone(), state));
            self.stirred.extend(needs.into_iter().filter(|need| self.watching.contains_key(need)));
        }
    }

    /// A job that has been waiting, and now has all that it needs.
    pub(super) fn next_stirred(&mut self, state: &State) -> Option<JobKey> {
        for need in std::mem::take(&mut self.stirred).iter().filter(|(job, wanted)| is_met(state, job, *wanted)) {
            self.hopeful.extend(self.watching.remove(need).unwrap_or_default());
        }
        loop {
            let rank = self.hopeful.pop_first()?;
            if self.look_at(state, &rank) {
                return Some(rank.job);
            }
        }
    }

    /// A job that has just come, and has nothing to wait for.
    pub(super) fn next_new(&mut self, state: &State) -> Option<JobKey> {
        loop {
            let rank = self.new.pop_first()?;
            if self.look_at(state, &rank) {
                return Some(rank.job);
            }
        }
    }

    /// Whether it has all that it needs. If not, it watches the first that it lacks.
    fn look_at(&mut self, state: &State, rank: &Rank) -> bool {
        let Some(record) = state.job(&rank.job) else { return false };
        let mut needs = record.job().after.iter().map(|it| (JobKey::new(&rank.job.namespace, &it.name), it.state));
        let Some(need) = needs.find(|(job, wanted)| !is_met(state, job, *wanted)) else { return true };
        self.watching.entry(need.clone()).or_default().insert(rank.clone());
        self.places.insert(rank.job.clone(), (rank.clone(), Some(need)));
        false
    }
}
