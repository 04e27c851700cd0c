//! Scores nodes by a group's `spread` and `affinity` blocks.

use std::collections::BTreeSet;

use drover_model::job::{self, Group, Job, Target};

use crate::affinities::{Affinities, POINT};
use crate::cluster::{AllocCounter, Cluster, NodeSet, Slot};

/// The penalty, in points, for an attribute value that should get no allocations.
const UNWANTED: i64 = 1 << 24;

/// One `spread` block. Each value of its attribute belongs to a bucket, which has a target share of the allocations.
struct Spread {
    target: Target,
    weight: i64,
    values: AllocCounter,
    /// The bucket of each value. Values that no target names share one bucket; with no targets each has its own.
    bucket_of: Vec<usize>,
    buckets: Vec<SpreadBucket>,
}

#[derive(Clone)]
struct SpreadBucket {
    /// The bucket's share of the group, in hundredths of an allocation.
    target_hundredths: i64,
    allocs: i64,
}

impl Spread {
    fn new(spread: &job::Spread, count: u32, cluster: &Cluster, open: &NodeSet) -> Option<Self> {
        let target = spread.target().ok()?;
        let column = cluster.column(&target);
        let bucket =
            |percent: u32| SpreadBucket { target_hundredths: i64::from(count) * i64::from(percent), allocs: 0 };
        let (bucket_of, buckets) = if spread.targets.is_empty() {
            let within_reach: BTreeSet<_> = open.ones().filter_map(|slot| column.get(slot)).collect();
            let even = SpreadBucket {
                target_hundredths: (i64::from(count) * 100 / within_reach.len().max(1) as i64).max(1),
                allocs: 0,
            };
            ((0..column.values.len()).collect(), vec![even; column.values.len()])
        } else {
            let percents = || spread.targets.iter().map(|target| target.percent);
            let position = |value: &str| spread.targets.iter().position(|target| target.value == value);
            let others = position("*").unwrap_or(spread.targets.len());
            let buckets = percents().chain([percents().fold(100, u32::saturating_sub)]).map(bucket).collect();
            (column.values.iter().map(|value| position(value).unwrap_or(others)).collect(), buckets)
        };
        let values = AllocCounter::new(cluster, Some(&target));
        Some(Self { target, weight: spread.weight.max(1).into(), values, bucket_of, buckets })
    }

    /// Up to the spread's weight for an empty bucket, zero for one that has its share, and negative beyond that.
    ///
    /// The new allocation counts as half placed. Otherwise all empty buckets would score the same, and a value with a
    /// share of 1% would get its first allocation before one with 99% got its second.
    fn score(&self, slot: Slot) -> i64 {
        match self.values.key(slot).map(|value| &self.buckets[self.bucket_of[value]]) {
            None => -2 * UNWANTED * POINT,
            Some(SpreadBucket { target_hundredths: 0, allocs }) => -(UNWANTED + allocs) * POINT,
            Some(SpreadBucket { target_hundredths, allocs }) => {
                self.weight * (POINT - POINT * (100 * allocs + 50) / target_hundredths)
            }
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
        self.affinities.is_empty() && self.spreads.is_empty()
    }

    /// A node's score. Adding an allocation never raises any node's score, which the picker relies on.
    pub(super) fn score(&self, slot: Slot) -> i64 {
        self.affinities.score(slot) + self.spreads.iter().map(|spread| spread.score(slot)).sum::<i64>()
    }

    /// A key such that nodes with equal keys always have the same score.
    pub(super) fn class_key(&self, slot: Slot) -> impl Iterator<Item = i64> {
        let values = self.spreads.iter().map(move |spread| spread.values.key(slot).map_or(-1, |value| value as i64));
        values.chain([self.affinities.score(slot)])
    }

    pub(super) fn add(&mut self, slot: Slot, allocs: i32) {
        for spread in &mut self.spreads {
            spread.values.add(slot, allocs);
            if let Some(value) = spread.values.key(slot) {
                spread.buckets[spread.bucket_of[value]].allocs += i64::from(allocs);
            }
        }
    }

    /// Describes the affinities and spreads that favour a node, for `why`.
    pub(crate) fn describe_matches(&self, cluster: &Cluster, slot: Slot) -> Vec<String> {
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
        self.affinities.describe_matches(slot).chain(spreads).collect()
    }
}
