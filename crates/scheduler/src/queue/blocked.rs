//! Jobs that are blocked for lack of a node, like Nomad's blocked evaluations.
//!
//! Jobs that need the same thing form one class. Freed capacity is checked once for each class, and is offered to its
//! jobs in order only while it lasts, so the cost of a change does not grow with the number of blocked jobs.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use drover_model::JobKey;

use crate::cluster::{Cluster, NodeSet, QueueRank, Slot};
use crate::resources::ResourceRequest;
use crate::rules::Filter;

/// What would unblock a placement. It may be too optimistic, which costs a needless pass, but never too pessimistic.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct BlockedOn {
    pub(crate) filters: Vec<Filter>,
    pub(crate) required: ResourceRequest,
    pub(crate) priority: u32,
    pub(crate) preempts: bool,
    /// Whether a node that the job could reserve also unblocks it.
    pub(crate) seeks_reservation: bool,
    /// The nodes that lacked only capacity.
    pub(crate) nodes: NodeSet,
    /// The nodes where the job would free its own resources, so that any freed capacity may be enough.
    pub(crate) current_nodes: NodeSet,
}

struct BlockedClass {
    blocked_on: Arc<BlockedOn>,
    jobs: BTreeSet<QueueRank>,
    /// The nodes of `blocked_on`, and those that have changed since and pass its filters.
    nodes: NodeSet,
    unblocked_nodes: NodeSet,
    /// The job that is offered `unblocked_nodes` next.
    next_job: Option<QueueRank>,
}

impl BlockedClass {
    fn is_helped_by(&self, cluster: &Cluster, slot: Slot) -> bool {
        if !self.nodes.contains(slot) {
            return false;
        }
        let blocked_on = &*self.blocked_on;
        let row = cluster.row(slot);
        let may_reserve = || blocked_on.seeks_reservation && row.fits_after_batch(&blocked_on.required);
        let may_preempt =
            || blocked_on.preempts && row.preemption_level(&blocked_on.required, blocked_on.priority).is_some();
        blocked_on.current_nodes.contains(slot) || row.fits(&blocked_on.required) || may_reserve() || may_preempt()
    }

    /// Whether a node is left for the job of `rank`. Nodes that it cannot use are dropped: later jobs cannot use them
    /// either.
    fn has_node_for(&mut self, cluster: &Cluster, rank: &QueueRank) -> bool {
        let reserved = cluster.reserved_against(rank).map(|(_, slot)| slot);
        let is_closed = |slot: Slot| {
            let may_reserve =
                self.blocked_on.seeks_reservation && cluster.row(slot).fits_after_batch(&self.blocked_on.required);
            let is_reserved = reserved == Some(slot) && !may_reserve && !self.blocked_on.current_nodes.contains(slot);
            !self.is_helped_by(cluster, slot) || is_reserved
        };
        let first_open = self.unblocked_nodes.ones().find(|&slot| !is_closed(slot));
        self.unblocked_nodes.remove_range(..first_open.unwrap_or(self.unblocked_nodes.len()));
        first_open.is_some()
    }
}

type ClassId = u64;

#[derive(Default)]
pub(crate) struct BlockedJobs {
    classes: BTreeMap<ClassId, BlockedClass>,
    class_for: HashMap<Arc<BlockedOn>, ClassId>,
    last_class_id: ClassId,
    by_job: BTreeMap<JobKey, (QueueRank, Vec<ClassId>)>,
    /// The next job of each class that has unblocked nodes.
    next_jobs: BTreeSet<(QueueRank, ClassId)>,
}

impl BlockedJobs {
    pub(crate) fn contains(&self, job: &JobKey) -> bool {
        self.by_job.contains_key(job)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.by_job.is_empty()
    }

    pub(crate) fn join(&mut self, rank: &QueueRank, blocked_on: Vec<BlockedOn>) {
        if !blocked_on.is_empty() {
            let classes = blocked_on.into_iter().map(|blocked_on| self.join_class(rank, blocked_on)).collect();
            self.by_job.insert(rank.job.clone(), (rank.clone(), classes));
        }
    }

