//! Remembers which batch work of a collected job succeeded, so that submitting the job again does not repeat it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use drover_model::job::WorkDigest;
use drover_model::{JobKey, NodeId};
use serde::{Deserialize, Serialize};

use crate::{JobRecord, State, Txn};

/// The work that succeeded, by group.
pub(crate) type Finished = BTreeMap<Arc<str>, Succeeded>;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Succeeded {
    /// A digest of what the allocations ran.
    work: WorkDigest,
    /// The indexes that succeeded, in ascending order.
    indexes: Vec<Range<u32>>,
    /// The nodes on which a sysbatch job succeeded.
    nodes: BTreeSet<NodeId>,
}

impl JobRecord {
    /// Whether this index of a group, or in a sysbatch job this node, succeeded before the job was last collected.
    pub fn has_succeeded_before(&self, group: &str, index: u32, node: Option<NodeId>) -> bool {
        self.finished.get(group).is_some_and(|done| match node {
            Some(node) => done.nodes.contains(&node),
            None => {
                let range = done.indexes.get(done.indexes.partition_point(|range| range.end <= index));
                range.is_some_and(|range| range.contains(&index))
            }
        })
    }

    /// Stores `finished`, without the groups that run something else in the current version.
    pub(crate) fn keep_finished(&mut self, mut finished: Finished) {
        if self.current.stopped {
            finished.clear();
        }
        if !finished.is_empty() {
            let current: BTreeMap<_, _> = self.job().work_digests().map(|(group, work)| (&*group.name, work)).collect();
            finished.retain(|name, done| current.get(&**name) == Some(&done.work));
        }
        self.finished = finished;
    }
}

impl State {
    /// Whether a job that has been collected had work that succeeded, and will not run again unless it changes.
    pub fn has_finished_work(&self, key: &JobKey) -> bool {
        self.batch.results.get(key).is_some_and(|result| !result.finished.is_empty())
    }

    pub(super) fn finished_work(&self, key: &JobKey, record: &JobRecord) -> Finished {
        let job = record.job();
        let mut finished = Finished::new();
        if record.current.stopped || record.launches.is_some() || !self.has_volume_records() {
            return finished;
        }
        let succeeded = |alloc: &&Arc<drover_model::alloc::Alloc>| {
            record.owns(alloc) && record.is_alike(alloc) && alloc.has_succeeded()
        };
        let mut by_group: BTreeMap<&str, Vec<_>> = BTreeMap::new();
        for alloc in self.allocs_of_job(key).filter(succeeded) {
            by_group.entry(&alloc.group).or_default().push(alloc);
        }
        for (group, work) in job.work_digests() {
            let allocs = by_group.remove(&*group.name).unwrap_or_default();
            let earlier = record.finished.get(&*group.name);
            let mut nodes = earlier.map(|earlier| earlier.nodes.clone()).unwrap_or_default();
            let mut indexes: BTreeSet<_> =
                earlier.into_iter().flat_map(|earlier| earlier.indexes.clone()).flatten().collect();
            if job.kind.is_system() {
                nodes.extend(allocs.iter().map(|alloc| alloc.node));
            } else {
                indexes.extend(allocs.iter().map(|alloc| alloc.index));
            }
            if !(nodes.is_empty() && indexes.is_empty()) {
                finished.insert(group.name.as_str().into(), Succeeded { work, indexes: ranges(indexes), nodes });
            }
        }
        finished
    }
}

impl Txn<'_> {
    /// Restores the results of a job that is submitted again after it was collected.
    pub(super) fn restore_finished(&mut self, key: &JobKey, finished: Finished) {
        let Some(record) = self.touch_job(key) else { return };
        record.keep_finished(finished);
        for (group, done) in &record.finished {
            let count = done.nodes.len() + done.indexes.iter().map(Range::len).sum::<usize>();
            record.counts.entry(group.clone()).or_default().complete = count as u32;
        }
    }
}

fn ranges(indexes: BTreeSet<u32>) -> Vec<Range<u32>> {
    let mut ranges: Vec<Range<u32>> = Vec::new();
    for index in indexes {
        match ranges.last_mut() {
            Some(last) if last.end == index => last.end += 1,
            _ => ranges.push(index..index + 1),
        }
    }
    ranges
}
