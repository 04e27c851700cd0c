//! `drover node drain`.

use std::collections::{BTreeMap, BTreeSet};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{ArgGroup, Args};
use drover_model::drain::DrainDeadline;
use drover_model::job::Nanos;
use drover_model::reason::DrainWait;
use drover_model::{AllocId, JobKey};
use serde_json::{Value, json};

use super::{Which, named_or_own};
use crate::client::{Client, path};
use crate::output::{GOOD, WARY, counted, short};
use crate::records::{Node, Receipt, Summary, Texts, records};
use crate::{Context, DONE, NOT_RUNNING, Outcome, key_and_value};

/// A busy cluster changes all the time, and each account costs its leader some work.
const REST: Duration = Duration::from_millis(250);
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Args)]
#[command(group = ArgGroup::new("change").required(true))]
#[command(group = ArgGroup::new("limit").conflicts_with_all(["disable", "monitor"]))]
pub struct Drain {
    #[command(flatten)]
    which: Which,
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

records! {
    /// How a node's drain stands.
    struct Account {
        drain_strategy: Option<Strategy>,
        last_drain: LastDrain,
        waits: Vec<DrainWait>,
        hidden: usize,
        disks_not_arrived: usize,
        volumes_not_arrived: usize,
    }

    struct Strategy {
        deadline: i64,
        force_deadline: String,
    }

    struct LastDrain {
        status: String,
        meta: Texts,
    }
}

impl Drain {
    pub fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        let Node { id, name, .. } = named_or_own(&client, self.which.node.as_deref())?;
        if self.monitor {
            return follow(cx, &client, &id, &name);
        }
        if let Some(typed) = self.which.node.as_deref().filter(|_| !self.yes) {
            let is_plain = typed == name || typed.starts_with(short(&id));
            ensure!(is_plain, "{typed:?} is the start of the id of {name}. Give that name, or add -yes.");
        }
        let receipt = client.put(path!("/v1/node/{}/drain", id), self.request(&id)?).read::<Receipt>()?;
        receipt.warnings.lines().try_for_each(|line| cx.err.warning(line))?;
        if self.disable {
            let work = if self.keep_ineligible { "" } else { ", and takes new work" };
            return cx.done(format_args!("{name} is not draining{work}."));
        } else if self.detach {
            return cx.done(format_args!("{name} is draining. `drover node drain -monitor {name}` follows it."));
        }
        follow(cx, &client, &id, &name)
    }

    fn request(&self, id: &str) -> Result<Value> {
        let deadline = match self.deadline.unwrap_or(Nanos::from_secs(3600)) {
            _ if self.force => DrainDeadline::Now,
            _ if self.no_deadline => DrainDeadline::Never,
            wait => {
                ensure!(!wait.is_zero(), "-deadline must be more than zero; you may mean -force or -no-deadline");
                DrainDeadline::After(*wait)
            }
        };
        let key = if self.disable { "cancel_message" } else { "message" };
        let meta: Texts =
            self.meta.iter().cloned().chain(self.message.clone().map(|text| (key.into(), text))).collect();
        let mut spec = json!({ "Deadline": deadline.nanos(), "IgnoreSystemJobs": self.ignore_system });
        if self.move_volumes {
            spec["MoveVolumes"] = true.into();
        }
        let spec = self.enable.then_some(spec);
        Ok(
            json!({ "NodeID": id, "DrainSpec": spec, "MarkEligible": self.disable && !self.keep_ineligible, "Meta": meta }),
        )
    }
}

