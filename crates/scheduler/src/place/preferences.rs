//! `affinity` and `spread`: how much a group would like each node. Scores are whole numbers, so that ties are exact.

use std::collections::BTreeSet;

use drover_model::job::{self, Group, Job, Selector, Target};

use crate::cluster::{Cluster, NodeSet, Slot};
use crate::rules::Filter;
use crate::tally::Tally;

/// The score of one point of weight.
const POINT: i64 = 1 << 20;
/// In points, how far below any wanted value a spread puts a value that should get no copies.
const UNWANTED: i64 = 1 << 24;

pub(crate) struct Affinities(Vec<(Selector, i64, NodeSet)>);

impl Affinities {
    pub(crate) fn of(job: &Job, group: &Group, cluster: &Cluster) -> Self {
        let of_tasks = group.tasks.iter().flat_map(|task| &task.affinities);
        let affinities = job.affinities.iter().chain(&group.affinities).chain(of_tasks).filter_map(|affinity| {
            let selector = affinity.selector().ok()?;
            let nodes = cluster.matching(&Filter::Select(selector.clone()));
            Some((selector, affinity.weight.into(), nodes))
        });
        Self(affinities.collect())
    }

    pub(crate) fn score(&self, slot: Slot) -> i64 {
        self.0.iter().filter(|(_, _, nodes)| nodes.contains(slot)).map(|(_, weight, _)| weight * POINT).sum()
    }
}

/// One `spread` block. Each value of its fact is in a lot, which has a share of the copies.
struct Spread {
    target: Target,
    weight: i64,
    values: Tally,
    /// By value. The values that no target names are one lot; with no targets each value is its own.
    lot_of: Vec<usize>,
    lots: Vec<Lot>,
}

#[derive(Clone)]
struct Lot {
    /// Its share of the group, in hundredths of a copy.
    due: i64,
    copies: i64,
}

impl Spread {
    fn new(spread: &job::Spread, count: u32, cluster: &Cluster, open: &NodeSet) -> Option<Self> {
        let target = spread.target().ok()?;
        let column = cluster.column(&target);
        let lot = |percent: u32| Lot { due: i64::from(count) * i64::from(percent), copies: 0 };
        let (lot_of, lots) = if spread.targets.is_empty() {
            let within_reach: BTreeSet<_> = open.ones().filter_map(|slot| column.get(slot)).collect();
            let even = Lot { due: (i64::from(count) * 100 / within_reach.len().max(1) as i64).max(1), copies: 0 };
            ((0..column.values.len()).collect(), vec![even; column.values.len()])
        } else {
            let percents = || spread.targets.iter().map(|target| target.percent);
            let position = |value: &str| spread.targets.iter().position(|target| target.value == value);
            let others = position("*").unwrap_or(spread.targets.len());
            let lots = percents().chain([percents().fold(100, u32::saturating_sub)]).map(lot).collect();
            (column.values.iter().map(|value| position(value).unwrap_or(others)).collect(), lots)
        };
        let values = Tally::new(cluster, Some(&target));
        Some(Self { target, weight: spread.weight.max(1).into(), values, lot_of, lots })
    }

    /// Up to its weight for a lot with no copies, zero for one that has its share, and less beyond that.
    ///
    /// The copy in question counts as half placed. Otherwise all empty lots would score alike, and a value with a
    /// share of 1% would get its first copy before one with 99% got its second.
    fn score(&self, slot: Slot) -> i64 {
        match self.values.key(slot).map(|value| &self.lots[self.lot_of[value]]) {
            None => -2 * UNWANTED * POINT,
            Some(Lot { due: 0, copies }) => -(UNWANTED + copies) * POINT,
            Some(Lot { due, copies }) => self.weight * (POINT - POINT * (100 * copies + 50) / due),
        }
    }
}

pub(crate) struct Preferences {
    affinities: Affinities,
    spreads: Vec<Spread>,
}

impl Preferences {
    /// `open` are the nodes that the group may use.
    pub(crate) fn of(job: &Job, group: &Group, cluster: &Cluster, open: &NodeSet) -> Self {
        let spreads = job.spreads.iter().chain(&group.spreads);
        Self {
            affinities: Affinities::of(job, group, cluster),
            spreads: spreads.filter_map(|spread| Spread::new(spread, group.count, cluster, open)).collect(),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.affinities.0.is_empty() && self.spreads.is_empty()
    }

    /// Adding a copy never raises any node's score.
    pub(super) fn score(&self, slot: Slot) -> i64 {
        self.affinities.score(slot) + self.spreads.iter().map(|spread| spread.score(slot)).sum::<i64>()
    }

    /// Nodes with the same traits always have the same score.
    pub(super) fn traits(&self, slot: Slot) -> impl Iterator<Item = i64> {
        let values = self.spreads.iter().map(move |spread| spread.values.key(slot).map_or(-1, |value| value as i64));
        values.chain([self.affinities.score(slot)])
    }

    pub(super) fn add(&mut self, slot: Slot, copies: i32) {
        for spread in &mut self.spreads {
            spread.values.add(slot, copies);
            if let Some(value) = spread.values.key(slot) {
                spread.lots[spread.lot_of[value]].copies += i64::from(copies);
            }
        }
    }

    /// What speaks for a node, in words.
    pub(crate) fn merits(&self, cluster: &Cluster, slot: Slot) -> Vec<String> {
        let affinities = self.affinities.0.iter().filter_map(|(selector, weight, nodes)| {
            match (*weight > 0, nodes.contains(slot)) {
                (true, true) => Some(format!("its affinity for {selector}")),
                (false, false) => Some(format!("its affinity against {selector}")),
                _ => None,
            }
        });
        let spreads = self.spreads.iter().filter_map(|spread| {
            let value = spread.values.key(slot)?;
            let name = &cluster.column(&spread.target).values[value];
            Some(format!(
                "{} {} ({} in {name:?})",
                drover_model::reason::AllocCondition::SPREAD,
                spread.target,
                spread.values.count(value)
            ))
        });
        affinities.chain(spreads).collect()
    }
}
