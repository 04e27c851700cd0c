//! Evaluations.

use axum::response::Response;
use drover_model::eval::{Eval, EvalStatus};
use drover_model::{EvalId, Index};
use drover_state::{State, Table};
use serde_json::json;

use super::allocs;
use crate::context::Context;
use crate::error::Result;
use crate::views::eval::EvalView;

pub(super) fn changed(cx: &Context) -> Index {
    cx.eval().map_or(cx.state.modified(Table::Evals), |eval| eval.modified.index)
}

pub(super) fn allocs_changed(cx: &Context) -> Index {
    let job = cx.eval().ok().and_then(|eval| cx.state.job(&eval.job));
    job.map_or(cx.state.modified(Table::Allocs), |job| job.modified.index)
}

pub(super) fn with_prefix<'a>(state: &'a State, prefix: &str) -> impl Iterator<Item = &'a Eval> {
    EvalId::with_prefix(prefix).into_iter().flat_map(|ids| state.evals(ids)).map(|eval| &**eval)
}

fn matching(cx: &Context) -> impl Iterator<Item = &Eval> {
    // A status that only Nomad has matches nothing.
    let status = cx.text("status").map(|status| serde_json::from_value::<EvalStatus>(status.into()).ok());
    let job = cx.text("job");
    with_prefix(&cx.state, cx.prefix()).filter(move |eval| {
        cx.scope.covers(&eval.job.namespace)
            && job.is_none_or(|job| *job == *eval.job.id)
            && status.is_none_or(|status| status == Some(eval.status))
    })
}

pub(super) fn list(cx: &Context) -> Result<Response> {
    show(cx, matching(cx))
}

pub(super) fn count(cx: &Context) -> Result<Response> {
    let evals = cx.filter(matching(cx), |&eval| EvalView::new(&cx.state, eval, &cx.caller), |_| ())?;
    cx.json(json!({ "Count": evals.len() })).map(crate::query::filtered)
}

pub(super) fn show<'a>(cx: &'a Context, evals: impl Iterator<Item = &'a Eval>) -> Result<Response> {
    cx.page(evals, |eval| cx.by_age(eval.created.index, eval.id), |&eval| EvalView::new(&cx.state, eval, &cx.caller))
}

pub(super) fn read(cx: &Context) -> Result<Response> {
    let view = if cx.flag("related")? { EvalView::with_related } else { EvalView::new };
    cx.json(view(&cx.state, cx.eval()?, &cx.caller))
}

pub(super) fn allocs(cx: &Context) -> Result<Response> {
    let eval = cx.eval()?;
    allocs::show(
        cx,
        cx.state.allocs_of_job(&eval.job).map(|alloc| &**alloc).filter(|alloc| alloc.eval == Some(eval.id)),
    )
}
