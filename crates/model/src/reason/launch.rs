//! Explains why a job waits for others, and the status of a periodic or parameterized job.

use std::fmt;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Why;
use super::text::{Count, counted, listed, one_line};
use crate::Timestamp;
use crate::job::{AfterState, SourceLine};
use crate::launch::{Launch, Outcome};

/// The `after` blocks that hold a job, and those that hold the jobs which they name.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DependencyChain {
    pub links: Vec<UnmetDependency>,
    /// How many allocations of earlier versions run meanwhile.
    pub running: u32,
    /// The explanation of a job at the end of the chain: a failed one, if there is any.
    pub root: Option<Why>,
}

/// One `after` block that is not met.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UnmetDependency {
    pub job: Arc<str>,
    pub on: Arc<str>,
    pub state: AfterState,
    pub line: Option<SourceLine>,
    #[serde(rename = "lag")]
    pub actual: DependencyState,
}

/// How a job falls short of what another waits for.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum DependencyState {
    Missing,
    Stopped,
    /// The job has an unmet `after` block of its own.
    Waits,
    Unhealthy {
        passing: u32,
        wanted: u32,
    },
    Unfinished,
    NeverRan,
    /// The job's latest run has not ended.
    Running(Arc<str>),
    /// The job, or its latest `run`, has ended with an outcome that does not meet the dependency.
    Ended {
        outcome: Outcome,
        run: Option<Arc<str>>,
    },
    /// The job is not batch work, so it cannot succeed.
    NeverEnds,
    /// The job only launches others, so it cannot be healthy.
    OnlyLaunches,
}

/// A dispatched job that waits under `max_concurrent`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Queued {
    pub parent: Arc<str>,
    pub limit: u32,
    pub ahead: u32,
}

/// A periodic or parameterized job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ParentStatus {
    pub next: NextLaunch,
    /// The latest launch, whether it ran or was skipped.
    pub latest: Option<Launch>,
    /// The explanation of the latest run, until that is garbage-collected.
    pub run: Option<Why>,
}

/// What makes a parent launch its next run.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum NextLaunch {
    At(Timestamp),
    Dispatch,
    Disabled,
    /// The schedule has no later time.
    Never,
}

impl DependencyState {
    /// Whether the dependency will stay unmet unless somebody acts.
    pub fn is_failure(&self) -> bool {
        matches!(self, Self::Stopped | Self::Ended { .. } | Self::NeverEnds | Self::OnlyLaunches)
    }
}

impl DependencyChain {
    pub fn has_failed(&self) -> bool {
        self.links.iter().any(|link| link.actual.is_failure())
    }

    pub(super) fn describe(&self, job: &impl fmt::Display) -> String {
        let summary = if self.has_failed() { " A dependency has failed." } else { "" };
        let meanwhile = match self.running {
            0 => "it holds no room".into(),
            count => format!("an earlier version goes on, with {}", counted(count, "copy", "copies")),
        };
        let names = one_line(listed(self.direct().map(|link| &link.on), "and"));
        let links: String = self.links.iter().map(|link| format!("\n  {}", one_line(link))).collect();
        let root = self.root.as_ref().map(|root| format!("\n\n{root}")).unwrap_or_default();
        format!(
            "{job} waits for {names}.{summary}{links}\nIt starts by itself once that changes. Until then {meanwhile}.{root}"
        )
    }

    /// The job's own `after` blocks, without those of its dependencies.
    pub fn direct(&self) -> impl Iterator<Item = &UnmetDependency> {
        self.links.iter().filter(|link| link.job == self.links[0].job)
    }
}

impl fmt::Display for UnmetDependency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { job, on, state, line, actual } = self;
        let needed = match state {
            AfterState::Healthy => "to be healthy",
            AfterState::Succeeded => "to succeed",
        };
        write!(f, "{job} needs {on} {needed}")?;
        line.iter().try_for_each(|line| write!(f, " ({line})"))?;
        write!(f, ", but {actual}.")
    }
}

impl fmt::Display for DependencyState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Missing => f.write_str("there is no such job yet"),
            Self::Stopped => f.write_str("that job is stopped"),
            Self::Waits => f.write_str("that job waits too"),
            Self::Unhealthy { passing, wanted } => {
                write!(f, "{} of {} run and pass their checks", Count(*passing), counted(*wanted, "copy", "copies"))
            }
            Self::Unfinished => f.write_str("that job has not ended"),
            Self::NeverRan => f.write_str("that job has launched no run yet"),
            Self::Running(run) => write!(f, "its latest run, {run}, has not ended"),
            Self::Ended { outcome: Outcome::Succeeded, .. } => {
                f.write_str("that job has finished. To wait for that, write `state = \"succeeded\"`")
            }
            Self::Ended { outcome, run: Some(run) } => write!(f, "its latest run, {run}, {}", ending(*outcome)),
            Self::Ended { outcome, run: None } => write!(f, "that job {}", ending(*outcome)),
            Self::NeverEnds => f.write_str("only batch work can. Write `state = \"healthy\"`"),
            Self::OnlyLaunches => f.write_str("that job only launches others. Write `state = \"succeeded\"`"),
        }
    }
}

fn ending(outcome: Outcome) -> String {
    match outcome {
        Outcome::Interrupted | Outcome::Skipped => format!("was {outcome}"),
        Outcome::Succeeded | Outcome::Failed | Outcome::TimedOut => outcome.to_string(),
    }
}

impl Queued {
    pub(super) fn describe(&self, job: &impl fmt::Display) -> String {
        let Self { parent, limit, ahead } = self;
        let place = if *ahead == 0 { "is next".into() } else { format!("has {} ahead of it", Count(*ahead)) };
        format!("{job} is queued, and {place}: the `max_concurrent` of {parent} is {}.", Count(*limit))
    }
}

impl ParentStatus {
    /// Whether the parent has more launches to come, and its latest run is running or has succeeded.
    pub(super) fn is_healthy(&self) -> bool {
        let latest_is_ok = matches!(self.latest.as_ref().and_then(Launch::outcome), None | Some(Outcome::Succeeded));
        matches!(self.next, NextLaunch::At(_) | NextLaunch::Dispatch)
            && latest_is_ok
            && self.run.as_ref().is_none_or(Why::is_healthy)
    }

    pub(super) fn describe(&self, job: &impl fmt::Display) -> String {
        let next = match self.next {
            NextLaunch::At(at) => format!("{job} launches its next run at {at}."),
            NextLaunch::Dispatch => format!("{job} launches a run for each `drover job dispatch`."),
            NextLaunch::Disabled => format!("{job} launches nothing: its `periodic` block has `enabled = false`."),
            NextLaunch::Never => format!("{job} launches nothing more: its schedule has no later date."),
        };
        let latest = match &self.latest {
            None => "It has launched none yet.".into(),
            Some(Launch::Skipped(skipped)) => format!("Its launch at {} was skipped ({skipped}).", skipped.last),
            Some(Launch::Run(run)) => {
                format!(
                    "Its latest run, {}, {}.",
                    one_line(&run.id),
                    run.outcome.map_or("has not ended".into(), ending)
                )
            }
        };
        let run = self.run.as_ref().map(|run| format!("\n\n{run}")).unwrap_or_default();
        format!("{next} {latest}{run}")
    }
}
