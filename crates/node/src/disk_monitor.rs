//! Warns an allocation when it first exceeds its `ephemeral_disk.size`, and evicts the one that is furthest over when the
//! disk is nearly full. The size is no quota: it only decides which allocation that is.
//!
//! Only `statvfs` is called often. No directory can have grown by more than its whole file system has, so a directory is
//! walked only once that growth could have taken it past its size.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use drover_fs::blocking_unbounded;
use drover_model::{AllocId, Mib};
use drover_storage::{Amount, Space, measure};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use crate::alloc_runner::{AllocHandle, Request, TaskCommand};
use crate::gc::{Collector, Pressure};
use crate::manager::ManagerHandle;

/// The disk is looked at again before a writer this fast could have made it nearly full.
const FASTEST_BYTES_PER_SECOND: f64 = 4e9;
const POLL_MIN: Duration = Duration::from_millis(20);
const POLL_MAX: Duration = Duration::from_secs(2);
/// The time that collecting, and walking large directories, each get however little of the disk is left.
const WAIT_MIN: Duration = Duration::from_millis(250);
/// A directory with more files than this takes long enough to walk for a writer to fill the disk meanwhile.
const LARGE_DIR_INODES: u64 = 10_000;
/// The time that a stopped allocation has to end and give back its space, before the choice is made again.
const EVICTION_WAIT_MAX: Duration = Duration::from_secs(5);

/// How much effort goes into measuring.
#[derive(Clone, Copy)]
struct Effort {
    /// A round of walks is followed by a pause this many times as long, and at least `pause_min`.
    pause_factor: u32,
    pause_min: Duration,
    /// Files that others delete hide a directory's growth, so a measurement is trusted no longer than this.
    age_max: Duration,
}

const RELAXED: Effort = Effort { pause_factor: 50, pause_min: POLL_MAX, age_max: Duration::from_secs(60) };
const URGENT: Effort =
    Effort { pause_factor: 3, pause_min: Duration::from_millis(100), age_max: Duration::from_secs(5) };

#[derive(Clone, Copy)]
struct Measurement {
    used: Amount,
    /// The value of [`Monitor::growth`] before the walk.
    growth: u64,
    at: Instant,
}

impl Measurement {
    fn may_exceed(self, size: u64, growth: u64, age_max: Duration) -> bool {
        self.used.bytes.saturating_add(growth - self.growth) > size || self.at.elapsed() > age_max
    }
}

/// An allocation that has not finished.
struct Tracked {
    handle: AllocHandle,
    size: u64,
    latest: Option<Measurement>,
    /// Whether its runner has been told that the allocation exceeds its size.
    is_warned: bool,
}

impl Tracked {
    fn used(&self) -> u64 {
        self.latest.map_or(0, |latest| latest.used.bytes)
    }

    fn excess(&self) -> u64 {
        self.used().saturating_sub(self.size)
    }

    fn is_large(&self) -> bool {
        self.latest.is_some_and(|latest| latest.used.inodes > LARGE_DIR_INODES)
    }

    /// Returns whether the command is queued. A busy runner must not hold up the monitor.
    fn send(&self, command: impl FnOnce(Mib) -> TaskCommand) -> bool {
        let command = command(Mib(self.used().div_ceil(1 << 20)));
        self.handle.requests.try_send(Request { task: None, command, reply: oneshot::channel().0 }).is_ok()
    }
}

struct Monitor<'a> {
    manager: &'a ManagerHandle,
    collector: &'a Collector,
    space: Space,
    /// The sum of every rise in the file system's used bytes that has been seen.
    growth: u64,
    allocs: HashMap<AllocId, Tracked>,
}

pub(crate) async fn run(manager: &ManagerHandle, collector: &Collector) -> Infallible {
    let space = collector.space();
    let mut monitor = Monitor { manager, collector, space, growth: 0, allocs: HashMap::new() };
    let mut next_round = Instant::now();
    let mut last_seen = Space::default();
    let mut was_nearly_full = false;
    loop {
        sleep(poll_interval(monitor.space)).await;
        let space = monitor.poll();
        let is_nearly_full = space.is_nearly_full();
        let has_just_filled = is_nearly_full && !was_nearly_full;
        was_nearly_full = is_nearly_full;
        // On a disk that is full, allocations start and end without changing its figures.
        let may_have_changed = is_nearly_full || space != last_seen;
        let is_due = may_have_changed && Instant::now() >= next_round;
        if !is_due && !has_just_filled {
            continue;
        }
        last_seen = space;
        let effort = if is_nearly_full { URGENT } else { RELAXED };
        let walking_time = if is_nearly_full {
            monitor.free_space(if has_just_filled { Duration::ZERO } else { effort.age_max }).await
        } else {
            monitor.measure_unless_filling(effort.age_max).await
        };
        next_round = Instant::now() + (walking_time * effort.pause_factor).max(effort.pause_min);
    }
}

fn poll_interval(space: Space) -> Duration {
    let seconds = space.available.saturating_sub(space.reserve()) as f64 / FASTEST_BYTES_PER_SECOND;
    Duration::from_secs_f64(seconds).clamp(POLL_MIN, POLL_MAX)
}

/// Resolves once the disk passes the test.
async fn until(collector: &Collector, test: impl Fn(Space) -> bool) {
    loop {
        let space = collector.space();
        if test(space) {
            return;
        }
        sleep(poll_interval(space)).await;
    }
}

