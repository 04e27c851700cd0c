//! Reading jobs.

use std::sync::Arc;

use drover_model::acl::{Capability, Resource};
use drover_model::reason::{Redact, Why};
use drover_model::{Index, Job, JobKey};
use drover_state::{JobRecord, State, Table};
use drover_views as views;
use drover_wire as wire;
use drover_wire::alloc::{AllocListQuery, AllocStub};
use drover_wire::eval::Evaluation;
use drover_wire::job::{JobAction, JobAllocsQuery, JobListQuery, JobStub, JobSummary, WhyQuery};
use serde::Serialize;

use super::{allocs, evals};
use crate::auth::Scope;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::http::answer::{Json, Page};
use crate::query::Position;
use crate::route::input::Query;

/// A job's record changes with each of its allocations and evaluations. What a purged job leaves has no record.
pub(super) fn changed(cx: &Context) -> Index {
    let any_table =
        || [Table::Jobs, Table::Allocs, Table::Evals].map(|table| cx.state.modified(table)).into_iter().max();
    cx.state.job(&cx.job_key()).map(|record| record.modified.index).or_else(any_table).unwrap_or_default()
}

pub(crate) fn with_prefix<'a>(
    state: &'a State,
    scope: &Scope,
    prefix: &'a str,
) -> impl Iterator<Item = (&'a JobKey, &'a Arc<JobRecord>)> {
    state.namespaces().filter(|namespace| scope.covers(&namespace.name)).flat_map(move |namespace| {
        let from = state.jobs_from(JobKey::new(&namespace.name, prefix));
        from.take_while(move |(key, _)| *key.namespace == *namespace.name && key.id.starts_with(prefix))
    })
}

pub(super) fn list(cx: &Context, Query(query): Query<JobListQuery>) -> Result<Page<JobStub>> {
    page(cx, &query, |_| true)
}

pub(crate) fn page(cx: &Context, query: &JobListQuery, is_wanted: impl Fn(&Job) -> bool) -> Result<Page<JobStub>> {
    cx.page_of_stubs(
        with_prefix(&cx.state, &cx.scope, cx.prefix()).filter(|(_, record)| is_wanted(record.job())),
        |(key, _)| Position(key.namespace.to_string(), key.id.to_string()),
        |(_, record)| views::job::stub(record, query.meta),
        // A filter reveals what a field holds, so it sees the whole job only where the caller may read that.
        |(key, record)| {
            if cx.caller.may_in(&key.namespace, Capability::ReadJob) {
                FilteredJob::Whole(views::job::current(record))
            } else {
                FilteredJob::Stub(views::job::stub(record, true))
            }
        },
    )
}

#[derive(Serialize)]
#[serde(untagged)]
enum FilteredJob {
    Whole(wire::job::Job),
    Stub(JobStub),
}

pub(super) fn job(cx: &Context) -> Result<Json<wire::job::Job>> {
    cx.json(views::job::current(cx.job()?))
}

pub(super) fn summary(cx: &Context) -> Result<Json<JobSummary>> {
    cx.json(views::job::summary(cx.job()?))
}

pub(super) fn allocs(cx: &Context, Query(query): Query<JobAllocsQuery>) -> Result<Page<AllocStub>> {
    let key = cx.job_key();
    let owner = cx.state.job(&key).filter(|_| !query.all);
    let owned = cx.state.allocs_of_job(&key).filter(|alloc| owner.is_none_or(|owner| owner.owns(alloc)));
    allocs::page(cx, &AllocListQuery { resources: query.resources, task_states: query.task_states }, owned)
}

pub(super) fn evals(cx: &Context) -> Result<Page<Evaluation>> {
    evals::page(cx, cx.state.evals_of_job(&cx.job_key()))
}

pub(super) fn actions(cx: &Context) -> Result<Json<Vec<JobAction>>> {
    let mut actions = Vec::new();
    for group in &cx.job()?.job().groups {
        for task in &group.tasks {
            actions.extend(task.actions.iter().cloned().map(|action| JobAction {
                name: action.name,
                command: action.command,
                args: action.args,
                task_group_name: group.name.clone(),
                task_name: task.name.clone(),
            }));
        }
    }
    cx.json(actions)
}

pub(super) fn why(cx: &Context, Query(WhyQuery { node }): Query<WhyQuery>) -> Result<Json<Why>> {
    cx.job()?;
    let key = cx.job_key();
    if let Some(id) = node {
        // The answer describes the node, so the caller needs the right to read nodes unless the job runs there.
        if !cx.state.allocs_of_job(&key).any(|alloc| alloc.node == id) {
            cx.caller.require(Capability::Read, &Resource::Node, "")?;
        }
        cx.state.node(id).ok_or_else(|| Error::not_found(format_args!("node {id}")))?;
    }
    let why = cx.ask_scheduler(|scheduler| scheduler.explain(&cx.state, &key, node, cx.server.now()));
    cx.json(why.redacted(&cx.caller))
}
