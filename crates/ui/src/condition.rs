//! How a job, allocation or node is doing, in a word and a colour.

use drover_model::alloc::Alloc;
use drover_model::alloc::progress::{AllocStatus, StartBlocker};
use drover_model::alloc::service::{Health, Registration};
use drover_model::deployment::{Deployment, DeploymentPhase};
use drover_model::job::UnitState;
use drover_model::node::{Node, NodeStatus};
use drover_model::reason::AllocCondition;
use drover_scheduler::reported;
use drover_state::{JobRecord, JobStatus, Outcome, State};

use crate::badge::{Badge, Tone};

/// How a job is doing, in the order in which jobs are listed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Condition {
    /// The job is meant to run, and none of its allocations does.
    Down,
    Unplaced,
    RolloutFailed,
    Degraded,
    AwaitsPromotion,
    RolloutPaused,
    LatestRunFailed,
    Failed,
    Starting,
    Rolling,
    /// The job waits for another job, or for its parent's `max_concurrent`.
    Queued,
    Running,
    /// A periodic or parameterized job.
    Ready,
    Succeeded,
    /// A unit that is not active, and has not failed.
    Inactive,
    Stopped,
}

/// The groups of conditions that the job list counts and filters by.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Class {
    Attention,
    Active,
    Ended,
}

impl Class {
    pub(crate) const ALL: [Self; 3] = [Self::Attention, Self::Active, Self::Ended];
}

impl Condition {
    /// `troubled` are the job's allocations for which [`is_troubled`] holds.
    pub(crate) fn of<'a>(state: &State, record: &JobRecord, mut troubled: impl Iterator<Item = &'a Alloc>) -> Self {
        let job = record.job();
        let counts = AllocCounts::of_job(record);
        let deployment = state.deployment_for(record.current.revision());
        let deployment_is = |test: fn(&Deployment) -> bool| deployment.is_some_and(|deployment| test(deployment));
        let is_short = !job.kind.is_batch() && !record.unplanned && counts.placed() < counts.wanted;
        let still_matters = |alloc: &Alloc| alloc.is_live() || record.is_alike(alloc);
        let mut has_troubled_alloc = || troubled.any(|alloc| record.owns(alloc) && still_matters(alloc));
        let latest_run = record
            .launches
            .as_ref()
            .filter(|_| record.current.is_parent())
            .and_then(|launches| launches.latest_run()?.outcome);
        let lacks_allocs = is_short && !deployment_is(Deployment::is_active);
        match record.outcome() {
            _ if record.current.stopped => Self::Stopped,
            _ if latest_run.is_some_and(|outcome| matches!(outcome, Outcome::Failed | Outcome::TimedOut)) => {
                Self::LatestRunFailed
            }
            _ if record.current.is_parent() => Self::Ready,
            Some(Outcome::Succeeded) => Self::Succeeded,
            Some(Outcome::Failed | Outcome::TimedOut) => Self::Failed,
            Some(_) => Self::Stopped,
            None if record.gate.is_some() => Self::Queued,
            None if !record.backlog.unplaced.is_empty() => Self::Unplaced,
            None if deployment_is(|deployment| matches!(deployment.phase, DeploymentPhase::Failed(_))) => {
                Self::RolloutFailed
            }
            None if has_troubled_alloc() || lacks_allocs => {
                if counts.running == 0 {
                    Self::Down
                } else {
                    Self::Degraded
                }
            }
            None if deployment_is(|deployment| deployment.phase == DeploymentPhase::Paused) => Self::RolloutPaused,
            None if deployment_is(Deployment::awaits_promotion) => Self::AwaitsPromotion,
            None if is_idle_unit(state, record) => Self::Inactive,
            None => match record.status() {
                JobStatus::Pending => Self::Starting,
                JobStatus::Running if deployment_is(|deployment| deployment.is_active() && deployment.version > 0) => {
                    Self::Rolling
                }
                JobStatus::Running => Self::Running,
                JobStatus::Dead => Self::Inactive,
            },
        }
    }

    /// Whether the job's rollout is all that needs attention.
    pub(crate) fn is_of_rollout(self) -> bool {
        matches!(self, Self::RolloutFailed | Self::AwaitsPromotion | Self::RolloutPaused)
    }

    pub(crate) fn class(self) -> Class {
        match self {
            _ if self <= Self::Failed => Class::Attention,
            _ if self <= Self::Ready => Class::Active,
            _ => Class::Ended,
        }
    }

    pub(crate) fn badge(self, record: &JobRecord) -> Badge {
        let (tone, word) = match self {
            Self::Down => (Tone::Bad, "not running"),
            Self::Unplaced => (Tone::Warning, "cannot be placed"),
            Self::RolloutFailed => (Tone::Bad, "rollout failed"),
            Self::Degraded => (Tone::Warning, "degraded"),
            Self::AwaitsPromotion => (Tone::Busy, "awaits promotion"),
            Self::RolloutPaused => (Tone::Warning, "rollout paused"),
            Self::LatestRunFailed => (Tone::Bad, "latest run failed"),
            Self::Failed if record.outcome() == Some(Outcome::TimedOut) => (Tone::Bad, "timed out"),
            Self::Failed => (Tone::Bad, "failed"),
            Self::Starting => (Tone::Busy, "starting"),
            Self::Rolling => (Tone::Busy, "rolling out"),
            Self::Queued => (Tone::Busy, "waiting"),
            Self::Running => (Tone::Good, "running"),
            Self::Ready if record.current.periodic_schedule().is_some() => (Tone::Good, "scheduled"),
            Self::Ready => (Tone::Good, "ready"),
            Self::Succeeded => (Tone::Good, "succeeded"),
            Self::Inactive => (Tone::Idle, "inactive"),
            Self::Stopped if record.current.stopped => (Tone::Idle, "stopped"),
            Self::Stopped => (Tone::Idle, "interrupted"),
        };
        Badge(tone, word)
    }
}

