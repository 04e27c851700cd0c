//! The full explanation of one job: what runs, what does not, and why.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::text::{Count, counted, listed, one_line, wait};
use super::{
    Condition, DataNote, DependencyChain, DrainBlocker, NearMiss, NodeRef, ParentStatus, Queued, UnmetCondition,
    Unplaced,
};
use crate::alloc::StopCause;
use crate::alloc::event::TaskEventKind;
use crate::alloc::input_wait::InputWait;
use crate::alloc::progress::StartBlocker;
use crate::alloc::service::UnhealthyReason;
use crate::deployment::Deployment;
use crate::job::UnitStatus;
use crate::{AllocId, JobKey};

/// The answer to `drover why`. Its `Display` is the text that users see.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Why {
    pub job: JobKey,
    /// A bug that keeps the scheduler from handling the job. It is a field, and not an [`Obstacle`], so that an older
    /// command line can still read the rest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fault: Option<SchedulerFault>,
    /// What holds back the job as a whole.
    pub obstacle: Option<Obstacle>,
    /// The rule of its namespace that the job breaks, because the rule changed after the job was submitted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub violation: Option<String>,
    pub groups: Vec<GroupWhy>,
    /// The deployment of the current version, until that has succeeded.
    #[serde(default)]
    pub rollout: Option<Box<Deployment>>,
}

/// A bug in drover that one job triggers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum SchedulerFault {
    /// The leader failed to plan the job, and skips it until it changes or this time has passed.
    SetAside { retry_in: Duration },
    /// Explaining the job failed, so only its stored counts are shown.
    Unexplained,
}

/// What holds back a job as a whole.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Obstacle {
    NoSuchJob,
    Stopped,
    /// The job is a fleet unit that is submitted, but not loaded or started.
    Inactive,
    SchedulerPaused,
    /// The current version waits for the jobs in its `after` blocks.
    After(Box<DependencyChain>),
    Queued(Queued),
    /// The job only launches others.
    Parent(Box<ParentStatus>),
}

/// The explanation of one group.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GroupWhy {
    pub name: Arc<str>,
    pub wanted: u32,
    /// Allocations that have a node, or have run on one.
    pub placed: u32,
    pub running: u32,
    pub succeeded: u32,
    /// Running allocations of an earlier version, which have yet to be replaced.
    pub outdated: u32,
    /// Live allocations with a service that could not be registered.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub unregistered: u32,
    /// Running allocations whose node has yet to say whether one of their services could be registered.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub registering: u32,
    /// Live allocations with a template that can no longer be rendered.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub with_stale_templates: u32,
    /// Why allocations have no node, including those that should move and have nowhere to go.
    pub unplaced: Option<Unplaced>,
    /// The node that is reserved for this job until the batch work there has ended.
    pub reserved: Option<NodeRef>,
    /// The rules that the nodes of the running allocations meet.
    pub rules: Vec<Condition>,
    /// Some of the group's allocations, the unhealthy ones first.
    #[serde(rename = "copies")]
    pub allocs: Vec<AllocWhy>,
    /// How many more there are.
    pub unlisted: u32,
    /// The conditions that the node which was asked about fails. If there are none, it could take an allocation.
    pub node: Option<NearMiss>,
    /// What allocations wait for because of their data, beyond what `unplaced` says, and what data was left behind.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub data: Vec<DataNote>,
}

fn is_zero(count: &u32) -> bool {
    *count == 0
}

/// The explanation of one allocation.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AllocWhy {
    pub alloc: AllocId,
    /// As in `web.api[2]`.
    pub name: String,
    pub node: NodeRef,
    #[serde(rename = "standing")]
    pub condition: AllocCondition,
    #[serde(rename = "outlook")]
    pub replacement_blocker: Option<ReplacementBlocker>,
    /// Why the allocation's services are not in service discovery.
    #[serde(rename = "ailments", default)]
    pub unhealthy_reasons: Vec<UnhealthyReason>,
    /// A sentence for each template that can no longer be rendered.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stale_templates: Vec<String>,
    /// The images that its replacement waits for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prefetch: Option<crate::prefetch::PrefetchWhy>,
}

/// The current condition of one allocation.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum AllocCondition {
    /// `preferred` describes the affinities that the node meets, and its value in each spread.
    Running {
        preferred: Vec<String>,
    },
    /// The allocation runs on a node that no longer meets a rule.
    Misplaced {
        broken: UnmetCondition,
        stays: MoveBlocker,
    },
    Succeeded,
    Starting,
    /// A fleet unit that is loaded on its node, and is not active.
    Unit(UnitStatus),
    /// The allocation starts once the one that it replaces has ended.
    AwaitsPrevious(AllocId),
    #[serde(rename = "Held")]
    StartBlocked(StartBlocker),
    /// The allocation waits for template inputs, and holds no resources for the waiting tasks.
    Parked(InputWait),
    /// A task has failed, and its node will start it again.
    Restarting(TaskFailure),
    /// `retry_in` is `None` once `reschedule` allows no more attempts.
    Failed {
        failure: Option<TaskFailure>,
        retry_in: Option<Duration>,
        /// The allocation ran past `max_run_duration`, so it is not rescheduled.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        timed_out: bool,
    },
    /// The node is down, and the allocation may still be running.
    Unknown,
    /// The servers stopped the allocation, and nothing has replaced it yet.
    Stopped(StopCause),
}

