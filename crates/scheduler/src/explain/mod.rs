//! `why`: a job's account, worked out afresh from a snapshot by the same code that plans.

mod sieve;
mod standing;

use std::collections::BTreeSet;
use std::sync::Arc;

use drover_model::alloc::Alloc;
use drover_model::node::NodeInfo;
use drover_model::reason::{CopyWhy, Displaced, GroupWhy, NodeRef, Obstacle, Requirement, Standing, Why};
use drover_model::{JobKey, NodeId, Timestamp};
use drover_state::{Command, State};

pub(crate) use self::sieve::Sieve;
use self::standing::standing;
use crate::cluster::{Cluster, NodeSet};
use crate::dice::Dice;
use crate::pass::{Pace, place_group, survey_all};
use crate::place::{Draft, Site};
use crate::shortage::Shortage;
use crate::survey::{Fate, Recall, Subject, Survey};

/// How many copies in trouble an account lists, and how many that are fine.
const TROUBLED_MAX: usize = 20;
const FINE_MAX: usize = 5;

/// Why `job` runs where it does, or does not. With a `node`, only its copies are listed, and it is judged too.
pub fn explain(state: &State, job: &JobKey, node: Option<NodeId>, now: Timestamp) -> Why {
    let Some(subject) = Subject::new(state, job, now) else {
        return Why { job: job.clone(), obstacle: Some(Obstacle::NoSuchJob), groups: Vec::new() };
    };
    if subject.record.current.stopped {
        return Why { job: job.clone(), obstacle: Some(Obstacle::Stopped), groups: Vec::new() };
    }
    let mut groups = accounts(&subject, &mut Cluster::new(state), node);
    groups.iter_mut().for_each(abridge);
    Why { job: job.clone(), obstacle: state.scheduler_config().paused.then_some(Obstacle::SchedulerPaused), groups }
}

/// The running copies that would break a rule, which they do not break now, if their node described itself as `info`.
pub fn displaced(state: &State, info: &NodeInfo) -> Vec<Displaced> {
    let Some(now) = state.node(info.id).map(|node| node.modified.at) else { return Vec::new() };
    let jobs: BTreeSet<_> =
        state.allocs_on_node(info.id).filter(|alloc| alloc.is_live()).map(|alloc| &alloc.job).collect();
    let misplaced = |state: &State, cluster: &mut Cluster| -> Vec<Displaced> {
        let subjects = jobs.iter().filter_map(|job| Subject::new(state, job, now));
        let copies =
            subjects.flat_map(|subject| accounts(&subject, cluster, Some(info.id))).flat_map(|group| group.copies);
        let displaced = copies.filter_map(|CopyWhy { alloc, name, standing, .. }| match standing {
            Standing::Misplaced { broken, stays } => Some(Displaced { alloc, name, broken, stays }),
            _ => None,
        });
        displaced.collect()
    };
    let mut cluster = Cluster::new(state);
    let already: BTreeSet<_> = misplaced(state, &mut cluster).iter().map(|copy| copy.alloc).collect();
    let mut after = state.clone();
    for change in after.apply(now, &Command::NodesUp(vec![Arc::new(info.clone())])).unwrap_or_default() {
        cluster.observe(&after, &change);
    }
    misplaced(&after, &mut cluster).into_iter().filter(|copy| !already.contains(&copy.alloc)).collect()
}

/// Each group's account, with every copy listed. Placing is tried, to see what has no node, and then undone.
fn accounts(subject: &Subject, cluster: &mut Cluster, node: Option<NodeId>) -> Vec<GroupWhy> {
    let surveys = survey_all(subject, cluster);
    let mut dice = Dice::new(0, subject.state.index());
    let account = |survey: &Survey| {
        let mut draft = Draft::new(subject, cluster, &mut dice);
        let mut account = facts(subject, survey, &draft, node);
        let left = place_group(subject, survey, &mut draft, Pace::AllAtOnce, &mut Recall::default());
        draft.release_set_aside();
        // A full plan means that the scheduler is still at work on the job, and has not run out of nodes yet.
        let shortage = if draft.is_full() { None } else { Shortage::new(subject, survey, left, &draft) };
        let stranded: BTreeSet<_> =
            shortage.iter().flat_map(|it| &it.wants).filter_map(|want| Some(want.previous?.id)).collect();
        if let Some(mut shortage) = shortage {
            account.unplaced = Some(shortage.diagnose(subject, &mut draft));
            account.wanted =
                account.wanted.max(account.placed + shortage.copies * u32::from(shortage.wants.is_empty()));
        }
        if subject.record.job().kind.is_system() {
            // Nodes that a limit keeps it off are not owed a copy.
            let owed = draft.placements().filter(|(new, _)| new.previous.is_none()).count() as u32;
            let waiting = account.unplaced.as_ref().map_or(0, |unplaced| unplaced.copies);
            let had = survey.copies.iter().filter(|copy| copy.head.is_some()).count() as u32;
            account.wanted = if draft.is_full() { account.wanted } else { account.wanted.min(had + owed + waiting) };
        }
        draft.finish();
        list_copies(&mut account, subject, survey, cluster, node, &stranded);
        account
    };
    surveys.iter().map(account).collect()
}

