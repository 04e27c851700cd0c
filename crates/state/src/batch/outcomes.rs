//! Tracks batch jobs as they start, end or are removed: their outcomes, their parents' counts, and kept results.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use drover_model::alloc::{Alloc, StopCause};
use drover_model::job::JobKind;
use drover_model::launch::{Children, Origin, Outcome};
use drover_model::{Format, Index, JobKey};
use serde::{Deserialize, Serialize};

use super::Finished;
use crate::{Change, JobRecord, JobStatus, State, Txn};

/// How many results of garbage-collected jobs are kept, besides those that some job's `after` names.
const RESULTS_MAX: usize = 100_000;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct CollectedResult {
    pub(super) outcome: Outcome,
    collected: Index,
    #[serde(default, skip_serializing_if = "Finished::is_empty")]
    pub(super) finished: Finished,
    /// Set for a run that was dispatched with an idempotency token, which stays in use for as long as this is kept.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) dispatch: Option<Box<KeptDispatch>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct KeptDispatch {
    parent: JobKey,
    token: Arc<str>,
    pub(super) created: Index,
}

impl State {
    /// The outcome of a job that has been garbage-collected. For a parent, the outcome of its latest run.
    pub fn remembered(&self, job: &JobKey) -> Option<Outcome> {
        self.batch.results.get(job).map(|result| result.outcome)
    }

    /// Whether `job` is a collected run whose idempotency token is still in use.
    pub(super) fn is_kept_dispatch(&self, job: &JobKey) -> bool {
        self.batch.results.get(job).is_some_and(|result| result.dispatch.is_some())
    }

    /// The results to forget, if there are too many. Each namespace keeps its latest, so that a busy one cannot push out
    /// another's.
    pub(crate) fn surplus_results(&self) -> Vec<JobKey> {
        let results = &self.batch.results;
        if results.len() <= RESULTS_MAX {
            return Vec::new();
        }
        let named = self
            .jobs()
            .flat_map(|(key, record)| record.job().after.iter().map(|after| (&*key.namespace, &*after.name)));
        let named: BTreeSet<_> = named.collect();
        let idle = results.iter().filter(|(key, _)| !named.contains(&(&*key.namespace, &*key.id)));
        surplus(idle.map(|(key, result)| (result.collected, key)).collect(), RESULTS_MAX)
    }

    /// The job's outcome from its failed allocations. A failure outranks a timeout, which outranks an interruption.
    fn failure_of(&self, key: &JobKey, record: &JobRecord) -> Option<Outcome> {
        let how = |alloc: &Alloc| match alloc.stop {
            _ if alloc.progress.timed_out => Outcome::TimedOut,
            Some(StopCause::NodeLost) if record.job().kind == JobKind::Sysbatch => Outcome::Failed,
            Some(_) => Outcome::Interrupted,
            None => Outcome::Failed,
        };
        let all: Vec<_> = self
            .allocs_of_job(key)
            .filter(|alloc| record.is_unreplaced_failure(alloc))
            .map(|alloc| how(alloc))
            .collect();
        [Outcome::Failed, Outcome::TimedOut, Outcome::Interrupted].into_iter().find(|outcome| all.contains(outcome))
    }
}

fn count_of(children: &mut Children, status: JobStatus) -> &mut u32 {
    match status {
        JobStatus::Pending => &mut children.pending,
        JobStatus::Running => &mut children.running,
        JobStatus::Dead => &mut children.dead,
    }
}

