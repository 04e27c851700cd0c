//! The order in which jobs are served, and the one node that is kept for the foremost waiting job.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use drover_model::{Index, JobKey, NodeId};
use drover_state::JobRecord;

/// A job's place in the queue: by priority, then age. The least is served first.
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

    /// Whether it stays off a node that is kept for `holder`: it is newer, and of no higher priority.
    pub(crate) fn yields_to(&self, holder: &QueueRank) -> bool {
        self.since > holder.since && self.priority.0 <= holder.priority.0
    }
}

#[derive(Default)]
pub(crate) struct Reservations {
    nodes: BTreeMap<QueueRank, NodeId>,
    ranks: BTreeMap<JobKey, QueueRank>,
}

impl Reservations {
    pub(super) fn update(&mut self, job: &JobKey, record: Option<&JobRecord>) {
        if let Some(rank) = self.ranks.remove(job) {
            self.nodes.remove(&rank);
        }
        if let Some((record, node)) = record.and_then(|record| Some((record, record.backlog.claim?))) {
            self.ranks.insert(job.clone(), QueueRank::of(job, record));
            self.nodes.insert(QueueRank::of(job, record), node);
        }
    }

    /// The one claim that counts.
    pub(crate) fn active(&self) -> Option<(&QueueRank, NodeId)> {
        self.nodes.first_key_value().map(|(rank, &node)| (rank, node))
    }
}
