//! One look at one job, and the plan that comes of it.
//!
//! Chores go in a plan of their own, before any placement. So placing always starts from a state in which each live
//! allocation is either right or known to need replacing.

use drover_model::deployment::DeploymentUpdate;
use drover_model::plan::Plan;

use crate::backlog::backlog;
use crate::cluster::Cluster;
use crate::deployment;
use crate::dice::Dice;
use crate::drain;
use crate::place::Draft;
use crate::recall::Recall;
use crate::rollout::{Pace, place_group, system_stops};
use crate::shortage::Shortage;
use crate::survey::{Subject, Survey};
use crate::volume_moves;
use crate::waiting::Need;

#[derive(Default)]
pub(crate) struct Outcome {
    /// `None` if nothing is to change. After a plan without its `rest`, the job needs another pass.
    pub(crate) plan: Option<Plan>,
    pub(crate) recall: Recall,
    /// What its waiting copies wait for.
    pub(crate) needs: Vec<Need>,
}

pub(crate) fn pass<'a>(subject: &Subject<'a>, cluster: &'a mut Cluster, dice: &'a mut Dice, pace: Pace) -> Outcome {
    let surveys = subject.surveys(cluster);
    let mut recall = Recall::default();
    surveys.iter().for_each(|survey| recall.merge(survey.recall));
    if pace == Pace::AllAtOnce {
        return tend_copies(subject, &surveys, cluster, dice, pace, recall);
    }
    let empty = || Plan::empty(subject.key.clone(), subject.record.current.revision());
    let mut step = deployment::next_step(subject, &surveys, cluster, dice, &mut recall);
    let mut outcome = match step.as_ref().is_some_and(deployment::stands_alone) {
        true => Outcome::default(),
        false => tend_copies(subject, &surveys, cluster, dice, pace, recall),
    };
    let is_settled = outcome.plan.as_ref().is_none_or(|plan| plan.backlog.is_some() && plan.place.is_empty());
    if step.is_none() && is_settled && deployment::is_complete(subject, &surveys) {
        step = Some(DeploymentUpdate::Succeed);
    }
    let has_placed = outcome.plan.as_ref().is_some_and(|plan| !plan.place.is_empty());
    deployment::keep_watch(subject, step.as_ref(), has_placed, &mut outcome.recall);
    if let Some(step) = step {
        // With nothing to stop or place, what is on record as left to do still stands.
        let rest = || (!deployment::stands_alone(&step)).then(|| subject.record.backlog.clone());
        let plan = outcome.plan.take().unwrap_or_else(|| Plan { backlog: rest(), ..empty() });
        outcome.plan = Some(Plan { step: Some(Box::new(step)), ..plan });
    }
    outcome
}

fn tend_copies<'a>(
    subject: &Subject<'a>,
    surveys: &[Survey<'a>],
    cluster: &'a mut Cluster,
    dice: &'a mut Dice,
    pace: Pace,
    mut recall: Recall,
) -> Outcome {
    let mut draft = Draft::new(subject, cluster, dice);

    let stops: Vec<_> = surveys.iter().flat_map(|survey| system_stops(subject, survey, pace, &mut recall)).collect();
    let drained = drain::stops(subject, surveys, draft.cluster, &mut recall);
    let restarts: Vec<_> = surveys.iter().flat_map(|survey| survey.restarts(subject, &mut recall)).collect();
    let edits = surveys.iter().flat_map(|survey| match pace {
        Pace::Rolling => survey.due_edits(subject, &mut recall),
        Pace::AllAtOnce => survey.all_edits(),
    });
    let edits: Vec<_> = edits.collect();
    let chores = surveys.iter().flat_map(|survey| survey.chores.iter().copied()).chain(subject.releases(&mut recall));
    for chore in subject.strays().chain(chores).chain(stops).chain(drained).chain(restarts).chain(edits) {
        if draft.is_full() {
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
    for shortage in &shortages {
        volume_moves::order_for_drains(subject, shortage, &mut draft);
        let disk_waits = shortage.wants.iter().filter_map(|want| shortage.site.storage.disk_wait_end(subject, want));
        let fence_end = shortage.site.storage.next_fence_end(subject, draft.cluster, &shortage.wants);
        disk_waits.chain(fence_end).for_each(|until| recall.by(until));
    }
    let rest = backlog(subject, surveys, &mut shortages, &mut draft);
    shortages.iter().filter_map(|shortage| shortage.site.forgiven_at).for_each(|at| recall.by(at));
    let claim = rest.as_ref().unwrap_or(&subject.record.backlog).claim;
    let needs = shortages.iter().map(|shortage| shortage.need(subject, draft.cluster, claim.is_some())).collect();
    let plan = draft.finish();
    Outcome { plan: rest.map(|rest| Plan { backlog: Some(rest), ..plan }), recall, needs }
}
