//! A periodic job that keeps launching through a storm, and the check that no launch of it is lost or doubled.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use drover_model::job::Periodic;
use drover_model::launch::{Launch, Launches, SkipCause};
use drover_model::{EvalId, Job, JobKey};
use drover_state::{Command, Outcome, State};

use super::checker::JobSpec;
use super::world::World;

const EVERY_SECONDS: i64 = 3;
/// One more than the most by which two simulated clocks differ.
const SKEW_SECONDS: i64 = 3;

fn key() -> JobKey {
    JobKey::new("default", "tick")
}

fn launches(state: &State) -> Option<&Launches> {
    state.job(&key())?.launches.as_deref()
}

impl World {
    pub(super) fn start_schedule(&mut self, prohibit_overlap: bool) {
        let crons = vec![format!("*/{EVERY_SECONDS} * * * * * *")];
        let spec = JobSpec { batch: true, memory: 10, ..JobSpec::service(&key().id, 1) };
        let periodic = Some(Periodic { crons, prohibit_overlap, ..Periodic::default() });
        let job = Arc::new(Job { periodic, ..Job::clone(&spec.job()) });
        self.write(&Command::RegisterJob { job, source: None, expected: None, eval: EvalId::from_bits(0x71c) });
    }

    /// Checks, once the cluster has converged, that each due launch has either one run or a record that it was skipped.
    #[track_caller]
    pub(super) fn check_schedule(&self) {
        let last = self.state();
        let mut runs = BTreeMap::new();
        let mut skipped = BTreeSet::new();
        for state in self.checker.history.values().chain([&last]) {
            for (key, run) in state.jobs().filter(|(_, record)| record.current.origin.is_some()) {
                let due: i64 = key.id["tick/periodic-".len()..].parse().expect("a launch was doubled");
                assert_eq!(*runs.entry(due).or_insert(run.created), run.created, "a launch was doubled");
            }
            for launch in launches(state).into_iter().flat_map(|launches| &launches.recent) {
                let Launch::Skipped(skip) = launch else { continue };
                let all = (skip.first.seconds()..=skip.last.seconds()).step_by(EVERY_SECONDS as usize);
                assert_eq!(all.clone().count(), skip.count as usize);
                let may_overlap = !state.job(&key()).unwrap().job().periodic.as_ref().unwrap().prohibit_overlap;
                assert!(skip.cause == SkipCause::Outage || !may_overlap, "a launch was skipped for no cause");
                skipped.extend(all);
            }
        }
        let stored = last.job(&key()).unwrap().created.at;
        let settled = launches(&last).unwrap().settled;
        let due = (stored.seconds() + 1..=settled.seconds()).filter(|second| second % EVERY_SECONDS == 0);
        let mut accounted: Vec<_> = runs.keys().chain(&skipped).copied().collect();
        accounted.sort();
        assert_eq!(accounted, due.collect::<Vec<_>>(), "a launch was lost or doubled");
        assert_eq!(launches(&last).unwrap().children.dead as usize, runs.len(), "a run was lost");
        let now = (super::world::EPOCH + self.now).seconds();
        assert!(now - settled.seconds() <= EVERY_SECONDS + SKEW_SECONDS, "the schedule has stalled");
    }
}

#[test]
fn of_the_launches_that_an_outage_misses_only_the_latest_runs() {
    let mut world = World::cluster(1, 3, 1);
    world.start_schedule(false);
    world
        .until("a run has ended", |world| launches(&world.state()).is_some_and(|launches| launches.children.dead == 1));
    for server in 0..3 {
        world.cut_power(server);
    }
    world.skip(Duration::from_secs(60));
    for server in 0..3 {
        world.boot(server);
    }
    world.settle();
    world.check_schedule();

    let state = world.state();
    let recent: Vec<_> = launches(&state).unwrap().recent.iter().rev().collect();
    let [Launch::Run(_), Launch::Skipped(missed), Launch::Run(latest), ..] = recent[..] else { panic!("{recent:#?}") };
    assert!(missed.cause == SkipCause::Outage && missed.count >= 18, "{missed:?}");
    assert_eq!(
        (latest.at.seconds() - missed.last.seconds(), latest.outcome),
        (EVERY_SECONDS, Some(Outcome::Succeeded))
    );
}
