//! Storms with the real node on every machine: its manager, runners, services and hooks, over a simulated driver.
//!
//! `machine` and `driver` are what the node runs on, and `jobs` what it runs. `storm` edits the jobs and injects faults,
//! and `checker` judges the processes.

mod checker;
mod driver;
mod jobs;
mod machine;
mod storm;

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::catch_unwind;

pub(super) use self::machine::Machine;
use self::storm::Storm;
use super::chaos::{run_storms, seeds};

const QUICK_SEEDS: Range<u64> = 0..12;
/// A defect must be found within this many storms.
const DEFECT_SEEDS: Range<u64> = 0..40;

/// A fault that drover has had, put back to show that the checker finds it.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Defect {
    /// After a reboot, main tasks do not wait for prestart tasks.
    MissesReboots,
    RestartsWithoutDelay,
    /// A healthy allocation is stopped before its replacement has its image.
    FetchesNothingAhead,
    /// A hanging poststop task outlives a drain's deadline.
    IgnoresDrainDeadline,
}

#[test]
fn no_storm_breaks_the_order_the_delays_or_the_limits_of_real_nodes() {
    let seeds = seeds(QUICK_SEEDS);
    let is_replay = seeds.end - seeds.start < QUICK_SEEDS.end;
    let mut judged = BTreeMap::<_, u32>::new();
    for (what, count) in run_storms(seeds, |seed| Storm::new(seed, None).run().judged).into_iter().flatten() {
        *judged.entry(what).or_default() += count;
    }
    println!("{judged:#?}");
    let rules = ["a start in order", "a sidecar's stop", "a shutdown delay", "a kill", "a disruption within its limit"];
    let idle: Vec<_> = rules.into_iter().filter(|rule| !judged.contains_key(rule)).collect();
    assert!(is_replay || idle.is_empty(), "the storms have not brought about {idle:?}");
}

#[test]
#[cfg_attr(not(tokio_unstable), ignore = "RUSTFLAGS has replaced `--cfg tokio_unstable`, which seeds tokio")]
fn a_storm_of_real_nodes_replays_exactly() {
    assert!(Storm::new(1, None).run() == Storm::new(1, None).run());
}

#[track_caller]
fn assert_caught(defect: Defect, message: &str) {
    let failures = DEFECT_SEEDS.filter_map(|seed| catch_unwind(|| Storm::new(seed, Some(defect)).run()).err());
    let mut failures = failures.filter_map(|panic| panic.downcast::<String>().ok());
    assert!(failures.any(|failure| failure.contains(message)), "no storm has found {defect:?}");
}

#[test]
fn a_main_task_that_starts_first_after_a_reboot_is_caught() {
    assert_caught(Defect::MissesReboots, "start order");
}

#[test]
fn a_restart_that_skips_the_shutdown_delay_is_caught() {
    assert_caught(Defect::RestartsWithoutDelay, "shutdown delay");
}

#[test]
fn a_stop_for_an_image_that_does_not_exist_is_caught() {
    assert_caught(Defect::FetchesNothingAhead, "disruption");
}

#[test]
fn a_poststop_task_that_outlives_a_drain_is_caught() {
    assert_caught(Defect::IgnoresDrainDeadline, "outlive the drain");
}
