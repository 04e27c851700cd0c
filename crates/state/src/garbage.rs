//! Finding and removing finished records, so that the state stays bounded.

use std::collections::BTreeSet;
use std::time::Duration;

use drover_model::alloc::Alloc;
use drover_model::deployment::Phase;
use drover_model::eval::EvalStatus;
use drover_model::job::JobKind;
use drover_model::node::NodeStatus;
use drover_model::trust::Digest;
use drover_model::version::Revision;
use drover_model::{AccessorId, AllocId, DeploymentId, EvalId, JobKey, NodeId, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{JobStatus, State, Txn};

/// How many records of each kind one command removes, which keeps its log entry small.
const SWEEP_MAX: usize = 2_000;

/// How long finished records are kept. The default, no time at all, is what `system gc` asks for.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Retention {
    pub jobs: Duration,
    /// Evaluations and allocations.
    pub evals: Duration,
    /// Those of batch jobs.
    pub batch_evals: Duration,
    pub nodes: Duration,
    pub deployments: Duration,
}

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
    /// What is remembered of jobs that were collected long ago.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    results: Vec<JobKey>,
}

impl State {
    /// The next batch of records to remove from this very state, if there are any. Removing it may expose more.
    pub fn garbage(&self, now: Timestamp, keep: &Retention) -> Option<Garbage> {
        let kept_for = |job: &JobKey| match self.job(job) {
            None => Duration::ZERO,
            Some(record) if record.job().kind.is_batch() => keep.batch_evals,
            Some(_) => keep.evals,
        };
        // A service with no copies is dead too, but it is there to be scaled up again.
        let jobs = self.jobs().filter(|(_, record)| {
            (record.current.stopped || record.job().kind.is_batch())
                && record.status() == JobStatus::Dead
                && record.tags.is_empty()
                && record.launches.as_ref().is_none_or(|it| it.children.pending + it.children.running == 0)
                // One that was stored stopped is still waiting for its first start.
                && !self.history(record).all(|version| version.stopped)
                && now.since(record.modified.at) >= keep.jobs
        });
        let allocs = self
            .allocs(..)
            .filter(|alloc| self.is_spent(alloc) && now.since(alloc.modified.at) >= kept_for(&alloc.job));
        let evals = self
            .evals(..)
            .filter(|eval| eval.status == EvalStatus::Complete && now.since(eval.modified.at) >= kept_for(&eval.job));
        let nodes = self.nodes(..).filter(|node| {
            node.status == NodeStatus::Down
                && now.since(node.status_since) >= keep.nodes
                && self.allocs_on_node(node.id()).all(|alloc| alloc.has_ended())
        });
        let deployments =
            self.deployments(..).filter(|it| !self.is_in_force(it) && now.since(it.modified.at) >= keep.deployments);
        let introductions = self.introductions().filter(|(_, introduction)| introduction.expires <= now);
        let tokens = self.tokens().filter(|token| token.has_expired(now));
        let garbage = Garbage {
            jobs: jobs.map(|(key, _)| key.clone()).take(SWEEP_MAX).collect(),
            results: self.surplus_results().into_iter().take(SWEEP_MAX).collect(),
            versions: self.unused_versions().take(SWEEP_MAX).collect(),
            allocs: allocs.map(|alloc| alloc.id).take(SWEEP_MAX).collect(),
            evals: evals.map(|eval| eval.id).take(SWEEP_MAX).collect(),
            deployments: deployments.map(|deployment| deployment.id).take(SWEEP_MAX).collect(),
            nodes: nodes.map(|node| node.id()).take(SWEEP_MAX).collect(),
            introductions: introductions.map(|(&token, _)| token).take(SWEEP_MAX).collect(),
            tokens: tokens.map(|token| token.accessor).take(SWEEP_MAX).collect(),
        };
        (garbage != Garbage::default()).then_some(garbage)
    }

    /// Whether no plan can depend on `alloc` any more. The last word on a copy is kept: without it,
    /// finished batch work would run again and a failing copy would escape its `reschedule` limits.
    fn is_spent(&self, alloc: &Alloc) -> bool {
        if !alloc.has_ended() || alloc.awaits_previous {
            return false;
        }
        let Some(record) = self.job(&alloc.job).filter(|record| record.owns(alloc)) else { return true };
        let outlived_node = || record.job().kind == JobKind::System && self.node(alloc.node).is_none();
        let superseded = record.current.stopped || !record.is_last_word(alloc) || outlived_node();
        !record.unplanned && superseded
    }

    fn unused_versions(&self) -> impl Iterator<Item = Revision> {
        let in_history = self.jobs().flat_map(|(_, record)| self.history(record)).map(|version| version.revision());
        let mut used: BTreeSet<_> = in_history.collect();
        used.extend(self.allocs(..).map(|alloc| alloc.revision));
        used.extend(self.jobs().filter_map(|(_, record)| record.released));
        let unfinished = self.deployments(..).filter(|it| self.is_in_force(it) && it.phase != Phase::Successful);
        used.extend(unfinished.flat_map(|deployment| deployment.groups.values()).filter_map(|it| it.established));
        self.jobs.versions.keys().copied().filter(move |revision| !used.contains(revision))
    }
}

impl Txn<'_> {
    pub(crate) fn collect(&mut self, garbage: &Garbage) {
        garbage.allocs.iter().for_each(|&id| self.remove_alloc(id));
        garbage.evals.iter().for_each(|&id| self.remove_eval(id));
        garbage.deployments.iter().for_each(|&id| self.remove_deployment(id));
        garbage.results.iter().for_each(|key| self.forget(key));
        for key in &garbage.jobs {
            self.remember(key);
            self.remove_job(key);
        }
        garbage.nodes.iter().for_each(|&id| self.remove_node(id));
        garbage.tokens.iter().for_each(|&accessor| self.remove_token(accessor));
        for revision in &garbage.versions {
            self.state.jobs.versions.remove(revision);
        }
        for token in &garbage.introductions {
            self.state.trust.introductions.remove(token);
        }
    }
}
