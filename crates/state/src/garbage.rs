//! Garbage collection: finds and removes finished records, so that the state stays bounded.

use std::collections::BTreeSet;
use std::time::Duration;

use drover_model::alloc::Alloc;
use drover_model::deployment::{Deployment, DeploymentPhase};
use drover_model::eval::{Eval, EvalStatus};
use drover_model::job::JobKind;
use drover_model::node::{Node, NodeStatus};
use drover_model::trust::Digest;
use drover_model::version::Revision;
use drover_model::{AccessorId, AllocId, DeploymentId, EvalId, JobKey, NodeId, Timestamp, VolumeId};
use serde::{Deserialize, Serialize};

use crate::{JobRecord, JobStatus, State, Txn};

/// How many records of each kind one command removes, which keeps its log entry small.
const BATCH_MAX: usize = 2_000;

/// How long finished records are kept. The default of zero is what `system gc` uses.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Retention {
    pub jobs: Duration,
    /// For evaluations and allocations.
    pub evals: Duration,
    /// For the evaluations and allocations of batch jobs.
    pub batch_evals: Duration,
    pub nodes: Duration,
    pub deployments: Duration,
}

/// The records that a garbage collection removes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Garbage {
    jobs: Vec<JobKey>,
    versions: Vec<Revision>,
    allocs: Vec<AllocId>,
    evals: Vec<EvalId>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    deployments: Vec<DeploymentId>,
    nodes: Vec<NodeId>,
    introductions: Vec<Digest>,
    tokens: Vec<AccessorId>,
    /// The kept results of jobs that were collected long ago.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    results: Vec<JobKey>,
}

/// Decides which records of a state can be collected at one moment.
struct GcFilter<'a> {
    state: &'a State,
    now: Timestamp,
    keep: &'a Retention,
}

impl GcFilter<'_> {
    /// A service with a count of zero is dead too, but is kept so that it can be scaled up again.
    fn takes_job(&self, record: &JobRecord) -> bool {
        (record.current.stopped || record.job().kind.is_batch())
            && record.status() == JobStatus::Dead
            && record.tags.is_empty()
            && record.launches.as_ref().is_none_or(|launches| launches.children.pending + launches.children.running == 0)
            // A job that was stored stopped is still waiting for its first start.
            && !self.state.history(record).all(|version| version.stopped)
            && self.now.since(record.modified.at) >= self.keep.jobs
    }

    fn takes_alloc(&self, alloc: &Alloc) -> bool {
        self.state.is_collectable(alloc) && self.now.since(alloc.modified.at) >= self.kept_for(&alloc.job)
    }

    fn takes_eval(&self, eval: &Eval) -> bool {
        eval.status == EvalStatus::Complete && self.now.since(eval.modified.at) >= self.kept_for(&eval.job)
    }

    fn takes_deployment(&self, deployment: &Deployment) -> bool {
        !self.state.is_current_deployment(deployment) && self.now.since(deployment.modified.at) >= self.keep.deployments
    }

    fn takes_node(&self, node: &Node) -> bool {
        node.status == NodeStatus::Down
            && self.now.since(node.status_since) >= self.keep.nodes
            && self.state.allocs_on_node(node.id()).all(|alloc| alloc.has_ended() && !self.is_awaited(alloc))
            && !node.info.volumes.iter().any(|(name, host_volume)| self.is_claimed(host_volume.id(node.id(), name)))
    }

    /// Whether `alloc` holds claimed data, or may still be writing. Removing its node's record would lose that fact.
    fn is_awaited(&self, alloc: &Alloc) -> bool {
        let is_fenced = || alloc.unconfirmed && self.state.fence(alloc).is_some_and(|fence| fence.holds_at(self.now));
        self.state.claim_held_by(alloc.id).is_some() || is_fenced()
    }

    fn is_claimed(&self, volume: VolumeId) -> bool {
        let is_local = self.state.volume(volume).is_some_and(|volume| volume.node().is_some());
        is_local && self.state.claims_on(volume).next().is_some()
    }

    fn kept_for(&self, job: &JobKey) -> Duration {
        match self.state.job(job) {
            None => Duration::ZERO,
            Some(record) if record.job().kind.is_batch() => self.keep.batch_evals,
            Some(_) => self.keep.evals,
        }
    }
}

impl Garbage {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Takes out as much as one command may remove.
    pub fn next_batch(&mut self) -> Self {
        fn some<T>(all: &mut Vec<T>) -> Vec<T> {
            all.split_off(all.len().saturating_sub(BATCH_MAX))
        }
        Self {
            jobs: some(&mut self.jobs),
            versions: some(&mut self.versions),
            allocs: some(&mut self.allocs),
            evals: some(&mut self.evals),
            deployments: some(&mut self.deployments),
            nodes: some(&mut self.nodes),
            introductions: some(&mut self.introductions),
            tokens: some(&mut self.tokens),
            results: some(&mut self.results),
        }
    }

