//! Reading jobs.

use std::sync::Arc;

use axum::response::Response;
use drover_model::acl::{Capability, Resource};
use drover_model::job::diff;
use drover_model::reason::Redact;
use drover_model::version::JobVersion;
use drover_model::{Index, Job, JobKey};
use drover_state::{JobRecord, State, Table};
use serde_json::json;

use super::{allocs, evals};
use crate::caller::Scope;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::query::Position;
use crate::views::Each;
use crate::views::job::{JobStub, JobView, SummaryView};

/// A job's record changes with each of its allocations and evaluations. What a purged job leaves has no record.
pub(super) fn changed(cx: &Context) -> Index {
    let any = || [Table::Jobs, Table::Allocs, Table::Evals].map(|table| cx.state.modified(table)).into_iter().max();
    cx.state.job(&cx.job()).map(|record| record.modified.index).or_else(any).unwrap_or_default()
}

pub(super) fn with_prefix<'a>(
    state: &'a State,
    scope: &Scope,
    prefix: &'a str,
) -> impl Iterator<Item = (&'a JobKey, &'a Arc<JobRecord>)> {
    state.namespaces().filter(|namespace| scope.covers(&namespace.name)).flat_map(move |namespace| {
        let from = state.jobs_from(JobKey::new(&namespace.name, prefix));
        from.take_while(move |(key, _)| *key.namespace == *namespace.name && key.id.starts_with(prefix))
    })
}

pub(super) fn list(cx: &Context) -> Result<Response> {
    list_where(cx, |_| true)
}

pub(super) fn list_where(cx: &Context, wanted: impl Fn(&Job) -> bool) -> Result<Response> {
    let with_meta = cx.flag("meta")?;
    cx.page_of_stubs(
        with_prefix(&cx.state, &cx.scope, cx.prefix()).filter(|(_, record)| wanted(record.job())),
        |(key, _)| Position(key.namespace.to_string(), key.id.to_string()),
        |&(_, record)| JobStub::new(record, with_meta),
        // A filter tells what a field holds, so it gets the whole job only where the caller may read that.
        |&(key, record)| match cx.require(Capability::ReadJob, &key.namespace) {
            Ok(()) => json!(JobView::new(&record.current, Some(record))),
            Err(_) => json!(JobStub::new(record, true)),
        },
    )
}

pub(super) fn read(cx: &Context) -> Result<Response> {
    let record = cx.record()?;
    cx.json(JobView::new(&record.current, Some(record)))
}

pub(super) fn summary(cx: &Context) -> Result<Response> {
    cx.json(SummaryView::new(cx.record()?))
}

pub(super) fn version(cx: &Context, number: u64) -> Result<&Arc<JobVersion>> {
    let found = cx.state.history(cx.record()?).find(|version| version.number == number);
    found.ok_or_else(|| Error::not_found(format_args!("version {number} of job {}", cx.job())))
}

pub(super) fn versions(cx: &Context) -> Result<Response> {
    let record = cx.record()?;
    let history: Vec<_> = cx.state.history(record).collect();
    let base = match (cx.parsed("diff_version")?, cx.text("diff_tag")) {
        (Some(_), Some(_)) => return Err(Error::invalid("give `diff_version` or `diff_tag`, not both")),
        (Some(number), None) => Some(version(cx, number)?),
        (None, Some(tag)) => {
            let tagged = record.tagged(tag).and_then(|revision| cx.state.version(revision));
            Some(tagged.ok_or_else(|| Error::not_found(format_args!("tag {tag:?} of job {}", cx.job())))?)
        }
        (None, None) => None,
    };
    let diffs: Option<Vec<_>> = match base {
        Some(base) => Some(history.iter().map(|version| diff(Some(&base.job), &version.job)).collect()),
        None if cx.flag("diffs")? => {
            Some(history.windows(2).map(|pair| diff(Some(&pair[1].job), &pair[0].job)).collect())
        }
        None => None,
    };
    let versions = Each(history.iter().map(|version| JobView::new(version, Some(record))));
    cx.json(json!({ "Versions": versions, "Diffs": diffs, "Index": record.modified.index }))
}

pub(super) fn submission(cx: &Context) -> Result<Response> {
    let version = version(cx, cx.required("version")?)?;
    let source = version.source.as_ref().filter(|source| !source.text.is_empty());
    let source = source.ok_or_else(|| Error::not_found("job source"))?;
    cx.json(json!({
        "JobID": version.job.id,
        "Namespace": version.job.namespace,
        "Version": version.number,
        "JobModifyIndex": version.revision(),
        "Source": source.text,
        "Format": source.format,
        "VariableFlags": source.variable_flags,
        "Variables": source.variables,
    }))
}

pub(super) fn allocs(cx: &Context) -> Result<Response> {
    let (job, all) = (cx.job(), cx.flag("all")?);
    let owner = cx.state.job(&job).filter(|_| !all);
    let allocs = cx.state.allocs_of_job(&job).map(|alloc| &**alloc);
    allocs::show(cx, allocs.filter(|alloc| owner.is_none_or(|owner| owner.owns(alloc))))
}

pub(super) fn evals(cx: &Context) -> Result<Response> {
    evals::show(cx, cx.state.evals_of_job(&cx.job()).map(|eval| &**eval))
}

pub(super) fn why(cx: &Context) -> Result<Response> {
    cx.record()?;
    let node = cx.parsed("node")?;
    if let Some(id) = node {
        // It tells what any node has, so is more than an account of the job.
        cx.caller.require(Capability::Read, &Resource::Node, "").or_else(|refusal| {
            cx.state.allocs_of_job(&cx.job()).any(|alloc| alloc.node == id).then_some(()).ok_or(refusal)
        })?;
        cx.state.node(id).ok_or_else(|| Error::not_found(format_args!("node {id}")))?;
    }
    cx.json(cx.ask_scheduler(|it| it.explain(&cx.state, &cx.job(), node, cx.server.now())).redacted(&cx.caller))
}