/// Tells each change in what the drain waits for, until it ends. It fails unless the drain was completed.
fn follow(cx: &Context, client: &Client, id: &str, name: &str) -> Outcome {
    let (mut index, mut terms) = (0, None);
    let (mut told, mut jobs) = (BTreeMap::<AllocId, DrainWait>::new(), BTreeSet::new());
    loop {
        let account: Account = client.get(path!("/v1/node/{}/drain", id)).changed(&mut index, PATIENCE)?;
        let new_terms = account.drain_strategy.as_ref().map(Strategy::in_words);
        if let Some(words) = new_terms.as_ref().filter(|_| new_terms != terms) {
            cx.out.line(format_args!("{name} is draining, {words}. Ctrl-C stops the waiting, and not the drain."))?;
            account.print_hidden(cx)?;
        }
        terms = new_terms;
        let mut before = std::mem::take(&mut told);
        for wait in account.waits {
            if before.remove(&wait.alloc).is_none_or(|old| old.blocker != wait.blocker) {
                print_wait(cx, &wait)?;
            }
            jobs.insert(wait.job.clone());
            told.insert(wait.alloc, wait);
        }
        for gone in before.values().filter(|_| account.last_drain.status != "canceled") {
            cx.out.line(format_args!("  {} ({}) has left.", gone.name, gone.alloc.short()))?;
        }
        match account.last_drain.status.as_str() {
            "draining" => std::thread::sleep(REST),
            "complete" => {
                jobs.iter().try_for_each(|job| warn_if_short(cx, client, job))?;
                let left = match (account.volumes_not_arrived, account.disks_not_arrived) {
                    (0, 0) => None,
                    (0, disks) => Some(counted(disks, "migrating disk has", "migrating disks have")),
                    (volumes, 0) => Some(counted(volumes, "volume has", "volumes have")),
                    (volumes, disks) => Some(format!("{} volumes and disks have", volumes + disks)),
                };
                if let Some(left) = left {
                    cx.err.error(format_args!(
                        "{name} runs nothing now, but {left} not reached another node. Keep it on."
                    ))?;
                    return Ok(NOT_RUNNING.into());
                }
                cx.out.styled(GOOD, format_args!("The drain of {name} is complete."))?;
                return DONE;
            }
            "canceled" => {
                cx.out.styled(WARY, format_args!("The drain of {name} was called off."))?;
                return Ok(ExitCode::FAILURE);
            }
            _ => return cx.done(format_args!("{name} is not draining.")),
        }
    }
}

/// A deadline stops copies that have nowhere to go.
fn warn_if_short(cx: &Context, client: &Client, job: &JobKey) -> Result<()> {
    let summary = client.in_namespace(&job.namespace).get(path!("/v1/job/{}/summary", job.id)).find::<Summary>()?;
    match summary.iter().flat_map(|it| it.summary.values()).map(|counts| counts.queued).sum::<u64>() {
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
    let reasons = wait.unplaced.as_ref().map(ToString::to_string).unwrap_or_default();
    reasons.lines().filter(|line| !line.is_empty()).try_for_each(|line| cx.out.line(format_args!("    {line}")))
}

impl Strategy {
    fn in_words(&self) -> String {
        let ends = self.force_deadline.parse::<jiff::Timestamp>().ok();
        match (DrainDeadline::from_nanos(self.deadline), ends) {
            (DrainDeadline::Now, _) => "by force".into(),
            (DrainDeadline::After(_), Some(ends)) => {
                format!("until {} at the latest", ends.to_zoned(jiff::tz::TimeZone::system()).strftime("%F %T %Z"))
            }
            _ => "with no deadline".into(),
        }
    }
}

impl Account {
    pub(crate) fn of(client: &Client, node: &str) -> Result<Self> {
        client.get(path!("/v1/node/{}/drain", node)).read()
    }

    /// Empty for a node that was never drained.
    pub(crate) fn in_brief(&self) -> String {
        let LastDrain { status, meta } = &self.last_drain;
        let terms = self.drain_strategy.as_ref().map(|strategy| format!(", {}", strategy.in_words()));
        let note = meta.get("cancel_message").or(meta.get("message")).map(|note| format!(" ({note})"));
        format!("{status}{}{}", terms.unwrap_or_default(), note.unwrap_or_default())
    }

    pub(crate) fn print_waits(&self, cx: &Context) -> Result<()> {
        if self.drain_strategy.is_some() {
            cx.out.heading("The drain waits for")?;
        }
        self.waits.iter().try_for_each(|wait| print_wait(cx, wait))?;
        self.print_hidden(cx)
    }

    fn print_hidden(&self, cx: &Context) -> Result<()> {
        if self.hidden == 0 {
            return Ok(());
        }
        cx.out
            .line(format_args!("  {} that your token may not read.", counted(self.hidden, "allocation", "allocations")))
    }
}
