//! Jobs, their versions, and their status.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use drover_model::alloc::progress::AllocStatus;
use drover_model::alloc::{Alloc, StopCause};
use drover_model::eval::Trigger;
use drover_model::job::{Change as Edit, Group, change};
use drover_model::launch::{DispatchOverrides, LaunchGate, Launches, Origin, Outcome};
use drover_model::plan::Backlog;
use drover_model::version::{JobVersion, Revision, Submission, Tag};
use drover_model::{EvalId, Index, Job, JobKey, Stamp};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use crate::batch::Finished;
use crate::{Change, EventKind, EventSubject, Rejection, State, Txn, Violation};

/// How many versions a job's history shows. Older ones are kept only while they are tagged or an allocation runs them.
const HISTORY_MAX: usize = 6;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Jobs {
    pub(crate) records: OrdMap<JobKey, Arc<JobRecord>>,
    pub(crate) versions: OrdMap<Revision, Arc<JobVersion>>,
    pub(crate) modified: Index,
}

/// A job with its versions, and everything that the servers track about it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    pub current: Arc<JobVersion>,
    /// The versions before the current one, newest first.
    pub earlier: Vec<Revision>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tags: BTreeMap<Revision, Tag>,
    /// When a user last forced the job's failed allocations to be rescheduled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub forced: Option<Stamp>,
    /// The versions whose deployment succeeded, or that a user has called stable.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) stable: BTreeSet<Revision>,
    /// Allocations of versions before this one are replaced, even if nothing differs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub redeployed: Option<Revision>,
    /// Whether the current version is a revert to a stable one, and so has no canaries and no `after` to wait for.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub returns_to_stable: bool,
    /// What the dispatch set, if this is a dispatched job. It outlasts an edit of the parent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) overrides: Option<Box<DispatchOverrides>>,
    /// Allocation counts by group. Allocations that have ended stay counted after they are collected.
    pub counts: BTreeMap<Arc<str>, Counts>,
    pub backlog: Backlog,
    /// What keeps the current version from starting.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gate: Option<LaunchGate>,
    /// While there is a gate, the version that was running before, if any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub released: Option<Revision>,
    /// `None` unless the job is periodic or parameterized.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub launches: Option<Box<Launches>>,
    /// Whether the job has changed in a way that no plan has handled yet.
    pub unplanned: bool,
    /// When the job was last submitted while new, dead or stopped. This is its age in the scheduler's queue.
    pub wanted_since: Index,
    /// For each group, the earliest version that runs the same thing as now. Only results from that version on count.
    alike_since: BTreeMap<Arc<str>, Revision>,
    /// The work that had succeeded when the job was last collected, whose allocations are gone.
    #[serde(default, skip_serializing_if = "Finished::is_empty")]
    pub(crate) finished: Finished,
    /// How many allocations have failed or been lost, and have no replacement.
    #[serde(rename = "unmended")]
    unreplaced: u32,
    /// Whether the job was stopped before it had ended.
    interrupted: bool,
    /// How the unreplaced allocations ended, once the job is dead.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) failure: Option<Outcome>,
    /// Whether the current version was stored stopped.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) never_started: bool,
    pub created: Stamp,
    /// The latest change to the job, or to any of its allocations or evaluations.
    pub modified: Stamp,
}

/// How many of a group's allocations have each status.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub starting: u32,
    pub running: u32,
    pub unknown: u32,
    pub complete: u32,
    pub failed: u32,
    pub lost: u32,
}

