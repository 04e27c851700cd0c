//! Tells an allocation when it first exceeds its size, and stops the one that is furthest over on a nearly full disk.
//!
//! Only `statvfs` is called often. No folder can have grown by more than its whole file system has, so a folder is
//! walked only once that growth could have taken it past its size.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use drover_model::{AllocId, Mib};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::{Amount, Space, measure};
use crate::Node;
use crate::blocking::unqueued;
use crate::gc::{Collector, Pressure};
use crate::runner::{Handle, Request, TaskCommand};
use crate::site::Site;

/// The disk is looked at again before a writer this fast could have made it nearly full.
const FASTEST_BYTES_PER_SECOND: f64 = 4e9;
const POLL_MIN: Duration = Duration::from_millis(20);
const POLL_MAX: Duration = Duration::from_secs(2);
/// The time that collecting, and walking large folders, each get however little of the disk is left.
const WAIT_MIN: Duration = Duration::from_millis(250);
/// A folder with more files than this takes long enough to walk for a writer to fill the disk meanwhile.
const LARGE_FOLDER_INODES: u64 = 10_000;
/// The time that a stopped allocation has to end and give back its space, before the choice is made again.
const EVICTION_WAIT_MAX: Duration = Duration::from_secs(5);

/// How much effort goes into measuring.
#[derive(Clone, Copy)]
struct Pace {
    /// A round of walks is followed by a pause this many times as long, and at least `pause_min`.
    pause_factor: u32,
    pause_min: Duration,
    /// Files that others delete hide a folder's growth, so a measurement is trusted no longer than this.
    age_max: Duration,
}

const RELAXED: Pace = Pace { pause_factor: 50, pause_min: POLL_MAX, age_max: Duration::from_secs(60) };
const URGENT: Pace = Pace { pause_factor: 3, pause_min: Duration::from_millis(100), age_max: Duration::from_secs(5) };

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
    handle: Handle,
    size: u64,
    latest: Option<Measurement>,
    /// Whether its runner has been told that it exceeds its size.
    is_told: bool,
}

impl Tracked {
    fn used(&self) -> u64 {
        self.latest.map_or(0, |latest| latest.used.bytes)
    }

    fn excess(&self) -> u64 {
        self.used().saturating_sub(self.size)
    }

    fn is_large(&self) -> bool {
        self.latest.is_some_and(|latest| latest.used.inodes > LARGE_FOLDER_INODES)
    }

    /// Returns whether the runner will hear of it. One that is busy must not hold up the monitor.
    fn tell(&self, wish: impl FnOnce(Mib) -> TaskCommand) -> bool {
        let wish = wish(Mib(self.used().div_ceil(1 << 20)));
        self.handle.requests.try_send(Request { task: None, wish, answer: oneshot::channel().0 }).is_ok()
    }
}

struct Monitor<'a> {
    site: Arc<Site>,
    node: Node,
    collector: &'a Collector,
    space: Space,
    /// The sum of every rise in the file system's used bytes that has been seen.
    growth: u64,
    allocs: HashMap<AllocId, Tracked>,
}

pub(crate) async fn monitor(site: Arc<Site>, node: Node, collector: &Collector) -> Infallible {
    let space = Space::of(&site.config.alloc_dir);
    let mut monitor = Monitor { site, node, collector, space, growth: 0, allocs: HashMap::new() };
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
        let is_due = Instant::now() >= next_round && (is_nearly_full || space != last_seen);
        if !is_due && !has_just_filled {
            continue;
        }
        last_seen = space;
        let pace = if is_nearly_full { URGENT } else { RELAXED };
        let walking_time = if is_nearly_full {
            monitor.relieve(if has_just_filled { Duration::ZERO } else { pace.age_max }).await
        } else {
            monitor.measure_unless_filling(pace.age_max).await
        };
        next_round = Instant::now() + (walking_time * pace.pause_factor).max(pace.pause_min);
    }
}

fn poll_interval(space: Space) -> Duration {
    let seconds = space.available.saturating_sub(space.reserve()) as f64 / FASTEST_BYTES_PER_SECOND;
    Duration::from_secs_f64(seconds).clamp(POLL_MIN, POLL_MAX)
}

/// Resolves once the disk passes the test.
async fn until(site: &Site, test: impl Fn(Space) -> bool) {
    loop {
        let space = Space::of(&site.config.alloc_dir);
        if test(space) {
            return;
        }
        sleep(poll_interval(space)).await;
    }
}

/// Resolves once the disk is critical, and has less available than `below`.
async fn until_critical(site: &Site, below: u64) {
    sleep(WAIT_MIN).await;
    until(site, |space| space.is_critical() && space.available < below).await;
}

