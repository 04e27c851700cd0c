//! Scores nodes by a group's `affinity` blocks. Scores are whole numbers, so that ties are exact.

use drover_model::job::{Group, Job, Selector};

use crate::cluster::{Cluster, NodeSet, Slot};
use crate::rules::Filter;

/// The score of one point of weight.
pub(crate) const POINT: i64 = 1 << 20;

/// Each affinity's selector and weight, with the nodes that match it.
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

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Describes each affinity that favours the node at `slot`, for `why`.
    pub(crate) fn describe_matches(&self, slot: Slot) -> impl Iterator<Item = String> {
        self.0.iter().filter_map(move |(selector, weight, nodes)| match (*weight > 0, nodes.contains(slot)) {
            (true, true) => Some(format!("its affinity for {selector}")),
            (false, false) => Some(format!("its affinity against {selector}")),
            _ => None,
        })
    }

    pub(crate) fn score(&self, slot: Slot) -> i64 {
        self.0.iter().filter(|(_, _, nodes)| nodes.contains(slot)).map(|(_, weight, _)| weight * POINT).sum()
    }
}
