//! Looks ahead at the jobs that want to run `beside` a group, so that the group goes where they fit too.

use std::collections::BTreeSet;

use drover_model::JobKey;
use drover_state::{JobRecord, JobStatus};

use super::CandidateNodes;
use super::picker::best;
use crate::cluster::{Cluster, NodeSet, Slot};
use crate::peers::{is_plain, named};
use crate::reconcile::{JobContext, passing};
use crate::resources::ResourceRequest;
use crate::rules::{RuleTest, rules_of};

/// How many jobs are considered together. Any further ones are placed wherever they can be.
const JOBS_MAX: usize = 64;
/// For how many allocations of one colocated group a placement looks for capacity.
const ALLOCS_PER_GROUP_MAX: usize = 256;

pub(super) struct ColocatedJobs {
    /// The nodes where the colocated jobs already run.
    pub(super) hosts: NodeSet,
    groups: Vec<ColocatedGroup>,
}

/// The allocations of one other group that should join each allocation being placed.
struct ColocatedGroup {
    nodes: NodeSet,
    required: ResourceRequest,
}

impl ColocatedJobs {
    /// The jobs to consider for `arriving` new allocations, of a job whose other allocations stay on `staying`.
    pub(super) fn of(ctx: &JobContext, cluster: &Cluster, staying: &NodeSet, arriving: usize) -> Option<Self> {
        let members = members(ctx, cluster);
        if members.len() == 1 {
            return None;
        }
        let mut colocated = Self { hosts: NodeSet::new(), groups: Vec::new() };
        for &job in members.iter().filter(|&&job| job != ctx.key) {
            let Some(record) = ctx.state.job(job) else { continue };
            let links = cluster.peers.beside.links_of(job);
            for (position, group) in record.job().groups.iter().enumerate() {
                if !links.is_empty() && !links.iter().any(|link| link.group == position) {
                    continue;
                }
                let live = ctx.state.allocs_of_job(job).filter(|alloc| alloc.is_live() && *alloc.group == group.name);
                let slots: Vec<_> = live.filter_map(|alloc| cluster.slot(alloc.node)).collect();
                colocated.hosts.extend(slots.iter().copied());
                let kind = record.job().kind;
                let done = record
                    .counts
                    .get(group.name.as_str())
                    .filter(|_| kind.is_batch())
                    .map_or(0, |counts| counts.complete);
                let served = slots.iter().filter(|&&slot| kind.is_batch() || staying.contains(slot)).count();
                let missing = (group.count.saturating_sub(done) as usize).saturating_sub(served);
                let share =
                    if kind.is_system() { group.count.min(1) as usize } else { missing.div_ceil(arriving.max(1)) };
                if share > 0 {
                    colocated.groups.push(ColocatedGroup::new(ctx, cluster, &members, (job, record, position), share));
                }
            }
        }
        Some(colocated)
    }

    /// The best node for an allocation together with as many colocated groups as fit, and what those groups need.
    pub(super) fn best(
        &self,
        cluster: &Cluster,
        candidates: &CandidateNodes,
        among: &NodeSet,
    ) -> Option<(Slot, ResourceRequest)> {
        let mut nodes = among.clone();
        let mut extra = ResourceRequest::default();
        let mut choice = None;
        for colocated_group in &self.groups {
            let mut shared = nodes.clone();
            shared.intersect_with(&colocated_group.nodes);
            let more = extra.with(&colocated_group.required);
            if let Some(slot) = best(cluster, candidates, &candidates.required.with(&more), &shared) {
                nodes = shared;
                extra = more;
                choice = Some(slot);
            }
        }
        Some((choice?, extra))
    }
}

impl ColocatedGroup {
    fn new(
        ctx: &JobContext,
        cluster: &Cluster,
        members: &BTreeSet<&JobKey>,
        (job, record, position): (&JobKey, &JobRecord, usize),
        share: usize,
    ) -> Self {
        let one = ResourceRequest::of(&record.job().groups[position]);
        let mut most = if one.ports.iter().any(|port| port.fixed.is_some()) { 1 } else { ALLOCS_PER_GROUP_MAX };
        let mut nodes = cluster.present.clone();
        for rule in rules_of(&record.current, position) {
            match &rule.test {
                RuleTest::Beside(peer) if members.iter().any(|&member| member != job && peer.matches(&member.id)) => {}
                RuleTest::DistinctLimit(limit) => most = most.min(limit.max as usize),
                test => nodes.intersect_with(&passing(ctx.state, cluster, job, test)),
            }
        }
        Self { nodes, required: (1..share.min(most)).fold(one.clone(), |sum, _| sum.with(&one)) }
    }
}

/// The job, the jobs that follow it directly or indirectly, and the unplaced peers that those also need.
fn members<'a>(ctx: &JobContext<'a>, cluster: &'a Cluster) -> BTreeSet<&'a JobKey> {
    let state = ctx.state;
    let beside = &cluster.peers.beside;
    let is_wanted = |job: &JobKey| {
        state.job(job).is_some_and(|record| {
            !record.current.stopped
                && record.gate.is_none()
                && record.launches.is_none()
                && record.status() != JobStatus::Dead
        })
    };
    let is_nowhere = |job: &&JobKey| !state.allocs_of_job(job).any(|alloc| alloc.is_live());
    let mut members = BTreeSet::from([ctx.key]);
    let mut unvisited = vec![ctx.key];
    while let Some(job) = unvisited.pop() {
        let plain = beside.links_of(job).iter().filter(|link| job != ctx.key && is_plain(&link.peer));
        let peers = plain.flat_map(|link| named(state, job, &link.peer)).map(|(peer, _)| peer).filter(is_nowhere);
        for other in beside.naming(job).into_iter().chain(peers) {
            if members.len() < JOBS_MAX && is_wanted(other) && members.insert(other) {
                unvisited.push(other);
            }
        }
    }
    members
}
