//! An independent record of what every node's directories hold and who writes to them, with the invariants of both.
//!
//! It never reads a claim, a fence or a volume's record. From the servers it learns only which nodes are marked down,
//! and which allocation was kept when an index had two.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use drover_model::job::Group;
use drover_model::node::NodeStatus;
use drover_model::{AllocId, Index, JobKey, NodeId};
use drover_protocol::session::Assignment;
use drover_state::State;

use super::world::SKEW_MAX;

/// The writes that a directory holds, each with a unique number.
pub(super) type Contents = Vec<u64>;

/// The source name that stands for a sticky disk.
pub(super) const DISK: &str = "the sticky disk";
/// A meta key whose value changes after each purge, since a purge gives up the job's data.
pub(super) const GENERATION: &str = "generation";
const DISK_WAIT: Duration = Duration::from_mins(5);

/// The data of one index. Each job has one group, so this stays the same when the group is renamed.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Dataset {
    job: JobKey,
    generation: String,
    index: u32,
    source: String,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum SharedWith {
    Anyone,
    OtherIndexes,
    Nobody,
}

/// One allocation's use of one directory.
#[derive(Debug, Clone)]
struct Writer {
    alloc: AllocId,
    dataset: Dataset,
    dir: PathBuf,
    shared_with: SharedWith,
    last_write: u64,
    is_running: bool,
}

impl Writer {
    fn excludes(&self, other: &Self) -> bool {
        let is_same_index = self.dataset.job == other.dataset.job && self.dataset.index == other.dataset.index;
        let modes = [self.shared_with, other.shared_with];
        let conflicts_within_index = is_same_index && !modes.contains(&SharedWith::Anyone);
        modes.contains(&SharedWith::Nobody) || conflicts_within_index
    }
}

#[derive(Default)]
pub(super) struct DataChecker {
    contents: BTreeMap<PathBuf, Contents>,
    writes: u64,
    writers: Vec<Writer>,
    /// For each dataset, the position of the writer whose data the next allocation must see.
    latest: BTreeMap<Dataset, usize>,
    down_since: BTreeMap<NodeId, Duration>,
    /// The allocations whose node has been down for longer than a sticky disk is waited for.
    given_up: BTreeSet<AllocId>,
    observed: Index,
    /// The first invariant that was broken. A panic in a node's process would lose its message.
    pub(super) fault: Option<String>,
    /// How often each event has happened that a storm is meant to cause.
    pub(super) seen: BTreeMap<&'static str, u32>,
}

fn sharing_of(group: &Group, source: &str) -> SharedWith {
    let volume = group.volumes.values().find(|volume| source.starts_with(&volume.source));
    match volume.map(|volume| (volume.access_mode.as_deref(), volume.per_alloc)) {
        Some((Some("single-node-single-writer"), _)) | None => SharedWith::Nobody,
        Some((None, per_alloc)) if per_alloc || group.count == 1 => SharedWith::OtherIndexes,
        Some(_) => SharedWith::Anyone,
    }
}

impl DataChecker {
    pub(super) fn count(&mut self, what: &'static str) {
        *self.seen.entry(what).or_default() += 1;
    }

    fn fail(&mut self, fault: String) {
        self.fault.get_or_insert(fault);
    }

    pub(super) fn read(&self, dir: &Path) -> Option<&Contents> {
        self.contents.get(dir)
    }

    /// Starts the task of `alloc` on `dir`, which is its volume `source` or its [`DISK`].
    pub(super) fn start(&mut self, alloc: &Assignment, group: &Group, source: &str, dir: &Path) {
        let job = &alloc.version.job;
        let generation = job.meta[GENERATION].clone();
        let dataset = Dataset { job: job.key(), generation, index: alloc.index, source: source.into() };
        let shared_with = sharing_of(group, source);
        let writer = Writer { alloc: alloc.id, dataset, dir: dir.into(), shared_with, last_write: 0, is_running: true };
        self.check_other_writers(&writer);
        // A delayed assignment may start an allocation that the servers have since replaced.
        if source != DISK || !self.given_up.contains(&alloc.id) {
            self.check_data(&writer);
            self.latest.insert(writer.dataset.clone(), self.writers.len());
        }
        self.writers.push(writer);
        self.write(self.writers.len() - 1);
    }