    fn join_class(&mut self, rank: &QueueRank, blocked_on: BlockedOn) -> ClassId {
        let blocked_on = Arc::new(blocked_on);
        let id = *self.class_for.entry(blocked_on.clone()).or_insert_with(|| {
            self.last_class_id += 1;
            self.last_class_id
        });
        let new = || BlockedClass {
            blocked_on: blocked_on.clone(),
            jobs: BTreeSet::new(),
            nodes: NodeSet::new(),
            unblocked_nodes: NodeSet::new(),
            next_job: None,
        };
        let class = self.classes.entry(id).or_insert_with(new);
        class.nodes.union_with(&blocked_on.nodes);
        class.jobs.insert(rank.clone());
        id
    }

    pub(crate) fn leave(&mut self, job: &JobKey) {
        let Some((rank, classes)) = self.by_job.remove(job) else { return };
        for id in classes {
            let Some(class) = self.classes.get_mut(&id) else { continue };
            class.jobs.remove(&rank);
            if class.next_job.as_ref() == Some(&rank) {
                self.advance(id);
            }
            if let Some(class) = self.classes.get(&id).filter(|class| class.jobs.is_empty()) {
                self.class_for.remove(&class.blocked_on);
                self.classes.remove(&id);
            }
        }
    }

    /// Unblocks the classes that these nodes can help. `freed` have more free capacity, and `changed` are new or have a
    /// new description, status or eligibility.
    pub(crate) fn offer(&mut self, cluster: &Cluster, freed: &BTreeSet<Slot>, changed: &BTreeSet<Slot>) {
        let mut helped = Vec::new();
        for (&id, class) in &mut self.classes {
            for &slot in changed {
                let row = cluster.row(slot);
                let takes_work = cluster.up.contains(slot) && cluster.eligible.contains(slot);
                class.nodes.grow(slot + 1);
                class.nodes.set(
                    slot,
                    takes_work && class.blocked_on.filters.iter().all(|filter| filter.admits(row.profile())),
                );
            }
            let mut is_helped = false;
            for &slot in freed.iter().chain(changed) {
                if class.is_helped_by(cluster, slot) {
                    class.unblocked_nodes.grow_and_insert(slot);
                    is_helped = true;
                }
            }
            helped.extend(is_helped.then(|| (id, class.jobs.first().cloned())));
        }
        for (id, first) in helped {
            self.set_next_job(id, first);
        }
    }

    /// The first job that may now be placeable, unless `competitor` ranks before it. Its class advances when it leaves.
    pub(crate) fn next_unblocked(&mut self, cluster: &Cluster, competitor: Option<&QueueRank>) -> Option<QueueRank> {
        while let Some((rank, id)) =
            self.next_jobs.first().filter(|(rank, _)| competitor.is_none_or(|competitor| rank < competitor)).cloned()
        {
            if self.classes.get_mut(&id).is_some_and(|class| class.has_node_for(cluster, &rank)) {
                return Some(rank);
            }
            self.set_next_job(id, None);
        }
        None
    }

    fn advance(&mut self, id: ClassId) {
        let behind =
            |class: &BlockedClass| class.jobs.range((Excluded(class.next_job.as_ref()?), Unbounded)).next().cloned();
        self.set_next_job(id, self.classes.get(&id).and_then(behind));
    }

    fn set_next_job(&mut self, id: ClassId, next_job: Option<QueueRank>) {
        let Some(class) = self.classes.get_mut(&id) else { return };
        if let Some(old) = std::mem::replace(&mut class.next_job, next_job.clone()) {
            self.next_jobs.remove(&(old, id));
        }
        if next_job.is_none() {
            class.unblocked_nodes.clear();
        }
        self.next_jobs.extend(next_job.map(|rank| (rank, id)));
    }
}
