//! Waiting for units to reach a state, and never for one that cannot.

use std::cell::OnceCell;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use drover_client::Client;
use drover_command::{Context, DONE, NOT_RUNNING, Outcome, describe, explain};
use drover_model::job::{UnitState, UnitStatus};
use drover_model::reason::{AllocCondition, Why};
use drover_wire::job::JobAllocsQuery;

use crate::inspect::show_last_output;
use crate::units::{Addresses, is_global, machine_id, named_unit};

/// How long one of fleetctl's attempts lasts.
const ATTEMPT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long a unit may be activating, or lack a unit that it needs, before that is what is reported.
const ACTIVATION_TIMEOUT: Duration = Duration::from_secs(5);
const FAILED: u8 = 1;

#[derive(Args)]
pub(crate) struct Blocking {
    /// Return as soon as the change is stored
    #[arg(long)]
    no_block: bool,
    /// Give up after this many attempts of 2 seconds each; 0 is no limit
    #[arg(long, default_value_t = 0, value_name = "N", allow_negative_numbers = true)]
    block_attempts: i32,
}

impl Blocking {
    pub(crate) fn waits(&self) -> bool {
        !self.no_block && self.block_attempts >= 0
    }
}

/// What was asked for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verb {
    Load,
    Start,
    Stop,
    Unload,
}

impl Verb {
    fn goal(self) -> UnitState {
        match self {
            Self::Load | Self::Stop => UnitState::Loaded,
            Self::Start => UnitState::Launched,
            Self::Unload => UnitState::Inactive,
        }
    }

    fn word(self) -> &'static str {
        match self {
            Self::Load => "load",
            Self::Start => "start",
            Self::Stop => "stop",
            Self::Unload => "unload",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Progress {
    Reached,
    /// The unit has been started, and is not active yet.
    Activating,
    Unplaced,
    Failed,
}

pub(crate) struct Waiter<'a> {
    cx: &'a Context,
    client: &'a Client,
    blocking: &'a Blocking,
    started: Instant,
    addresses: OnceCell<Addresses>,
}

impl<'a> Waiter<'a> {
    pub(crate) fn new(cx: &'a Context, client: &'a Client, blocking: &'a Blocking) -> Self {
        Self { cx, client, blocking, started: Instant::now(), addresses: OnceCell::new() }
    }

    /// Waits for each unit, and prints its result.
    pub(crate) fn reach(&self, names: &[&str], verb: Verb) -> Outcome {
        if !self.blocking.waits() {
            for name in names {
                let global = if is_global(&named_unit(self.client, name)?) { "global " } else { "" };
                self.cx.out.line(format_args!("Triggered {global}unit {name} {}", verb.word()))?;
            }
            return DONE;
        }
        if verb == Verb::Unload {
            for name in names {
                self.until_gone(name)?;
                self.cx.out.line(format_args!("Unit {name} inactive"))?;
            }
            return DONE;
        }
        let (worst, unplaced) = self.wait_for_all(names, verb)?;
        // A unit with no machine is as stopped as it can be.
        let unplaced = if verb == Verb::Stop { &[][..] } else { &unplaced };
        for why in unplaced {
            explain::show(self.cx, self.client, why)?;
            self.cx.out.line(format_args!("\n{} stays queued, and is placed once a machine fits.", why.job))?;
        }
        Ok(match worst {
            Progress::Failed => FAILED.into(),
            _ if !unplaced.is_empty() => NOT_RUNNING.into(),
            _ => 0.into(),
        })
    }

    /// A unit may be waiting for another of them, so it counts as unplaced only once none of the rest has moved.
    fn wait_for_all(&self, names: &[&str], verb: Verb) -> Result<(Progress, Vec<Why>)> {
        let mut left = names.to_vec();
        let mut worst = Progress::Reached;
        loop {
            let mut unplaced = Vec::new();
            let before = left.len();
            for name in std::mem::take(&mut left) {
                match self.wait(name, verb)? {
                    (Progress::Unplaced, why) => {
                        left.push(name);
                        unplaced.push(why);
                    }
                    (progress, why) => {
                        worst = worst.max(progress);
                        self.report(&why, progress, verb.goal())?;
                    }
                }
            }
            if left.len() == before {
                return Ok((worst, unplaced));
            }
        }
    }

