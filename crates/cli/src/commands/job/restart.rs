//! `drover job restart`.

use std::collections::BTreeMap;
use std::io::stdin;
use std::num::NonZeroUsize;
use std::str::FromStr;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use clap::{Args, ValueEnum};
use drover_client::Client;
use drover_command::{Context, DONE, Detail, Outcome, describe, explain, find, with_advice, word};
use drover_model::alloc::progress::{AllocStatus, TaskPhase};
use drover_model::eval::EvalStatus;
use drover_model::job::{HealthCheck, JobKind, Nanos, OnUpdate, Task};
use drover_model::{AllocId, EvalId, Timestamp};
use drover_terminal::{GOOD, counted};
use drover_wire::Time;
use drover_wire::alloc::{AllocStub, Allocation, DesiredStatus, RestartRequest, StopAllocQuery, TaskState};
use drover_wire::service::Check;

use crate::commands::alloc::latest_checks;

const BLOCKING_WAIT: Duration = Duration::from_secs(30);
/// A probe that leaves a check's health as it was wakes no blocking query.
const CHECK_POLL: Duration = Duration::from_secs(1);

#[derive(Args)]
pub(crate) struct Restart {
    /// The job, or the start of its name
    job: String,
    /// How many allocations restart at once: a number, or a share such as 25%
    #[arg(long, default_value = "1", value_name = "SIZE")]
    batch_size: BatchSize,
    /// How long to wait between batches, or ask
    #[arg(long, default_value = "0s", value_name = "DURATION")]
    batch_wait: BatchWait,
    /// Only this group; may be given several times
    #[arg(long = "group", value_name = "GROUP")]
    groups: Vec<String>,
    /// Only this task; may be given several times
    #[arg(long = "task", value_name = "TASK", conflicts_with_all = ["all_tasks", "reschedule"])]
    tasks: Vec<String>,
    /// Run the tasks that have ended again too
    #[arg(long)]
    all_tasks: bool,
    /// Replace the allocations, in place of restarting their tasks
    #[arg(long)]
    reschedule: bool,
    /// Do not wait for any `shutdown_delay`
    #[arg(long)]
    no_shutdown_delay: bool,
    /// What to do when a batch fails
    #[arg(long, default_value = "ask")]
    on_error: OnError,
    /// Answer yes to every question
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    detail: Detail,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum BatchSize {
    Count(NonZeroUsize),
    Percent(NonZeroUsize),
}

impl FromStr for BatchSize {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let size = match text.strip_suffix('%') {
            Some(share) => share.parse().ok().filter(|share: &NonZeroUsize| share.get() <= 100).map(Self::Percent),
            None => text.parse().ok().map(Self::Count),
        };
        size.ok_or("give a number from 1 up, or a share from 1% to 100%")
    }
}

impl BatchSize {
    fn of(self, all: usize) -> usize {
        match self {
            Self::Count(count) => count.get(),
            Self::Percent(share) => (all * share.get()).div_ceil(100).max(1),
        }
    }
}

#[derive(Clone, Copy)]
enum BatchWait {
    Ask,
    For(Nanos),
}

impl FromStr for BatchWait {
    type Err = <Nanos as FromStr>::Err;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "ask" { Ok(Self::Ask) } else { text.parse().map(Self::For) }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum OnError {
    Ask,
    Fail,
}

/// A restart that has been asked for.
enum Pending {
    /// When each of the tasks that restart had last started.
    InPlace(BTreeMap<String, Option<Time>>),
    /// The evaluation that places the replacement.
    Replacement(EvalId),
}

impl Restart {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let job = find::job(&cx.client()?, &self.job)?;
        let allocs = self.choose(&job.client, &job.read()?.spec)?;
        if allocs.is_empty() {
            return cx.done(format_args!("{} has no running allocation to restart.", job.id));
        }
        let batches = allocs.chunks(self.batch_size.of(allocs.len()));
        let count = batches.len();
        let mut wait = self.batch_wait;
        let mut failed = 0;
        for (number, batch) in (1..).zip(batches) {
            cx.out.line(format_args!("Batch {number} of {count}:"))?;
            let failures = self.restart_batch(cx, &job.client, batch)?;
            failed += failures;
            if number < count && !self.should_continue(cx, failures > 0, &mut wait)? {
                bail!("stopped after batch {number} of {count}; the rest was not restarted");
            }
        }
        let all = counted(allocs.len(), "allocation", "allocations");
        ensure!(failed == 0, "{failed} of {all} did not restart");
        cx.out.styled(GOOD, format_args!("{} has restarted: {all}.", job.id))?;
        DONE
    }

