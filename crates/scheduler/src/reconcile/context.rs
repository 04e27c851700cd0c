//! The inputs of one scheduling pass: a job, its allocations, the state and the time.

use std::collections::BTreeMap;
use std::time::Duration;

use drover_model::alloc::{Alloc, StopCause};
use drover_model::deployment::Deployment;
use drover_model::job::{Group, JobKind};
use drover_model::version::JobVersion;
use drover_model::{JobKey, Timestamp};
use drover_state::{Fence, JobRecord, State};

use super::{AllocAction, GroupScope, Partition, Reconciler};
use crate::cluster::Cluster;
use crate::queue::RequeuePolicy;

/// After a gap in planning, nodes need time to find the new leader and report. For the first of these times no
/// allocation is marked healthy on an old report, and for the second no deployment misses a deadline.
const NEW_LEADER_REPORT_WAIT: Duration = Duration::from_secs(5);
const NEW_LEADER_DEADLINE_GRACE: Duration = Duration::from_secs(15);

/// A job and its allocations at one moment.
pub(crate) struct JobContext<'a> {
    pub(crate) state: &'a State,
    pub(crate) key: &'a JobKey,
    pub(crate) record: &'a JobRecord,
    pub(crate) now: Timestamp,
    /// The job's allocations by group, including those of a purged job of the same name that are still stopping.
    pub(crate) allocs: BTreeMap<&'a str, Vec<&'a Alloc>>,
    /// When this leader began planning, if the job's deployment is older than that.
    pub(crate) leader_since: Option<Timestamp>,
    /// Whether allocations that are told to stop count as stopped. A preview sets this, since no node reports to it.
    pub(crate) assumes_stops: bool,
}

impl<'a> JobContext<'a> {
    pub(crate) fn new(state: &'a State, key: &'a JobKey, now: Timestamp) -> Option<Self> {
        let record = state.job(key)?;
        let mut allocs: BTreeMap<&str, Vec<&Alloc>> = BTreeMap::new();
        for alloc in
            state.allocs_of_job(key).filter(|alloc| record.owns(alloc) || !alloc.has_stopped() || alloc.awaits_previous)
        {
            allocs.entry(&alloc.group).or_default().push(alloc);
        }
        Some(Self { state, key, record, now, allocs, leader_since: None, assumes_stops: false })
    }

    /// The groups that should run.
    pub(crate) fn groups(&self) -> &'a [Group] {
        let version = self.version().filter(|version| !version.stopped && !version.is_parent());
        version.map_or(&[], |version| &version.job.groups)
    }

    /// The version that should run: the current one or, while that is held at a gate, the last one released.
    pub(crate) fn version(&self) -> Option<&'a JobVersion> {
        match self.record.gate {
            None => Some(&self.record.current),
            Some(_) => self.state.version(self.record.released?).map(|version| &**version),
        }
    }

    pub(crate) fn reconcile(&self, cluster: &Cluster) -> Vec<Reconciler<'a>> {
        #[cfg(any(test, feature = "fault-injection"))]
        crate::fault::inject(self.record.job(), "reconcile");
        let mut reconcilers = Vec::new();
        for (position, group) in self.groups().iter().enumerate() {
            let scopes = GroupScope::all_of(self, position);
            let mut parts: Vec<_> = scopes.iter().map(|&scope| Reconciler::new(self, cluster, scope)).collect();
            // Canaries that were not promoted are stopped when their deployment ends.
            let out_of_scope = self
                .allocs_of(group)
                .iter()
                .filter(|alloc| alloc.is_live() && !scopes.iter().any(|scope| scope.admits(alloc)));
            parts[0].actions.extend(out_of_scope.map(|alloc| AllocAction::Stop(alloc.id, StopCause::NotNeeded)));
            if let [established, reached] = &mut parts[..]
                && reached.scope.partition == Partition::Reached
            {
                established.others = reached.latest_allocs().collect();
                reached.others = established.latest_allocs().collect();
            }
            reconcilers.append(&mut parts);
        }
        reconcilers
    }

    /// The deployment of the current version.
    pub(crate) fn deployment(&self) -> Option<&'a Deployment> {
        self.state.deployment_for(self.record.current.revision()).map(|deployment| &**deployment)
    }

    pub(crate) fn with_grace(&self, deadline: Timestamp) -> Timestamp {
        self.leader_since.map_or(deadline, |at| deadline.max(at + NEW_LEADER_DEADLINE_GRACE))
    }

    pub(crate) fn after_report_wait(&self, healthy_at: Timestamp) -> Timestamp {
        self.leader_since.map_or(healthy_at, |at| healthy_at.max(at + NEW_LEADER_REPORT_WAIT))
    }

    pub(crate) fn allocs_of(&self, group: &Group) -> &[&'a Alloc] {
        self.allocs.get(group.name.as_str()).map_or(&[], Vec::as_slice)
    }

    /// The allocations that count against `distinct_*` and `spread`: live ones that are not being replaced, and a
    /// sysbatch job's completed ones, without which it would go on to run on every node.
    pub(crate) fn settled(&self) -> impl Iterator<Item = &'a Alloc> {
        let once_each = self.record.job().kind == JobKind::Sysbatch;
        let has_run = move |alloc: &Alloc| once_each && alloc.has_succeeded() && self.record.is_alike(alloc);
        let counts = move |alloc: &Alloc| alloc.is_live() || has_run(alloc);
        self.allocs.values().flatten().copied().filter(move |alloc| alloc.next.is_none() && counts(alloc))
    }

    /// The fence that holds back any replacement of `alloc`, which is unconfirmed.
    pub(crate) fn fence_of(&self, alloc: &Alloc) -> Option<Fence> {
        if self.state.node_is_up(alloc.node) {
            self.state.fence_against(alloc, alloc.node)
        } else {
            self.state.fence(alloc)
        }
    }

    /// Whether `alloc` has not ended, or was lost and is still fenced.
    pub(crate) fn may_be_running(&self, alloc: &Alloc) -> bool {
        let is_fenced = || alloc.unconfirmed && self.fence_of(alloc).is_some_and(|fence| fence.holds_at(self.now));
        !alloc.has_ended() || is_fenced()
    }

    /// Releases the allocations that wait for an unconfirmed predecessor whose fence has expired.
    pub(crate) fn releases(&self, requeue: &mut RequeuePolicy) -> Vec<AllocAction> {
        let mut releases = Vec::new();
        for waiter in self.allocs.values().flatten().filter(|alloc| alloc.awaits_previous && alloc.is_live()) {
            let Some(awaited) = self.state.awaited_by(waiter).filter(|awaited| awaited.unconfirmed) else { continue };
            match self.state.fence_against(awaited, waiter.node).filter(|fence| fence.holds_at(self.now)) {
                Some(fence) => {
                    if let Some(until) = fence.until {
                        requeue.no_later_than(until);
                    }
                }
                None => releases.extend(awaited.next.map(AllocAction::Release)),
            }
        }
        releases
    }

    /// Stops the allocations of groups that should not run.
    pub(crate) fn stops_for_removed_groups(&self) -> impl Iterator<Item = AllocAction> {
        let stops_for_removed_groups =
            self.allocs.iter().filter(|(name, _)| !self.groups().iter().any(|group| group.name == **name));
        let live = stops_for_removed_groups.flat_map(|(_, allocs)| allocs).filter(|alloc| alloc.is_live());
        live.map(|alloc| AllocAction::Stop(alloc.id, StopCause::NotNeeded))
    }
}
