//! `drover node drain`.

use std::collections::{BTreeMap, BTreeSet};
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{ArgGroup, Args};
use drover_client::Client;
use drover_command::{Context, DONE, NOT_RUNNING, Outcome, describe, key_and_value};
use drover_model::job::Nanos;
use drover_model::node::drain::DrainDeadline;
use drover_model::reason::DrainWait;
use drover_model::{AllocId, JobKey, NodeId};
use drover_terminal::{GOOD, WARN, counted, or_empty};
use drover_wire::Time;
use drover_wire::drain::{DrainProgress, DrainRequest, DrainSpec, DrainStatus, DrainStrategy, LastDrain};
use drover_wire::node::NodeStub;
use jiff::tz::TimeZone;

use super::{NodeSelector, named_or_own};

/// A busy cluster changes all the time, and each report of a drain's progress costs its leader some work.
const POLL_DELAY: Duration = Duration::from_millis(250);
const BLOCKING_WAIT: Duration = Duration::from_secs(30);

#[derive(Args)]
#[command(group = ArgGroup::new("change").required(true))]
#[command(group = ArgGroup::new("limit").conflicts_with_all(["disable", "monitor"]))]
pub(crate) struct Drain {
    #[command(flatten)]
    selector: NodeSelector,
    /// Take the work off it, and wait until that is done
    #[arg(long, group = "change")]
    enable: bool,
    /// Call the drain off, and let the node take work again
    #[arg(long, group = "change")]
    disable: bool,
    /// Only follow a drain that is under way
    #[arg(long, group = "change")]
    monitor: bool,
    /// After this long, stop whatever is left, replaced or not [default: 1h]
    #[arg(long, group = "limit", value_name = "DURATION")]
    deadline: Option<Nanos>,
    /// Wait for as long as it takes
    #[arg(long, group = "limit")]
    no_deadline: bool,
    /// Stop everything at once
    #[arg(long, group = "limit")]
    force: bool,
    /// Leave system jobs and global units running
    #[arg(long, conflicts_with_all = ["disable", "monitor"])]
    ignore_system: bool,
    /// Copy the volumes and sticky disks that keep work on it to other nodes
    #[arg(long, conflicts_with_all = ["disable", "monitor"])]
    move_volumes: bool,
    /// With -disable, keep new work off the node
    #[arg(long, conflicts_with = "monitor")]
    keep_ineligible: bool,
    /// Return as soon as the request is stored
    #[arg(long, conflicts_with = "monitor")]
    detach: bool,
    /// A note to keep with the drain
    #[arg(short = 'm', value_name = "MESSAGE", conflicts_with = "monitor")]
    message: Option<String>,
    /// More to keep with it
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_and_value, conflicts_with = "monitor")]
    meta: Vec<(String, String)>,
    /// Accept less than a short id for the node
    #[arg(long)]
    yes: bool,
}

impl Drain {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        let NodeStub { id, name, .. } = named_or_own(&client, self.selector.node.as_deref())?;
        if self.monitor {
            return follow(cx, &client, id, &name);
        }
        if let Some(typed) = self.selector.node.as_deref().filter(|_| !self.yes) {
            let is_unmistakable = typed == name || typed.starts_with(&id.short());
            ensure!(is_unmistakable, "{typed:?} is the start of the id of {name}. Give that name, or add -yes.");
        }
        for line in client.node(id).drain(&self.request()?).send()?.warnings.unwrap_or_default().lines() {
            cx.err.warning(line)?;
        }
        if self.disable {
            let work = if self.keep_ineligible { "" } else { ", and takes new work" };
            return cx.done(format_args!("{name} is not draining{work}."));
        } else if self.detach {
            return cx.done(format_args!("{name} is draining. `drover node drain -monitor {name}` follows it."));
        }
        follow(cx, &client, id, &name)
    }

    fn request(&self) -> Result<DrainRequest> {
        let deadline = match self.deadline.unwrap_or(Nanos::from_secs(3600)) {
            _ if self.force => DrainDeadline::Now,
            _ if self.no_deadline => DrainDeadline::Never,
            wait => {
                ensure!(!wait.is_zero(), "-deadline must be more than zero; you may mean -force or -no-deadline");
                DrainDeadline::After(*wait)
            }
        };
        let key = if self.disable { "cancel_message" } else { "message" };
        let spec = DrainSpec {
            deadline: deadline.nanos(),
            ignore_system_jobs: self.ignore_system,
            move_volumes: self.move_volumes,
        };
        Ok(DrainRequest {
            node_id: None,
            drain_spec: self.enable.then_some(spec),
            mark_eligible: self.disable && !self.keep_ineligible,
            meta: self.meta.iter().cloned().chain(self.message.clone().map(|text| (key.into(), text))).collect(),
        })
    }
}

