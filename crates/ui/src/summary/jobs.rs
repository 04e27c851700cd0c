//! Jobs by their condition, and the allocations that need attention.

use std::collections::{BTreeSet, HashMap};

use drover_model::alloc::Alloc;
use drover_model::{AllocId, JobKey};
use drover_state::State;

use crate::condition::{Class, Condition, is_troubled};

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Jobs {
    conditions: HashMap<JobKey, Condition>,
    /// The jobs to list, by namespace and then by [`Class`]. A child job is listed only while it is stuck, since its
    /// parent's condition shows how it ended.
    listed: HashMap<String, [BTreeSet<(Condition, JobKey)>; 3]>,
    troubled: BTreeSet<(JobKey, AllocId)>,
}

impl Jobs {
    pub(crate) fn condition(&self, job: &JobKey) -> Condition {
        self.conditions.get(job).copied().unwrap_or(Condition::Stopped)
    }

    pub(crate) fn count(&self, namespaces: &[&str], class: Class) -> usize {
        self.sets(namespaces, class).map(BTreeSet::len).sum()
    }

    /// The jobs of one class, by namespace and then the worst first.
    pub(crate) fn of(&self, namespaces: &[&str], class: Class) -> impl Iterator<Item = &(Condition, JobKey)> {
        self.sets(namespaces, class).flatten()
    }

    /// The `count` jobs that need attention most.
    pub(crate) fn worst(&self, namespaces: &[&str], count: usize) -> Vec<&JobKey> {
        let worst: BTreeSet<_> =
            self.sets(namespaces, Class::Attention).flat_map(|jobs| jobs.iter().take(count)).collect();
        worst.into_iter().take(count).map(|(_, job)| job).collect()
    }

    /// The job's allocations that need attention.
    pub(crate) fn troubled<'a>(&'a self, state: &'a State, job: &JobKey) -> impl Iterator<Item = &'a Alloc> + use<'a> {
        let [first, last] = [u128::MIN, u128::MAX].map(|bits| (job.clone(), AllocId::from_bits(bits)));
        self.troubled.range(first..=last).filter_map(|&(_, id)| Some(&**state.alloc(id)?))
    }

    fn sets(&self, namespaces: &[&str], class: Class) -> impl Iterator<Item = &BTreeSet<(Condition, JobKey)>> {
        namespaces.iter().filter_map(move |&name| Some(&self.listed.get(name)?[class as usize]))
    }

    pub(super) fn update_alloc(&mut self, before: Option<&Alloc>, after: Option<&Alloc>) {
        if let Some(alloc) = before {
            self.troubled.remove(&(alloc.job.clone(), alloc.id));
        }
        self.troubled.extend(after.filter(|alloc| is_troubled(alloc)).map(|alloc| (alloc.job.clone(), alloc.id)));
    }

    /// Recomputes a job's condition. Call this after [`Self::update_alloc`] for the job's changed allocations.
    pub(super) fn update_job(&mut self, state: &State, job: &JobKey) {
        let record = state.job(job);
        let condition = record.map(|record| Condition::of(state, record, self.troubled(state, job)));
        let listed = self.listed.entry(job.namespace.to_string()).or_default();
        if let Some(old) = self.conditions.remove(job) {
            listed[old.class() as usize].remove(&(old, job.clone()));
        }
        let Some((record, condition)) = record.zip(condition) else { return };
        self.conditions.insert(job.clone(), condition);
        let is_stuck = condition.class() == Class::Attention && condition != Condition::Failed;
        if record.current.origin.is_none() || is_stuck {
            listed[condition.class() as usize].insert((condition, job.clone()));
        }
    }
}
