//! Allocations.

use axum::response::Response;
use drover_model::alloc::Alloc;
use drover_model::{AllocId, Index};
use drover_state::{Command, State, Table};
use serde_json::json;

use crate::context::Context;
use crate::error::Result;
use crate::views::alloc::{AllocStub, AllocView, Extras, Victims};

pub(super) fn changed(cx: &Context) -> Index {
    cx.alloc().map_or(cx.state.modified(Table::Allocs), |alloc| alloc.modified.index)
}

pub(super) fn with_prefix<'a>(state: &'a State, prefix: &str) -> impl Iterator<Item = &'a Alloc> {
    AllocId::with_prefix(prefix).into_iter().flat_map(|ids| state.allocs(ids)).map(|alloc| &**alloc)
}

pub(super) fn list(cx: &Context) -> Result<Response> {
    show(cx, with_prefix(&cx.state, cx.prefix()).filter(|alloc| cx.scope.covers(&alloc.job.namespace)))
}

pub(super) fn show<'a>(cx: &'a Context, allocs: impl Iterator<Item = &'a Alloc>) -> Result<Response> {
    let extras = Extras { resources: cx.flag("resources")?, task_states: cx.flag_or("task_states", true)? };
    cx.page_of_stubs(
        allocs,
        |alloc| cx.by_age(alloc.created.index, alloc.id),
        |&alloc| AllocStub::new(&cx.state, alloc, extras),
        |&alloc| AllocView::new(&cx.state, alloc, &Victims::on(&cx.state, alloc.node)),
    )
}

pub(super) fn read(cx: &Context) -> Result<Response> {
    let alloc = cx.alloc()?;
    cx.json(AllocView::new(&cx.state, alloc, &Victims::on(&cx.state, alloc.node)))
}

pub(super) async fn stop(cx: Context) -> Result<Response> {
    let eval = cx.new_eval();
    let command = Command::StopAlloc { alloc: cx.alloc()?.id, skip_delays: cx.flag("no_shutdown_delay")?, eval };
    cx.write(command, |state| cx.json(json!({ "EvalID": eval, "Index": state.index() }))).await
}
