//! `drover job restart`.

use std::collections::BTreeMap;
use std::io::stdin;
use std::num::NonZeroUsize;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use clap::{Args, ValueEnum};
use drover_model::Job as Spec;
use drover_model::job::{JobKind, Nanos};
use serde_json::json;

use crate::client::{Client, path};
use crate::output::{Detail, GOOD, counted};
use crate::records::{Alloc, Eval, Receipt, records};
use crate::{Context, DONE, Outcome, find};

const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Restart {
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

records! {
    /// An allocation, as far as it shows that a restart is over.
    struct Watched {
        desired_status: String,
        client_status: String,
        next_allocation: String,
        task_states: BTreeMap<String, Run>,
    }

    struct Run {
        state: String,
        failed: bool,
        started_at: Option<String>,
    }
}

/// A restart that has been asked for.
enum Begun {
    /// When each of the tasks that restart had last started.
    InPlace(BTreeMap<String, Option<String>>),
    Replacement {
        eval: String,
    },
}

impl Restart {
    pub fn run(self, cx: &Context) -> Outcome {
        let (job, client) = find::job(&cx.client()?, &self.job)?;
        let allocs = self.choose(&client, &super::stored(&client, &job.id)?)?;
        if allocs.is_empty() {
            return cx.done(format_args!("{} has no running allocation to restart.", job.id));
        }
        let batches = allocs.chunks(self.batch_size.of(allocs.len()));
        let (count, mut wait, mut failed) = (batches.len(), self.batch_wait, 0);
        for (number, batch) in (1..).zip(batches) {
            cx.out.line(format_args!("Batch {number} of {count}:"))?;
            let failures = self.restart_batch(cx, &client, batch)?;
            failed += failures;
            if number < count && !self.goes_on(cx, failures > 0, &mut wait)? {
                bail!("stopped after batch {number} of {count}; the rest was not restarted");
            }
        }
        ensure!(failed == 0, "{failed} of {} did not restart", counted(allocs.len(), "allocation", "allocations"));
        let all = counted(allocs.len(), "allocation", "allocations");
        cx.out.styled(GOOD, format_args!("{} has restarted: {all}.", job.id))?;
        DONE
    }

    /// The running allocations that the flags name, once those are known to make sense.
    fn choose(&self, client: &Client, job: &Spec) -> Result<Vec<Alloc>> {
        ensure!(!(self.reschedule && job.kind == JobKind::Sysbatch), "a sysbatch job cannot be rescheduled");
        for group in &self.groups {
            job.group(group).with_context(|| format!("{} has no group {group:?}", job.id))?;
        }
        let is_chosen = |group: &String| self.groups.is_empty() || self.groups.contains(group);
        for task in &self.tasks {
            let exists = job.groups.iter().any(|group| is_chosen(&group.name) && group.task(task).is_some());
            ensure!(
                exists,
                "{} has no task {task:?}{}",
                job.id,
                if self.groups.is_empty() { "" } else { " in those groups" }
            );
        }
        let mut allocs: Vec<Alloc> = client.get(path!("/v1/job/{}/allocations", job.id)).read()?;
        allocs.retain(|alloc| {
            (alloc.desired_status.as_str(), alloc.client_status.as_str()) == ("run", "running")
                && is_chosen(&alloc.task_group)
                && (self.tasks.is_empty() || self.tasks.iter().any(|task| alloc.task_states.contains_key(task)))
        });
        allocs.sort_by(|a, b| (&a.task_group, a.name.len(), &a.name).cmp(&(&b.task_group, b.name.len(), &b.name)));
        Ok(allocs)
    }

    /// Begins each restart, then waits for each. Returns how many failed.
    fn restart_batch(&self, cx: &Context, client: &Client, batch: &[Alloc]) -> Result<usize> {
        let begun: Vec<_> = batch.iter().map(|alloc| self.begin(client, alloc)).collect();
        let mut failures = 0;
        for (alloc, begun) in batch.iter().zip(begun) {
            let name = format!("{} ({})", alloc.name, self.detail.id(&alloc.id));
            let outcome = begun.and_then(|begun| match begun {
                Begun::InPlace(before) => await_tasks(client, &alloc.id, &before).map(|()| "runs again".to_owned()),
                Begun::Replacement { eval } => await_replacement(client, &alloc.id, &eval)
                    .map(|next| format!("is replaced by {}", self.detail.id(&next))),
            });
            match outcome {
                Ok(news) => cx.out.line(format_args!("  {name} {news}."))?,
                Err(error) => {
                    failures += 1;
                    cx.err.error(format_args!("{name}: {error:#}"))?;
                }
            }
        }
        Ok(failures)
    }

    fn begin(&self, client: &Client, alloc: &Alloc) -> Result<Begun> {
        if self.reschedule {
            let request = client.put(path!("/v1/allocation/{}/stop", alloc.id), json!({}));
            let Receipt { eval_id, .. } = request.flag("no_shutdown_delay", self.no_shutdown_delay).read()?;
            return Ok(Begun::Replacement { eval: eval_id });
        }
        let mut tasks = client.get(path!("/v1/allocation/{}", alloc.id)).read::<Watched>()?.task_states;
        tasks
            .retain(|name, run| if self.tasks.is_empty() { run.state == "running" } else { self.tasks.contains(name) });
        let named = if self.tasks.is_empty() { vec![None] } else { tasks.keys().map(Some).collect() };
        for task in named {
            let body =
                json!({ "TaskName": task, "AllTasks": self.all_tasks, "NoShutdownDelay": self.no_shutdown_delay });
            client.put(path!("/v1/client/allocation/{}/restart", alloc.id), body).send()?;
        }
        Ok(Begun::InPlace(tasks.into_iter().map(|(name, run)| (name, run.started_at)).collect()))
    }

    /// Whether the next batch is to follow, once it is time for that. An answer may set a new `wait`.
    fn goes_on(&self, cx: &Context, has_failed: bool, wait: &mut BatchWait) -> Result<bool> {
        if has_failed && self.on_error == OnError::Fail {
            return Ok(false);
        }
        while !self.yes && (has_failed || matches!(wait, BatchWait::Ask)) {
            let choices = if has_failed { "y/N" } else { "Y/n" };
            cx.out.line(format_args!("Go on with the next batch? [{choices}, or a time to wait between batches]"))?;
            let Some(answer) = stdin().lines().next().transpose()? else { return Ok(false) };
            match answer.trim().to_lowercase().as_str() {
                "y" | "yes" => {}
                "" if !has_failed => {}
                "" | "n" | "no" => return Ok(false),
                other => match other.parse() {
                    Ok(time) => *wait = BatchWait::For(time),
                    Err(_) => continue,
                },
            }
            break;
        }
        if let BatchWait::For(time) = wait {
            std::thread::sleep(**time);
        }
        Ok(true)
    }
}

/// Follows an allocation until `verdict` has one.
fn watch<T>(client: &Client, id: &str, verdict: impl Fn(Watched) -> Result<Option<T>>) -> Result<T> {
    let mut index = 0;
    loop {
        if let Some(result) = verdict(client.get(path!("/v1/allocation/{}", id)).changed(&mut index, PATIENCE)?)? {
            return Ok(result);
        }
    }
}

impl Watched {
    fn check_sound(&self) -> Result<()> {
        ensure!(self.desired_status == "run", "it was stopped meanwhile");
        let status = &self.client_status;
        ensure!(!matches!(status.as_str(), "failed" | "lost" | "unknown"), "its status is now {status}");
        Ok(())
    }
}

fn await_tasks(client: &Client, id: &str, before: &BTreeMap<String, Option<String>>) -> Result<()> {
    watch(client, id, |alloc| {
        alloc.check_sound()?;
        let is_back = |(name, started): (&String, &Option<String>)| {
            let has_run = |run: &Run| run.state == "running" && run.started_at != *started;
            alloc.task_states.get(name).is_some_and(|run| has_run(run) || run.state == "dead" && !run.failed)
        };
        Ok(before.iter().all(is_back).then_some(()))
    })
}

/// Gives the id of the allocation that runs in place of `id`.
fn await_replacement(client: &Client, id: &str, eval: &str) -> Result<String> {
    let mut index = 0;
    let eval = loop {
        let eval: Eval = client.get(path!("/v1/evaluation/{}", eval)).changed(&mut index, PATIENCE)?;
        if eval.status != "pending" {
            break eval;
        }
    };
    let next = client.get(path!("/v1/allocation/{}", id)).read::<Watched>()?.next_allocation;
    ensure!(!next.is_empty(), "it is stopped, and has no replacement yet. `drover why {}` says why.", eval.job_id);
    let has_started = |alloc: Watched| alloc.check_sound().map(|()| (alloc.client_status != "pending").then_some(()));
    watch(client, &next, has_started).with_context(|| format!("its replacement {next} does not run"))?;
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
