//! `why` for a periodic or parameterized job, and for a job held by `after` or `max_concurrent`.

use std::collections::{BTreeSet, VecDeque};

use drover_model::job::{After, FieldPath};
use drover_model::launch::{JobRole, Launch, LaunchGate, Outcome, Run};
use drover_model::reason::{
    AllocCondition, DependencyChain, DependencyState, NextLaunch, Obstacle, ParentStatus, Queued, UnmetDependency, Why,
};
use drover_model::version::Submission;
use drover_model::{Job, JobKey};
use drover_state::{JobRecord, State};

use super::children::limit;
use super::dependency::dependency_state;
use crate::cluster::QueueRank;

/// How many links of a dependency chain are listed. The chain's root is found at any distance.
const LINKS_MAX: usize = 50;

/// What keeps the current version from having allocations, if anything. `explain` gives the `why` of another job.
pub(crate) fn obstacle(state: &State, record: &JobRecord, explain: impl FnMut(&JobKey) -> Why) -> Option<Obstacle> {
    match record.gate {
        Some(LaunchGate::After) => chain(state, record, explain).map(|chain| Obstacle::After(Box::new(chain))),
        Some(LaunchGate::Turn) => queued(state, record).map(Obstacle::Queued),
        None => parent_status(state, record, explain).map(|parent_status| Obstacle::Parent(Box::new(parent_status))),
    }
}

/// The `after` blocks of `job` that are not met now. `source` gives them their line numbers.
pub fn unmet(state: &State, job: &Job, source: Option<&Submission>) -> Vec<UnmetDependency> {
    let link = |(path, after): (FieldPath, &After)| {
        let lag = dependency_state(state, &JobKey::new(&job.namespace, &after.name), after.state)?;
        let line = source.and_then(|source| source.lines.locate(&path));
        Some(UnmetDependency {
            job: job.id.as_str().into(),
            on: after.name.as_str().into(),
            state: after.state,
            line,
            actual: lag,
        })
    };
    FieldPath::root().each("After", &job.after).filter_map(link).collect()
}

fn chain(state: &State, record: &JobRecord, explain: impl FnOnce(&JobKey) -> Why) -> Option<DependencyChain> {
    let key = |id: &str| JobKey::new(&record.job().namespace, id);
    let mut links = Vec::new();
    let mut ends = Vec::new();
    let mut queue = VecDeque::from([record]);
    let mut seen = BTreeSet::from([record.job().key()]);
    while let Some(dependent) = queue.pop_front() {
        for link in unmet(state, dependent.job(), dependent.current.source.as_deref()) {
            let next = match &link.actual {
                DependencyState::Running(run) | DependencyState::Ended { run: Some(run), .. } => key(run),
                _ => key(&link.on),
            };
            match state.job(&next).filter(|_| seen.insert(next.clone())) {
                Some(other) if other.gate == Some(LaunchGate::After) => queue.push_back(other),
                Some(other) if !other.current.is_parent() => ends.push((!link.actual.is_failure(), next)),
                _ => {}
            }
            links.push(link);
        }
    }
    if links.len() > LINKS_MAX {
        let last = links.iter().rposition(|link| link.actual.is_failure()).unwrap_or(links.len() - 1);
        links.swap(LINKS_MAX - 1, last.max(LINKS_MAX - 1));
        links.truncate(LINKS_MAX);
    }
    let running = record.counts.values().map(|counts| counts.running).sum();
    let root = ends.iter().min_by_key(|&&(is_well, _)| is_well).map(|(_, job)| explain(job));
    (!links.is_empty()).then_some(DependencyChain { links, running, root })
}

fn queued(state: &State, record: &JobRecord) -> Option<Queued> {
    let (parent, _) = record.current.queue()?;
    let limit = limit(state, record)?;
    let rank = QueueRank::of(&record.job().key(), record);
    let first = format!("{}/dispatch-", parent.id);
    let siblings = state.jobs_from(JobKey::new(&parent.namespace, &first));
    let siblings = siblings.take_while(|(key, _)| key.namespace == parent.namespace && key.id.starts_with(&first));
    let ahead = siblings
        .filter(|(key, other)| other.gate == Some(LaunchGate::Turn) && QueueRank::of(key, other) < rank)
        .count();
    Some(Queued { parent: parent.id.clone(), limit, ahead: ahead as u32 })
}

fn is_starting(why: &Why) -> bool {
    let mut allocs = why.groups.iter().flat_map(|group| &group.allocs).peekable();
    allocs.peek().is_some() && allocs.all(|desired| desired.condition == AllocCondition::Starting)
}

fn parent_status(state: &State, record: &JobRecord, mut explain: impl FnMut(&JobKey) -> Why) -> Option<ParentStatus> {
    let launches = record.launches.as_ref()?;
    let next = match record.next_launch() {
        Some(at) => NextLaunch::At(at),
        None if record.current.role() == JobRole::Parameterized => NextLaunch::Dispatch,
        None if record.job().periodic.as_ref().is_some_and(|periodic| !periodic.enabled) => NextLaunch::Disabled,
        None => NextLaunch::Never,
    };
    let key = |run: &Run| JobKey::new(&record.job().namespace, &run.id);
    let mut explain_run = |run: &Run| state.job(&key(run))?.current.origin.as_ref().map(|_| explain(&key(run)));
    let mut runs = launches.recent.iter().filter_map(Launch::run);
    let latest = runs.next().and_then(&mut explain_run);
    // While the latest run is only starting, the failure before it is more useful.
    let failed = runs.next().filter(|run| run.outcome.is_some_and(|outcome| outcome != Outcome::Succeeded));
    let run = failed.filter(|_| latest.as_ref().is_some_and(is_starting)).and_then(explain_run).or(latest);
    Some(ParentStatus { next, latest: launches.recent.front().cloned(), run })
}