    /// The running allocations that the flags name, once those are known to make sense.
    fn choose(&self, client: &Client, job: &drover_model::Job) -> Result<Vec<AllocStub>> {
        ensure!(!(self.reschedule && job.kind == JobKind::Sysbatch), "a sysbatch job cannot be rescheduled");
        for group in &self.groups {
            job.group(group).with_context(|| format!("{} has no group {group:?}", job.id))?;
        }
        let is_chosen = |group: &str| self.groups.is_empty() || self.groups.iter().any(|chosen| chosen == group);
        for task in &self.tasks {
            let exists = job.groups.iter().any(|group| is_chosen(&group.name) && group.task(task).is_some());
            ensure!(
                exists,
                "{} has no task {task:?}{}",
                job.id,
                if self.groups.is_empty() { "" } else { " in those groups" }
            );
        }
        let mut allocs = client.job(&job.id).allocs().send()?;
        let has_chosen_task =
            |alloc: &AllocStub| self.tasks.is_empty() || alloc.tasks().any(|(task, _)| self.names(task));
        allocs.retain(|alloc| is_restartable(alloc) && is_chosen(&alloc.task_group) && has_chosen_task(alloc));
        allocs.sort_by(|a, b| (&a.task_group, a.name.len(), &a.name).cmp(&(&b.task_group, b.name.len(), &b.name)));
        Ok(allocs)
    }

    fn names(&self, task: &str) -> bool {
        self.tasks.iter().any(|named| named == task)
    }

    /// Asks for each restart, then waits for each. Returns how many failed.
    fn restart_batch(&self, cx: &Context, client: &Client, batch: &[AllocStub]) -> Result<usize> {
        let pending: Vec<_> = batch.iter().map(|alloc| self.begin(client, alloc.id)).collect();
        let mut failures = 0;
        for (alloc, pending) in batch.iter().zip(pending) {
            let name = format!("{} ({})", alloc.name, self.detail.id(alloc.id));
            let outcome = pending.and_then(|pending| match pending {
                Pending::InPlace(before) => {
                    await_tasks(client, alloc.id, &before)?;
                    await_checks(client, alloc.id, &before).map(|()| "runs again".to_owned())
                }
                Pending::Replacement(eval) => await_replacement(client, alloc.id, eval)
                    .map(|next| format!("is replaced by {}", self.detail.id(next))),
            });
            match outcome {
                Ok(result) => cx.out.line(format_args!("  {name} {result}."))?,
                Err(error) => {
                    failures += 1;
                    cx.err.error(format_args!("{name}: {}", with_advice(&error)))?;
                }
            }
        }
        Ok(failures)
    }

    fn begin(&self, client: &Client, id: AllocId) -> Result<Pending> {
        let api = client.alloc(id);
        let no_shutdown_delay = self.no_shutdown_delay;
        if self.reschedule {
            return Ok(Pending::Replacement(api.stop().with(StopAllocQuery { no_shutdown_delay }).send()?.eval_id));
        }
        let alloc = api.get().send()?.stub;
        let tasks =
            alloc.tasks().filter(|(name, task)| if self.tasks.is_empty() { is_live(task) } else { self.names(name) });
        let started: BTreeMap<_, _> = tasks.map(|(name, task)| (name.to_owned(), task.started_at)).collect();
        let named = if self.tasks.is_empty() { vec![None] } else { started.keys().cloned().map(Some).collect() };
        for task_name in named {
            api.restart(&RestartRequest { task_name, all_tasks: self.all_tasks, no_shutdown_delay }).send()?;
        }
        Ok(Pending::InPlace(started))
    }

