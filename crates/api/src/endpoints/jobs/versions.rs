//! A job's versions: reading them, going back to one, and marking one stable.

use std::sync::Arc;

use axum::http::StatusCode;
use drover_model::EvalId;
use drover_model::job::diff;
use drover_model::version::JobVersion;
use drover_state::{Command, DeploymentCommand, Resubmission, State};
use drover_views as views;
use drover_wire::job::{JobSource, JobVersions, SubmissionQuery, VersionsQuery};
use drover_wire::submit::{JobReceipt, RevertRequest, StabilityReceipt, StabilityRequest};

use super::submit::{check_registration_open, check_runnable, receipt};
use crate::context::Context;
use crate::endpoints::fields::check_matches_path;
use crate::error::{Error, Result};
use crate::http::answer::Json;
use crate::route::input::{Body, Query};

fn numbered(cx: &Context, number: u64) -> Result<&Arc<JobVersion>> {
    let found = cx.state.history(cx.job()?).find(|version| version.number == number);
    found.ok_or_else(|| Error::not_found(format_args!("version {number} of job {}", cx.job_key())))
}

fn tagged<'a>(cx: &'a Context, tag: &str) -> Result<&'a Arc<JobVersion>> {
    let found = cx.job()?.tagged(tag).and_then(|revision| cx.state.version(revision));
    found.ok_or_else(|| Error::not_found(format_args!("tag {tag:?} of job {}", cx.job_key())))
}

pub(super) fn list(cx: &Context, Query(query): Query<VersionsQuery>) -> Result<Json<JobVersions>> {
    let record = cx.job()?;
    let history: Vec<_> = cx.state.history(record).collect();
    let base = match (query.diff_version, &query.diff_tag) {
        (Some(_), Some(_)) => return Err(Error::invalid("give `diff_version` or `diff_tag`, not both")),
        (Some(number), None) => Some(numbered(cx, number)?),
        (None, Some(tag)) => Some(tagged(cx, tag)?),
        (None, None) => None,
    };
    let diffs = match base {
        Some(base) => Some(history.iter().map(|version| diff(Some(&base.job), &version.job)).collect()),
        None if query.diffs => Some(history.windows(2).map(|pair| diff(Some(&pair[1].job), &pair[0].job)).collect()),
        None => None,
    };
    let versions = history.iter().map(|version| views::job::version(version, Some(record))).collect();
    cx.json(JobVersions { versions, diffs, index: record.modified.index })
}

pub(super) fn source(cx: &Context, Query(query): Query<SubmissionQuery>) -> Result<Json<JobSource>> {
    let version = numbered(cx, query.version)?;
    let source = version.source.as_ref().filter(|source| !source.text.is_empty());
    let source = source.ok_or_else(|| Error::not_found("job source"))?;
    cx.json(JobSource {
        job_id: version.job.id.clone(),
        namespace: version.job.namespace.clone(),
        version: version.number,
        job_modify_index: version.revision(),
        source: source.text.clone(),
        format: source.format.clone(),
        variable_flags: source.variable_flags.clone(),
        variables: source.variables.clone(),
    })
}

pub(super) async fn revert(cx: Context, Body(request): Body<RevertRequest>) -> Result<Json<JobReceipt>> {
    check_registration_open(&cx)?;
    let eval = cx.new_eval_id();
    let (cx, command) = cx.on_worker(move |cx| revert_command(cx, &request, eval)).await?;
    cx.write(Command::Deployment(command), |state| cx.json(receipt(state, eval, String::new()))).await
}

fn revert_command(cx: &Context, request: &RevertRequest, eval: EvalId) -> Result<DeploymentCommand> {
    check_matches_path("JobID", request.job_id.as_deref(), &cx.subject)?;
    let current = &cx.job()?.current;
    let target = match (request.job_version, &request.tagged_version) {
        (number, None) => numbered(cx, number)?,
        (0, Some(tag)) => tagged(cx, tag)?,
        _ => return Err(Error::invalid("give `JobVersion` or `TaggedVersion`, not both")),
    };
    let number = target.number;
    if let Some(prior) = request.enforce_prior_version.filter(|&prior| prior != current.number) {
        let message = format_args!("expected version {prior}, but the job is at version {}", current.number);
        return Err(Error::new(StatusCode::CONFLICT, message));
    }
    if number == current.number {
        return Err(Error::invalid(format_args!("version {number} is the current one")));
    }
    if target.stopped {
        return Err(Error::invalid(format_args!("version {number} only stopped the job: revert to one that ran")));
    }
    check_runnable(cx, &target.job)?;
    Ok(DeploymentCommand::Resubmit {
        job: target.job.clone(),
        source: target.source.clone(),
        expected: Some(current.submitted.index),
        how: Resubmission::Revert,
        eval,
    })
}

pub(super) async fn set_stable(cx: Context, Body(request): Body<StabilityRequest>) -> Result<Json<StabilityReceipt>> {
    check_matches_path("JobID", request.job_id.as_deref(), &cx.subject)?;
    let revision = numbered(&cx, request.job_version)?.revision();
    let command = DeploymentCommand::SetStable { job: cx.job_key(), revision, stable: request.stable };
    let answer = |state: &State| cx.json(StabilityReceipt { job_modify_index: state.index(), index: state.index() });
    cx.write(Command::Deployment(command), answer).await
}