/// Resolves once the disk is critical, and has less available than `below`.
async fn until_critical(collector: &Collector, below: u64) {
    sleep(WAIT_MIN).await;
    until(collector, |space| space.is_critical() && space.available < below).await;
}

impl Monitor<'_> {
    fn poll(&mut self) -> Space {
        let space = self.collector.space();
        self.growth = self.growth.saturating_add(space.used.bytes.saturating_sub(self.space.used.bytes));
        self.space = space;
        space
    }

    /// A walk that can wait is given up if the disk fills meanwhile, since its figures would be too old by its end.
    async fn measure_unless_filling(&mut self, age_max: Duration) -> Duration {
        let collector = self.collector;
        tokio::select! {
            walking_time = self.measure(|alloc| !alloc.is_warned, age_max) => walking_time,
            () = until(collector, Space::is_nearly_full) => Duration::ZERO,
        }
    }

    /// Collects what is finished, and if that is not enough stops one allocation. Returns the time spent on walks.
    async fn free_space(&mut self, age_max: Duration) -> Duration {
        let collector = self.collector;
        // Removing many files takes long. It is waited for unless a writer is using up the last of the disk meanwhile.
        let available_before = self.space.available;
        tokio::select! {
            _ = self.collector.collect(Pressure::NearlyFull) => {}
            () = until_critical(collector, available_before) => {}
        }
        if !self.poll().is_nearly_full() {
            return Duration::ZERO;
        }
        let began = Instant::now();
        self.measure(|alloc| !alloc.is_large(), age_max).await;
        // The slow walk of large directories is abandoned if the disk is about to fill and stopping a measured allocation
        // would free enough.
        let would_help = self.furthest_over(began).is_some_and(|(_, alloc)| alloc.excess() >= self.space.reserve());
        tokio::select! {
            _ = self.measure(Tracked::is_large, age_max) => {}
            () = until_critical(collector, u64::MAX), if would_help => {}
        }
        let walking_time = began.elapsed();
        if self.poll().is_nearly_full()
            && let Some((id, furthest)) = self.furthest_over(began)
            && furthest.send(|used| TaskCommand::Evict { used })
        {
            tracing::warn!("the disk is nearly full, so allocation {} is stopped: it is furthest over", id.short());
            let mut progress = furthest.handle.progress.clone();
            tokio::time::timeout(EVICTION_WAIT_MAX, progress.wait_for(|progress| progress.status.is_final()))
                .await
                .ok();
        }
        walking_time
    }

    /// Only a fresh measurement counts, since an allocation may be back within its size.
    fn furthest_over(&self, measured_since: Instant) -> Option<(&AllocId, &Tracked)> {
        let is_fresh = |alloc: &Tracked| alloc.latest.is_some_and(|latest| latest.at >= measured_since);
        let over = self.allocs.iter().filter(|(_, alloc)| alloc.excess() > 0 && is_fresh(alloc));
        over.max_by_key(|(id, alloc)| (alloc.excess(), **id))
    }

    /// Walks the directories of the `wanted` allocations that may exceed their size, and returns how long that took.
    async fn measure(&mut self, wanted: fn(&Tracked) -> bool, age_max: Duration) -> Duration {
        self.track().await;
        let began = Instant::now();
        let growth = self.growth;
        let is_due = |alloc: &Tracked| alloc.latest.is_none_or(|latest| latest.may_exceed(alloc.size, growth, age_max));
        for alloc in self.allocs.values_mut().filter(|alloc| wanted(alloc) && is_due(alloc)) {
            let root = alloc.handle.alloc().dir().root;
            let used = blocking_unbounded(move || measure(&root)).await;
            alloc.latest = Some(Measurement { used, growth, at: Instant::now() });
            if alloc.excess() > 0 && !alloc.is_warned {
                alloc.is_warned = alloc.send(|used| TaskCommand::WarnOverSize { used });
            }
        }
        began.elapsed()
    }

    /// Brings the list up to date with the allocations that have not finished.
    async fn track(&mut self) {
        let handles = self.manager.allocs().await.unwrap_or_default();
        let mut earlier = std::mem::take(&mut self.allocs);
        for handle in handles.into_iter().filter(|handle| !handle.has_finished()) {
            let alloc = handle.alloc();
            let size = alloc.group().ephemeral_disk.size.0.saturating_mul(1 << 20);
            let known = earlier.remove(&alloc.id()).unwrap_or(Tracked { handle, size, latest: None, is_warned: false });
            self.allocs.insert(alloc.id(), Tracked { size, ..known });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    #[test]
    fn a_disk_is_looked_at_more_often_as_it_fills() {
        let space = |available| Space { size: Amount { bytes: 500 * GIB, inodes: 0 }, available, ..Space::default() };
        let millis = [400, 6, 3].map(|gib| poll_interval(space(gib * GIB)).as_millis());
        assert_eq!(millis, [2000, 536, 20]);
        assert!(space(3 * GIB).is_nearly_full() && !space(5 * GIB).is_nearly_full());
        assert!(!Space::default().is_nearly_full());
    }

    #[test]
    fn a_directory_is_walked_again_only_if_the_disk_has_grown_enough() {
        let latest = Measurement { used: Amount { bytes: 100, inodes: 1 }, growth: 5000, at: Instant::now() };
        assert!(!latest.may_exceed(300, 5200, Duration::MAX));
        assert!(latest.may_exceed(300, 5201, Duration::MAX));
    }
}
