//! What a node keeps across restarts of its agent: its records, its volumes, and the tasks that its supervisor holds.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use drover_model::AllocId;
use drover_model::event::{TaskEvent, TaskEventKind};
use drover_model::job::Group;
use drover_model::progress::{AllocReport, AllocStatus, Progress, TaskPhase, TaskState};
use drover_model::volume::HostVolume;
use drover_protocol::session::Assignment;
use drover_protocol::uplink::{Assigned, HEARTBEATS_PER_SILENCE, Membership};
use tokio::sync::Notify;

use super::folders::{DISK, Folders, GENERATION};
use super::world::EPOCH;
use crate::lock;

/// What a node takes the servers' TTL to be until they say.
const ASSUMED_TTL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Premises {
    pub(super) membership: Option<Membership>,
    pub(super) work: BTreeMap<AllocId, Work>,
    pub(super) volumes: BTreeMap<String, HostVolume>,
    /// Reports that it has no business making, and makes at its next chance.
    pub(super) hearsay: Vec<AllocReport>,
    /// When the node sent the last message that a leader has acknowledged, and that leader's TTL.
    heard: Option<(Duration, Duration)>,
    pub(super) now: Duration,
    /// The folder that holds all of its own.
    pub(super) root: PathBuf,
    pub(super) folders: Arc<Mutex<Folders>>,
    /// Wakes the agent.
    pub(super) changed: Arc<Notify>,
}

pub(super) struct Work {
    pub(super) assignment: Assignment,
    pub(super) progress: Progress,
    /// What this run of the agent has reported. It starts nothing until the servers have named it again.
    pub(super) reported: Option<Progress>,
    pub(super) disk: Disk,
    is_stopped: bool,
    is_forgotten: bool,
    /// When its task exits, once that has been signalled.
    exits_at: Option<Duration>,
    /// For `stop_on_client_after`.
    known_since: Duration,
    is_acknowledged: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Disk {
    Missing,
    Fetching,
    InPlace { is_left_behind: bool },
}

impl Work {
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

    /// The real node counts so.
    fn expiry(&self, heard: Option<(Duration, Duration)>) -> Option<Duration> {
        let after = *self.group().disconnect.stop_on_client_after?;
        let (sent, ttl) = heard.unwrap_or((self.known_since, ASSUMED_TTL));
        Some(sent.max(self.known_since) + (after + ttl / HEARTBEATS_PER_SILENCE).max(ttl))
    }

    /// Half of the tasks that have data take all the time that they are given, and the others next to none.
    fn time_to_exit(&self) -> Duration {
        let has_data = self.assignment.version.job.meta.contains_key(GENERATION);
        let is_slow = has_data && self.assignment.id.short().bytes().fold(0, |sum, byte| sum ^ byte) % 2 == 0;
        if is_slow { self.group().time_to_stop() } else { Duration::ZERO }
    }
}

impl Premises {
    pub(super) fn new(root: PathBuf, folders: Arc<Mutex<Folders>>) -> Self {
        Self { root, folders, ..Self::default() }
    }

    pub(super) fn running(&self) -> impl Iterator<Item = AllocId> {
        self.work.iter().filter(|(_, work)| work.progress.status == AllocStatus::Running).map(|(&id, _)| id)
    }

    pub(super) fn disk_path(&self, alloc: AllocId) -> PathBuf {
        self.root.join(alloc.to_string())
    }

