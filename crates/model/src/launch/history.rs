//! What a parent remembers of its launches. It outlasts the jobs that they made.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{LaunchCause, Missed, Outcome};
use crate::Timestamp;

const RECENT_MAX: usize = 20;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Launches {
    /// Every scheduled launch up to this moment has happened, or has been skipped. It never goes back.
    pub settled: Timestamp,
    pub children: Children,
    /// Newest first. The latest run is always among them.
    pub recent: VecDeque<Launch>,
}

/// The jobs that it has launched, by status. Dead ones stay counted after they are collected.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Children {
    pub pending: u32,
    pub running: u32,
    pub dead: u32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Launch {
    Run(Run),
    Skipped(Skipped),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Run {
    /// The id of its job.
    pub id: Arc<str>,
    /// When it was due, or was asked for.
    pub at: Timestamp,
    pub cause: LaunchCause,
    pub started: Option<Timestamp>,
    pub ended: Option<Timestamp>,
    pub outcome: Option<Outcome>,
}

/// Launches in a row that were skipped for one cause.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Skipped {
    pub first: Timestamp,
    pub last: Timestamp,
    pub count: u32,
    pub cause: SkipCause,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum SkipCause {
    /// A later one was due by the time that a server could launch it.
    Outage,
    /// `prohibit_overlap`, and this run had not ended.
    Overlap(Arc<str>),
    /// This run was still waiting for the jobs that it comes `after`.
    StillWaiting(Arc<str>),
    /// Its namespace no longer allows one of its drivers or networks. Since format 3.
    NotAllowed,
}

impl Launches {
    pub fn latest_run(&self) -> Option<&Run> {
        self.recent.iter().find_map(Launch::run)
    }

    pub fn run_mut(&mut self, id: &str) -> Option<&mut Run> {
        self.recent.iter_mut().find_map(|launch| match launch {
            Launch::Run(run) if *run.id == *id => Some(run),
            _ => None,
        })
    }

    pub fn add(&mut self, launch: Launch) {
        match (self.recent.front_mut(), launch) {
            (Some(Launch::Skipped(earlier)), Launch::Skipped(new)) if earlier.cause == new.cause => {
                (earlier.last, earlier.count) = (new.last, earlier.count.saturating_add(new.count));
            }
            (_, launch) => self.recent.push_front(launch),
        }
        if self.recent.len() > RECENT_MAX {
            let oldest_is_latest_run = self.recent.iter().position(|it| it.run().is_some()) == Some(RECENT_MAX);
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

    /// When it was due. Of several that were skipped, the last.
    pub fn at(&self) -> Timestamp {
        match self {
            Self::Run(run) => run.at,
            Self::Skipped(skipped) => skipped.last,
        }
    }

    pub fn outcome(&self) -> Option<Outcome> {
        self.run().map_or(Some(Outcome::Skipped), |run| run.outcome)
    }

    /// Its outcome, or else how far it has got.
    pub fn standing(&self) -> String {
        match (self.outcome(), self.run()) {
            (Some(outcome), _) => outcome.to_string(),
            (None, Some(Run { started: Some(_), .. })) => "running".into(),
            (None, _) => "pending".into(),
        }
    }

    /// Why it ran, or did not.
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
        }
    }
}
