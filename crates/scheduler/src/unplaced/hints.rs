//! Hints at the cause of an unmet rule: a typo, a missing peer, or another job in the way.

use drover_model::job::{Comparison, Glob, NodeFacts, Operand, Selector, Target};
use drover_model::reason::Hint;

use crate::cluster::{Cluster, NodeRow};
use crate::peers::named;
use crate::reconcile::JobContext;
use crate::rules::{Filter, RuleTest, truncated};

/// A likely reason why no node at all passes `test`.
pub(super) fn hint(ctx: &JobContext, cluster: &Cluster, test: &RuleTest) -> Option<Hint> {
    match test {
        RuleTest::Beside(peer) => Some(missing_peer(ctx, peer)),
        RuleTest::Filter(Filter::Select(Selector::Compare(
            Operand::Fact(target),
            Comparison::Equal,
            Operand::Text(value),
        ))) => misspelt(cluster, target, value),
        _ => None,
    }
}

fn missing_peer(ctx: &JobContext, peer: &Glob) -> Hint {
    if let Some(&(job, _)) = named(ctx.state, ctx.key, peer).first() {
        return Hint::PeerIsNowhere(job.clone());
    }
    let others = named(ctx.state, ctx.key, &Glob::new("*"));
    let suggestion = closest_name(peer.as_str(), others.iter().map(|(job, _)| &*job.id));
    Hint::NoSuchPeer { name: truncated(peer.as_str()), suggestion }
}

fn misspelt(cluster: &Cluster, target: &Target, value: &str) -> Option<Hint> {
    let suggestion = closest_name(value, cluster.column(target).values.iter().map(String::as_str))?;
    Some(Hint::Misspelt { key: target.name(), value: truncated(value), suggestion })
}

/// The name that `word` is most likely a typo of. Names whose digits differ, such as two racks, are never suggested.
fn closest_name<'a>(word: &str, names: impl Iterator<Item = &'a str>) -> Option<String> {
    let digits = |text: &str| text.chars().filter(char::is_ascii_digit).collect::<String>();
    let plain = truncated(word).to_lowercase();
    let number = digits(word);
    let allowed = plain.len() / 3;
    let near =
        names.filter(|&name| name != word && name.len().abs_diff(plain.len()) <= allowed && digits(name) == number);
    let (distance, name) = near.map(|name| (strsim::osa_distance(&plain, &name.to_lowercase()), name)).min()?;
    (distance <= allowed).then(|| truncated(name))
}

/// A hint for a version that fails a `version` rule only for its suffix, as most distributions' kernels do.
pub(super) fn pre_release(row: &NodeRow, selector: &Selector) -> Option<String> {
    let Selector::Compare(left @ Operand::Fact(target), Comparison::Version, right) = selector else { return None };
    let facts = &row.profile().facts;
    let key = target.name();
    let version = truncated(facts.fact(target)?);
    Selector::Compare(left.clone(), Comparison::Semver, right.clone())
        .matches(facts)
        .then(|| format!("{key} = {version:?}, which `version` takes for a pre-release and `semver` would let pass"))
}

/// Names the job on the node of `row` that matches `peer`, the glob of an `away_from` rule.
pub(super) fn away_from_conflict(ctx: &JobContext, row: &NodeRow, peer: &Glob) -> Option<String> {
    let jobs = ctx.state.allocs_on_node(row.id).filter(|alloc| !alloc.has_ended()).map(|alloc| &alloc.job);
    let conflicts = jobs.filter(|&job| job != ctx.key && job.namespace == ctx.key.namespace && peer.matches(&job.id));
    conflicts.min().map(|job| format!("{job} on it"))
}

/// Names the job that holds the port `number` on the node of `row`. A job in another namespace is not named, since the
/// reader may have no access to it.
pub(super) fn port_holder(ctx: &JobContext, row: &NodeRow, number: u16) -> Option<String> {
    let mut live = ctx.state.allocs_on_node(row.id).filter(|alloc| alloc.is_live());
    let holder = &live.find(|alloc| alloc.resources.ports.iter().any(|port| port.number == number))?.job;
    Some(if holder.namespace == ctx.key.namespace {
        format!("the port in use by {holder}")
    } else {
        "the port in use by a job of another namespace".to_owned()
    })
}
