//! What is collected, and when.

use std::time::Duration;

use drover_model::alloc::progress::AllocStatus;

use super::{Fixture, job};
use crate::{Command, Retention};

const HOUR: Duration = Duration::from_secs(3600);
const KEEP: Retention =
    Retention { jobs: Duration::from_secs(4 * 3600), evals: HOUR, batch_evals: HOUR, nodes: HOUR, deployments: HOUR };

/// Collects garbage after `wait`, and counts the jobs, versions, allocations and evaluations that are left.
fn left_after(fixture: &mut Fixture, wait: Duration) -> [usize; 4] {
    fixture.now = fixture.now + wait;
    while let Some(garbage) = fixture.state.garbage(fixture.now, &KEEP) {
        fixture.apply(Command::Collect(garbage));
    }
    let state = &fixture.state;
    [state.jobs().count(), state.jobs.versions.len(), state.allocs(..).count(), state.evals(..).count()]
}

#[test]
fn the_latest_alloc_of_an_index_stays_for_as_long_as_its_job() {
    let mut fixture = Fixture::running("batch");
    fixture.report(1, AllocStatus::Failed);
    fixture.place(2, Some(1));
    fixture.report(2, AllocStatus::Complete);
    assert_eq!(left_after(&mut fixture, HOUR / 2), [1, 1, 2, 1]);
    assert_eq!(left_after(&mut fixture, HOUR), [1, 1, 1, 0]);
    assert!(fixture.alloc(2).has_succeeded());
    assert_eq!(left_after(&mut fixture, 4 * HOUR), [0; 4]);
}

#[test]
fn a_job_that_is_submitted_again_while_garbage_is_looked_for_stays() {
    let mut fixture = Fixture::running("batch");
    fixture.report(1, AllocStatus::Complete);
    fixture.now = fixture.now + 5 * HOUR;
    let found = fixture.state.garbage(fixture.now, &KEEP).unwrap().next_batch();
    fixture.register(job("batch", "again"));
    fixture.apply(Command::Collect(found.still(&fixture.state, fixture.now, &KEEP).unwrap()));
    assert_eq!(fixture.state.jobs().count(), 1);
}

#[test]
fn a_version_outlives_the_history_and_its_job_while_an_allocation_runs_it() {
    let mut fixture = Fixture::running("service");
    for edit in 0..8 {
        fixture.register(job("service", &edit.to_string()));
    }
    assert_eq!(left_after(&mut fixture, HOUR)[1], 7);
    fixture.stop_job(true);
    assert_eq!(left_after(&mut fixture, HOUR), [0, 1, 1, 0]);
    fixture.report(1, AllocStatus::Complete);
    assert_eq!(left_after(&mut fixture, Duration::ZERO), [0; 4]);
}
