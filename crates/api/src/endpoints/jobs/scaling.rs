//! Changing a group's count, and what autoscalers read to decide on one.

use drover_model::acl::Capability;
use drover_model::scaling::ScalingRequest;
use drover_model::{Index, PolicyId};
use drover_state::{Command, Scalable, ScaleCommand, State, Table};
use drover_views as views;
use drover_wire::scaling::{
    ScaleError, ScaleRequest, ScaleStatus, ScalingPolicy, ScalingPolicyQuery, ScalingPolicyStub,
};
use drover_wire::submit::JobReceipt;

use super::submit::{check_registration_open, receipt, receipt_without_eval};
use crate::context::Context;
use crate::endpoints::fields::check_matches_path;
use crate::error::{Error, Result};
use crate::http::answer::{Json, Page};
use crate::route::input::{Body, Query};

/// The limit on an event's message and meta together.
const EVENT_BYTES_MAX: usize = 16 << 10;

pub(super) fn list(cx: &Context, Query(query): Query<ScalingPolicyQuery>) -> Result<Page<ScalingPolicyStub>> {
    let is_wanted = |scalable: &Scalable| {
        let job = &scalable.version.job;
        cx.scope.covers(&job.namespace)
            && query.job.as_ref().is_none_or(|id| *id == job.id)
            && query.kind.as_ref().is_none_or(|prefix| scalable.scaling.kind.as_str().starts_with(prefix))
    };
    let may_read =
        |scalable: &Scalable| cx.caller.may_in(&scalable.version.job.namespace, Capability::ReadScalingPolicy);
    cx.page_of_stubs(
        PolicyId::with_prefix(cx.prefix()).into_iter().flat_map(|ids| cx.state.scalable(ids)).filter(is_wanted),
        |scalable| scalable.policy.id,
        views::scaling::policy_stub,
        |scalable| may_read(scalable).then(|| views::scaling::policy(scalable)),
    )
}

fn policy(cx: &Context) -> Result<Scalable<'_>> {
    let id: PolicyId = cx.id()?;
    cx.found("scaling policy", cx.state.scalable(id..=id).next())
}

pub(super) fn changed(cx: &Context) -> Index {
    policy(cx).map_or(cx.state.modified(Table::ScalingPolicies), |scalable| scalable.policy.modified.index)
}

pub(super) fn read(cx: &Context) -> Result<Json<ScalingPolicy>> {
    cx.json(views::scaling::policy(&policy(cx)?))
}

pub(super) fn status(cx: &Context) -> Result<Json<ScaleStatus>> {
    cx.json(views::scaling::status(&cx.state, cx.job()?))
}

pub(super) async fn scale(cx: Context, Body(request): Body<ScaleRequest>) -> Result<Json<JobReceipt>> {
    let (cx, command) = cx.on_worker(|cx| scale_command(cx, request)).await?;
    let eval = command.eval;
    let changes_count = command.request.count.is_some();
    let job_modify_index = cx.job()?.current.submitted.index;
    let answer = |state: &State| {
        cx.json(if changes_count {
            receipt(state, eval, String::new())
        } else {
            receipt_without_eval(state, job_modify_index)
        })
    };
    cx.write(Command::ScaleJob(command), answer).await
}

fn scale_command(cx: &Context, request: ScaleRequest) -> Result<ScaleCommand> {
    let ScaleRequest { target, count, message, error, meta, enforce_index, job_modify_index, policy_override: _ } =
        request;
    check_matches_path("Namespace", target.namespace.as_deref(), cx.namespace())?;
    check_matches_path("Job", target.job.as_deref(), &cx.subject)?;
    let (is_error, message) = match error {
        ScaleError::Flag(is_error) => (is_error, message),
        ScaleError::Message(text) if text.is_empty() => (false, message),
        ScaleError::Message(text) => (true, text),
    };
    if is_error && count.is_some() {
        return Err(Error::invalid("a request with `Error` only leaves an event, so it takes no `Count`"));
    }
    if message.len() + serde_json::to_vec(&meta).map_err(Error::internal)?.len() > EVENT_BYTES_MAX {
        return Err(Error::invalid(format_args!(
            "`Message` and `Meta` are over the limit of {} KiB",
            EVENT_BYTES_MAX >> 10
        )));
    }
    if count.is_some() {
        check_registration_open(cx)?;
    }
    Ok(ScaleCommand {
        job: cx.job_key(),
        group: target.group,
        request: ScalingRequest { count, message, is_error, meta },
        expected: (enforce_index || job_modify_index > Index(0)).then_some(job_modify_index),
        eval: cx.new_eval_id(),
    })
}
