//! `drover job action`.

use anyhow::{Context as _, Result, bail, ensure};
use clap::Args;
use drover_command::{Context, FoundJob, Outcome, find};
use drover_model::alloc::progress::AllocStatus;
use drover_wire::alloc::{AllocStub, DesiredStatus};
use drover_wire::job::JobAction;

use crate::commands::alloc::ExecFlags;

#[derive(Args)]
pub(crate) struct Action {
    /// The name of the `action` block
    action: String,
    /// The job, or the start of its name
    #[arg(long)]
    job: String,
    /// The start of an allocation's id [default: the newest that runs]
    #[arg(long, value_name = "ID")]
    alloc: Option<String>,
    /// The group, if several have such an action
    #[arg(long)]
    group: Option<String>,
    /// The task, if several have such an action
    #[arg(long)]
    task: Option<String>,
    #[command(flatten)]
    flags: ExecFlags,
}

impl Action {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let job = find::job(&cx.client()?, &self.job)?;
        let named = self.alloc.as_deref().map(|typed| find::alloc(&job.client, typed)).transpose()?;
        ensure!(named.as_ref().is_none_or(|alloc| *alloc.job_id == job.id), "that is no allocation of {}", job.id);
        let group = named.as_ref().map(|alloc| &*alloc.task_group).or(self.group.as_deref());

        let actions = job.api().actions().send()?;
        let fits = |action: &&JobAction| {
            action.name == self.action
                && group.is_none_or(|group| group == action.task_group_name)
                && self.task.as_ref().is_none_or(|task| *task == action.task_name)
        };
        let action = match actions.iter().filter(fits).collect::<Vec<_>>()[..] {
            [only] => only,
            [] if actions.is_empty() => bail!("{} has no `action` block", job.id),
            [] => bail!("{} has no such action. It has:{}", job.id, list(&actions)),
            ref several => bail!("several tasks have that action. Choose one:{}", list(several.iter().copied())),
        };
        let alloc = match named {
            Some(alloc) => alloc,
            None => newest_running(&job, &action.task_group_name)?,
        };
        self.flags.attach(cx, job.api().run_action(&action.name, alloc.id, &action.task_name))
    }
}

fn list<'a>(actions: impl IntoIterator<Item = &'a JobAction>) -> String {
    let line = |JobAction { task_group_name, task_name, name, .. }: &_| {
        format!("\n  -group={task_group_name} -task={task_name} {name}")
    };
    actions.into_iter().map(line).collect()
}

fn newest_running(job: &FoundJob, group: &str) -> Result<AllocStub> {
    let mut allocs = job.api().allocs().send()?;
    allocs.retain(|alloc| *alloc.task_group == *group && alloc.client_status == AllocStatus::Running);
    let newest =
        allocs.into_iter().max_by_key(|alloc| (alloc.desired_status == DesiredStatus::Run, alloc.create_index));
    newest.with_context(|| format!("no copy is running. `drover why {}` says why.", job.id))
}
