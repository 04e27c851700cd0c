//! `why`: a job's account, worked out afresh from a snapshot by the same code that plans.

mod drain;
mod hints;
mod sieve;
mod standing;

use std::collections::BTreeSet;
use std::sync::Arc;

use drover_model::alloc::{Alloc, StopCause};
use drover_model::deployment::{AllocHealth, Deployment, DeploymentPhase, FailureCause, GroupDeployment};
use drover_model::job::JobKind;
use drover_model::node::NodeInfo;
use drover_model::reason::{
    AllocCondition, AllocWhy, DataNote, Displaced, GroupWhy, Obstacle, ReplacementBlocker, Requirement, Unplaced, Why,
};
use drover_model::service::Registration;
use drover_model::{DEFAULT_POOL, JobKey, NodeId, Timestamp};
use drover_state::{Command, State};

use self::drain::Departures;
pub(crate) use self::drain::drain_waits;
pub(crate) use self::sieve::Sieve;
pub use self::standing::reported;
use self::standing::standing;
use crate::cluster::{Cluster, NodeSet};
use crate::data::{self, node_ref};
use crate::dice::Dice;
use crate::place::{Draft, Purpose, Site};
use crate::recall::Recall;
use crate::rollout::{Pace, place_group};
use crate::shortage::Shortage;
use crate::survey::{Copy, Fate, Share, Subject, Survey};
use crate::{Explainer, launcher};

/// How many copies in trouble an account lists, and how many that are fine.
const TROUBLED_MAX: usize = 20;
const FINE_MAX: usize = 5;
/// How many a failed deployment keeps on record.
const AT_FAULT_MAX: usize = 3;
/// How many ailments of its services are told for one copy.
const AILMENTS_MAX: usize = 5;
/// How many notes on its data are told for one group.
const DATA_NOTES_MAX: usize = 10;

pub(crate) fn why(explainer: &mut Explainer, state: &State, job: &JobKey, node: Option<NodeId>, now: Timestamp) -> Why {
    let held_by = |obstacle| Why { job: job.clone(), obstacle: Some(obstacle), groups: Vec::new(), rollout: None };
    let Some(subject) = Subject::new(state, job, now) else {
        return held_by(Obstacle::NoSuchJob);
    };
    if subject.record.job().unit.is_some() && subject.groups().iter().all(|group| group.count == 0) {
        return held_by(Obstacle::Inactive);
    }
    if subject.record.current.stopped {
        return held_by(Obstacle::Stopped);
    }
    if let Some(obstacle) = launcher::obstacle(state, subject.record, |job| why(explainer, state, job, None, now)) {
        return held_by(obstacle);
    }
    let mut groups = accounts(&subject, explainer.index(state), node);
    groups.iter_mut().for_each(abridge);
    let rollout = state.deployment_for(subject.record.current.revision()).filter(|it| is_worth_telling(it));
    Why {
        job: job.clone(),
        obstacle: state.scheduler_config().paused.then_some(Obstacle::SchedulerPaused),
        groups,
        rollout: rollout.map(|deployment| Box::new(Deployment::clone(deployment))),
    }
}

pub(crate) fn displaced(explainer: &mut Explainer, state: &State, info: &NodeInfo) -> Vec<Displaced> {
    let Some(now) = state.node(info.id).map(|node| node.modified.at) else { return Vec::new() };
    let jobs: BTreeSet<_> =
        state.allocs_on_node(info.id).filter(|alloc| alloc.is_live()).map(|alloc| &alloc.job).collect();
    let mut misplaced = |state: &State| -> Vec<Displaced> {
        let cluster = explainer.index(state);
        let subjects = jobs.iter().filter_map(|job| Subject::new(state, job, now));
        let copies =
            subjects.flat_map(|subject| accounts(&subject, cluster, Some(info.id))).flat_map(|group| group.copies);
        let displaced = copies.filter_map(|AllocWhy { alloc, name, standing, .. }| match standing {
            AllocCondition::Misplaced { broken, stays } => Some(Displaced { alloc, name, broken, stays }),
            _ => None,
        });
        displaced.collect()
    };
    let already: BTreeSet<_> = misplaced(state).iter().map(|copy| copy.alloc).collect();
    let mut after = state.clone();
    // A node's word on itself is never rejected.
    after.apply(now, &Command::NodesUp(vec![Arc::new(info.clone())])).ok();
    misplaced(&after).into_iter().filter(|copy| !already.contains(&copy.alloc)).collect()
}