/// Whether the job is a unit that is not active. Its allocation runs for as long as the unit is loaded, so the
/// allocation's own status does not say.
fn is_idle_unit(state: &State, record: &JobRecord) -> bool {
    let Some(unit) = &record.job().unit else { return false };
    let has_ended = |alloc: &Alloc| alloc.progress.unit().is_some_and(|status| !status.is_active() && !status.busy);
    let mut live = state.allocs_of_job(&record.job().key()).filter(|alloc| alloc.is_live()).peekable();
    let have_all_ended = live.peek().is_some() && live.all(|alloc| has_ended(alloc));
    unit.state != UnitState::Launched || have_all_ended
}

/// How many allocations of a group, or of a job, are in each state.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct AllocCounts {
    pub wanted: u32,
    pub running: u32,
    pub starting: u32,
    pub unknown: u32,
    pub unplaced: u32,
    /// Counted only for batch jobs.
    pub complete: u32,
}

impl AllocCounts {
    pub(crate) fn of_job(record: &JobRecord) -> Self {
        Self::of(record, |_| true)
    }

    pub(crate) fn of(record: &JobRecord, is_counted: impl Fn(&str) -> bool) -> Self {
        let job = record.job();
        let mut counts = Self::default();
        for (_, of_group) in record.counts.iter().filter(|(group, _)| is_counted(group)) {
            counts.running += of_group.running;
            counts.starting += of_group.starting;
            counts.unknown += of_group.unknown;
            counts.complete += if job.kind.is_batch() { of_group.complete } else { 0 };
        }
        counts.unplaced = record
            .backlog
            .unplaced
            .iter()
            .filter(|unplaced| is_counted(&unplaced.group))
            .map(|unplaced| unplaced.count)
            .sum();
        counts.wanted = if record.current.stopped || record.current.is_parent() {
            0
        } else if job.kind.is_system() {
            counts.placed() + counts.unplaced + counts.complete
        } else {
            job.groups.iter().filter(|group| is_counted(&group.name)).map(|group| group.count).sum()
        };
        // The job's counts include earlier runs, so cap them at what this run can still have completed.
        counts.complete = counts.complete.min(counts.wanted.saturating_sub(counts.placed() + counts.unplaced));
        counts
    }

    fn placed(self) -> u32 {
        self.running + self.starting + self.unknown
    }
}

/// Whether the allocation needs attention.
pub(crate) fn is_troubled(alloc: &Alloc) -> bool {
    alloc.stop.is_none() && alloc.next.is_none() && matches!(of_alloc(alloc).0, Tone::Warning | Tone::Bad)
}

pub(crate) fn of_alloc(alloc: &Alloc) -> Badge {
    let is_unhealthy = |service: &Registration| service.error.is_some() || service.health() > Health::Pending;
    match alloc.progress.status {
        AllocStatus::Failed => Badge(Tone::Bad, "failed"),
        AllocStatus::Lost => Badge(Tone::Bad, "lost"),
        AllocStatus::Unknown => Badge(Tone::Warning, "out of touch"),
        AllocStatus::Complete if alloc.stop.is_none() => Badge(Tone::Good, "complete"),
        AllocStatus::Complete => Badge(Tone::Idle, "stopped"),
        _ if alloc.stop.is_some() => Badge(Tone::Idle, "stopping"),
        _ => match (reported(alloc), alloc.progress.unit()) {
            (
                AllocCondition::StartBlocked(StartBlocker::ResourcesHeld { .. }) | AllocCondition::AwaitsPrevious(_),
                _,
            ) => Badge(Tone::Busy, "next in line"),
            (AllocCondition::StartBlocked(_), _) => Badge(Tone::Warning, "held"),
            (AllocCondition::Parked(_), _) => Badge(Tone::Warning, "lacks an input"),
            (AllocCondition::Restarting(_), _) => Badge(Tone::Bad, "restarting"),
            (_, Some(unit)) if unit.active == "failed" => Badge(Tone::Bad, "failed"),
            (_, Some(unit)) if !unit.is_active() && !unit.busy => Badge(Tone::Idle, "inactive"),
            _ if alloc.progress.services.iter().any(is_unhealthy) => Badge(Tone::Warning, "unhealthy"),
            (AllocCondition::Running { .. }, _) => Badge(Tone::Good, "running"),
            _ => Badge(Tone::Busy, "starting"),
        },
    }
}

pub(crate) fn of_health(health: Health) -> Badge {
    match health {
        Health::Passing => Badge(Tone::Good, "passing"),
        Health::Pending => Badge(Tone::Busy, "pending"),
        Health::Warning => Badge(Tone::Warning, "warning"),
        Health::Failing => Badge(Tone::Bad, "failing"),
    }
}

/// How a node is doing, in the order in which nodes are listed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum NodeCondition {
    Down,
    Draining,
    Ineligible,
    Ready,
}

impl NodeCondition {
    pub(crate) fn of(node: &Node) -> Self {
        match node.status {
            NodeStatus::Down => Self::Down,
            _ if node.draining().is_some() => Self::Draining,
            _ if !node.eligible => Self::Ineligible,
            _ => Self::Ready,
        }
    }

    pub(crate) fn badge(self) -> Badge {
        match self {
            Self::Down => Badge(Tone::Bad, "down"),
            Self::Draining => Badge(Tone::Warning, "draining"),
            Self::Ineligible => Badge(Tone::Warning, "ineligible"),
            Self::Ready => Badge(Tone::Good, "ready"),
        }
    }
}