    /// The part that is still garbage in `state`, a later state than the one searched. Versions and expired tokens need
    /// no recheck, since they never come back into use.
    pub fn still(mut self, state: &State, now: Timestamp, keep: &Retention) -> Option<Self> {
        let filter = GcFilter { state, now, keep };
        self.jobs.retain(|key| state.job(key).is_some_and(|record| filter.takes_job(record)));
        self.allocs.retain(|&id| state.alloc(id).is_some_and(|alloc| filter.takes_alloc(alloc)));
        self.evals.retain(|&id| state.eval(id).is_some_and(|eval| filter.takes_eval(eval)));
        self.deployments
            .retain(|&id| state.deployment(id).is_some_and(|deployment| filter.takes_deployment(deployment)));
        self.nodes.retain(|&id| state.node(id).is_some_and(|node| filter.takes_node(node)));
        (!self.is_empty()).then_some(self)
    }
}

impl State {
    /// Everything that can be removed from this state, if anything can. Removing it may make more collectable.
    pub fn garbage(&self, now: Timestamp, keep: &Retention) -> Option<Garbage> {
        let filter = GcFilter { state: self, now, keep };
        let garbage = Garbage {
            jobs: self.jobs().filter(|(_, record)| filter.takes_job(record)).map(|(key, _)| key.clone()).collect(),
            results: self.surplus_results(),
            versions: self.unused_versions().collect(),
            allocs: self.allocs(..).filter(|alloc| filter.takes_alloc(alloc)).map(|alloc| alloc.id).collect(),
            evals: self.evals(..).filter(|eval| filter.takes_eval(eval)).map(|eval| eval.id).collect(),
            deployments: self
                .deployments(..)
                .filter(|deployment| filter.takes_deployment(deployment))
                .map(|deployment| deployment.id)
                .collect(),
            nodes: self.nodes(..).filter(|node| filter.takes_node(node)).map(|node| node.id()).collect(),
            introductions: self
                .introductions()
                .filter(|(_, introduction)| introduction.expires <= now)
                .map(|(&token, _)| token)
                .collect(),
            tokens: self.tokens().filter(|token| token.has_expired(now)).map(|token| token.accessor).collect(),
        };
        (!garbage.is_empty()).then_some(garbage)
    }

    /// Whether no plan can depend on `alloc` any more. The latest allocation at an index is kept: without it, finished
    /// batch work would run again and a failing index would escape its `reschedule` limits.
    fn is_collectable(&self, alloc: &Alloc) -> bool {
        if !alloc.has_stopped() || alloc.awaits_previous || self.claim_held_by(alloc.id).is_some() {
            return false;
        }
        let Some(record) = self.job(&alloc.job).filter(|record| record.owns(alloc)) else { return true };
        let outlived_node = || record.job().kind == JobKind::System && self.node(alloc.node).is_none();
        let superseded = record.current.stopped || !record.is_latest_for_index(alloc) || outlived_node();
        !record.unplanned && superseded && !self.is_kept_for_rollout(record, alloc)
    }

    fn unused_versions(&self) -> impl Iterator<Item = Revision> {
        let in_history = self.jobs().flat_map(|(_, record)| self.history(record)).map(|version| version.revision());
        let mut used: BTreeSet<_> = in_history.collect();
        used.extend(self.allocs(..).map(|alloc| alloc.revision));
        used.extend(self.jobs().filter_map(|(_, record)| record.released));
        let unfinished = self.deployments(..).filter(|deployment| {
            self.is_current_deployment(deployment) && deployment.phase != DeploymentPhase::Successful
        });
        used.extend(
            unfinished
                .flat_map(|deployment| deployment.groups.values())
                .filter_map(|rollout| rollout.previous_revision),
        );
        self.jobs.versions.keys().copied().filter(move |revision| !used.contains(revision))
    }
}

impl Txn<'_> {
    pub(crate) fn collect(&mut self, garbage: &Garbage) {
        for &id in &garbage.allocs {
            self.remove_alloc(id);
        }
        for &id in &garbage.evals {
            self.remove_eval(id);
        }
        for &id in &garbage.deployments {
            self.remove_deployment(id);
        }
        for key in &garbage.results {
            self.forget(key);
        }
        for key in &garbage.jobs {
            self.remember(key);
            self.end_claims_of_collected(key);
            self.remove_job(key);
        }
        for &id in &garbage.nodes {
            self.remove_node(id);
        }
        for &accessor in &garbage.tokens {
            self.remove_token(accessor);
        }
        for revision in &garbage.versions {
            self.state.jobs.versions.remove(revision);
        }
        for token in &garbage.introductions {
            self.state.trust.introductions.remove(token);
        }
    }
}
