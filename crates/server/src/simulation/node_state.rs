//! What a node keeps across restarts of its agent: its records, its volumes, and the tasks that its supervisor holds.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use drover_model::AllocId;
use drover_model::alloc::event::{TaskEvent, TaskEventKind};
use drover_model::alloc::progress::{AllocReport, AllocStatus, Progress, TaskPhase, TaskState};
use drover_model::job::Group;
use drover_model::volume::HostVolume;
use drover_protocol::session::Assignment;
use drover_protocol::uplink::{Assigned, HEARTBEATS_PER_SILENCE, Membership};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::data_checker::{DISK, DataChecker, GENERATION};
use super::world::EPOCH;

/// What a node takes the servers' TTL to be until they say.
const ASSUMED_TTL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct NodeState {
    pub(super) membership: Option<Membership>,
    pub(super) allocs: BTreeMap<AllocId, NodeAlloc>,
    pub(super) volumes: BTreeMap<String, HostVolume>,
    /// Reports on other nodes' allocations, which the node sends at its next chance to test that they are ignored.
    pub(super) foreign_reports: Vec<AllocReport>,
    /// When the node sent the last message that a leader has acknowledged, and that leader's TTL.
    heard: Option<(Duration, Duration)>,
    pub(super) now: Duration,
    /// The directory that holds all of the node's own directories.
    pub(super) root: PathBuf,
    pub(super) data_checker: Arc<Mutex<DataChecker>>,
    /// Wakes the agent.
    pub(super) changed: Arc<Notify>,
}

pub(super) struct NodeAlloc {
    pub(super) assignment: Assignment,
    pub(super) progress: Progress,
    /// What this run of the agent has reported. The agent starts nothing until the servers have assigned it again.
    pub(super) reported: Option<Progress>,
    pub(super) disk: Disk,
    is_stopped: bool,
    is_forgotten: bool,
    /// When the task exits, once it has been signalled.
    exits_at: Option<Duration>,
    /// When the node first saw the allocation, for `stop_on_client_after`.
    known_since: Duration,
    is_acknowledged: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Disk {
    Missing,
    Fetching,
    InPlace { is_left_behind: bool },
}

impl NodeAlloc {
    fn new(assignment: Assignment, now: Duration) -> Self {
        let disk =
            if assignment.previous_allocs.is_empty() { Disk::InPlace { is_left_behind: false } } else { Disk::Missing };
        Self {
            assignment,
            progress: Progress::default(),
            reported: None,
            disk,
            is_stopped: false,
            is_forgotten: false,
            exits_at: None,
            known_since: now,
            is_acknowledged: false,
        }
    }

    pub(super) fn group(&self) -> &Group {
        self.assignment.version.job.group(&self.assignment.group).unwrap()
    }

    pub(super) fn sources(&self) -> impl Iterator<Item = String> {
        self.group().volumes.values().map(|volume| volume.source_of(self.assignment.index))
    }

    pub(super) fn may_start(&self) -> bool {
        let is_acknowledged = self.is_acknowledged || self.group().disconnect.stop_on_client_after.is_none();
        self.progress.status == AllocStatus::Pending && !self.is_stopped && self.reported.is_some() && is_acknowledged
    }

    pub(super) fn awaits_acknowledgement(&self) -> bool {
        self.has_timer() && !self.is_acknowledged
    }

    pub(super) fn has_timer(&self) -> bool {
        !self.progress.status.is_final() && self.group().disconnect.stop_on_client_after.is_some()
    }

    /// When `stop_on_client_after` expires, computed as the real node does.
    fn expiry(&self, heard: Option<(Duration, Duration)>) -> Option<Duration> {
        let after = *self.group().disconnect.stop_on_client_after?;
        let (sent, ttl) = heard.unwrap_or((self.known_since, ASSUMED_TTL));
        Some(sent.max(self.known_since) + (after + ttl / HEARTBEATS_PER_SILENCE).max(ttl))
    }

    /// Half of the tasks that have data use their whole kill timeout, and the others exit at once.
    fn time_to_exit(&self) -> Duration {
        let has_data = self.assignment.version.job.meta.contains_key(GENERATION);
        let is_slow = has_data && self.assignment.id.short().bytes().fold(0, |sum, byte| sum ^ byte) % 2 == 0;
        if is_slow { self.group().time_to_stop() } else { Duration::ZERO }
    }
}

impl NodeState {
    pub(super) fn new(root: PathBuf, data_checker: Arc<Mutex<DataChecker>>) -> Self {
        Self { root, data_checker, ..Self::default() }
    }

    pub(super) fn running(&self) -> impl Iterator<Item = AllocId> {
        self.allocs.iter().filter(|(_, local)| local.progress.status == AllocStatus::Running).map(|(&id, _)| id)
    }

