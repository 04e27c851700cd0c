//! One look at one job, and the plan that comes of it.
//!
//! Chores go in a plan of their own, before any placement. So placing always starts from a state in which each live
//! allocation is either right or known to need replacing.

use drover_model::alloc::StopCause;
use drover_model::plan::{Backlog, Plan};
use drover_model::reason::Unplaced;
use drover_model::{EvalId, NodeId};

use crate::cluster::Cluster;
use crate::dice::Dice;
use crate::place::{Draft, Placer, Purpose, Want};
use crate::shortage::Shortage;
use crate::survey::health::may_be_serving;
use crate::survey::{Chore, Copy, Fate, Recall, Subject, Survey};
use crate::waiting::Need;

/// For how many of a job's groups the stored reasons go into detail, which keeps its last plan small.
const DIAGNOSES_MAX: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pace {
    /// Within the limits of `update` and `migrate`.
    Rolling,
    /// The whole rollout in one go, to show what it comes to.
    AllAtOnce,
}

#[derive(Default)]
pub(crate) struct Outcome {
    /// `None` if nothing is to change. After a plan without its `rest`, the job needs another pass.
    pub(crate) plan: Option<Plan>,
    pub(crate) recall: Recall,
    /// What its waiting copies wait for.
    pub(crate) needs: Vec<Need>,
}

pub(crate) fn pass<'a>(subject: &Subject<'a>, cluster: &'a mut Cluster, dice: &'a mut Dice, pace: Pace) -> Outcome {
    let surveys = survey_all(subject, cluster);
    let mut recall = Recall::default();
    surveys.iter().for_each(|survey| recall.merge(survey.recall));
    let mut draft = Draft::new(subject, cluster, dice);

    let stops: Vec<_> = surveys.iter().flat_map(|survey| system_stops(subject, survey, pace, &mut recall)).collect();
    let chores = surveys.iter().flat_map(|survey| survey.chores.iter().copied());
    for chore in subject.strays().chain(chores).chain(stops) {
        // The chores of one copy must not be parted, and a reconnection is the last of them.
        if draft.is_full() && !matches!(chore, Chore::Reconnect(_)) {
            break;
        }
        draft.add_chore(chore);
    }
    if !draft.is_empty() {
        return Outcome { plan: Some(draft.finish()), ..Outcome::default() };
    }

    let left: Vec<_> =
        surveys.iter().map(|survey| place_group(subject, survey, &mut draft, pace, &mut recall)).collect();
    // The room that this plan frees may be enough for a copy that found none earlier in it.
    if draft.is_full() || draft.frees_room() && left.iter().any(|wants| !wants.is_empty()) {
        return Outcome { plan: Some(draft.finish()), ..Outcome::default() };
    }
    draft.release_set_aside();
    let mut shortages: Vec<_> =
        surveys.iter().zip(left).filter_map(|(survey, wants)| Shortage::new(subject, survey, wants, &draft)).collect();
    let rest = backlog(subject, &surveys, &mut shortages, &mut draft);
    shortages.iter().filter_map(|shortage| shortage.site.forgiven_at).for_each(|at| recall.by(at));
    let claim = rest.as_ref().unwrap_or(&subject.record.backlog).claim;
    let needs = shortages.iter().map(|shortage| shortage.need(subject, draft.cluster, claim.is_some())).collect();
    let plan = draft.finish();
    Outcome { plan: rest.map(|rest| Plan { rest: Some(rest), ..plan }), recall, needs }
}

pub(crate) fn survey_all<'a>(subject: &Subject<'a>, cluster: &Cluster) -> Vec<Survey<'a>> {
    (0..subject.groups().len()).map(|position| Survey::new(subject, cluster, position)).collect()
}

/// Whether a copy that is misplaced must leave its node. An edit overrides what would keep it there.
fn must_leave(subject: &Subject, survey: &Survey, by_edit: bool) -> bool {
    by_edit || !(subject.record.job().kind.is_batch() || survey.has_data())
}

/// Stops for a system job's copies on nodes that no longer match, as many as are due.
fn system_stops(subject: &Subject, survey: &Survey, pace: Pace, recall: &mut Recall) -> Vec<Chore> {
    let leaves = |copy: &&Copy| {
        copy.node.is_some()
            && matches!(copy.fate, Fate::Misplaced { by_edit, .. } if must_leave(subject, survey, by_edit))
    };
    let mut leaving: Vec<_> = survey.copies.iter().filter(leaves).filter_map(|copy| copy.head).collect();
    if !leaving.is_empty() && pace == Pace::Rolling {
        recall.on_report = true;
        leaving.truncate(survey.migrate_allowance(subject, recall));
    }
    leaving.iter().map(|alloc| Chore::Stop(alloc.id, StopCause::NoLongerMatches)).collect()
}

