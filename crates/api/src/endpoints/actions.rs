//! The commands that a job's `action` blocks offer.

use axum::response::Response;
use drover_model::AllocId;
use drover_model::job::{Action, Group, Task};
use serde::Serialize;

use super::exec;
use crate::context::Context;
use crate::error::{Error, Result};

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct ActionView<'a> {
    #[serde(flatten)]
    action: &'a Action,
    task_group_name: &'a str,
    task_name: &'a str,
}

pub(super) fn list(cx: &Context) -> Result<Response> {
    fn of_task<'a>(group: &'a Group, task: &'a Task) -> impl Iterator<Item = ActionView<'a>> {
        task.actions.iter().map(|action| ActionView { action, task_group_name: &group.name, task_name: &task.name })
    }
    let groups = cx.record()?.job().groups.iter();
    cx.json(groups.flat_map(|group| group.tasks.iter().flat_map(|task| of_task(group, task))).collect::<Vec<_>>())
}

/// It is the action of the version that the allocation runs.
pub(super) async fn run(cx: Context) -> Result<Response> {
    let id: AllocId = cx.parsed("alloc_id")?.map_or_else(|| cx.required("allocID"), Ok)?;
    let alloc = cx.state.alloc(id).filter(|alloc| alloc.job == cx.job());
    let alloc = alloc.ok_or_else(|| Error::not_found(format_args!("allocation {id} of job {}", cx.job())))?;
    let (task, name) = (exec::task_of(&cx, alloc)?, cx.required::<String>("action")?);
    let action = task.actions.iter().find(|action| action.name == name).ok_or_else(|| {
        let known: Vec<_> = task.actions.iter().map(|action| action.name.as_str()).collect();
        let known = if known.is_empty() { "none".into() } else { known.join(", ") };
        Error::invalid(format_args!("task {:?} has no action {name:?}. It has: {known}", task.name))
    })?;
    exec::open(&cx, alloc, task, std::iter::once(&action.command).chain(&action.args).cloned().collect()).await
}