    fn check_other_writers(&mut self, new: &Writer) {
        let beside: Vec<_> = self.running_on(&new.dir).cloned().collect();
        for other in beside {
            self.count("a start beside another writer");
            if other.excludes(new) {
                self.fail(format!("a volume has two writers: {other:?} and {new:?}"));
            }
        }
    }

    fn check_data(&mut self, new: &Writer) {
        let Some(last) = self.latest.get(&new.dataset).map(|&position| self.writers[position].clone()) else { return };
        let is_disk = new.dataset.source == DISK;
        let is_whole = self.read(&new.dir).is_some_and(|contents| contents.contains(&last.last_write));
        let is_elsewhere = last.dir.parent() != new.dir.parent();
        // A writer that still runs has yet to make its last write.
        if is_whole && (!last.is_running || last.dir == new.dir) {
            self.count(match (is_disk, is_elsewhere) {
                (false, false) => "a start on the same volume",
                (false, true) => "a start on a volume that has moved",
                (true, false) => "a start on the same disk",
                (true, true) => "a start on a disk that has moved",
            });
        } else if is_disk && self.given_up.contains(&last.alloc) {
            self.count("a start without a disk that was waited for");
        } else {
            self.fail(format!("an allocation starts on data other than its own: {new:?} after {last:?}"));
        }
    }

    /// Stops the writers of `alloc`. Each writes once more as it ends, so that a copy taken too early is incomplete.
    pub(super) fn stop(&mut self, alloc: AllocId) {
        for position in 0..self.writers.len() {
            if self.writers[position].alloc == alloc {
                self.write(position);
                self.writers[position].is_running = false;
            }
        }
    }

    fn write(&mut self, position: usize) {
        self.writes += 1;
        let writer = &mut self.writers[position];
        writer.last_write = self.writes;
        self.contents.entry(writer.dir.clone()).or_default().push(self.writes);
    }

    fn running_on(&self, dir: &Path) -> impl Iterator<Item = &Writer> {
        self.writers.iter().filter(move |writer| writer.is_running && writer.dir == dir)
    }

    /// Replaces everything in `dir` with `contents`.
    pub(super) fn replace(&mut self, dir: &Path, contents: Contents) {
        let old = self.contents.insert(dir.into(), contents).unwrap_or_default();
        let is_lost = |write: &&u64| self.contents.values().all(|contents| !contents.contains(write));
        let lost = old.iter().find(is_lost).map(|write| format!("the only copy of write {write}"));
        let user = self.running_on(dir).next().map(|writer| format!("the files of the running {writer:?}"));
        if let Some(what) = lost.or(user) {
            self.fail(format!("data is lost: {} had {what}", dir.display()));
        }
    }

    /// Returns whether `from` existed.
    pub(super) fn rename(&mut self, from: &Path, to: &Path) -> bool {
        let Some(contents) = self.contents.remove(from) else { return false };
        self.replace(to, contents);
        true
    }

    pub(super) fn observe(&mut self, state: &State, now: Duration) {
        for node in state.nodes(..) {
            if node.status == NodeStatus::Ready {
                self.down_since.remove(&node.id());
                continue;
            }
            let down_for = now - *self.down_since.entry(node.id()).or_insert(now);
            for alloc in state.allocs_on_node(node.id()) {
                // An edit may have set the wait since the allocation last had the disk.
                let current = state.job(&alloc.job).map(|record| &record.job().groups[0]);
                let groups = state.group_of(alloc).map(|(_, group)| group).into_iter().chain(current);
                let wait = groups.filter_map(|group| Some(*group.disconnect.lost_after?)).min();
                if down_for + SKEW_MAX >= wait.unwrap_or(DISK_WAIT) {
                    self.given_up.insert(alloc.id);
                }
            }
        }
        if state.index() > self.observed {
            self.observed = state.index();
            self.follow_reconnected(state);
        }
    }

    /// Makes an allocation that is kept after its node returns the owner of its index's data again.
    fn follow_reconnected(&mut self, state: &State) {
        for (position, writer) in self.writers.iter().enumerate().filter(|(_, writer)| writer.is_running) {
            let Some(alloc) = state.alloc(writer.alloc) else { continue };
            let is_kept = alloc.is_live() && alloc.next.is_none() && !alloc.disconnected;
            if is_kept && writer.dataset.source == DISK && state.node_is_up(alloc.node) {
                self.given_up.remove(&alloc.id);
                self.latest.insert(writer.dataset.clone(), position);
            }
        }
    }
}