    /// Whether the next batch is to follow, once it is time for that. An answer may set a new `wait`.
    fn should_continue(&self, cx: &Context, has_failed: bool, wait: &mut BatchWait) -> Result<bool> {
        if has_failed && self.on_error == OnError::Fail {
            return Ok(false);
        }
        let must_ask = has_failed || matches!(wait, BatchWait::Ask);
        if must_ask && !self.yes && !ask_to_continue(cx, has_failed, wait)? {
            return Ok(false);
        }
        if let BatchWait::For(time) = wait {
            std::thread::sleep(**time);
        }
        Ok(true)
    }
}

/// Asks until there is an answer. One that is a duration means yes, and sets `wait`.
fn ask_to_continue(cx: &Context, has_failed: bool, wait: &mut BatchWait) -> Result<bool> {
    let choices = if has_failed { "y/N" } else { "Y/n" };
    loop {
        cx.out.line(format_args!("Go on with the next batch? [{choices}, or a time to wait between batches]"))?;
        let Some(answer) = stdin().lines().next().transpose()? else { return Ok(false) };
        match answer.trim().to_lowercase().as_str() {
            "y" | "yes" => return Ok(true),
            "n" | "no" => return Ok(false),
            "" => return Ok(!has_failed),
            other => {
                if let Ok(time) = other.parse() {
                    *wait = BatchWait::For(time);
                    return Ok(true);
                }
            }
        }
    }
}

/// Whether a task runs, or is between two runs.
fn is_live(task: &TaskState) -> bool {
    describe::has_started(task) && task.state != TaskPhase::Dead
}

/// An allocation whose only task is between two runs is `pending`, and must not be skipped for that.
fn is_restartable(alloc: &AllocStub) -> bool {
    let is_up = match alloc.client_status {
        AllocStatus::Running => true,
        AllocStatus::Pending => alloc.tasks().any(|(_, task)| is_live(task)),
        _ => false,
    };
    is_up && alloc.desired_status == DesiredStatus::Run
}

fn ensure_live(alloc: &AllocStub) -> Result<()> {
    ensure!(alloc.desired_status == DesiredStatus::Run, "it was stopped meanwhile");
    let status = alloc.client_status;
    let is_down = matches!(status, AllocStatus::Failed | AllocStatus::Lost | AllocStatus::Unknown);
    ensure!(!is_down, "its status is now {}", word(status));
    Ok(())
}

/// Follows an allocation until `is_done`. It is an error if the allocation stops or fails first.
fn await_alloc(client: &Client, id: AllocId, is_done: impl Fn(&AllocStub) -> bool) -> Result<()> {
    let mut index = 0;
    loop {
        let alloc = client.alloc(id).get().next_change(&mut index, BLOCKING_WAIT)?.stub;
        ensure_live(&alloc)?;
        if is_done(&alloc) {
            return Ok(());
        }
    }
}

fn await_tasks(client: &Client, id: AllocId, started: &BTreeMap<String, Option<Time>>) -> Result<()> {
    let is_back = |task: &TaskState, before: Option<Time>| match task.state {
        TaskPhase::Running => task.started_at != before,
        TaskPhase::Dead => !task.failed,
        TaskPhase::Pending => false,
    };
    await_alloc(client, id, |alloc| {
        alloc.tasks().all(|(name, task)| started.get(name).is_none_or(|&before| is_back(task, before)))
    })
}

