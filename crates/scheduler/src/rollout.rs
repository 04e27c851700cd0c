//! Acting on one group's survey, at the pace that its job allows.

use std::cmp::Reverse;
use std::time::Duration;

use drover_model::alloc::{Alloc, StopCause};
use drover_model::plan::Placement;

use crate::cluster::Cluster;
use crate::drain;
use crate::place::{Draft, Placer, Purpose, Want};
use crate::recall::Recall;
use crate::survey::health::{healthy_at, may_be_serving};
use crate::survey::{Chore, Copy, Fate, Subject, Survey};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pace {
    /// Within the limits of `update` and `migrate`.
    Rolling,
    /// The whole rollout in one go, to show what it comes to.
    AllAtOnce,
}

/// Stops for a system job's copies on nodes that no longer match, as many as are due.
pub(crate) fn system_stops(subject: &Subject, survey: &Survey, pace: Pace, recall: &mut Recall) -> Vec<Chore> {
    let leaves = |copy: &&Copy| copy.node.is_some() && matches!(copy.fate, Fate::Misplaced { stays: None, .. });
    let mut leaving: Vec<_> = survey.copies.iter().filter(leaves).filter_map(|copy| copy.head).collect();
    if !leaving.is_empty() && pace == Pace::Rolling {
        recall.on_report = true;
        leaving.truncate(survey.migrate_allowance(subject, recall));
    }
    leaving.iter().map(|alloc| Chore::Stop(alloc.id, StopCause::NoLongerMatches)).collect()
}

/// The copies of a group that should get a new allocation, now or when their turn comes.
fn wants<'s>(subject: &Subject, survey: &'s Survey, cluster: &Cluster) -> Vec<Want<'s>> {
    // Submission refuses `overlap` beside a volume's one writer, but a job that was stored before it did may have it.
    let overlaps = survey.group.migrate.overlap && survey.group.unshareable_volume(subject.record.job().kind).is_none();
    let moving = |cause| if overlaps { Purpose::Overlap } else { Purpose::Move(cause) };
    let want = |copy: &'s Copy| {
        let same_version = copy.head.filter(|head| head.revision == survey.scope.version.revision());
        let history = same_version.filter(|head| head.stop != Some(StopCause::Requested));
        let history = history.map_or(&[][..], |head| &head.reschedules);
        let (purpose, attempts) = match &copy.fate {
            _ if drain::moves(subject, copy, cluster) => (moving(StopCause::Drained), &[][..]),
            Fate::Vacant | Fate::Unknown { replace: true } => (Purpose::Start, history),
            Fate::Failed(retry) if retry.at <= subject.now => (Purpose::Start, &retry.attempts[..]),
            Fate::Outdated => (Purpose::Update, history),
            Fate::Misplaced { stays: None, .. } if copy.node.is_none() => (moving(StopCause::NoLongerMatches), history),
            Fate::Stuck => (Purpose::Move(StopCause::Refused), history),
            Fate::Resumable => (Purpose::Resume, history),
            _ => return None,
        };
        // What has begun on a node goes on there.
        let begun = copy.head.filter(|head| purpose == Purpose::Resume && !head.is_wholly_parked());
        let node = copy.node.or_else(|| cluster.slot(begun?.node));
        Some(Want { copy: copy.number, node, previous: copy.head, purpose, attempts })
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
    let wants = wants(subject, survey, draft.cluster);
    if wants.is_empty() || draft.is_full() {
        return wants;
    }
    let is_drained = survey.copies.iter().any(|copy| drain::moves(subject, copy, draft.cluster));
    let drain_allowance = is_drained.then(|| survey.drain_allowance(subject, draft.cluster, recall));
    // The group's other part may have used some of the allowance that they share.
    let is_move = |new: &Placement| new.previous.and_then(|id| subject.state.alloc(id)).is_some_and(|it| it.is_live());
    let moved = draft.placements().filter(|(new, _)| *new.group == survey.group.name && is_move(new)).count();
    let mut placer = Placer::new(subject, survey, draft, &wants);
    let (mut parked, wants): (Vec<_>, Vec<_>) = wants.into_iter().partition(|want| want.purpose == Purpose::Resume);
    parked.retain(|want| !placer.resume(want));
    let (starts, others): (Vec<_>, Vec<_>) = wants.into_iter().partition(|want| want.purpose == Purpose::Start);
    let (mut updates, mut moves): (Vec<_>, Vec<_>) =
        others.into_iter().partition(|want| want.purpose == Purpose::Update);
    // A copy that was there in the current version already counts against the limit of `update`.
    let current = survey.scope.version.revision();
    let fresh =
        |wants: &[Want]| wants.iter().filter(|want| want.previous.is_none_or(|it| it.revision != current)).count();

    let fresh_before = fresh(&starts);
    let mut left = placer.start_all(starts);
    let started = fresh_before - fresh(&left);
    left.extend(parked);

    let paced = pace == Pace::Rolling;
    let placed_before = placer.placed();
    if !updates.is_empty() {
        let allowance = if paced { survey.update_allowance(subject, recall) } else { usize::MAX };
        // Those that serve nobody go first, or the group would be without them as well as those being replaced.
        // Among the others, the versions that came latest are the least proven.
        let by = survey.group.update.health_check;
        let serves = |alloc: &Alloc| healthy_at(alloc, survey.group, by, Duration::ZERO).is_some();
        updates.sort_by_cached_key(|want| want.previous.map(|alloc| (serves(alloc), Reverse(alloc.revision))));
        left.extend(roll(
            &mut placer,
            updates,
            allowance.min(survey.scope.updates_max).saturating_sub(started),
            recall,
        ));
    }
    if !moves.is_empty() {
        let allowance = match drain_allowance {
            _ if !paced => usize::MAX,
            Some(allowance) => allowance.saturating_sub(placer.placed() - placed_before),
            None => survey.migrate_allowance(subject, recall),
        };
        // Those that serve nobody go first, since they are not counted as missing until they have moved.
        moves.sort_by_cached_key(|want| {
            want.previous.and_then(|it| survey.fit_to_serve_at(it)).is_some_and(|at| at <= subject.now)
        });
        left.extend(roll(&mut placer, moves, allowance.saturating_sub(moved), recall));
    }
    left
}

/// Replaces up to `allowance` running copies, and any that are not running. Returns those due that have no node.
fn roll<'s>(placer: &mut Placer, mut wants: Vec<Want<'s>>, mut allowance: usize, recall: &mut Recall) -> Vec<Want<'s>> {
    let is_up = |want: &Want| want.previous.is_some_and(may_be_serving);
    wants.sort_by_key(is_up);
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
