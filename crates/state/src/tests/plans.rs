//! Plans, and the evaluations that they complete.

use drover_model::alloc::StopCause;
use drover_model::eval::EvalStatus;
use drover_model::plan::{Backlog, Placement, Plan};
use drover_model::{EvalId, Job, JobKey};

use super::{Fixture, NODE, id, job, key, placement};
use crate::{BadPlan, Change, Command, Rejection, Violation};

#[test]
fn a_plan_that_contradicts_itself_or_the_state_is_found_before_it_is_logged() {
    let mut fixture = Fixture::running("service");
    fixture.register(Job { id: "other".into(), ..job("service", "first") });
    let other = fixture.state.job(&JobKey::new("default", "other")).unwrap();
    let of_other = Plan::empty(other.job().key(), other.current.revision());
    let placing = |place| Plan { place, ..fixture.plan() };
    let lost = vec![(id(1), StopCause::NodeLost)];
    let preempted = vec![(id(1), StopCause::Preempted { by: id(2) })];
    for (plan, expected) in [
        (placing(vec![placement(2, Some(1))]), None),
        (placing(vec![placement(2, None), placement(2, None)]), Some(BadPlan::DuplicateId(id(2)))),
        (placing(vec![placement(2, Some(1)), placement(3, Some(1))]), Some(BadPlan::BadPrevious(id(1)))),
        (placing(vec![placement(2, Some(9))]), Some(BadPlan::BadPrevious(id(9)))),
        (placing(vec![Placement { group: "h".into(), ..placement(2, None) }]), Some(BadPlan::UnknownGroup(id(2)))),
        (Plan { stop: lost.clone(), disconnect: vec![id(1)], ..fixture.plan() }, Some(BadPlan::BadDisconnect(id(1)))),
        (Plan { resume: vec![(id(1), Vec::new())], ..fixture.plan() }, Some(BadPlan::BadResume(id(1)))),
        (Plan { update: vec![id(1)], ..of_other.clone() }, Some(BadPlan::ForeignAlloc(id(1)))),
        (Plan { stop: lost, ..of_other.clone() }, Some(BadPlan::ForeignAlloc(id(1)))),
        (Plan { stop: preempted.clone(), ..of_other.clone() }, Some(BadPlan::NeedlessPreemption(id(1)))),
        (Plan { stop: preempted, place: vec![placement(2, None)], ..of_other }, None),
    ] {
        assert_eq!(fixture.state.check_plan(&plan).err(), expected, "{plan:?}");
    }
}

#[test]
fn a_logged_plan_that_breaks_an_invariant_keeps_its_effect_and_is_reported() {
    let mut fixture = Fixture::running("service");
    fixture.apply(Command::NodesDown(vec![NODE]));
    // Release 0.2.0 wrote this when a node went down just as its drain's deadline passed.
    let plan = Plan { stop: vec![(id(1), StopCause::Drained)], disconnect: vec![id(1)], ..fixture.plan() };
    let changes = fixture.try_apply(Command::Plan(plan)).unwrap();
    assert!(changes.contains(&Change::Violation(Violation::Revived(id(1)))));
    assert!(!fixture.alloc(1).has_ended());
}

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