    /// Returns the reports that the assignments call for by themselves.
    pub(super) fn follow(&mut self, Assigned { whole, allocs, forgotten, .. }: Assigned) -> Vec<AllocReport> {
        for (id, work) in &mut self.work {
            work.is_forgotten |= forgotten.contains(id) || whole && allocs.iter().all(|alloc| alloc.id != *id);
            work.is_stopped |= work.is_forgotten;
        }
        let mut reports = std::mem::take(&mut self.hearsay);
        for alloc in allocs {
            let id = alloc.id;
            if alloc.ended && !self.work.contains_key(&id) {
                let progress = Progress { status: AllocStatus::Lost, ..Progress::default() };
                reports.extend(alloc.unconfirmed.then_some(AllocReport { alloc: id, progress }));
                continue;
            }
            let work = self.work.entry(id).or_insert_with(|| Work::new(alloc.clone(), self.now));
            work.is_forgotten = false;
            work.is_stopped |= alloc.stop.is_some() || alloc.ended;
            work.assignment = alloc;
            if whole || work.reported.is_none() {
                reports.push(AllocReport { alloc: id, progress: work.progress.clone() });
                work.reported = Some(work.progress.clone());
            }
        }
        reports
    }

    pub(super) fn acknowledge(&mut self, sent: Duration, ttl: Duration) {
        self.heard = Some((sent, ttl));
        self.work.values_mut().for_each(|work| work.is_acknowledged |= sent >= work.known_since);
    }

    /// Does what the supervisor does, which needs no agent.
    pub(super) fn pass_time(&mut self, now: Duration) {
        self.now = now;
        let mut ended = Vec::new();
        for (&id, work) in self.work.iter_mut().filter(|(_, work)| !work.progress.status.is_final()) {
            if !work.is_stopped && work.expiry(self.heard).is_some_and(|expiry| expiry <= now) {
                work.is_stopped = true;
                lock(&self.folders).count("a stop for stop_on_client_after");
            }
            if work.is_stopped && work.exits_at.is_none() {
                let is_running = work.progress.status == AllocStatus::Running;
                let time = if is_running { work.time_to_exit() } else { Duration::ZERO };
                work.exits_at = Some(now + time);
                if !time.is_zero() {
                    lock(&self.folders).count("a slow stop");
                }
            }
            ended.extend(work.exits_at.filter(|&at| at <= now).map(|_| id));
        }
        ended.into_iter().for_each(|id| self.end(id, AllocStatus::Complete));
        self.work.retain(|_, work| !(work.is_forgotten && work.progress.status.is_final()));
    }

    pub(super) fn start(&mut self, id: AllocId, started: drover_model::Timestamp) {
        let disk = self.disk_path(id);
        let work = self.work.get_mut(&id).unwrap();
        let mut folders = lock(&self.folders);
        for source in work.sources().collect::<Vec<_>>() {
            let Some(volume) = self.volumes.get(&source) else {
                drop(folders);
                return self.end(id, AllocStatus::Failed);
            };
            folders.start(&work.assignment, work.group(), &source, &volume.path);
        }
        if work.group().ephemeral_disk.is_kept() {
            folders.start(&work.assignment, work.group(), DISK, &disk);
        }
        if work.assignment.canary {
            folders.count("a canary");
        }
        drop(folders);
        let left_behind = TaskEvent { at: started, kind: TaskEventKind::DataLeftBehind("it is out of reach".into()) };
        let events = (work.disk == Disk::InPlace { is_left_behind: true }).then_some(left_behind).into_iter().collect();
        let phase = TaskPhase::Running;
        let task = TaskState { name: "t".into(), phase, started: Some(started), events, ..TaskState::default() };
        work.progress = Progress { status: AllocStatus::Running, tasks: vec![task], ..Progress::default() };
        if work.assignment.version.job.kind.is_batch() {
            self.end(id, AllocStatus::Complete);
        }
    }

    pub(super) fn end(&mut self, id: AllocId, status: AllocStatus) {
        let Some(work) = self.work.get_mut(&id).filter(|work| !work.progress.status.is_final()) else { return };
        lock(&self.folders).stop(id);
        let task = work.progress.tasks.pop().unwrap_or_else(|| TaskState { name: "t".into(), ..TaskState::default() });
        let failed = status == AllocStatus::Failed;
        let task = TaskState { phase: TaskPhase::Dead, failed, finished: Some(EPOCH + self.now), ..task };
        work.progress = Progress { status, tasks: vec![task], ..Progress::default() };
        self.changed.notify_one();
    }
}
