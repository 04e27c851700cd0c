//! Tracks each parent's unfinished child jobs, for `prohibit_overlap` and `max_concurrent`.

use std::collections::{BTreeMap, BTreeSet};

use drover_model::JobKey;
use drover_model::launch::LaunchGate;
use drover_state::{JobRecord, JobStatus, State};

use crate::cluster::QueueRank;

#[derive(Default)]
pub(super) struct ChildJobs {
    by_parent: BTreeMap<JobKey, ChildSet>,
    entries: BTreeMap<JobKey, ChildEntry>,
    /// The parent of each child that is purged and still stopping.
    purged: BTreeMap<JobKey, JobKey>,
    /// The parents that may be able to start a queued child.
    dirty: BTreeSet<JobKey>,
    /// The parents that may have been edited, and their children that may then be outdated.
    edited: BTreeSet<JobKey>,
    outdated: BTreeSet<JobKey>,
}

#[derive(Default)]
struct ChildSet {
    waiting: BTreeSet<QueueRank>,
    queued: BTreeSet<QueueRank>,
    active: BTreeSet<QueueRank>,
    /// Children that have no record any more, and whose tasks have not ended.
    purged: BTreeSet<JobKey>,
}

struct ChildEntry {
    parent: JobKey,
    gate: Option<LaunchGate>,
    rank: QueueRank,
}

impl ChildSet {
    fn at(&mut self, gate: Option<LaunchGate>) -> &mut BTreeSet<QueueRank> {
        match gate {
            Some(LaunchGate::After) => &mut self.waiting,
            Some(LaunchGate::Turn) => &mut self.queued,
            None => &mut self.active,
        }
    }

    fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.queued.is_empty() && self.active.is_empty() && self.purged.is_empty()
    }
}

/// The `max_concurrent` for a queued child: its parent's current one, or its own if the parent is gone.
pub(super) fn limit(state: &State, run: &JobRecord) -> Option<u32> {
    let (parent, own) = run.current.queue()?;
    state.job(parent).map_or(Some(own), |parent| parent.job().parameterized.as_ref()?.max_concurrent)
}

impl ChildJobs {
    /// Updates the entry of `job`, and returns its parent if it has or had one.
    pub(super) fn update(&mut self, state: &State, job: &JobKey, record: Option<&JobRecord>) -> Option<JobKey> {
        if self.entries.contains_key(job) {
            self.note_purge(state, job);
        }
        if record.is_some_and(|record| record.current.is_parent()) {
            self.edited.insert(job.clone());
        }
        let left = self.entries.remove(job).map(|entry| self.leave(entry));
        let parent = record.and_then(|record| Some(record.current.origin.as_ref()?.parent.clone()));
        if let Some((parent, record)) =
            parent.clone().zip(record).filter(|(_, record)| record.status() != JobStatus::Dead)
        {
            let gate = record.gate;
            let rank = QueueRank::of(job, record);
            self.by_parent.entry(parent.clone()).or_default().at(gate).insert(rank.clone());
            self.entries.insert(job.clone(), ChildEntry { parent, gate, rank });
        }
        let parent = parent.or(left);
        let has_queue =
            |parent: &&JobKey| self.by_parent.get(parent).is_some_and(|siblings| !siblings.queued.is_empty());
        self.dirty.extend(parent.iter().chain([job]).filter(has_queue).cloned());
        parent
    }

    pub(super) fn note_purge(&mut self, state: &State, run: &JobKey) {
        if state.job(run).is_some() || self.purged.contains_key(run) {
            return;
        }
        let stopping = state.allocs_of_job(run).find(|alloc| !alloc.has_ended());
        if let Some(origin) = stopping.and_then(|alloc| state.version(alloc.revision)?.origin.as_ref()) {
            self.by_parent.entry(origin.parent.clone()).or_default().purged.insert(run.clone());
            self.purged.insert(run.clone(), origin.parent.clone());
        }
    }

    /// Notes that an allocation of `run` has ended, which may be the last of a purged child.
    pub(super) fn note_ending(&mut self, state: &State, run: &JobKey) {
        if !self.purged.contains_key(run) || state.allocs_of_job(run).any(|alloc| !alloc.has_ended()) {
            return;
        }
        let Some(parent) = self.purged.remove(run) else { return };
        if self.by_parent.get_mut(&parent).is_some_and(|siblings| siblings.purged.remove(run) && siblings.is_empty()) {
            self.by_parent.remove(&parent);
        }
        self.dirty.insert(parent);
    }

    fn leave(&mut self, ChildEntry { parent, gate, rank }: ChildEntry) -> JobKey {
        if self
            .by_parent
            .get_mut(&parent)
            .is_some_and(|siblings| siblings.at(gate).remove(&rank) && siblings.is_empty())
        {
            self.by_parent.remove(&parent);
        }
        parent
    }

    pub(super) fn waiting_run(&self, parent: &JobKey) -> Option<&JobKey> {
        Some(&self.by_parent.get(parent)?.waiting.first()?.job)
    }

    pub(super) fn active_run(&self, parent: &JobKey) -> Option<&JobKey> {
        let siblings = self.by_parent.get(parent)?;
        siblings.active.first().map(|rank| &rank.job).or(siblings.purged.first())
    }

    /// A child that has a schedule or waits for capacity, and whose parent has been edited since.
    pub(super) fn next_outdated(&mut self, state: &State) -> Option<JobKey> {
        let is_outdated = |job: &JobKey| state.newer_parent(job).is_some();
        while let Some(parent) = self.edited.pop_first() {
            let active = self.by_parent.get(&parent).into_iter().flat_map(|siblings| &siblings.active);
            self.outdated.extend(active.map(|rank| &rank.job).filter(|job| is_outdated(job)).cloned());
        }
        std::iter::from_fn(|| self.outdated.pop_first()).find(is_outdated)
    }

    /// A queued child that `max_concurrent` now allows to start. Releasing it marks its parent dirty again.
    pub(super) fn next_turn(&mut self, state: &State) -> Option<JobKey> {
        std::iter::from_fn(|| self.dirty.pop_first()).find_map(|parent| {
            let siblings = self.by_parent.get(&parent)?;
            let first = &siblings.queued.first()?.job;
            let running = siblings.active.len() + siblings.purged.len();
            let has_capacity = limit(state, state.job(first)?).is_none_or(|limit| running < limit as usize);
            has_capacity.then(|| first.clone())
        })
    }
}