/// Waits until the checks of an allocation pass, for at most its group's `healthy_deadline`.
/// The keys of `restarted` are the tasks that were restarted in place.
fn await_checks(client: &Client, id: AllocId, restarted: &BTreeMap<String, Option<Time>>) -> Result<()> {
    let began = Instant::now();
    let mut index = 0;
    loop {
        let Allocation { stub: alloc, job, .. } = client.alloc(id).get().next_change(&mut index, CHECK_POLL)?;
        ensure_live(&alloc)?;
        let Some(group) = job.as_ref().and_then(|job| job.spec.group(&alloc.task_group)) else { return Ok(()) };
        let wanted: usize = group.lasting_services().map(|service| service.checks.len()).sum();
        let ignores_checks = group.update.health_check == HealthCheck::TaskStates;
        if wanted == 0 || ignores_checks || alloc.client_status == AllocStatus::Complete {
            return Ok(());
        }
        // A group's service stays registered while another of its tasks runs, so its checks may be from before.
        let starts = alloc.tasks().filter(|(name, _)| group.tasks.len() > 1 && restarted.contains_key(*name));
        let restarted_at = starts.filter_map(|(_, task)| task.started_at).max();
        let mut checks = Vec::from_iter(latest_checks(client, id)?.decode()?.into_values());
        checks.retain(|check| group.task(&check.task).is_none_or(Task::keeps_running));
        let Some(obstacle) = unmet_check(&checks, wanted, restarted_at) else { return Ok(()) };
        let deadline = group.update.healthy_deadline;
        ensure!(
            deadline.is_zero() || began.elapsed() < *deadline,
            "after its `healthy_deadline` of {deadline}, {obstacle}"
        );
    }
}

/// What keeps an allocation with `wanted` checks from counting as healthy. The checks of the group itself must have
/// been probed after `restarted_at`.
fn unmet_check(checks: &[Check], wanted: usize, restarted_at: Option<Time>) -> Option<String> {
    let restarted_second = restarted_at.map(|Time(at)| at.since(Timestamp(0)).as_secs());
    let unmet = |Check { check, service, task, on_update, health, timestamp, .. }: &Check| {
        let is_from_before = task.is_empty() && *on_update != OnUpdate::Ignore && Some(*timestamp) <= restarted_second;
        let state = match health.satisfies(*on_update) {
            false => format!("is {health}"),
            true => is_from_before.then(|| "has not run again".to_owned())?,
        };
        Some(format!("check `{check}` of service {service:?} {state}"))
    };
    checks.iter().find_map(unmet).or_else(|| (checks.len() < wanted).then(|| "not all its checks run".into()))
}

/// Returns the id of the allocation that runs in place of `id`.
fn await_replacement(client: &Client, id: AllocId, eval: EvalId) -> Result<AllocId> {
    let mut index = 0;
    loop {
        let eval = client.eval(eval).get().next_change(&mut index, BLOCKING_WAIT)?;
        if eval.status != EvalStatus::Pending {
            break;
        }
        explain::unless_faulty(&client.job(&eval.job_id).why().send()?)?;
    }
    let stopped = client.alloc(id).get().send()?.stub;
    let next = stopped.next_allocation.with_context(|| {
        format!("it is stopped, and has no replacement yet. `drover why {}` says why.", stopped.job_id)
    })?;
    await_alloc(client, next, |alloc| alloc.client_status != AllocStatus::Pending)
        .with_context(|| format!("its replacement {next} does not run"))?;
    await_checks(client, next, &BTreeMap::new()).with_context(|| format!("its replacement {next} is not healthy"))?;
    Ok(next)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_of_the_allocations_is_rounded_up() {
        let size = |text: &str| text.parse::<BatchSize>().map(|size| size.of(5)).ok();
        assert_eq!(["2", "50%", "1%", "100%"].map(size), [Some(2), Some(3), Some(1), Some(5)]);
        assert_eq!(["0", "0%", "101%", "-1", "many"].map(size), [None; 5]);
    }
}
