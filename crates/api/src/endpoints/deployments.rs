//! Deployments, and going back to an earlier version.

use std::sync::Arc;

use axum::http::StatusCode;
use axum::response::Response;
use drover_model::deployment::Deployment;
use drover_model::version::JobVersion;
use drover_model::{DeploymentId, Index};
use drover_state::{Command, DeploymentAction, DeploymentCommand, Resubmission, State, Table};
use serde_json::json;

use super::{allocs, jobs, submit};
use crate::context::Context;
use crate::error::{Error, Result};
use crate::fields::Fields;
use crate::views::deployment::{DeploymentView, reverted_to};

pub(super) fn changed(cx: &Context) -> Index {
    cx.deployment().map_or(cx.state.modified(Table::Deployments), |deployment| deployment.modified.index)
}

pub(super) fn allocs_changed(cx: &Context) -> Index {
    let job = cx.deployment().ok().and_then(|deployment| cx.state.job(&deployment.job));
    job.map_or(cx.state.modified(Table::Allocs), |job| job.modified.index)
}

pub(super) fn with_prefix<'a>(state: &'a State, prefix: &str) -> impl Iterator<Item = &'a Arc<Deployment>> {
    DeploymentId::with_prefix(prefix).into_iter().flat_map(|ids| state.deployments(ids))
}

fn show<'a>(cx: &'a Context, deployments: impl Iterator<Item = &'a Arc<Deployment>>) -> Result<Response> {
    cx.page(deployments, |it| cx.by_age(it.created.index, it.id), |&it| DeploymentView::new(&cx.state, it, &cx.caller))
}

pub(super) fn list(cx: &Context) -> Result<Response> {
    show(cx, with_prefix(&cx.state, cx.prefix()).filter(|deployment| cx.scope.covers(&deployment.job.namespace)))
}

pub(super) fn read(cx: &Context) -> Result<Response> {
    cx.json(DeploymentView::new(&cx.state, cx.deployment()?, &cx.caller))
}

pub(super) fn allocs(cx: &Context) -> Result<Response> {
    let deployment = cx.deployment()?;
    let of_job = cx.state.allocs_of_job(&deployment.job).map(|alloc| &**alloc);
    allocs::show(cx, of_job.filter(|alloc| alloc.deployment_status.is_some() && alloc.revision == deployment.revision))
}

pub(super) fn latest_of_job(cx: &Context) -> Result<Response> {
    cx.json(
        cx.state.latest_deployment(&cx.job()).map(|deployment| DeploymentView::new(&cx.state, deployment, &cx.caller)),
    )
}

pub(super) fn of_job(cx: &Context) -> Result<Response> {
    let (job, all) = (cx.job(), cx.flag("all")?);
    let since = cx.state.job(&job).filter(|_| !all).map(|record| record.created.index);
    show(cx, cx.state.deployments_of_job(&job).filter(|deployment| Some(deployment.created.index) > since))
}

pub(super) async fn promote(cx: Context) -> Result<Response> {
    give(cx, |fields| match (fields.take("All")?, fields.take::<Vec<String>>("Groups")?) {
        (true, _) => Ok(DeploymentAction::Promote(Vec::new())),
        (false, groups) if groups.is_empty() => Err(Error::invalid("set `All`, or name the `Groups` to promote")),
        (false, groups) => Ok(DeploymentAction::Promote(groups)),
    })
    .await
}

pub(super) async fn fail(cx: Context) -> Result<Response> {
    give(cx, |_| Ok(DeploymentAction::Fail)).await
}

pub(super) async fn pause(cx: Context) -> Result<Response> {
    give(cx, |fields| Ok(if fields.take("Pause")? { DeploymentAction::Pause } else { DeploymentAction::Resume })).await
}

pub(super) async fn set_health(cx: Context) -> Result<Response> {
    let read = |fields: &mut Fields| {
        let (healthy, unhealthy): (Vec<_>, Vec<_>) =
            (fields.take("HealthyAllocationIDs")?, fields.take("UnhealthyAllocationIDs")?);
        if healthy.is_empty() && unhealthy.is_empty() {
            return Err(Error::invalid("name `HealthyAllocationIDs` or `UnhealthyAllocationIDs`"));
        }
        Ok(DeploymentAction::Judge { healthy, unhealthy })
    };
    give(cx, read).await
}

async fn give(cx: Context, read: fn(&mut Fields) -> Result<DeploymentAction>) -> Result<Response> {
    let (deployment, eval) = (cx.deployment()?.id, cx.new_eval());
    let order =
        cx.fields().await?.read(|fields| fields.name("DeploymentID", &cx.subject).and_then(|_| read(fields)))?;
    let tell = |state: &State| {
        cx.json(json!({
            "EvalID": eval,
            "EvalCreateIndex": state.index(),
            "DeploymentModifyIndex": state.deployment(deployment).map(|it| it.modified.index),
            "RevertedJobVersion": state.deployment(deployment).and_then(|it| reverted_to(it)),
            "Index": state.index(),
        }))
    };
    cx.write(Command::Deployment(DeploymentCommand::Order { deployment, order, eval }), tell).await
}

/// The version that the body names by its number or its tag.
fn target<'a>(cx: &'a Context, fields: &mut Fields) -> Result<&'a Arc<JobVersion>> {
    match (fields.take("JobVersion")?, fields.text("TaggedVersion")?) {
        (number, None) => jobs::version(cx, number),
        (0, Some(tag)) => {
            let tagged = cx.record()?.tagged(&tag).and_then(|revision| cx.state.version(revision));
            tagged.ok_or_else(|| Error::not_found(format_args!("tag {tag:?} of job {}", cx.job())))
        }
        _ => Err(Error::invalid("give `JobVersion` or `TaggedVersion`, not both")),
    }
}

pub(super) async fn revert(cx: Context) -> Result<Response> {
    submit::check_open(&cx)?;
    let eval = cx.new_eval();
    let read = move |cx: &Context, fields: &mut Fields| {
        fields.name("JobID", &cx.subject)?;
        let (current, target) = (&cx.record()?.current, target(cx, fields)?);
        let JobVersion { job, source, number, .. } = &**target;
        if let Some(prior) = fields.optional::<u64>("EnforcePriorVersion")?.filter(|&prior| prior != current.number) {
            let message = format_args!("expected version {prior}, but the job is at version {}", current.number);
            return Err(Error::new(StatusCode::CONFLICT, message));
        } else if *number == current.number {
            return Err(Error::invalid(format_args!("version {number} is the current one")));
        } else if target.stopped {
            return Err(Error::invalid(format_args!("version {number} only stopped the job: revert to one that ran")));
        }
        submit::check_runnable(cx, job)?;
        let (job, source, expected) = (job.clone(), source.clone(), Some(current.submitted.index));
        Ok(DeploymentCommand::Resubmit { job, source, expected, how: Resubmission::Revert, eval })
    };
    let (cx, command) = cx.digest(read).await?;
    cx.write(Command::Deployment(command), |state| cx.json(submit::receipt(state, eval, ""))).await
}

pub(super) async fn set_stable(cx: Context) -> Result<Response> {
    let command = cx.fields().await?.read(|fields| {
        fields.name("JobID", &cx.subject)?;
        let revision = jobs::version(&cx, fields.take("JobVersion")?)?.revision();
        Ok(DeploymentCommand::SetStable { job: cx.job(), revision, stable: fields.take("Stable")? })
    })?;
    let tell = |state: &State| cx.json(json!({ "JobModifyIndex": state.index(), "Index": state.index() }));
    cx.write(Command::Deployment(command), tell).await
}
