//! Evaluations, and Nomad's metrics of what could not be placed.

use drover_model::Viewer;
use drover_model::eval::{Eval, EvalStatus};
use drover_model::reason::{Redact, Unplaced};
use drover_state::State;
use drover_wire::eval::{AllocMetrics, Evaluation, PlacementFailures};

pub fn full(state: &State, eval: &Eval, viewer: &dyn Viewer) -> Evaluation {
    let job = state.job(&eval.job).map(|record| record.job());
    let status_description = if eval.status == EvalStatus::Blocked { "It waits for a node that fits" } else { "" };
    Evaluation {
        id: eval.id,
        namespace: eval.job.namespace.clone(),
        job_id: eval.job.id.clone(),
        kind: job.map(|job| job.kind),
        priority: job.map_or(0, |job| job.priority),
        triggered_by: eval.trigger,
        status: eval.status,
        status_description: status_description.into(),
        blocked_eval: eval.blocked,
        deployment_id: state.deployment_answering(eval).map(|deployment| deployment.id),
        queued_allocations: eval.unplaced.iter().map(|unplaced| (unplaced.group.clone(), unplaced.count)).collect(),
        failures: placement_failures(&eval.unplaced, viewer),
        related_evals: None,
        create_time: eval.created.at,
        modify_time: eval.modified.at,
        create_index: eval.created.index,
        modify_index: eval.modified.index,
    }
}

/// The evaluation, with the blocked one that it led to, or those that led to it.
pub fn with_related(state: &State, eval: &Eval, viewer: &dyn Viewer) -> Evaluation {
    let related =
        state.evals_of_job(&eval.job).filter(|other| eval.blocked == Some(other.id) || other.blocked == Some(eval.id));
    Evaluation {
        related_evals: Some(related.map(|other| full(state, other, viewer)).collect()),
        ..full(state, eval, viewer)
    }
}

pub fn placement_failures(unplaced: &[Unplaced], viewer: &dyn Viewer) -> PlacementFailures {
    let redacted = unplaced.to_vec().redacted(viewer);
    let groups = unplaced.iter().map(|unplaced| unplaced.group.clone());
    PlacementFailures { failed_tg_allocs: groups.zip(redacted.iter().map(metrics)).collect(), unplaced: redacted }
}

fn metrics(unplaced: &Unplaced) -> AllocMetrics {
    let coalesced_failures = unplaced.count.saturating_sub(1);
    let mut metrics = AllocMetrics { nodes_evaluated: unplaced.nodes, coalesced_failures, ..AllocMetrics::default() };
    for step in &unplaced.filters {
        let requirement = &step.condition.requirement;
        if let Some(dimension) = requirement.dimension() {
            metrics.nodes_exhausted += step.ruled_out;
            *metrics.dimension_exhausted.entry(dimension.into()).or_default() += step.ruled_out;
        } else {
            metrics.nodes_filtered += step.ruled_out;
            *metrics.constraint_filtered.entry(requirement.to_string()).or_default() += step.ruled_out;
        }
    }
    metrics
}
