//! What a pass leaves on record of the work that is still to be placed.

use drover_model::plan::Backlog;
use drover_model::{EvalId, NodeId};

use crate::cluster::Cluster;
use crate::place::Draft;
use crate::shortage::Shortage;
use crate::survey::{Fate, Subject, Survey};

/// For how many of a job's groups the stored reasons go into detail, which keeps its last plan small.
const DIAGNOSES_MAX: usize = 16;

/// What is left to do, unless the job's record says so already and the plan is empty.
pub(crate) fn backlog(
    subject: &Subject,
    surveys: &[Survey],
    shortages: &mut [Shortage],
    draft: &mut Draft,
) -> Option<Backlog> {
    let old = &subject.record.backlog;
    let retry_at = surveys.iter().flat_map(|survey| &survey.copies).filter_map(|copy| match &copy.fate {
        Fate::Failed(retry) => Some(retry.at).filter(|&at| at > subject.now),
        Fate::Deferred(until) => *until,
        _ => None,
    });
    let retry_at = retry_at.min();
    let deferred = surveys.iter().any(|survey| survey.renamed_from.is_some());
    let claim = claim(subject, shortages, draft.cluster);
    let waiting = shortages.iter().filter(|shortage| shortage.copies > 0);
    let same_copies =
        waiting.map(|it| (it.group(), it.copies)).eq(old.unplaced.iter().map(|it| (&*it.group, it.copies)));
    let is_on_record = same_copies && (retry_at, claim, deferred) == (old.retry_at, old.claim, old.deferred);
    if is_on_record && draft.is_empty() && !subject.record.unplanned {
        return None;
    }
    let waiting = shortages.iter_mut().filter(|shortage| shortage.copies > 0).enumerate();
    let reasons = |(nth, shortage): (usize, &mut Shortage)| {
        if nth < DIAGNOSES_MAX { shortage.diagnose(subject, draft) } else { shortage.in_brief() }
    };
    let unplaced: Vec<_> = waiting.map(reasons).collect();
    let blocked = (!unplaced.is_empty()).then(|| old.blocked.unwrap_or_else(|| EvalId::from_bits(draft.dice.id())));
    Some(Backlog { unplaced, blocked, retry_at, deferred, claim })
}

/// A node where a waiting copy fits once batch work has ended: the one claimed before if it still is, or the nearest.
fn claim(subject: &Subject, shortages: &[Shortage], cluster: &Cluster) -> Option<NodeId> {
    let before = subject.record.backlog.claim;
    let slot = before.and_then(|node| cluster.slot(node));
    // A claim behind the foremost has no effect, so keeping it true would only cost writes.
    let is_dormant =
        before.is_some() && cluster.claims.foremost().is_some_and(|(holder, _)| holder.job != *subject.key);
    let stands = |shortage: &Shortage| {
        is_dormant && shortage.copies > 0 || slot.is_some_and(|slot| shortage.may_claim(cluster, slot))
    };
    if shortages.iter().any(stands) {
        return before;
    }
    let slot = shortages.iter().find_map(|shortage| shortage.nearest_claim(cluster))?;
    Some(cluster.row(slot).id)
}
