//! Changing a group's count, and what autoscalers read to decide on one.

use axum::response::Response;
use drover_model::acl::Capability;
use drover_model::scaling::ScalingRequest;
use drover_model::{Index, PolicyId};
use drover_state::{Command, Scalable, ScaleCommand, Table};
use serde_json::{Value, json};

use super::submit::{check_open, receipt};
use crate::context::Context;
use crate::error::{Error, Result};
use crate::fields::Fields;
use crate::views::scaling::{ScaleStatusView, ScalingPolicyStub, ScalingPolicyView};

/// Of an event's message and meta together.
const EVENT_BYTES_MAX: usize = 16 << 10;

pub(super) fn list(cx: &Context) -> Result<Response> {
    let is_wanted = |it: &Scalable| {
        cx.scope.covers(&it.version.job.namespace)
            && cx.text("job").is_none_or(|job| job == it.version.job.id)
            && cx.text("type").is_none_or(|kind| it.scaling.kind.to_string().starts_with(kind))
    };
    let found = PolicyId::with_prefix(cx.prefix()).into_iter().flat_map(|ids| cx.state.scalable(ids));
    let may_read = |it: &Scalable| cx.require(Capability::ReadScalingPolicy, &it.version.job.namespace).is_ok();
    cx.page_of_stubs(
        found.filter(is_wanted),
        |it| it.policy.id,
        ScalingPolicyStub::new,
        |it| may_read(it).then(|| ScalingPolicyView::new(it)),
    )
}

fn policy(cx: &Context) -> Result<Scalable<'_>> {
    let id: PolicyId = cx.id()?;
    cx.found("scaling policy", cx.state.scalable(id..=id).next())
}

pub(super) fn changed(cx: &Context) -> Index {
    policy(cx).map_or(cx.state.modified(Table::ScalingPolicies), |it| it.policy.modified.index)
}

pub(super) fn read(cx: &Context) -> Result<Response> {
    let policy = policy(cx)?;
    cx.caller.require_on_record(Capability::ReadScalingPolicy, &policy.version.job.namespace)?;
    cx.json(ScalingPolicyView::new(&policy))
}

pub(super) fn status(cx: &Context) -> Result<Response> {
    cx.json(ScaleStatusView::new(&cx.state, cx.record()?))
}

pub(super) async fn scale(cx: Context) -> Result<Response> {
    let (cx, command) = cx.digest(command).await?;
    let (eval, changes_count) = (command.eval, command.request.count.is_some());
    let revision = cx.record()?.current.revision();
    let answer = |state: &drover_state::State| match changes_count {
        true => receipt(state, eval, ""),
        false => json!({ "EvalID": "", "EvalCreateIndex": 0, "JobModifyIndex": revision, "Index": state.index() }),
    };
    cx.write(Command::ScaleJob(command), |state| cx.json(answer(state))).await
}

fn command(cx: &Context, fields: &mut Fields) -> Result<ScaleCommand> {
    let group = fields.required::<Fields>("Target")?.read(|target| {
        target.name("Namespace", cx.namespace())?;
        target.name("Job", &cx.subject)?;
        target.required::<String>("Group")
    })?;
    let request = request(fields)?;
    let index: Index = fields.take("JobModifyIndex")?;
    let expected = (fields.take("EnforceIndex")? || index > Index(0)).then_some(index);
    // Sentinel's policies are what this overrides, and there are none.
    fields.take::<bool>("PolicyOverride")?;
    if request.count.is_some() {
        check_open(cx)?;
    }
    Ok(ScaleCommand { job: cx.job(), group, request, expected, eval: cx.new_eval() })
}

fn request(fields: &mut Fields) -> Result<ScalingRequest> {
    let (count, message, meta) = (fields.optional("Count")?, fields.take::<String>("Message")?, fields.take("Meta")?);
    // Nomad's manual has a text here, and its clients send a flag.
    let (is_error, message) = match fields.take("Error")? {
        Value::Null => (false, message),
        Value::Bool(is_error) => (is_error, message),
        Value::String(text) => (!text.is_empty(), if text.is_empty() { message } else { text }),
        _ => return Err(Error::invalid("`Error` must be true, false or a text")),
    };
    let request = ScalingRequest { count, message, is_error, meta };
    if is_error && count.is_some() {
        Err(Error::invalid("a request with `Error` only leaves an event, so it takes no `Count`"))
    } else if request.message.len() + json!(request.meta).to_string().len() > EVENT_BYTES_MAX {
        Err(Error::invalid(format_args!("`Message` and `Meta` are over the limit of {} KiB", EVENT_BYTES_MAX >> 10)))
    } else {
        Ok(request)
    }
}
