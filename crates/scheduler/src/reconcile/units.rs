//! Rules for fleet units only: `Replaces`, and a hint for the most common misreading of `MachineMetadata`.

use drover_model::JobKey;
use drover_model::job::{Glob, Job, Operator, Selector};
use drover_model::reason::{Condition, Remedy, Requirement};

use crate::cluster::{Cluster, NodeSet};
use crate::reconcile::JobContext;
use crate::rules::{Filter, Rule, RuleTest, truncated};

/// A rule to keep away from each unit that `Replaces` this one. It binds only the replaced unit, and two units that
/// replace each other cancel out.
pub(crate) fn replacers(ctx: &JobContext, cluster: &Cluster) -> Vec<Rule> {
    let replaces = &cluster.peers.replaces;
    let mut others = replaces.naming(ctx.key);
    others.retain(|other| {
        ctx.record.job().unit.is_some() && !replaces.links_of(ctx.key).iter().any(|link| link.peer.matches(&other.id))
    });
    let rule = |other: &JobKey| Rule {
        condition: Condition {
            requirement: Requirement::Constraint(format!("the Replaces rule of {other}")),
            at: None,
        },
        test: RuleTest::AwayFrom(Glob::new(&other.id)),
    };
    others.into_iter().map(rule).collect()
}

/// Suggests OR if each of a unit's metadata keys matches some node, and no node matches them all.
pub(crate) fn either_key(job: &Job, cluster: &Cluster) -> Option<Remedy> {
    job.unit.as_ref()?;
    let metadata = job.constraints.iter().filter(|constraint| constraint.operator == Operator::Match);
    let expressions: Vec<_> = metadata.map(|constraint| constraint.value.as_str()).collect();
    let mut with_all = cluster.up.clone();
    let mut with_any = NodeSet::new();
    for expression in &expressions {
        let mut nodes = cluster.matching(&Filter::Select(Selector::parse(expression).ok()?));
        nodes.intersect_with(&cluster.up);
        nodes.ones().next()?;
        with_all.intersect_with(&nodes);
        with_any.union_with(&nodes);
    }
    let nodes = with_any.count_ones(..) as u32;
    (nodes > 0 && with_all.is_clear())
        .then(|| Remedy::EitherKey { expression: truncated(&expressions.join(" OR ")), nodes })
}
