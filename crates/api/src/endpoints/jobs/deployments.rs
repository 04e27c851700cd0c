//! Deployments.

use std::sync::Arc;

use drover_model::deployment::Deployment;
use drover_model::{DeploymentId, Index};
use drover_state::{Command, DeploymentAction, DeploymentCommand, State, Table};
use drover_views as views;
use drover_wire as wire;
use drover_wire::alloc::{AllocListQuery, AllocStub};
use drover_wire::deployment::{AllocHealthRequest, DeploymentReceipt, FailRequest, PauseRequest, PromoteRequest};
use drover_wire::job::JobHistoryQuery;

use super::allocs;
use crate::context::Context;
use crate::endpoints::fields::check_matches_path;
use crate::error::{Error, Result};
use crate::http::answer::{Json, Page};
use crate::route::input::{Body, Query};

pub(super) fn changed(cx: &Context) -> Index {
    cx.deployment().map_or(cx.state.modified(Table::Deployments), |deployment| deployment.modified.index)
}

pub(super) fn allocs_changed(cx: &Context) -> Index {
    allocs::changed_in_job(cx, cx.deployment().ok().map(|deployment| &deployment.job))
}

pub(crate) fn with_prefix<'a>(state: &'a State, prefix: &str) -> impl Iterator<Item = &'a Arc<Deployment>> {
    DeploymentId::with_prefix(prefix).into_iter().flat_map(|ids| state.deployments(ids))
}

fn page<'a>(
    cx: &Context,
    deployments: impl Iterator<Item = &'a Arc<Deployment>>,
) -> Result<Page<wire::deployment::Deployment>> {
    cx.page(
        deployments,
        |deployment| cx.by_age(deployment.created.index, deployment.id),
        |deployment| views::deployment::full(&cx.state, deployment, &cx.caller),
    )
}

pub(super) fn list(cx: &Context) -> Result<Page<wire::deployment::Deployment>> {
    page(cx, with_prefix(&cx.state, cx.prefix()).filter(|deployment| cx.scope.covers(&deployment.job.namespace)))
}

pub(super) fn read(cx: &Context) -> Result<Json<wire::deployment::Deployment>> {
    cx.json(views::deployment::full(&cx.state, cx.deployment()?, &cx.caller))
}

pub(super) fn allocs(cx: &Context, Query(query): Query<AllocListQuery>) -> Result<Page<AllocStub>> {
    let deployment = cx.deployment()?;
    let of_job = cx.state.allocs_of_job(&deployment.job);
    allocs::page(
        cx,
        &query,
        of_job.filter(|alloc| alloc.deployment_status.is_some() && alloc.revision == deployment.revision),
    )
}

pub(super) fn latest_of_job(cx: &Context) -> Result<Json<Option<wire::deployment::Deployment>>> {
    let latest = cx.state.latest_deployment(&cx.job_key());
    cx.json(latest.map(|deployment| views::deployment::full(&cx.state, deployment, &cx.caller)))
}

pub(super) fn of_job(cx: &Context, Query(query): Query<JobHistoryQuery>) -> Result<Page<wire::deployment::Deployment>> {
    let key = cx.job_key();
    let since = cx.state.job(&key).filter(|_| !query.all).map(|record| record.created.index);
    page(cx, cx.state.deployments_of_job(&key).filter(|deployment| Some(deployment.created.index) > since))
}

pub(super) async fn promote(cx: Context, Body(request): Body<PromoteRequest>) -> Result<Json<DeploymentReceipt>> {
    let deployment = target(&cx, request.deployment_id)?;
    if !request.all && request.groups.is_empty() {
        return Err(Error::invalid("set `All`, or name the `Groups` to promote"));
    }
    act(&cx, deployment, DeploymentAction::Promote(if request.all { Vec::new() } else { request.groups })).await
}

pub(super) async fn fail(cx: Context, Body(request): Body<FailRequest>) -> Result<Json<DeploymentReceipt>> {
    act(&cx, target(&cx, request.deployment_id)?, DeploymentAction::Fail).await
}

pub(super) async fn pause(cx: Context, Body(request): Body<PauseRequest>) -> Result<Json<DeploymentReceipt>> {
    let action = if request.pause { DeploymentAction::Pause } else { DeploymentAction::Resume };
    act(&cx, target(&cx, request.deployment_id)?, action).await
}

pub(super) async fn set_health(
    cx: Context,
    Body(request): Body<AllocHealthRequest>,
) -> Result<Json<DeploymentReceipt>> {
    let AllocHealthRequest { deployment_id, healthy_allocation_ids: healthy, unhealthy_allocation_ids: unhealthy } =
        request;
    let deployment = target(&cx, deployment_id)?;
    if healthy.is_empty() && unhealthy.is_empty() {
        return Err(Error::invalid("name `HealthyAllocationIDs` or `UnhealthyAllocationIDs`"));
    }
    act(&cx, deployment, DeploymentAction::SetHealth { healthy, unhealthy }).await
}

/// The deployment that the path names, which the body may name too.
fn target(cx: &Context, in_body: Option<String>) -> Result<DeploymentId> {
    let id = cx.deployment()?.id;
    check_matches_path("DeploymentID", in_body.as_deref(), &cx.subject)?;
    Ok(id)
}

async fn act(cx: &Context, id: DeploymentId, action: DeploymentAction) -> Result<Json<DeploymentReceipt>> {
    let eval = cx.new_eval_id();
    let answer = |state: &State| {
        let deployment = state.deployment(id);
        cx.json(DeploymentReceipt {
            eval_id: eval,
            eval_create_index: state.index(),
            deployment_modify_index: deployment.map(|deployment| deployment.modified.index),
            reverted_job_version: deployment.and_then(|deployment| views::deployment::reverted_to(deployment)),
            index: state.index(),
        })
    };
    cx.write(Command::Deployment(DeploymentCommand::Order { deployment: id, order: action, eval }), answer).await
}
