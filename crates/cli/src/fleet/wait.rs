//! Waiting for units to reach a state, and never for one that cannot.

use std::cell::OnceCell;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use drover_model::job::{UnitState, UnitStatus};
use drover_model::reason::{AllocCondition, Why};

use super::api::{Addresses, Unit};
use super::inspect;
use crate::client::{Client, path};
use crate::records::Alloc;
use crate::{Context, DONE, NOT_RUNNING, Outcome, why};

/// How long one of fleetctl's attempts lasts.
const ATTEMPT: Duration = Duration::from_secs(2);
const LOOK_AGAIN: Duration = Duration::from_millis(500);
/// How long a unit may be activating, or lack a unit that it needs, before that is what is reported.
const ACTIVATION_PATIENCE: Duration = Duration::from_secs(5);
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
enum Verdict {
    Reached,
    /// It has been started, and takes its time.
    Activating,
    Unplaced,
    Failed,
}

pub(crate) struct Waiter<'a> {
    cx: &'a Context,
    client: &'a Client,
    blocking: &'a Blocking,
    began: Instant,
    addresses: OnceCell<Addresses>,
}

impl<'a> Waiter<'a> {
    pub(crate) fn new(cx: &'a Context, client: &'a Client, blocking: &'a Blocking) -> Self {
        Self { cx, client, blocking, began: Instant::now(), addresses: OnceCell::new() }
    }

    /// Says how each unit has fared.
    pub(crate) fn reach(&self, names: &[&str], verb: Verb) -> Outcome {
        if !self.blocking.waits() {
            for name in names {
                let global = if Unit::named(self.client, name)?.is_global() { "global " } else { "" };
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
        let (worst, unplaced) = self.settle(names, verb)?;
        // A unit with no machine is as stopped as it can be.
        let unplaced = if verb == Verb::Stop { &[][..] } else { &unplaced };
        for why in unplaced {
            why::show(self.cx, self.client, why)?;
            self.cx.out.line(format_args!("\n{} stays queued, and is placed once a machine fits.", why.job))?;
        }
        Ok(match worst {
            Verdict::Failed => FAILED.into(),
            _ if !unplaced.is_empty() => NOT_RUNNING.into(),
            _ => 0.into(),
        })
    }

    /// A unit may be waiting for another of them, so it counts as unplaced only once none of the rest has moved.
    fn settle(&self, names: &[&str], verb: Verb) -> Result<(Verdict, Vec<Why>)> {
        let (mut left, mut worst) = (names.to_vec(), Verdict::Reached);
        loop {
            let (mut unplaced, before) = (Vec::new(), left.len());
            for name in std::mem::take(&mut left) {
                match self.wait(name, verb)? {
                    (Verdict::Unplaced, why) => {
                        left.push(name);
                        unplaced.push(why);
                    }
                    (verdict, why) => {
                        worst = worst.max(verdict);
                        self.report(&why, verdict, verb.goal())?;
                    }
                }
            }
            if left.len() == before {
                return Ok((worst, unplaced));
            }
        }
    }

    fn wait(&self, name: &str, verb: Verb) -> Result<(Verdict, Why)> {
        let mut index = 0;
        loop {
            let why = self.client.get(path!("/v1/job/{}/why", name)).changed(&mut index, LOOK_AGAIN)?;
            if let Some(verdict) = verdict(&why, verb, self.began.elapsed() < ACTIVATION_PATIENCE) {
                return Ok((verdict, why));
            }
            self.check_attempts(name)?;
        }
    }

    /// Waits until nothing of a unit is still stopping.
    pub(crate) fn until_gone(&self, name: &str) -> Result<()> {
        let mut index = 0;
        loop {
            let allocs: Vec<Alloc> = self
                .client
                .get(path!("/v1/job/{}/allocations", name))
                .query("all", true)
                .changed(&mut index, LOOK_AGAIN)?;
            let is_wanted_again =
                || Unit::named(self.client, name).is_ok_and(|unit| unit.desired_state != UnitState::Inactive);
            if allocs.iter().all(Alloc::has_ended) || is_wanted_again() {
                return Ok(());
            }
            self.check_attempts(name)?;
        }
    }

    fn check_attempts(&self, name: &str) -> Result<()> {
        let attempts = self.blocking.block_attempts.unsigned_abs();
        ensure!(
            attempts == 0 || self.began.elapsed() < ATTEMPT * attempts,
            "timed out waiting for {name}; the change stands"
        );
        Ok(())
    }

    fn report(&self, why: &Why, verdict: Verdict, goal: UnitState) -> Result<()> {
        let (name, group) = (&why.job.id, why.groups.first());
        if verdict == Verdict::Failed {
            self.cx.out.line(why)?;
            return inspect::last_words(self.cx, self.client, name);
        }
        let place = match group.map_or((0, &[][..]), |group| (group.placed, &group.copies[..])) {
            (0, _) => return self.cx.out.line(format_args!("Unit {name} inactive")),
            (1, [copy]) => {
                let addresses = self.addresses.get_or_init(|| Addresses::read(self.client));
                addresses.label(&copy.node.id.to_string().replace('-', ""), false)
            }
            (machines, _) => format!("{machines} machines"),
        };
        let note = if verdict == Verdict::Activating { ", and is still activating" } else { "" };
        self.cx.out.line(format_args!("Unit {name} {goal} on {place}{note}"))
    }
}

/// `None` while there is reason to wait.
fn verdict(why: &Why, verb: Verb, is_patient: bool) -> Option<Verdict> {
    let Some(group) = why.groups.first().filter(|group| group.wanted > 0) else {
        return Some(if verb == Verb::Start { Verdict::Failed } else { Verdict::Reached });
    };
    let is_placed = group.placed >= group.wanted && group.outdated == 0;
    if group.unplaced.is_some() || (why.obstacle.is_some() && !is_placed) {
        return Some(Verdict::Unplaced);
    }
    let of_copy = |standing: &AllocCondition| match standing {
        AllocCondition::Running { .. } | AllocCondition::Misplaced { .. } => Some(Verdict::Reached),
        AllocCondition::Unit(status) => of_status(status, verb, is_patient),
        AllocCondition::Starting if why.obstacle.is_some() => Some(Verdict::Failed),
        AllocCondition::Starting | AllocCondition::AwaitsPrevious(_) | AllocCondition::Stopped(_) => None,
        AllocCondition::Held(_) | AllocCondition::Parked(_) => None,
        _ => Some(Verdict::Failed),
    };
    let verdicts: Option<Vec<_>> = group.copies.iter().map(|copy| of_copy(&copy.standing)).collect();
    verdicts.filter(|_| is_placed)?.into_iter().max()
}

fn of_status(status: &UnitStatus, verb: Verb, is_patient: bool) -> Option<Verdict> {
    match () {
        () if status.load != "loaded" => Some(Verdict::Failed),
        () if status.busy => (verb == Verb::Start && !is_patient).then_some(Verdict::Activating),
        // systemd may refuse a stop, and another unit may have started this one.
        () if verb == Verb::Stop && status.is_active() => Some(Verdict::Failed),
        () if verb != Verb::Start || status.trouble.is_none() => Some(Verdict::Reached),
        () if status.active == "inactive" && is_patient => None,
        () => Some(Verdict::Failed),
    }
}
