//! Chooses what to remove of the finished allocations. It reads no disk and no clock.

use std::cmp::Reverse;

use drover_model::{AllocId, Timestamp};
use drover_storage::{Amount, Space};

use crate::config::GcConfig;

/// Files that somebody may still want are not worth removing while, together, they take under a hundredth of the disk
/// and under this.
const ALLOWANCE_MAX: Amount = Amount { bytes: 1 << 30, inodes: 100_000 };

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pressure {
    /// The limits are those of the settings, and every allocation gets `gc_interval` for its logs to be read.
    Routine,
    /// Running tasks are about to lose writes.
    NearlyFull,
}

/// What a finished allocation takes, apart from the data of a sticky disk.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Footprint {
    pub scratch: Amount,
    pub logs: Amount,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Candidate {
    pub id: AllocId,
    pub finished: Timestamp,
    pub failed: bool,
    /// Whether the allocation has the data of a sticky disk, which is never removed here.
    pub has_sticky_data: bool,
    pub footprint: Footprint,
}

impl Candidate {
    fn is_recent(&self, gc: &GcConfig, now: Timestamp) -> bool {
        now.since(self.finished) < gc.interval
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Removal {
    /// Everything but the logs and the data of a sticky disk.
    Scratch,
    /// Everything but the data of a sticky disk.
    AllButData,
    All,
}

/// The allocations past `gc_max_allocs`: those that did not fail first, and then the oldest.
pub(super) fn over_count(candidates: &[Candidate], gc: &GcConfig, now: Timestamp) -> Vec<(AllocId, Removal)> {
    let mut counted: Vec<_> = candidates.iter().filter(|candidate| !candidate.has_sticky_data).collect();
    counted.sort_by_key(|candidate| (candidate.failed, candidate.finished));
    counted.truncate(counted.len().saturating_sub(gc.allocs_max));
    // Recent allocations are filtered out last, so that waiting for one does not remove a failed allocation instead.
    counted
        .into_iter()
        .filter(|candidate| !candidate.is_recent(gc, now))
        .map(|candidate| (candidate.id, Removal::All))
        .collect()
}

/// How much should be freed.
pub(super) fn excess(space: Space, gc: &GcConfig, pressure: Pressure) -> Amount {
    match pressure {
        Pressure::Routine => {
            let share = |whole: u64, percent: f64| (whole as f64 * percent / 100.0).ceil() as u64;
            let bytes = share(space.size.bytes, gc.disk_percent_max);
            space.used.saturating_sub(Amount { bytes, inodes: share(space.size.inodes, gc.inode_percent_max) })
        }
        // Freeing only the reserve would leave the disk nearly full again after the next write.
        Pressure::NearlyFull => Amount { bytes: (2 * space.reserve()).saturating_sub(space.available), inodes: 0 },
    }
}

/// What to remove for the sake of the disk, in order.
pub(super) fn for_space(
    candidates: &[Candidate],
    space: Space,
    gc: &GcConfig,
    pressure: Pressure,
    now: Timestamp,
) -> Vec<(AllocId, Removal)> {
    let mut excess = excess(space, gc, pressure);
    let due = candidates.iter().filter(|candidate| pressure == Pressure::NearlyFull || !candidate.is_recent(gc, now));
    let (mut unwanted, wanted): (Vec<&Candidate>, Vec<_>) =
        due.partition(|candidate| !candidate.failed && !candidate.has_sticky_data && !candidate.is_recent(gc, now));
    unwanted.sort_by_key(|candidate| candidate.finished);
    let whole = unwanted.into_iter().map(|candidate| Step {
        candidate,
        removal: Removal::All,
        frees: candidate.footprint.scratch + candidate.footprint.logs,
    });
    let mut chosen = Vec::new();
    for step in whole.chain(worthwhile_steps(&wanted, space, excess)) {
        if excess.is_zero() {
            break;
        }
        excess = excess.saturating_sub(step.frees);
        chosen.push((step.candidate.id, step.removal));
    }
    chosen
}

struct Step<'a> {
    candidate: &'a Candidate,
    removal: Removal,
    frees: Amount,
}

/// The steps that gain something, for allocations whose files may still be wanted. Logs go last, and a failure's last of all.
fn worthwhile_steps<'a>(wanted: &[&'a Candidate], space: Space, excess: Amount) -> Vec<Step<'a>> {
    let steps_of = |&candidate: &&'a Candidate| {
        let last = if candidate.has_sticky_data { Removal::AllButData } else { Removal::All };
        [
            Step { candidate, removal: Removal::Scratch, frees: candidate.footprint.scratch },
            Step { candidate, removal: last, frees: candidate.footprint.logs },
        ]
    };
    // Bytes come first when both run short. A later pass frees the inodes.
    let scarce = |amount: Amount| if excess.bytes > 0 { amount.bytes } else { amount.inodes };
    let mut steps: Vec<_> = wanted.iter().flat_map(steps_of).collect();
    steps.sort_by_key(|step| scarce(step.frees));
    let mut allowance = (scarce(space.size) / 100).min(scarce(ALLOWANCE_MAX));
    steps.retain(|step| {
        let left = allowance.checked_sub(scarce(step.frees));
        allowance = left.unwrap_or(allowance);
        left.is_none()
    });
    steps.sort_by_key(|step| (step.removal != Removal::Scratch, step.candidate.failed, Reverse(scarce(step.frees))));
    steps
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn now() -> Timestamp {
        Timestamp::from_seconds(10_000)
    }

    /// An allocation that succeeded `age` seconds ago, with so many MiB of scratch files and of logs.
    fn done(age: i64, scratch: u64, logs: u64) -> Candidate {
        let amount = |mib| Amount { bytes: mib * MIB + 4096, inodes: 2 };
        Candidate {
            id: format!("00000000-0000-4000-8000-{age:012}").parse().unwrap(),
            finished: Timestamp::from_seconds(10_000 - age),
            failed: false,
            has_sticky_data: false,
            footprint: Footprint { scratch: amount(scratch), logs: amount(logs) },
        }
    }

    fn failed(age: i64, scratch: u64, logs: u64) -> Candidate {
        Candidate { failed: true, ..done(age, scratch, logs) }
    }

    fn chosen(candidates: &[Candidate], used_mib: u64, pressure: Pressure) -> Vec<(AllocId, Removal)> {
        let size = Amount { bytes: 1000 * MIB, inodes: 1000 };
        let space =
            Space { size, used: Amount { bytes: used_mib * MIB, inodes: 0 }, available: (1000 - used_mib) * MIB };
        for_space(candidates, space, &GcConfig::default(), pressure, now())
    }

    #[test]
    fn past_the_count_failures_go_last_and_sticky_disks_never() {
        let sticky = Candidate { has_sticky_data: true, ..done(900, 0, 0) };
        let all = [sticky, failed(800, 0, 0), failed(700, 0, 0), done(200, 0, 0), done(10, 0, 0)];
        let over = |allocs_max| over_count(&all, &GcConfig { allocs_max, ..GcConfig::default() }, now());
        assert_eq!(over(4), []);
        assert_eq!(over(2), [(all[3].id, Removal::All)]);
        assert_eq!(over(1), [(all[3].id, Removal::All), (all[1].id, Removal::All)]);
    }

    #[test]
    fn a_disk_that_others_have_filled_costs_a_small_failure_nothing() {
        let all = [failed(900, 1, 1), done(800, 0, 0), done(10, 0, 0)];
        assert_eq!(chosen(&all, 790, Pressure::Routine), []);
        assert_eq!(chosen(&all, 850, Pressure::Routine), [(all[1].id, Removal::All)]);
        assert_eq!(chosen(&all, 990, Pressure::NearlyFull), [(all[1].id, Removal::All)]);
    }

    #[test]
    fn a_large_failure_gives_up_its_files_before_its_logs() {
        let all = [failed(900, 100, 50), failed(800, 0, 0)];
        assert_eq!(chosen(&all, 850, Pressure::Routine), [(all[0].id, Removal::Scratch)]);
        assert_eq!(chosen(&all, 990, Pressure::Routine), [(all[0].id, Removal::Scratch), (all[0].id, Removal::All)]);
    }

    #[test]
    fn only_a_nearly_full_disk_takes_from_a_recent_allocation_and_never_its_data() {
        let all = [Candidate { has_sticky_data: true, ..done(1, 20, 20) }];
        assert_eq!(chosen(&all, 950, Pressure::Routine), []);
        let removals = [(all[0].id, Removal::Scratch), (all[0].id, Removal::AllButData)];
        assert_eq!(chosen(&all, 950, Pressure::NearlyFull), removals);
    }
}
