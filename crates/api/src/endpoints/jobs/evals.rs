//! Evaluations.

use std::sync::Arc;

use drover_model::eval::{Eval, EvalStatus};
use drover_model::{EvalId, Index};
use drover_state::{State, Table};
use drover_views as views;
use drover_wire::alloc::{AllocListQuery, AllocStub};
use drover_wire::eval::{EvalCount, EvalListQuery, EvalQuery, Evaluation};

use super::allocs;
use crate::context::Context;
use crate::error::Result;
use crate::http::answer::{Filtered, Json, Page};
use crate::route::input::Query;

pub(super) fn changed(cx: &Context) -> Index {
    cx.eval().map_or(cx.state.modified(Table::Evals), |eval| eval.modified.index)
}

pub(super) fn allocs_changed(cx: &Context) -> Index {
    allocs::changed_in_job(cx, cx.eval().ok().map(|eval| &eval.job))
}

pub(crate) fn with_prefix<'a>(state: &'a State, prefix: &str) -> impl Iterator<Item = &'a Arc<Eval>> {
    EvalId::with_prefix(prefix).into_iter().flat_map(|ids| state.evals(ids))
}

fn matching(cx: &Context, query: EvalListQuery) -> impl Iterator<Item = &Arc<Eval>> {
    // A status that only Nomad has matches nothing.
    let status = query.status.map(|status| serde_json::from_value::<EvalStatus>(status.into()).ok());
    with_prefix(&cx.state, cx.prefix()).filter(move |eval| {
        cx.scope.covers(&eval.job.namespace)
            && query.job.as_deref().is_none_or(|job| *job == *eval.job.id)
            && status.is_none_or(|status| status == Some(eval.status))
    })
}

pub(super) fn list(cx: &Context, Query(query): Query<EvalListQuery>) -> Result<Page<Evaluation>> {
    page(cx, matching(cx, query))
}

pub(super) fn count(cx: &Context, Query(query): Query<EvalListQuery>) -> Result<Filtered<EvalCount>> {
    let evals = cx.filter(matching(cx, query), |eval| views::eval::full(&cx.state, eval, &cx.caller))?;
    Ok(cx.json(EvalCount { count: evals.len() })?.filtered())
}

pub(super) fn page<'a>(cx: &Context, evals: impl Iterator<Item = &'a Arc<Eval>>) -> Result<Page<Evaluation>> {
    cx.page(evals, |eval| cx.by_age(eval.created.index, eval.id), |eval| views::eval::full(&cx.state, eval, &cx.caller))
}

pub(super) fn read(cx: &Context, Query(query): Query<EvalQuery>) -> Result<Json<Evaluation>> {
    let view = if query.related { views::eval::with_related } else { views::eval::full };
    cx.json(view(&cx.state, cx.eval()?, &cx.caller))
}

pub(super) fn allocs(cx: &Context, Query(query): Query<AllocListQuery>) -> Result<Page<AllocStub>> {
    let eval = cx.eval()?;
    allocs::page(cx, &query, cx.state.allocs_of_job(&eval.job).filter(|alloc| alloc.eval == Some(eval.id)))
}