/// Why an allocation that should be replaced has not been.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ReplacementBlocker {
    /// The allocation is outdated, and the current version fits on no node.
    #[serde(rename = "OutdatedWithoutRoom")]
    OutdatedUnplaceable,
    /// The allocation is outdated, and `update` limits how many are replaced at a time.
    OutdatedInTurn,
    /// The allocation is outdated, and the rollout is paused, has failed or waits for a promotion.
    OutdatedAndHeld,
    /// The allocation's templates have changed, and `update` limits how many restart at a time.
    RestartsInTurn,
    /// The allocation is a canary of the current version.
    Canary,
    /// The node is down, and the job forbids a replacement that might run at the same time.
    NotReplaced,
    /// Batch work was interrupted, and its `reschedule` allows no second run.
    NotRunAgain,
    /// The allocation was given up, but may still be running. It is replaced once it has ended, or after this long.
    Deferred(Option<Duration>),
    /// The node is draining.
    Leaving(DrainBlocker),
}

/// Why an allocation is still on a node that breaks a rule.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum MoveBlocker {
    Finishing,
    HasData,
    NowhereToGo,
    MovesInTurn,
    /// A system job's allocation is stopped, not moved.
    StopsInTurn,
}

/// An allocation whose node would no longer meet a rule.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Displaced {
    pub alloc: AllocId,
    pub name: String,
    pub broken: UnmetCondition,
    pub stays: MoveBlocker,
    /// Whether the allocation is stopped at once, as a unit is. It is a field, and not a [`MoveBlocker`], so that an
    /// older command line can still read the rest.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stops_now: bool,
}

/// The last thing that went wrong with a task.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TaskFailure {
    pub task: Arc<str>,
    #[serde(rename = "what")]
    pub event: TaskEventKind,
    pub restarts: u32,
}

impl Why {
    /// Whether every allocation runs the current version, or has succeeded.
    pub fn all_running(&self) -> bool {
        match &self.obstacle {
            _ if self.fault.is_some() => false,
            None | Some(Obstacle::SchedulerPaused) => self.groups.iter().all(GroupWhy::all_running),
            Some(Obstacle::Parent(parent)) => parent.is_healthy(),
            Some(_) => false,
        }
    }

    /// Whether there is nothing for an operator to do, which is when `drover why` exits 0.
    pub fn is_healthy(&self) -> bool {
        self.all_running() && self.violation.is_none() && !self.groups.iter().any(GroupWhy::is_degraded)
    }

    /// Whether something holds back the job as a whole, which the text then starts with.
    pub fn is_held_back(&self) -> bool {
        self.fault.is_some() || self.obstacle.is_some() || self.violation.is_some()
    }

    /// The explanation that this one leads to: of a parent's latest run, or of the root of a chain of `after` blocks.
    pub fn root(&self) -> &Self {
        let next = match &self.obstacle {
            Some(Obstacle::After(chain)) => chain.root.as_ref(),
            Some(Obstacle::Parent(parent)) => parent.run.as_ref(),
            _ => None,
        };
        next.map_or(self, Self::root)
    }

    /// The tasks whose last lines of output belong under the text.
    pub fn failures(&self) -> impl Iterator<Item = (&AllocWhy, &TaskFailure)> {
        let copies = || self.groups.iter().flat_map(|group| &group.allocs);
        let at_fault = self.rollout.iter().filter_map(|rollout| rollout.failure()).flat_map(|failure| &failure.allocs);
        let gone = at_fault.filter(move |past| copies().all(|entry| entry.alloc != past.alloc));
        copies().chain(gone).filter_map(|entry| Some((entry, entry.condition.failure()?)))
    }
}

impl AllocCondition {
    /// How an entry of `preferred` starts if it is about a spread.
    pub const SPREAD: &str = "its spread over";

    pub fn failure(&self) -> Option<&TaskFailure> {
        match self {
            Self::Restarting(failure) | Self::Failed { failure: Some(failure), .. } => Some(failure),
            _ => None,
        }
    }
}

impl GroupWhy {
    pub fn all_running(&self) -> bool {
        self.running + self.succeeded >= self.wanted && self.outdated == 0
    }

