//! Counts a job's allocations by node, or by the value of a node attribute.

use std::sync::Arc;

use drover_model::job::Target;

use super::{Cluster, Column, Slot};
use crate::rules::DistinctLimit;

pub(crate) struct AllocCounter {
    /// The attribute to count by. `None` counts by node.
    column: Option<Arc<Column>>,
    counts: Vec<u32>,
}

impl AllocCounter {
    pub(crate) fn new(cluster: &Cluster, per: Option<&Target>) -> Self {
        Self { column: per.map(|target| cluster.column(target)), counts: Vec::new() }
    }

    /// The key under which a node's allocations are counted, or `None` if the node lacks the attribute.
    pub(crate) fn key(&self, slot: Slot) -> Option<usize> {
        self.column.as_ref().map_or(Some(slot), |column| column.get(slot))
    }

    pub(crate) fn count(&self, key: usize) -> u32 {
        self.counts.get(key).copied().unwrap_or(0)
    }

    pub(crate) fn add(&mut self, slot: Slot, allocs: i32) {
        if let Some(key) = self.key(slot) {
            self.counts.resize(self.counts.len().max(key + 1), 0);
            self.counts[key] =
                self.counts[key].checked_add_signed(allocs).expect("an allocation leaves only where it was counted");
        }
    }

    /// Whether `limit` allows one more allocation at `slot`.
    pub(crate) fn is_below(&self, limit: &DistinctLimit, slot: Slot) -> bool {
        self.key(slot).is_some_and(|key| self.count(key) < limit.max)
    }
}
