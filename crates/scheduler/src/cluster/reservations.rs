//! The order in which jobs are planned, and the node reservation that keeps a large blocked job from starving.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use drover_model::{Index, JobKey, NodeId};
use drover_state::JobRecord;

/// A job's position in the queue: by priority, then age. The lowest is planned first.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct QueueRank {
    priority: Reverse<u32>,
    since: Index,
    pub(crate) job: JobKey,
}

impl QueueRank {
    pub(crate) fn of(job: &JobKey, record: &JobRecord) -> Self {
        Self { priority: Reverse(record.job().priority), since: record.wanted_since, job: job.clone() }
    }

    /// Whether this job must stay off a node reserved for `holder`: it is newer, and its priority is no higher.
    pub(crate) fn yields_to(&self, holder: &QueueRank) -> bool {
        self.since > holder.since && self.priority.0 <= holder.priority.0
    }
}

/// The node that each blocked job has asked to reserve, from the `claim` of its backlog.
#[derive(Default)]
pub(crate) struct Reservations {
    nodes: BTreeMap<QueueRank, NodeId>,
    ranks: BTreeMap<JobKey, QueueRank>,
}

impl Reservations {
    pub(crate) fn update(&mut self, job: &JobKey, record: Option<&JobRecord>) {
        if let Some(rank) = self.ranks.remove(job) {
            self.nodes.remove(&rank);
        }
        if let Some((record, node)) = record.and_then(|record| Some((record, record.backlog.reservation?))) {
            self.ranks.insert(job.clone(), QueueRank::of(job, record));
            self.nodes.insert(QueueRank::of(job, record), node);
        }
    }

    /// The only reservation that has any effect: that of the job with the lowest rank.
    pub(crate) fn active(&self) -> Option<(&QueueRank, NodeId)> {
        self.nodes.first_key_value().map(|(rank, &node)| (rank, node))
    }
}
