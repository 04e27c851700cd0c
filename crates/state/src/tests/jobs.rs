//! Versions, status and outcome.

use std::sync::Arc;

use drover_model::Index;
use drover_model::alloc::progress::AllocStatus;
use drover_model::job::Job;

use super::{Fixture, job, key};
use crate::{Command, JobStatus, Outcome, Rejection};

#[test]
fn only_an_edit_or_a_stop_makes_a_version_and_the_history_is_bounded() {
    let mut fixture = Fixture::new("service");
    fixture.register(job("service", "first"));
    assert_eq!(fixture.record().current.number, 0);
    fixture.stop_job(false);
    fixture.stop_job(false);
    assert_eq!(fixture.record().current.number, 1);
    for edit in 0..7 {
        fixture.register(job("service", &edit.to_string()));
    }
    let numbers: Vec<_> = fixture.state.history(fixture.record()).map(|version| version.number).collect();
    assert_eq!(numbers, [8, 7, 6, 5, 4, 3]);
}

#[test]
fn a_wrong_index_an_unknown_pool_and_another_kind_are_refused() {
    let mut fixture = Fixture::new("service");
    let actual = fixture.record().current.submitted.index;
    let eval = fixture.next_eval();
    let mut register = |job, expected| {
        fixture.try_apply(Command::RegisterJob { job: Arc::new(job), source: None, expected, eval }).err()
    };
    assert_eq!(
        register(job("service", "x"), Some(Index(0))),
        Some(Rejection::WrongIndex { expected: Index(0), actual })
    );
    assert_eq!(
        register(Job { node_pool: "gpu".into(), ..job("service", "x") }, None),
        Some(Rejection::NoSuchPool("gpu".into()))
    );
    assert_eq!(
        register(job("batch", "x"), None),
        Some(Rejection::KindChanged { job: key(), old: "service".into(), new: "batch".into() })
    );
    assert_eq!(register(job("service", "x"), Some(actual)), None);
}

#[test]
fn a_job_runs_only_once_a_task_has_started_and_is_dead_only_once_all_have_ended() {
    let mut fixture = Fixture::new("service");
    fixture.place(1, None);
    assert_eq!(fixture.record().status(), JobStatus::Pending);
    fixture.report(1, AllocStatus::Running);
    fixture.stop_job(false);
    assert_eq!(fixture.record().status(), JobStatus::Running);
    fixture.report(1, AllocStatus::Complete);
    assert_eq!((fixture.record().status(), fixture.record().outcome()), (JobStatus::Dead, None));
}

#[test]
fn a_failure_is_the_outcome_only_once_a_plan_has_left_it_unreplaced() {
    let mut fixture = Fixture::running("batch");
    fixture.report(1, AllocStatus::Failed);
    assert_eq!(fixture.record().outcome(), None);
    fixture.apply(Command::Plan(fixture.plan()));
    assert_eq!(fixture.record().outcome(), Some(Outcome::Failed));
    fixture.place(2, Some(1));
    fixture.report(2, AllocStatus::Complete);
    assert_eq!(fixture.record().outcome(), Some(Outcome::Succeeded));
}

#[test]
fn results_count_across_edits_in_place_but_not_across_a_new_command_or_a_stop() {
    let counts = |fixture: &Fixture| fixture.record().is_alike(fixture.alloc(1));
    let mut fixture = Fixture::running("batch");
    fixture.register(Job { priority: 70, ..job("batch", "first") });
    assert!(counts(&fixture));
    fixture.register(job("batch", "second"));
    assert!(!counts(&fixture));

    let mut fixture = Fixture::running("batch");
    fixture.stop_job(false);
    fixture.register(job("batch", "first"));
    assert!(!counts(&fixture));
}

#[test]
fn an_edit_keeps_a_jobs_place_in_the_queue_but_a_stop_loses_it() {
    let mut fixture = Fixture::new("service");
    let since = fixture.record().wanted_since;
    fixture.register(job("service", "second"));
    assert_eq!(fixture.record().wanted_since, since);
    fixture.stop_job(false);
    fixture.register(job("service", "second"));
    assert_eq!(fixture.record().wanted_since, fixture.state.index());
}

#[test]
fn a_new_job_is_not_credited_with_the_work_of_a_purged_one_of_its_name() {
    let mut fixture = Fixture::running("batch");
    fixture.stop_job(true);
    fixture.register(job("batch", "first"));
    fixture.report(1, AllocStatus::Complete);
    assert!(fixture.record().counts.is_empty() && !fixture.record().owns(fixture.alloc(1)));
}
