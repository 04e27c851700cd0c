//! A periodic or parameterized job's history of launches, which outlasts the child jobs themselves.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{LaunchCause, Missed, Outcome};
use crate::Timestamp;

const RECENT_MAX: usize = 20;

/// What is kept about one parent job's launches.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Launches {
    /// Every scheduled launch up to this time has happened, or has been skipped. This never decreases.
    pub settled: Timestamp,
    pub children: Children,
    /// Newest first. The latest run is always among them.
    pub recent: VecDeque<Launch>,
}

/// How many child jobs have each status. Dead ones stay counted after garbage collection.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Children {
    pub pending: u32,
    pub running: u32,
    pub dead: u32,
}

/// One entry of the history.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "LaunchRecord")]
pub enum Launch {
    Run(Run),
    Skipped(Skipped),
}

/// A launch that made a child job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Run {
    /// The id of the child job.
    pub id: Arc<str>,
    /// When the launch was due, or was requested.
    pub at: Timestamp,
    pub cause: LaunchCause,
    pub started: Option<Timestamp>,
    pub ended: Option<Timestamp>,
    pub outcome: Option<Outcome>,
}

/// Launches in a row that were skipped for one cause.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Skipped {
    pub first: Timestamp,
    pub last: Timestamp,
    pub count: u32,
    pub cause: SkipCause,
}

/// Why a launch that was due did not happen.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum SkipCause {
    /// A later launch was due by the time that a server could make this one.
    Outage,
    /// `prohibit_overlap`, and this run had not ended.
    Overlap(Arc<str>),
    /// This run was still waiting for the jobs that it comes `after`.
    StillWaiting(Arc<str>),
    /// The job's namespace no longer allows one of its drivers or network modes. Since format 3.
    NotAllowed,
    /// The job's namespace no longer allows its node pool. Since format 3.
    NodePoolNotAllowed,
    /// The job's namespace no longer allows its priority. Since format 3.
    PriorityNotAllowed,
}

impl Launches {
    /// The latest launch that was not skipped.
    pub fn latest_run(&self) -> Option<&Run> {
        self.recent.iter().find_map(Launch::run)
    }

    pub fn run_mut(&mut self, id: &str) -> Option<&mut Run> {
        self.recent.iter_mut().find_map(|launch| match launch {
            Launch::Run(run) if *run.id == *id => Some(run),
            _ => None,
        })
    }

    /// Records a launch. Consecutive skips for one cause are merged, and the oldest entry is dropped when there are too
    /// many.
    pub fn add(&mut self, launch: Launch) {
        match (self.recent.front_mut(), launch) {
            (Some(Launch::Skipped(earlier)), Launch::Skipped(new)) if earlier.cause == new.cause => {
                earlier.last = new.last;
                earlier.count = earlier.count.saturating_add(new.count);
            }
            (_, launch) => self.recent.push_front(launch),
        }
        if self.recent.len() > RECENT_MAX {
            let oldest_is_latest_run = self.recent.iter().position(|launch| launch.run().is_some()) == Some(RECENT_MAX);
            self.recent.remove(RECENT_MAX - usize::from(oldest_is_latest_run));
        }
    }
}

impl Launch {
    pub fn run(&self) -> Option<&Run> {
        match self {
            Self::Run(run) => Some(run),
            Self::Skipped(_) => None,
        }
    }

    /// When the launch was due. For several skipped ones, when the last was.
    pub fn at(&self) -> Timestamp {
        match self {
            Self::Run(run) => run.at,
            Self::Skipped(skipped) => skipped.last,
        }
    }

    /// `None` while the child job has not ended.
    pub fn outcome(&self) -> Option<Outcome> {
        self.run().map_or(Some(Outcome::Skipped), |run| run.outcome)
    }

    /// The outcome in words, or else `pending` or `running`.
    pub fn status(&self) -> String {
        match (self.outcome(), self.run()) {
            (Some(outcome), _) => outcome.to_string(),
            (None, Some(Run { started: Some(_), .. })) => "running".into(),
            (None, _) => "pending".into(),
        }
    }

    /// Why the launch happened, or was skipped.
    pub fn note(&self) -> String {
        match self {
            Self::Run(run) => run.cause.to_string(),
            Self::Skipped(skipped) => skipped.to_string(),
        }
    }
}

impl From<Missed> for Skipped {
    fn from(Missed { first, last, count }: Missed) -> Self {
        Self { first, last, count, cause: SkipCause::Outage }
    }
}

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { first, count, cause, .. } = self;
        let uncounted = if *cause == SkipCause::Outage && *count >= Missed::COUNTED_MAX { " or more" } else { "" };
        if *count > 1 {
            write!(f, "{count}{uncounted} launches since {first}: ")?;
        }
        match cause {
            SkipCause::Outage => f.write_str("missed while the servers were down, or their clock jumped"),
            SkipCause::Overlap(run) => write!(f, "{run} had not ended, and `prohibit_overlap` is set"),
            SkipCause::StillWaiting(run) => write!(f, "{run} was still waiting for the jobs that it comes after"),
            SkipCause::NotAllowed => f.write_str("its namespace no longer allows one of its drivers or networks"),
            SkipCause::NodePoolNotAllowed => f.write_str("its namespace no longer allows its node pool"),
            SkipCause::PriorityNotAllowed => f.write_str("its namespace no longer allows its priority"),
        }
    }
}