impl Monitor<'_> {
    fn poll(&mut self) -> Space {
        let space = Space::of(&self.site.config.alloc_dir);
        self.growth = self.growth.saturating_add(space.used.bytes.saturating_sub(self.space.used.bytes));
        self.space = space;
        space
    }

    /// A walk that can wait is given up if the disk fills meanwhile, since its figures would be too old by its end.
    async fn measure_unless_filling(&mut self, age_max: Duration) -> Duration {
        let site = self.site.clone();
        tokio::select! {
            walking_time = self.measure(|alloc| !alloc.is_told, age_max) => walking_time,
            () = until(&site, Space::is_nearly_full) => Duration::ZERO,
        }
    }

    /// Collects what is finished, and if that is not enough stops one allocation. Returns the time spent on walks.
    async fn relieve(&mut self, age_max: Duration) -> Duration {
        let site = self.site.clone();
        // Removing many files takes long. It is waited for unless a writer is using up the last of the disk meanwhile.
        let available_before = self.space.available;
        tokio::select! {
            _ = self.collector.pass(Pressure::NearlyFull) => {}
            () = until_critical(&site, available_before) => {}
        }
        if !self.poll().is_nearly_full() {
            return Duration::ZERO;
        }
        let began = Instant::now();
        self.measure(|alloc| !alloc.is_large(), age_max).await;
        // Large folders are passed over only if time runs out, and stopping another allocation is sure to help.
        let would_help = self.furthest_over(began).is_some_and(|(_, alloc)| alloc.excess() >= self.space.reserve());
        tokio::select! {
            _ = self.measure(Tracked::is_large, age_max) => {}
            () = until_critical(&site, u64::MAX), if would_help => {}
        }
        let walking_time = began.elapsed();
        if self.poll().is_nearly_full()
            && let Some((id, furthest)) = self.furthest_over(began)
            && furthest.tell(|used| TaskCommand::Evict { used })
        {
            tracing::warn!("the disk is nearly full, so allocation {} is stopped: it is furthest over", id.short());
            let mut progress = furthest.handle.progress.clone();
            tokio::time::timeout(EVICTION_WAIT_MAX, progress.wait_for(|it| it.status.is_final())).await.ok();
        }
        walking_time
    }

    /// Only a fresh measurement counts, since an allocation may be back within its size.
    fn furthest_over(&self, measured_since: Instant) -> Option<(&AllocId, &Tracked)> {
        let is_fresh = |alloc: &Tracked| alloc.latest.is_some_and(|latest| latest.at >= measured_since);
        let over = self.allocs.iter().filter(|(_, alloc)| alloc.excess() > 0 && is_fresh(alloc));
        over.max_by_key(|(id, alloc)| (alloc.excess(), **id))
    }

    /// Walks the folders of the `wanted` allocations that may exceed their size, and returns how long that took.
    async fn measure(&mut self, wanted: fn(&Tracked) -> bool, age_max: Duration) -> Duration {
        self.track().await;
        let (began, growth) = (Instant::now(), self.growth);
        let is_due = |alloc: &Tracked| alloc.latest.is_none_or(|it| it.may_exceed(alloc.size, growth, age_max));
        for (&id, alloc) in self.allocs.iter_mut().filter(|(_, alloc)| wanted(alloc) && is_due(alloc)) {
            let root = self.site.folders(id).root;
            let used = unqueued(move || measure(&root)).await;
            alloc.latest = Some(Measurement { used, growth, at: Instant::now() });
            if alloc.excess() > 0 && !alloc.is_told {
                alloc.is_told = alloc.tell(|used| TaskCommand::NoteOverSize { used });
            }
        }
        began.elapsed()
    }

    /// Brings the list up to date with the allocations that have not finished.
    async fn track(&mut self) {
        let handles = self.node.allocs().await;
        let mut earlier = std::mem::take(&mut self.allocs);
        for handle in handles.into_iter().filter(|handle| !handle.progress.borrow().status.is_final()) {
            let work = handle.orders.borrow().work.clone();
            let size = work.group().ephemeral_disk.size.0.saturating_mul(1 << 20);
            let alloc = earlier.remove(&work.id()).unwrap_or(Tracked { handle, size, latest: None, is_told: false });
            self.allocs.insert(work.id(), Tracked { size, ..alloc });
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
    fn a_folder_is_walked_again_only_if_the_disk_has_grown_enough() {
        let latest = Measurement { used: Amount { bytes: 100, inodes: 1 }, growth: 5000, at: Instant::now() };
        assert!(!latest.may_exceed(300, 5200, Duration::MAX));
        assert!(latest.may_exceed(300, 5201, Duration::MAX));
    }
}