    /// Whether an allocation runs without something that its job asks for, or its replacement cannot get an image.
    pub fn is_degraded(&self) -> bool {
        let lacks_an_image =
            self.allocs.iter().flat_map(|alloc| &alloc.prefetch).any(|fetch| fetch.status.is_failure());
        self.unregistered > 0 || self.with_stale_templates > 0 || lacks_an_image
    }

    /// What follows the group's name, as in `is running: 2 of 2 copies.`
    pub fn headline(&self) -> String {
        let of_wanted = |count: u32| format!("{} of {}", Count(count), counted(self.wanted, "copy", "copies"));
        let fine = self.running + self.succeeded;
        if self.wanted == 0 {
            "wants no copies.".into()
        } else if self.succeeded >= self.wanted {
            format!("has finished: {} succeeded.", of_wanted(self.succeeded))
        } else if self.outdated > 0 {
            format!("is not up to date: {} still on an earlier version.", of_wanted(self.outdated))
        } else if self.all_running() && self.succeeded == 0 {
            format!("is running: {}.", of_wanted(self.running))
        } else if self.all_running() {
            format!("is running: {}, and {} succeeded.", of_wanted(self.running), Count(self.succeeded))
        } else {
            let summary = if self.running == 0 { "is not running" } else { "is partly running" };
            let running = (self.placed > fine).then(|| format!(", {} running", Count(self.running)));
            format!("{summary}: {} placed{}.", of_wanted(self.placed), running.unwrap_or_default())
        }
    }

    fn paragraphs(&self, subject: &str) -> Vec<String> {
        let mut paragraphs = vec![format!("{subject} {}", self.headline())];
        if let Some(unplaced) = &self.unplaced {
            let moving = if self.all_running() { " Not every copy can move where it should." } else { "" };
            paragraphs[0] += &format!("{moving} {}", unplaced.to_string().trim_end());
        }
        if let Some(node) = &self.reserved {
            let node = one_line(&node.name);
            paragraphs.push(format!("Newer work stays off {node}, where it will fit once batch work has ended."));
        }
        if !self.allocs.is_empty() {
            let more = (self.unlisted > 0).then(|| format!("  and {} more", Count(self.unlisted)));
            let lines: Vec<_> = self.allocs.iter().map(|entry| format!("  {entry}")).chain(more).collect();
            paragraphs.push(lines.join("\n"));
        }
        paragraphs.extend(self.data.iter().map(one_line));
        // Allocations of an earlier version were placed under other rules.
        if self.outdated == 0
            && self.allocs.iter().any(|entry| matches!(entry.condition, AllocCondition::Running { .. }))
        {
            let rules = one_line(listed(&self.rules, "and"));
            paragraphs.push(format!("Its nodes were chosen among those that had room and passed its rules: {rules}."));
        }
        paragraphs.extend(self.node.as_ref().map(NearMiss::to_string));
        paragraphs
    }
}

impl fmt::Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let job = &self.job;
        let fault = self.fault.map(|fault| match fault {
            SchedulerFault::SetAside { retry_in } => format!(
                "The scheduler failed on {job}, which is a bug in drover: the leader's log says where. Its allocations \
                 keep running, but none is placed, replaced or moved until the job changes, or is tried again in {}. \
                 Other jobs are not affected.",
                wait(retry_in)
            ),
            SchedulerFault::Unexplained => {
                format!("The scheduler failed to explain {job}, which is a bug in drover: the server's log says where.")
            }
        });
        let obstacle = self.obstacle.as_ref().map(|obstacle| match obstacle {
            Obstacle::NoSuchJob => format!("There is no job {job}."),
            Obstacle::Stopped => format!("{job} is not running: it was stopped. `drover job run` starts it again."),
            Obstacle::Inactive => format!("{job} is not running: it is inactive. `drover fleet start` starts it."),
            Obstacle::After(chain) => chain.describe(job),
            Obstacle::Queued(queued) => queued.describe(job),
            Obstacle::Parent(parent) => parent.describe(job),
            Obstacle::SchedulerPaused => "The scheduler is paused, so nothing is placed. To resume it, run \
                `drover operator scheduler set-config -pause-eval-broker=false`."
                .to_owned(),
        });
        let violation = self.violation.as_ref().map(|rule| {
            format!(
                "{job} would now be refused: {}. Its allocations keep running, and are still replaced. Change the job or \
                 the namespace, or stop the job.",
                one_line(rule)
            )
        });
        let groups = self.groups.iter().flat_map(|group| match self.groups.len() {
            1 => group.paragraphs(&job.to_string()),
            _ => group.paragraphs(&format!("Group {} of {job}", group.name)),
        });
        let rollout = self.rollout.as_ref().map(ToString::to_string);
        let paragraphs: Vec<_> =
            [fault, obstacle, violation].into_iter().flatten().chain(groups).chain(rollout).collect();
        f.write_str(&paragraphs.join("\n\n"))
    }
}