impl Counts {
    fn of(&mut self, status: AllocStatus) -> &mut u32 {
        match status {
            AllocStatus::Pending => &mut self.starting,
            AllocStatus::Running => &mut self.running,
            AllocStatus::Unknown => &mut self.unknown,
            AllocStatus::Complete => &mut self.complete,
            AllocStatus::Failed => &mut self.failed,
            AllocStatus::Lost => &mut self.lost,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum JobStatus {
    /// No task is running, but one should be.
    Pending,
    Running,
    Dead,
}

impl JobRecord {
    pub fn job(&self) -> &Arc<Job> {
        &self.current.job
    }

    /// Whether `alloc` is this job's, rather than left over from a purged job of the same name.
    pub fn owns(&self, alloc: &Alloc) -> bool {
        alloc.created.index > self.created.index
    }

    pub fn status(&self) -> JobStatus {
        let any = |has: fn(&Counts) -> bool| self.counts.values().any(has);
        let to_place = !self.backlog.unplaced.is_empty() || self.backlog.retry_at.is_some() || self.backlog.deferred;
        let is_active_parent = self.launches.is_some() && !self.current.stopped;
        if any(|counts| counts.running > 0) || is_active_parent {
            JobStatus::Running
        } else if self.unplanned
            || self.gate.is_some()
            || to_place
            || any(|counts| counts.starting + counts.unknown > 0)
        {
            JobStatus::Pending
        } else {
            JobStatus::Dead
        }
    }

    /// The job's outcome, if it is batch work that has ended.
    pub fn outcome(&self) -> Option<Outcome> {
        let is_work = self.job().kind.is_batch() && self.launches.is_none() && !self.never_started;
        (is_work && self.status() == JobStatus::Dead).then_some(match self {
            Self { interrupted: true, .. } => Outcome::Interrupted,
            Self { unreplaced: 0, .. } => Outcome::Succeeded,
            _ => self.failure.unwrap_or(Outcome::Failed),
        })
    }

    pub(crate) fn has_failed_allocs(&self) -> bool {
        self.unreplaced > 0
    }

    pub fn is_stable(&self, revision: Revision) -> bool {
        self.stable.contains(&revision)
    }

    /// Whether an allocation has failed, and will not be replaced.
    pub(crate) fn has_abandoned_alloc(&self) -> bool {
        self.unreplaced > 0 && !self.unplanned && self.backlog.unplaced.is_empty() && self.backlog.retry_at.is_none()
    }

    /// Marks every allocation for replacement by the current version, which none runs yet.
    pub(crate) fn redeploy(&mut self) {
        let current = self.current.revision();
        for since in self.alike_since.values_mut() {
            *since = current;
        }
        self.redeployed = Some(current);
        self.unreplaced = 0;
        self.finished.clear();
    }

    /// Whether `alloc` has failed or been lost, and nothing has replaced it.
    pub fn is_unreplaced_failure(&self, alloc: &Alloc) -> bool {
        let ended_badly = matches!(alloc.progress.status, AllocStatus::Failed | AllocStatus::Lost);
        let wanted = |group: &Group| alloc.index < group.count;
        ended_badly && self.is_latest_for_index(alloc) && self.job().group(&alloc.group).is_some_and(wanted)
    }

    /// Whether `alloc` runs what its group runs now: since its version there has been no destructive update, and no
    /// stop.
    pub fn is_alike(&self, alloc: &Alloc) -> bool {
        self.alike_since.get(&alloc.group).is_some_and(|&since| alloc.revision >= since)
    }

    /// Whether `alloc` is the one whose end decides what happens to its index.
    pub(crate) fn is_latest_for_index(&self, alloc: &Alloc) -> bool {
        let withdrawn =
            matches!(alloc.stop, Some(StopCause::NotNeeded | StopCause::NoLongerMatches | StopCause::Duplicate));
        alloc.next.is_none() && self.is_alike(alloc) && (!withdrawn || alloc.has_succeeded())
    }

    /// Makes `version` the current one. The caller must recount `unreplaced`.
    fn advance(&mut self, version: Arc<JobVersion>) {
        let was_dead = self.status() == JobStatus::Dead;
        let old = std::mem::replace(&mut self.current, version.clone());
        self.earlier.insert(0, old.revision());
        let mut older = self.earlier.split_off(self.earlier.len().min(HISTORY_MAX - 1));
        older.retain(|revision| self.tags.contains_key(revision) || self.stable.last() == Some(revision));
        self.earlier.append(&mut older);
        self.stable.retain(|revision| self.earlier.contains(revision));
        self.interrupted = version.stopped && !was_dead;
        self.returns_to_stable = false;
        if was_dead || old.stopped {
            self.wanted_since = version.submitted.index;
        }
        let same_work = |group: &str| !old.stopped && change(&old.job, &version.job, group) != Edit::Replace;
        let since = |group: &Group| {
            let kept = self.alike_since.get(group.name.as_str()).filter(|_| same_work(&group.name));
            (group.name.as_str().into(), kept.copied().unwrap_or(version.revision()))
        };
        self.alike_since = version.job.groups.iter().map(since).collect();
        let finished = std::mem::take(&mut self.finished);
        self.keep_finished(finished);
    }

    /// Updates the counts as an allocation changes from `before` to `after`. A count that would go below zero stays at
    /// zero, and is reported.
    pub(crate) fn count(&mut self, before: Option<&Alloc>, after: &Alloc) -> Result<(), Violation> {
        let was_unreplaced = before.is_some_and(|before| self.is_unreplaced_failure(before));
        let unreplaced = self.unreplaced + u32::from(self.is_unreplaced_failure(after));
        let mut was_counted = unreplaced >= was_unreplaced.into();
        self.unreplaced = unreplaced.saturating_sub(was_unreplaced.into());
        let counts = self.counts.entry(after.group.clone()).or_default();
        if let Some(before) = before {
            let count = counts.of(before.progress.status);
            was_counted &= *count > 0;
            *count = count.saturating_sub(1);
        }
        *counts.of(after.progress.status) += 1;
        if was_counted { Ok(()) } else { Err(Violation::Uncounted(after.id)) }
    }
}

impl State {
    pub fn job(&self, key: &JobKey) -> Option<&Arc<JobRecord>> {
        self.jobs.records.get(key)
    }

    /// Every job, by namespace and then id.
    pub fn jobs(&self) -> impl Iterator<Item = (&JobKey, &Arc<JobRecord>)> {
        self.jobs.records.iter()
    }

    /// The jobs from `first` on, in the same order.
    pub fn jobs_from(&self, first: JobKey) -> impl Iterator<Item = (&JobKey, &Arc<JobRecord>)> {
        self.jobs.records.range(first..)
    }

    /// A version is kept for as long as a job's history or any allocation refers to it.
    pub fn version(&self, revision: Revision) -> Option<&Arc<JobVersion>> {
        self.jobs.versions.get(&revision)
    }

    /// Whether a collected job has left claims or a result, which stopping or purging it would change.
    pub fn has_remains(&self, key: &JobKey) -> bool {
        self.has_volume_records() && (self.remembered(key).is_some() || self.claims_of_job(key).next().is_some())
    }

    /// Checks that `job` can be stored as a new version. `expected` is the revision that it must replace, 0 meaning
    /// none.
    pub(crate) fn check_submission(&self, job: &Job, expected: Option<Index>) -> Result<(), Rejection> {
        let current = self.job(&job.key()).map(|record| &record.current);
        Rejection::unless_index(expected, current.map_or(Index(0), |current| current.submitted.index))?;
        self.check_namespace(job)?;
        if self.pool(&job.node_pool).is_none() {
            return Err(Rejection::NoSuchPool(job.node_pool.clone()));
        }
        self.check_renames(job)?;
        match current.map(|current| current.job.kind).filter(|&old| old != job.kind) {
            Some(old) => {
                Err(Rejection::KindChanged { job: job.key(), old: old.to_string(), new: job.kind.to_string() })
            }
            None => self.check_batch(job),
        }
    }

    /// A job's versions, newest first.
    pub fn history<'a>(&'a self, record: &'a JobRecord) -> impl Iterator<Item = &'a Arc<JobVersion>> {
        std::iter::once(&record.current).chain(record.earlier.iter().filter_map(|&revision| self.version(revision)))
    }
}

impl Txn<'_> {
    pub(crate) fn register_job(
        &mut self,
        job: &Arc<Job>,
        source: &Option<Arc<Submission>>,
        expected: Option<Index>,
        eval: EvalId,
    ) -> Result<(), Rejection> {
        let key = job.key();
        self.state.check_submission(job, expected)?;
        match self.state.job(&key).map(|record| &record.current) {
            Some(current) if !current.stopped && current.job == *job => self.keep_source(&key, source),
            _ => self.add_version(&key, job.clone(), source.clone(), false),
        }
        self.open_eval(eval, &key, Trigger::JobRegister);
        Ok(())
    }

    pub(crate) fn store_job(
        &mut self,
        job: &Arc<Job>,
        source: &Option<Arc<Submission>>,
        expected: Option<Index>,
        eval: EvalId,
    ) -> Result<(), Rejection> {
        let key = job.key();
        if self.state.job(&key).is_some_and(|record| !record.current.stopped) {
            return Err(Rejection::NotStopped(key));
        }
        // Run all the checks of a normal registration, on a scratch state.
        let register = crate::Command::RegisterJob { job: job.clone(), source: None, expected, eval };
        self.state.clone().apply(self.now.at, &register)?;
        self.add_version(&key, job.clone(), source.clone(), true);
        self.stop_job(&key, false, false, eval)
    }

    pub(crate) fn evaluate(&mut self, key: &JobKey, force_reschedule: bool, eval: EvalId) -> Result<(), Rejection> {
        if self.state.job(key).ok_or_else(|| Rejection::NoSuchJob(key.clone()))?.current.stopped {
            return Err(Rejection::Stopped(key.clone()));
        }
        let now = self.now;
        if let Some(record) = self.touch_job(key).filter(|_| force_reschedule) {
            record.forced = Some(now);
        }
        self.open_eval(eval, key, Trigger::JobRegister);
        Ok(())
    }

    pub(crate) fn stop_job(
        &mut self,
        key: &JobKey,
        purge: bool,
        skip_delays: bool,
        eval: EvalId,
    ) -> Result<(), Rejection> {
        if self.state.job(key).is_none() && self.state.has_remains(key) {
            self.stop_collected_job(key, purge);
            return Ok(());
        }
        let current = self.state.job(key).ok_or_else(|| Rejection::NoSuchJob(key.clone()))?.current.clone();
        if !current.stopped {
            self.add_version(key, current.job.clone(), current.source.clone(), true);
        }
        // Stop the allocations here and not in a plan, so that they stop even if the job is submitted again at once.
        let unended: Vec<_> =
            self.state.allocs_of_job(key).filter(|alloc| !alloc.has_ended()).map(|alloc| alloc.id).collect();
        for alloc in unended {
            self.stop_for_user(alloc, StopCause::JobStopped, skip_delays);
        }
        self.open_eval(eval, key, Trigger::JobDeregister);
        self.close_evals(key, &Backlog::default());
        if purge {
            self.remove_job(key);
            self.end_claims_of(key);
        }
        Ok(())
    }

    /// Stops a job that has been collected, with the same effect on later submissions as stopping it earlier.
    fn stop_collected_job(&mut self, key: &JobKey, purge: bool) {
        if purge {
            self.forget(key);
            self.end_claims_of(key);
        } else {
            self.forget_finished_work(key);
        }
    }

    pub(crate) fn remove_job(&mut self, key: &JobKey) {
        self.update_scaling(key, None, None);
        self.detach_from_parent(key);
        if let Some(record) = self.state.jobs.records.remove(key) {
            self.emit(EventKind::JobRemoved, EventSubject::Job(record));
        }
        self.state.jobs.modified = self.now.index;
        self.changes.push(Change::Job(key.clone()));
    }

    /// The record of a job, marked as modified.
    pub(crate) fn touch_job(&mut self, key: &JobKey) -> Option<&mut JobRecord> {
        self.watch_job(key);
        let record = Arc::make_mut(self.state.jobs.records.get_mut(key)?);
        record.modified = self.now;
        self.state.jobs.modified = self.now.index;
        Some(record)
    }

    pub(crate) fn mark_unplanned(&mut self, key: &JobKey) {
        if let Some(record) = self.touch_job(key) {
            record.unplanned = true;
        }
    }

    pub(crate) fn add_version(&mut self, key: &JobKey, job: Arc<Job>, source: Option<Arc<Submission>>, stopped: bool) {
        let origin = self.state.job(key).and_then(|record| record.current.origin.clone());
        self.add_version_from(origin, key, job, source, stopped);
    }

    pub(crate) fn add_version_from(
        &mut self,
        origin: Option<Arc<Origin>>,
        key: &JobKey,
        job: Arc<Job>,
        source: Option<Arc<Submission>>,
        stopped: bool,
    ) {
        self.cancel_deployment(key, stopped);
        let now = self.now;
        let number = self.state.job(key).map_or(0, |record| record.current.number + 1);
        let version = Arc::new(JobVersion {
            job,
            number,
            stopped,
            source,
            submitted: now,
            origin,
            submitter: self.author.clone(),
        });
        self.state.jobs.versions.insert(version.revision(), version.clone());
        let old = self.state.job(key).map(|record| record.current.clone());
        self.update_scaling(key, old.as_deref(), Some(&version));
        self.follow_renamed_groups(&version.job, old.as_ref().map(|old| &*old.job));
        if let Some(record) = self.touch_job(key) {
            record.advance(version);
            self.update_batch_state(key, old.as_deref());
            return self.recount_unreplaced(key);
        }
        let record = JobRecord {
            wanted_since: now.index,
            alike_since: version
                .job
                .groups
                .iter()
                .map(|group| (group.name.as_str().into(), version.revision()))
                .collect(),
            interrupted: false,
            failure: None,
            never_started: false,
            gate: None,
            released: None,
            launches: None,
            current: version,
            earlier: Vec::new(),
            stable: BTreeSet::new(),
            redeployed: None,
            returns_to_stable: false,
            overrides: None,
            tags: BTreeMap::new(),
            forced: None,
            counts: BTreeMap::new(),
            backlog: Backlog::default(),
            unplanned: true,
            finished: Finished::new(),
            unreplaced: 0,
            created: now,
            modified: now,
        };
        self.state.jobs.records.insert(key.clone(), Arc::new(record));
        self.update_batch_state(key, None);
    }

    fn recount_unreplaced(&mut self, key: &JobKey) {
        let Some(record) = self.state.job(key) else { return };
        let unreplaced =
            self.state.allocs_of_job(key).map(|alloc| u32::from(record.is_unreplaced_failure(alloc))).sum();
        if let Some(record) = self.touch_job(key) {
            record.unreplaced = unreplaced;
        }
    }

    /// Stores the new source of an unchanged job. That makes no version, but its rules may now be on other lines.
    fn keep_source(&mut self, key: &JobKey, source: &Option<Arc<Submission>>) {
        if let Some(record) = self.touch_job(key).filter(|_| source.is_some()) {
            Arc::make_mut(&mut record.current).source = source.clone();
            let version = record.current.clone();
            self.state.jobs.versions.insert(version.revision(), version);
        }
    }
}