impl Txn<'_> {
    /// Runs at the end of every command, so that it does not matter where or how often a job's status changed.
    pub(crate) fn update_batch_outcomes(&mut self) {
        let is_batch = |key: &JobKey| self.state.job(key).is_some_and(|record| record.job().kind.is_batch());
        let touched = self.touched_jobs().filter(|(key, _)| self.state.format() >= Format::Two && is_batch(key));
        for (key, before) in touched.map(|(key, before)| (key.clone(), before)).collect::<Vec<_>>() {
            self.update_outcome(&key, before);
        }
    }

    fn update_outcome(&mut self, key: &JobKey, before: Option<JobStatus>) {
        let Some(record) = self.state.job(key) else { return };
        let status = record.status();
        if status == JobStatus::Dead && record.has_failed_allocs() {
            // Keep the stored failure as a fallback: a stopped job's allocations may be collected before the job is.
            let failure = self.state.failure_of(key, record).or(record.failure);
            if let Some(record) = self.touch_job(key) {
                record.failure = failure;
            }
        }
        if status == JobStatus::Dead && before != Some(status) {
            self.changes.push(Change::Ended(key.clone()));
        }
        self.update_parent(key, before, status);
    }

    fn update_parent(&mut self, key: &JobKey, before: Option<JobStatus>, status: JobStatus) {
        let Some(record) = self.state.job(key).filter(|_| before != Some(status) || status == JobStatus::Dead) else {
            return;
        };
        // A parent that is newer than the child is another job, which took the name of a purged one.
        let is_own = |parent: &&JobKey| self.state.job(parent).is_some_and(|parent| parent.created < record.created);
        let Some(parent) = record.current.origin.as_ref().map(|origin| &origin.parent).filter(is_own).cloned() else {
            return;
        };
        let outcome = (status == JobStatus::Dead).then(|| record.outcome().unwrap_or(Outcome::Interrupted));
        let now = self.now.at;
        // A short run can end before the servers see it running, so take the start from its tasks.
        let tasks =
            self.state.allocs_of_job(key).filter(|alloc| record.owns(alloc)).flat_map(|alloc| &alloc.progress.tasks);
        let first_start = outcome.and_then(|_| tasks.filter_map(|task| task.started).min());
        let Some(launches) = self.launches_of(&parent) else { return };
        if let Some(count) = before.map(|before| count_of(&mut launches.children, before)) {
            *count = count.saturating_sub(1);
        }
        let count = count_of(&mut launches.children, status);
        *count = count.saturating_add(1);
        if let Some(run) = launches.run_mut(&key.id) {
            run.started =
                run.started.or((status == JobStatus::Running).then_some(now)).or(first_start.map(|at| at.min(now)));
            run.ended = outcome.map(|_| run.ended.unwrap_or(now));
            run.outcome = outcome;
        }
    }

    /// Call this before a job's record is removed. A run that has not ended is recorded as interrupted.
    pub(crate) fn detach_from_parent(&mut self, key: &JobKey) {
        let Some(record) = self.state.job(key) else { return };
        let Some(origin) = record.current.origin.clone() else { return };
        let before = self.status_before(key).unwrap_or(record.status());
        if before != JobStatus::Dead {
            self.update_parent(key, Some(before), JobStatus::Dead);
        }
        if let Some(token) = origin.token.as_ref().filter(|_| !self.state.is_kept_dispatch(key)) {
            self.state.batch.tokens.remove(&(origin.parent.clone(), token.clone()));
        }
    }

    /// Keeps the result of a job that is about to be collected: for jobs that come `after` it or, if it is a run, for a
    /// dispatch that repeats its idempotency token.
    pub(crate) fn remember(&mut self, key: &JobKey) {
        let Some(record) = self.state.job(key) else { return };
        let outcome = record.outcome().or_else(|| record.launches.as_ref()?.latest_run()?.outcome);
        let collected = self.now.index;
        let result = match record.current.origin.as_deref() {
            None => outcome.filter(|_| self.state.format() >= Format::Two).map(|outcome| CollectedResult {
                outcome,
                collected,
                finished: self.state.finished_work(key, record),
                dispatch: None,
            }),
            Some(Origin { parent, token, .. }) => {
                token.clone().filter(|_| self.state.format() >= Format::Three).map(|token| {
                    let dispatch = KeptDispatch { parent: parent.clone(), token, created: record.created.index };
                    let outcome = outcome.unwrap_or(Outcome::Interrupted);
                    CollectedResult {
                        outcome,
                        collected,
                        finished: Finished::new(),
                        dispatch: Some(Box::new(dispatch)),
                    }
                })
            }
        };
        self.state.batch.results.extend(result.map(|result| (key.clone(), result)));
    }

    /// Drops a deleted namespace's results, so that a later namespace of the same name does not inherit them.
    pub(crate) fn forget_namespace(&mut self, name: &str) {
        let results = self.state.batch.results.range(JobKey::new(name, "")..).map(|(key, _)| key.clone());
        let results: Vec<_> = results.take_while(|key| *key.namespace == *name).collect();
        if self.state.format() >= Format::Three {
            for key in &results {
                self.forget(key);
            }
        }
    }

    pub(crate) fn forget_finished_work(&mut self, key: &JobKey) {
        if let Some(remembered) = self.state.batch.results.get_mut(key) {
            remembered.finished.clear();
        }
    }

    /// Drops a kept result, and frees its idempotency token. Returns the work that it recorded as finished.
    pub(crate) fn forget(&mut self, key: &JobKey) -> Option<Finished> {
        let CollectedResult { finished, dispatch, .. } = self.state.batch.results.remove(key)?;
        if let Some(dispatch) = dispatch {
            self.state.batch.tokens.remove(&(dispatch.parent, dispatch.token));
        }
        Some(finished)
    }
}

/// All but `keep` of `results`: the oldest of the namespaces that have the most.
fn surplus<Age: Ord>(mut results: Vec<(Age, &JobKey)>, keep: usize) -> Vec<JobKey> {
    results.sort_by(|(first, _), (second, _)| second.cmp(first));
    let mut newer = BTreeMap::<&str, usize>::new();
    let mut ranked = Vec::new();
    for (_, key) in results {
        let rank = newer.entry(&key.namespace).or_default();
        ranked.push((*rank, key));
        *rank += 1;
    }
    ranked.sort_by_key(|&(rank, _)| rank);
    ranked.into_iter().skip(keep).map(|(_, key)| key.clone()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_namespace_loses_its_own_oldest_results() {
        let keys = [("quiet", "a"), ("busy", "b"), ("busy", "c"), ("busy", "d")];
        let keys = keys.map(|(namespace, id)| JobKey::new(namespace, id));
        assert_eq!(surplus((0..).zip(&keys).collect(), 2), [keys[2].clone(), keys[1].clone()]);
    }
}