    pub(super) fn disk_path(&self, alloc: AllocId) -> PathBuf {
        self.root.join(alloc.to_string())
    }

    /// Applies the leader's assignments, and returns the reports that they call for directly.
    pub(super) fn apply_assignments(
        &mut self,
        Assigned { is_complete: whole, allocs, forgotten, .. }: Assigned,
    ) -> Vec<AllocReport> {
        for (id, local) in &mut self.allocs {
            let is_unlisted = whole && allocs.iter().all(|alloc| alloc.id != *id);
            local.is_forgotten |= forgotten.contains(id) || is_unlisted;
            local.is_stopped |= local.is_forgotten;
        }
        let mut reports = std::mem::take(&mut self.foreign_reports);
        for alloc in allocs {
            let id = alloc.id;
            if alloc.ended && !self.allocs.contains_key(&id) {
                let progress = Progress { status: AllocStatus::Lost, ..Progress::default() };
                reports.extend(alloc.unconfirmed.then_some(AllocReport { alloc: id, progress }));
                continue;
            }
            let local = self.allocs.entry(id).or_insert_with(|| NodeAlloc::new(alloc.clone(), self.now));
            local.is_forgotten = false;
            local.is_stopped |= alloc.stop.is_some() || alloc.ended;
            local.assignment = alloc;
            if whole || local.reported.is_none() {
                reports.push(AllocReport { alloc: id, progress: local.progress.clone() });
                local.reported = Some(local.progress.clone());
            }
        }
        reports
    }

    pub(super) fn acknowledge(&mut self, sent: Duration, ttl: Duration) {
        self.heard = Some((sent, ttl));
        for local in self.allocs.values_mut() {
            local.is_acknowledged |= sent >= local.known_since;
        }
    }

    /// Does the supervisor's work, which goes on without the agent.
    pub(super) fn pass_time(&mut self, now: Duration) {
        self.now = now;
        let mut ended = Vec::new();
        for (&id, local) in self.allocs.iter_mut().filter(|(_, local)| !local.progress.status.is_final()) {
            if !local.is_stopped && local.expiry(self.heard).is_some_and(|expiry| expiry <= now) {
                local.is_stopped = true;
                self.data_checker.lock().count("a stop for stop_on_client_after");
            }
            if local.is_stopped && local.exits_at.is_none() {
                let is_running = local.progress.status == AllocStatus::Running;
                let time = if is_running { local.time_to_exit() } else { Duration::ZERO };
                local.exits_at = Some(now + time);
                if !time.is_zero() {
                    self.data_checker.lock().count("a slow stop");
                }
            }
            ended.extend(local.exits_at.filter(|&at| at <= now).map(|_| id));
        }
        for id in ended {
            self.end(id, AllocStatus::Complete);
        }
        self.allocs.retain(|_, local| !(local.is_forgotten && local.progress.status.is_final()));
    }

    pub(super) fn start(&mut self, id: AllocId, started: drover_model::Timestamp) {
        let disk = self.disk_path(id);
        let local = self.allocs.get_mut(&id).unwrap();
        let mut data_checker = self.data_checker.lock();
        for source in local.sources().collect::<Vec<_>>() {
            let Some(volume) = self.volumes.get(&source) else {
                drop(data_checker);
                return self.end(id, AllocStatus::Failed);
            };
            data_checker.start(&local.assignment, local.group(), &source, &volume.path);
        }
        if local.group().ephemeral_disk.is_kept() {
            data_checker.start(&local.assignment, local.group(), DISK, &disk);
        }
        if local.assignment.canary {
            data_checker.count("a canary");
        }
        drop(data_checker);
        let left_behind = TaskEvent { at: started, kind: TaskEventKind::DataLeftBehind("it is out of reach".into()) };
        let events =
            (local.disk == Disk::InPlace { is_left_behind: true }).then_some(left_behind).into_iter().collect();
        let phase = TaskPhase::Running;
        let task = TaskState { name: "t".into(), phase, started: Some(started), events, ..TaskState::default() };
        local.progress = Progress { status: AllocStatus::Running, tasks: vec![task], ..Progress::default() };
        if local.assignment.version.job.kind.is_batch() {
            self.end(id, AllocStatus::Complete);
        }
    }

    pub(super) fn end(&mut self, id: AllocId, status: AllocStatus) {
        let Some(local) = self.allocs.get_mut(&id).filter(|local| !local.progress.status.is_final()) else { return };
        self.data_checker.lock().stop(id);
        let task = local.progress.tasks.pop().unwrap_or_else(|| TaskState { name: "t".into(), ..TaskState::default() });
        let failed = status == AllocStatus::Failed;
        let task = TaskState { phase: TaskPhase::Dead, failed, finished: Some(EPOCH + self.now), ..task };
        local.progress = Progress { status, tasks: vec![task], ..Progress::default() };
        self.changed.notify_one();
    }
}
