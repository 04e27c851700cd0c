//! Evaluations, and Nomad's account of what could not be placed.

use std::collections::BTreeMap;

use drover_model::eval::{Eval, EvalStatus, Trigger};
use drover_model::job::JobKind;
use drover_model::reason::{Redact, Unplaced};
use drover_model::{DeploymentId, EvalId, Timestamp, Viewer};
use drover_state::State;
use serde::Serialize;

use super::{Indexes, Text};
use crate::form::Described;

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct EvalView<'a> {
    #[serde(rename = "ID")]
    id: EvalId,
    namespace: &'a str,
    #[serde(rename = "JobID")]
    job: &'a str,
    r#type: Text<JobKind>,
    priority: u32,
    triggered_by: Trigger,
    status: EvalStatus,
    status_description: &'static str,
    blocked_eval: Text<EvalId>,
    #[serde(rename = "DeploymentID")]
    deployment: Text<DeploymentId>,
    queued_allocations: BTreeMap<&'a str, u32>,
    #[serde(flatten)]
    waiting: Waiting<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    related_evals: Option<Vec<EvalView<'a>>>,
    create_time: Timestamp,
    modify_time: Timestamp,
    #[serde(flatten)]
    indexes: Indexes,
}

impl<'a> EvalView<'a> {
    pub(crate) fn new(state: &'a State, eval: &'a Eval, viewer: &dyn Viewer) -> Self {
        let job = state.job(&eval.job).map(|record| record.job());
        Self {
            id: eval.id,
            namespace: &eval.job.namespace,
            job: &eval.job.id,
            r#type: Text(job.map(|job| job.kind)),
            priority: job.map_or(0, |job| job.priority),
            triggered_by: eval.trigger,
            status: eval.status,
            status_description: if eval.status == EvalStatus::Blocked { "It waits for a node that fits" } else { "" },
            blocked_eval: Text(eval.blocked),
            deployment: Text(state.deployment_answering(eval).map(|deployment| deployment.id)),
            queued_allocations: eval.unplaced.iter().map(|unplaced| (&*unplaced.group, unplaced.copies)).collect(),
            waiting: Waiting::new(&eval.unplaced, viewer),
            related_evals: None,
            create_time: eval.created.at,
            modify_time: eval.modified.at,
            indexes: Indexes::new(eval.created, eval.modified),
        }
    }

    /// With the blocked evaluation that it led to, or those that led to it.
    pub(crate) fn with_related(state: &'a State, eval: &'a Eval, viewer: &dyn Viewer) -> Self {
        let linked = state
            .evals_of_job(&eval.job)
            .filter(|other| eval.blocked == Some(other.id) || other.blocked == Some(eval.id));
        Self {
            related_evals: Some(linked.map(|other| Self::new(state, other, viewer)).collect()),
            ..Self::new(state, eval, viewer)
        }
    }
}

/// The copies that have no node, in Nomad's terms and in full.
#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Waiting<'a> {
    #[serde(rename = "FailedTGAllocs")]
    failed: Option<BTreeMap<&'a str, Metrics>>,
    unplaced: Vec<Unplaced>,
}

impl<'a> Waiting<'a> {
    pub(crate) fn new(stored: &'a [Unplaced], viewer: &dyn Viewer) -> Self {
        let unplaced = stored.to_vec().redacted(viewer);
        let groups = stored.iter().map(|unplaced| &*unplaced.group);
        let failed = groups.zip(unplaced.iter().map(Metrics::of_unplaced));
        Self { failed: (!stored.is_empty()).then(|| failed.collect()), unplaced }
    }
}

#[derive(Default, Serialize, Described)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Metrics {
    nodes_evaluated: u32,
    nodes_filtered: u32,
    nodes_exhausted: u32,
    constraint_filtered: BTreeMap<String, u32>,
    dimension_exhausted: BTreeMap<&'static str, u32>,
    coalesced_failures: u32,
}

impl Metrics {
    /// The scheduler looks its node up, and scores no others.
    pub(super) fn of_placed() -> Self {
        Self { nodes_evaluated: 1, ..Self::default() }
    }

    fn of_unplaced(unplaced: &Unplaced) -> Self {
        let coalesced_failures = unplaced.copies.saturating_sub(1);
        let mut metrics = Self { nodes_evaluated: unplaced.nodes, coalesced_failures, ..Self::default() };
        for hurdle in &unplaced.hurdles {
            let requirement = &hurdle.condition.requirement;
            let (total, count) = match requirement.dimension() {
                Some(dimension) => {
                    (&mut metrics.nodes_exhausted, metrics.dimension_exhausted.entry(dimension).or_default())
                }
                None => (
                    &mut metrics.nodes_filtered,
                    metrics.constraint_filtered.entry(requirement.to_string()).or_default(),
                ),
            };
            *total += hurdle.ruled_out;
            *count += hurdle.ruled_out;
        }
        metrics
    }
}