    fn wait(&self, name: &str, verb: Verb) -> Result<(Progress, Why)> {
        let mut index = 0;
        loop {
            let why = self.client.job(name).why().next_change(&mut index, POLL_INTERVAL)?;
            if let Some(progress) =
                progress_of(explain::unless_faulty(&why)?, verb, self.started.elapsed() < ACTIVATION_TIMEOUT)
            {
                return Ok((progress, why));
            }
            self.check_attempts(name)?;
        }
    }

    /// Waits until nothing of a unit is still stopping.
    pub(crate) fn until_gone(&self, name: &str) -> Result<()> {
        let mut index = 0;
        loop {
            let allocs = self
                .client
                .job(name)
                .allocs()
                .with(JobAllocsQuery { all: true, ..JobAllocsQuery::default() })
                .next_change(&mut index, POLL_INTERVAL)?;
            let is_wanted_again =
                || named_unit(self.client, name).is_ok_and(|unit| unit.desired_state != UnitState::Inactive);
            if allocs.iter().all(describe::has_ended) || is_wanted_again() {
                return Ok(());
            }
            self.check_attempts(name)?;
        }
    }

    fn check_attempts(&self, name: &str) -> Result<()> {
        let attempts = self.blocking.block_attempts.unsigned_abs();
        ensure!(
            attempts == 0 || self.started.elapsed() < ATTEMPT * attempts,
            "timed out waiting for {name}; the change stands"
        );
        Ok(())
    }

    fn report(&self, why: &Why, progress: Progress, goal: UnitState) -> Result<()> {
        let name = &why.job.id;
        if progress == Progress::Failed {
            self.cx.out.line(why)?;
            return show_last_output(self.cx, self.client, name);
        }
        let place = match why.groups.first().map_or((0, &[][..]), |group| (group.placed, &group.allocs[..])) {
            (0, _) => return self.cx.out.line(format_args!("Unit {name} inactive")),
            (1, [alloc]) => {
                let addresses = self.addresses.get_or_init(|| Addresses::read(self.client));
                addresses.label(&machine_id(alloc.node.id), false)
            }
            (machines, _) => format!("{machines} machines"),
        };
        let note = if progress == Progress::Activating { ", and is still activating" } else { "" };
        self.cx.out.line(format_args!("Unit {name} {goal} on {place}{note}"))
    }
}

/// `None` while there is reason to wait.
fn progress_of(why: &Why, verb: Verb, has_time_left: bool) -> Option<Progress> {
    let Some(group) = why.groups.first().filter(|group| group.wanted > 0) else {
        return Some(if verb == Verb::Start { Progress::Failed } else { Progress::Reached });
    };
    let is_placed = group.placed >= group.wanted && group.outdated == 0;
    let is_blocked = why.obstacle.is_some() && !is_placed;
    if group.unplaced.is_some() || is_blocked {
        return Some(Progress::Unplaced);
    }
    let of_alloc = |condition: &AllocCondition| match condition {
        AllocCondition::Running { .. } | AllocCondition::Misplaced { .. } => Some(Progress::Reached),
        AllocCondition::Unit(status) => of_status(status, verb, has_time_left),
        AllocCondition::Starting if why.obstacle.is_some() => Some(Progress::Failed),
        AllocCondition::Starting | AllocCondition::AwaitsPrevious(_) | AllocCondition::Stopped(_) => None,
        AllocCondition::StartBlocked(_) | AllocCondition::Parked(_) => None,
        _ => Some(Progress::Failed),
    };
    let each: Option<Vec<_>> = group.allocs.iter().map(|alloc| of_alloc(&alloc.condition)).collect();
    each.filter(|_| is_placed)?.into_iter().max()
}

fn of_status(status: &UnitStatus, verb: Verb, has_time_left: bool) -> Option<Progress> {
    if status.load != "loaded" {
        Some(Progress::Failed)
    } else if status.busy {
        (verb == Verb::Start && !has_time_left).then_some(Progress::Activating)
    } else if verb == Verb::Stop && status.is_active() {
        // systemd may refuse a stop, and another unit may have started this one.
        Some(Progress::Failed)
    } else if verb != Verb::Start || status.failure.is_none() {
        Some(Progress::Reached)
    } else if status.active == "inactive" && has_time_left {
        None
    } else {
        Some(Progress::Failed)
    }
}