/// The part of a group's account that needs no placing, without its copies.
fn facts(subject: &Subject, survey: &Survey, draft: &Draft, node: Option<NodeId>) -> GroupWhy {
    let cluster = &*draft.cluster;
    let count = |test: fn(&Fate) -> bool| survey.copies.iter().filter(|copy| test(&copy.fate)).count() as u32;
    let judge =
        |slot| Sieve::new(subject, survey, &Site::new(subject, survey, draft), cluster, &NodeSet::new()).miss(slot);
    let reserved = cluster.claims.foremost().filter(|(holder, _)| holder.job == *subject.key);
    let is_waiting = subject.record.backlog.unplaced.iter().any(|unplaced| *unplaced.group == survey.group.name);
    let goes_without_saying = |requirement: &Requirement| match requirement {
        Requirement::Pool(pool) => pool == drover_model::DEFAULT_POOL,
        Requirement::Datacenters(names) => names == &["*"],
        _ => false,
    };
    let rules = survey.rules.iter().map(|(rule, _)| &rule.condition);
    GroupWhy {
        name: survey.group.name.as_str().into(),
        wanted: survey.copies.len() as u32,
        placed: count(|fate| *fate != Fate::Vacant),
        running: 0,
        succeeded: count(|fate| *fate == Fate::Succeeded),
        outdated: count(|fate| *fate == Fate::Outdated),
        unplaced: None,
        reserved: reserved.filter(|_| is_waiting).map(|(_, node)| node_ref(subject.state, node)),
        rules: rules.filter(|condition| !goes_without_saying(&condition.requirement)).cloned().collect(),
        copies: Vec::new(),
        unlisted: 0,
        node: node.and_then(|node| cluster.slot(node)).map(judge),
    }
}

fn list_copies(
    account: &mut GroupWhy,
    subject: &Subject,
    survey: &Survey,
    cluster: &mut Cluster,
    node: Option<NodeId>,
    stranded: &BTreeSet<drover_model::AllocId>,
) {
    let mut dice = Dice::new(0, subject.state.index());
    let site = Site::new(subject, survey, &Draft::new(subject, cluster, &mut dice));
    let tells =
        |alloc: &Alloc, fate: &Fate| *fate != Fate::Vacant || alloc.stop.is_some() && subject.record.is_alike(alloc);
    for (alloc, fate) in survey
        .copies
        .iter()
        .filter_map(|copy| Some((copy.head?, &copy.fate)))
        .filter(|(alloc, fate)| tells(alloc, fate))
    {
        let mut standing = standing(subject, survey, cluster, alloc, fate, stranded.contains(&alloc.id));
        account.running += u32::from(matches!(standing, Standing::Running { .. } | Standing::Misplaced { .. }));
        if node.is_none_or(|node| node == alloc.node) {
            if let (Standing::Running { preferred }, Some(slot)) = (&mut standing, cluster.slot(alloc.node)) {
                *preferred = site.preferences.merits(cluster, slot);
            }
            let node = node_ref(subject.state, alloc.node);
            account.copies.push(CopyWhy { alloc: alloc.id, name: alloc.name(), node, standing });
        }
    }
}

fn node_ref(state: &State, id: NodeId) -> NodeRef {
    NodeRef { id, name: state.node(id).map_or_else(|| id.short(), |node| node.info.name.clone()) }
}

fn abridge(account: &mut GroupWhy) {
    let all = account.copies.len();
    let is_fine = |copy: &CopyWhy| matches!(copy.standing, Standing::Running { .. } | Standing::Succeeded);
    let (fine, troubled): (Vec<_>, Vec<_>) = account.copies.drain(..).partition(is_fine);
    account.copies = troubled.into_iter().take(TROUBLED_MAX).chain(fine.into_iter().take(FINE_MAX)).collect();
    account.unlisted = (all - account.copies.len()) as u32;
}
