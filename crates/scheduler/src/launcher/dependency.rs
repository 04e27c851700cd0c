//! Checks whether a job is in the state that an `after` block waits for.

use std::collections::BTreeMap;
use std::time::Duration;

use drover_model::JobKey;
use drover_model::alloc::Alloc;
use drover_model::job::{AfterState, Group, HealthCheck};
use drover_model::launch::{LaunchGate, Outcome};
use drover_model::reason::DependencyState;
use drover_state::{JobRecord, State};

use crate::reconcile::health::healthy_at;

/// How `job` falls short of `wanted`, or `None` if the dependency is met.
pub(super) fn dependency_state(state: &State, job: &JobKey, wanted: AfterState) -> Option<DependencyState> {
    let Some(record) = state.job(job) else {
        return match (wanted, state.remembered(job)) {
            (AfterState::Succeeded, Some(Outcome::Succeeded)) => None,
            (_, Some(outcome)) => Some(DependencyState::Ended { outcome, run: None }),
            (_, None) => Some(DependencyState::Missing),
        };
    };
    let unmet = match wanted {
        AfterState::Healthy => unmet_health(state, job, record),
        AfterState::Succeeded => unmet_success(record),
    };
    unmet.map(|unmet| match unmet {
        DependencyState::Unfinished | DependencyState::NeverRan | DependencyState::Unhealthy { .. }
            if record.current.stopped =>
        {
            DependencyState::Stopped
        }
        DependencyState::Unfinished | DependencyState::Unhealthy { .. } if record.gate == Some(LaunchGate::After) => {
            DependencyState::Waits
        }
        unmet => unmet,
    })
}

/// Whether [`dependency_state`] is `None`. This is cheaper: it reads allocations only once enough of them are running.
pub(super) fn is_met(state: &State, job: &JobKey, wanted: AfterState) -> bool {
    let runs_enough = |record: &JobRecord| {
        let running = |group: &Group| record.counts.get(&*group.name).map_or(0, |counts| counts.running);
        record.job().groups.iter().all(|group| running(group) >= group.count)
    };
    (wanted == AfterState::Succeeded || state.job(job).is_some_and(|record| runs_enough(record)))
        && dependency_state(state, job, wanted).is_none()
}

fn unmet_success(record: &JobRecord) -> Option<DependencyState> {
    let (outcome, run) = match record.launches.as_ref().map(|launches| launches.latest_run()) {
        _ if !record.job().kind.is_batch() => return Some(DependencyState::NeverEnds),
        Some(None) => return Some(DependencyState::NeverRan),
        Some(Some(run)) => (run.outcome, Some(run.id.clone())),
        None => (record.outcome(), None),
    };
    match outcome {
        Some(Outcome::Succeeded) => None,
        Some(outcome) => Some(DependencyState::Ended { outcome, run }),
        None => Some(run.map_or(DependencyState::Unfinished, DependencyState::Running)),
    }
}

fn unmet_health(state: &State, job: &JobKey, record: &JobRecord) -> Option<DependencyState> {
    if record.current.is_parent() {
        return Some(DependencyState::OnlyLaunches);
    } else if let Some(outcome) = record.outcome() {
        return Some(DependencyState::Ended { outcome, run: None });
    }
    let mut allocs: BTreeMap<&str, (u32, u32)> = BTreeMap::new();
    for alloc in state.allocs_of_job(job).filter(|alloc| alloc.is_live()) {
        let (live, passing) = allocs.entry(&alloc.group).or_default();
        *live += 1;
        *passing += u32::from(is_passing(state, alloc));
    }
    let mut passing = 0;
    let mut wanted = 0;
    for group in &record.job().groups {
        let (live, good) = allocs.get(&*group.name).copied().unwrap_or_default();
        let unplaced = || {
            record
                .backlog
                .unplaced
                .iter()
                .filter(|unplaced| *unplaced.group == *group.name)
                .map(|unplaced| unplaced.count)
        };
        let count = if record.job().kind.is_system() { live + unplaced().sum::<u32>() } else { 0 }.max(group.count);
        passing += good.min(count);
        wanted += count;
    }
    // A job with no allocations serves nothing, so it is not healthy.
    (passing < wanted.max(1)).then_some(DependencyState::Unhealthy { passing, wanted })
}

fn is_passing(state: &State, alloc: &Alloc) -> bool {
    let group = state.version(alloc.revision).and_then(|version| version.job.group(&alloc.group));
    state.node_is_up(alloc.node)
        && group.is_some_and(|group| healthy_at(alloc, group, HealthCheck::Checks, Duration::ZERO).is_some())
}
