//! Runs the scheduler for the sequencer, and contains its faults.
//!
//! A panic may leave the scheduler's indexes half updated, so it is always rebuilt from the state. A job that it fails
//! on twice is quarantined, since every rebuild would otherwise meet that job again and never reach those behind it.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use drover_model::{JobKey, Timestamp};
use drover_scheduler::{Quarantine, Scheduler, SchedulerPanic};
use drover_state::{Change, Command, State};

use super::LeaderState;
use crate::{Server, report_bug, run_blocking};

/// How long the scheduler is down after a fault that no single job is blamed for. Writes continue meanwhile.
const RESTART_DELAY: Duration = Duration::from_secs(5);

enum Status {
    Running(Box<Scheduler>),
    Stopped { restart_at: Timestamp },
}

pub(super) struct Planner<'a> {
    server: &'a Server,
    leader: &'a LeaderState,
    status: Status,
    quarantine: Quarantine,
}

impl<'a> Planner<'a> {
    pub(super) fn new(server: &'a Server, leader: &'a LeaderState) -> Self {
        let status = Status::Stopped { restart_at: Timestamp(0) };
        Self { server, leader, status, quarantine: Quarantine::default() }
    }

    /// Starts the scheduler if that is due, and requeues the quarantined jobs whose back-off has passed.
    pub(super) fn resume(&mut self, state: &State, now: Timestamp) {
        let due: Vec<_> = self.quarantine.take_due(now).into_iter().map(Change::Job).collect();
        if !due.is_empty() {
            self.publish_quarantine();
            self.with_scheduler(|scheduler| scheduler.observe(state, &due));
        }
        if matches!(self.status, Status::Stopped { restart_at } if restart_at <= now) {
            let seed = self.server.random_bits() as u64;
            let build = || run_blocking(|| Scheduler::with_quarantine(state, seed, &self.quarantine));
            match SchedulerPanic::catch(build) {
                Ok(scheduler) => self.status = Status::Running(Box::new(scheduler)),
                Err(panic) => self.fault(panic.job.as_ref(), &panic),
            }
        }
    }

    /// Passes on the changes of one command. A job that has changed leaves the quarantine.
    pub(super) fn observe(&mut self, state: &State, changes: &[Change]) {
        for change in changes {
            if let Change::Job(job) = change
                && self.quarantine.forget(job)
            {
                self.publish_quarantine();
            }
        }
        self.with_scheduler(|scheduler| scheduler.observe(state, changes));
    }

    pub(super) fn next_command(&mut self, state: &State, now: Timestamp) -> Option<Command> {
        self.with_scheduler(|scheduler| scheduler.next_command(state, now))?
    }

    pub(super) fn next_wake(&self) -> Option<Timestamp> {
        match &self.status {
            Status::Running(scheduler) => scheduler.next_wake().into_iter().chain(self.quarantine.next_retry()).min(),
            Status::Stopped { restart_at } => Some(*restart_at),
        }
    }

    /// Discards the scheduler after a panic, or after a command of its own that could not be applied.
    pub(super) fn fault(&mut self, job: Option<&JobKey>, cause: &dyn Display) {
        let now = self.server.now();
        let Some(job) = job else {
            report_bug(format_args!(
                "the scheduler starts afresh in {RESTART_DELAY:?}, after a fault in drover: {cause}"
            ));
            self.status = Status::Stopped { restart_at: now + RESTART_DELAY };
            return;
        };
        let outcome = if self.quarantine.record_fault(job, now) {
            self.publish_quarantine();
            format!("the job is set aside until it changes, or for {:?}", Quarantine::BACKOFF)
        } else {
            "it is tried once more".to_owned()
        };
        let JobKey { namespace, id } = job;
        report_bug(format_args!(
            "the scheduler failed on job {id:?} in namespace {namespace:?}, which is a bug in drover ({cause}): {outcome}"
        ));
        self.status = Status::Stopped { restart_at: now };
    }

    fn with_scheduler<T>(&mut self, work: impl FnOnce(&mut Scheduler) -> T) -> Option<T> {
        let Status::Running(scheduler) = &mut self.status else { return None };
        SchedulerPanic::catch(|| work(scheduler)).inspect_err(|panic| self.fault(panic.job.as_ref(), panic)).ok()
    }

    fn publish_quarantine(&self) {
        *self.leader.quarantine.lock() = Arc::new(self.quarantine.clone());
    }
}

impl Server {
    /// The jobs that the scheduler has set aside, for [`drover_scheduler::Explainer::set_quarantine`]. Only the leader
    /// has any.
    pub fn quarantine(&self) -> Arc<Quarantine> {
        self.leader_state().map(|leader| leader.quarantine.lock().clone()).unwrap_or_default()
    }
}
