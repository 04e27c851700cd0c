//! Launching runs of periodic and parameterized jobs, and reading what became of them.

use std::sync::Arc;

use axum::body::Bytes;
use drover_model::launch::{Dispatch, PeriodicSchedule};
use drover_model::{EvalId, Job, Timestamp};
use drover_state::{Command, DispatchedRun, LaunchCommand, State};
use drover_views as views;
use drover_wire::launch::{DispatchQuery, DispatchRequest, LaunchReceipt, Launches};

use super::submit::check_registration_open;
use crate::context::Context;
use crate::endpoints::fields::check_matches_path;
use crate::error::{Error, Result};
use crate::http::answer::Json;
use crate::route::input::{Body, Query, RawBody};

pub(super) fn list(cx: &Context) -> Result<Json<Launches>> {
    let neither = || Error::invalid(format_args!("job {} is neither periodic nor parameterized", cx.job_key()));
    cx.json(views::launch::recent(cx.job()?).ok_or_else(neither)?)
}

pub(super) async fn force(cx: Context) -> Result<Json<LaunchReceipt>> {
    let eval = cx.new_eval_id();
    let command = Command::Launch(LaunchCommand::Force { parent: cx.job_key(), eval });
    cx.write(command, |state| receipt(&cx, state, eval, None)).await
}

pub(super) async fn dispatch(
    cx: Context,
    Query(query): Query<DispatchQuery>,
    Body(request): Body<DispatchRequest>,
) -> Result<Json<LaunchReceipt>> {
    check_matches_path("JobID", request.job_id.as_deref(), &cx.subject)?;
    let dispatch = Dispatch {
        payload: request.payload.0,
        meta: request.meta,
        token: query.idempotency_token.or(request.idempotency_token).map(Into::into),
        id_prefix: request.id_prefix_template,
        priority: request.priority.filter(|&priority| priority != 0),
    };
    launch(&cx, dispatch).await
}

/// The whole body is the payload.
pub(super) async fn dispatch_payload(
    cx: Context,
    Query(query): Query<DispatchQuery>,
    RawBody(body): RawBody,
) -> Result<Json<LaunchReceipt>> {
    // Copy the body: a slice of the connection's buffer would keep all of that alive for as long as the job.
    let payload = Bytes::copy_from_slice(&body);
    launch(&cx, Dispatch { payload, token: query.idempotency_token.map(Into::into), ..Dispatch::default() }).await
}

async fn launch(cx: &Context, dispatch: Dispatch) -> Result<Json<LaunchReceipt>> {
    check_registration_open(cx)?;
    let token = dispatch.token.clone();
    let eval = cx.new_eval_id();
    let command =
        LaunchCommand::Dispatch { parent: cx.job_key(), dispatch, mark: cx.server.random_bits() as u32, eval };
    cx.write(Command::Launch(command), |state| receipt(cx, state, eval, token)).await
}

/// A dispatch whose idempotency `token` was in use has opened no evaluation, and is answered with the earlier job.
fn receipt(cx: &Context, state: &State, eval: EvalId, token: Option<Arc<str>>) -> Result<Json<LaunchReceipt>> {
    let eval = state.eval(eval);
    let new = eval.and_then(|eval| Some((&eval.job, state.job(&eval.job)?)));
    let run = new.map(|(job, record)| DispatchedRun { job, created: record.created.index, collected_as: None });
    let run = run.or_else(|| state.dispatched_with(&cx.job_key(), &token?));
    let run = run.ok_or_else(|| Error::internal("the job that was launched is not there"))?;
    let placing = eval.filter(|_| new.is_some_and(|(_, record)| !record.current.is_parent()));
    cx.json(LaunchReceipt {
        dispatched_job_id: run.job.id.to_string(),
        eval_id: placing.map(|eval| eval.id),
        eval_create_index: placing.map(|eval| eval.created.index).unwrap_or_default(),
        job_create_index: run.created,
        index: state.index(),
        existing: eval.is_none(),
        collected_as: run.collected_as,
    })
}

/// When a valid `job` would first launch if it were stored `now`. One that never would is refused.
pub(super) fn first_launch(job: &Job, now: Timestamp) -> Result<Option<Timestamp>> {
    let Some(periodic) = job.periodic.as_ref().filter(|periodic| periodic.enabled) else { return Ok(None) };
    let next = PeriodicSchedule::of(periodic).map_err(Error::invalid)?.next_after(now);
    let next = next.ok_or_else(|| Error::invalid("the schedule is impossible: every date that it names has passed"))?;
    Ok(job.parameterized.is_none().then_some(next))
}
