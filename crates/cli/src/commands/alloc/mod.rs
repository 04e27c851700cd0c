//! `drover alloc`.

mod checks;
mod exec;
mod files;
mod status;

use anyhow::{Context as _, Result, bail, ensure};
use clap::{Args, Subcommand};
use drover_client::{Client, WriteRequest};
use drover_command::{Context, Detail, Outcome, find};
use drover_model::AllocId;
use drover_model::alloc::progress::AllocStatus;
use drover_wire::alloc::{AllocStub, RestartRequest, SignalRequest, StopAllocQuery};
use serde::de::DeserializeOwned;

use crate::follow::Follower;

pub(crate) use self::checks::latest_checks;
pub(crate) use self::exec::{Exec, ExecFlags};
pub(crate) use self::files::{FileRange, Fs, Logs};
pub(crate) use self::status::{Status, job_version, print_list, summary};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Show an allocation, its tasks and their events
    Status(Status),
    /// Show an allocation's health checks, with their last output
    Checks(checks::Checks),
    /// Print a task's output
    Logs(Logs),
    /// List or print an allocation's files
    Fs(Fs),
    /// Run a command in a task, and exit as it does
    Exec(Exec),
    /// Send a signal to an allocation's tasks
    Signal {
        #[command(flatten)]
        tasks: Tasks,
        /// The signal
        #[arg(short = 's', default_value = "SIGKILL")]
        signal: String,
    },
    /// Restart an allocation's running tasks in place
    Restart {
        #[command(flatten)]
        tasks: Tasks,
        /// Run the tasks that have ended again too
        #[arg(long, conflicts_with_all = ["task", "task_flag"])]
        all_tasks: bool,
        /// Do not wait for any `shutdown_delay`
        #[arg(long)]
        no_shutdown_delay: bool,
    },
    /// Stop an allocation, and have it replaced
    Stop {
        /// The start of the allocation's id
        id: String,
        /// Return as soon as the request is stored
        #[arg(long)]
        detach: bool,
        /// Do not wait for any `shutdown_delay`
        #[arg(long)]
        no_shutdown_delay: bool,
        #[command(flatten)]
        detail: Detail,
    },
}

/// One task of an allocation, or all of them.
#[derive(Args)]
pub(crate) struct Tasks {
    /// The start of the allocation's id
    id: String,
    /// Only this task
    task: Option<String>,
    /// The same as naming the task after the id
    #[arg(long = "task", value_name = "TASK", conflicts_with = "task")]
    task_flag: Option<String>,
    #[command(flatten)]
    detail: Detail,
}

impl Command {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        match self {
            Self::Status(command) => command.run(cx),
            Self::Checks(command) => command.run(cx),
            Self::Logs(command) => command.run(cx),
            Self::Fs(command) => command.run(cx),
            Self::Exec(command) => command.run(cx),
            Self::Signal { tasks, signal } => {
                let which = tasks
                    .send(cx, |alloc, task| alloc.signal(&SignalRequest { task, signal: Some(signal.clone()) }))?;
                cx.done(format_args!("Sent {signal} to {which}."))
            }
            Self::Restart { tasks, all_tasks, no_shutdown_delay } => {
                let request = |task_name| RestartRequest { task_name, all_tasks, no_shutdown_delay };
                let which = tasks.send(cx, |alloc, task| alloc.restart(&request(task)))?;
                cx.done(format_args!("Restarting {which}."))
            }
            Self::Stop { id, detach, no_shutdown_delay, detail } => {
                let (alloc, client) = AllocSelector::default().find(cx, &id)?;
                let eval = client.alloc(alloc.id).stop().with(StopAllocQuery { no_shutdown_delay }).send()?.eval_id;
                if detach {
                    return cx.done(eval);
                }
                cx.out.line(format_args!("{} ({}) is stopping.", alloc.name, detail.id(alloc.id)))?;
                Follower { cx, client: &client, detail }.evaluation(eval)
            }
        }
    }
}

impl Tasks {
    /// Sends what `request` makes of the allocation and the task, and returns words for those.
    fn send<T: DeserializeOwned>(
        self,
        cx: &Context,
        request: impl FnOnce(drover_client::resources::Alloc<'_>, Option<String>) -> WriteRequest<T>,
    ) -> Result<String> {
        let (alloc, client) = AllocSelector::default().find(cx, &self.id)?;
        let task = self.task.or(self.task_flag).map(|task| choose_task(&alloc, Some(task))).transpose()?;
        request(client.alloc(alloc.id), task.clone()).send()?;
        Ok(format!("{} of {} ({})", task.as_deref().unwrap_or("the tasks"), alloc.name, self.detail.id(alloc.id)))
    }
}

/// How the argument that names an allocation is to be taken.
#[derive(Args, Default)]
struct AllocSelector {
    /// Take the argument as a job, and use its newest running allocation
    #[arg(long)]
    job: bool,
    /// With -job, only allocations of this group
    #[arg(long, requires = "job")]
    group: Option<String>,
}

impl AllocSelector {
    /// The allocation, and a client in its namespace.
    fn find(&self, cx: &Context, typed: &str) -> Result<(AllocStub, Client)> {
        let client = cx.client()?;
        let alloc = if self.job { self.of_job(&client, typed)? } else { find::alloc(&client, typed)? };
        let client = client.in_namespace(&alloc.namespace);
        Ok((alloc, client))
    }

    fn of_job(&self, client: &Client, typed: &str) -> Result<AllocStub> {
        let job = find::job(client, typed)?;
        let mut allocs = job.api().allocs().send()?;
        ensure!(!allocs.is_empty(), "{0} has no allocations. `drover why {0}` says why.", job.id);
        allocs.retain(|alloc| self.group.as_ref().is_none_or(|group| *group == *alloc.task_group));
        let best =
            allocs.into_iter().max_by_key(|alloc| (alloc.client_status == AllocStatus::Running, alloc.create_index));
        best.with_context(|| format!("{} has no allocation in that group", job.id))
    }
}

/// The only task of an allocation of which its node has reported nothing yet, as while a container starts.
fn only_task(client: &Client, alloc: AllocId) -> Result<Option<String>> {
    let tasks = client.alloc(alloc).get().send()?.stub.allocated_resources.unwrap_or_default().tasks;
    Ok((tasks.len() == 1).then(|| tasks.into_keys().collect()))
}

/// The task that was named, or the allocation's only one.
fn choose_task(alloc: &AllocStub, named: Option<String>) -> Result<String> {
    let tasks: Vec<&str> = alloc.tasks().map(|(name, _)| name).collect();
    match (named, tasks.as_slice()) {
        (Some(task), _) if tasks.is_empty() || tasks.contains(&task.as_str()) => Ok(task),
        (None, [only]) => Ok((*only).to_owned()),
        (None, []) => bail!("{} has not started yet. `drover why {}` says why.", alloc.name, alloc.job_id),
        (None, _) => bail!("{} has several tasks. Choose one with -task: {}", alloc.name, tasks.join(", ")),
        (Some(task), _) => bail!("{} has no task {task:?}. It has: {}", alloc.name, tasks.join(", ")),
    }
}
