//! `drover alloc`.

mod checks;
mod exec;
mod files;
mod frames;
mod status;
mod terminal;

use anyhow::{Context as _, Result, bail, ensure};
use clap::{Args, Subcommand};
use serde_json::{Value, json};

pub use checks::latest_checks;
pub use exec::{Attachment, Exec};
pub use files::{Fs, Logs, Part, last_lines, log_request};
pub use frames::unframed;
pub use status::{Status, in_brief, print_list};

use super::client::{Client, path};
use super::follow::Follower;
use super::output::Detail;
use super::records::{Alloc, FullAlloc, Receipt};
use super::{Context, Outcome, find};

#[derive(Subcommand)]
pub enum Command {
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
pub struct Tasks {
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
    pub fn run(self, cx: &Context) -> Outcome {
        match self {
            Self::Status(command) => command.run(cx),
            Self::Checks(command) => command.run(cx),
            Self::Logs(command) => command.run(cx),
            Self::Fs(command) => command.run(cx),
            Self::Exec(command) => command.run(cx),
            Self::Signal { tasks, signal } => {
                let which = tasks.send(cx, "signal", |task| json!({ "Task": task, "Signal": signal }))?;
                cx.done(format_args!("Sent {signal} to {which}."))
            }
            Self::Restart { tasks, all_tasks } => {
                let which = tasks.send(cx, "restart", |task| json!({ "TaskName": task, "AllTasks": all_tasks }))?;
                cx.done(format_args!("Restarting {which}."))
            }
            Self::Stop { id, detach, no_shutdown_delay, detail } => {
                let (alloc, client) = Choice::default().find(cx, &id)?;
                let request = client.put(path!("/v1/allocation/{}/stop", alloc.id), json!({}));
                let Receipt { eval_id, .. } = request.flag("no_shutdown_delay", no_shutdown_delay).read()?;
                if detach {
                    return cx.done(eval_id);
                }
                cx.out.line(format_args!("{} ({}) is stopping.", alloc.name, detail.id(&alloc.id)))?;
                Follower { cx, client: &client, detail }.evaluation(&eval_id)
            }
        }
    }
}

impl Tasks {
    /// Asks the node to do something, and says to what.
    fn send(self, cx: &Context, verb: &str, body: impl FnOnce(&str) -> Value) -> Result<String> {
        let (alloc, client) = Choice::default().find(cx, &self.id)?;
        let task = self.task.or(self.task_flag).map(|task| choose_task(&alloc, Some(task))).transpose()?;
        client
            .put(path!("/v1/client/allocation/{}/{}", alloc.id, verb), body(task.as_deref().unwrap_or_default()))
            .send()?;
        Ok(format!("{} of {} ({})", task.as_deref().unwrap_or("the tasks"), alloc.name, self.detail.id(&alloc.id)))
    }
}

/// How the argument that names an allocation is to be taken.
#[derive(Args, Default)]
struct Choice {
    /// Take the argument as a job, and use its newest running allocation
    #[arg(long)]
    job: bool,
    /// With -job, only allocations of this group
    #[arg(long, requires = "job")]
    group: Option<String>,
}

impl Choice {
    /// The allocation, and a client in its namespace.
    fn find(&self, cx: &Context, typed: &str) -> Result<(Alloc, Client)> {
        let client = cx.client()?;
        let alloc = if self.job { self.of_job(&client, typed)? } else { find::alloc(&client, typed)? };
        let client = client.in_namespace(&alloc.namespace);
        Ok((alloc, client))
    }

    fn of_job(&self, client: &Client, typed: &str) -> Result<Alloc> {
        let (job, client) = find::job(client, typed)?;
        let mut allocs: Vec<Alloc> = client.get(path!("/v1/job/{}/allocations", job.id)).read()?;
        ensure!(!allocs.is_empty(), "{0} has no allocations. `drover why {0}` says why.", job.id);
        allocs.retain(|alloc| self.group.as_ref().is_none_or(|group| *group == alloc.task_group));
        let best = allocs.into_iter().max_by_key(|alloc| (alloc.client_status == "running", alloc.create_index));
        best.with_context(|| format!("{} has no allocation in that group", job.id))
    }
}

/// For an allocation of which its node has said nothing yet, as while a container starts.
fn only_task(client: &Client, alloc: &Alloc) -> Result<Option<String>> {
    let full: FullAlloc = client.get(path!("/v1/allocation/{}", alloc.id)).read()?;
    let tasks = full.allocated_resources.tasks;
    Ok((tasks.len() == 1).then(|| tasks.into_keys().collect()))
}

/// The task that was named, or the allocation's only one.
fn choose_task(alloc: &Alloc, named: Option<String>) -> Result<String> {
    let tasks: Vec<&str> = alloc.task_states.keys().map(String::as_str).collect();
    match (named, tasks.as_slice()) {
        (Some(task), _) if tasks.is_empty() || tasks.contains(&task.as_str()) => Ok(task),
        (None, [only]) => Ok((*only).to_owned()),
        (None, []) => bail!("{} has not started yet. `drover why {}` says why.", alloc.name, alloc.job_id),
        (None, _) => bail!("{} has several tasks. Choose one with -task: {}", alloc.name, tasks.join(", ")),
        (Some(task), _) => bail!("{} has no task {task:?}. It has: {}", alloc.name, tasks.join(", ")),
    }
}
