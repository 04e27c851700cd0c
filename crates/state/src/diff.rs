//! The difference between two snapshots, for a reader that keeps an index of its own.

use std::sync::Arc;

use imbl::OrdMap;
use imbl::ordmap::DiffItem;

use crate::{Change, State};

impl State {
    /// The nodes, allocations and jobs, in that order, that differ from those in `other`. A job is included whenever
    /// its record has been touched.
    ///
    /// Structure that the two snapshots share is skipped, so the cost follows the number of changes.
    pub fn changes_since(&self, other: &State) -> Vec<Change> {
        let nodes = differing(&other.nodes.by_id, &self.nodes.by_id);
        let allocs = differing(&other.allocs.by_id, &self.allocs.by_id);
        let jobs = differing(&other.jobs.records, &self.jobs.records);
        (nodes.map(|(_, before, after)| Change::Node { before, after }))
            .chain(allocs.map(|(_, before, after)| Change::Alloc { before, after }))
            .chain(jobs.map(|(key, ..)| Change::Job(key.clone())))
            .collect()
    }
}

type Difference<'a, K, V> = (&'a K, Option<Arc<V>>, Option<Arc<V>>);

fn differing<'a, K: Ord, V: PartialEq>(
    before: &'a OrdMap<K, Arc<V>>,
    after: &'a OrdMap<K, Arc<V>>,
) -> impl Iterator<Item = Difference<'a, K, V>> {
    before.diff(after).map(|item| match item {
        DiffItem::Add(key, new) => (key, None, Some(new.clone())),
        DiffItem::Update { old: (key, old), new: (_, new) } => (key, Some(old.clone()), Some(new.clone())),
        DiffItem::Remove(key, old) => (key, Some(old.clone()), None),
    })
}
