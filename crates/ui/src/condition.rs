//! How a job, allocation or node is doing, in a word and a colour.

use drover_model::alloc::Alloc;
use drover_model::deployment::{Deployment, DeploymentPhase};
use drover_model::job::UnitState;
use drover_model::node::{Node, NodeStatus};
use drover_model::progress::{AllocStatus, StartBlocker};
use drover_model::reason::AllocCondition;
use drover_model::service::{Health, Registration};
use drover_scheduler::reported;
use drover_state::{JobRecord, JobStatus, Outcome, State};

use crate::parts::{Badge, Tone};

/// A job's, in the order in which jobs are listed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Condition {
    /// It is meant to run, and nothing of it does.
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
    /// It waits for another job, or for its turn.
    Queued,
    Running,
    /// It starts runs of itself.
    Ready,
    Succeeded,
    /// It is a unit that is not active, and has not failed.
    Inactive,
    Stopped,
}

/// The conditions that are counted, and filtered for, together.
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
    /// `troubled` are the job's allocations that are [`is_troubled`].
    pub(crate) fn of<'a>(state: &State, record: &JobRecord, mut troubled: impl Iterator<Item = &'a Alloc>) -> Self {
        let (job, copies) = (record.job(), Copies::of_job(record));
        let rollout = state.deployment_for(record.current.revision());
        let rollout_is = |test: fn(&Deployment) -> bool| rollout.is_some_and(|it| test(it));
        let is_short = !job.kind.is_batch() && !record.unplanned && copies.placed() < copies.wanted;
        let mut is_ailing = || troubled.any(|it| record.owns(it) && (it.is_live() || record.is_alike(it)));
        let latest_run =
            record.launches.as_ref().filter(|_| record.current.is_parent()).and_then(|it| it.latest_run()?.outcome);
        match record.outcome() {
            _ if record.current.stopped => Self::Stopped,
            _ if latest_run.is_some_and(|it| matches!(it, Outcome::Failed | Outcome::TimedOut)) => {
                Self::LatestRunFailed
            }
            _ if record.current.is_parent() => Self::Ready,
            Some(Outcome::Succeeded) => Self::Succeeded,
            Some(Outcome::Failed | Outcome::TimedOut) => Self::Failed,
            Some(_) => Self::Stopped,
            None if record.gate.is_some() => Self::Queued,
            None if !record.backlog.unplaced.is_empty() => Self::Unplaced,
            None if rollout_is(|it| matches!(it.phase, DeploymentPhase::Failed(_))) => Self::RolloutFailed,
            None if is_ailing() || (is_short && !rollout_is(Deployment::is_active)) => match copies.running {
                0 => Self::Down,
                _ => Self::Degraded,
            },
            None if rollout_is(|it| it.phase == DeploymentPhase::Paused) => Self::RolloutPaused,
            None if rollout_is(Deployment::awaits_promotion) => Self::AwaitsPromotion,
            None if is_idle_unit(state, record) => Self::Inactive,
            None => match record.status() {
                JobStatus::Pending => Self::Starting,
                JobStatus::Running if rollout_is(|it| it.is_active() && it.version > 0) => Self::Rolling,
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
            Self::Unplaced => (Tone::Wary, "cannot be placed"),
            Self::RolloutFailed => (Tone::Bad, "rollout failed"),
            Self::Degraded => (Tone::Wary, "degraded"),
            Self::AwaitsPromotion => (Tone::Busy, "awaits promotion"),
            Self::RolloutPaused => (Tone::Wary, "rollout paused"),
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

/// A unit's allocation runs for as long as the unit is on its node, whatever the unit does.
fn is_idle_unit(state: &State, record: &JobRecord) -> bool {
    let Some(unit) = &record.job().unit else { return false };
    let has_ended = |alloc: &Alloc| alloc.progress.unit().is_some_and(|it| !it.is_active() && !it.busy);
    let mut live = state.allocs_of_job(&record.job().key()).filter(|alloc| alloc.is_live()).peekable();
    unit.state != UnitState::Launched || (live.peek().is_some() && live.all(|alloc| has_ended(alloc)))
}

/// How many copies of a group, or of a job, stand in each way.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Copies {
    pub wanted: u32,
    pub running: u32,
    pub starting: u32,
    pub unknown: u32,
    pub unplaced: u32,
    /// Of batch work only.
    pub complete: u32,
}

impl Copies {
    pub(crate) fn of_job(record: &JobRecord) -> Self {
        Self::of(record, |_| true)
    }

    pub(crate) fn of(record: &JobRecord, is_counted: impl Fn(&str) -> bool) -> Self {
        let (job, mut copies) = (record.job(), Self::default());
        for (_, counts) in record.counts.iter().filter(|(group, _)| is_counted(group)) {
            copies.running += counts.running;
            copies.starting += counts.starting;
            copies.unknown += counts.unknown;
            copies.complete += if job.kind.is_batch() { counts.complete } else { 0 };
        }
        copies.unplaced = record.backlog.unplaced.iter().filter(|it| is_counted(&it.group)).map(|it| it.copies).sum();
        copies.wanted = match job.kind.is_system() {
            _ if record.current.stopped || record.current.is_parent() => 0,
            true => copies.placed() + copies.unplaced + copies.complete,
            false => job.groups.iter().filter(|group| is_counted(&group.name)).map(|group| group.count).sum(),
        };
        // Earlier runs of the job stay counted.
        copies.complete = copies.complete.min(copies.wanted.saturating_sub(copies.placed() + copies.unplaced));
        copies
    }

    fn placed(self) -> u32 {
        self.running + self.starting + self.unknown
    }
}

/// Whether somebody should look at it.
pub(crate) fn is_troubled(alloc: &Alloc) -> bool {
    alloc.stop.is_none() && alloc.next.is_none() && matches!(of_alloc(alloc).0, Tone::Wary | Tone::Bad)
}

pub(crate) fn of_alloc(alloc: &Alloc) -> Badge {
    let is_unwell = |service: &Registration| service.fault.is_some() || service.health() > Health::Pending;
    match alloc.progress.status {
        AllocStatus::Failed => Badge(Tone::Bad, "failed"),
        AllocStatus::Lost => Badge(Tone::Bad, "lost"),
        AllocStatus::Unknown => Badge(Tone::Wary, "out of touch"),
        AllocStatus::Complete if alloc.stop.is_none() => Badge(Tone::Good, "complete"),
        AllocStatus::Complete => Badge(Tone::Idle, "stopped"),
        _ if alloc.stop.is_some() => Badge(Tone::Idle, "stopping"),
        _ => match (reported(alloc), alloc.progress.unit()) {
            (AllocCondition::Held(StartBlocker::Room { .. }) | AllocCondition::AwaitsPrevious(_), _) => {
                Badge(Tone::Busy, "next in line")
            }
            (AllocCondition::Held(_), _) => Badge(Tone::Wary, "held"),
            (AllocCondition::Parked(_), _) => Badge(Tone::Wary, "lacks an input"),
            (AllocCondition::Restarting(_), _) => Badge(Tone::Bad, "restarting"),
            (_, Some(unit)) if unit.active == "failed" => Badge(Tone::Bad, "failed"),
            (_, Some(unit)) if !unit.is_active() && !unit.busy => Badge(Tone::Idle, "inactive"),
            _ if alloc.progress.services.iter().any(is_unwell) => Badge(Tone::Wary, "unhealthy"),
            (AllocCondition::Running { .. }, _) => Badge(Tone::Good, "running"),
            _ => Badge(Tone::Busy, "starting"),
        },
    }
}

pub(crate) fn of_health(health: Health) -> Badge {
    match health {
        Health::Passing => Badge(Tone::Good, "passing"),
        Health::Pending => Badge(Tone::Busy, "pending"),
        Health::Warning => Badge(Tone::Wary, "warning"),
        Health::Failing => Badge(Tone::Bad, "failing"),
    }
}

/// A node's, in the order in which nodes are listed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fitness {
    Down,
    Draining,
    Ineligible,
    Ready,
}

impl Fitness {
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
            Self::Draining => Badge(Tone::Wary, "draining"),
            Self::Ineligible => Badge(Tone::Wary, "ineligible"),
            Self::Ready => Badge(Tone::Good, "ready"),
        }
    }
}