/// The copies of a group that should get a new allocation, now or when their turn comes.
pub(crate) fn wants<'s>(subject: &Subject, survey: &'s Survey) -> Vec<Want<'s>> {
    let moves = must_leave(subject, survey, false) && !subject.record.job().kind.is_system();
    let moving =
        if survey.group.migrate.overlap { Purpose::Overlap } else { Purpose::Move(StopCause::NoLongerMatches) };
    let want = |copy: &'s Copy| {
        let same_version = copy.head.filter(|head| head.revision == subject.record.current.revision());
        let history = same_version.filter(|head| head.stop != Some(StopCause::Requested));
        let history = history.map_or(&[][..], |head| &head.reschedules);
        let (purpose, attempts) = match &copy.fate {
            Fate::Vacant | Fate::Unknown { replace: true } => (Purpose::Start, history),
            Fate::Failed(retry) if retry.at <= subject.now => (Purpose::Start, &retry.attempts[..]),
            Fate::Outdated => (Purpose::Update, history),
            Fate::Misplaced { .. } if moves => (moving, history),
            Fate::Stuck => (Purpose::Move(StopCause::Refused), history),
            _ => return None,
        };
        Some(Want { copy: copy.number, node: copy.node, previous: copy.head, purpose, attempts })
    };
    survey.copies.iter().filter_map(want).collect()
}

/// Places what is due of one group. Returns what is due but has no node.
pub(crate) fn place_group<'s>(
    subject: &Subject,
    survey: &'s Survey,
    draft: &mut Draft,
    pace: Pace,
    recall: &mut Recall,
) -> Vec<Want<'s>> {
    let wants = wants(subject, survey);
    if wants.is_empty() || draft.is_full() {
        return wants;
    }
    let mut placer = Placer::new(subject, survey, draft, &wants);
    let (starts, others): (Vec<_>, Vec<_>) = wants.into_iter().partition(|want| want.purpose == Purpose::Start);
    let (updates, moves): (Vec<_>, Vec<_>) = others.into_iter().partition(|want| want.purpose == Purpose::Update);
    // A copy that was there in the current version already counts against the limit of `update`.
    let current = subject.record.current.revision();
    let fresh =
        |wants: &[Want]| wants.iter().filter(|want| want.previous.is_none_or(|it| it.revision != current)).count();

    let fresh_before = fresh(&starts);
    let mut left = placer.start_all(starts);
    let started = fresh_before - fresh(&left);

    let paced = pace == Pace::Rolling;
    if !updates.is_empty() {
        let allowance = if paced { survey.update_allowance(subject, recall) } else { usize::MAX };
        left.extend(roll(&mut placer, updates, allowance.saturating_sub(started), recall));
    }
    if !moves.is_empty() {
        let allowance = if paced { survey.migrate_allowance(subject, recall) } else { usize::MAX };
        left.extend(roll(&mut placer, moves, allowance, recall));
    }
    left
}

/// Replaces up to `allowance` running copies, and any that are not running. Returns those due that have no node.
fn roll<'s>(placer: &mut Placer, mut wants: Vec<Want<'s>>, mut allowance: usize, recall: &mut Recall) -> Vec<Want<'s>> {
    let is_up = |want: &Want| want.previous.is_some_and(may_be_serving);
    // The versions that came latest are the least proven.
    wants.sort_by_key(|want| (is_up(want), std::cmp::Reverse(want.previous.map(|alloc| alloc.revision))));
    let (mut down, mut up) = (Vec::new(), Vec::new());
    for want in wants {
        if placer.is_full() || allowance == 0 && is_up(&want) {
            recall.on_report = true;
            break;
        }
        if placer.place(&want) {
            allowance = allowance.saturating_sub(1);
            recall.on_report |= want.purpose == Purpose::Overlap;
        } else if is_up(&want) {
            up.push(want);
        } else {
            down.push(want);
        }
    }
    recall.on_report |= up.len() > allowance;
    up.truncate(allowance);
    down.into_iter().chain(up).collect()
}

/// What is left to do, unless the job's record says so already and the plan is empty.
fn backlog(subject: &Subject, surveys: &[Survey], shortages: &mut [Shortage], draft: &mut Draft) -> Option<Backlog> {
    let old = &subject.record.backlog;
    let retry_at = surveys.iter().flat_map(|survey| &survey.copies).filter_map(|copy| match &copy.fate {
        Fate::Failed(retry) => Some(retry.at).filter(|&at| at > subject.now),
        Fate::Deferred(until) => *until,
        _ => None,
    });
    let retry_at = retry_at.min();
    let claim = claim(subject, shortages, draft.cluster);
    let waiting = shortages.iter().filter(|shortage| shortage.copies > 0);
    let same_copies =
        waiting.map(|it| (it.group(), it.copies)).eq(old.unplaced.iter().map(|it| (&*it.group, it.copies)));
    if same_copies && (retry_at, claim) == (old.retry_at, old.claim) && draft.is_empty() && !subject.record.unplanned {
        return None;
    }
    let waiting = shortages.iter_mut().filter(|shortage| shortage.copies > 0).enumerate();
    let unplaced: Vec<Unplaced> = waiting
        .map(
            |(nth, shortage)| if nth < DIAGNOSES_MAX { shortage.diagnose(subject, draft) } else { shortage.in_brief() },
        )
        .collect();
    let blocked = (!unplaced.is_empty()).then(|| old.blocked.unwrap_or_else(|| EvalId::from_bits(draft.dice.id())));
    Some(Backlog { unplaced, blocked, retry_at, claim })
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
    Some(cluster.row(slot).node.id())
}