/// Of a rollout that has only started copies, or has yet to start any, the copies say all that there is to say.
fn is_worth_telling(deployment: &Deployment) -> bool {
    let has_news = |group: &GroupDeployment| {
        group.is_canarying() || group.unhealthy > 0 || group.established.is_some() && group.placed > 0
    };
    match deployment.phase {
        DeploymentPhase::Running => deployment.awaits_user() || deployment.groups.values().any(has_news),
        DeploymentPhase::Paused | DeploymentPhase::Failed(_) => true,
        DeploymentPhase::Successful | DeploymentPhase::Superseded | DeploymentPhase::JobStopped => false,
    }
}

/// Some of the copies that a deployment is failing for, the unhealthy ones first.
pub(crate) fn at_fault(subject: &Subject, cluster: &mut Cluster, cause: &FailureCause) -> Vec<AllocWhy> {
    let (FailureCause::NoProgress(name) | FailureCause::Unhealthy(name)) = cause else { return Vec::new() };
    let verdict = |copy: &AllocWhy| {
        subject.state.alloc(copy.alloc).filter(|it| it.revision == subject.record.current.revision())?.health()
    };
    let group = accounts(subject, cluster, None).into_iter().filter(|group| group.name == *name);
    let mut copies: Vec<_> = group.flat_map(|group| group.copies).collect();
    copies
        .retain(|copy| verdict(copy).is_some_and(|it| it != AllocHealth::Healthy) || copy.standing.failure().is_some());
    copies.sort_by_key(|copy| verdict(copy) != Some(AllocHealth::Unhealthy));
    copies.truncate(AT_FAULT_MAX);
    copies
}

/// Each group's account, with every copy listed.
fn accounts(subject: &Subject, cluster: &mut Cluster, node: Option<NodeId>) -> Vec<GroupWhy> {
    let surveys = subject.surveys(cluster);
    let mut dice = Dice::new(0, subject.state.index());
    let mut account = |survey: &Survey| {
        let mut draft = Draft::new(subject, cluster, &mut dice);
        let site = Site::new(subject, survey, &draft);
        let (unplaced, stranded) = try_placing(subject, survey, &mut draft);
        draft.finish();
        let departures = Departures::new(subject, survey, cluster, stranded);
        Account { subject, survey, site: &site, cluster, stranded, departures, blocked: unplaced.is_some() }
            .tell(unplaced, node)
    };
    let mut groups: Vec<GroupWhy> = Vec::new();
    for survey in &surveys {
        match (groups.last_mut(), account(survey)) {
            (Some(group), part) if group.name == part.name => join(group, part, survey.scope.share),
            (_, group) => groups.push(group),
        }
    }
    groups
}

/// Adds the second part of a group whose rollout is held. Canaries are listed, but are not among the copies it wants.
fn join(group: &mut GroupWhy, part: GroupWhy, share: Share) {
    if share != Share::Canaries {
        group.wanted += part.wanted;
        group.placed += part.placed;
        group.running += part.running;
    }
    group.copies.splice(..0, part.copies);
    group.unplaced = part.unplaced.or(group.unplaced.take());
    for note in part.data {
        if !group.data.contains(&note) {
            group.data.push(note);
        }
    }
    group.reserved = part.reserved.or(group.reserved.take());
    (group.rules, group.node) = (part.rules, part.node);
}

/// Why copies would find no node right now, and whether any of those is one that ought to move.
fn try_placing(subject: &Subject, survey: &Survey, draft: &mut Draft) -> (Option<Unplaced>, bool) {
    let mut left = place_group(subject, survey, draft, Pace::Rolling, &mut Recall::default());
    // Its hold says all there is to say about a copy that its node will not start.
    left.retain(|want| want.purpose != Purpose::Move(StopCause::Refused));
    let stranded = left.iter().any(|want| !want.purpose.is_pressing());
    draft.release_set_aside();
    // A full plan means that the scheduler is still at work on the job, and has not run out of nodes yet.
    let shortage = Shortage::new(subject, survey, left, draft).filter(|_| !draft.is_full());
    (shortage.map(|mut shortage| shortage.diagnose(subject, draft)), stranded)
}

