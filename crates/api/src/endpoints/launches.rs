//! Launching runs of periodic and parameterized jobs, and reading what became of them.

use axum::response::Response;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use drover_model::launch::{Dispatch, PeriodicSchedule};
use drover_model::{EvalId, Job, Timestamp};
use drover_state::{Command, LaunchCommand, State};

use super::submit::check_open;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::fields::Fields;
use crate::views::launch::{LaunchedView, LaunchesView};

pub(super) fn list(cx: &Context) -> Result<Response> {
    let neither = || Error::invalid(format_args!("job {} is neither periodic nor parameterized", cx.job()));
    cx.json(LaunchesView::new(cx.record()?).ok_or_else(neither)?)
}

pub(super) async fn force(cx: Context) -> Result<Response> {
    let (parent, eval) = (cx.job(), cx.new_eval());
    cx.write(Command::Launch(LaunchCommand::Force { parent, eval }), |state| launched(&cx, state, eval, None)).await
}

pub(super) async fn dispatch(cx: Context) -> Result<Response> {
    let read = |fields: &mut Fields| {
        fields.name("JobID", &cx.subject)?;
        let payload = STANDARD.decode(fields.take::<String>("Payload")?);
        Ok(Dispatch {
            payload: payload.map_err(|error| Error::invalid(format_args!("`Payload` is not base64: {error}")))?.into(),
            meta: fields.take("Meta")?,
            token: fields.text("IdempotencyToken")?.map(Into::into),
            id_prefix: fields.text("IdPrefixTemplate")?,
            priority: fields.optional("Priority")?.filter(|&priority| priority != 0),
        })
    };
    let dispatch = cx.fields().await?.read(read)?;
    send(&cx, dispatch).await
}

/// The whole body is the payload.
pub(super) async fn dispatch_payload(cx: Context) -> Result<Response> {
    // A slice of the connection's buffer would keep all of that alive for as long as the job.
    let payload = cx.bytes().await?.to_vec().into();
    send(&cx, Dispatch { payload, ..Dispatch::default() }).await
}

async fn send(cx: &Context, mut dispatch: Dispatch) -> Result<Response> {
    check_open(cx)?;
    dispatch.token = cx.text("idempotency_token").map(Into::into).or(dispatch.token);
    let (token, eval, mark) = (dispatch.token.clone(), cx.new_eval(), cx.server.random_bits() as u32);
    let command = Command::Launch(LaunchCommand::Dispatch { parent: cx.job(), dispatch, mark, eval });
    cx.write(command, |state| launched(cx, state, eval, token)).await
}

/// A dispatch whose `token` was in use has opened no evaluation.
fn launched(cx: &Context, state: &State, eval: EvalId, token: Option<std::sync::Arc<str>>) -> Result<Response> {
    let eval = state.eval(eval);
    let record = eval.and_then(|eval| state.job(&eval.job)).or_else(|| state.dispatched_with(&cx.job(), &token?));
    let record = record.ok_or_else(|| Error::internal("the job that was launched is not there"))?;
    cx.json(LaunchedView::new(record, eval.map(|eval| &**eval), state.index()))
}

/// When a valid `job` would first launch if it were stored `now`. One that never would is refused.
pub(super) fn first_launch(job: &Job, now: Timestamp) -> Result<Option<Timestamp>> {
    let Some(periodic) = job.periodic.as_ref().filter(|periodic| periodic.enabled) else { return Ok(None) };
    let next = PeriodicSchedule::of(periodic).map_err(Error::invalid)?.next_after(now);
    let next = next.ok_or_else(|| Error::invalid("the schedule is impossible: every date that it names has passed"))?;
    Ok(job.parameterized.is_none().then_some(next))
}
