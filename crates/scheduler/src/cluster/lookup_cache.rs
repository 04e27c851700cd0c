//! Caches queries over all nodes: filter results, attribute columns and attribute names.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use drover_model::job::{NodeFacts, Target};

use super::{NodeRow, NodeSet, Slot};
use crate::rules::Filter;

/// How many results of each kind are cached. At the limit, all of that kind are dropped.
const FILTERS_MAX: usize = 4096;
const COLUMNS_MAX: usize = 64;

#[derive(Default)]
pub(super) struct LookupCache {
    filters: HashMap<Filter, NodeSet>,
    columns: HashMap<Target, Arc<Column>>,
    keys: Option<Arc<BTreeSet<Target>>>,
}

/// Every node's value of one attribute, with equal values interned.
pub(crate) struct Column {
    pub(crate) values: Vec<String>,
    cells: Vec<Option<u32>>,
}

impl Column {
    fn new(rows: &[NodeRow], target: &Target) -> Self {
        let mut values = Vec::new();
        let mut numbers = HashMap::new();
        let mut number = |value| {
            *numbers.entry(value).or_insert_with(|| {
                values.push(String::from(value));
                values.len() as u32 - 1
            })
        };
        let cells = rows.iter().map(|row| row.profile().facts.fact(target).map(&mut number)).collect();
        Self { values, cells }
    }

    /// The position in `values` of a node's value.
    pub(crate) fn get(&self, slot: Slot) -> Option<usize> {
        self.cells[slot].map(|number| number as usize)
    }
}

impl LookupCache {
    pub(super) fn matching(&mut self, rows: &[NodeRow], filter: &Filter) -> NodeSet {
        if let Some(nodes) = self.filters.get(filter) {
            return nodes.clone();
        }
        if self.filters.len() >= FILTERS_MAX {
            self.filters.clear();
        }
        let mut nodes = NodeSet::with_capacity(rows.len());
        nodes.extend((0..rows.len()).filter(|&slot| filter.admits(rows[slot].profile())));
        self.filters.insert(filter.clone(), nodes.clone());
        nodes
    }

    pub(super) fn column(&mut self, rows: &[NodeRow], target: &Target) -> Arc<Column> {
        if self.columns.len() >= COLUMNS_MAX && !self.columns.contains_key(target) {
            self.columns.clear();
        }
        self.columns.entry(target.clone()).or_insert_with(|| Arc::new(Column::new(rows, target))).clone()
    }

    pub(super) fn keys(&mut self, rows: &[NodeRow]) -> Arc<BTreeSet<Target>> {
        let gather = || {
            let mut attributes = BTreeSet::new();
            let mut meta = BTreeSet::new();
            for row in rows {
                attributes.extend(row.node.info.attributes.keys());
                meta.extend(row.node.info.meta.keys());
            }
            let attributes = attributes.into_iter().cloned().map(Target::Attr);
            Arc::new(attributes.chain(meta.into_iter().cloned().map(Target::Meta)).collect())
        };
        self.keys.get_or_insert_with(gather).clone()
    }

    /// Updates the cache for a node that is new, or whose `NodeInfo` has changed.
    pub(super) fn update(&mut self, slot: Slot, row: &NodeRow) {
        for (filter, nodes) in &mut self.filters {
            nodes.grow(slot + 1);
            nodes.set(slot, filter.admits(row.profile()));
        }
        self.columns.clear();
        self.keys = None;
    }
}