impl fmt::Display for NearMiss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.unmet.is_empty() {
            return write!(f, "{} meets every rule, and has room for a copy.", one_line(&self.node.name));
        }
        write!(f, "{} cannot take a new copy. It fails on:", one_line(&self.node.name))?;
        self.unmet.iter().try_for_each(|unmet| write!(f, "\n  {}", one_line(unmet)))
    }
}

impl fmt::Display for AllocWhy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, alloc, node, condition: standing, .. } = self;
        f.write_str(&one_line(format_args!("{name} ({}) on {} {standing}", alloc.short(), node.name)))?;
        self.replacement_blocker.iter().try_for_each(|outlook| write!(f, " {outlook}"))?;
        self.prefetch.iter().try_for_each(|prefetch| write!(f, "\n    {}", one_line(prefetch)))?;
        self.unhealthy_reasons.iter().try_for_each(|reason| write!(f, "\n    {}", one_line(reason)))?;
        self.stale_templates.iter().try_for_each(|problem| write!(f, "\n    {}", one_line(problem)))
    }
}

impl fmt::Display for AllocCondition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Running { preferred } if preferred.is_empty() => f.write_str("is running."),
            Self::Running { preferred } => write!(f, "is running, chosen for {}.", listed(preferred, "and")),
            Self::Misplaced { broken, stays } => {
                write!(f, "is running, but the node no longer meets {broken}. {stays}")
            }
            Self::Succeeded => f.write_str("has succeeded."),
            Self::Starting => f.write_str("is starting."),
            Self::Unit(status) => write!(f, "is {status}."),
            Self::AwaitsPrevious(previous) => write!(f, "starts once {} has stopped.", previous.short()),
            Self::StartBlocked(blocker) => write!(f, "cannot start: {blocker}."),
            Self::Parked(input_wait) => write!(f, "{input_wait}."),
            Self::Restarting(failure) => write!(f, "is restarting. {failure}"),
            Self::Failed { failure, retry_in, timed_out } => {
                f.write_str("has failed.")?;
                failure.iter().try_for_each(|failure| write!(f, " {failure}"))?;
                match retry_in {
                    Some(Duration::ZERO) => f.write_str(" It is due to be placed again."),
                    Some(delay) => write!(f, " It is placed again in {}.", wait(*delay)),
                    None if *timed_out => f.write_str(" Work that timed out is not run again."),
                    None => f.write_str(" No `reschedule` attempt is left."),
                }
            }
            Self::Unknown => f.write_str("is out of touch: its node is down."),
            Self::Stopped(cause) => write!(f, "was stopped: {cause}."),
        }
    }
}

impl fmt::Display for ReplacementBlocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OutdatedUnplaceable => f.write_str("It is of an earlier version."),
            Self::OutdatedInTurn => {
                f.write_str("It is of an earlier version, and waits for the new copies to become healthy.")
            }
            Self::OutdatedAndHeld => f.write_str("It stays on an earlier version while the rollout is held."),
            Self::RestartsInTurn => {
                f.write_str("Its files have changed, and it restarts once the copies that went before are healthy.")
            }
            Self::Canary => f.write_str("It is a canary."),
            Self::NotRunAgain => f.write_str("Its `reschedule` block keeps it from running again."),
            Self::NotReplaced => f.write_str(
                "Its `disconnect` or `reschedule` block keeps it from being replaced. `drover alloc stop` gives it up.",
            ),
            Self::Leaving(blocker) => write!(f, "Its node is draining, and it {blocker}."),
            Self::Deferred(limit) => {
                f.write_str("It is placed again once it has surely ended")?;
                limit.iter().try_for_each(|limit| write!(f, ", in {} at the latest", wait(*limit)))?;
                f.write_str(".")
            }
        }
    }
}

impl fmt::Display for MoveBlocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Finishing => "Batch work is left to finish.",
            Self::HasData => "It stays with its data.",
            Self::NowhereToGo => "It has nowhere to go.",
            Self::MovesInTurn => "It moves as soon as its `migrate` limits allow.",
            Self::StopsInTurn => "It stops as soon as its `migrate` limits allow.",
        })
    }
}

impl fmt::Display for Displaced {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}) needs {}. ", self.name, self.alloc.short(), one_line(&self.broken.condition))?;
        if self.stops_now { f.write_str("It stops now.") } else { self.stays.fmt(f) }
    }
}

impl fmt::Display for TaskFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.event {
            TaskEventKind::Terminated(exit) => write!(f, "Task {:?} {exit}", self.task)?,
            other => write!(f, "Task {:?}: {}", self.task, other.to_string().trim_end_matches('.'))?,
        }
        match self.restarts {
            0 => f.write_str("."),
            restarts => write!(f, " ({}).", counted(restarts, "restart", "restarts")),
        }
    }
}
