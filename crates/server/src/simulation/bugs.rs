//! Bugs in drover itself: each is contained, and costs only the change or the job that triggers it.

use std::cell::RefCell;
use std::sync::Arc;

use drover_model::job::Periodic;
use drover_model::reason::{SchedulerFault, Why};
use drover_model::{EvalId, Job, JobKey};
use drover_scheduler::{Explainer, Quarantine};
use drover_state::{Command, Rejection, State};

use super::checker::JobSpec;
use super::steps::SECOND;
use super::world::World;
use crate::ServerError;

thread_local! {
    /// What the servers of this thread's simulation have passed to `report_bug`.
    pub(crate) static REPORTED: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

/// Whether `command` is a plan for a job whose meta asks for a panic at `point`.
fn asks_for(state: &State, command: &Command, point: &str) -> bool {
    let Command::Plan(plan) = command else { return false };
    state.job(&plan.job).is_some_and(|record| record.job().meta.get("inject_panic").is_some_and(|at| at == point))
}

/// Panics after a plan has changed the sequencer's state, if its job asks for that.
pub(crate) fn inject_in_apply(state: &State, command: &Command) {
    assert!(!asks_for(state, command, "apply"), "injected in apply");
}

fn key() -> JobKey {
    JobKey::new("default", "faulty")
}

/// A job that ranks before all others, and panics at `point`.
fn faulty(point: &str) -> Job {
    let mut job = Job { priority: 90, ..Job::clone(&JobSpec::service("faulty", 1).job()) };
    job.meta.insert("inject_panic".into(), point.into());
    job
}

impl World {
    /// A cluster that runs `web`, and has been sent `job` and then another service without waiting in between.
    fn with_faulty(job: Job) -> Self {
        let (mut world, _) = World::serving(1, 3);
        world.expects_bugs = true;
        let first =
            Command::RegisterJob { job: Arc::new(job), source: None, expected: None, eval: EvalId::from_bits(1) };
        let second = world.register("behind", 2);
        // Both share a batch, which the rollback of the faulty plan must leave whole.
        let both = async |server: crate::Server| tokio::try_join!(server.write(first), server.write(second));
        world.ask(world.leader().unwrap(), both).unwrap();
        world
    }

    fn explainer(&self) -> Explainer {
        let mut explainer = Explainer::default();
        explainer.set_quarantine(self.server(self.leader().unwrap()).unwrap().quarantine());
        explainer
    }

    fn why(&self, job: &JobKey) -> Why {
        let now = self.server(self.leader().unwrap()).unwrap().now();
        self.explainer().explain(&self.state(), job, None, now)
    }

    fn is_set_aside(&self) -> bool {
        self.leader().is_some() && matches!(self.why(&key()).fault, Some(SchedulerFault::SetAside { .. }))
    }
}

#[test]
fn a_panic_in_one_change_costs_only_that_change() {
    let (mut world, running) = World::serving(1, 3);
    let leader = world.leader().unwrap();
    let term = world.term();
    let faulty = |server: crate::Server| async move { server.leader_state()?.decide(|_, _| panic!("a bug")).await };
    assert!(matches!(world.ask(leader, faulty), Err(ServerError::Failed(_))));
    world.submit("next", 0);
    assert!(world.has_job("next"));
    assert_eq!((world.term(), world.running()), (term, running));
}

#[test]
fn a_job_that_panics_the_scheduler_is_named_and_set_aside_until_it_changes() {
    for point in ["reconcile", "place", "apply"] {
        let mut world = World::with_faulty(faulty(point));
        let began = world.now;
        let term = world.term();
        world.until("the job behind it runs", |world| world.running().len() == 4);
        assert!(world.now - began < SECOND, "{point}: it took {:?}", world.now - began);

        let reported = REPORTED.take();
        assert_eq!(reported.len(), 2, "{point}: {reported:?}");
        assert!(reported.iter().all(|line| line.contains("job \"faulty\"") && line.contains(point)), "{reported:?}");
        assert_eq!(world.state().allocs_of_job(&key()).count(), 0, "{point}");
        let why = world.why(&key());
        assert!(world.is_set_aside() && !why.all_running(), "{point}: {why}");
        assert!(why.to_string().starts_with("The scheduler failed on faulty"), "{point}: {why}");
        assert!(world.why(&JobKey::new("default", "web")).all_running(), "{point}");

        world.run_for(SECOND * 30);
        assert_eq!((REPORTED.take(), world.term()), (vec![], term), "{point}");
        world.submit("faulty", 1);
        world.settle();
        assert!(world.why(&key()).all_running(), "{point}");
    }
}

#[test]
fn a_job_that_is_set_aside_is_tried_again_after_the_back_off_and_by_a_new_leader() {
    let mut world = World::with_faulty(faulty("place"));
    world.until("it is set aside", World::is_set_aside);
    REPORTED.take();

    world.skip(Quarantine::BACKOFF);
    world.until("it is tried again", |world| !REPORTED.with_borrow(Vec::is_empty) && world.is_set_aside());
    REPORTED.take();

    world.kill(world.leader().unwrap());
    world.until("the next leader sets it aside", World::is_set_aside);
    assert_eq!(REPORTED.take().len(), 2);
    world.submit("later", 1);
    world.until("another job runs", |world| world.why(&JobKey::new("default", "later")).all_running());
}

#[test]
fn a_schedule_that_panics_the_launcher_holds_up_no_other_job() {
    let periodic = Some(Periodic { crons: vec!["* * * * * * *".into()], ..Periodic::default() });
    let batch = JobSpec { batch: true, ..JobSpec::service("faulty", 1) }.job();
    let mut world = World::with_faulty(Job { periodic, meta: faulty("launch").meta, ..Job::clone(&batch) });
    world.until("it is set aside", World::is_set_aside);
    world.submit("later", 1);
    world.until("the others run", |world| world.running().len() == 5);
    assert_eq!(REPORTED.take().len(), 2);
}

#[test]
fn a_panic_in_why_or_plan_is_an_answer_and_spoils_no_later_one() {
    let mut world = World::with_faulty(faulty("place"));
    world.until("the job behind it runs", |world| world.running().len() == 4);
    let state = world.state();
    let now = world.server(world.leader().unwrap()).unwrap().now();
    // A follower's explainer knows of no quarantine.
    let mut explainer = Explainer::default();

    let why = explainer.explain(&state, &key(), None, now);
    assert_eq!((why.fault, why.all_running()), (Some(SchedulerFault::Unexplained), false));
    let preview = explainer.preview(&state, &Arc::new(faulty("place")), None, false, now);
    assert_eq!(preview, Err(Rejection::SchedulerFault(key())));

    let large = JobSpec::service("large", 100).job();
    let fresh = Explainer::default().preview(&state, &large, None, false, now).unwrap();
    assert_eq!(explainer.preview(&state, &large, None, false, now), Ok(fresh));
}