/// Prints each change in what the drain waits for, until it ends. The command fails unless the drain was completed.
fn follow(cx: &Context, client: &Client, id: NodeId, name: &str) -> Outcome {
    let mut index = 0;
    let mut shown_deadline = None;
    let mut shown_waits = BTreeMap::<AllocId, DrainWait>::new();
    let mut jobs = BTreeSet::new();
    loop {
        let progress = client.node(id).drain_progress().next_change(&mut index, BLOCKING_WAIT)?;
        let status = progress.last_drain.as_ref().map(|drain| drain.status);
        let deadline = progress.drain_strategy.as_ref().map(describe_deadline);
        if let Some(words) = deadline.as_ref().filter(|_| deadline != shown_deadline) {
            cx.out.line(format_args!("{name} is draining, {words}. Ctrl-C stops the waiting, and not the drain."))?;
            print_hidden(cx, &progress)?;
        }
        shown_deadline = deadline;
        let mut before = std::mem::take(&mut shown_waits);
        for wait in &progress.waits {
            if before.remove(&wait.alloc).is_none_or(|old| old.blocker != wait.blocker) {
                print_wait(cx, wait)?;
            }
            jobs.insert(wait.job.clone());
            shown_waits.insert(wait.alloc, wait.clone());
        }
        for gone in before.values().filter(|_| status != Some(DrainStatus::Canceled)) {
            cx.out.line(format_args!("  {} ({}) has left.", gone.name, gone.alloc.short()))?;
        }
        match status {
            Some(DrainStatus::Draining) => thread::sleep(POLL_DELAY),
            Some(DrainStatus::Complete) => {
                for job in &jobs {
                    warn_if_queued(cx, client, job)?;
                }
                return report_complete(cx, name, &progress);
            }
            Some(DrainStatus::Canceled) => {
                cx.out.styled(WARN, format_args!("The drain of {name} was called off."))?;
                return Ok(ExitCode::FAILURE);
            }
            None => return cx.done(format_args!("{name} is not draining.")),
        }
    }
}

fn report_complete(cx: &Context, name: &str, progress: &DrainProgress) -> Outcome {
    let left = match (progress.volumes_not_arrived, progress.disks_not_arrived) {
        (0, 0) => return cx.out.styled(GOOD, format_args!("The drain of {name} is complete.")).and(DONE),
        (0, disks) => counted(disks, "migrating disk has", "migrating disks have"),
        (volumes, 0) => counted(volumes, "volume has", "volumes have"),
        (volumes, disks) => format!("{} volumes and disks have", volumes + disks),
    };
    cx.err.error(format_args!("{name} runs nothing now, but {left} not reached another node. Keep it on."))?;
    Ok(NOT_RUNNING.into())
}

/// A deadline stops even the allocations that have nowhere to go, which leaves their job short.
fn warn_if_queued(cx: &Context, client: &Client, job: &JobKey) -> Result<()> {
    let summary = client.in_namespace(&job.namespace).job(&job.id).summary().find()?;
    match summary.iter().flat_map(|job| job.summary.values()).map(|group| group.queued).sum::<u32>() {
        0 => Ok(()),
        queued => cx.err.warning(format_args!(
            "{job} is short of {}. `drover why {}` says why.",
            counted(queued, "copy", "copies"),
            job.id
        )),
    }
}

fn print_wait(cx: &Context, wait: &DrainWait) -> Result<()> {
    cx.out.line(format_args!("  {wait}"))?;
    for line in or_empty(wait.unplaced.as_ref()).lines().filter(|line| !line.is_empty()) {
        cx.out.line(format_args!("    {line}"))?;
    }
    Ok(())
}

fn describe_deadline(strategy: &DrainStrategy) -> String {
    match (DrainDeadline::from_nanos(strategy.deadline), strategy.force_deadline) {
        (DrainDeadline::Now, _) => "by force".into(),
        (DrainDeadline::After(_), Some(Time(at))) => {
            format!("until {} at the latest", describe::zoned(at, TimeZone::system()).strftime("%F %T %Z"))
        }
        _ => "with no deadline".into(),
    }
}

/// The status, deadline and message of a node's latest drain, if it has had one.
pub(super) fn summary(progress: &DrainProgress) -> Option<String> {
    let LastDrain { status, meta, .. } = progress.last_drain.as_ref()?;
    let deadline = progress.drain_strategy.as_ref().map(|strategy| format!(", {}", describe_deadline(strategy)));
    let note = meta.get("cancel_message").or(meta.get("message")).map(|note| format!(" ({note})"));
    Some(format!("{status}{}{}", or_empty(deadline), or_empty(note)))
}

pub(super) fn print_waits(cx: &Context, progress: &DrainProgress) -> Result<()> {
    if progress.drain_strategy.is_some() {
        cx.out.heading("The drain waits for")?;
    }
    for wait in &progress.waits {
        print_wait(cx, wait)?;
    }
    print_hidden(cx, progress)
}

fn print_hidden(cx: &Context, progress: &DrainProgress) -> Result<()> {
    if progress.hidden == 0 {
        return Ok(());
    }
    let count = counted(progress.hidden, "allocation", "allocations");
    cx.out.line(format_args!("  {count} that your token may not read."))
}
