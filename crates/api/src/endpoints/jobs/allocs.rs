//! Allocations.

use std::sync::Arc;

use drover_model::alloc::Alloc;
use drover_model::{AllocId, Index, JobKey};
use drover_state::{Command, State, Table};
use drover_views as views;
use drover_views::alloc::Parts;
use drover_wire::alloc::{AllocListQuery, AllocStub, Allocation, StopAllocQuery, StopAllocReceipt};

use crate::context::Context;
use crate::error::Result;
use crate::http::answer::{Json, Page};
use crate::route::input::Query;

pub(super) fn changed(cx: &Context) -> Index {
    cx.alloc().map_or(cx.state.modified(Table::Allocs), |alloc| alloc.modified.index)
}

/// For a list of some of one job's allocations. The job's record changes with each of them.
pub(super) fn changed_in_job(cx: &Context, job: Option<&JobKey>) -> Index {
    job.and_then(|key| cx.state.job(key)).map_or(cx.state.modified(Table::Allocs), |record| record.modified.index)
}

pub(crate) fn with_prefix<'a>(state: &'a State, prefix: &str) -> impl Iterator<Item = &'a Arc<Alloc>> {
    AllocId::with_prefix(prefix).into_iter().flat_map(|ids| state.allocs(ids))
}

pub(super) fn list(cx: &Context, Query(query): Query<AllocListQuery>) -> Result<Page<AllocStub>> {
    page(cx, &query, with_prefix(&cx.state, cx.prefix()).filter(|alloc| cx.scope.covers(&alloc.job.namespace)))
}

pub(super) fn page<'a>(
    cx: &Context,
    query: &AllocListQuery,
    allocs: impl Iterator<Item = &'a Arc<Alloc>>,
) -> Result<Page<AllocStub>> {
    let parts = Parts { resources: query.resources, task_states: query.task_states.unwrap_or(true) };
    cx.page_of_stubs(
        allocs,
        |alloc| cx.by_age(alloc.created.index, alloc.id),
        |alloc| views::alloc::stub(&cx.state, alloc, parts),
        |alloc| views::alloc::full(&cx.state, alloc),
    )
}

pub(super) fn read(cx: &Context) -> Result<Json<Allocation>> {
    cx.json(views::alloc::full(&cx.state, cx.alloc()?))
}

pub(super) async fn stop(cx: Context, Query(query): Query<StopAllocQuery>) -> Result<Json<StopAllocReceipt>> {
    let eval = cx.new_eval_id();
    let command = Command::StopAlloc { alloc: cx.alloc()?.id, skip_delays: query.no_shutdown_delay, eval };
    cx.write(command, |state| cx.json(StopAllocReceipt { eval_id: eval, index: state.index() })).await
}