struct Account<'a> {
    subject: &'a Subject<'a>,
    survey: &'a Survey<'a>,
    site: &'a Site,
    cluster: &'a Cluster,
    stranded: bool,
    departures: Departures<'a>,
    /// Whether any copy has no node to go to.
    blocked: bool,
}

impl Account<'_> {
    fn tell(&self, unplaced: Option<Unplaced>, node: Option<NodeId>) -> GroupWhy {
        let Self { subject, survey, site, cluster, .. } = *self;
        let count = |test: &dyn Fn(&Copy) -> bool| survey.copies.iter().filter(|copy| test(copy)).count() as u32;
        // A system job is owed no copy on a node that a limit keeps it off, and is owed one if no node matches.
        let wanted = count(&|copy| copy.fate != Fate::Vacant || copy.node.is_none_or(|slot| site.within_limits(slot)));
        let standings: Vec<_> = survey.copies.iter().filter_map(|copy| self.standing(copy)).collect();
        let runs = |standing: &AllocCondition| {
            matches!(standing, AllocCondition::Running { .. } | AllocCondition::Misplaced { .. })
        };
        let reserved = cluster.claims.foremost().filter(|(holder, _)| holder.job == *subject.key && unplaced.is_some());
        let rules = survey.rules.iter().map(|(rule, _)| &rule.condition);
        let judge = |slot| Sieve::new(subject, survey, site, cluster, &NodeSet::new()).miss(slot);
        GroupWhy {
            name: survey.group.name.as_str().into(),
            wanted: wanted.max(survey.group.count.min((survey.scope.share == Share::All).into())),
            placed: count(&|copy| copy.fate != Fate::Vacant && (copy.head.is_some() || copy.fate == Fate::Succeeded)),
            running: standings.iter().filter(|(_, standing, _)| runs(standing)).count() as u32,
            succeeded: count(&|copy| copy.fate == Fate::Succeeded),
            outdated: count(&|copy| {
                survey.scope.is_established() || matches!(copy.fate, Fate::Outdated | Fate::AwaitsEdit)
            }),
            reserved: reserved.map(|(_, node)| node_ref(subject.state, node)),
            unplaced,
            rules: rules.filter(|condition| !goes_without_saying(&condition.requirement)).cloned().collect(),
            copies: self.list(standings, node),
            unlisted: 0,
            node: node.and_then(|node| cluster.slot(node)).map(judge),
            data: self.data_notes(),
        }
    }

    fn data_notes(&self) -> Vec<DataNote> {
        let Subject { state, key, now, .. } = *self.subject;
        let renamed = self.survey.renamed_from.map(|alloc| {
            let fenced = data::fence_note(state, alloc, None, now).filter(|_| alloc.unconfirmed);
            fenced.unwrap_or_else(|| DataNote::Renamed { alloc: alloc.id, name: alloc.name() })
        });
        let waits = self.survey.copies.iter().flat_map(|copy| self.data_waits(copy));
        // The disk of a group that is gone is shown with the first group.
        let groups = &self.survey.scope.version.job.groups;
        let shown_with = |name: &str| groups.iter().find(|it| it.name == name).or(groups.first()).map(|it| &it.name);
        let left = data::disks_left_behind(state, key);
        let left = left.filter(|(it, _)| shown_with(&it.owner.group) == Some(&self.survey.group.name));
        renamed.into_iter().chain(waits).chain(left.map(|(_, note)| note)).take(DATA_NOTES_MAX).collect()
    }

    /// What a copy that has an allocation waits for on account of its data.
    fn data_waits(&self, copy: &Copy) -> Vec<DataNote> {
        let Subject { state, now, record, .. } = *self.subject;
        let Some(head) = copy.head else { return Vec::new() };
        if copy.fate == (Fate::Unknown { replace: false }) {
            let mut notes = data::notes(state, &state.owner_of(head), record.job().kind, self.survey.group, now);
            notes.retain(|note| {
                !matches!(note, DataNote::Volume { access: drover_model::reason::VolumeAccess::Shared, .. })
            });
            notes.extend(data::fence_note(state, head, None, now));
            return notes;
        }
        let awaited = state.awaited_by(head).filter(|_| head.is_live() && head.awaits_previous);
        awaited.and_then(|awaited| data::fence_note(state, awaited, Some(head.node), now)).into_iter().collect()
    }

    /// `None` for a copy that waits for a node and has no past worth telling.
    fn standing<'c>(&self, copy: &'c Copy) -> Option<(&'c Alloc, AllocCondition, Option<ReplacementBlocker>)> {
        let has_past = |alloc: &Alloc| alloc.stop.is_some() && self.subject.record.is_alike(alloc);
        let alloc = copy.head.filter(|alloc| copy.fate != Fate::Vacant || has_past(alloc))?;
        Some((
            alloc,
            standing(self.subject, self.survey, self.cluster, alloc, &copy.fate, self.stranded),
            self.outlook(copy),
        ))
    }

    fn outlook(&self, copy: &Copy) -> Option<ReplacementBlocker> {
        if let Some(departure) = copy.head.and_then(|head| self.departures.of(head)) {
            return Some(ReplacementBlocker::Leaving(departure));
        }
        let is_batch = self.subject.record.job().kind == JobKind::Batch;
        match copy.fate {
            Fate::Outdated if self.blocked => Some(ReplacementBlocker::OutdatedWithoutRoom),
            Fate::Outdated | Fate::AwaitsEdit => Some(ReplacementBlocker::OutdatedInTurn),
            Fate::Unknown { replace: false } if !self.data_waits(copy).is_empty() => None,
            Fate::Unknown { replace: false } if copy.node.is_none() => Some(ReplacementBlocker::NotReplaced),
            Fate::GivenUp if is_batch && copy.head.is_some_and(|it| it.stop.is_some()) => {
                Some(ReplacementBlocker::NotRunAgain)
            }
            Fate::Deferred(until) => {
                Some(ReplacementBlocker::Deferred(until.map(|until| until.since(self.subject.now))))
            }
            _ if self.survey.scope.is_established() => Some(ReplacementBlocker::OutdatedAndHeld),
            _ if copy.head.is_some_and(Alloc::is_canary) => Some(ReplacementBlocker::Canary),
            _ if copy
                .head
                .is_some_and(|head| head.is_live() && head.progress.restart_turn > Some(head.restart_turn)) =>
            {
                Some(ReplacementBlocker::RestartsInTurn)
            }
            _ => None,
        }
    }

    fn list(
        &self,
        standings: Vec<(&Alloc, AllocCondition, Option<ReplacementBlocker>)>,
        node: Option<NodeId>,
    ) -> Vec<AllocWhy> {
        let entry = |(alloc, mut standing, outlook): (&Alloc, AllocCondition, _)| {
            if let (AllocCondition::Running { preferred }, Some(slot)) = (&mut standing, self.cluster.slot(alloc.node))
            {
                *preferred = self.site.preferences.merits(self.cluster, slot);
            }
            let services = alloc.progress.services.iter().filter(|_| alloc.is_live());
            let ailments = services.flat_map(Registration::unhealthy_reasons).take(AILMENTS_MAX).collect();
            let node = node_ref(self.subject.state, alloc.node);
            AllocWhy { alloc: alloc.id, name: alloc.name(), node, standing, outlook, ailments }
        };
        standings.into_iter().filter(|(alloc, ..)| node.is_none_or(|node| node == alloc.node)).map(entry).collect()
    }
}

fn goes_without_saying(requirement: &Requirement) -> bool {
    match requirement {
        Requirement::Pool(pool) => pool == DEFAULT_POOL,
        Requirement::Datacenters(names) => names == &["*"],
        Requirement::Constraint(rule) => rule == crate::rules::UPGRADED,
        _ => false,
    }
}

fn abridge(account: &mut GroupWhy) {
    let all = account.copies.len();
    let is_fine = |copy: &AllocWhy| {
        copy.ailments.is_empty()
            && !matches!(copy.outlook, Some(ReplacementBlocker::Leaving(_) | ReplacementBlocker::Canary))
            && matches!(copy.standing, AllocCondition::Running { .. } | AllocCondition::Succeeded)
    };
    let (fine, troubled): (Vec<_>, Vec<_>) = account.copies.drain(..).partition(is_fine);
    account.copies = troubled.into_iter().take(TROUBLED_MAX).chain(fine.into_iter().take(FINE_MAX)).collect();
    account.unlisted = (all - account.copies.len()) as u32;
}
