//! Plans, and the evaluations that they complete.

use drover_model::EvalId;
use drover_model::alloc::StopCause;
use drover_model::eval::EvalStatus;
use drover_model::plan::{Backlog, Plan};

use super::{Fixture, NODE, id, job, key, placement};
use crate::{Command, Rejection};

#[test]
fn a_plan_is_refused_whole_if_anything_that_it_assumed_has_changed() {
    let mut fixture = Fixture::running("service");
    let old = fixture.plan();
    fixture.register(job("service", "second"));
    let stop = vec![(id(1), StopCause::Updated)];
    let same_id = Plan { stop: stop.clone(), place: vec![placement(1, None)], ..fixture.plan() };
    let unknown = Plan { stop: stop.clone(), update: vec![id(9)], ..fixture.plan() };
    for plan in [old, same_id, unknown] {
        assert_eq!(fixture.try_apply(Command::Plan(plan)), Err(Rejection::StalePlan(key())));
    }
    fixture.apply(Command::SetEligibility { node: NODE, eligible: false });
    let barred = Plan { stop, place: vec![placement(2, Some(1))], ..fixture.plan() };
    assert_eq!(fixture.try_apply(Command::Plan(barred)), Err(Rejection::StalePlan(key())));
}

#[test]
fn only_the_last_plan_of_a_pass_completes_the_evaluations_that_it_covers() {
    let mut fixture = Fixture::new("service");
    let latest = fixture.register(job("service", "second"));
    let statuses = |fixture: &Fixture| fixture.state.evals(..).map(|eval| eval.status).collect::<Vec<_>>();
    fixture.apply(Command::Plan(Plan { place: vec![placement(1, None)], backlog: None, ..fixture.plan() }));
    assert_eq!((statuses(&fixture), fixture.record().unplanned), (vec![EvalStatus::Pending; 2], true));
    assert_eq!(fixture.alloc(1).eval, Some(latest));
    fixture.apply(Command::Plan(fixture.plan()));
    assert_eq!((statuses(&fixture), fixture.record().unplanned), (vec![EvalStatus::Complete; 2], false));
}

#[test]
fn a_blocked_evaluation_stands_for_waiting_work_until_that_is_placed_or_stopped() {
    let blocked = EvalId::from_bits(99);
    for end in [|fixture: &mut Fixture| fixture.place(1, None), |fixture: &mut Fixture| fixture.stop_job(true)] {
        let mut fixture = Fixture::new("service");
        let receipt = fixture.register(job("service", "first"));
        fixture.apply(Command::Plan(Plan {
            backlog: Some(Backlog { blocked: Some(blocked), ..Backlog::default() }),
            ..fixture.plan()
        }));
        assert_eq!(fixture.state.eval(receipt).unwrap().blocked, Some(blocked));
        assert_eq!(fixture.state.eval(blocked).unwrap().status, EvalStatus::Blocked);
        end(&mut fixture);
        assert_eq!(fixture.state.eval(blocked).unwrap().status, EvalStatus::Complete);
    }
}
