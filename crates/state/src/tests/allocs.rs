//! Reports, stops, and allocations that wait for each other.

use drover_model::alloc::StopCause;
use drover_model::alloc::progress::AllocStatus;

use super::{Fixture, NODE, key};
use crate::{Command, State};

#[test]
fn a_repeated_report_changes_nothing_and_a_terminal_status_is_final() {
    let mut fixture = Fixture::running("service");
    assert_eq!(fixture.report(1, AllocStatus::Running), []);
    assert_eq!(fixture.report(9, AllocStatus::Running), []);
    fixture.report(1, AllocStatus::Failed);
    fixture.report(1, AllocStatus::Running);
    assert_eq!(fixture.alloc(1).progress.status, AllocStatus::Failed);
    assert_eq!((fixture.record().counts["g"].running, fixture.record().counts["g"].failed), (0, 1));
}

#[test]
fn a_replacement_is_held_back_until_all_before_it_have_ended() {
    let mut fixture = Fixture::running("service");
    fixture.stop(1, StopCause::Updated);
    fixture.place(2, Some(1));
    fixture.stop(2, StopCause::Updated);
    fixture.place(3, Some(2));
    assert!(fixture.alloc(2).has_ended(), "its node never heard of it");
    assert!(fixture.alloc(3).awaits_previous);
    fixture.report(1, AllocStatus::Complete);
    assert!(!fixture.alloc(3).awaits_previous);
}

#[test]
fn work_that_is_stopping_when_its_node_goes_down_is_lost_and_holds_up_nothing() {
    let mut fixture = Fixture::running("service");
    fixture.stop(1, StopCause::Updated);
    fixture.place(2, Some(1));
    fixture.apply(Command::NodesDown(vec![NODE]));
    assert_eq!((fixture.alloc(1).progress.status, fixture.alloc(2).awaits_previous), (AllocStatus::Lost, false));
}

#[test]
fn lost_batch_work_may_still_turn_out_complete_until_it_is_replaced() {
    for (kind, replaced, status) in [
        ("batch", false, AllocStatus::Complete),
        ("batch", true, AllocStatus::Lost),
        ("service", false, AllocStatus::Lost),
    ] {
        let mut fixture = Fixture::running(kind);
        let node = fixture.state.node(NODE).unwrap().info.clone();
        fixture.apply(Command::NodesDown(vec![NODE]));
        fixture.stop(1, StopCause::NodeLost);
        fixture.apply(Command::NodesUp(vec![node]));
        if replaced {
            fixture.place(2, Some(1));
        }
        fixture.report(1, AllocStatus::Complete);
        assert_eq!(fixture.alloc(1).progress.status, status, "{kind}, replaced: {replaced}");
    }
}

#[test]
fn a_stored_state_comes_back_with_its_indexes() {
    let fixture = Fixture::running("service");
    let loaded: State = rmp_serde::from_slice(&rmp_serde::to_vec_named(&fixture.state).unwrap()).unwrap();
    assert_eq!(loaded, fixture.state);
    assert_eq!(
        [
            loaded.allocs_of_job(&key()).count(),
            loaded.allocs_on_node(NODE).count(),
            loaded.evals_of_job(&key()).count()
        ],
        [1; 3]
    );
}
